"""What each elementwise operation does to the parts of complex operands."""

import math
from collections.abc import Callable

from llgrad.ir.dtype import BOOL, is_complex, real_dtype
from llgrad.ir.ops import Op
from llgrad.ir.uop import UOp, complex_of, const
from llgrad.lower.complex import arithmetic, functions
from llgrad.lower.complex.arithmetic import Pair
from llgrad.lower.complex.functions import mirrored


def _times(z: Pair, factor: float) -> Pair:
    return z[0] * factor, z[1] * factor


_RULES: dict[Op, Callable[..., Pair | UOp]] = {
    Op.REAL: lambda z: z[0],
    Op.IMAG: lambda z: z[1],
    Op.DETACH: lambda z: (z[0].apply(Op.DETACH), z[1].apply(Op.DETACH)),
    Op.NEG: lambda z: (-z[0], -z[1]),
    Op.ABS: arithmetic.modulus,
    Op.ADD: lambda a, b: (a[0] + b[0], a[1] + b[1]),
    Op.SUB: lambda a, b: (a[0] - b[0], a[1] - b[1]),
    Op.MUL: arithmetic.fused_product,
    Op.FMA: arithmetic.multiply_add,
    Op.DIV: arithmetic.quotient,
    Op.EQ: lambda a, b: a[0].eq(b[0]) & a[1].eq(b[1]),
    Op.NE: lambda a, b: a[0].ne(b[0]) | a[1].ne(b[1]),
    Op.WHERE: arithmetic.choose,
    Op.SQRT: functions.sqrt,
    Op.POW: functions.power,
    Op.EXP: functions.exp,
    Op.EXP2: lambda z: functions.exp(_times(z, math.log(2))),
    Op.EXPM1: functions.expm1,
    Op.LOG: functions.log,
    Op.LOG2: lambda z: _times(functions.log(z), math.log2(math.e)),
    Op.LOG10: lambda z: _times(functions.log(z), math.log10(math.e)),
    Op.LOG1P: lambda z: functions.log((z[0] + 1, z[1])),
    Op.SIN: mirrored(functions.sinh),
    Op.COS: lambda z: functions.cosh((-z[1], z[0])),
    Op.TAN: mirrored(functions.tanh),
    Op.SINH: functions.sinh,
    Op.COSH: functions.cosh,
    Op.TANH: functions.tanh,
    Op.ASIN: functions.asin,
    Op.ACOS: functions.acos,
    Op.ATAN: mirrored(functions.atanh),
    Op.ASINH: mirrored(functions.asin),
    Op.ACOSH: functions.acosh,
    Op.ATANH: functions.atanh,
}


def on_parts(node: UOp) -> UOp:
    """An elementwise node in real arithmetic. A complex result is a COMPLEX of its parts.

    Its complex sources must be such nodes, or elementwise ones on those. A node that has nothing to
    do with complex numbers stays as it is.
    """
    if node.op is Op.COMPLEX or not any(is_complex(x.dtype) for x in (node, *node.src[:1])):
        return node
    operands = [on_parts(x).src if is_complex(x.dtype) else x for x in node.src]
    if node.op is not Op.CAST:
        value = _RULES[node.op](*operands)
        return value if isinstance(value, UOp) else complex_of(*value)
    (x,), part = operands, real_dtype(node.dtype)
    real, imag = (x, const(0, part)) if isinstance(x, UOp) else x
    return real.ne(0) | imag.ne(0) if part == BOOL else complex_of(real.cast(part), imag.cast(part))
