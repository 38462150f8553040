"""Wraps native code as Python built-ins, whose calls are ten times faster than by ctypes."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")

# CPython's conventions: `f(self, NULL)`, and `f(self, arguments, count)`.
NO_ARGUMENTS, FAST_CALL = 0x4, 0x80

_new_function = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


def builtin(address: int, convention: int, self: object) -> Any:
    """A built-in method of `self` that runs the code at `address`, which must stay loaded."""
    return _new_function(_definition(address, convention), self, None)


def allocator(kind: type[T]) -> Callable[[], T]:
    """As `partial(object.__new__, kind)`, in half the time."""
    address = ctypes.cast(ctypes.pythonapi.PyType_GenericAlloc, ctypes.c_void_p).value or 0
    return builtin(address, NO_ARGUMENTS, kind)  # type: ignore[no-any-return]


def keep_for_ever(value: object) -> None:
    """Leak a reference to an object that native code may use even after Python has exited."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


@cache
def _definition(address: int, convention: int) -> int:
    """The address of a PyMethodDef."""
    name = ctypes.create_string_buffer(b"native")
    definition = (ctypes.c_size_t * 4)(ctypes.addressof(name), address, convention, 0)
    keep_for_ever((name, definition))
    return ctypes.addressof(definition)
