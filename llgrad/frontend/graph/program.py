"""The steps of a replay: native calls over numbered registers, and checks of guessed values."""

import struct
import weakref
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from llgrad.engine.buffer import Buffer
from llgrad.engine.device import Device
from llgrad.engine.evaluate import settle
from llgrad.engine.executable import CheckStep, Executable, scalar_bits
from llgrad.engine.keeping import executable_keeping
from llgrad.engine.locks import graph_lock
from llgrad.engine.lookup import find_schedule
from llgrad.engine.ownership import Ownership, ownership_of
from llgrad.engine.schedule import Schedule
from llgrad.engine.signals import guard_removals
from llgrad.frontend.graph.sizes import SizeTape, has_sizes
from llgrad.ir.dtype import FLOAT32, DType, convert
from llgrad.ir.func import Closure, close
from llgrad.ir.ops import Op
from llgrad.ir.uop import MAPPED, UOp
from llgrad.lower.fusion.overwrite import Step

if TYPE_CHECKING:
    from llgrad.engine.options import CompileOptions

# For each node, a borrowed buffer to store it in, and whether that has gaps which must be kept.
Targets = Mapping[UOp, tuple[Buffer, bool]]

_SINGLE, _SINGLE_BITS = struct.Struct("f"), struct.Struct("I")


@dataclass(slots=True, eq=False)
class TraceSegment:
    """One native call, which runs a schedule. A *position* is an index into the guard's numbers."""

    schedule: Schedule
    executable: Executable
    inputs: list[int]  # registers
    outputs: list[int]
    scalars: list[int]
    floats: list[tuple[int, int, DType]]  # the scalars that vary: slot, position, dtype
    sizes: list[int]  # the positions of the run-time sizes, which take the first slots
    spent: list[int] = field(default_factory=list)  # the registers that no later step needs

    def scalars_for(self, numbers: Sequence[Any]) -> list[int]:
        scalars = self.scalars.copy()
        for slot, position, dtype in self.floats:
            scalars[slot] = _float_bits(numbers[position], dtype)
        return [numbers[at] % 2**64 for at in self.sizes] + scalars if self.sizes else scalars

    def run(
        self,
        registers: list[Any],
        numbers: Sequence[Any],
        spent: Mapping[int, Buffer] | None = None,
    ) -> None:
        scalars = self.scalars_for(numbers) if numbers else self.scalars
        made = self.executable.run([*map(registers.__getitem__, self.inputs)], scalars, spent)
        for at, buffer in zip(self.outputs, made):
            registers[at] = buffer


class Guess(NamedTuple):
    """A step that checks a value which Python read: the register must hold the same bytes again."""

    register: int
    expected: bytes
    spent: list[int]


class MaskCount(NamedTuple):
    """A step that gives the guard a mask's count: the variable `name` gets the register's value."""

    register: int
    name: str
    spent: list[int]


def _float_bits(value: float, dtype: DType) -> int:
    if dtype is FLOAT32 and -3e38 < value < 3e38:
        bits: int = _SINGLE_BITS.unpack(_SINGLE.pack(value))[0]
        return bits
    return scalar_bits(convert(value, dtype), dtype)


class TraceProgram:
    """The steps of one trace. All but the last run as they are added."""

    def __init__(self, device: Device, tape: SizeTape, options: "CompileOptions | None") -> None:
        self.device, self._tape, self._options = device, tape, options
        self.steps: list[TraceSegment | Guess | MaskCount] = []
        self.constants: dict[int, Buffer] = {}
        self.executables: set[Executable] = set()
        self.runs = self.kernels = self.count = 0  # `count` is the number of registers
        self._built: dict[Schedule, Executable] = {}  # those that were built with compile options
        self._registers = guard_removals(weakref.WeakKeyDictionary[Buffer, int]())
        self.inputs: set[int] = set()
        self.varying: set[int] = set()  # the registers that differ between calls

    def varies(self, buffer: Buffer) -> bool:
        return self._registers.get(buffer) in self.varying

    def add_input(self, buffer: Buffer) -> None:
        self.inputs.add(at := self.register(buffer, False))
        self.varying.add(at)

    def register(self, buffer: Buffer, is_constant: bool = True) -> int:
        if (at := self._registers.get(buffer)) is None:
            at = self._registers[buffer] = self.count
            self.count += 1
            if is_constant:
                self.constants[at] = buffer
        return at

    def computed(self) -> dict[int, Buffer]:
        return {at: buffer for buffer, at in self._registers.items()}

    def expect(self, buffer: Buffer) -> None:
        """Have each replay check that a buffer holds what it does now."""
        self.steps.append(Guess(self.register(buffer), buffer.numpy().tobytes(), []))

    def compute(self, roots: list[UOp], device: Device | None = None) -> None:
        """Compute some nodes now, and add the segment that does so to the steps."""
        device = device or self.device
        with graph_lock:
            roots = [node for node in dict.fromkeys(roots) if node.buffer is None]
            roots = [node for node in roots if not node.flags & MAPPED]
            if not roots:
                return
            graph, is_sized = close(roots), bool(self._tape.sizes) and has_sizes(roots)
            schedule, _ = self._schedule(graph, ownership_of(graph), device, (), (), {})
        inputs = [buffer.on(device) for buffer in graph.buffers]
        segment = self._segment(graph, schedule, inputs, False, ())
        sizes = self._tape.size_words()
        results = segment.executable.run(inputs, sizes + segment.scalars)
        with graph_lock:
            settle(graph, schedule, results)
        segment.outputs = [self.register(buffer, False) for buffer in results]
        if segment.floats or is_sized or not self.varying.isdisjoint(segment.inputs):
            self.varying.update(segment.outputs)
        self.steps.append(segment)
        self.runs += 1

    def peek(self, node: UOp, device: Device) -> Buffer:
        """A pending node's value in this call. It stays pending, and no step is added."""
        with graph_lock:
            graph = close([node])
            ownership = ownership_of(graph)._replace(donated=(False,) * len(graph.buffers))
            schedule, _ = self._schedule(graph, ownership, device, (), (), {})
            executable = schedule.executable
        words = self._tape.size_words()
        words += [scalar_bits(*graph.constants[at]) for at in schedule.varying]
        results = executable.run([buffer.on(device) for buffer in graph.buffers], words)
        return results[dict(schedule.settled)[graph.func.results[0]]]

    def conclude(
        self,
        roots: list[UOp],
        device: Device,
        own: Collection[Buffer],
        spare: Collection[Buffer],
        targets: Targets,
        kept: Collection[Buffer],
        weights: Collection[Buffer],
    ) -> tuple[TraceSegment, list[int]]:
        """Plan the last segment, which computes `roots`. Returns it, and the roots' registers.

        `own` are the inputs that no other library shares. The segment may overwrite the `spare`
        ones among those, its `targets`, and any temporary that isn't `kept`. The `weights` are
        likely to be the same in later calls.
        """
        with graph_lock:
            graph = close(roots)
            ownership, ends = ownership_of(graph), set(graph.func.results)
            # A computed node that depends on no input may be shared with any other graph.
            held = [
                at in ends or (is_held and x.buffer is not None and not self.varies(x.buffer))
                for at, (x, is_held) in enumerate(zip(graph.nodes, ownership.held))
            ]
            donated = [x and y not in kept for x, y in zip(ownership.donated, graph.buffers)]
            ownership = ownership._replace(held=tuple(held), donated=tuple(donated))
            targets = (
                {} if self._options else {x: y for x, y in targets.items() if y[0] not in kept}
            )
            schedule, in_place = self._schedule(graph, ownership, device, own, spare, targets)
        inputs = [x if self.varies(x) else x.on(device) for x in graph.buffers]
        steady = [slot for slot, buffer in enumerate(inputs) if buffer in weights]
        segment = self._segment(graph, schedule, inputs, in_place, steady)
        slots = segment.executable.outputs
        homes = dict(enumerate(segment.inputs))  # an output that overwrites an input stays there
        for slot in slots:
            if slot not in homes:
                homes[slot], self.count = self.count, self.count + 1
        segment.outputs, outputs = [homes[slot] for slot in slots], dict(schedule.settled)
        return segment, [segment.outputs[outputs[position]] for position in graph.func.results]

    def _is_temporary(self, buffer: Buffer) -> bool:
        at = self._registers.get(buffer)
        return at is not None and at not in self.constants and at not in self.inputs

    def _schedule(
        self,
        graph: Closure,
        found: Ownership,
        device: Device,
        own: Collection[Buffer],
        spare: Collection[Buffer],
        targets: Targets,
    ) -> tuple[Schedule, bool]:
        """A schedule for the graph, and whether it stores directly in the caller's memory."""
        buffers = graph.buffers
        free = {x for x, alone in zip(buffers, found.donated) if alone and self._is_temporary(x)}
        targets = {x: to for x, to in targets.items() if not x.buffer and to[0] in buffers}
        while True:
            lent = {buffer for buffer, _ in targets.values()}
            ownership = found._replace(
                donated=tuple([x in free or x in spare or x in lent for x in buffers]),
                borrowed=tuple([x.borrowed and not (x in own or x in lent) for x in buffers]),
            )
            schedule = find_schedule(graph, ownership, device, len(self._tape.sizes))
            safe = {x: to for x, to in targets.items() if _lands_in(graph, schedule, x, *to)}
            if len(safe) == len(targets):
                return schedule, bool(safe)
            targets = safe

    def _segment(
        self,
        graph: Closure,
        schedule: Schedule,
        inputs: list[Buffer],
        in_place: bool,
        steady: Sequence[int],
    ) -> TraceSegment:
        tape = self._tape
        scalars = [scalar_bits(*graph.constants[at]) for at in schedule.varying]
        if self._options is None:
            with graph_lock:
                if in_place:
                    executable = schedule.executable_on_borrowed
                else:
                    executable = executable_keeping(schedule, steady)
        elif (executable := self._built.get(schedule)) is None:  # type: ignore[assignment]
            words = tape.size_words() + scalars
            executable = self._built[schedule] = self._options.build(schedule, inputs, words)
        self.kernels += len(schedule.kernels)
        self.executables.add(executable)
        moving = [
            (slot, tape.position(graph.variables[at].place), graph.constants[at][1])
            for slot, at in enumerate(schedule.varying)
            if at in graph.variables
        ]
        registers, sizes = [*map(self.register, inputs)], [*map(tape.position, tape.sizes)]
        return TraceSegment(schedule, executable, registers, [], scalars, moving, sizes)

    def prune(self, kept: set[int]) -> set[int]:
        """Free each register after its last use, unless it is `kept`. Gives all that are used.

        Segments are dropped if only the trace needed them, to read a constant.
        """
        later, steps = set(kept), list[TraceSegment | Guess | MaskCount]()
        for step in reversed(self.steps):
            if not isinstance(step, TraceSegment):
                used = {step.register}
            elif _may_raise(step) or not later.isdisjoint(step.outputs):
                used = {*step.inputs, *step.outputs}
            else:
                continue
            step.spent.extend(used - later)
            later |= used
            steps.append(step)
        self.steps = steps[::-1]
        return later


def _may_raise(segment: TraceSegment) -> bool:
    return any(isinstance(step, CheckStep) for step in segment.schedule.steps)


def _lands_in(graph: Closure, schedule: Schedule, node: UOp, buffer: Buffer, gaps: bool) -> bool:
    """Whether the schedule leaves that node's value in the buffer, and keeps any gaps intact."""
    holder = schedule.inputs[graph.buffers.index(buffer)]
    for step in schedule.steps:
        for new, old in step.donors.items() if isinstance(step, Step) else ():
            if old is holder:
                if gaps and new.op is not Op.UPDATE:
                    return False
                holder = new
    return holder is schedule.homes[graph.nodes.index(node)]
