"""Plans for bfloat16 contractions, on a CPU that has instructions for them.

Costs are in cycles, as in blocking.py. A vector is 32 elements, and a step multiplies 32 by 32
lines by one vector of k.
"""

from collections.abc import Iterator
from typing import NamedTuple

from llgrad.ir.dtype import FLOAT16
from llgrad.ir.index import Index, high, low, stride
from llgrad.ir.ops import ELEMENTWISE, Op
from llgrad.ir.uop import UOp
from llgrad.llvm.blocking import TASK_CYCLES, block_sizes, count_blocks, launch_cycles, strides
from llgrad.llvm.instructions import multiplier_for
from llgrad.llvm.target import CPUTarget
from llgrad.llvm.traffic import CACHE_SHARE
from llgrad.lower.choices import Chooser, around
from llgrad.lower.contraction import Contraction, Stored, in_halves
from llgrad.lower.cpu.paired import Pairing
from llgrad.lower.cpu.panels import STRIP, VECTOR, Factor
from llgrad.lower.fusion.costs import cost_of
from llgrad.lower.kernel import (
    address,
    axes_of,
    find,
    fold,
    kernel,
    level,
    points,
    store,
    stores_of,
)
from llgrad.lower.loops.access import WIDEST_SHUFFLED_STRIDE
from llgrad.lower.ranges import merge_ranges

TILE_STEP_CYCLES, DOT_STEP_CYCLES = 100, 512
HELD_CYCLES = 900  # to add 32 by 32 sums to those of the earlier blocks of k
# The rest are for each vector.
FETCH_CYCLES = 6  # to bring it from beyond the L2 cache
COPY_CYCLES = 6  # to pack it
PIECE_CYCLES = 2  # more, for each piece of a row that isn't contiguous
SHUFFLE_CYCLES = 5  # more, to interleave it with the next row, and again to transpose its square
STORING_CYCLES = 20  # more, if its factor is first stored whole
RESULT_CYCLES = 12  # in the epilogue, or twice that if it is transposed

DEPTHS = (512, 768, 1024, 2048, 4096)  # of a block of k: deeper holds sums less, in narrower panels
LONG_SUM = 2048  # points, beyond which a sum is cut into blocks for any panel of a useful width
WIDE_TASK, TALL_TASK = 384, 1024  # usual blocks of n and m, for each of which a factor is packed
WIDE_BAND = 4 * STRIP  # rows, where memory is contiguous across them
CROWDED_PITCH = 1024  # elements: rows that are a multiple of this apart share a few cache sets
WIDE_PANEL = 512  # columns, from which such rows are packed, and so are unaligned ones
SHORT_ROW = 128  # elements: the processor prefetches longer rows better by itself
VECTORS_AHEAD = 64  # of such rows are being fetched while a panel is packed


class Reading(NamedTuple):
    cycles: float  # for each vector
    along_k: bool
    stored: Stored | None


def pair_ways(ast: UOp, parts: Contraction, target: CPUTarget) -> list["PairedWay"]:
    """Each way to multiply a contraction in pairs. There are none unless it is of bfloat16."""
    has_instructions = target.has_matrix_tiles or target.has_fast_dots
    halves = in_halves(parts.left, parts.right) if has_instructions else None
    if halves is None or halves[0].dtype == FLOAT16:
        return []
    # Either factor may be contiguous along any of the summed ranges, which should then be last.
    orders = [
        tuple(sorted(parts.k, key=lambda axis: _is_contiguous(half, axis))) for half in halves
    ]
    ways = []
    for order in dict.fromkeys([parts.k, *orders]):
        total = fold(Op.ADD, parts.fold.src[0], order)
        way = parts._replace(fold=total, left=halves[0], right=halves[1])
        ways += [PairedWay(ast, x, target) for x in (way, way.swapped())]
    return ways


def _is_contiguous(value: UOp, axis: Index) -> bool:
    return any(stride(address(node), axis) == 1 for node in find(Op.LOAD, level(value)))


def _reading(parts: Contraction, is_right: bool) -> Reading:
    """The cheapest way to read a factor into its panel."""
    own = parts.swapped() if is_right else parts
    value = own.left
    repeats = points([axis for axis in parts.batch if axis not in value.ranges])
    repeats *= -(-points(own.n) // (TALL_TASK if is_right else WIDE_TASK))
    # Once it is stored, its rows must be contiguous, or it would be stored again and again.
    is_box = value.ranges.issuperset(parts.k) and not any(axis.ranges for axis in value.ranges)
    may_store = is_box and value in level(parts.fold.src[0])
    readings = []
    for along_k in (True, False):
        factor = Factor(value, own.m, parts.k, along_k)
        packing = COPY_CYCLES + SHUFFLE_CYCLES * ((not along_k) + (along_k == is_right))
        cycles = _row_cycles(factor)
        readings.append(Reading(packing + cycles, along_k, None))
        if may_store:
            stored = Stored(value, (*parts.batch, *factor.rows, *factor.columns))
            readings.append(Reading(packing + (cycles + STORING_CYCLES) / repeats, along_k, stored))
    return min(readings, key=lambda reading: reading.cycles)


def _row_cycles(factor: Factor) -> float:
    """What a vector of a factor's rows costs, beyond a plain load."""
    loads = find(Op.LOAD, level(factor.value))
    nest = merge_ranges(kernel(factor.columns, [store(x.src[0], address(x), x) for x in loads]))
    *others, last = axes_of(nest)
    length = high(last.extent)
    lanes = length / -(-length // VECTOR)
    cycles = float(PIECE_CYCLES * bool(others))
    for node in stores_of(nest):
        step = stride(address(node), last)
        if isinstance(step, int) and -1 <= step <= WIDEST_SHUFFLED_STRIDE:
            cycles += 2 * abs(step) * (step != 1)
        else:
            cycles += 2 * lanes
    cycles += sum(2 * cost_of(x) for x in level(factor.value) if x.op in ELEMENTWISE)
    return cycles * VECTOR / lanes


class PairedWay:
    """One way round to multiply, with one order of the summed ranges."""

    def __init__(self, ast: UOp, parts: Contraction, target: CPUTarget) -> None:
        self.parts, self.target = parts, target
        self.batch, self.m, self.n, self.k = map(points, (parts.batch, parts.m, parts.n, parts.k))
        self._m_extents, self._n_extents, self._k_extents = (
            [high(axis.extent) for axis in axes] for axes in (parts.m, parts.n, parts.k)
        )
        self._result = stores_of(ast)[0]
        self._stores_along_n = stride(address(self._result), parts.n[-1]) == 1
        self.left, self.right = _reading(parts, is_right=False), _reading(parts, is_right=True)
        is_matrix = len(strides(parts.left, parts.m)) == 1 and strides(parts.left, parts.k) == [1]
        has_strips = low(parts.m[0].extent) >= STRIP and parts.k[0].extent % VECTOR == 0
        self._may_stay = is_matrix and has_strips
        self.in_place = self._may_stay and not self._is_better_packed()
        self.cycles = self.batch * sum(self._task_cycles(self.m, self.n, self.k))  # as one block

    def _is_better_packed(self) -> bool:
        """Whether the left matrix's rows are slow to load, and would be loaded many times."""
        (pitch,) = strides(self.parts.left, self.parts.m)
        columns = min(self.n, self.target.l2_bytes // 4 // self.k)
        return columns >= WIDE_PANEL and (pitch % VECTOR != 0 or pitch % CROWDED_PITCH == 0)

    def best_depth(self, threads: int) -> tuple[float, int]:
        """The cycles of the best plan, and its block of k."""
        # A wide band shares the cache with the panel, so a long sum then takes the least blocks.
        tried = DEPTHS if self.left.along_k or self.k <= LONG_SUM else DEPTHS[:1]
        depths = {count_blocks(self._k_extents, depth, VECTOR)[1] for depth in tried}
        return min((min(self._tasks(depth, threads))[0], depth) for depth in depths)

    def pairing(self, block_k: int, choose: Chooser) -> Pairing:
        target = self.target
        self.in_place = choose("in_place", self.in_place, (False, self._may_stay))
        block_k = choose("block_k", block_k, around(block_k, VECTOR, self.k))
        _, block_m, block_n = min(self._tasks(block_k, target.threads))
        block_n = choose("block_n", block_n, around(block_n, STRIP, self.n))
        block_m = choose("block_m", block_m, around(block_m, STRIP, self.m))
        band = STRIP if self.left.along_k and len(self.parts.m) == 1 else WIDE_BAND
        band = choose("band", band, around(band, STRIP, block_m))
        is_near = choose("keeps_left", 2 * STRIP * block_k < target.l1_bytes, (False, True))
        is_large = self.batch * self.m * self.n * self._result.src[0].dtype.itemsize > CACHE_SHARE
        return Pairing(
            multiplier=multiplier_for(target, is_near),
            band=band,
            block_m=block_m,
            block_n=block_n,
            block_k=block_k,
            along_k=(self.left.along_k, self.right.along_k),
            rows_ahead=(
                _rows_ahead("left_ahead", self.left, band, choose),
                _rows_ahead("right_ahead", self.right, block_n, choose),
            ),
            in_place=self.in_place,
            streaming=is_large and target.has_streaming_stores and self._stores_along_n,
        )

    def _tasks(self, block_k: int, threads: int) -> Iterator[tuple[float, int, int]]:
        """The cycles until every thread has finished, for some blocks of m and n."""
        room = self.target.l2_bytes // 2  # for the panel, and as much for sums that are held
        for block_n in block_sizes(self.n, room // 2 // block_k, STRIP):
            count_n, n = count_blocks(self._n_extents, block_n, STRIP)
            tallest = self.m if block_k >= self.k else room // 4 // n
            for block_m in block_sizes(self.m, tallest, STRIP):
                count_m, m = count_blocks(self._m_extents, block_m, STRIP)
                tasks, sharing = self.batch * count_m * count_n, count_m if block_k >= self.k else 1
                packing, rest = self._task_cycles(m, n, block_k)
                cycles = launch_cycles(tasks, TASK_CYCLES + rest, sharing, packing, threads)
                yield cycles, block_m, block_n

    def _task_cycles(self, m: int, n: int, block_k: int) -> tuple[float, float]:
        """Those that pack the right factor, and the rest."""
        down, across = -(-m // STRIP), -(-n // STRIP)
        blocks, depth = count_blocks(self._k_extents, block_k, VECTOR)
        steps = blocks * -(-depth // VECTOR)
        step = TILE_STEP_CYCLES if self.target.has_matrix_tiles else DOT_STEP_CYCLES
        left = FETCH_CYCLES + (0 if self.in_place else self.left.cycles)
        rest = steps * down * (across * step + STRIP * left)
        rest += (blocks - 1) * down * across * HELD_CYCLES
        rest += m * across * RESULT_CYCLES * (1 if self._stores_along_n else 2)
        return steps * across * STRIP * (FETCH_CYCLES + self.right.cycles), rest


def _rows_ahead(name: str, reading: Reading, lines: int, choose: Chooser) -> int:
    """How far ahead to fetch a block that has so many lines."""
    ahead = 0 if reading.along_k else -(-VECTORS_AHEAD * VECTOR // lines)
    return choose(name, ahead * (lines <= SHORT_ROW), (0, ahead))
