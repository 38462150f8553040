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
    """An elementwise node in real arithmetic. Its complex sources must be COMPLEX nodes.

    A complex result is one too, and any other node stays as it is.
    """
    source = node.src[-1]
    if node.op is Op.COMPLEX or not (is_complex(node.dtype) or is_complex(source.dtype)):
        return node
    if node.op is not Op.CAST:
        value = _RULES[node.op](*[x.src if is_complex(x.dtype) else x for x in node.src])
        return value if isinstance(value, UOp) else complex_of(*value)
    if node.dtype == BOOL:
        return source.src[0].ne(0) | source.src[1].ne(0)
    part = real_dtype(node.dtype)
    parts = source.src if is_complex(source.dtype) else (source, const(0, part))
    return complex_of(*[x.cast(part) for x in parts])
