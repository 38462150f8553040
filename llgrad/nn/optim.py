"""Optimizers. Whatever changes between steps lives in tensors, so a step can be jitted."""

import math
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
    INT64,
    DType,
    is_half,
    is_inexact,
    real_dtype,
)
from llgrad.ir.uop import UOp
from llgrad.nn.options import ParamGroup, as_rate, distinct, flag, fraction, nonnegative
from llgrad.tensor import Tensor, no_grad
from llgrad.tensor.leaf import is_leaf
from llgrad.tensor.modes import is_mode_chosen
from llgrad.tensor.spellings import spelled

__all__ = ["LAMB", "LARS", "SGD", "Adam", "AdamW", "Optimizer"]

Params = Iterable[Tensor] | Iterable[dict[str, Any]]
Options = dict[str, Any]  # those of one group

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
    `params` may also be groups, each a dict with its own options:
    `AdamW([{"params": weights}, {"params": biases, "weight_decay": 0}], lr=1e-3)`.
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
        elif kind.__module__ == __name__ and not (name.startswith("_") or hasattr(kind, name)):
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

    def _update(self, number: int, grad: Tensor, lr: Tensor, options: Options) -> None:
        param = self.params[number]
        weight = _reals(param.detach()).cast(_working_dtype(param))
        new = weight - self._change(number, weight, _like(grad, weight), _like(lr, weight), options)
        param.assign(new.view_as_complex() if param.is_complex() else new)

    def _fit_state(self) -> None:  # noqa: B027
        """Add any state that the options now need."""

    def _begin(self, updated: list[bool]) -> None:  # noqa: B027
        """Do what the parameters of one step share."""

    @abstractmethod
    def _change(
        self, number: int, weight: Tensor, grad: Tensor, lr: Tensor, options: Options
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


def _has_dampening(self: Any, /, *args: Any) -> bool:
    """PyTorch's SGD ends in `momentum, dampening, weight_decay`. Only a momentum is dampened."""
    return not isinstance(args[4], bool) if len(args) > 4 else len(args) == 4 and all(args[2:])


class SGD(Optimizer):
    """Gradient descent, with momentum and weight decay in PyTorch's form."""

    _options = {"momentum": nonnegative, "weight_decay": nonnegative, "nesterov": flag}

    @spelled(_has_dampening)
    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        if nesterov and not momentum:
            raise ValueError("nesterov needs a momentum above 0")
        self.momentum, self.weight_decay, self.nesterov = momentum, weight_decay, nesterov
        super().__init__(params, lr)

    def _fit_state(self) -> None:
        if any(group["momentum"] for group in self.param_groups):
            self._add_slot("velocity")

    def _change(
        self, number: int, weight: Tensor, grad: Tensor, lr: Tensor, options: Options
    ) -> Tensor:
        grad = _decayed(grad, weight, options["weight_decay"])
        if not options["momentum"]:
            return lr * grad
        velocity = self._slot("velocity", number, weight)
        velocity.assign(options["momentum"] * velocity + grad)
        return lr * (grad + options["momentum"] * velocity if options["nesterov"] else velocity)


class LARS(Optimizer):
    """Momentum, with each tensor's rate scaled by a trust ratio, in MLPerf's form.

    The tensors in `skip_list` get neither the ratio nor weight decay.
    """

    _options = {
        **dict.fromkeys(["momentum", "weight_decay", "eta"], nonnegative),
        "skip_list": lambda name, tensors: (*distinct(name, () if tensors is None else tensors),),
    }

    @spelled()
    def __init__(
        self,
        params: Params,
        lr: float | Tensor,
        momentum: float = 0.9,
        weight_decay: float = 1e-4,
        eta: float = 1e-3,
        skip_list: Iterable[Tensor] | None = None,
    ) -> None:
        self.momentum = momentum
        self.weight_decay = weight_decay
        self.eta = eta
        self.skip_list: Any = skip_list
        super().__init__(params, lr)
        self._add_slot("velocity")

    def _change(
        self, number: int, weight: Tensor, grad: Tensor, lr: Tensor, options: Options
    ) -> Tensor:
        if id(self.params[number]) not in map(id, options["skip_list"]):
            size, slope = _norm(weight), _norm(grad)
            trust = options["eta"] * size / (slope + options["weight_decay"] * size)
            lr = lr * ((size == 0) | (slope == 0)).where(1.0, trust)
            grad = _decayed(grad, weight, options["weight_decay"])
        velocity = self._slot("velocity", number, weight)
        return velocity.assign(options["momentum"] * velocity + lr * grad)


class _Adaptive(Optimizer):
    """Keeps running means of each gradient and of its square."""

    _options = {"b1": fraction, "b2": fraction, "eps": nonnegative, "weight_decay": nonnegative}

    def __init__(
        self,
        params: Params,
        lr: float | Tensor,
        b1: float,
        b2: float,
        eps: float,
        weight_decay: float,
    ) -> None:
        self.b1, self.b2 = b1, b2
        self.eps = eps
        self.weight_decay = weight_decay
        super().__init__(params, lr)
        # A count for each parameter, since one without a gradient doesn't step.
        self._steps = Tensor(np.zeros(len(self.params), INT64), device=self._lr.device)
        self._add_slot("m")
        self._add_slot("v")

    def _saved(self) -> dict[str, Tensor]:
        return {**super()._saved(), "steps": self._steps}

    def _begin(self, updated: list[bool]) -> None:
        steps = self._steps.to_(self.params[0].device)
        steps.assign(steps + (1 if all(updated) else Tensor(updated, device=steps.device)))

    def _direction(self, number: int, weight: Tensor, grad: Tensor, options: Options) -> Tensor:
        """Adam's update, corrected for the means' start at zero."""
        m, v = self._slot("m", number, weight), self._slot("v", number, weight)
        b1, b2, eps = options["b1"], options["b2"], options["eps"]
        m.assign(b1 * m + (1 - b1) * grad)
        v.assign(b2 * v + (1 - b2) * (grad * grad))
        first, second = (_like(self._correction(b)[number], weight) for b in (b1, b2))
        direction: Tensor = m * first / ((v * second).sqrt() + eps)
        return direction

    def _correction(self, decay: float) -> Tensor:
        """1 / (1 - decay**steps), by a formula that doesn't cancel in the first steps."""
        exponent = self._steps.cast(self._lr.dtype) * (math.log(decay) if decay else -math.inf)
        return (-1 / exponent.expm1()).contiguous()


class Adam(_Adaptive):
    """Adam. Weight decay is added to the gradient."""

    @spelled()
    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        b1: float = 0.9,
        b2: float = 0.999,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, lr, b1, b2, eps, weight_decay)

    def _change(
        self, number: int, weight: Tensor, grad: Tensor, lr: Tensor, options: Options
    ) -> Tensor:
        grad = _decayed(grad, weight, options["weight_decay"])
        return lr * self._direction(number, weight, grad, options)


class AdamW(_Adaptive):
    """Adam, with weight decay applied to the weights directly."""

    @spelled()
    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        b1: float = 0.9,
        b2: float = 0.999,
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__(params, lr, b1, b2, eps, weight_decay)

    def _change(
        self, number: int, weight: Tensor, grad: Tensor, lr: Tensor, options: Options
    ) -> Tensor:
        direction = self._direction(number, weight, grad, options)
        return lr * _decayed(direction, weight, options["weight_decay"])


class LAMB(_Adaptive):
    """AdamW's update, scaled to the norm of each tensor."""

    @spelled()
    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        b1: float = 0.9,
        b2: float = 0.999,
        eps: float = 1e-6,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, lr, b1, b2, eps, weight_decay)

    def _change(
        self, number: int, weight: Tensor, grad: Tensor, lr: Tensor, options: Options
    ) -> Tensor:
        direction = self._direction(number, weight, grad, options)
        update = _decayed(direction, weight, options["weight_decay"])
        size, length = _norm(weight), _norm(update)
        return lr * ((size == 0) | (length == 0)).where(1.0, size / length) * update


def _groups(params: Params) -> list[dict[str, Any]]:
    """Each has the tensors to train as "params", and any options of its own."""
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
    markers = [param._cell.value.arg for param in params if is_leaf(param._cell)]
    lacking = [marker for marker in markers if marker.lacks_mode]
    # A replayed backward pass leaves the markers alone, so choosing a mode must answer a report.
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


def _like(value: Tensor, model: Tensor) -> Tensor:
    return value.cast(model.dtype).to(model.device)


def _decayed(direction: Tensor, weight: Tensor, weight_decay: float) -> Tensor:
    return direction + weight_decay * weight if weight_decay else direction


def _norm(x: Tensor) -> Tensor:
    return (x * x).sum().sqrt()
