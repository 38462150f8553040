"""The loops of attention's gradient on a processor with caches.

For a strip of queries and a block of keys, the weights are computed again from the rows' saved
statistics, and used for all three gradients (Dao et al., "FlashAttention", 2022). Every strip adds
to the keys' and the values' gradients, so one task takes a whole head, in order. With few heads,
several tasks share out a head's strips, each with sums of its own, which a second phase adds up.
"""

from llgrad.ir.graph import substitute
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
from llgrad.ir.uop import UOp, const
from llgrad.lower.attention_gradient import AttentionGradient
from llgrad.lower.cpu.packed import Planner
from llgrad.lower.cpu.strips import Strip, StripPlan
from llgrad.lower.indexing import only_ranges
from llgrad.lower.kernel import address, fold, kernel, load, store, stores_of
from llgrad.lower.loops.builder import Builder
from llgrad.lower.loops.nest import run_nest
from llgrad.lower.loops.tile import Plan, Tile
from llgrad.lower.partials import Phases
from llgrad.lower.ranges import at_indices, merge_ranges, unused_numbers


def add_attention_gradient(
    parts: AttentionGradient, strips: StripPlan, shares: int, planner: Planner, phases: Phases
) -> list[UOp]:
    """Add the first phase, with `shares` tasks for a head. Gives the kernels that must follow."""
    numbers = unused_numbers(kernel([parts.column], parts.stores))
    share = new_range(shares, next(numbers))
    sums, following = [], []
    for statement, feature in zip(parts.stores[1:], (parts.depth, parts.column)):
        output, axes = statement.src[0], (*parts.batch, parts.key, feature)
        sums.append(load(output, address(statement)))
        if isinstance(share, Index):
            sums[-1] = load(*phases.workspace_over(output.dtype, [share, *axes]))
            total = store(output, address(statement), fold(Op.ADD, sums[-1], [share]))
            following.append(merge_ranges(kernel(axes, [total])))

    task_axes = only_ranges([*parts.batch, share])
    shape = tuple([axis.extent for axis in task_axes])
    builder = Builder([parts.stores[0].src[0], *[x.src[0] for x in sums]])
    position = unravel(new_coordinate("task", high(product(shape))), shape)
    tile = Tile(builder, Plan()).fix(dict(zip(task_axes, position)))
    for place, feature in zip(sums, (parts.depth, parts.column)):
        zeros = kernel([parts.key, feature], [_replacing(place, const(0, place.dtype))])
        order, plan = planner(zeros)
        run_nest(tile.planned(plan), order, stores_of(zeros))

    def run_strip(turn: Size, _: object) -> None:
        first = (turn * shares + tile.size(share)) * strips.pitch
        strip = Strip(tile, strips, planner, numbers, parts.weight.dtype, parts.row, first)
        _StripGradient(parts, strip, sums).run()

    count = ceil_div(parts.row.extent, strips.pitch)
    builder.loop(0, ceil_div(count - tile.size(share), shares), 1, run_strip)
    phases.phases.append(builder.phase(product(shape)))
    return following


def _replacing(place: UOp, value: UOp) -> UOp:
    """A store to where a LOAD reads."""
    return store(place.src[0], address(place), value)


class _StripGradient:
    """The work for one strip. `sums` are LOADs of the keys' and values' gradients so far."""

    def __init__(self, parts: AttentionGradient, strip: Strip, sums: list[UOp]) -> None:
        self.parts, self.strip, self.sums = parts, strip, sums
        self.depth = strip.range("depth", parts.depth.extent)
        self.column = strip.range("column", parts.column.extent)
        self.queries = strip.transposed(parts.left, parts.depth, self.depth)
        self.incoming = strip.transposed(parts.incoming, parts.column, self.column)
        self.rows = [self._rows(parts.left, parts.depth), self._rows(parts.incoming, parts.column)]
        self.weights, self.slopes, self.result = map(
            strip.table, (strip.strips.block, strip.strips.block, parts.depth.extent)
        )

    def _rows(self, node: UOp, axis: Index) -> tuple[Index, UOp]:
        """Copy a value at (row, `axis`) to scratch.

        Returns the features' range and the copy's LOAD.
        """
        strip, lanes = self.strip, self.strip.strips.lanes
        feature = as_index(new_range(axis.extent, strip.across))
        pitch = high(ceil_div(axis.extent, lanes)) * lanes
        memory, position = strip.table(pitch), strip.real * pitch + feature
        value = at_indices(node, {axis: feature, strip.row: strip.first + strip.real})
        strip.copy([strip.real, feature], [store(memory, position, value)])
        return feature, load(memory, position)

    def run(self) -> None:
        parts, strip = self.parts, self.strip
        strip.zero(self.result, self.depth)
        last = strip.first + strip.count - 1
        start, stop = map(strip.tile.size, parts.visible_keys(strip.first, last))
        strip.builder.loop(start, stop, strip.strips.block, lambda key, _: self._block(key, stop))
        result = load(self.result, self.depth * strip.pitch + strip.real)
        place = {parts.row: strip.first + strip.real, parts.depth: self.depth}
        strip.copy(
            [strip.real, self.depth], [at_indices(_replacing(parts.stores[0], result), place)]
        )

    def _block(self, first: Size, stop: Size) -> None:
        parts, strip, depth, column = self.parts, self.strip, self.depth, self.column
        key = strip.range("key", least(strip.strips.block, stop - first))
        place = {parts.key: first + key, parts.depth: depth, parts.column: column}
        keys = strip.operand(at_indices(parts.right, place), key, depth, parts.depth.extent)
        values = strip.operand(at_indices(parts.value, place), key, column, parts.column.extent)
        strip.multiply(key, strip.put(self.weights, key, strip.product(keys, self.queries, depth)))
        products = strip.product(values, self.incoming, column)
        strip.multiply(key, strip.put(self.slopes, key, products))

        position = key * strip.pitch + strip.real
        weights, slopes = load(self.weights, position), load(self.slopes, position)
        found = dict(zip(parts.products, (weights, slopes)))
        at = {parts.key: first + key, parts.row: strip.first + strip.real}
        pairs = ((weights, parts.weight), (slopes, parts.slope))
        stores = [_replacing(x, at_indices(substitute(new, found), at)) for x, new in pairs]
        strip.copy([key, strip.real], stores)

        new = strip.at(self.result, depth) + strip.product(keys, self.slopes, key)
        strip.multiply(depth, strip.put(self.result, depth, new))
        for total, factor, (feature, rows) in zip(self.sums, (slopes, weights), self.rows):
            total = at_indices(total, place | dict.fromkeys((parts.depth, parts.column), feature))
            added = total + fold(Op.ADD, factor * rows, only_ranges([strip.real]))
            strip.multiply(key, _replacing(total, added), feature)
