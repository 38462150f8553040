"""The loops of a contraction of halves, in persistent work-groups that each compute many tiles.

A group's producers keep a ring of panels full, whichever tile those belong to. Its consumers are
one team, or two that take tiles in turn: then one multiplies while the other runs its epilogue.
"""

from typing import NamedTuple

from llgrad.ir.index import ceil_div, high, nonnegative, product, unravel
from llgrad.ir.ops import Size
from llgrad.ir.uop import UOp
from llgrad.lower.contraction import Contraction
from llgrad.lower.gpu.copiers import Factor, PanelSource, Reading
from llgrad.lower.gpu.flat import count
from llgrad.lower.gpu.multipliers import MatrixTiles
from llgrad.lower.gpu.pipeline import Pipeline, Ring, Turns
from llgrad.lower.gpu.strips import Side, Strips, StripTile
from llgrad.lower.indexing import only_ranges
from llgrad.lower.kernel import stores_of
from llgrad.lower.loops.access import is_aligned
from llgrad.lower.partials import Phases

BANDS = range(16, 5, -1)  # tiles side by side: those that run together should be near a square


class Persistence(NamedTuple):
    """The plan of a contraction in persistent work-groups."""

    multiplier: MatrixTiles  # for one team
    left: Reading
    right: Reading
    teams: int
    stages: int
    groups: int  # at most
    span: int = 0  # panels along k for one tile, or 0 for all of them

    def phase(self, ast: UOp, parts: Contraction, split: Size, phases: Phases) -> UOp:
        return _Persistent(ast, parts, self, split, phases).phase()


class _Persistent:
    def __init__(
        self, ast: UOp, parts: Contraction, plan: Persistence, split: Size, phases: Phases
    ) -> None:
        self.parts, self.plan, self.split = parts, plan, only_ranges([split])
        self.multiplier = tiles = plan.multiplier
        self.steps = plan.span if self.split else ceil_div(count(parts.k), tiles.depth)

        down = ceil_div(count(parts.m), tiles.rows)
        across = ceil_div(count(parts.n), tiles.columns)
        self.order = 1 if high(across) <= high(down) else -1
        longer, shorter = (down, across)[:: self.order]
        self.band = next((x for x in BANDS if is_aligned(shorter, x, {})), shorter)
        self.outer = [*self.split, *parts.batch]
        self.shape = (*[x.extent for x in self.outer], shorter // self.band, longer, self.band)

        groups, consumers = min(plan.groups, high(product(self.shape))), plan.teams * tiles.items
        self.pipeline = pipeline = Pipeline(tiles, consumers, groups, phases)
        self.count = ceil_div(product(self.shape) - pipeline.group, groups)  # of this group's tiles
        left = Factor(parts.left, parts.m, parts.k, plan.left)
        right = Factor(parts.right, parts.n, parts.k, plan.right)
        copiers = [pipeline.copier(tiles, *x) for x in ((left, tiles.rows), (right, tiles.columns))]
        self.ring, self.turns = Ring(pipeline, copiers, plan.stages), Turns(pipeline, plan.teams)
        self.strips = Strips(pipeline.builder, tiles, consumers, stores_of(ast), parts.fold)

    def phase(self) -> UOp:
        builder, teams = self.pipeline.builder, self.plan.teams
        team = self.pipeline.item // self.multiplier.items % teams
        return self.pipeline.phase(
            lambda: builder.loop(0, self.count, 1, self._produce),
            lambda: builder.loop(team, self.count, teams, self._consume),
        )

    def _tile(self, number: Size) -> StripTile:
        """One of this group's tiles."""
        pipeline, parts, tiles = self.pipeline, self.parts, self.multiplier
        *outer, band, longer, within = unravel(
            number * pipeline.groups + pipeline.group, self.shape
        )
        row, column = (longer, band * self.band + within)[:: self.order]
        rows = Side.of(parts.m, row * tiles.rows, tiles.rows)
        columns = Side.of(parts.n, column * tiles.columns, tiles.columns)
        return StripTile(dict(zip(self.outer, outer)), rows, columns)

    def _produce(self, number: Size, _: list[UOp]) -> None:
        (fixed, *sides), depth = self._tile(number), self.multiplier.depth
        first = fixed[self.split[0]] * self.steps if self.split else 0
        past_k = not is_aligned(count(self.parts.k), depth * (self.plan.span or 1), {})

        def fill(step: Size, _: list[UOp]) -> None:
            k = (first + step) * depth
            windows = [PanelSource(fixed, side.start, k, side.overhangs, past_k) for side in sides]
            self.ring.fill(number * self.steps + step, windows)

        self.pipeline.builder.loop(0, self.steps, 1, fill)

    def _consume(self, number: Size, _: list[UOp]) -> None:
        builder, tiles, ring = self.pipeline.builder, self.multiplier, self.ring
        item, first = self.pipeline.item, number * self.steps

        def multiply(step: Size, sums: list[UOp]) -> list[UOp]:
            left, right = ring.take(first + step)
            sums = tiles.multiply(builder, item % tiles.items, left, right, sums)
            tiles.finish(builder, [], pending=1)
            earlier = first + step + ring.stages - 1
            builder.when(nonnegative(step - 1), lambda: ring.release(earlier))
            return sums

        self.turns.wait(number)
        sums = builder.loop(0, self.steps, 1, multiply, tiles.zeros())
        self.turns.end(number)
        sums = tiles.finish(builder, sums)
        ring.release(first + self.steps - 1)
        self.strips.write(item, sums, self._tile(number))
