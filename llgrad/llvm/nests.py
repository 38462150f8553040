"""Plans for loop nests on a CPU: what to vectorize, unroll, keep and prefetch."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from llgrad.ir.dtype import FLOAT32, FLOAT64, is_complex, is_inexact, real_dtype
from llgrad.ir.graph import toposort
from llgrad.ir.index import Index, high, low, plain, stride
from llgrad.ir.ops import ELEMENTWISE, TRANSCENDENTAL, Op
from llgrad.ir.uop import TRUE, UOp
from llgrad.llvm.target import CPUTarget
from llgrad.lower.choices import Chooser, by_default
from llgrad.lower.fusion.costs import cost_of
from llgrad.lower.fusion.fuse import CHEAP
from llgrad.lower.kernel import address, axes_of, find, level, points, serial_axes, stores_of
from llgrad.lower.loops.access import WIDEST_SHUFFLED_STRIDE
from llgrad.lower.loops.tile import Plan, Stepping
from llgrad.lower.loops.vectors import power_of_two_above

# Costs are in simple instructions.
UNROLLED_COST = 96  # of a loop's body: more hides more latency, and takes longer to compile
MAX_UNROLL = 4
UNROLLS = (1, 2, 4, 8)  # that can be chosen instead
ACCUMULATORS = 8  # vectors: enough to keep two adders busy, and few enough for any register file
TILE_SUMS = 12  # or this many for a tile of results, which also share their loads
FAR_ROWS = 2  # of that tile, if they lie far apart: more would crowd a cache's sets
NEAR_STEP = 256  # elements
WORTH_UNROLLING = 1 << 13  # a kernel that costs less spends its time being called
SHORT_AXIS = 4  # a range this short is unrolled whole, which makes its masks and offsets constant
MARGINS_FROM = 6  # vectors in a row, from which those at its ends get code of their own
LONG_STREAM = 1024  # points: a prefetcher follows a page at a time
REPEATS = 8  # of a strided load, from which copying it to a better layout pays
WORTH_A_BRANCH = 32  # beside so much work, a test of whether any lane needs it costs little
LONGEST_SUM = 256  # additions into one accumulator


_NOT_JOINED = frozenset({Op.SIN, Op.COS, Op.TAN})  # their rare path is slow to compile


class Candidate(NamedTuple):
    cost: float
    axis: Index | None  # the one to vectorize


def _deciding_extents(nodes: Sequence[UOp]) -> set[Index]:
    """The ranges on which another's extent depends. They take one point at a time."""
    return {axis for node in find(Op.RANGE, nodes) for axis in node.ranges}


def _margins(nodes: Sequence[UOp], axis: Index, lanes: int) -> tuple[int, int]:
    """How far from a range's ends its own conditions change, if that is within a vector or two."""
    extent, ends = axis.extent, [0, 0]
    taps = {x for node in find(Op.RANGE_REDUCE, nodes) for x in axes_of(node)}
    if not isinstance(extent, int) or extent < MARGINS_FROM * lanes or axis in taps:
        return 0, 0
    for node in find(Op.NONNEGATIVE, nodes):
        index = plain(node.src[0])
        if isinstance(step := stride(index, axis), int) and step and node.ranges <= {axis, *taps}:
            worst = low(index - step * axis)
            failing = -(worst // step) if step > 0 else extent - 1 - worst // -step
            if failing <= 2 * lanes:
                ends[step < 0] = max(ends[step < 0], failing)
    return ends[0], ends[1]


def _lazy_branches(ast: UOp) -> dict[UOp, int]:
    """The WHEREs of which one source alone needs expensive work, as under a sparse mask."""
    nodes, found = toposort(ast), {}
    if sum(cost_of(x) for x in nodes if x.op in TRANSCENDENTAL) < WORTH_A_BRANCH:
        return {}
    for node in [x for x in find(Op.WHERE, nodes) if x.dtype in (FLOAT32, FLOAT64)]:
        for at in (2, 1):
            others = node.src[:at] + node.src[at + 1 :]
            needed = set(toposort(ast, sources=lambda x: others if x is node else x.src))  # noqa: B023
            own = [x for x in level(node.src[at]) if x not in needed and x.op in TRANSCENDENTAL]
            # Nothing leaves a branch, so work that a loop does only once would be repeated.
            if sum(map(cost_of, own)) >= WORTH_A_BRANCH and all(
                x.ranges == node.ranges for x in own
            ):
                found[node] = at
    return found


def _is_near(load: UOp, axis: Index) -> bool:
    """Whether a step along a range stays in one stream of a load."""
    step = stride(address(load), axis)
    return isinstance(step, int) and abs(step) < NEAR_STEP


class NestPlanner:
    """Chooses by a count of instructions, in which loop-invariant work counts once."""

    def __init__(self, ast: UOp, target: CPUTarget, unrolled: Index | None = None) -> None:
        """`unrolled` is a range of a few whole vectors, which must be taken in one step."""
        self.ast, self.target, self.unrolled = ast, target, unrolled
        self.choose: Chooser = by_default  # for the steps
        self.axes, self.stores = axes_of(ast), stores_of(ast)
        self.nodes, self.top = toposort(ast), level(*self.stores)
        self.scanned = [
            a for a in self.axes for x in find(Op.RANGE_SCAN, self.top) if x.src[1] is a
        ]
        self.single = _deciding_extents(self.nodes)
        self.parallel = [a for a in self.axes if a not in (*serial_axes(ast), *self.scanned)]
        accessed = [node.dtype for node in self.nodes if node.op in (Op.PARAM, Op.SCRATCH)]
        floats = [max(real_dtype(x.dtype).itemsize, 4) for x in self.nodes if is_inexact(x.dtype)]
        sums = [node.dtype for node in find(Op.RANGE_REDUCE, self.nodes)]
        widest = max(floats or [dtype.itemsize for dtype in accessed + sums], default=8)
        self.lanes = target.vector_bytes // widest
        self._folds: dict[UOp, Candidate] = {}
        candidates = [unrolled] if unrolled else [*self._wide(self.parallel), None]
        choices = [Candidate(self._cost(self.top, axis), axis) for axis in candidates]
        self.cost, self.vector = min(choices, key=lambda choice: choice.cost)
        self.transposed = self._transposed_axis()

    # Costs

    def _wide(self, axes: Sequence[Index]) -> list[Index]:
        """Those that may take several points at a time, innermost first."""
        return [axis for axis in reversed(axes) if axis not in self.single]

    def lanes_along(self, axis: Index) -> int:
        return min(self.lanes, power_of_two_above(high(axis.extent)))

    def _cost(self, nodes: Sequence[UOp], vector: Index | None) -> float:
        cost = 0.0
        for node in nodes:
            across = vector if vector in node.ranges else None
            if node.op is Op.RANGE_REDUCE:
                cost += self._fold_cost(node, across) if across else self._fold_choice(node).cost
            elif node.op in (Op.LOAD, Op.STORE):
                cost += self._access_cost(node, across) * self._count(node.ranges, across)
            elif node.op in ELEMENTWISE or node.op in (
                Op.NONNEGATIVE,
                Op.RANGE_SCAN,
                Op.ARGEXTREME,
            ):
                cost += cost_of(node) * self._count(node.ranges, across)
        return cost

    def _count(self, axes: frozenset[Index], vector: Index | None) -> float:
        if vector is None:
            return points(axes)
        extent = high(vector.extent)
        return points(axes) / extent * math.ceil(extent / self.lanes)

    def _fold_cost(self, node: UOp, vector: Index | None) -> float:
        steps = self._count(node.ranges.union(axes_of(node)), vector)
        return steps + self._cost(level(node.src[0]), vector)

    def _fold_choice(self, node: UOp) -> Candidate:
        """The best for a reduction that is computed one result at a time."""
        if node not in self._folds:
            choices = [Candidate(self._fold_cost(node, None), None)]
            for axis in self._wide(axes_of(node)):
                across_lanes = 2 * math.log2(self.lanes_along(axis)) * points(node.ranges)
                choices.append(Candidate(self._fold_cost(node, axis) + across_lanes, axis))
            self._folds[node] = min(choices, key=lambda choice: choice.cost)
        return self._folds[node]

    def _access_cost(self, node: UOp, vector: Index | None) -> float:
        if vector is None or (step := stride(address(node), vector)) == 1:
            return 1
        lanes = self.lanes_along(vector)
        if node.op is Op.STORE:
            return 3 * lanes
        if step == -1 or (isinstance(step, int) and 1 < step <= WIDEST_SHUFFLED_STRIDE):
            return 2 * abs(step)
        return 1 + math.log2(lanes) if self._contiguous_axis(node, vector) else 2 * lanes

    def _contiguous_axis(self, node: UOp, vector: Index) -> Index | None:
        """A range along which a strided load can read squares, to turn them."""
        if node.src[2] is not TRUE or stride(address(node), vector) is None:
            return None
        if node not in self.top or find(Op.RANGE_REDUCE, self.top) or self.scanned:
            return None
        long = [a for a in self._wide(self.parallel) if high(a.extent) >= self.lanes_along(vector)]
        return next((axis for axis in long if stride(address(node), axis) == 1), None)

    def _transposed_axis(self) -> Index | None:
        if (vector := self.vector) is None:
            return None
        loads = [x for x in find(Op.LOAD, self.top) if stride(address(x), vector) not in (0, 1, -1)]
        return next(filter(None, (self._contiguous_axis(node, vector) for node in loads)), None)

    def badly_laid_out(self) -> tuple[UOp, Index] | None:
        """A load that is strided along its vectorized range, and repeated enough to copy first."""
        outputs = [statement.src[0] for statement in self.stores]
        folds = find(Op.RANGE_REDUCE, self.nodes)
        looped = [axis for fold in folds for axis in axes_of(fold) if not self._is_short(axis, 0)]
        for fold, vector in self._vector_axes(self.top, self.vector):
            for node in find(Op.LOAD, level(fold.src[0])):
                strided = vector and stride(address(node), vector) not in (None, -1, 0, 1)
                repeats = points(fold.ranges.union(axes_of(fold)) - node.ranges)
                simple = node.src[0] not in outputs and not find(Op.RANGE_REDUCE, level(node))
                around = self.axes[: self.axes.index(vector)] if vector in self.axes else ()
                hoisted = node.ranges.isdisjoint(looped) and node.ranges.issuperset(around)
                if vector and strided and simple and repeats >= REPEATS and not hoisted:
                    return node, vector
        return None

    def _vector_axes(
        self, nodes: Sequence[UOp], outer: Index | None
    ) -> Iterator[tuple[UOp, Index | None]]:
        """Each reduction, and the range that is vectorized within it: an outer one, or its own."""
        for fold in find(Op.RANGE_REDUCE, nodes):
            vector = outer if outer in fold.ranges else self._fold_choice(fold).axis
            yield fold, vector
            yield from self._vector_axes(level(fold.src[0]), vector)

    # Steps

    def steps(self) -> dict[Index, Stepping]:
        """How the kernel's own ranges step."""
        vector, steps = self.vector, {}
        if vector is None:
            if self.parallel and self._gains_from_company(self.parallel[-1]):
                steps[self.parallel[-1]] = Stepping(1, self.choose("unroll", MAX_UNROLL, UNROLLS))
                if len(self.parallel) > 1 and self._shares_a_factor(*self.parallel[-2:]):
                    rows = self.target.vector_registers // (2 * MAX_UNROLL)
                    steps[self.parallel[-2]] = Stepping(1, self.choose("rows", rows, (1, 2, 4)))
            return steps
        lanes = self.lanes_along(vector)
        if self.transposed is not None:
            line = max(self.target.cache_line // self.target.vector_bytes, 1)
            line = self.choose("unroll", line, UNROLLS[:-1])
            return {vector: Stepping(lanes, line), self.transposed: Stepping(1, lanes)}
        if vector is self.unrolled:
            return {vector: Stepping(lanes, high(vector.extent) // lanes)}
        size = self.code_size(self.top, vector)
        for axis in self.parallel[self.parallel.index(vector) + 1 :]:
            if self._is_short(axis, size):
                steps[axis] = Stepping(1, high(axis.extent))
                size *= high(axis.extent)
        # A fold's additions wait for each other unless several vectors are in flight.
        waits = any(vector in node.ranges for node in find(Op.RANGE_REDUCE, self.top))
        joined = not steps and self._may_join(self.nodes, vector)
        unroll = MAX_UNROLL if joined else self._unroll(size // 2 if waits else size)
        conditions = [x for x in find(Op.NONNEGATIVE, self.nodes) if vector in x.ranges]
        if waits and conditions and high(vector.extent) < MARGINS_FROM * lanes:
            unroll, joined = -(-high(vector.extent) // lanes), False  # which makes them constant
        steps[vector] = Stepping(lanes, self.choose("unroll", unroll, UNROLLS), joined)
        return steps | self._companions(vector, steps, size) if waits else steps

    def _companions(
        self, vector: Index, steps: dict[Index, Stepping], size: int
    ) -> dict[Index, Stepping]:
        """Outer ranges to unroll as well, where a long reduction has too few sums in flight."""
        node, *others = find(Op.RANGE_REDUCE, self.nodes)
        is_plain = not (others or self.scanned or serial_axes(self.ast))
        if not is_plain or self.cost < WORTH_UNROLLING or points(axes_of(node)) <= SHORT_AXIS:
            return {}
        sums = math.prod(min(x.unroll, -(-high(a.extent) // x.lanes)) for a, x in steps.items())
        loads = [x for x in find(Op.LOAD, level(node.src[0])) if vector in x.ranges]
        is_shuffled = any(stride(address(x), vector) != 1 for x in loads)
        room = min(MAX_UNROLL if is_shuffled else TILE_SUMS, UNROLLED_COST // size) // sums
        axes = [a for a in self._wide(self.parallel) if a not in steps and a in node.ranges]
        more = {}
        # First those along which a vector's load is shared.
        for axis in sorted(axes, key=lambda axis: all(axis in x.ranges for x in loads)):
            if not all(_is_near(x, axis) for x in loads):
                room = min(room, FAR_ROWS)
            if room > 1 and isinstance(axis.extent, int):
                tiles = -(-axis.extent // room)
                more[axis] = Stepping(1, -(-axis.extent // tiles))
                room //= more[axis].unroll
        return more

    def _may_join(self, nodes: Sequence[UOp], vector: Index) -> bool:
        """Whether wider vectors would only repeat each instruction."""
        varying = [node for node in nodes if vector in node.ranges]
        if self.cost < WORTH_UNROLLING or any(is_complex(node.dtype) for node in varying):
            return False
        accesses = [node for node in varying if node.op in (Op.LOAD, Op.STORE)]
        contiguous = all(stride(address(node), vector) == 1 for node in accesses)
        return contiguous and _NOT_JOINED.isdisjoint(node.op for node in varying)

    def _is_short(self, axis: Index, size: int) -> bool:
        extent = axis.extent
        if not isinstance(extent, int) or axis in self.single:
            return False
        return extent <= SHORT_AXIS and size * extent <= UNROLLED_COST

    def _unroll(self, size: int) -> int:
        if self.cost < WORTH_UNROLLING:
            return 1
        return min(MAX_UNROLL, power_of_two_above(UNROLLED_COST // max(size, 1) + 1) // 2 or 1)

    def code_size(self, nodes: Sequence[UOp], vector: Index) -> int:
        size = 0.0
        for node in (node for node in nodes if vector in node.ranges):
            if node.op is Op.RANGE_REDUCE:
                size += 1 + self.code_size(level(node.src[0]), vector)
            elif node.op in (Op.LOAD, Op.STORE):
                size += self._access_cost(node, vector)
            elif node.op in ELEMENTWISE:
                size += cost_of(node)
        return int(size)

    def _gains_from_company(self, axis: Index) -> bool:
        """Whether to reduce neighbouring points along `axis` together.

        They may read a common vector, or long rows, which come faster as several streams.
        """
        folds = find(Op.RANGE_REDUCE, self.top)
        if len(folds) != 1 or self.cost < WORTH_UNROLLING or len(self.nodes) > UNROLLED_COST // 2:
            return False
        loads = find(Op.LOAD, toposort(folds[0].src[0])) if axis not in self.single else []
        far = points([*self.axes, *axes_of(folds[0])]) > self.target.l2_bytes
        far = far and points(axes_of(folds[0])) >= LONG_STREAM
        return any(x.ranges - folds[0].ranges and (far or axis not in x.ranges) for x in loads)

    def _shares_a_factor(self, first: Index, second: Index) -> bool:
        """Whether a tile of results over two ranges needs only a load for each row and column."""
        loads = find(Op.LOAD, toposort(find(Op.RANGE_REDUCE, self.top)[0].src[0]))
        return first not in self.single and not any({first, second} <= x.ranges for x in loads)

    def plan(self, steps: dict[Index, Stepping], ast: UOp | None = None) -> Plan:
        """The whole plan. `ast` is the kernel after its ranges were cut into tasks."""
        plan = Plan(steps, in_order=True, wide_scans=True, longest_sum=LONGEST_SUM)
        vector = next((axis for axis, stepping in steps.items() if stepping.lanes > 1), None)
        rows = math.prod(stepping.unroll for stepping in steps.values())
        top = level(*stores_of(ast or self.ast))
        self.single |= _deciding_extents(
            toposort(*top)
        )  # a reduction may run over a range that was cut
        for fold, across in self._vector_axes(top, vector):
            plan.fold_steps.setdefault(fold, self._fold_steps(fold, across, 1 if vector else rows))
        plan.kept = self._kept(top, plan)
        plan.lazy = {} if plan.kept else _lazy_branches(ast or self.ast)
        if vector is not None and self.cost >= WORTH_UNROLLING:
            plan.margins[vector] = _margins(toposort(*top), vector, steps[vector].lanes)
        return plan

    def _fold_steps(self, fold: UOp, vector: Index | None, rows: int) -> dict[Index, Stepping]:
        """How a reduction's ranges step, when it computes `rows` results at once."""
        body, steps = level(fold.src[0]), {}
        size = self.code_size(body, vector) if vector else len(body)
        for axis in reversed(axes_of(fold)):
            if axis is not vector and self._is_short(axis, size):
                steps[axis] = Stepping(1, high(axis.extent))
                size *= high(axis.extent)
        if vector is None or vector not in axes_of(fold):
            return steps
        lanes, extent = self.lanes_along(vector), high(vector.extent)
        chains = self.choose("accumulators", max(min(MAX_UNROLL, ACCUMULATORS // rows), 1), UNROLLS)
        # A sum has one width throughout, so wide vectors would be wasted on a short tail.
        fits = extent % (lanes * chains) == 0 or extent >= 8 * lanes * chains
        if fits and self._may_join(toposort(fold.src[0]), vector):
            return steps | {vector: Stepping(lanes * chains)}
        unroll = min(self._unroll(size), chains, max(extent // lanes, 1))
        return steps | {vector: Stepping(lanes, unroll)}

    def _kept(self, top: Sequence[UOp], plan: Plan) -> frozenset[UOp]:
        """Expensive values that several loops along one row need."""
        loops = [top, *[level(node.src[0]) for node in plan.fold_steps]]
        uses = Counter(node for nodes in loops for node in nodes if node.op in ELEMENTWISE)
        shared = {node for node, count in uses.items() if count > 1}
        last = {x for nodes in loops for n in nodes if n not in shared for x in n.src} & shared
        longest = self.target.l2_bytes // 2
        return frozenset(
            node
            for node in last
            if sum(cost_of(x) for x in level(node) if x in shared) > CHEAP
            and any(
                node.ranges.issuperset(axes_of(fold))
                and points(axes_of(fold)) * node.dtype.itemsize <= longest
                for fold in plan.fold_steps
            )
        )

    def order(self) -> list[Index]:
        return [axis for axis in self.axes if axis not in self.scanned] + self.scanned


def plan_copy(ast: UOp, target: CPUTarget) -> tuple[Sequence[Index], Plan]:
    """The plan for a small nest within a task."""
    planner = NestPlanner(ast, target)
    order = planner.order()
    if planner.transposed is not None:  # read along the lines
        order.sort(key=lambda axis: axis is planner.transposed)
    return order, planner.plan(planner.steps())
