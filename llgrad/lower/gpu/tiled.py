"""The loops of a contraction on a GPU.

A work-group computes one tile of the result. It copies a panel of each factor into local memory,
evaluating whatever produces it, while it multiplies the panels before those. The sums then pass
through local memory as well, so that the epilogue is one short loop over neighbouring elements.

Tails cost nothing in the main loop: the last tile of a side moves back to overlap the one before
it, and the last panel along k, which alone needs a mask, is copied before the loop starts.
"""

import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from llgrad.ir.dtype import DType
from llgrad.ir.index import (
    Index,
    ceil_div,
    high,
    least,
    low,
    new_coordinate,
    nonnegative,
    product,
    terms,
    unravel,
)
from llgrad.ir.ops import Op, Scratch, Size
from llgrad.ir.uop import TRUE, UOp, both
from llgrad.lower.contraction import Contraction
from llgrad.lower.gpu.copiers import Factor, ItemCopier, PanelSource, Reading, Transfer, run_all
from llgrad.lower.gpu.flat import at_lanes, count, place, write_runs
from llgrad.lower.gpu.instructions import WarpInstructions
from llgrad.lower.gpu.layouts import Panel, PanelShape
from llgrad.lower.gpu.multipliers import PanelMultiplier, RegisterTiles, registers
from llgrad.lower.indexing import only_ranges
from llgrad.lower.kernel import find, level, stores_of
from llgrad.lower.loops.access import is_aligned
from llgrad.lower.loops.builder import Builder
from llgrad.lower.loops.vectors import combine_all, lane, stack
from llgrad.lower.partials import Phases

# Elements, which put the rows of neighbouring items in different banks. With FMA those are 4 apart.
SLAB_PADDING, FMA_SLAB_PADDING = 8, 4
EPILOGUE_RUNS = 4  # rows that an item loads together: more wait less, and take more registers


class Tiling(NamedTuple):
    """The plan of a contraction."""

    multiplier: PanelMultiplier
    left: Reading
    right: Reading
    result_lanes: int  # columns that go through the epilogue together
    span: int = 0  # panels along k for one work-group, or 0 for all of them
    stages: int = 2  # panels of each factor in local memory: with 1, other groups hide the copying
    instructions: WarpInstructions | None = None  # for copies in the background

    @property
    def shapes(self) -> tuple[PanelShape, PanelShape]:
        multiplier = self.multiplier
        left = multiplier.panel_shape(multiplier.rows, self.left.along_k)
        return left, multiplier.panel_shape(multiplier.columns, self.right.along_k)

    @property
    def stage_length(self) -> int:
        return sum(shape.length for shape in self.shapes)

    @property
    def slab_pitch(self) -> int:
        is_fma = isinstance(self.multiplier, RegisterTiles)
        return self.multiplier.columns + (FMA_SLAB_PADDING if is_fma else SLAB_PADDING)

    @property
    def slab_length(self) -> int:
        return self.multiplier.slices * self.multiplier.slab_rows * self.slab_pitch

    def local_bytes(self, result: DType) -> int:
        panels = self.stages * self.stage_length * self.multiplier.dtype.itemsize
        return max(panels, self.slab_length * result.itemsize)

    def phase(self, ast: UOp, parts: Contraction, split: Size, phases: Phases) -> UOp:
        return _TileGroup(ast, parts, self, split).phase()


class _TileSide(NamedTuple):
    """The rows or the columns of a tile."""

    axes: tuple[Index, ...]
    lines: int
    start: Size
    overlap: Size  # lines that belong to the tile before


def _side(axes: tuple[Index, ...], lines: int, tile: Size) -> _TileSide:
    extent, start = count(axes), tile * lines
    if low(extent) >= lines:
        # With the common factor outside the minimum, vectors are known to stay aligned.
        unit = math.gcd(lines, *terms(extent).values())
        start = least(start // unit, (extent - lines) // unit) * unit
    return _TileSide(axes, lines, start, tile * lines - start)


class _TileGroup:
    def __init__(self, ast: UOp, parts: Contraction, tiling: Tiling, split: Size) -> None:
        self.ast, self.parts, self.tiling = ast, parts, tiling
        self.multiplier = multiplier = tiling.multiplier
        self.builder = Builder()
        self.item = new_coordinate("item", multiplier.items)

        down = ceil_div(count(parts.m), multiplier.rows)
        across = ceil_div(count(parts.n), multiplier.columns)
        # Groups that run together share the panels of the longer side, which is then read once.
        order = 1 if high(across) <= high(down) else -1
        outer = [*only_ranges([split]), *parts.batch]
        shape = (*[axis.extent for axis in outer], *(down, across)[::order])
        self.tasks = product(shape)
        position = unravel(new_coordinate("task", high(self.tasks)), shape)
        self.fixed = dict(zip(outer, position))
        row, column = position[-2:][::order]
        self.left = _side(parts.m, multiplier.rows, row)
        self.right = _side(parts.n, multiplier.columns, column)
        factors = (
            Factor(parts.left, parts.m, parts.k, tiling.left),
            Factor(parts.right, parts.n, parts.k, tiling.right),
        )
        self.copiers = [
            ItemCopier(factor, shape, multiplier.items, tiling.instructions)
            for factor, shape in zip(factors, tiling.shapes)
        ]

        self.first: Size = 0
        self.steps = ceil_div(count(parts.k), multiplier.depth)
        if isinstance(split, Index):
            self.first = self.fixed[split] * tiling.span
            self.steps = least(tiling.span, self.steps - self.first)
        self.staged = self._local(multiplier.dtype, tiling.stages * tiling.stage_length)
        self.slab = self._local(parts.fold.dtype, tiling.slab_length)

    def _local(self, dtype: DType, length: int) -> UOp:
        """Local memory for the panels or the slab, which are never live at once and so share it."""
        length = max(length, self.tiling.local_bytes(self.parts.fold.dtype) // dtype.itemsize)
        return UOp(Op.SCRATCH, dtype, (), Scratch(0, length, shared=True))

    def phase(self) -> UOp:
        for number, pieces in enumerate(self._slabs(self._sum())):
            self.builder.barrier()
            for index, values in pieces:
                self.builder.store(self.slab, index, stack(values), len(values))
            self.builder.barrier()
            self._finish_slab(number * self.multiplier.slab_rows)
        return self.builder.phase(self.tasks, self.multiplier.items)

    def _slabs(self, sums: list[UOp]) -> Iterator[list[tuple[Size, list[UOp]]]]:
        """For each slab, where each run of this item's neighbouring sums goes."""
        layout, height, pitch = (
            self.multiplier.layout,
            self.multiplier.slab_rows,
            self.tiling.slab_pitch,
        )
        (row, column), lanes, values = (
            layout.corner(self.item),
            layout.registers[-1].radix,
            registers(sums),
        )
        runs = list(enumerate(layout.offsets()))[::lanes]
        for _, slab in itertools.groupby(runs, lambda run: run[1][0] // height):
            yield [
                ((row + down % height) * pitch + column + across, values[at : at + lanes])
                for at, (down, across) in slab
            ]

    def _sum(self) -> list[UOp]:
        builder = self.builder

        def multiply(step: Size, sums: list[UOp]) -> list[UOp]:
            return self.multiplier.multiply(builder, self.item, *self._panels(step), sums)

        def advance(step: Size, sums: list[UOp]) -> list[UOp]:
            # A compiler can't put these loads off until they are needed: a barrier follows.
            transfer = self._fetch(step + 1)
            self._await_panels()
            if self.tiling.stages == 2:
                run_all(transfer.copies)
            sums = multiply(step, sums)
            if self.tiling.stages == 1:
                builder.barrier()
                run_all(transfer.copies)
            run_all(transfer.stores)
            return sums

        first = self._fetch(0)
        run_all(first.copies + first.stores)
        sums = builder.loop(0, self.steps - 1, 1, advance, self.multiplier.zeros())
        self._await_panels()
        return self.multiplier.finish(builder, multiply(self.steps - 1, sums))

    def _await_panels(self) -> None:
        if self.tiling.instructions:
            self.tiling.instructions.await_copies(self.builder)
        self.builder.barrier()

    def _panels(self, step: Size) -> tuple[Panel, Panel]:
        left, right = self.tiling.shapes
        start = step % self.tiling.stages * self.tiling.stage_length
        return Panel(left, self.staged, start), Panel(right, self.staged, start + left.length)

    def _fetch(self, step: Size) -> Transfer:
        """Start the loads of a step's panels. Step 0 has the last ones along k."""
        is_last = isinstance(step, int) and step == 0
        k = (self.first + (self.steps if is_last else step) - 1) * self.multiplier.depth
        ragged = is_last and count(self.parts.k) % self.multiplier.depth != 0
        transfer = Transfer([], [])
        for side, copier, panel in zip((self.left, self.right), self.copiers, self._panels(step)):
            window = PanelSource(
                self.fixed, side.start, k, low(count(side.axes)) < side.lines, ragged
            )
            copies, stores = copier.fetch(self.builder, self.item, panel, window)
            transfer.copies.extend(copies)
            transfer.stores.extend(stores)
        return transfer

    def _loads_each_result(self) -> bool:
        """Whether the epilogue reads an array as large as the result, which no cache holds."""
        loads, sides = find(Op.LOAD, level(*stores_of(self.ast))), (self.parts.m, self.parts.n)
        return any(all(x.ranges.intersection(axes) for axes in sides) for x in loads)

    def _finish_slab(self, top: int) -> None:
        """Run the epilogue on the rows in the slab, which start at row `top` of the tile."""
        builder, multiplier, lanes = self.builder, self.multiplier, self.tiling.result_lanes
        left, right, pitch = self.left, self.right, self.tiling.slab_pitch
        across = min(multiplier.columns // lanes, multiplier.items)
        down = multiplier.items // across
        stores, unroll = stores_of(self.ast), 1
        if self._loads_each_result() and is_aligned(count(left.axes), multiplier.rows, {}):
            unroll = max(math.gcd(multiplier.slab_rows, EPILOGUE_RUNS * down) // down, 1)

        def run(row: Size, column: Size) -> dict[UOp, list[UOp]]:
            indices = [
                (part * multiplier.slab_rows + row) * pitch + column
                for part in range(multiplier.slices)
            ]
            total = combine_all(Op.ADD, [builder.load(self.slab, at, lanes) for at in indices])
            point = self.fixed | place(left.axes, left.start + top + row)
            places = [point | place(right.axes, right.start + column + at) for at in range(lanes)]
            given = {self.parts.fold: [lane(total, at) for at in range(lanes)]}
            return at_lanes(stores, places, given)

        def visit(column: Size, first: Size, _: list[UOp]) -> None:
            row = first + self.item // across
            exists = both(nonnegative(multiplier.slab_rows - 1 - row), _owns(left, top + row))
            runs = ((TRUE, run(row + at * down, column)) for at in range(unroll))
            write = partial(write_runs, builder, stores, runs)
            builder.when(both(_owns(right, column), exists), write)

        if top < high(count(left.axes)):
            for first in range(0, multiplier.columns // lanes, across):
                column = (self.item % across + first) * lanes
                builder.loop(0, multiplier.slab_rows, down * unroll, partial(visit, column))


def _owns(side: _TileSide, line: Size) -> UOp:
    """Whether a line of the tile is one that this work-group must store."""
    if low(count(side.axes)) < side.lines:
        return nonnegative(count(side.axes) - 1 - side.start - line)
    return nonnegative(line - side.overlap)
