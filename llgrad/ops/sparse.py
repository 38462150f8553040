"""Products with a sparse matrix in compressed rows: its values, their columns, and where each row
starts among those.

Each procedure also gives whether the columns and the starts were all in range. Those that aren't
are clamped, so nothing is read or written out of bounds.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from llgrad.ir.dtype import BOOL, INT64, UINT64, DType
from llgrad.ir.ops import Shape, Size
from llgrad.ir.uop import UOp, const
from llgrad.lower.composite import Labels
from llgrad.lower.procedure import LoopProcedure
from llgrad.ops.axes import static

if TYPE_CHECKING:
    from llgrad.lower.control.writer import LoopArray, LoopWriter


class _Row(NamedTuple):
    """The entries of one row, and whether its ends were in range and in order."""

    values: LoopArray
    columns: LoopArray
    is_valid: UOp

    @classmethod
    def of(cls, w: LoopWriter, matrix: Sequence[LoopArray], i: Size) -> _Row:
        values, columns, starts = matrix
        first, last = starts[i].cast(INT64), starts[i + 1].cast(INT64)
        entries = slice(*[w.index(x, values.shape[0] + 1) for x in (first, last)])
        is_valid = (first >= 0) & (first <= last) & (last <= w.value(values.shape[0]))
        return cls(values[entries], columns[entries], is_valid)

    def column(self, w: LoopWriter, at: Size, width: Size) -> tuple[Size, UOp]:
        """An entry's column, and whether that was in range."""
        given = self.columns[at].cast(INT64)
        return w.index(given, width), given.cast(UINT64) < w.value(width).cast(UINT64)


class _OnRows(LoopProcedure):
    longest_exact = 8

    def dtype(self, operands: Sequence[UOp], result: int) -> DType:
        return BOOL if result else operands[0].dtype

    def domain(self, operands: Sequence[UOp]) -> tuple[Shape, dict[str, Size]]:
        """There is one more start than there are rows."""
        batch, extents = super().domain(operands)
        return batch, {"m": extents["s"] - 1, **extents}


def _report(w: LoopWriter, is_valid: UOp, flag: LoopArray) -> None:
    """Threads may meet here, but they all store the same."""
    with w.when(~is_valid):
        flag[()] = False


@dataclass(frozen=True)
class SparseProduct(_OnRows):
    """`a @ x`. Each sum keeps the order of its row's entries."""

    labels = Labels(("e", "e", "s", "nk"), ("mk", ""))

    def loops(self, w: LoopWriter, /, *arrays: LoopArray) -> None:
        *matrix, x, y, flag = arrays
        flag[()] = True
        for i in w.each(y.shape[0], unrolled=1):
            _report(w, _multiply_row(w, _Row.of(w, matrix, i), x, y[i]), flag)

    def gradient(self, node: UOp, gradient: UOp) -> Sequence[UOp | None]:
        *matrix, x = node.src
        return (
            None,
            None,
            None,
            TransposedProduct(static(x.shape[-2])).result((*matrix, gradient), 0),
        )


def _multiply_row(w: LoopWriter, row: _Row, x: LoopArray, y: LoopArray) -> UOp:
    """A few columns have their sums in registers, and more in the result itself."""
    height, width = x.shape
    held = width if isinstance(width, int) and width <= _OnRows.longest_exact else 0
    for c in w.each(held, width):
        y[c] = 0

    def step(at: Size, carried: list[UOp]) -> list[UOp]:
        (j, is_inside), value = row.column(w, at, height), row.values[at]
        for c in w.each(held, width):
            y[c] += value * x[j, c]
        return [carried[0] & is_inside, *[z + value * x[j, c] for c, z in enumerate(carried[1:])]]

    is_valid, *sums = w.carry(
        row.values.shape[0], step, [row.is_valid, *[const(0, y.dtype)] * held]
    )
    for c, total in enumerate(sums):
        y[c] = total
    return is_valid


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
        for i in w.range(x.shape[0], unrolled=1):
            row = _Row.of(w, matrix, i)
            _report(w, row.is_valid, flag)
            for at in w.range(row.values.shape[0]):
                (j, is_inside), value = row.column(w, at, y.shape[0]), row.values[at]
                _report(w, is_inside, flag)
                for c in w.each(y.shape[1]):
                    y[j, c] += value * x[i, c]

    def gradient(self, node: UOp, gradient: UOp) -> Sequence[UOp | None]:
        return None, None, None, SparseProduct().result((*node.src[:3], gradient), 0)


@dataclass(frozen=True)
class SparseDiagonal(_OnRows):
    """The sum of each row's entries in its own column, of which there may be any number."""

    labels = Labels(("e", "e", "s"), ("m", ""))

    def loops(self, w: LoopWriter, /, *arrays: LoopArray) -> None:
        *matrix, y, flag = arrays
        flag[()] = True
        for i in w.each(y.shape[0], unrolled=1):
            row = _Row.of(w, matrix, i)
            _report(w, row.is_valid, flag)
            y[i] = _entry(w, row, i)


def _entry(w: LoopWriter, row: _Row, column: Size) -> UOp:
    def step(at: Size, totals: list[UOp]) -> list[UOp]:
        is_there = row.columns[at].cast(INT64).eq(w.value(column))
        return [totals[0] + is_there.where(row.values[at], 0)]

    return w.carry(row.values.shape[0], step, [const(0, row.values.dtype)])[0]
