"""The loops of a bfloat16 contraction, for instructions that multiply pairs.

The blocks are those of packed.py, but each band of the left factor is copied into a panel too.

The instructions take subnormal numbers for zeros. So each panel knows its least magnitudes, and a
tile in which one might arise is computed again, with fused multiply-adds.
"""

from functools import partial
from typing import NamedTuple

from llgrad.ir.dtype import FLOAT32, INT32, UINT16
from llgrad.ir.graph import substitute
from llgrad.ir.index import ceil_div, least, nonnegative, stride, total
from llgrad.ir.ops import Op, Size
from llgrad.ir.uop import UOp
from llgrad.lower.contraction import Contraction
from llgrad.lower.cpu.lines import count_points, lane_bits
from llgrad.lower.cpu.multipliers import FusedTiles, PairMultiplier
from llgrad.lower.cpu.packed import BlockedProduct, Planner
from llgrad.lower.cpu.panels import (
    NO_SIZE,
    SIDE,
    STRIP,
    VECTOR,
    Factor,
    Panel,
    Squares,
    at_position,
    sizes,
)
from llgrad.lower.kernel import address, flat_index, load, padded_index, points, store, stores_of
from llgrad.lower.loops.tile import Tile
from llgrad.lower.loops.vectors import combine_all, combine_lanes

# In the units of `sizes`, whose upper bits are the biased exponent.
LEAST_NORMAL = 1 << 7
# If two sizes add up to this, the last bit of their product is a normal float32. So is any sum of
# such products, unless it is 0.
SAFE_PRODUCT = 143 << 7


class Pairing(NamedTuple):
    """The plan of such a contraction. The blocks are in points of m, n and k."""

    multiplier: PairMultiplier
    band: int  # rows that are packed together, and go through the epilogue together
    block_m: int
    block_n: int
    block_k: int
    along_k: tuple[bool, bool]  # whether each factor is read along k, or else across its lines
    rows_ahead: tuple[int, int]  # how far ahead each is prefetched while it is packed
    in_place: bool  # the left factor is read where it is, with no panel
    fetches_band: bool  # the next band is prefetched while this one is multiplied
    fetches_results: bool
    streaming: bool  # the epilogue's stores bypass the caches
    checks: bool = True

    @property
    def lanes(self) -> int:
        return SIDE


def paired_phase(ast: UOp, contraction: Contraction, pairing: Pairing, planner: Planner) -> UOp:
    """The contraction's factors are bfloat16, and its reduction sums their float32 products."""
    return _Paired(ast, contraction, pairing, planner).phase()


def _may_flush(left: UOp, right: UOp) -> UOp:
    """Whether a subnormal number may arise in a tile, given the least `sizes` of its factors."""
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
        self.strips = -(-points(self.n.inner) // STRIP)
        self.pitch = self.strips * STRIP + SIDE  # an odd number of cache lines
        self.band_size = -(-points(self.band.inner) // STRIP) * STRIP * self.pitch
        self.sums = builder.scratch(FLOAT32, self.band_size)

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
        found = self._multiply(tile, self.pairing.multiplier, i, j, is_first=True)
        left = found if self.pairing.in_place else self.lefts.least_sizes(i)
        again = partial(self._multiply, tile, FusedTiles(), i, j, is_first=False)
        if self.pairing.checks:
            self.builder.when(_may_flush(left, self.rights.least_sizes(j)), again)

    def _multiply(
        self, tile: Tile, multiplier: PairMultiplier, i: Size, j: Size, is_first: bool
    ) -> UOp:
        """Store two strips' sums. Gives the least `sizes` of a left strip that is in place."""
        builder, steps = self.builder, ceil_div(tile.size(count_points(self.k.inner)), VECTOR)
        lefts, rights = self._left_strip(tile, i), self.rights.squares.at(j * STRIP)

        def multiply_rows(part: Size, found: list[UOp]) -> list[UOp]:
            row = part * multiplier.rows
            start = lefts.at(row).start + row % SIDE * lefts.to_vector

            def step(k: Size, carried: list[UOp]) -> list[UOp]:
                (found, *sums), left = carried, lefts._replace(start=start).at(0, k)
                if is_first:
                    self._prefetch(tile, i, j, k, row, multiplier.rows)
                if is_first and self.pairing.in_place and self.pairing.checks:
                    places = [left.start + at * left.to_vector for at in range(multiplier.rows)]
                    vectors = [sizes(builder.load(left.memory, x, VECTOR)) for x in places]
                    found = combine_all(Op.MIN, [found, *vectors])
                return [found, *multiplier.multiply(builder, left, rights.at(0, k), sums)]

            least, *sums = builder.loop(0, steps, 1, step, [*found, *multiplier.zeros()])
            corner = (i * STRIP + row) * self.pitch + j * STRIP
            multiplier.store(builder, self.sums, corner, self.pitch, sums)
            return [least]

        return builder.loop(0, STRIP // multiplier.rows, 1, multiply_rows, [NO_SIZE])[0]

    def _left_strip(self, tile: Tile, strip: Size) -> Squares:
        if not self.pairing.in_place:
            return self.lefts.squares.at(strip * STRIP)
        (rows,), index = self.band.inner, address(self.left)
        corner = at_position(at_position(tile, [rows], strip * STRIP), self.k.inner, 0)
        pitch = stride(index, rows) or 0
        return Squares(self.left.src[0], corner.size(index), SIDE * pitch, VECTOR, pitch)

    def _prefetch(self, tile: Tile, i: Size, j: Size, k: Size, row: Size, rows: int) -> None:
        """Fetch one step's share of the next band."""
        factor, each = self.lefts.factor, -(-rows // self.strips)
        for at in range(each if self.pairing.fetches_band else 0):
            line, point = points(self.band.inner) + i * STRIP, k * VECTOR
            offset = row + least(j * each + at, rows - 1)
            place = (line + offset, point) if factor.along_k else (line, point + offset)
            factor.prefetch(tile, *place)
        each = -(-rows * VECTOR // points(self.k.inner))
        for at in range(each if self.pairing.fetches_results else 0):
            for x in stores_of(self.ast):
                result = Factor(load(x.src[0], address(x)), self.band.inner, self.n.inner, True)
                result.prefetch(tile, i * STRIP + row + least(k * each + at, rows - 1), j * STRIP)

    def _finish_band(self, tile: Tile) -> None:
        """Run the epilogue, or keep the sums for the next block of k."""
        axes = [*self.band.inner, *self.n.inner]
        position = flat_index(self.band.inner) * self.pitch + flat_index(self.n.inner)
        sums = load(self.sums, position)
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
