"""Panels of bfloat16, for instructions that multiply a pair of neighbours along k at a time.

A line is a row of the left factor, or a column of the right one. A panel consists of squares of 16
lines by 16 pairs. A square of the left factor has a line in each vector. One of the right factor
is transposed: it has one pair of each line in each vector. Zeros fill the last pairs.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from llgrad.ir.dtype import UINT16, UINT32, bfloat16
from llgrad.ir.index import Index, ceil_div, high, least, nonnegative, unravel
from llgrad.ir.ops import Op, Size
from llgrad.ir.uop import TRUE, UOp, both, const
from llgrad.lower.cpu.lines import count_points, sweep, value_at
from llgrad.lower.kernel import (
    address,
    axes_of,
    find,
    flat_index,
    kernel,
    level,
    points,
    store,
    stores_of,
)
from llgrad.lower.loops.access import CACHE_LINE, Position
from llgrad.lower.loops.builder import Builder
from llgrad.lower.loops.nest import run_nest
from llgrad.lower.loops.tile import Plan, Stepping, Tile
from llgrad.lower.loops.vectors import power_of_two_above, shuffle, splat, transpose
from llgrad.lower.ranges import merge_ranges

SIDE = 16  # of a square, in lines and in pairs
VECTOR = 2 * SIDE  # elements
SQUARE = SIDE * VECTOR
STRIP = 2 * SIDE  # lines that are multiplied together

# The bounds of some values are two vectors of their magnitudes' bits: 1 less than the least one
# that isn't zero, and the greatest.
NO_BOUNDS = [splat(const(bits, UINT16), VECTOR) for bits in (0xFFFF, 0)]


def extend(bounds: Sequence[UOp], values: UOp) -> list[UOp]:
    """The bounds with one more vector of values."""
    sizes = values.bitcast(UINT16) & 0x7FFF
    return [bounds[0].apply(Op.MIN, sizes - 1), bounds[1].apply(Op.MAX, sizes)]


def words_of(scratch: UOp) -> UOp:
    """Scratch memory of bfloat16, as a uint32 for each pair."""
    return UOp(Op.SCRATCH, UINT32, (), scratch.arg._replace(length=scratch.arg.length // 2))


class Squares(NamedTuple):
    """The squares of a panel from one place on. The distances are in elements."""

    memory: UOp
    start: Size
    to_lines: Size  # the square of the next 16 lines
    to_pairs: int = SQUARE  # that of the next 16 pairs
    to_vector: Size = VECTOR  # within a square

    def at(self, line: Size, step: Size = 0) -> "Squares":
        """Those from the square that has this line, so many steps of 16 pairs along k."""
        return self._replace(start=self.start + line // SIDE * self.to_lines + step * self.to_pairs)


class Factor(NamedTuple):
    """A block of a factor, as rows that are read in vectors."""

    value: UOp
    lines: Sequence[Index]
    k: Sequence[Index]
    along_k: bool  # its rows are its lines, and not its points of k

    @property
    def rows(self) -> Sequence[Index]:
        return self.lines if self.along_k else self.k

    @property
    def columns(self) -> Sequence[Index]:
        return self.k if self.along_k else self.lines

    def prefetch(self, tile: Tile, line: Size, k: Size) -> None:
        """Fetch what a vector from this point needs into the L2 cache. It may be past the end."""
        tile = at_position(at_position(tile, self.lines, line), self.k, k)
        for node in find(Op.LOAD, level(self.value)):
            is_matrix = all(node.ranges.intersection(axes) for axes in (self.lines, self.k))
            if is_matrix and not find(Op.LOAD, level(node.src[1])):
                for at in range(0, VECTOR, CACHE_LINE // node.dtype.itemsize):
                    tile.builder.prefetch(node.src[0], tile.size(address(node)) + at, 2)


def at_position(tile: Tile, axes: Sequence[Index], position: Size) -> Tile:
    """A tile at a row-major position of some ranges, whose extents may depend on outer ones."""
    extents = tuple([tile.size(axis.extent) for axis in axes])
    return tile.fix(dict(zip(axes, unravel(position, extents))))


class Panel:
    """A block of one factor in scratch, and the bounds of each strip of its lines."""

    def __init__(self, builder: Builder, factor: Factor, transposed: bool, ahead: int) -> None:
        """With `ahead`, a factor that is read across its lines is prefetched so far along k."""
        self.builder, self.factor, self.transposed, self.ahead = builder, factor, transposed, ahead
        strips = -(-points(factor.lines) // STRIP)
        # An odd number of cache lines spreads the squares over the cache's sets.
        pitch = -(-points(factor.k) // VECTOR) * SQUARE + VECTOR
        self.squares = Squares(builder.scratch(bfloat16(), strips * 2 * pitch), 0, pitch)
        self._bounds = [builder.scratch(UINT16, strips * VECTOR) for _ in NO_BOUNDS]

    def bounds(self, strip: Size) -> list[UOp]:
        return [self.builder.load(x, strip * VECTOR, VECTOR) for x in self._bounds]

    def set_bounds(self, strip: Size, bounds: Sequence[UOp]) -> None:
        for memory, bound in zip(self._bounds, bounds):
            self.builder.store(memory, strip * VECTOR, bound, VECTOR)

    def fill(self, tile: Tile) -> None:
        lines, depth = (tile.size(count_points(x)) for x in (self.factor.lines, self.factor.k))
        strips, steps = ceil_div(lines, STRIP), ceil_div(depth, VECTOR)
        if self.factor.along_k:
            self._each(strips, lambda strip: self._copy_strip(tile, strip, lines, depth))
            return
        self._each(strips, lambda at: self.set_bounds(at, NO_BOUNDS))

        def copy_pairs(step: Size) -> None:
            self._each(SIDE, lambda pair: self._copy_pair(tile, step, pair, lines, depth))
            if not self.transposed:
                self._each(2 * strips, lambda at: self._transpose(self.squares.at(at * SIDE, step)))

        self._each(steps, copy_pairs)

    def _each(self, count: Size, body: Callable[[Size], None]) -> None:
        self.builder.loop(0, count, 1, lambda at, _: body(at))

    def _copy_strip(self, tile: Tile, strip: Size, lines: Size, depth: Size) -> None:
        builder = self.builder

        def copy_lines(half: Size, found: list[UOp]) -> list[UOp]:
            first = strip * STRIP + half * SIDE
            squares = self.squares.at(first)
            found = builder.loop(0, SIDE, 1, lambda at, x: copy_line(squares, first, at, x), found)
            if self.transposed:
                self._each(ceil_div(depth, VECTOR), lambda k: self._transpose(squares.at(0, k)))
            return found

        def copy_line(squares: Squares, first: Size, line: Size, found: list[UOp]) -> list[UOp]:
            read = self._reader(tile, first + line, lines)

            def copy(at: Position, found: list[UOp]) -> list[UOp]:
                values, index = read(at), squares.start + at.start * SIDE + line * VECTOR
                builder.store(squares.memory, index, values, VECTOR)
                return extend(found, values)

            return sweep(builder, depth, VECTOR, copy, found)

        self.set_bounds(strip, builder.loop(0, 2, 1, copy_lines, NO_BOUNDS))

    def _copy_pair(self, tile: Tile, step: Size, pair: Size, lines: Size, depth: Size) -> None:
        builder, rows = self.builder, [step * VECTOR + 2 * pair + at for at in (0, 1)]
        readers = [self._reader(tile, row, depth) for row in rows]
        exist = [TRUE if _is_whole(depth) else nonnegative(depth - 1 - row) for row in rows]

        def copy(at: Position, _: list[UOp]) -> None:
            values = [read(at._replace(mask=both(x, at.mask))) for read, x in zip(readers, exist)]
            for row in rows if self.ahead else ():
                self.factor.prefetch(tile, at.start, row + self.ahead)
            strip = at.start // STRIP
            self.set_bounds(strip, extend(extend(self.bounds(strip), values[0]), values[1]))
            for first in (0, SIDE):
                picks = [first + line + side for line in range(SIDE) for side in (0, VECTOR)]
                index = self.squares.at(at.start + first, step).start + pair * VECTOR
                builder.store(self.squares.memory, index, shuffle(values, picks), VECTOR)

        sweep(builder, lines, VECTOR, copy)

    def _transpose(self, square: Squares) -> None:
        words = words_of(square.memory)
        places = [square.start // 2 + at * SIDE for at in range(SIDE)]
        vectors = transpose([self.builder.load(words, place, SIDE) for place in places])
        for place, vector in zip(places, vectors):
            self.builder.store(words, place, vector, SIDE)

    def _reader(self, tile: Tile, row: Size, rows: Size) -> Callable[[Position], UOp]:
        """A function that gives a vector of one row, with zeros outside its mask.

        Rows past the end repeat the last one.
        """
        builder, factor = self.builder, self.factor
        tile = at_position(tile, factor.rows, row if _is_whole(rows) else least(row, rows - 1))
        buffer = builder.scratch(bfloat16(), points(factor.columns) + 2 * VECTOR)
        copy = store(buffer, flat_index(factor.columns), factor.value)
        nest = merge_ranges(kernel(factor.columns, [copy]))
        (*others, last), (copy,) = axes_of(nest), stores_of(nest)
        if others:  # the row is in pieces, such as an image's rows
            lanes = min(power_of_two_above(high(last.extent)), VECTOR)
            plan = Plan({last: Stepping(lanes)}, overrun=True)
            run_nest(tile.planned(plan), axes_of(nest), [copy])

        def read(at: Position) -> UOp:
            if others:
                values = builder.load(buffer, at.start, VECTOR)
            else:
                values = value_at(tile.at(last, [at]), copy.src[3], VECTOR)
            return values if at.mask is TRUE else at.mask.where(values, 0)

        return read


def _is_whole(count: Size) -> bool:
    return count % VECTOR == 0
