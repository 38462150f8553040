"""The plain loop nest: a kernel's ranges one inside another, with a tile in the middle."""

from collections.abc import Sequence

from llgrad.ir.index import Index, high, inside, new_coordinate, product, unravel
from llgrad.ir.ops import Op, Size
from llgrad.ir.uop import TRUE, UOp, identity
from llgrad.lower.kernel import WIDER, find, level, stores_of
from llgrad.lower.loops.builder import Builder
from llgrad.lower.loops.tile import Plan, Stepping, Tile
from llgrad.lower.loops.vectors import splat


def start_phase(ast: UOp, task_axes: Sequence[Index], plan: Plan) -> tuple[Tile, Size]:
    """Begin a phase with a task for each point of `task_axes`.

    Returns a tile at the running task's point, and the number of tasks.
    """
    shape = tuple([axis.extent for axis in task_axes])
    tasks = product(shape)
    tile = Tile(Builder([statement.src[0] for statement in stores_of(ast)]), plan)
    position = unravel(new_coordinate("task", high(tasks)), shape)
    return tile.fix(dict(zip(task_axes, position))), tasks


def starts_group(tasks: Size, size: Size) -> UOp:
    """Whether scratch holds nothing from the running task's group of `size` consecutive tasks."""
    if size == 1:
        return TRUE
    first = new_coordinate("task", high(tasks)) // size * size
    return ~inside(new_coordinate("previous_end", high(tasks) + 1) - 1 - first, size)


def run_nest(tile: Tile, order: Sequence[Index], stores: Sequence[UOp]) -> None:
    """Run stores at every point of some ranges. A scan's own range must come last."""
    steps = tile.plan.steps
    if prefixes := find(Op.RANGE_SCAN, level(*stores)):
        tile.nest(order[:-1], steps, stores, lambda t, _: _scan(t, prefixes[0], order[-1], stores))
    else:
        tile.nest(order, steps, stores, lambda inner, _: _write(inner, stores))


def _write(tile: Tile, stores: Sequence[UOp]) -> None:
    tile.prefetch(None)
    tile.write(stores)


def _scan(tile: Tile, prefix: UOp, axis: Index, stores: Sequence[UOp]) -> None:
    value, combine = prefix.src[0], prefix.arg
    # A running sum can't be blocked, so it keeps more bits instead.
    is_wide = tile.plan.wide_scans and combine is Op.ADD
    dtype = WIDER.get(value.dtype, value.dtype) if is_wide else value.dtype
    others = [other for other in tile.positions if other is not axis and other in prefix.ranges]
    lines = list(tile.points(others))
    lanes = max([tile.positions[other][0].lanes for other in others], default=1)

    def advance(inner: Tile, totals: list[UOp]) -> list[UOp]:
        inner.evaluate(value)
        values = [inner.value(value, line | {axis: 0}).cast(dtype) for line in lines]
        totals = [total.apply(combine, new) for total, new in zip(totals, values)]
        results = [total.cast(value.dtype) for total in totals]
        inner.define(prefix, lambda point: results[lines.index({a: point[a] for a in others})])
        inner.write(stores)
        return totals

    tile.sweep(axis, Stepping(), advance, [splat(identity(combine, dtype), lanes)] * len(lines))
