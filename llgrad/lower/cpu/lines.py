"""Helpers for the CPU plans that work along each row: sorts, selections and searches."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from llgrad.ir.dtype import INT64, UINT8, UINT16
from llgrad.ir.index import Index, as_value, ceil_div, high, least, new_coordinate, product, unravel
from llgrad.ir.ops import Bounds, Op, Size
from llgrad.ir.uop import UOp, both, const
from llgrad.lower.loops.access import Position
from llgrad.lower.loops.builder import Builder
from llgrad.lower.loops.tile import Tile
from llgrad.lower.loops.vectors import first_lanes, splat
from llgrad.lower.machine import lanes_of

ZERO = const(0, INT64)
_ANY = 1 << 48  # more than any loop's trip count
BYTE = 8  # lanes of a mask whose positions one look-up gives
_ONES = [[bit for bit in range(BYTE) if byte >> bit & 1] for byte in range(1 << BYTE)]
_POSITIONS = UOp(Op.TABLE, UINT16, (), tuple([x for ones in _ONES for x in (ones + [0] * 8)[:8]]))
_COUNTS = UOp(Op.TABLE, UINT8, (), tuple(map(len, _ONES)))

# Takes a position, and the carried values. Gives their next values.
Visit = Callable[[Position, list[UOp]], Sequence[UOp] | None]


class RowTarget(NamedTuple):
    """What these plans need to know of the processor."""

    vector_bytes: int
    registers: int
    threads: int


def count_points(axes: Sequence[Index]) -> Size:
    return product([axis.extent for axis in axes])


def at_point(tile: Tile, axes: Sequence[Index], number: Size) -> Tile:
    """A tile at one point of some ranges, which are counted in row-major order."""
    return tile.fix(dict(zip(axes, unravel(number, tuple([axis.extent for axis in axes])))))


def share_out(builder: Builder, count: Size, each: int, body: Callable[[Size], None]) -> UOp:
    """A phase that runs `body` for each number below `count`, with `each` of them to a task."""
    each = min(max(each, 1), high(count))
    tasks = ceil_div(count, each)
    first = new_coordinate("task", high(tasks)) * each
    length = 1 if each == 1 else least(each, count - first)
    builder.loop(0, length, 1, lambda at, _: body(first + at))
    return builder.phase(tasks)


def sweep(
    builder: Builder, count: Size, lanes: int, visit: Visit, carried: Sequence[UOp] = ()
) -> list[UOp]:
    """Visit `count` points, which may be none: in whole vectors, and then under a mask."""
    main = count // lanes * lanes
    whole = lambda at, values: visit(Position(at, lanes), values)
    rest = lambda at, values: visit(Position(at, lanes, first_lanes(count - at, lanes)), values)
    return builder.loop(main, count, lanes, rest, builder.loop(0, main, lanes, whole, carried))


def along(tile: Tile, axis: Index, position: Position, offset: Size = 0) -> Tile:
    return tile.at(axis, [position._replace(start=position.start + offset)])


def value_at(tile: Tile, node: UOp, lanes: int = 1) -> UOp:
    """A node's value in a tile that has one position for each range."""
    tile.evaluate(node)
    return splat(tile.value(node, dict.fromkeys(tile.positions, 0)), lanes)


def give(tile: Tile, node: UOp, value: UOp, stores: Sequence[UOp]) -> None:
    """Run `stores` in a tile with one position for each range, with `value` for `node`."""
    tile.define(node, lambda _: value)
    tile.write(stores)


def append_positions(builder: Builder, found: UOp, count: UOp, mask: UOp, at: Position) -> UOp:
    """Append the positions of a mask's true lanes to the `count` in `found`. Returns the new count.

    `found` is memory of uint16, with room for BYTE more.
    """
    bits = lane_bits(both(mask, at.mask))
    for first in range(0, lanes_of(mask), BYTE):
        byte = bits >> first & (1 << BYTE) - 1
        positions = builder.load(_POSITIONS, byte * BYTE, BYTE)
        builder.store(found, count, positions + as_value(at.start + first).cast(UINT16), BYTE)
        count = count + builder.load(_COUNTS, byte).cast(INT64)
    return count


def lane_bits(mask: UOp) -> UOp:
    return UOp(Op.LANE_BITS, INT64, (mask,))


def bit_length(value: UOp) -> UOp:
    if value.op is Op.CONST:
        return value.like(value.arg.bit_length())
    return UOp(Op.BIT_LENGTH, INT64, (value,))


def trusted(value: UOp, extent: Size = _ANY) -> Size:
    """An int64 value as an index, with no clamp. The caller guarantees 0 <= value < extent."""
    if value.op is Op.CONST:
        return int(value.arg)
    return Index(Op.BOUNDED, INT64, (value,), Bounds(0, 0, 0, high(extent) - 1, 0))
