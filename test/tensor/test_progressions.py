"""`arange` and `linspace` are as accurate as float64 would be, without using it."""

import numpy as np
import pytest

from llgrad import Tensor, dtypes


@pytest.mark.parametrize(
    "bounds",
    [
        (-1, 1, 0.1),
        (1, -1, -0.01),
        (-1000.3, 7, 0.007),
        (1e-30, 5, 1),
        (1e-44, 1e-41, 3e-44),
        (-3e38, 3e38, 1.1e36),
        (2**24, 2**24 + 9, 0.5),
        (1e9, 1e9 + 1, 1e-3),
        (0.5, 0.6, 1e300),
        (0.5, 0, 1),
    ],
)
def test_float32_steps_are_rounded_once(bounds):
    start, _, step = bounds
    expected = (np.arange(len(np.arange(*bounds))) * step + start).astype(np.float32)
    np.testing.assert_array_equal(Tensor.arange(*bounds).numpy(), expected, strict=True)


def test_fractions_are_cut_towards_zero():
    assert Tensor.arange(-1.5, 2, 0.75, dtype="int8").tolist() == [-1, 0, 0, 0, 1]
    for start, stop, count in [(0, 7, 11), (-9, 4, 40), (5, 5, 3), (10**9, 0, 4), (3, 9, 1)]:
        exact = [int(start + (stop - start) * k / max(count - 1, 1)) for k in range(count)]
        assert Tensor.linspace(start, stop, count, dtype="int64").tolist() == exact


def test_integers_round_once_to_bfloat16():
    ties = [(257 << shift, 1 << shift) for shift in range(1, 55)]
    values = [sign * (tie + nudge) for tie, _ in ties for nudge in (-1, 0, 1) for sign in (1, -1)]
    nearest = [
        sign * (tie + way * half) for tie, half in ties for way in (-1, -1, 1) for sign in (1, -1)
    ]
    assert Tensor(values).cast(dtypes.bfloat16).float().tolist() == nearest


def test_an_integer_beyond_the_dtype_compares_exactly():
    x = Tensor([2**63 - 1, -(2**63)])
    assert [(x < 2**63).tolist(), (x == -(2**63) - 1).tolist()] == [[True] * 2, [False] * 2]
