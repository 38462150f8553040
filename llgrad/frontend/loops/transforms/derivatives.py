"""The primitives of differentiation in a routine. They transform a call's statements."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial, reduce
from typing import Any

from llgrad.frontend.loops.control.flow import states_of
from llgrad.frontend.loops.core.context import DECLINED, LoopContext, loop_rule
from llgrad.frontend.loops.core.front_values import is_front
from llgrad.frontend.loops.core.scalars import as_index
from llgrad.frontend.loops.core.values import Complex, Limit, Value, is_real, options_of
from llgrad.frontend.loops.launch.launches import has_products
from llgrad.frontend.loops.transforms.ports import Port, port_of
from llgrad.frontend.loops.transforms.stored_tapes import StoredSweep, stored_sweep
from llgrad.frontend.stops import GiveUp
from llgrad.frontend.tracer.context import RULES
from llgrad.frontend.transforms import entry, fronts, tapes, trees
from llgrad.ir.dtype import is_complex, is_inexact
from llgrad.ir.index import product
from llgrad.ir.ops import Op
from llgrad.ir.uop import FALSE, TRUE, UOp
from llgrad.lower.control import routine as ir
from llgrad.lower.control.builder import either, negation
from llgrad.lower.control.facts import usual
from llgrad.lower.control.memory import Block, View, may_overlap, origins
from llgrad.ops.reductions import reduce_all
from llgrad.transforms.loops.absences import present
from llgrad.transforms.loops.copies import StatementCopier
from llgrad.transforms.loops.forward import push_forward
from llgrad.transforms.loops.region import ActiveRegion, NoDerivative
from llgrad.transforms.loops.reverse import Pullback
from llgrad.transforms.mode import recording

# A loop of up to this many turns is unrolled if it has large matrices or a host step. The graph
# runs faster, but each turn takes some milliseconds to trace.
SHORT_LOOP = 256
_NAN = "a derivative is NaN"


class RoutineTape(Value):
    """The statements of one differentiated call, between two markers.

    The first trace assumes that no derivative is NaN. If one is, the next trace tracks which values
    have no part in the result, so that those can't cause it.
    """

    kind = StoredSweep

    def __init__(self, t: LoopContext, function: Any, primals: Any) -> None:
        self._t, builder, self._is_careful = t, t.builder, _starts_careful(t)
        t.settle_arrays()
        self.inputs, self._given = _stored(t, primals)
        if not all(port.has_derivative for port in self.inputs):
            raise Limit("a derivative by an integer or a half")
        self._body, self._outer = builder.body, t.transformed
        self.depth: int = 1 + len([*_open(t)])  # how often its statements are differentiated
        self._start, first = _mark(t), builder.take_numbers(1)
        t.transformed, builder.needs_gradient = self, True
        try:
            with recording(True):
                inputs = [x.value(t, view, True) for x, view in zip(self.inputs, self._given)]
                outputs, self.others = t.call(function, (inputs,))
                self.outputs, self.results = _stored(t, outputs)
                t.settle_arrays()
        finally:
            t.transformed, builder.needs_gradient = self._outer, self._outer is not None
        if any(x.dtype.kind in "fcV" and not x.has_derivative for x in self.outputs):
            raise Limit("a derivative of a half")
        self._end, self._numbers = _mark(t), range(first, builder.take_numbers(0))
        self._statements = self._body[self._place]
        if t.most_turns <= SHORT_LOOP and (t.opaque or has_products(t, self._statements)):
            raise Limit(f"it is short, and a graph differentiates {t.opaque or 'products'} faster")
        for statement in ir.walk(self._statements):  # which a kernel can no longer stand for
            t.expander.assignments.pop(statement, None)

    @property
    def _place(self) -> slice:
        return slice(self._body.index(self._start) + 1, self._body.index(self._end))

    def _region(self, copier: StatementCopier | None = None) -> ActiveRegion:
        inputs, outputs = ([x.block for x in views] for views in (self._given, self.results))
        body, number = self._statements, self._numbers[0]
        if copier is not None:
            body, number = [*map(copier.statement, body)], copier.number
            outputs = [*map(copier.block, outputs)]
        return ActiveRegion(self._t.builder, body, number, inputs, outputs, self._is_careful)

    @contextmanager
    def _rewriting(self) -> Iterator[None]:
        """A block whose statements replace those of the call."""
        t, builder = self._t, self._t.builder
        if self._outer is not None and not any(x is self._outer for x in _open(t)):
            raise Limit("a pullback is used outside the transform that it was made in")
        with builder.inside(new := list[ir.Statement]()):
            builder.facts = ()
            yield
        self._body[self._place] = new

    def values(self) -> list[Any]:
        return [port.value(self._t, view) for port, view in zip(self.outputs, self.results)]

    def _derivatives(self, ports: list[Port], views: list[View]) -> list[Any]:
        t = self._t
        if not self._is_careful:
            scalars = [x for x in self.results if not x.shape]  # if one is NaN, that is the cause
            t.bets.add(t.finding(_NAN))
            t.builder.check(either(negation(_has_nan(t, views)), _has_nan(t, scalars)), _NAN)
        return [port.value(t, view) for port, view in zip(ports, views)]

    # Forward mode

    def push_in_place(self, tangents: list[View]) -> list[Any]:
        """Forward mode in one run of the call, for tangents that were stored before it."""
        with self._rewriting():
            shadows = push_forward(self._region(), _pairs(self._given, tangents))
        return self._tangents([shadows.get(x.block.pointer) for x in self.results])

    def push(self, seeds: Sequence[Any]) -> list[Any]:
        """Forward mode on a copy of the call's statements, which must therefore have no effects."""
        t, statements = self._t, list(ir.walk(self._statements))
        accesses = [(x, x.element.layout.block) for x in statements if isinstance(x, ir.Access)]
        outer = [(x, y) for x, block in accesses for y in origins(block) if self._is_outer(y)]
        writes = [y for x, y in outer if isinstance(x, ir.Store) and y is not t.list_memory]
        headers = [x.header for x in statements if isinstance(x, ir.Reserve)]
        writes += [y for header in headers for y in origins(header) if self._is_outer(y)]
        if writes or any(isinstance(x, ir.NativeCall) for x in statements):
            raise Limit("a Jacobian of a loop that draws numbers or writes to outer arrays")
        tangents = [port.stored(t, seed) for port, seed in zip(self.inputs, seeds)]
        _make_present(t, tangents)
        copier = StatementCopier(t.builder, self._numbers)
        self._rely_on([block for _, block in outer if block is not t.list_memory])
        shadows = push_forward(self._region(copier), _pairs(self._given, tangents))
        return self._tangents([shadows.get(copier.block(x.block).pointer) for x in self.results])

    def _is_outer(self, block: Block) -> bool:
        return block.number < self._numbers[0]

    def _tangents(self, shadows: list[Block | None]) -> list[Any]:
        views = [
            port.stored(self._t, None) if shadow is None else _in_block(view, shadow)
            for port, view, shadow in zip(self.outputs, self.results, shadows)
        ]
        return self._derivatives(self.outputs, views)

    # Reverse mode

    @cached_property
    def _pullback(self) -> Pullback:
        with self._rewriting():
            return Pullback(self._region())

    def pull(self, seeds: Sequence[Any]) -> list[Any]:
        t, pullback = self._t, self._pullback
        cotangents = [port.stored(t, seed) for port, seed in zip(self.outputs, seeds)]
        gradients = [port.stored(t, None) for port in self.inputs]
        self._rely_on(pullback.tape.reloaded)
        _conjugate(t, cotangents)
        _make_present(t, cotangents)
        shadows = _pairs([*self.results, *self._given], [*cotangents, *gradients])
        pullback(shadows, pullback.tape.open())
        _conjugate(t, gradients)
        return self._derivatives(self.inputs, gradients)

    def recipe(self) -> tuple[Any, ...] | None:
        self._is_careful |= "_pullback" not in vars(self)  # a stored sweep can't be traced again
        try:
            pullback = self._pullback
        except NoDerivative:
            return None
        self._rely_on(pullback.tape.reloaded)
        self._t.obligations[-1](self._t.builder.body)
        blocks = [x.block for x in (*self.results, *self._given)]
        return stored_sweep(self._t, pullback, self.outputs, self.inputs, blocks)

    def _rely_on(self, blocks: list[Block]) -> None:
        """Require that some blocks are unchanged from the end of the call until here."""
        self._t.obligations.append(partial(_require_unchanged, self._end, _mark(self._t), blocks))


def _open(t: LoopContext) -> Iterator[RoutineTape]:
    tape = t.transformed
    while tape is not None:
        yield tape
        tape = tape._outer


def _mark(t: LoopContext) -> ir.Check:
    t.builder.emit(mark := ir.Check(TRUE, t.finding("")))
    return mark


def _stored(t: LoopContext, values: Any) -> tuple[list[Port], list[View]]:
    ports, views = [], []
    for value in t.heap.view(values):
        port, node = port_of(t, value)
        ports.append(port)
        views.append(t.expander.stored(node))
    return ports, views


def _conjugate(t: LoopContext, views: list[View]) -> None:
    """A complex cotangent is the conjugate of the pair of real ones that a routine works with."""
    for view in views:
        if is_complex(view.dtype):
            t.expander.assign(view, t.expander.read(view).conj())


def _starts_careful(t: LoopContext) -> bool:
    return t.recorder.options.is_final or not t.may_bet


def _make_present(t: LoopContext, seeds: list[View]) -> None:
    for view in seeds if _starts_careful(t) else []:
        t.expander.assign(view, present(t.expander.read(view)))


def _has_nan(t: LoopContext, views: list[View]) -> UOp:
    nodes = [t.expander.read(view) for view in views if is_inexact(view.dtype)]
    return reduce(either, [t.expander.scalar(reduce_all(x.ne(x), Op.MAX)) for x in nodes], FALSE)


def _pairs(views: list[View], shadows: list[View]) -> dict[Block, Block]:
    return {view.block: shadow.block for view, shadow in zip(views, shadows)}


def _in_block(view: View, block: Block) -> View:
    return view._replace(layout=view.layout._replace(block=block))


def _require_unchanged(
    first: ir.Check, last: ir.Check, blocks: list[Block], body: list[ir.Statement]
) -> None:
    """Give up if a store to some blocks can run between two markers."""
    between: list[ir.Statement] = []
    for x in ir.walk(body):
        if between or x is first:
            between.append(x)
            inner = list(ir.walk([x])) if isinstance(x, ir.Loop) else [x]
            if last in inner:
                between += inner
                break
    else:
        return  # it was in a pass over a loop that has been dropped
    written = {x.element.layout.block for x in between if isinstance(x, ir.Store)}
    if any(may_overlap(x, y) for x in written for y in set(blocks)):
        raise GiveUp("it changes an array between a call and that call's derivative")


def _primitive(function: Callable[..., Any]) -> Callable[[Callable[..., Any]], None]:
    """Registers a rule, whose failure leaves the call to a graph."""

    def register(implementation: Callable[..., Any]) -> None:
        @loop_rule(function)
        def apply(t: LoopContext, *args: Any) -> Any:
            t.touch()
            try:
                return implementation(t, *args)
            except NoDerivative as reason:
                raise Limit(str(reason)) from None

    return register


@_primitive(tapes.linearize)
def _linearize(t: LoopContext, function: Any, primals: Any) -> tuple[Any, ...]:
    tape = RoutineTape(t, function, primals)
    return tape.values(), tape.others, tape


@_primitive(tapes.push_forward)
def _push_forward(t: LoopContext, function: Any, primals: Any, seeds: Any) -> tuple[Any, ...]:
    ports = [port_of(t, x)[0] for x in t.heap.view(primals)]
    tangents = [port.stored(t, seed) for port, seed in zip(ports, t.heap.view(seeds))]
    _make_present(t, tangents)
    found = (tape := RoutineTape(t, function, primals)).push_in_place(tangents)
    return tape.values(), tape.others, found


@_primitive(tapes.push)
def _push(t: LoopContext, tape: Any, seeds: Any) -> list[Any]:
    return _own(tape).push(t.heap.view(seeds))


@_primitive(tapes.pull)
def _pull(t: LoopContext, tape: Any, seeds: Any) -> list[Any]:
    return _own(tape).pull(t.heap.view(seeds))


@loop_rule(trees.is_container, fronts.may_have_gradient)
def _of_a_leaf(t: LoopContext, value: Any) -> Any:
    """Answer without the value's type, which depends on data for a total that starts as 0."""
    is_leaf = all(is_real(x) or is_front(x) or type(x) is Complex for x in options_of(value))
    return False if is_leaf else DECLINED


@loop_rule(entry.run)
def _run(t: LoopContext, *args: Any) -> Any:
    """Run a transform, and then forget its own objects, which later paths can't merge."""
    with states_of(t).forgetting():
        return RULES[id(entry.run)](t, *args)


@loop_rule(fronts.usual_size)
def _usual_size(t: LoopContext, arrays: Any) -> int:
    shapes = [t.call(getattr, (x, "shape")) for x in t.heap.view(arrays)]
    return sum(usual(product([as_index(t, n) for n in shape])) for shape in shapes)


def _own(tape: Any) -> RoutineTape:
    if type(tape) is not RoutineTape:
        raise Limit("a pullback from outside the function")
    return tape
