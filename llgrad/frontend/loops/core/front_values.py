"""Tensors and Arrays in a routine: each is one of its arrays or numbers, under another type."""

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from llgrad.engine.buffer import upload
from llgrad.engine.cell import Cell
from llgrad.engine.device import Device
from llgrad.frontend.loops.core.values import Mixed, NdArray, Scalar, Value
from llgrad.ir.dtype import DType
from llgrad.ir.uop import UOp
from llgrad.numpy.base import READ_ONLY, SCALAR, WRITABLE, Array, over
from llgrad.tensor import Tensor

Marks = tuple[tuple[str, Any], ...]


def marks_of(front: Any) -> Marks:
    """What a Tensor remembers of how it was made."""
    names = ("_extreme", "_frozen") if type(front) is Tensor else ()
    return tuple([(name, mark) for name in names if (mark := getattr(front, name, None))])


class Species(NamedTuple):
    """The class, device and marks of a Tensor or an Array: everything but its elements."""

    kind: type
    device: Device
    marks: Marks = ()

    def over(self, cell: Cell, view: UOp | None = None, is_writable: bool = True) -> Any:
        if self.kind is Array:
            return over(cell, view, WRITABLE if is_writable else READ_ONLY)
        tensor = Tensor._of(cell, view if view is not None and view.src else None)
        for name, mark in self.marks:
            setattr(tensor, name, mark)
        return tensor

    def copy_of(self, values: Any) -> Any:
        return self.over(Cell(upload(np.asarray(values), self.device), self.device))


@dataclass(eq=False)
class FrontArray(Value):
    """A Tensor, or an Array that is no scalar. Its `array` shares no memory with an ndarray."""

    array: NdArray
    species: Species

    @property
    def kind(self) -> type:  # type: ignore[override]
        return self.species.kind


@cache
def scalar_kind(dtype: DType, device: Device) -> type:
    """The `kind` of a Scalar that stands for an Array. Calling it makes the real one."""

    def make(_: type, number: Any) -> Array:
        return over(Cell(upload(np.array(number, dtype), device), device), None, SCALAR)

    return type("Array", (Array,), {"__slots__": (), "__new__": make, "dtype": dtype})


def is_front(value: Any) -> bool:
    """Whether a value is a Tensor or an Array, or may be one."""
    if type(value) is Mixed:
        return any(map(is_front, value.options.values()))
    return type(value) is FrontArray or (type(value) is Scalar and issubclass(value.kind, Array))


def inner(value: Any) -> Any:
    return value.array if type(value) is FrontArray else value
