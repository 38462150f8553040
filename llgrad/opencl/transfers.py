"""Copies between the host and a device.

A GPU with its own memory reads pinned pages several times as fast as one thread can fill them. So a
large copy passes through a pinned piece for each of several threads.
"""

import threading
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llgrad.engine.builders import builders
from llgrad.engine.signals import Uninterrupted

PIECE_BYTES = 4 << 20  # smaller ones wait more often for the driver, and pin less memory
LEAST_PIECES = 2  # for each thread, which takes time to start


class Transfers:
    """Copies large arrays through pinned buffers, in several threads. Callers hold the queue."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._pieces: list[NDArray[np.uint8]] = []
        self._turn = threading.Lock()  # one thread at a time is in the driver

    def copy(self, queue: Any, memory: Any, host: NDArray[np.uint8], is_upload: bool) -> None:
        """Copy `len(host)` bytes to or from a `pyopencl.Buffer`."""
        import pyopencl as cl

        count = min(self.threads, len(host) // (LEAST_PIECES * PIECE_BYTES))
        if count < 2 or not self._pin(queue, count):
            cl.enqueue_copy(queue, *((memory, host) if is_upload else (host, memory)))
            return

        def move(number: int) -> None:
            share = -(-len(host) // (count * PIECE_BYTES)) * PIECE_BYTES
            for start in range(number * share, min((number + 1) * share, len(host)), PIECE_BYTES):
                part = host[start : start + PIECE_BYTES]
                piece = self._pieces[number][: len(part)]
                if is_upload:
                    piece[:] = part
                    with self._turn:
                        cl.enqueue_copy(queue, memory, piece, dst_offset=start)
                else:
                    with self._turn:
                        cl.enqueue_copy(queue, piece, memory, src_offset=start)
                    part[:] = piece

        with Uninterrupted(), builders(count) as submit:  # a signal's handler may copy too
            for result in [submit(partial(move, number)) for number in range(count)]:
                result()

    def _pin(self, queue: Any, count: int) -> bool:
        """Allocate pinned pieces until there are `count`. Returns False if the driver refuses."""
        import pyopencl as cl

        access = cl.map_flags.READ | cl.map_flags.WRITE
        try:
            while len(self._pieces) < count:
                pinned = cl.Buffer(queue.context, cl.mem_flags.ALLOC_HOST_PTR, PIECE_BYTES)
                piece, _ = cl.enqueue_map_buffer(queue, pinned, access, 0, PIECE_BYTES, np.uint8)
                self._pieces.append(piece)
        except cl.Error:
            return False
        return True
