"""The CPU as a device."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from llgrad.engine.cache import on_clear
from llgrad.engine.device import (
    Call,
    CompiledRoutine,
    Device,
    DirectCall,
    Renderer,
    Require,
    Roofline,
    Runner,
    Signature,
)
from llgrad.engine.host_steps import link_host_procedure, link_in_parts, runs_on_host
from llgrad.engine.memory import MemoryPool
from llgrad.engine.program import Program
from llgrad.ir.dtype import DType
from llgrad.ir.index import Index, evaluate
from llgrad.ir.ops import Op, Transform
from llgrad.ir.uop import UOp
from llgrad.llvm import attention, loader, pool, roofline
from llgrad.llvm.entry import Entry
from llgrad.llvm.fourier import fits_one_kernel
from llgrad.llvm.memory import HostBlock, allocate
from llgrad.llvm.owners import owner_maker
from llgrad.llvm.passes import finish
from llgrad.llvm.plans import PARALLEL_ROWS, build_program
from llgrad.llvm.render import ROUTINE_PHASE, render, uses_streaming_stores
from llgrad.llvm.target import CPUTarget, describe_target
from llgrad.lower.backend import AttentionShape, Registers
from llgrad.lower.choices import Choices
from llgrad.lower.cpu.sort import find_sort, is_short
from llgrad.lower.procedure import LoopProcedure, find_call
from llgrad.settings import settings
from llgrad.system import system

if TYPE_CHECKING:
    from llgrad.lower.control.routine import Routine

POOLED_PART = 8  # the pool keeps at most one part in this many of the usable memory
SLICE_POINTS = 1 << 27  # of kernels in one native call: fewer hear Ctrl-C sooner, and call more
BRIEF_POINTS = 1 << 15  # up to this many, releasing the GIL would cost more than it gives


class LlvmRenderer(Renderer):
    parallel_rows = PARALLEL_ROWS
    scatters_in_order = True
    folds_pairs = True
    looks_up = True

    def __init__(self, target: CPUTarget) -> None:
        self.target = target
        self.key = f"{loader.object_key(target)} {target}"
        self.registers = Registers(target.vector_bytes, target.vector_registers)

    def fuses_attention(self, shape: AttentionShape) -> bool:
        return attention.is_worthwhile(shape, self.target)

    def trains_attention(self, shape: AttentionShape) -> bool:
        return attention.is_worth_training(shape, self.target)

    def fuses_fourier(self, transform: Transform, dtype: DType, lines: int) -> bool:
        return fits_one_kernel(transform, dtype, lines, self.target)

    def for_any_alignment(self) -> Renderer:
        return LlvmRenderer(replace(self.target, has_streaming_stores=False))

    def plans_run_time_extents(self, nodes: Sequence[UOp]) -> bool:
        return (sort := find_sort(nodes)) is None or not is_short(sort)

    def plan(self, kernel: UOp, choices: Choices) -> UOp:
        if (call := find_call(kernel)) and isinstance(call.procedure, LoopProcedure):
            return _steps().plan_step(call, self.target, self.registers)  # type: ignore[no-any-return]
        return build_program(kernel, self.target, choices)

    def finish(self, program: UOp) -> UOp:
        return finish(program, self.target)

    def render(self, program: UOp) -> str:
        if calls := [x for phase in program.src for x in phase.src[0].src if x.op is Op.CALL]:
            return _steps().render_step(calls[0], self.target)  # type: ignore[no-any-return]
        return render(program, self.target)

    def compile(self, source: str) -> bytes:
        if ROUTINE_PHASE in source:
            return loader.compile_with_optimizer(source, self.target)
        return loader.compile_object(source, self.target)

    def assembly(self, source: str) -> str:
        return loader.assembly(source, self.target, ROUTINE_PHASE in source)


def _steps() -> Any:
    from llgrad.llvm.routines import steps  # most programs never need it

    return steps


class Cpu(Device):
    name = Device.CPU
    has_routines = True

    def __init__(self) -> None:
        self.target = describe_target(settings.cpu)
        self.description = f"{self.target.cpu}, {self.target.threads} threads"
        self.renderer = LlvmRenderer(self.target)
        memory = system.memory
        self.pool = MemoryPool(allocate, memory // POOLED_PART, memory, memory)
        on_clear(self.pool.clear)

    def copy_in(self, block: HostBlock, array: NDArray[Any]) -> None:
        block.bytes[: array.nbytes].view(array.dtype).reshape(array.shape)[...] = array

    def copy_out(self, block: HostBlock, array: NDArray[Any]) -> None:
        array.reshape(-1).view(np.uint8)[:] = block.bytes[: array.nbytes]

    def host_view(self, block: HostBlock) -> NDArray[Any]:
        return block.bytes

    def as_owner(self, array: NDArray[Any]) -> NDArray[Any]:
        return self._make_owner(array, array.nbytes)  # type: ignore[no-any-return]

    @cached_property
    def _make_owner(self) -> Any:
        return owner_maker(self.target)

    def borrow(self, array: NDArray[Any]) -> HostBlock:
        return HostBlock(array.reshape(-1).view(np.uint8), array.nbytes, 1)

    def link_direct(
        self, steps: Sequence[Call | Require], blocks: int, scalars: list[int], signature: Signature
    ) -> DirectCall | None:
        # NumPy's memory isn't aligned for those.
        streams = any(isinstance(x, Call) and uses_streaming_stores(x.program.src) for x in steps)
        if streams and signature.results:
            return None
        # With no results to make, it may be long enough to need a look for Ctrl-C on the way.
        if any(map(runs_on_host, steps)) or (not signature.results and _slice_starts(steps)[1:]):
            return None
        return _Linked(self.target, steps, blocks).direct(scalars, signature)

    def link(self, steps: Sequence[Call | Require], blocks: int) -> Runner:
        native = lambda part: _Linked(self.target, part, blocks).runner()
        return link_in_parts(
            steps, native, partial(link_host_procedure, self), _slice_starts(steps)
        )

    def link_routine(self, routine: "Routine") -> CompiledRoutine:
        from llgrad.llvm.routines.native import NativeRoutine  # most programs never need it

        return NativeRoutine(routine, self, self.target)

    def measure_roofline(self) -> Roofline:
        return roofline.measure(self.target)


def _slice_starts(steps: Sequence[Call | Require]) -> list[int]:
    """Where a long sequence comes back to Python, which only then can see a Ctrl-C."""
    starts, work = [0], 0
    for at, step in enumerate(steps[:-1], 1):
        work += step.program.points if isinstance(step, Call) else 0
        if work >= SLICE_POINTS:
            starts, work = [*starts, at], 0
    return starts


class _Linked:
    """Steps as a native sequence. Its frame is a 0, then the task counts that vary, then ours."""

    def __init__(self, target: CPUTarget, steps: Sequence[Call | Require], blocks: int) -> None:
        calls = [step for step in steps if isinstance(step, Call)]
        self._target, self._blocks = target, blocks
        self._is_brief = sum(call.program.points for call in calls) <= BRIEF_POINTS
        self._slots = {slot for call in calls for slot in call.slots}
        self._counts = [
            (grid.tasks, call.slots)
            for call in calls
            for grid in call.program.grids
            if isinstance(grid.tasks, Index)
        ]
        self._latest: tuple[list[int] | None, list[int]] = None, []  # scalars, and their counts
        first, varying = 1 + len(self._counts), iter(range(1, 1 + len(self._counts)))
        native: list[pool.PoolLaunch | pool.StopUnless] = []
        libraries = []
        self._positions: list[int] = []  # of the step that each native one is part of
        for position, step in enumerate(steps):
            if isinstance(step, Require):
                self._slots.add(step.slot)
                native.append(pool.StopUnless(pool.Word(first + step.slot, 0)))
            else:
                libraries.append(library := _loaded(step.program, target))
                words = tuple([pool.Word(first + slot, 0) for slot in step.slots])
                if ROUTINE_PHASE in step.program.src:
                    words += (pool.Word(0, pool.pool_address(target)),)
                for phase, (tasks, _) in enumerate(step.program.grids):
                    count = (0, tasks) if isinstance(tasks, int) else (next(varying), 0)
                    address = library.address(f"phase{phase}")
                    native.append(pool.PoolLaunch(address, pool.Word(*count), words))
            self._positions += [position] * (len(native) - len(self._positions))
        scratch = max((call.program.scratch for call in calls), default=0)
        self._sequence = pool.Sequence(native, scratch, target, libraries)

    def runner(self) -> Runner:
        """All native, unless Python must count the tasks or find large scratch."""
        if self._counts:
            return self._run
        entry = Entry(self._sequence, [0] * (max(self._slots, default=0) + 2), 1, self._is_brief)
        native = entry.for_blocks(self._slots, self._blocks, self._positions, self._target)
        return native or self._run

    def _run(self, blocks: list[HostBlock], scalars: Sequence[int]) -> int:
        frame = [0, *[block.address for block in blocks], *scalars]
        if self._counts:
            given, counts = self._latest
            if given != frame[1 + self._blocks :]:
                given, counts = self._latest = [*scalars], _task_counts(self._counts, frame[1:])
            frame[1:1] = counts
        failed = self._sequence.run(frame)
        return failed if failed < 0 else self._positions[failed]

    def direct(self, scalars: list[int], signature: Signature) -> DirectCall | None:
        fixed = signature.constants
        words = [fixed[at].address if at in fixed else 0 for at in range(self._blocks)] + scalars
        frame = [0, *_task_counts(self._counts, words), *words]
        entry = Entry(self._sequence, frame, 1 + len(self._counts), self._is_brief)
        return entry.for_arrays(signature, len(self._positions), self._target)


def _loaded(program: Program, target: CPUTarget) -> loader.Library:
    library: loader.Library | None = program.loaded.get(Cpu.name)
    return library or program.loaded.setdefault(Cpu.name, loader.load(program.binary, target))


def _task_counts(counts: list[tuple[Index, tuple[int, ...]]], words: list[int]) -> list[int]:
    signed = [word - (word >> 63 << 64) for word in words]
    return [evaluate(tasks, [signed[slot] for slot in slots]) for tasks, slots in counts]


def open_device(name: str) -> Device:
    if name != Cpu.name:
        raise ValueError(f'unknown device {name!r}: there is one "CPU"')
    return Cpu()
