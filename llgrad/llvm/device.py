"""The CPU as a device."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llgrad.engine.cache import on_clear
from llgrad.engine.device import (
    Call,
    Device,
    DirectCall,
    Renderer,
    Require,
    Roofline,
    Runner,
    Signature,
)
from llgrad.engine.memory import MemoryPool
from llgrad.engine.program import Program
from llgrad.ir.graph import toposort
from llgrad.ir.index import Index, evaluate
from llgrad.ir.ops import Op
from llgrad.ir.uop import UOp
from llgrad.llvm import attention, loader, pool, roofline
from llgrad.llvm.entry import direct_call
from llgrad.llvm.host import physical_memory
from llgrad.llvm.memory import HostBlock, allocate
from llgrad.llvm.passes import finish
from llgrad.llvm.plans import PARALLEL_ROWS, build_program
from llgrad.llvm.render import render, uses_streaming_stores
from llgrad.llvm.target import Target, describe_target
from llgrad.lower.choices import Choices
from llgrad.lower.fusion.chaining import AttentionShape
from llgrad.lower.kernel import points
from llgrad.settings import settings

POOLED_PART = 8  # the pool keeps at most one part in this many of the machine's memory
SLICE_POINTS = 1 << 27  # of kernels in one native call: fewer hear Ctrl-C sooner, and call more


class LlvmRenderer(Renderer):
    parallel_rows = PARALLEL_ROWS

    def __init__(self, target: Target) -> None:
        self.target = target
        self.key = f"{loader.object_key(target)} {target}"

    def fuses_attention(self, shape: AttentionShape) -> bool:
        return attention.is_worthwhile(shape, self.target)

    def for_any_alignment(self) -> Renderer:
        return LlvmRenderer(replace(self.target, has_streaming_stores=False))

    def plans_run_time_extents(self, nodes: Sequence[UOp]) -> bool:
        return not any(node.op in (Op.RANK, Op.SOFTMAX) for node in nodes)

    def plan(self, kernel: UOp, choices: Choices) -> UOp:
        return build_program(kernel, self.target, choices)

    def finish(self, program: UOp) -> UOp:
        return finish(program, self.target)

    def render(self, program: UOp) -> str:
        return render(program, self.target)

    def compile(self, source: str) -> bytes:
        return loader.compile_object(source, self.target)

    def assembly(self, source: str) -> str:
        return loader.assembly(source, self.target)


class Cpu(Device):
    name = Device.CPU

    def __init__(self) -> None:
        self.target = describe_target(settings.cpu)
        self.description = f"{self.target.cpu}, {self.target.threads} threads"
        self.renderer = LlvmRenderer(self.target)
        self.pool = MemoryPool(allocate, physical_memory() // POOLED_PART)
        on_clear(self.pool.clear)

    def copy_in(self, block: HostBlock, array: NDArray[Any]) -> None:
        block.bytes[: array.nbytes].view(array.dtype).reshape(array.shape)[...] = array

    def copy_out(self, block: HostBlock, array: NDArray[Any]) -> None:
        array.reshape(-1).view(np.uint8)[:] = block.bytes[: array.nbytes]

    def host_view(self, block: HostBlock) -> NDArray[Any]:
        return block.bytes

    def borrow(self, array: NDArray[Any]) -> HostBlock:
        return HostBlock(array.reshape(-1).view(np.uint8), array.nbytes, 1)

    def link_direct(
        self, steps: Sequence[Call | Require], blocks: int, scalars: list[int], signature: Signature
    ) -> DirectCall | None:
        # NumPy's memory isn't aligned for those.
        if any(isinstance(x, Call) and uses_streaming_stores(x.program.src) for x in steps):
            return None
        return _Linked(self.target, steps, blocks).direct(self.target, scalars, signature)

    def link(self, steps: Sequence[Call | Require], blocks: int) -> Runner:
        starts = _slice_starts(steps)
        ends = [*starts[1:], len(steps)]
        runners = [_Linked(self.target, steps[a:b], blocks).run for a, b in zip(starts, ends)]

        def run_slices(memory: list[HostBlock], scalars: Sequence[int]) -> int:
            for start, run in zip(starts, runners):
                if (failed := run(memory, scalars)) >= 0:
                    return start + failed
            return -1

        return run_slices if len(runners) > 1 else runners[0]

    def measure_roofline(self) -> Roofline:
        return roofline.measure(self.target)


def _slice_starts(steps: Sequence[Call | Require]) -> list[int]:
    """Where a long sequence comes back to Python, which only then can see a Ctrl-C."""
    starts, work = [0], 0
    known: dict[Program, int] = {}
    for at, step in enumerate(steps[:-1], 1):
        if isinstance(step, Call):
            if step.program not in known:
                nodes = toposort(step.program.ast)
                known[step.program] = sum(map(points, {node.ranges for node in nodes}))
            work += known[step.program]
            if work >= SLICE_POINTS:
                starts, work = [*starts, at], 0
    return starts


class _Linked:
    """Steps as a native sequence. Its frame is a 0, then the task counts that vary, then ours."""

    def __init__(self, target: Target, steps: Sequence[Call | Require], blocks: int) -> None:
        calls = [step for step in steps if isinstance(step, Call)]
        self._programs = [call.program for call in calls]  # these keep the code loaded
        self._blocks = blocks
        self._counts = [
            (grid.tasks, call.slots)
            for call in calls
            for grid in call.program.grids
            if isinstance(grid.tasks, Index)
        ]
        first, varying = 1 + len(self._counts), iter(range(1, 1 + len(self._counts)))
        native: list[pool.Launch | pool.Check] = []
        self._positions = {-1: -1}
        for position, step in enumerate(steps):
            if isinstance(step, Require):
                self._positions[len(native)] = position
                native.append(pool.Check(pool.Word(first + step.slot, 0)))
                continue
            program = step.program
            if (library := program.loaded.get(Cpu.name)) is None:
                library = program.loaded.setdefault(Cpu.name, loader.load(program.binary, target))
            words = tuple([pool.Word(first + slot, 0) for slot in step.slots])
            for phase, (tasks, _) in enumerate(program.grids):
                count = (
                    pool.Word(0, tasks) if isinstance(tasks, int) else pool.Word(next(varying), 0)
                )
                native.append(pool.Launch(library.address(f"phase{phase}"), count, words))
        scratch = max((program.scratch for program in self._programs), default=0)
        self._sequence = pool.Sequence(native, scratch, target)

    def run(self, blocks: list[HostBlock], scalars: Sequence[int]) -> int:
        frame = [0]
        for block in blocks:
            frame.append(block.address)
        frame += scalars
        if self._counts:
            frame[1:1] = _task_counts(self._counts, frame[1:])
        return self._positions[self._sequence.run(frame)]

    def direct(self, target: Target, scalars: list[int], signature: Signature) -> DirectCall | None:
        fixed = signature.constants
        words = [fixed[at].address if at in fixed else 0 for at in range(self._blocks)] + scalars
        frame = [0, *_task_counts(self._counts, words), *words]
        return direct_call(self._sequence, frame, 1 + len(self._counts), signature, target)


def _task_counts(counts: list[tuple[Index, tuple[int, ...]]], words: list[int]) -> list[int]:
    signed = [word - (word >> 63 << 64) for word in words]
    return [evaluate(tasks, [signed[slot] for slot in slots]) for tasks, slots in counts]


def open_device(name: str) -> Device:
    if name != Cpu.name:
        raise ValueError(f'unknown device {name!r}: there is one "CPU"')
    return Cpu()
