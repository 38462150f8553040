"""Work on other dtypes runs on a device that has no float64, and gives the CPU's values."""

from dataclasses import replace

import numpy as np
import pytest

import llgrad
import llgrad.numpy as xp
from llgrad import Tensor, dtypes, nn
from llgrad.opencl.device import OpenClRenderer


@pytest.fixture
def narrow(gpu, monkeypatch):
    target = replace(gpu.target, has_float64=False)
    monkeypatch.setattr(gpu, "renderer", OpenClRenderer(target, gpu.renderer.context))
    llgrad.clear_caches()
    yield gpu
    llgrad.clear_caches()


@pytest.mark.parametrize(
    "make",
    [
        lambda on: Tensor.arange(10.0, device=on),
        lambda on: Tensor.arange(-1, 1, 0.1, device=on),
        lambda on: Tensor.arange(0.5, 9, 1.7, dtype="int32", device=on),
        lambda on: Tensor.linspace(0, 1, 7, dtype="float16", device=on),
        lambda on: Tensor.linspace(-5, 5, 7, dtype="int64", device=on),
        lambda on: Tensor([3, 2**40 + 2**32 + 1, -(2**62)], device=on).cast(dtypes.bfloat16),
        lambda on: Tensor([2**63 - 1, 0], device=on) < 2**63,
        lambda on: Tensor([0, 7], dtype="uint64", device=on) > -1,
    ],
)
def test_values(narrow, make):
    assert make(narrow).tolist() == make("CPU").tolist()


def test_numpy_functions(narrow):
    host = np.array([3, 1e-30, 2e38, 0.5], np.float32)
    x = xp.asarray(host, device=narrow.name)
    np.testing.assert_allclose(np.array(np.hypot(x, x)), np.hypot(host, host), rtol=3e-7)
    assert np.isclose(x, 0.5).tolist() == [False, False, False, True]


@pytest.mark.parametrize("dtype", ["float32", "float16", "int32"])
def test_numpy_linspace(narrow, dtype):
    def make(start):
        return xp.linspace(start, 9.1, 7, dtype=dtype, device=narrow.name)

    for start in (0, -2.5, np.float64(0.1)):
        expected = np.linspace(start, 9.1, 7, dtype=dtype)
        assert (make(start) + 0).tolist() == expected.tolist() and make(start).device == narrow.name


def test_a_jitted_training_step_with_a_changing_float(narrow):
    w = Tensor.randn(4, device=narrow, requires_grad=True)
    optimizer = nn.optim.Adam([w], lr=0.25)

    @llgrad.jit
    def step(scale):
        optimizer.zero_grad()
        (w * scale).sum().backward()
        optimizer.step()

    before = w.numpy()
    for number in range(4):
        step(1 + number / 1e4)
    np.testing.assert_allclose(w.numpy(), before - 1, atol=1e-3)


def test_float64_is_refused(narrow):
    with pytest.raises(TypeError, match="has no float64"):
        Tensor.arange(0, 1, 0.3, dtype="float64", device=narrow).realize()
