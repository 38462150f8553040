"""Every gradient rule against finite differences, in float64."""

import numpy as np
import pytest

from llgrad import Tensor, grad
from llgrad.ir.ops import Op
from llgrad.ops import movement, reductions

STEP = 1e-6
INDEX = [[0, 2, 2], [1, 0, 1]]


def check(function):
    """Compare slopes along one random direction, at a point inside (0.1, 0.9)."""
    rng = np.random.default_rng(0)
    point, direction = rng.uniform(0.1, 0.9, (3, 19)), rng.standard_normal((3, 19))
    above, below = (function(Tensor(point + step * direction)).numpy() for step in (STEP, -STEP))
    weights = rng.standard_normal(above.shape)
    x = Tensor(point, requires_grad=True)
    function(x).backward(Tensor(weights))
    expected = ((above - below) * weights).sum() / (2 * STEP)
    assert abs(expected) > 1e-3
    np.testing.assert_allclose((x.grad.numpy() * direction).sum(), expected, rtol=1e-6)


def each(names, x):
    """Several functions in one sum, to share their kernels."""
    return sum(getattr(x, name)() * weight for weight, name in enumerate(names.split(), 1))


def written(x, key, value):
    x = x * 1
    x[key] = value
    return x


def scattered(how):
    return lambda x: x[1:, :3].scatter_reduce(1, Tensor(INDEX), x[:2, 5:], how)


def windows(*settings):
    return lambda x: x._new(movement.window(x.uop, 1, *settings))


CASES = {
    "exponentials": lambda x: each("exp exp2 expm1 log log2 log10 log1p", x),
    "trigonometry": lambda x: each("sin cos tan asin acos atan", x) + x.atan2(x[0] - 2),
    "hyperbolic": lambda x: each("sinh cosh tanh asinh atanh", x) + (x + 1).acosh(),
    "algebraic": lambda x: each("neg sqrt rsqrt reciprocal square floor sign", x),
    "kinked": lambda x: each("abs relu relu6 leaky_relu elu selu hardswish", x * 20 - 10),
    "smooth": lambda x: each("sigmoid erf gelu silu mish softplus", x * 6 - 3) + x.gelu("tanh"),
    "broadcast": lambda x: (x - x[0]) * x[:, :1] / x[1, 2],
    "powers": lambda x: x ** x[0] + x**1.7 + 2**x + x**-2 + x**-0.5 + x**3,
    "remainders": lambda x: 7.3 * x % x[0] + x.fmod(x[1] / 3.3),
    "choices": lambda x: x.maximum(x[0]) + x.minimum(0.5) + (x > 0.4).where(x, x * x),
    "blends": lambda x: x.clamp(0.3, x[0]) + x.lerp(x[1], x[2]) + x.logaddexp(x[0]),
    "sums": lambda x: x.sum(0) + x.mean() + x.var(1, keepdim=True) + x.std(0),
    "extremes": lambda x: x.max(0) + x.min(),
    "product": lambda x: (x - x[0, 0]).prod(0),
    "softmax": lambda x: x.softmax(0) + x.log_softmax(1) + x.logsumexp(0),
    "layernorm": lambda x: x.layernorm(),
    "scans": lambda x: x.cumsum(1) + (x - x[1, 4]).cumprod(0),
    "running maximum": lambda x: x._new(reductions.scan(x.uop, Op.MAX, 1)),
    "matmul": lambda x: x.T @ x[:, :4],
    "views": lambda x: x.T[::-2].reshape(2, -1)[None].expand(3, 2, 15).contiguous(),
    "padding": lambda x: x.pad((2, -3, 1, 0)) * x.pad((-2, 1, 0, 1), "reflect"),
    "pieces": lambda x: Tensor.cat(x.split([4, 10, 5], 1)[::-1], 1),
    "many pieces": lambda x: sum(x[:, i] * i for i in (*range(9), 3)),
    "separate windows": windows(2, 5, 2),
    "one window": windows(19),
    "overlapping windows": windows(3, 2, 2),
    "wide windows": windows(17),
    "gathers": lambda x: x[[0, 0, 2]] * x[:, [4]] + x,
    "sort": lambda x: x.sort(1, descending=True)[0],
    "slice write": lambda x: written(x, np.s_[:, 2::5], x[0, :4] ** 2),
    "index write": lambda x: written(x, [2, 0], x[1].exp()),
    **{how: scattered(how) for how in ("sum", "prod", "mean", "amax")},
}


@pytest.mark.parametrize("name", CASES)
def test_first_derivative(name):
    check(CASES[name])


@pytest.mark.parametrize("name", ["softmax", "layernorm", "matmul", "gathers", "product"])
def test_second_derivative(name):
    check(grad(lambda x: (CASES[name](x) ** 3).sum()))
