"""How LLVM spells types, constants and elementwise instructions.

A half is an i16 except while it is converted, so that LLVM never calls a helper for one.
"""

import struct
from functools import cache

import numpy as np

from llgrad.ir.dtype import BOOL, FLOAT16, POINTER, DType, Scalar, is_float, is_half
from llgrad.ir.ops import Op, Shape
from llgrad.lower.machine import BARE

# Each operation's instruction for floats, signed integers, and unsigned integers or bools.
_INSTRUCTIONS = {
    Op.ADD: ("fadd", "add", "add"),
    Op.SUB: ("fsub", "sub", "sub"),
    Op.MUL: ("fmul", "mul", "mul"),
    Op.DIV: ("fdiv", "sdiv", "udiv"),
    Op.FMOD: ("frem", "srem", "urem"),
    Op.AND: ("", "and", "and"),
    Op.OR: ("", "or", "or"),
    Op.XOR: ("", "xor", "xor"),
    Op.SHL: ("", "shl", "shl"),
    Op.SHR: ("", "ashr", "lshr"),
    Op.LT: ("fcmp olt", "icmp slt", "icmp ult"),
    Op.LE: ("fcmp ole", "icmp sle", "icmp ule"),
    Op.EQ: ("fcmp oeq", "icmp eq", "icmp eq"),
    Op.NE: ("fcmp une", "icmp ne", "icmp ne"),
    Op.ABS: ("@llvm.fabs", "@llvm.abs", ""),
    Op.MAX: ("", "@llvm.smax", "@llvm.umax"),
    Op.MIN: ("", "@llvm.smin", "@llvm.umin"),
    Op.SQRT: ("@llvm.sqrt", "", ""),
    Op.FLOOR: ("@llvm.floor", "", ""),
    Op.CEIL: ("@llvm.ceil", "", ""),
    Op.TRUNC: ("@llvm.trunc", "", ""),
    Op.ROUND: ("@llvm.roundeven", "", ""),
    Op.FMA: ("@llvm.fma", "", ""),
}


def vector_of(element: str, shape: Shape) -> str:
    return f"<{shape[0]} x {element}>" if shape else element


@cache
def value_type(dtype: DType, shape: Shape = ()) -> str:
    if dtype == POINTER:
        return "ptr"
    if is_float(dtype) and not is_half(dtype):
        return vector_of("float" if dtype.itemsize == 4 else "double", shape)
    return vector_of("i1" if dtype == BOOL else f"i{8 * dtype.itemsize}", shape)


def memory_type(dtype: DType, shape: Shape = ()) -> str:
    return vector_of("i8", shape) if dtype == BOOL else value_type(dtype, shape)


def literal(value: Scalar, dtype: DType) -> str:
    if not is_float(dtype):
        return str(int(value))
    if is_half(dtype):
        return str(np.array(value, dtype).view(np.int16))
    return "0x" + struct.pack(">d", value).hex()


@cache
def instruction(op: Op, dtype: DType, shape: Shape, arg: str | None) -> str:
    """A format for an elementwise operation on operands of `dtype`, given their names."""
    kind = value_type(dtype, shape)
    if op is Op.NEG:
        return f"fneg {kind} {{}}" if is_float(dtype) else f"sub {kind} zeroinitializer, {{}}"
    if op is Op.NOT:
        ones = f"splat ({value_type(dtype)} -1)" if shape else "-1"
        return f"xor {kind} {{}}, {ones}"
    name = _INSTRUCTIONS.get(op, ("", "", ""))[0 if is_float(dtype) else 1 + (dtype.kind != "i")]
    if not name:
        raise NotImplementedError(f"{op} is not defined for {dtype.name}")
    if name.startswith("@"):
        count = 3 if op is Op.FMA else 2 if op in (Op.MAX, Op.MIN) else 1
        wraps = ", i1 false" if name == "@llvm.abs" else ""
        return f"call {kind} {name}({', '.join([kind + ' {}'] * count)}{wraps})"
    flag = " nsw" if arg == BARE and name in ("add", "mul") else ""
    return f"{name}{flag} {kind} {{}}, {{}}"


@cache
def conversion(source: DType, result: DType, shape: Shape) -> tuple[str, ...]:
    """Formats for the instructions of a cast. Each takes the result of the one before."""
    old, new, half = value_type(source, shape), value_type(result, shape), vector_of("half", shape)
    if old == new:
        return ()
    if source == FLOAT16:
        return f"bitcast {old} {{}} to {half}", f"fpext {half} {{}} to {new}"
    if result == FLOAT16:
        return f"fptrunc {old} {{}} to {half}", f"bitcast {half} {{}} to {new}"
    shrinks = result.itemsize < source.itemsize
    if is_float(source) and is_float(result):
        name = "fptrunc" if shrinks else "fpext"
    elif is_float(source):
        name = "fptosi" if result.kind == "i" else "fptoui"
    elif is_float(result):
        name = "sitofp" if source.kind == "i" else "uitofp"
    else:
        name = "trunc" if shrinks else "sext" if source.kind == "i" else "zext"
    return (f"{name} {old} {{}} to {new}",)
