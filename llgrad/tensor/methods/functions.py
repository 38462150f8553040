"""Elementwise functions and activations. Those that give floats turn integers into float32."""

from collections.abc import Callable
from functools import partial
from typing import Self, TypeVar

from llgrad.ir.ops import Op
from llgrad.ir.uop import UOp
from llgrad.ops import activations, elementwise
from llgrad.tensor.base import Operand, TensorBase
from llgrad.tensor.methods.described import describe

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
        """x where it is positive, and `neg_slope * x` elsewhere.

        >>> Tensor([-2.0, 2.0]).leaky_relu(0.25).tolist()
        [-0.5, 2.0]
        """
        return self._new(activations.leaky_relu(self._floats(), neg_slope))

    leakyrelu = leaky_relu

    def elu(self, alpha: float = 1.0) -> Self:
        """x where it is positive, and `alpha * (exp(x) - 1)` elsewhere.

        >>> Tensor([-1.0, 2.0]).elu().tolist()
        [-0.632..., 2.0]
        """
        return self._new(activations.elu(self._floats(), alpha))

    def celu(self, alpha: float = 1.0) -> Self:
        """x where it is positive, and `alpha * (exp(x / alpha) - 1)` elsewhere.

        >>> Tensor([-1.0, 2.0]).celu(2.0).tolist()
        [-0.786..., 2.0]
        """
        return self._new(activations.elu(self._floats(), alpha, input_scale=1 / alpha))

    def hardtanh(self, min_val: float = -1.0, max_val: float = 1.0) -> Self:
        """Each element forced into [min_val, max_val].

        >>> Tensor([-3.0, 0.5]).hardtanh().tolist()
        [-1.0, 0.5]
        """
        if min_val > max_val:
            raise ValueError(f"min_val {min_val} is above max_val {max_val}")
        return self._new(activations.hardtanh(self.uop, self._bound(min_val), self._bound(max_val)))

    def softplus(self, beta: float = 1.0) -> Self:
        """`log(1 + exp(beta * x)) / beta`, a smooth ReLU.

        >>> Tensor([0.0, 50.0]).softplus().tolist()
        [0.693..., 50.0]
        """
        return self._new(activations.softplus(self._floats(), beta))

    def gelu(self, approximate: str = "none") -> Self:
        """x times the normal distribution's CDF at x. `approximate="tanh"` is a cheaper formula.

        >>> Tensor([0.0, 1.0]).gelu().tolist()
        [0.0, 0.841...]
        """
        return self._new(activations.gelu(self._floats(), approximate))

    def clamp(self, min_: "Operand | None" = None, max_: "Operand | None" = None) -> Self:
        """Each element forced into [min_, max_]. None is no bound.

        >>> Tensor([1, 5, 9]).clamp(2, 6).tolist()
        [2, 5, 6]
        """
        if min_ is None and max_ is None:
            raise ValueError("clamp needs a lower bound, an upper bound or both")
        x, *bounds = self._promoted(*[self._bound(b) for b in (min_, max_) if b is not None])
        low, high = None if min_ is None else bounds[0], None if max_ is None else bounds[-1]
        return self._new(elementwise.clamp(x, low, high))

    clip = clamp

    def lerp(self, end: Operand, weight: Operand) -> Self:
        """`self + weight * (end - self)`.

        >>> Tensor([0.0, 4.0]).lerp(8, 0.25).tolist()
        [2.0, 5.0]
        """
        return self._new(elementwise.lerp(*self._promoted(end, weight, to_float=True)))


_DESCRIPTIONS = """
    sqrt() | The square root. | [4, 9] | [2.0, 3.0]
    rsqrt() | `1 / sqrt(x)`. | [4, 16] | [0.5, 0.25]
    reciprocal() | `1 / x`. | [2, 4] | [0.5, 0.25]
    exp() | e to the power of each element. | [0, 1] | [1.0, 2.718...]
    exp2() | 2 to the power of each element. | [0, 3] | [1.0, 8.0]
    expm1() | `exp(x) - 1`, which stays accurate near 0. | [0, 1] | [0.0, 1.718...]
    log() | The natural logarithm. | [1, 2] | [0.0, 0.693...]
    log2() | The logarithm to base 2. | [1, 8] | [0.0, 3.0]
    log10() | The logarithm to base 10. | [1, 2] | [0.0, 0.301...]
    log1p() | `log(1 + x)`, which stays accurate near 0. | [0, 1] | [0.0, 0.693...]
    sin() | The sine of an angle in radians. | [0, 1] | [0.0, 0.841...]
    cos() | The cosine of an angle in radians. | [0, 1] | [1.0, 0.540...]
    tan() | The tangent of an angle in radians. | [0, 1] | [0.0, 1.557...]
    asin() | The inverse sine, from -pi/2 to pi/2. | [0, 1] | [0.0, 1.570...]
    acos() | The inverse cosine, from 0 to pi. | [0, 1] | [1.570..., 0.0]
    atan() | The inverse tangent, from -pi/2 to pi/2. | [0, 1] | [0.0, 0.785...]
    sinh() | The hyperbolic sine. | [0, 1] | [0.0, 1.175...]
    cosh() | The hyperbolic cosine. | [0, 1] | [1.0, 1.543...]
    tanh() | The hyperbolic tangent. | [0, 1] | [0.0, 0.761...]
    asinh() | The inverse hyperbolic sine. | [0, 1] | [0.0, 0.881...]
    acosh() | The inverse hyperbolic cosine. | [1, 2] | [0.0, 1.316...]
    atanh() | The inverse hyperbolic tangent. | [0.0, 0.5] | [0.0, 0.549...]
    erf() | The error function. | [0, 1] | [0.0, 0.842...]
    floor() | Rounded down. | [-1.5, 1.5] | [-2.0, 1.0]
    ceil() | Rounded up. | [-1.5, 1.5] | [-1.0, 2.0]
    trunc() | Rounded towards zero. | [-1.5, 1.5] | [-1.0, 1.0]
    round() | The nearest whole number. Ties go to the even one. | [0.5, 1.5] | [0.0, 2.0]
    sign() | -1, 0 or 1. | [-5, 0, 5] | [-1, 0, 1]
    square() | `x * x`. | [-2, 3] | [4, 9]
    isnan() | Which elements are NaN. | [1.0, np.nan] | [False, True]
    isinf() | Which elements are infinite. | [1.0, -np.inf] | [False, True]
    isfinite() | Which elements are neither infinite nor NaN. | [1.0, np.inf] | [True, False]
    relu() | `max(x, 0)`. | [-2, 3] | [0, 3]
    relu6() | Each element forced into [0, 6]. | [-2, 3, 9] | [0, 3, 6]
    sigmoid() | The logistic function, `1 / (1 + exp(-x))`. | [0, 1] | [0.5, 0.731...]
    logsigmoid() | The logarithm of `sigmoid`, with no underflow. | [0, -200] | [-0.693..., -200.0]
    hardsigmoid() | `relu6(x + 3) / 6`. | [-3, 0, 3] | [0.0, 0.5, 1.0]
    hardswish() | `x * hardsigmoid(x)`. | [1, 4] | [0.666..., 4.0]
    silu() | `x * sigmoid(x)`, which is also called `swish`. | [0, 1] | [0.0, 0.731...]
    mish() | `x * tanh(softplus(x))`. | [0, 1] | [0.0, 0.865...]
    softsign() | `x / (1 + abs(x))`. | [-1, 3] | [-0.5, 0.75]
    selu() | `elu`, scaled to give normal inputs zero mean and unit variance. | [1] | [1.050...]
"""
describe(Functions, _DESCRIPTIONS)
