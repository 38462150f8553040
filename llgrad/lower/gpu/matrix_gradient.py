"""The loops of one sweep of attention's gradient, on tensor cores.

The held block's two panels stay in local memory, while the other side's pass through a ring. Each
of those is read twice: along its features in a first product, and transposed in a second. Each
warp has whole rows of the scores, so the weights and slopes go from its registers into the second.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from llgrad.ir.dtype import FLOAT32
from llgrad.ir.graph import toposort
from llgrad.ir.index import high, least, nonnegative
from llgrad.ir.ops import Op, Size
from llgrad.ir.uop import UOp
from llgrad.lower.gpu.attention_gradient import GradientSweep, joined, regrouped
from llgrad.lower.gpu.copiers import Factor, PanelSource, Reader
from llgrad.lower.gpu.flat import at_lanes
from llgrad.lower.gpu.layouts import WARP, Panel
from llgrad.lower.gpu.multipliers import FRAGMENT, WARPGROUP, MatrixTiles, registers
from llgrad.lower.gpu.pipeline import Ring, Turns
from llgrad.lower.gpu.strips import Side, Strips, StripTile, in_layout
from llgrad.lower.gpu.sweeps import Rounds, SweepTask
from llgrad.lower.kernel import find
from llgrad.lower.loops.vectors import lane
from llgrad.lower.partials import Phases


class MatrixSweep(NamedTuple):
    """The plan of a sweep, whose operands are halves."""

    work: GradientSweep
    scores: MatrixTiles  # for a held block and a passing one, at any depth
    reader: Reader
    groups: int  # at most
    stages: int = 1  # of passing blocks
    held_stages: int = 1
    takes_turns: bool = True

    @property
    def products(self) -> list[MatrixTiles]:
        depths = [-(-high(x.features.extent) // FRAGMENT) * FRAGMENT for x in self.work.products]
        return [replace(self.scores, depth=depth) for depth in depths]

    @property
    def sums(self) -> list[MatrixTiles]:
        tiles, widths = self.scores, [self.products[x.product].depth for x in self.work.gradients]
        return [replace(tiles, columns=x, warp_columns=x, depth=tiles.columns) for x in widths]

    @property
    def factors(self) -> tuple[list[Factor], list[Factor]]:
        """Each product's held operand, and each one's passing operand."""
        sweep, products = self.work.sweep, self.work.products
        held = [(x.held, (sweep.held,), (x.features,)) for x in products]
        passing = [(x.passing, (sweep.passing,), (x.features,)) for x in products]
        first, second = ([Factor(*x, self.reader(*x)) for x in side] for side in (held, passing))
        return first, second

    @property
    def by_column(self) -> list[UOp]:
        """Loads that are the same down each column, such as a passing query's statistics."""
        sweep, loads = self.work.sweep, find(Op.LOAD, toposort(*self.factor_values))
        loads = [x for x in loads if x.dtype == FLOAT32 and sweep.held not in x.ranges]
        return [x for x in loads if sweep.passing in x.ranges]

    @property
    def factor_values(self) -> list[UOp]:
        return [gradient.factor for gradient in self.work.gradients]

    def phase(self, phases: Phases) -> UOp:
        group = _MatrixSweepGroup(self, phases)
        return group.rounds.phase(group.rounds.task, self.stages, group.produce, group.consume)


class _MatrixSweepGroup:
    def __init__(self, plan: MatrixSweep, phases: Phases) -> None:
        self.plan, self.work, self.tiles = plan, plan.work, plan.scores
        tiles = plan.scores
        self.rounds = Rounds(self.work.sweep, tiles, plan.groups, 0, phases)
        self.pipeline = pipeline = self.rounds.pipeline
        self.builder, self.item = pipeline.builder, pipeline.item % tiles.items

        def ring(factors: Sequence[Factor], lines: int, stages: int) -> Ring:
            copiers = [pipeline.copier(by, x, lines) for by, x in zip(plan.products, factors)]
            return Ring(pipeline, copiers, stages)

        held, passing = plan.factors
        self.held = ring(held, tiles.rows, plan.held_stages)
        self.passing = ring(passing, tiles.columns, plan.stages)
        self.turns = Turns(pipeline, tiles.items // WARPGROUP if plan.takes_turns else 1)
        self.columns = _ColumnValues(self, plan.by_column)
        self.strips: list[Strips] = []
        for (_, _, total, store), by in zip(self.work.gradients, plan.sums):
            area = self.strips[0].area if self.strips else None
            self.strips.append(Strips(self.builder, by, tiles.items, [store], total, area))
        nodes, scores = toposort(*plan.factor_values), self.work.products[0].node
        (self.power,) = [x for x in find(Op.EXP, nodes) if scores in toposort(x)]

    def tile(self, task: SweepTask, block: Size) -> StripTile:
        start = task.first + block * self.tiles.columns
        columns = Side.of((self.work.sweep.passing,), start, self.tiles.columns)
        return StripTile(task.fixed, task.rows, columns)

    def produce(self, number: Size, task: SweepTask, first: Size) -> None:
        pairs = zip(self.work.products, self.plan.products)
        past_k = [product.features.extent != by.depth for product, by in pairs]

        def windows(side: Side) -> list[PanelSource]:
            return [PanelSource(task.fixed, side.start, 0, side.overhangs, x) for x in past_k]

        def fill(block: Size, _: list[UOp]) -> None:
            self.passing.fill(first + block, windows(self.tile(task, block).columns))

        self.held.fill(number, windows(task.rows))
        self.builder.loop(0, task.blocks, 1, fill)

    def consume(self, number: Size, task: SweepTask, first: Size) -> None:
        builder, item, plan, turns = self.builder, self.item, self.plan, self.turns
        state = [self.columns.fetch(self.tile(task, 0)), *[by.zeros() for by in plan.sums]]
        held = self.held.take(number)

        def advance(block: Size, carried: list[UOp]) -> list[UOp]:
            fetched, *sums = regrouped(carried, state)
            turn = (first + block) * turns.teams + item // WARPGROUP % turns.teams
            passing = self.passing.take(first + block)
            turns.wait(turn)
            operands = zip(plan.products, held, passing)
            products = [by.multiply(builder, item, left, right, []) for by, left, right in operands]
            turns.end(turn)
            self.columns.store(fetched)
            factors = self._factors(self.tile(task, block), products)
            fetched = self.columns.fetch(self.tile(task, block + 1))
            rights = [_transposed(passing[x.product]) for x in self.work.gradients]
            sums = [
                by.multiply(builder, item, left, right, total)
                for by, left, right, total in zip(plan.sums, factors, rights, sums)
            ]
            sums = [by.finish(builder, total) for by, total in zip(plan.sums, sums)]
            self.passing.release(first + block)
            return joined([fetched, *sums])

        _, *sums = regrouped(builder.loop(0, task.blocks, 1, advance, joined(state)), state)
        self.tiles.instructions.synchronize_warp(builder)  # there may have been no block
        self.held.release(number)
        for gradient, strips, total in zip(self.work.gradients, self.strips, sums):
            features = self.work.products[gradient.product].features
            columns = Side((features,), 0, features.extent != strips.tiles.columns)
            strips.write(self.pipeline.item, total, StripTile(task.fixed, task.rows, columns))

    def _factors(self, tile: StripTile, products: Sequence[list[UOp]]) -> list[list[UOp]]:
        """Each second product's left factor. The exponentials overlap the weights' gradients."""
        builder, tiles, (scores, slopes) = self.builder, self.tiles, self.work.products

        def evaluate(roots: Sequence[UOp], given: Mapping[UOp, list[UOp]]) -> list[list[UOp]]:
            needed = toposort(*roots, sources=lambda x: () if x in given else x.src)
            return in_layout(roots, {**given, **self.columns.read(needed)}, tiles, self.item, tile)

        found = registers(tiles.finish(builder, products[0], pending=1))
        (exponents,) = evaluate(self.power.src, {scores.node: found})
        powers = [tiles.instructions.exp2(builder, x * math.log2(math.e)) for x in exponents]
        given = {self.power: powers, slopes.node: registers(tiles.finish(builder, products[1]))}
        mask = partial(self.work.sweep.masked, hidden=0, tiles=tiles, item=self.item, tile=tile)
        return [tiles.pack(builder, mask(x)) for x in evaluate(self.plan.factor_values, given)]


def _transposed(panel: Panel) -> Panel:
    """The same panel, with its lines and its k swapped."""
    lines, depth, along_k, _ = shape = panel.shape
    return panel._replace(shape=shape._replace(lines=depth, depth=lines, along_k=not along_k))


class _ColumnValues:
    """Values that depend only on the column, which each warp prefetches into local memory.

    An item has a quarter of the columns, which is too many to hold in its registers.
    """

    def __init__(self, group: _MatrixSweepGroup, loads: Sequence[UOp]) -> None:
        self.builder, self.tiles, self.item = group.builder, group.tiles, group.item
        self.loads, columns = loads, self.tiles.columns
        length = self.tiles.items // WARP * columns
        self.areas = [self.builder.scratch(FLOAT32, length, shared=True) for _ in loads]
        self.start = self.item // WARP * columns
        self.own = [at + self.item % WARP for at in range(0, columns, WARP)]

    def fetch(self, tile: StripTile) -> list[UOp]:
        """Start this item's share of the loads. The tile may lie past the last column."""
        (axis,), start = tile.columns.axes, tile.columns.start
        places = [{**tile.fixed, axis: least(start + x, axis.extent - 1)} for x in self.own]
        values = [at_lanes([load], [place])[load][0] for load in self.loads for place in places]
        for value in values:
            self.builder.require(value)
        return values

    def store(self, fetched: Sequence[UOp]) -> None:
        builder, synchronize = self.builder, self.tiles.instructions.synchronize_warp
        if fetched:
            synchronize(builder)
            slots = [(area, column) for area in self.areas for column in self.own]
            for (area, column), value in zip(slots, fetched):
                exists = nonnegative(self.tiles.columns - 1 - column)
                builder.store(area, self.start + column, value, 1, exists)
            synchronize(builder)

    def read(self, needed: Sequence[UOp]) -> dict[UOp, list[UOp]]:
        """For each of the loads that is `needed`, its value in each register."""
        areas = {load: area for load, area in zip(self.loads, self.areas) if load in needed}
        offsets = [across for _, across in self.tiles.layout.offsets()]
        start = self.start + self.tiles.layout.corner(self.item)[1]
        pairs = {
            (load, across): self.builder.load(area, start + across, 2)
            for across in sorted(set(offsets))[::2]
            for load, area in areas.items()
        }
        return {load: [lane(pairs[load, x - x % 2], x % 2) for x in offsets] for load in areas}
