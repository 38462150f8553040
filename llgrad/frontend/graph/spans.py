"""The caller's ndarrays as device buffers. Those that overlap are views of one span of memory."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from llgrad.engine.buffer import Buffer, buffer_node, upload
from llgrad.engine.cell import Cell
from llgrad.engine.device import Device
from llgrad.engine.memory import address_of
from llgrad.frontend.source import SourceWriter
from llgrad.frontend.stops import GiveUp
from llgrad.ir.dtype import DType
from llgrad.ir.ops import Shape
from llgrad.numpy.base import READ_ONLY, WRITABLE, Array, fresh
from llgrad.numpy.layout import order_by_strides, strided
from llgrad.numpy.operands import DTYPES


class Placement(NamedTuple):
    """Where an array lies in flat memory, in bytes."""

    shape: tuple[int, ...]
    offset: int
    strides: tuple[int, ...] | None  # None is row-major

    def on(self, flat: NDArray[Any], dtype: DType | None = None) -> NDArray[Any]:
        return np.ndarray(
            self.shape, flat.dtype if dtype is None else dtype, flat, self.offset, self.strides
        )


class ArrayBase:
    """The base of an ndarray over elements that `owner` keeps alive."""

    __slots__ = ("__array_interface__", "owner")

    def __init__(self, owner: Any, address: int, size: int, dtype: DType, writable: bool) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "shape": (size,),
            "typestr": dtype.str,
            "data": (address, not writable),
        }


@dataclass(slots=True, eq=False)
class Span:
    """A range of the caller's memory that holds one ndarray, or several that overlap.

    Its methods take the list of all of a call's ndarrays. In a replay, a dense span may have other
    extents than the `size` and `members` of its trace.
    """

    dtype: DType
    size: int
    members: dict[int, Placement]  # the ndarrays in it, by position in that list
    writable: list[int]  # the positions of the writable members
    is_dense: bool  # whether it is one array that has no gaps, and runs forwards
    is_aligned: bool  # if not, kernels get a copy

    def address(self, arrays: Sequence[Any]) -> int:
        place = next(iter(self.members))
        return address_of(arrays[place]) - self.members[place].offset

    def nbytes(self, arrays: Sequence[Any]) -> int:
        size: int = arrays[next(iter(self.members))].size if self.is_dense else self.size
        return size * self.dtype.itemsize

    def flat(self, arrays: Sequence[Any]) -> NDArray[Any]:
        if self.is_dense:
            (place,) = self.members
            return np.asarray(arrays[place]).ravel("K")
        owners = [arrays[place] for place in self.members]
        memory = ArrayBase(owners, self.address(arrays), self.size, self.dtype, bool(self.writable))
        return np.asarray(memory)

    def buffer(self, arrays: Sequence[Any], device: Device) -> Buffer:
        flat = self.flat(arrays)
        if device.name == Device.CPU and self.is_aligned:
            return Buffer(device, self.dtype, flat.size, device.borrow(flat))
        return upload(flat, device).buffer  # type: ignore[no-any-return]

    def proxies(self, arrays: Sequence[Any], buffer: Buffer, extents: Shape) -> dict[int, Array]:
        """An Array for each member.

        If the span is dense, its one member gets the shape `extents`.
        """
        found = {}
        cell = None if self.is_dense else Cell(buffer_node(buffer, (self.size,)), buffer.device)
        for place, (shape, offset, _) in self.members.items():
            array = arrays[place]
            if cell is None:
                order = _order(array)
                stored = extents if order is None else tuple([extents[axis] for axis in order])
                found[place] = fresh(buffer_node(buffer, stored), buffer.device, order)
            else:
                first, *strides = (x // self.dtype.itemsize for x in (offset, *array.strides))
                found[place] = strided(cell, first, shape, strides)
            found[place]._role = WRITABLE if place in self.writable else READ_ONLY
        return found

    def store(self, arrays: Sequence[Any], values: NDArray[Any]) -> None:
        """Copy new values to the members, but not to the gaps, which another thread may
        be using."""
        for place in self.writable:
            array, window = arrays[place], self.members[place]
            window = Placement(array.shape, 0, array.strides) if self.is_dense else window
            np.copyto(array, window.on(values))


def _order(array: Any) -> tuple[int, ...] | None:
    return None if array.flags.c_contiguous else order_by_strides(array.strides)


def overlapping(arrays: Sequence[Any]) -> list[list[int]]:
    """The positions of the arrays, in groups whose ranges of addresses overlap."""
    bounds = [byte_bounds(array) if array.size else (0, 0) for array in arrays]
    groups: list[list[int]] = []
    end = 0
    for place in sorted(range(len(arrays)), key=bounds.__getitem__):
        if bounds[place][0] >= end:
            groups.append([])
        groups[-1].append(place)
        end = max(end, bounds[place][1])
    return groups


def span_of(group: dict[int, Any]) -> Span:
    """The span that covers some ndarrays, which `group` has by position."""
    first, *others = group.values()
    if any(array.dtype != first.dtype for array in others):
        raise GiveUp("it writes to one of several overlapping arrays of different dtypes")
    starts, ends = zip(*[byte_bounds(x) if x.size else (0, 0) for x in group.values()])
    members = {
        at: Placement(x.shape, address_of(x) - min(starts) if x.size else 0, x.strides)
        for at, x in group.items()
    }
    if any(window.offset % first.itemsize for window in members.values()):
        raise GiveUp("it writes to one of several arrays that overlap by part of an element")
    order = order_by_strides(first.strides)
    dense = first.flags.c_contiguous or first.transpose(order or range(first.ndim)).flags["C"]
    return Span(
        DTYPES[first.dtype],
        (max(ends) - min(starts)) // first.itemsize,
        members,
        [at for at, array in group.items() if array.flags.writeable],
        dense and not others,
        first.flags.aligned,
    )


def guard_layouts(
    source: SourceWriter, names: list[str], arrays: Sequence[Any], sized: Container[int] = ()
) -> None:
    """Guard each ndarray's shape, strides and dtype.

    `sized` has the ids of those with run-time extents.
    """
    for name, array in zip(names, arrays):
        # As constants, so that a trace for another length has the same source to compile.
        shape, strides, dtype = map(source.constant, (array.shape, array.strides, array.dtype))
        differs = f"{name}.shape != {shape} or {name}.strides != {strides}"
        if id(array) in sized:
            stored = name if (order := _order(array)) is None else f"{name}.transpose({order})"
            differs = f"not {stored}.flags.c_contiguous"
        source.refuse_if(
            f"{differs} or {name}.flags.aligned is not {array.flags.aligned} "
            f"or {name}.dtype is not {dtype} and ({name}.dtype != {dtype} or {name}.dtype.metadata)"
        )


def guard_sharing(
    source: SourceWriter,
    names: list[str],
    spans: list[Span],
    written: list[Span],
    exposed: list[Span],
) -> None:
    """Guard how the ndarrays overlap, and whether they are writable.

    Overlap doesn't matter for an array that is only read.
    """
    address = source.constant(address_of)
    for span in spans:
        (first, home), *others = span.members.items()
        for place, window in others:
            distance = f"{address}({names[place]}) - {address}({names[first]})"
            source.refuse_if(f"{distance} != {window.offset - home.offset}")
        for place in span.members if span in written or span in exposed else ():
            source.refuse_if(f"{names[place]}.flags.writeable is not {place in span.writable}")
    if written and len(spans) > 1:
        check = source.constant(_clash), source.constant(spans), source.constant(set(written))
        source.refuse_if("{}({}, {}, [{}])".format(*check, ", ".join(names)))


def _clash(spans: list[Span], written: set[Span], arrays: list[Any]) -> bool:
    """Whether a span that is written overlaps another."""
    starts = {span: span.address(arrays) for span in spans if span.size}
    any_end = written_end = 0
    for span in sorted(starts, key=starts.__getitem__):
        if starts[span] < (any_end if span in written else written_end):
            return True
        end = starts[span] + span.nbytes(arrays)
        any_end = max(any_end, end)
        if span in written:
            written_end = end
    return False
