"""Plans for attention on a GPU. With few queries in float32, it is left as separate kernels."""

from llgrad.ir.dtype import FLOAT32, is_half
from llgrad.ir.index import high
from llgrad.ir.uop import UOp
from llgrad.lower.attention import find_attention
from llgrad.lower.backend import AttentionShape
from llgrad.lower.gpu.attention import tiled_attention
from llgrad.lower.gpu.multipliers import RegisterTiles
from llgrad.lower.gpu.tiled_sweep import SweepTiling
from llgrad.lower.kernel import points
from llgrad.lower.partials import Phases
from llgrad.opencl.factors import reading
from llgrad.opencl.matrix_attention import plan_matrix_attention
from llgrad.opencl.subgroups import group_plan
from llgrad.opencl.target import Target
from llgrad.opencl.tensor_cores import has_tensor_cores

FEWEST_QUERIES = 16  # with fewer, most of a block is padding, and the scores are small anyway
FEW_QUERIES = 2048  # in all: they make few groups, so separate kernels share out many keys better
MANY_KEYS = 512
FEWEST_FEATURES = 16  # for which tensor cores repay a block with only a few queries
MOST_FEATURES = 256
MOST_SUMS = 64  # of a work-item: more would need too many registers
LINE_COST = 6  # scores that take as long to compute as one query or key does to copy

# Larger blocks read memory less often. Smaller ones need less padding, and make more groups.
# The last is slow, and only for the fewest queries or a small GPU.
TILINGS = [
    SweepTiling(RegisterTiles(FLOAT32, 64, 64, 8, 4, 8), depth=64, step=32, stays=True),
    SweepTiling(RegisterTiles(FLOAT32, 64, 64, 8, 8, 4), depth=32, step=32),
    SweepTiling(RegisterTiles(FLOAT32, 64, 64, 8, 4, 8), depth=32, step=32),
    SweepTiling(RegisterTiles(FLOAT32, 64, 64, 16, 8, 2), depth=64, step=16),
    SweepTiling(RegisterTiles(FLOAT32, 64, 32, 8, 4, 8), depth=64, step=32, stays=True),
    SweepTiling(RegisterTiles(FLOAT32, 32, 32, 8, 4, 4), depth=64, step=32, stays=True),
    SweepTiling(RegisterTiles(FLOAT32, 16, 32, 8, 4, 2), depth=64, step=16),
]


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
    rows, keys, depth, width = (
        high(axis.extent) for axis in (parts.row, parts.key, parts.depth, parts.column)
    )

    def cost(plan: SweepTiling) -> float:
        tiles = plan.scores
        groups = max(points(parts.batch) * -(-rows // tiles.rows), target.compute_units / 2)
        block = tiles.rows * tiles.columns + LINE_COST * (tiles.rows + tiles.columns)
        return groups * -(-keys // tiles.columns) * block * (depth + plan.sums(width).columns)

    *plans, last = _fitting(depth, width, target)
    plan = min(plans, key=cost) if plans and rows > FEWEST_QUERIES else last
    teams = group_plan(target, plan.scores.items)
    phases.phases.append(tiled_attention(parts, plan, reading, teams))
    return True


def _fitting(depth: int, width: int, target: Target) -> list[SweepTiling]:
    def fits(plan: SweepTiling) -> bool:
        tiles = plan.sums(width)
        exchanged = tiles.items * tiles.item_rows
        nbytes = (sum(plan.areas([depth], [width])) + exchanged) * FLOAT32.itemsize
        has_room = tiles.items <= target.max_items and nbytes <= target.local_bytes
        return has_room and tiles.item_rows * tiles.item_columns <= MOST_SUMS

    return list(filter(fits, TILINGS)) if max(depth, width) <= MOST_FEATURES else []
