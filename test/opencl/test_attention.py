"""Attention in work-groups gives what the CPU gives, at sizes that leave every tail."""

import numpy as np
import pytest

from llgrad import Tensor, stats

pytestmark = pytest.mark.oclgrind

RANDOM = np.random.default_rng(0)


def check(shapes, masks=(), dtype=np.float32, tolerance=2e-5, **options):
    arrays = [*[RANDOM.standard_normal(shape).astype(dtype) for shape in shapes], *masks]
    tensors = [Tensor(array, device="OPENCL").realize() for array in arrays]
    before = stats().kernels_run
    result = Tensor.scaled_dot_product_attention(*tensors, **options).numpy()
    assert stats().kernels_run == before + 1
    tensors = [Tensor(array, device="CPU") for array in arrays]
    expected = Tensor.scaled_dot_product_attention(*tensors, **options).numpy()
    np.testing.assert_allclose(result, expected, rtol=tolerance, atol=tolerance)
    return result


@pytest.mark.stress
def test_causal_grouped_halves():
    shapes = [(1, 2, 67, 16), (1, 1, 67, 16), (1, 1, 67, 16)]
    check(shapes, dtype=np.float16, tolerance=2e-3, is_causal=True, enable_gqa=True)


def test_odd_features_and_scores_that_are_not_finite():
    bias = RANDOM.standard_normal((2, 19, 45)).astype(np.float32)
    bias[1, 0], bias[1, 1, :40], bias[1, 2, 44], bias[1, 3, 0] = -np.inf, -np.inf, np.inf, np.nan
    result = check([(2, 19, 5), (2, 45, 5), (2, 45, 7)], [bias])
    assert not result[1, 0].any() and np.isfinite(result[1, 1]).all()
    assert np.isnan(result[1, 2:4]).all()


@pytest.mark.stress
@pytest.mark.parametrize("features", [64, 80, 128, 200])
def test_each_blocking(features, monkeypatch):
    monkeypatch.setattr("llgrad.opencl.attention.ENOUGH_GROUPS", 0)
    check([(70, features)] * 3, is_causal=True)
