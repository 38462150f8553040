"""The loops of a contraction on a GPU.

A work-group computes one tile of the result. It copies a panel of each factor into local memory,
evaluating whatever produces it, while it multiplies the panels before those. The sums then pass
through local memory as well, so that the epilogue is one short loop over neighbouring elements.

Tails cost nothing in the main loop: the last tile of a side moves back to overlap the one before
it, and the last panel along k, which alone needs a mask, is copied before the loop starts.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, Protocol

from llgrad.ir.dtype import DType
from llgrad.ir.graph import substitute
from llgrad.ir.index import (
    Index,
    ceil_div,
    high,
    least,
    low,
    new_coordinate,
    new_range,
    nonnegative,
    product,
    terms,
    unravel,
)
from llgrad.ir.ops import Op, Scratch, Size
from llgrad.ir.uop import TRUE, UOp, both
from llgrad.lower.contraction import Contraction
from llgrad.lower.gpu.flat import (
    WIDEST_ACCESS,
    at_lanes,
    count,
    place,
    whole_vector,
    write_lanes,
)
from llgrad.lower.gpu.multipliers import Multiplier, Panel
from llgrad.lower.indexing import only_ranges
from llgrad.lower.kernel import axes_of, flat_index, fold, kernel, load, points, store, stores_of
from llgrad.lower.loops.builder import Builder
from llgrad.lower.loops.vectors import combine_all, lane, lanes_of, stack
from llgrad.lower.partials import Phases
from llgrad.lower.ranges import unused_numbers

# Work-items side by side along k, where a panel is turned on its way in. More of them read longer
# runs of global memory, and store to fewer banks.
TURNED_SCALARS = 8
TURNED_VECTORS = 4
SLAB_PADDING = 8  # elements, which put neighbouring rows in different banks


class Copier(Protocol):
    """Copies from global to local memory in the background."""

    def accepts(self, value: UOp) -> bool:
        """Whether a value is a LOAD that `copy` can stand in for."""

    def copy(self, builder: Builder, memory: UOp, index: Size, value: UOp) -> None: ...

    def wait(self, builder: Builder) -> None:
        """Wait until this work-item's copies are finished."""


class Reading(NamedTuple):
    """How a factor is read: in vectors of `lanes`, along k or across the panel's lines."""

    along_k: bool
    lanes: int


class Tiling(NamedTuple):
    """The plan of a contraction."""

    multiplier: Multiplier
    left: Reading
    right: Reading
    result_lanes: int  # columns that go through the epilogue together
    span: int = 0  # panels along k for one work-group, or 0 for all of them
    stages: int = 2  # panels of each factor in local memory: with 1, other groups hide the copying
    copier: Copier | None = None

    def strides(self, reading: Reading, lines: int) -> tuple[int, int]:
        """A panel's strides, padded so that a column of it falls in different banks."""
        padding = WIDEST_ACCESS // self.multiplier.dtype.itemsize
        if reading.along_k and self.multiplier.reads_along_k:
            return self.multiplier.depth + padding, 1
        return 1, lines + padding

    def panel_length(self, reading: Reading, lines: int) -> int:
        line_stride, k_stride = self.strides(reading, lines)
        return max(lines * line_stride, self.multiplier.depth * k_stride)

    @property
    def stage_length(self) -> int:
        rows, columns = self.multiplier.rows, self.multiplier.columns
        return self.panel_length(self.left, rows) + self.panel_length(self.right, columns)

    @property
    def slab_pitch(self) -> int:
        return self.multiplier.columns + SLAB_PADDING

    @property
    def slab_length(self) -> int:
        return self.multiplier.slices * self.multiplier.slab_rows * self.slab_pitch

    def local_bytes(self, result: DType) -> int:
        panels = self.stages * self.stage_length * self.multiplier.dtype.itemsize
        return max(panels, self.slab_length * result.itemsize)


def add_tiled_phase(ast: UOp, parts: Contraction, tiling: Tiling, phases: Phases) -> UOp | None:
    """Add a contraction's phase. If the sum is split, give the kernel that is left to run.

    The factors in `parts` have the multiplier's dtype.
    """
    steps = ceil_div(count(parts.k), tiling.multiplier.depth)
    if not 0 < tiling.span < high(steps):
        phases.phases.append(_Tiled(ast, parts, tiling, 0).phase())
        return None
    split = new_range(ceil_div(steps, tiling.span), next(unused_numbers(ast)))
    axes = [*only_ranges([split]), *axes_of(ast)]
    memory = phases.workspace(parts.fold.dtype, points(axes))
    index = flat_index(axes)
    first = kernel(axes, [store(memory, index, parts.fold)])
    phases.phases.append(_Tiled(first, parts, tiling, split).phase())
    return substitute(ast, {parts.fold: fold(Op.ADD, load(memory, index), axes[:1])})


class _Side(NamedTuple):
    """The rows or the columns of a tile, and the factor that has them."""

    factor: UOp
    reading: Reading
    axes: tuple[Index, ...]
    lines: int
    start: Size
    overlap: Size  # lines that belong to the tile before


class _Transfer(NamedTuple):
    """What is left to do to bring panels into local memory."""

    copies: list[Callable[[], None]]  # in the background
    stores: list[Callable[[], None]]  # of values that are on their way to registers


def _run(actions: list[Callable[[], None]]) -> None:
    for action in actions:
        action()


def _side(factor: UOp, reading: Reading, axes: tuple[Index, ...], lines: int, tile: Size) -> _Side:
    extent, start = count(axes), tile * lines
    if low(extent) >= lines:
        # With the common factor outside the minimum, vectors are known to stay aligned.
        unit = math.gcd(lines, *terms(extent).values())
        start = least(start // unit, (extent - lines) // unit) * unit
    return _Side(factor, reading, axes, lines, start, tile * lines - start)


def _within(position: Size, extent: Size, lanes: int) -> Size:
    """The start of a vector, wrapped around. Clamping would make many items wait for one line."""
    return position // lanes % (extent // lanes) * lanes


class _Tiled:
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
        self.left = _side(parts.left, tiling.left, parts.m, multiplier.rows, row)
        self.right = _side(parts.right, tiling.right, parts.n, multiplier.columns, column)

        self.first: Size = 0
        self.steps = ceil_div(count(parts.k), multiplier.depth)
        if isinstance(split, Index):
            self.first = self.fixed[split] * tiling.span
            self.steps = least(tiling.span, self.steps - self.first)
        self.staged = self._local(multiplier.dtype, tiling.stages * tiling.stage_length)
        self.slab = self._local(parts.fold.dtype, tiling.slab_length)

    def _local(self, dtype: DType, length: int) -> UOp:
        """The panels and the slab are never needed at once, so they have the same memory."""
        length = max(length, self.tiling.local_bytes(self.parts.fold.dtype) // dtype.itemsize)
        return UOp(Op.SCRATCH, dtype, (), Scratch(0, length, shared=True))

    def phase(self) -> UOp:
        sums = self._sum()
        for number, pieces in enumerate(self.multiplier.slabs(self.item, sums)):
            self.builder.barrier()
            for row, column, value in pieces:
                index = row * self.tiling.slab_pitch + column
                self.builder.store(self.slab, index, value, lanes_of(value))
            self.builder.barrier()
            self._finish_slab(number * self.multiplier.slab_rows)
        return self.builder.phase(self.tasks, self.multiplier.items)

    def _sum(self) -> list[UOp]:
        builder = self.builder

        def multiply(step: Size, sums: list[UOp]) -> list[UOp]:
            return self.multiplier.multiply(builder, self.item, *self._panels(step), sums)

        def advance(step: Size, sums: list[UOp]) -> list[UOp]:
            # A compiler can't put these loads off until they are needed: a barrier follows.
            transfer = self._fetch(step + 1)
            self._await_panels()
            if self.tiling.stages == 2:
                _run(transfer.copies)
            sums = multiply(step, sums)
            if self.tiling.stages == 1:
                builder.barrier()
                _run(transfer.copies)
            _run(transfer.stores)
            return sums

        first = self._fetch(0)
        _run(first.copies + first.stores)
        sums = builder.loop(0, self.steps - 1, 1, advance, self.multiplier.zeros())
        self._await_panels()
        return multiply(self.steps - 1, sums)

    def _await_panels(self) -> None:
        if self.tiling.copier:
            self.tiling.copier.wait(self.builder)
        self.builder.barrier()

    def _panels(self, step: Size) -> tuple[Panel, Panel]:
        tiling, left, right = self.tiling, self.left, self.right
        start = step % tiling.stages * tiling.stage_length
        second = start + tiling.panel_length(left.reading, left.lines)
        return (
            Panel(self.staged, start, *tiling.strides(left.reading, left.lines)),
            Panel(self.staged, second, *tiling.strides(right.reading, right.lines)),
        )

    def _fetch(self, step: Size) -> _Transfer:
        """Start the loads of a step's panels. Step 0 has the last ones along k."""
        is_last = isinstance(step, int) and step == 0
        k = (self.first + (self.steps if is_last else step) - 1) * self.multiplier.depth
        ragged = is_last and count(self.parts.k) % self.multiplier.depth != 0
        transfer = _Transfer([], [])
        for side, panel in zip((self.left, self.right), self._panels(step)):
            self._read(side, panel, k, ragged, transfer)
        return transfer

    def _read(
        self, side: _Side, panel: Panel, first_k: Size, ragged: bool, transfer: _Transfer
    ) -> None:
        builder, copier, (along_k, lanes) = self.builder, self.tiling.copier, side.reading
        depth, extent = count(self.parts.k), count(side.axes)
        stride = panel.k_stride if along_k else panel.line_stride
        for line, k, active in self._share(side, stride == 1):
            at_line, at_k = side.start + line, first_k + k
            exists = nonnegative(depth - 1 - at_k) if ragged else TRUE
            if ragged:
                at_k = _within(at_k, depth, lanes if along_k else 1)
            if low(extent) < side.lines:
                at_line = _within(at_line, extent, 1 if along_k else lanes)
            places = [
                self.fixed
                | place(side.axes, at_line + (0 if along_k else at))
                | place(self.parts.k, at_k + (at if along_k else 0))
                for at in range(lanes)
            ]
            scalars = at_lanes([side.factor], places)[side.factor]
            if exists is not TRUE:
                scalars = [exists.where(scalar, 0) for scalar in scalars]
            values = [whole_vector(scalars) or stack(scalars)] if stride == 1 else scalars
            for at, value in enumerate(values):
                index = panel.at(line, k) + at * stride
                if copier and copier.accepts(value):
                    copy = partial(copier.copy, builder, panel.memory, index, value)
                    transfer.copies.append(partial(builder.when, active, copy))
                else:
                    builder.emit(value)
                    transfer.stores.append(
                        partial(builder.store, panel.memory, index, value, lanes_of(value), active)
                    )

    def _share(self, side: _Side, stored_in_order: bool) -> Iterator[tuple[Size, Size, UOp]]:
        """(line, k, whether it exists) for each vector of a panel that an item copies."""
        (along_k, lanes), depth, items = side.reading, self.multiplier.depth, self.multiplier.items
        length, breadth = (depth, side.lines) if along_k else (side.lines, depth)
        wanted = length if stored_in_order else TURNED_VECTORS if lanes > 1 else TURNED_SCALARS
        across = min(max(wanted, items // breadth), length // lanes, items)
        down = min(items // across, breadth)
        active = nonnegative(across * down - 1 - self.item)
        for second in range(0, breadth, down):
            for first in range(0, length // lanes, across):
                pair = (self.item % across + first) * lanes, self.item // across % down + second
                yield (pair[1], pair[0], active) if along_k else (*pair, active)

    def _finish_slab(self, top: int) -> None:
        """Run the epilogue on the rows in the slab, which start at row `top` of the tile."""
        builder, multiplier, lanes = self.builder, self.multiplier, self.tiling.result_lanes
        left, right, pitch = self.left, self.right, self.tiling.slab_pitch
        across = min(multiplier.columns // lanes, multiplier.items)
        down = multiplier.items // across
        stores = stores_of(self.ast)

        def finish(row: Size, column: Size) -> None:
            indices = [
                (part * multiplier.slab_rows + row) * pitch + column
                for part in range(multiplier.slices)
            ]
            total = combine_all(Op.ADD, [builder.load(self.slab, at, lanes) for at in indices])
            point = self.fixed | place(left.axes, left.start + top + row)
            places = [point | place(right.axes, right.start + column + at) for at in range(lanes)]
            given = {self.parts.fold: [lane(total, at) for at in range(lanes)]}
            write_lanes(builder, stores, at_lanes(stores, places, given))

        def visit(column: Size, first: Size, _: list[UOp]) -> None:
            row = first + self.item // across
            exists = both(nonnegative(multiplier.slab_rows - 1 - row), _owns(left, top + row))
            builder.when(both(_owns(right, column), exists), partial(finish, row, column))

        if top < high(count(left.axes)):
            for first in range(0, multiplier.columns // lanes, across):
                column = (self.item % across + first) * lanes
                builder.loop(0, multiplier.slab_rows, down, partial(visit, column))


def _owns(side: _Side, line: Size) -> UOp:
    """Whether a line of the tile is one that this work-group must store."""
    if low(count(side.axes)) < side.lines:
        return nonnegative(count(side.axes) - 1 - side.start - line)
    return nonnegative(line - side.overlap)
