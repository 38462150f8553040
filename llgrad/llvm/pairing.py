"""Plans for bfloat16 contractions, on a CPU that has instructions for them.

Costs are in cycles, as in blocking.py. A vector is 32 elements, and a step multiplies 32 by 32
lines by one vector of k.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from llgrad.ir.dtype import bfloat16
from llgrad.ir.index import Index, high, stride
from llgrad.ir.ops import ELEMENTWISE, Op
from llgrad.ir.uop import UOp
from llgrad.llvm.blocking import (
    LAUNCH_CYCLES,
    STRAGGLER,
    TASK_CYCLES,
    block_sizes,
    count_blocks,
    strides,
)
from llgrad.llvm.instructions import multiplier_for
from llgrad.llvm.target import CPUTarget
from llgrad.llvm.traffic import CACHE_SHARE
from llgrad.lower.choices import Chooser, around
from llgrad.lower.contraction import Contraction, in_halves
from llgrad.lower.cpu.multipliers import PairMultiplier, SquareTiles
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

TILE_STEP_CYCLES, DOT_STEP_CYCLES = 80, 512
STORE_CYCLES = 150  # to store the sums of 32 by 32
COPY_CYCLES = 3  # for each vector that is packed
PIECE_CYCLES = 2  # more, for each piece of a row that isn't contiguous
TRANSPOSE_CYCLES = 5  # more, for each vector of a square that is transposed
FETCH_CYCLES = 5  # more, for each that comes from beyond the L2 cache
RESULT_CYCLES = 6  # for each vector of the epilogue, or four times that if it is transposed

DEEPEST_BLOCK = 1536  # of k: deeper adds to the held sums less often, and narrows the panel
PANEL_PART = 3  # the panel takes one part in this many of the L2 cache, and so do the held sums
VECTORS_AHEAD = 64  # that are being fetched while a panel is packed
WIDE_BAND = 4 * STRIP  # rows, where memory is contiguous across them
FEW_COLUMNS = 2 * STRIP  # use the left factor so few times that copying it doesn't pay


class Reading(NamedTuple):
    cycles: float  # for each vector
    along_k: bool


def pair_ways(ast: UOp, parts: Contraction, target: CPUTarget) -> list["PairedWay"]:
    """Each way to multiply a contraction in pairs. There are none unless it is of bfloat16."""
    halves, multiplier = in_halves(parts.left, parts.right), multiplier_for(target)
    if multiplier is None or halves is None or halves[0].dtype != bfloat16():
        return []
    # Either factor may be contiguous along any of the summed ranges, which should then be last.
    orders = [
        tuple(sorted(parts.k, key=lambda axis: _is_contiguous(half, axis))) for half in halves
    ]
    ways = []
    for order in dict.fromkeys([parts.k, *orders]):
        total = fold(Op.ADD, parts.fold.src[0], order)
        way = parts._replace(fold=total, left=halves[0], right=halves[1])
        ways += [PairedWay(ast, x, multiplier, target) for x in (way, way.swapped())]
    return ways


def _is_contiguous(value: UOp, axis: Index) -> bool:
    return any(stride(address(node), axis) == 1 for node in find(Op.LOAD, level(value)))


def _reading(value: UOp, lines: Sequence[Index], k: Sequence[Index], transposed: bool) -> Reading:
    """The cheaper way to read a factor into its panel."""
    readings = []
    for along_k in (True, False):
        cycles = _row_cycles(Factor(value, lines, k, along_k))
        readings.append(Reading(cycles + TRANSPOSE_CYCLES * (along_k == transposed), along_k))
    return min(readings)


def _row_cycles(factor: Factor) -> float:
    """For each vector of a factor's rows."""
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
    return COPY_CYCLES + cycles * VECTOR / lanes


class PairedWay:
    """One way round to multiply, with one order of the summed ranges."""

    def __init__(
        self, ast: UOp, parts: Contraction, multiplier: PairMultiplier, target: CPUTarget
    ) -> None:
        self.parts, self.multiplier, self.target = parts, multiplier, target
        self.batch, self.m, self.n, self.k = map(points, (parts.batch, parts.m, parts.n, parts.k))
        self._extents = [[high(x.extent) for x in axes] for axes in (parts.m, parts.n, parts.k)]
        self.stores_along_n = stride(address(stores_of(ast)[0]), parts.n[-1]) == 1
        self.left = _reading(parts.left, parts.m, parts.k, transposed=False)
        self.right = _reading(parts.right, parts.n, parts.k, transposed=True)
        is_matrix = len(parts.m) == 1 and strides(parts.left, parts.k) == [1]
        is_whole = all(axis.extent % STRIP == 0 for axis in (parts.m[0], parts.k[0]))
        self.may_stay = is_matrix and is_whole and bool(strides(parts.left, parts.m))
        self.in_place = self.may_stay and self.n <= FEW_COLUMNS
        self.block_k = count_blocks(self._extents[2], DEEPEST_BLOCK, VECTOR)[1]
        self.cycles = self.batch * sum(self._task_cycles(self.m, self.n, 0))  # as one block

    def _task_cycles(self, m: int, n: int, fetch: float) -> tuple[float, float]:
        """Those that pack the right factor, and the rest."""
        down, across = -(-m // STRIP), -(-n // STRIP)
        blocks, depth = count_blocks(self._extents[2], self.block_k, VECTOR)
        step = TILE_STEP_CYCLES if self.target.has_matrix_tiles else DOT_STEP_CYCLES
        left = fetch + (0 if self.in_place else self.left.cycles)
        steps = blocks * -(-depth // VECTOR)
        products = steps * down * (across * step + STRIP * left)
        results = m * across * RESULT_CYCLES * (1 if self.stores_along_n else 4)
        results += blocks * down * across * STORE_CYCLES
        return steps * across * STRIP * (fetch + self.right.cycles), products + results

    def _tasks(self, block_k: int, threads: int) -> Iterator[tuple[float, int, int]]:
        """The cycles until every thread has finished, for some blocks of m and n."""
        room = self.target.l2_bytes // PANEL_PART
        for block_n in block_sizes(self.n, room // 2 // block_k, STRIP):
            count_n, n = count_blocks(self._extents[1], block_n, STRIP)
            tallest = self.m if block_k >= self.k else room // 4 // n
            for block_m in block_sizes(self.m, tallest, STRIP):
                count_m, m = count_blocks(self._extents[0], block_m, STRIP)
                tasks, sharing = self.batch * count_m * count_n, count_m if block_k >= self.k else 1
                share, late = -(-tasks // threads), STRAGGLER * math.log2(threads)
                panels = -(-(share + sharing - math.gcd(share, sharing)) // sharing)
                packing, rest = self._task_cycles(m, n, FETCH_CYCLES)
                cycles = (TASK_CYCLES + rest) * (share + late) + packing * (panels + late)
                yield cycles + LAUNCH_CYCLES * (tasks > 1), block_m, block_n

    def pairing(self, choose: Chooser) -> Pairing:
        self.in_place = choose("in_place", self.in_place, (False, self.may_stay))
        block_k = choose("block_k", self.block_k, around(self.block_k, VECTOR, self.k))
        self.block_k = block_k
        _, block_m, block_n = min(self._tasks(block_k, self.target.threads))
        block_n = choose("block_n", block_n, around(block_n, STRIP, self.n))
        block_m = choose("block_m", block_m, around(block_m, STRIP, self.m))
        band = STRIP if self.left.along_k and len(self.parts.m) == 1 else WIDE_BAND
        band = choose("band", band, around(band, STRIP, block_m))
        rows = (
            block_k if self.left.along_k else band,
            block_k if self.right.along_k else min(block_n, self.n),
        )
        ahead = choose("left_ahead", 0, [VECTORS_AHEAD]), choose("right_ahead", VECTORS_AHEAD, [0])
        left_ahead, right_ahead = (-(-x * VECTOR // length) for x, length in zip(ahead, rows))
        is_large = self.batch * self.m * self.n * 2 > CACHE_SHARE
        streaming = is_large and self.target.has_streaming_stores and self.stores_along_n
        multiplier = self.multiplier
        if isinstance(multiplier, SquareTiles):
            multiplier = replace(
                multiplier,
                keeps_left=choose("keeps_left", True, [False]),
                keeps_right=choose("keeps_right", False, [True]),
            )
        return Pairing(
            multiplier=multiplier,
            band=band,
            block_m=block_m,
            block_n=block_n,
            block_k=block_k,
            along_k=(self.left.along_k, self.right.along_k),
            rows_ahead=(left_ahead, right_ahead),
            in_place=self.in_place,
            fetches_band=choose("fetches_band", True, [False]),
            fetches_results=choose("fetches_results", False, [True]),
            streaming=choose("streaming", streaming, ()),
            checks=choose("checks", True, ()),
        )
