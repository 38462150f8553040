"""The loops of attention on tensor cores.

A work-group takes one block of queries after another, and iterates over the keys that they can see.
Each warp has whole rows of the scores, so the softmax needs no local memory, and the weights go
from its registers into the second product. While the softmax runs, the tensor cores work on the
previous block, and on another warpgroup's (Shah et al., "FlashAttention-3", 2024).

With few queries, the keys are split among the groups, and a second kernel joins their sums.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from llgrad.ir.dtype import FLOAT32
from llgrad.ir.graph import substitute
from llgrad.ir.index import as_index, ceil_div, greatest, least, new_range, nonnegative
from llgrad.ir.ops import Op, Size
from llgrad.ir.uop import UOp, both, const
from llgrad.lower.attention import Attention, finite_max, margins
from llgrad.lower.gpu.copiers import Factor, PanelSource, Reading
from llgrad.lower.gpu.flat import at_lanes, write_lanes
from llgrad.lower.gpu.multipliers import WARPGROUP, MatrixTiles, fragments, registers
from llgrad.lower.gpu.pipeline import Ring, Turns
from llgrad.lower.gpu.strips import Side, Strips, StripTile, in_layout
from llgrad.lower.gpu.sweeps import Rounds, ScoreSweep, SweepTask, index_at
from llgrad.lower.kernel import fold, kernel, load, padded_index, points, store
from llgrad.lower.loops.access import is_aligned
from llgrad.lower.loops.vectors import combine_all
from llgrad.lower.partials import Phases
from llgrad.lower.ranges import Replacement, replace_ranges

CHAINS = 4  # of maxima along a row: more wait less for each other, and take more registers


class Streaming(NamedTuple):
    """The plan of attention."""

    scores: MatrixTiles  # for a block of queries and a block of keys
    readings: tuple[Reading, Reading, Reading]  # of the queries, the keys and the values
    width: int  # columns of the second product
    stages: int  # of keys, and of values
    query_stages: int
    groups: int  # at most
    splits: int = 1  # of the keys; only if no statistics are stored
    takes_turns: bool = True

    @property
    def sums(self) -> MatrixTiles:
        tiles = self.scores
        return replace(tiles, columns=self.width, warp_columns=self.width, depth=tiles.columns)


def add_attention_phase(parts: Attention, plan: Streaming, phases: Phases) -> UOp | None:
    """Add attention's phase. If the keys are split, give the kernel that is left to run.

    The factors in `parts` are halves.
    """
    group = _MatrixAttentionGroup(parts, plan, phases)
    phases.phases.append(group.rounds.phase(group.task, plan.stages, group.produce, group.consume))
    return group.partials.join(group.score.scale) if group.partials else None


class _Score(NamedTuple):
    """A score is `value * scale` where no margin is negative, and -inf elsewhere."""

    value: UOp
    scale: float  # positive


def _take_apart(value: UOp) -> _Score:
    if value.op is Op.MUL and value.src[1].op is Op.CONST and 0 < value.src[1].arg <= 1:
        return _Score(value.src[0], value.src[1].arg)
    return _Score(value, 1.0)


class _Partials:
    """Each split's maximum and total for each row, and its weighted sums."""

    def __init__(self, parts: Attention, splits: int, phases: Phases) -> None:
        self.parts, self.split = parts, as_index(new_range(splits, next(parts.numbers())))
        rows = [*parts.batch, parts.row, self.split]
        self.maxima, self.totals = (phases.workspace(FLOAT32, points(rows)) for _ in range(2))
        self.row_index, self.index = padded_index(rows), padded_index([*rows, parts.column])
        self.sums = phases.workspace(FLOAT32, points([*rows, parts.column]))

    def join(self, scale: float) -> UOp:
        parts, over = self.parts, [self.split]
        row_max = load(self.maxima, self.row_index)
        share = ((row_max - finite_max(fold(Op.MAX, row_max, over))) * scale).apply(Op.EXP)
        result = parts.mean(
            fold(Op.ADD, share * load(self.sums, self.index), over),
            fold(Op.ADD, share * load(self.totals, self.row_index), over),
        )
        axes = [*parts.batch, parts.row, parts.column]
        ast = kernel(axes, [substitute(x, {parts.result: result}) for x in parts.stores])
        return replace_ranges(ast, {x: Replacement(0, ()) for x in axes if x.extent == 1})


class _RowStatistics(NamedTuple):
    """For each of an item's rows: the highest score so far, and the item's share of the total."""

    maxima: list[UOp]
    totals: list[UOp]


class _MatrixAttentionGroup:
    def __init__(self, parts: Attention, plan: Streaming, phases: Phases) -> None:
        self.parts, self.plan = parts, plan
        self.partials = _Partials(parts, plan.splits, phases) if plan.splits > 1 else None
        tiles, sums = plan.scores, plan.sums
        outer = [*parts.batch, *([self.partials.split] if self.partials else [])]
        self.sweep = ScoreSweep.of(outer, parts.row, parts.key, margins(parts.score))
        self.score = _take_apart(self.sweep.unmasked(parts.score))
        self.rounds = Rounds(self.sweep, tiles, plan.groups, 1, phases)
        self.pipeline = pipeline = self.rounds.pipeline
        self.builder, self.instructions = pipeline.builder, tiles.instructions
        self.item = pipeline.item % tiles.items

        def ring(by: MatrixTiles, factor: Factor, lines: int, stages: int) -> Ring:
            return Ring(pipeline, [pipeline.copier(by, factor, lines)], stages)

        query, key, value = plan.readings
        depth, keys = (parts.depth,), (parts.key,)
        left = Factor(parts.left, (parts.row,), depth, query)
        self.queries = ring(tiles, left, tiles.rows, plan.query_stages)
        self.keys = ring(tiles, Factor(parts.right, keys, depth, key), tiles.columns, plan.stages)
        values = Factor(parts.value, (parts.column,), keys, value)
        self.values = ring(sums, values, sums.columns, plan.stages)
        self.turns = Turns(pipeline, tiles.items // WARPGROUP if plan.takes_turns else 1)
        stores = parts.stores
        if self.partials:
            stores = (store(self.partials.sums, self.partials.index, parts.result),)
        self.strips = Strips(self.builder, sums, tiles.items, stores, parts.result)

        start, _ = parts.visible_keys(parts.row, parts.row)
        is_even = is_aligned(parts.key.extent, tiles.columns, {})
        self.past_keys = not is_even or start != 0 or plan.splits > 1
        self.row_offsets = sorted({row for row, _ in tiles.layout.offsets()})

    def task(self, number: Size) -> SweepTask:
        task = self.rounds.task(number)
        if not self.partials:
            return task
        share = ceil_div(task.blocks, self.plan.splits)
        skipped = task.fixed[self.partials.split] * share
        blocks = greatest(least(task.blocks - skipped, share), 1)
        return task._replace(first=task.first + skipped * self.plan.scores.columns, blocks=blocks)

    def produce(self, number: Size, task: SweepTask, first: Size) -> None:
        parts, tiles, fixed = self.parts, self.plan.scores, task.fixed
        past_depth = parts.depth.extent != tiles.depth
        past_columns = parts.column.extent != self.plan.width

        def fill(block: Size, _: list[UOp]) -> None:
            key = task.first + block * tiles.columns
            self.keys.fill(first + block, [PanelSource(fixed, key, 0, self.past_keys, past_depth)])
            self.values.fill(
                first + block, [PanelSource(fixed, 0, key, past_columns, self.past_keys)]
            )

        rows = PanelSource(fixed, task.rows.start, 0, task.rows.overhangs, past_depth)
        self.queries.fill(number, [rows])
        self.builder.loop(0, task.blocks, 1, fill)

    def consume(self, number: Size, task: SweepTask, first: Size) -> None:
        builder, item, tiles, second = self.builder, self.item, self.plan.scores, self.plan.sums
        count, turns = len(self.row_offsets), self.turns
        (queries,), pack = self.queries.take(number), functools.partial(tiles.pack, builder)

        def turn(block: Size) -> Size:
            return (first + block) * turns.teams + item // WARPGROUP % turns.teams

        def start_scores(block: Size) -> list[UOp]:
            (keys,) = self.keys.take(first + block)
            turns.wait(turn(block))
            return tiles.multiply(builder, item, queries, keys, [])

        def start_sums(block: Size, weights: list[UOp], sums: list[UOp]) -> list[UOp]:
            (values,) = self.values.take(first + block)
            return second.multiply(builder, item, weights, values, sums)

        def advance(block: Size, state: list[UOp]) -> list[UOp]:
            rows = _RowStatistics(state[:count], state[count : 2 * count])
            weights, sums = state[2 * count : -len(zeros)], state[-len(zeros) :]
            products = start_scores(block)
            sums = start_sums(block - 1, weights, sums)
            turns.end(turn(block))
            products = tiles.finish(builder, products, pending=1)
            self.keys.release(first + block)
            powers, rows, scales = self._weigh(task, block, products, rows)
            sums = second.finish(builder, sums)
            self.values.release(first + block - 1)
            return [*rows.maxima, *rows.totals, *pack(powers), *self._scaled(sums, scales)]

        products, zeros = start_scores(0), second.zeros()
        turns.end(turn(0))
        products = tiles.finish(builder, products)
        self.keys.release(first)
        empty = _RowStatistics([const(-math.inf, FLOAT32)] * count, [const(0, FLOAT32)] * count)
        powers, rows, _ = self._weigh(task, 0, products, empty)
        state = [*rows.maxima, *rows.totals, *pack(powers), *zeros]
        state = builder.loop(1, task.blocks, 1, advance, state)
        self.queries.release(number)
        sums = start_sums(task.blocks - 1, state[2 * count : -len(zeros)], state[-len(zeros) :])
        totals = [self._across_row(Op.ADD, x) for x in state[count : 2 * count]]
        sums = second.finish(builder, sums)
        self.values.release(first + task.blocks - 1)
        self._write(task, _RowStatistics(state[:count], totals), sums)

    def _weigh(
        self, task: SweepTask, block: Size, products: Sequence[UOp], old: _RowStatistics
    ) -> tuple[list[UOp], _RowStatistics, list[UOp]]:
        """`_softmax` for one block's products, with its masks and its dropout."""
        parts, tiles, item = self.parts, self.plan.scores, self.item
        keys = Side((parts.key,), task.first + block * tiles.columns, self.past_keys)
        tile, given = StripTile(task.fixed, task.rows, keys), {parts.product: registers(products)}
        (scores,) = in_layout([self.score.value], given, tiles, item, tile)
        scores = self.sweep.masked(scores, -math.inf, tiles, item, tile)
        weights, rows, scales = self._softmax(scores, old)
        if parts.dropout is not None:
            (kept,) = in_layout([parts.dropout], {}, tiles, item, tile)
            weights = [weight * factor for weight, factor in zip(weights, kept)]
        return weights, rows, scales

    def _softmax(
        self, scores: list[UOp], old: _RowStatistics
    ) -> tuple[list[UOp], _RowStatistics, list[UOp]]:
        """One step of the online softmax: the weights, the new statistics, and the rescaling."""
        builder, rate = self.builder, self.score.scale * math.log2(math.e)
        maximum = functools.partial(self.instructions.maximum, builder)
        owners = self._row_numbers(self.plan.scores)
        maxima = []
        for number, row_max in enumerate(old.maxima):
            row = [row_max, *[x for x, owner in zip(scores, owners) if owner == number]]
            chains = [functools.reduce(maximum, row[at::CHAINS]) for at in range(CHAINS)]
            maxima.append(self._across_row(Op.MAX, functools.reduce(maximum, chains)))

        def weight(score: UOp, number: int) -> UOp:
            # Not one FMA: the rounding of a large maximum's product would overflow the weights.
            return self.instructions.exp2(builder, (score - finite_max(maxima[number])) * rate)

        scales = [weight(row_max, number) for number, row_max in enumerate(old.maxima)]
        weights, totals = list(map(weight, scores, owners)), []
        for number, (earlier, scale) in enumerate(zip(old.totals, scales)):
            row = [x for x, owner in zip(weights, owners) if owner == number]
            totals.append(builder.emit(earlier.apply(Op.FMA, scale, combine_all(Op.ADD, row))))
        return weights, _RowStatistics(maxima, totals), scales

    def _across_row(self, combine: Op, value: UOp) -> UOp:
        builder, instructions = self.builder, self.instructions
        for distance in self.plan.scores.layout.row_distances():
            other = instructions.exchange(builder, value, distance)
            is_sum = combine is Op.ADD
            value = value + other if is_sum else instructions.maximum(builder, value, other)
        return value

    def _row_numbers(self, tiles: MatrixTiles) -> list[int]:
        """Which of an item's rows each register is in."""
        return [self.row_offsets.index(row) for row, _ in tiles.layout.offsets()]

    def _scaled(self, sums: Sequence[UOp], scales: Sequence[UOp]) -> list[UOp]:
        owners = self._row_numbers(self.plan.sums)
        return fragments([x * scales[owner] for x, owner in zip(registers(sums), owners)])

    def _write(self, task: SweepTask, rows: _RowStatistics, sums: list[UOp]) -> None:
        parts, tiles = self.parts, self.plan.sums
        row, column = tiles.layout.corner(self.item)
        for down, row_max, weight in zip(self.row_offsets, *rows):
            point = {**task.fixed, parts.row: task.rows.start + row + down}
            is_own = both(task.rows.has(row + down), nonnegative(-column))
            if self.partials:
                index = index_at(self.partials.row_index, point)
                self.builder.store(self.partials.maxima, index, row_max, 1, is_own)
                self.builder.store(self.partials.totals, index, weight, 1, is_own)
            elif stores := parts.row_stores:
                found = parts.statistics(row_max * self.score.scale, weight)
                values = at_lanes(stores, [point], {node: [x] for node, x in found.items()})
                write = functools.partial(write_lanes, self.builder, stores, values)
                self.builder.when(is_own, write)
        if not self.partials:
            sums = self._scaled(sums, [parts.mean(x.like(1), x) for x in rows.totals])
        columns = Side((parts.column,), 0, parts.column.extent != tiles.columns)
        self.strips.write(self.pipeline.item, sums, StripTile(task.fixed, task.rows, columns))
