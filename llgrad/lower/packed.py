"""The loops of a contraction on a processor with caches.

A task copies a panel of the right factor into scratch, evaluating whatever produces it. It then
takes a few rows of the left factor, read in place, across that panel, with the sums in registers.
The finished rows go through the epilogue while they are still in the nearest cache.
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
    ravel,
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
    fold,
    kernel,
    level,
    load,
    points,
    store,
    stores_of,
)
from llgrad.lower.nest import run_nest, start_phase
from llgrad.lower.ranges import Replacement, block, merge_ranges, replace_ranges, unused_numbers
from llgrad.lower.tile import Plan, Stepping, Tile


class Packing(NamedTuple):
    """The plan of a contraction. The blocks are in points of m, n and k."""

    lanes: int
    rows: int  # of the register tile
    vectors: int  # across it
    block_m: int
    block_n: int
    block_k: int
    unroll_k: int
    in_place: bool  # the right factor is read where it is, with no panel
    prefetch: int  # how far ahead to fetch: along n in place, else in steps of k


# Plans a kernel that only copies or maps: the order of its loops, and their steps.
Planner = Callable[[UOp], tuple[Sequence[Index], Plan]]


def packed_phase(ast: UOp, contraction: Contraction, packing: Packing, planner: Planner) -> UOp:
    return _Packed(ast, contraction, packing, planner).phase()


def _flat(axes: Sequence[Index]) -> Size:
    return ravel(axes, tuple([axis.extent for axis in axes]))


def _count(axes: Sequence[Index]) -> Size:
    return product(axis.extent for axis in axes)


class _Packed:
    def __init__(self, ast: UOp, parts: Contraction, packing: Packing, planner: Planner) -> None:
        self.packing, self.planner = packing, planner
        self.numbers = unused_numbers(ast)
        self.m = block(parts.m, packing.block_m, self.numbers, packing.rows)
        self.n = block(parts.n, packing.block_n, self.numbers, packing.lanes * packing.vectors)
        self.k = block(parts.k, packing.block_k, self.numbers, packing.lanes)
        changes = self.m.changes | self.n.changes | self.k.changes
        self.left, self.right = (replace_ranges(x, changes) for x in (parts.left, parts.right))
        self.ast = replace_ranges(ast, changes)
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
        held = points(self.m.inner) + packing.rows if self.k.outer else packing.rows
        self.sums = self.builder.scratch(dtype, held * self.pitch)

    def phase(self) -> UOp:
        self.tile.nest(self.k.outer, {}, (), lambda tile, _: self._depth_block(tile))
        return self.builder.phase(self.tasks)

    def _depth_block(self, tile: Tile) -> None:
        position = _flat(self.k.inner) * self.pitch + _flat(self.n.inner)
        if not self.packing.in_place:
            axes = [*self.k.inner, *self.n.inner]
            self._copy(tile, axes, [store(self.panel, position, self.right)])
        rows = tile.size(_count(self.m.inner))
        self.builder.loop(0, rows, self.packing.rows, lambda row, _: self._rows(tile, row, rows))

    def _rows(self, tile: Tile, first: Size, rows: Size) -> None:
        packing = self.packing
        row = new_range(packing.rows, next(self.numbers))
        real = new_range(least(packing.rows, rows - first), next(self.numbers))
        base = first if self.k.outer else 0
        # Rows past the end repeat the last one, and are left out of the epilogue.
        left = self._at_row(self.left, least(first + row, rows - 1))
        self._multiply(tile, left, row, (base + row) * self.pitch)

        sums = load(self.sums, (base + real) * self.pitch + _flat(self.n.inner))
        epilogue = self._at_row(substitute(self.ast, {self.result: sums}), first + real)
        remaining = total(axis.extent - 1 - axis for axis in self.k.outer)
        axes = [*only_ranges([real]), *self.n.inner]
        finish = lambda: self._copy(tile, axes, stores_of(epilogue))
        self.builder.when(nonnegative(-tile.size(remaining)), finish)

    def _at_row(self, node: UOp, row: Size) -> UOp:
        indices = unravel(row, tuple([axis.extent for axis in self.m.inner]))
        return replace_ranges(node, {a: Replacement(i, ()) for a, i in zip(self.m.inner, indices)})

    def _multiply(self, tile: Tile, left: UOp, row: Size, sums_row: Size) -> None:
        lanes, rows, vectors, *_, unroll_k, in_place, prefetch = self.packing
        if in_place:
            (column,), right = self.n.inner, self.right
        else:
            width = ceil_div(tile.size(_count(self.n.inner)), lanes) * lanes
            column = as_index(new_range(width, next(self.numbers)))
            right = load(self.panel, _flat(self.k.inner) * self.pitch + column)
        node = merge_ranges(fold(Op.ADD, left * right, self.k.inner))
        plan = Plan({axis: Stepping(1, rows) for axis in only_ranges([row])}, overrun=True)
        plan.steps[column] = Stepping(lanes, vectors)
        if node.op is Op.FOLD:
            last = axes_of(node)[-1]
            short = high(last.extent) <= 2 * unroll_k
            plan.fold_steps[node] = {last: Stepping(1, high(last.extent) if short else unroll_k)}
            if prefetch:
                plan.prefetches[node] = [
                    (node.src[0].src[1], prefetch if in_place else prefetch * self.pitch, 1)
                ]
        if self.k.outer:
            node += load(self.sums, sums_row + column, nonnegative(total(self.k.outer) - 1))
        statement = store(self.sums, sums_row + column, node)
        run_nest(tile.planned(plan), [*only_ranges([row]), column], [statement])

    def _copy(self, tile: Tile, axes: Sequence[Index], stores: Sequence[UOp]) -> None:
        ast = merge_ranges(kernel(axes, stores))
        order, plan = self.planner(ast)
        plan.overrun = True
        run_nest(tile.planned(plan), order, stores_of(ast))
