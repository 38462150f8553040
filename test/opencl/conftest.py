"""Every test here needs an OpenCL device. In CI, its absence is a failure.

This file may be read before the disk cache is made private, so only its fixtures import llgrad.
"""

from functools import partial

import pytest


@pytest.fixture(autouse=True)
def _needs_a_device(gpu):
    pass


@pytest.fixture(params=["simulator", "card"])
def machine_for(request, monkeypatch):
    """A function from a target with tensor cores to a `Machine`."""
    from support.machines import with_tensor_cores

    return partial(with_tensor_cores, request, monkeypatch)


@pytest.fixture
def machine(machine_for):
    from support.machines import HOPPER

    return machine_for(HOPPER)


@pytest.fixture(params=["hopper", "ampere"])
def either(request, machine_for):
    from support.machines import AMPERE, HOPPER

    return machine_for(HOPPER if request.param == "hopper" else AMPERE)
