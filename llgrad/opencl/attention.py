"""Plans for attention on a GPU."""

from llgrad.ir.dtype import FLOAT32
from llgrad.ir.index import high
from llgrad.ir.uop import UOp
from llgrad.lower.attention import find_attention
from llgrad.lower.attention_tiled import Blocking, tiled_attention
from llgrad.lower.chaining import AttentionShape
from llgrad.lower.partials import Phases
from llgrad.opencl.target import Target

FEWEST_QUERIES = 16  # with fewer, most of a block is padding, and the scores are small anyway

# The best first. Later ones need less local memory.
BLOCKINGS = [
    Blocking(down=16, across=8, vectors=1, keys=4, unroll=8, prefetch=True),
    Blocking(down=8, across=8, vectors=1, keys=4, unroll=8, prefetch=True),
]


def is_worthwhile(shape: AttentionShape, target: Target) -> bool:
    plans = _fitting(shape.depth, shape.width, target)
    return bool(plans) and shape.dtype == FLOAT32 and shape.queries >= FEWEST_QUERIES


def plan_attention(ast: UOp, target: Target, phases: Phases) -> bool:
    if (parts := find_attention(ast)) is None:
        return False
    plans = _fitting(high(parts.depth.extent), high(parts.column.extent), target)
    phases.phases.append(tiled_attention(parts, plans[0]))
    return True


def _fitting(depth: int, width: int, target: Target) -> list[Blocking]:
    room = target.local_bytes // FLOAT32.itemsize
    return [
        x for x in BLOCKINGS if x.items <= target.max_items and sum(x.areas(depth, width)) <= room
    ]
