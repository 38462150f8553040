"""A stable merge sort of each row: first within blocks, and then in one phase for each doubling.

A key and its position make a record, so no two records of a row are equal. Rows are padded with
records that sort last. A merge is cut into segments that are independent, because a binary
search finds where each starts in the two runs (Odeh et al., "Merge Path", 2012).
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

from llgrad.ir.dtype import INT32, INT64, UINT32, UINT64, DType, limits
from llgrad.ir.graph import toposort
from llgrad.ir.index import (
    as_value,
    ceil_div,
    clamp,
    high,
    least,
    new_coordinate,
    nonnegative,
    product,
    unravel,
)
from llgrad.ir.ops import Op, Size
from llgrad.ir.uop import UOp, both, const
from llgrad.lower.builder import Builder
from llgrad.lower.kernel import axes_of, find, stores_of
from llgrad.lower.machine import bare
from llgrad.lower.partials import Phases
from llgrad.lower.tile import Plan, Tile
from llgrad.lower.vectors import power_of_two_above

Record: TypeAlias = list[UOp]  # unsigned words, the most significant first
Sink: TypeAlias = Callable[[Size, Record], None]  # takes the record for a position

NETWORK = 8  # records that are sorted in registers before any merge
PADDING = 1.25  # blocks shrink until a row grows by no more than this, at the price of phases


class Sorting(NamedTuple):
    """A plan. Each number is a power of two."""

    block: int  # records that one task sorts in its scratch, at most
    least_block: int  # a multiple of items * chains * segment
    segment: int  # records that are merged after one search
    chains: int = 1  # segments that a work-item merges side by side, to hide their latency
    items: int = 1


def find_rank(ast: UOp) -> UOp | None:
    return next(iter(find(Op.RANK, toposort(ast))), None)


def record_words(rank: UOp) -> list[DType]:
    """How a key and its position are held: in one word if they fit."""
    position_bits = high(rank.src[1].extent).bit_length()  # type: ignore[attr-defined]
    bits = 8 * rank.src[0].dtype.itemsize + position_bits
    if bits <= 64:
        return [UINT32 if bits <= 32 else UINT64]
    return [UINT64, UINT32 if position_bits <= 32 else UINT64]


def add_sort(ast: UOp, rank: UOp, plan: Sorting, phases: Phases) -> None:
    _Sorter(ast, rank, plan).add_to(phases)


class _Sorter:
    def __init__(self, ast: UOp, rank: UOp, plan: Sorting) -> None:
        self.stores, self.rank, self.plan = stores_of(ast), rank, plan
        (self.axis,) = [axis for axis in axes_of(ast) if axis is rank.src[1]]
        self.row_axes = [axis for axis in axes_of(ast) if axis is not self.axis]
        self.rows = product([axis.extent for axis in self.row_axes])
        self.words = record_words(rank)
        longest = high(self.axis.extent)
        self.position_bits = longest.bit_length()
        self.sorted = min(power_of_two_above(longest), plan.block)  # in a row, by the first phase
        while self.sorted > plan.least_block and -longest % self.sorted > longest * (PADDING - 1):
            self.sorted //= 2
        self.block = max(self.sorted, plan.least_block)
        self.padded: Size = self.sorted
        if longest > self.sorted:
            self.padded = ceil_div(self.axis.extent, self.sorted) * self.sorted
        self.item = new_coordinate("item", plan.items)

    def add_to(self, phases: Phases) -> None:
        passes = (-(-high(self.padded) // self.sorted) - 1).bit_length()
        size = high(self.rows * self.padded)
        buffers = [[phases.workspace(w, size) for w in self.words] for _ in range(min(passes, 2))]
        for step in range(passes + 1):
            builder = Builder()
            sink: Sink = partial(self._finish, builder)
            if step < passes:
                sink = partial(_store, builder, buffers[step % 2])
            if step:
                tasks = self._merge_rows(builder, buffers[1 - step % 2], step - 1, sink)
            else:
                tasks = self._sort_blocks(builder, sink)
            phases.phases.append(builder.phase(tasks, self.plan.items))

    # The kernel's own loads and stores, for a position in the padded rows

    def _tile(self, builder: Builder, flat: Size) -> tuple[Tile, UOp]:
        """A tile at the nearest point that exists, and whether that is the very point."""
        row, position = flat // self.padded, flat % self.padded
        last_row, last = self.rows - 1, self.axis.extent - 1
        indices = unravel(least(row, last_row), tuple([axis.extent for axis in self.row_axes]))
        point = {**dict(zip(self.row_axes, indices)), self.axis: least(position, last)}
        exists = both(nonnegative(last_row - row), nonnegative(last - position))
        return Tile(builder, Plan()).fix(point), exists

    def _read(self, builder: Builder, flat: Size) -> Record:
        tile, exists = self._tile(builder, flat)
        tile.evaluate(self.rank.src[0])
        key = tile.value(self.rank.src[0], dict.fromkeys(tile.positions, 0)).cast(self.words[0])
        position = as_value(flat % self.padded).cast(self.words[-1])
        record = [key, position] if self.words[1:] else [key << self.position_bits | position]
        return _choose(exists, record, self._padding())

    def _finish(self, builder: Builder, flat: Size, record: Record) -> None:
        tile, exists = self._tile(builder, flat)
        position = record[-1] & (1 << self.position_bits) - 1
        tile.define(self.rank, lambda _: position.cast(INT64))
        builder.when(exists, lambda: tile.write(self.stores))

    def _padding(self) -> Record:
        return [const(limits(word)[1], word) for word in self.words]

    # Phases

    def _sort_blocks(self, builder: Builder, sink: Sink) -> Size:
        block, (_, _, segment, chains, items) = self.block, self.plan
        tasks = ceil_div(self.rows * self.padded, block)
        first = new_coordinate("task", high(tasks)) * block
        halves = [builder.scratch(word, 2 * block, shared=items > 1) for word in self.words]
        run = min(NETWORK, self.sorted)
        passes = (self.sorted // run).bit_length() - 1

        def each(count: int, body: Callable[[Size], None]) -> None:
            builder.loop(0, count, items, lambda at, _: body(at + self.item))
            if items > 1:
                builder.barrier()

        def sort_run(number: Size) -> None:
            records = [_load(builder, halves, number * run + at) for at in range(run)]
            for a, b in _network(run):
                pair = records[a], records[b]
                keep = _precedes(*pair)
                records[a], records[b] = _choose(keep, *pair), _choose(keep, *pair[::-1])
            for at, record in enumerate(records):
                _store(builder, halves, number * run + at, record)

        def merge_runs(step: Size, _: list[UOp]) -> None:
            width = bare(Op.SHL, const(run, INT32), as_value(step).cast(INT32))
            length: Size = segment
            if segment > 2 * run:
                length = clamp((width * 2).cast(INT64), segment + 1)
            runs = _Runs(halves, step % 2 * block, block, width, step + run.bit_length())
            target = (step + 1) % 2 * block

            def merge_part(part: Size) -> None:
                def merge(number: Size, _: list[UOp]) -> None:
                    starts = [(part * chains + at) * segment for at in range(chains)]
                    keep: Sink = lambda at, record: _store(builder, halves, target + at, record)
                    offset = clamp(as_value(number * length), segment)
                    self._merge(builder, runs, [x + offset for x in starts], length, keep)

                builder.loop(0, segment // length, 1, merge)

            each(block // (chains * segment), merge_part)

        each(block, lambda at: _store(builder, halves, at, self._read(builder, first + at)))
        each(block // run, sort_run)
        builder.loop(0, passes, 1, merge_runs)
        each(block, lambda at: sink(first + at, _load(builder, halves, passes % 2 * block + at)))
        return tasks

    def _merge_rows(self, builder: Builder, source: list[UOp], step: int, sink: Sink) -> Size:
        _, part, segment, chains, items = self.plan
        segment = part // (items * chains)
        parts = self.padded // part
        tasks = self.rows * parts
        row, number = unravel(new_coordinate("task", high(tasks)), (self.rows, parts))
        width = self.sorted << step
        dtype = INT32 if high(self.padded) < 1 << 29 else INT64
        runs = _Runs(
            source, row * self.padded, self.padded, const(width, dtype), width.bit_length()
        )
        starts = [number * part + (self.item * chains + at) * segment for at in range(chains)]
        self._merge(builder, runs, starts, segment, lambda at, x: sink(runs.base + at, x))
        return tasks

    def _merge(
        self, builder: Builder, runs: "_Runs", starts: Sequence[Size], length: Size, sink: Sink
    ) -> None:
        """Give `length` records from each of `starts`, of the runs merged in pairs."""
        dtype, width = runs.width.dtype, runs.width
        total = as_value(runs.total).cast(dtype)
        middles, ends, sums, bounds = [], [], [], []
        for start in (as_value(start).cast(dtype) for start in starts):
            begin = start & -(width * 2)
            middles.append((begin + width).apply(Op.MIN, total))
            ends.append((begin + width * 2).apply(Op.MIN, total))
            sums.append(start + middles[-1])  # of the positions in the two runs
            bounds += [(sums[-1] - ends[-1]).apply(Op.MAX, begin), start.apply(Op.MIN, middles[-1])]

        def read(position: UOp) -> Record:
            return _load(builder, runs.memory, runs.base + clamp(position.cast(INT64), runs.total))

        def bisect(_: Size, bounds: list[UOp]) -> list[UOp]:
            following = []
            for lower, upper, both_positions in zip(bounds[::2], bounds[1::2], sums):
                guess = (lower + upper) >> 1
                taken = (guess < upper) & _precedes(read(guess), read(both_positions - 1 - guess))
                following += [taken.where(guess + 1, lower), taken.where(upper, guess)]
            return following

        def advance(step: Size, lefts: list[UOp]) -> list[UOp]:
            following = []
            for left, start, middle, end, first_sum in zip(lefts, starts, middles, ends, sums):
                right = first_sum + as_value(step).cast(dtype) - left
                a, b = read(left), read(right)
                taken = (right >= end) | ((left < middle) & _precedes(a, b))
                # Arithmetic, since a compiler may turn a selection into a branch.
                which = -taken.cast(self.words[0])
                sink(start + step, [y ^ ((x ^ y) & which.cast(x.dtype)) for x, y in zip(a, b)])
                following.append(left + taken.cast(dtype))
            return following

        bounds = builder.loop(0, runs.search_steps, 1, bisect, bounds)
        builder.loop(0, length, 1, advance, bounds[::2])


class _Runs(NamedTuple):
    """`total` records from `base`, in sorted runs of `width`."""

    memory: list[UOp]
    base: Size
    total: Size
    width: UOp
    search_steps: Size


def _load(builder: Builder, memory: Sequence[UOp], index: Size) -> Record:
    return [builder.load(words, index) for words in memory]


def _store(builder: Builder, memory: Sequence[UOp], index: Size, record: Record) -> None:
    for words, word in zip(memory, record):
        builder.store(words, index, word)


def _precedes(first: Record, second: Record) -> UOp:
    if not first[1:]:
        return first[0] < second[0]
    return (first[0] < second[0]) | (first[0].eq(second[0]) & (first[1] < second[1]))


def _choose(condition: UOp, yes: Record, no: Record) -> Record:
    return [condition.where(a, b) for a, b in zip(yes, no)]


def _network(size: int) -> Iterator[tuple[int, int]]:
    """The comparisons of Batcher's odd-even merge sort, for a power of two."""
    for width in (1 << bit for bit in range(size.bit_length() - 1)):
        for gap in (width >> bit for bit in range(width.bit_length())):
            for at in range(size - gap):
                within = at // (2 * width) == (at + gap) // (2 * width)
                if within and bool(at & gap) == (gap < width):
                    yield at, at + gap
