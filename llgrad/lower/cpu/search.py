"""CPU plans for `nonzero` and `searchsorted`: a mask's true positions, and keys among edges."""

from llgrad.ir.dtype import INT64, UINT16, limits
from llgrad.ir.index import as_value, ceil_div, high, least
from llgrad.ir.ops import Op, Size
from llgrad.ir.uop import TRUE, UOp, const
from llgrad.lower.cpu.lines import (
    BYTE,
    ZERO,
    RowTarget,
    along,
    append_positions,
    at_point,
    bit_length,
    count_points,
    give,
    lane_bits,
    share_out,
    sweep,
    trusted,
    value_at,
)
from llgrad.lower.cpu.masks import Mask
from llgrad.lower.kernel import axes_of, stores_of
from llgrad.lower.loops.access import Position
from llgrad.lower.loops.builder import Builder
from llgrad.lower.loops.tile import Plan, Tile
from llgrad.lower.loops.vectors import combine_lanes, splat
from llgrad.lower.partials import Phases

MASK_BLOCK = 4096  # elements whose positions are gathered in scratch
MASK_TASK = 1 << 16  # elements, at least
MOST_TASKS = 64  # each adds up the counts of those before it

# Smaller blocks of sorted queries get narrower brackets, but pay for more of them.
QUERY_BLOCK = 128
CHAINS = 8  # searches that run side by side, to hide the latency of their loads
QUERY_TASK = 8  # blocks
FEW_EDGES = 24  # in a bracket: comparing vectors of queries with each then beats halving it


def add_positions(ast: UOp, node: UOp, processor: RowTarget, phases: Phases) -> None:
    """Add the phases of `nonzero`. Tasks count their parts, and then write their positions."""
    (axis,), (result,), output = axes_of(node), axes_of(ast), stores_of(ast)[0].src[0]
    mask = Mask.of(node.src[0].src[0], axis, processor)
    each = ceil_div(axis.extent, MOST_TASKS * MASK_TASK) * MASK_TASK
    tasks = least(ceil_div(axis.extent, each), MOST_TASKS)
    counts, counter, builder = phases.workspace(INT64, high(tasks)), Builder(), Builder()
    found = builder.scratch(UINT16, MASK_BLOCK + BYTE)

    def count(task: Size) -> None:
        length = least(each, axis.extent - task * each)
        counter.store(counts, task, mask.total(Tile(counter, Plan()), task * each, length))

    def write_block(start: Size, written: list[UOp]) -> list[UOp]:
        def look(at: Position, seen: list[UOp]) -> list[UOp]:
            lanes = mask.at(Tile(builder, Plan()), start, at)
            append = lambda _, count: [append_positions(builder, found, count[0], lanes, at)]
            return builder.loop(0, trusted(lane_bits(lanes).ne(0).cast(INT64), 2), 1, append, seen)

        def copy(width: int, at: Size) -> None:
            positions = builder.load(found, at, width).cast(INT64) + as_value(start)
            builder.store(output, written[0] + as_value(at), positions, width)

        (seen,) = sweep(builder, least(MASK_BLOCK, axis.extent - start), mask.lanes, look, [ZERO])
        # Another thread may have changed the mask since it was counted.
        room = (as_value(result.extent) - written[0]).apply(Op.MAX, 0)
        taken = trusted(seen.apply(Op.MIN, room), MASK_BLOCK + 1)
        builder.loop(0, taken // BYTE * BYTE, BYTE, lambda at, _: copy(BYTE, at))
        builder.loop(taken // BYTE * BYTE, taken, 1, lambda at, _: copy(1, at))
        return [written[0] + as_value(taken)]

    def write(task: Size) -> None:
        add = lambda at, total: [total[0] + builder.load(counts, at)]
        before, stop = builder.loop(0, task, 1, add, [ZERO]), least((task + 1) * each, axis.extent)
        builder.loop(task * each, stop, MASK_BLOCK, write_block, before)

    if high(tasks) > 1:
        phases.phases.append(share_out(counter, tasks, 1, count))
    phases.phases.append(share_out(builder, tasks, 1, write))


def add_bisection(ast: UOp, node: UOp, processor: RowTarget, phases: Phases) -> None:
    """Add the phase of `searchsorted`.

    The least and the greatest of each block of queries are searched for first, which narrows the
    search for the others.
    """
    (edge, query), (axis,), (*outer, inner) = node.src[0].src, axes_of(node), axes_of(ast)
    builder, dtype, blocks = Builder(), query.dtype, ceil_div(inner.extent, QUERY_BLOCK)
    keys, places = builder.scratch(dtype, QUERY_BLOCK), builder.scratch(INT64, QUERY_BLOCK)
    lanes = max(processor.vector_bytes // dtype.itemsize, CHAINS)

    def precedes(tile: Tile, place: UOp, key: UOp) -> UOp:
        point = tile.fix({axis: trusted(place, axis.extent)})
        return value_at(point, edge).apply(node.src[0].arg, key)

    def search(tile: Tile, queries: list[UOp], first: UOp, count: UOp) -> list[UOp]:
        """Binary search for each query, whose answer is one of the `count` from `first` on."""

        def halve(_: Size, state: list[UOp]) -> list[UOp]:
            left, *found = state
            half = left >> 1
            for at, (key, place) in enumerate(zip(queries, found)):
                found[at] = precedes(tile, place + (half - 1), key).where(place + half, place)
            return [left - half, *found]

        state = [count, *[first] * len(queries)]
        return builder.loop(0, trusted(bit_length(count - 1)), 1, halve, state)[1:]

    def search_block(number: Size) -> None:
        tile = at_point(Tile(builder, Plan()), outer, number // blocks)
        start = number % blocks * QUERY_BLOCK
        length = least(QUERY_BLOCK, inner.extent - start)

        def read(at: Position, ends: list[UOp]) -> list[UOp]:
            key = value_at(along(tile, inner, at, start), query, lanes)
            builder.store(keys, at.start, key, lanes)
            given = [key if at.mask is TRUE else at.mask.where(key, end) for end in ends]
            return [ends[0].apply(Op.MIN, given[0]), ends[1].apply(Op.MAX, given[1])]

        def search_some(first: Size, _: list[UOp]) -> None:
            some = [builder.load(keys, first + at) for at in range(CHAINS)]
            for at, place in enumerate(search(tile, some, lower, count)):
                builder.store(places, first + at, place)

        def count_some(first: Size, _: list[UOp]) -> None:
            some = [builder.load(keys, first + at, lanes) for at in (0, lanes)]

            def add(at: Size, sums: list[UOp]) -> list[UOp]:
                place = lower + as_value(at)
                return [n + precedes(tile, place, key).cast(dtype) for n, key in zip(sums, some)]

            zeros = [splat(const(0, dtype), lanes)] * 2
            for at, passed in enumerate(builder.loop(0, trusted(count - 1), 1, add, zeros)):
                builder.store(places, first + at * lanes, passed.cast(INT64) + lower, lanes)

        def write(at: Position, _: list[UOp]) -> None:
            found = builder.load(places, at.start, lanes)
            give(along(tile, inner, at, start), node, found, stores_of(ast))

        ends = [splat(const(end, dtype), lanes) for end in limits(dtype)[::-1]]
        ends = [*map(combine_lanes, (Op.MIN, Op.MAX), sweep(builder, length, lanes, read, ends))]
        lower, upper = search(tile, ends, ZERO, as_value(axis.extent + 1))
        count = (upper - lower).apply(Op.MAX, 0) + 1
        builder.when(count <= FEW_EDGES, lambda: builder.loop(0, length, 2 * lanes, count_some))
        builder.when(count > FEW_EDGES, lambda: builder.loop(0, length, CHAINS, search_some))
        sweep(builder, length, lanes, write)

    phases.phases.append(share_out(builder, count_points(outer) * blocks, QUERY_TASK, search_block))
