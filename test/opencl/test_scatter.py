"""Long scatters are sorted, so that equal destinations meet without atomics."""

import numpy as np
import pytest

from llgrad import Tensor

pytestmark = pytest.mark.oclgrind

RANDOM = np.random.default_rng(0)


def on_gpu(*arrays):
    return [Tensor(array, device="OPENCL") for array in arrays]


@pytest.mark.parametrize("bins", [3, pytest.param(70_000, marks=pytest.mark.stress)])
def test_duplicates_add_up(bins):
    old, index = RANDOM.integers(9, size=bins), RANDOM.integers(bins, size=2101)
    values = RANDOM.integers(-99, 99, index.size)
    x, where, what = on_gpu(old, index, values)
    np.add.at(old, index, values)
    np.testing.assert_array_equal(x.scatter_reduce(0, where, what, "sum").numpy(), old)


def test_the_last_duplicate_wins():
    old, index = np.zeros((50, 3), np.float32), RANDOM.integers(40, size=999)
    values = RANDOM.random((999, 3), np.float32)
    x, where, what = on_gpu(old, index, values)
    x[where] = what
    for row, value in zip(index, values):
        old[row] = value
    np.testing.assert_array_equal(x.numpy(), old)


@pytest.mark.stress
def test_each_row_has_its_own_destinations():
    old, index = np.full((3, 20), -0.5, np.float32), RANDOM.integers(19, size=(3, 300))
    values = -RANDOM.random((3, 300), np.float32) * 9
    values[1, 7] = np.nan
    x, where, what = on_gpu(old, index, values)
    with np.errstate(invalid="ignore"):
        np.maximum.at(old, (np.arange(3)[:, None], index), values)
    np.testing.assert_array_equal(x.scatter_reduce(1, where, what, "amax").numpy(), old)


def test_the_gradient_of_an_embedding():
    index, slopes = RANDOM.integers(30, size=(4, 100)), RANDOM.random((4, 100, 33), np.float32)
    table = Tensor(np.ones((31, 33), np.float32), device="OPENCL", requires_grad=True)
    where, weights = on_gpu(index, slopes)
    (table[where] * weights).sum().backward()
    expected = np.zeros((31, 33))
    np.add.at(expected, index, slopes)
    np.testing.assert_allclose(table.grad.numpy(), expected, rtol=1e-5)
