"""Sorting in work-groups: several rows in a block, and a row in several blocks."""

import numpy as np
import pytest

from llgrad import Tensor

pytestmark = pytest.mark.oclgrind


@pytest.mark.parametrize(("shape", "dtype"), [((70, 21), np.float32), ((2101,), np.int64)])
def test_order_is_stable(shape, dtype):
    x = np.random.default_rng(0).integers(-50, 50, shape).astype(dtype)
    order = Tensor(x, device="OPENCL").argsort(-1).numpy()
    np.testing.assert_array_equal(order, x.argsort(-1, kind="stable"))
