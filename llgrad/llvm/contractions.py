"""Plans for contractions on a CPU, from its registers and caches."""

import math
from typing import NamedTuple

from llgrad.ir.dtype import is_half
from llgrad.ir.index import Index, high, stride
from llgrad.ir.ops import Op
from llgrad.ir.uop import UOp
from llgrad.llvm.target import Target
from llgrad.lower.contraction import Contraction
from llgrad.lower.kernel import address, find, level, points, stores_of
from llgrad.lower.packed import Packing

FMA_LATENCY = 4  # cycles; two start in each, and so do two loads
MAX_ROWS = 8  # each needs a general register for its address
MAX_VECTORS = 4
UNROLL_K = 4
PREFETCH_K = 8
PANEL_PART = 2  # the panel takes one part in this many of the L2 cache
WIDEST_PANEL = 256  # wider reads the left factor less often, but makes fewer tasks
NARROWEST_PANEL = 64  # narrower waits for the left factor: a longer sum is cut instead
TASKS_PER_THREAD = 4  # more balance the load; fewer pack each panel less often
TASK_CYCLES = 1 << 14  # the least that is worth a task


class Estimate(NamedTuple):
    cycles: float
    contraction: Contraction
    packing: Packing


def plan_contraction(ast: UOp, contraction: Contraction, target: Target) -> Estimate | None:
    """The better way round to multiply, since only the n side is vectorized."""
    if is_half(contraction.fold.dtype):
        return None
    ways = [_estimate(ast, way, target) for way in (contraction, contraction.swapped())]
    return min(ways, key=lambda way: way.cycles)


def _estimate(ast: UOp, parts: Contraction, target: Target) -> Estimate:
    itemsize = parts.fold.dtype.itemsize
    lanes = target.vector_bytes // itemsize
    batch, m, n, k = map(points, (parts.batch, parts.m, parts.n, parts.k))
    per_step, rows, vectors = min(_register_tiles(m, -(-n // lanes), target))
    room = target.l2_bytes // PANEL_PART // itemsize
    block_k = min(k, room // min(max(n, lanes), NARROWEST_PANEL))
    block_k = -(-k // -(-k // block_k))
    block_n = max(min(room // block_k, WIDEST_PANEL), lanes * vectors)
    # The sums of a task wait in the cache for the next block of k.
    block_m = m if block_k == k else max(room // 2 // block_n, 16 * rows)
    cycles = batch * k * per_step
    wanted = min(TASKS_PER_THREAD * target.threads, cycles / TASK_CYCLES)
    while target.threads > 1 and batch * -(-n // block_n) * -(-m // block_m) < wanted:
        if min(block_n, n) >= 2 * max(NARROWEST_PANEL, lanes * vectors):
            block_n = min(block_n, n) // 2
        elif min(block_m, m) >= 8 * rows:
            block_m = -(-min(block_m, m) // (2 * rows)) * rows
        else:
            break
    packing = Packing(lanes, rows, vectors, block_m, block_n, block_k, UNROLL_K, PREFETCH_K)
    cycles += batch * k * n * _copy_cycles(find(Op.LOAD, level(parts.right)), parts, lanes)
    cycles += batch * m * n * _copy_cycles(list(stores_of(ast)), parts, lanes)
    return Estimate(cycles, parts, packing)


def _register_tiles(m: int, across: int, target: Target) -> list[tuple[float, int, int]]:
    """(cycles for one step of k over the whole product, rows, vectors) for the tiles that fit."""

    def cycles(rows: int, vectors: int) -> float:
        # A little for each load, so that of two tiles that are bound alike, the squarer wins.
        loads = rows + vectors
        return max(rows * vectors / 2, loads / 2, FMA_LATENCY) + loads / 8 if vectors else 0

    tiles = []
    for vectors in range(1, min(MAX_VECTORS, across) + 1):
        spare = target.vector_registers - vectors - (1 if target.has_fma else 2)
        for rows in range(1, min(spare // vectors, MAX_ROWS, m) + 1):
            row = across // vectors * cycles(rows, vectors) + cycles(rows, across % vectors)
            tiles.append((math.ceil(m / rows) * row, rows, vectors))
    return tiles


def _copy_cycles(accesses: list[UOp], parts: Contraction, lanes: int) -> float:
    """For each element that moves between memory and scratch, which is contiguous along n."""

    def filled(axis: Index) -> float:
        extent = high(axis.extent)
        return extent / math.ceil(extent / lanes)

    cycles = 0.0
    for node in accesses:
        step = stride(address(node), parts.n[-1])
        lengthwise = [axis for axis in parts.k if stride(address(node), axis) == 1]
        if step in (0, 1):
            cycles += 2 / filled(parts.n[-1])
        elif any(high(axis.extent) >= lanes for axis in lengthwise):
            cycles += (2 + math.log2(lanes)) / filled(parts.n[-1])
        else:
            cycles += 2
    return cycles
