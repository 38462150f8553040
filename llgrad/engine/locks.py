"""What keeps graphs consistent between threads, and across a fork."""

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
    """Counts the calls that store into memory which a cell still shows, under `graph_lock`.

    A reader can do without the lock, which costs more than a small kernel does. It notes `ended`,
    takes its references to buffers, and may use them if `begun` then equals that.
    """

    __slots__ = ("begun", "ended")

    def __init__(self) -> None:
        self.begun = self.ended = 0

    def wait(self) -> None:
        """After this, no thread stores into a buffer that the caller already holds."""
        if self.begun != self.ended:
            with graph_lock:
                pass


overwrites = _Overwrites()
