"""However attention or a contraction is spelled, it gets the same kernel and the right values."""

import math

import numpy as np
import pytest

import llgrad
import llgrad.testing
from llgrad import Tensor, stats
from llgrad.lower.contraction import find_contraction
from support.cpu_paths import paths

RANDOM = np.random.default_rng(0)
Q, K, V = (RANDOM.standard_normal((2, n, 16)).astype(np.float32) for n in (32, 32, 32))
SCALE = 0.25


def scores(q, k):
    return q @ k.transpose(-1, -2) * SCALE


def powers(s):
    return (s - s.max(-1, keepdim=True)).exp()


def total(p):
    return p.sum(-1, keepdim=True)


def expanded(s):
    p = (s - s.max(-1).unsqueeze(-1).expand(s.shape)).exp()
    return p * (1 / p.sum(-1).unsqueeze(-1).expand(s.shape))


def einsums(q, k, v):
    p = powers(Tensor.einsum("bqd,bkd->bqk", q, k) / 4)
    return (Tensor.einsum("bqk,bkd->qbd", p, v) / p.sum(-1).T[..., None]).transpose(0, 1)


def scaled_after_the_shift(q, k, v):
    s = q @ k.transpose(1, 2)
    p = ((s + -s.max(-1, keepdim=True)) * (SCALE / math.log(2))).exp2()
    return p @ v / total(p)


def reciprocal_moved(q, k, v):
    p = powers(scores(q, k))
    return p * (1 / p.sum(-1))[..., None] @ v


def by_hand(q, k, v):
    weights = (q[:, :, None] * k[:, None] * SCALE).sum(-1).softmax(-1)
    return (weights[..., None] * v[:, None]).sum(2)


TENSOR_SPELLINGS = {
    "divided first": lambda q, k, v: (p := powers(scores(q, k))) / total(p) @ v,
    "divided last": lambda q, k, v: ((p := powers(scores(q, k))) @ v) / total(p),
    "reciprocal last": lambda q, k, v: (1 / total(p := powers(scores(q, k)))) * (p @ v),
    "unshifted": lambda q, k, v: ((p := scores(q, k).exp()) @ v) / total(p),
    "expanded": lambda q, k, v: expanded(scores(q, k)) @ v,
    "scale on q": lambda q, k, v: ((q * SCALE) @ k.transpose(1, 2)).softmax(-1) @ v,
    "log_softmax": lambda q, k, v: scores(q, k).log_softmax(-1).exp() @ v,
    "logsumexp": lambda q, k, v: ((s := scores(q, k)) - s.logsumexp(-1, keepdim=True)).exp() @ v,
    "transposed": lambda q, k, v: (v.transpose(1, 2) @ scores(k, q).softmax(1)).transpose(1, 2),
    "reciprocal moved": reciprocal_moved,
    "scaled after the shift": scaled_after_the_shift,
    "einsum": einsums,
    "broadcast products": by_hand,
}


def in_numpy(q, k, v, divisor=4.0):
    s = q @ k.swapaxes(-1, -2) / divisor
    p = np.exp(s - s.max(-1, keepdims=True))
    return p / p.sum(-1, keepdims=True) @ v


def numpy_in_place(q, k, v):
    s = np.einsum("bqd,bkd->bqk", q, k)
    s *= SCALE
    s -= np.max(s, axis=-1)[..., None]
    np.exp(s, out=s)
    return np.matmul(s, v) / np.broadcast_to(s.sum(-1)[..., None], v.shape)


def numpy_in_one_einsum(q, k, v):
    s = np.einsum("bqd,bkd->kbq", q, k) * SCALE
    p = np.exp(s - s.max(0))
    return np.einsum("kbq,bkd,bq->bqd", p, v, 1 / p.sum(0))


NUMPY_SPELLINGS = {
    "plain": in_numpy,
    "float64 scale": lambda q, k, v: in_numpy(q, k, v, np.sqrt(16)),
    "in place": numpy_in_place,
    "one einsum": numpy_in_one_einsum,
}


def computed(function, *arrays):
    """The result, and how many kernels gave it."""
    tensors = [Tensor(array).realize() for array in arrays]
    before = stats().kernels_run
    return function(*tensors).numpy(), stats().kernels_run - before


@pytest.mark.parametrize("name", TENSOR_SPELLINGS)
def test_attention_on_tensors(name):
    result, kernels = computed(TENSOR_SPELLINGS[name], Q, K, V)
    np.testing.assert_allclose(result, in_numpy(Q, K, V), atol=1e-5)
    assert kernels == 1


@pytest.mark.parametrize("name", NUMPY_SPELLINGS)
def test_attention_in_numpy(name):
    function = NUMPY_SPELLINGS[name]
    result, expected = function(*map(llgrad.numpy.asarray, (Q, K, V))), function(Q, K, V)
    np.testing.assert_allclose(np.asarray(result), expected, atol=1e-5, strict=True)
    if expected.dtype == np.float32 or llgrad.Device.default.name == "CPU":
        assert len(llgrad.explain(function, Q, K, V).kernels) == 1


def test_attention_on_halves():
    halves = [x.astype(np.float16) for x in (Q, K, V)]
    result, kernels = computed(lambda q, k, v: scores(q, k).softmax(-1) @ v, *halves)
    np.testing.assert_allclose(result, in_numpy(*[x.astype(np.float32) for x in halves]), atol=4e-3)
    assert kernels == 1


def test_what_only_looks_like_attention():
    def crossed(q, k, v):
        p = powers(scores(q, k))
        return (p @ v) / total(p).flip(1) + (p @ v) / total(p).reshape(32, 2).T[..., None]

    def transposed(q, k, v):
        p = powers(scores(q, k))
        return (p @ v.repeat(1, 1, 2)) / total(p).transpose(1, 2)

    def shifted_by_columns(q, k, v):
        s = scores(q, k)
        p = (s - s.max(-1, keepdim=True).transpose(1, 2)).exp()
        return p / total(p) @ v

    def scaled_the_other_way(q, k, v):
        s = scores(q, k)
        p = ((s - s.max(-1, keepdim=True)) * -0.5).exp()
        return p / total(p) @ v

    def columns_totals(q, k, v):
        p = powers(scores(q, k))
        return p / p.sum(1, keepdim=True) @ v

    for function in (crossed, transposed, shifted_by_columns, scaled_the_other_way, columns_totals):
        expected = llgrad.testing.interpret(function(*map(Tensor, (Q, K, V))))
        np.testing.assert_allclose(computed(function, Q, K, V)[0], expected, atol=1e-4)


def test_unshifted_powers_still_overflow_and_vanish():
    bias = np.zeros((32, 32), np.float32)
    bias[0, 5], bias[1], bias[2, :30] = 200, -200, -200
    unshifted = lambda q, k, v, b: (p := (scores(q, k) + b).exp()) / total(p) @ v
    result, kernels = computed(unshifted, Q, K, V, bias)
    assert kernels == 1 and np.isnan(result[:, :2]).all()
    np.testing.assert_allclose(result[:, 2], in_numpy(Q, K[:, 30:], V[:, 30:])[:, 2], atol=1e-5)


A, B = RANDOM.integers(-3, 4, (20, 8)), RANDOM.integers(-3, 4, (8, 30))
CONTRACTIONS = {
    "scaled": lambda a, b: (a[:, :, None] * b * 2).sum(1),
    "scaled first": lambda a, b: (3 * (a[:, :, None] * b)).sum(1),
    "negated": lambda a, b: (-(a[:, :, None] * b)).sum(1),
    "scaled by rows": lambda a, b: (a[:, :, None] * b * a[:, :1, None]).sum(1),
    "transposed": lambda a, b: (a[:, :, None] * b * 2).T.sum(1),
}


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
@pytest.mark.parametrize("name", CONTRACTIONS)
def test_contractions(name, dtype):
    a, b = A.astype(dtype), B.astype(dtype)
    result = CONTRACTIONS[name](Tensor(a), Tensor(b))
    assert find_contraction(result.schedule()[-1].ast)
    expected = CONTRACTIONS[name](a, b)
    np.testing.assert_array_equal(result.numpy(), expected)
    assert not np.signbit(result.numpy()[expected == 0]).any()


def test_a_large_scaled_product_is_packed():
    a = Tensor(np.ones((200, 200), np.float32))
    assert "packed" in paths((a[:, :, None] * a * 2).sum(1), llgrad.Device["CPU"].target)


@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize("scale", [math.inf, 0.0, math.nan, 2.0**-100, -4.0])
def test_scales_that_do_not_commute_with_a_sum(scale, is_constant):
    a, b = A.astype(np.float32) * 2.0**20, np.abs(B.astype(np.float32)) + 1
    a[0] = 1
    for function in (lambda x, y, c: x[:, :, None] * y * c, lambda x, y, c: x[:, :, None] * y / c):
        given = scale if is_constant else Tensor(np.float32([scale]))
        with np.errstate(all="ignore"):
            expected = function(a, b, np.float32(scale)).sum(1)
        found = function(Tensor(a), Tensor(b), given).sum(1)
        assert find_contraction(found.schedule()[-1].ast)
        np.testing.assert_array_equal(found.numpy(), expected)
