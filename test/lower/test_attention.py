"""Attention as one kernel gives what the separate operations give."""

import math

import numpy as np
import pytest

from llgrad import Tensor, stats

RANDOM = np.random.default_rng(0)


def operands(batch, queries, keys, depth, width=None, dtype=np.float32):
    shapes = [(queries, depth), (keys, depth), (keys, width or depth)]
    return [RANDOM.standard_normal((*batch, *shape)).astype(dtype) for shape in shapes]


def expected(q, k, v, bias=0.0, visible=True, empty_is_zero=False):
    q, k, v = (x.astype(np.float64) for x in (q, k, v))
    with np.errstate(invalid="ignore"):
        scores = np.where(visible, q @ k.swapaxes(-1, -2) / math.sqrt(q.shape[-1]) + bias, -np.inf)
        peak = scores.max(-1, keepdims=True)
        weights = np.exp(scores - peak)
        result = weights / weights.sum(-1, keepdims=True) @ v
    return np.where(empty_is_zero & (peak == -np.inf), 0, result)


def check(function, arrays, reference, kernels=1, tolerance=2e-5):
    tensors = [Tensor(array).realize() for array in arrays]
    before = stats().kernels_run
    result = function(*tensors).numpy()
    assert kernels is None or stats().kernels_run - before == kernels
    np.testing.assert_allclose(result, reference, rtol=tolerance, atol=tolerance)


def attention(**options):
    return lambda *tensors: Tensor.scaled_dot_product_attention(*tensors, **options)


def scores(q, k):
    return q @ k.transpose(-1, -2) * q.shape[-1] ** -0.5


@pytest.mark.parametrize(
    ("shape", "causal"),
    [
        (((2, 3), 128, 128, 64), True),
        (((2,), 131, 77, 24, 7), True),
        (((), 33, 201, 5, 130), False),
        (((3,), 17, 2, 17, 1), False),
    ],
)
def test_shapes(shape, causal):
    arrays = operands(*shape)
    visible = np.tri(*shape[1:3], dtype=bool) | (not causal)
    check(attention(is_causal=causal), arrays, expected(*arrays, visible=visible))


@pytest.mark.parametrize(
    ("dtype", "kernels", "tolerance"), [(np.float16, 1, 2e-3), (np.float64, None, 1e-13)]
)
def test_dtypes(dtype, kernels, tolerance):
    arrays = operands((2,), 40, 70, 16, dtype=dtype)
    check(attention(), arrays, expected(*arrays), kernels, tolerance)


def test_grouped_heads():
    (q, _, _), (_, k, v) = operands((2, 6), 35, 35, 8), operands((2, 2), 35, 35, 8)
    reference = expected(q, k.repeat(3, 1), v.repeat(3, 1), visible=np.tri(35, dtype=bool))
    check(attention(is_causal=True, enable_gqa=True), [q, k, v], reference)


def test_a_row_that_a_mask_hides_gives_zeros():
    arrays, visible = operands((2,), 70, 150, 8), RANDOM.random((70, 150)) < 0.5
    visible[3], visible[5, :140], visible[6, 10:] = False, False, False
    check(attention(), [*arrays, visible], expected(*arrays, visible=visible, empty_is_zero=True))


def test_scores_that_are_not_finite():
    arrays, bias = operands((2,), 70, 150, 8), RANDOM.standard_normal((70, 150)).astype(np.float32)
    bias[0], bias[1, :140], bias[2, 100], bias[3, 0] = -np.inf, -np.inf, np.inf, np.nan
    bias[4, 149], bias[5, 80], bias[6, :80], bias[7] = np.nan, 300, -1e30, np.nan
    reference = expected(*arrays, bias)
    assert np.isnan(reference[0, :8, 0]).tolist() == [1, 0, 1, 1, 1, 0, 0, 1]
    check(lambda q, k, v, b: (scores(q, k) + b).softmax(-1) @ v, [*arrays, bias], reference)


def test_keys_outside_a_band_are_skipped():
    def banded(q, k, v):
        hidden = Tensor.ones(300, 300).tril() == 0
        far = Tensor.arange(300)[:, None] - Tensor.arange(300) > 20
        return (hidden | far).where(-math.inf, scores(q, k)).softmax(-1) @ v

    arrays = operands((), 300, 300, 8)
    visible = np.tri(300, dtype=bool) & ~np.tri(300, k=-21, dtype=bool)
    check(banded, arrays, expected(*arrays, visible=visible))
    # Only a kernel that never reads these can keep them out of the middle rows.
    arrays[2][[0, -1]] = np.nan
    assert np.isfinite(banded(*map(Tensor, arrays)).numpy()[140:160]).all()


def test_views_before_and_work_after():
    x = RANDOM.standard_normal((2, 40, 3, 4, 8)).astype(np.float32)
    reference = expected(*x.transpose(2, 0, 3, 1, 4)).transpose(0, 2, 1, 3) * 2 + x[:, :, 0]

    def block(x):
        q, k, v = (x[:, :, part].transpose(1, 2) for part in range(3))
        return attention()(q, k, v).transpose(1, 2) * 2 + x[:, :, 0]

    check(block, [x], reference)


def test_one_attention_feeds_another():
    q, k, v = operands((2,), 32, 32, 32)
    twice = lambda q, k, v: attention()(attention()(q, k, v), k, v)
    check(twice, [q, k, v], expected(expected(q, k, v), k, v), kernels=2)


def test_weights_that_are_needed_elsewhere():
    def both(q, k, v):
        weights = scores(q, k).softmax(-1)
        return weights @ v + weights

    q, k, v = operands((), 32, 32, 32)
    check(both, [q, k, v], expected(q, k, v) + expected(q, k, np.eye(32)), kernels=None)


def test_a_softmax_along_the_other_axis_is_not_attention():
    q, k, v = operands((), 32, 32, 32)
    reference = expected(k, q, np.eye(32)).T @ v
    check(lambda q, k, v: scores(q, k).softmax(0) @ v, [q, k, v], reference, kernels=None)
