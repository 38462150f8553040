"""A loop of the user's as a loop of the routine.

Its body is followed once, with a *carry* in place of each value that an iteration changes. That
shows whether more values change, or take more types. If so, it is followed again.
"""

import math
from collections import Counter
from typing import Any

import numpy as np

from llgrad.frontend.interpreter import bytecode
from llgrad.frontend.interpreter.bytecode import VERSION
from llgrad.frontend.interpreter.frames import Frame
from llgrad.frontend.loops.containers.adapters import as_generator
from llgrad.frontend.loops.control.exits import resumed
from llgrad.frontend.loops.control.flow import Flow, Paths
from llgrad.frontend.loops.control.generators import drive
from llgrad.frontend.loops.control.state import SLOT, State, States
from llgrad.frontend.loops.core import absences, forms
from llgrad.frontend.loops.core.context import DeadEnd, LoopContext, LoopLesson, Site
from llgrad.frontend.loops.core.forms import MISFIT, Leaves, Mismatch, Structure
from llgrad.frontend.loops.core.iteration import FEW_TURNS, Indexed
from llgrad.frontend.loops.core.scalars import as_index
from llgrad.frontend.loops.core.values import Limit, Maybe, Mixed, is_real
from llgrad.frontend.loops.launch.launches import turns_to_join
from llgrad.frontend.loops.numpy.indexing import BAD_INDEX
from llgrad.frontend.stops import Break, Raised, Restart
from llgrad.frontend.tracer.iterators import RANGE_ITERATORS
from llgrad.ir.dtype import INT64, POINTER
from llgrad.ir.ops import Size
from llgrad.lower.control.builder import negation
from llgrad.lower.control.facts import Facts, usual, with_fact
from llgrad.lower.control.memory import Block, may_overlap
from llgrad.lower.control.routine import USUAL_VALUE, Access, Check, Loop, Statement, Store, walk

# A loop of a few turns is written out if they have this many instructions in all. Inside another
# loop each turn must also have at most this many loads and stores. A larger one gains little from
# that, and a nest of them would compile slowly.
FEW_INSTRUCTIONS, FEW_ACCESSES = 250, 80
# A loop of up to this many turns is written out too, if its body needs a real counter.
MAX_UNROLLED = 64
PASS_STEPS = 200  # of the interpreter, that starting a pass over a loop takes about as long as


class _Again(BaseException):
    """A pass over a loop has found something that it needed from the start."""


class LoopMachine(Flow):
    def __init__(self, t: LoopContext, states: States) -> None:
        super().__init__(t, states)
        self._turns = Counter[Site]()  # of the loops that are written out, in a row
        self._starts: dict[Site, tuple[list[Statement], int]] = {}  # of their first statements

    def loop(self, frame: Frame, unused: None) -> None:
        header, site = frame.begun, self.t.site
        if header not in frame.code.loops:
            return
        op, jump, *_ = frame.code.instructions[frame.at]
        items = self._top(frame, jump.option)[0] if op == "advance" else None
        lesson = self.t.lessons.loops.setdefault(site, LoopLesson())
        is_resumed = (frame.code, header) in self.t.recorder.options.resumed_loops
        if is_resumed and type(items) in RANGE_ITERATORS and self.exits.are_allowed:
            items = frame.stack[-jump.option] = resumed(self.t, items)
        if op == "advance" and type(items) is not Indexed:
            return
        if items is not None and items.taken < 0:
            raise Limit("it takes items from an iterator that a loop has used")
        left = None if items is None or items.count is None else items.count - items.taken
        turns = left if isinstance(left, int) else math.inf
        length = frame.code.loops[header] - header
        is_short = turns <= FEW_TURNS and turns * length <= FEW_INSTRUCTIONS
        if turns <= 1 or (is_short and site not in self.t.lessons.rolled):
            return self._measure_turn(site, items)
        may_unroll = items is None or turns <= MAX_UNROLLED
        if lesson.is_unrolled and may_unroll:
            self._turns[site] += items is None
            if self._turns[site] > 4 * MAX_UNROLLED:
                raise Limit(lesson.obstacle)
            return
        self._require_interruptible()
        with self.region(frame) as paths:
            _Repetition(self, paths, header, items, lesson).compile(may_unroll)

    def _measure_turn(self, site: Site, items: Any) -> None:
        """If a short loop's first turn was large, restart with its whole nest kept as loops."""
        lessons, body = self.t.lessons, self.t.builder.body
        if not (self.exits.loops and lessons.may_roll) or site in lessons.rolled:
            return
        if items.taken == 0:
            self._starts[site] = body, len(body)
        first_body, start = self._starts.get(site, (None, 0))
        is_second = items.taken == 1 and items.count in range(2, FEW_TURNS + 1)
        turn = [*walk(body[start:])] if is_second and first_body is body else []
        assignments = filter(None, map(self.t.expander.assignments.get, turn))
        is_heavy = sum(isinstance(x, Access) for x in turn) > FEW_ACCESSES
        if is_heavy and not any(x.is_large for x in assignments):  # which fuse if written out
            for depth, frame in enumerate(self.frames):
                for header in [x for x, end in frame.code.loops.items() if x <= frame.begun <= end]:
                    lessons.rolled.add((*site[:depth], (frame.code, header)))
            raise Restart

    def advance(self, frame: Frame, jump: bytecode.JumpArg) -> None:
        items = self._top(frame, jump.option)[0]
        if frame.begun - 1 in frame.code.loops and (generator := as_generator(self.t, items)):
            frame.stack[-jump.option] = generator
            return drive(self, frame, generator, jump)
        return super().advance(frame, jump)

    def _require_interruptible(self) -> None:
        """Inside `try`, restart with side exits, so that the handler can see Ctrl-C."""
        for frame in () if self.t.lessons.listens else self.frames:
            at = frame.begun
            while (handler := frame.code.handler(at)) is not None:
                ops = [x.op for x in frame.code.instructions[handler.target :][:2]]
                if ops[0] == "catch" and ops[1] != "exit_with":
                    if not self.exits.are_allowed:
                        raise Limit("a loop is inside a try statement")
                    self.t.lessons.listens = True
                    raise Restart
                at = handler.target


class _Repetition:
    def __init__(
        self, machine: Flow, paths: Paths, header: int, items: Indexed | None, lesson: LoopLesson
    ) -> None:
        self.machine, self.t, self.paths, self.frame = machine, machine.t, paths, paths.frame
        self.header, self.items, self.lesson = header, items, lesson
        self.forms: dict[Any, forms.Form] = {}  # of the carried leaves
        (_, file, line), code = self.t.finding(""), self.frame.code
        if items is None and file == code.source.co_filename:  # its test may be at its end
            line = min(line, code.instructions[code.loops[header]].line or line)
        self.place = (file, line) if file else (code.source.co_filename, self.frame.line)

    def compile(self, may_unroll: bool) -> None:
        """Emit the loop. The current path then continues from where its items run out."""
        t, machine, paths, lesson, frame = self.t, self.machine, self.paths, self.lesson, self.frame
        builder, depth = t.builder, len(machine.frames)
        entry, others = machine.states.capture(frame, self.header, frame.stack), paths.waiting
        latest, apart = builder.body[-1:], len(builder.apart)
        listed, writes, exits = len(t.listed), len(t.writes), len(machine.exits.found)
        machine.exits.loops.append((frame.code, self.header))
        paths.open_loops.append(self.header)
        t.open_loops.append(builder.temporary(POINTER).arg.number)
        paths.waiting = []

        def discard() -> None:
            builder.discard_after(latest)
            del builder.apart[apart:], paths.waiting[:]
            del t.listed[listed:], t.writes[writes:], machine.exits.found[exits:]

        try:
            while True:
                try:
                    ends = self._attempt(entry, apart)
                    break
                except _Again:
                    discard()
                except (Break, Raised) as stop:
                    discard()
                    if isinstance(stop, Mismatch) and not lesson.is_peeled:
                        lesson.is_peeled = True
                    elif may_unroll and isinstance(stop, Break):
                        lesson.is_unrolled, lesson.obstacle = True, stop.reason
                    else:  # a dead end has lost its check
                        raise Limit(stop.reason) if type(stop) is DeadEnd else stop from None
                del machine.frames[depth:]
                machine.states.restore(entry, frame)
                frame.begun, frame.at = self.header, self.header + 1
                if lesson.is_unrolled and may_unroll:
                    return
        finally:
            paths.waiting = others + paths.waiting
            paths.open_loops.pop()
            t.open_loops.pop()
            machine.exits.loops.pop()
            if self.items is not None:
                self.items.position = None
        t.lessons.has_loops = paths.has_loop = True
        if self.items is not None:
            self.items.spend()
        if not ends:
            raise DeadEnd("a loop never ends")
        frame.begun, frame.at = self.header + 1, frame.code.instructions[self.header + 1].arg.target
        frame.stack[:] = self._left()

    def _left(self) -> list[Any]:
        """The interpreter's stack at the loop's exit.

        From Python 3.12 it has two more entries, which the next instructions pop.
        """
        stack = [None if value is self.items else value for value in self.frame.stack]
        return [*stack, None] if VERSION >= 12 else stack[:-1]

    def _attempt(self, entry: State, apart: int) -> bool:
        """Trace the loop once. Returns whether it can end by running out of items."""
        machine, items, builder = self.machine, self.items, self.t.builder
        self.t.effort += PASS_STEPS
        self.t.repeat()  # passes that all fail reach no jump back
        first, count = (0, None) if items is None else (items.taken, items.count)
        if self.lesson.is_peeled:
            if count is not None:
                builder.check(builder.at_most(first + 1, count), "a loop has no turns")
            if not self._turn(first):
                return False
            entry = machine.states.capture(self.frame, self.header, self.frame.stack)
            first += 1
        if count is None or (turns := self.lesson.turns) <= 1:
            return self._repeat(entry, apart, first, None if count is None else count - first)
        left = builder.greatest(count - first, 0)
        self._repeat(entry, apart, first, left // turns, turns)
        entry = machine.states.capture(self.frame, self.header, self.frame.stack)
        start, rest = first + left // turns * turns, left % turns
        if not isinstance(rest, int):
            return self._repeat(entry, apart, start, rest)
        return not rest or self._repeat(entry, apart, start, 1, rest)

    def _repeat(
        self, entry: State, apart: int, first: Size, count: "Size | None", turns: int = 1
    ) -> bool:
        """Emit a loop of `count` iterations, which starts at item `first`.

        Each iteration runs the user's body `turns` times.
        """
        machine, builder = self.machine, self.t.builder
        loop = builder.new_loop(count)
        loop.place, exits, changes = self.place, len(machine.exits.found), len(self.t.heap.log)
        carried, start = self._carry(loop, entry)
        earlier = list(self.paths.waiting)
        self.paths.waiting = []
        with builder.inside(loop.body, loop):
            self.t.note_turns()
            machine.states.restore(start._replace(facts=builder.facts + start.facts), self.frame)
            last: Leaves = {}
            turn = first if count == 1 else loop.counter * turns + first
            if all(self._turn(turn + k) for k in range(turns)):
                last = self._hand_on(loop, start, carried)
            loop.nexts = loop.nexts or list(loop.carries)
        for leaf in carried.values():
            if type(leaf) is Block:
                leaf.is_unknown = False
        if any(may_overlap(*pair) for pair in builder.apart[apart:]) and not self.lesson.overlaps:
            self.lesson.overlaps = True
            raise _Again
        if len(machine.exits.found) > exits and len(self.t.heap.log) > changes:
            raise _Again  # an exit must make the changes of the earlier turns too
        self._require_constant_loads(loop)
        if not self.lesson.turns:
            self.lesson.turns = turns_to_join(self.t, loop)
            if self.lesson.turns > 1:
                raise _Again
        builder.emit(loop)
        for path in self.paths.waiting:
            path.floor = min(path.floor, loop.number)
            path.state = path.state._replace(facts=entry.facts)
        self.paths.waiting += earlier
        if loop.stop is not None:
            machine.states.restore(self._after(loop, start, last), self.frame)
        return loop.stop is not None

    def _require_constant_loads(self, loop: Loop) -> None:
        t, stores = self.t, [x for x in walk(loop.body) if isinstance(x, Store)]
        written = dict.fromkeys(x.element.layout.block for x in stores)
        own = [(block, site) for other, block, site in t.hoisted if other is loop]
        sites = {x for block, x in own if any(t.builder.may_overlap(block, y) for y in written)}
        if sites:
            t.lessons.changing_loads |= sites
            raise _Again

    def _turn(self, k: Size) -> bool:
        """Trace the body for item `k`. Returns whether some path goes on to the next item."""
        machine, frame, items = self.machine, self.frame, self.items
        frame.begun, frame.at = self.header, self.header + 1
        if items is not None:
            items.position = k
        if self.t.lessons.listens and (items is None or len(machine.exits.loops) == 1):
            machine.exits.listen()  # an inner `for` loop will end by itself, and may be vectorized
        end = (frame.code.loops[self.header], 1, -self.header)
        if items is not None:
            frame.begun, frame.at, items.position = frame.at, frame.at + 1, k + 1
            if items.has_item is not None:
                target = frame.code.instructions[frame.begun].arg.target
                machine.depart(self.paths, negation(items.has_item(k)), target, self._left())
            try:
                frame.stack.append(items.item(k))
            except DeadEnd:  # nothing is ever added to its list
                return False
        machine.proceed(self.paths, end)
        return machine.follow(self.paths, end)

    # Carries

    def _carry(self, loop: Loop, entry: State) -> tuple[Leaves, State]:
        """The carried leaves, by their key and path, and the state at the start of an iteration."""
        t, builder, known = self.t, self.t.builder, self.lesson.forms
        body = self.frame.code.instructions[self.header : self.frame.code.loops[self.header]]
        for slot in dict.fromkeys((SLOT, x.arg) for x in body if x.op == "store"):
            value = entry.values.get(slot)
            if is_real(value) or type(value) is Mixed:
                known.setdefault(slot, {}).setdefault((), None)  # which saves a pass
        values, carried, self.forms = dict(entry.values), Leaves(), {}
        for key, model in self.lesson.absent.items():
            if self.machine.states.has(entry, key):
                values[key] = absences.as_maybe(t, self.machine.states.value(entry, key), model)
        entry = entry._replace(values=values)
        facts: Facts = ()
        for key in [key for key in known if self.machine.states.has(entry, key)]:
            leaves = forms.leaves_of(t, self.machine.states.value(entry, key))
            paths = [x for x in known[key] if x in leaves and type(leaves[x]) is not Structure]
            for path in paths:
                if type(leaf := leaves[path]) is Block:
                    firsts, carries = [leaf.pointer], [builder.temporary(POINTER)]
                    leaves[path] = builder.block(carries[0], leaf, label=loop)
                    leaves[path].is_unknown = self.lesson.overlaps
                else:
                    form = (forms.form_of(t, leaf) | known[key][path]).widened()
                    self.forms[key, path] = form
                    firsts, needs = forms.pack(t, form, leaf)
                    builder.check(needs, MISFIT)
                    carries = [builder.temporary(dtype) for dtype in forms.dtypes_of(t, form)]
                    leaves[path] = forms.unpack(t, form, carries, self._guess(leaves, path))
                    if direction := self.lesson.directions.get((key, path)):
                        gain = self._gain(leaf, leaves[path])
                        facts = facts if gain is None else with_fact(facts, gain * direction)
                loop.firsts += firsts
                loop.carries += carries
                carried[key, path] = leaves[path]
            if paths:
                values[key] = forms.from_leaves(t, leaves)
        return carried, entry._replace(values=values, facts=facts)

    def _guess(self, leaves: Leaves, path: forms.Path) -> int:
        """What planning takes a carried int to be. An array's extent stays near its first one."""
        if not path or leaves[path[:-1]].kind is not np.ndarray:
            return USUAL_VALUE
        return max(usual(as_index(self.t, leaves[path])), USUAL_VALUE)

    def _hand_on(self, loop: Loop, start: State, carried: Leaves) -> Leaves:
        """Set the next values of the loop's carries, and return their leaves."""
        t, states, known, is_settled = self.t, self.machine.states, self.lesson.forms, True
        end = states.capture(self.frame, self.header, self.frame.stack)
        self.machine.require_same_objects(start, end)
        nexts = dict(carried)
        for key, value in end.values.items():
            if not states.has(start, key) or value is (old := states.value(start, key)):
                continue
            if type(old) is Maybe:
                value = absences.as_maybe(t, value, old.value)
            else:
                self._note_absence(key, old, value)
            before, after = forms.leaves_of(t, old), forms.leaves_of(t, value)
            forms.require_alike(before, after)
            for path, leaf in after.items():
                if not forms.is_same_leaf(leaf, before[path]):
                    nexts[key, path], found = leaf, known.setdefault(key, {})
                    is_block = type(leaf) is Block
                    found[path] = None if is_block else forms.form_of(t, leaf) | found.get(path)
                    if (key, path) not in carried:
                        is_settled = False
                    elif type(leaf) is not Block:
                        form = self.forms[key, path]
                        is_settled &= forms.holds(t, form, (form | found[path]).widened())
        if not (is_settled and self._are_directions_known(loop, carried, nexts)):
            raise _Again
        for place, leaf in nexts.items():
            if type(leaf) is Block:
                carried[place].sources.append(leaf)
                loop.nexts.append(leaf.pointer)
            else:
                registers, needs = forms.pack(t, self.forms[place], leaf)
                t.builder.check(needs, MISFIT)
                loop.nexts += registers
        return nexts

    def _note_absence(self, key: Any, old: Any, new: Any) -> None:
        """Start again if a variable must be carried as a `Maybe`.

        If every turn assigns it, peeling off the first does better.
        """
        is_assigned = type(new) is not Maybe and not absences.is_absent(new)
        if not is_assigned and (model := absences.model_of(self.t, [old, new])) is not None:
            self.lesson.absent[key] = model
            self.lesson.forms.pop(key, None)
            raise _Again

    def _are_directions_known(self, loop: Loop, carried: Leaves, nexts: Leaves) -> bool:
        """Learn which carried ints only grow or only shrink, which may spare index checks.

        Returns whether this pass already knew all of them.
        """
        known, proves = self.lesson.directions, self.t.builder.proves
        checks = any(isinstance(x, Check) and x.reason[0] == BAD_INDEX for x in walk(loop.body))
        before = dict(known)
        for place, leaf in nexts.items():
            gain = self._gain(carried[place], leaf)
            ways = [] if gain is None else [x for x in (1, -1) if proves(gain * x)]
            if known.get(place) and known[place] not in ways:
                known[place] = 0
            elif place not in known and ways and checks:
                known[place] = ways[0]
        return known == before

    def _gain(self, old: Any, new: Any) -> "Size | None":
        if not (is_real(old) and is_real(new)):
            return None
        a, b = (forms.lift(self.t, x) for x in (old, new))
        if any(x.kind is not int or x.wide or x.node.dtype != INT64 for x in (a, b)):
            return None
        return self.t.builder.size(b.node) - self.t.builder.size(a.node)

    def _after(self, loop: Loop, start: State, last: Leaves) -> State:
        """The state after the loop.

        If it must run, a variable has only the types that it assigns.
        """
        values = dict(start.values)
        if loop.stop is not None and self.t.builder.proves(loop.stop - 1):
            for (key, path), leaf in last.items():
                if not path and type(values[key]) is Mixed:
                    tags = forms.form_of(self.t, leaf).tags
                    values[key] = values[key].only(lambda code, _: code in tags)  # noqa: B023
        return start._replace(values=values, facts=self.t.builder.facts + start.facts)
