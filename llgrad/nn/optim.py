"""The optimizers' update rules.

What changes between steps is in tensors, so a step can be jitted.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from llgrad.ir.dtype import (
    INT64,
)
from llgrad.nn.optimizer import GroupOptions, Optimizer, Params, cast_like
from llgrad.nn.optimizer import Statistic as Statistic  # pickled models name it here
from llgrad.nn.options import distinct, flag, fraction, nonnegative
from llgrad.tensor import Tensor
from llgrad.tensor.spellings import spelled

__all__ = ["LAMB", "LARS", "SGD", "Adam", "AdamW", "Optimizer"]


def _has_dampening(self: Any, /, *args: Any) -> bool:
    """Whether the positional arguments look like PyTorch's, whose fourth is `dampening`."""
    return not isinstance(args[4], bool) if len(args) > 4 else len(args) == 4 and all(args[2:])


class SGD(Optimizer):
    """Gradient descent, with momentum and weight decay in PyTorch's form.

    >>> w = Tensor([1.0], requires_grad=True)
    >>> loss = w.square().backward()
    >>> nn.optim.SGD([w], lr=0.25).step()
    >>> w.tolist()
    [0.5]
    """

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
        self, number: int, weight: Tensor, grad: Tensor, lr: Tensor, options: GroupOptions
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

    >>> layer = nn.Linear(4, 2)
    >>> optimizer = nn.optim.LARS([layer.weight, layer.bias], lr=0.1, skip_list=[layer.bias])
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
        self, number: int, weight: Tensor, grad: Tensor, lr: Tensor, options: GroupOptions
    ) -> Tensor:
        if id(self.params[number]) not in map(id, options["skip_list"]):
            size, slope = _norm(weight), _norm(grad)
            trust = options["eta"] * size / (slope + options["weight_decay"] * size)
            lr = lr * ((size == 0) | (slope == 0)).where(1.0, trust)
            grad = _decayed(grad, weight, options["weight_decay"])
        velocity = self._slot("velocity", number, weight)
        return velocity.assign(options["momentum"] * velocity + lr * grad)


class _Adaptive(Optimizer):
    """The base of Adam and its variants: running means of each gradient and of its square."""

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

    def _direction(
        self, number: int, weight: Tensor, grad: Tensor, options: GroupOptions
    ) -> Tensor:
        """Adam's update, corrected for the means' start at zero."""
        m, v = self._slot("m", number, weight), self._slot("v", number, weight)
        b1, b2, eps = options["b1"], options["b2"], options["eps"]
        m.assign(b1 * m + (1 - b1) * grad)
        v.assign(b2 * v + (1 - b2) * (grad * grad))
        first, second = (cast_like(self._correction(b)[number], weight) for b in (b1, b2))
        direction: Tensor = m * first / ((v * second).sqrt() + eps)
        return direction

    def _correction(self, decay: float) -> Tensor:
        """1 / (1 - decay**steps), by a formula that doesn't cancel in the first steps."""
        exponent = self._steps.cast(self._lr.dtype) * (math.log(decay) if decay else -math.inf)
        return (-1 / exponent.expm1()).contiguous()


class Adam(_Adaptive):
    """Adam, whose running means decay by `b1` and `b2`. Weight decay is added to the gradient.

    >>> w = Tensor([1.0], requires_grad=True)
    >>> loss = w.square().backward()
    >>> nn.optim.Adam([w], lr=0.0625).step()
    >>> w.tolist()
    [0.9375]
    """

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
        self, number: int, weight: Tensor, grad: Tensor, lr: Tensor, options: GroupOptions
    ) -> Tensor:
        grad = _decayed(grad, weight, options["weight_decay"])
        return lr * self._direction(number, weight, grad, options)


class AdamW(_Adaptive):
    """Adam, with weight decay applied to the weights directly.

    >>> optimizer = nn.optim.AdamW(nn.state.get_parameters(nn.Linear(4, 2)), weight_decay=0.1)
    """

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
        self, number: int, weight: Tensor, grad: Tensor, lr: Tensor, options: GroupOptions
    ) -> Tensor:
        direction = self._direction(number, weight, grad, options)
        return lr * _decayed(direction, weight, options["weight_decay"])


class LAMB(_Adaptive):
    """AdamW's update, scaled to the norm of each tensor.

    >>> optimizer = nn.optim.LAMB(nn.state.get_parameters(nn.Linear(4, 2)), lr=0.01)
    """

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
        self, number: int, weight: Tensor, grad: Tensor, lr: Tensor, options: GroupOptions
    ) -> Tensor:
        direction = self._direction(number, weight, grad, options)
        update = _decayed(direction, weight, options["weight_decay"])
        size, length = _norm(weight), _norm(update)
        return lr * ((size == 0) | (length == 0)).where(1.0, size / length) * update


def _decayed(direction: Tensor, weight: Tensor, weight_decay: float) -> Tensor:
    return direction + weight_decay * weight if weight_decay else direction


def _norm(x: Tensor) -> Tensor:
    return (x * x).sum().sqrt()
