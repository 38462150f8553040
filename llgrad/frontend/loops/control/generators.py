"""A `for` loop over a generator that has loops of its own.

Those become the routine's loops, and the body of the `for` loop is followed at each `yield`.
"""

from typing import Any

from llgrad.frontend.interpreter.bytecode import VERSION, JumpArg
from llgrad.frontend.interpreter.frames import NULL, Frame
from llgrad.frontend.interpreter.machine import Generator
from llgrad.frontend.loops.control.flow import Flow, Path, Paths
from llgrad.frontend.loops.core.context import DeadEnd
from llgrad.frontend.loops.core.values import Limit
from llgrad.ir.dtype import POINTER
from llgrad.lower.control.routine import walk


def drive(machine: Flow, frame: Frame, generator: Generator, jump: JumpArg) -> None:
    """Compile a `for` loop over a generator. The current path then continues after the loop."""
    with machine.region(frame) as paths:
        _Driven(machine, paths, generator).run()
        frame.at = jump.target
        frame.stack[:] = [None if x is generator else x for x in frame.stack] + [None]
        if VERSION < 12:  # which has no instructions there to drop an item and the iterator
            del frame.stack[-2:]


class _Driven:
    def __init__(self, machine: Flow, paths: Paths, generator: Generator) -> None:
        self._machine, self._paths, self._generator = machine, paths, generator
        frame = self._frame = paths.frame
        self._depth = len(machine.frames)
        self._header, self._stack = frame.begun - 1, list(frame.stack)
        self._live = [k for k in range(len(frame.slots)) if frame.code.is_live(k, self._header)]
        # While the generator runs, these variables are the items of a list, which its loops carry.
        self._held: list[Any] = [None] * len(self._live)
        self._left: list[Path] = []  # those that have left the loop

    def run(self) -> None:
        machine, paths, builder = self._machine, self._paths, self._machine.t.builder
        others, paths.waiting = paths.waiting, []
        floor, facts = builder.temporary(POINTER).arg.number, builder.facts
        paths.open_loops.append(self._header)
        self._suspend()
        try:
            machine.consume(self._generator, self._held, self._turn)
            self._resume()
        except DeadEnd:
            del machine.frames[self._depth :]
            raise
        finally:
            kept = set(walk(builder.body))  # and not those of a pass that was done again
            paths.waiting = others + [path for path in self._left if path.jump in kept]
            paths.open_loops.pop()
            paths.has_loop = True
            for path in self._left:
                path.floor, path.state = min(path.floor, floor), path.state._replace(facts=facts)

    def _suspend(self) -> None:
        self._held[:] = [self._frame.slots[k] for k in self._live]
        self._frame.begun, self._frame.at = self._header + 1, self._header + 2

    def _resume(self) -> None:
        frame, values = self._frame, dict(zip(self._live, self._held))
        frame.slots[:] = [values.get(k, NULL) for k in range(len(frame.slots))]
        frame.stack[:], self._held[:] = self._stack, [None] * len(self._held)

    def _turn(self, held: list[Any], item: Any) -> tuple[list[Any], bool]:
        machine, paths, frame = self._machine, self._paths, self._frame
        depth, own = len(machine.frames), machine.paths
        end = (frame.code.loops[self._header], 1, -self._header)
        self._resume()
        frame.stack.append(item)
        machine.frames.append(frame)
        machine.paths = paths
        try:
            with machine.all_or_nothing():
                machine.proceed(paths, end)
                comes_round = machine.follow(paths, end)
            left = paths.waiting
        finally:
            del machine.frames[depth:]
            machine.paths, paths.waiting = own, []
            self._suspend()
        for path in left:
            self._leave(path)
        if not comes_round:
            raise DeadEnd("a loop never comes round")
        return held, True

    def _leave(self, path: Path) -> None:
        """Record a path that leaves the loop, and so drops the generators that are running."""
        running = self._machine.frames[self._depth :]
        for generator in [x for x in self._machine.generators if x.frame in running]:
            if generator.frame.code.needs_closing(generator.frame.begun):
                raise Limit("it leaves a generator unfinished")
            generator.may_be_unfinished = True
            for value in generator.frame.stack:  # whose iterators no longer matter
                path.state.shapes.pop(id(value), None)
        self._left.append(path)
