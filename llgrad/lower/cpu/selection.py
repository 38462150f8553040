"""The values of a few ranks in each row, without sorting all of a long one.

A sorted sample gives two keys that very probably bracket a rank. One pass counts the keys below
them, and keeps those between, which are then sorted (Floyd and Rivest, "Expected time bounds for
selection", 1975). If the rank isn't among those, the next bracket is the whole row.
"""

from llgrad.ir.dtype import FLOAT64, INT64, UINT16, limits
from llgrad.ir.index import as_value, clamp, high, least
from llgrad.ir.ops import Op, Size
from llgrad.ir.uop import UOp, both, const
from llgrad.lower.cpu.lines import (
    BYTE,
    ZERO,
    along,
    append_positions,
    bit_length,
    give,
    sweep,
    trusted,
    value_at,
)
from llgrad.lower.cpu.merging import RecordArray, sort_units
from llgrad.lower.cpu.sort import Rows
from llgrad.lower.kernel import points
from llgrad.lower.loops.access import Position
from llgrad.lower.loops.tile import Tile
from llgrad.lower.loops.vectors import combine_lanes, splat
from llgrad.lower.machine import bare, bare_cast

SAMPLED_BITS = 8  # a row of 2**(this + k) keys is sorted whole, if more than k ranks are wanted
MARGIN = 1.25  # times the root of a sample's size: 2.5 deviations, which 1 median in 80 exceeds
BLOCK = 1024  # keys that are filtered at a time
_SCRAMBLE = 0x9E3779B1  # moves samples within their strides, or they could follow a period


def add_selection(rows: Rows) -> None:
    size = rows.units * rows.unit.size
    is_sampled = points(rows.queries) < high(rows.length).bit_length() - SAMPLED_BITS

    def select(tile: Tile, here: RecordArray) -> None:
        bracket = _Bracket(rows, tile, here, size) if is_sampled else None

        def pick(inner: Tile, _: list[UOp]) -> None:
            assert rows.rank is not None
            rank = as_value(clamp(value_at(inner, rows.rank), rows.length))
            record = [bracket.find(rank)] if bracket else here.load(rank)
            give(inner, rows.node, rows.result(record), rows.stores)

        if not is_sampled:
            rows.sort(tile, here, size, 0, rows.units)
        tile.nest(rows.queries, {}, (), pick)

    rows.add_phase(2 * size, select)


class _Bracket:
    """The sorted keys of a row that lie between two bounds, which move until they hold a rank."""

    def __init__(self, rows: Rows, tile: Tile, here: RecordArray, spare: Size) -> None:
        self._rows, self._tile, self._here, self._spare = rows, tile, here, as_value(spare)
        self._builder = builder = tile.builder
        self._bounds = builder.scratch(rows.key.dtype, 2)
        self._state = builder.scratch(INT64, 3)  # how many are below, between, and stored
        self._set(ZERO, ZERO, ZERO)

    def find(self, rank: UOp) -> UOp:
        def attempt(number: Size, _: list[UOp]) -> None:
            below, between = self._get()[:2]
            is_missing = (rank < below) | (rank >= below + between)
            self._builder.when(is_missing, lambda: self._round(as_value(number).eq(0), rank))

        self._builder.loop(0, 3, 1, attempt)
        below, stored = self._get()[::2]
        return self._here.load((rank - below).apply(Op.MIN, stored - 1).apply(Op.MAX, 0))[0]

    def _get(self) -> list[UOp]:
        return [self._builder.load(self._state, at) for at in range(3)]

    def _set(self, *counts: UOp) -> None:
        for at, count in enumerate(counts):
            self._builder.store(self._state, at, count)

    def _round(self, is_first: UOp, rank: UOp) -> None:
        """Sort a sample, or else a bracket. The rounds share the code of one sort."""
        builder, here, unit = self._builder, self._here, self._rows.unit
        shift = bit_length(as_value(self._rows.length)) // 3
        builder.when(is_first, lambda: self._sample(shift))
        builder.when(~is_first, self._filter)
        stored = self._get()[2]
        for at in range(0, unit.size, unit.lanes):
            here.store(stored + at, unit.padding, unit.lanes)
        count = (stored + (unit.size - 1)) // unit.size
        depth = bit_length((count - 1).apply(Op.MAX, 0))
        sort_units(unit, here, self._spare, count, depth, ZERO, lambda *_: [], [])
        margin = bare_cast(stored.cast(FLOAT64).apply(Op.SQRT) * MARGIN, INT64) + 1
        for at, end in enumerate(limits(unit.words[0])):
            place = bare(Op.SHR, rank, shift) + (margin if at else -margin)
            is_sampled = is_first & (place >= 0) & (place < stored)
            (key,) = here.load(is_sampled.where(place, 0))
            builder.store(self._bounds, at, is_sampled.where(key, end))

    def _sample(self, shift: UOp) -> None:
        rows = self._rows
        count = bare(Op.SHR, as_value(rows.length), shift)

        def take(number: Size, _: list[UOp]) -> None:
            offset = (as_value(number) * _SCRAMBLE >> 16) & (bare(Op.SHL, ZERO + 1, shift) - 1)
            place = clamp(bare(Op.SHL, as_value(number), shift) + offset, rows.length)
            self._here.store(number, [value_at(self._tile.fix({rows.axis: place}), rows.key)])

        self._builder.loop(0, trusted(count), 1, take)
        self._set(ZERO, ZERO, count)

    def _filter(self) -> None:
        """Keep the keys between the bounds, and count those below.

        Equal bounds keep only one key.
        """
        rows, builder, dtype = self._rows, self._builder, self._rows.key.dtype
        lower, upper = (builder.load(self._bounds, at) for at in range(2))
        keys, found = builder.scratch(dtype, BLOCK), builder.scratch(UINT16, BLOCK + BYTE)

        def filter_block(first: Size, totals: list[UOp]) -> list[UOp]:
            def look(at: Position, counts: list[UOp]) -> list[UOp]:
                key = value_at(along(self._tile, rows.axis, at, first), rows.key, BYTE)
                builder.store(keys, at.start, key, BYTE)
                is_below = key < lower
                count = append_positions(builder, found, counts[1], ~(is_below | (key > upper)), at)
                return [counts[0] + both(is_below, at.mask).cast(dtype), count]

            def keep(at: Size, _: list[UOp]) -> None:
                key = builder.load(keys, builder.load(found, at).cast(INT64))
                self._here.moved(totals[2]).store(at, [key])

            length, none = least(BLOCK, rows.length - first), splat(const(0, dtype), BYTE)
            below, between = sweep(builder, length, BYTE, look, [none, ZERO])
            kept = lower.eq(upper).where(between.apply(Op.MIN, 1 - totals[2]), between)
            builder.loop(0, trusted(kept), 1, keep)
            below = combine_lanes(Op.ADD, below).cast(INT64)
            return [total + more for total, more in zip(totals, (below, between, kept))]

        self._set(*builder.loop(0, rows.length, BLOCK, filter_block, [ZERO] * 3))
