"""Schedules for the learning rate. Their state is in tensors, so `step` can be jitted and saved."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from llgrad.engine.signals import Uninterrupted
from llgrad.ir.dtype import INT64
from llgrad.nn.optimizer import Optimizer
from llgrad.tensor import Tensor
from llgrad.tensor.spellings import spelled

__all__ = [
    "CosineAnnealingLR",
    "ExponentialLR",
    "LRScheduler",
    "LinearLR",
    "SequentialLR",
    "StepLR",
]


def _positive(name: str, value: float) -> float:
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be finite and above 0, not {value}")
    return value


class LRScheduler(ABC):
    """Sets the rate of each of an optimizer's groups. Call `step()` after the optimizer's.

    As in PyTorch, a rate that something else has changed goes on in proportion, so the factors of
    two schedules multiply.

    >>> class Harmonic(nn.lr_scheduler.LRScheduler):
    ...     def rates(self, epoch, base):
    ...         return base / (1 + epoch)
    >>> optimizer = nn.optim.SGD([Tensor.ones(1)], lr=1.0)
    >>> schedule = Harmonic(optimizer)
    >>> schedule.step()
    >>> schedule.get_last_lr()
    [0.5]
    """

    eta_min = 0.0  # the floor above which a changed rate is scaled

    def __init__(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"a schedule takes an optimizer, not {type(optimizer).__name__}")
        if optimizer._initial_lr is None:
            optimizer._initial_lr = optimizer.lr.clone()
        self.optimizer, self.base_lrs = optimizer, optimizer._initial_lr.clone()
        self.last_epoch = Tensor(np.array(-1, INT64), device=self.base_lrs.device)
        self._last_lr = self.base_lrs.clone()  # by this schedule alone
        self.step()

    @abstractmethod
    def rates(self, epoch: Tensor, base: Tensor) -> Tensor:
        """The groups' rates after `epoch` steps, from those at the start. Both are floats."""

    def step(self) -> None:
        """Go on by one step."""
        lr = self.optimizer._lr
        base, epoch, last = [tensor.to_(lr.device) for tensor in self._saved().values()]
        with Uninterrupted():
            own, new = self._advance(epoch.assign(epoch + 1), base, lr, last)
            lr.assign(new)
            last.assign(own)
        Tensor.realize(lr, last, epoch)

    def get_last_lr(self) -> list[float]:
        """Each group's rate, as it is now."""
        return self.optimizer.lr.tolist()  # type: ignore[no-any-return]

    def _advance(self, epoch: Tensor, base: Tensor, lr: Tensor, last: Tensor) -> tuple[Tensor, ...]:
        """The next rates: by this schedule alone, and for the optimizer.

        Rounding errors don't accumulate.
        """
        own, floor = self.rates(epoch.cast(base.dtype), base), self.eta_min
        return own, own + (lr - last) * (last == floor).where(1.0, (own - floor) / (last - floor))

    def _saved(self) -> dict[str, Tensor]:
        """The state, under the keys that it has in a file."""
        return {"base_lrs": self.base_lrs, "last_epoch": self.last_epoch, "_last_lr": self._last_lr}


class LinearLR(LRScheduler):
    """A factor that goes from `start_factor` to `end_factor` in `total_iters` steps, and stays.

    >>> optimizer = nn.optim.SGD([Tensor.ones(1)], lr=1.0)
    >>> warm_up = nn.lr_scheduler.LinearLR(optimizer, start_factor=0.25)
    >>> warm_up.get_last_lr()
    [0.25]
    """

    @spelled()
    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
    ) -> None:
        if not (0 < start_factor <= 1 and 0 <= end_factor <= 1):
            raise ValueError(
                "start_factor must be above 0, end_factor at least 0 and both at most 1, not "
                f"{start_factor} and {end_factor}"
            )
        self.start_factor, self.end_factor = start_factor, end_factor
        self.total_iters = _positive("total_iters", total_iters)
        super().__init__(optimizer)

    def rates(self, epoch: Tensor, base: Tensor) -> Tensor:
        done = epoch.minimum(self.total_iters)
        mixed = self.start_factor * (self.total_iters - done) + self.end_factor * done
        return base * (mixed / self.total_iters)


class CosineAnnealingLR(LRScheduler):
    """Half a cosine, down to `eta_min` in `T_max` steps.

    >>> optimizer = nn.optim.SGD([Tensor.ones(1)], lr=1.0)
    >>> schedule = nn.lr_scheduler.CosineAnnealingLR(optimizer, T_max=4)
    >>> schedule.step()
    >>> schedule.get_last_lr()
    [0.853...]
    """

    @spelled()
    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0) -> None:
        if not 0 <= eta_min < math.inf:
            raise ValueError(f"eta_min must be finite and not negative, not {eta_min}")
        self.T_max, self.eta_min = _positive("T_max", T_max), eta_min
        super().__init__(optimizer)

    def rates(self, epoch: Tensor, base: Tensor) -> Tensor:
        # (1 + cos) / 2 would cancel near the end.
        share = ((self.T_max - epoch) * (math.pi / 2 / self.T_max)).sin().square()
        return self.eta_min + (base - self.eta_min) * share


class StepLR(LRScheduler):
    """Multiplies the rate by `gamma` every `step_size` steps.

    >>> optimizer = nn.optim.SGD([Tensor.ones(1)], lr=1.0)
    >>> schedule = nn.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.25)
    >>> schedule.step()
    >>> schedule.get_last_lr()
    [0.25]
    """

    @spelled()
    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1) -> None:
        self.step_size, self.gamma = _positive("step_size", step_size), _positive("gamma", gamma)
        super().__init__(optimizer)

    def rates(self, epoch: Tensor, base: Tensor) -> Tensor:
        # In float32, a `gamma` close to 1 has few digits left, but its logarithm has all.
        return base * (epoch // self.step_size * math.log(self.gamma)).exp()


class ExponentialLR(StepLR):
    """Multiplies the rate by `gamma` at every step.

    >>> optimizer = nn.optim.SGD([Tensor.ones(1)], lr=1.0)
    >>> schedule = nn.lr_scheduler.ExponentialLR(optimizer, gamma=0.5)
    >>> schedule.step()
    >>> schedule.get_last_lr()
    [0.5]
    """

    @spelled()
    def __init__(self, optimizer: Optimizer, gamma: float) -> None:
        super().__init__(optimizer, 1, gamma)


class SequentialLR(LRScheduler):
    """Each schedule in turn. At each of the `milestones`, the next one starts from its beginning.

    >>> from llgrad.nn.lr_scheduler import ExponentialLR, LinearLR, SequentialLR
    >>> optimizer = nn.optim.SGD([Tensor.ones(1)], lr=1.0)
    >>> parts = [LinearLR(optimizer, start_factor=0.25), ExponentialLR(optimizer, 0.99)]
    >>> SequentialLR(optimizer, parts, milestones=[5]).get_last_lr()
    [0.25]
    """

    @spelled()
    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int]
    ) -> None:
        self._schedulers, self._starts = tuple(schedulers), (0, *milestones)
        if len(self._starts) != len(self._schedulers) or sorted(self._starts) != [*self._starts]:
            raise ValueError(
                f"expected an ascending milestone between each two of {len(self._schedulers)} "
                f"schedules, not {milestones}"
            )
        if any(schedule.optimizer is not optimizer for schedule in self._schedulers):
            raise ValueError("each schedule must be of the same optimizer")
        super().__init__(optimizer)

    def rates(self, epoch: Tensor, base: Tensor) -> Tensor:
        return self._advance(epoch, base, base, base)[0]

    def _advance(self, epoch: Tensor, base: Tensor, lr: Tensor, last: Tensor) -> tuple[Tensor, ...]:
        chosen: tuple[Tensor, ...] = (last, lr)
        for start, schedule in zip(self._starts, self._schedulers):
            given = [(epoch == start).where(base, x) for x in (lr, last)]
            found = schedule._advance(epoch - start, base, *given)
            chosen = tuple([(epoch >= start).where(new, old) for new, old in zip(found, chosen)])
        return chosen
