"""How OpenCL C spells scalar types, constants and operations.

A half is held as its bits, in a ushort: few devices have arithmetic on halves.
"""

import math

import numpy as np

from llgrad.ir.dtype import BOOL, FLOAT16, DType, Scalar, is_float, is_half
from llgrad.ir.ops import TRANSCENDENTAL, Op
from llgrad.lower.machine import BARE

# Definitions, for the modules that use them.
HELPERS = {
    "from_half": "float from_half(ushort x) { return vload_half(0, (const half*)&x); }",
    "to_half": "ushort to_half(float x) { ushort y; vstore_half_rte(x, 0, (half*)&y); return y; }",
}

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}
_INFIX = {
    Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.DIV: "/", Op.FMOD: "%",
    Op.AND: "&", Op.OR: "|", Op.XOR: "^", Op.SHL: "<<", Op.SHR: ">>",
    Op.LT: "<", Op.LE: "<=", Op.EQ: "==", Op.NE: "!=",
}  # fmt: skip
_FLOAT_FUNCTIONS = {
    **{op: op.name.lower() for op in TRANSCENDENTAL - {Op.SIGMOID}},
    **{op: op.name.lower() for op in (Op.SQRT, Op.FLOOR, Op.CEIL, Op.TRUNC, Op.FMOD, Op.FMA)},
    Op.ABS: "fabs",
    Op.ROUND: "rint",
}


def value_type(dtype: DType) -> str:
    if dtype == BOOL:
        return "bool"
    if is_float(dtype):
        return {2: "ushort", 4: "float", 8: "double"}[dtype.itemsize]
    return ("u" if dtype.kind == "u" else "") + _INTEGERS[dtype.itemsize]


def memory_type(dtype: DType, lanes: int = 1) -> str:
    return ("uchar" if dtype == BOOL else value_type(dtype)) + (str(lanes) if lanes > 1 else "")


def literal(value: Scalar, dtype: DType) -> str:
    """A constant of exactly this type, which can stand beside any operator."""
    if dtype == BOOL:
        return "true" if value else "false"
    if is_half(dtype):
        return f"(ushort){int(np.array(value, dtype).view(np.uint16)):#x}"
    kind = value_type(dtype)
    if is_float(dtype):
        if not math.isfinite(value):
            bits = int(np.array(value, dtype).view(f"u{dtype.itemsize}"))
            return f"as_{kind}({bits:#x}{'u' if kind == 'float' else 'ul'})"
        text = f"{np.float32(value)!s}f" if kind == "float" else repr(float(value))
    elif dtype.itemsize < 4:
        return f"({kind}){value}"
    else:
        suffix = {"int": "", "uint": "u", "long": "l", "ulong": "ul"}[kind]
        is_least = value == -(1 << (8 * dtype.itemsize - 1))  # its magnitude doesn't fit
        text = f"{value + 1}{suffix} - 1" if is_least else f"{value}{suffix}"
    return f"({text})" if text.startswith("-") else text


def operation(op: Op, dtype: DType, arg: object, operands: list[str]) -> str:
    """An elementwise operation on operands of `dtype`, to be assigned to a variable."""
    a, b = operands[0], operands[-1]
    if op is Op.WHERE:
        return f"{a} ? {operands[1]} : {b}"
    if is_float(dtype):
        if op in _FLOAT_FUNCTIONS:
            return f"{_FLOAT_FUNCTIONS[op]}({', '.join(operands)})"
        return f"-{a}" if op is Op.NEG else f"{a} {_INFIX[op]} {b}"
    # Signed overflow is undefined, and C computes narrower integers as signed ones.
    unsigned = "(ulong)" if dtype.itemsize == 8 else "(uint)"
    if op is Op.NOT:
        return f"!{a}" if dtype == BOOL else f"~{a}"
    if op is Op.NEG:
        return f"-{unsigned}{a}"
    if op is Op.ABS:
        return f"{a} < 0 ? -{unsigned}{a} : {unsigned}{a}"
    if op in (Op.MAX, Op.MIN):
        return f"{a} {'>' if op is Op.MAX else '<'} {b} ? {a} : {b}"
    if op is Op.SHL or (op in (Op.ADD, Op.SUB, Op.MUL) and arg != BARE):
        return f"{unsigned}{a} {_INFIX[op]} {unsigned}{b}"
    return f"{a} {_INFIX[op]} {b}"


def conversion(operand: str, source: DType, result: DType) -> str:
    if FLOAT16 in (source, result):
        return f"{'from' if source == FLOAT16 else 'to'}_half({operand})"
    return f"({value_type(result)}){operand}"


def from_word(word: str, dtype: DType) -> str:
    """A scalar argument, from the low bytes of a ulong."""
    if dtype == BOOL:
        return f"{word} != 0"
    return f"as_{value_type(dtype)}((u{_INTEGERS[dtype.itemsize]}){word})"


def register(dtype: DType) -> str:
    """The constraint that puts a value in the right kind of PTX register."""
    if is_float(dtype) and not is_half(dtype):
        return "f" if dtype.itemsize == 4 else "d"
    return {2: "h", 4: "r", 8: "l"}[dtype.itemsize]
