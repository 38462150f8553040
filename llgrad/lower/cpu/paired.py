"""The loops of a bfloat16 contraction, for instructions that multiply pairs.

The blocks are those of packed.py. The left factor is read in place only if it is a matrix whose
rows are whole vectors. Otherwise each band of it is copied into a panel too.

The instructions take subnormal numbers for zeros. So each panel knows the bounds of its values. If
such a number may have arisen in a tile, and could matter beside one of its sums, the tile is
computed again with fused multiply-adds.
"""

from functools import partial
from typing import NamedTuple

from llgrad.ir.dtype import FLOAT32, INT32, UINT16, bfloat16
from llgrad.ir.graph import substitute
from llgrad.ir.index import ceil_div, least, nonnegative, stride, total
from llgrad.ir.ops import Op, Size
from llgrad.ir.uop import FALSE, UOp
from llgrad.lower.contraction import Contraction
from llgrad.lower.cpu.lines import ZERO, count_points, lane_bits
from llgrad.lower.cpu.multipliers import PairMultiplier
from llgrad.lower.cpu.packed import BlockedProduct, Planner
from llgrad.lower.cpu.panels import (
    NO_BOUNDS,
    SIDE,
    STRIP,
    VECTOR,
    Factor,
    Panel,
    Squares,
    at_position,
    extend,
)
from llgrad.lower.kernel import address, flat_index, load, padded_index, points, store, stores_of
from llgrad.lower.loops.tile import Tile
from llgrad.lower.loops.vectors import combine_all, combine_lanes

# In the units of a panel's bounds, whose upper bits are the biased exponent.
LEAST_NORMAL, ONE = 1 << 7, 127 << 7
# If two magnitudes add up to this, the last bit of their product is a normal float32. So is any sum
# of such products, unless it is 0.
SAFE_PRODUCT = 143 << 7
# A term loses less than 2**-126 times the greatest factor, or times 1. Beside a sum that is this
# times as much, a block's few thousand terms lose far less than rounding does.
SAFE_SUM = 2.0**-66


class Pairing(NamedTuple):
    """The plan of such a contraction. The blocks are in points of m, n and k."""

    multiplier: PairMultiplier
    band: int  # rows that are packed together, and go through the epilogue together
    block_m: int
    block_n: int
    block_k: int
    along_k: tuple[bool, bool]  # whether each factor is read along k, or else across its lines
    rows_ahead: tuple[int, int]  # in points of k, how far ahead each is prefetched, or 0
    in_place: bool  # the left factor is read where it is, with no panel
    streaming: bool  # the epilogue's stores bypass the caches

    @property
    def lanes(self) -> int:
        return SIDE


def paired_phase(ast: UOp, contraction: Contraction, pairing: Pairing, planner: Planner) -> UOp:
    """The contraction's factors are bfloat16, and its reduction sums their float32 products."""
    return _Paired(ast, contraction, pairing, planner).phase()


def _may_flush(left: UOp, right: UOp) -> UOp:
    """Whether a subnormal number may arise in a tile, given its factors' lower bounds."""
    smallest = combine_lanes(Op.MIN, left).cast(INT32)
    needed = (-smallest + SAFE_PRODUCT).apply(Op.MAX, LEAST_NORMAL)
    return lane_bits(right < (smallest < LEAST_NORMAL).where(0xFFFF, needed).cast(UINT16)).ne(0)


class _Paired(BlockedProduct):
    def __init__(self, ast: UOp, parts: Contraction, pairing: Pairing, planner: Planner) -> None:
        super().__init__(ast, parts, pairing, (STRIP, STRIP, VECTOR), planner)
        self.pairing, builder = pairing, self.builder
        left = Factor(self.left, self.band.inner, self.k.inner, pairing.along_k[0])
        right = Factor(self.right, self.n.inner, self.k.inner, pairing.along_k[1])
        self.lefts = Panel(builder, left, False, pairing.rows_ahead[0])
        self.rights = Panel(builder, right, True, pairing.rows_ahead[1])
        # An odd number of cache lines spreads a tile's rows over the cache's sets.
        self.pitch = -(-points(self.n.inner) // STRIP) * STRIP + SIDE
        self.band_size = -(-points(self.band.inner) // STRIP) * STRIP * self.pitch
        self.first_sum = STRIP * self.pitch * pairing.in_place  # room for a strip that overlaps
        self.sums = builder.scratch(FLOAT32, self.first_sum + self.band_size)

    def phase(self) -> UOp:
        task = lambda: self.tile.nest(self.k.outer, {}, (), lambda tile, _: self._depth_block(tile))
        self.pairing.multiplier.run(self.builder, task)
        return self.builder.phase(self.tasks)

    def _depth_block(self, tile: Tile) -> None:
        self.builder.when(self.needs_panel(), partial(self.rights.fill, tile))
        tile.nest(self.band.outer, {}, (), lambda inner, _: self._band(inner))

    def _band(self, tile: Tile) -> None:
        if not self.pairing.in_place:
            self.lefts.fill(tile)
        down, across = (
            ceil_div(tile.size(count_points(axes)), STRIP)
            for axes in (self.band.inner, self.n.inner)
        )
        loop = self.builder.loop
        loop(0, down, 1, lambda i, _: loop(0, across, 1, lambda j, _: self._square(tile, i, j)))
        self._finish_band(tile)

    def _square(self, tile: Tile, i: Size, j: Size) -> None:
        """Multiply strip `i` of the left factor by strip `j` of the right one."""
        builder, multiplier = self.builder, self.pairing.multiplier
        multiply = partial(self._multiply, tile, i, j)
        is_unread = nonnegative(-j) if self.pairing.in_place else FALSE
        builder.when(is_unread, partial(multiply, multiplier, measures=True))
        builder.when(nonnegative(j - int(self.pairing.in_place)), partial(multiply, multiplier))
        lower, upper = zip(self.lefts.bounds(i), self.rights.bounds(j))

        def check() -> None:
            greatest = combine_lanes(Op.MAX, combine_all(Op.MAX, upper)).apply(Op.MAX, ONE)
            safe = greatest.bitcast(bfloat16()).cast(FLOAT32) * SAFE_SUM
            is_small = self._has_sum_below(safe, self._corner(self._top(tile, i), j))
            builder.when(is_small, partial(multiply, multiplier.exact))

        builder.when(_may_flush(*lower), check)

    def _has_sum_below(self, safe: UOp, corner: Size) -> UOp:
        """Whether any of a tile's sums has less than this magnitude, or is NaN."""

        def look(row: Size, found: list[UOp]) -> list[UOp]:
            places = [corner + row * self.pitch + at for at in (0, SIDE)]
            are_safe = [abs(self.builder.load(self.sums, x, SIDE)) >= safe for x in places]
            return [found[0] | lane_bits(~combine_all(Op.AND, are_safe))]

        return self.builder.loop(0, STRIP, 1, look, [ZERO])[0].ne(0)

    def _multiply(
        self, tile: Tile, i: Size, j: Size, multiplier: PairMultiplier, measures: bool = False
    ) -> None:
        """Store the sums of two strips. With `measures`, find the left one's bounds too."""
        builder, steps = self.builder, ceil_div(tile.size(count_points(self.k.inner)), VECTOR)
        top = self._top(tile, i)
        lefts, rights = self._left_strip(tile, top), self.rights.squares.at(j * STRIP)

        def multiply_rows(row: Size, bounds: list[UOp]) -> list[UOp]:
            rows = lefts._replace(start=lefts.at(row).start + row % SIDE * lefts.to_vector)

            def step(k: Size, carried: list[UOp]) -> list[UOp]:
                bounds, sums, left = carried[:2], carried[2:], rows.at(0, k)
                sums = multiplier.multiply(builder, left, rights.at(0, k), sums)
                for at in range(multiplier.rows if measures else 0):
                    values = builder.load(left.memory, left.start + at * left.to_vector, VECTOR)
                    bounds = [*map(builder.emit, extend(bounds, values))]
                return bounds + sums

            carried = builder.loop(0, steps, 1, step, [*bounds, *multiplier.zeros()])
            corner = self._corner(top + row, j)
            multiplier.store(builder, self.sums, corner, self.pitch, carried[2:])
            return carried[:2]

        bounds = builder.loop(0, STRIP, multiplier.rows, multiply_rows, NO_BOUNDS)
        if measures:
            self.lefts.set_bounds(i, bounds)

    def _corner(self, row: Size, j: Size) -> Size:
        return self.first_sum + row * self.pitch + j * STRIP

    def _top(self, tile: Tile, i: Size) -> Size:
        """A left strip's first row in its band. In place, the last overlaps those before it."""
        rows = count_points(self.band.inner)
        overlaps = self.pairing.in_place and rows % STRIP != 0
        return least(i * STRIP, tile.size(rows) - STRIP) if overlaps else i * STRIP

    def _left_strip(self, tile: Tile, top: Size) -> Squares:
        if not self.pairing.in_place:
            return self.lefts.squares.at(top)
        (rows,), index = self.band.inner, address(self.left)
        corner = at_position(at_position(tile, [rows], top), self.k.inner, 0)
        pitch = corner.size(stride(index, rows) or 0)
        return Squares(self.left.src[0], corner.size(index), SIDE * pitch, VECTOR, pitch)

    def _finish_band(self, tile: Tile) -> None:
        """Run the epilogue, or keep the sums for the next block of k."""
        axes = [*self.band.inner, *self.n.inner]
        position = flat_index(self.band.inner) * self.pitch + flat_index(self.n.inner)
        sums = load(self.sums, self.first_sum + position)
        remaining = tile.size(total(axis.extent - 1 - axis for axis in self.k.outer))
        if self.k.outer:
            held = self.builder.scratch(FLOAT32, points(self.band.outer) * self.band_size)
            position += padded_index(self.band.outer) * self.band_size
            sums += load(held, position, nonnegative(total(self.k.outer) - 1))
            # An overrun would spoil sums that are still to be read.
            keep = partial(self.copy, tile, axes, [store(held, position, sums)], may_overrun=False)
            self.builder.when(nonnegative(remaining - 1), keep)
        epilogue = stores_of(substitute(self.ast, {self.result: sums}))
        self.builder.when(nonnegative(-remaining), lambda: self.copy(tile, axes, epilogue))
