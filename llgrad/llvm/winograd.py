"""Plans for 3x3 convolutions on a CPU: whether Winograd's method pays, and in what blocks.

Costs are in cycles, as in blocking.py.
"""

import itertools
import math
from collections.abc import Iterator
from functools import cache

from llgrad.ir.dtype import FLOAT32
from llgrad.ir.index import high, low
from llgrad.llvm.blocking import (
    LAUNCH_CYCLES,
    LEFT_COPY_CYCLES,
    LOAD_CYCLES,
    MAX_ROWS,
    MAX_VECTORS,
    SHORTEST_STEP,
    STRAGGLER,
    TASK_CYCLES,
    strides,
)
from llgrad.llvm.target import CPUTarget
from llgrad.lower.choices import Chooser
from llgrad.lower.cpu.winograd import LINE, PLANES, Convolution, WinogradPlan
from llgrad.lower.partials import is_steady

DEPTH = 128  # channels in a block: deeper adds to the stored products less often, from further off
MOST_TILES = 128  # in a block, whose products then stay in the L2 cache
LARGEST_BLOCK = 2 << 20  # bytes of transformed tiles in a thread's scratch
TILE_CYCLES = 24  # to begin and end a register tile's sums
IMAGE_CYCLES = 40  # to transform a vector of tiles,
PIXEL_CYCLES = 5  # after this for each vector of pixels that is copied
FILTER_CYCLES = 60  # to copy and transform a vector of filters; twice that if it is gathered
RESULT_CYCLES = 60  # to finish a vector of tiles
ROW_CYCLES = 20  # to begin a row of a block, in one channel
FAR_CYCLES = 1 / 16  # beside the products, for each byte of a factor that outgrows the L2 cache
DIRECT_CYCLES = 0.6  # for a vector of products in a packed contraction, with its copies


def plan_winograd(
    convolution: Convolution, target: CPUTarget, choose: Chooser
) -> WinogradPlan | None:
    """None if a contraction is faster. That decides the rounding, so threads play no part in it."""
    costs = _Costs(convolution, target)
    pays = min(costs.tilings(threads=1))[0] < costs.direct
    if not choose("winograd", pays, (False, True)):
        return None
    keeps_filters = is_steady(convolution.parts.right, choose)
    tilings = sorted(costs.tilings(target.threads, keeps_filters))
    shares_filters = choose("shares_filters", tilings[0][1].shares_filters, (keeps_filters, True))
    return next(tiling for _, tiling in tilings if tiling.shares_filters == shares_filters)


class _Costs:
    def __init__(self, convolution: Convolution, target: CPUTarget) -> None:
        self.target, self.lanes = target, target.vector_bytes // FLOAT32.itemsize
        self.channels, self.outputs = (
            high(axis.extent) for axis in (convolution.channel, convolution.output)
        )
        # A batch that is known only at run time counts as its smallest.
        *outer, images = [max(low(axis.extent), 1) for axis in convolution.images] or [1]
        self.groups = math.prod(max(low(axis.extent), 1) for axis in convolution.parts.batch)
        self.outer = math.prod(outer)
        height, width = (high(axis.extent) for axis in convolution.pixels)
        self.tiles = images, -(-height // 2), -(-width // 2)
        windows = self.groups * self.channels * self.outer * images * height * width
        is_copied = not strides(convolution.parts.left, convolution.taps)  # if it has masks
        each = self.outputs / self.lanes * DIRECT_CYCLES + is_copied * LEFT_COPY_CYCLES
        self.direct = 9 * windows * each
        self.nbytes = PLANES * self.channels * FLOAT32.itemsize  # of a transformed tile or filter
        steps = strides(convolution.parts.right, (convolution.output, *convolution.parts.k))
        self.filter_cycles = FILTER_CYCLES * (1 if 1 in steps else 2)
        count = -(-self.channels // DEPTH)
        self.copies_pixels = not convolution.has_channels_last
        self._register_tile = cache(lambda tiles: min(self._register_tiles(tiles)))
        self.depth = -(-self.channels // (count * LINE)) * LINE

    def tilings(
        self, threads: int, keeps_filters: bool = False
    ) -> Iterator[tuple[float, WinogradPlan]]:
        for block in self._blocks():
            step, rows, vectors = self._register_tile(math.prod(block))
            nbytes = math.prod(block) * self.nbytes
            for shares in {keeps_filters, True}:
                # Tiles that fit a core's cache cost less to transform again than to fetch.
                is_far = not shares and nbytes > self.target.l2_bytes
                if is_far or nbytes <= max(LARGEST_BLOCK, self.nbytes):
                    sizes = self.lanes, rows, vectors, block, self.depth
                    tiling = WinogradPlan(*sizes, shares, keeps_filters, shares_images=is_far)
                    yield self._cycles(tiling, step, threads), tiling

    def _blocks(self) -> Iterator[tuple[int, int, int]]:
        """Those that cut an axis evenly, and take several images only if they are whole."""
        images, down, across = (
            {size for size in range(1, min(n, MOST_TILES) + 1) if size == -(-n // -(-n // size))}
            for n in self.tiles
        )
        blocks = [
            *itertools.product([1], down, across),
            *[(n, self.tiles[1], self.tiles[2]) for n in images - {1}],
        ]
        return (block for block in blocks if math.prod(block) <= MOST_TILES)

    def _register_tiles(self, tiles: int) -> Iterator[tuple[float, int, int]]:
        """Those that fit, each with its cycles for one channel of one plane of a block."""

        def step(rows: int, vectors: int) -> float:
            loads = rows + vectors
            bound = max(rows * vectors / 2, loads / 2, SHORTEST_STEP)
            return bound + loads * LOAD_CYCLES + TILE_CYCLES / self.depth if rows else 0

        for vectors in range(1, MAX_VECTORS + 1):
            strips = -(-self.outputs // (vectors * self.lanes))
            most = min((self.target.vector_registers - 2 - vectors) // vectors, MAX_ROWS, tiles)
            for rows in range(1, most + 1):
                cycles = tiles // rows * step(rows, vectors) + step(tiles % rows, vectors)
                yield strips * cycles, rows, vectors

    def _cycles(self, tiling: WinogradPlan, step: float, threads: int) -> float:
        (images, down, across), tiles = tiling.block, math.prod(tiling.block)
        blocks = self.outer * math.prod(-(-n // size) for n, size in zip(self.tiles, tiling.block))
        width, depths = tiling.lanes * tiling.vectors, -(-self.channels // self.depth)
        strips = -(-self.outputs // width)
        # For a block of tiles, a strip of filters, and the two together.
        pixels = (2 * across + 2) * PIXEL_CYCLES / self.lanes + ROW_CYCLES
        pixels *= images * (2 * down + 2) * self.copies_pixels
        image = self.channels * (tiles * IMAGE_CYCLES / self.lanes + pixels)
        strip = self.channels * tiling.vectors * self.filter_cycles
        both = PLANES * self.channels * step / strips
        both += tiles * tiling.vectors * RESULT_CYCLES
        both += images * 2 * down * width * ROW_CYCLES * self.copies_pixels
        nbytes, late = self.nbytes, STRAGGLER * math.log2(threads)
        if tiles * nbytes > self.target.l2_bytes // 2:
            both += tiles * nbytes * FAR_CYCLES / 8

        def elapsed(tasks: int, cycles: float) -> float:
            return LAUNCH_CYCLES + (TASK_CYCLES + cycles) * (-(-tasks // threads) + late)

        first, tasks = 0.0, self.groups * blocks * strips
        if not tiling.shares_filters:
            both += strip
        elif self.outputs * nbytes > self.target.l2_bytes:
            both += width * nbytes * FAR_CYCLES
        if tiling.shares_filters and not tiling.keeps_filters:
            each = (strip + width * nbytes * FAR_CYCLES * 4) / depths
            first = elapsed(self.groups * strips * depths, each)
        if tiling.shares_images:
            each = (image + tiles * nbytes * FAR_CYCLES) / depths
            return elapsed(self.groups * blocks * depths, each) + elapsed(tasks, both)
        # A thread's share may begin anywhere among the tasks of a block.
        share = -(-tasks // threads)
        transformed = -(-(share + strips - math.gcd(share, strips)) // strips)
        return first + elapsed(tasks, both) + image * (transformed + late)
