"""A merge sort in whole vectors, with no branch on the data.

Records are signed words, or a float64 that is neither NaN nor -0.0. They are counted in *units*,
which fill half of the registers. A network sorts each unit, and then neighbouring runs are merged,
depth first so as to stay in the caches.

The second run of each pair is in descending order. The unmerged part of a pair is then bitonic,
with its least records at its two ends, so a merge needs no test for the end of a run. A descending
run is made by sorting the bitwise complements of its records. Runs are numbered, and those whose
number has odd parity are descending.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple

from llgrad.ir.dtype import DType, is_float, limits
from llgrad.ir.index import Index, as_value
from llgrad.ir.ops import Op, Size
from llgrad.ir.uop import UOp, const
from llgrad.lower.cpu.lines import bit_length, lane_bits, trusted
from llgrad.lower.cpu.networks import bitonic_merge, bitonic_sort
from llgrad.lower.loops.builder import Builder
from llgrad.lower.loops.sort import Record, choose, precedes
from llgrad.lower.machine import bare, bits

TILE_LEVELS = 5  # units are merged breadth first up to this level, where they still fit in L1

# Takes a tile's number and some carried values. It fills the tile, and gives their next values.
Filler = Callable[[Size, list[UOp]], list[UOp]]


class Unit(NamedTuple):
    """The layout of the records that are sorted in registers at once."""

    words: Sequence[DType]  # of a record: all are alike
    lanes: int
    vectors: int

    @property
    def size(self) -> int:
        return self.lanes * self.vectors

    @property
    def tile(self) -> int:
        return self.size << TILE_LEVELS

    @property
    def padding(self) -> Record:
        return [const(limits(word)[1], word) for word in self.words]


class RecordArray(NamedTuple):
    """Records from `base` on, with an array for each word."""

    builder: Builder
    words: Sequence[UOp]
    base: UOp

    def moved(self, offset: "UOp | Size") -> "RecordArray":
        return self._replace(base=self._index(offset))

    def load(self, offset: "UOp | Size", lanes: int = 1) -> Record:
        return [self.builder.load(words, self._index(offset), lanes) for words in self.words]

    def store(self, offset: "UOp | Size", record: Record, lanes: int = 1) -> None:
        for words, word in zip(self.words, record):
            self.builder.store(words, self._index(offset), word, lanes)

    def _index(self, offset: "UOp | Size") -> UOp:
        value = as_value(offset) if isinstance(offset, int | Index) else offset
        return bare(Op.ADD, self.base, value)


def sort_units(
    unit: Unit,
    here: RecordArray,
    spare: UOp,
    count: UOp,
    depth: UOp,
    run: UOp,
    fill: Filler,
    carried: list[UOp],
) -> list[UOp]:
    """Sort `count` units into run number `run`, in `depth` levels of merges.

    Every other level goes through the memory that is `spare` records further on.
    """
    builder, first = here.builder, bare(Op.SHL, run, depth)
    tiles = (count + ((1 << TILE_LEVELS) - 1)) >> TILE_LEVELS

    def home(level: UOp) -> RecordArray:
        return here.moved(((depth - level) & 1) * spare)

    def sort_tile(number: Size, carried: list[UOp]) -> list[UOp]:
        start, following = as_value(number) << TILE_LEVELS, as_value(number + 1)
        stop = (following << TILE_LEVELS).apply(Op.MIN, count)

        def sort_unit(step: Size, _: list[UOp]) -> None:
            at = start + as_value(step)
            vectors = _load(unit, here.moved(at * unit.size))
            vectors = bitonic_sort(_flipped(vectors, _parity(first + at)))
            _store(unit, home(at.like(0)).moved(at * unit.size), _flipped(vectors, first + at))

        def merge_level(step: Size, _: list[UOp]) -> None:
            below, level = as_value(step), as_value(step + 1)
            earliest = bare(Op.SHR, start, level)

            def merge_pair(step: Size, _: list[UOp]) -> None:
                pair = earliest + as_value(step)
                begin, end = bare(Op.SHL, pair, level), bare(Op.SHL, pair + 1, level)
                ends = [begin * unit.size, end.apply(Op.MIN, count) * unit.size]
                target = home(level).moved(ends[0])
                steps, merged = end.apply(Op.MIN, count) - begin, bare(Op.SHR, first, level) + pair
                merge(unit, home(below), ends, trusted(steps), target, merged)

            builder.loop(0, trusted(bare(Op.SHR, stop - 1, level) - earliest + 1), 1, merge_pair)

        carried = fill(number, carried)
        builder.loop(0, trusted(stop - start), 1, sort_unit)
        complete = (bit_length(following & -following) + (TILE_LEVELS - 1)).apply(Op.MIN, depth)
        builder.loop(0, trusted(following.eq(tiles).where(depth, complete)), 1, merge_level)
        return carried

    return builder.loop(0, trusted(tiles), 1, sort_tile, carried)


def merge(
    unit: Unit, source: RecordArray, ends: Sequence[UOp], steps: Size, target: RecordArray, run: UOp
) -> list[UOp]:
    """Merge the least `steps` units between two `ends` into run `run`. Returns the new ends."""

    def advance(step: Size, ends: list[UOp]) -> list[UOp]:
        front, back = ends[0], ends[1] - unit.size
        pairs = [*zip(_load(unit, source.moved(front)), _load(unit, source.moved(back)))]
        is_front = [precedes(*pair) for pair in pairs]
        least = bitonic_merge([choose(mask, *pair) for mask, pair in zip(is_front, pairs)])
        # Among equal records the mask may have gaps, so its last lane counts.
        lanes = [lane_bits(mask) << at * unit.lanes for at, mask in enumerate(is_front)]
        taken = source.builder.emit(bit_length(reduce(or_, lanes)))
        _store(unit, target.moved(step * unit.size), _flipped(least, run))
        return [front + taken, back + taken]

    return source.builder.loop(0, steps, 1, advance, ends)


def skip(source: RecordArray, begin: UOp, middle: UOp, end: UOp, count: UOp) -> list[UOp]:
    """The ends of a pair of runs without its `count` least records, by binary search."""

    def bisect(_: Size, bounds: list[UOp]) -> list[UOp]:
        lower, upper = bounds
        guess = (lower + upper) >> 1
        places = [x.apply(Op.MIN, end - 1) for x in (begin + guess, end - count + guess)]
        is_taken = precedes(*map(source.load, places)) & (guess < upper)
        return [is_taken.where(guess + 1, lower), is_taken.where(upper, guess)]

    bounds = [(count - (end - middle)).apply(Op.MAX, 0), count.apply(Op.MIN, middle - begin)]
    taken = source.builder.loop(0, trusted(bit_length(bounds[1])), 1, bisect, bounds)[0]
    return [begin + taken, end - count + taken]


def _load(unit: Unit, memory: RecordArray) -> list[Record]:
    return [memory.load(at, unit.lanes) for at in range(0, unit.size, unit.lanes)]


def _store(unit: Unit, memory: RecordArray, vectors: list[Record]) -> None:
    for at, record in enumerate(vectors):
        memory.store(at * unit.lanes, record, unit.lanes)


def _flipped(vectors: list[Record], number: UOp) -> list[Record]:
    """The records, complemented (floats: negated) if `number` is odd."""
    if is_float(dtype := vectors[0][0].dtype):
        return [[(bits(word) ^ number << 63).bitcast(dtype)] for (word,) in vectors]
    ones = (-(number & 1)).cast(dtype)
    return [[word ^ ones for word in record] for record in vectors]


def _parity(number: UOp) -> UOp:
    """A value whose lowest bit is the parity of `number`."""
    for shift in (32, 16, 8, 4, 2, 1):
        number ^= number >> shift
    return number
