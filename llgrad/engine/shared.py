"""Cells over memory that another library can see. Their reads and writes happen at once."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from llgrad.engine.buffer import Buffer, buffer_node
from llgrad.engine.cell import Cell, this_thread, traced_by
from llgrad.engine.device import Device
from llgrad.engine.evaluate import evaluate
from llgrad.ir.dtype import as_dtype
from llgrad.ir.ops import Op
from llgrad.ir.uop import GRAD, SHARED, UOp


class SharedCell(Cell):
    __slots__ = ()

    shared = True

    def __init__(self, array: NDArray[Any]) -> None:
        self.device = Device[Device.CPU]
        if this_thread.trace:  # no trace owns this cell, since the memory outlives it
            with traced_by(None):
                self.grad = None
        else:
            self.grad = None
        self._array = array
        block = self.device.borrow(array)
        self._buffer = Buffer(self.device, as_dtype(array.dtype), array.size, block)
        self._leaf: object = None

    @property
    def value(self) -> UOp:  # type: ignore[override]
        if trace := this_thread.trace:
            return trace.load(self, "value")  # type: ignore[no-any-return]
        # A new node for each read, since the contents may have changed.
        node = buffer_node(self._buffer, self._array.shape, SHARED)
        return node if self._leaf is None else UOp(Op.LEAF, node.dtype, (node,), self._leaf)

    def write(self, value: UOp) -> None:
        if not self.writable:
            raise ValueError("can't write to a tensor that shares a read-only array")
        if batch := this_thread.batch:
            batch.note_write(self, value)
        self.rebind(value)
        if this_thread.trace:
            return
        while value.op in (Op.LEAF, Op.DETACH) and value.src:
            value = value.src[0]
        if (
            value.op is Op.UPDATE
            and value.arg.combine is None
            and value.src[0].buffer is self._buffer
        ):
            positions, values = self._compute(*value.src[1:])
            self._array.reshape(-1)[positions] = values
        else:
            (values,) = self._compute(value)
            self._array[...] = values

    def rebind(self, value: UOp) -> None:
        if value.flags & GRAD and value.op is not Op.LEAF:
            raise RuntimeError(
                "a tensor that shares memory can't take a value that needs a gradient"
            )
        if trace := this_thread.trace:
            trace.store(self, "value", value)
        else:
            self._leaf = value.arg if value.op is Op.LEAF else None

    @property
    def writable(self) -> bool:
        return bool(self._array.flags.writeable)

    def overlaps(self, other: Cell) -> bool:
        return isinstance(other, SharedCell) and np.may_share_memory(self._array, other._array)

    def storable(self) -> UOp:
        return buffer_node(self._buffer, self._array.shape, SHARED)

    def _compute(self, *values: UOp) -> list[NDArray[Any]]:
        nodes = [UOp(Op.CONTIGUOUS, value.dtype, (value,)) for value in values]
        evaluate(nodes, self.device)
        return [node.buffer.numpy().reshape(node.shape) for node in nodes]
