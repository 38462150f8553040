"""Products with a sparse matrix in CSR form: its values, their columns, and each row's start.

Each procedure also gives a flag, which says whether the columns and the starts were all in range.
Several threads may store to it, but all store the same value. Nothing is read or written out of
bounds.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from llgrad.ir.dtype import BOOL, INT64, DType
from llgrad.ir.ops import Shape, Size
from llgrad.ir.uop import GRAD, UOp, const
from llgrad.lower.composite import Labels
from llgrad.lower.procedure import LoopProcedure
from llgrad.ops.axes import static

if TYPE_CHECKING:
    from llgrad.lower.control.writer import LoopArray, LoopWriter


Checked = Callable[[UOp, Size], Size]  # gives an integer as an index into an extent


def _row(matrix: Sequence[LoopArray], i: Size, index: Checked) -> tuple[LoopArray, LoopArray]:
    """The values and the columns of the entries in row `i`."""
    values, columns, starts = matrix
    end = index(starts[i + 1], values.shape[0] + 1)
    entries = slice(index(starts[i], end + 1), end)
    return values[entries], columns[entries]


def _constant_matrix(node: UOp) -> Sequence[UOp]:
    if node.src[0].flags & GRAD:
        raise RuntimeError("a gradient can't flow into the values of a sparse matrix")
    return node.src[:3]


class _OnRows(LoopProcedure):
    longest_exact = 8

    def dtype(self, operands: Sequence[UOp], result: int) -> DType:
        return BOOL if result else operands[0].dtype

    def domain(self, operands: Sequence[UOp]) -> tuple[Shape, dict[str, Size]]:
        """The batch and the labels' extents. There is one row fewer than there are starts."""
        batch, extents = super().domain(operands)
        return batch, {"m": extents["s"] - 1, **extents}


@dataclass(frozen=True)
class SparseProduct(_OnRows):
    """`a @ x`. Each sum keeps the order of its row's entries."""

    labels = Labels(("e", "e", "s", "nk"), ("mk", ""))

    def loops(self, w: LoopWriter, /, *arrays: LoopArray) -> None:
        *matrix, x, y, flag = arrays
        flag[()] = True
        for i in w.each(y.shape[0], unrolled=1):
            with w.validating(flag) as index:
                _multiply_row(w, *_row(matrix, i, index), index, x, y[i])

    def gradient(self, node: UOp, gradient: UOp) -> Sequence[UOp | None]:
        transposed = TransposedProduct(static(node.src[3].shape[-2]))
        return None, None, None, transposed.result((*_constant_matrix(node), gradient), 0)


def _multiply_row(
    w: LoopWriter, values: LoopArray, columns: LoopArray, index: Checked, x: LoopArray, y: LoopArray
) -> None:
    """One row of the product. A few columns are summed in registers, and more in memory."""
    height, width = x.shape
    held = width if isinstance(width, int) and width <= _OnRows.longest_exact else 0
    for c in w.each(held, width):
        y[c] = 0

    def step(at: Size, sums: list[UOp]) -> list[UOp]:
        j, value = index(columns[at], height), values[at]
        for c in w.each(held, width):
            y[c] += value * x[j, c]
        return [total + value * x[j, c] for c, total in enumerate(sums)]

    for c, total in enumerate(w.carry(values.shape[0], step, [const(0, y.dtype)] * held)):
        y[c] = total


@dataclass(frozen=True)
class TransposedProduct(_OnRows):
    """`a.T @ x`. Rows add to the same places, so they keep to one thread."""

    width: int  # of the matrix

    labels = Labels(("e", "e", "s", "mk"), ("nk", ""))

    def domain(self, operands: Sequence[UOp]) -> tuple[Shape, dict[str, Size]]:
        batch, extents = super().domain(operands)
        return batch, {**extents, "n": self.width}

    def loops(self, w: LoopWriter, /, *arrays: LoopArray) -> None:
        *matrix, x, y, flag = arrays
        flag[()] = True
        for j in w.each(y.shape[0], unrolled=1):
            for c in w.each(y.shape[1]):
                y[j, c] = 0
        with w.validating(flag) as index:
            for i in w.range(x.shape[0], unrolled=1):
                values, columns = _row(matrix, i, index)
                for at in w.range(values.shape[0]):
                    j, value = index(columns[at], y.shape[0]), values[at]
                    for c in w.each(y.shape[1]):
                        y[j, c] += value * x[i, c]

    def gradient(self, node: UOp, gradient: UOp) -> Sequence[UOp | None]:
        return None, None, None, SparseProduct().result((*_constant_matrix(node), gradient), 0)


@dataclass(frozen=True)
class SparseDiagonal(_OnRows):
    """The diagonal. A row may have any number of entries on it, which are summed."""

    labels = Labels(("e", "e", "s"), ("m", ""))

    def loops(self, w: LoopWriter, /, *arrays: LoopArray) -> None:
        *matrix, y, flag = arrays
        flag[()] = True
        for i in w.each(y.shape[0], unrolled=1):
            with w.validating(flag) as index:
                y[i] = _entry(w, *_row(matrix, i, index), i)

    def gradient(self, node: UOp, gradient: UOp) -> Sequence[UOp | None]:
        return [None for _ in _constant_matrix(node)]


def _entry(w: LoopWriter, values: LoopArray, columns: LoopArray, column: Size) -> UOp:
    def step(at: Size, totals: list[UOp]) -> list[UOp]:
        return [totals[0] + columns[at].cast(INT64).eq(w.value(column)).where(values[at], 0)]

    return w.carry(values.shape[0], step, [const(0, values.dtype)])[0]
