"""Plans for attention's gradient: on tensor cores for halves, and otherwise with FMA."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from llgrad.ir.dtype import FLOAT32
from llgrad.ir.graph import toposort
from llgrad.ir.index import Index, high
from llgrad.ir.ops import Op
from llgrad.ir.uop import UOp
from llgrad.lower.attention_gradient import AttentionGradient, find_attention_gradient
from llgrad.lower.choices import Chooser, by_default
from llgrad.lower.contraction import in_halves
from llgrad.lower.gpu import packing
from llgrad.lower.gpu.attention_gradient import (
    GradientSweep,
    add_single_sweep,
    gradient_sweeps,
    tiled_gradient,
)
from llgrad.lower.gpu.copiers import Factor, as_boxes
from llgrad.lower.gpu.layouts import CHUNK, SWIZZLED_ROW, WARP, PanelShape
from llgrad.lower.gpu.matrix_gradient import MatrixSweep
from llgrad.lower.gpu.multipliers import FRAGMENT, MatrixTiles, RegisterTiles, WarpgroupTiles
from llgrad.lower.gpu.pipeline import consumer_registers
from llgrad.lower.gpu.strips import WARP_BYTES
from llgrad.lower.gpu.tiled_sweep import SweepTiling
from llgrad.lower.kernel import find, points
from llgrad.lower.partials import Phases
from llgrad.opencl.factors import reading
from llgrad.opencl.hopper import LOCAL_BYTES, Hopper
from llgrad.opencl.matrix_attention import MOST_GROUPS, OTHER_REGISTERS, STAGES
from llgrad.opencl.plain import plan_plain
from llgrad.opencl.target import Target
from llgrad.opencl.tensor_cores import TensorCores, has_tensor_cores
from llgrad.opencl.warpgroups import SPARE_BYTES

MOST_SUMS = 128  # of a work-item that uses FMA, with its scores: more would spill
GROUPS_PER_UNIT = 2  # of those that use FMA, which a compute unit has registers for
MOST_SHARES = 8  # of a head's keys. Each needs memory for a gradient of the queries
SHARE_COST = 0.16  # blocks of keys that take as long as clearing and adding that memory
TWO_SWEEPS_COST = 1.25  # times that of a single sweep
MOST_PADDED = 1.5  # times its features: with wider sums, a single sweep is the slower


class SweepBlock(NamedTuple):
    held: int
    passing: int


# In order of preference. Larger blocks read less memory, and need more registers.
WARPGROUP_BLOCKS = [SweepBlock(128, 128), SweepBlock(128, 64), SweepBlock(64, 64)]
WARP_BLOCKS = [SweepBlock(64, 64), SweepBlock(64, 32), SweepBlock(64, 16)]
TILINGS = [
    SweepTiling(RegisterTiles(FLOAT32, 64, 64, 16, 8, 4), depth=64, step=32),
    SweepTiling(RegisterTiles(FLOAT32, 64, 64, 16, 4, 4), depth=64, step=32),
    SweepTiling(RegisterTiles(FLOAT32, 32, 32, 16, 4, 4), depth=16, step=16),
    SweepTiling(RegisterTiles(FLOAT32, 32, 32, 16, 2, 2), depth=32, step=16),
    SweepTiling(RegisterTiles(FLOAT32, 16, 16, 16, 2, 2), depth=32, step=16),
]


def plan_attention_gradient(ast: UOp, target: Target, phases: Phases) -> bool:
    if (parts := find_attention_gradient(ast)) is None:
        return False
    if _plan_on_tensor_cores(parts, target, phases):
        return True
    works = gradient_sweeps(parts)
    if all(isinstance(x.extent, int) for x in (*parts.batch, parts.row, parts.key, parts.depth)):
        plan = _choose_tiling(works[1], target, by_default)
        blocks = -(-high(parts.key.extent) // plan.scores.rows)
        is_padded = plan.sums(parts.depth.extent).columns > MOST_PADDED * high(parts.depth.extent)
        default = 0 if is_padded else _shares(points(parts.batch), blocks, target)
        if shares := phases.choose("shares", default, {0, 1, min(blocks, MOST_SHARES)}):
            rest = add_single_sweep(parts, plan, reading, shares, phases)
            return plan_plain(rest, target, phases)
    for work in works:
        plan = _choose_tiling(work, target, phases.choose)
        phases.phases.append(tiled_gradient(work, plan, reading))
    return True


def _shares(batch: int, blocks: int, target: Target) -> int:
    """How many groups should share each head's blocks of keys in a single sweep, or 0 for two."""
    slots = GROUPS_PER_UNIT * target.compute_units
    times = {0: TWO_SWEEPS_COST * max(batch * blocks / slots, 1)}
    for shares in range(1, min(blocks, MOST_SHARES) + 1):
        waves = -(-batch * shares // slots)
        times[shares] = waves * -(-blocks // shares) * (1 + SHARE_COST * shares / blocks)
    return min(times, key=times.__getitem__)


def _choose_tiling(work: GradientSweep, target: Target, choose: Chooser) -> SweepTiling:
    plans = {_name(plan.scores): plan for plan in _tiled_plans(work, target)}
    default = _roomy(work, {name: plan.scores.rows for name, plan in plans.items()}, target)
    return plans[choose("block", default, plans)]


def _name(tiles: RegisterTiles | MatrixTiles) -> str:
    return f"{tiles.rows}x{tiles.columns}/{tiles.items}"


def _roomy(work: GradientSweep, heights: dict[str, int], target: Target) -> str:
    """The first block that is at least half full, and keeps more than half of the units busy."""
    batch, lines = points(work.sweep.outer), high(work.sweep.held.extent)
    filled = [name for name, rows in heights.items() if rows < 2 * lines]
    roomy = (x for x in filled if 2 * batch * -(-lines // heights[x]) > target.compute_units)
    return next(roomy, min(heights, key=heights.__getitem__))


def _tiled_plans(work: GradientSweep, target: Target) -> Iterator[SweepTiling]:
    """The tilings that fit. The last fits any GPU, with any features that attention takes."""
    depths = [product.features.extent for product in work.products]
    widths = [depths[gradient.product] for gradient in work.gradients]
    for plan in TILINGS:
        tiles, nbytes = plan.scores, sum(plan.areas(depths, widths)) * FLOAT32.itemsize
        sums = sum(x.item_rows * x.item_columns for x in (tiles, tiles, *map(plan.sums, widths)))
        fits = nbytes <= target.local_bytes and tiles.items <= target.max_items
        if fits and (sums <= MOST_SUMS or plan is TILINGS[-1]):
            yield plan


def _plan_on_tensor_cores(parts: AttentionGradient, target: Target, phases: Phases) -> bool:
    """Add the phases on tensor cores, if that is possible.

    The weights and slopes are rounded to halves there, so the results must be halves too.
    """
    halves = in_halves(parts.left, parts.right, parts.incoming, parts.value)
    if not (has_tensor_cores(target) and halves):
        return False
    if any(statement.src[0].dtype != halves[0].dtype for statement in parts.stores):
        return False
    # Try with throwaway phases first, so that a rejected plan leaves no workspace behind.
    _, trial = _packed(parts, halves, Phases(UOp(Op.BLOCK, parts.stores[0].dtype, parts.stores)))
    if not all(_matrix_plans(x, target) for x in _matrix_sweeps(trial, target)):
        return False
    copies, parts = _packed(parts, halves, phases)
    for copy in copies:
        plan_plain(copy, target, phases)
    for work in _matrix_sweeps(parts, target):
        plans = {_name(plan.scores): plan for plan in _matrix_plans(work, target)}
        default = _roomy(work, {name: plan.scores.rows for name, plan in plans.items()}, target)
        plan = plans[phases.choose("block", default, plans)]
        plan = plan._replace(takes_turns=bool(phases.choose("turns", 1, [0])))
        phases.phases.append(plan.phase(phases))
    return True


def _packed(
    parts: AttentionGradient, halves: Sequence[UOp], phases: Phases
) -> tuple[list[UOp], AttentionGradient]:
    """Kernels that copy the computed or misaligned operands, and the parts that read the copies."""
    copies, values = [], []
    sides = (parts.row, parts.key) * 2, (parts.depth, parts.depth, parts.column, parts.column)
    for value, line, features in zip(halves, *sides):
        if line in value.ranges and not _is_copyable(value, line, features):
            copy, value = packing.pack(value, [*parts.batch, line], [features], phases)
            copies.append(copy)
        values.append(value)
    left, right, incoming, value = values
    return copies, parts._replace(left=left, right=right, incoming=incoming, value=value)


def _is_copyable(value: UOp, line: Index, features: Index) -> bool:
    how = reading(value, [line], [features])
    shape = PanelShape(SWIZZLED_ROW, SWIZZLED_ROW, how.along_k, 0)
    is_boxes = as_boxes(Factor(value, (line,), (features,), how), shape) is not None
    return is_boxes or (value.op is Op.LOAD and how.lanes == CHUNK)


def _matrix_sweeps(parts: AttentionGradient, target: Target) -> list[GradientSweep]:
    works = gradient_sweeps(parts)
    return [
        x for work in works for x in ([work] if _matrix_plans(work, target) else work.one_by_one())
    ]


def _matrix_plans(work: GradientSweep, target: Target) -> list[MatrixSweep]:
    """A plan for each block that the registers and the local memory can hold."""
    dtype, plans = work.products[0].held.dtype, []
    for rows, columns in WARPGROUP_BLOCKS if target.has_warpgroups else WARP_BLOCKS:
        sizes = (dtype, rows, columns, FRAGMENT, FRAGMENT, columns)
        tiles, room, groups = MatrixTiles(*sizes, TensorCores()), target.local_bytes, MOST_GROUPS
        if target.has_warpgroups:  # a group fills its compute unit, so it is persistent
            tiles = WarpgroupTiles(*sizes, Hopper())
            room, groups = LOCAL_BYTES, target.compute_units
        plan = MatrixSweep(work, tiles, reading, groups)
        held, passing = (
            {x: by.panel_shape(lines, x.reading.along_k) for by, x in zip(plan.products, side)}
            for side, lines in zip(plan.factors, (rows, columns))
        )
        is_bulk = all(as_boxes(*pair) for panels in (held, passing) for pair in panels.items())
        sums = columns * (1 + _is_elaborate(plan) / 2) + sum(x.columns for x in plan.sums) // 2
        if sums + OTHER_REGISTERS > consumer_registers(tiles.items, is_bulk):
            continue
        by_column = len(plan.by_column) * columns * FLOAT32.itemsize
        room -= SPARE_BYTES + tiles.items // WARP * (WARP_BYTES + by_column)
        stays, passes = (sum(x.length for x in panels.values()) for panels in (held, passing))
        for stages, held_stages in STAGES:
            if (held_stages * stays + stages * passes) * dtype.itemsize <= room:
                plans.append(plan._replace(stages=stages, held_stages=held_stages))
                break
    return plans


def _is_elaborate(plan: MatrixSweep) -> bool:
    """Whether each score has a mask or a random number of its own, which takes registers."""
    sweep, nodes = plan.work.sweep, toposort(*plan.factor_values)
    own = find(Op.LOAD, nodes) + find(Op.XOR, nodes)
    return any({sweep.held, sweep.passing} <= node.ranges for node in own)
