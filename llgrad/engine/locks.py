"""The lock that keeps graphs consistent between threads, and across a fork."""

import threading

from llgrad.system import system

# Held while a graph is read or settled, while kernels are lowered, and while inputs are
# overwritten. Other kernels run without it.
graph_lock = threading.RLock()


def hold_across_fork(*inner: "threading.RLock") -> None:
    """Make a fork take `graph_lock`, and then some re-entrant locks that are taken under it."""
    for lock in (*inner, graph_lock):  # a fork takes the last one first
        system.at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )


hold_across_fork()


class _Overwrites:
    """Counts the calls that store in place, under `graph_lock`, into memory that a cell holds.

    This lets a reader skip the lock, which costs more than a small kernel. It reads `ended`, takes
    its references to buffers, and may use them if `begun` still equals that.
    """

    __slots__ = ("begun", "ended")

    def __init__(self) -> None:
        self.begun = self.ended = 0

    def wait(self) -> None:
        """Wait until no thread is storing into a buffer that the caller already holds."""
        if self.begun != self.ended:
            with graph_lock:
                pass


overwrites = _Overwrites()
