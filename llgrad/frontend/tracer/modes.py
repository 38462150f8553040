"""Reads and sets llgrad's modes as one value: `no_grad`, `autocast` and `Tensor.training`."""

from typing import Any

from llgrad.tensor import Tensor
from llgrad.tensor.modes import is_mode_chosen, mode


def settings() -> tuple[bool, Any, Any]:
    """The current modes. The last is None if `Tensor.training` hasn't been chosen."""
    return mode.records, mode.halves, Tensor.training if is_mode_chosen(Tensor) else None


def set_settings(records: bool, halves: Any, training: Any) -> None:
    mode.records, mode.halves = records, halves
    if training is not None:
        Tensor.training = training
    elif is_mode_chosen(Tensor):
        del Tensor.training
