"""Plans for attention on a GPU. With few queries in float32, it is left as separate kernels."""

from llgrad.ir.dtype import FLOAT32, is_half
from llgrad.ir.index import high
from llgrad.ir.uop import UOp
from llgrad.lower.attention import find_attention
from llgrad.lower.backend import AttentionShape
from llgrad.lower.gpu.attention import Blocking, tiled_attention
from llgrad.lower.kernel import points
from llgrad.lower.partials import Phases
from llgrad.opencl.matrix_attention import plan_matrix_attention
from llgrad.opencl.target import Target
from llgrad.opencl.tensor_cores import has_tensor_cores

FEWEST_QUERIES = 16  # with fewer, most of a block is padding, and the scores are small anyway
FEW_QUERIES = 2048  # in all: they make few groups, so separate kernels share out many keys better
MANY_KEYS = 512
FEWEST_FEATURES = 16  # for which tensor cores repay a block with only a few queries
ENOUGH_GROUPS = 512  # with fewer, smaller blocks keep more of a GPU busy
MOST_COLUMNS = 16  # for each work-item: more would need too many registers

# Larger blocks read local memory less often. Smaller ones fit more features, and make more groups.
BLOCKINGS = (
    Blocking(down=16, across=4, vectors=1, keys=8, unroll=8),
    Blocking(down=16, across=8, vectors=1, keys=4, unroll=16),
    Blocking(down=8, across=8, vectors=1, keys=4, unroll=8),
    Blocking(down=4, across=16, vectors=1, keys=1, unroll=8),
)


def is_worthwhile(shape: AttentionShape, target: Target) -> bool:
    if shape.in_halves and target.has_warpgroups and _fitting(shape.depth, shape.width, target):
        return min(shape.depth, shape.width) >= FEWEST_FEATURES or shape.queries >= FEWEST_QUERIES
    if shape.batch * shape.queries < FEW_QUERIES and shape.keys > MANY_KEYS:
        return False
    plans = _fitting(shape.depth, shape.width, target)
    return bool(plans) and shape.dtype == FLOAT32 and shape.queries >= FEWEST_QUERIES


def is_worth_training(shape: AttentionShape, target: Target) -> bool:
    """Whether to fuse attention that needs a gradient.

    Without tensor cores, weights that are no larger than the operands are better stored.
    """
    if is_half(shape.dtype):
        shape = shape._replace(dtype=FLOAT32, in_halves=True)
    is_long = shape.keys > max(shape.depth, shape.width)
    pays = is_long or (shape.in_halves and has_tensor_cores(target))
    return pays and shape.queries >= FEWEST_QUERIES and is_worthwhile(shape, target)


def plan_attention(ast: UOp, target: Target, phases: Phases) -> bool:
    if (parts := find_attention(ast)) is None:
        return False
    if plan_matrix_attention(parts, target, phases):
        return True
    plans = _fitting(high(parts.depth.extent), high(parts.column.extent), target)
    rows = high(parts.row.extent)
    smaller = [plan for plan in plans if plan.block_rows < plans[0].block_rows]
    few = points(parts.batch) * -(-rows // plans[0].block_rows) < ENOUGH_GROUPS
    wasteful = 2 * rows <= plans[0].block_rows
    phases.phases.append(
        tiled_attention(parts, smaller[0] if smaller and (few or wasteful) else plans[0])
    )
    return True


def _fitting(depth: int, width: int, target: Target) -> list[Blocking]:
    return [
        plan
        for plan in BLOCKINGS
        if plan.items <= target.max_items
        and width <= MOST_COLUMNS * plan.across
        and sum(plan.areas(depth, width)) * FLOAT32.itemsize <= target.local_bytes
    ]
