"""A stable radix sort of long rows, a byte of the keys at a time, with no atomics.

A pass has three phases. The first counts each digit in each block of a row. The second scans each
digit's counts. In the third, a work-group sorts its block by the digit in local memory, so that
it can write each digit's records as one run (Satish et al., "Designing efficient sorting
algorithms for manycore GPUs", 2009).
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from llgrad.ir.dtype import INT64, UINT32, DType, limits
from llgrad.ir.index import (
    as_value,
    ceil_div,
    clamp,
    high,
    least,
    new_coordinate,
    new_range,
    nonnegative,
    product,
    ravel,
    unravel,
)
from llgrad.ir.ops import Op, Size
from llgrad.ir.uop import UOp, const
from llgrad.lower.gpu.flat import Place, at_lanes, write_lanes
from llgrad.lower.indexing import only_ranges
from llgrad.lower.kernel import axes_of, kernel, load, store, stores_of
from llgrad.lower.loops.builder import Builder
from llgrad.lower.loops.vectors import lane
from llgrad.lower.machine import bare
from llgrad.lower.partials import Phases

DIGITS = 256  # and work-items in a group that moves records
COUNTING_ITEMS = DIGITS // 4  # each has a byte for each digit, and then adds up one word of all
COUNTED_TOGETHER = 2  # runs of keys whose loads are under way at once
# A work-item counts half a digit in the halves of eight words. A ninth spreads them over the banks.
COUNTERS = 9
TEAM = 16  # of the group's totals, which one work-item scans


def local_bytes(key: DType, run: int) -> int:
    """The local memory that a group needs, if each work-item has `run` records."""
    return DIGITS * (run * (key.itemsize + 4) + 4 * (COUNTERS + 3))


class _Record(NamedTuple):
    key: UOp
    position: UOp


class RadixSort:
    """Builds the phases of a radix sort, with `run` records for each work-item.

    `run` is odd, so that work-items' records start in different banks.
    """

    def __init__(self, ast: UOp, rank: UOp, run: int, phases: Phases) -> None:
        self.stores, self.rank, self.run, self.phases = stores_of(ast), rank, run, phases
        (self.axis,) = [axis for axis in axes_of(ast) if axis is rank.src[1]]
        self.row_axes = [axis for axis in axes_of(ast) if axis is not self.axis]
        self.dtype, self.length = rank.src[0].dtype, self.axis.extent
        self.rows = product(axis.extent for axis in self.row_axes)
        self.blocks = ceil_div(self.length, DIGITS * run)
        self.tasks = self.rows * self.blocks
        task = new_coordinate("task", high(self.tasks))
        self.row, self.block = unravel(task, (self.rows, self.blocks))
        self.counts = phases.workspace(UINT32, high(self.tasks) * DIGITS)
        size = high(self.rows * self.length)
        self.buffers = [
            _Record(phases.workspace(self.dtype, size), phases.workspace(UINT32, size))
            for _ in range(min(self.dtype.itemsize - 1, 2))
        ]

    def add_phases(self, add_scan: Callable[[UOp], object]) -> None:
        line, block = new_range(self.rows * DIGITS, 0), new_range(self.blocks, 1)
        index = line * self.blocks + block
        for byte in range(self.dtype.itemsize):
            self.phases.phases.append(self._count(byte))
            if not isinstance(block, int):
                total = UOp(Op.RANGE_SCAN, UINT32, (load(self.counts, index), block), Op.ADD)
                add_scan(kernel(only_ranges([line, block]), [store(self.counts, index, total)]))
            self.phases.phases.append(_Mover(self, byte).phase())

    def count_index(self, digit: Size, block: Size) -> Size:
        return ravel((self.row, digit, block), (self.rows, DIGITS, self.blocks))

    def read(self, byte: int, place: Size) -> _Record:
        """A record of this task's block. Past the end of the row, it sorts last."""
        position = self.block * DIGITS * self.run + place
        nearest = least(position, self.length - 1)
        if byte:
            index = self.row * self.length + nearest
            key, origin = (load(memory, index) for memory in self.buffers[(byte - 1) % 2])
        else:
            (key,) = at_lanes(self.rank.src[:1], [self._point(nearest)])[self.rank.src[0]]
            origin = as_value(position).cast(UINT32)
        return _Record(
            nonnegative(self.length - 1 - position).where(key, limits(self.dtype)[1]), origin
        )

    def write(self, builder: Builder, byte: int, position: Size, record: _Record) -> None:
        if byte < self.dtype.itemsize - 1:
            for memory, value in zip(self.buffers[byte % 2], record):
                builder.store(memory, self.row * self.length + position, value)
        else:
            given = {self.rank: [record.position.cast(INT64)]}
            write_lanes(builder, self.stores, at_lanes(self.stores, [self._point(position)], given))

    def _point(self, position: Size) -> Place:
        indices = unravel(self.row, tuple([axis.extent for axis in self.row_axes]))
        return {**dict(zip(self.row_axes, indices)), self.axis: position}

    def _count(self, byte: int) -> UOp:
        builder, items = Builder(), COUNTING_ITEMS
        item, zero = new_coordinate("item", items), const(0, UINT32)
        words = builder.scratch(UINT32, items * items, shared=True)
        builder.loop(0, items, 1, lambda at, _: builder.store(words, at * items + item, zero))

        def count(first: Size, _: list[UOp]) -> None:
            places = [(first + at) * items + item for at in range(self.run * COUNTED_TOGETHER)]
            digits = [builder.emit(_bits(self.read(byte, at).key, 8 * byte, 8)) for at in places]
            for digit in digits:
                index = _index((digit >> 2) * items, item)
                one = bare(Op.SHL, zero.like(1), (digit & 3) * 8)
                builder.store(words, index, builder.load(words, index) + one)

        def add(at: Size, sums: list[UOp]) -> list[UOp]:
            word = builder.load(words, item * items + (item + at) % items)
            return [total + (word >> shift & 0x00FF00FF) for total, shift in zip(sums, (0, 8))]

        builder.loop(0, self.run * DIGITS // items, self.run * COUNTED_TOGETHER, count)
        builder.barrier()
        sums = builder.loop(0, items, 1, add, [zero, zero])
        for at in range(4):
            index = self.count_index(item * 4 + at, self.block)
            builder.store(self.counts, index, _bits(sums[at % 2], at // 2 * 16, 16))
        return builder.phase(self.tasks, items)


def _bits(value: UOp, first: int, count: int) -> UOp:
    return (value >> first).cast(UINT32) & (1 << count) - 1


def _index(value: UOp, offset: Size = 0) -> UOp:
    return (value + as_value(offset).cast(UINT32)).cast(INT64)


class _Mover:
    """Builds the last phase of a pass, which moves each record to its sorted position."""

    def __init__(self, sort: RadixSort, byte: int) -> None:
        self.sort, self.byte, self.item = sort, byte, new_coordinate("item", DIGITS)
        self.builder = builder = Builder()
        self.size = DIGITS * sort.run
        self.records = [builder.scratch(dtype, self.size, True) for dtype in (sort.dtype, UINT32)]
        self.counters, self.starts, self.totals, self.teams = (
            builder.scratch(UINT32, length, shared=True)
            for length in (COUNTERS * DIGITS, DIGITS, TEAM * (TEAM + 1), TEAM)
        )

    def phase(self) -> UOp:
        sort, builder, item = self.sort, self.builder, self.item
        places = [at + item for at in range(0, self.size, DIGITS)]
        records = [_Record(*map(builder.emit, sort.read(self.byte, place))) for place in places]
        blocks = (sort.blocks - 1, sort.block)
        whole, so_far = (builder.emit(load(sort.counts, sort.count_index(item, x))) for x in blocks)
        for place, record in zip(places, records):
            self._store(place, record)
        builder.store(self.starts, item, self._scan(whole)[0] + so_far)
        for shift in (0, 4):
            self._split(8 * self.byte + shift)

        # So far, `starts` has where each digit's run ends in the row.
        def digit_at(place: Size) -> UOp:
            return _bits(builder.load(self.records[0], place), 8 * self.byte, 8)

        def find_start(first: Size, _: list[UOp]) -> None:
            place = first + item
            digit, following = digit_at(place), digit_at(least(place + 1, self.size - 1))
            is_last = following.ne(digit) | nonnegative(place + 1 - self.size)
            end = builder.load(self.starts, _index(digit), 1, is_last)
            start = end - as_value(place + 1).cast(UINT32)
            builder.store(self.starts, _index(digit), start, 1, is_last)

        def move(first: Size, _: list[UOp]) -> None:
            record = self._load(first + item)
            start = builder.load(self.starts, _index(_bits(record.key, 8 * self.byte, 8)))
            position = _index(start, first + item)
            write = partial(sort.write, builder, self.byte, clamp(position, sort.length), record)
            builder.when(position < as_value(sort.length), write)

        builder.loop(0, self.size, DIGITS, find_start)
        builder.barrier()
        builder.loop(0, self.size, DIGITS, move)
        return builder.phase(sort.tasks, DIGITS)

    def _load(self, place: Size) -> _Record:
        return _Record(*[self.builder.load(area, place) for area in self.records])

    def _store(self, place: "Size | UOp", record: _Record) -> None:
        for area, value in zip(self.records, record):
            self.builder.store(area, place, value)

    def _split(self, shift: int) -> None:
        """Sort the block by four bits."""
        builder, item, counters, run = self.builder, self.item, self.counters, self.sort.run
        for row in range(COUNTERS):
            builder.store(counters, row * DIGITS + item, counters.like(0))
        keys = [builder.load(self.records[0], item * run + at) for at in range(run)]
        indices = [_index(_bits(key, shift, 3) * DIGITS, item) for key in keys]
        halves = [_bits(key, shift + 3, 1) * 16 for key in keys]
        earlier = []  # how many of this item's records are before each, and have its bits
        for index, half in zip(indices, halves):
            earlier.append(builder.load(counters, index))
            builder.store(counters, index, earlier[-1] + bare(Op.SHL, half.like(1), half))
        builder.barrier()
        own = [builder.load(counters, item * COUNTERS + at) for at in range(COUNTERS)]
        sums = list(itertools.accumulate(own))
        before, total = self._scan(sums[-1])
        before += total << 16  # the upper halves come after all the lower ones
        for at, start in enumerate([before, *[before + x for x in sums[:-1]]]):
            builder.store(counters, item * COUNTERS + at, start)
        records = [self._load(item * run + at) for at in range(run)]
        builder.barrier()
        words = [builder.load(counters, index) + x for index, x in zip(indices, earlier)]
        for record, word, half in zip(records, words, halves):
            self._store(_index(bare(Op.SHR, word, half) & 0xFFFF), record)
        builder.barrier()

    def _scan(self, value: UOp) -> tuple[UOp, UOp]:
        """The sum of the values of the items before this one, and that of all."""
        builder, item, totals = self.builder, self.item, self.totals

        def scan_team() -> None:
            start = item % TEAM * (TEAM + 1)
            sums = _exclusive([builder.load(totals, start + at) for at in range(TEAM)])
            for at in range(TEAM):
                builder.store(totals, start + at, sums[at])
            builder.store(self.teams, item % TEAM, sums[-1])

        builder.store(totals, item + item // TEAM, value)
        builder.barrier()
        builder.when(nonnegative(TEAM - 1 - item), scan_team)
        builder.barrier()
        vector = builder.load(self.teams, 0, TEAM)
        sums = _exclusive([lane(vector, at) for at in range(TEAM)])
        before = sums[0]
        for team in range(1, TEAM):
            before = nonnegative(item - team * TEAM).where(sums[team], before)
        return before + builder.load(totals, item + item // TEAM), sums[-1]


def _exclusive(values: Sequence[UOp]) -> list[UOp]:
    return list(itertools.accumulate(values, initial=values[0].like(0)))
