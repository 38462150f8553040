"""How the work-items of a group multiply two panels in local memory, with the sums in registers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from llgrad.ir.dtype import FLOAT32, DType, is_float
from llgrad.ir.index import unravel
from llgrad.ir.ops import Op, Size
from llgrad.ir.uop import UOp, const
from llgrad.lower.gpu.flat import WIDEST_ACCESS
from llgrad.lower.loops.builder import Builder
from llgrad.lower.loops.vectors import lane, shuffle, splat

WARP = 32  # work-items that run in step
FRAGMENT = 16  # matrix instructions work on squares of this side


class Panel(NamedTuple):
    """Some lines of a factor: rows of the left one, or columns of the right."""

    memory: UOp
    start: Size
    line_stride: int
    k_stride: int

    def at(self, line: Size, k: Size) -> Size:
        return self.start + line * self.line_stride + k * self.k_stride


class Piece(NamedTuple):
    """Sums for consecutive columns."""

    row: Size
    column: Size
    value: UOp


class Multiplier(Protocol):
    """Computes a tile of `rows` by `columns`, from panels that are `depth` deep.

    The result comes in slabs of `slab_rows` whole rows. Each is the sum of `slices` parts, which
    lie one below another.
    """

    @property
    def dtype(self) -> DType: ...  # of the panels
    @property
    def rows(self) -> int: ...
    @property
    def columns(self) -> int: ...
    @property
    def depth(self) -> int: ...
    @property
    def items(self) -> int: ...
    @property
    def slices(self) -> int: ...
    @property
    def slab_rows(self) -> int: ...
    @property
    def reads_along_k(self) -> bool: ...  # whether a panel may be contiguous along k

    def zeros(self) -> list[UOp]: ...

    def multiply(
        self, builder: Builder, item: Size, left: Panel, right: Panel, sums: list[UOp]
    ) -> list[UOp]: ...

    def slabs(self, item: Size, sums: Sequence[UOp]) -> list[list[Piece]]: ...


@dataclass(frozen=True)
class RegisterTiles:
    """Each work-item adds up outer products for `item_rows` by `item_columns` results.

    Its rows and columns are short vectors spread over the tile, so that neighbouring items read
    neighbouring memory. With several `slices`, each set of items takes a share of the depth.
    """

    dtype: DType
    rows: int
    columns: int
    depth: int
    item_rows: int
    item_columns: int
    slices: int = 1

    reads_along_k = False

    @property
    def items(self) -> int:
        return self.rows // self.item_rows * (self.columns // self.item_columns) * self.slices

    @property
    def slab_rows(self) -> int:
        return self.rows // self.item_rows * self._lanes(self.item_rows)

    def zeros(self) -> list[UOp]:
        lanes = self._lanes(self.item_columns)
        return [splat(const(0, self.dtype), lanes)] * (self.item_rows * self.item_columns // lanes)

    def multiply(
        self, builder: Builder, item: Size, left: Panel, right: Panel, sums: list[UOp]
    ) -> list[UOp]:
        part, row, column = self._position(item)
        high, wide = self._lanes(self.item_rows), self._lanes(self.item_columns)
        share = self.depth // self.slices
        for step in range(share):
            k = part * share + step
            lefts = [
                builder.load(left.memory, left.at(row + first, k), high)
                for first in range(0, self.rows, self.slab_rows)
            ]
            rights = [
                builder.load(right.memory, right.at(x, k), wide) for x in self._columns(column)
            ]
            pairs = [(lane(a, at), b) for a in lefts for at in range(high) for b in rights]
            sums = [
                builder.emit(a.apply(Op.FMA, b, total) if is_float(self.dtype) else a * b + total)
                for (a, b), total in zip(pairs, sums)
            ]
        return sums

    def slabs(self, item: Size, sums: Sequence[UOp]) -> list[list[Piece]]:
        part, row, column = self._position(item)
        values = iter(sums)
        return [
            [
                Piece(part * self.slab_rows + row + at, x, next(values))
                for at in range(self._lanes(self.item_rows))
                for x in self._columns(column)
            ]
            for _ in range(0, self.rows, self.slab_rows)
        ]

    def _lanes(self, count: int) -> int:
        return min(count, 4, WIDEST_ACCESS // self.dtype.itemsize)

    def _columns(self, first: Size) -> list[Size]:
        step = self.columns // self.item_columns * self._lanes(self.item_columns)
        return [first + at for at in range(0, self.columns, step)]

    def _position(self, item: Size) -> tuple[Size, Size, Size]:
        """An item's slice, and its first row and column."""
        down, across = self.rows // self.item_rows, self.columns // self.item_columns
        part, row, column = unravel(item, (self.slices, down, across))
        return part, row * self._lanes(self.item_rows), column * self._lanes(self.item_columns)


class MatrixInstructions(Protocol):
    """What a warp does together. A block is 8 by 8 halves, in one uint32 of each item: item i has
    elements 2*(i % 4) and the next, of row i // 4."""

    def load(self, builder: Builder, memory: UOp, index: Size, transposed: bool) -> UOp:
        """Four blocks, as a vector. Item i gives the index of row i % 8 of block i // 8."""

    def multiply(self, builder: Builder, left: UOp, right: UOp, sums: UOp) -> UOp:
        """Add the product of 16 rows and 8 columns, 16 deep, to two blocks of float32.

        The rows of the operands' blocks run along k. `left` has the upper and the lower block
        for the first half of k, and then those for the second. `right` has one for each half.
        """


@dataclass(frozen=True)
class MatrixTiles:
    """Each warp multiplies halves with matrix instructions, for `warp_rows` by `warp_columns`."""

    dtype: DType
    rows: int
    columns: int
    depth: int
    warp_rows: int
    warp_columns: int
    instructions: MatrixInstructions

    slices = 1
    reads_along_k = True

    @property
    def items(self) -> int:
        return self.rows // self.warp_rows * (self.columns // self.warp_columns) * WARP

    @property
    def slab_rows(self) -> int:
        return self.rows // self.warp_rows * FRAGMENT

    def zeros(self) -> list[UOp]:
        return [splat(const(0, FLOAT32), 4)] * (self.warp_rows * self.warp_columns // (4 * WARP))

    def multiply(
        self, builder: Builder, item: Size, left: Panel, right: Panel, sums: list[UOp]
    ) -> list[UOp]:
        row, column = self._position(item)
        near, far = item // 8 % 2 * 8, item // 16 % 2 * 8  # which block this item points at

        def load(panel: Panel, line: Size, k: Size) -> UOp:
            index = panel.at(line, k) + item % 8 * max(panel.line_stride, panel.k_stride)
            return self.instructions.load(builder, panel.memory, index, panel.k_stride != 1)

        for k in range(0, self.depth, FRAGMENT):
            lefts = [
                load(left, row + at + near, k + far) for at in range(0, self.rows, self.slab_rows)
            ]
            squares = [
                load(right, column + at + far, k + near)
                for at in range(0, self.warp_columns, FRAGMENT)
            ]
            rights = [shuffle([square], half) for square in squares for half in ((0, 1), (2, 3))]
            pairs = [(a, b) for a in lefts for b in rights]
            sums = [
                self.instructions.multiply(builder, a, b, total)
                for (a, b), total in zip(pairs, sums)
            ]
        return sums

    def slabs(self, item: Size, sums: Sequence[UOp]) -> list[list[Piece]]:
        row, column = self._position(item)
        row, column = row + item // 4 % 8, column + item % 4 * 2
        across = self.warp_columns // 8
        return [
            [
                Piece(row + 8 * half, column + 8 * at, shuffle([total], (2 * half, 2 * half + 1)))
                for at, total in enumerate(sums[first : first + across])
                for half in (0, 1)
            ]
            for first in range(0, len(sums), across)
        ]

    def _position(self, item: Size) -> tuple[Size, Size]:
        """The first row and column of an item's warp."""
        warp, across = item // WARP, self.columns // self.warp_columns
        return warp // across * FRAGMENT, warp % across * self.warp_columns
