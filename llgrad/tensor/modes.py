"""Whether operations record gradients on this thread, their precision, and whether layers train."""

from contextlib import ContextDecorator
from typing import Any, Self

from llgrad.engine.signals import entered_without_signals
from llgrad.ir.ops import Op
from llgrad.ir.uop import TRACKED, UOp
from llgrad.ops.wrappers import with_gradient
from llgrad.tensor.promotion import half_name
from llgrad.transforms.mode import UNCHOSEN, mode, recording

__all__ = ["autocast", "is_mode_chosen", "mode", "needing_mode", "no_grad", "recording", "training"]


def no_grad() -> recording:
    """Results need no gradient inside `with no_grad():`, or in a function under `@no_grad()`.

    >>> with llgrad.no_grad():
    ...     print((Tensor([1.0], requires_grad=True) * 2).requires_grad)
    False
    """
    return recording(False)


class autocast(ContextDecorator):
    """Mixed precision, inside `with autocast():` or in a function under `@autocast()`.

    Products, convolutions and attention cast their floats to `dtype`, which is bfloat16 or float16,
    and losses cast theirs to float32. float64 is left alone. `device_type` limits this to "cpu", or
    to GPUs with "opencl" or "cuda". `enabled=False` turns it off for an inner block.

    >>> with llgrad.autocast():
    ...     print((Tensor.ones(2, 2) @ Tensor.ones(2, 2)).dtype)
    bfloat16
    """

    def __init__(
        self, device_type: str | None = None, dtype: Any = None, enabled: bool = True
    ) -> None:
        kind = device_type.lower() if isinstance(device_type, str) else device_type
        if kind not in (None, "cpu", "opencl", "cuda"):
            raise ValueError(
                f'device_type must be "cpu" or "opencl", not {device_type!r}: give a dtype by name'
            )
        name = half_name("bfloat16" if dtype is None else dtype) if enabled else ""
        self._kind, self._name = kind, name
        self._previous: tuple[Any, ...] = ()

    def _recreate_cm(self) -> Self:
        return type(self)(self._kind, self._name, bool(self._name))

    def __enter__(self) -> None:
        cpu, gpu = mode.halves or ("", "")
        cpu = self._name if self._kind in (None, "cpu") else cpu
        gpu = self._name if self._kind != "cpu" else gpu
        self._previous += (mode.halves,)
        mode.halves = (cpu, gpu) if cpu or gpu else None

    @entered_without_signals
    def __exit__(self, *exception: object) -> None:
        self._previous, mode.halves = self._previous[:-1], self._previous[-1]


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
    """Mark the result of dropout or batch norm in inference mode.

    If no mode was chosen, a backward pass through it records that, and the optimizer raises.
    """
    if is_mode_chosen(front) or not mode.records:
        return x
    if x.flags & TRACKED:
        return with_gradient(x, (x,), _note_lack)
    return UOp(Op.DETACH, x.dtype, (x,), UNCHOSEN)


def _note_lack(node: UOp, gradient: UOp) -> tuple[UOp]:
    mode.lacks += 1
    return (gradient,)
