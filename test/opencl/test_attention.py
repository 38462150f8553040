"""Attention in work-groups gives what the CPU gives, at sizes that leave every tail."""

from dataclasses import replace

import numpy as np
import pytest

from llgrad import Tensor, jit, stats
from llgrad.opencl.device import OpenClRenderer
from llgrad.opencl.plans import build_program
from llgrad.opencl.target import Target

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
@pytest.mark.parametrize("features", [24, 200])
def test_narrow_and_wide_heads(features):
    check([(70, features)] * 3, is_causal=True)


def test_one_query_keeps_a_large_gpu_busy():
    q, k, v = (Tensor(np.zeros((12, n, 64), np.float32), device="OPENCL") for n in (1, 1024, 1024))
    ast = q.scaled_dot_product_attention(k, v).schedule()[-1].ast
    (phase,) = build_program(ast, Target(compute_units=132)).src
    assert phase.arg.tasks > 64 and phase.arg.tasks * phase.arg.items >= 12 * 64 * 32


@pytest.mark.stress
@pytest.mark.parametrize("units", [1, 132])
def test_one_query_and_a_growing_cache(units, gpu, monkeypatch):
    target = replace(gpu.target, compute_units=units)
    monkeypatch.setattr(gpu, "renderer", OpenClRenderer(target, gpu.renderer.context))
    attend = lambda q, k, v, n: q.scaled_dot_product_attention(k[:, :n], v[:, :n])
    arrays = [RANDOM.standard_normal((3, n, 12)).astype(np.float32) for n in (1, 300, 300)]
    tensors, fast = [Tensor(array, device=gpu) for array in arrays], jit(attend)
    for n in (40, 41, 2, 299, 300):
        expected = attend(*[Tensor(array, device="CPU") for array in arrays], n)
        np.testing.assert_allclose(fast(*tensors, n).numpy(), expected.numpy(), 2e-5, 2e-5)
