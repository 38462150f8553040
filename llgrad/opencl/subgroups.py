"""Passes values between the work-items of a subgroup, without local memory."""

from llgrad.ir.dtype import BOOL, FLOAT32, UINT32, UINT64, UNSIGNED, is_complex
from llgrad.ir.uop import UOp, complex_of
from llgrad.lower.gpu.group import GroupPlan
from llgrad.lower.loops.builder import Builder
from llgrad.opencl.target import Target


def group_plan(target: Target, items: int) -> GroupPlan:
    """A plan for a work-group, which exchanges values directly if the target can."""
    if target.has_inline_ptx and items >= target.subgroup:
        return GroupPlan(items=items, exchange=exchange, subgroup=target.subgroup)
    return GroupPlan(items=items)


def exchange(builder: Builder, value: UOp, distance: int) -> UOp:
    """The scalar of the work-item whose number is this one's XOR `distance`. It needs PTX."""
    dtype = value.dtype
    if dtype in (FLOAT32, UINT32):
        text = f"shfl.sync.bfly.b32 %0, %1, {distance}, 31, -1;"
        return builder.instruction(text, [value], dtype)
    if is_complex(dtype):
        return complex_of(*[exchange(builder, x, distance) for x in (value.real, value.imag)])
    if dtype == BOOL:
        return exchange(builder, value.cast(UINT32), distance).ne(0)
    bits = value.bitcast(UNSIGNED[dtype.itemsize])
    result = exchange(builder, bits.cast(UINT32), distance).cast(bits.dtype)
    if dtype.itemsize == 8:
        result = result | exchange(builder, (bits >> 32).cast(UINT32), distance).cast(UINT64) << 32
    return result.bitcast(dtype)
