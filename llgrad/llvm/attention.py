"""Plans for attention on a CPU."""

from functools import partial

from llgrad.ir.dtype import DType, is_half
from llgrad.ir.index import high
from llgrad.ir.uop import UOp
from llgrad.llvm.nests import plan_copy
from llgrad.llvm.target import CPUTarget
from llgrad.lower.attention import Attention
from llgrad.lower.attention_gradient import AttentionGradient
from llgrad.lower.backend import AttentionShape
from llgrad.lower.choices import Chooser, around
from llgrad.lower.cpu.attention import strip_attention
from llgrad.lower.cpu.attention_gradient import add_attention_gradient
from llgrad.lower.cpu.strips import StripPlan
from llgrad.lower.kernel import points
from llgrad.lower.partials import Phases

ROWS = 4  # of a register tile: it divides the usual numbers of features
TALL_ROWS = 6  # in the forward pass, where the registers allow: more sums hide more latency
KEY_BLOCK = 96  # longer scales the sums less often, but pushes the scores out of the L1 cache
UNROLL, PAIRED_UNROLL = 4, 2  # where loads are paired, more would spill the sums
FEW_QUERIES = 256  # in all: they make few tasks, so separate kernels share out many keys better
MANY_KEYS = 4096
GRADIENT_BLOCK = 48  # keys: both their weights and their slopes are held
GRADIENT_STRIP = 32  # queries: more add to the keys' sums less often, but skip less under a mask
GRADIENT_TASKS = 16  # with fewer heads, each is shared out, at the cost of further sums in memory


def is_worthwhile(shape: AttentionShape, target: CPUTarget) -> bool:
    """Whether there are queries enough to fill most of a vector, and to share among threads."""
    lanes = target.vector_bytes // shape.dtype.itemsize
    is_serial = shape.batch * shape.queries < FEW_QUERIES and shape.keys > MANY_KEYS
    return not is_half(shape.dtype) and 2 * shape.queries > lanes and not is_serial


def is_worth_training(shape: AttentionShape, target: CPUTarget) -> bool:
    """Weights that are no larger than the operands cost less to store than to compute again."""
    return shape.keys > max(shape.depth, shape.width) and is_worthwhile(shape, target)


def attention_phase(parts: Attention, target: CPUTarget, choose: Chooser) -> UOp:
    strips = _strips(high(parts.row.extent), parts.result.dtype, KEY_BLOCK, target, choose)
    rows = choose("key_rows", ROWS if target.has_paired_loads else TALL_ROWS, (ROWS,))
    return strip_attention(parts, strips._replace(rows=rows), partial(plan_copy, target=target))


def attention_gradient_phase(
    parts: AttentionGradient, target: CPUTarget, phases: Phases
) -> list[UOp]:
    """Add the main phase. Gives the kernels that must follow it."""
    queries, choose = high(parts.row.extent), phases.choose
    strips = _strips(queries, parts.weight.dtype, GRADIENT_BLOCK, target, choose)
    tiles = max(min(GRADIENT_STRIP, queries // 8) // strips.pitch, 1)
    strips = strips._replace(tiles=choose("tiles", tiles, (1, 2, 4)))
    most = max(queries // (2 * strips.pitch), 1)
    shares = min(-(-GRADIENT_TASKS // points(parts.batch)), most)
    shares = choose("shares", shares, around(shares, most=most))
    return add_attention_gradient(parts, strips, shares, partial(plan_copy, target=target), phases)


def _strips(
    queries: int, dtype: DType, block: int, target: CPUTarget, choose: Chooser
) -> StripPlan:
    lanes = target.vector_bytes // dtype.itemsize
    most = target.vector_registers // 2 // ROWS  # the sums take half
    across = -(-queries // lanes)
    vectors = -(-across // -(-across // most))  # as few strips as can be, and even ones
    vectors = choose("vectors", vectors, range(1, min(most, across) + 1))
    block = choose("key_block", block, around(block, ROWS))
    unroll = PAIRED_UNROLL if target.has_paired_loads else UNROLL
    return StripPlan(lanes, vectors, ROWS, block, choose("unroll", unroll, (1, 2, 2 * unroll)))
