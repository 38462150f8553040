"""The reads of shared memory that a backward pass may repeat, and so must outlast a write."""

import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llgrad.engine.buffer import Buffer, upload
from llgrad.engine.locks import graph_lock
from llgrad.engine.signals import guard_removals
from llgrad.ir.graph import toposort
from llgrad.ir.uop import SHARED, UOp

_readers = guard_removals(weakref.WeakKeyDictionary[Buffer, weakref.WeakSet[UOp]]())


def note_readers(value: UOp) -> None:
    """A value that needs a gradient is about to be computed from shared memory."""
    with graph_lock:
        for node in toposort(value, sources=lambda x: [y for y in x.src if y.flags & SHARED]):
            if node.buffer is not None and node.buffer.borrowed:
                if node.buffer not in _readers:
                    _readers[node.buffer] = guard_removals(weakref.WeakSet())
                _readers[node.buffer].add(node)


def preserve_for_readers(array: NDArray[Any]) -> None:
    """An array is about to be written. Give a copy to each history that has read its memory."""
    with graph_lock:
        for buffer, nodes in list(_readers.items()):
            if nodes and np.may_share_memory(array, buffer.device.host_view(buffer.block)):
                copy = upload(buffer.numpy(), buffer.device).buffer
                for node in list(nodes):
                    node.buffer = copy
                nodes.clear()
