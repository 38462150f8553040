"""Results that own their memory as far as NumPy can tell, although it is a block of the pool.

Only such an array has no `base`, and can be resized. The native half is owners.ll.
"""

import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from llgrad.cpython import BYTES_HEADER, KNOWS_LAYOUTS, OBJECT_HEADER
from llgrad.engine.native import FAST_CALL, builtin
from llgrad.llvm import pool
from llgrad.llvm.entry import new_array_function
from llgrad.llvm.target import CPUTarget

_OWNDATA, _WRITEABLE = 0x4, 0x400  # NumPy's flags


def owner_maker(target: CPUTarget) -> Callable[[Any, int], Any]:
    """Takes a dense ndarray that nothing else will use, and its bytes. Gives one like it."""
    if not KNOWS_LAYOUTS:
        return lambda array, nbytes: array
    address = pool.native_function(
        "owners.ll",
        "as_owner",
        target,
        OBJECT_HEADER=OBJECT_HEADER,
        BYTES_HEADER=BYTES_HEADER,
        OWNDATA=_OWNDATA,
        WRITEABLE=_WRITEABLE,
    )
    table = struct.pack("2Q", id(np.ndarray), new_array_function())
    return builtin(address, FAST_CALL, table)  # type: ignore[no-any-return]
