"""Changing an image's resolution: pooling and interpolation over the last axes."""

import math
from collections.abc import Sequence

from llgrad.ir.dtype import BOOL, FLOAT32, FLOAT64, INT32, INT64, is_float, limits
from llgrad.ir.ops import Op
from llgrad.ir.uop import UOp
from llgrad.ops.axes import static, with_extent
from llgrad.ops.creation import full
from llgrad.ops.elementwise import is_nan, widen, widened
from llgrad.ops.indexing import gather
from llgrad.ops.movement import coordinate, iota, repeat_each, reshape, squeeze
from llgrad.ops.reductions import reduce, total
from llgrad.ops.windows import Sizes, Slides, padding_pairs, plan_slides, slide, tap_axes
from llgrad.ops.wrappers import detach, with_gradient

# For each mode of linear interpolation, the number of axes that it is for.
LINEAR_MODES = {"linear": None, "bilinear": 2, "trilinear": 3}
NEAREST_MODES = ("nearest", "nearest-exact")


def plan_pooling(
    x: UOp, sizes: tuple[int, ...], stride: Sizes, dilation: Sizes, padding: Sizes, ceil_mode: bool
) -> Slides:
    pairs = padding_pairs(padding, len(sizes))
    slides = plan_slides(x.shape, sizes, stride, dilation, padding, ceil_mode)
    if any(
        2 * max(pair) > (axis.size - 1) * axis.dilation + 1 for pair, axis in zip(pairs, slides)
    ):
        raise ValueError(f"padding {padding} is more than half of the window {sizes}")
    return slides


def _windows(x: UOp, slides: Slides) -> UOp:
    return slide(x, slides, limits(x.dtype)[0])


def max_pool(x: UOp, slides: Slides) -> UOp:
    windows = _windows(x, slides)
    taps = tap_axes(windows, len(slides))
    maxima = with_gradient(reduce(windows, Op.MAX, taps), (windows,), _max_pool_gradient, slides)
    return squeeze(maxima, taps)


def _max_pool_gradient(node: UOp, gradient: UOp, slides: Slides) -> tuple[UOp]:
    return (_is_winner(detach(node.src[1]), detach(node), slides).where(gradient, 0),)


def max_pool_indices(x: UOp, slides: Slides) -> UOp:
    """Each maximum's flat position within the pooled axes."""
    windows = _windows(detach(x), slides)
    taps = tap_axes(windows, len(slides))
    winners = _is_winner(windows, reduce(windows, Op.MAX, taps), slides)
    positions = slide(iota(x.shape[-len(slides) :]), slides)
    return squeeze(total(winners.where(positions, 0), taps), taps)


def _is_winner(windows: UOp, maxima: UOp, slides: Slides) -> UOp:
    """True at one tap of each window: the last NaN, or else the first maximum. Never padding."""
    sizes = tuple([axis.size for axis in slides])
    tap, count = iota(sizes).cast(INT32), math.prod(sizes)
    found = windows.eq(maxima)
    if any(axis.before > 0 or axis.after > 0 for axis in slides):
        found = found & slide(full(tuple([axis.extent for axis in slides]), True, BOOL), slides)
    # Tap k ranks as -1 - k if it is a maximum, and as k if it is NaN.
    rank = found.where(~tap, ~count)
    if is_float(windows.dtype):
        rank = is_nan(windows).where(tap, rank)
    best = reduce(rank, Op.MAX, tap_axes(windows, len(slides)))
    return tap.eq((best < 0).where(~best, best))


@widened
def average_pool(x: UOp, slides: Slides, counted_padding: Sizes) -> UOp:
    """Average pooling, whose divisor counts the taps inside the image and `counted_padding`."""
    pairs = padding_pairs(counted_padding, len(slides))
    counted = tuple(
        [
            axis._replace(extent=axis.extent + before + after, before=axis.before - before)
            for axis, (before, after) in zip(slides, pairs)
        ]
    )
    sums = _window_sums(x, slides)
    if all(axis.before <= 0 and axis.after <= 0 for axis in counted):
        return sums / math.prod(axis.size for axis in slides)
    return sums / _window_sums(full(tuple([axis.extent for axis in counted]), 1, x.dtype), counted)


def _window_sums(x: UOp, slides: Slides) -> UOp:
    windows = slide(x, slides)
    taps = tap_axes(windows, len(slides))
    return squeeze(total(windows, taps), taps)


def interpolate(
    x: UOp, sizes: Sequence[int], steps: Sequence[float], mode: str, align_corners: bool
) -> UOp:
    """Resample the last axes to `sizes`. A step is the distance between samples, in elements."""
    if mode not in (*LINEAR_MODES, *NEAREST_MODES):
        choices = ", ".join((*LINEAR_MODES, *NEAREST_MODES))
        raise ValueError(f"unknown interpolation mode {mode!r}: choose from {choices}")
    if LINEAR_MODES.get(mode) not in (None, len(sizes)):
        raise ValueError(f"{mode} interpolation can't resample {len(sizes)} axes")
    if align_corners and mode in NEAREST_MODES:
        raise ValueError("align_corners is only for linear interpolation")
    result = x if mode in NEAREST_MODES else widen(x)
    for axis, size, step in reversed(list(zip(tap_axes(x, len(sizes)), sizes, steps))):
        if mode in NEAREST_MODES:
            result = _nearest(result, axis, size, step, mode == "nearest-exact")
        elif size != x.shape[axis]:
            result = _linear(result, axis, size, step, align_corners)
    return result.cast(x.dtype)


def _samples(x: UOp, size: int) -> UOp:
    return iota((size,)).cast(FLOAT64 if x.dtype == FLOAT64 else FLOAT32)


def _nearest(x: UOp, axis: int, size: int, step: float, centred: bool) -> UOp:
    extent = static(x.shape[axis])
    if size % extent == 0 and step == extent / size:
        return repeat_each(x, size // extent, axis)
    samples = _samples(x, size)
    # Rounding to float32 brings back a whole number that the inexact step fell short of.
    positions = ((samples + 0.5 if centred else samples) * step).cast(FLOAT32)
    return _take(x, axis, positions.cast(INT64))


def _linear(x: UOp, axis: int, size: int, step: float, align_corners: bool) -> UOp:
    samples = _samples(x, size)
    if align_corners:
        positions = samples * ((static(x.shape[axis]) - 1) / max(size - 1, 1))
    else:
        positions = ((samples + 0.5) * step - 0.5).apply(Op.MAX, 0)
    left = positions.cast(INT64)
    share = reshape(positions - left.cast(x.dtype), (size, *[1] * (len(x.shape) - axis - 1)))
    return _take(x, axis, left) * (1 - share) + _take(x, axis, left + 1) * share


def _take(x: UOp, axis: int, positions: UOp) -> UOp:
    """The elements at non-negative positions along an axis. Those past the end give the last."""
    shape = with_extent(x.shape, axis, positions.shape[0])
    indices = [coordinate(shape, other) for other in range(len(shape))]
    indices[axis] = reshape(positions.apply(Op.MIN, static(x.shape[axis]) - 1), indices[axis].shape)
    return gather(x, indices)
