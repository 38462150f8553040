"""What llgrad assumes about reference counts, and about the layout of objects in memory.

Each assumption is tested on import. If one fails, the fast paths that need it are turned off.
"""

import ctypes
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

# A free-threaded build may turn the GIL on for a while, so this goes by the build.
HAS_GIL = "free-threading" not in sys.version

OBJECT_HEADER, BYTES_HEADER = object.__basicsize__, bytes.__basicsize__ - 1  # in bytes
UNKNOWN_COUNT = sys.maxsize  # of references: too many for anything to be overwritten

word_at = ctypes.c_size_t.from_address


def _count_if_owned(value: object) -> int:
    """Without the GIL, an object has one count for the thread that made it, and one for the rest.

    Only that thread can read both as of one moment. Its id is the object's first word.
    """
    ours = object()
    is_owned = word_at(id(value)).value == word_at(id(ours)).value
    return sys.getrefcount(value) if is_owned else UNKNOWN_COUNT


class _Holder:
    __slots__ = ("value",)

    def __init__(self) -> None:
        self.value = object()


def _counts_as_expected(count: Callable[[object], int]) -> bool:
    """Whether an attribute, an item, a variable and the argument are one reference each."""
    holder = _Holder()
    counts = [count(holder.value)]
    items = (holder.value,)
    counts.append(count(items[0]))
    [_variable] = items
    return [*counts, count(holder.value)] == [2, 3, 4]


def _tested(count: Callable[[object], int]) -> Callable[[object], int]:
    # Several times, since the interpreter specializes code that has run before.
    return count if all(_counts_as_expected(count) for _ in range(8)) else lambda _: UNKNOWN_COUNT


_count = sys.getrefcount if HAS_GIL else _count_if_owned
_COUNT_OF_ITEM = next(map(_count, [object()]))

# As `sys.getrefcount`, or else UNKNOWN_COUNT. Give it an attribute or an item: from Python 3.14,
# passing a variable only sometimes adds a reference.
getrefcount = _tested(_count)


def references(objects: list[Any]) -> list[int]:
    """How many references each object has, besides the list's."""
    return [count - _COUNT_OF_ITEM for count in map(getrefcount, objects)]


class _ArrayFields(ctypes.Structure):
    """An ndarray from the last word of Python's header, as llvm/entry.ll and owners.ll read it."""

    _fields_ = (
        ("type", ctypes.c_size_t),
        ("data", ctypes.c_size_t),
        ("ndim", ctypes.c_int),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("base", ctypes.c_size_t),
        ("dtype", ctypes.c_size_t),
        ("flags", ctypes.c_int),
        ("weak_references", ctypes.c_size_t),
        ("buffer_info", ctypes.c_size_t),
        ("handler", ctypes.c_size_t),  # null for a view
    )


def _knows_layouts() -> bool:
    start, text = OBJECT_HEADER - 8, b"layout"
    if np.ndarray.__basicsize__ < start + ctypes.sizeof(_ArrayFields):
        return False
    arrays = (whole := np.empty((2, 3))), np.empty(2), (view := whole[:, 1:])
    first, second, x = [_ArrayFields.from_address(id(array) + start) for array in arrays]
    expected = id(np.ndarray), view.ctypes.data, 2, id(whole), id(view.dtype), view.flags.num
    return (
        (x.type, x.data, x.ndim, x.base, x.dtype, x.flags) == expected
        and (*x.shape[:2], *x.strides[:2]) == view.shape + view.strides
        and first.handler == second.handler != 0 == x.handler
        and ctypes.string_at(id(text) + BYTES_HEADER, len(text)) == text
    )


KNOWS_LAYOUTS = _knows_layouts()  # of ndarray and bytes
