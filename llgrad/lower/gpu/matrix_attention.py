"""The loops of attention on tensor cores.

A work-group takes one block of queries after another past the keys that it can see. Each warp
has whole rows of the scores, so the softmax needs no local memory, and the weights go from its
registers into the second product. While it runs, the tensor cores work on the block before, and
on another warpgroup's (Shah et al., "FlashAttention-3", 2024).

With few queries, the keys are split among the groups, and a second kernel joins their sums.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from llgrad.ir.dtype import FLOAT32, INT32, INT64
from llgrad.ir.graph import substitute, toposort
from llgrad.ir.index import (
    as_index,
    as_value,
    ceil_div,
    clamp,
    greatest,
    high,
    least,
    new_range,
    nonnegative,
    plain,
    product,
    stride,
    total,
    unravel,
)
from llgrad.ir.ops import Op, Size
from llgrad.ir.uop import FALSE, TRUE, UOp, both, const
from llgrad.lower.attention import Attention, finite_max, margins
from llgrad.lower.gpu.copiers import Factor, PanelSource, Reading
from llgrad.lower.gpu.flat import Place
from llgrad.lower.gpu.multipliers import WARPGROUP, MatrixTiles, fragments, registers
from llgrad.lower.gpu.pipeline import Pipeline, Ring, Turns
from llgrad.lower.gpu.strips import Side, Strips, StripTile, in_layout
from llgrad.lower.kernel import find, fold, kernel, load, padded_index, points, store
from llgrad.lower.loops.access import is_aligned
from llgrad.lower.loops.vectors import combine_all, stack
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
    splits: int = 1  # of the keys
    takes_turns: bool = True

    @property
    def sums(self) -> MatrixTiles:
        tiles = self.scores
        return replace(tiles, columns=self.width, warp_columns=self.width, depth=tiles.columns)


def add_attention_phase(parts: Attention, plan: Streaming, phases: Phases) -> UOp | None:
    """Add attention's phase. If the keys are split, give the kernel that is left to run.

    The factors in `parts` are halves.
    """
    group = _Group(parts, plan, phases)
    phases.phases.append(group.phase())
    return group.partials.join(group.score.scale) if group.partials else None


class _Score(NamedTuple):
    """A score is `value * scale` where no margin is negative, and -inf elsewhere."""

    value: UOp
    scale: float  # positive
    margins: list[Size]  # each has constant strides along the rows and the keys


def _take_apart(parts: Attention) -> _Score:
    found = [
        margin
        for margin in margins(parts.score)
        if all(isinstance(stride(margin, axis), int) for axis in (parts.row, parts.key))
    ]
    known = {nonnegative(x): TRUE for x in found} | {nonnegative(-1 - x): FALSE for x in found}
    known = {x: known[x] for x in find(Op.NONNEGATIVE, toposort(parts.score)) if x in known}
    value = replace_ranges(substitute(parts.score, known), {})
    if value.op is Op.MUL and value.src[1].op is Op.CONST and 0 < value.src[1].arg <= 1:
        return _Score(value.src[0], value.src[1].arg, found)
    return _Score(value, 1.0, found)


def _at(index: Size, point: Place) -> Size:
    return plain(substitute(as_index(index), {x: as_index(at) for x, at in point.items()}))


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


class _Task(NamedTuple):
    """A block of queries, and the blocks of keys that it needs: at least one."""

    fixed: Place
    rows: Side
    first_key: Size
    blocks: Size


class _Rows(NamedTuple):
    """For each of an item's rows: the highest score so far, and the item's share of the total."""

    maxima: list[UOp]
    totals: list[UOp]


class _Group:
    def __init__(self, parts: Attention, plan: Streaming, phases: Phases) -> None:
        self.parts, self.plan, self.score = parts, plan, _take_apart(parts)
        self.partials = _Partials(parts, plan.splits, phases) if plan.splits > 1 else None
        tiles, sums = plan.scores, plan.sums
        self.outer = [*parts.batch, *([self.partials.split] if self.partials else [])]
        self.shape = (*[x.extent for x in self.outer], ceil_div(parts.row.extent, tiles.rows))
        tasks = product(self.shape)
        # Under a causal mask, a late block and an early one make as much work as any other pair.
        self.run = 2 if self.score.margins and high(tasks) > plan.groups else 1
        groups = min(plan.groups, -(-high(tasks) // self.run))
        self.pipeline = pipeline = Pipeline(tiles, tiles.items, groups, phases)
        self.builder, self.instructions = pipeline.builder, tiles.instructions
        self.item = pipeline.item % tiles.items
        self.count = total(
            ceil_div(tasks - pipeline.group * self.run - at, groups * self.run)
            for at in range(self.run)
        )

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

    def phase(self) -> UOp:
        def each_task(visit: Callable[[Size, _Task, Size], None]) -> None:
            """The steps of the keys are counted on from one task to the next."""
            period = 2 * self.plan.stages

            def body(number: Size, carried: list[UOp]) -> list[UOp]:
                task, first = self._task(number), clamp(carried[0].cast(INT64), period)
                visit(number, task, first)
                return [as_value((first + task.blocks) % period).cast(INT32)]

            self.builder.loop(0, self.count, 1, body, [const(0, INT32)])

        return self.pipeline.phase(
            functools.partial(each_task, self._produce), functools.partial(each_task, self._consume)
        )

    def _task(self, number: Size) -> _Task:
        parts, tiles, pipeline, run = self.parts, self.plan.scores, self.pipeline, self.run
        position = (number // run * pipeline.groups + pipeline.group) * run + number % run
        *outer, block = unravel(position, self.shape)
        fixed, last = dict(zip(self.outer, outer)), self.shape[-1] - 1
        if run == 2:  # from both ends in turn
            block = greatest(last - block // 2 + block % 2 * (block // 2 * 2 - last), 0)
        rows = Side.of((parts.row,), block * tiles.rows, tiles.rows)
        last_row = least(rows.start + tiles.rows, parts.row.extent) - 1
        start, stop = (_at(x, fixed) for x in parts.visible_keys(rows.start, last_row))
        first = start // tiles.columns
        blocks = greatest(ceil_div(stop, tiles.columns) - first, 1)
        if self.partials:
            share = ceil_div(blocks, self.plan.splits)
            skipped = fixed[self.partials.split] * share
            first, blocks = first + skipped, greatest(least(blocks - skipped, share), 1)
        return _Task(fixed, rows, first * tiles.columns, blocks)

    def _produce(self, number: Size, task: _Task, first: Size) -> None:
        parts, tiles, fixed = self.parts, self.plan.scores, task.fixed
        past_depth = parts.depth.extent != tiles.depth
        past_columns = parts.column.extent != self.plan.width

        def fill(block: Size, _: list[UOp]) -> None:
            key = task.first_key + block * tiles.columns
            self.keys.fill(first + block, [PanelSource(fixed, key, 0, self.past_keys, past_depth)])
            self.values.fill(
                first + block, [PanelSource(fixed, 0, key, past_columns, self.past_keys)]
            )

        rows = PanelSource(fixed, task.rows.start, 0, task.rows.overhangs, past_depth)
        self.queries.fill(number, [rows])
        self.builder.loop(0, task.blocks, 1, fill)

    def _consume(self, number: Size, task: _Task, first: Size) -> None:
        builder, item, tiles, second = self.builder, self.item, self.plan.scores, self.plan.sums
        count, turns = len(self.row_offsets), self.turns
        (queries,) = self.queries.take(number)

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
            rows = _Rows(state[:count], state[count : 2 * count])
            weights, sums = state[2 * count : -len(zeros)], state[-len(zeros) :]
            products = start_scores(block)
            sums = start_sums(block - 1, weights, sums)
            turns.end(turn(block))
            products = tiles.finish(builder, products, pending=1)
            self.keys.release(first + block)
            powers, rows, scales = self._softmax(self._scores(task, block, products), rows)
            sums = second.finish(builder, sums)
            self.values.release(first + block - 1)
            return [*rows.maxima, *rows.totals, *self._pack(powers), *self._scaled(sums, scales)]

        products, zeros = start_scores(0), second.zeros()
        turns.end(turn(0))
        products = tiles.finish(builder, products)
        self.keys.release(first)
        empty = _Rows([const(-math.inf, FLOAT32)] * count, [const(0, FLOAT32)] * count)
        powers, rows, _ = self._softmax(self._scores(task, 0, products), empty)
        state = [*rows.maxima, *rows.totals, *self._pack(powers), *zeros]
        state = builder.loop(1, task.blocks, 1, advance, state)
        self.queries.release(number)
        sums = start_sums(task.blocks - 1, state[2 * count : -len(zeros)], state[-len(zeros) :])
        totals = [self._across_row(Op.ADD, x) for x in state[count : 2 * count]]
        sums = second.finish(builder, sums)
        self.values.release(first + task.blocks - 1)
        self._write(task, _Rows(state[:count], totals), sums)

    def _scores(self, task: _Task, block: Size, products: Sequence[UOp]) -> list[UOp]:
        """The unscaled score in each register. Only a block on the edge of a mask is tested."""
        parts, tiles = self.parts, self.plan.scores
        keys = Side((parts.key,), task.first_key + block * tiles.columns, self.past_keys)
        tile = StripTile(task.fixed, task.rows, keys)
        scores = in_layout(
            self.score.value, parts.product, registers(products), tiles, self.item, tile
        )
        row, key = tiles.layout.corner(self.item)
        is_inside, visible = TRUE, [TRUE] * len(scores)
        for margin in self.score.margins + [parts.key.extent - 1 - parts.key] * self.past_keys:
            down, across = (stride(margin, axis) or 0 for axis in (parts.row, parts.key))
            corner = _at(margin, {**task.fixed, parts.row: task.rows.start, parts.key: keys.start})
            worst = least(down, 0) * (tiles.rows - 1) + least(across, 0) * (tiles.columns - 1)
            is_inside = both(is_inside, nonnegative(corner + worst))
            own = corner + row * down + key * across
            shifts = [a * down + b * across for a, b in tiles.layout.offsets()]
            visible = [both(x, nonnegative(own + shift)) for x, shift in zip(visible, shifts)]
        if is_inside is TRUE:
            return scores
        masked = stack([x.where(score, -math.inf) for x, score in zip(visible, scores)])
        return registers([UOp(Op.RARE, FLOAT32, (~is_inside, masked, stack(scores)))])

    def _softmax(self, scores: list[UOp], old: _Rows) -> tuple[list[UOp], _Rows, list[UOp]]:
        """Each score's weight, the rows with these included, and how earlier weights shrink."""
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
        return weights, _Rows(maxima, totals), scales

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

    def _pack(self, weights: Sequence[UOp]) -> list[UOp]:
        pack = functools.partial(self.instructions.pack, self.builder, self.plan.scores.dtype)
        return fragments(list(map(pack, weights[::2], weights[1::2])))

    def _scaled(self, sums: Sequence[UOp], scales: Sequence[UOp]) -> list[UOp]:
        owners = self._row_numbers(self.plan.sums)
        return fragments([x * scales[owner] for x, owner in zip(registers(sums), owners)])

    def _write(self, task: _Task, rows: _Rows, sums: list[UOp]) -> None:
        parts, tiles = self.parts, self.plan.sums
        if self.partials:
            row, column = tiles.layout.corner(self.item)
            for down, row_max, weight in zip(self.row_offsets, *rows):
                point = {**task.fixed, parts.row: task.rows.start + row + down}
                index = _at(self.partials.row_index, point)
                is_own = both(task.rows.has(row + down), nonnegative(-column))
                self.builder.store(self.partials.maxima, index, row_max, 1, is_own)
                self.builder.store(self.partials.totals, index, weight, 1, is_own)
        else:
            sums = self._scaled(sums, [parts.mean(x.like(1), x) for x in rows.totals])
        columns = Side((parts.column,), 0, parts.column.extent != tiles.columns)
        self.strips.write(self.pipeline.item, sums, StripTile(task.fixed, task.rows, columns))
