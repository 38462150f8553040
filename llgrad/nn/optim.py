"""Optimizers. Whatever changes between steps lives in tensors, so a step can be jitted."""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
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
from llgrad.tensor import Tensor, no_grad
from llgrad.tensor.leaf import is_leaf
from llgrad.tensor.modes import is_mode_chosen
from llgrad.tensor.spellings import spelled

__all__ = ["LAMB", "LARS", "SGD", "Adam", "AdamW", "Optimizer"]

_NOT_A_LEAF = (
    "a parameter was computed from a tensor that requires a gradient, so it will get none of its "
    "own, and won't be trained: make it with requires_grad=True last, or detach it"
)
_LACKS_MODE = (
    "these gradients came through dropout or batch norm, which are in inference mode by default. "
    "Run the forward pass inside `with Tensor.train():` to train them, or inside "
    "`with Tensor.train(False):` to keep them as they are. Setting `Tensor.training` does the same"
)


def _nonnegative(name: str, value: float) -> float:
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must be finite and not negative, not {value}")
    return float(value)


def _fraction(name: str, value: float) -> float:
    if isinstance(value, tuple | list):
        raise TypeError(f"{name} is one number: give PyTorch's betas as b1=..., b2=...")
    if not 0 <= value < 1:
        raise ValueError(f"{name} must be at least 0 and below 1, not {value}")
    return float(value)


def _flag(name: str, value: bool) -> bool:
    return bool(value)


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
    """

    params: list[Tensor]
    # What checks and converts each option that isn't a property.
    _options: ClassVar[dict[str, Callable[[str, Any], Any]]] = {}

    def __init__(self, params: Iterable[Tensor], lr: float | Tensor) -> None:
        trained = [param for param in _distinct("params", params) if _is_trainable(param)]
        super().__setattr__("params", trained)
        if not self.params:
            raise ValueError("an optimizer needs at least one floating-point tensor to train")
        wide = any(real_dtype(param.dtype) == FLOAT64 for param in self.params)
        self._lr = Tensor(np.zeros(1, FLOAT64 if wide else FLOAT32), device=self.params[0].device)
        self.lr = lr
        self._slots: dict[str, list[Tensor]] = {}  # by name, a tensor for each parameter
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

    @property
    def lr(self) -> Tensor:
        """The learning rate as it is now, of shape (1,). A later change leaves this tensor alone.

        `optimizer.lr = 0.1` and `optimizer.lr.assign(tensor)` change it, and compile nothing.
        """
        cell = _Rate(self._lr.uop, self._lr._cell.device)
        cell._owner = self
        return Tensor._of(cell)

    @lr.setter
    def lr(self, value: float | Tensor) -> None:
        lr = self._lr
        if not isinstance(value, Tensor):
            value = Tensor(np.array(_nonnegative("lr", value), lr.dtype), device=lr.device)
        with no_grad():
            lr.assign(_like(value, lr).reshape(1))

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
            lr = self._lr.to_(self.params[0].device).reshape(()).contiguous()
            for number, (param, grad) in enumerate(zip(self.params, grads, strict=True)):
                if grad is not None:
                    weight, grad = _reals(param.detach()).cast(_working_dtype(param)), _reals(grad)
                    change = self._change(number, weight, _like(grad, weight), _like(lr, weight))
                    new = weight - change
                    param.assign(new.view_as_complex() if param.is_complex() else new)
        return [*self.params, *self._saved().values()]

    def _begin(self, updated: list[bool]) -> None:  # noqa: B027
        """Do what the parameters of one step share."""

    @abstractmethod
    def _change(self, number: int, weight: Tensor, grad: Tensor, lr: Tensor) -> Tensor:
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

    _options = {"momentum": _nonnegative, "weight_decay": _nonnegative, "nesterov": _flag}

    @spelled(_has_dampening)
    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float | Tensor = 1e-3,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        if nesterov and not momentum:
            raise ValueError("nesterov needs a momentum above 0")
        self.weight_decay, self.nesterov = weight_decay, nesterov
        super().__init__(params, lr)
        self.momentum = momentum

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "momentum" and value and hasattr(self, "_slots"):
            self._add_slot("velocity")

    def _change(self, number: int, weight: Tensor, grad: Tensor, lr: Tensor) -> Tensor:
        grad = _decayed(grad, weight, self.weight_decay)
        if not self.momentum:
            return lr * grad
        velocity = self._slot("velocity", number, weight)
        velocity.assign(self.momentum * velocity + grad)
        return lr * (grad + self.momentum * velocity if self.nesterov else velocity)


class LARS(Optimizer):
    """Momentum, with each tensor's rate scaled by a trust ratio, in MLPerf's form.

    The tensors in `skip_list` get neither the ratio nor weight decay.
    """

    _options = {
        **dict.fromkeys(["momentum", "weight_decay", "eta"], _nonnegative),
        "skip_list": lambda name, tensors: (*_distinct(name, () if tensors is None else tensors),),
    }

    @spelled()
    def __init__(
        self,
        params: Iterable[Tensor],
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

    def _change(self, number: int, weight: Tensor, grad: Tensor, lr: Tensor) -> Tensor:
        if id(self.params[number]) not in map(id, self.skip_list):
            size, slope = _norm(weight), _norm(grad)
            trust = self.eta * size / (slope + self.weight_decay * size)
            lr = lr * ((size == 0) | (slope == 0)).where(1.0, trust)
            grad = _decayed(grad, weight, self.weight_decay)
        velocity = self._slot("velocity", number, weight)
        return velocity.assign(self.momentum * velocity + lr * grad)


class _Adaptive(Optimizer):
    """Keeps running means of each gradient and of its square."""

    _options = {"b1": _fraction, "b2": _fraction, "eps": _nonnegative, "weight_decay": _nonnegative}

    def __init__(
        self,
        params: Iterable[Tensor],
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

    def _direction(self, number: int, weight: Tensor, grad: Tensor) -> Tensor:
        """Adam's update, corrected for the means' start at zero."""
        m, v = self._slot("m", number, weight), self._slot("v", number, weight)
        m.assign(self.b1 * m + (1 - self.b1) * grad)
        v.assign(self.b2 * v + (1 - self.b2) * (grad * grad))
        first, second = (_like(self._correction(b)[number], weight) for b in (self.b1, self.b2))
        return m * first / ((v * second).sqrt() + self.eps)

    def _correction(self, decay: float) -> Tensor:
        """1 / (1 - decay**steps), by a formula that doesn't cancel in the first steps."""
        exponent = self._steps.cast(self._lr.dtype) * (math.log(decay) if decay else -math.inf)
        return (-1 / exponent.expm1()).contiguous()


class Adam(_Adaptive):
    """Adam. Weight decay is added to the gradient."""

    @spelled()
    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float | Tensor = 1e-3,
        b1: float = 0.9,
        b2: float = 0.999,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, lr, b1, b2, eps, weight_decay)

    def _change(self, number: int, weight: Tensor, grad: Tensor, lr: Tensor) -> Tensor:
        return lr * self._direction(number, weight, _decayed(grad, weight, self.weight_decay))


class AdamW(_Adaptive):
    """Adam, with weight decay applied to the weights directly."""

    @spelled()
    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float | Tensor = 1e-3,
        b1: float = 0.9,
        b2: float = 0.999,
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__(params, lr, b1, b2, eps, weight_decay)

    def _change(self, number: int, weight: Tensor, grad: Tensor, lr: Tensor) -> Tensor:
        return lr * _decayed(self._direction(number, weight, grad), weight, self.weight_decay)


class LAMB(_Adaptive):
    """AdamW's update, scaled to the norm of each tensor."""

    @spelled()
    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float | Tensor = 1e-3,
        b1: float = 0.9,
        b2: float = 0.999,
        eps: float = 1e-6,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, lr, b1, b2, eps, weight_decay)

    def _change(self, number: int, weight: Tensor, grad: Tensor, lr: Tensor) -> Tensor:
        update = _decayed(self._direction(number, weight, grad), weight, self.weight_decay)
        size, length = _norm(weight), _norm(update)
        return lr * ((size == 0) | (length == 0)).where(1.0, size / length) * update


def _distinct(name: str, tensors: Iterable[Tensor]) -> list[Tensor]:
    advice = f"{name} must be a list of Tensors, such as get_parameters(model) gives"
    if isinstance(tensors, Tensor) or not isinstance(tensors, Iterable):
        raise TypeError(f"{advice}, not a {type(tensors).__name__}")
    found = list({id(tensor): tensor for tensor in tensors}.values())
    for tensor in found:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{advice}, but it holds a {type(tensor).__name__}")
    return found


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
