"""An ndarray's attributes in a trace. `flags` and `flat` are objects, and so get proxies."""

from typing import Any

import numpy as np

from llgrad.frontend.stops import Break, GiveUp
from llgrad.frontend.tracer.context import Context, Proxy
from llgrad.frontend.tracer.library import ARRAY_ATTRIBUTES, lift, on_arrays

_FLAGS = "aligned c_contiguous contiguous f_contiguous fortran writeable"


class FlagsProxy(Proxy):
    """A proxy for an ndarray's `flags`."""

    kind = type(np.empty(0).flags)

    def __init__(self, array: Any) -> None:
        self.array = array

    def recipe(self) -> tuple[Any, ...]:
        return getattr, self.array, "flags"


class FlatProxy(Proxy):
    """A proxy for an ndarray's `flat`, which supports only indexing."""

    kind = np.flatiter

    def __init__(self, array: Any) -> None:
        self.array = array

    def recipe(self) -> tuple[Any, ...]:
        return getattr, self.array, "flat"


def require_own_memory(t: Context, array: Any, name: str) -> None:
    """Give up at an attribute that shows who owns a proxy's memory, which a trace doesn't know."""
    if name in ("base", "owndata", "resize") and t.is_proxy(array):
        raise GiveUp(f"it uses the {name} of an array that it has made")


def read_flag(t: Context, flags: FlagsProxy, name: str) -> Any:
    """`flags.name`."""
    if name not in _FLAGS.split():
        require_own_memory(t, flags.array, name)
        raise Break(f"ndarray.flags.{name}")
    array = lift(t, flags.array)
    t.recorder.caller.inspected.update(t.recorder.caller.buffers)
    return on_arrays(t, lambda: getattr(array.flags, name), ())


def array_attribute(t: Context, array: Any, name: str) -> Any:
    if name == "flags":
        return FlagsProxy(array)
    if name == "flat":
        return FlatProxy(array)
    if name == "device":
        return "cpu"
    if name not in ARRAY_ATTRIBUTES:
        require_own_memory(t, array, name)
        raise Break(f"ndarray.{name}")
    return on_arrays(t, getattr, (array, name))
