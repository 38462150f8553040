"""Plans for Fourier transforms on a CPU."""

import math
from functools import cache

from llgrad.ir.dtype import DType, real_dtype
from llgrad.ir.index import Index, high, low, stride
from llgrad.ir.ops import Op, Transform
from llgrad.ir.uop import UOp
from llgrad.llvm.target import CPUTarget
from llgrad.lower.choices import Chooser
from llgrad.lower.cpu.fourier import FourierPlan
from llgrad.lower.fourier import (
    FourierParts,
    complex_length,
    convolution_length,
    is_smooth,
    prime_factors,
)
from llgrad.lower.kernel import address, find, level, points
from llgrad.lower.loops.vectors import power_of_two_above

LONGEST = 8192  # points in scratch: more outgrow L2, and their tables are slow to compile
LONGEST_ALONE = 1024  # with too few lines to fill a vector, a longer one is split into many
COLUMN_BYTES = 256  # of each row that a walk down columns uses: more waste less of a fetch
TASK_POINTS = 1 << 10  # vectors of points: smaller tasks balance better, and cost more to hand out
FEWEST_TASKS = 8  # that wide bundles of columns must leave


def _padded_length(transform: Transform) -> int:
    length = complex_length(transform)
    return length if is_smooth(length) else convolution_length(length)


def fits_one_kernel(transform: Transform, dtype: DType, lines: int, target: CPUTarget) -> bool:
    length = complex_length(transform)
    is_alone = 2 * lines <= target.vector_bytes // real_dtype(dtype).itemsize
    is_split = is_alone and is_smooth(length) and length > LONGEST_ALONE
    return 1 < _padded_length(transform) <= LONGEST and not is_split


@cache
def radices(length: int, registers: int) -> tuple[int, ...]:
    """The cheapest, ascending. A pass costs a trip to scratch, its arithmetic, and any spills."""

    def cost(passes: tuple[int, ...]) -> float:
        return sum(2 + math.log2(r) * (1.5 if 3 * r > registers else 1) for r in passes)

    if length == 1:
        return ()
    firsts = [
        prime_factors(length)[0],
        *[r for r in range(3, registers // 2 + 1) if length % r == 0],
    ]
    return min([tuple(sorted((r, *radices(length // r, registers)))) for r in firsts], key=cost)


def plan_fourier(parts: FourierParts, target: CPUTarget, choose: Chooser) -> FourierPlan:
    size, length = real_dtype(parts.value.dtype).itemsize, _padded_length(parts.transform)
    loads = [x for x in find(Op.LOAD, level(parts.value)) if parts.j in x.ranges]
    loads = [x for x in loads if len(x.ranges) == max(len(y.ranges) for y in loads)]
    widest = target.vector_bytes // size

    def is_read_along(axis: Index) -> bool:
        return 2 * sum(_is_dense(x, axis) for x in loads) > len(loads)

    def merit(axis: Index) -> tuple[float, int]:
        """The part of the lanes that it fills, and less if they must be gathered one by one."""
        extent = high(axis.extent)
        reads = is_read_along(parts.j) or is_read_along(axis)
        writes = _is_dense(parts.store, parts.k) or _is_dense(parts.store, axis)
        filled = min(extent / (-(-extent // widest) * widest), 0.9)
        return filled * (1 + reads) * (1 + writes), axis.arg

    across = max(parts.lines, key=merit, default=None)
    lanes = 1 if across is None else min(widest, power_of_two_above(high(across.extent)))
    reads_rows = across is not None and is_read_along(parts.j)
    count, vectors = -(-points(parts.lines) // lanes), 1
    if across is not None and not (reads_rows and _is_dense(parts.store, parts.k)):
        room = target.l2_bytes // 2 // (2 * length * lanes * size)
        limits = COLUMN_BYTES // (2 * size * lanes), room, low(across.extent) // lanes
        vectors = choose("vectors", max(min(*limits, count // FEWEST_TASKS), 1), (1, 2, 4, 8))
        vectors = max(min(vectors, limits[2]), 1)
    registers = choose("registers", target.vector_registers, (16, 32, 64))
    bundles = min(math.ceil(TASK_POINTS / (length * vectors)), -(-count // vectors))
    is_large = 2 * count * lanes * parts.transform.length * 2 * size > target.l2_bytes
    prefetches = choose("prefetch", is_large, (False, True))
    return FourierPlan(
        across, lanes, vectors, bundles, radices(length, registers), reads_rows, prefetches
    )


def _is_dense(access: UOp, axis: Index) -> bool:
    """Whether a vector along a range is a load or two, and a shuffle."""
    return stride(address(access), axis) in ((1,) if access.op is Op.STORE else (1, -1, 2))
