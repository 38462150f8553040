"""The engine's entry points for the fronts: compute cells, and read them."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llgrad.engine.buffer import Loan
from llgrad.engine.cell import Cell, require_value, take_written, this_thread
from llgrad.engine.device import Device
from llgrad.engine.evaluate import evaluate
from llgrad.engine.items import ScheduleItem, schedule_items
from llgrad.engine.locks import overwrites
from llgrad.engine.shared import SharedCell
from llgrad.ir.ops import Op
from llgrad.ir.uop import UOp, number_of


def realize(*cells: Cell) -> None:
    """Compute some cells, and with them any pending writes.

    A write that nobody reads, such as to a running statistic, would otherwise keep alive
    everything that it was computed from. Under a trace, this only keeps the values from being
    fused into what reads them.
    """
    if this_thread.trace:
        for cell in cells:
            cell.rebind(_stored(cell.value))
        return
    for device, group in _by_device(cells).items():
        if any(cell.storable().buffer is None for cell in group):
            evaluate([cell.storable() for cell in (*group, *take_written(device))], device)


def _stored(value: UOp) -> UOp:
    if value.buffer is not None or value.op is Op.CONTIGUOUS:
        return value
    if value.op is Op.LEAF:
        return value.replace((_stored(value.src[0]),))
    return UOp(Op.CONTIGUOUS, value.dtype, (value,))


def schedule(*cells: Cell) -> list[ScheduleItem]:
    """The kernels that `realize` would run for these cells alone."""
    if this_thread.trace:
        raise RuntimeError("a tensor has no schedule of its own inside a jitted function")
    for cell in cells:
        require_value(cell.value)
    return [
        item
        for device, group in _by_device(cells).items()
        for item in schedule_items([cell.storable() for cell in group], device)
    ]


def _by_device(cells: Iterable[Cell]) -> dict[Device, list[Cell]]:
    groups: dict[Device, list[Cell]] = {}
    for cell in cells:
        groups.setdefault(cell.device, []).append(cell)
    return groups


def read(cell: Cell) -> NDArray[Any]:
    """A copy of a cell's value."""
    require_value(cell.value)
    if (number := number_of(cell.value)) is not None:
        return np.array(number, cell.value.dtype)
    if trace := this_thread.trace:
        trace.require_known(cell.value)
    realize(cell)
    node = cell.storable()
    if node.buffer is None:  # this is a trace, or another thread has written the cell meanwhile
        evaluate([node], cell.device)
    overwrites.wait()
    array: NDArray[Any] = node.buffer.numpy().reshape(node.shape)
    return array


def peek(node: UOp) -> NDArray[Any] | None:
    """A read-only view of a node's value, if that is in the host's memory and not traced."""
    while (src := node.src) and node.buffer is None and node.op in (Op.LEAF, Op.DETACH):
        node = src[0]
    buffer = node.buffer
    if buffer is None or buffer.block is None or this_thread.trace:
        return None
    if buffer.device.host_view(buffer.block) is None:
        return None
    overwrites.wait()
    return Loan(node, False).elements().reshape(node.shape)  # type: ignore[arg-type]


def share(array: NDArray[Any]) -> Cell:
    """A cell over the memory of an aligned array in row-major order."""
    return SharedCell(array)
