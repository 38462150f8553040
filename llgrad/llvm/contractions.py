"""Plans for contractions on a CPU: which way round to multiply, and what to fetch ahead."""

from typing import NamedTuple

from llgrad.ir.dtype import is_complex, is_half
from llgrad.ir.index import high
from llgrad.ir.uop import UOp
from llgrad.llvm.blocking import FMA_LATENCY, Task, Way, count_blocks, inner_extents, strides
from llgrad.llvm.nests import SHORT_AXIS
from llgrad.llvm.pairing import PairedWay, pair_ways
from llgrad.llvm.target import CPUTarget
from llgrad.llvm.traffic import CACHE_SHARE
from llgrad.lower.choices import Chooser, around, by_default
from llgrad.lower.contraction import Contraction, Stored
from llgrad.lower.cpu.packed import Packing
from llgrad.lower.cpu.paired import Pairing
from llgrad.lower.partials import is_steady

UNROLL_K = 2
PREFETCH_LINES = 8  # of a panel
PREFETCH_BYTES = 128  # along a row that is read in place, and twice that from afar
FAR_LEFT = 8  # a left factor this many times the L2 cache is fetched ahead
# So is a matrix of this size that meets few columns. That is a layer's weight on a small batch, and
# the other layers have pushed it out of the caches.
COLD_BYTES, FEW_COLUMNS = 256 << 10, 128
MANY_ROWS = 1024  # beside their products, it costs little to wait for a panel
LONG_SUM = 48  # terms; a shorter one is over before its epilogue's lines could arrive
BUSY_TILE = 10  # sums; the loop of a smaller tile has no instruction to spare for that panel

# Instructions in a cycle of a plain nest, if one factor is thin: in the L1 cache, and beyond it.
NEAR_NEST_RATE, FAR_NEST_RATE = 2.5, 1.5
CLOSE = 1.25  # ways whose work is within this factor are compared by their best tasks
DECIDING_THREADS = 2  # for that, on any machine, since the way decides the order of a sum
# Panels that are kept between calls take memory, so they must save this much, on so many threads.
WORTH_KEEPING, MANY_THREADS = 1.08, 8
DOUBT = 3  # a plan that is estimated to be slower by less than this factor can be chosen


class CostEstimate(NamedTuple):
    contraction: Contraction
    packing: Packing | Pairing
    stored: Stored | None  # if a factor must be stored first, the rest is planned again


def plan_contraction(
    ast: UOp, contraction: Contraction, target: CPUTarget, nest_cost: float, choose: Chooser
) -> CostEstimate | None:
    """The better way round to multiply, if it beats a plain nest of this many instructions."""
    if is_half(contraction.fold.dtype):
        return None
    if any(set(contraction.k).isdisjoint(x.ranges) for x in (contraction.left, contraction.right)):
        return None  # a factor that is broadcast along k can't be laid out along it
    ways = [Way(ast, parts, target) for parts in (contraction, contraction.swapped())]
    cycles = [way.cycles for way in ways]
    nest_cycles = nest_cost / _nest_rate(ways[0])
    if paired := pair_ways(ast, contraction, target):
        fewest = min(way.cycles for way in paired)
        if choose("paired", fewest < min(*cycles, nest_cycles), (False, True)):
            return _plan_pairs(paired, choose)
    if not _is_faster("packed", min(cycles), nest_cycles, choose):
        return None
    if max(cycles) < CLOSE * min(cycles) and not any(way.in_place for way in ways):
        cycles = [way.elapsed(DECIDING_THREADS) for way in ways]
    way = ways[_is_faster("swapped", cycles[1], cycles[0], choose)]
    for parts in (contraction, contraction.swapped()):
        if is_steady(parts.right, choose) and not is_complex(contraction.fold.dtype):
            kept = Way(ast, parts, target, keeps=True)
            gains = kept.elapsed(MANY_THREADS) * WORTH_KEEPING < way.elapsed(MANY_THREADS)
            way = kept if gains and not kept.copies_left else way
    packing = _packing(way, by_default if way.copies_left else choose)
    parts = way.parts
    stored = Stored(parts.left, parts.batch + parts.m + parts.k) if way.copies_left else None
    return CostEstimate(parts, packing, stored)


def _plan_pairs(ways: list[PairedWay], choose: Chooser) -> CostEstimate:
    ranked = sorted((way.best_depth(DECIDING_THREADS), at) for at, way in enumerate(ways))
    (_, block_k), at = ranked[choose("way", 0, range(len(ways)))]
    way = ways[at]
    stored = way.left.stored or way.right.stored
    return CostEstimate(way.parts, way.pairing(block_k, by_default if stored else choose), stored)


def _is_faster(name: str, cycles: float, other: float, choose: Chooser) -> bool:
    is_close = max(cycles, other) < DOUBT * min(cycles, other)
    return choose(name, cycles < other, (False, True) if is_close else ())


def _nest_rate(way: Way) -> float:
    """A plain nest has no blocks, so it keeps pace only if it can read one factor once."""
    if way.k <= SHORT_AXIS:
        return NEAR_NEST_RATE
    thinner = min(way.m, way.n)
    if thinner > (way.lanes if len(way.parts.k) == 1 else SHORT_AXIS):
        return 1
    is_near = thinner * way.k * way.itemsize <= way.target.l1_bytes
    return NEAR_NEST_RATE if is_near else FAR_NEST_RATE


def _packing(way: Way, choose: Chooser) -> Packing:
    way.in_place = choose("in_place", way.in_place, (False, way.may_stay))
    block_k = way.block_k()
    block_k = choose("block_k", block_k, around(block_k, way.lanes, way.k))
    task = _choose_task(way, block_k, choose)
    ahead = PREFETCH_BYTES // way.itemsize if way.in_place else _steps_ahead(way, task)
    ahead *= 1 + way.streams_right()
    results = way.batch * way.m * way.n * way.itemsize
    waits_for_epilogue = results >= COLD_BYTES and way.k >= LONG_SUM
    return Packing(
        lanes=way.lanes,
        rows=task.rows,
        vectors=task.vectors,
        band=_band(way, task),
        block_m=task.m,
        block_n=task.n,
        block_k=block_k,
        in_place=way.in_place,
        prefetch=choose("prefetch", ahead, (0, ahead // 2, 2 * ahead)),
        unroll_k=choose("unroll", UNROLL_K, (1, 2, 4)),
        rows_ahead=choose("rows_ahead", _rows_ahead(way, task) * _is_far(way), (0, task.rows)),
        streaming=results > CACHE_SHARE and way.target.has_streaming_stores and way.stores_along_n,
        fetches_right=choose("fetch_right", _fetches_right(way, task), (False, True)),
        fetches_epilogue=choose("fetch_epilogue", waits_for_epilogue, (False, True)),
        keeps_panels=way.keeps,
    )


def _choose_task(way: Way, block_k: int, choose: Chooser) -> Task:
    tiles, threads = way.tiles, way.target.threads
    task = way.best_task(tiles, block_k, threads)
    vectors = choose("tile_vectors", task.vectors, [width for _, width in tiles])
    tiles = [tile for tile in tiles if tile[1] == vectors]
    if vectors != task.vectors:
        task = way.best_task(tiles, block_k, threads)
    rows = choose("tile_rows", task.rows, [height for height, _ in tiles[-4:]])
    if rows != task.rows:
        task = way.best_task([(rows, vectors)], block_k, threads)
    return task._replace(
        n=choose("block_n", task.n, around(task.n, way.lanes * vectors, way.n)),
        m=choose("block_m", task.m, around(task.m, rows, way.m)),
    )


def _steps_ahead(way: Way, task: Task) -> int:
    """How far ahead to fetch the panel. A wide tile in a window has no loads to spare."""
    lines = -(-task.vectors * way.target.vector_bytes // way.target.cache_line)
    if lines > 2 and len(way.parts.k) > 1:
        return 0
    return max(PREFETCH_LINES // lines, FMA_LATENCY)


def _is_far(way: Way) -> bool:
    """Whether the products would wait for the left factor."""
    nbytes, parts = way.m * way.k * way.itemsize, way.parts
    is_matrix = len(parts.m) == 1 and strides(parts.left, parts.k) == [1]
    is_cold = is_matrix and nbytes >= COLD_BYTES and way.n <= FEW_COLUMNS
    return is_cold or way.batch * nbytes > way.target.l2_bytes * FAR_LEFT


def _fetches_right(way: Way, task: Task) -> bool:
    """Whether packing would wait for memory, and each thread has more than a panel to pack."""
    if way.in_place or task.rows * task.vectors < BUSY_TILE:
        return False
    nbytes = way.batch * way.k * way.n * way.itemsize
    return way.m <= MANY_ROWS and nbytes >= COLD_BYTES * way.target.threads


def _rows_ahead(way: Way, task: Task) -> int:
    """The next tile's rows, or where rows share cache lines, those in the next line."""
    (step,) = strides(way.parts.left, way.parts.m[-1:]) or [1 << 30]
    return max(task.rows, way.target.cache_line // way.itemsize // max(abs(high(step)), 1))


def _band(way: Way, task: Task) -> int:
    """Of the bands whose sums fit, the one that wastes the fewest rows of its tiles."""
    rows, extents = task.rows, inner_extents(way.m_extents, task.m, task.rows)
    if len(extents) <= 1 and way.stores_along_n:
        return rows
    tallest = max(way.target.l1_bytes * 2 // way.itemsize // min(task.n, way.n), 8 * rows)

    def computed(band: int) -> tuple[int, int]:
        count, size = count_blocks(extents, band, rows)
        return count * -(-size // rows), -band

    return min(range(tallest, tallest // 3, -rows), key=computed)
