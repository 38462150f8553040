"""Computing parts of a traced graph at once, and keeping the kernels for a replay."""

import weakref
from collections.abc import Mapping, Sequence

from llgrad.engine.buffer import Buffer
from llgrad.engine.device import Device
from llgrad.engine.evaluate import settle
from llgrad.engine.executable import Check, Executable, scalar_bits
from llgrad.engine.locks import graph_lock
from llgrad.engine.lookup import find_schedule
from llgrad.engine.recipe import Recipe
from llgrad.engine.schedule import Schedule
from llgrad.engine.signals import guard_removals
from llgrad.engine.survey import Survey, survey
from llgrad.ir.ops import Op
from llgrad.ir.uop import UOp
from llgrad.lower.fusion.overwrite import Step
from llgrad.trace.arrays.replay import Guess, Segment, elements
from llgrad.trace.floats import Tape
from llgrad.trace.replay import Kernels

# For each node, a borrowed buffer to store it in, and whether that has gaps which must be kept.
Targets = Mapping[UOp, tuple[Buffer, bool]]

_familiar: weakref.WeakSet[Executable] = guard_removals(weakref.WeakSet())


class Program:
    """The segments that have run. Each buffer that they used has a register."""

    def __init__(self, device: Device, tape: Tape, inputs: Sequence[Buffer]) -> None:
        self.device, self.tape = device, tape
        self.recipe: Recipe | None = None
        self._built: dict[Schedule, Executable] = {}  # by the recipe
        self.segments: list[Segment | Guess] = []
        self.constants: dict[int, Buffer] = {}
        self.executables: set[Executable] = set()
        self.runs = self.kernels = 0
        self.planned = 0  # the kernels whose schedule was new
        self.is_recording = True
        self._registers = guard_removals(weakref.WeakKeyDictionary[Buffer, int]())
        self._registers.update({x: at for at, x in enumerate(inputs)})
        self._inputs = self._count = len(inputs)
        self._varying = set(range(len(inputs)))  # the registers that differ between calls

    def varies(self, buffer: Buffer) -> bool:
        return self._registers.get(buffer) in self._varying

    def register(self, buffer: Buffer, is_constant: bool = True) -> int:
        if (at := self._registers.get(buffer)) is None:
            at = self._registers[buffer] = self._count
            self._count += 1
            if is_constant and self.is_recording:
                self.constants[at] = buffer
        return at

    def forget(self, buffer: Buffer) -> None:
        """The host may change this buffer, so a later segment must take it as a constant."""
        self._registers.pop(buffer, None)

    def stop_recording(self) -> None:
        self.is_recording = False
        self.segments.clear()
        self.constants.clear()

    def expect(self, buffer: Buffer) -> None:
        """Have each replay check that a buffer holds what it does now."""
        if self.is_recording:
            self.segments.append(Guess(self.register(buffer), elements(buffer).tobytes(), []))

    def compute(self, roots: list[UOp], targets: Targets) -> None:
        """Give each node a buffer: its target, if it has one and that is safe."""
        with graph_lock:
            roots = [node for node in dict.fromkeys(roots) if node.buffer is None]
            if not roots:
                return
            graph = survey(roots)
            floats = {id(node.arg): place for node, place in self.tape.constants.items()}
            varying = tuple([at for at, (x, _) in enumerate(graph.holes) if id(x) in floats])
            schedule, in_place = self._schedule(graph, varying, {} if self.recipe else targets)
        holes = [graph.holes[hole] for hole in schedule.varying]
        scalars = [scalar_bits(*hole) for hole in holes]
        inputs = [buffer.on(self.device) for buffer in graph.buffers]
        if self.recipe is None:
            with graph_lock:
                executable = schedule.executable_on_borrowed if in_place else schedule.executable
        elif schedule in self._built:
            executable = self._built[schedule]
        else:
            executable = self._built[schedule] = self.recipe.build(schedule, inputs, scalars)
        results = executable.run(inputs, scalars)
        with graph_lock:
            settle(graph, schedule, results)
        self.runs += 1
        self.kernels += len(schedule.kernels)
        self.executables.add(executable)
        if executable not in _familiar:
            _familiar.add(executable)
            self.planned += len(schedule.kernels)
        moving = [(at, floats[id(x)], y) for at, (x, y) in enumerate(holes) if id(x) in floats]
        kernels = Kernels(schedule, executable, [*map(self.register, inputs)], scalars, moving, [])
        outputs = [self.register(buffer, False) for buffer in results]
        if moving or not self._varying.isdisjoint(kernels.inputs):
            self._varying.update(outputs)
        if self.is_recording:
            self.segments.append(Segment(kernels, outputs, []))

    def _schedule(
        self, graph: Survey, varying: tuple[int, ...], targets: Targets
    ) -> tuple[Schedule, bool]:
        """Also gives whether it stores in borrowed memory."""
        targets = {x: to for x, to in targets.items() if not x.buffer and to[0] in graph.buffers}
        while True:
            spare = {buffer for buffer, _ in targets.values()}
            private = tuple(
                [
                    buffer in spare
                    or (alone and (buffer in self._registers or not self.is_recording))
                    for buffer, alone in zip(graph.buffers, graph.private)
                ]
            )
            try:
                for buffer in spare:
                    buffer.borrowed = False
                schedule = find_schedule(graph._replace(private=private), self.device, varying)
            finally:
                for buffer in spare:
                    buffer.borrowed = True
            safe = {x: to for x, to in targets.items() if _lands_in(graph, schedule, x, *to)}
            if len(safe) == len(targets):
                return schedule, bool(safe)
            targets = safe

    def finish(self, kept: set[int]) -> list[Buffer | None]:
        """The registers as a replay starts. Each that isn't `kept` is freed after its last use.

        Segments are dropped if only the trace needed them, to read a constant.
        """
        later, steps = set(kept), list[Segment | Guess]()
        for step in reversed(self.segments):
            if isinstance(step, Guess):
                used = {step.register}
            elif self._has_effects(step) or not later.isdisjoint(step.outputs):
                used = {*step.kernels.inputs, *step.outputs}
            else:
                continue
            step.spent.extend(used - later)
            later |= used
            steps.append(step)
        self.segments = steps[::-1]
        return [self.constants.get(at) if at in later else None for at in range(self._count)]

    def _has_effects(self, segment: Segment) -> bool:
        """Whether it may raise, or stores in the caller's memory."""
        checks = any(isinstance(step, Check) for step in segment.kernels.schedule.steps)
        return checks or any(at < self._inputs for at in segment.outputs)


def _lands_in(graph: Survey, schedule: Schedule, node: UOp, buffer: Buffer, gaps: bool) -> bool:
    """Whether the buffer ends up holding that node, and no other."""
    holder = schedule.inputs[graph.buffers.index(buffer)]
    for step in schedule.steps:
        for new, old in step.donors.items() if isinstance(step, Step) else ():
            if old is holder:
                if gaps and new.op is not Op.UPDATE:
                    return False
                holder = new
    return holder is schedule.homes[graph.nodes.index(node)]
