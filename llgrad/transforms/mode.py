"""Whether operations record gradients on this thread."""

import threading
from contextlib import ContextDecorator
from typing import Self

from llgrad.engine.signals import entered_without_signals
from llgrad.ir.ops import MOVEMENT, Op
from llgrad.ir.uop import UOp

UNCHOSEN = "unchosen"  # the `arg` of a DETACH around a layer that ran before `training` was set


class _Mode(threading.local):
    records = True
    # Inside `autocast`: the dtype of products on the CPU and on other devices, by name, or "".
    halves: tuple[str, str] | None = None
    lacks = 0  # backward passes through a layer that ran before `training` was set


mode = _Mode()


class recording(ContextDecorator):
    """Turn the recording of gradients on or off, in a block or a decorated function.

    This is a class and not a generator, which could stay unfinished after Ctrl-C.
    """

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._previous: tuple[bool, ...] = ()  # one for each block that it is in

    def _recreate_cm(self) -> Self:  # for each call of a decorated function, on any thread
        return type(self)(self._enabled)

    def __enter__(self) -> None:
        self._previous, mode.records = (*self._previous, mode.records), self._enabled

    @entered_without_signals
    def __exit__(self, *exception: object) -> None:
        self._previous, mode.records = self._previous[:-1], self._previous[-1]


def note_factor(x: UOp) -> None:
    """Count a gradient's factor `x` if it came from a layer that ran before `training` was set.

    A weight's gradient depends on dropout even where only the layer's input has it.
    """
    while (src := x.src) and (x.op in MOVEMENT or x.op is Op.CAST):
        x = src[0]
    mode.lacks += x.arg is UNCHOSEN
