"""Array statements: tensor-stage graphs over a routine's views, written out as loops."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from llgrad.ir.dtype import is_inexact
from llgrad.ir.graph import toposort
from llgrad.ir.index import Index, high, low, ravel, unravel
from llgrad.ir.ops import (
    ELEMENTWISE,
    MOVEMENT,
    Op,
    Param,
    Shape,
    Size,
    Transform,
)
from llgrad.ir.shape import numel
from llgrad.ir.uop import FALSE, GRAD, TRUE, UOp, const, identity
from llgrad.lower.backend import Registers
from llgrad.lower.complex import on_parts
from llgrad.lower.control import fourier
from llgrad.lower.control.assignments import (
    Assignment,
    graph_sources,
    is_elementwise_rule,
    is_expensive,
    is_large,
    is_scalar,
    memory_order,
)
from llgrad.lower.control.builder import RoutineBuilder, select
from llgrad.lower.control.dependence import obstacle
from llgrad.lower.control.memory import Block, Layout, View, row_major, whole
from llgrad.lower.control.reductions import (
    UNROLLED_EXTENT,
    Memo,
    Reducer,
    allocate_totals,
    column_axis,
    fixed_count,
    reduce_by_rows,
    with_index,
)
from llgrad.lower.control.routine import Loop, Statement, walk
from llgrad.lower.control.writer import LoopWriter
from llgrad.lower.fourier import transform_of
from llgrad.lower.indexing import NodeElement, moved, pieces
from llgrad.lower.kernel import WIDER

# Up to this many elements are written out with no loop, so that they stay in registers.
UNROLLED_ELEMENTS = 12
MAX_SORTED = 128  # elements in a line. Its time is quadratic, but has no branches
_STORED = (Op.SCAN, Op.UPDATE, Op.ARGSORT, Op.COMPOSITE)  # one element takes all the others


class Expander:
    """Writes array statements out as loops of scalar loads and stores."""

    def __init__(
        self,
        builder: RoutineBuilder,
        constant: Callable[[UOp], View],
        table: Callable[[Any], View],
        limit: type[BaseException],
    ) -> None:
        """`constant` gives a buffer's memory, and `table` an ndarray's. `limit` is raised for an
        operation with no loops."""
        self._table = table
        self._builder, self._constant, self._limit = builder, constant, limit
        self._leaves: dict[tuple[View, bool], UOp] = {}
        self.views: dict[UOp, View] = {}
        self.assignments: dict[Statement, Assignment] = {}  # the one that a statement is part of
        self._ready: dict[UOp, View | UOp] = {}  # computed ahead, for the current statement
        self._siblings: dict[UOp, list[UOp]] = {}  # its reductions that can share a loop

    def read(self, view: View) -> UOp:
        """A leaf node that reads a view at the time when the node is computed."""
        key = view, (needs_gradient := self._builder.needs_gradient and is_inexact(view.dtype))
        if key not in self._leaves:
            param = Param(len(self._leaves), 1, view.shape, needs_gradient)
            self._leaves[key] = node = UOp(Op.PARAM, view.dtype, (), param)
            self.views[node] = view
        return self._leaves[key]

    def memory(self, node: UOp) -> View | None:
        """The view that a leaf reads, or None for a scalar."""
        return self.views.get(node) if node.buffer is None else self._constant(node)

    def reads(self, node: UOp, block: Block) -> bool:
        views = [self.views.get(x) for x in toposort(node, sources=graph_sources)]
        blocks = dict.fromkeys(view.block for view in views if view is not None)
        return any(self._builder.may_overlap(other, block) for other in blocks)

    # Statements

    def scalar(self, node: UOp) -> UOp:
        """Compute a node with one element, and return that as a scalar."""
        if is_large(node):
            return self._builder.load(self.stored(node).element((0,) * len(node.shape)))
        self._ready = {}
        return self._single(node)

    def stored(self, node: UOp) -> View:
        """Compute a node into new row-major memory."""
        self._ready, first = {}, len(self._builder.body)
        self._note(first, view := self._stored(node), node)
        return view

    def assign(self, view: View, node: UOp) -> None:
        """Emit `view[...] = node`, through a copy if they may overlap.

        Shapes and dtypes must match.
        """
        self._ready, first = {}, len(self._builder.body)
        self._assign(view, node)
        self._note(first, view, node)

    def _note(self, first: int, view: View, node: UOp) -> None:
        self.assignments.update(dict.fromkeys(self._builder.body[first:], Assignment(view, node)))

    def _assign(self, view: View, node: UOp) -> None:
        builder = self._builder
        if node.op is Op.UPDATE and self.views.get(node.src[0]) == view:
            apart = [
                self.read(self._stored(x)) if self.reads(x, view.block) else x for x in node.src[1:]
            ]
            self._scatter(view, node.replace((node.src[0], *apart)))
            return
        self._prepare(node)
        direct: list[Statement] = []
        with builder.inside(direct):
            self._fill(view, node)
        loops = [x for x in walk(direct) if isinstance(x, Loop) and not x.folds]
        if self.reads(node, view.block) and any(map(obstacle, loops)):
            self._fill(copy := builder.allocate(node.dtype, node.shape), node)
            self._fill(view, self.read(copy))
        else:
            for statement in direct:
                builder.emit(statement)

    def _single(self, node: UOp) -> UOp:
        self._prepare(node)
        return self._value(NodeElement(node, (0,) * len(node.shape)), {})

    def _stored(self, node: UOp) -> View:
        if node.op is Op.UPDATE:
            self._scatter(view := self._stored(node.src[0]), node)
            return view
        if transform := transform_of(node):
            return self._transformed(node, transform)
        if node.op in _STORED:
            self._prepare(node.src[0])
        else:
            self._prepare(node)
        view = self._builder.allocate(node.dtype, node.shape)
        {Op.SCAN: self._scan, Op.ARGSORT: self._sort}.get(node.op, self._fill)(view, node)
        return view

    def _transformed(self, node: UOp, transform: Transform) -> View:
        x, y = self._stored(node.src[0]), self._builder.allocate(node.dtype, node.shape)
        axis, (given, found) = len(y.shape) - 1 - node.arg.composite.inner, transform.extents
        outer, inner = numel(y.shape[:axis]), numel(y.shape[axis + 1 :])
        views = [
            whole(Layout(view.block, view.dtype, 0, row_major(shape)), shape)
            for view, shape in ((x, (outer, inner, given)), (y, (outer, found, inner)))
        ]
        fourier.FourierLoops(LoopWriter(self._builder, Registers()), self._table, *views).write(
            transform
        )
        return y

    def _prepare(self, root: UOp, is_repeated: bool = False) -> None:
        """Compute ahead the nodes that have no elementwise form, or are expensive and broadcast."""
        pending, seen, groups = [(root, is_repeated)], set(), dict[object, list[UOp]]()
        while pending:
            node, is_repeated = visit = pending.pop()
            if visit in seen or node in self._ready:
                continue
            seen.add(visit)
            is_costly = is_repeated and node.op not in MOVEMENT and is_expensive(node)
            if node.op in _STORED or is_costly:
                is_single = numel(node.shape) == 1 and node.op not in _STORED
                self._ready[node] = self._single(node) if is_single else self._stored(node)
                continue
            if node.op is Op.RESHAPE and self._needs_division(node):
                self._ready[node.src[0]] = self._stored(node.src[0])
            spreads = node.op in ELEMENTWISE or node.op in (
                Op.CUSTOM,
                Op.EXPAND,
                Op.WINDOW,
                Op.GATHER,
            )
            for source in graph_sources(node):
                repeats = spreads and numel(source.shape) != numel(node.shape)
                pending.append((source, is_repeated or repeats))
            if node.op is Op.REDUCE:
                groups.setdefault((node.src[0].shape, node.arg.axes), []).append(node)
        for group in reversed(groups.values()):  # from the innermost
            group = [node for node in dict.fromkeys(group) if node not in self._ready]
            self._siblings.update(dict.fromkeys(group, group))
            across = column_axis(self._builder, self._value, *group) if len(group) == 1 else None
            if across is not None:
                self._ready[group[0]] = self._by_rows(group[0], across)

    def _needs_division(self, reshape: UOp) -> bool:
        """Whether a RESHAPE joins long axes that aren't contiguous, so indexing must divide."""
        before, after = ([n for n in x.shape if n != 1] for x in (reshape.src[0], reshape))
        if len(after) >= len(before) or fixed_count(after) <= UNROLLED_ELEMENTS:
            return False
        sources = lambda x: () if x in self._ready else graph_sources(x)
        for part in toposort(reshape.src[0], sources=sources):
            if (view := self._ready.get(part, self.views.get(part))) is None:
                is_moved = part.op in MOVEMENT and part.op is not Op.RESHAPE
                if is_moved and numel(part.src[0].shape) != 1:
                    return True
            elif isinstance(view, View) and view.strides != row_major(view.shape):
                return True
        return False

    def _by_rows(self, node: UOp, across: int) -> View:
        totals = allocate_totals(self._builder, node)
        by_rows = partial(reduce_by_rows, self._builder, self._value, node, totals)
        fill = lambda point: by_rows(point(0), across)
        self._lines(node.shape, across, fill)
        return totals

    def _each(
        self, shape: Shape, order: Sequence[int], body: Callable[[list[Shape]], None]
    ) -> None:
        """Loops over a shape. `body` gets a few neighbouring points at a time."""
        looped = [axis for axis in order if shape[axis] != 1]
        if fixed_count(shape) <= UNROLLED_ELEMENTS:
            looped = []
        elif fixed_count([shape[looped[-1]]]) <= UNROLLED_EXTENT:
            looped.pop()

        def enter(axes: list[int], counters: dict[int, Size]) -> None:
            if axes:
                deeper = lambda counter, _: enter(axes[1:], {**counters, axes[0]: counter})
                self._builder.loop(shape[axes[0]], deeper)
                return
            choices = [
                [counters[k]] if k in counters else range(low(n)) for k, n in enumerate(shape)
            ]
            body(list(itertools.product(*choices)))

        enter(looped, {})

    def _fill(self, view: View, node: UOp) -> None:
        def write(points: list[Shape]) -> None:
            memo: Memo = {}
            values = [self._value(NodeElement(node, point), memo) for point in points]
            for point, value in zip(points, values):
                self._builder.store(view.element(point), value)

        self._each(view.shape, memory_order(view), write)

    def _scatter(self, view: View, update: UOp) -> None:
        builder, (_, positions, values) = self._builder, update.src
        self._prepare(positions)
        self._prepare(values, numel(values.shape) != numel(positions.shape))

        def write(points: list[Shape]) -> None:
            for point in points:
                place = NodeElement(positions, point)
                flat = self._position(self._value(place, {}), numel(view.shape))
                element = view.element(unravel(flat, view.shape))
                value = self._value(place.of(values), {})
                if update.arg.combine is not None:
                    value = builder.load(element).apply(update.arg.combine, value)
                builder.store(element, value)

        self._each(positions.shape, range(len(positions.shape)), write)

    def _lines(
        self, shape: Shape, axis: int, body: Callable[[Callable[[Size], Shape]], None]
    ) -> None:
        """Loop over the lines along an axis.

        `body` gets a function from a position to its point.
        """

        def each(points: list[Shape]) -> None:
            for point in points:
                body(partial(with_index, point, axis))

        self._each((*shape[:axis], 1, *shape[axis + 1 :]), range(len(shape)), each)

    def _scan(self, view: View, scan: UOp) -> None:
        builder, combine, (axis,) = self._builder, scan.arg.combine, scan.arg.axes
        wide = WIDER.get(scan.dtype, scan.dtype) if combine is Op.ADD else scan.dtype

        def line(point: Callable[[Size], Shape]) -> None:
            def step(k: Size, carried: list[UOp]) -> list[UOp]:
                term = self._value(NodeElement(scan.src[0], point(k)), {}).cast(wide)
                total = carried[0].apply(combine, term)
                builder.store(view.element(point(k)), total.cast(scan.dtype))
                return [total]

            builder.loop(scan.shape[axis], step, [identity(combine, wide)])

        self._lines(scan.shape, axis, line)

    def _sort(self, view: View, sort: UOp) -> None:
        """A rank sort: each element's place is the number of smaller ones.

        It takes quadratic time.
        """
        builder, count = self._builder, sort.shape[-1]
        if high(count) > MAX_SORTED:
            raise self._limit("a compiled loop can't do a long sort")
        keys = self._stored(sort.src[0])

        def line(point: Callable[[Size], Shape]) -> None:
            def place(k: Size, _: list[UOp]) -> None:
                key = builder.load(keys.element(point(k)))

                def add(j: Size, carried: list[UOp]) -> list[UOp]:
                    other = builder.load(keys.element(point(j)))
                    is_first = builder.at_most(j + 1, k)
                    return [carried[0] + is_first.where(other <= key, other < key).cast(sort.dtype)]

                (rank,) = builder.loop(count, add, [const(0, sort.dtype)], [Op.ADD])
                at = builder.atom(rank, 0, high(count) - 1)
                builder.store(view.element(point(at)), builder.value(k))

            builder.loop(count, place)

        self._lines(sort.shape, len(sort.shape) - 1, line)

    # Elements

    def _value(self, element: NodeElement, memo: Memo) -> UOp:
        if element not in memo:
            memo[element] = on_parts(self._compute(element, memo))
        return memo[element]

    def _compute(self, element: NodeElement, memo: Memo) -> UOp:
        builder, (node, indices, mask), op = self._builder, element, element.node.op
        known = self._ready.get(node, self.views.get(node))
        if isinstance(known, UOp):
            return known
        if known is not None or node.buffer is not None:
            view = self._constant(node) if known is None else known
            return builder.load(view.element(indices), mask).cast(node.dtype)
        if is_scalar(node) or op is Op.CONST or op is Op.NONNEGATIVE or isinstance(node, Index):
            return node.src[0] if is_scalar(node) else node
        if op in ELEMENTWISE:
            sources = tuple([self._value(element.of(source), memo) for source in node.src])
            return UOp(op, node.dtype, sources, node.arg)
        if op in (Op.PAD, Op.CONCAT):
            parts = [(when, part) for when, part in pieces(element) if when is not FALSE]
            parts = parts[: next((k + 1 for k, x in enumerate(parts) if x[0] is TRUE), None)]
            value = self._value(parts.pop()[1], memo) if parts else const(0, node.dtype)
            for condition, part in reversed(parts):
                value = select(condition, self._value(part, memo), value)
            return value
        if op in MOVEMENT:
            return self._value(moved(element), memo)
        if op is Op.IOTA:
            return builder.value(ravel(indices, node.shape))
        if op is Op.GATHER:
            source, *chosen = node.src
            values = [self._value(element.of(index), memo) for index in chosen]
            places = tuple(map(self._position, values, source.shape))
            return self._value(NodeElement(source, places, mask), memo)
        if op is Op.REDUCE:
            group = self._siblings.get(node, [node])
            values = Reducer(builder, self._value, group, mask).values(indices, memo)
            memo.update(
                {
                    NodeElement(x, indices, mask): value
                    for x, value in zip(group, map(on_parts, values))
                }
            )
            return memo[element]
        if op is Op.CUSTOM and is_elementwise_rule(node):
            sources = tuple([self._value(element.of(source), memo) for source in node.src])
            return UOp(op, node.dtype, sources, node.arg)
        # Any other rule only does better what the derivatives of its value's operations do.
        is_redundant = op is Op.CUSTOM and node.src[0].flags & GRAD
        if op in (Op.CONTIGUOUS, Op.DETACH, Op.CHECK) or is_redundant:
            value = self._value(NodeElement(node.src[0], indices, mask), memo)
            stops = op is Op.DETACH and value.flags & GRAD
            return UOp(op, value.dtype, (value,)) if stops else value
        raise self._limit(f"a compiled loop can't do {op.name.lower()}")

    def _position(self, value: UOp, extent: Size) -> Size:
        """An index from memory. It is clamped, as another thread may change it after its check."""
        builder, size = self._builder, self._builder.size(value)
        if builder.proves(size) and builder.proves(extent - 1 - size):
            return size
        clamped = value.apply(Op.MIN, builder.value(extent - 1)).apply(Op.MAX, 0)
        return builder.atom(clamped, 0, max(high(extent) - 1, 0))
