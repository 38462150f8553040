"""The loops of attention on a processor with caches: a task for each strip of queries."""

import math
from collections.abc import Sequence

from llgrad.ir.graph import substitute, toposort
from llgrad.ir.index import Index, ceil_div, high, least, new_coordinate, product, unravel
from llgrad.ir.ops import Op, Size
from llgrad.ir.uop import UOp, const
from llgrad.lower.attention import Attention, finite_max, weight
from llgrad.lower.cpu.packed import Planner
from llgrad.lower.cpu.strips import Strip, StripPlan
from llgrad.lower.kernel import find, load, store
from llgrad.lower.loops.builder import Builder
from llgrad.lower.loops.tile import Plan, Tile
from llgrad.lower.loops.vectors import splat
from llgrad.lower.machine import at_least
from llgrad.lower.ranges import at_indices


def strip_attention(parts: Attention, strips: StripPlan, planner: Planner) -> UOp:
    """The phase that computes attention, with a task for each strip of queries."""
    shape = (*[axis.extent for axis in parts.batch], ceil_div(parts.row.extent, strips.pitch))
    tasks, builder = product(shape), Builder([x.src[0] for x in parts.stores + parts.row_stores])
    *batch, number = unravel(new_coordinate("task", high(tasks)), shape)
    tile = Tile(builder, Plan()).fix(dict(zip(parts.batch, batch)))
    first = (shape[-1] - 1 - number) * strips.pitch  # under a causal mask, the longest first
    strip = Strip(tile, strips, planner, parts.numbers(), parts.result.dtype, parts.row, first)
    _Task(parts, strip).run()
    return builder.phase(tasks)


class _Task:
    """The work for one strip: an online softmax over each block of keys that it can see."""

    def __init__(self, parts: Attention, strip: Strip) -> None:
        self.parts, self.strip = parts, strip
        self.depth = strip.range("depth", parts.depth.extent)
        self.column = strip.range("column", parts.column.extent)
        self.queries = strip.transposed(parts.left, parts.depth, self.depth)
        self.scores, self.sums, self.maxima, self.totals, self.scales = map(
            strip.table, (strip.strips.block, parts.column.extent, 1, 1, 1)
        )

    def run(self) -> None:
        parts, strip, zero = self.parts, self.strip, const(0, self.strip.dtype)
        strip.zero(self.sums, self.column)
        lowest = zero.like(-math.inf)
        strip.run([], [strip.put(self.maxima, 0, lowest), strip.put(self.totals, 0, zero)])
        last = strip.first + strip.count - 1
        start, stop = map(strip.tile.size, parts.visible_keys(strip.first, last))
        strip.builder.loop(start, stop, strip.strips.block, lambda key, _: self._block(key, stop))

        mean = parts.mean(strip.at(self.sums, self.column), strip.at(self.totals))
        strip.run([self.column], [strip.put(self.sums, self.column, mean)])
        results = {parts.result: load(self.sums, self.column * strip.pitch + strip.real)}
        results |= parts.statistics(load(self.maxima, strip.real), load(self.totals, strip.real))
        place = {parts.row: strip.first + strip.real, parts.column: self.column}
        stores, by_rows = (
            [at_indices(substitute(x, results), place) for x in statements]
            for statements in (parts.stores, parts.row_stores)
        )
        strip.copy([strip.real, self.column], stores)
        if by_rows:
            strip.copy([strip.real], by_rows)

    def _block(self, first: Size, stop: Size) -> None:
        parts, strip, scores = self.parts, self.strip, self.scores
        key = strip.range("key", least(strip.strips.block, stop - first))
        position = key * strip.pitch + strip.real

        def at(node: UOp, lane: Size, sums: UOp | None = None) -> UOp:
            node = node if sums is None else substitute(node, {parts.product: sums})
            return at_indices(node, {parts.row: strip.first + lane, parts.key: first + key})

        def operand(node: UOp, axis: Index, feature: Size) -> UOp:
            node = at_indices(node, {parts.key: first + key, axis: feature})
            return strip.operand(node, key, feature, axis.extent)

        sums = strip.product(
            operand(parts.right, parts.depth, self.depth), self.queries, self.depth
        )
        if any(parts.row in node.ranges for node in find(Op.LOAD, toposort(parts.score))):
            # Such a mask exists only for real queries, and is likely to need transposing.
            strip.multiply(key, strip.put(scores, key, sums))
            score = at(parts.score, strip.real, load(scores, position))
            strip.copy([key, strip.real], [store(scores, position, score)])
        else:
            strip.multiply(key, strip.put(scores, key, at(parts.score, strip.lane, sums)))
        self._weigh(key.extent if isinstance(key, Index) else 1)
        if parts.dropout is not None:
            kept = load(scores, position) * at(parts.dropout, strip.real)
            strip.copy([key, strip.real], [store(scores, position, kept)])

        sums = strip.product(operand(parts.value, parts.column, self.column), scores, key)
        new = strip.at(self.sums, self.column).apply(Op.FMA, strip.at(self.scales), sums)
        strip.multiply(self.column, strip.put(self.sums, self.column, new))

    def _weigh(self, keys: Size) -> None:
        """Turn a block's scores into weights, and store the factors that rescale earlier sums."""
        builder, lanes, pitch = self.strip.builder, self.strip.strips.lanes, self.strip.pitch
        starts = range(0, pitch, lanes)

        def read(memory: UOp, row: Size = 0) -> list[UOp]:
            return [builder.load(memory, row * pitch + at, lanes) for at in starts]

        def write(memory: UOp, values: Sequence[UOp], row: Size = 0) -> None:
            for at, value in zip(starts, values):
                builder.store(memory, row * pitch + at, value, lanes)

        def raise_maxima(key: Size, maxima: list[UOp]) -> list[UOp]:
            return list(map(at_least, maxima, read(self.scores, key)))  # a NaN shows in its weight

        def add_weights(key: Size, totals: list[UOp]) -> list[UOp]:
            weights = list(map(weight, read(self.scores, key), shifts))
            write(self.scores, weights, key)
            return [total + new for total, new in zip(totals, weights)]

        old = read(self.maxima)
        maxima = builder.loop(0, keys, 1, raise_maxima, old)
        shifts = list(map(finite_max, maxima))
        scales = list(map(weight, old, shifts))
        zeros = [splat(const(0, self.strip.dtype), lanes)] * len(starts)
        added = builder.loop(0, keys, 1, add_weights, zeros)
        write(self.totals, [x.apply(Op.FMA, *y) for x, *y in zip(read(self.totals), scales, added)])
        write(self.maxima, maxima)
        write(self.scales, scales)
