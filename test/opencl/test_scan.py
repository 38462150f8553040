"""Each plan for a scan: one work-item, one work-group, and several phases."""

import numpy as np
import pytest

from llgrad import Tensor

RANDOM = np.random.default_rng(0)


def on_gpu(array):
    return Tensor(array, device="OPENCL")


@pytest.mark.oclgrind
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((300, 9), 1),
        ((2, 4001), 1),
        ((301, 40), 0),
        pytest.param((5, 100), 1, marks=pytest.mark.stress),
        pytest.param((2, 15_001), 1, marks=pytest.mark.stress),
        pytest.param((999, 3), 0, marks=pytest.mark.stress),
    ],
)
def test_running_sums(shape, axis):
    x = RANDOM.integers(-1000, 1000, shape)
    np.testing.assert_array_equal((on_gpu(x) + 1).cumsum(axis).numpy(), (x + 1).cumsum(axis))


def test_a_long_float_sum_keeps_its_accuracy():
    x = RANDOM.random(100_003, np.float32)
    result = on_gpu(x).cumsum(0).numpy()
    np.testing.assert_allclose(result, x.cumsum(dtype=np.float64), rtol=2e-7)


@pytest.mark.stress
def test_nan_spreads_only_forwards():
    x = RANDOM.choice(np.float32([-1, 1]), 20_000)
    x[12_345] = np.nan
    np.testing.assert_array_equal(on_gpu(x).cumprod(0).numpy(), x.cumprod())
