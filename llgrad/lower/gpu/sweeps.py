"""How attention and its gradient traverse the matrix of scores.

A task holds a block of one side, queries or keys, and iterates over the blocks of the other side
that a mask of positions leaves visible. Only the blocks on the edge of that mask are tested.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from llgrad.ir.dtype import FLOAT32, INT32, INT64
from llgrad.ir.graph import substitute, toposort
from llgrad.ir.index import (
    Index,
    as_index,
    as_value,
    ceil_div,
    clamp,
    greatest,
    high,
    least,
    nonnegative,
    plain,
    product,
    stride,
    total,
    unravel,
)
from llgrad.ir.ops import Op, Size
from llgrad.ir.uop import FALSE, TRUE, UOp, both, const
from llgrad.lower.attention import visible_range
from llgrad.lower.gpu.flat import Place
from llgrad.lower.gpu.multipliers import MatrixTiles, PanelMultiplier, registers
from llgrad.lower.gpu.pipeline import Pipeline
from llgrad.lower.gpu.strips import Side, StripTile
from llgrad.lower.kernel import find
from llgrad.lower.loops.vectors import stack
from llgrad.lower.partials import Phases
from llgrad.lower.ranges import replace_ranges


def index_at(index: Size, point: Place) -> Size:
    return plain(substitute(as_index(index), {x: as_index(at) for x, at in point.items()}))


def from_both_ends(position: Size, blocks: Size) -> Size:
    """The last block, the first, and so on. Under a causal mask, each pair is as much work."""
    last = blocks - 1
    return greatest(last - position // 2 + position % 2 * (position // 2 * 2 - last), 0)


class SweepTask(NamedTuple):
    """The work of one task: a held block, and the range of blocks that pass it."""

    fixed: Place
    rows: Side
    first: Size  # where the first of those starts
    blocks: Size


class ScoreSweep(NamedTuple):
    """A traversal of the scores, in tiles with rows along `held` and columns along `passing`.

    There is one for each point of `outer`.
    """

    outer: Sequence[Index]
    held: Index
    passing: Index
    margins: list[Size]  # scores are masked where one is negative; their strides are constant

    @staticmethod
    def of(
        outer: Sequence[Index], held: Index, passing: Index, margins: Iterable[Size]
    ) -> "ScoreSweep":
        even = [x for x in margins if all(isinstance(stride(x, a), int) for a in (held, passing))]
        return ScoreSweep(outer, held, passing, even)

    def unmasked(self, value: UOp) -> UOp:
        """What a value is where no margin is negative."""
        known = {nonnegative(x): TRUE for x in self.margins}
        known |= {nonnegative(-1 - x): FALSE for x in self.margins}
        known = {x: known[x] for x in find(Op.NONNEGATIVE, toposort(value)) if x in known}
        return replace_ranges(substitute(value, known), {})

    def task(
        self, outer: Sequence[Size], block: Size, tiles: PanelMultiplier, fewest: int
    ) -> SweepTask:
        """The task for one held block. It has at least `fewest` blocks, even if all are masked."""
        fixed = dict(zip(self.outer, outer))
        rows = Side.of((self.held,), block * tiles.rows, tiles.rows)
        last_row = least(rows.start + tiles.rows, self.held.extent) - 1
        ends = visible_range(self.margins, self.held, self.passing, rows.start, last_row)
        start, stop = (index_at(x, fixed) for x in ends)
        first = start // tiles.columns
        blocks = greatest(ceil_div(stop, tiles.columns) - first, fewest)
        return SweepTask(fixed, rows, first * tiles.columns, blocks)

    def masked(
        self, values: list[UOp], hidden: float, tiles: PanelMultiplier, item: Size, tile: StripTile
    ) -> list[UOp]:
        """An item's registers, with `hidden` under the mask and past the last column."""
        held, passing = self.held, self.passing
        row, column = tiles.layout.corner(item)
        point = {**tile.fixed, held: tile.rows.start, passing: tile.columns.start}
        is_inside, visible = TRUE, [TRUE] * len(values)
        for margin in self.margins + [passing.extent - 1 - passing] * tile.columns.overhangs:
            down, across = (stride(margin, axis) or 0 for axis in (held, passing))
            corner = index_at(margin, point)
            worst = least(down, 0) * (tiles.rows - 1) + least(across, 0) * (tiles.columns - 1)
            is_inside = both(is_inside, nonnegative(corner + worst))
            own = corner + row * down + column * across
            shifts = [a * down + b * across for a, b in tiles.layout.offsets()]
            visible = [both(x, nonnegative(own + shift)) for x, shift in zip(visible, shifts)]
        if is_inside is TRUE:
            return values
        masked = stack([x.where(value, hidden) for x, value in zip(visible, values)])
        return registers([UOp(Op.RARE, FLOAT32, (~is_inside, masked, stack(values)))])


# Takes a task's number within its group, the task, and the step of a ring at which it starts.
Visit = Callable[[Size, SweepTask, Size], None]


class Rounds:
    """Shares out a sweep's tasks among at most `groups` persistent work-groups."""

    def __init__(
        self, sweep: ScoreSweep, tiles: MatrixTiles, groups: int, fewest: int, phases: Phases
    ) -> None:
        self.sweep, self.tiles, self.fewest = sweep, tiles, fewest
        self.shape = (*[x.extent for x in sweep.outer], ceil_div(sweep.held.extent, tiles.rows))
        tasks = product(self.shape)
        self.run = 2 if sweep.margins and high(tasks) > groups else 1
        groups = min(groups, -(-high(tasks) // self.run))
        self.pipeline = Pipeline(tiles, tiles.items, groups, phases)
        self.count = total(
            ceil_div(tasks - self.pipeline.group * self.run - at, groups * self.run)
            for at in range(self.run)
        )

    def task(self, number: Size) -> SweepTask:
        pipeline, run = self.pipeline, self.run
        position = (number // run * pipeline.groups + pipeline.group) * run + number % run
        *outer, block = unravel(position, self.shape)
        if run == 2:
            block = from_both_ends(block, self.shape[-1])
        return self.sweep.task(outer, block, self.tiles, self.fewest)

    def phase(
        self, task_at: Callable[[Size], SweepTask], stages: int, produce: Visit, consume: Visit
    ) -> UOp:
        """Build the phase.

        A ring of `stages` keeps counting its steps from one task to the next.
        """

        def each_task(visit: Visit) -> None:
            def body(number: Size, carried: list[UOp]) -> list[UOp]:
                task, first = task_at(number), clamp(carried[0].cast(INT64), 2 * stages)
                visit(number, task, first)
                return [as_value((first + task.blocks) % (2 * stages)).cast(INT32)]

            self.pipeline.builder.loop(0, self.count, 1, body, [const(0, INT32)])

        return self.pipeline.phase(
            functools.partial(each_task, produce), functools.partial(each_task, consume)
        )
