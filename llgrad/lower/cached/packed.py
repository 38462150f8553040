"""The loops of a contraction on a processor with caches.

A task copies a panel of the right factor into scratch, evaluating whatever produces it. It then
takes a few rows of the left factor, read in place, across that panel, with the sums in registers.
A band of finished rows goes through the epilogue while it is still in a near cache.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from llgrad.ir.graph import substitute
from llgrad.ir.index import (
    Index,
    as_index,
    ceil_div,
    high,
    least,
    new_range,
    nonnegative,
    product,
    total,
    unravel,
)
from llgrad.ir.ops import Op, Size
from llgrad.ir.uop import UOp
from llgrad.lower.contraction import Contraction
from llgrad.lower.indexing import only_ranges
from llgrad.lower.kernel import (
    axes_of,
    find,
    flat_index,
    fold,
    kernel,
    level,
    load,
    padded_index,
    points,
    store,
    stores_of,
)
from llgrad.lower.loops.nest import run_nest, start_phase
from llgrad.lower.loops.tile import Plan, Stepping, Tile
from llgrad.lower.ranges import Replacement, block, merge_ranges, replace_ranges, unused_numbers

SHORT_WINDOW = 9  # points


class Packing(NamedTuple):
    """The plan of a contraction. The blocks are in points of m, n and k."""

    lanes: int
    rows: int  # of the register tile
    vectors: int  # across it
    band: int  # rows that go through the epilogue together
    block_m: int
    block_n: int
    block_k: int
    unroll_k: int
    in_place: bool  # the right factor is read where it is, with no panel
    prefetch: int  # how far ahead to fetch: along n in place, else in steps of k
    rows_ahead: int  # and the left factor, if it comes from far; or 0
    streaming: bool  # the epilogue's stores bypass the caches


# Plans a kernel that only copies or maps: the order of its loops, and their steps.
Planner = Callable[[UOp], tuple[Sequence[Index], Plan]]


def packed_phase(ast: UOp, contraction: Contraction, packing: Packing, planner: Planner) -> UOp:
    return _Packed(ast, contraction, packing, planner).phase()


def _count(axes: Sequence[Index]) -> Size:
    return product(axis.extent for axis in axes)


def _unrolled(axes: Sequence[Index], unroll: int) -> dict[Index, Stepping]:
    """Short inner ranges, such as a window's, are unrolled whole."""
    steps, copies = {axes[-1]: Stepping(1, unroll)}, 1
    for axis in reversed(axes):
        copies *= high(axis.extent)
        if copies <= SHORT_WINDOW and isinstance(axis.extent, int):
            steps[axis] = Stepping(1, axis.extent)
    return steps


class _Packed:
    def __init__(self, ast: UOp, parts: Contraction, packing: Packing, planner: Planner) -> None:
        self.packing, self.planner = packing, planner
        self.numbers = unused_numbers(ast)
        self.m = block(parts.m, packing.block_m, self.numbers, packing.rows)
        self.n = block(parts.n, packing.block_n, self.numbers, packing.lanes * packing.vectors)
        self.k = block(parts.k, packing.block_k, self.numbers, packing.lanes)
        self.band = block(self.m.inner, packing.band, self.numbers, packing.rows)
        changes = self.m.changes | self.n.changes | self.k.changes
        self.ast, self.left, self.right = (
            replace_ranges(replace_ranges(node, changes), self.band.changes)
            for node in (ast, parts.left, parts.right)
        )
        (self.result,) = find(Op.FOLD, level(self.ast))
        task_axes = [*parts.batch, *self.n.outer, *self.m.outer]
        self.tile, self.tasks = start_phase(self.ast, task_axes, Plan())
        self.builder = self.tile.builder

        dtype, lanes = self.result.dtype, packing.lanes
        # Where short lines lie side by side, the last one's tail needs room to overrun.
        slack = lanes if len(self.n.inner) > 1 else 0
        self.pitch = -(-(points(self.n.inner) + slack) // lanes) * lanes
        if self.pitch > lanes * packing.vectors:
            # An odd number of cache lines spreads a column of the panel over the cache's sets.
            line = 64 // dtype.itemsize
            self.pitch = (-(-self.pitch // line) | 1) * line
        self.panel = self.builder.scratch(dtype, points(self.k.inner) * self.pitch + lanes)
        # One band's sums, or every band's if they must wait for the next block of k.
        held = self.band.outer if self.k.outer else ()
        band_size = -(-points(self.band.inner) // packing.rows) * packing.rows * self.pitch
        self.sums = self.builder.scratch(dtype, points(held) * band_size)
        self.first_sum = padded_index(held) * band_size

    def phase(self) -> UOp:
        self.tile.nest(self.k.outer, {}, (), lambda tile, _: self._depth_block(tile))
        return self.builder.phase(self.tasks)

    def _depth_block(self, tile: Tile) -> None:
        position = flat_index(self.k.inner) * self.pitch + flat_index(self.n.inner)
        if not self.packing.in_place:
            axes = [*self.k.inner, *self.n.inner]
            self._copy(tile, axes, [store(self.panel, position, self.right)])
        tile.nest(self.band.outer, {}, (), lambda inner, _: self._band(inner))

    def _band(self, tile: Tile) -> None:
        rows = tile.size(_count(self.band.inner))
        self.builder.loop(0, rows, self.packing.rows, lambda row, _: self._rows(tile, row, rows))
        position = (
            self.first_sum + flat_index(self.band.inner) * self.pitch + flat_index(self.n.inner)
        )
        epilogue = stores_of(substitute(self.ast, {self.result: load(self.sums, position)}))
        remaining = tile.size(total(axis.extent - 1 - axis for axis in self.k.outer))
        axes = [*self.band.inner, *self.n.inner]
        self.builder.when(nonnegative(-remaining), lambda: self._copy(tile, axes, epilogue))

    def _rows(self, tile: Tile, first: Size, rows: Size) -> None:
        row = new_range(self.packing.rows, next(self.numbers))
        # Rows past the end repeat the last one, and are left out of the epilogue.
        self._multiply(tile, self._left_at(least(first + row, rows - 1)), first, row)

    def _left_at(self, row: Size) -> UOp:
        axes = self.band.inner
        indices = unravel(row, tuple([axis.extent for axis in axes]))
        return replace_ranges(self.left, {a: Replacement(i, ()) for a, i in zip(axes, indices)})

    def _multiply(self, tile: Tile, left: UOp, first: Size, row: Size) -> None:
        lanes, rows, vectors, *_, unroll_k, in_place, prefetch, rows_ahead, _ = self.packing
        sums_row = self.first_sum + (first + row) * self.pitch
        if in_place:
            (column,), right = self.n.inner, self.right
        else:
            width = ceil_div(tile.size(_count(self.n.inner)), lanes) * lanes
            column = as_index(new_range(width, next(self.numbers)))
            right = load(self.panel, flat_index(self.k.inner) * self.pitch + column)
        # The vectors across the panel each fetch another of the rows to come.
        coming = self._left_at(first + rows_ahead + least(column // lanes, rows - 1))
        merged = merge_ranges(fold(Op.ADD, left * right + coming, self.k.inner))
        pair, coming = (merged.src[0] if merged.op is Op.FOLD else merged).src
        node = fold(Op.ADD, pair, axes_of(merged) if merged.op is Op.FOLD else ())
        plan = Plan({axis: Stepping(1, rows) for axis in only_ranges([row])})
        plan.overrun = plan.in_order = True
        plan.steps[column] = Stepping(lanes, vectors)
        if node.op is Op.FOLD:
            plan.fold_steps[node] = _unrolled(axes_of(node), unroll_k)
            ahead = prefetch if in_place else prefetch * self.pitch
            plan.prefetches[node] = [(pair.src[1], ahead, 1)] if prefetch else []
            plan.prefetches[node] += [(coming, 0, 2)] if rows_ahead else []
        if self.k.outer:
            node += load(self.sums, sums_row + column, nonnegative(total(self.k.outer) - 1))
        statement = store(self.sums, sums_row + column, node)
        run_nest(tile.planned(plan), [*only_ranges([row]), column], [statement])

    def _copy(self, tile: Tile, axes: Sequence[Index], stores: Sequence[UOp]) -> None:
        ast = merge_ranges(kernel(axes, stores))
        order, plan = self.planner(ast)
        plan.overrun, plan.streaming = True, self.packing.streaming
        run_nest(tile.planned(plan), order, stores_of(ast))
