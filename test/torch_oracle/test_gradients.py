"""First and second derivatives against PyTorch, at kinks, ties and zeros too."""

import numpy as np
import pytest
import torch

from llgrad import Tensor
from support import torch_cases as cases
from support.torch_cases import KINKS, assert_same, both, evaluate, normal, tied

name = lambda case: case[0] if isinstance(case[0], str) else None


def check(case, arrays, tolerance=None):
    (ours, result), (theirs, expected) = evaluate(case, arrays, requires_grad=True)
    (seed,) = normal(result.shape, dtype=result.dtype)
    result.backward(Tensor(seed))
    expected.backward(torch.tensor(seed))
    for mine, other in zip(ours, theirs):
        assert_same(mine.grad, other.grad, tolerance)


@pytest.mark.parametrize("case", cases.UNARY, ids=name)
def test_unary(case):
    # PyTorch's hardsigmoid multiplies by a float32 sixth.
    check(case, [np.float64([*KINKS, *normal(24)[0]])], tolerance=1e-7)


@pytest.mark.parametrize("case", cases.BINARY, ids=name)
def test_binary(case):
    check(case, [np.array(grid) for grid in np.meshgrid(*[np.float32(KINKS[:10])] * 2)])


@pytest.mark.parametrize("text", ["x * y", "x / y", "x - y", "x.maximum(y)", "x.double() * y"])
@pytest.mark.parametrize("shapes", [[(3, 1, 5), (4, 1)], [(), (2, 3)], [(1,), (0,)]])
def test_broadcasting(text, shapes):
    check(both(text), normal(*shapes))


@pytest.mark.parametrize("shape", [(3, 4, 5), (), (2, 0)])
@pytest.mark.parametrize("case", cases.ANY_SHAPE, ids=name)
def test_any_shape(case, shape):
    check(case, tied(shape))


@pytest.mark.parametrize("make", [normal, tied])
@pytest.mark.parametrize("case", cases.ONE_SHAPE, ids=name)
def test_shaped(case, make):
    if make is tied and "include_self=False" in case[0] and "'am" in case[0]:
        pytest.skip("PyTorch lets an excluded element take a share of a tie")
    if make is tied and case[0].startswith(("x.kthvalue", "x.median")):
        pytest.skip("any of the equal elements may be the one that is picked")
    check(case, make((3, 4, 5)))


@pytest.mark.parametrize(("case", "shapes"), cases.PRODUCTS, ids=name)
def test_products(case, shapes):
    check(case, normal(*shapes))


@pytest.mark.parametrize(
    "case",
    [
        *map(both, ("x.softmax(1)", "x.log_softmax(0)", "x.logsumexp(1)", "x.std(1)", "x.prod(1)")),
        *map(both, ("x @ x.T", "x.tanh()", "x.relu()", "x[[0, 0, 2]]", "(x + 9).rsqrt()")),
        both("(x + 9).cumprod(1)"),
        ("x.layernorm()", "F.layer_norm(x, (5,))"),
        *map(cases.functional, ("gelu", "softplus", "silu", "mish")),
    ],
    ids=name,
)
def test_second_derivatives(case):
    array, direction = normal((3, 5), (3, 5), dtype=np.float64)
    array[0, 1] = array[1, 2] = array[1, 4] = 0
    ((ours,), result), ((theirs,), expected) = evaluate(case, [array], requires_grad=True)
    (first,) = (result + 1).square().sum().gradient(ours, create_graph=True)
    (first * Tensor(direction)).sum().backward()
    (first,) = torch.autograd.grad((expected + 1).square().sum(), theirs, create_graph=True)
    (first * torch.tensor(direction)).sum().backward()
    assert_same(ours.grad, theirs.grad)
