"""Sorting, running extremes, medians and quantiles."""

import operator
from typing import Any, Generic, NamedTuple, Self, TypeVar

from llgrad.ir.dtype import FLOAT64, INT64, is_complex, is_float
from llgrad.ir.ops import Op, Shape
from llgrad.ir.uop import GRAD, UOp
from llgrad.ops import quantiles, reductions, sorting
from llgrad.ops.axes import as_number, reduced_shape, resolve_axes
from llgrad.ops.elementwise import is_nan
from llgrad.ops.indexing import take_last
from llgrad.ops.movement import coordinate, reshape, unsqueeze
from llgrad.ops.wrappers import detach, with_gradient
from llgrad.tensor.base import Operand, TensorBase
from llgrad.tensor.promotion import as_node

T = TypeVar("T")


class ValuesAndIndices(NamedTuple, Generic[T]):
    """The result of `sort`, `topk` and the like."""

    values: T
    indices: T


def _shared_among_equals(node: UOp, gradient: UOp) -> tuple[UOp]:
    row = node.src[1]
    is_same = row.eq(node) | (row.ne(row) & node.ne(node))
    return (is_same.where(gradient / reductions.reduce_all(is_same.cast(row.dtype), Op.ADD), 0),)


class Ordering(TensorBase):
    def _running(self, op: Op, dim: int) -> ValuesAndIndices[Self]:
        x, axis = self._ordered(), self._axis(dim)
        values = reductions.scan(x, op, axis)
        places = coordinate(x.shape, axis) if x.shape else as_node(0, INT64)
        places = (x.eq(values) | is_nan(x)).where(places, 0)
        return ValuesAndIndices(self._new(values), self._new(reductions.scan(places, Op.MAX, axis)))

    def cummax(self, dim: int) -> ValuesAndIndices[Self]:
        """The greatest value so far along `dim`, and its latest position.

        >>> [x.tolist() for x in Tensor([1, 5, 3]).cummax(0)]
        [[1, 5, 5], [0, 1, 1]]
        """
        return self._running(Op.MAX, dim)

    def cummin(self, dim: int) -> ValuesAndIndices[Self]:
        """As `cummax`, for the least.

        >>> Tensor([5, 1, 3]).cummin(0).values.tolist()
        [5, 1, 1]
        """
        return self._running(Op.MIN, dim)

    def sort(
        self, dim: int = -1, descending: bool = False, *, stable: bool = True
    ) -> ValuesAndIndices[Self]:
        """The sorted values and their old positions. Equal ones keep their order; NaN is greatest.

        >>> [x.tolist() for x in Tensor([30, 10, 20]).sort()]
        [[10, 20, 30], [1, 2, 0]]
        """
        values, order = sorting.sort(self._ordered(), self._axis(dim), descending)
        return ValuesAndIndices(self._new(values), self._new(order))

    def argsort(self, dim: int = -1, descending: bool = False, *, stable: bool = True) -> Self:
        """The positions that `sort` gives.

        >>> Tensor([30, 10, 20]).argsort().tolist()
        [1, 2, 0]
        """
        return self._new(sorting.argsort(self._ordered(), self._axis(dim), descending))

    def topk(
        self, k: int, dim: int = -1, largest: bool = True, sorted_: bool = True
    ) -> ValuesAndIndices[Self]:
        """The `k` greatest or least values and their positions, in order even if not `sorted_`.

        >>> Tensor([30, 10, 20]).topk(2).values.tolist()
        [30, 20]
        """
        values, order = sorting.sort(self._ordered(), self._axis(dim), largest, operator.index(k))
        return ValuesAndIndices(self._new(values), self._new(order))

    def kthvalue(self, k: int, dim: int = -1, keepdim: bool = False) -> ValuesAndIndices[Self]:
        """The `k`th least values along an axis, from 1, and the first positions that have them.

        >>> Tensor([30, 10, 20]).kthvalue(2).values.item()
        20
        """
        rows = self._rows(dim, "kthvalue")
        if not 1 <= k <= as_number(rows.shape[-1]):
            raise ValueError(f"k={k} is out of range for axis {dim} of shape {self.shape}")
        return self._found(rows, sorting.ranked(detach(rows), as_node(k - 1, INT64)), dim, keepdim)

    def median(self, dim: int | None = None, keepdim: bool = False) -> Any:
        """The lower of the two middle values, as in PyTorch. `quantile(0.5)` gives their mean.

        With a `dim`, it gives values and positions.

        >>> Tensor([4, 1, 3, 2]).median().item()
        2
        """
        return self._median(dim, keepdim, skip_nan=False)

    def nanmedian(self, dim: int | None = None, keepdim: bool = False) -> Any:
        """As `median`, of the values that aren't NaN.

        >>> Tensor([1.0, np.nan, 5.0, 3.0]).nanmedian().item()
        3.0
        """
        return self._median(dim, keepdim, skip_nan=True)

    def quantile(
        self,
        q: Operand,
        dim: int | None = None,
        keepdim: bool = False,
        *,
        interpolation: str = "linear",
    ) -> Self:
        """The values that a share `q` of the elements lies below, along `dim` or in all.

        A vector `q` gives the result a first axis. `interpolation` is "linear", "lower", "higher",
        "midpoint" or "nearest".

        >>> Tensor([0.0, 10.0]).quantile(0.25).item()
        2.5
        """
        return self._quantile(q, dim, keepdim, interpolation, skip_nan=False)

    def nanquantile(
        self,
        q: Operand,
        dim: int | None = None,
        keepdim: bool = False,
        *,
        interpolation: str = "linear",
    ) -> Self:
        """As `quantile`, of the values that aren't NaN.

        >>> Tensor([0.0, np.nan, 10.0]).nanquantile(0.25).item()
        2.5
        """
        return self._quantile(q, dim, keepdim, interpolation, skip_nan=True)

    def _ordered(self) -> UOp:
        if is_complex(self.dtype):
            raise TypeError(f"can't sort {self.dtype}: complex numbers have no order")
        return self.uop

    def _rows(self, dim: int | None, name: str) -> UOp:
        x = reshape(self.uop, self._extents or (1,))
        rows = sorting.as_rows(x, resolve_axes(dim, len(x.shape)))
        if rows.shape[-1] == 0 or is_complex(x.dtype):
            raise ValueError(f"{name} needs real values, but got {x.dtype} of shape {self.shape}")
        return rows

    def _kept(self, x: UOp, dim: int | None, keepdim: bool, first: Shape = ()) -> Self:
        kept = reduced_shape(self._extents, resolve_axes(dim, self.ndim))
        return self._new(reshape(x, (*first, *kept)) if keepdim else x)

    def _found(self, rows: UOp, values: UOp, dim: int, keepdim: bool) -> ValuesAndIndices[Self]:
        """Values of each row with their positions, which alone get a gradient."""
        last = len(rows.shape) - 1
        wanted = unsqueeze(values, last)
        is_same = rows.eq(wanted) | (rows.ne(rows) & wanted.ne(wanted))
        places = reshape(reductions.arg_extreme(is_same, Op.MAX, (last,)), values.shape)
        values = take_last(rows, places) if rows.flags & GRAD else values
        return ValuesAndIndices(self._kept(values, dim, keepdim), self._kept(places, dim, keepdim))

    def _median(self, dim: int | None, keepdim: bool, skip_nan: bool) -> Any:
        rows = self._rows(dim, "median")
        rank = ((quantiles.count_values(rows, skip_nan) - 1) >> 1).apply(Op.MAX, 0)
        values = quantiles.nan_unless_skipped(rows, sorting.ranked(detach(rows), rank), skip_nan)
        if dim is not None:
            return self._found(rows, values, dim, keepdim)
        if rows.flags & GRAD:  # equal values share it
            values = with_gradient(values, (rows,), _shared_among_equals)
        return self._kept(values, dim, keepdim)

    def _quantile(
        self, q: Operand, dim: int | None, keepdim: bool, how: str, skip_nan: bool
    ) -> Self:
        if how not in ("linear", "lower", "higher", "midpoint", "nearest"):
            raise ValueError(f"unknown interpolation {how!r}")
        if not is_float(self.dtype):
            raise TypeError(f"quantile needs floats, not {self.dtype}")
        share = self._node(q, FLOAT64 if self._cell.device.renderer.has_float64 else self.dtype)
        if share.shape[1:] or (share.op is Op.CONST and not 0 <= share.arg <= 1):
            raise ValueError("q must be a number from 0 to 1, or a vector of those")
        share = share if share.op is Op.CONST else quantiles.checked(share)
        found = quantiles.quantile(self._rows(dim, "quantile"), share, how, self.dtype, skip_nan)
        return self._kept(found, dim, keepdim, share.shape)
