"""Activation functions. Their gradients at kinks and in saturation are PyTorch's."""

import math

from llgrad.ir.ops import Op
from llgrad.ir.uop import UOp
from llgrad.ops.elementwise import combine, widened
from llgrad.ops.wrappers import with_gradient

_GELU_SCALE = math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715


def relu(x: UOp) -> UOp:
    return with_gradient(combine(Op.MAX, x, x.like(0)), (x,), _relu_gradient)


def _relu_gradient(node: UOp, gradient: UOp) -> tuple[UOp]:
    # From the result, so that the input need never be stored.
    return ((node <= 0).where(0, gradient),)


def hardtanh(x: UOp, low: float, high: float) -> UOp:
    value = x.apply(Op.MAX, low).apply(Op.MIN, high)
    return with_gradient(value, (x,), _hardtanh_gradient, low, high)


def _hardtanh_gradient(node: UOp, gradient: UOp, low: float, high: float) -> tuple[UOp]:
    return (((node <= low) | (node >= high)).where(0, gradient),)


@widened
def leaky_relu(x: UOp, slope: float) -> UOp:
    return (x > 0).where(x, x * slope)


@widened
def elu(x: UOp, alpha: float, scale: float = 1.0, input_scale: float = 1.0) -> UOp:
    negative = (x if input_scale == 1 else x * input_scale).apply(Op.EXPM1) * alpha
    value = with_gradient((x > 0).where(x, negative), (x,), _elu_gradient, alpha, input_scale)
    return value if scale == 1 else value * scale


def _elu_gradient(node: UOp, gradient: UOp, alpha: float, input_scale: float) -> tuple[UOp]:
    x = node.src[1]
    # The branch that isn't taken must stay finite, or its own gradient would be 0 * inf.
    slope = (x >= 0).where(0, x * input_scale).apply(Op.EXP) * (alpha * input_scale)
    return (gradient * (x > 0).where(1, slope),)


@widened
def silu(x: UOp) -> UOp:
    return x * x.apply(Op.SIGMOID)


@widened
def hardsigmoid(x: UOp) -> UOp:
    return hardtanh(x + 3, 0, 6) / 6


@widened
def hardswish(x: UOp) -> UOp:
    return with_gradient(x * hardtanh(x + 3, 0, 6) / 6, (x,), _hardswish_gradient)


def _hardswish_gradient(node: UOp, gradient: UOp) -> tuple[UOp]:
    x = node.src[1]
    return (gradient * (x <= -3).where(0, (x >= 3).where(1, x * (1 / 3) + 0.5)),)


@widened
def softplus(x: UOp, beta: float = 1.0) -> UOp:
    scaled = x if beta == 1 else x * beta
    value = scaled.apply(Op.MAX, 0) + (-abs(scaled)).apply(Op.EXP).apply(Op.LOG1P)
    value = with_gradient(value, (scaled,), _softplus_gradient)
    return value if beta == 1 else value / beta


def _softplus_gradient(node: UOp, gradient: UOp) -> tuple[UOp]:
    return (gradient * node.src[1].apply(Op.SIGMOID),)


def logsigmoid(x: UOp) -> UOp:
    return -softplus(-x)


@widened
def softsign(x: UOp) -> UOp:
    return x / (abs(x) + 1)


@widened
def mish(x: UOp) -> UOp:
    return x * softplus(x).apply(Op.TANH)


@widened
def gelu(x: UOp, approximate: str) -> UOp:
    if approximate == "none":
        return x * 0.5 * ((x * math.sqrt(0.5)).apply(Op.ERF) + 1)
    if approximate == "tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and doesn't cancel below zero.
        doubled = x * (x * x * (2 * _GELU_SCALE * _GELU_CUBIC) + 2 * _GELU_SCALE)
        return x * doubled.apply(Op.SIGMOID)
    raise ValueError(f'approximate must be "none" or "tanh", not {approximate!r}')
