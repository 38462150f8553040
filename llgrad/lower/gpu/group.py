"""Tiles for a work-group, whose work-items share out the points of some ranges.

Every work-item runs the same loops, so that all of them reach each barrier. Where one has no
point, its loads and stores are masked.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple

from llgrad.ir.dtype import UNSIGNED, DType, is_complex, is_float
from llgrad.ir.index import (
    Index,
    ceil_div,
    free_ranges,
    high,
    new_coordinate,
    nonnegative,
    product,
    unravel,
)
from llgrad.ir.ops import Op, Size
from llgrad.ir.uop import TRUE, UOp, both, identity
from llgrad.lower.kernel import find, is_inexact_sum, level
from llgrad.lower.loops.access import Point, Position
from llgrad.lower.loops.builder import Builder
from llgrad.lower.loops.tile import UNBLOCKED, Plan, Tile
from llgrad.lower.loops.vectors import (
    combine_all,
    combine_lanes,
    first_lanes,
    lane,
    splat,
    stack,
)
from llgrad.lower.machine import lanes_of

WIDEST_ROUND = 16  # values that a work-item reads between two barriers


class Team(NamedTuple):
    """`size` work-items of a group, `stride` apart. Both are powers of two."""

    size: int = 1
    stride: int = 1


class Spread(NamedTuple):
    """How a team covers some ranges: each member takes `unroll` vectors of `lanes` in a step.

    The ranges count as one, in row-major order. If there are several, the lanes must divide the
    last one's extent.
    """

    team: Team = Team()
    lanes: int = 1
    unroll: int = 1

    @property
    def vectors(self) -> int:
        return self.team.size * self.unroll


# Returns the scalar of the work-item whose number is this one's XOR a distance.
Exchange = Callable[[Builder, UOp, int], UOp]


@dataclass
class GroupPlan(Plan):
    items: int = 1  # in the group
    # For each reduction that a team computes: its ranges, in the order to take them, and how.
    spreads: dict[UOp, tuple[Sequence[Index], Spread]] = field(default_factory=dict)
    exchange: Exchange | None = None
    subgroup: int = 1  # `exchange` works only for distances below this
    # Local memory in which teams combine their values.
    areas: dict[tuple[DType, int], UOp] = field(default_factory=dict)

    def member(self, team: Team) -> Size:
        """This work-item's place in its team."""
        return new_coordinate("item", self.items) // team.stride % team.size


# Takes a tile for each vector of one step and the carried values, and gives their next values.
StepBody = Callable[[list["GroupTile"], list[UOp]], Sequence[UOp] | None]


def count_vectors(axes: Sequence[Index], lanes: int) -> Size:
    return product(_in_vectors(axes, lanes))


def _in_vectors(axes: Sequence[Index], lanes: int) -> tuple[Size, ...]:
    return tuple([ceil_div(axis.extent, lanes if axis is axes[-1] else 1) for axis in axes])


class GroupTile(Tile):
    """A tile in which any position may be masked, not only a vector's."""

    plan: GroupPlan

    def exists(self, axes: Sequence[Index], point: Point | None = None) -> UOp:
        """Whether this work-item has a point of some ranges."""
        masks = [self.positions[axis][point[axis] if point else 0].mask for axis in axes]
        return reduce(both, dict.fromkeys(masks), TRUE)

    def condition(self, node: UOp, point: Point) -> UOp:
        scalar = [axis for axis in self._free(node) if self.positions[axis][0].lanes == 1]
        return both(self.exists(scalar, point), super().condition(node, point))

    def place(
        self, axes: Sequence[Index], lanes: int, number: Size, whole: bool = False
    ) -> "GroupTile":
        """The tile at one vector of some ranges. It is `whole` if the vector is known to exist."""
        shape = tuple([self.size(extent) for extent in _in_vectors(axes, lanes)])
        mask = TRUE if whole else nonnegative(product(shape) - 1 - number)
        tile = self
        for axis, index in zip(axes, unravel(number, shape)):
            if axis is not axes[-1] or lanes == 1:
                position = Position(index, 1, mask if axis is axes[0] else TRUE)
            elif whole or (extent := self.size(axis.extent)) % lanes == 0:
                # The other masks keep loads from being widened or transposed.
                position = Position(index * lanes, lanes, both(self._scalar_masks(), mask))
            else:
                tail = first_lanes(extent - index * lanes, lanes)
                position = Position(index * lanes, lanes, both(self._scalar_masks(), tail))
            tile = tile.at(axis, [position])
        return tile

    def step(
        self, axes: Sequence[Index], spread: Spread, start: Size, whole: bool = False
    ) -> list["GroupTile"]:
        """This work-item's tiles in the step that begins at vector number `start`."""
        first = start + self.plan.member(spread.team)
        count = high(self.size(count_vectors(axes, spread.lanes)) - start)
        offsets = range(0, min(spread.vectors, count), spread.team.size)
        return [self.place(axes, spread.lanes, first + offset, whole) for offset in offsets]

    def share(
        self,
        axes: Sequence[Index],
        spread: Spread,
        body: StepBody,
        carried: Sequence[UOp] = (),
        longest: int = UNBLOCKED,
    ) -> list[UOp]:
        """Run `body` at each step of a team along some ranges.

        One step makes no loop, so what several passes over a short row compute stays in registers.
        If `body` only adds to the carried values, it does so for about `longest` steps in a row.
        """
        count, size = self.size(count_vectors(axes, spread.lanes)), spread.vectors
        if high(count) <= size:
            return list(body(self.step(axes, spread, 0), list(carried)) or ())
        main = self.size(product([axis.extent for axis in axes])) // (size * spread.lanes) * size
        whole = lambda start, values: body(self.step(axes, spread, start, True), values)
        values = self.builder.sum_loop(main, size, whole, carried, longest)
        if not isinstance(count - main, int):
            spread = spread._replace(unroll=1)
        tail = lambda start, values: body(self.step(axes, spread, start), values)
        return self.builder.loop(main, count, spread.vectors, tail, values)

    def hoist(self, roots: Sequence[UOp], axes: Sequence[Index]) -> None:
        """Evaluate the reductions that don't depend on `axes`, before the loop over those."""
        self.evaluate(*self._invariant_reductions(roots, frozenset(axes)))

    def fetch(self, roots: Sequence[UOp]) -> None:
        """Issue the loads that `roots` need, so that their latencies overlap."""
        for node in find(Op.LOAD, level(*roots)):
            if not find(Op.RANGE_REDUCE, level(node)):
                self.evaluate(node)
                for point in self.points(self._free(node)):
                    if (value := self.value(node, point)).op is Op.LOAD and not value.arg.pin:
                        self.builder.emit(value)

    def only(self, node: UOp) -> UOp:
        """The value of a node whose ranges each have one position."""
        self.evaluate(node)
        return self.value(node, dict.fromkeys(free_ranges(node), 0))

    def assume(self, node: UOp, value: UOp) -> None:
        """Set the value of a node whose ranges each have one position."""
        self.define(node, lambda _: value)

    def _scalar_masks(self) -> UOp:
        return self.exists([axis for axis, (at, *_) in self.positions.items() if at.lanes == 1])

    def _reduce(self, node: UOp) -> None:
        if node not in self.plan.spreads:
            return super()._reduce(node)
        body, combine, (axes, spread) = node.src[0], node.arg, self.plan.spreads[node]
        outer = self.vector_axis(node)
        lanes = self.positions[outer][0].lanes if outer else spread.lanes
        fused = combine is Op.ADD and body.op is Op.MUL and is_float(body.dtype)
        self.hoist([body], axes)

        def accumulate(tiles: list[GroupTile], sums: list[UOp]) -> list[UOp]:
            for tile in tiles:
                tile.fetch([body])
            for at, tile in enumerate(tiles):
                old = sums[at % len(sums)]
                if fused:
                    new = tile.only(body.src[0]).apply(Op.FMA, tile.only(body.src[1]), old)
                else:
                    new = old.apply(combine, tile.only(body))
                mask = tile.exists(axes)
                sums[at % len(sums)] = new if mask is TRUE else mask.where(new, old)
            return sums

        # Several sums round less than one does.
        chains = max(min(spread.unroll, 4 // lanes), 1)
        start = [splat(identity(combine, node.dtype), lanes)] * chains
        longest = max(self.plan.longest_sum * chains // spread.unroll, 2)
        longest = longest if is_inexact_sum(node) else UNBLOCKED
        total = combine_all(combine, self.share(axes, spread, accumulate, start, longest))
        total = total if outer else combine_lanes(combine, total)
        result = combine_team(self.builder, self.plan, spread.team, combine, total)
        self.assume(node, result)
        return None


def write_together(tiles: Sequence[GroupTile], stores: Sequence[UOp]) -> None:
    """Run stores in several tiles, with all loads first."""
    for tile in tiles:
        tile.fetch(stores)
    for tile in tiles:
        tile.write(stores)


def combine_team(builder: Builder, plan: GroupPlan, team: Team, combine: Op, value: UOp) -> UOp:
    """Combine one value from each of a team, in a fixed order. Every member gets the result.

    The whole group must run this together.
    """
    if plan.exchange is not None:
        while team.size > 1 and team.stride < plan.subgroup:
            parts = [lane(value, at) for at in range(lanes_of(value))]
            theirs = stack([plan.exchange(builder, part, team.stride) for part in parts])
            value, team = value.apply(combine, theirs), Team(team.size // 2, team.stride * 2)
    lanes, item = lanes_of(value), new_coordinate("item", plan.items)
    # Bits are passed, so that there are few kinds of area.
    bits = value.dtype if is_complex(value.dtype) else UNSIGNED[value.dtype.itemsize]
    while team.size > 1:
        area = plan.areas.get((bits, lanes))
        if area is not None or builder.loop_depth:
            builder.barrier()  # others may still be reading it
        if area is None:
            area = plan.areas[bits, lanes] = builder.scratch(bits, plan.items * lanes, shared=True)
        builder.store(area, item * lanes, value.bitcast(bits), lanes)
        builder.barrier()
        part = Team(min(team.size, WIDEST_ROUND), team.stride)
        first = item - plan.member(part) * part.stride
        places = [(first + at * part.stride) * lanes for at in range(part.size)]
        values = [builder.load(area, place, lanes).bitcast(value.dtype) for place in places]
        value = combine_all(combine, values)
        team = Team(team.size // part.size, team.stride * part.size)
    return value
