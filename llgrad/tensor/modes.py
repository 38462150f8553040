"""Whether operations record gradients. Each thread has its own setting."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class _Mode(threading.local):
    records = True


mode = _Mode()


@contextmanager
def recording(enabled: bool) -> Iterator[None]:
    previous, mode.records = mode.records, enabled
    try:
        yield
    finally:
        mode.records = previous


@contextmanager
def no_grad() -> Iterator[None]:
    """Results need no gradient inside `with no_grad():`, or in a function under `@no_grad()`."""
    with recording(False):
        yield
