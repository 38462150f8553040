"""A pool of threads that run a driver's compiler while the caller lowers the next kernel."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

from llgrad import collector

# Starts a call, and gives a function that waits for its result.
Submit: TypeAlias = Callable[[Callable[[], Any]], Callable[[], Any]]


def deferred(call: Callable[[], Any]) -> Callable[[], Any]:
    """A `Submit` that uses no thread: the call is made when its result is asked for."""
    return call


@contextmanager
def builders(count: int) -> Iterator[Submit]:
    """Provide a `Submit` with up to `count` threads, none of which outlives the block."""
    if count <= 1:
        yield deferred
        return
    try:
        from concurrent.futures import ThreadPoolExecutor
    except RuntimeError:  # the interpreter is exiting
        yield deferred
        return

    def submit(call: Callable[[], Any]) -> Callable[[], Any]:
        try:
            return threads.submit(call).result
        except RuntimeError:  # it is exiting, or the system has no more threads
            return call

    threads = ThreadPoolExecutor(count, "llgrad-builder")
    with collector.paused():  # a finalizer in a thread could wait for a lock that the caller has
        try:
            yield submit
        finally:
            threads.shutdown(cancel_futures=True)
