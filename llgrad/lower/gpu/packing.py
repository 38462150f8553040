"""Copies of a contraction's factors, laid out so that their panels can be copied in vectors.

That pays where a factor is used many times, and is computed, or misaligned, or has no range along
which it is contiguous for long.
"""

from collections.abc import Sequence
from typing import NamedTuple

from llgrad.ir.graph import toposort
from llgrad.ir.index import Index, ceil_div, high, inside, new_range, ravel, stride
from llgrad.ir.ops import Op
from llgrad.ir.uop import TRUE, UOp
from llgrad.lower.gpu.layouts import CHUNK, SWIZZLED_ROW
from llgrad.lower.indexing import only_ranges
from llgrad.lower.kernel import (
    address,
    find,
    flat_index,
    kernel,
    load,
    padded_index,
    points,
    store,
)
from llgrad.lower.loops.access import is_aligned
from llgrad.lower.partials import Phases
from llgrad.lower.ranges import merge_ranges


class Packed(NamedTuple):
    kernel: UOp  # makes the copy
    value: UOp  # loads the factor from it


def is_windowed(factor: UOp) -> bool:
    """Whether a factor has many more points than the arrays that it reads, as in convolution."""
    loads = find(Op.LOAD, toposort(factor))
    return points(factor.ranges) > 2 * sum(x.src[0].arg.size for x in loads)


def pack(factor: UOp, outer: Sequence[Index], inner: Sequence[Index], phases: Phases) -> Packed:
    """Store every point of a factor, with the `inner` ranges in rows that start on cache lines."""
    outer = [axis for axis in outer if axis in factor.ranges]
    pitch = ceil_div(points(inner), SWIZZLED_ROW) * SWIZZLED_ROW
    memory = phases.workspace(factor.dtype, points(outer) * high(pitch))
    index = padded_index(outer) * pitch + flat_index(inner)
    copy = merge_ranges(kernel([*outer, *inner], [store(memory, index, factor)]))
    return Packed(copy, load(memory, index))


def channel_axis(factor: UOp, k: Sequence[Index]) -> Index | None:
    """The longest range of k that indexes one whole axis of a loaded array, in whole vectors."""
    if factor.op is not Op.LOAD or factor.src[2] is not TRUE:
        return None

    def is_whole(axis: Index) -> bool:
        step, extent = stride(address(factor), axis), axis.extent
        if not isinstance(step, int) or not isinstance(extent, int) or step < 1:
            return False
        rest = (address(factor) - axis * step) % (step * extent)
        return factor.src[0].arg.size % (step * extent) == 0 and inside(rest, step) is TRUE

    whole = [axis for axis in k if is_aligned(axis.extent, CHUNK, {}) and is_whole(axis)]
    return max(whole, key=lambda axis: high(axis.extent), default=None)


def channels_last(factor: UOp, axis: Index, phases: Phases) -> Packed:
    """Transpose the array under a factor, so that its `channel_axis` is the last."""
    source, step, channels = (
        factor.src[0],
        high(stride(address(factor), axis) or 0),
        high(axis.extent),
    )
    memory = phases.workspace(factor.dtype, source.arg.size)
    shape = (source.arg.size // (step * channels), step, channels)
    outer, inner, channel = (new_range(extent, number) for number, extent in enumerate(shape))
    value = load(source, (outer * channels + channel) * step + inner)
    axes = only_ranges([outer, inner, channel])
    copy = kernel(axes, [store(memory, flat_index(axes), value)])
    rest = address(factor) - axis * step
    position = (rest // (step * channels), rest % (step * channels), axis)
    return Packed(copy, load(memory, ravel(position, shape)))
