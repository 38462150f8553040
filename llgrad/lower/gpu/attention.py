"""The loops of attention in a work-group, without tensor cores.

A group holds a block of queries, and iterates over the blocks of keys that they can see. Several
work-items share each query. They exchange their maxima for each block, and their totals at the end.
"""

import functools
import math
from collections.abc import Sequence

from llgrad.ir.index import nonnegative
from llgrad.ir.ops import Op, Size
from llgrad.ir.uop import UOp, both, const
from llgrad.lower.attention import Attention, finite_max, margins, weight
from llgrad.lower.gpu.copiers import Reader
from llgrad.lower.gpu.flat import at_lanes, write_lanes
from llgrad.lower.gpu.group import GroupPlan, Team, combine_team
from llgrad.lower.gpu.multipliers import registers
from llgrad.lower.gpu.strips import in_layout
from llgrad.lower.gpu.sweeps import ScoreSweep, SweepTask
from llgrad.lower.gpu.tiled_sweep import Product, SweepGroup, SweepTiling
from llgrad.lower.loops.vectors import combine_all, stack
from llgrad.lower.machine import at_least


def tiled_attention(parts: Attention, plan: SweepTiling, reader: Reader, teams: GroupPlan) -> UOp:
    """Attention's phase. `teams` says how work-items exchange values."""
    attention = _AttentionGroup(parts, plan, reader, teams)
    return attention.group.phase(attention.run)


class _AttentionGroup:
    def __init__(
        self, parts: Attention, plan: SweepTiling, reader: Reader, teams: GroupPlan
    ) -> None:
        self.parts, self.tiles, self.teams = parts, plan.scores, teams
        self.sweep = ScoreSweep.of(parts.batch, parts.row, parts.key, margins(parts.score))
        self.product = Product(parts.product, parts.left, parts.right, parts.depth)
        self.group = SweepGroup(self.sweep, plan, [self.product], [parts.column], reader)
        self.builder, self.item = self.group.builder, self.group.item

    def run(self, task: SweepTask) -> None:
        parts, count = self.parts, self.tiles.item_rows
        state = [const(x, self.tiles.dtype) for x in (-math.inf, 0) for _ in range(count)]
        state += self.group.plan.sums(parts.column.extent).zeros()
        state = self.builder.loop(0, task.blocks, 1, functools.partial(self._block, task), state)
        maxima, totals, sums = self._unpack(state)
        totals = self._across_rows(Op.ADD, totals)
        means = self._scaled(sums, [parts.mean(x.like(1), x) for x in totals])
        self.group.write(parts.stores, parts.result, means, parts.column, self.group.tile(task, 0))
        if parts.row_stores:
            self._write_statistics(task, maxima, totals)

    def _unpack(self, state: list[UOp]) -> list[list[UOp]]:
        """The maxima of this work-item's rows, its shares of their totals, and its sums."""
        count = self.tiles.item_rows
        return [state[:count], state[count : 2 * count], state[2 * count :]]

    def _block(self, task: SweepTask, block: Size, state: list[UOp]) -> list[UOp]:
        parts, tiles, item, tile = self.parts, self.tiles, self.item, self.group.tile(task, block)
        maxima, totals, sums = self._unpack(state)
        given = {parts.product: self.group.first_product(self.product, tile)}
        (scores,) = in_layout([self.sweep.unmasked(parts.score)], given, tiles, item, tile)
        rows = self._by_row(self.sweep.masked(scores, -math.inf, tiles, item, tile))
        # A NaN is passed over here, and shows in its weight.
        highest = [functools.reduce(at_least, row, old) for row, old in zip(rows, maxima)]
        highest = self._across_rows(Op.MAX, highest)
        shifts = list(map(finite_max, highest))
        scales = list(map(weight, maxima, shifts))
        rows = [[weight(score, shift) for score in row] for row, shift in zip(rows, shifts)]
        totals = [
            self.builder.emit(total.apply(Op.FMA, scale, combine_all(Op.ADD, row)))
            for total, scale, row in zip(totals, scales, rows)
        ]
        weights = [x for row in rows for x in row]
        if parts.dropout is not None:
            (kept,) = in_layout([parts.dropout], {}, tiles, item, tile)
            weights = [x * factor for x, factor in zip(weights, kept)]
        sums = self._scaled(sums, scales)
        sums = self.group.second_product(weights, parts.value, parts.column, tile, sums)
        return [*highest, *totals, *sums]

    def _by_row(self, values: Sequence[UOp]) -> list[Sequence[UOp]]:
        length = len(values) // self.tiles.item_rows
        return [values[at : at + length] for at in range(0, len(values), length)]

    def _scaled(self, sums: Sequence[UOp], scales: Sequence[UOp]) -> list[UOp]:
        return [x * scale for row, scale in zip(self._by_row(sums), scales) for x in row]

    def _across_rows(self, combine: Op, values: Sequence[UOp]) -> list[UOp]:
        """Combine a value for each row among the work-items that share it."""
        distances = self.tiles.layout.row_distances()
        team = Team(1 << len(distances), distances[0])
        return registers([combine_team(self.builder, self.teams, team, combine, stack(values))])

    def _write_statistics(
        self, task: SweepTask, maxima: Sequence[UOp], totals: Sequence[UOp]
    ) -> None:
        parts, layout, stores = self.parts, self.tiles.layout, self.parts.row_stores
        row, column = layout.corner(self.item)
        offsets = layout.offsets()[:: self.tiles.item_columns]
        for (down, _), row_max, total in zip(offsets, maxima, totals):
            point = {**task.fixed, parts.row: task.rows.start + row + down}
            found = parts.statistics(row_max, total)
            values = at_lanes(stores, [point], {node: [x] for node, x in found.items()})
            is_own = both(task.rows.has(row + down), nonnegative(-column))
            self.builder.when(is_own, functools.partial(write_lanes, self.builder, stores, values))
