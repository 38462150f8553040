"""Maps that read along one range and write along another, by transposing tiles in local memory."""

from collections.abc import Iterator
from typing import NamedTuple

from llgrad.ir.graph import toposort
from llgrad.ir.index import Index, ceil_div, high, new_coordinate, product, stride, unravel
from llgrad.ir.ops import Op, Size
from llgrad.ir.uop import UOp
from llgrad.lower.choices import around
from llgrad.lower.gpu.group import GroupPlan, GroupTile, write_together
from llgrad.lower.kernel import address, axes_of, find, points, stores_of
from llgrad.lower.loops.builder import Builder
from llgrad.lower.loops.vectors import power_of_two_above, stack
from llgrad.lower.partials import Phases
from llgrad.opencl.layout import vector_lanes
from llgrad.opencl.target import Target

SIDE = 64  # points: longer lines use memory better, and fewer groups fit a compute unit
SHORTEST_SIDE = 16  # below this, the caches do as well
CACHED = 1 << 20  # points: in a smaller kernel, short lines are still cached when read again
ITEMS = 512


class _SquareSide(NamedTuple):
    axis: Index
    length: int
    start: Size


def plan_transpose(ast: UOp, target: Target, phases: Phases) -> bool:
    nodes, axes, stores = toposort(ast), axes_of(ast), stores_of(ast)
    if len(axes) < 2 or find(Op.RANGE_REDUCE, nodes) or high(axes[-1].extent) < SHORTEST_SIDE:
        return False
    written, loads = axes[-1], find(Op.LOAD, nodes)
    if any(stride(address(statement), written) != 1 for statement in stores):
        return False
    strided = [x for x in loads if stride(address(x), written) not in (None, 0, 1, -1)]
    long = [a for a in axes[:-1] if high(a.extent) >= SHORTEST_SIDE or points(axes) > CACHED]
    found = {a: [x for x in strided if stride(address(x), a) in (1, -1)] for a in long}
    read = max(found, key=lambda axis: len(found[axis]), default=None)
    if read is None or not (transposed := found[read]):
        return False
    side = phases.choose("square", SIDE, (SIDE // 2, 2 * SIDE))
    lengths = {read: min(side, power_of_two_above(high(read.extent)))}
    lengths[written] = min(side * side // lengths[read], power_of_two_above(high(written.extent)))
    # Half of the local memory is left for another group.
    room = target.local_bytes // 2 // sum(x.dtype.itemsize for x in transposed)
    while (lengths[read] + 1) * lengths[written] > room:
        lengths[max(lengths, key=lambda axis: lengths[axis])] //= 2
    if lengths[written] < SHORTEST_SIDE or lengths[read] * lengths[written] < SHORTEST_SIDE**2:
        return False

    shape = tuple([ceil_div(axis.extent, lengths.get(axis, 1)) for axis in axes])
    tasks = product(shape)
    corner = dict(zip(axes, unravel(new_coordinate("task", high(tasks)), shape)))
    source, result = (
        _SquareSide(a, lengths[a], corner.pop(a) * lengths[a]) for a in (read, written)
    )
    read_lanes = vector_lanes([read], transposed)
    written_lanes = vector_lanes([written], [*stores, *[x for x in loads if x not in transposed]])
    items = source.length * result.length // max(read_lanes, written_lanes)
    most = min(items, target.max_items)
    items = phases.choose("group_items", min(ITEMS, most), around(min(ITEMS, most), most=most))
    builder = Builder([statement.src[0] for statement in stores])
    square = GroupTile(builder, GroupPlan(items=items)).fix(corner)

    pitch = source.length + 1  # odd, so that a column lies in different banks
    areas = [builder.scratch(x.dtype, result.length * pitch, shared=True) for x in transposed]
    lines = list(_cover(square, source, result, read_lanes))
    for tile, _, _ in lines:
        tile.fetch(transposed)
    for tile, along, across in lines:
        for node, area in zip(transposed, areas):
            builder.store(area, across * pitch + along, tile.only(node), read_lanes)
    builder.barrier()
    lines = list(_cover(square, result, source, written_lanes))
    for tile, along, across in lines:
        for node, area in zip(transposed, areas):
            places = [(along + at) * pitch + across for at in range(written_lanes)]
            tile.assume(node, stack([builder.load(area, place) for place in places]))
    write_together([tile for tile, _, _ in lines], stores)
    phases.phases.append(builder.phase(tasks, items))
    return True


def _cover(
    square: GroupTile, line: _SquareSide, other: _SquareSide, lanes: int
) -> Iterator[tuple[GroupTile, Size, Size]]:
    """This work-item's vectors along one side, and their distances along it and the other."""
    items, width = square.plan.items, line.length // lanes
    for first in range(0, other.length * width, items):
        across, along = unravel(first + new_coordinate("item", items), (other.length, width))
        tile = square.place([other.axis], 1, other.start + across)
        yield tile.place([line.axis], lanes, line.start // lanes + along), along * lanes, across
