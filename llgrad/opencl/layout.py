"""Chooses how a map's or a reduction's points are divided among groups, work-items and lanes.

A kernel's *rows* are the points of the ranges that all of its reductions depend on. A *team* of
work-items takes a row: it computes the row's reductions together, and then shares out the rest of
the row. A map is the case in which every point is a row and every team is one work-item.

That leaves a reduction that depends on the rest of a row to single work-items. If those are few and
it is long, as in attention with one query, its points become the rows, and each repeats the other
reductions.
"""

import math
from collections.abc import Sequence

from llgrad.ir.graph import toposort
from llgrad.ir.index import Index, free_ranges, high, stride
from llgrad.ir.ops import ELEMENTWISE, Op
from llgrad.ir.uop import UOp
from llgrad.lower.choices import Chooser, around, by_default
from llgrad.lower.fusion.costs import cost_of
from llgrad.lower.gpu.flat import WIDEST_ACCESS
from llgrad.lower.gpu.group import Spread, Team, count_vectors
from llgrad.lower.kernel import address, axes_of, find, level, points
from llgrad.lower.loops.access import is_aligned
from llgrad.lower.loops.vectors import power_of_two_above
from llgrad.opencl.target import Target

GROUP_ITEMS = 128  # unless a row needs more: small groups balance better, large ones start faster
TEAM_ITEMS = 256  # unless the device would be idle: a larger team waits longer at its barriers
SECTOR = 8  # neighbouring work-items use up the least that memory delivers
MAX_LANES = 8
IN_FLIGHT = 4  # loads that a work-item starts together: more hide more latency, and take registers
LEAST_SHARE = 8  # elements for a work-item: with fewer, too few bytes are on their way at once
HELD = 32  # elements of a row that a work-item can keep in registers from one pass to the next
SHORT_ROW = 16  # points: a team would spend longer combining them than one work-item does adding
LONGEST_SUM = 1024  # additions by one work-item, before more of them share a row
WAVES = 2  # times that blocks of a reduction fill the device: more even out, and add partial sums
MOST_REPEATED = 2  # steps of reductions that other rows repeat, for each step of a row's own
UNROLLED_COST = 1024  # instructions in one step: more take longer to compile


class WorkLayout:
    """The rows of a kernel, the size of the team for each, and the size of a work-group."""

    def __init__(self, ast: UOp, target: Target, choose: Chooser = by_default) -> None:
        self.target = target
        nodes, axes = toposort(ast), axes_of(ast)
        folds = find(Op.RANGE_REDUCE, nodes)
        common = tuple([axis for axis in axes if all(axis in x.ranges for x in folds)])
        self.rows = _finer_rows(axes, folds, target) or common
        self.rest = tuple([axis for axis in axes if axis not in self.rows])
        self.folds = [node for node in folds if node.ranges.issubset(self.rows)]
        self.serial_folds = [node for node in folds if node not in self.folds]
        self._accesses = [node for node in nodes if node.op in (Op.LOAD, Op.STORE)]
        self._cost = sum(cost_of(node) for node in nodes if node.op in ELEMENTWISE) + 4
        self._cost *= 1 + len(self.serial_folds)
        self._passes = [*map(self.in_memory_order, map(axes_of, self.folds)), self.rest]
        self.length = max(map(points, self._passes))  # of a row
        self.is_across = self._reads_across_rows()
        row_lanes = 1
        if self.is_across and not self.rest and points(self.rows) * self.length >= target.capacity:
            widest = max([node.dtype.itemsize for node in folds], default=1)
            row_lanes = min(vector_lanes(self.rows, self._accesses), WIDEST_ACCESS // widest)
        self.row_vectors = high(count_vectors(self.rows, row_lanes))
        width = target.subgroup  # rows that are read side by side
        if self.rows != common:  # cutting these into blocks would repeat even more
            for_each_unit = power_of_two_above(self.row_vectors // target.compute_units + 1) // 2
            width = min(max(for_each_unit, SECTOR // row_lanes), width)
        size = self._team_across(width) if self.is_across else self._team_along()
        if size > 1:
            size = choose("team_items", size, around(size, most=target.max_items))
        items = min(GROUP_ITEMS, target.max_items)
        together = choose("group_items", items, around(items, most=target.max_items)) // size
        if self.is_across:
            together = max(together, min(width, target.max_items // size))
        together = max(min(together, power_of_two_above(self.row_vectors)), 1)
        self.items = size * together
        self.team = Team(size, together if self.is_across else 1)
        unroll = choose("unroll", self._row_unroll(row_lanes), () if folds else (1, 2, 4, 8))
        self.row_spread = Spread(Team(together, 1 if self.is_across else size), row_lanes, unroll)

    def in_memory_order(self, axes: Sequence[Index]) -> tuple[Index, ...]:
        return tuple(sorted(axes, key=lambda axis: _distance(axis, self._accesses), reverse=True))

    def spread(self, axes: Sequence[Index]) -> Spread:
        """How a team goes along some ranges of its row."""
        lanes = self._lanes(axes)
        steps = -(-high(count_vectors(axes, lanes)) // self.team.size)
        # When the team can grow no more, spilling a few registers beats reading the row again.
        held = 2 * HELD if self.team.size == self.target.max_items else HELD
        if steps * lanes <= held and steps * lanes * self._cost <= 4 * UNROLLED_COST:
            return Spread(self.team, lanes, steps)
        return Spread(self.team, lanes, self._unroll(lanes * self.row_spread.lanes))

    def blocks(self) -> int:
        """Into how many pieces each row should be cut, to be reduced in two phases."""
        each = self.length // self.team.size
        if each * self.row_spread.lanes <= 4 * HELD:  # a second launch would take longer
            return 1
        busy = self.row_vectors * self.team.size
        wanted = 1 if 2 * busy > self.target.capacity else WAVES * self.target.capacity // busy
        return max(min(wanted, each // IN_FLIGHT), -(-each // LONGEST_SUM))

    def _lanes(self, axes: Sequence[Index]) -> int:
        if self.is_across:
            return 1
        # One range that takes several steps can end in a partial vector.
        has_tail = len(axes) == 1 and points(axes) > 2 * HELD * self.target.max_items
        return vector_lanes(axes, self._accesses, has_tail)

    def _reads_across_rows(self) -> bool:
        """Whether neighbouring work-items should have neighbouring rows."""
        if not self.rows or not self.folds:
            return bool(self.rows)
        own = [node for node in self.folds if node.ranges.issuperset(self.rows)]
        loads = find(Op.LOAD, toposort(*own))
        along = min(_distance(axis, loads) for node in own for axis in axes_of(node))
        if along == math.inf and self.rest:  # the reductions read no memory, so the rest decides
            loads, along = self._accesses, _distance(self.rest[-1], self._accesses)
        return _distance(self.rows[-1], loads) < along

    def _team_along(self) -> int:
        target = self.target
        is_window = any(len(axes) > 1 for axes in self._passes)
        if self.length <= SHORT_ROW and (is_window or self.row_vectors < target.capacity):
            return 1
        vectors = max(high(count_vectors(axes, self._lanes(axes))) for axes in self._passes)
        size = min(power_of_two_above(-(-self.length // (HELD // 2))), TEAM_ITEMS)
        size = max(size, min(power_of_two_above(-(-self.length // IN_FLIGHT)), SECTOR))
        is_reread = len(self.folds) + bool(self.rest) > 1
        if is_reread:
            size = max(size, power_of_two_above(-(-self.length // HELD)))
        if is_reread or self.length <= 4 * HELD * target.max_items:
            idle = power_of_two_above(target.capacity // (2 * self.row_vectors))
            size = max(size, min(idle, power_of_two_above(-(-vectors // 2))))
        return min(size, target.max_items)

    def _team_across(self, width: int) -> int:
        if self.length <= SHORT_ROW:
            return 1
        target = self.target
        width = min(power_of_two_above(self.row_vectors), width)
        idle = power_of_two_above(target.capacity // self.row_vectors)
        size = max(idle, power_of_two_above(self.length // LONGEST_SUM))
        most = max(min(2 * TEAM_ITEMS, target.max_items) // width, 1)
        return min(size, power_of_two_above(self.length // IN_FLIGHT), most)

    def _row_unroll(self, lanes: int) -> int:
        """How many rows a team takes: several, if they are plentiful and it has little of each."""
        if self.serial_folds:
            return 1
        share = lanes * -(-self.length // self.team.size)
        spare = self.row_vectors * self.team.size // self.target.capacity
        most = min(self._unroll(share), spare, LEAST_SHARE // share)
        return max(power_of_two_above(most + 1) // 2, 1)

    def _unroll(self, lanes: int) -> int:
        fitting = power_of_two_above(UNROLLED_COST // (self._cost * lanes) + 1) // 2
        return max(min(IN_FLIGHT * (2 if lanes == 1 else 1), fitting), 1)


def _finer_rows(axes: Sequence[Index], folds: Sequence[UOp], target: Target) -> tuple[Index, ...]:
    """The ranges that any reduction depends on, if it pays to give each of their points a team."""
    rows = tuple([axis for axis in axes if any(axis in node.ranges for node in folds)])
    if points(rows) >= target.capacity:
        return ()
    own = repeated = 0
    for node in folds:
        if any(
            x.ranges.intersection(axes_of(node)) for x in find(Op.RANGE_REDUCE, level(node.src[0]))
        ):
            return ()  # one reduction goes through many values of another
        if node.ranges.issuperset(rows):
            own += points(axes_of(node))
        else:
            repeated += points(axes_of(node))
    return rows if own > SHORT_ROW and repeated <= MOST_REPEATED * own else ()


def vector_lanes(axes: Sequence[Index], accesses: Sequence[UOp], has_tail: bool = False) -> int:
    """The most lanes along the last range with which every access is one aligned vector."""
    if not axes:
        return 1
    axis = axes[-1]
    users = [node for node in accesses if axis in node.ranges]
    if any(stride(address(node), axis) != 1 or axis in node.src[2].ranges for node in users):
        return 1
    widest = max([node.src[0].dtype.itemsize for node in users], default=4)
    lanes = min(WIDEST_ACCESS // widest, MAX_LANES)
    starts = [address(node) - axis for node in users] + ([] if has_tail else [axis.extent])
    while not all(is_aligned(start, lanes, {}) for start in starts):
        lanes //= 2
    return lanes


def _distance(axis: Index, accesses: Sequence[UOp]) -> float:
    """How far apart in memory neighbours along a range are, for the largest accesses."""
    users = [node for node in accesses if axis in free_ranges(node.src[1])]
    sizes = [min(points(node.ranges), node.src[0].arg.size) for node in users]
    steps = [stride(address(x), axis) for x, size in zip(users, sizes) if size == max(sizes)]
    return min([1 if step is None else abs(high(step)) for step in steps], default=math.inf)
