"""The loops of attention on a processor with caches.

A task takes a few vectors of queries, one in each lane, past all the keys that they can see.
So a softmax needs no operation across lanes, and both products broadcast single elements of
the keys and the values, which they read in place.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from llgrad.ir.graph import substitute, toposort
from llgrad.ir.index import (
    Index,
    as_index,
    ceil_div,
    high,
    least,
    new_coordinate,
    new_range,
    product,
    unravel,
)
from llgrad.ir.ops import Op, Size
from llgrad.ir.uop import TRUE, UOp, const
from llgrad.lower.attention import Attention, finite_peak, weight
from llgrad.lower.cpu.packed import Planner
from llgrad.lower.indexing import only_ranges
from llgrad.lower.kernel import axes_of, find, fold, kernel, load, store, stores_of
from llgrad.lower.loops.builder import Builder
from llgrad.lower.loops.nest import run_nest
from llgrad.lower.loops.tile import Plan, Stepping, Tile
from llgrad.lower.loops.vectors import splat
from llgrad.lower.machine import at_least
from llgrad.lower.ranges import Replacement, replace_ranges


class Strips(NamedTuple):
    """A plan. A register tile is `rows` keys or columns, by `vectors` of queries."""

    lanes: int
    vectors: int
    rows: int
    block: int  # keys between one scaling of the sums and the next
    unroll: int  # of the products' loops


def cached_attention(parts: Attention, strips: Strips, planner: Planner) -> UOp:
    return _Strip(parts, strips, planner).phase()


def _shift(node: UOp, axis: Index, index: Size) -> UOp:
    return replace_ranges(node, {axis: Replacement(index, ())})


class _Strip:
    def __init__(self, parts: Attention, strips: Strips, planner: Planner) -> None:
        self.parts, self.strips, self.planner = parts, strips, planner
        self.numbers, self.dtype = parts.numbers(), parts.result.dtype
        self.builder = Builder([statement.src[0] for statement in parts.stores])
        self.pitch = pitch = strips.lanes * strips.vectors
        shape = (*[axis.extent for axis in parts.batch], ceil_div(parts.row.extent, pitch))
        self.tasks = product(shape)
        *batch, strip = unravel(new_coordinate("task", high(self.tasks)), shape)
        self.tile = Tile(self.builder, Plan()).fix(dict(zip(parts.batch, batch)))
        self.first = (shape[-1] - 1 - strip) * pitch  # under a causal mask, the longest first
        self.count = least(pitch, parts.row.extent - self.first)
        self.real = new_range(self.count, next(self.numbers))  # the lanes that hold a query
        self.depth, self.column = (self._range(axis.extent) for axis in (parts.depth, parts.column))
        self.key_number = next(self.numbers)
        # Numbered last, so that a tile holds its few vectors in registers while its rows go by.
        self.lane = as_index(self._range(pitch))
        self.queries, self.scores, self.sums, self.peaks, self.totals, self.scales = (
            self.builder.scratch(self.dtype, rows * pitch)
            for rows in (high(parts.depth.extent), strips.block, high(parts.column.extent), 1, 1, 1)
        )

    def phase(self) -> UOp:
        parts, pitch, lane, zero = self.parts, self.pitch, self.lane, const(0, self.dtype)
        if self.count != pitch:
            self._run([self.depth], [store(self.queries, self.depth * pitch + lane, zero)])
        left = _shift(_shift(parts.left, parts.depth, self.depth), parts.row, self._row())
        position = self.depth * pitch + self.real
        self._copy([self.depth, self.real], [store(self.queries, position, left)])
        self._run([self.column], [store(self.sums, self.column * pitch + lane, zero)])
        self._run(
            [], [store(self.peaks, lane, zero.like(-math.inf)), store(self.totals, lane, zero)]
        )

        last = self.first + self.count - 1
        start, stop = map(self.tile.size, parts.visible_keys(self.first, last))
        self.builder.loop(start, stop, self.strips.block, lambda key, _: self._block(key, stop))

        position = self.column * pitch + lane
        mean = parts.mean(load(self.sums, position), load(self.totals, lane))
        self._run([self.column], [store(self.sums, position, mean)])
        result = {parts.result: load(self.sums, self.column * pitch + self.real)}
        stores = [_shift(substitute(x, result), parts.row, self._row()) for x in parts.stores]
        self._copy([self.real, self.column], [_shift(x, parts.column, self.column) for x in stores])
        return self.builder.phase(self.tasks)

    def _block(self, first: Size, stop: Size) -> None:
        parts, pitch, lane = self.parts, self.pitch, self.lane
        key = new_range(least(self.strips.block, stop - first), self.key_number)
        right = self._operand(parts.right, first, key, parts.depth, self.depth)
        queries = load(self.queries, self.depth * pitch + lane)
        sums = fold(Op.ADD, right * queries, only_ranges([self.depth]))
        if any(parts.row in node.ranges for node in find(Op.LOAD, toposort(parts.score))):
            # Such a mask exists only for real queries, and is likely to need turning.
            self._multiply(key, store(self.scores, key * pitch + lane, sums))
            position = key * pitch + self.real
            score = self._score(load(self.scores, position), self.real, first + key)
            self._copy([key, self.real], [store(self.scores, position, score)])
        else:
            score = self._score(sums, lane, first + key)
            self._multiply(key, store(self.scores, key * pitch + lane, score))
        self._weigh(key.extent if isinstance(key, Index) else 1)

        value = self._operand(parts.value, first, key, parts.column, self.column)
        sums = fold(Op.ADD, value * load(self.scores, key * pitch + lane), only_ranges([key]))
        position = self.column * pitch + lane
        new = load(self.sums, position).apply(Op.FMA, load(self.scales, lane), sums)
        self._multiply(self.column, store(self.sums, position, new))

    def _score(self, sums: UOp, lane: Size, key: Size) -> UOp:
        parts = self.parts
        changes = {parts.row: Replacement(self.first + lane, ()), parts.key: Replacement(key, ())}
        return replace_ranges(substitute(parts.score, {parts.product: sums}), changes)

    def _weigh(self, keys: Size) -> None:
        """Turn a block's scores into weights, and say how much the earlier sums shrink."""
        builder, lanes, pitch = self.builder, self.strips.lanes, self.pitch
        starts = range(0, pitch, lanes)

        def read(memory: UOp, row: Size = 0) -> list[UOp]:
            return [builder.load(memory, row * pitch + at, lanes) for at in starts]

        def write(memory: UOp, values: Sequence[UOp], row: Size = 0) -> None:
            for at, value in zip(starts, values):
                builder.store(memory, row * pitch + at, value, lanes)

        def raise_peaks(key: Size, peaks: list[UOp]) -> list[UOp]:
            return list(map(at_least, peaks, read(self.scores, key)))  # a NaN shows in its weight

        def add_weights(key: Size, totals: list[UOp]) -> list[UOp]:
            weights = list(map(weight, read(self.scores, key), shifts))
            write(self.scores, weights, key)
            return [total + new for total, new in zip(totals, weights)]

        old = read(self.peaks)
        peaks = builder.loop(0, keys, 1, raise_peaks, old)
        shifts = list(map(finite_peak, peaks))
        scales = list(map(weight, old, shifts))
        zeros = [splat(const(0, self.dtype), lanes)] * len(starts)
        added = builder.loop(0, keys, 1, add_weights, zeros)
        write(self.totals, [x.apply(Op.FMA, *y) for x, *y in zip(read(self.totals), scales, added)])
        write(self.peaks, peaks)
        write(self.scales, scales)

    def _operand(self, node: UOp, first: Size, key: Size, axis: Index, feature: Size) -> UOp:
        """A block's keys or values: in place, or in scratch if they must be computed."""
        node = _shift(_shift(node, self.parts.key, first + key), axis, feature)
        if node.op is Op.LOAD and node.src[2] is TRUE:
            return node
        pitch = high(axis.extent)
        memory = self.builder.scratch(self.dtype, self.strips.block * pitch)
        self._copy([key, feature], [store(memory, key * pitch + feature, node)])
        return load(memory, key * pitch + feature)

    def _multiply(self, row: Size, statement: UOp) -> None:
        plan = Plan(dict.fromkeys(only_ranges([row]), Stepping(1, self.strips.rows)))
        for node in find(Op.FOLD, toposort(statement)):
            plan.fold_steps[node] = {axes_of(node)[0]: Stepping(1, self.strips.unroll)}
        self._run([row], [statement], plan)

    def _run(self, rows: Sequence[Size], stores: Sequence[UOp], plan: Plan | None = None) -> None:
        """Run stores for all lanes, at each point of `rows`."""
        plan = plan or Plan()
        plan.steps[self.lane] = Stepping(self.strips.lanes, self.strips.vectors)
        run_nest(self.tile.planned(plan), [self.lane, *only_ranges(rows)], stores)

    def _copy(self, axes: Sequence[Size], stores: Sequence[UOp]) -> None:
        ast = kernel(only_ranges(axes), stores)
        order, plan = self.planner(ast)
        run_nest(self.tile.planned(plan), order, stores_of(ast))

    def _range(self, extent: Size) -> Size:
        return new_range(extent, next(self.numbers))

    def _row(self) -> Size:
        return self.first + self.real
