"""Keeps what a schedule makes of its weights, such as packed panels, for the calls that follow.

The caller names the inputs that it expects to be *steady*. Their kernels are planned to prepare
them in phases of their own, which later calls skip while those inputs are the very same buffers.
A write to one of them, or its death, drops what was kept: see `Watch` in buffer.py.
"""

import weakref
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import count
from typing import Any

from llgrad.engine.buffer import Buffer, Watch, kept_memory
from llgrad.engine.cache import on_clear
from llgrad.engine.compiler import get_program
from llgrad.engine.counters import counters
from llgrad.engine.device import Call, Device, Require, Runner
from llgrad.engine.events import ObservedSteps, observers
from llgrad.engine.executable import CheckStep, Executable, elements
from llgrad.engine.locks import graph_lock
from llgrad.engine.program import Program
from llgrad.engine.schedule import Schedule
from llgrad.ir.dtype import UINT8
from llgrad.ir.graph import toposort
from llgrad.ir.index import high
from llgrad.ir.ops import Op
from llgrad.ir.uop import UOp
from llgrad.lower.contraction import find_contraction
from llgrad.lower.fusion.kernelize import Kernel
from llgrad.lower.fusion.overwrite import Step
from llgrad.lower.kernel import arguments
from llgrad.lower.partials import steady_choice
from llgrad.system import system

MOST_BYTES = min(256 << 20, system.memory // 16)  # that the whole process keeps
FEWEST_BYTES = 1 << 20  # of weights: less is packed in the time that it takes to look it up
GROWTH = 2  # what is kept of a weight is seldom larger than this many times the weight
# Preparing for later calls costs more than packing for one. After so many attempts in a row that
# served too few calls, the inputs that changed are no longer expected to be steady.
ATTEMPTS, FEW_CALLS = 2, 4

_keys = count()
on_clear(kept_memory.clear)


def executable_keeping(schedule: Schedule, steady: Collection[int]) -> Executable:
    """A schedule's executable, which keeps what it can of the inputs at the `steady` slots."""
    device, inputs = schedule.device, {schedule.inputs[slot] for slot in steady}
    is_training = any(isinstance(x, Step) and x.backward for x in schedule.steps)
    if device.name != Device.CPU or is_training or sum(map(_nbytes, inputs)) < FEWEST_BYTES:
        return schedule.executable
    maps, weights = _steady_work(schedule, inputs)
    if not weights or sum(map(_nbytes, weights)) < FEWEST_BYTES:
        return schedule.executable
    steps = schedule.generalized_steps(device.renderer)
    programs = [_program(x.kernel, weights, device) for x in steps if isinstance(x, Step)]
    if not any(program.prepared for program in programs):
        return Executable(device, schedule.inputs, steps, schedule.outputs, programs)
    used = weights.union(*[kernel.reads for kernel in maps])
    watched = [slot for slot in steady if schedule.inputs[slot] in used]
    return Keeping(schedule, steps, programs, watched, [x for y in maps for x in y.writes])


def _steady_work(schedule: Schedule, steady: set[UOp]) -> tuple[list[Kernel], set[UOp]]:
    """The maps that read only steady values, and the steady factors, as far as there is room."""
    steps = [step for step in schedule.steps if isinstance(step, Step)]
    donated = {node for step in steps for pair in step.donors.items() for node in pair}
    taken = {*donated, *schedule.outputs, *[x.flag for x in schedule.steps if type(x) is CheckStep]}
    known, maps, weights, room = steady - donated, list[Kernel](), set[UOp](), MOST_BYTES
    for kernel in schedule.kernels:
        nbytes = sum(map(_nbytes, kernel.writes))
        is_steady = known.issuperset(kernel.reads) and taken.isdisjoint(kernel.writes)
        if is_steady and nbytes <= room and _is_map(kernel):
            maps, known, room = [*maps, kernel], known.union(kernel.writes), room - nbytes
        for factor in _factors(kernel):
            nbytes = GROWTH * sum(map(_nbytes, factor))
            if known >= factor and nbytes <= room:
                weights, room = weights | factor, room - nbytes
    return maps, weights


def _nbytes(node: UOp) -> int:
    return elements(node) * node.dtype.itemsize


def _is_map(kernel: Kernel) -> bool:
    """Whether a kernel only computes each element of its results from its inputs."""
    is_plain = not any(x.op in (Op.RANGE_REDUCE, Op.CALL) for x in toposort(kernel.ast))
    return is_plain and not kernel.scalars and kernel.writes[0].op is not Op.CONCAT


def _factors(kernel: Kernel) -> list[set[UOp]]:
    """What each factor reads, if a kernel is a contraction."""
    if (parts := find_contraction(kernel.ast)) is None:
        return []
    given = (*kernel.writes, *kernel.reads, *kernel.scalars)
    return [{given[slot] for slot in arguments(x)} for x in (parts.left, parts.right)]


class Keeping(Executable):
    """An executable that skips its preparations, while it has the results of earlier ones."""

    def __init__(
        self,
        schedule: Schedule,
        steps: list[Step | CheckStep],
        programs: list[Program],
        steady: list[int],
        values: list[UOp],
    ) -> None:
        """It keeps the `values` and what the programs prepare, all made from `steady` inputs."""
        device = schedule.device
        super().__init__(device, schedule.inputs, steps, schedule.outputs, programs)
        self.keeps, self._schedule, self._steady = True, schedule, steady
        self._key = next(_keys)
        self._successor: Executable | None = None
        self._watches: list[Watch] = []  # on the steady inputs of the latest attempt
        self._attempts = self._calls = 0
        weakref.finalize(self, kept_memory.pop, self._key, None)
        self._sizes = [*map(_nbytes, values)]
        whole, brief = self._on_kept_blocks(steps, values)
        self._whole, self._brief = (
            _Steps(device, x, self.blocks + len(self._sizes)) for x in (whole, brief)
        )
        self._skipped = len(whole) - len(brief)

    def _on_kept_blocks(
        self, steps: Sequence[Step | CheckStep], values: list[UOp]
    ) -> tuple[list[Call | Require], list[Call | Require]]:
        """All the steps, and those that remain once there is something to keep.

        The kept blocks come after the frame's own, so the scalars move up.
        """
        places = {node: self.blocks + at for at, node in enumerate(values)}
        added = len(values) + sum(len(x.program.prepared) for x in self.steps if type(x) is Call)
        whole, brief = list[Call | Require](), list[Call | Require]()
        for step, call in zip(steps, self.steps):
            if isinstance(step, CheckStep) or isinstance(call, Require):
                whole, brief = [*whole, call], [*brief, call]
                continue
            kernel, program = step.kernel, call.program
            slots, grids = [x + added * (x >= self.blocks) for x in call.slots], [*program.grids]
            for at, node in enumerate((*kernel.writes, *kernel.reads)):
                slots[at] = places.get(node, slots[at])
            for phase, area in program.prepared:
                slots[area - len(program.needs)] = self.blocks + len(self._sizes)
                self._sizes.append(high(program.needs[area]))
                grids[phase] = grids[phase]._replace(tasks=0)
            whole.append(Call(program, tuple(slots)))
            if kernel.writes[0] not in places:
                brief.append(Call(replace(program, grids=tuple(grids)), tuple(slots)))
        return whole, brief

    def run(
        self,
        inputs: list[Buffer],
        scalars: Sequence[int] = (),
        spent: Mapping[int, Buffer] | None = None,
        runner: Runner | None = None,
    ) -> list[Buffer]:
        if self._successor is not None:
            return self._successor.run(inputs, scalars, spent)
        sources = [inputs[slot] for slot in self._steady]
        watches, kept = kept_memory.get(self._key, ((), ()))
        if watches and [watch() for watch in watches] == sources:
            self._calls += 1
            results = super().run(inputs, scalars, spent, partial(self._brief.run, kept))
            counters.kernels_run -= self._skipped
            return results
        kept_memory.pop(self._key, None)
        self._attempts, self._calls = self._attempts * (self._calls < FEW_CALLS) + 1, 0
        if self._attempts > ATTEMPTS or sum(self._sizes) > MOST_BYTES:
            return self._give_up(sources).run(inputs, scalars, spent)
        _make_room(sum(self._sizes))
        kept = [Buffer(self.device, UINT8, nbytes) for nbytes in self._sizes]
        results = super().run(inputs, scalars, spent, partial(self._whole.run, kept))
        drop = partial(kept_memory.pop, self._key)  # which is given the watch as its default
        watches = [Watch(buffer, drop) for buffer in sources]
        self._watches = watches  # which another thread may replace at once
        if not any(buffer.borrowed for buffer in sources):
            kept_memory[self._key] = watches, kept
        return results

    def _give_up(self, sources: list[Buffer]) -> Executable:
        """Compile again, without the inputs that have changed. If none has, without any."""
        pairs = zip(self._steady, self._watches, sources)
        same = [slot for slot, watch, x in pairs if watch() is x and not watch.saw_write]
        with graph_lock:
            steady = same if len(same) < len(sources) else ()
            self._successor = executable_keeping(self._schedule, steady)
        return self._successor


def _program(kernel: Kernel, weights: set[UOp], device: Device) -> Program:
    reads = enumerate(kernel.reads, len(kernel.writes))
    plan = {steady_choice(slot): True for slot, node in reads if node in weights}
    return get_program(kernel.ast, device.renderer, plan)


def _make_room(nbytes: int) -> None:
    """Drop the oldest of what is kept, until this much more fits."""
    for key, (_, kept) in reversed(kept_memory.copy().items()):
        nbytes += sum(buffer.nbytes for buffer in kept)
        if nbytes > MOST_BYTES:
            kept_memory.pop(key, None)


class _Steps:
    """Steps whose frame ends with some kept blocks."""

    def __init__(self, device: Device, steps: list[Call | Require], blocks: int) -> None:
        self._device, self._steps, self._blocks = device, steps, blocks
        self._runner = device.link(steps, blocks)

    @cached_property
    def _observed(self) -> ObservedSteps:
        return ObservedSteps(self._device, self._steps, self._blocks)

    def run(self, kept: Sequence[Buffer], frame: list[Any], scalars: Sequence[int]) -> int:
        run = self._observed.run if observers else self._runner
        if (failed := run([*frame, *map(Buffer.allocate, kept)], scalars)) >= 0:
            raise IndexError(self._steps[failed][1])
        return failed
