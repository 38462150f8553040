"""The base class of the optimizers: parameter groups, the learning rate, state, and the step."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import Any, ClassVar

import numpy as np

from llgrad.engine.cell import Cell, call_back
from llgrad.engine.locks import graph_lock
from llgrad.engine.signals import Uninterrupted
from llgrad.ir.dtype import (
    FLOAT32,
    FLOAT64,
    DType,
    is_half,
    is_inexact,
    real_dtype,
)
from llgrad.ir.uop import UOp
from llgrad.nn.options import ParamGroup, as_rate, distinct
from llgrad.tensor import Tensor, no_grad
from llgrad.tensor.leaf import is_leaf
from llgrad.tensor.modes import is_mode_chosen

Params = Iterable[Tensor] | Iterable[dict[str, Any]]
GroupOptions = dict[str, Any]  # those of one group

_NOT_A_LEAF = (
    "a parameter was computed from a tensor that requires a gradient, so it will get none of its "
    "own, and won't be trained: make it with requires_grad=True last, or detach it"
)
_LACKS_MODE = (
    "these gradients came through dropout or batch norm, which are in inference mode by default. "
    "Run the forward pass inside `with Tensor.train():` to train them, or inside "
    "`with Tensor.train(False):` to keep them as they are. Setting `Tensor.training` does the same"
)


class Statistic(Tensor):
    """Part of a model's state that optimizers leave alone, such as a running mean."""


class _Rate(Cell):
    """A copy of a learning rate. A write to the copy sets the rate too."""

    __slots__ = ()

    def write(self, value: UOp) -> None:
        super().write(value)
        call_back(setattr, self._owner, "lr", Tensor._of(self))


class Optimizer(ABC):
    """Updates parameters from their gradients. One that has no gradient is left alone.

    Each argument of the constructor after `params` is an attribute, which can be set at any time.
    `params` may also be groups, each a dict with its own options.

    >>> layer = nn.Linear(4, 2)
    >>> groups = [{"params": [layer.weight]}, {"params": [layer.bias], "weight_decay": 0}]
    >>> optimizer = nn.optim.AdamW(groups, lr=1e-3)
    >>> optimizer.zero_grad()
    >>> loss = layer(Tensor.ones(4)).sum().backward()
    >>> optimizer.step()
    """

    params: list[Tensor]
    # What checks and converts each option that isn't a property.
    _options: ClassVar[dict[str, Callable[[str, Any], Any]]] = {}

    def __init__(self, params: Params, lr: float | Tensor) -> None:
        groups = _groups(params)
        super().__setattr__("params", [param for group in groups for param in group["params"]])
        self._bounds = (0, *accumulate([len(group["params"]) for group in groups]))
        self._overrides: list[dict[str, Any]] = [{} for _ in groups]
        self._initial_lr: Tensor | None = None  # the rates before the first schedule
        if not self.params:
            raise ValueError("an optimizer needs at least one floating-point tensor to train")
        wide = any(real_dtype(param.dtype) == FLOAT64 for param in self.params)
        self._lr = Tensor(
            np.zeros(len(groups), FLOAT64 if wide else FLOAT32), device=self.params[0].device
        )
        self.lr = lr
        self._slots: dict[str, list[Tensor]] = {}  # by name, a tensor for each parameter
        for group, given in zip(self.param_groups, groups):
            for name, value in given.items():
                if name != "params":
                    group[name] = value
        self._fit_state()
        for param in self.params:
            if not param._is_frozen:
                param.requires_grad = True
        if any(p.requires_grad and (p._view or not is_leaf(p._cell)) for p in self.params):
            warnings.warn(_NOT_A_LEAF, stacklevel=2)

    def __setattr__(self, name: str, value: Any) -> None:
        kind = type(self)
        if name in self._options:
            value = self._options[name](name, value)
        elif kind.__module__ == "llgrad.nn.optim" and not (
            name.startswith("_") or hasattr(kind, name)
        ):
            options = ", ".join(["lr", *self._options])
            raise AttributeError(f"can't set {name}: the options of {kind.__name__} are {options}")
        super().__setattr__(name, value)
        if name in self._options and hasattr(self, "_slots"):
            for own in self._overrides:
                own.pop(name, None)
            self._fit_state()

    @property
    def param_groups(self) -> list[ParamGroup]:
        """The groups. An option that is set on the optimizer itself is set for all of them."""
        return [ParamGroup(self, number) for number in range(len(self._overrides))]

    @property
    def lr(self) -> Tensor:
        """Each group's learning rate as it is now. A later change leaves this tensor alone.

        `optimizer.lr = 0.1` and `optimizer.lr.assign(tensor)` change it, and compile nothing.
        """
        cell = _Rate(self._lr.uop, self._lr._cell.device)
        cell._owner = self
        return Tensor._of(cell)

    @lr.setter
    def lr(self, value: float | Tensor) -> None:
        with no_grad():
            self._lr.assign(as_rate(value, self._lr).reshape(-1))

    def zero_grad(self) -> None:
        """Drop every parameter's gradient."""
        for param in self.params:
            param.grad = None

    def step(self) -> None:
        """Update the parameters and the optimizer's state."""
        Tensor.realize(*self.schedule_step())

    def schedule_step(self) -> list[Tensor]:
        """Assign the update, but run nothing. Gives the parameters and the state, to realize."""
        grads = [param.grad for param in self.params]
        _require_mode([param for param, grad in zip(self.params, grads) if grad is not None])
        with graph_lock, Uninterrupted(), no_grad():
            if any(grad is not None for grad in grads):
                self._begin([grad is not None for grad in grads])
            rates = self._lr.to_(self.params[0].device)
            for group in self.param_groups:
                lr = rates[group._number].contiguous()
                options = {name: group[name] for name in self._options}
                for number in group._places():
                    if (grad := grads[number]) is not None:
                        self._update(number, _reals(grad), lr, options)
        return [*self.params, *self._saved().values()]

    def _update(self, number: int, grad: Tensor, lr: Tensor, options: GroupOptions) -> None:
        param = self.params[number]
        weight = _reals(param.detach()).cast(_working_dtype(param))
        new = weight - self._change(
            number, weight, cast_like(grad, weight), cast_like(lr, weight), options
        )
        param.assign(new.view_as_complex() if param.is_complex() else new)

    def _fit_state(self) -> None:  # noqa: B027
        """Add any state that the options now need."""

    def _begin(self, updated: list[bool]) -> None:  # noqa: B027
        """Do the work that a step's parameters share. `updated` says which have a gradient."""

    @abstractmethod
    def _change(
        self, number: int, weight: Tensor, grad: Tensor, lr: Tensor, options: GroupOptions
    ) -> Tensor:
        """Advance the state of parameter `number`, and give what to subtract from it."""

    def _add_slot(self, name: str) -> None:
        if name not in self._slots:
            self._slots[name] = [
                Tensor(np.zeros(_reals(param).shape, _working_dtype(param)), device=param.device)
                for param in self.params
            ]

    def _slot(self, name: str, number: int, weight: Tensor) -> Tensor:
        """A parameter's state, which follows it to another device."""
        return self._slots[name][number].to_(weight.device)

    def _saved(self) -> dict[str, Tensor]:
        """The state, under the keys that it has in a file."""
        saved = {"lr": self._lr}
        for name, slots in self._slots.items():
            saved |= {f"{name}.{number}": slot for number, slot in enumerate(slots)}
        return saved


def _groups(params: Params) -> list[dict[str, Any]]:
    """The parameter groups, each a dict of its trainable "params" and its own options."""
    given: Any = (
        params if isinstance(params, Tensor) or not isinstance(params, Iterable) else [*params]
    )
    is_grouped = isinstance(given, list) and given and all(isinstance(x, dict) for x in given)
    groups = [dict(group) for group in given] if is_grouped else [{"params": given}]
    for group in groups:
        tensors = group.get("params")
        tensors = [tensors] if is_grouped and isinstance(tensors, Tensor) else tensors
        group["params"] = [*filter(_is_trainable, distinct("params", tensors))]
    every = [id(param) for group in groups for param in group["params"]]
    if len(set(every)) < len(every):
        raise ValueError("a parameter is in more than one group")
    return groups


def _is_trainable(param: Tensor) -> bool:
    return is_inexact(param.dtype) and not isinstance(param, Statistic)


def _require_mode(params: list[Tensor]) -> None:
    """Raise if a gradient came through dropout or batch norm, and no mode was chosen."""
    markers = [param._cell.value.arg for param in params if is_leaf(param._cell)]
    lacking = [marker for marker in markers if marker.lacks_mode]
    # A replayed backward pass doesn't reset the markers. So once the error has been raised,
    # choosing a mode is enough to clear it.
    if lacking and not (is_mode_chosen(Tensor) and all(x.is_reported for x in lacking)):
        for marker in lacking:
            marker.is_reported = True
        raise RuntimeError(_LACKS_MODE)


def _working_dtype(param: Tensor) -> DType:
    # In 16 bits, eps and most squared gradients would round to zero.
    return FLOAT32 if is_half(param.dtype) else real_dtype(param.dtype)


def _reals(x: Tensor) -> Tensor:
    """As in PyTorch, a complex number is trained as two real ones."""
    return x.view_as_real() if x.is_complex() else x


def cast_like(value: Tensor, model: Tensor) -> Tensor:
    return value.cast(model.dtype).to(model.device)
