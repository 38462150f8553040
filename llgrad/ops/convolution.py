"""Convolution and its transpose, as contractions.

An image (batch, group, inputs, *extents), a weight (group, outputs, inputs, *sizes) and a
response (batch, group, outputs, *windows) are related by three contractions, each of which gives
one from the other two. The gradients of each are the other two contractions, to any order.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

from llgrad.ir.dtype import FLOAT32, is_half
from llgrad.ir.index import low
from llgrad.ir.ops import WINOGRAD, Op, Region, Size
from llgrad.ir.uop import GRAD, UOp
from llgrad.lower.fusion.queries import is_widening
from llgrad.ops.axes import is_negative, static
from llgrad.ops.contraction import contract
from llgrad.ops.creation import full
from llgrad.ops.elementwise import widen
from llgrad.ops.movement import (
    flip,
    look_through,
    move_axis,
    narrow,
    permute,
    place_region,
    reshape,
    squeeze,
    window,
)
from llgrad.ops.reductions import total
from llgrad.ops.windows import (
    Padding,
    Sizes,
    Slide,
    Slides,
    padding_pairs,
    per_axis,
    plan_slides,
    resize,
    slide,
    tap_axes,
)
from llgrad.ops.wrappers import with_gradient

WINOGRAD_CHANNELS = 16  # in and out: with fewer, its transforms cost more than it saves

Gradients = tuple[UOp | None, UOp | None]


def convolve(
    x: UOp,
    weight: UOp,
    bias: UOp | None,
    groups: int,
    stride: Sizes,
    dilation: Sizes,
    padding: Padding,
) -> UOp:
    """`x` is ([batch,] channels, *extents), and `weight` (outputs, channels / groups, *sizes)."""
    image, filters = _grouped(x, weight, groups, 2)
    slides = plan_slides(x.shape, tuple(map(static, weight.shape[2:])), stride, dilation, padding)
    return _finish(_response(image, filters, slides), bias, x)


def convolve_transposed(
    x: UOp,
    weight: UOp,
    bias: UOp | None,
    groups: int,
    stride: Sizes,
    dilation: Sizes,
    padding: Sizes,
    output_padding: Sizes,
) -> UOp:
    """The adjoint of `convolve`: `weight` is (channels, outputs / groups, *sizes)."""
    response, filters = _grouped(x, weight, groups, 1)
    rank = len(weight.shape) - 2
    slides = []
    for count, size, step, gap, (before, after), extra in zip(
        map(static, x.shape[-rank:]),
        map(static, weight.shape[2:]),
        per_axis("stride", stride, rank),
        per_axis("dilation", dilation, rank),
        padding_pairs(padding, rank),
        per_axis("output_padding", output_padding, rank, 0),
    ):
        if extra >= max(step, gap):
            raise ValueError(f"output_padding {extra} must be below the stride or the dilation")
        extent = (count - 1) * step + (size - 1) * gap + 1 + extra - before - after
        if min(count, extent) < 1:
            raise ValueError(f"shape {x.shape} with padding {padding} leaves no output")
        slides.append(Slide(extent, size, step, gap, before, count))
    return _finish(_image(response, filters, tuple(slides)), bias, x)


def _grouped(x: UOp, weight: UOp, groups: int, matching: int) -> tuple[UOp, UOp]:
    """Reshape `x` and `weight` to have a group axis.

    The weight's axis `matching` is `x`'s channels.
    """
    rank = len(weight.shape) - 2
    problem = ValueError(f"shape {x.shape} doesn't fit weight {weight.shape} with groups={groups}")
    if rank < 1 or len(x.shape) - rank not in (1, 2) or 0 in weight.shape[2:]:
        raise problem
    if operator.index(groups) < 1 or weight.shape[0] % groups:
        raise problem
    filters = reshape(weight, (groups, weight.shape[0] // groups, *weight.shape[1:]))
    batch, channels, *extents = (1, *x.shape)[-rank - 2 :]
    if channels != groups * filters.shape[matching]:
        raise problem
    return widen(reshape(x, (batch, groups, channels // groups, *extents))), widen(filters)


def _finish(result: UOp, bias: UOp | None, x: UOp) -> UOp:
    """Add the bias, join the groups, and take the dtype and the rank of `x`."""
    batch, groups, channels, *extents = result.shape
    if bias is not None:
        if bias.shape != (groups * channels,):
            raise ValueError(f"a bias of {bias.shape} doesn't fit {groups * channels} channels")
        result = result + reshape(widen(bias), (groups, channels, *[1] * len(extents)))
    return reshape(result.cast(x.dtype), (batch, groups * channels, *extents)[-len(x.shape) :])


def _windows(image: UOp, outputs: int, slides: Slides) -> UOp:
    """The sliding windows of an image, with `outputs` axes of extent 1 before the channels."""
    # Padding is stored, so halves are padded as they are: then matrix instructions can read them.
    cast = look_through(image, Op.CAST)
    source = cast[1] if cast and is_half(cast[1].dtype) else image
    shape = (*image.shape[:2], *[1] * outputs, *image.shape[2:])
    return slide(reshape(source, shape), slides).cast(image.dtype)


def _correlate(image: UOp, weight: UOp, slides: Slides) -> UOp:
    """Compute the response. Axes of `weight` between its outputs and inputs are outputs too."""
    rank, outputs = len(slides), len(weight.shape) - len(slides) - 2
    windows = _windows(image, outputs, slides)
    weight = reshape(weight, (*weight.shape[:-rank], *[1] * rank, *weight.shape[-rank:]))
    axes = (2 + outputs, *tap_axes(windows, rank))
    if not _suits_winograd(image, weight, slides):
        return contract(windows, weight, axes)
    return squeeze(total(UOp(Op.MUL, FLOAT32, (windows, weight), WINOGRAD), axes), axes)


def _suits_winograd(image: UOp, weight: UOp, slides: Slides) -> bool:
    is_plain = [(x.size, x.stride, x.dilation) for x in slides] == [(3, 1, 1)] * 2
    channels = min(low(weight.shape[1]), low(image.shape[2]))
    is_single = image.dtype == weight.dtype == FLOAT32 and not is_widening(image)
    return is_plain and is_single and channels >= WINOGRAD_CHANNELS


def _response(image: UOp, weight: UOp, slides: Slides) -> UOp:
    value = _correlate(image, weight, slides)
    return with_gradient(value, (image, weight), _response_gradient, slides)


def _response_gradient(node: UOp, gradient: UOp, slides: Slides) -> Gradients:
    _, image, weight = node.src
    return (
        _image(gradient, weight, slides) if image.flags & GRAD else None,
        _weight(image, gradient, slides) if weight.flags & GRAD else None,
    )


def _weight(image: UOp, response: UOp, slides: Slides) -> UOp:
    """Compute the weight from an image and a response."""
    rank = len(slides)
    windows = _windows(image, 1, slides)
    factors = reshape(response, (*response.shape[:3], 1, *response.shape[3:], *[1] * rank))
    value = contract(windows, factors, (0, *range(4, 4 + rank)))
    return with_gradient(value, (image, response), _weight_gradient, slides)


def _weight_gradient(node: UOp, gradient: UOp, slides: Slides) -> Gradients:
    _, image, response = node.src
    return (
        _image(response, gradient, slides) if image.flags & GRAD else None,
        _response(image, gradient, slides) if response.flags & GRAD else None,
    )


def _image(response: UOp, weight: UOp, slides: Slides) -> UOp:
    """Compute the image. Each element gathers from the windows that cover it, with no scatter."""
    # A single window's stride is arbitrary. Setting it to the span means that no tap multiplies
    # padding.
    apart = tuple([x._replace(stride=x.size * x.dilation) if x.windows == 1 else x for x in slides])
    runs = itertools.product(*map(_phases, apart))
    pieces = [_image_piece(response, weight, apart, phases) for phases in runs]
    shape = (*response.shape[:2], weight.shape[2], *[axis.extent for axis in slides])
    value = functools.reduce(operator.add, pieces) if pieces else full(shape, 0, weight.dtype)
    return with_gradient(value, (response, weight), _image_gradient, slides)


def _image_gradient(node: UOp, gradient: UOp, slides: Slides) -> Gradients:
    _, response, weight = node.src
    return (
        _response(gradient, weight, slides) if response.flags & GRAD else None,
        _weight(gradient, response, slides) if weight.flags & GRAD else None,
    )


# For `vmap`: maps a gradient rule to its builder, if the first input and the result share a batch.
BUILDERS = {_response_gradient: _response, _image_gradient: _image}


class _Phases(NamedTuple):
    """Phases of a stride that one contraction computes.

    Taps that are `period` apart reach elements a whole number of strides apart, so they make a
    convolution with stride 1. Phase p, from 0 to `width`, uses taps first + p + j*period, and its
    result i is element start + i*stride + p*dilation of the image.
    """

    first: int
    width: int
    period: int
    start: int
    slide: Slide  # over the response, with the taps reversed


def _phases(axis: Slide) -> Iterator[_Phases]:
    extent, size, stride, dilation, before, windows = axis
    common = math.gcd(stride, dilation)
    period, gap = stride // common, dilation // common

    def kind(tap: int) -> tuple[int, int]:
        return len(range(tap, size, period)), tap * dilation // stride

    for (taps, _), run in itertools.groupby(range(min(period, size)), kind):
        first, *rest = run
        offset = first * dilation - before
        skipped = -((offset + len(rest) * dilation) // stride)  # results left of the image
        start = offset + skipped * stride
        if not is_negative((count := (extent - 1 - start) // stride + 1) - 1):
            inner = Slide(windows, taps, 1, gap, (taps - 1) * gap - skipped, count)
            yield _Phases(first, 1 + len(rest), period, start, inner)


def _image_piece(response: UOp, weight: UOp, slides: Slides, runs: tuple[_Phases, ...]) -> UOp:
    """The elements of some phases, with zeros between them."""
    rank = len(slides)
    for position, run in enumerate(runs, 3):
        length = (run.slide.size - 1) * run.period + run.width
        taps = narrow(weight, position, run.first, length)
        weight = window(taps, position, run.slide.size, 1, run.period)
    weight = flip(weight, tap_axes(weight, rank))
    weight = move_axis(weight, 1, 2 + rank)  # (group, inputs, *phases, outputs, *taps)
    piece = _correlate(response, weight, tuple([run.slide for run in runs]))
    paired = [3 + position + offset for position in range(rank) for offset in (rank, 0)]
    piece = permute(piece, (0, 1, 2, *paired))
    for position, (axis, run) in enumerate(zip(slides, runs), 3):
        piece = _interleave(piece, position, axis, run.start)
    return piece


def _interleave(piece: UOp, position: int, axis: Slide, start: int) -> UOp:
    """Merge the results at `position` and the phases after them into one axis of the image."""
    head, tail = piece.shape[:position], piece.shape[position + 2 :]
    if piece.shape[position + 1] == 1:
        return _space(squeeze(piece, (position + 1,)), position, start, axis.stride, axis.extent)
    count, extent = static(piece.shape[position]), static(axis.extent)
    piece = _space(piece, position + 1, 0, axis.dilation, axis.stride)
    piece = reshape(piece, (*head, count * axis.stride, *tail))
    return resize(piece, [(start, extent - start - count * axis.stride), *[(0, 0)] * len(tail)])


def _space(x: UOp, position: int, start: int, step: int, extent: Size) -> UOp:
    """Spread an axis out, to every `step`th element from `start`."""
    rest = len(x.shape) - position - 1
    starts, steps = (*[0] * position, start, *[0] * rest), (*[1] * position, step, *[1] * rest)
    shape = (*x.shape[:position], extent, *x.shape[position + 1 :])
    return place_region(x, Region(starts, steps, shape))
