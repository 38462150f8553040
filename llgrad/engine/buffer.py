"""Memory on a device, and how values get in and out of it."""

import sys
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from gc import is_finalized
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llgrad.engine.device import Device
from llgrad.engine.events import observers, transfer
from llgrad.engine.memory import address_of
from llgrad.engine.native import allocator
from llgrad.engine.signals import finalizer
from llgrad.ir.dtype import DType, as_dtype
from llgrad.ir.ops import Op, Shape, Storage
from llgrad.ir.uop import UOp


class Buffer:
    """`size` elements on a device. Its block comes from the device's pool, and goes back there."""

    __slots__ = ("__weakref__", "_heir", "block", "borrowed", "device", "dtype", "size")

    def __init__(self, device: Device, dtype: DType, size: int, block: Any = None) -> None:
        self.device, self.dtype, self.size = device, dtype, size
        self.block = block
        self.borrowed = block is not None  # another library owns the memory

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def allocate(self) -> Any:
        """The block, which is taken from the pool on first use."""
        if self.block is None:
            self.block = self.device.pool.take(self.size * self.dtype.itemsize)
        return self.block

    def numpy(self) -> NDArray[Any]:
        """A flat copy of the elements."""
        if self.block is None:
            raise RuntimeError(f"{self} holds nothing: the kernel that writes it hasn't run")
        array = np.empty(self.size, self.dtype)
        with transfer("download", self.device, array.nbytes) if observers else _UNOBSERVED:
            self.device.copy_out(self.block, array)
        return array

    def on(self, device: Device) -> "Buffer":
        """This buffer if it is on `device`, and otherwise a copy there.

        A node that reads no buffer, such as an `arange`, is the same node on every device, and
        any of them may compute it first.
        """
        return self if self.device is device else upload(self.numpy(), device).buffer

    @finalizer
    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # Ctrl-C may have cut `__init__` short.
        if getattr(self, "borrowed", True) or self.block is None or is_finalizing():
            return
        if is_finalized(self):  # in a collected cycle: another finalizer may still read or keep it
            self._heir = Buffer(self.device, self.dtype, self.size)
            self._heir.block = self.block
        else:
            self.device.pool.give(self.block, self.size * self.dtype.itemsize)

    def __repr__(self) -> str:
        return f"<Buffer {self.dtype.name}[{self.size}] on {self.device.name}>"


class Watch(weakref.ref[Any]):
    """A weak reference to a buffer, whose callback also runs before the buffer is written to.

    Values never change, but their memory is reused. Whatever reuses a `Buffer` calls `note_write`.
    """

    saw_write = False


# What keeping.py has made from some watched buffers, for each executable, with the oldest first.
kept_memory: dict[int, tuple[Sequence[Watch], Sequence[Buffer]]] = {}


def note_write(buffer: Buffer) -> None:
    for reference in weakref.getweakrefs(buffer):
        if type(reference) is Watch:
            reference.saw_write = True
            reference.__callback__(reference)


class Loan:
    """The base object of an ndarray that views a node's memory.

    It holds the node for as long as NumPy holds the array, and the engine reuses no memory whose
    node is held.
    """

    __slots__ = ("__array_interface__", "__weakref__", "node")

    def __init__(self, node: UOp, writable: bool) -> None:
        self.node = node
        buffer = node.buffer
        if writable:
            note_write(buffer)
        address = address_of(buffer.device.host_view(buffer.block))
        self.__array_interface__ = {
            "version": 3,
            "shape": (buffer.nbytes,),
            "typestr": "|u1",
            "data": (address, not writable),
        }

    def elements(self) -> NDArray[Any]:
        return np.asarray(self).view(self.node.dtype)


def buffer_node(buffer: Buffer, shape: Shape, flags: int = 0) -> UOp:
    """A new tensor-stage node for a buffer's contents."""
    node = _new_node()  # unique, so it needs no place in the intern table
    node.op, node.dtype, node.src, node.arg = _BUFFER, buffer.dtype, (), Storage(shape)
    node.shape, node.ranges, node.flags, node.depth = shape, _NO_RANGES, flags, 0
    node.buffer, node.evaluated = buffer, False
    return node


_BUFFER, _new_node = Op.BUFFER, allocator(UOp)
_UNOBSERVED = nullcontext()
_NO_RANGES: frozenset[Any] = frozenset()


def upload(array: NDArray[Any], device: Device) -> UOp:
    """A node that holds a copy of an array, of any strides and byte order."""
    dtype = as_dtype(array.dtype)
    buffer = Buffer(device, dtype, array.size)
    with transfer("upload", device, buffer.nbytes) if observers else _UNOBSERVED:
        device.copy_in(buffer.allocate(), array.astype(dtype, copy=False))
    return buffer_node(buffer, array.shape)
