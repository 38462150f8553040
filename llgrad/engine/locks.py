"""The lock that keeps graphs consistent between threads, and across a fork."""

import threading

from llgrad.system import system

# Held while a graph is read or settled, while kernels are lowered, and while inputs are
# overwritten. Other kernels run without it.
graph_lock = threading.RLock()


_inner: list["threading.RLock"] = []
_held: list["threading.RLock"] = []  # by the thread that is forking


def hold_across_fork(lock: "threading.RLock") -> None:
    """Make a fork take a re-entrant lock, after `graph_lock`. A fork may be waiting already."""
    _inner.append(lock)


def _take_inner() -> None:
    for lock in _inner:
        lock.acquire()
        _held.append(lock)


def _release_inner() -> None:
    while _held:
        _held.pop().release()


# A fork calls the last `before` first.
for _take, _release in ((_take_inner, _release_inner), (graph_lock.acquire, graph_lock.release)):
    system.at_fork(before=_take, after_in_parent=_release, after_in_child=_release)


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
