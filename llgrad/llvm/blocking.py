"""What a packed contraction costs on a CPU, and the tiles and blocks with which it costs least.

The unit of cost is a cycle of a core that starts two multiply-adds and two loads in each.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from llgrad.ir.dtype import real_dtype
from llgrad.ir.index import Index, high, stride
from llgrad.ir.ops import Op
from llgrad.ir.uop import TRUE, UOp
from llgrad.llvm.target import CPUTarget
from llgrad.lower.contraction import Contraction
from llgrad.lower.kernel import address, find, level, points, stores_of
from llgrad.lower.ranges import find_cut

FMA_LATENCY = 4
MAX_ROWS = 8  # of a register tile: each needs a general register for its address
MAX_VECTORS = 4
CLOSE_TILES = 1.08  # a tile that is slower by less than this may still make better tasks

PANEL_PART = 2  # the panel takes one part in this many of the L2 cache
LARGEST_PANEL = 448 << 10  # bytes; what passes for two cores may be one, with one cache
NARROW_PANEL_BYTES = 256  # a sum is cut into blocks only if its panel would be narrower
DEEPEST_BLOCK = 512  # and then into these: deeper adds to the stored sums less often
FEW_ROWS = 36  # use the right factor so few times that copying it doesn't pay
ROWS_IN_PLACE = 16  # of that factor at a time, or twice that for a large register file
HELD_SUMS_BYTES = 1 << 20  # wait in scratch for the next block of k

SHORTEST_STEP = FMA_LATENCY + 1  # a tile with no sum to spare stalls at every hitch
LOAD_CYCLES = 1 / 8  # beside the products: of two tiles that are bound alike, the squarer wins
PANEL_CYCLES = 1 / 24  # for each byte that comes from the L2 cache
STREAM_CYCLES = 1 / 32  # beside the products, for each byte that is read in place from afar
RUN_CYCLES = 60  # to begin each run of those, before the processor has learned to fetch it ahead
FAR_CYCLES = 1 / 12  # with nothing beside, for each byte that is packed or transposed beyond L2
SHORT_LINE_CYCLES = 8  # to copy a vector that is masked and unaligned, where a whole one takes 3
LEFT_COPY_CYCLES = 1  # for each element
TASK_CYCLES = 2000
LAUNCH_CYCLES = 4000  # to bring in other threads
# The part of a task by which the last thread is later, at each doubling of threads.
STRAGGLER = 0.15

RegisterTile = tuple[int, int]  # rows, vectors


class Task(NamedTuple):
    """A register tile, and the blocks of m and n that one task takes it over."""

    cycles: float  # until every thread has finished
    rows: int
    vectors: int
    m: int
    n: int


class Way:
    """One way round to multiply. Only n is vectorized."""

    def __init__(
        self, ast: UOp, parts: Contraction, target: CPUTarget, keeps: bool = False
    ) -> None:
        """If it `keeps` its panels, an earlier call has packed them."""
        self.parts, self.target, self.keeps = parts, target, keeps
        self.itemsize = parts.fold.dtype.itemsize
        self.lanes = target.vector_bytes // real_dtype(parts.fold.dtype).itemsize
        self._planes = self.lanes * self.itemsize // target.vector_bytes  # 2 for complex numbers
        self.batch, self.m, self.n, self.k = map(points, (parts.batch, parts.m, parts.n, parts.k))
        self.m_extents, self._n_extents, self._k_extents = (
            [high(axis.extent) for axis in axes] for axes in (parts.m, parts.n, parts.k)
        )
        self.tiles = self._register_tiles()
        tile = min(self.tiles, key=self._whole_step)

        contiguous = len(parts.n) == 1 and strides(parts.right, parts.n) == [1]
        self.may_stay = contiguous and self.n >= self.lanes and not keeps
        self.in_place = self.may_stay and self.m <= FEW_ROWS
        loads = find(Op.LOAD, level(parts.right))
        far = [x for x in loads if x.src[0].arg.size * x.dtype.itemsize > target.l2_bytes]
        # A window reads each element many times, but fetches it once.
        fetched = sum(min(x.src[0].arg.size / points(x.ranges), 1) * x.dtype.itemsize for x in far)
        self._pack_cycles = self._copy_cycles(loads, parts.k) + fetched * FAR_CYCLES
        if keeps:
            self._pack_cycles = self.itemsize * STREAM_CYCLES
        self.stores_along_n = stride(address(stores_of(ast)[0]), parts.n[-1]) == 1
        steps = strides(parts.left, parts.k)
        is_strided, many_passes = not {-1, 1} & set(steps), self.n > 2 * self.lanes * tile[1]
        self.copies_left = not steps or (many_passes and is_strided)

        self._is_left_far = self.batch * self.m * self.k * self.itemsize > target.l2_bytes
        row = self.n * self._copy_cycles(stores_of(ast), parts.m)
        if not self.stores_along_n and self.m * self.n * self.itemsize > target.l2_bytes:
            row += self.n * self.itemsize * FAR_CYCLES
        if self.copies_left:
            row += self.k * (LEFT_COPY_CYCLES + self._is_left_far * self.itemsize * FAR_CYCLES)
        elif is_strided and self._is_left_far and self.n <= FEW_ROWS:  # too few to hide the wait
            row += self.k * self.itemsize * FAR_CYCLES
        self._other_cycles = self.batch * self.m * row
        step = self._whole_step(tile) + (0 if self.in_place else self.n * self._pack_cycles)
        self.cycles = self.batch * self.k * step + self._other_cycles  # as one block

    def elapsed(self, threads: int) -> float:
        """The cycles of the best plan, with what its blocks waste and repeat."""
        task = self.best_task(self.tiles, self.block_k(), threads)
        return task.cycles + self._other_cycles / threads

    def block_k(self) -> int:
        if self.streams_right():
            return max(ROWS_IN_PLACE, self.target.vector_registers)
        room = self._panel_room()
        narrow = max(min(self.n, NARROW_PANEL_BYTES // self.itemsize), self.lanes)
        return self.k if self.k * narrow <= room else min(DEEPEST_BLOCK, room // narrow)

    def best_task(self, tiles: Sequence[RegisterTile], block_k: int, threads: int) -> Task:
        ranked = sorted(tiles, key=self._whole_step)
        limit = CLOSE_TILES * self._whole_step(ranked[0])
        best = {tile[1]: tile for tile in reversed(ranked) if self._whole_step(tile) <= limit}
        return min(task for tile in best.values() for task in self._tasks(tile, block_k, threads))

    def _tasks(self, tile: RegisterTile, block_k: int, threads: int) -> Iterator[Task]:
        rows, width = tile[0], self.lanes * tile[1]
        if self.streams_right():
            widest = self.target.l1_bytes * 4 // self.itemsize // (self.m + block_k)
        else:
            widest = self._panel_room() // count_blocks(self._k_extents, block_k, self.lanes)[1]
        stream = self.itemsize * STREAM_CYCLES
        left = stream if self._is_left_far else stream / 4
        keeps_panel = block_k >= self.k and not self.in_place
        heights: dict[int, tuple[int, int]] = {}
        for block_n in block_sizes(self.n, widest, width):
            count_n, n = count_blocks(self._n_extents, block_n, width)
            across = self._row_step(tile, n)
            right = n * (stream if self.in_place else self._pack_cycles)
            right += RUN_CYCLES * (self.streams_right() and count_n > 1)
            tallest = self.m if block_k >= self.k else HELD_SUMS_BYTES // self.itemsize // block_n
            for block_m in block_sizes(self.m, tallest, rows):
                if block_m not in heights:
                    heights[block_m] = count_blocks(self.m_extents, block_m, rows)
                count_m, m = heights[block_m]
                tasks, sharing = self.batch * count_m * count_n, count_m if keeps_panel else 1
                each = TASK_CYCLES + self.k * (-(-m // rows) * across + m * left)
                each += n * RUN_CYCLES * (count_m > 1 and not self.stores_along_n)
                cycles = launch_cycles(tasks, each, sharing, self.k * right, threads)
                yield Task(cycles, *tile, block_m, block_n)

    def _panel_room(self) -> int:
        return min(self.target.l2_bytes // PANEL_PART, LARGEST_PANEL) // self.itemsize

    def streams_right(self) -> bool:
        """Whether the right factor is read in place, from beyond the L2 cache."""
        return self.in_place and self.k * self.n > self._panel_room()

    def _register_tiles(self) -> list[RegisterTile]:
        """Those that fit. Two more registers hold a row's value and the next's."""
        spare = (self.target.vector_registers - 2) // self._planes
        # Along a window, a paired load also takes each row's next value.
        ahead = self.target.has_paired_loads and len(self._k_extents) > 1
        return [
            (rows, vectors)
            for vectors in range(1, min(MAX_VECTORS, -(-self.n // self.lanes)) + 1)
            for rows in range(1, min((spare - vectors) // (vectors + ahead), MAX_ROWS, self.m) + 1)
        ]

    def _whole_step(self, tile: RegisterTile) -> float:
        """The cycles for one step of k, over all of m and n."""
        return -(-self.m // tile[0]) * self._row_step(tile, self.n)

    def _row_step(self, tile: RegisterTile, n: int) -> float:
        """The same, for one tile's rows across `n` columns."""
        (rows, vectors), across, target = tile, -(-n // self.lanes), self.target
        per_line = max(target.cache_line // target.vector_bytes, 1)
        is_near = self.k * vectors * target.vector_bytes <= target.l1_bytes // 2
        fetch = 0 if is_near or rows >= self.m else target.vector_bytes * PANEL_CYCLES

        def cycles(width: int) -> float:
            loads = rows + -(-width // per_line) * per_line
            products = rows * width * self._planes
            bound = max(products / 2, loads / 2, width * fetch, SHORTEST_STEP)
            return (bound + loads * LOAD_CYCLES) * self._planes if width else 0

        return across // vectors * cycles(vectors) + cycles(across % vectors)

    def _copy_cycles(self, accesses: Sequence[UOp], others: Sequence[Index]) -> float:
        """For each element that moves between memory and scratch, which is contiguous along n."""
        last, lanes = self.parts.n[-1], self.lanes
        filled = high(last.extent) / math.ceil(high(last.extent) / lanes)
        cycles = 0.0
        for node in accesses:
            lengthwise = [axis for axis in others if stride(address(node), axis) == 1]
            if stride(address(node), last) in (0, 1):
                is_whole = filled == lanes or len(self.parts.n) == 1
                cycles += (3 if is_whole else SHORT_LINE_CYCLES) / filled
            elif any(high(axis.extent) >= lanes for axis in lengthwise):
                cycles += (3 + math.log2(lanes)) / filled
            else:
                cycles += 2
        return cycles


def launch_cycles(tasks: int, each: float, sharing: int, packing: float, threads: int) -> float:
    """The cycles until every thread has finished, if `sharing` consecutive tasks have one panel.

    A task takes `each` cycles, and `packing` more if its thread lacks the panel.
    """
    share, late = -(-tasks // threads), STRAGGLER * math.log2(threads)
    # A thread's share may begin anywhere among the tasks that have one panel.
    panels = -(-(share + sharing - math.gcd(share, sharing)) // sharing)
    return each * (share + late) + packing * (panels + late) + LAUNCH_CYCLES * (tasks > 1)


def strides(node: UOp, axes: Sequence[Index]) -> list[Index | int]:
    """A plain load's strides along some ranges, or nothing for any other value."""
    if node.op is not Op.LOAD or node.src[2] is not TRUE:
        return []
    steps = [step for axis in axes if (step := stride(address(node), axis)) is not None]
    return steps if len(steps) == len(axes) else []


def block_sizes(total: int, largest: int, unit: int) -> list[int]:
    """Sizes of block to try: multiples of `unit`, closely spaced where they give few blocks."""
    units, most = -(-total // unit), max(largest // unit, 1)
    fewest = 1 if total <= largest else -(-units // most)
    counts = [*range(fewest, fewest + 4), *[fewest * k for k in (2, 3, 4, 6, 8, 16, 32, 64)]]
    return list(dict.fromkeys(-(-units // count) * unit for count in counts))


def count_blocks(extents: Sequence[int], size: int, multiple: int) -> tuple[int, int]:
    """How many blocks `ranges.block` would make, and the points of a whole one."""
    at, length = find_cut(extents, size, multiple)
    if at < 0:
        return 1, math.prod(extents)
    count = math.prod(extents[:at]) * -(-extents[at] // length)
    return count, length * math.prod(extents[at + 1 :])


def inner_extents(extents: Sequence[int], size: int, multiple: int) -> Sequence[int]:
    """The extents within such a block."""
    at, length = find_cut(extents, size, multiple)
    return extents if at < 0 else [n for n in (length, *extents[at + 1 :]) if n > 1]
