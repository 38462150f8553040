"""Cells: the one mutable thing. Values never change, so a write rebinds a cell."""

import threading
import weakref

from llgrad.engine.device import Device
from llgrad.engine.evaluate import evaluate, run_checks
from llgrad.ir.ops import Op
from llgrad.ir.uop import SHARED, UNCHECKED, UOp

# A longer chain of pending operations is computed at once. A higher cap fuses more; a lower
# one bounds the memory that unread values pin.
MAX_PENDING_DEPTH = 2000


class _Thread(threading.local):
    def __init__(self) -> None:
        # Cells that this thread has written and not yet computed, by id, in order.
        self.written: dict[int, weakref.ref[Cell]] = {}


_thread = _Thread()


class Cell:
    """Holds the current value of a tensor and of all its views."""

    __slots__ = ("__weakref__", "device", "grad", "value")

    shared = False  # whether another library can see the memory

    def __init__(self, value: UOp, device: Device) -> None:
        self.value = value
        self.device = device
        self.grad: Cell | None = None
        if value.flags & SHARED or value.depth > MAX_PENDING_DEPTH:
            evaluate([self.storable()], device)

    def write(self, value: UOp) -> None:
        """Take a new value of the same shape and dtype. A bad index in it raises first."""
        if value.flags & UNCHECKED:
            run_checks(value, self.device)
        self.value = value
        if value.flags & SHARED or value.depth > MAX_PENDING_DEPTH:
            evaluate([self.storable()], self.device)
        elif value.buffer is None and id(self) not in (written := _thread.written):
            key = id(self)
            written[key] = weakref.ref(self, lambda _: _forget(key))

    def rebind(self, value: UOp) -> None:
        """Take another node for the same value: only what autograd sees has changed."""
        self.value = value

    def storable(self) -> UOp:
        """The value, as a node that can be given a buffer."""
        value = self.value
        elsewhere = value.buffer is not None and value.buffer.device is not self.device
        if value.op is Op.CONST or value.flags & SHARED or elsewhere:
            value = self.value = UOp(Op.CONTIGUOUS, value.dtype, (value,))
        return value


def _forget(key: int) -> None:
    _thread.written.pop(key, None)


def take_written(device: Device) -> list[Cell]:
    """The cells on a device that this thread has written since it last computed there."""
    written = _thread.written
    cells = [cell for ref in list(written.values()) if (cell := ref()) and cell.device is device]
    for cell in cells:
        del written[id(cell)]
    return cells
