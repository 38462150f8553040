"""Operations as graph builders, their gradients, and the Tensor front."""

from llgrad.tensor.function import Function
from llgrad.tensor.modes import autocast, no_grad
from llgrad.tensor.tensor import Tensor

__all__ = ["Function", "Tensor", "autocast", "no_grad"]
