"""Normalization layers. Halves are computed in float32, and rounded once."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from llgrad.engine.signals import Uninterrupted
from llgrad.ir.dtype import FLOAT32, INT64, is_float, is_half
from llgrad.nn.optimizer import Statistic
from llgrad.ops.axes import integers
from llgrad.tensor import Tensor, no_grad
from llgrad.tensor.modes import needing_mode
from llgrad.tensor.spellings import IgnoredAttribute, spelled


def _filled(shape: int | tuple[int, ...], value: float, wanted: bool) -> Tensor | None:
    # Stored from the start, so that the first step needs no other kernels than later ones.
    return Tensor(np.full(shape, value, FLOAT32)) if wanted else None


def _widened(x: Tensor) -> Tensor:
    if not is_float(x.dtype):
        raise TypeError(f"normalization takes floats, not {x.dtype}")
    return x.cast(FLOAT32) if is_half(x.dtype) else x


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, trailing: int = 0) -> Tensor:
    """Scale and shift along the axes before the `trailing` last ones."""
    if weight is not None:
        x = x * weight.reshape(*weight.shape, *[1] * trailing)
    return x if bias is None else x + bias.reshape(*bias.shape, *[1] * trailing)


def _check_channels(x: Tensor, channels: int) -> None:
    if x.shape[1:2] != (channels,):
        raise ValueError(f"expected {channels} channels on axis 1, but the shape is {x.shape}")


def _last_axes(x: Tensor, shape: tuple[int, ...]) -> tuple[int, ...]:
    if x.shape[-len(shape) :] != shape:
        raise ValueError(f"expected a shape that ends in {shape}, not {x.shape}")
    return tuple(range(-len(shape), 0))


def _has_momentum(self: Any, /, *args: Any) -> bool:
    """Whether the positional arguments look like PyTorch's, which has the momentum in place of
    `affine`."""
    return len(args) > 2 and not isinstance(args[2], bool)


class BatchNorm:
    """Normalizes each channel of (batch, channels, ...).

    While `Tensor.training` it uses the batch's statistics, and keeps their running means for
    later. `momentum=None` weighs every batch alike.

    >>> norm = nn.BatchNorm(1, momentum=0.5)
    >>> with Tensor.train():
    ...     y = norm(Tensor([[1.0], [3.0]]))
    >>> norm.running_mean.tolist()
    [1.0]
    """

    training = IgnoredAttribute("call it inside `with Tensor.train():` or `Tensor.train(False)`")
    _name = "batch norm"
    _across: tuple[int, ...] = (0,)  # the axes that share statistics, besides those after channels

    @spelled(_has_momentum)
    def __init__(
        self,
        sz: int,
        eps: float = 1e-5,
        affine: bool = True,
        track_running_stats: bool = True,
        momentum: float | None = 0.1,
    ) -> None:
        self._channels, self.eps, self.momentum = sz, eps, momentum
        self.track_running_stats = track_running_stats
        self.weight, self.bias = _filled(sz, 1, affine), _filled(sz, 0, affine)
        if track_running_stats:
            self.running_mean: Tensor = Statistic(np.zeros(sz, FLOAT32), requires_grad=False)
            self.running_var: Tensor = Statistic(np.ones(sz, FLOAT32), requires_grad=False)
            self.num_batches_tracked: Tensor = Statistic(np.zeros((), INT64))

    def __call__(self, x: Tensor) -> Tensor:
        _check_channels(x, self._channels)
        wide = _widened(x)
        if self.track_running_stats and not Tensor.training:
            scale = (self.running_var.cast(wide.dtype) + self.eps).rsqrt()
            result = x.batchnorm(self.weight, self.bias, self.running_mean, scale)
            return result._new(needing_mode(Tensor, result.uop))
        axes = (*self._across, *range(2, x.ndim))
        count = math.prod(x.shape[axis] for axis in axes)
        if count == 1:
            raise ValueError(
                f"{self._name} needs more than one value a channel, not shape {x.shape}"
            )
        if self.track_running_stats and x.numel():
            self._track(wide, axes, count)
        normalized = wide.layernorm(axes, self.eps)
        return _affine(normalized, self.weight, self.bias, x.ndim - 2).cast(x.dtype)

    def _track(self, x: Tensor, axes: tuple[int, ...], count: int) -> None:
        with Uninterrupted(), no_grad():
            batches = self.num_batches_tracked.assign(self.num_batches_tracked + 1)
            share = 1 / batches if self.momentum is None else self.momentum
            # These are the nodes that normalizing builds too, so they are computed once.
            mean, variance = x.mean(axes), x.var(axes, correction=0) * (count / (count - 1))
            for running, current in ((self.running_mean, mean), (self.running_var, variance)):
                running.assign((running * (1 - share) + current * share).cast(running.dtype))


BatchNorm2d = BatchNorm


class InstanceNorm(BatchNorm):
    """Normalizes each channel of each item of (batch, channels, ...).

    With `track_running_stats`, it keeps running means while `Tensor.training`, and otherwise uses
    them, as `BatchNorm` does.

    >>> nn.InstanceNorm(1)(Tensor([[[1.0, 2.0, 3.0]]])).tolist()
    [[[-1.224..., 0.0, 1.224...]]]
    """

    _name, _across = "instance norm", ()
    _axes: int | None = None  # after the channels. If it is known, the batch is optional

    @spelled()
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
    ) -> None:
        super().__init__(num_features, eps, bool(affine), track_running_stats, momentum)

    def __call__(self, x: Tensor) -> Tensor:
        if self._axes is None or x.ndim == self._axes + 2:
            return super().__call__(x)
        if x.ndim != self._axes + 1:
            raise ValueError(f"expected {self._axes} axes after the channels, not shape {x.shape}")
        return super().__call__(x.unsqueeze(0)).squeeze(0)

    def _track(self, x: Tensor, axes: tuple[int, ...], count: int) -> None:
        share = self.momentum or 0.0
        with Uninterrupted(), no_grad():
            for running, each in zip((self.running_var, self.running_mean), x.var_mean(axes)):
                running.assign(running * (1 - share) + each.mean(0) * share)


class InstanceNorm1d(InstanceNorm):
    """`InstanceNorm` over ([batch,] channels, length).

    >>> nn.InstanceNorm1d(3)(Tensor.ones(3, 8)).shape
    (3, 8)
    """

    _axes = 1


class InstanceNorm2d(InstanceNorm):
    """`InstanceNorm` over ([batch,] channels, height, width).

    >>> nn.InstanceNorm2d(3)(Tensor.ones(3, 8, 8)).shape
    (3, 8, 8)
    """

    _axes = 2


class InstanceNorm3d(InstanceNorm):
    """`InstanceNorm` over ([batch,] channels, depth, height, width).

    >>> nn.InstanceNorm3d(3)(Tensor.ones(3, 4, 8, 8)).shape
    (3, 4, 8, 8)
    """

    _axes = 3


class LayerNorm:
    """Normalizes over the last axes, which have `normalized_shape`.

    >>> nn.LayerNorm(3)(Tensor([1.0, 2.0, 3.0])).tolist()
    [-1.224..., 0.0, 1.224...]
    """

    @spelled()
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
    ) -> None:
        self.normalized_shape, self.eps = integers((normalized_shape,)), eps
        self.weight = _filled(self.normalized_shape, 1, elementwise_affine)
        self.bias = _filled(self.normalized_shape, 0, elementwise_affine and bias)

    def __call__(self, x: Tensor) -> Tensor:
        normalized = _widened(x).layernorm(_last_axes(x, self.normalized_shape), self.eps)
        return _affine(normalized, self.weight, self.bias).cast(x.dtype)


class GroupNorm:
    """Normalizes each group of channels of each item of (batch, channels, ...).

    >>> nn.GroupNorm(num_groups=2, num_channels=6)(Tensor.ones(1, 6, 8)).shape
    (1, 6, 8)
    """

    @spelled()
    def __init__(
        self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True
    ) -> None:
        if num_groups < 1 or num_channels % num_groups:
            raise ValueError(f"{num_channels} channels don't divide into {num_groups} groups")
        self.num_groups, self.num_channels, self.eps = num_groups, num_channels, eps
        self.weight, self.bias = _filled(num_channels, 1, affine), _filled(num_channels, 0, affine)

    def __call__(self, x: Tensor) -> Tensor:
        _check_channels(x, self.num_channels)
        split = (self.num_groups, self.num_channels // self.num_groups)
        grouped = _widened(x).unflatten(1, split)
        normalized = grouped.layernorm(tuple(range(2, grouped.ndim)), self.eps)
        weight, bias = (None if t is None else t.reshape(split) for t in (self.weight, self.bias))
        return _affine(normalized, weight, bias, x.ndim - 2).cast(x.dtype).reshape(x.shape)


class RMSNorm:
    """Divides by the root mean square of the last axis, or of as many as `dim` has extents.

    >>> nn.RMSNorm(2)(Tensor([3.0, 4.0])).tolist()
    [0.848..., 1.131...]
    """

    @spelled()
    def __init__(
        self, dim: int | Sequence[int], eps: float | None = 1e-6, elementwise_affine: bool = True
    ) -> None:
        """`eps=None` is the machine epsilon of what the input is computed in."""
        self._features, self.eps = integers((dim,)), eps
        self.weight = _filled(self._features, 1, elementwise_affine)

    def __call__(self, x: Tensor) -> Tensor:
        wide, axes = _widened(x), _last_axes(x, self._features)
        eps = float(np.finfo(wide.dtype).eps) if self.eps is None else self.eps
        normalized = wide * (wide.square().mean(axes, keepdim=True) + eps).rsqrt()
        return _affine(normalized, self.weight, None).cast(x.dtype)
