"""Running extremes, norms, diagonals and the exchange of tensors, against PyTorch's."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import llgrad
from llgrad import Tensor, nn

INF, NAN = math.inf, math.nan
TIES = [[1.0, 3.0, 3.0, -2.0, -2.0], [0.0, 0.0, 0.0, 0.0, 0.0], [5.0, 3.0, -1e3, 4.0, 1e3]]
EDGES = [[-INF, -INF, 1.0, INF, 2.0], [-0.0, 1.0, NAN, 2.0, NAN], [0.0, -1.0, -1.0, INF, 2.0]]

METHODS = {
    "cummax": lambda m, x: x.cummax(1),
    "cummin": lambda m, x: x.cummin(dim=0),
    "logcumsumexp": lambda m, x: x.logcumsumexp(-1),
    "isclose": lambda m, x: (x.isclose(x[2], atol=0.5), x.isclose(x * 1.01, 0.1, equal_nan=True)),
    "copysign": lambda m, x: x.copysign(-x[1]),
    "meshgrid": lambda m, x: (*m.meshgrid(x[0], x[:, 1], x[0, 0], indexing="xy"),),
    "diag": lambda m, x: (x[0].diag(-1), x[0].diag(2), x.diag(1), x.diag(7)),
    "diagonal": lambda m, x: (x.diagonal(-1), x.expand(2, 3, 5).diagonal(1, 2, 0)),
    "normalize": lambda m, x: [(F if m is torch else m).normalize(x, p) for p in (2, 1, 3, INF)],
    "std_mean": lambda m, x: m.std_mean(x, dim=0, correction=0, keepdim=True),
}


def listed(results):
    return [*results] if isinstance(results, tuple | list) else [results]


@pytest.mark.parametrize("name", METHODS)
def test_values_and_gradients(name):
    def run(m, x):
        results = listed(METHODS[name](m, x))
        terms = [(y * y.detach().cos()).sum() for y in results if y.requires_grad]
        if terms:
            sum(terms).backward()
        return results

    jitted = llgrad.jit(lambda x: run(Tensor, x), strict=True)
    # PyTorch's running mean turns an infinity into NaN.
    for values in (TIES,) if name == "std_mean" else (TIES, EDGES):
        x = torch.tensor(values, dtype=torch.float64, requires_grad=True)
        found = jitted(mine := Tensor(x, requires_grad=True))
        assert_close(
            [y.torch() for y in found], [y.detach() for y in run(torch, x)], equal_nan=True
        )
        if values is TIES:
            assert_close(None if mine.grad is None else mine.grad.torch(), x.grad)


def test_no_axes_and_no_elements():
    for x in (torch.tensor(2.0), torch.zeros(0, 2), torch.tensor([True, False])):
        assert_close([y.torch() for y in Tensor(x).cummax(0)], [*x.cummax(0)])
        assert_close(Tensor(x).logcumsumexp(0).torch(), x.float().logcumsumexp(0))


def test_a_diagonal_is_a_view():
    def fill(x):
        x.diagonal(0, 2, 0)[1:] += 1
        return x

    x = torch.zeros(2, 3, 4)
    assert_close(fill(Tensor(x)).torch(), fill(x))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex64, torch.int8, torch.bool])
def test_tensors_are_copied_both_ways(dtype):
    x = torch.arange(6).reshape(2, 3).to(dtype).T.conj()
    x.requires_grad = dtype.is_floating_point
    mine, expected = Tensor(x), x.detach().clone()
    x.detach().zero_()
    mine.torch().zero_()
    assert_close(mine.torch(), expected)
    assert not mine.requires_grad


def test_a_state_dict_with_numbers():
    run = {"w": Tensor([0.0]), "step": 0}
    nn.state.load_state_dict(run, {"w": torch.ones(1).bfloat16(), "step": torch.tensor(3)})
    assert (run["w"].tolist(), run["step"]) == ([1.0], 3)


def test_the_padding_row_gets_no_gradient():
    ours, theirs = (m.Embedding(4, 2, padding_idx=-1) for m in (nn, torch.nn))
    assert ours.weight[3].tolist() == [0, 0]
    torch.nn.init.normal_(theirs.weight)
    nn.state.load_state_dict(ours, theirs.state_dict())
    ours.weight.requires_grad, rows = True, torch.tensor([[3, 0], [0, 3]])
    for result in (found := ours(Tensor(rows)), expected := theirs(rows)):
        result.exp().sum().backward()
    assert_close((found.torch(), ours.weight.grad.torch()), (expected, theirs.weight.grad))


def test_eager_vmap_raises_for_a_singular_matrix():
    matrices = torch.stack([torch.eye(2), torch.ones(2, 2)])
    assert_close(llgrad.vmap(Tensor.inverse)(Tensor(matrices[:1])).torch(), matrices[:1])
    for invert in (Tensor.inverse, lambda x: llgrad.vmap(Tensor.inverse)(x[None])):
        with pytest.raises(np.linalg.LinAlgError, match="Singular"):
            llgrad.vmap(invert)(Tensor(matrices))
