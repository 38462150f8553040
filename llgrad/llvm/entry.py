"""Python functions in native code that run a sequence. Their other half is entry.ll.

For small arrays, the Python that fills a frame would cost more than the kernels do.
"""

import ctypes
import struct
import sys
from array import array
from collections.abc import Iterable, Sequence
from enum import IntEnum
from functools import cache
from typing import Any

import numpy as np

from llgrad.cpython import BYTES_HEADER, KNOWS_LAYOUTS, OBJECT_HEADER
from llgrad.engine.device import ArraySlot, DirectCall, Runner, Signature
from llgrad.engine.native import FAST_CALL, builtin
from llgrad.llvm import pool
from llgrad.llvm.memory import ALIGNMENT
from llgrad.llvm.target import CPUTarget

# Past this many bytes of results and temporaries, malloc takes new pages, and the pool is faster.
MAX_NEW_BYTES = 1 << 17

_NEW_FROM_DESCR = 94  # its place in the table of NumPy's C API
_OWN_SCRATCH, _SHARED_SCRATCH = 2, 3  # words of the call
_ADDRESS = sys.intern("address")


class _Kind(IntEnum):
    END = 0
    RESULT = 1  # a new ndarray
    TEMPORARY = 2
    # These come from the first list,
    ARGUMENT = 3  # an ndarray
    BLOCK = 4
    # and these from the second.
    WORD = 5
    DOUBLE = 6
    FLOAT = 7


class _Table(bytes):
    """A %Table. As its function's `__self__`, it keeps alive all that it points to."""

    kept: list[Any]


class Entry:
    """A function being built. Each call takes memory for its frame, scratch and temporaries."""

    def __init__(
        self, sequence: pool.Sequence, frame: list[int], first_slot: int, is_brief: bool
    ) -> None:
        """`frame` has the words that never change, and the caller's slot 0 at `first_slot`.

        A brief sequence keeps the GIL.
        """
        header, scratch_bytes, workers = sequence.call_header()
        self._call = [*header, *frame, 0]  # the last word takes what no kernel uses
        self._first_word, self._is_brief = len(header) + first_slot, is_brief
        self._items: list[int] = []
        self._kept: list[Any] = [sequence]
        self._nbytes = 8 * len(self._call)
        self._add_temporary(_OWN_SCRATCH, scratch_bytes)
        self._add_temporary(_SHARED_SCRATCH, scratch_bytes * workers)

    def for_blocks(
        self, slots: Iterable[int], blocks: int, positions: list[int], target: CPUTarget
    ) -> Runner | None:
        """It fills these slots. `positions` has what to give when each native step fails."""
        if self._nbytes > MAX_NEW_BYTES:
            return None
        for slot in slots:
            kind, place = (_Kind.BLOCK, slot) if slot < blocks else (_Kind.WORD, slot - blocks)
            self._add(kind, self._first_word + slot, place)
        return self._function(-1, [-1, *positions], target)  # type: ignore[no-any-return]

    def for_arrays(self, signature: Signature, steps: int, target: CPUTarget) -> DirectCall | None:
        arguments, results, floats, temporaries, constants = signature
        for kind, layouts in (_Kind.ARGUMENT, arguments), (_Kind.RESULT, results):
            for place, layout in enumerate(layouts):
                self._add_array(kind, place, layout)
        for slot, place, dtype in floats:
            if dtype.itemsize < 4:
                return None
            kind = _Kind.DOUBLE if dtype.itemsize == 8 else _Kind.FLOAT
            self._add(kind, self._first_word + slot, place)
        for slot, nbytes in temporaries.items():
            self._add_temporary(self._first_word + slot, nbytes)
        if self._nbytes + sum(layout.nbytes for layout in results) > MAX_NEW_BYTES:
            return None
        self._kept.append(constants)
        return self._function(len(results), [None] * (1 + steps), target)  # type: ignore[no-any-return]

    def _address(self, words: Sequence[int]) -> int:
        self._kept.append(memory := array("Q", [word % (1 << 64) for word in (*words, 0)]))
        return memory.buffer_info()[0]

    def _add(self, kind: _Kind, word: int, place: int = 0, offset: int = 0) -> None:
        self._items += (kind, word, place, offset, 0, 0, 0, 0)

    def _add_array(self, kind: _Kind, place: int, layout: ArraySlot) -> None:
        word = len(self._call) - 1 if layout.slot is None else self._first_word + layout.slot
        self._add(kind, word, place, -layout.offset)
        self._kept.append(layout.dtype)
        shape, strides = self._address(layout.shape), self._address(layout.strides)
        self._items[-4:] = id(layout.dtype), len(layout.shape), shape, strides

    def _add_temporary(self, word: int, nbytes: int) -> None:
        start = -(-self._nbytes // ALIGNMENT) * ALIGNMENT
        self._add(_Kind.TEMPORARY, word, offset=start)
        self._nbytes = start + -(-nbytes // ALIGNMENT) * ALIGNMENT

    def _function(self, results: int, outcomes: list[Any], target: CPUTarget) -> Any:
        if not KNOWS_LAYOUTS:
            return None
        self._add(_Kind.END, 0)
        words = (
            *(self._address(self._items), self._address(self._call), 8 * len(self._call)),
            *(self._nbytes, results, not self._is_brief, self._address([*map(id, outcomes)])),
            *(id(None), id(_ADDRESS), id(np.ndarray), new_array_function()),
            pool.native_function("sequence.ll", "run_sequence", target),
        )
        table = _Table(struct.pack(f"{len(words)}q", *words))
        table.kept = [*self._kept, outcomes]
        return builtin(_code(target), FAST_CALL, table)


@cache
def new_array_function() -> int:
    unwrap = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_size_t), ctypes.py_object, ctypes.c_char_p)
    capsule = np._core._multiarray_umath._ARRAY_API  # type: ignore[attr-defined]
    numpy_api = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)
    return int(numpy_api[_NEW_FROM_DESCR])


@cache
def _code(target: CPUTarget) -> int:
    return pool.native_function(
        "entry.ll",
        "enter",
        target,
        HEADER_GAP=OBJECT_HEADER - 8,
        BYTES_HEADER=BYTES_HEADER,
        ALIGNMENT=ALIGNMENT,
        **{kind.name: kind.value for kind in _Kind},
    )
