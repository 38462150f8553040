"""A stable merge sort of each row: first within blocks, and then in one phase for each doubling.

A key and its position make a record, so no two records of a row are equal. Rows are padded with
records that sort last. A merge is cut into segments that are independent, because a binary
search finds where each starts in the two runs (Odeh et al., "Merge Path", 2012).
"""

from collections.abc import Callable, Iterator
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
from llgrad.lower.kernel import axes_of, find, stores_of
from llgrad.lower.loops.builder import Builder
from llgrad.lower.loops.tile import Plan, Tile
from llgrad.lower.loops.vectors import power_of_two_above
from llgrad.lower.machine import bare
from llgrad.lower.partials import Phases

Record: TypeAlias = list[UOp]  # words, the most significant first
Sink: TypeAlias = Callable[[Size, Record], None]  # takes the record for a position

NETWORK = 8  # records that are sorted in registers before any merge
BANKS = 16  # of local memory, counted in records
PADDING = 1.25  # blocks shrink until a row grows by no more than this, at the price of phases


class Sorting(NamedTuple):
    """The plan of a merge sort. Each number is a power of two."""

    block: int  # records that one task sorts in its scratch, at most
    least_block: int  # a multiple of items * segment, and of items * NETWORK
    segment: int  # records that are merged after one search
    items: int = 1


def find_rank(ast: UOp) -> UOp | None:
    return next(iter(find(Op.RANGE_ARGSORT, toposort(ast))), None)


def record_words(rank: UOp) -> list[DType]:
    """The dtypes of the words that hold a key and its position: one word if they fit."""
    position_bits = high(rank.src[1].extent).bit_length()  # type: ignore[attr-defined]
    bits = 8 * rank.src[0].dtype.itemsize + position_bits
    if bits <= 64:
        return [UINT32 if bits <= 32 else UINT64]
    return [UINT64, UINT32 if position_bits <= 32 else UINT64]


def add_sort(ast: UOp, rank: UOp, plan: Sorting, phases: Phases) -> None:
    Sorter(ast, rank, plan).add_to(phases)


class Sorter:
    """Builds the phases that compute a kernel's RANGE_ARGSORT."""

    def __init__(self, ast: UOp, rank: UOp, plan: Sorting) -> None:
        self.stores, self.rank, self.plan = stores_of(ast), rank, plan
        (self.axis,) = [axis for axis in axes_of(ast) if axis is rank.src[1]]
        self.row_axes = [axis for axis in axes_of(ast) if axis is not self.axis]
        self.rows = product([axis.extent for axis in self.row_axes])
        self.words = record_words(rank)
        longest = high(self.axis.extent)
        self.position_bits = longest.bit_length()
        # The length of the sorted runs after the first phase.
        self.sorted = min(power_of_two_above(longest), plan.block)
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
                sink = Records(builder, buffers[step % 2], 0, size).store
            if step:
                tasks = self._merge_rows(builder, buffers[1 - step % 2], step - 1, sink)
            else:
                tasks = self._sort_blocks(builder, sink)
            phases.phases.append(builder.phase(tasks, self.plan.items))

    # The kernel's own loads and stores, for a position in the padded rows

    def _tile(self, builder: Builder, flat: Size) -> tuple[Tile, UOp]:
        """A tile at a padded position, clamped into range, and whether it was in range."""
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
        return choose(exists, record, self._padding())

    def _finish(self, builder: Builder, flat: Size, record: Record) -> None:
        tile, exists = self._tile(builder, flat)
        position = record[-1] & (1 << self.position_bits) - 1
        tile.define(self.rank, lambda _: position.cast(INT64))
        builder.when(exists, lambda: tile.write(self.stores))

    def _padding(self) -> Record:
        return [const(limits(word)[1], word) for word in self.words]

    # Phases

    def _scratch(self, builder: Builder) -> "Records":
        """Scratch memory for two blocks."""
        shared, size = self.plan.items > 1, 2 * self.block
        size += size // BANKS if shared else 0
        words = [builder.scratch(word, size, shared) for word in self.words]
        return Records(builder, words, 0, self.block, shared)

    def _each(self, builder: Builder, count: int, body: Callable[[Size], None]) -> None:
        items = self.plan.items
        builder.loop(0, count // items, 1, lambda at, _: body(at * items + self.item))
        if items > 1:
            builder.barrier()

    def _sort_blocks(self, builder: Builder, sink: Sink) -> Size:
        block, segment = self.block, self.plan.segment
        tasks = ceil_div(self.rows * self.padded, block)
        first = new_coordinate("task", high(tasks)) * block
        scratch, each = self._scratch(builder), partial(self._each, builder)
        run = min(NETWORK, self.sorted)
        passes = (self.sorted // run).bit_length() - 1

        def merge_runs(step: Size, _: list[UOp]) -> None:
            width = bare(Op.SHL, const(run, INT32), as_value(step).cast(INT32))
            length = clamp((width * 2).cast(INT64), segment + 1) if segment > 2 * run else segment
            source, target = (scratch._replace(base=(step + at) % 2 * block) for at in (0, 1))

            def merge(part: Size, number: Size) -> None:
                offset = clamp(as_value(number * length), segment)
                cut = _cut(part * segment + offset, width, block)
                _merge(source, cut, step + run.bit_length(), length, target.store)

            def merge_part(part: Size) -> None:
                builder.loop(0, segment // length, 1, lambda number, _: merge(part, number))

            each(block // segment, merge_part)

        each(block, lambda at: scratch.store(at, self._read(builder, first + at)))
        each(block // run, lambda number: scratch.sort(number * run, run))
        builder.loop(0, passes, 1, merge_runs)
        result = scratch._replace(base=passes % 2 * block)
        each(block, lambda at: sink(first + at, result.load(at)))
        return tasks

    def _merge_rows(self, builder: Builder, memory: list[UOp], step: int, sink: Sink) -> Size:
        """Merge pairs of runs. A task gives one part of the result."""
        _, part, _, items = self.plan
        segment, shape = part // items, (self.rows, self.padded // part)
        row, number = unravel(new_coordinate("task", high(product(shape))), shape)
        source = Records(builder, memory, row * self.padded, self.padded)
        width = const(self.sorted << step, INT32 if high(self.padded) < 1 << 29 else INT64)
        first, steps = number * part, (self.sorted << step).bit_length()
        cut = _cut(first + self.item * segment, width, self.padded)
        _merge(source, cut, steps, segment, lambda at, record: sink(source.base + at, record))
        return product(shape)


class Records(NamedTuple):
    """An array of `size` records in memory from `base`, stored as one array for each word."""

    builder: Builder
    words: list[UOp]
    base: Size
    size: Size
    has_gaps: bool = False  # padding that spreads the work-items' segments over the banks

    def load(self, position: Size) -> Record:
        return [self.builder.load(words, self._index(position)) for words in self.words]

    def read(self, position: UOp) -> Record:
        """The record at a computed position, which is clamped into range."""
        return self.load(clamp(position.cast(INT64), self.size))

    def store(self, position: Size, record: Record) -> None:
        for words, word in zip(self.words, record):
            self.builder.store(words, self._index(position), word)

    def sort(self, start: Size, count: int) -> None:
        """Sort a few records in registers."""
        records = [self.load(start + at) for at in range(count)]
        for a, b in comparisons(count):
            pair = records[a], records[b]
            keep = precedes(*pair)
            records[a], records[b] = choose(keep, *pair), choose(keep, *pair[::-1])
        for at, record in enumerate(records):
            self.store(start + at, record)

    def _index(self, position: Size) -> Size:
        index = self.base + position
        return index + index // BANKS if self.has_gaps else index


class Cut(NamedTuple):
    """A position in the merge of two runs, which meet at `middle`."""

    start: Size
    begin: UOp
    middle: UOp
    end: UOp

    def right(self, step: Size, left: UOp) -> UOp:
        """The position in the second run, given that in the first, `step` records after the cut."""
        dtype = left.dtype
        return as_value(self.start).cast(dtype) + self.middle + as_value(step).cast(dtype) - left


def _cut(start: Size, width: UOp, size: Size) -> Cut:
    """The cut at `start`, among `size` records that are in sorted runs of `width`."""
    begin, total = (
        as_value(start).cast(width.dtype) & -(width * 2),
        as_value(size).cast(width.dtype),
    )
    return Cut(start, begin, *[(begin + width * runs).apply(Op.MIN, total) for runs in (1, 2)])


def _search(source: Records, cut: Cut, steps: Size) -> UOp:
    """The position in the first run at a cut, by binary search."""

    def bisect(_: Size, bounds: list[UOp]) -> list[UOp]:
        lower, upper = bounds
        guess = (lower + upper) >> 1
        taken = precedes(source.read(guess), source.read(cut.right(-1, guess))) & (guess < upper)
        return [taken.where(guess + 1, lower), taken.where(upper, guess)]

    lower = cut.right(0, cut.end).apply(Op.MAX, cut.begin)
    upper = cut.right(0, cut.middle).apply(Op.MIN, cut.middle)
    return source.builder.loop(0, steps, 1, bisect, [lower, upper])[0]


def _merge(source: Records, cut: Cut, steps: Size, length: Size, sink: Sink) -> None:
    """Send the `length` records after a cut to `sink`. Finding the cut takes `steps` steps."""

    def advance(step: Size, carried: list[UOp]) -> list[UOp]:
        right = cut.right(step, left := carried[0])
        a, b = source.read(left), source.read(right)
        taken = (right >= cut.end) | ((left < cut.middle) & precedes(a, b))
        # Arithmetic, since a compiler may turn a selection into a branch.
        sink(cut.start + step, [y ^ ((x ^ y) & -taken.cast(x.dtype)) for x, y in zip(a, b)])
        return [left + taken.cast(left.dtype)]

    source.builder.loop(0, length, 1, advance, [_search(source, cut, steps)])


def precedes(first: Record, second: Record) -> UOp:
    if not first[1:]:
        return first[0] < second[0]
    return (first[0] < second[0]) | (first[0].eq(second[0]) & (first[1] < second[1]))


def choose(condition: UOp, yes: Record, no: Record) -> Record:
    return [condition.where(a, b) for a, b in zip(yes, no)]


def comparisons(size: int) -> Iterator[tuple[int, int]]:
    """The pairs that Batcher's odd-even merge sort compares, in order."""
    for width in (1 << bit for bit in range((size - 1).bit_length())):
        for gap in (width >> bit for bit in range(width.bit_length())):
            for at in range(size - gap):
                within = at // (2 * width) == (at + gap) // (2 * width)
                if within and bool(at & gap) == (gap < width):
                    yield at, at + gap
