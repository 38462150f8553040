"""The geometry that convolution and pooling share: windows sliding over the last axes."""

import operator
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from llgrad.ir.dtype import Scalar
from llgrad.ir.ops import Shape, Size
from llgrad.ir.uop import UOp
from llgrad.ops.axes import Axes, is_negative, static
from llgrad.ops.movement import pad, window

Sizes: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | Sequence[int] | str


class Slide(NamedTuple):
    """Sliding windows on one axis. Tap k of window i is element i*stride + k*dilation - before."""

    extent: Size  # known only at run time, if the stride is 1
    size: int
    stride: int
    dilation: int
    before: int
    windows: Size

    @property
    def after(self) -> int:
        """How far the last window reaches past the end. Negative if it stops short."""
        reach = (self.windows - 1) * self.stride + (self.size - 1) * self.dilation + 1
        return static(reach - self.before - self.extent)


Slides: TypeAlias = tuple[Slide, ...]


def per_axis(name: str, sizes: Sizes, rank: int, least: int = 1) -> tuple[int, ...]:
    """One number for every axis, or a number for each."""
    given = tuple(map(operator.index, sizes if isinstance(sizes, Sequence) else (sizes,)))
    if len(given) not in (1, rank) or min(given) < least:
        raise ValueError(f"{name} takes 1 or {rank} integers from {least} up, not {sizes}")
    return given * (rank // len(given))


def padding_pairs(padding: Sizes, rank: int) -> list[tuple[int, int]]:
    """(before, after) for each axis. Two numbers an axis start from the last axis, as in `pad`."""
    if isinstance(padding, str):
        raise ValueError(f"unknown padding {padding!r}")
    if isinstance(padding, Sequence) and len(padding) == 2 * rank:
        flat = per_axis("padding", padding, 2 * rank, 0)
        return list(zip(flat[-2::-2], flat[::-2]))
    return [(width, width) for width in per_axis("padding", padding, rank, 0)]


def plan_slides(
    shape: Shape,
    sizes: tuple[int, ...],
    stride: Sizes,
    dilation: Sizes,
    padding: Padding,
    ceil_mode: bool = False,
) -> Slides:
    """Check a window's settings against a shape, and return its `Slide` on each axis.

    With `ceil_mode`, a last window may overhang, unless it would start in the padding.
    """
    rank = len(sizes)
    if len(shape) < rank or 0 in shape[-rank:]:
        raise ValueError(f"a window of {sizes} can't slide over shape {shape}")
    strides, dilations = per_axis("stride", stride, rank), per_axis("dilation", dilation, rank)
    spans = [(size - 1) * step + 1 for size, step in zip(sizes, dilations)]
    if padding == "same":
        if max(strides) > 1:
            raise ValueError(f'padding="same" needs a stride of 1, not {stride}')
        pairs = [((span - 1) // 2, span // 2) for span in spans]
    else:
        pairs = padding_pairs(0 if padding == "valid" else padding, rank)  # type: ignore[arg-type]
    slides = []
    for axis, extent in enumerate(shape[-rank:]):
        (before, after), step = pairs[axis], strides[axis]
        extent = extent if step == 1 and not ceil_mode else static(extent)
        room = before + extent + after - spans[axis]
        count = (room + (step - 1 if ceil_mode else 0)) // step + 1
        if ceil_mode and (count - 1) * step >= before + extent:
            count -= 1
        if is_negative(count - 1):
            raise ValueError(
                f"a window that spans {tuple(spans)} is larger than shape {shape} with its padding"
            )
        slides.append(Slide(extent, sizes[axis], step, dilations[axis], before, count))
    return tuple(slides)


def resize(x: UOp, widths: Sequence[tuple[int, int]], fill: Scalar = 0) -> UOp:
    """Pad or crop the last axes. A crop may reach into the other side's padding."""
    widths = [(0, 0)] * (len(x.shape) - len(widths)) + list(widths)
    x = pad(x, [(max(before, 0), max(after, 0)) for before, after in widths], fill=fill)
    return pad(x, [(min(before, 0), min(after, 0)) for before, after in widths])


def slide(x: UOp, slides: Slides, fill: Scalar = 0) -> UOp:
    """The sliding windows of `x`: (..., *extents) becomes (..., *windows, *sizes)."""
    x = resize(x, [(axis.before, axis.after) for axis in slides], fill)
    for position, axis in enumerate(slides, len(x.shape) - len(slides)):
        x = window(x, position, axis.size, axis.stride, axis.dilation)
    return x


def tap_axes(windows: UOp, rank: int) -> Axes:
    """The last `rank` axes."""
    return tuple(range(len(windows.shape) - rank, len(windows.shape)))
