"""Plans for contractions on a CPU, from its registers and caches.

The unit of cost is a cycle of a core that starts two multiply-adds and two loads in each.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from llgrad.ir.dtype import is_half
from llgrad.ir.index import Index, high, stride
from llgrad.ir.ops import Op
from llgrad.ir.uop import TRUE, UOp
from llgrad.llvm.target import Target
from llgrad.llvm.traffic import CACHE_SHARE
from llgrad.lower.cached.packed import Packing
from llgrad.lower.choices import Chooser, around, by_default
from llgrad.lower.contraction import Contraction
from llgrad.lower.kernel import address, find, level, points, stores_of
from llgrad.lower.ranges import find_cut

FMA_LATENCY = 4
MAX_ROWS = 8  # of a register tile: each needs a general register for its address
MAX_VECTORS = 4
UNROLL_K = 2
PREFETCH_LINES = 8  # of a panel
PREFETCH_BYTES = 128  # along a row that is read in place

PANEL_PART = 2  # the panel takes one part in this many of the L2 cache
LARGEST_PANEL = 448 << 10  # bytes; what passes for two cores may be one, with one cache
NARROW_PANEL_BYTES = 256  # a sum is cut into blocks only if its panel would be narrower
DEEPEST_BLOCK = 512  # and then into these: deeper adds to the stored sums less often
FEW_ROWS = 36  # use the right factor so few times that copying it doesn't pay
ROWS_IN_PLACE = 16  # of that factor at a time: each is a stream to follow
HELD_SUMS_BYTES = 1 << 20  # wait in scratch for the next block of k

FAR_LEFT = 8  # a left factor this many times the L2 cache is fetched ahead
STREAM_CYCLES = 1 / 32  # for each byte of the left factor that a task reads
LEFT_COPY_CYCLES = 1  # for each element
TASK_CYCLES = 2000
STRAGGLER = 0.15  # the part of a task by which the last thread is expected to be late
DOUBT = 3  # a plan that is estimated to be slower by less than this factor can be chosen


class Estimate(NamedTuple):
    contraction: Contraction
    packing: Packing
    copies_left: bool  # the left factor must first be stored, with k as its last axis


def plan_contraction(
    ast: UOp, contraction: Contraction, target: Target, plain_cycles: float, choose: Chooser
) -> Estimate | None:
    """The better way round to multiply, if it beats a plain nest. Only n is vectorized."""
    if is_half(contraction.fold.dtype):
        return None
    ways = [_Way(ast, way, target) for way in (contraction, contraction.swapped())]
    if not _is_faster("packed", min(way.cycles for way in ways), plain_cycles, choose):
        return None
    way = ways[_is_faster("swapped", ways[1].cycles, ways[0].cycles, choose)]
    packing = way.packing(by_default if way.copies_left else choose)
    return Estimate(way.parts, packing, way.copies_left)


def _is_faster(name: str, cycles: float, other: float, choose: Chooser) -> bool:
    is_close = max(cycles, other) < DOUBT * min(cycles, other)
    return choose(name, cycles < other, (False, True) if is_close else ())


class _Way:
    def __init__(self, ast: UOp, parts: Contraction, target: Target) -> None:
        self.parts, self.target = parts, target
        self.itemsize = parts.fold.dtype.itemsize
        self.lanes = target.vector_bytes // self.itemsize
        self.batch, self.m, self.n, self.k = map(points, (parts.batch, parts.m, parts.n, parts.k))
        tiles = self._register_tiles()
        self.tile = min(tiles, key=lambda tile: self._step_cycles(tile, self.m, self.n))

        contiguous = len(parts.n) == 1 and _strides(parts.right, parts.n) == [1]
        self.may_stay = contiguous and self.n >= self.lanes
        self.in_place = self.may_stay and self.m <= FEW_ROWS
        loads = [] if self.in_place else find(Op.LOAD, level(parts.right))
        self.pack_cycles = self._copy_cycles(loads, parts.k)
        self.stores_along_n = stride(address(stores_of(ast)[0]), parts.n[-1]) == 1
        self.may_stream = target.has_streaming_stores and self.stores_along_n
        steps = _strides(parts.left, parts.k)
        many_passes = self.n > 2 * self.lanes * self.tile[1]
        self.copies_left = not steps or (many_passes and not {-1, 1} & set(steps))

        self.cycles = self.batch * (
            self.k * self._step_cycles(self.tile, self.m, self.n)
            + self.k * self.n * self.pack_cycles
            + self.m * self.n * self._copy_cycles(stores_of(ast), parts.m)
            + self.m * self.k * LEFT_COPY_CYCLES * self.copies_left
        )

    def _register_tiles(self) -> list[tuple[int, int]]:
        """(rows, vectors) that fit. Two more registers hold a row's value and the next's."""
        spare = self.target.vector_registers - 2
        return [
            (rows, vectors)
            for vectors in range(1, min(MAX_VECTORS, -(-self.n // self.lanes)) + 1)
            for rows in range(1, min((spare - vectors) // vectors, MAX_ROWS, self.m) + 1)
        ]

    def _step_cycles(self, tile: tuple[int, int], m: int, n: int) -> float:
        """For one step of k over a block."""
        (rows, vectors), across = tile, -(-n // self.lanes)
        per_line = max(self.target.cache_line // self.target.vector_bytes, 1)

        def cycles(width: int) -> float:
            loads = rows + -(-width // per_line) * per_line
            # A little for each load, so that of two tiles that are bound alike, the squarer wins.
            return max(rows * width / 2, loads / 2, FMA_LATENCY) + loads / 16 if width else 0

        return -(-m // rows) * (across // vectors * cycles(vectors) + cycles(across % vectors))

    def _copy_cycles(self, accesses: Sequence[UOp], others: Sequence[Index]) -> float:
        """For each element that moves between memory and scratch, which is contiguous along n."""
        last, lanes = self.parts.n[-1], self.lanes
        filled = high(last.extent) / math.ceil(high(last.extent) / lanes)
        cycles = 0.0
        for node in accesses:
            lengthwise = [axis for axis in others if stride(address(node), axis) == 1]
            if stride(address(node), last) in (0, 1):
                cycles += (3 if filled == lanes or len(self.parts.n) == 1 else 5) / filled
            elif any(high(axis.extent) >= lanes for axis in lengthwise):
                cycles += (3 + math.log2(lanes)) / filled
            else:
                cycles += 2
        return cycles

    def _choose_tile(self, choose: Chooser) -> tuple[int, int]:
        tiles = self._register_tiles()
        vectors = choose("tile_vectors", self.tile[1], [width for _, width in tiles])
        tiles = [tile for tile in tiles if tile[1] == vectors]
        rows, _ = min(tiles, key=lambda tile: self._step_cycles(tile, self.m, self.n))
        return choose("tile_rows", rows, [height for height, _ in tiles[-4:]]), vectors

    def packing(self, choose: Chooser) -> Packing:
        rows, vectors = self.tile = self._choose_tile(choose)
        self.in_place = choose("in_place", self.in_place, (False, self.may_stay))
        room = min(self.target.l2_bytes // PANEL_PART, LARGEST_PANEL) // self.itemsize
        narrow = max(min(self.n, NARROW_PANEL_BYTES // self.itemsize), self.lanes)
        if self.in_place and self.k * self.n > room:
            block_k = choose("block_k", ROWS_IN_PLACE, around(ROWS_IN_PLACE))
            widest = self.target.l1_bytes * 4 // self.itemsize // (self.m + block_k)
        else:
            block_k = self.k if self.k * narrow <= room else min(DEEPEST_BLOCK, room // narrow)
            block_k = choose("block_k", block_k, around(block_k, self.lanes, self.k))
            widest = room // _blocks(self.parts.k, block_k, self.lanes)[1]
        widest = max(widest, self.lanes * vectors)
        sizes = [
            (block_m, block_n)
            for block_n in _sizes(self.n, widest, self.lanes * vectors)
            for block_m in _sizes(self.m, self._tallest(block_k, block_n), rows)
        ]
        block_m, block_n = min(sizes, key=lambda size: self._elapsed(*size))
        block_n = choose("block_n", block_n, around(block_n, self.lanes * vectors, self.n))
        block_m = choose("block_m", block_m, around(block_m, rows, self.m))
        ahead = PREFETCH_BYTES // self.itemsize if self.in_place else self._steps_ahead()
        ahead = choose("prefetch", ahead, (0, ahead // 2, 2 * ahead))
        unroll = choose("unroll", UNROLL_K, (1, 2, 4))
        blocks = (self._band(block_m, block_n), block_m, block_n, block_k)
        far = self.batch * self.m * self.k * self.itemsize > self.target.l2_bytes * FAR_LEFT
        rows_ahead = choose("rows_ahead", self._rows_ahead() if far else 0, (0, rows))
        written = self.batch * self.m * self.n * self.itemsize
        streaming = self.may_stream and written > CACHE_SHARE
        traffic = (self.in_place, ahead, rows_ahead, streaming)
        return Packing(self.lanes, rows, vectors, *blocks, unroll, *traffic)

    def _steps_ahead(self) -> int:
        """How far ahead to fetch the panel. A wide tile in a window has no loads to spare."""
        lines = -(-self.tile[1] * self.target.vector_bytes // self.target.cache_line)
        if lines > 2 and len(self.parts.k) > 1:
            return 0
        return max(PREFETCH_LINES // lines, FMA_LATENCY)

    def _rows_ahead(self) -> int:
        """The next tile's rows, or where rows share cache lines, those in the next line."""
        (step,) = _strides(self.parts.left, self.parts.m[-1:]) or [1 << 30]
        return max(self.tile[0], self.target.cache_line // self.itemsize // max(abs(high(step)), 1))

    def _band(self, block_m: int, block_n: int) -> int:
        """Of the bands whose sums fit, the one that wastes the fewest rows of its tiles."""
        rows, extents = self.tile[0], _inner_extents(self.parts.m, block_m, self.tile[0])
        if len(extents) <= 1 and self.stores_along_n:
            return rows
        tallest = max(self.target.l1_bytes * 2 // self.itemsize // min(block_n, self.n), 8 * rows)

        def computed(band: int) -> tuple[int, int]:
            count, size = _count_blocks(extents, band, rows)
            return count * -(-size // rows), -band

        return min(range(tallest, tallest // 3, -rows), key=computed)

    def _tallest(self, block_k: int, block_n: int) -> int:
        return self.m if block_k >= self.k else HELD_SUMS_BYTES // self.itemsize // block_n

    def _elapsed(self, block_m: int, block_n: int) -> float:
        """How long the threads would take over tasks of this size."""
        count_m, m = _blocks(self.parts.m, block_m, self.tile[0])
        count_n, n = _blocks(self.parts.n, block_n, self.lanes * self.tile[1])
        step = self._step_cycles(self.tile, m, n) + n * self.pack_cycles
        task = TASK_CYCLES + self.k * (step + m * self.itemsize * STREAM_CYCLES)
        tasks, threads = self.batch * count_m * count_n, self.target.threads
        return task * (-(-tasks // threads) + (STRAGGLER if threads > 1 else 0))


def _strides(node: UOp, axes: Sequence[Index]) -> list[Index | int]:
    """A plain load's strides along some ranges, or nothing for any other value."""
    if node.op is not Op.LOAD or node.src[2] is not TRUE:
        return []
    steps = [step for axis in axes if (step := stride(address(node), axis)) is not None]
    return steps if len(steps) == len(axes) else []


def _sizes(total: int, largest: int, unit: int) -> list[int]:
    """Sizes of block to try: multiples of `unit`, closely spaced where they give few blocks."""
    units, most = -(-total // unit), max(largest // unit, 1)
    fewest = -(-units // most)
    counts = [*range(fewest, fewest + 4), *[fewest * k for k in (2, 3, 4, 6, 8, 16, 32, 64)]]
    return list(dict.fromkeys(-(-units // count) * unit for count in counts))


def _blocks(axes: Sequence[Index], size: int, multiple: int) -> tuple[int, int]:
    return _count_blocks([high(axis.extent) for axis in axes], size, multiple)


def _count_blocks(extents: Sequence[int], size: int, multiple: int) -> tuple[int, int]:
    """How many blocks `ranges.block` would make, and the points of a whole one."""
    at, length = find_cut(extents, size, multiple)
    if at < 0:
        return 1, math.prod(extents)
    count = math.prod(extents[:at]) * -(-extents[at] // length)
    return count, length * math.prod(extents[at + 1 :])


def _inner_extents(axes: Sequence[Index], size: int, multiple: int) -> list[int]:
    extents = [high(axis.extent) for axis in axes]
    at, length = find_cut(extents, size, multiple)
    return extents if at < 0 else [n for n in (length, *extents[at + 1 :]) if n > 1]
