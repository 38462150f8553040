"""Values and dtypes against PyTorch."""

import itertools

import numpy as np
import pytest
import torch

from llgrad import Tensor
from support import torch_cases as cases
from support.torch_cases import INF, KINKS, NAN, assert_same, both, evaluate, normal, tied

name = lambda case: case[0] if isinstance(case[0], str) else None
DTYPES = ["bool", "uint8", "int8", "int32", "int64", "float16", "bfloat16", "float32", "float64"]


def check(case, arrays):
    (_, ours), (_, theirs) = evaluate(case, arrays)
    assert_same(ours, theirs)


@pytest.mark.parametrize("case", cases.UNARY, ids=name)
def test_unary(case):
    # PyTorch's vector and scalar code disagree about gelu at infinity.
    special = [NAN] if "gelu" in case[0] else [NAN, INF, -INF]
    check(case, [np.float32([*KINKS, *special, *normal(24)[0]])])


@pytest.mark.parametrize("case", cases.BINARY, ids=name)
def test_binary(case):
    values = np.float32([*KINKS[:10], NAN, INF, -INF])
    check(case, [values[:, None], values])


@pytest.mark.parametrize("shape", [(3, 4, 5), (), (2, 0)])
@pytest.mark.parametrize("case", cases.ANY_SHAPE, ids=name)
def test_any_shape(case, shape):
    check(case, tied(shape))


@pytest.mark.parametrize("case", cases.ONE_SHAPE, ids=name)
def test_shaped(case):
    check(case, normal((3, 4, 5)))


@pytest.mark.parametrize(("case", "shapes"), cases.PRODUCTS, ids=name)
def test_products(case, shapes):
    check(case, normal(*shapes))


@pytest.mark.parametrize(
    "text",
    [
        *("x.argmax()", "x.argmin(1)", "x.argmax(0, keepdim=True)", "x.any(1)", "x.all()"),
        *("x.isnan()", "x.isinf()", "x.isfinite()", "x.logical_not()", "x.nonzero()"),
        *("x.softmax(1)", "x.log_softmax(1)", "x.logsumexp(1)", "x.cumsum(1)", "x.max()"),
    ],
)
def test_ties_and_special_values(text):
    rows = [[1, 1, 0, -0.0], [NAN, 2, NAN, INF], [-INF] * 4, [0, -INF, 0, 900], [INF, 0, INF, 1]]
    check(both(text), [np.float32(rows)])


@pytest.mark.parametrize(
    "text",
    [
        *("x / y", "x // y", "x % y", "x.fmod(y)", "x.div(y, rounding_mode='trunc')", "x ** y"),
        *(
            "x ** 5",
            "x & y",
            "x | 3",
            "x ^ y",
            "~x",
            "x << y.abs()",
            "x >> 1",
            "x * 0.5",
            "x.exp()",
        ),
        *("x.sum()", "x.prod(0)", "x.cumsum(0)", "x.sign()", "x.floor()", "x.relu()", "x @ y"),
        *("x.clamp(0, 2.5)", "x.clamp(-1, 2)", "(x > 0) + (y > 0)", "(x > 0).sum()", "x >= 1.5"),
        "x.scatter_reduce(0, y.abs().long(), x, 'mean')",
    ],
)
def test_integers(text):
    check(both(text), [np.int32([-7, 7, 1, -1, 0, 11, -3]), np.int32([2, -2, -3, -3, 4, 3, 5])])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "text",
    ["x.sum(1)", "x.mean()", "x.var(1)", "x.softmax(1)", "x @ x.T", "x.cumsum(1)", "x.tanh()"],
)
def test_halves(text, dtype):
    (array,) = normal((3, 700))
    ours, theirs = Tensor(array).cast(dtype), torch.tensor(array).to(getattr(torch, dtype))
    assert_same(eval(text, {"x": ours}), eval(text, {"x": theirs}))


def test_promotion():
    def operands(dtype, shape):
        if shape is None:
            return [
                {"b": True, "u": 2, "i": 2}.get(dtype[0] if "float" not in dtype else "", 2.0)
            ] * 2
        return Tensor.ones(shape, dtype=dtype), torch.ones(shape, dtype=getattr(torch, dtype))

    for first, second, left, right in itertools.product(
        DTYPES, DTYPES, [(2,), ()], [(2,), (), None]
    ):
        (a, c), (b, d) = operands(first, left), operands(second, right)
        for ours, theirs in ((a * b, c * d), (b / a, d / c), (a < b, c < d)):
            assert f"torch.{ours.dtype.name}" == str(theirs.dtype), (first, left, second, right)


@pytest.mark.parametrize(
    "text",
    [
        *("t(1)", "t(1.5)", "t(True)", "t([])", "t([[1, 2.5]])", "t([1, True])", "T.eye(2, 3)"),
        *("T.zeros(2, 0)", "T.ones(())", "T.full((2,), 3)", "T.full((2,), True)", "T.arange(5)"),
        *("T.arange(7, -3, -4)", "T.arange(0.1, 1, 0.15)", "T.arange(0)", "T.linspace(-1, 3, 9)"),
        *("T.linspace(2, 5, 1)", "T.linspace(2, 5, 0)"),
    ],
)
def test_creation(text):
    check(both(text), [])


def test_one_hot():
    check(("x.one_hot()", "F.one_hot(x)"), [np.int64([[0, 3], [1, 1]])])


def test_reshape_is_a_view_exactly_when_pytorch_makes_one():
    views = ["x", "x[:, :2]", "x[::2]", "x[..., ::2]", "x.permute(1, 0, 2)", "x[:, 1]", "x[1:, :1]"]
    for text, shape in itertools.product(views, [(-1,), (2, -1), (-1, 2), (2, 1, -1, 3)]):
        base, tensor = torch.zeros(4, 6, 6), Tensor.zeros(4, 6, 6)
        ours, theirs = (eval(text, {"x": x}).reshape(shape) for x in (tensor, base))
        assert (ours._cell is tensor._cell) == (theirs._base is base), (text, shape)
