"""Reverse mode: emits a region's statements backwards, each passing gradients to its operands.

In the backward pass, a load adds to its element's shadow, and a store takes the gradient that is
there and leaves a zero. A statement that may have been jumped over runs only if it was reached.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from functools import partial

from llgrad.ir.dtype import FLOAT32, FLOAT64, DType, is_float
from llgrad.ir.graph import substitute
from llgrad.ir.index import as_index, as_value, high
from llgrad.ir.ops import Op
from llgrad.ir.uop import FALSE, TRUE, UOp
from llgrad.lower.control import routine as ir
from llgrad.lower.control.builder import negation, select
from llgrad.lower.control.dependence import obstacle
from llgrad.lower.control.memory import Block, Element
from llgrad.lower.control.reductions import SHORT_SUM
from llgrad.transforms.loops.absences import careful_gradients
from llgrad.transforms.loops.region import ActiveRegion, pointer_of
from llgrad.transforms.loops.scopes import AT_START, Scope
from llgrad.transforms.loops.shadows import Shadows
from llgrad.transforms.loops.tape import Table, Tape, needs_of
from llgrad.transforms.loops.turns import BackwardPass, Iteration
from llgrad.transforms.vjp import walk_back

# The condition that a statement ran, and what emits its reverse.
Step = tuple[UOp, Callable[[], None]]


class Pullback:
    """The backward pass of a region. Creating one emits the forward pass, which fills its tape."""

    def __init__(self, region: ActiveRegion) -> None:
        self._builder, self._shadows = region.builder, Shadows(region)
        self.tape, blocks = Tape(self._shadows.root), len(region.builder.blocks)
        with self._builder.inside([]):
            self._sweep(
                BackwardPass(self.tape, None), {x: x for x in (*region.inputs, *region.outputs)}
            )
        del self._builder.blocks[blocks:]
        self.tape.choose()
        self.tape.emit()

    def __call__(self, shadows: Mapping[Block, Block], tables: dict[Table, Block]) -> None:
        """Emit the backward pass, which adds to the inputs' shadows from those of the outputs."""
        self._sweep(BackwardPass(self.tape, tables), shadows)

    def _sweep(self, sweep: BackwardPass, given: Mapping[Block, Block]) -> None:
        turn = Iteration(sweep, self._shadows.root, None)
        self._shadows.start(turn, {block.pointer: shadow for block, shadow in given.items()})
        _Reversal(turn, self._shadows, {}).run([])


class _Reversal:
    """Emits the backward pass of one body."""

    def __init__(self, turn: Iteration, shadows: Shadows, beyond: dict[UOp, UOp]) -> None:
        """`beyond` has the gradients of the parameters of outer labels."""
        self._turn, self._scope, self._shadows, self._beyond = turn, turn.scope, shadows, beyond
        self._region, self._builder = turn.scope.region, turn.scope.region.builder
        self._zero = self._region.zero
        self.gradients: dict[UOp, UOp] = {}
        self._outside: dict[UOp, UOp] = {}  # those from before the current condition was tested
        # Loads of one fixed element, whose shadow the parent updates once.
        self.postponed: list[ir.Load] = []

    def run(self, handed_on: list[tuple[UOp, UOp]]) -> None:
        """Emit the body backwards. `handed_on` has the carries' next values and gradients."""
        scope, steps = self._scope, list[Step]()
        for place, x in enumerate(scope.body):
            if self._is_active(x):
                steps.append((scope.conditions[place], partial(self._statement, x, place)))
        steps += [(scope.conditions[-1], partial(self._add, *pair)) for pair in handed_on]
        for condition, group in itertools.groupby(reversed(steps), lambda step: step[0]):
            if condition is not FALSE:
                self._only_if(condition, [undo for _, undo in group])
        self._pass_down(AT_START)

    def _is_active(self, x: ir.Statement) -> bool:
        if isinstance(x, ir.Loop) and any(map(self._is_active, x.body)):
            return True
        variables = [x.value] if isinstance(x, ir.Load) else [y for y, _ in ir.moves(x)]
        return bool(self._active(variables)) or self._region.is_active_store(x)

    def _active(self, values: list[UOp]) -> list[UOp]:
        return [x for x in values if is_float(x.dtype) and x in self._region.active]

    # Gradients

    def _new(self, dtype: DType) -> UOp:
        return self._turn.sweep.as_gradient(self._builder.temporary(dtype))

    def _add(self, value: UOp, gradient: UOp) -> None:
        if value in self._region.active:
            known = self.gradients.get(value)
            self.gradients[value] = gradient if known is None else known + gradient

    def _gradient(self, temporary: UOp) -> UOp:
        terms = [x[temporary] for x in (self._outside, self.gradients) if temporary in x]
        return sum(terms[1:], terms[0]) if terms else self._zero(temporary.dtype)

    def _take(self, temporary: UOp) -> UOp:
        gradient = self._gradient(temporary)
        self._outside.pop(temporary, None)
        self.gradients.pop(temporary, None)
        return gradient

    def _pass_down(self, place: int) -> None:
        """Propagate the gradients of values that are computed from `place` on, or with AT_START,
        all.
        """

        def stays(node: UOp) -> bool:
            latest = self._scope.latest(node)
            is_earlier = place != AT_START and (latest is None or latest < place)
            return node.op is Op.CARRY or node not in self._region.active or is_earlier

        seeds = [(x, self.gradients.pop(x)) for x in list(self.gradients) if not stays(x)]
        walk = careful_gradients if self._region.is_careful else walk_back
        for value, gradient in walk(seeds, stays).items():
            self._add(value, gradient)

    def _only_if(self, condition: UOp, steps: list[Callable[[], None]]) -> None:
        turn, builder = self._turn, self._builder
        if condition is TRUE:
            for undo in steps:
                undo()
            return
        self._pass_down(AT_START)
        builder.emit(skip := ir.Jump(negation(turn.value(condition)), ir.Label()))
        before = dict(turn.known), dict(turn.chosen)
        self._outside, self.gradients = self.gradients, {}
        for undo in steps:
            undo()
        self._pass_down(AT_START)
        gained, self.gradients, self._outside = self.gradients, self._outside, {}
        skip.values = [self._zero(x.dtype) for x in gained]
        for value, gradient in zip(gained, self._bound(list(gained.values()), skip.label)):
            self._add(value, gradient)
        turn.known, turn.chosen = before

    def _bound(self, gradients: list[UOp], label: ir.Label) -> list[UOp]:
        """Bind values to a label's new parameters, and return those."""
        self._builder.emit(ir.Jump(TRUE, label, [*map(self._turn.value, gradients)]))
        label.parameters = [self._new(x.dtype) for x in gradients]
        self._builder.emit(label)
        return label.parameters

    # Statements

    def _statement(self, x: ir.Statement, place: int) -> None:
        if isinstance(x, ir.Store):
            element = self._shadows.element(self._turn, x)
            self._add(x.value, self._exchange(element, x.mask, lambda _: self._zero(x.value.dtype)))
        elif isinstance(x, ir.Load):
            self._pass_down(place)
            if self._is_fixed(x, place):
                self.postponed.append(x)
            else:
                self._accumulate(x, self._take(x.value), x.mask)
        else:
            self._pass_down(AT_START)
            if isinstance(x, ir.Loop):
                self._loop(x, self._scope.children[x])
            for variable, value in ir.moves(x) if isinstance(x, ir.Jump) else ():
                if self._active([variable]):
                    self._add(value, self._beyond.get(variable) or self._gradient(variable))

    def _is_fixed(self, load: ir.Load, place: int) -> bool:
        """Whether a load reads the same unchanged element in every iteration of its loop."""
        scope, pointer = self._scope, pointer_of(load)
        is_simple = scope.loop is not None and not scope.exits and scope.is_reached(place)
        moves = any(scope.latest(x) is not None for x in (pointer, *needs_of(load)))
        return is_simple and not moves and not scope.may_write(pointer)

    def _accumulate(self, load: ir.Load, gradient: UOp, mask: UOp) -> None:
        element = self._shadows.element(self._turn, load)
        self._exchange(element, mask, lambda old: old + gradient)

    def _exchange(self, element: Element, mask: UOp, new: Callable[[UOp], UOp]) -> UOp:
        """Replace an element of a shadow by `new(old)`, and return the old value."""
        builder, old, mask = self._builder, self._new(element.layout.dtype), self._turn.value(mask)
        value, index = self._turn.value(new(old)), as_index(element.position)
        builder.emit(ir.Load(old, element, index, builder.facts, mask))
        builder.emit(ir.Store(value, element, index, builder.facts, mask))
        return old

    def _loop(self, loop: ir.Loop, scope: Scope) -> None:
        turn, builder = self._turn, self._builder
        carries, beyond = self._active(loop.carries), self._beyond | self._at_exits(scope)
        lasts = [self._take(x) for x in carries]
        firsts, count = [*map(turn.value, lasts)], turn.size(scope.count)
        back = turn.inner = builder.new_loop(count)
        back.place, held = loop.place, [self._new(x.dtype) for x in carries]
        with builder.inside(back.body, back):
            inner = Iteration(turn.sweep, scope, turn)
            counter = back.counter if self._has_no_order(loop) else count - 1 - back.counter
            inner.known = {loop.counter: as_index(counter), loop.counter.src[0]: as_value(counter)}
            self._shadows.start(inner, {})
            body, nexts = (
                _Reversal(inner, self._shadows, beyond),
                dict(zip(loop.carries, loop.nexts)),
            )
            body.run([(nexts[x], gradient) for x, gradient in zip(carries, held)])
            earlier = [body._take(x) for x in carries]
            if scope.exits:  # an iteration that leaves by a jump carries nothing on
                ends = scope.conditions[-1]
                earlier = [x + select(ends, self._zero(y.dtype), y) for x, y in zip(earlier, held)]
            earlier = [*map(inner.value, earlier)]
            fixed = {x.value: x for x in body.postponed}
            terms = {x: y for x, y in body.gradients.items() if x in fixed or x not in scope.places}
            terms = {x: inner.value(y) for x, y in terms.items()}
        turn.inner = None
        starts = dict(zip(loop.carries, loop.firsts))
        constant = {x: first for x, first, y in zip(held, firsts, earlier) if x is y}
        for carry, x, last, first, y in zip(carries, held, lasts, firsts, earlier):
            self._add(starts[carry], last if x in constant else x)
            if x not in constant:
                _carry(back, x, first, y)
        is_ordered, totals = bool(back.carries), {}
        for value, term in terms.items():
            is_long = term.dtype == FLOAT32 and high(count) > SHORT_SUM
            total = totals[value] = self._new(FLOAT64 if is_long else term.dtype)
            _carry(back, total, self._zero(total.dtype), total + term.cast(total.dtype))
        back.folds = () if is_ordered else [Op.ADD] * len(totals)
        _substitute(back, constant)
        builder.emit(back)
        for value, total in totals.items():
            if load := fixed.get(value):
                has_run = scope.has_run if load.mask is TRUE else load.mask & scope.has_run
                self._accumulate(load, total.cast(value.dtype), has_run)
            else:
                self._add(value, total.cast(value.dtype))

    def _at_exits(self, scope: Scope) -> dict[UOp, UOp]:
        """The gradients of this body's labels' parameters, where an inner loop jumps to them."""
        jumps = [inner.body[place] for inner, place in scope.exits]
        parameters = dict.fromkeys(x for jump in jumps for x, _ in ir.moves(jump))
        own = [x for x in self._active([*parameters]) if x in self._scope.places]
        return dict(zip(own, self._bound([*map(self._gradient, own)], ir.Label()))) if own else {}

    def _has_no_order(self, loop: ir.Loop) -> bool:
        """Whether a loop's iterations can run in any order.

        Its backward pass then counts upwards too, which suits vectors and caches.
        """
        sums = [x for x, op in zip(loop.carries, loop.folds) if op is Op.ADD]
        are_sums = all(x in sums or x not in self._region.active for x in loop.carries)
        return are_sums and obstacle(loop) is None


def _carry(loop: ir.Loop, carry: UOp, first: UOp, next_value: UOp) -> None:
    loop.carries.append(carry)
    loop.firsts.append(first)
    loop.nexts.append(next_value)


def _substitute(loop: ir.Loop, gradients: dict[UOp, UOp]) -> None:
    """Put values in the place of some gradients, which no address or condition depends on."""

    def changed(values: list[UOp]) -> list[UOp]:
        return [substitute(x, gradients) for x in values]

    for x in ir.walk([loop]) if gradients else ():
        if isinstance(x, ir.Store):
            (x.value,) = changed([x.value])
        elif isinstance(x, ir.Jump):
            x.values = changed(x.values)
        elif isinstance(x, ir.Loop):
            x.firsts, x.nexts = changed(x.firsts), changed(x.nexts)
