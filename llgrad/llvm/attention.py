"""Plans for attention on a CPU."""

from functools import partial

from llgrad.ir.dtype import is_half
from llgrad.ir.index import high
from llgrad.ir.uop import UOp
from llgrad.llvm.nests import plan_copy
from llgrad.llvm.target import Target
from llgrad.lower.attention import Attention
from llgrad.lower.choices import Chooser, around
from llgrad.lower.cpu.attention import Strips, cached_attention
from llgrad.lower.fusion.chaining import AttentionShape

ROWS = 4  # of a register tile: it divides the usual numbers of features
KEY_BLOCK = 96  # longer scales the sums less often, but pushes the scores out of the L1 cache
UNROLL = 4
FEW_QUERIES = 256  # in all: they make few tasks, so separate kernels share out many keys better
MANY_KEYS = 4096


def is_worthwhile(shape: AttentionShape, target: Target) -> bool:
    """Whether there are queries enough to fill most of a vector, and to share among threads."""
    lanes = target.vector_bytes // shape.dtype.itemsize
    is_serial = shape.batch * shape.queries < FEW_QUERIES and shape.keys > MANY_KEYS
    return not is_half(shape.dtype) and 2 * shape.queries > lanes and not is_serial


def attention_phase(parts: Attention, target: Target, choose: Chooser) -> UOp:
    lanes = target.vector_bytes // parts.result.dtype.itemsize
    most = target.vector_registers // 2 // ROWS  # the sums take half
    across = -(-high(parts.row.extent) // lanes)
    vectors = -(-across // -(-across // most))  # as few strips as can be, and even ones
    vectors = choose("vectors", vectors, range(1, min(most, across) + 1))
    block = choose("key_block", KEY_BLOCK, around(KEY_BLOCK, ROWS))
    strips = Strips(lanes, vectors, ROWS, block, choose("unroll", UNROLL, (1, 2, 8)))
    return cached_attention(parts, strips, partial(plan_copy, target=target))
