"""Calls into an OpenCL driver safely: from one process, and one thread at a time."""

import contextlib
import importlib
import sys
import threading
import warnings
from dataclasses import replace
from typing import Any

from llgrad.opencl import hopper
from llgrad.opencl.entries import from_binary
from llgrad.opencl.target import Target
from llgrad.system import system

_FORKED = (
    "OpenCL can't be used in a process that was forked after its parent used it: start "
    'processes with multiprocessing\'s "spawn" method, or use the "CPU" device in them'
)

# The host waits once it is this far ahead of the device. Fewer let Ctrl-C and exit take effect
# sooner; more keep the device busy through longer pauses of the host.
LAUNCHES_AHEAD = 32

# Whether the driver's threads have started, and whether this process was forked after that.
_is_started = _is_forked = False
_INVOKER, _importing = "pyopencl.invoker", threading.Lock()


def claim() -> None:
    """Call this before anything that may start the driver."""
    global _is_started
    _require_same_process()
    _is_started = True


def _note_fork() -> None:
    global _is_forked
    _is_forked = _is_started


def _require_same_process() -> None:
    if _is_forked:
        raise RuntimeError(_FORKED)


# Asking for the process's id would be a system call at each launch.
system.at_fork(after_in_child=_note_fork)


class Queue:
    """A command queue, which a `with` block lends to one thread at a time.

    Kernel objects aren't thread-safe, and NVIDIA's driver crashes if one thread migrates memory
    while another copies.
    """

    def __init__(self, queue: Any) -> None:
        self._queue, self._lock = queue, threading.RLock()
        self._launches = 0
        self._milestone: Any = None

    def submit(self, launches: int) -> None:
        """Start the launches that have just been queued, and wait if the host is far ahead."""
        self._launches += launches
        earlier = None
        if self._launches >= LAUNCHES_AHEAD:
            import pyopencl as cl

            earlier, self._milestone = self._milestone, cl.enqueue_marker(self._queue)
            self._launches = 0
        self._queue.flush()
        if earlier is not None:
            earlier.wait()

    def __enter__(self) -> Any:
        if _is_forked:
            raise RuntimeError(_FORKED)
        self._lock.acquire()
        return self._queue

    def __exit__(self, *exception: object) -> None:
        self._lock.release()


def build(context: Any, code: str | bytes, target: Target) -> Any:
    """A `pyopencl.Program`, from source or from a binary."""
    import pyopencl as cl

    if not isinstance(code, str) or hopper.HIDDEN not in code:
        return _build(context, code, target)
    try:
        binary = bytes(_build(context, code, target).binaries[0])
        return _build(context, hopper.retarget(binary), target)
    except cl.Error as error:
        raise hopper.RetargetingError(str(error)) from error


def with_warpgroups(context: Any, target: Target) -> Target:
    """The target, with Hopper's own instructions if the device has them and the driver agrees."""
    if target.compute_capability == (9, 0):
        with contextlib.suppress(hopper.RetargetingError):
            build(context, hopper.TRIAL, target)
            return replace(target, has_warpgroups=True)
    return target


def _build(context: Any, code: str | bytes, target: Target) -> Any:
    import pyopencl as cl

    _require_same_process()
    _keep_invokers_in_memory(cl)
    options = ["-cl-std=CL1.2", "-w"]
    if target.has_exact_division:
        options.append("-cl-fp32-correctly-rounded-divide-sqrt")
    program = cl.Program(context, code) if isinstance(code, str) else from_binary(context, code)
    with _silence:
        return program.build(options, cache_dir=False)


class _Silence:
    """Ignores compilers' warnings while any thread builds: some drivers always say something.

    The filters are the whole process's, so threads that each restored them would leave them wrong.
    """

    def __init__(self) -> None:
        self._lock, self._users, self._filters = threading.RLock(), 0, contextlib.ExitStack()

    def __enter__(self) -> None:
        import pyopencl as cl

        with self._lock:
            self._users += 1
            if self._users == 1:
                ignoring = warnings.catch_warnings(action="ignore", category=cl.CompilerWarning)
                self._filters.enter_context(ignoring)

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._filters.close()


_silence = _Silence()


class _Invokers(dict[str, Any]):
    """An in-memory substitute for the part of `WriteOncePersistentDict` that pyopencl uses."""

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(repr(key))

    def store_if_not_present(self, key: tuple[Any, ...], value: Any) -> None:
        # A key with the types of a kernel's arguments is the user's, and its text may not name it.
        if all(isinstance(part, str | int | None) for part in key):
            self.setdefault(repr(key), value)


def _keep_invokers_in_memory(cl: Any) -> None:
    """Stop pyopencl from caching on disk the Python code that calls each kernel.

    It unpickles what it finds there, and fails if the folder is unusable. Its other caches stay as
    they are, and so does this one if the user's own kernels have opened it.
    """
    with _importing:
        if _INVOKER in sys.modules or not hasattr(cl, "_PYOPENCL_NO_CACHE"):
            return
        setting, cl._PYOPENCL_NO_CACHE = cl._PYOPENCL_NO_CACHE, True
        try:
            vars(importlib.import_module(_INVOKER))["invoker_cache"] = _Invokers()
        finally:
            cl._PYOPENCL_NO_CACHE = setting
