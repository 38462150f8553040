"""Losses. `Y` is the target, and `reduction` is "mean", "sum" or "none"."""

from typing import Any, Self

from llgrad.ir.dtype import FLOAT32
from llgrad.ir.uop import UOp
from llgrad.ops import losses
from llgrad.tensor.base import Operand, TensorBase
from llgrad.tensor.spellings import spelled


def _has_weight(self: Any, /, *args: Any) -> bool:
    """Whether the positional arguments look like PyTorch's, which has a weight or a flag in place
    of `reduction`."""
    return len(args) > 1 and not isinstance(args[1], str)


class Losses(TensorBase):
    def _scores(self) -> UOp:
        return self._autocast(self._floats(), FLOAT32)

    def _with_target(self, Y: Operand) -> list[UOp]:
        return [self._autocast(x, FLOAT32) for x in self._promoted(Y, to_float=True)]

    def _optional(self, operand: "Operand | None") -> UOp | None:
        return None if operand is None else self._node(operand)

    @spelled(_has_weight)
    def cross_entropy(
        self,
        Y: Operand,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        *,
        weight: TensorBase | None = None,
        ignore_index: int | None = -100,
    ) -> Self:
        """The loss of logits (batch, classes, ...) or (classes,), for labels or probabilities `Y`.

        `reduction` is "mean", "sum" or "none". `weight` has a factor for each class, and labels
        that equal `ignore_index` don't count.

        >>> Tensor([[0.0, 0.0]]).cross_entropy(Tensor([1])).item()
        0.693...
        """
        options = reduction, self._optional(weight), ignore_index, label_smoothing
        axis = int(self.ndim > 1)
        return self._new(losses.cross_entropy(self._scores(), self._node(Y), axis, *options))

    def sparse_categorical_crossentropy(
        self,
        Y: Operand,
        ignore_index: int | None = -1,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
    ) -> Self:
        """As `cross_entropy`, for logits (..., classes) and labels `Y`.

        >>> Tensor([[0.0, 0.0]]).sparse_categorical_crossentropy(Tensor([1])).item()
        0.693...
        """
        options = reduction, None, ignore_index, label_smoothing
        axis = self._axis(-1)
        return self._new(losses.cross_entropy(self._scores(), self._node(Y), axis, *options))

    @spelled(lambda self, *args: len(args) > 2 and isinstance(args[2], bool))
    def nll_loss(
        self,
        Y: Operand,
        weight: TensorBase | None = None,
        ignore_index: int | None = -100,
        reduction: str = "mean",
    ) -> Self:
        """As `cross_entropy`, for log-probabilities and labels `Y`.

        >>> Tensor([[-0.5, -2.0]]).nll_loss(Tensor([1])).item()
        2.0
        """
        options = int(self.ndim > 1), reduction, self._optional(weight), ignore_index
        return self._new(losses.negative_log_likelihood(self._scores(), self._node(Y), *options))

    @spelled(_has_weight)
    def binary_crossentropy(self, Y: Operand, reduction: str = "mean") -> Self:
        """The loss of probabilities, for targets `Y` from 0 to 1. No logarithm is below -100.

        >>> Tensor([0.5]).binary_crossentropy(Tensor([1.0])).item()
        0.693...
        """
        p, target = self._with_target(Y)
        return self._new(losses.binary_cross_entropy(p, target, reduction))

    @spelled(_has_weight)
    def binary_crossentropy_logits(
        self, Y: Operand, reduction: str = "mean", pos_weight: "Operand | None" = None
    ) -> Self:
        """`binary_crossentropy` of the `sigmoid`. `pos_weight` scales the loss of true targets.

        >>> Tensor([0.0]).binary_crossentropy_logits(Tensor([1.0])).item()
        0.693...
        """
        x, target = self._with_target(Y)
        weight = self._optional(pos_weight)
        return self._new(losses.binary_cross_entropy_logits(x, target, reduction, weight))

    @spelled(_has_weight)
    def mse_loss(self, Y: Operand, reduction: str = "mean") -> Self:
        """The squared differences from `Y`. `reduction` is "mean", "sum" or "none".

        >>> Tensor([1.0, 3.0]).mse_loss(Tensor([1.0, 1.0])).item()
        2.0
        """
        x, target = self._with_target(Y)
        return self._new(losses.squared_error(x, target, reduction))
