"""Direct calls of a few OpenCL functions, where going through pyopencl costs too much.

Where they can't be found, as on Windows, or where they fail, callers go through pyopencl.
"""

import ctypes
from collections.abc import Callable
from contextlib import suppress
from ctypes import byref, c_char_p, c_size_t, c_void_p
from functools import cache, partial
from typing import Any


@cache
def find_entry(name: str, kind: type[ctypes.CDLL]) -> Any:
    """The function that pyopencl itself calls, which may be a preloaded library's, or None."""
    import pyopencl as cl

    for path in (None, cl._cl.__file__):
        with suppress(AttributeError, OSError, TypeError):
            return kind(path)[name]
    return None


def launcher(queue: Any, kernel: Any, everyone: int, group: int) -> Callable[[], int] | None:
    """A call that queues a kernel, and returns 0 on success. Keep the queue and kernel alive.

    pyopencl asks for an event at each launch, which costs the host and the GPU 2 µs each.
    """
    if (enqueue := find_entry("clEnqueueNDRangeKernel", ctypes.PyDLL)) is None:
        return None
    handles = c_void_p(queue.int_ptr), c_void_p(kernel.int_ptr)
    sizes = byref(c_size_t(everyone)), byref(c_size_t(group))
    return partial(enqueue, *handles, 1, None, *sizes, 0, None, None)


def word_setter(kernel: Any) -> Callable[[int, bytes], None]:
    """A fast `set_arg` for bytes. The usual one spends 10 µs trying them as other types."""
    return getattr(kernel, "_set_arg_buf", kernel.set_arg)  # type: ignore[no-any-return]


def from_binary(context: Any, binary: bytes) -> Any:
    """A `pyopencl.Program` from a binary, made without the GIL where that is possible.

    NVIDIA's driver assembles PTX in this call, and pyopencl would hold the GIL meanwhile.
    """
    import pyopencl as cl

    if (create := find_entry("clCreateProgramWithBinary", ctypes.CDLL)) is not None:
        create.restype, device = c_void_p, byref(c_void_p(context.devices[0].int_ptr))
        code = byref(c_size_t(len(binary))), byref(c_char_p(binary))
        if handle := create(c_void_p(context.int_ptr), 1, device, *code, None, None):
            return cl.Program.from_int_ptr(handle, retain=False)
    return cl.Program(context, context.devices, [binary])
