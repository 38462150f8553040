"""Plans that sort rows on a CPU, for their values, their order, or the values of some ranks.

Short rows go through a network, with a row in each lane. Others are merged in vectors. If they are
few, each is cut into runs for the threads, and a further phase merges each doubling.
"""

import math
from collections.abc import Callable, Sequence
from operator import add

from llgrad.ir.dtype import FLOAT64, INT32, INT64, SIGNED, DType
from llgrad.ir.graph import toposort
from llgrad.ir.index import Index, as_value, ceil_div, greatest, high, least, new_coordinate
from llgrad.ir.ops import Op, Size
from llgrad.ir.uop import TRUE, UOp, both
from llgrad.lower.cpu.lines import (
    ZERO,
    RowTarget,
    along,
    at_point,
    bit_length,
    count_points,
    give,
    share_out,
    sweep,
    value_at,
)
from llgrad.lower.cpu.merging import RecordArray, Unit, merge, skip, sort_units
from llgrad.lower.cpu.networks import exchanged
from llgrad.lower.kernel import axes_of, stores_of
from llgrad.lower.keys import decoded, encoded
from llgrad.lower.loops.access import Position
from llgrad.lower.loops.builder import Builder
from llgrad.lower.loops.sort import Record, choose, comparisons
from llgrad.lower.loops.tile import Plan, Tile
from llgrad.lower.loops.vectors import combine_all, combine_lanes, power_of_two_above, ramp, splat
from llgrad.lower.machine import NETWORK, bits
from llgrad.lower.partials import Phases

TASK_RECORDS = 1 << 12  # fewer take less time than a thread takes to start
SCRATCH_RECORDS = 1 << 16  # a longer row is sorted in a workspace, which threads don't reuse
_MASK_BITS = 64


def find_sort(nodes: Sequence[UOp]) -> UOp | None:
    sorts = (Op.RANGE_SORT, Op.RANGE_ARGSORT)
    return next((x for x in nodes if x.op in sorts or x.arg is Op.RANKED), None)


def is_short(sort: UOp) -> bool:
    length = sort.src[1].src[0]
    return isinstance(length, Index) and not length.src and length.low == length.high <= NETWORK


class Rows:
    """A kernel's rows, as records that are read from its keys and written through its stores."""

    def __init__(self, ast: UOp, processor: RowTarget, phases: Phases) -> None:
        node = find_sort(toposort(ast))
        assert node is not None and isinstance(node.src[1], Index)
        self.node, self.axis, self.stores = node, node.src[1], stores_of(ast)
        self.processor, self.phases = processor, phases
        value = node.src[0].src[0] if node.arg is Op.RANKED else node.src[0]
        # Processors order float64 sooner than int64. NaNs and signs are then counted on the way.
        is_merged = node.op is Op.RANGE_SORT and not is_short(node)
        self.is_float = is_merged and value.dtype == FLOAT64
        self.key = value if self.is_float or node.op is Op.RANGE_ARGSORT else encoded(value)
        self.rank = node.src[0].src[1] if node.arg is Op.RANKED else None
        others = [axis for axis in axes_of(ast) if axis is not self.axis]
        self.axes = [axis for axis in others if self.rank is None or axis in self.key.ranges]
        self.queries = [axis for axis in others if axis not in self.axes]
        self.count, self.length = count_points(self.axes), self.axis.extent
        self._position_bits = high(self.length).bit_length()
        words = self._words()
        lanes = processor.vector_bytes // words[0].itemsize
        vectors = min(processor.registers // (2 * len(words)), _MASK_BITS // lanes, 8)
        self.unit = Unit(words, lanes, vectors)
        self.units = ceil_div(self.length, self.unit.size)

    def _words(self) -> list[DType]:
        """A key and its position share a word if they fit."""
        if self.node.op is not Op.RANGE_ARGSORT:
            return [self.key.dtype]
        bits = 8 * self.key.dtype.itemsize + self._position_bits
        return [INT32] if bits < 32 else [INT64] if bits < 64 else [INT64, INT64]

    def record(self, key: UOp, position: UOp) -> Record:
        if self.node.op is not Op.RANGE_ARGSORT:
            return [key.ne(key).where(math.inf, key + 0.0) if self.is_float else key]
        word, *more = self.unit.words
        if not more:
            return [key.cast(word) << self._position_bits | position.cast(word)]
        top = 1 << 8 * key.dtype.itemsize - 1
        return [(key ^ top).bitcast(SIGNED[key.dtype.itemsize]).cast(word), position.cast(word)]

    def result(self, record: Record) -> UOp:
        if self.node.op is not Op.RANGE_ARGSORT:
            return record[0] if self.is_float else decoded(record[0], self.node.dtype)
        return (record[-1] & (1 << self._position_bits) - 1).cast(INT64)

    def read(self, tile: Tile, start: Size, count: Size, target: RecordArray) -> list[UOp]:
        """Copy some of a row's records, and pad them to whole units.

        For floats, it returns the *tally*: how many had their sign bit set, and how many were NaN.
        """
        lanes, word = self.unit.lanes, SIGNED[self.unit.words[-1].itemsize]

        def copy(at: Position, counts: list[UOp]) -> list[UOp]:
            key = value_at(along(tile, self.axis, at, start), self.key, lanes)
            record = self.record(key, as_value(start + at.start).cast(word) + ramp(lanes, 1, word))
            is_whole = at.mask is TRUE
            target.store(at.start, record if is_whole else choose(at.mask, record, pad), lanes)
            signs = [(bits(key) < 0) & key.eq(key), key.ne(key)] if counts else []
            return [n + both(at.mask, x).cast(INT64) for n, x in zip(counts, signs)]

        pad, end = self.unit.padding, ceil_div(count, self.unit.size) * self.unit.size
        counts = sweep(tile.builder, count, lanes, copy, [splat(ZERO, lanes)] * 2 * self.is_float)
        padded = ceil_div(count, lanes) * lanes
        tile.builder.loop(padded, end, lanes, lambda at, _: target.store(at, pad, lanes))
        return [combine_lanes(Op.ADD, x) for x in counts]

    def write(
        self, tile: Tile, start: Size, count: Size, source: RecordArray, tally: list[UOp]
    ) -> None:
        """Run the stores for some sorted records. `tally` has `read`'s counts for the whole row."""

        def copy(at: Position, _: list[UOp]) -> None:
            value = self.result(source.load(at.start, at.lanes))
            if tally:
                place = as_value(start + at.start) + ramp(at.lanes, 1, INT64)
                value = (place < tally[0]).where(-abs(value), value)
                value = (place < as_value(self.length) - tally[1]).where(value, math.nan)
            give(along(tile, self.axis, at, start), self.node, value, self.stores)

        sweep(tile.builder, count, self.unit.lanes, copy)

    def sort(
        self, tile: Tile, here: RecordArray, spare: Size, start: Size, most: Size, run: Size = 0
    ) -> list[UOp]:
        """Sort up to `most` units of a row, from the record at `start`. Gives their tally."""
        unit = self.unit
        length = greatest(least(most * unit.size, self.length - start), 0)

        def fill(number: Size, tally: list[UOp]) -> list[UOp]:
            first = number * unit.tile
            count = least(unit.tile, length - first)
            return [*map(add, tally, self.read(tile, start + first, count, here.moved(first)))]

        count, depth = as_value(ceil_div(length, unit.size)), bit_length(as_value(most - 1))
        zeros = [ZERO] * 2 * self.is_float
        return sort_units(unit, here, as_value(spare), count, depth, as_value(run), fill, zeros)

    def add_phase(self, records: Size, body: Callable[[Tile, RecordArray], None]) -> None:
        """A phase in which a task has whole rows. Each gets memory for that many records."""
        is_small, words = high(records) <= 2 * SCRATCH_RECORDS, self.unit.words
        memory = [] if is_small else [self.phases.workspace(x, self.count * records) for x in words]
        builder = Builder(memory)
        memory = memory or [builder.scratch(word, high(records)) for word in words]

        def row(number: Size) -> None:
            base = ZERO if is_small else as_value(number * records)
            body(
                at_point(Tile(builder, Plan()), self.axes, number),
                RecordArray(builder, memory, base),
            )

        each = TASK_RECORDS // high(self.length)
        self.phases.phases.append(share_out(builder, self.count, each, row))


def add_sort(rows: Rows) -> None:
    threads, count = rows.processor.threads, high(rows.count)
    runs = power_of_two_above(threads) if count % threads and count < 2 * threads else 1
    while runs > 1 and high(rows.length) < runs * TASK_RECORDS:
        runs //= 2
    if runs > 1:
        return _add_shared_sort(rows, runs)
    size = rows.units * rows.unit.size

    def sort(tile: Tile, here: RecordArray) -> None:
        rows.write(tile, 0, rows.length, here, rows.sort(tile, here, size, 0, rows.units))

    rows.add_phase(2 * size, sort)


def _add_shared_sort(rows: Rows, runs: int) -> None:
    """Sort rows in several phases, in each of which a task writes one of a row's `runs` parts."""
    unit, phases, tasks = rows.unit, rows.phases, rows.count * runs
    size, units = rows.units * unit.size, ceil_div(rows.units, runs)
    workspace = [phases.workspace(word, rows.count * 2 * size) for word in unit.words]
    tallies = [phases.workspace(INT64, tasks) for _ in range(2 * rows.is_float)]
    task = new_coordinate("task", high(tasks))
    row, part = task // runs, task % runs
    start = part * units * unit.size
    length = greatest(least(units * unit.size, rows.length - start), 0)

    def add_level(level: int) -> None:
        builder = Builder(workspace)
        tile = at_point(Tile(builder, Plan()), rows.axes, row)
        source, target = (
            RecordArray(builder, workspace, as_value((2 * row + at % 2) * size))
            for at in (level - 1, level)
        )

        def merge_part() -> None:
            run, width = part // (1 << level), units * unit.size * (1 << level - 1)
            begin, middle, end = (as_value(least((2 * run + k) * width, size)) for k in range(3))
            ends = skip(source, begin, middle, end, as_value(start) - begin)
            if 1 << level < runs:
                steps = ceil_div(length, unit.size)
                merge(unit, source, ends, steps, target.moved(start), as_value(run))
                return
            piece = RecordArray(
                builder, [builder.scratch(word, unit.tile) for word in unit.words], ZERO
            )

            loads = [[builder.load(x, row * runs + at) for at in range(runs)] for x in tallies]
            tally = [combine_all(Op.ADD, counts) for counts in loads]

            def finish(first: Size, ends: list[UOp]) -> list[UOp]:
                count = least(unit.tile, length - first)
                ends = merge(unit, source, ends, ceil_div(count, unit.size), piece, ZERO)
                rows.write(tile, start + first, count, piece, tally)
                return ends

            builder.loop(0, length, unit.tile, finish, ends)

        if level:
            builder.when(as_value(length) > 0, merge_part)
        else:
            tally = rows.sort(tile, target.moved(start), size, start, units, part)
            for memory, count in zip(tallies, tally):
                builder.store(memory, task, count)
        phases.phases.append(builder.phase(tasks))

    for level in range(runs.bit_length()):
        add_level(level)


def add_network(rows: Rows) -> None:
    """Sort short rows by a network, with a row in each lane."""
    builder, length, outer = Builder(), high(rows.length), rows.axes[:-1]

    def sort(tile: Tile) -> None:
        tile = tile.at(rows.axis, [Position(at) for at in range(length)])
        tile.evaluate(rows.key)
        point = dict.fromkeys(tile.positions, 0)
        keys = [tile.value(rows.key, point | {rows.axis: at}) for at in range(length)]
        records = [rows.record(key, as_value(at)) for at, key in enumerate(keys)]
        for a, b in comparisons(length):
            records[a], records[b] = exchanged(records[a], records[b])
        if (rank := rows.rank) is None:
            tile.define(rows.node, lambda point: rows.result(records[point[rows.axis]]))
            return tile.write(rows.stores)

        def pick(inner: Tile, _: list[UOp]) -> None:
            wanted, found = value_at(inner, rank).cast(rows.key.dtype), records[0]
            for at in range(1, length):
                found = choose(wanted >= at, records[at], found)
            give(inner, rows.node, rows.result(found), rows.stores)

        tile.nest(rows.queries, {}, (), pick)

    if not rows.axes:
        sort(Tile(builder, Plan()))
        return rows.phases.phases.append(builder.phase(1))
    across = rows.axes[-1]
    lanes = min(rows.unit.lanes, power_of_two_above(high(across.extent)))
    width = min(max(4 * TASK_RECORDS // length // lanes, 1) * lanes, high(across.extent))
    blocks = ceil_div(across.extent, width)

    def block(number: Size) -> None:
        tile = at_point(Tile(builder, Plan()), outer, number // blocks)
        first = number % blocks * width
        count = across.extent if blocks == 1 else least(width, across.extent - first)
        sweep(builder, count, lanes, lambda at, _: sort(along(tile, across, at, first)))

    each = 4 * TASK_RECORDS // (length * width)
    rows.phases.phases.append(share_out(builder, count_points(outer) * blocks, each, block))
