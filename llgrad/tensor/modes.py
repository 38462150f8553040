"""Whether operations record gradients. Each thread has its own setting."""

import copy
import threading
from contextlib import ContextDecorator
from typing import Self

from llgrad.engine.signals import entered_without_signals


class _Mode(threading.local):
    records = True


mode = _Mode()


class Setting(ContextDecorator):
    """A block or a decorator. A generator won't do: after Ctrl-C, it could stay unfinished."""

    def _recreate_cm(self) -> Self:
        return copy.copy(self)


class recording(Setting):
    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._previous: tuple[bool, ...] = ()  # one for each block that it is in

    def __enter__(self) -> None:
        self._previous, mode.records = (*self._previous, mode.records), self._enabled

    @entered_without_signals
    def __exit__(self, *exception: object) -> None:
        self._previous, mode.records = self._previous[:-1], self._previous[-1]


def no_grad() -> recording:
    """Results need no gradient inside `with no_grad():`, or in a function under `@no_grad()`."""
    return recording(False)
