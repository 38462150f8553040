"""Bounds the memory that pending values keep alive.

An unread result holds every buffer that it depends on, such as each batch of a running total.
Whenever a device's memory in use has grown by a step, the pending values that are much smaller than
the buffers which only they hold are computed, which frees those buffers.
"""

import weakref
from collections import Counter, defaultdict
from contextlib import suppress

from llgrad.cpython import references
from llgrad.engine.device import Device
from llgrad.engine.evaluate import evaluate
from llgrad.engine.locks import graph_lock
from llgrad.ir.graph import toposort
from llgrad.ir.index import high
from llgrad.ir.shape import numel
from llgrad.ir.uop import GRAD, UOp

__all__ = ["PINNED_BYTES", "watch"]

# The smallest step, and twice the least that is worth freeing. A larger one fuses more, and holds
# more memory.
PINNED_BYTES = 16 << 20
GROWTH_PART = 8  # a step is at least 1/GROWTH_PART of what is in use, so searches are rare
SPARE_ENTRIES = 64  # more sweeps less often, and keeps more weak references


class _Watched:
    """The pending values that cells on one device have taken."""

    def __init__(self) -> None:
        self.values: dict[int, weakref.ref[UOp]] = {}  # by id
        self.room = SPARE_ENTRIES  # with more entries, the dead ones are dropped
        self.level = 0  # bytes in use after the last search


_watched: defaultdict[Device, _Watched] = defaultdict(_Watched)


def watch(value: UOp, device: Device) -> None:
    """Note a cell's new value. There is no need while at most `PINNED_BYTES` are in use."""
    watched, in_use = _watched[device], device.pool.in_use
    if value.buffer is None and not value.flags & GRAD:  # a gradient would keep its sources anyway
        watched.values[id(value)] = weakref.ref(value)
        if len(watched.values) > watched.room:
            watched.room = 2 * len(_still_pending(watched)) + SPARE_ENTRIES
    if 2 * in_use < watched.level:
        watched.level = 2 * in_use
    elif in_use - watched.level > max(PINNED_BYTES, watched.level // GROWTH_PART):
        watched.level = in_use
        with graph_lock:
            costly = _worth_computing(watched)
        # One at a time: the results of a loop then share one schedule.
        for node in costly:
            with suppress(IndexError, MemoryError, TypeError):  # raised again if it is ever read
                evaluate([node], device)
        watched.level = device.pool.in_use


def _worth_computing(watched: _Watched) -> list[UOp]:
    """The held values whose computing would free at least twice their own size, sources first."""
    nodes = toposort(*_still_pending(watched))
    readers = Counter(id(source) for node in nodes for source in node.src)
    counts = references(nodes)
    # The bytes that a node keeps alive are shared out among its users, so none is counted twice.
    shares: dict[int, float] = {}
    costly, freed = [], 0.0
    for node, count in zip(nodes, counts):
        key, is_held = id(node), count > readers[id(node)]
        is_result = is_held and node.buffer is None and key in watched.values
        pinned = sum(shares[id(source)] for source in node.src)
        pinned += 0 if node.buffer is None else node.buffer.nbytes
        share = 0 if is_held and not is_result else pinned / (readers[key] + is_result)
        shares[key] = share
        if is_result and share > 2 * high(numel(node.shape)) * node.dtype.itemsize:
            costly.append(node)
            freed += share
    return costly if freed > PINNED_BYTES / 2 else []


def _still_pending(watched: _Watched) -> list[UOp]:
    """The watched values that are alive and not yet computed. The others are forgotten."""
    pending = []
    for key, reference in watched.values.copy().items():
        if (node := reference()) is not None and node.buffer is None:
            pending.append(node)
        elif watched.values.get(key) is reference:
            watched.values.pop(key, None)  # another thread may be sweeping too
    return pending
