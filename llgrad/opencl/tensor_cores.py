"""NVIDIA's matrix instructions and background copies, as inline PTX."""

from typing import NamedTuple

from llgrad.ir.dtype import FLOAT16, FLOAT32, UINT32, DType
from llgrad.ir.ops import Op, Size
from llgrad.ir.uop import TRUE, UOp
from llgrad.lower.kernel import address
from llgrad.lower.loops.builder import Builder
from llgrad.opencl.target import Target


def has_tensor_cores(target: Target) -> bool:
    """Whether a device has every instruction in this file."""
    return target.has_inline_ptx and target.compute_capability >= (8, 0)


class TensorCores(NamedTuple):
    """The `MatrixInstructions` for one kind of half."""

    dtype: DType

    def load(self, builder: Builder, memory: UOp, index: Size, transposed: bool) -> UOp:
        order = ".trans" if transposed else ""
        text = f"ldmatrix.sync.aligned.m8n8.x4{order}.shared.b16 {{%0, %1, %2, %3}}, [%4];"
        operands = [builder.address(memory, index)]
        return builder.instruction(text, operands, UINT32, 4, touches_memory=True)

    def multiply(self, builder: Builder, left: UOp, right: UOp, sums: UOp) -> UOp:
        half = "f16" if self.dtype == FLOAT16 else "bf16"
        text = (
            f"mma.sync.aligned.m16n8k16.row.col.f32.{half}.{half}.f32 "
            "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %11, %12, %13};"
        )
        return builder.instruction(text, [left, right, sums], FLOAT32, 4)


class BackgroundCopies:
    """A `Copier` whose data doesn't pass through registers."""

    def accepts(self, value: UOp) -> bool:
        is_plain = value.op is Op.LOAD and value.src[2] is TRUE
        return is_plain and value.arg.lanes * value.dtype.itemsize >= 4

    def copy(self, builder: Builder, memory: UOp, index: Size, value: UOp) -> None:
        nbytes = value.arg.lanes * value.dtype.itemsize
        ends = [builder.address(memory, index), builder.address(value.src[0], address(value))]
        # Through the nearest cache: lines that straddle two panels are then fetched once.
        text = f"cp.async.ca.shared.global [%0], [%1], {nbytes};"
        builder.instruction(text, ends, touches_memory=True)

    def wait(self, builder: Builder) -> None:
        builder.instruction("cp.async.wait_all;", touches_memory=True)
