"""Sorting is stable at every length: within a network, a block, and across blocks."""

import numpy as np
import pytest

from llgrad import Tensor

RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((2,), np.float32),
        ((700, 3), np.float64),
        ((7, 13), np.bool_),
        ((3, 1024), np.int8),
        ((3, 1025), np.float16),
        ((2, 5001), np.int64),
        ((70_001,), np.float32),
        ((5, 300), np.float64),
        ((2, 33_000), np.float64),
    ],
)
def test_order_is_stable(shape, dtype):
    x = RANDOM.integers(-50, 50, shape).astype(dtype)
    np.testing.assert_array_equal(Tensor(x).argsort(-1).numpy(), x.argsort(-1, kind="stable"))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint32, np.uint64])
@pytest.mark.parametrize("length", [127, 33_000])
def test_the_greatest_key_comes_before_the_padding(dtype, length):
    x = np.full(length, np.iinfo(dtype).max, dtype)
    x[::5] = 0
    np.testing.assert_array_equal(Tensor(x).argsort().numpy(), x.argsort(kind="stable"))


def test_runs_that_are_already_in_order():
    rising = np.arange(5001, dtype=np.int64)
    x = np.stack([rising, -rising])
    np.testing.assert_array_equal(Tensor(x).argsort(-1).numpy(), [rising, rising[::-1]])


def test_columns_with_nan_and_both_zeros():
    x = RANDOM.choice(np.float32([np.nan, -np.inf, -0.0, 0.0, 1, np.inf]), (3, 50, 4))
    values, order = Tensor(x).sort(1)
    np.testing.assert_array_equal(order.numpy(), x.argsort(1, kind="stable"))
    np.testing.assert_array_equal(values.numpy(), np.sort(x, 1))
