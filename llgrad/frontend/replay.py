"""A replay: a compiled trace, which later calls run in place of the function's Python.

Its guard checks what the trace read, and fetches this call's inputs. `run` then launches the
kernels, and repeats the function's effects.
"""

import math
from collections.abc import Callable, Generator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from llgrad.engine.device import Device
from llgrad.engine.locks import graph_lock
from llgrad.engine.signals import Uninterrupted
from llgrad.frontend.graph.arrays import COPIED_BYTES, Ending
from llgrad.frontend.graph.cells import CellPlan
from llgrad.frontend.graph.counts import in_stages
from llgrad.frontend.graph.program import Guess, MaskCount, TraceSegment
from llgrad.frontend.graph.spans import Span
from llgrad.frontend.report import Finding
from llgrad.frontend.source import MISS, SourceWriter, listed
from llgrad.frontend.usage import Usage
from llgrad.ops.failures import BAD_SPARSE


class BadIndex(Exception):
    """A kernel met an index that is out of range, or a routine failed a check.

    For a routine, the argument is the check's `Finding`. Nothing has been changed.
    """


def failure(reason: str = "", *finding: Finding) -> Exception:
    """The exception for a failed check.

    `BadIndex` makes the plain function run. A corrupt sparse matrix gets a ValueError instead,
    since SciPy might crash on it.
    """
    return ValueError(reason) if reason == BAD_SPARSE else BadIndex(*finding)


class WrongGuess(Exception):
    """A value differs from the one that the trace assumed. Nothing has been changed."""


class Exit(NamedTuple):
    """How a replay has ended."""

    value: Any  # the call's result, or the frames at a break
    pause: Finding | None
    plain_seconds: float  # a rough estimate of the plain function's time for the same work
    error: BaseException | None = None  # from a signal's handler, to be raised there


class Script(NamedTuple):
    """The generated Python of a replay: the guard's lines, the ending's, and their variables."""

    source: SourceWriter
    checks: list[str]
    layouts: list[str]  # further checks, of the ndarrays' shapes, strides and dtypes
    ending: list[str]  # what follows the kernels, down to the `return`
    cells: list[str]
    arrays: list[str]
    numbers: list[str]
    objects: list[str]  # the guard's other variables that the ending uses
    made: list[str]  # the new ndarrays, and then the new cells


@dataclass(eq=False)
class Replay:
    """One compiled stretch of a function."""

    script: Script
    device: Device
    spans: list[tuple[int, Span]]  # the caller's ndarrays, each with its register
    registers: list[Any]  # the initial registers: constants, and None elsewhere
    steps: list[TraceSegment | Guess | MaskCount]  # these change nothing that the caller sees
    last: TraceSegment | None  # computes the results and the writes
    arrays: Ending | None  # delivers those of ndarrays
    cells: CellPlan | None  # and those of tensors
    is_atomic: bool  # whether it changes both memory and Python objects
    kernels: int
    plain_seconds: float  # a rough estimate of the plain function's time
    has_tensors: bool
    takes_ints: bool  # whether it holds for many values of some int
    takes_shapes: bool = False  # whether it holds for many shapes of some array
    lone_seconds: float | None = None  # a lower estimate, if `plain_seconds` is in doubt
    usage: Usage | None = None  # for a graph that takes many shapes, how common each one is
    loops: tuple[Any, ...] = ()  # for a routine, how each of its loops runs
    written_out: Finding | None = None  # what kept a derivative's loop from being compiled
    pause: Finding | None = None  # the break that it ends at. It then returns frames
    has_exits: bool = False  # whether data decides where it ends. It then returns an `Exit`
    is_trusted: bool = False  # whether it is known to beat the plain function
    timings: int = 0  # how often it has been timed against the plain function
    uses: float = math.inf  # how many more calls it may serve
    shortcut: Any = field(default=...)  # `...` until it is built; None if it can't be

    @property
    def is_lone(self) -> bool:
        """Whether it is one large operation or copy, which NumPy may do as fast."""
        has_no_estimate = bool(self.kernels) and not self.plain_seconds
        return not self.loops and (self.lone_seconds is not None or has_no_estimate)

    @property
    def may_pause(self) -> bool:
        return self.has_exits or self.pause is not None

    @cached_property
    def guard(self) -> Callable[[Any, Any, Any], Any]:
        """A function of `(function, args, keywords)` that gives `run`'s arguments, or MISS."""
        script = self.script
        if self.counts:
            return lambda *call: next(self._stages(*call), MISS)
        checks = script.checks + script.layouts
        return script.source.function(_CALL, checks, [f"return {self._found(script.objects)}"])

    def _found(self, objects: list[str]) -> str:
        script = self.script
        return ", ".join(map(listed, (script.cells, script.arrays, script.numbers, objects)))

    @cached_property
    def counts(self) -> list[MaskCount]:
        """The steps that count a mask.

        If there are any, `guard` makes only the checks that come before the first, and `counted`
        makes them all.
        """
        return [step for step in self.steps if isinstance(step, MaskCount)]

    @cached_property
    def _stages(self) -> Callable[..., Generator[Any, int, Any]]:
        """The guard as a generator, which is sent each count. It ends early if a check fails."""
        script, names = self.script, [step.name for step in self.counts]
        (first, *later), waiting = in_stages(script.checks, names)
        lines = [f"{' = '.join(waiting)} = None", *first, *script.layouts]
        for name, stage in zip(names, later):
            lines += [f"{name} = yield {self._found([])}", *stage]
        return script.source.function(_CALL, lines, [f"yield {self._found(script.objects)}"])

    def counted(self, function: Any, args: Any, keywords: Any) -> Any:
        """The whole guard of a replay with counts. It runs `steps`, and gives the registers too."""
        stages = self._stages(function, args, keywords)
        try:
            found = next(stages)
            registers = self._registers(found[1])
            if self.cells:
                with graph_lock:
                    self.cells.load(found[0], registers)
            for step in self.steps:
                if isinstance(step, MaskCount):
                    found = stages.send(int(registers[step.register].numpy()[0]))
                _take(step, registers, found[2])
        except StopIteration:
            return MISS
        return *found, registers

    @cached_property
    def _used_spans(self) -> list[tuple[int, Span]]:
        steps = [*self.steps, *([self.last] if self.last else [])]
        used = {
            at for x in steps for at in (x.inputs if isinstance(x, TraceSegment) else [x.register])
        }
        if self.arrays:
            used |= {
                *[at for _, at in self.arrays.stores],
                *[x.register for x in self.arrays.homes],
            }
        return [(at, span) for at, span in self.spans if at in used]

    @cached_property
    def _end(self) -> Callable[..., Any]:
        script = self.script
        return script.source.function(", ".join(script.made + script.objects), [], script.ending)

    def prepare(self) -> None:
        """Compile what a run would, while a fault can still leave the call to Python."""
        self._end  # noqa: B018
        made = self.last.executable.fresh if self.last and self.arrays else ()
        if any(size * dtype.itemsize > COPIED_BYTES for dtype, size in made):
            self.device.as_owner(np.empty(1))

    def run(
        self,
        cells: list[Any],
        arrays: list[Any],
        numbers: list[Any],
        objects: Sequence[Any],
        registers: list[Any] | None = None,
    ) -> Any:
        """Run the kernels and the ending, and return the result.

        If `registers` are given, `steps` have been run already.
        """
        if registers is None:
            registers = self.begin(arrays, numbers)
        if not self.is_atomic:
            return self._end(*self._finish(cells, arrays, numbers, registers), *objects)
        with graph_lock if self.cells else _UNLOCKED, Uninterrupted():
            return self._end(*self._finish(cells, arrays, numbers, registers), *objects)

    def begin(self, arrays: list[Any], numbers: list[Any]) -> list[Any]:
        """Run `steps`, and return the registers."""
        registers = self._registers(arrays)
        for step in self.steps:
            _take(step, registers, numbers)
        return registers

    def _registers(self, arrays: list[Any]) -> list[Any]:
        registers = self.registers.copy()
        for at, span in self._used_spans:
            registers[at] = span.buffer(arrays, self.device)
        return registers

    def _finish(
        self, cells: list[Any], arrays: list[Any], numbers: list[Any], registers: list[Any]
    ) -> list[Any]:
        made = []
        try:
            if self.cells:
                made = self.cells.run(self.last, cells, registers, numbers)
            elif self.last:
                self.last.run(registers, numbers)
        except IndexError as error:
            raise failure(*error.args[:1]) from error
        return self.arrays.run(registers, arrays, numbers) + made if self.arrays else made


def _take(step: TraceSegment | Guess | MaskCount, registers: list[Any], numbers: list[Any]) -> None:
    """Run one step, and free the registers that no later step needs."""
    if isinstance(step, TraceSegment):
        try:
            step.run(registers, numbers)
        except IndexError as error:
            raise failure(*error.args[:1]) from error
    elif isinstance(step, Guess) and registers[step.register].numpy().tobytes() != step.expected:
        raise WrongGuess
    for at in step.spent:
        registers[at] = None


_UNLOCKED = nullcontext()
_CALL = "function, args, keywords"
