"""Plans that find places on a CPU: those of a mask's true elements, and of keys among edges."""

from collections.abc import Callable

from llgrad.ir.dtype import INT64, UINT8, UINT16, limits
from llgrad.ir.index import as_value, ceil_div, high, least
from llgrad.ir.ops import Op, Size
from llgrad.ir.uop import TRUE, UOp, const
from llgrad.lower.cpu.lines import (
    BYTE,
    ZERO,
    Processor,
    along,
    append_positions,
    at_point,
    bit_length,
    count_points,
    give,
    share_out,
    sweep,
    trusted,
    value_at,
)
from llgrad.lower.kernel import axes_of, stores_of
from llgrad.lower.loops.access import Position
from llgrad.lower.loops.builder import Builder
from llgrad.lower.loops.tile import Plan, Tile
from llgrad.lower.loops.vectors import combine_lanes, splat
from llgrad.lower.partials import Phases

MASK_LANES = 32
MASK_BLOCK = 128 * MASK_LANES  # so that the count in a lane fits a byte
MASK_TASK = 1 << 16  # elements, at least
MOST_TASKS = 64  # each adds up the counts of those before it

QUERY_BLOCK = 128  # fewer have a narrower bracket if they are in order, but share its cost less
CHAINS = 8  # searches that run side by side, to hide the latency of their loads
QUERY_TASK = 8  # blocks


def add_positions(ast: UOp, node: UOp, phases: Phases) -> None:
    """Tasks count their parts of the mask, and then each writes its positions after the others'."""
    mask, (axis,), (result,) = node.src[0].src[0], axes_of(node), axes_of(ast)
    each = ceil_div(axis.extent, MOST_TASKS * MASK_TASK) * MASK_TASK
    tasks = least(ceil_div(axis.extent, each), MOST_TASKS)
    counts = phases.workspace(INT64, high(tasks))

    def blocks(builder: Builder, task: Size, visit: Callable[..., UOp], first: UOp) -> UOp:
        def block(at: Size, totals: list[UOp]) -> list[UOp]:
            start = task * each + at
            return [visit(start, least(MASK_BLOCK, axis.extent - start), totals[0])]

        length = least(each, axis.extent - task * each)
        return builder.loop(0, length, MASK_BLOCK, block, [first])[0]

    def lanes(builder: Builder, at: Position, start: Size) -> UOp:
        return value_at(along(Tile(builder, Plan()), axis, at, start), mask, MASK_LANES)

    def count_block(start: Size, length: Size, total: UOp) -> UOp:
        def add(at: Position, sums: list[UOp]) -> list[UOp]:
            found = lanes(counter, at, start)
            return [sums[0] + (found if at.mask is TRUE else found & at.mask).cast(UINT8)]

        (sums,) = sweep(counter, length, MASK_LANES, add, [splat(const(0, UINT8), MASK_LANES)])
        return total + combine_lanes(Op.ADD, sums.cast(UINT16)).cast(INT64)

    def write_block(start: Size, length: Size, written: UOp) -> UOp:
        def look(at: Position, count: list[UOp]) -> list[UOp]:
            return [append_positions(writer, found, count[0], lanes(writer, at, start), at)]

        def copy(width: int, at: Size) -> None:
            positions = writer.load(found, at, width).cast(INT64) + as_value(start)
            writer.store(stores_of(ast)[0].src[0], written + as_value(at), positions, width)

        # Another thread may have changed the mask since it was counted.
        (seen,) = sweep(writer, length, MASK_LANES, look, [ZERO])
        room = (as_value(result.extent) - written).apply(Op.MAX, 0)
        count = trusted(seen.apply(Op.MIN, room), MASK_BLOCK + 1)
        writer.loop(0, count // BYTE * BYTE, BYTE, lambda at, _: copy(BYTE, at))
        writer.loop(count // BYTE * BYTE, count, 1, lambda at, _: copy(1, at))
        return written + as_value(count)

    def write(task: Size) -> None:
        add = lambda at, total: [total[0] + writer.load(counts, at)]
        blocks(writer, task, write_block, writer.loop(0, task, 1, add, [ZERO])[0])

    counter, writer = Builder(), Builder()
    found = writer.scratch(UINT16, MASK_BLOCK + BYTE)
    if high(tasks) > 1:
        count = lambda task: counter.store(counts, task, blocks(counter, task, count_block, ZERO))
        phases.phases.append(share_out(counter, tasks, 1, count))
    phases.phases.append(share_out(writer, tasks, 1, write))


def add_bisection(ast: UOp, node: UOp, processor: Processor, phases: Phases) -> None:
    """The least and the greatest of a block of queries bracket the search for all of them."""
    (edge, query), (axis,), (*outer, inner) = node.src[0].src, axes_of(node), axes_of(ast)
    builder, dtype, blocks = Builder(), query.dtype, ceil_div(inner.extent, QUERY_BLOCK)
    keys, places = builder.scratch(dtype, QUERY_BLOCK), builder.scratch(INT64, QUERY_BLOCK)
    lanes = max(processor.vector_bytes // dtype.itemsize, CHAINS)

    def search(tile: Tile, queries: list[UOp], first: UOp, count: UOp) -> list[UOp]:
        """Each answer is one of the `count` from `first` on."""

        def halve(_: Size, state: list[UOp]) -> list[UOp]:
            left, *found = state
            half = left >> 1
            for at, (key, place) in enumerate(zip(queries, found)):
                point = tile.fix({axis: trusted(place + (half - 1), axis.extent)})
                is_before = value_at(point, edge).apply(node.src[0].arg, key)
                found[at] = is_before.where(place + half, place)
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

        def write(at: Position, _: list[UOp]) -> None:
            found = builder.load(places, at.start, lanes)
            give(along(tile, inner, at, start), node, found, stores_of(ast))

        ends = [splat(const(end, dtype), lanes) for end in limits(dtype)[::-1]]
        ends = [*map(combine_lanes, (Op.MIN, Op.MAX), sweep(builder, length, lanes, read, ends))]
        lower, upper = search(tile, ends, ZERO, as_value(axis.extent + 1))
        count = (upper - lower).apply(Op.MAX, 0) + 1
        builder.loop(0, length, CHAINS, search_some)
        sweep(builder, length, lanes, write)

    phases.phases.append(share_out(builder, count_points(outer) * blocks, QUERY_TASK, search_block))
