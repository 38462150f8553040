"""The targets with tensor cores that tests plan for, and a record of what a device was given."""

from dataclasses import replace

import numpy as np
import pytest

from llgrad import Tensor, clear_caches, dtypes
from llgrad.opencl import contractions, warpgroups
from llgrad.opencl.device import OpenClRenderer
from llgrad.opencl.target import Target
from llgrad.opencl.tensor_cores import has_tensor_cores
from support.simulator import Simulator

AMPERE = Target(compute_units=3, compute_capability=(8, 0))
HOPPER = Target(compute_units=3, compute_capability=(9, 0), has_warpgroups=True)
BF16, F16 = np.dtype(dtypes.bfloat16), np.dtype(np.float16)
BULK, BACKGROUND, WARPGROUPS, WARPS = "cp.async.bulk.tensor", "cp.async.c", "wgmma.mma", "mma.sync"


class Machine:
    """A device, and the code that has been generated for it."""

    def __init__(self, device, monkeypatch):
        self.device, self.sources, self.random = device, [], np.random.default_rng(0)
        render = device.renderer.render
        record = lambda program: self.sources.append(render(program)) or self.sources[-1]
        monkeypatch.setattr(device.renderer, "render", record)

    def tensor(self, array, transposed=False):
        if transposed:
            return Tensor(array.swapaxes(-1, -2), device=self.device).transpose(-1, -2)
        return Tensor(array, device=self.device)

    def integers(self, *shape, dtype=BF16):
        return self.random.integers(-3, 4, shape).astype(dtype)

    def normal(self, *shape, dtype=BF16):
        return self.random.standard_normal(shape).astype(dtype)

    def uses(self, text):
        return any(text in source for source in self.sources)

    @property
    def phases(self):
        return self.sources[-1].count("kernel void")

    def check(self, function, *arrays, tolerance=0):
        got = function(*map(self.tensor, arrays)).numpy().astype(np.float64)
        expected = function(*[Tensor(x, device="CPU") for x in arrays]).numpy().astype(np.float64)
        np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance)
        return got

    def check_product(self, m, k, n, layout="nn", dtype=BF16):
        a, b = self.integers(m, k, dtype=dtype), self.integers(k, n, dtype=dtype)
        result = self.tensor(a, layout[0] == "t") @ self.tensor(b, layout[1] == "t")
        expected = a.astype(np.float32) @ b.astype(np.float32)
        np.testing.assert_array_equal(result.numpy(), expected.astype(dtype))


def with_tensor_cores(request, monkeypatch, target):
    """A machine that uses them at any size: the simulator or the card, as `request` says."""
    monkeypatch.setattr(contractions, "LEAST_FILL", 0)
    monkeypatch.setattr(warpgroups, "RATES", warpgroups.RATES._replace(launch=-1e9))
    if request.param == "simulator":
        return Machine(Simulator(target), monkeypatch)
    gpu = request.getfixturevalue("gpu")
    if not has_tensor_cores(gpu.target) or target.has_warpgroups > gpu.target.has_warpgroups:
        pytest.skip("the device lacks these tensor cores")
    changes = {"compute_units": target.compute_units, "has_warpgroups": target.has_warpgroups}
    return on_the_device(request, monkeypatch, **changes)


def on_the_device(request, monkeypatch, **changes):
    """The OpenCL device, with some changes to its target."""
    gpu = request.getfixturevalue("gpu")
    # A name of its own, so that no plan comes from a cache.
    target = replace(gpu.target, name=request.node.name, **changes)
    monkeypatch.setattr(gpu, "renderer", OpenClRenderer(target, gpu.renderer.context))
    clear_caches()
    return Machine(gpu, monkeypatch)
