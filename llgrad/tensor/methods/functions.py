"""Elementwise functions and activations. Those that give floats turn integers into float32."""

from collections.abc import Callable
from functools import partial
from typing import Self, TypeVar

from llgrad.ir.ops import Op
from llgrad.ir.uop import UOp
from llgrad.ops import activations, elementwise
from llgrad.tensor.base import Operand, TensorBase

T = TypeVar("T", bound=TensorBase)

# The constants that give SELU's outputs zero mean and unit variance.
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _on_floats(build: Op | Callable[[UOp], UOp]) -> Callable[[T], T]:
    def method(self: T) -> T:
        x = self._floats()
        return self._new(UOp(build, x.dtype, (x,)) if isinstance(build, Op) else build(x))

    return method


def _on_any(build: Callable[[UOp], UOp]) -> Callable[[T], T]:
    def method(self: T) -> T:
        return self._new(build(self.uop))

    return method


class Functions(TensorBase):
    sqrt = _on_floats(Op.SQRT)
    rsqrt = _on_floats(elementwise.rsqrt)
    reciprocal = _on_floats(lambda x: 1 / x)
    exp = _on_floats(Op.EXP)
    exp2 = _on_floats(Op.EXP2)
    expm1 = _on_floats(Op.EXPM1)
    log = _on_floats(Op.LOG)
    log2 = _on_floats(Op.LOG2)
    log10 = _on_floats(Op.LOG10)
    log1p = _on_floats(Op.LOG1P)
    sin = _on_floats(Op.SIN)
    cos = _on_floats(Op.COS)
    tan = _on_floats(Op.TAN)
    asin = _on_floats(Op.ASIN)
    acos = _on_floats(Op.ACOS)
    atan = _on_floats(Op.ATAN)
    sinh = _on_floats(Op.SINH)
    cosh = _on_floats(Op.COSH)
    tanh = _on_floats(Op.TANH)
    asinh = _on_floats(Op.ASINH)
    acosh = _on_floats(Op.ACOSH)
    atanh = _on_floats(Op.ATANH)
    erf = _on_floats(Op.ERF)

    floor = _on_any(partial(elementwise.rounded, Op.FLOOR))
    ceil = _on_any(partial(elementwise.rounded, Op.CEIL))
    trunc = _on_any(partial(elementwise.rounded, Op.TRUNC))
    round = _on_any(partial(elementwise.rounded, Op.ROUND))
    sign = _on_any(elementwise.sign)
    square = _on_any(lambda x: elementwise.combine(Op.MUL, x, x))
    isnan = _on_any(elementwise.is_nan)
    isinf = _on_any(elementwise.is_infinite)
    isfinite = _on_any(elementwise.is_finite)

    relu = _on_any(activations.relu)
    relu6 = _on_any(lambda x: activations.hardtanh(x, 0, 6))
    sigmoid = _on_floats(Op.SIGMOID)
    logsigmoid = _on_floats(activations.logsigmoid)
    hardsigmoid = _on_floats(activations.hardsigmoid)
    hardswish = _on_floats(activations.hardswish)
    silu = _on_floats(activations.silu)
    swish = silu
    mish = _on_floats(activations.mish)
    softsign = _on_floats(activations.softsign)
    selu = _on_floats(lambda x: activations.elu(x, _SELU_ALPHA, _SELU_SCALE))

    def leaky_relu(self, neg_slope: float = 0.01) -> Self:
        return self._new(activations.leaky_relu(self._floats(), neg_slope))

    leakyrelu = leaky_relu

    def elu(self, alpha: float = 1.0) -> Self:
        return self._new(activations.elu(self._floats(), alpha))

    def celu(self, alpha: float = 1.0) -> Self:
        return self._new(activations.elu(self._floats(), alpha, input_scale=1 / alpha))

    def hardtanh(self, min_val: float = -1.0, max_val: float = 1.0) -> Self:
        if min_val > max_val:
            raise ValueError(f"min_val {min_val} is above max_val {max_val}")
        return self._new(activations.hardtanh(self.uop, self._bound(min_val), self._bound(max_val)))

    def softplus(self, beta: float = 1.0) -> Self:
        return self._new(activations.softplus(self._floats(), beta))

    def gelu(self, approximate: str = "none") -> Self:
        """By the error function, or with `approximate="tanh"` by the cheaper formula."""
        return self._new(activations.gelu(self._floats(), approximate))

    def clamp(self, min_: "Operand | None" = None, max_: "Operand | None" = None) -> Self:
        if min_ is None and max_ is None:
            raise ValueError("clamp needs a lower bound, an upper bound or both")
        x, *bounds = self._promoted(*[self._bound(b) for b in (min_, max_) if b is not None])
        low, high = None if min_ is None else bounds[0], None if max_ is None else bounds[-1]
        return self._new(elementwise.clamp(x, low, high))

    clip = clamp

    def lerp(self, end: Operand, weight: Operand) -> Self:
        return self._new(elementwise.lerp(*self._promoted(end, weight, to_float=True)))
