"""An optimizer's options: their checks, and the groups of parameters that have their own."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from llgrad.engine.cell import this_thread
from llgrad.tensor import Tensor, no_grad


def nonnegative(name: str, value: float) -> float:
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must be finite and not negative, not {value}")
    return float(value)


def fraction(name: str, value: float) -> float:
    if isinstance(value, tuple | list):
        raise TypeError(f"{name} is one number: give PyTorch's betas as b1=..., b2=...")
    if not 0 <= value < 1:
        raise ValueError(f"{name} must be at least 0 and below 1, not {value}")
    return float(value)


def flag(name: str, value: bool) -> bool:
    return bool(value)


def distinct(name: str, tensors: Any) -> list[Tensor]:
    advice = f"{name} must be a list of Tensors, such as get_parameters(model) gives"
    if isinstance(tensors, Tensor) or not isinstance(tensors, Iterable):
        raise TypeError(f"{advice}, not a {type(tensors).__name__}")
    found = list({id(tensor): tensor for tensor in tensors}.values())
    for tensor in found:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{advice}, but it holds a {type(tensor).__name__}")
    return found


def as_rate(value: float | Tensor, model: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return value.cast(model.dtype).to(model.device)
    rate = nonnegative("lr", value)
    if this_thread.trace:  # in a trace, a number can change between calls, but an ndarray can't
        return Tensor.zeros((), dtype=model.dtype, device=model.device) + rate
    return Tensor(np.array(rate, model.dtype), device=model.device)


class ParamGroup:
    """Some of an optimizer's parameters, and their options: `group["lr"] = 0.1`."""

    def __init__(self, optimizer: Any, number: int) -> None:
        self._optimizer, self._number = optimizer, number

    def keys(self) -> list[str]:
        return ["params", "lr", *self._optimizer._options]

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __getitem__(self, name: str) -> Any:
        optimizer, number = self._optimizer, self._number
        if name == "params":
            return [optimizer.params[at] for at in self._places()]
        if name == "lr":
            return optimizer._lr[number].clone()
        self._require_option(name)
        own = optimizer._overrides[number]
        return own[name] if name in own else getattr(optimizer, name)

    def __setitem__(self, name: str, value: Any) -> None:
        optimizer = self._optimizer
        if name == "lr":
            with no_grad():
                optimizer._lr[self._number] = as_rate(value, optimizer._lr).reshape(())
            return
        self._require_option(name)
        optimizer._overrides[self._number][name] = optimizer._options[name](name, value)
        optimizer._fit_state()

    def _require_option(self, name: str) -> None:
        if name not in self._optimizer._options:
            raise KeyError(
                f"{name!r} is not one of a group's options: {', '.join(self.keys()[1:])}"
            )

    def _places(self) -> range:
        return range(*self._optimizer._bounds[self._number : self._number + 2])
