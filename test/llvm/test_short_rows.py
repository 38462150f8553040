"""Many rows of a few elements, which share vectors."""

import numpy as np
import pytest

from llgrad import Device, Tensor
from support.cpu_paths import paths

RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((4096, 2), np.float64),
        ((4097, 3), np.float32),
        ((2, 4099, 3), np.uint8),
        ((5003, 5), np.float64),
        ((4103, 10), np.int32),
    ],
)
def test_broadcasts_along_both_axes(shape, dtype):
    x, row, column = (
        RANDOM.integers(0, 99, extents).astype(dtype)
        for extents in (shape, (*shape[:-2], 1, shape[-1]), (*shape[:-1], 1))
    )
    got = Tensor(x) * Tensor(row) + Tensor(column)
    np.testing.assert_array_equal(got.numpy(), x * row + column)


def test_rows_that_fill_no_whole_step_get_a_phase_of_their_own():
    points, offset = Tensor(np.ones((4097, 3), np.float32)), Tensor([1.0, 2.0, 3.0])
    assert {"phases", "vectors"} <= paths(points + offset, Device["CPU"].target)
