"""The Tensor class, assembled from its mixins."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

from llgrad.tensor.base import Operand, TensorBase
from llgrad.tensor.methods.arithmetic import Arithmetic
from llgrad.tensor.methods.autograd import Autograd
from llgrad.tensor.methods.casts import Casts
from llgrad.tensor.methods.creation import Creation
from llgrad.tensor.methods.data import Data
from llgrad.tensor.methods.devices import Devices
from llgrad.tensor.methods.functions import Functions
from llgrad.tensor.methods.indexing import Indexing
from llgrad.tensor.methods.losses import Losses
from llgrad.tensor.methods.movement import Movement
from llgrad.tensor.methods.network import Network
from llgrad.tensor.methods.reductions import Reductions


class Tensor(
    Creation,
    Data,
    Devices,
    Casts,
    Arithmetic,
    Functions,
    Movement,
    Indexing,
    Reductions,
    Autograd,
    Network,
    Losses,
):
    """A lazy array with gradients. Nothing is computed until a value is read or realized.

    Names and arguments follow tinygrad. Values, dtypes and gradients follow PyTorch.
    """

    training: ClassVar[bool] = False  # whether dropout drops, and batch norm uses the batch

    @staticmethod
    @contextmanager
    def train(mode: bool = True) -> Iterator[None]:
        """Set `Tensor.training` inside a `with` block, or for a decorated function."""
        previous, Tensor.training = Tensor.training, mode
        try:
            yield
        finally:
            Tensor.training = previous

    def __contains__(self, value: Operand) -> bool:
        return bool((self == value).any())


TensorBase._front = Tensor
