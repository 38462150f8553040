"""A Python function in native code that runs kernels on ndarrays. Its other half is entry.ll.

For small arrays, the Python that fills a frame costs more than the kernels do.
"""

import ctypes
import struct
from array import array
from collections.abc import Sequence
from enum import IntEnum
from functools import cache
from typing import Any

import numpy as np

from llgrad.engine.device import ArraySlot, DirectCall, Signature
from llgrad.llvm import pool
from llgrad.llvm.memory import ALIGNMENT
from llgrad.llvm.target import Target

MAX_WORDS = 1024  # of a call
# Past this many bytes of results and temporaries, malloc takes new pages, and the pool is faster.
MAX_NEW_BYTES = 1 << 17
# With less data than this, releasing the GIL could cost more than the kernels do.
BRIEF_BYTES = 1 << 12

_PYTHON = """PyList_New PyList_GetItem PyList_SetItem PyFloat_AsDouble Py_IncRef Py_DecRef
    PyEval_SaveThread PyEval_RestoreThread"""
FUNCTIONS = (*_PYTHON.split(), "PyArray_NewFromDescr", "run_sequence")
_NEW_FROM_DESCR = 94  # its place in the table of NumPy's C API
_METH_FASTCALL = 0x80
_OWN_SCRATCH, _SHARED_SCRATCH = 2, 3  # words of the call


class _Kind(IntEnum):
    END = 0
    ARGUMENT = 1
    RESULT = 2
    TEMPORARY = 3
    DOUBLE = 4
    FLOAT = 5


class _Table:
    """The memory that the native function reads."""

    def __init__(self, first_slot: int, spare_word: int) -> None:
        self.items: list[int] = []
        self.kept: list[Any] = []
        self.temporary_bytes = 0
        self._first_slot, self._spare_word = first_slot, spare_word

    def address(self, words: Sequence[int]) -> int:
        self.kept.append(memory := array("Q", [word % (1 << 64) for word in (*words, 0)]))
        return memory.buffer_info()[0]

    def add(self, kind: _Kind, word: int, place: int = 0, offset: int = 0) -> None:
        self.items += (kind, word, place, offset, 0, 0, 0, 0)

    def add_array(self, kind: _Kind, place: int, layout: ArraySlot) -> None:
        word = self._spare_word if layout.slot is None else self._first_slot + layout.slot
        self.add(kind, word, place, -layout.offset)
        self.kept.append(layout.dtype)
        shape, strides = self.address(layout.shape), self.address(layout.strides)
        self.items[-4:] = id(layout.dtype), len(layout.shape), shape, strides

    def add_temporary(self, word: int, nbytes: int) -> None:
        self.add(_Kind.TEMPORARY, word, offset=self.temporary_bytes)
        self.temporary_bytes += -(-nbytes // ALIGNMENT) * ALIGNMENT


def direct_call(
    sequence: pool.Sequence, frame: list[int], first_slot: int, signature: Signature, target: Target
) -> DirectCall | None:
    """`frame` has the words that never change, and the signature's slot 0 at `first_slot`."""
    header, scratch_bytes, workers = sequence.call_header()
    call, first_slot = [*header, *frame, 0], len(header) + first_slot
    table = _Table(first_slot, len(call) - 1)
    for kind, layouts in (_Kind.ARGUMENT, signature.arguments), (_Kind.RESULT, signature.results):
        for place, layout in enumerate(layouts):
            table.add_array(kind, place, layout)
    for slot, place, dtype in signature.floats:
        table.add(_Kind.DOUBLE if dtype.itemsize == 8 else _Kind.FLOAT, first_slot + slot, place)
    for slot, nbytes in signature.temporaries.items():
        table.add_temporary(first_slot + slot, nbytes)
    table.add_temporary(_OWN_SCRATCH, scratch_bytes)
    table.add_temporary(_SHARED_SCRATCH, scratch_bytes * workers)
    table.add(_Kind.END, 0)

    new_bytes = table.temporary_bytes + sum(layout.nbytes for layout in signature.results)
    narrow = any(dtype.itemsize < 4 for _, _, dtype in signature.floats)
    if new_bytes > MAX_NEW_BYTES or len(call) > MAX_WORDS or narrow:
        return None
    all_bytes = new_bytes + sum(layout.nbytes for layout in signature.arguments)
    words = (
        *(table.address(table.items), table.address(call), len(call)),
        *(len(signature.results), table.temporary_bytes, all_bytes > BRIEF_BYTES or workers > 0),
        *(id(np.ndarray), id(None), *_functions(target)),
    )
    make = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    contents = struct.pack(f"{len(words)}Q", *words)
    function = make(("PyCFunction_NewEx", ctypes.pythonapi))(_definition(target), contents, None)
    return DirectCall(function, (table, sequence))


@cache
def _functions(target: Target) -> list[int]:
    python = [ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p) for name in _PYTHON.split()]
    unwrap = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_size_t), ctypes.py_object, ctypes.c_char_p)
    capsule = np._core._multiarray_umath._ARRAY_API  # type: ignore[attr-defined]
    numpy_api = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)
    run_sequence = pool.native_function("sequence.ll", "run_sequence", target)
    return [*[pointer.value or 0 for pointer in python], numpy_api[_NEW_FROM_DESCR], run_sequence]


@cache
def _definition(target: Target) -> int:
    """The address of a PyMethodDef."""
    address = pool.native_function(
        "entry.ll",
        "call_on_arrays",
        target,
        HEADER_GAP=object.__basicsize__ - 8,
        BYTES_HEADER=bytes.__basicsize__ - 1,
        MAX_WORDS=MAX_WORDS,
        ALIGNMENT=ALIGNMENT,
        **{name: number for number, name in enumerate(FUNCTIONS)},
    )
    name = ctypes.create_string_buffer(b"call_on_arrays")
    definition = (ctypes.c_size_t * 4)(ctypes.addressof(name), address, _METH_FASTCALL, 0)
    pool.keep_for_ever((name, definition))
    return ctypes.addressof(definition)
