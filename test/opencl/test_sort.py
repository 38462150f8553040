"""Sorting in work-groups: several rows in a block, a row in several blocks, and by radix."""

import numpy as np
import pytest

from llgrad import Tensor
from llgrad.opencl import ordered
from llgrad.opencl.plans import build_program

pytestmark = pytest.mark.oclgrind


@pytest.mark.parametrize(("shape", "dtype"), [((70, 21), np.float32), ((2101,), np.int64)])
def test_order_is_stable(shape, dtype):
    x = np.random.default_rng(0).integers(-50, 50, shape).astype(dtype)
    order = Tensor(x, device="OPENCL").argsort(-1).numpy()
    np.testing.assert_array_equal(order, x.argsort(-1, kind="stable"))


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((2, 2100), np.uint8), pytest.param((4001,), np.float16, marks=pytest.mark.stress)],
)
def test_radix_sort(shape, dtype, gpu, monkeypatch):
    monkeypatch.setattr(ordered, "LEAST_RADIX", 0)
    monkeypatch.setattr(ordered, "RADIX_RUNS", (5,))
    monkeypatch.setattr(ordered, "SORT_SEGMENT", 4)
    x = np.random.default_rng(0).integers(-200, 200, shape).astype(dtype)
    order = Tensor(x, device="OPENCL").argsort(-1)
    assert len(build_program(order.schedule()[-1].ast, gpu.target).src) == 3 * x.itemsize
    np.testing.assert_array_equal(order.numpy(), x.argsort(-1, kind="stable"))
