"""Bools, and the integer operations on which machines trap or disagree with NumPy."""

from llgrad.ir.dtype import BOOL, FLOAT32, FLOAT64, INT32, UNSIGNED, DType, is_float, is_integer
from llgrad.ir.ops import Op
from llgrad.ir.rewrite import Pat, Rules
from llgrad.ir.uop import UOp, const
from llgrad.lower.machine import BARE, TargetFeatures, bare, bare_cast, spread

integers = Rules()

_A, _B = Pat.var("a"), Pat.var("b")
_LOGICAL = {Op.ADD: Op.OR, Op.MAX: Op.OR, Op.MUL: Op.AND, Op.MIN: Op.AND, Op.SUB: Op.XOR}


def _is_exact(dtype: DType) -> bool:
    return not is_float(dtype)


@integers.rule(Pat(_LOGICAL, _A, _B, name="node", dtype=lambda dtype: dtype.kind == "b"))
def arithmetic_on_bools(node: UOp, a: UOp, b: UOp) -> UOp:
    return a.apply(_LOGICAL[node.op], b)


@integers.rule(Pat((Op.CAST, Op.BITCAST), _A, name="node"))
def cast_bool(node: UOp, a: UOp) -> UOp | None:
    if node.dtype == BOOL:
        return a.ne(0)
    if a.dtype == BOOL and is_float(node.dtype):
        return a.where(const(1, node.dtype), 0)
    return a.cast(node.dtype) if a.dtype == BOOL else None


@integers.rule(Pat((Op.FLOOR, Op.CEIL, Op.TRUNC, Op.ROUND), _A, dtype=_is_exact))
@integers.rule(Pat(Op.ABS, _A, dtype=lambda dtype: dtype.kind in "ub"))
def unchanged(a: UOp) -> UOp:
    return a


@integers.rule(Pat(Op.FMA, _A, _B, Pat.var("c"), dtype=_is_exact))
def multiply_and_add(a: UOp, b: UOp, c: UOp) -> UOp:
    return a * b + c


@integers.rule(Pat((Op.SHL, Op.SHR), _A, _B, name="node"))
def shift(node: UOp, a: UOp, b: UOp) -> UOp | None:
    width = 8 * a.dtype.itemsize
    if node.arg == BARE or (b.op is Op.CONST and 0 <= b.arg < width):
        return None
    count = b.cast(UNSIGNED[b.dtype.itemsize])
    if node.op is Op.SHR and a.dtype.kind == "i":
        return bare(Op.SHR, a, count.apply(Op.MIN, width - 1).cast(a.dtype))
    return (count < width).where(bare(node.op, a, b), 0)


@integers.rule(Pat((Op.FLOORDIV, Op.MOD, Op.FMOD), _A, _B, name="node", dtype=is_integer))
def divide(node: UOp, a: UOp, b: UOp, context: TargetFeatures) -> UOp | None:
    if node.arg == BARE:
        return None
    if b.op is not Op.CONST:
        # a*b is the quotient for both 0 and -1, and dividing by 1 gives their remainder.
        traps = b.eq(0) | b.eq(-1) if a.dtype.kind == "i" else b.eq(0)
        result = _divide(node.op, a, traps.where(1, b), context)
        return traps.where(a * b, result) if node.op is Op.FLOORDIV else result
    if b.arg in (0, -1):
        return a * b if node.op is Op.FLOORDIV else spread(a.like(0), a)
    if b.arg > 0 and b.arg.bit_count() == 1 and node.op is not Op.FMOD:
        power: int = b.arg.bit_length() - 1
        return a >> power if node.op is Op.FLOORDIV else a & ((1 << power) - 1)
    return _divide(node.op, a, b, context)


def _divide(op: Op, a: UOp, b: UOp, features: TargetFeatures) -> UOp:
    quotient = bare(Op.DIV, a, b) if features.has_vector_division else _truncated_quotient(a, b)
    remainder = a - quotient * b
    if op is Op.FMOD or a.dtype.kind == "u":
        return quotient if op is Op.FLOORDIV else remainder
    if b.op is Op.CONST:
        rounded_up = remainder < 0 if b.arg > 0 else remainder > 0
    else:
        rounded_up = remainder.ne(0) & ((remainder ^ b) < 0)
    if op is Op.FLOORDIV:
        return quotient - rounded_up.cast(a.dtype)
    return remainder + rounded_up.where(b, 0)


def _truncated_quotient(a: UOp, b: UOp) -> UOp:
    if b.op is Op.CONST or a.dtype.itemsize == 8 or not (a.shape or b.shape):
        return bare(Op.DIV, a, b)
    # Vector units divide only floats. With bits to spare, no quotient rounds to an integer.
    real, whole = (FLOAT64, a.dtype) if a.dtype.itemsize == 4 else (FLOAT32, INT32)
    return bare_cast(a.cast(real) / b.cast(real), whole).cast(a.dtype)
