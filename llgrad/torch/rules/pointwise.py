"""Rules for elementwise operations. Halves are computed in float32, and rounded once."""

from collections.abc import Callable
from functools import partial
from typing import Any

from llgrad.ir.dtype import BOOL, INT64, is_float, is_integer
from llgrad.ir.ops import Op
from llgrad.ir.uop import UOp
from llgrad.ops import activations, elementwise, special
from llgrad.ops.reductions import reduce_all
from llgrad.ops.wrappers import check
from llgrad.tensor.promotion import result_type
from llgrad.torch.rules.table import Operation, operand, rule

_add, _multiply = partial(elementwise.combine, Op.ADD), partial(elementwise.combine, Op.MUL)


def _by_nonzero(divide: Callable[[UOp, UOp], UOp]) -> Callable[[UOp, UOp], UOp]:
    """Wrap a division so that it raises for an integer divisor of zero, as PyTorch does."""

    def checked(a: UOp, b: UOp) -> UOp:
        if is_float(b.dtype) or (b.op is Op.CONST and b.arg):
            return divide(a, b)
        return check(divide(a, b), reduce_all(b.ne(0), Op.MIN), "an integer is divided by zero")

    return checked


_DIVISIONS = {
    None: UOp.__truediv__,
    "floor": _by_nonzero(UOp.__floordiv__),
    "trunc": _by_nonzero(elementwise.divide_truncating),
}
_PRIMITIVES = """
    acos acosh asin asinh atan atan2 atanh cos cosh erf exp exp2 expm1 log log10 log1p log2 neg
    sigmoid sin sinh sqrt tan tanh
"""

# Each takes all of its operands in the result's dtype.
_ON_OPERANDS: dict[str, Op | Callable[..., UOp]] = {
    **{name: Op[name.upper()] for name in _PRIMITIVES.split()},
    **{
        name: partial(elementwise.rounded, Op[name.upper()])
        for name in ("ceil", "floor", "round", "trunc")
    },
    "bitwise_and": Op.AND,
    "bitwise_or": Op.OR,
    "bitwise_xor": Op.XOR,
    "bitwise_not": Op.NOT,
    "bitwise_left_shift __lshift__": Op.SHL,
    "bitwise_right_shift __rshift__": Op.SHR,
    "abs": elementwise.absolute,
    "sign": elementwise.sign,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": elementwise.rsqrt,
    "mul": _multiply,
    "div": Op.DIV,
    "floor_divide": _DIVISIONS["floor"],
    "remainder": _by_nonzero(UOp.__mod__),
    "fmod": _by_nonzero(lambda a, b: a.apply(Op.FMOD, b)),
    "pow": elementwise.power,
    "maximum clamp_min": partial(elementwise.combine, Op.MAX),
    "minimum clamp_max": partial(elementwise.combine, Op.MIN),
    "erfc": special.erfc,
    "erfinv": special.erfinv,
    "lgamma": special.gammaln,
    "fmax": lambda a, b: ((a >= b) | elementwise.is_nan(b)).where(a, b),
    "fmin": lambda a, b: ((a <= b) | elementwise.is_nan(b)).where(a, b),
    "lerp": elementwise.lerp,
    "relu": activations.relu,
    "silu": activations.silu,
    "hardtanh": elementwise.clamp,
    "threshold_backward": lambda gradient, x, threshold: (x <= threshold).where(0, gradient),
}


def _on_operands(build: Op | Callable[..., UOp], op: Operation, *args: Any) -> UOp:
    first, *rest = [operand(x, op.working) for x in args]
    return first.apply(build, *rest) if isinstance(build, Op) else build(first, *rest)


def _compare(relation: Callable[[UOp, UOp], UOp], op: Operation, *args: Any) -> UOp:
    return relation(*[operand(x, result_type(args)) for x in args])


def _logical(combine: Op, op: Operation, first: UOp, *rest: UOp) -> UOp:
    return first.cast(BOOL).apply(combine, *[x.cast(BOOL) for x in rest])


for _names, _build in _ON_OPERANDS.items():
    rule(_names)(partial(_on_operands, _build))
for _name in ("lt", "le", "gt", "ge"):
    rule(_name)(partial(_compare, getattr(UOp, f"__{_name}__")))
for _name in ("and", "or", "xor", "not"):
    rule(f"logical_{_name}")(partial(_logical, Op[_name.upper()]))
rule("eq")(partial(_compare, UOp.eq))
rule("ne")(partial(_compare, UOp.ne))
rule("isnan")(lambda op, x: elementwise.is_nan(x))
rule("isinf")(lambda op, x: elementwise.is_infinite(x))
rule("gelu")(lambda op, x, approximate: activations.gelu(x, approximate))
rule("leaky_relu")(lambda op, x, slope: activations.leaky_relu(x, slope))
rule("elu")(lambda op, x, *constants: activations.elu(x, *constants))


def scaled(op: Operation, x: Any, factor: Any) -> UOp:
    node = operand(x, op.working)
    return node if factor == 1 else _multiply(node, operand(factor, op.working))


rule("add")(lambda op, a, b, alpha: _add(operand(a, op.working), scaled(op, b, alpha)))
rule("sub")(lambda op, a, b, alpha: operand(a, op.working) - scaled(op, b, alpha))
rule("rsub")(lambda op, a, b, alpha: operand(b, op.working) - scaled(op, a, alpha))


@rule("div.Tensor_mode div.Scalar_mode")
def _divide(op: Operation, a: Any, b: Any, mode: str | None) -> UOp:
    return _on_operands(_DIVISIONS[mode], op, a, b)


@rule("clamp")
def _clamp(op: Operation, x: UOp, low: Any, high: Any) -> UOp:
    low, high = (None if bound is None else operand(bound, op.dtype) for bound in (low, high))
    return elementwise.clamp(x.cast(op.dtype), low, high)


@rule("where")
def _where(op: Operation, condition: UOp, a: Any, b: Any) -> UOp:
    return condition.cast(BOOL).where(operand(a, op.dtype), operand(b, op.dtype))


rule("masked_fill")(lambda op, x, mask, value: _where(op, mask, value, x))


@rule("_to_copy prims.convert_element_type")
def convert(op: Operation, x: Any, *options: Any) -> UOp:
    """Cast as PyTorch does, where a float that doesn't fit a narrow integer wraps around."""
    is_narrow = is_integer(op.dtype) and op.dtype.itemsize < 4
    if is_narrow and isinstance(x, UOp) and is_float(x.dtype):
        x = x.cast(INT64)
    return operand(x, op.dtype)
