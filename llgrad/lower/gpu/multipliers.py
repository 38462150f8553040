"""How the work-items of a group multiply two panels in local memory, with the sums in registers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from llgrad.ir.dtype import FLOAT32, DType, is_float
from llgrad.ir.ops import Op, Size
from llgrad.ir.uop import UOp, const
from llgrad.lower.gpu.flat import WIDEST_ACCESS
from llgrad.lower.gpu.instructions import WarpgroupInstructions, WarpInstructions
from llgrad.lower.gpu.layouts import WARP, Digit, Panel, PanelShape, RegisterLayout
from llgrad.lower.loops.builder import Builder
from llgrad.lower.loops.vectors import lane, shuffle, splat, stack
from llgrad.lower.machine import lanes_of
from llgrad.lower.multiplier import Multiplier

FRAGMENT = 16  # matrix instructions work on squares of this side
WARPGROUP = 4 * WARP
WARPGROUP_ROWS = 4 * FRAGMENT  # that it multiplies at a time


class PanelMultiplier(Multiplier, Protocol):
    """Computes a tile of `rows` by `columns`, from panels that are `depth` deep.

    The sums are a list of vectors, whose lanes are the registers of `layout`. They come in slabs
    of `slab_rows` whole rows. Each slab is the sum of `slices` parts, which lie one below another.
    """

    @property
    def dtype(self) -> DType: ...  # of the panels
    @property
    def items(self) -> int: ...
    @property
    def slices(self) -> int: ...
    @property
    def slab_rows(self) -> int: ...
    @property
    def layout(self) -> RegisterLayout: ...

    def panel_shape(self, lines: int, along_k: bool) -> PanelShape:
        """The shape of a panel that it can read, in the factor's memory order if possible."""

    def multiply(
        self, builder: Builder, item: Size, left: Panel, right: Panel, sums: Sequence[UOp]
    ) -> list[UOp]: ...

    def finish(self, builder: Builder, sums: Sequence[UOp]) -> list[UOp]:
        """Complete the products that `multiply` has started, so that the sums can be read."""


def registers(vectors: Sequence[UOp]) -> list[UOp]:
    return [lane(vector, at) for vector in vectors for at in range(lanes_of(vector))]


def fragments(scalars: Sequence[UOp]) -> list[UOp]:
    """Group registers in fours, as matrix instructions take them."""
    return [stack(scalars[at : at + 4]) for at in range(0, len(scalars), 4)]


@dataclass(frozen=True)
class RegisterTiles:
    """Each work-item adds up outer products for `item_rows` by `item_columns` results.

    Its rows and columns are short vectors spread over the tile, so that neighbouring items read
    neighbouring memory. With several `slices`, each set of items takes a share of the depth.
    Each two items share their columns, and the next two their rows: NVIDIA's local memory serves
    vectors twice as fast when pairs of items want the same one.

    If it `lags`, each step's operands are multiplied one step later, and are carried after the sums
    until then. That leaves work to do after a barrier, while the next panel's first operands load.
    """

    dtype: DType
    rows: int
    columns: int
    depth: int
    item_rows: int
    item_columns: int
    slices: int = 1
    lags: bool = False

    @property
    def items(self) -> int:
        return self.rows // self.item_rows * (self.columns // self.item_columns) * self.slices

    @property
    def slab_rows(self) -> int:
        return self.rows // self.item_rows * self._lanes(self.item_rows)

    @property
    def layout(self) -> RegisterLayout:
        down, across = self.rows // self.item_rows, self.columns // self.item_columns
        high, wide = self._lanes(self.item_rows), self._lanes(self.item_columns)
        return RegisterLayout(
            (
                Digit(self.slices, self.slab_rows),
                Digit(down // 2, 2 * high),
                Digit(across, columns=wide),
                Digit(2, high),
            ),
            (
                Digit(self.item_rows // high, self.slab_rows),
                Digit(high, 1),
                Digit(self.item_columns // wide, columns=across * wide),
                Digit(wide, columns=1),
            ),
        )

    def panel_shape(self, lines: int, along_k: bool) -> PanelShape:
        return PanelShape(lines, self.depth, False, WIDEST_ACCESS // self.dtype.itemsize)

    def zeros(self) -> list[UOp]:
        lanes = self._lanes(self.item_columns)
        pending = self.item_rows + self.item_columns if self.lags else 0
        count = self.item_rows * self.item_columns + pending
        return [splat(const(0, self.dtype), lanes)] * (count // lanes)

    def multiply(
        self, builder: Builder, item: Size, left: Panel, right: Panel, sums: Sequence[UOp]
    ) -> list[UOp]:
        high, wide = self._lanes(self.item_rows), self._lanes(self.item_columns)
        row, column = self.layout.corner(item)
        part, row = row // self.slab_rows, row % self.slab_rows
        columns = [column + x for _, x in self.layout.offsets()[: self.item_columns : wide]]
        share, (totals, pending) = self.depth // self.slices, self._split(sums)
        for step in range(share):
            k = part * share + step
            rows = range(0, self.rows, self.slab_rows)
            lefts = registers([builder.load(left.memory, left.at(row + x, k), high) for x in rows])
            rights = registers([builder.load(right.memory, right.at(x, k), wide) for x in columns])
            operands = lefts + rights
            if self.lags:
                operands, pending = pending, operands
            self._add_outer_product(builder, operands, totals)
        return self._vectors(totals + pending)

    def finish(self, builder: Builder, sums: Sequence[UOp]) -> list[UOp]:
        totals, pending = self._split(sums)
        if pending:
            self._add_outer_product(builder, pending, totals)
        return self._vectors(totals)

    def _add_outer_product(self, builder: Builder, operands: list[UOp], totals: list[UOp]) -> None:
        lefts, rights = operands[: self.item_rows], operands[self.item_rows :]
        for i, a in enumerate(lefts):
            # Snake along the rows, so that each FMA shares an operand with the one before.
            for at, b in list(enumerate(rights, i * len(rights)))[:: -1 if i % 2 else 1]:
                old = totals[at]
                new = a.apply(Op.FMA, b, old) if is_float(self.dtype) else a * b + old
                totals[at] = builder.emit(new)

    def _split(self, sums: Sequence[UOp]) -> tuple[list[UOp], list[UOp]]:
        """The sums' registers, and any operands that are yet to be multiplied."""
        values, count = registers(sums), self.item_rows * self.item_columns
        return values[:count], values[count:]

    def _vectors(self, values: list[UOp]) -> list[UOp]:
        lanes = self._lanes(self.item_columns)
        return [stack(values[at : at + lanes]) for at in range(0, len(values), lanes)]

    def _lanes(self, count: int) -> int:
        return min(count, 4, WIDEST_ACCESS // self.dtype.itemsize)


@dataclass(frozen=True)
class MatrixTiles:
    """Each warp multiplies halves with matrix instructions, for `warp_rows` by `warp_columns`.

    If a warp has whole rows, the left factor may be in registers: the words of a tile in this
    layout, in fours. Empty sums stand for zeros.
    """

    dtype: DType
    rows: int
    columns: int
    depth: int
    warp_rows: int
    warp_columns: int
    instructions: WarpInstructions

    slices = 1

    @property
    def items(self) -> int:
        return self.rows // self.warp_rows * (self.columns // self.warp_columns) * WARP

    @property
    def slab_rows(self) -> int:
        return self.rows // self.warp_rows * FRAGMENT

    @property
    def layout(self) -> RegisterLayout:
        down, across = self.rows // self.warp_rows, self.columns // self.warp_columns
        warps = Digit(down, FRAGMENT), Digit(across, columns=self.warp_columns)
        slabs = Digit(self.warp_rows // FRAGMENT, self.slab_rows)
        return RegisterLayout(
            (*warps, Digit(8, 1), Digit(4, columns=2)),
            (slabs, Digit(self.warp_columns // 8, columns=8), Digit(2, 8), Digit(2, columns=1)),
        )

    def panel_shape(self, lines: int, along_k: bool) -> PanelShape:
        return PanelShape(lines, self.depth, along_k, WIDEST_ACCESS // self.dtype.itemsize)

    def zeros(self) -> list[UOp]:
        return [splat(const(0, FLOAT32), 4)] * (self.warp_rows * self.warp_columns // (4 * WARP))

    def multiply(
        self,
        builder: Builder,
        item: Size,
        left: Panel | list[UOp],
        right: Panel,
        sums: Sequence[UOp],
    ) -> list[UOp]:
        """Start the products. The sums can be multiplied into again, but not yet read."""
        row, column = self.layout.corner(item // WARP * WARP)
        near, far = item // 8 % 2 * 8, item // 16 % 2 * 8  # which block this item points at

        def load(panel: Panel, line: Size, k: Size) -> UOp:
            along_k = panel.shape.along_k
            index = panel.at(line + item % 8, k) if along_k else panel.at(line, k + item % 8)
            address = builder.address(panel.memory, index)
            return self.instructions.load_blocks(builder, address, not along_k)

        totals = list(sums) or self.zeros()
        for k in range(0, self.depth, FRAGMENT):
            if isinstance(left, Panel):
                slabs = range(0, self.rows, self.slab_rows)
                lefts = [load(left, row + at + near, k + far) for at in slabs]
            else:
                lefts = left[k // FRAGMENT :: self.depth // FRAGMENT]
            squares = [
                load(right, column + at + far, k + near)
                for at in range(0, self.warp_columns, FRAGMENT)
            ]
            rights = [shuffle([square], half) for square in squares for half in ((0, 1), (2, 3))]
            pairs = [(a, b) for a in lefts for b in rights]
            totals = [
                self.instructions.multiply_blocks(builder, self.dtype, a, b, total)
                for (a, b), total in zip(pairs, totals)
            ]
        return totals

    def pack(self, builder: Builder, values: Sequence[UOp]) -> list[UOp]:
        """Round a tile's registers, to be the left factor of another product."""
        pairs = zip(values[::2], values[1::2])
        return fragments([self.instructions.pack(builder, self.dtype, *pair) for pair in pairs])

    def finish(self, builder: Builder, sums: Sequence[UOp], pending: int = 0) -> list[UOp]:
        """Wait for all but the last `pending` calls of `multiply`, and make `sums` readable."""
        self.instructions.synchronize_warp(builder)
        return list(sums)

    def observe(self, builder: Builder) -> None:
        """Call this after waiting for panels that work-items wrote, and before their product."""


@dataclass(frozen=True)
class WarpgroupTiles(MatrixTiles):
    """Four warps at a time multiply whole rows asynchronously, straight from local memory."""

    instructions: WarpgroupInstructions

    def panel_shape(self, lines: int, along_k: bool) -> PanelShape:
        return PanelShape(lines, self.depth, along_k, 0)

    def multiply(
        self,
        builder: Builder,
        item: Size,
        left: Panel | list[UOp],
        right: Panel,
        sums: Sequence[UOp],
    ) -> list[UOp]:
        count, steps = self.columns // 8, self.depth // FRAGMENT
        sums = self.instructions.start_products(builder, sums)
        slabs = [sums[at * count : (at + 1) * count] for at in range(self.rows // self.slab_rows)]
        for step in range(steps):
            for at, totals in enumerate(slabs):
                if isinstance(left, Panel):
                    row = at * self.slab_rows + item // WARPGROUP * WARPGROUP_ROWS
                    rows: Panel | UOp = left._replace(start=left.at(row, 0))
                else:
                    rows = left[at * steps + step]
                k = step * FRAGMENT
                slabs[at] = [self.instructions.multiply_panels(builder, rows, right, k, totals)]
        self.instructions.commit_products(builder)
        return fragments(registers([whole for (whole,) in slabs]))

    def finish(self, builder: Builder, sums: Sequence[UOp], pending: int = 0) -> list[UOp]:
        return self.instructions.await_products(builder, sums, pending)

    def observe(self, builder: Builder) -> None:
        self.instructions.publish(builder)
