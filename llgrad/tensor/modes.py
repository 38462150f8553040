"""Whether operations record gradients on this thread, and whether layers train."""

from contextlib import ContextDecorator
from typing import Any, Self

from llgrad.engine.signals import entered_without_signals
from llgrad.ir.ops import Op
from llgrad.ir.uop import TRACKED, UOp
from llgrad.ops.wrappers import with_gradient
from llgrad.transforms.mode import UNCHOSEN, mode, recording

__all__ = ["is_mode_chosen", "mode", "needing_mode", "no_grad", "recording", "training"]


def no_grad() -> recording:
    """Results need no gradient inside `with no_grad():`, or in a function under `@no_grad()`."""
    return recording(False)


def is_mode_chosen(front: type) -> bool:
    """Whether the program has set `training` on the class. Until then, it inherits False."""
    return "training" in front.__dict__


class training(ContextDecorator):
    """Sets `training` on a class, as `recording` sets whether gradients are recorded."""

    def __init__(self, front: Any, enabled: bool) -> None:
        self._front, self._enabled = front, enabled
        self._previous: tuple[object, ...] = ()

    def _recreate_cm(self) -> Self:
        return type(self)(self._front, self._enabled)

    def __enter__(self) -> None:
        self._previous += (self._front.training if is_mode_chosen(self._front) else UNCHOSEN,)
        self._front.training = self._enabled

    @entered_without_signals
    def __exit__(self, *exception: object) -> None:
        self._previous, self._front.training = self._previous[:-1], self._previous[-1]
        if self._front.training is UNCHOSEN:
            del self._front.training


def needing_mode(front: type, x: UOp) -> UOp:
    """The result of dropout or batch norm, outside training. A backward pass notes a default."""
    if is_mode_chosen(front) or not mode.records:
        return x
    if x.flags & TRACKED:
        return with_gradient(x, (x,), _note_lack)
    return UOp(Op.DETACH, x.dtype, (x,), UNCHOSEN)


def _note_lack(node: UOp, gradient: UOp) -> tuple[UOp]:
    mode.lacks += 1
    return (gradient,)
