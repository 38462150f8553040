"""Every test here needs an OpenCL device. In CI, its absence is a failure."""

from dataclasses import replace

import pytest

from llgrad import clear_caches
from llgrad.opencl import contractions, warpgroups
from llgrad.opencl.device import OpenClRenderer
from llgrad.opencl.tensor_cores import has_tensor_cores
from support.machines import AMPERE, HOPPER, Machine
from support.simulator import Simulator


@pytest.fixture(autouse=True)
def _needs_a_device(gpu):
    pass


@pytest.fixture(params=["simulator", "card"])
def machine_for(request, monkeypatch):
    monkeypatch.setattr(contractions, "LEAST_FILL", 0)
    monkeypatch.setattr(warpgroups, "RATES", warpgroups.RATES._replace(launch=-1e9))

    def make(target):
        if request.param == "simulator":
            return Machine(Simulator(target), monkeypatch)
        gpu = request.getfixturevalue("gpu")
        if not has_tensor_cores(gpu.target) or target.has_warpgroups > gpu.target.has_warpgroups:
            pytest.skip("the device lacks these tensor cores")
        # A name of its own, so that no plan comes from a cache.
        changes = {"compute_units": target.compute_units, "has_warpgroups": target.has_warpgroups}
        target = replace(gpu.target, name=request.node.name, **changes)
        monkeypatch.setattr(gpu, "renderer", OpenClRenderer(target, gpu.renderer.context))
        clear_caches()
        return Machine(gpu, monkeypatch)

    return make


@pytest.fixture
def machine(machine_for):
    return machine_for(HOPPER)


@pytest.fixture(params=[HOPPER, AMPERE], ids=["hopper", "ampere"])
def either(request, machine_for):
    return machine_for(request.param)
