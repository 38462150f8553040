"""Follows loops and branches whose conditions have no value.

Each *path* through a frame runs until it reaches an instruction where another may join it. The
earliest waiting paths are then merged at a label, and go on as one.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

from llgrad.frontend.interpreter import bytecode
from llgrad.frontend.interpreter.frames import Frame
from llgrad.frontend.interpreter.machine import Generator, Machine
from llgrad.frontend.interpreter.primitives import MISSING
from llgrad.frontend.loops.containers import adapters
from llgrad.frontend.loops.control.exits import UNREACHED, Exits
from llgrad.frontend.loops.control.state import OBJECT, STACK, State, States, difference
from llgrad.frontend.loops.core import absences, forms
from llgrad.frontend.loops.core.context import DeadEnd, LoopContext, Site
from llgrad.frontend.loops.core.forms import MISFIT, Mismatch
from llgrad.frontend.loops.core.values import Either, Limit, Maybe, Mixed, Scalar
from llgrad.frontend.stops import Break, GiveUp, Raised, Restart
from llgrad.ir.dtype import POINTER
from llgrad.ir.uop import FALSE, TRUE, UOp, both
from llgrad.lower.control.builder import either, negation
from llgrad.lower.control.memory import Block
from llgrad.lower.control.routine import Check, Jump, Label

Order = tuple[float, ...]  # when a path's turn comes
LAST: Order = (math.inf,)
MAX_REPEATS = 3  # of a recursive call that knows no more than its caller, and so would never end
MANY_PATHS = 32  # so many meet only after a long loop that is being written out
RAISES = "it raises an exception"


@dataclass(eq=False)
class Path:
    order: Order
    at: int
    state: State
    jump: Jump
    check: Check  # before the jump, for what handing over its values needs
    floor: float = math.inf  # temporaries from this number on are of a loop that it has left


class Paths:
    """The paths of one frame that are waiting to be merged."""

    def __init__(self, frame: Frame, outer: "Paths | None") -> None:
        self.frame, self._outer = frame, outer
        self._start = frame.code, frame.begun, [x for x in frame.slots if type(x) in (int, float)]
        self.waiting: list[Path] = []
        self.open_loops: list[int] = []  # their headers
        self.has_loop = False  # whether some have been through one

    @property
    def repeats(self) -> int:
        """The depth of a recursion that makes no progress.

        That is how many enclosing regions began at the same instruction with the same known
        numbers.
        """
        count, outer = 0, self._outer
        while outer is not None:
            count, outer = count + (outer._start == self._start), outer._outer
        return count


class Flow(Machine):
    def __init__(self, t: LoopContext, states: States) -> None:
        super().__init__(t, [])
        self.t, self.states = t, states
        self.paths: Paths | None = None
        self.exits = Exits(t)
        self._consumers: dict[Frame, tuple[Generator, list[Any], Callable[..., Any]]] = {}
        self._returned: Any = None  # by the generator that was consumed last
        self.spent = 0  # the steps within regions, which `steps` leaves out

    def run_nested(self, frame: Frame) -> Any:
        self.exits.nested += 1
        try:
            return super().run_nested(frame)
        finally:
            self.exits.nested -= 1

    def run(self, floor: int = 0, is_nested: bool = False) -> Any:
        """Run the frames. Returns UNREACHED if every path ends in a side exit."""
        try:
            return super().run(floor, is_nested)
        except DeadEnd:
            if is_nested or not self.exits.are_allowed:
                raise
            if self.t.bets and self.t.lessons.bets_on_branches:
                self.t.lessons.bets_on_branches = False
                raise Restart from None
            if not self.exits.found:
                raise
        self.frames.clear()
        return UNREACHED

    # Regions: from where paths part to where only one is left

    @contextmanager
    def region(self, frame: Frame) -> Iterator[Paths]:
        if self.paths is not None and self.paths.frame is frame:
            yield self.paths
            return
        outer, paths, first = self.paths, Paths(frame, self.paths), self.steps
        if paths.repeats > MAX_REPEATS:
            raise GiveUp("it recurses to a depth that depends on data")
        self.paths = paths
        self.t.regions += 1
        self.steps += 1  # so that a break in here is never taken for one before it
        try:
            with self.all_or_nothing():
                try:
                    yield self.paths
                    self.pause(self.paths)
                except DeadEnd:
                    pass
                except Raised:
                    raise Limit(RAISES) from None
                self.follow(self.paths, None)
        finally:
            self.t.regions, self.paths = self.t.regions - 1, outer
        if not self.t.regions:  # however many passes it took, a break is counted in the same way
            self.spent, self.steps = self.spent + self.steps - first, first

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """After a break, drop a block's statements: the trace may go on, and they lack labels."""
        self.t.settle_arrays()
        latest, exits = self.t.builder.body[-1:], len(self.exits.found)
        try:
            yield
        except Break as stop:
            if type(stop) is not DeadEnd:
                self.t.builder.discard_after(latest)
                self.t.forget_pending()
                del self.exits.found[exits:]
            raise

    def follow(self, paths: Paths, end: Order | None) -> bool:
        """Run the paths that come before `end`, or with None until one is left.

        Gives whether a path has reached the end. It is then the current one.
        """
        while ready := [x for x in paths.waiting if end is None or x.order <= end]:
            first = min(x.order for x in ready)
            paths.waiting = [x for x in paths.waiting if x.order != first]
            self._join(paths.frame, [x for x in ready if x.order == first])
            if first == end or (end is None and not paths.waiting):
                return True
            self.proceed(paths, end)
        if end is None:
            raise DeadEnd(RAISES)
        return False

    def proceed(self, paths: Paths, end: Order | None) -> None:
        """Run the current path for as long as no other can come first."""
        frame, frames, depth, lessons = paths.frame, self.frames, len(self.frames), self.t.lessons
        try:
            while True:
                op, arg, *_ = frame.code.instructions[frame.at]
                if op == "leave":
                    break
                frame.begun, frame.at, self.steps = frame.at, frame.at + 1, self.steps + 1
                if lessons.exits and (reason := lessons.exits.get(self.t.site)):
                    raise (DeadEnd if self.exits.leave(reason) else Limit)(reason)
                if self.instructions[op](self, frame, arg):
                    self.note_driven()
                    raise Limit("a generator has a loop or a branch that depends on data")
                if len(frames) > depth:
                    frame.stack.append(self.run(depth, is_nested=True))
                order = self._order(paths, frame.at)
                is_at_end = end is not None and order >= end
                if is_at_end or any(x.order <= order for x in paths.waiting):
                    break
            self.pause(paths)
        except (Raised, Break) as stop:
            if isinstance(stop, DeadEnd):
                pass
            elif isinstance(stop, Raised) or any(map(_must_raise, frames[depth - 1 :])):
                self.t.builder.check(FALSE, RAISES)
            else:
                self.t.note_break()
                if not self._leave_out(paths, end, stop, self.t.site[:depth]):
                    raise
            del frames[depth:]

    def note_driven(self) -> None:
        """Mark the running generators as having a compiled loop or branch.

        Restart if any is new.
        """
        codes = {x.frame.code for x in self.generators if x.frame in self.frames}
        if not codes <= self.t.lessons.driven:
            self.t.lessons.driven |= codes
            raise Restart

    def _leave_out(self, paths: Paths, end: Order | None, stop: Break, site: Site) -> bool:
        """Try to compile a loop without the current path, which has a break such as `print`.

        At first a check assumes that the branch never runs. If it does, it becomes a side exit.
        """
        t, is_branch = self.t, any(x.order <= (end or LAST) for x in paths.waiting)
        if isinstance(stop, Mismatch) or not (is_branch if t.open_loops else paths.has_loop):
            return False
        if t.open_loops and t.may_bet and t.lessons.bets_on_branches:
            t.bets.add(t.finding(stop.reason))
            t.builder.check(FALSE, stop.reason)
            return True
        if site in t.lessons.exits or t.recorder.options.is_strict or not self.exits.are_possible:
            return False
        t.lessons.exits[site] = stop.reason
        raise Restart

    def _order(self, paths: Paths, at: int) -> Order:
        code, is_backward = paths.frame.code, at <= paths.frame.begun
        if at in code.loops and (is_backward or at in paths.open_loops):
            return (code.loops[at], 1, -at)  # after the rest of its body, and after inner loops
        return LAST if code.instructions[at].op == "leave" else (at, 0, 0)

    def pause(self, paths: Paths) -> None:
        """Add the current path to the waiting ones."""
        self.depart(paths, TRUE, paths.frame.at, paths.frame.stack)

    def depart(self, paths: Paths, condition: UOp, at: int, stack: list[Any]) -> None:
        """Emit a conditional jump to an instruction, and add a waiting path for it."""
        builder, order = self.t.builder, self._order(paths, at)
        state = self.states.capture(paths.frame, at, stack[-1:] if order == LAST else stack)
        if len(others := [x for x in paths.waiting if x.order == order]) > MANY_PATHS:
            self.require_same_objects(others[-1].state, state)  # rather than after all its turns
        builder.assume(condition)
        jump, check = Jump(condition, Label()), Check(TRUE, self.t.finding(MISFIT))
        path = Path(order, at, state._replace(facts=builder.facts), jump, check)
        builder.facts = state.facts
        builder.assume(condition, False)
        builder.emit(path.check)
        builder.emit(path.jump)
        paths.waiting.append(path)

    # Where paths meet

    def _join(self, frame: Frame, group: list[Path]) -> None:
        builder, label, first = self.t.builder, Label(), group[0]
        floor = min(path.floor for path in group)
        frame.at = frame.begun = first.at
        if len(group) == 1 and first.jump.condition is TRUE and builder.body[-1:] == [first.jump]:
            del builder.body[-2:]
            self.states.restore(first.state, frame)
            return
        for path in group:
            self.require_same_objects(first.state, path.state)
            path.jump.label = label
        states = [path.state for path in group]
        shapes = {k: x for k, x in first.state.shapes.items() if all(k in y.shapes for y in states)}
        builder.facts = tuple([x for x in first.state.facts if all(x in y.facts for y in states)])
        values = {}
        for key in dict.fromkeys(key for state in states for key in state.values):
            if key[0] != OBJECT or key[1] in shapes:
                found = [self.states.value(state, key) for state in states]
                is_result = key == (STACK, 0) and first.order == LAST and self.frames == [frame]
                merge = self._either if is_result and self._differ(found) else self._merged
                values[key] = merge(found, group, label, floor)
        builder.emit(label)
        self.states.restore(State(values, shapes, builder.facts), frame)

    def require_same_objects(self, first: State, second: State) -> None:
        if (changed := difference(first, second)) is not MISSING:
            self.t.note_changing(changed)
            kind = self.t.type_of(changed).__name__
            raise Limit(f"the length of a {kind}, or what is left of it, depends on data")

    def _merged(self, values: list[Any], group: list[Path], label: Label, floor: float) -> Any:
        t, is_same = self.t, all(value is values[0] for value in values)
        if is_same and not forms.is_younger(t, values[0], floor):
            return values[0]
        if not is_same and (model := absences.model_of(t, values)) is not None:
            values = [absences.as_maybe(t, value, model) for value in values]
        parts = [forms.leaves_of(t, value) for value in values]
        for other in parts[1:]:
            forms.require_alike(parts[0], other)
        leaves = dict(parts[0])
        for place, leaf in parts[0].items():
            found = [part[place] for part in parts]
            is_same = all(forms.is_same_leaf(leaf, x) for x in found)
            if not is_same or forms.is_younger(t, leaf, floor):
                leaves[place] = self._parameter(found, group, label)
        return forms.from_leaves(t, leaves)

    def _differ(self, values: list[Any]) -> bool:
        return len({forms.structure_of(self.t, value) for value in values}) > 1

    def _either(self, values: list[Any], group: list[Path], label: Label, floor: float) -> Either:
        """Merge results of different structures.

        Each path passes its own, and blanks for the rest.
        """
        t, options = self.t, []
        for value, own in zip(values, group):
            blank = forms.blank(t, value)
            found = [value if path is own else blank for path in group]
            options.append(self._merged(found, group, label, floor))
        return Either(self._parameter(list(range(len(group))), group, label).node, options)

    def _parameter(self, leaves: list[Any], group: list[Path], label: Label) -> Any:
        t, builder = self.t, self.t.builder
        if type(leaves[0]) is Block:
            label.parameters.append(builder.temporary(POINTER))
            for path, block in zip(group, leaves):
                path.jump.values.append(block.pointer)
            return builder.block(label.parameters[-1], *leaves, label=label)
        facts, form = builder.facts, None
        for path, leaf in zip(group, leaves):
            builder.facts = path.state.facts
            form = forms.form_of(t, leaf) | form
        assert form is not None
        for path, leaf in zip(group, leaves):
            builder.facts = path.state.facts
            registers, needs = forms.pack(t, form, leaf)
            path.jump.values += registers
            if needs is not TRUE:
                needed = either(negation(path.jump.condition), needs)
                path.check.condition = both(path.check.condition, needed)
        builder.facts = facts
        parameters = [builder.temporary(dtype) for dtype in forms.dtypes_of(t, form)]
        label.parameters += parameters
        return forms.unpack(t, form, parameters)

    # Instructions

    def branch(self, frame: Frame, jump: bytecode.JumpArg) -> None:
        (value,) = self._top(frame, 1)
        truth = value if type(value) is bool else self.t.call(bool, (value,))
        if type(truth) is not Scalar:
            self.note_fixed_branch(frame, jump)
            return self.decide(frame, jump, truth)
        taken = truth.node if jump.option.startswith("TRUE") else negation(truth.node)
        self._fork(frame, taken, jump.target, keeps=jump.option.endswith("OR_POP"))

    def jump_if_none(self, frame: Frame, jump: bytecode.JumpArg) -> None:
        (value,) = self._top(frame, 1)
        if type(value) is Maybe:
            value = frame.stack[-1] = self.t.bound(value)
        value = value.state if type(value) is Maybe else value
        if type(value) is not Mixed or all(x is not None for x in value.options.values()):
            return super().jump_if_none(frame, jump)
        is_none = value.tag.eq(self.t.lessons.tag((None,)))
        self._fork(frame, is_none if jump.option == "NONE" else negation(is_none), jump.target)

    def _fork(self, frame: Frame, condition: UOp, target: int, keeps: bool = False) -> None:
        with self.region(frame) as paths:
            self.depart(paths, condition, target, frame.stack if keeps else frame.stack[:-1])
            frame.stack.pop()

    def consume(self, generator: Generator, first: Any, step: Callable[[Any, Any], Any]) -> Any:
        """Run a new generator to its end. `step` folds in each item, and says whether to go on."""
        generator.is_started = generator.is_finished = True
        generator.resumed += 1
        generator.send = _refuse  # type: ignore[method-assign]
        generator.frame.stack.append(None)
        self._consumers[generator.frame] = generator, (result := [first]), step
        self.states.roots.append(result)
        try:
            self._returned = self.run_nested(generator.frame)
        finally:
            self.states.roots.pop()
        return result[0]

    def send(self, frame: Frame, jump: bytecode.JumpArg) -> None:
        """For `yield from`: a long iterator's items go straight to this generator's consumer."""
        items, *_, value = self._top(frame, 1 + jump.option)
        if value is not None or not adapters.is_long(self.t, items):
            return super().send(frame, jump)
        if frame not in self._consumers:
            self.note_driven()
            return super().send(frame, jump)
        _, result, step = self._consumers[frame]

        def step_on(so_far: Any, item: Any) -> Any:
            if (outcome := step(so_far, item))[1] is not True:
                raise Limit("it leaves a generator unfinished")
            return outcome

        inner = adapters.as_generator(self.t, items) or self.t.call(adapters.each, (items,))
        result[0] = self.consume(inner, result[0], step_on)
        frame.stack[-1 if bytecode.VERSION >= 12 else -2 :] = (self._returned,)
        frame.at = jump.target

    def suspend(self, frame: Frame, _: None) -> bool:
        if frame not in self._consumers:
            return True
        (generator, result, step), instructions = self._consumers[frame], frame.code.instructions
        result[0], goes_on = step(result[0], self._top(frame, 1)[0])
        frame.stack[-1] = None
        if goes_on is not True:
            if frame.code.needs_closing(frame.begun) or all(x.op != "leave" for x in instructions):
                raise Limit("it leaves a generator unfinished")
            end = [x.op for x in instructions].index("leave")
            generator.may_be_unfinished = True
            if goes_on is False:
                frame.at = end
                return False
            with self.region(frame) as paths:
                self.depart(paths, negation(goes_on.node), end, frame.stack)
        return False

    def load(self, frame: Frame, slot: int) -> None:
        super().load(frame, slot)
        frame.stack[-1] = frame.slots[slot] = self.t.bound(frame.slots[slot])

    def unpack(self, frame: Frame, counts: tuple[int, int | None]) -> None:
        if type(items := self._top(frame, 1)[0]) is Maybe:
            frame.stack[-1] = absences.present(self.t, items)
        super().unpack(frame, counts)

    def note_fixed_branch(self, frame: Frame, jump: bytecode.JumpArg) -> None:
        """Refuse a loop that ends on an outside flag, which a signal or another thread may set."""
        is_from_outside = self.steps - self.t.flag_read_at <= _FLAG_STEPS
        if is_from_outside and self.t.open_loops and _may_end_loop(frame, jump):
            raise Limit("a flag that others can set decides when a loop ends")


_FLAG_STEPS = 4  # from reading a flag to the branch on it


def _refuse(value: Any) -> NoReturn:
    raise Limit("it uses what is left of a generator")


def _straight(frame: Frame, at: int) -> Iterator[bytecode.Instruction]:
    """The instructions from `at` up to and including the next jump, return or raise."""
    for instruction in frame.code.instructions[at:]:
        yield instruction
        if type(instruction.arg) is bytecode.JumpArg or instruction.op in ("leave", "throw"):
            return


def _must_raise(frame: Frame) -> bool:
    """Whether every way on from the current instruction ends in `raise`."""
    instructions, places = frame.code.instructions, [frame.begun]
    for at in places:
        op, arg, *_ = instructions[at]
        if op == "leave" or op == "loop":
            return False
        onward = [] if op in ("throw", "jump") else [at + 1]
        onward += [arg.target] if type(arg) is bytecode.JumpArg else []
        places += [x for x in onward if x not in places]
    return True


def _may_end_loop(frame: Frame, jump: bytecode.JumpArg) -> bool:
    around = [loop for loop in frame.code.loops.items() if loop[0] <= frame.begun <= loop[1]]
    for at in (frame.at, jump.target) if around else ():
        (start, end), last = max(around), [*_straight(frame, at)][-1]
        leaves = last.op == "jump" and not start <= last.arg.target <= end
        if at > end or last.op == "leave" or leaves:
            return True
    return False


def states_of(t: LoopContext) -> States:
    assert isinstance(t.machine, Flow)
    return t.machine.states
