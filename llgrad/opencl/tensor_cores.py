"""NVIDIA's matrix instructions, background copies and signals since Ampere, as inline PTX."""

from dataclasses import dataclass

from llgrad.ir.dtype import FLOAT16, FLOAT32, UINT32, DType
from llgrad.ir.index import as_value
from llgrad.ir.ops import Size
from llgrad.ir.uop import TRUE, UOp
from llgrad.lower.loops.builder import Builder
from llgrad.opencl import subgroups
from llgrad.opencl.target import Target


def has_tensor_cores(target: Target) -> bool:
    """Whether a device has every instruction in this file."""
    return target.has_inline_ptx and target.compute_capability >= (8, 0)


def ptx_type(half: DType) -> str:
    return "f16" if half == FLOAT16 else "bf16"


@dataclass(frozen=True)
class TensorCores:
    """The `WarpInstructions` of Ampere and later."""

    poll = "test_wait"  # how to look at a signal

    def load_blocks(self, builder: Builder, address: UOp, transposed: bool) -> UOp:
        order = ".trans" if transposed else ""
        text = f"ldmatrix.sync.aligned.m8n8.x4{order}.shared.b16 {{%0, %1, %2, %3}}, [%4];"
        return builder.instruction(text, [address], UINT32, 4, touches_memory=True)

    def multiply_blocks(
        self, builder: Builder, dtype: DType, left: UOp, right: UOp, sums: UOp
    ) -> UOp:
        half = ptx_type(dtype)
        text = (
            f"mma.sync.aligned.m16n8k16.row.col.f32.{half}.{half}.f32 "
            "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %11, %12, %13};"
        )
        return builder.instruction(text, [left, right, sums], FLOAT32, 4)

    def pack(self, builder: Builder, dtype: DType, first: UOp, second: UOp) -> UOp:
        text = f"cvt.rn.{ptx_type(dtype)}x2.f32 %0, %2, %1;"
        return builder.instruction(text, [first, second], UINT32)

    def exp2(self, builder: Builder, x: UOp) -> UOp:
        return builder.instruction("ex2.approx.ftz.f32 %0, %1;", [x], FLOAT32)

    def maximum(self, builder: Builder, first: UOp, second: UOp) -> UOp:
        return builder.instruction("max.f32 %0, %1, %2;", [first, second], FLOAT32)

    def exchange(self, builder: Builder, value: UOp, distance: int) -> UOp:
        return subgroups.exchange(builder, value, distance)

    def broadcast(self, builder: Builder, value: UOp) -> UOp:
        return builder.instruction("shfl.sync.idx.b32 %0, %1, 0, 31, -1;", [value], value.dtype)

    def synchronize_warp(self, builder: Builder) -> None:
        self._run(builder, "bar.warp.sync -1;")

    def copy(self, builder: Builder, to: UOp, source: UOp, nbytes: int, exists: UOp) -> None:
        # Through the nearest cache: lines that straddle two panels are then fetched once.
        text = f"cp.async.ca.shared.global [%0], [%1], {nbytes}"
        if exists is TRUE:
            self._run(builder, f"{text};", to, source)
        else:
            self._run(builder, f"{text}, %2;", to, source, exists.cast(UINT32) * nbytes)

    def await_copies(self, builder: Builder) -> None:
        self._run(builder, "cp.async.wait_all;")

    def initialize_signal(self, builder: Builder, signal: UOp, arrivals: int) -> None:
        self._run(builder, f"mbarrier.init.shared.b64 [%0], {arrivals};", signal)

    def arrive(self, builder: Builder, signal: UOp) -> None:
        self._run(builder, "mbarrier.arrive.shared.b64 _, [%0];", signal)

    def expect_copies(self, builder: Builder, signal: UOp) -> None:
        self._run(builder, "cp.async.mbarrier.arrive.shared.b64 [%0];", signal)

    def await_phase(self, builder: Builder, signal: UOp, parity: Size) -> None:
        poll = f"mbarrier.{self.poll}.parity.shared.b64 ended, [%0], %1;"
        text = f"{{ .reg .pred ended; again: {poll} @!ended bra again; }}"
        self._run(builder, text, signal, as_value(parity).cast(UINT32))

    def _run(self, builder: Builder, text: str, *operands: UOp) -> None:
        builder.instruction(text, operands, touches_memory=True)
