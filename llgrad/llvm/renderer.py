"""From kernels to object code for one CPU.

The planners are imported when they are used, since a kernel from the disk cache needs none.
"""

from collections.abc import Sequence
from dataclasses import replace

from llgrad.engine.device import Renderer
from llgrad.ir.dtype import DType
from llgrad.ir.ops import Op, Transform
from llgrad.ir.uop import UOp
from llgrad.llvm import attention, fourier, loader, passes, plans
from llgrad.llvm.render import ROUTINE_PHASE, render
from llgrad.llvm.routines import steps
from llgrad.llvm.target import PARALLEL_ROWS, CPUTarget
from llgrad.lower.backend import AttentionShape, Registers
from llgrad.lower.choices import Choices
from llgrad.lower.cpu import sort as sorts
from llgrad.lower.procedure import LoopProcedure, find_call


class LlvmRenderer(Renderer):
    parallel_rows = PARALLEL_ROWS
    scatters_in_order = True
    folds_pairs = True
    looks_up = True
    prefers_channels_last = True

    def __init__(self, target: CPUTarget) -> None:
        self.target = target
        self.key = f"{loader.object_key(target)} {target}"
        self.registers: Registers = Registers(target.vector_bytes, target.vector_registers)

    def fuses_attention(self, shape: AttentionShape) -> bool:
        return attention.is_worthwhile(shape, self.target)

    def trains_attention(self, shape: AttentionShape) -> bool:
        return attention.is_worth_training(shape, self.target)

    def fuses_fourier(self, transform: Transform, dtype: DType, lines: int) -> bool:
        return fourier.fits_one_kernel(transform, dtype, lines, self.target)

    def for_any_alignment(self) -> Renderer:
        return LlvmRenderer(replace(self.target, has_streaming_stores=False))

    def plans_run_time_extents(self, nodes: Sequence[UOp]) -> bool:
        return (sort := sorts.find_sort(nodes)) is None or not sorts.is_short(sort)

    def plan(self, kernel: UOp, choices: Choices) -> UOp:
        if (call := find_call(kernel)) and isinstance(call.procedure, LoopProcedure):
            return steps.plan_step(call, self.target, self.registers)
        return plans.build_program(kernel, self.target, choices)

    def finish(self, program: UOp) -> UOp:
        return passes.finish(program, self.target)

    def render(self, program: UOp) -> str:
        if calls := [x for phase in program.src for x in phase.src[0].src if x.op is Op.CALL]:
            return steps.render_step(calls[0], self.target)
        return render(program, self.target)

    def compile(self, source: str) -> bytes:
        if ROUTINE_PHASE in source:
            return loader.compile_with_optimizer(source, self.target)
        return loader.compile_object(source, self.target)

    def assembly(self, source: str) -> str:
        return loader.assembly(source, self.target, ROUTINE_PHASE in source)
