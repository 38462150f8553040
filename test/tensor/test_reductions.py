"""Reductions, scans, sorting and products against NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from numpy.testing import assert_allclose, assert_array_equal

from llgrad import Tensor, dtypes
from support.any_values import any_values


def normal(*shape):
    return np.random.default_rng(len(shape)).standard_normal(shape)


@settings(max_examples=20)
@given(st.data())
def test_reductions(data):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 17, 35]), max_size=3))
    axis, keep = data.draw(arrays.valid_tuple_axes(len(shape))) or None, data.draw(st.booleans())
    name = data.draw(st.sampled_from(["sum", "prod", "max", "min", "mean", "var", "std"]))
    a, options = normal(*shape), {"correction": 0} if name in ("var", "std") else {}
    result = getattr(Tensor(a), name)(dim=axis, keepdims=keep, **options)
    expected = getattr(np, name)(a, axis, keepdims=keep)
    assert_allclose(result.numpy(), expected, rtol=1e-9, atol=1e-12, strict=True)


@pytest.mark.parametrize("axis", [None, 0, -1])
def test_the_first_of_equal_extremes_wins(axis):
    a = normal(19, 37).round().astype(np.int8)
    assert_array_equal(Tensor(a).argmax(axis).numpy(), a.argmax(axis), strict=True)
    assert_array_equal(Tensor(a).argmin(axis).numpy(), a.argmin(axis))
    assert_array_equal((Tensor(a) > 1).any(axis).numpy(), (a > 1).any(axis))


def test_variance_survives_a_large_mean():
    a = (normal(1000) + 10_000).astype(np.float32)
    assert_allclose(Tensor(a).var().item(), a.astype(float).var(ddof=1), rtol=1e-4)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_halves_accumulate_in_float32(dtype):
    ones = Tensor(np.ones(4096)).cast(dtype)
    for result in (ones.sum(), ones @ ones, ones.cumsum()[-1], (ones * 4096).mean()):
        assert (result.dtype, result.item()) == (getattr(dtypes, dtype), 4096)


@pytest.mark.parametrize("axis", [0, 1])
def test_softmax_and_its_relatives(axis):
    a = normal(19, 37) + 1000
    x, total = Tensor(a), np.logaddexp.reduce(a, axis, keepdims=True)
    assert_allclose(x.softmax(axis).numpy(), np.exp(a - total))
    assert_allclose(x.log_softmax(axis).numpy(), a - total)
    assert_allclose(x.logsumexp(axis, keepdim=True).numpy(), total)
    centered = a - a.mean(axis, keepdims=True)
    normalized = centered / np.sqrt(a.var(axis, keepdims=True) + 1e-5)
    assert_allclose(x.layernorm(axis).numpy(), normalized, atol=1e-10)


@pytest.mark.parametrize("axis", [0, 1])
def test_scans(axis):
    a = normal(19, 37)
    assert_allclose(Tensor(a).cumprod(axis).numpy(), a.cumprod(axis))
    assert_array_equal((Tensor(a) > 0).cumsum(axis).numpy(), (a > 0).cumsum(axis), strict=True)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "float16", "float32", "float64"])
def test_sorting_is_stable(dtype):
    @settings(max_examples=10)
    @given(any_values(dtype, (37, 3)))
    def check(a):
        values, order = Tensor(a).sort(0)
        assert_array_equal(order.numpy(), np.argsort(a, 0, kind="stable"), strict=True)
        assert_array_equal(values.numpy(), np.sort(a, 0))

    check()


def test_descending_order():
    x = Tensor([1, np.nan, -0.0, 5, 0.0, 1, -np.inf])
    assert x.argsort(descending=True).tolist() == [1, 3, 0, 5, 2, 4, 6]
    assert [t.tolist() for t in x.topk(2, largest=False)] == [[-np.inf, 0], [6, 2]]


@settings(max_examples=15)
@given(arrays.mutually_broadcastable_shapes(signature=np.matmul.signature, max_dims=2, max_side=19))
def test_matmul(shapes):
    a, b = (normal(*shape) for shape in shapes.input_shapes)
    assert_allclose((Tensor(a) @ Tensor(b)).numpy(), a @ b, atol=1e-12, strict=True)


@pytest.mark.parametrize(
    ("formula", "shapes"),
    [
        ("ii", [(4, 4)]),
        ("iij->ji", [(3, 3, 2)]),
        ("bhqd,bhkd->bhqk", [(2, 3, 7, 5), (2, 3, 19, 5)]),
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("ab, cd, bc -> da", [(2, 3), (4, 5), (3, 4)]),
    ],
)
def test_einsum(formula, shapes):
    operands = [normal(*shape) for shape in shapes]
    result = Tensor.einsum(formula, *map(Tensor, operands))
    assert_allclose(result.numpy(), np.einsum(formula, *operands), atol=1e-12, strict=True)


def test_einsum_contracts_in_a_cheap_order():
    matrix, vector = Tensor.ones(3000, 3000), Tensor.ones(3000)
    result = Tensor.einsum("ab,bc,cd,d->a", matrix / 1024, matrix / 1024, matrix, vector)
    assert_allclose(result.numpy(), 3000**3 / 1024**2, rtol=1e-4)


def test_a_product_in_a_wider_dtype_does_not_overflow():
    x = Tensor([300.0, 400.0]).half()
    assert x.dot(x, dtype="float32").item() == 250000


@pytest.mark.parametrize("spelling", ["sorted_", "sorted"])
def test_topk_takes_sorted(spelling):
    values, positions = Tensor([1, 3, 2]).topk(2, **{spelling: False})
    assert (values.tolist(), positions.tolist()) == ([3, 2], [1, 2])


def test_in_looks_at_every_element():
    x = Tensor([[1, 2], [3, 4]])
    assert (3 in x, 5 in x, 1 in Tensor(1)) == (True, False, True)
