"""Devices that report less than the one at hand: smaller buffers, no subnormals, no float64."""

from types import SimpleNamespace

import pytest

from llgrad import Tensor
from llgrad.opencl.device import OpenCl
from llgrad.opencl.discovery import describe_hardware, find_hardware, largest_buffer

LARGEST = 1_000_000  # between two of the pool's size classes


@pytest.fixture
def report(monkeypatch):
    """Changes what the driver reports, and gives the `pyopencl.Device`."""
    hardware = find_hardware("OPENCL")

    def change(**facts):
        for name, value in facts.items():
            monkeypatch.setattr(type(hardware), name, value)
        return hardware

    return change


def test_a_buffer_may_be_as_large_as_the_device_reports(report):
    platform = SimpleNamespace(name="Small", version="1.2")
    device = OpenCl("SMALL", report(max_mem_alloc_size=LARGEST, platform=platform))
    assert device.pool.take(LARGEST - 1).memory.size == LARGEST
    with pytest.raises(MemoryError, match=r"1,000,001 bytes: the largest .* has 1,000,000"):
        Tensor.ones(LARGEST + 1, dtype="uint8", device=device).contiguous().realize()


def test_nvidia_is_not_held_to_what_it_reports(report):
    hardware = report(max_mem_alloc_size=LARGEST, platform=SimpleNamespace(name="NVIDIA CUDA"))
    assert largest_buffer(hardware) > 100 * LARGEST


def test_the_description_says_what_a_device_lacks(report):
    import pyopencl as cl

    whole = report(single_fp_config=cl.device_fp_config.DENORM, extensions="cl_khr_fp64")
    assert describe_hardware(whole).endswith(("GiB", "buffer"))
    platform = SimpleNamespace(name="Apple", version="1.2")
    lacking = report(
        single_fp_config=0, extensions="", max_mem_alloc_size=1 << 29, platform=platform
    )
    assert describe_hardware(lacking).endswith(
        "at most 0.5 GiB in one buffer, no float64, float32 subnormals may become 0"
    )
