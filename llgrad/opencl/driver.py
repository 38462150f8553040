"""Finds OpenCL devices and builds programs for them. pyopencl is imported on first use."""

import os
import shutil
import threading
import warnings
from collections.abc import Sequence
from functools import cache
from typing import Any

from llgrad.opencl.target import Target, describe_target, is_gpu

NO_DRIVER = (
    "no OpenCL device was found. Install your GPU's driver with its OpenCL part, or run "
    "`pip install 'pyopencl[pocl]'` for a driver that uses the processor"
)
_FORKED = (
    "OpenCL can't be used in a process that was forked after its parent used it: start "
    'processes with multiprocessing\'s "spawn" method, or use the "CPU" device in them'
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

# The host waits once it is this far ahead of the device. Fewer let Ctrl-C and exit take effect
# sooner; more keep the device busy through longer pauses of the host.
LAUNCHES_AHEAD = 32

_owner: int | None = None  # the process that started the driver's threads


def require_same_process() -> None:
    if _owner is not None and _owner != os.getpid():
        raise RuntimeError(_FORKED)


class Queue:
    """A command queue, which a `with` block lends to one thread at a time.

    Kernel objects aren't thread-safe, and NVIDIA's driver crashes if one thread migrates memory
    while another copies.
    """

    def __init__(self, queue: Any) -> None:
        self._queue, self._lock = queue, threading.RLock()
        self._launches = 0
        self._milestone: Any = None

    def pace(self, launches: int, last: Any) -> None:
        """Count launches, given the last one's event, and wait if the host is far ahead."""
        self._launches += launches
        if self._launches >= LAUNCHES_AHEAD:
            earlier, self._milestone, self._launches = self._milestone, last, 0
            if earlier is not None:
                earlier.wait()

    def __enter__(self) -> Any:
        require_same_process()
        self._lock.acquire()
        return self._queue

    def __exit__(self, *exception: object) -> None:
        self._lock.release()


def find_devices() -> tuple[Any, ...]:
    """Every `pyopencl.Device`, with the GPUs first."""
    global _owner
    require_same_process()
    _owner = os.getpid()
    return _list_devices()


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
    """What a query finds. Drivers report an empty list as an error."""
    import pyopencl as cl

    try:
        return list(query())
    except cl.Error:
        return []


def working_first(devices: Sequence[Any]) -> list[Any]:
    return sorted(devices, key=lambda device: find_fault(device) is not None)


def find_fault(device: Any) -> str | None:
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
        build(cl.Context([device]), _TRIAL, describe_target(device))
    except cl.Error as error:
        return str(error)
    return None


def build(context: Any, code: str | bytes, target: Target) -> Any:
    """A `pyopencl.Program`, from source or from a binary."""
    import pyopencl as cl

    require_same_process()
    options = ["-cl-std=CL1.2", "-w"]
    if target.has_exact_division:
        options.append("-cl-fp32-correctly-rounded-divide-sqrt")
    if isinstance(code, str):
        program = cl.Program(context, code)
    else:
        program = cl.Program(context, context.devices, [code])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", cl.CompilerWarning)  # some drivers always say something
        return program.build(options, cache_dir=False)
