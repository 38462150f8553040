"""Every test here needs an OpenCL device. In CI, its absence is a failure."""

import pytest


@pytest.fixture(autouse=True)
def _needs_a_device(gpu):
    pass
