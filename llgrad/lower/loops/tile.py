"""Evaluates kernel-stage values at a tile of points, as loop-stage vectors.

A tile gives each range a few positions, and its points are all their combinations. That is
unrolling. A position may also cover several lanes, which is vectorizing. A reduction becomes one
loop for the whole tile, so that its points share their loads: a register tile.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Self

from llgrad.ir.dtype import is_inexact
from llgrad.ir.graph import toposort
from llgrad.ir.index import Index, ceil_div, free_ranges, high, plain
from llgrad.ir.ops import Op, Size
from llgrad.ir.uop import TRUE, UOp
from llgrad.lower import folds
from llgrad.lower.kernel import (
    axes_of,
    find,
    is_inexact_sum,
    level,
    load,
    padded_index,
    points,
    store,
)
from llgrad.lower.loops import access
from llgrad.lower.loops.access import Point, Position
from llgrad.lower.loops.builder import Body, Builder
from llgrad.lower.loops.vectors import first_lanes, halves, pairwise, splat
from llgrad.lower.machine import lanes_of
from llgrad.lower.ranges import conditions

UNBLOCKED = 1 << 62  # additions in a row: more than any loop has


class Stepping(NamedTuple):
    """How a loop moves along a range: `unroll` vectors of `lanes` at a time."""

    lanes: int = 1
    unroll: int = 1
    joined: bool = False  # as one wide vector, which interleaves their instructions
    longest: int = UNBLOCKED  # steps in a block, if the loop only adds to what it carries


@dataclass
class Plan:
    """How the loops of a kernel step. Any range that isn't named steps by one."""

    steps: dict[Index, Stepping] = field(default_factory=dict)
    fold_steps: dict[UOp, dict[Index, Stepping]] = field(default_factory=dict)
    # Values whose rows are saved in scratch by the first loop that computes them.
    kept: frozenset[UOp] = frozenset()
    # Some WHEREs, and which of their sources is computed only if a lane needs it.
    lazy: dict[UOp, int] = field(default_factory=dict)
    streaming: bool = False  # stores bypass the caches where they can
    # For a long range: (the index of its first store, the elements in a cache line). The loop peels
    # its first points, so that whole steps start on a line.
    anchors: dict[Index, tuple[Size, int]] = field(default_factory=dict)
    # For a range: how many points at each end are peeled off, because masks fail there.
    margins: dict[Index, tuple[int, int]] = field(default_factory=dict)
    # Each unrolled step of a reduction ends before the next loads its values.
    in_order: bool = False
    overrun: bool = False  # a store to scratch may write past a tail, which saves a mask
    wide_scans: bool = False  # float32 running sums are kept in float64
    longest_sum: int = UNBLOCKED  # the most additions in a row; a longer sum is cut into blocks
    # For a reduction, or None for the stores: (LOAD, how far ahead, cache level).
    prefetches: dict[UOp | None, list[tuple[UOp, Size, int]]] = field(default_factory=dict)


# Takes the tile inside a loop and the carried values, and gives their next values.
TileBody = Callable[["Tile", list[UOp]], Sequence[UOp] | None]


class Tile:
    """The positions of the ranges in one scope, and the values evaluated at them so far."""

    def __init__(self, builder: Builder, plan: Plan) -> None:
        self.builder, self.plan = builder, plan
        self.positions: dict[Index, tuple[Position, ...]] = {}
        self._values: dict[UOp, dict[tuple[int, ...], UOp]] = {}  # by each free range's choice
        self._saved: dict[UOp, UOp] = {}  # the load that now stands for a kept node
        self._axes: dict[UOp, tuple[Index, ...]] = {}

    def at(self, axis: Index, positions: Sequence[Position]) -> Self:
        """A tile in an inner scope, where one more range has positions."""
        inner = type(self)(self.builder, self.plan)
        inner.positions = {**self.positions, axis: tuple(positions)}
        inner._values = {n: v for n, v in self._values.items() if axis not in self._free(n)}
        inner._saved, inner._axes = dict(self._saved), self._axes
        return inner

    def planned(self, plan: Plan) -> "Tile":
        """A tile at the same positions, for a nest that has its own plan."""
        other = type(self)(self.builder, plan)
        other.positions = self.positions
        return other

    def fix(self, indices: Mapping[Index, Size]) -> Self:
        """A tile in which each of these ranges has one position."""
        tile = self
        for axis, index in indices.items():
            tile = tile.at(axis, [Position(index)])
        return tile

    def points(self, axes: Sequence[Index]) -> Iterator[Point]:
        for choice in itertools.product(*[range(len(self.positions[axis])) for axis in axes]):
            yield dict(zip(axes, choice))

    def value(self, node: UOp, point: Point) -> UOp:
        """The value of a node that has been evaluated."""
        return self._values[node][tuple([point[axis] for axis in self._free(node)])]

    def condition(self, node: UOp, point: Point) -> UOp:
        """Whether a LOAD or a STORE happens at a point, apart from its vector's tail."""
        return self.value(node.src[2], point)

    def size(self, size: Size) -> Size:
        """Evaluate an index whose ranges all have one scalar position."""
        if isinstance(size, int):
            return size
        assert all(self._is_single(axis) for axis in self._free(size))
        self.evaluate(size)
        return plain(self.value(size, dict.fromkeys(self._free(size), 0)))

    def define(self, node: UOp, value: Callable[[Point], UOp]) -> None:
        """Give a node its value at each point of the tile."""
        self._values[node] = {(*p.values(),): value(p) for p in self.points(self._free(node))}

    def evaluate(self, *roots: UOp) -> None:
        """Emit the code that computes `roots` at every point of the tile."""
        for node in toposort(*roots, sources=self._operands):
            if node in self._values:
                continue
            if node in self._saved:
                self.define(node, partial(self.value, self._saved[node]))
            elif node.op is Op.RANGE_REDUCE:
                self._reduce(node)
            elif node.op is Op.LOAD:
                self.define(node, access.loader(self, node))
            else:
                self.define(node, partial(self._compute, node))

    def write(self, stores: Sequence[UOp]) -> None:
        """Run stores at every point. All loads come first, since an input may be overwritten."""
        self.evaluate(*[source for statement in stores for source in statement.src])
        pending = [
            (statement, point)
            for statement in stores
            for point in self.points([a for a in self.positions if a in statement.ranges])
        ]
        for statement, point in pending if len(pending) > 1 else ():
            self.builder.require(self.value(statement.src[3], point))
        for statement, point in pending:
            access.write(self, statement, point)

    def nest(
        self,
        axes: Sequence[Index],
        steps: Mapping[Index, Stepping],
        roots: Sequence[UOp],
        body: TileBody,
        carried: Sequence[UOp] = (),
    ) -> list[UOp]:
        """Run `body` over all points of some ranges, for it to evaluate `roots`."""
        if not axes:
            return list(body(self, list(carried)) or ())
        self.evaluate(*self._invariant_reductions(roots, frozenset(axes)))
        inside: TileBody = lambda tile, values: tile.nest(axes[1:], steps, roots, body, values)
        return self.sweep(axes[0], steps.get(axes[0], Stepping()), inside, carried)

    def sweep(
        self, axis: Index, stepping: Stepping, body: TileBody, carried: Sequence[UOp] = ()
    ) -> list[UOp]:
        """Run `body` along a range, in whole steps and then on the tail.

        Returns the carried values.
        """
        lanes, unroll, joined, longest = stepping
        extent = self.size(axis.extent)

        def run(start: Size, count: Size, vectors: int, values: list[UOp]) -> list[UOp]:
            positions = [
                Position(start + at, lanes, first_lanes(count - at, lanes) if lanes > 1 else TRUE)
                for at in range(0, vectors * lanes, lanes)
            ]
            return list(body(self.at(axis, positions), values) or ())

        def masked(start: Size, stop: Size, values: Sequence[UOp]) -> list[UOp]:
            whole = (stop - start) // lanes * lanes == stop - start
            each: Body = lambda i, v: run(i, lanes if whole else stop - i, 1, v)
            return self.builder.loop(start, stop, lanes, each, values)

        step = lanes * unroll
        head: Size = 0
        origin: Size = 0
        before, after = self.plan.margins.get(axis, (0, 0))
        # An anchor must not change which lane of a sum each point goes to.
        if (anchor := self.plan.anchors.get(axis)) and not carried:
            first, line = self.size(anchor[0]), anchor[1]
            # These are equal. One has tight bounds; with the other, addresses look aligned.
            head, origin = line - first % line, line - first + first // line * line
            masked(0, head, ())
        elif before:
            unit = lanes * min(unroll, 4) if self.plan.streaming else lanes  # to stay aligned
            head = origin = high(ceil_div(before, unit)) * unit
            carried = run(0, head, head // lanes, list(carried))
        main = (extent - head - after) // step * step
        wide: Body = lambda i, v: body(self.at(axis, [Position(origin + i, step)]), v)
        unrolled: Body = lambda i, v: run(origin + i, step, unroll, v)
        values = self.builder.sum_loop(main, step, wide if joined else unrolled, carried, longest)
        if isinstance(left := extent - head - main, int):
            return run(head + main, left, high(ceil_div(left, lanes)), values) if left else values
        return masked(head + main, extent, values)

    def prefetch(self, owner: UOp | None) -> None:
        for node, distance, cache_level in self.plan.prefetches.get(owner, ()):
            self.evaluate(node.src[1])
            access.prefetch(self, node, self.size(distance), cache_level)

    def vector_axis(self, node: UOp) -> Index | None:
        """The free range of a node that is vectorized here, if any."""
        return next((a for a in self._free(node) if self.positions[a][0].lanes > 1), None)

    def _is_single(self, axis: Index) -> bool:
        return self.positions[axis][0].lanes == len(self.positions[axis]) == 1

    def _free(self, node: UOp) -> tuple[Index, ...]:
        if (axes := self._axes.get(node)) is None:
            axes = self._axes[node] = tuple(sorted(free_ranges(node), key=lambda a: a.order))
        return axes

    def _operands(self, node: UOp) -> Sequence[UOp]:
        if node in self._values or node.op in (Op.RANGE_REDUCE, Op.RANGE):
            return ()
        return (self._saved[node],) if node in self._saved else node.src

    def _compute(self, node: UOp, point: Point) -> UOp:
        if isinstance(node, Index):
            return access.first_lane(self, node, point)
        if node.src and isinstance(node.src[0], Index) and self.vector_axis(node) is not None:
            return access.use_index(self, node, point)
        new = conditions.apply(node.replace(tuple([self.value(x, point) for x in node.src])))
        if node in self.plan.lazy and new.op is Op.WHERE and new.src[0].op is not Op.CONST:
            wanted, yes, no = new.src
            sources = (wanted, yes, no) if self.plan.lazy[node] == 1 else (~wanted, no, yes)
            return UOp(Op.RARE, new.dtype, sources, True)
        return new

    def _invariant_reductions(self, roots: Sequence[UOp], varying: frozenset[Index]) -> list[UOp]:
        """The reductions that can be hoisted out of the loops over the `varying` ranges."""
        found = []
        for node in find(Op.RANGE_REDUCE, level(*roots)):
            if node.ranges.isdisjoint(varying):
                found.append(node)
            else:
                found += self._invariant_reductions(node.src[:1], varying.union(axes_of(node)))
        return found

    # Reductions

    def _reduce(self, node: UOp) -> None:
        """Emit the loops of a RANGE_REDUCE, for all the points of the tile at once."""
        body, axes, combine = node.src[0], axes_of(node), node.arg
        steps = self.plan.fold_steps.get(node, {})
        outer = self.vector_axis(node)
        if outer is not None:
            steps = {axis: Stepping(1, stepping.unroll) for axis, stepping in steps.items()}
        own = next((axis for axis, stepping in steps.items() if stepping.lanes > 1), None)
        lanes = steps[own].lanes if own else self.positions[outer][0].lanes if outer else 1
        results = list(self.points(self._free(node)))
        # Separate sums for the unrolled vectors, so that they don't wait for each other.
        chains = steps[own].unroll if own else 1
        start = [splat(value, lanes) for value in folds.initial(node)]
        width, term = len(start), folds.term(node)
        fused = combine is Op.ADD and body.op is Op.MUL and is_inexact(body.dtype)
        fused = fused and body not in self.plan.kept
        self.evaluate(*self._invariant_reductions([body], frozenset(axes)))
        saves = self._plan_saves(body, axes)

        def accumulate(tile: Tile, sums: list[UOp]) -> list[UOp]:
            tile.prefetch(node)
            for part in tile._single_points(
                [a for a in axes if a is not own and self.plan.in_order]
            ):
                sums = add_steps(part, sums)
                for total in sums if part is not tile else ():
                    self.builder.require(total)
            return sums

        def add_steps(tile: Tile, sums: list[UOp]) -> list[UOp]:
            tile.evaluate(*(body.src if fused else term))
            tile.write(list(saves.values()))
            for step in tile.points(axes):
                mask = tile.positions[own][step[own]].mask if own else TRUE
                for at, result in enumerate(results):
                    at, point = (at * chains + (step[own] if own else 0)) * width, result | step
                    old = sums[at : at + width]
                    if fused:
                        a, b = (tile.value(factor, point) for factor in body.src)
                        new: folds.State = [a.apply(Op.FMA, b, old[0])]
                    else:
                        values = [tile.value(x, point) for x in term]
                        new = folds.combined(node, old, values, in_order=len(axes) == 1)
                    sums[at : at + width] = new if mask is TRUE else map(mask.where, new, old)
            return sums

        if is_inexact_sum(node):
            each = math.prod(step.unroll for axis, step in steps.items() if axis is not own)
            longest = max(self.plan.longest_sum // each, 2)
            steps = {axis: steps.get(axis, Stepping())._replace(longest=longest) for axis in axes}
        zeros = start * (len(results) * chains)
        sums = self._sum_runs(self._runs(node, steps), steps, body, accumulate, zeros)
        states = [sums[at : at + width] for at in range(0, len(sums), width)]
        totals = [
            _joined(node, states[at : at + chains], across_lanes=own is not None)
            for at in range(0, len(states), chains)
        ]
        for result, finals in zip(folds.results(node), zip(*totals)):
            self._values[result] = {(*p.values(),): x for p, x in zip(results, finals)}
        for kept, statement in saves.items():
            self._saved[kept] = load(statement.src[0], plain(statement.src[1]))

    def _single_points(self, axes: Sequence[Index]) -> Iterator["Tile"]:
        """A tile for each point of some unrolled ranges."""
        for point in self.points([axis for axis in axes if len(self.positions[axis]) > 1]):
            tile = self
            for axis, choice in point.items():
                tile = tile.at(axis, [self.positions[axis][choice]])
            yield tile

    def _sum_runs(
        self,
        runs: Sequence[Sequence[Index]],
        steps: Mapping[Index, Stepping],
        body: UOp,
        accumulate: TileBody,
        zeros: list[UOp],
    ) -> list[UOp]:
        def add_inner(tile: Tile, sums: list[UOp]) -> list[UOp]:
            inner = tile._sum_runs(runs[1:], steps, body, accumulate, zeros)
            return [total + part for total, part in zip(sums, inner)]

        return self.nest(runs[0], steps, [body], add_inner if runs[1:] else accumulate, zeros)

    def _runs(self, node: UOp, steps: Mapping[Index, Stepping]) -> list[list[Index]]:
        """A reduction's ranges in groups, each summed by itself to limit the rounding error."""
        runs: list[list[Index]] = [[]]
        additions = 1
        for axis in reversed(axes_of(node)):
            trips = -(-high(axis.extent) // steps.get(axis, Stepping()).lanes)
            additions *= trips
            if is_inexact_sum(node) and runs[0] and additions > self.plan.longest_sum:
                runs, additions = [[], *runs], trips
            runs[0].insert(0, axis)
        return runs

    def _plan_saves(self, body: UOp, axes: Sequence[Index]) -> dict[UOp, UOp]:
        """A store to scratch for each kept node that this loop is the first to compute."""
        saves = {}
        for node in self.plan.kept.intersection(level(body)).difference(self._saved):
            outer = [axis for axis in self._free(node) if axis not in axes]
            if all(map(self._is_single, outer)) and node.ranges.issuperset(axes):
                index = padded_index(axes)
                saves[node] = store(self.builder.scratch(node.dtype, points(axes)), index, node)
        return saves


def _joined(node: UOp, chains: Sequence[folds.State], across_lanes: bool) -> folds.State:
    """Combine the states of a reduction's independent accumulators, and optionally its lanes."""
    state = pairwise(partial(folds.combined, node), chains)
    while across_lanes and lanes_of(state[0]) > 1:
        lower, upper = zip(*map(halves, state))
        state = folds.combined(node, lower, upper)
    return state
