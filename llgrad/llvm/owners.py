"""Results that own their memory as far as NumPy can tell, although it is a block of the pool.

Only such an array has no `base`, and can be resized. The native half is owners.ll.
"""

import ctypes
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from llgrad.engine.native import FAST_CALL, builtin
from llgrad.llvm import pool
from llgrad.llvm.entry import new_array_function
from llgrad.llvm.target import CPUTarget

_OWNDATA, _WRITEABLE = 0x4, 0x400  # NumPy's flags
_HANDLER = object.__basicsize__ + 9 * 8  # where an ndarray keeps its own


def owner_maker(target: CPUTarget) -> Callable[[Any, int], Any]:
    """Takes a dense ndarray that nothing else will use, and its bytes. Gives one like it."""
    if not _knows_ndarray():
        return lambda array, nbytes: array
    address = pool.native_function(
        "owners.ll",
        "as_owner",
        target,
        OBJECT_HEADER=object.__basicsize__,
        BYTES_HEADER=bytes.__basicsize__ - 1,
        OWNDATA=_OWNDATA,
        WRITEABLE=_WRITEABLE,
    )
    table = struct.pack("2Q", id(np.ndarray), new_array_function())
    return builtin(address, FAST_CALL, table)  # type: ignore[no-any-return]


def _knows_ndarray() -> bool:
    """Whether its field for a handler is where owners.ll expects it."""
    if np.ndarray.__basicsize__ < _HANDLER + 8:
        return False
    arrays = (first := np.empty(2)), np.empty(2), first[1:]
    a, b, of_view = [ctypes.c_size_t.from_address(id(x) + _HANDLER).value for x in arrays]
    return a == b != 0 == of_view
