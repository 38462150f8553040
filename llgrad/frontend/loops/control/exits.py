"""Side exits: a routine hands its frames to Python in the middle of a loop.

One is taken where a branch needs the host, as `if step % 100 == 0: print(...)` does, and where a
`try` statement must see what a signal's handler has raised. A later stretch resumes the loop.
"""

from typing import Any, NamedTuple

from llgrad.frontend.interpreter.bytecode import Code
from llgrad.frontend.loops.core.context import LoopContext
from llgrad.frontend.loops.core.iteration import Indexed, as_range, move_to, range_item, remaining
from llgrad.frontend.loops.results import LoopRebuilder
from llgrad.frontend.report import Finding
from llgrad.frontend.stops import Break, GiveUp, StopEarlier
from llgrad.ir.dtype import BOOL
from llgrad.ir.uop import TRUE, UOp
from llgrad.lower.control.builder import negation
from llgrad.lower.control.routine import Jump, Label, Listen, Loop

MAX_EXITS = 24  # of one routine. Each has its own outputs, and its own Python to rebuild the frames
UNREACHED: Any = object()  # the result of a stretch that only exits can end


class SideExit(NamedTuple):
    jump: Jump
    rebuilder: LoopRebuilder
    finding: Finding
    turns: list[tuple[Loop, str]]  # each open loop, with the ending's expression for its counter


class Exits:
    def __init__(self, t: LoopContext) -> None:
        self._t, self.found = t, list[SideExit]()
        self.loops: list[tuple[Code, int]] = []  # the open ones, by their first instructions
        self.nested = 0  # how many frames have the tracer's own code for their caller

    @property
    def are_allowed(self) -> bool:
        """Whether this routine may have side exits at all."""
        t, options = self._t, self._t.recorder.options
        return t.launches and not t.fronts.device and options.is_strict >= options.needs_routine

    @property
    def are_possible(self) -> bool:
        """Whether a side exit can be made at the current instruction."""
        is_resumable = not self.nested and self._t.machine.handled is None
        return self.are_allowed and is_resumable and len(self.found) < MAX_EXITS

    def leave(self, reason: str, condition: UOp = TRUE) -> bool:
        """Emit an exit before the current instruction, under a condition.

        Returns whether it could.
        """
        t, builder, frame = self._t, self._t.builder, self._t.machine.frames[-1]
        if not self.are_possible:
            return False
        length, facts, at, onward = len(builder.body), builder.facts, frame.at, Label()
        if condition is not TRUE:
            builder.emit(Jump(negation(condition), onward))
        rebuilder, frame.at = LoopRebuilder(t), frame.begun
        try:
            t.drop_dead_arrays()
            rebuilder.finish(list(t.machine.frames))
        except (Break, GiveUp, StopEarlier):
            del builder.body[length:]
            return False
        finally:
            builder.facts, frame.at = facts, at
        turns = [(loop, rebuilder.output(loop.counter)) for loop in builder.open_loops]
        self.found.append(SideExit(Jump(TRUE, Label()), rebuilder, t.finding(reason), turns))
        builder.emit(self.found[-1].jump)
        if condition is not TRUE:
            builder.emit(onward)
        else:
            t.recorder.options.resumed_loops.update(self.loops)
        return True

    def listen(self) -> None:
        """Leave if a signal's handler has raised an exception."""
        builder = self._t.builder
        builder.emit(Listen(has_raised := builder.temporary(BOOL), TRUE, []))
        if not self.leave("a signal's handler raises", has_raised):
            builder.body.pop()


def resumed(t: LoopContext, iterator: Any) -> Indexed:
    """An `Indexed` iterator for a real range iterator, which the replay advances to match."""
    name, key, _ = t.heap.path(iterator)
    left, found = remaining(iterator), t.source.let(t.source.call(remaining, name))
    start = t.tape.input(t.heap.fetch(f"{found}.start", left.start), left.start)
    others = [t.heap.read(f"{found}.{x}", getattr(left, x), (key, x)) for x in ("stop", "step")]
    numbers = as_range(t, start, *others)
    t.heap.begin_field(iterator, move_to, start)  # type: ignore[attr-defined]

    def item(k: Any) -> Any:
        t.heap.write(iterator, move_to, move_to, t.integer(numbers.start + numbers.step * (k + 1)))
        return range_item(t, numbers, k)

    items = Indexed(t, numbers.count, item, type(iterator), None)
    items.recipe = lambda: (iter, iterator)  # type: ignore[method-assign]
    return items
