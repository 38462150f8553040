"""The plan that suits every kernel: a work-item for each independent point."""

from llgrad.ir.index import ceil_div, high, new_coordinate, nonnegative, product, unravel
from llgrad.ir.ops import Op
from llgrad.ir.uop import UOp
from llgrad.lower.kernel import axes_of, find, level, serial_axes, stores_of
from llgrad.lower.loops.builder import Builder
from llgrad.lower.loops.nest import run_nest
from llgrad.lower.loops.tile import Plan, Tile
from llgrad.lower.partials import Phases
from llgrad.opencl.target import Target

ITEMS = 128  # in a group: enough to fill a compute unit, and few enough to fit any registers
SUM_BLOCK = 256  # additions into one accumulator


def plan_points(ast: UOp, target: Target, phases: Phases) -> bool:
    stores = stores_of(ast)
    scanned = [node.src[1] for node in find(Op.RANGE_SCAN, level(*stores))]
    ordered = [a for a in axes_of(ast) if a in (*serial_axes(ast), *scanned) or a.ranges]
    ordered.sort(key=lambda axis: axis in scanned)
    axes = [axis for axis in axes_of(ast) if axis not in ordered]
    shape = tuple([axis.extent for axis in axes])
    count = product(shape)
    items = min(ITEMS, target.max_items, high(count))
    tasks = ceil_div(count, items)
    number = new_coordinate("task", high(tasks)) * items + new_coordinate("item", items)
    builder = Builder([statement.src[0] for statement in stores])
    plan = Plan(wide_scans=target.has_float64, longest_sum=SUM_BLOCK)
    tile = Tile(builder, plan).fix(dict(zip(axes, unravel(number, shape))))
    builder.when(nonnegative(count - 1 - number), lambda: run_nest(tile, ordered, stores))
    phases.phases.append(builder.phase(tasks, items))
    return True
