"""Rules for convolution, pooling and the norms, forward and backward."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from llgrad.ir.dtype import INT64
from llgrad.ir.ops import Op, Shape
from llgrad.ir.uop import UOp
from llgrad.ops import pooling
from llgrad.ops.axes import Axes, reduced_shape, static, with_extent
from llgrad.ops.convolution import convolve, convolve_transposed
from llgrad.ops.creation import full
from llgrad.ops.elementwise import rsqrt, widen
from llgrad.ops.indexing import gather, update
from llgrad.ops.movement import coordinate, iota, reshape, squeeze
from llgrad.ops.reductions import count, mean, size_as, sum_to, total, variance
from llgrad.ops.windows import Slides, per_axis, slide, tap_axes
from llgrad.torch.rules.table import Operation, pull_back, rule

Results = Sequence[UOp | None]


def _besides_channels(x: UOp) -> Axes:
    return (0, *range(2, len(x.shape)))


@rule("convolution")
def _convolution(op: Operation, x: UOp, weight: UOp, bias: UOp | None, *settings: Any) -> UOp:
    stride, padding, dilation, is_transposed, extra, groups = settings
    given = x, weight, bias, static(groups), stride, dilation, padding
    return convolve_transposed(*given, extra) if is_transposed else convolve(*given)


@rule("convolution_backward")
def _convolution_gradient(op: Operation, g: UOp, x: UOp, weight: UOp, *rest: Any) -> Results:
    build = lambda x, weight: _convolution(op, x, weight, None, *rest[1:-1])
    return [*pull_back(build, [x, weight], g), total(g, _besides_channels(g))]


# Pooling


def _slides(rank: int, x: UOp, size: Any, stride: Any, padding: Any, *rest: Any) -> Slides:
    sizes, (dilation, ceil_mode) = per_axis("kernel_size", size, rank), rest
    return pooling.plan_pooling(x, sizes, stride or sizes, dilation, padding, ceil_mode)


def _max_pool(rank: int, op: Operation, x: UOp, *settings: Any) -> Results:
    slides = _slides(rank, x, *settings)
    return pooling.max_pool(x, slides), pooling.max_pool_indices(x, slides)


def _max_pool_gradient(rank: int, op: Operation, g: UOp, x: UOp, *rest: Any) -> UOp:
    planes, plane = x.shape[:-rank], math.prod(x.shape[-rank:])
    zeros, places = full((*planes, plane), 0, g.dtype), rest[-1]
    indices = [*[coordinate(places.shape, axis) for axis in range(len(planes))], places]
    return reshape(update(zeros, gather(iota(zeros.shape), indices), g, Op.ADD), x.shape)


def _average_pool(rank: int, op: Operation, x: UOp, *settings: Any) -> UOp:
    size, stride, padding, ceil_mode, counts_padding, divisor = settings
    slides = _slides(rank, x, size, stride, padding, 1, ceil_mode)
    if x.dtype == INT64:
        raise TypeError("an average of integers is truncated")
    if divisor is None:
        return pooling.average_pool(x, slides, padding if counts_padding else 0)
    windows = slide(widen(x), slides)
    return squeeze(total(windows, taps := tap_axes(windows, rank)), taps) / static(divisor)


def _adaptive_pool(op: Operation, x: UOp, sizes: Sequence[int]) -> UOp:
    """Adaptive average pooling. Window i is from floor(i * ratio) to ceil((i + 1) * ratio)."""
    x = widen(x)
    for axis, size in zip(tap_axes(x, len(sizes)), map(static, sizes)):
        extent, before, after = static(x.shape[axis]), x.shape[:axis], x.shape[axis + 1 :]
        if extent % size == 0:
            means = mean(reshape(x, (*before, size, extent // size, *after)), (axis + 1,))
        else:
            shape = (*before, size, extent // size + 2, *after)
            indices = [coordinate(shape, other) for other in range(len(shape))]
            window, tap = indices[axis], indices.pop(axis + 1)
            first, end = window * extent // size, ((window + 1) * extent + size - 1) // size
            indices[axis] = (first + tap).apply(Op.MIN, extent - 1)
            taps = (first + tap < end).where(gather(x, indices), 0)
            means = total(taps, (axis + 1,)) / (end - first).cast(x.dtype)
        x = reshape(means, with_extent(x.shape, axis, size))
    return x


def _average_gradient(rank: int, op: Operation, g: UOp, x: UOp, *settings: Any) -> UOp | None:
    return pull_back(lambda x: _average_pool(rank, op, x, *settings), [x], g)[0]


def _adaptive_gradient(rank: int, op: Operation, g: UOp, x: UOp) -> UOp | None:
    return pull_back(lambda x: _adaptive_pool(op, x, [*map(static, g.shape[-rank:])]), [x], g)[0]


for _rank in (2, 3):
    rule(f"max_pool{_rank}d_with_indices")(partial(_max_pool, _rank))
    rule(f"max_pool{_rank}d_with_indices_backward")(partial(_max_pool_gradient, _rank))
    rule(f"avg_pool{_rank}d")(partial(_average_pool, _rank))
    rule(f"avg_pool{_rank}d_backward")(partial(_average_gradient, _rank))
    rule(f"_adaptive_avg_pool{_rank}d")(_adaptive_pool)
    rule(f"_adaptive_avg_pool{_rank}d_backward")(partial(_adaptive_gradient, _rank))

# Norms. Each gives the mean and the reciprocal deviation too, for its gradient.


def _spread(x: UOp | None, shape: Shape, model: UOp) -> UOp | None:
    """A parameter or a statistic, in a shape that broadcasts."""
    return None if x is None else reshape(x.cast(model.dtype), shape)


def _times(x: UOp, factor: UOp | None) -> UOp:
    return x if factor is None else x * factor


def _plus(x: UOp, term: UOp | None) -> UOp:
    return x if term is None else x + term


def _norm(x: UOp, axes: Axes, shape: Shape, weight: Any, bias: Any, epsilon: float) -> list[UOp]:
    """Normalize over `axes`. The weight and the bias are reshaped to `shape`."""
    center, scale = mean(x, axes), rsqrt(variance(x, axes) + epsilon)
    scaled = _times((x - center) * scale, _spread(weight, shape, x))
    return [_plus(scaled, _spread(bias, shape, x)), center, scale]


def _norm_gradient(g: UOp, x: UOp, axes: Axes, shape: Shape, weight: Any, *saved: UOp) -> list[UOp]:
    center, scale = (reshape(y.cast(x.dtype), reduced_shape(x.shape, axes)) for y in saved)
    normal, weighted = (x - center) * scale, _times(g, _spread(weight, shape, x))
    by_x = (weighted - mean(weighted, axes) - normal * mean(weighted * normal, axes)) * scale
    return [by_x, sum_to(g * normal, shape), sum_to(g, shape)]


@rule("native_layer_norm")
def _layer_norm(op: Operation, x: UOp, shape: Any, *rest: Any) -> Results:
    return _norm(widen(x), tap_axes(x, len(shape)), x.shape[-len(shape) :], *rest)


@rule("native_layer_norm_backward")
def _layer_norm_gradient(op: Operation, g: UOp, x: UOp, shape: Any, *rest: Any) -> Results:
    (center, scale, weight, *_), axes = rest, tap_axes(x, len(shape))
    return _norm_gradient(widen(g), widen(x), axes, x.shape[-len(shape) :], weight, center, scale)


def _in_groups(x: UOp, batch: Any, channels: Any, plane: Any, groups: int) -> UOp:
    return reshape(widen(x), (batch, groups, channels // groups, plane))


@rule("native_group_norm")
def _group_norm(op: Operation, x: UOp, weight: Any, bias: Any, *rest: Any) -> Results:
    grouped = _in_groups(x, *rest[:-1])
    y, *saved = _norm(grouped, (2, 3), reduced_shape(grouped.shape, (0, 3)), weight, bias, rest[-1])
    return [reshape(y, x.shape), *saved]


@rule("native_group_norm_backward")
def _group_norm_gradient(op: Operation, g: UOp, x: UOp, *rest: Any) -> Results:
    center, scale, weight, *sizes, _ = rest
    g, grouped = _in_groups(g, *sizes), _in_groups(x, *sizes)
    shape = reduced_shape(grouped.shape, (0, 3))
    by_x, *others = _norm_gradient(g, grouped, (2, 3), shape, weight, center, scale)
    return [reshape(by_x, x.shape), *[reshape(y, x.shape[1:2]) for y in others]]


@rule("_native_batch_norm_legit_functional")
def _batch_norm(op: Operation, x: UOp, *rest: Any) -> Results:
    """Batch norm's three usual results, and then the new running mean and variance."""
    *parameters, trains, momentum, epsilon = rest
    x, axes = widen(x), _besides_channels(x)
    weight, bias, *running = (_spread(y, reduced_shape(x.shape, axes), x) for y in parameters)
    center: Any
    spread: Any
    center, spread = (mean(x, axes), variance(x, axes)) if trains else running
    scale = rsqrt(spread + epsilon)
    if trains and running:
        elements = size_as(count(x, axes), x.dtype)
        news = center, spread * (elements / (elements - 1))
        running = [
            new * momentum + _times(x.like(1 - momentum), y) for new, y in zip(news, running)
        ]
    return [_plus((x - center) * _times(scale, weight), bias), center, scale, *running]


@rule("_native_batch_norm_legit_no_training")
def _fixed_batch_norm(op: Operation, x: UOp, *rest: Any) -> Results:
    return _batch_norm(op, x, *rest[:4], False, *rest[4:])[:3]


rule("_native_batch_norm_legit.no_stats")(_batch_norm)


@rule("native_batch_norm_backward")
def _batch_norm_gradient(op: Operation, g: UOp, x: UOp, *rest: Any) -> Results:
    *parameters, trains, epsilon, _ = rest
    g, x, axes = widen(g), widen(x), _besides_channels(x)
    weight, *statistics = parameters[:1] + (parameters[3:] if trains else parameters[1:3])
    center, scale = (reshape(y.cast(x.dtype), reduced_shape(x.shape, axes)) for y in statistics)
    scale = scale if trains else rsqrt(scale + epsilon)
    by_weight, by_bias = total(g * (x - center), axes) * scale, total(g, axes)
    if trains:
        elements = size_as(count(x, axes), x.dtype)
        g = g - by_bias / elements - (x - center) * (by_weight * scale / elements)
    return [g * _times(scale, _spread(weight, scale.shape, x)), by_weight, by_bias]
