"""Each device's random state: a cell that every draw reads and advances."""

import os
import weakref
from collections.abc import Callable

import numpy as np

from llgrad.engine.buffer import upload
from llgrad.engine.cache import clear_caches, on_clear
from llgrad.engine.cell import Cell, this_thread
from llgrad.engine.device import Device
from llgrad.engine.locks import graph_lock
from llgrad.engine.realize import read
from llgrad.ir.dtype import UINT64
from llgrad.ir.uop import UOp
from llgrad.ops.random import advance
from llgrad.transforms.scope import example_number

_seed = int.from_bytes(os.urandom(8))
_cells: dict[Device, Cell] = {}
# The states, as numbers, of the cells that `clear_caches` has dropped.
_parked: dict[Device, list[int]] = {}


def state_cell(device: Device) -> Cell:
    with graph_lock:
        if device not in _cells:
            state = np.array(_parked.pop(device, [_seed, 0]), UINT64)
            _cells[device] = Cell(upload(state, device), device)
        return _cells[device]


def draw(device: Device, build: Callable[[UOp], UOp]) -> UOp:
    """Call `build` on the random state, and advance that.

    Under `vmap`, each example gets its own state.
    """
    with graph_lock:
        cell = state_cell(device)
        number, count = example_number() if this_thread.batch else (None, None)
        values = build(cell.value if number is None else advance(cell.value, number))
        cell.write(advance(cell.value, count))
    return values


def reseed(seed: int) -> None:
    """Restart every device's sequence. The cells stay, since jitted functions hold them."""
    global _seed
    with graph_lock:
        _seed = seed
        _parked.clear()
        for device, cell in _cells.items():
            cell.write(upload(np.array([seed, 0], UINT64), device))


def forget(device: Device) -> None:
    """Drop a device's state, so that its next draw is the first one again."""
    with graph_lock:
        _cells.pop(device, None)
        _parked.pop(device, None)


def _park() -> None:
    """Convert each state that nothing else holds to plain numbers, so that no node stays alive."""
    with graph_lock:
        pending = any(cell.value.buffer is None for cell in _cells.values())
        for device in list(_cells):
            state = read(_cells[device]).tolist()
            if (held := weakref.ref(_cells.pop(device))()) is None:
                _parked[device] = state
            else:
                _cells[device] = held
    if pending:  # computing the states has filled the caches again
        clear_caches()


on_clear(_park)
