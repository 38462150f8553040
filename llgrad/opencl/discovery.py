"""Finds the OpenCL device for a name, checks that it works, and sizes its memory pool."""

import os
import shutil
from collections.abc import Callable
from functools import cache
from typing import Any

from llgrad.engine.device import Device
from llgrad.engine.memory import MemoryPool
from llgrad.opencl import driver
from llgrad.opencl.target import describe_target, is_gpu
from llgrad.system import system

POOLED_PART = 2  # the pool keeps at most one part in this many of the device's memory

_NO_DRIVER = (
    "no OpenCL device was found. Install your GPU's driver with its OpenCL part, or run "
    "`pip install 'pyopencl[pocl]'` for a driver that uses the processor. PoCL shows no device if "
    "it can't make its cache folder, which POCL_CACHE_DIR moves"
)
_NO_LINKER = (
    "the PoCL driver needs the linker `ld`, which is not on PATH: install your system's "
    "binutils package"
)
_UNKNOWN_PROCESSOR = (
    "this build of the PoCL driver is too old to know your processor, as the one from pip is for "
    "recent processors. Install your system's PoCL (`apt install pocl-opencl-icd` on Debian), "
    "which llgrad then chooses"
)
_TRIAL = "kernel void trial(global int* x) { x[0] = 1; }"


def find_hardware(name: str) -> Any:
    """The `pyopencl.Device` of this name. GPUs are numbered first, and broken drivers last."""
    driver.claim()
    if not (found := list(_list_devices())):
        raise RuntimeError(_NO_DRIVER)
    names = [Device.GPU, *[f"{Device.GPU}:{number}" for number in range(1, len(found))]]
    if name not in names:
        raise ValueError(f"unknown device {name!r}: OpenCL has {', '.join(names)}")
    number = names.index(name)
    if not is_gpu(found[number]):  # trying drivers is slow, and never moves a GPU
        found.sort(key=lambda device: _fault(device) is not None)
    if fault := _fault(found[number]):
        raise RuntimeError(fault)
    return found[number]


def describe_hardware(device: Any) -> str:
    """One line about a `pyopencl.Device`: its name, its size, and the arithmetic that it lacks."""
    import pyopencl as cl

    target = describe_target(device)
    facts = [
        f"{target.name} ({device.platform.name})",
        f"{target.compute_units} compute units",
        f"{_memory(device) / 2**30:.1f} GiB",
    ]
    if (largest := largest_buffer(device)) < _memory(device):
        facts.append(f"at most {largest / 2**30:.1f} GiB in one buffer")
    if not target.has_float64:
        facts.append("no float64")
    if not device.single_fp_config & cl.device_fp_config.DENORM:
        facts.append("float32 subnormals may become 0")
    return ", ".join(facts)


def largest_buffer(device: Any) -> int:
    """The most bytes that a `pyopencl.Device` gives in one allocation."""
    # NVIDIA's driver reports a quarter of its memory, the least that OpenCL allows, but gives all.
    is_nvidia = "NVIDIA" in device.platform.name
    return _memory(device) if is_nvidia else min(_memory(device), int(device.max_mem_alloc_size))


def make_pool(device: Any, allocate: Callable[[int], Any]) -> MemoryPool[Any]:
    """A pool that suits a `pyopencl.Device`'s memory."""
    memory, largest = _memory(device), largest_buffer(device)
    if is_gpu(device):
        return MemoryPool(allocate, memory // POOLED_PART, largest)
    return MemoryPool(allocate, memory // POOLED_PART, largest, memory)


def _memory(device: Any) -> int:
    """A device's memory in bytes. A CPU driver may report the host's, even in a container."""
    reported = int(device.global_mem_size)
    return reported if is_gpu(device) else min(reported, system.memory)


@cache
def _list_devices() -> tuple[Any, ...]:
    try:
        import pyopencl as cl
    except ImportError as error:
        raise RuntimeError(f"OpenCL needs `pip install pyopencl`: {error}") from error
    found: dict[tuple[object, ...], Any] = {}
    for platform in _listed(cl.get_platforms):
        for number, device in enumerate(_listed(platform.get_devices)):
            # A driver that is registered twice gives its platform twice.
            found.setdefault((platform.name, platform.version, number, device.name), device)
    return tuple(sorted(found.values(), key=lambda device: not is_gpu(device)))


def _listed(query: Any) -> list[Any]:
    """The list that a query returns. Drivers report an empty list as an error."""
    import pyopencl as cl

    try:
        return list(query())
    except cl.Error:
        return []


def _fault(device: Any) -> str | None:
    """Why a device can't run kernels, and what to do about it."""
    if is_gpu(device):
        return None  # not tried, since a context takes time and much of its memory
    is_pocl = device.platform.name == "Portable Computing Language"
    if is_pocl and os.name == "posix" and shutil.which("ld") is None:
        return _NO_LINKER  # it would end the process at the first launch
    if (log := _failure_to_build(device)) is None:
        return None
    if is_pocl and "unknown target CPU" in log:
        return _UNKNOWN_PROCESSOR
    return (
        f"the OpenCL driver {device.platform.name} can't build any kernel for {device.name}: "
        f"update it, or install another. It says: {log}"
    )


@cache
def _failure_to_build(device: Any) -> str | None:
    import pyopencl as cl

    try:
        driver.build(cl.Context([device]), _TRIAL, describe_target(device))
    except cl.Error as error:
        return str(error)
    return None
