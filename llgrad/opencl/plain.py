"""Plans for maps and reductions. Other strategies use these for their simpler phases."""

from llgrad.ir.graph import toposort
from llgrad.ir.index import ceil_div, high, new_coordinate, nonnegative
from llgrad.ir.ops import Op
from llgrad.ir.uop import UOp
from llgrad.lower.gpu.group import GroupTile, count_vectors, write_together
from llgrad.lower.kernel import axes_of, find, points, serial_axes, stores_of
from llgrad.lower.loops.builder import Builder
from llgrad.lower.partials import Phases, precompute, split_fold, splittable
from llgrad.opencl.layout import HELD, SHORT_ROW, WorkLayout
from llgrad.opencl.points import SUM_BLOCK, plan_points
from llgrad.opencl.subgroups import group_plan
from llgrad.opencl.target import Target
from llgrad.opencl.transposes import plan_transpose

BLOCK_MULTIPLE = 64  # points: each block of a long reduction starts on a cache line


def plan_plain(ast: UOp, target: Target, phases: Phases) -> bool:
    """Add the phases of any kernel that doesn't sort."""
    is_ordered = serial_axes(ast) or find(Op.RANGE_SCAN, toposort(ast))
    if is_ordered or any(axis.ranges for axis in axes_of(ast)):
        return plan_points(ast, target, phases)
    if not plan_transpose(ast, target, phases):
        _add_phases(ast, target, phases)
    return True


def _add_phases(ast: UOp, target: Target, phases: Phases) -> None:
    layout = WorkLayout(ast, target)
    # A long reduction within a row would be left to single work-items, so it gets rows of its own.
    stored = {source for statement in stores_of(ast) for source in statement.src}
    for node in [node for node in layout.serial_folds if node not in stored]:
        axes = sorted(node.ranges, key=lambda axis: axis.arg)
        if points(axes_of(node)) > HELD and not any(axis.ranges for axis in axes):
            for part in precompute(ast, node, axes, phases):
                _add_phases(part, target, phases)
            return
    blocks = layout.blocks()
    for node in splittable(ast) if blocks > 1 else ():
        if points(axes_of(node)) == layout.length and not any(a.ranges for a in axes_of(node)):
            size = -(-layout.length // blocks) + BLOCK_MULTIPLE
            first, second = split_fold(ast, node, size, phases, multiple=BLOCK_MULTIPLE)
            phases.phases.append(_phase(first, WorkLayout(first, target, phases.choose)))
            return _add_phases(second, target, phases)
    phases.phases.append(_phase(ast, WorkLayout(ast, target, phases.choose)))


def _phase(ast: UOp, layout: WorkLayout) -> UOp:
    stores, rows, rest = stores_of(ast), layout.rows, layout.rest
    plan = group_plan(layout.target, layout.items)
    plan.longest_sum = SUM_BLOCK
    for node in layout.folds:
        axes = layout.in_memory_order(axes_of(node))
        # One work-item is better off with nested loops, which need no division.
        if layout.team.size > 1 or len(axes) == 1 or points(axes) <= SHORT_ROW:
            plan.spreads[node] = (axes, layout.spread(axes))
    builder = Builder([statement.src[0] for statement in stores])
    spread = layout.row_spread
    tasks = ceil_div(count_vectors(rows, spread.lanes), spread.vectors)
    start = new_coordinate("task", high(tasks)) * spread.vectors
    tiles = GroupTile(builder, plan).step(rows, spread, start)
    for row in tiles if len(tiles) > 1 else ():  # these rows are short: each pass is one step
        for node, along in plan.spreads.items():
            for part in row.step(*along, 0):
                part.fetch(node.src[:1])
    for row in tiles:
        row.hoist(stores, rest)
    if rest:
        for row in tiles:
            row.share(rest, layout.spread(rest), lambda parts, _: write_together(parts, stores))
    else:
        is_first = nonnegative(-plan.member(layout.team))
        builder.when(is_first, lambda: write_together(tiles, stores))
    return builder.phase(tasks, layout.items)
