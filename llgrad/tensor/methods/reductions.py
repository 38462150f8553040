"""Reductions, scans, normalization and products."""

from collections.abc import Callable
from functools import reduce
from typing import Any, Self

from llgrad.ir.dtype import BOOL, is_inexact
from llgrad.ir.ops import Op
from llgrad.ir.uop import UOp
from llgrad.ops import contraction, linalg, reductions
from llgrad.ops.axes import Axes, AxesLike, resolve_axes
from llgrad.ops.elementwise import clamp, widen
from llgrad.ops.movement import squeeze
from llgrad.tensor.base import DTypeLike, Operand, TensorBase, dtype_of
from llgrad.tensor.promotion import accumulating, as_node, promote
from llgrad.tensor.spellings import spelled


class _PairField:
    """Makes `x.max(dim).values` raise an error that says what to write.

    Other tensors lack the attribute.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, tensor: TensorBase | None, owner: type) -> Any:
        if tensor is not None:
            tensor._refuse_as_pair()
        raise AttributeError(f"'{owner.__name__}' object has no attribute '{self._name}'")


def _has_unbiased(self: Any, /, *args: Any) -> bool:
    """Whether the positional arguments look like PyTorch's `var(unbiased)` or `var(dim, unbiased,
    keepdim)`."""
    if len(args) == 3:  # two equal flags mean the same in either order
        return isinstance(args[2], bool) and args[1] != args[2]
    return bool(args) and isinstance(args[-1], bool)


class Reductions(TensorBase):
    values, indices = _PairField(), _PairField()

    def _reduced(
        self, x: UOp, axis: AxesLike, keepdim: bool, build: Callable[[UOp, Axes], UOp]
    ) -> Self:
        # As in PyTorch, an empty tuple means every axis.
        axes = resolve_axes(
            None if isinstance(axis, (tuple, list)) and not axis else axis, self.ndim
        )
        result = build(x, axes)
        return self._new(result if keepdim else squeeze(result, axes))

    def _combined(self, x: UOp, op: Op, axis: AxesLike, keepdim: bool) -> Self:
        return self._reduced(x, axis, keepdim, lambda x, axes: reductions.reduce(x, op, axes))

    def _summand(self, dtype: DTypeLike | None) -> UOp:
        return self.uop.cast(accumulating(self.dtype) if dtype is None else dtype_of(dtype))

    def _floats_as(self, dtype: DTypeLike | None) -> UOp:
        if dtype is None:
            return self._floats()
        if not is_inexact(wanted := dtype_of(dtype)):
            raise TypeError(f"the result must be a float, not {wanted}")
        return self.uop.cast(wanted)

    def sum(
        self, axis: AxesLike = None, keepdim: bool = False, dtype: DTypeLike | None = None
    ) -> Self:
        """The sum along some axes, or all. Bools and integers add up as int64.

        `keepdim` keeps those axes, with extent 1. The elements are first cast to any `dtype`.

        >>> Tensor([[1, 2], [3, 4]]).sum(0).tolist()
        [4, 6]
        """
        return self._reduced(self._summand(dtype), axis, keepdim, reductions.total)

    def prod(
        self, axis: AxesLike = None, keepdim: bool = False, dtype: DTypeLike | None = None
    ) -> Self:
        """The product along some axes, or all. The arguments are as for `sum`.

        >>> Tensor([2, 3, 4]).prod().item()
        24
        """
        return self._combined(self._summand(dtype), Op.MUL, axis, keepdim)

    def any(self, axis: AxesLike = None, keepdim: bool = False) -> Self:
        """Whether some element is true, along some axes or all.

        >>> Tensor([[0, 1], [0, 0]]).any(1).tolist()
        [True, False]
        """
        return self._combined(self.uop.cast(BOOL), Op.MAX, axis, keepdim)

    def all(self, axis: AxesLike = None, keepdim: bool = False) -> Self:
        """Whether every element is true, along some axes or all.

        >>> Tensor([[1, 1], [0, 1]]).all(1).tolist()
        [True, False]
        """
        return self._combined(self.uop.cast(BOOL), Op.MIN, axis, keepdim)

    def _extremes(self, op: Op, dim: AxesLike, keepdim: bool, axis: AxesLike) -> Self:
        name = "max" if op is Op.MAX else "min"
        if isinstance(dim, TensorBase):
            raise TypeError(f"{name} takes axes: to compare two tensors, use {name}imum(other)")
        if dim is not None and axis is not None:
            raise TypeError(f"{name}() got one argument twice, as dim and axis")
        build = lambda x, axes: reductions.extreme(x, op, axes)
        result = self._reduced(self.uop, axis if dim is None else dim, keepdim, build)
        if dim is not None and not isinstance(dim, (tuple, list)):
            result._extreme = name
        return result

    def max(self, dim: AxesLike = None, keepdim: bool = False, *, axis: AxesLike = None) -> Self:
        """The greatest values. Equal ones share the gradient. `argmax` gives their positions.

        `x.max(1)[0]` and `values, indices = x.max(1)` are refused, since PyTorch gives a pair
        there. The result of `x.max(axis=1)` is a tensor like any other.

        >>> Tensor([[1, 5], [3, 2]]).max(axis=1).tolist()
        [5, 3]
        """
        return self._extremes(Op.MAX, dim, keepdim, axis)

    def min(self, dim: AxesLike = None, keepdim: bool = False, *, axis: AxesLike = None) -> Self:
        """The least values, as `max` gives the greatest.

        >>> Tensor([[1, 5], [3, 2]]).min(axis=1).tolist()
        [1, 2]
        """
        return self._extremes(Op.MIN, dim, keepdim, axis)

    def argmax(self, axis: int | None = None, keepdim: bool = False) -> Self:
        """The first position of the greatest value or of a NaN. With no axis, a flat position.

        >>> Tensor([1, 5, 5]).argmax().item()
        1
        """
        build = lambda x, axes: reductions.arg_extreme(x, Op.MAX, axes)
        return self._reduced(self.uop, axis, keepdim, build)

    def argmin(self, axis: int | None = None, keepdim: bool = False) -> Self:
        """As `argmax`, for the least value.

        >>> Tensor([5, 1, 1]).argmin().item()
        1
        """
        build = lambda x, axes: reductions.arg_extreme(x, Op.MIN, axes)
        return self._reduced(self.uop, axis, keepdim, build)

    def mean(
        self, axis: AxesLike = None, keepdim: bool = False, dtype: DTypeLike | None = None
    ) -> Self:
        """The mean along some axes, or all. The arguments are as for `sum`.

        >>> Tensor([[1, 2], [3, 4]]).mean(1).tolist()
        [1.5, 3.5]
        """
        return self._reduced(self._floats_as(dtype), axis, keepdim, reductions.mean)

    @spelled(_has_unbiased)
    def var(self, axis: AxesLike = None, keepdim: bool = False, correction: float = 1) -> Self:
        """The variance: the sum of squared deviations, over the count less `correction`.

        >>> Tensor([1.0, 3.0]).var().item()
        2.0
        """
        build = lambda x, axes: reductions.variance(x, axes, correction)
        return self._reduced(self._floats(), axis, keepdim, build)

    @spelled(_has_unbiased)
    def std(self, axis: AxesLike = None, keepdim: bool = False, correction: float = 1) -> Self:
        """The standard deviation: the square root of `var`.

        >>> Tensor([1.0, 3.0]).std(correction=0).item()
        1.0
        """
        build = lambda x, axes: reductions.deviation(x, axes, correction)
        return self._reduced(self._floats(), axis, keepdim, build)

    @spelled(_has_unbiased)
    def var_mean(
        self, axis: AxesLike = None, keepdim: bool = False, correction: float = 1
    ) -> tuple[Self, Self]:
        """`var` and `mean`.

        >>> [x.item() for x in Tensor([1.0, 5.0]).var_mean()]
        [8.0, 3.0]
        """
        return self.var(axis, keepdim=keepdim, correction=correction), self.mean(axis, keepdim)

    @spelled(_has_unbiased)
    def std_mean(
        self, axis: AxesLike = None, keepdim: bool = False, correction: float = 1
    ) -> tuple[Self, Self]:
        """`std` and `mean`.

        >>> [x.item() for x in Tensor([1.0, 5.0]).std_mean(correction=0)]
        [2.0, 3.0]
        """
        return self.std(axis, keepdim=keepdim, correction=correction), self.mean(axis, keepdim)

    def norm(self, p: float | str = 2, dim: AxesLike = None, keepdim: bool = False) -> Self:
        """The `p`-norm of the elements along some axes, or all. `p` may be `math.inf`.

        >>> Tensor([3.0, 4.0]).norm().item()
        5.0
        """
        order = 2 if p == "fro" else float(p)
        build = lambda x, axes: reductions.vector_norm(x, axes, order)
        return self._reduced(self._floats(), dim, keepdim, build)

    def normalize(self, p: float = 2.0, dim: AxesLike = 1, eps: float = 1e-12) -> Self:
        """Divided by its `p`-norm along `dim`, or by `eps` if that is more.

        >>> Tensor([[1.0, 3.0]]).normalize(p=1).tolist()
        [[0.25, 0.75]]
        """
        wide = self._new(widen(x := self._floats()))
        size = wide.norm(p, dim, keepdim=True).uop
        divisor = clamp(size, as_node(eps, size.dtype), None)
        return self._new((wide.uop / divisor.cast(wide.dtype)).cast(x.dtype))

    def logsumexp(self, axis: AxesLike = None, keepdim: bool = False) -> Self:
        """`x.exp().sum(axis).log()`, with no overflow or underflow.

        >>> Tensor([1000.0, 1000.0]).logsumexp().item()
        1000.693...
        """
        return self._reduced(self._floats(), axis, keepdim, reductions.logsumexp)

    def softmax(self, axis: AxesLike = -1, dtype: DTypeLike | None = None) -> Self:
        """The exponentials, scaled to add up to 1 along `axis`.

        >>> Tensor([0.0, 1.0]).softmax().tolist()
        [0.268..., 0.731...]
        """
        return self._reduced(self._floats_as(dtype), axis, True, reductions.softmax)

    def log_softmax(self, axis: AxesLike = -1, dtype: DTypeLike | None = None) -> Self:
        """The logarithm of `softmax`, with no underflow.

        >>> Tensor([0.0, 1.0]).log_softmax().tolist()
        [-1.313..., -0.313...]
        """
        return self._reduced(self._floats_as(dtype), axis, True, reductions.log_softmax)

    logsoftmax = log_softmax

    def layernorm(self, axis: AxesLike = -1, eps: float = 1e-5) -> Self:
        """Zero mean and unit variance along the axes, with no learned scale.

        >>> Tensor([1.0, 2.0, 3.0]).layernorm().tolist()
        [-1.224..., 0.0, 1.224...]
        """
        build = lambda x, axes: reductions.normalize(x, axes, eps)
        return self._reduced(self._floats(), axis, True, build)

    def cumsum(self, axis: int = 0, dtype: DTypeLike | None = None) -> Self:
        """The running sum along `axis`.

        >>> Tensor([1, 2, 3]).cumsum().tolist()
        [1, 3, 6]
        """
        return self._new(reductions.scan(self._summand(dtype), Op.ADD, self._axis(axis)))

    def cumprod(self, axis: int = 0, dtype: DTypeLike | None = None) -> Self:
        """The running product along `axis`.

        >>> Tensor([2, 3, 4]).cumprod().tolist()
        [2, 6, 24]
        """
        return self._new(reductions.scan(self._summand(dtype), Op.MUL, self._axis(axis)))

    def logcumsumexp(self, dim: int) -> Self:
        """`x.exp().cumsum(dim).log()`, with no overflow or underflow.

        >>> Tensor([0.0, 0.0]).logcumsumexp(0).tolist()
        [0.0, 0.693...]
        """
        return self._new(reductions.logcumsumexp(self._floats(), self._axis(dim)))

    def matmul(self, other: Operand, dtype: DTypeLike | None = None) -> Self:
        """The matrix product. A vector acts as one row or column, and batch axes broadcast.

        As for `sum`, the operands are first cast to `dtype` if that is given.

        >>> Tensor([[1, 2], [3, 4]]).matmul(Tensor([1, 10])).tolist()
        [21, 43]
        """
        a, b = self._factors(other) if dtype is None else self._promoted(other)
        wanted = a.dtype if dtype is None else dtype_of(dtype)
        return self._new(linalg.product(a.cast(wanted), b.cast(wanted)))

    dot = __matmul__ = matmul

    def __rmatmul__(self, other: Operand) -> Self:
        return self._new(contraction.matmul(*reversed(self._factors(other))))

    @classmethod
    def einsum(cls, formula: str, *operands: Any) -> Self:
        """A sum of products of the `operands`, by a `formula` in Einstein's notation.

        >>> Tensor.einsum("i,j->ij", Tensor([1, 2]), Tensor([1, 10])).tolist()
        [[1, 10], [2, 20]]
        """
        if len(operands) == 1 and isinstance(operands[0], list | tuple):
            operands = tuple(operands[0])
        if not operands or not isinstance(operands[0], TensorBase):
            raise TypeError("einsum takes a formula and then tensors")
        first: Self = operands[0]  # type: ignore[assignment]
        nodes = [first._node(operand) for operand in operands]
        nodes = [*map(first._autocast, nodes)] if nodes[1:] else nodes
        dtype = reduce(promote, [node.dtype for node in nodes])
        return first._new(contraction.einsum(formula, [node.cast(dtype) for node in nodes]))
