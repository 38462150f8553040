"""Operations that rearrange elements. Each checks its shapes, and merges with one like itself."""

from collections.abc import Sequence
from typing import Any

from llgrad.engine.locks import graph_lock
from llgrad.ir.dtype import INT64, Scalar
from llgrad.ir.index import high
from llgrad.ir.ops import Op, Region, Shape, Size, Window
from llgrad.ir.shape import numel
from llgrad.ir.uop import UOp, complex_of, const
from llgrad.ops.axes import Axes, is_negative, static, with_extent

PADDING_MODES = ("constant", "reflect", "replicate", "circular")


def is_pending(x: UOp, op: Op) -> bool:
    """Whether `x` is an `op` that is yet to be computed, so that looking through it is free."""
    return x.op is op and x.buffer is None


def look_through(x: UOp, op: Op) -> tuple[Any, ...]:
    """The `arg` and then the sources of a pending `op`, or else nothing.

    It waits for a thread that is computing `x`, which may overwrite what those sources read.
    """
    if x.op is not op:
        return ()
    with graph_lock:
        return (x.arg, *x.src) if x.buffer is None else ()


def iota(shape: Shape) -> UOp:
    """Each element's flat position."""
    return UOp(Op.IOTA, INT64, (), shape)


def coordinate(shape: Shape, axis: int) -> UOp:
    """Each element's position along one axis, in a form that broadcasts to `shape`."""
    return reshape(iota((shape[axis],)), with_extent((1,) * len(shape), axis, shape[axis]))


def reshape(x: UOp, shape: Shape) -> UOp:
    if shape == x.shape:
        return x
    if numel(shape) != numel(x.shape):
        raise ValueError(f"can't reshape {x.shape} to {shape}")
    if earlier := look_through(x, Op.RESHAPE):
        _, x = earlier
    return x if shape == x.shape else UOp(Op.RESHAPE, x.dtype, (x,), shape)


def fill_in_shape(shape: Shape, old: Shape) -> Shape:
    """`shape` with its -1 worked out, so that it holds as many elements as `old`."""
    unknown = [axis for axis, extent in enumerate(shape) if is_negative(extent)]
    if not unknown:
        return shape
    rest = numel(with_extent(shape, unknown[0], 1))
    if len(unknown) > 1 or shape[unknown[0]] != -1 or rest == 0 or numel(old) % rest != 0:
        raise ValueError(f"can't reshape {old} to {shape}")
    return with_extent(shape, unknown[0], numel(old) // rest)


def flatten(x: UOp) -> UOp:
    return reshape(x, (numel(x.shape),))


def unsqueeze(x: UOp, axis: int) -> UOp:
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def squeeze(x: UOp, axes: Axes) -> UOp:
    return reshape(x, tuple([extent for axis, extent in enumerate(x.shape) if axis not in axes]))


def at_least_1d(x: UOp) -> UOp:
    return reshape(x, x.shape or (1,))


def expand(x: UOp, shape: Shape) -> UOp:
    """`x` broadcast to `shape`, which may have more axes."""
    if shape == x.shape:
        return x
    aligned = (1,) * (len(shape) - len(x.shape)) + x.shape
    if len(aligned) > len(shape) or any(
        old != new and (old != 1 or is_negative(new)) for old, new in zip(aligned, shape)
    ):
        raise ValueError(f"can't expand {x.shape} to {shape}")
    if earlier := look_through(x, Op.EXPAND):
        return expand(earlier[1], shape)
    x = reshape(x, aligned)
    return x if aligned == shape else UOp(Op.EXPAND, x.dtype, (x,), shape)


def permute(x: UOp, order: Axes) -> UOp:
    unchanged = tuple(range(len(x.shape)))
    if order == unchanged:
        return x
    if tuple(sorted(order)) != unchanged:
        raise ValueError(f"{order} is not an order for the axes of shape {x.shape}")
    if earlier := look_through(x, Op.PERMUTE):
        first, x = earlier
        return permute(x, tuple([first[axis] for axis in order]))
    return UOp(Op.PERMUTE, x.dtype, (x,), order)


def inverse(order: Sequence[int]) -> Axes:
    """The permutation that undoes `order`."""
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def move_axis(x: UOp, source: int, destination: int) -> UOp:
    order = [axis for axis in range(len(x.shape)) if axis != source]
    order.insert(destination, source)
    return permute(x, tuple(order))


def take_region(x: UOp, region: Region) -> UOp:
    """result[i] = x[start + i*step]. The region must lie inside `x`."""
    if earlier := look_through(x, Op.SLICE):
        outer, x = earlier
        starts = [a + b * step for a, b, step in zip(outer.starts, region.starts, outer.steps)]
        steps = [a * b for a, b in zip(outer.steps, region.steps)]
        region = Region(tuple(starts), tuple(steps), region.shape)
    if x.dtype.kind == "i" and (joined := look_through(x, Op.CONCAT)) and set(region.steps) == {1}:
        axis, *pieces = joined
        start: Size = 0  # a column of stacked indices needs none of the others
        for piece in pieces:
            corner = with_extent((0,) * len(x.shape), axis, start)
            if (region.starts, region.shape) == (corner, piece.shape):
                return piece  # type: ignore[no-any-return]
            start += piece.shape[axis]
    return x if _is_whole(region, x.shape) else UOp(Op.SLICE, x.dtype, (x,), region)


def place_region(x: UOp, region: Region, fill: Scalar = 0) -> UOp:
    """result[start + i*step] = x[i], and `fill` elsewhere: the adjoint of `take_region`."""
    if _is_whole(region, x.shape):
        return x
    return UOp(Op.PAD, x.dtype, (x, const(fill, x.dtype)), region)


def _is_whole(region: Region, shape: Shape) -> bool:
    return region.shape == shape and not any(region.starts)


def narrow(x: UOp, axis: int, start: Size, length: Size, step: int = 1) -> UOp:
    """`length` elements along one axis, which must lie inside it."""
    rank = len(x.shape)
    steps = tuple([step if other == axis else 1 for other in range(rank)])
    starts = with_extent((0,) * rank, axis, start)
    return take_region(x, Region(starts, steps, with_extent(x.shape, axis, length)))


def flip(x: UOp, axes: Axes) -> UOp:
    for axis in axes:
        if high(x.shape[axis]) > 1:
            x = narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


def window(x: UOp, axis: int, size: int, stride: int = 1, dilation: int = 1) -> UOp:
    """result[..., i, ..., k] = x[..., i*stride + k*dilation, ...], where k is a new last axis."""
    if min(size, stride, dilation) < 1:
        raise ValueError(
            f"a window's size, stride and dilation must be positive, not {size, stride, dilation}"
        )
    if is_negative(x.shape[axis] - (span := (size - 1) * dilation + 1)):
        raise ValueError(f"a window that spans {span} doesn't fit axis {axis} of shape {x.shape}")
    return UOp(Op.WINDOW, x.dtype, (x,), Window(axis, size, stride, dilation))


def concat(pieces: Sequence[UOp], axis: int) -> UOp:
    first = pieces[0].shape
    for piece in pieces:
        shape = piece.shape
        if not 0 < len(shape) == len(first) or with_extent(shape, axis, first[axis]) != first:
            raise ValueError(f"can't join shapes {first} and {shape} along axis {axis}")
    kept = tuple([piece for piece in pieces if piece.shape[axis] != 0])
    if len(kept) > 1:
        return UOp(Op.CONCAT, kept[0].dtype, kept, axis)
    return kept[0] if kept else pieces[0]


def stack(pieces: Sequence[UOp], axis: int) -> UOp:
    for piece in pieces:
        if piece.shape != pieces[0].shape:
            raise ValueError(f"can't stack shapes {pieces[0].shape} and {piece.shape}")
    return concat([unsqueeze(piece, axis) for piece in pieces], axis)


def as_pairs(z: UOp) -> UOp:
    """The parts of complex numbers, along a new last axis."""
    return stack([z.real, z.imag], len(z.shape))


def from_pairs(x: UOp) -> UOp:
    parts = [narrow(x, len(x.shape) - 1, at, 1) for at in (0, 1)]
    return complex_of(*[reshape(part, x.shape[:-1]) for part in parts])


def pad(x: UOp, widths: Sequence[tuple[int, int]], mode: str = "constant", fill: Scalar = 0) -> UOp:
    """Add (before, after) elements to each axis. A negative width crops."""
    if mode not in PADDING_MODES:
        raise ValueError(f"unknown padding mode {mode!r}: choose from {', '.join(PADDING_MODES)}")
    crops = [(max(-before, 0), max(-after, 0)) for before, after in widths]
    added = [(max(before, 0), max(after, 0)) for before, after in widths]
    if len(widths) != len(x.shape) or any(is_negative(n - sum(c)) for n, c in zip(x.shape, crops)):
        raise ValueError(f"can't pad shape {x.shape} by {tuple(widths)}")
    if mode in ("constant", "circular"):
        x, crops = _crop(x, crops), [(0, 0)] * len(crops)
    if mode == "constant":
        shape = tuple([extent + sum(pair) for extent, pair in zip(x.shape, added)])
        starts = tuple([before for before, _ in added])
        return place_region(x, Region(starts, (1,) * len(shape), shape), fill)
    for axis, (before, after) in enumerate(added):
        if before or after:
            x = _extend(x, axis, before, after, mode)
    return _crop(x, crops)


def _crop(x: UOp, crops: Sequence[tuple[int, int]]) -> UOp:
    shape = tuple([extent - sum(pair) for extent, pair in zip(x.shape, crops)])
    return take_region(x, Region(tuple([before for before, _ in crops]), (1,) * len(shape), shape))


def _extend(x: UOp, axis: int, before: int, after: int, mode: str) -> UOp:
    extent = x.shape[axis]
    needed = {"reflect": max(before, after) + 1, "circular": max(before, after), "replicate": 1}
    if is_negative(extent - needed[mode]):
        raise ValueError(
            f"{mode} padding of {before, after} is too wide for axis {axis} of shape {x.shape}"
        )
    if mode == "reflect":
        head, tail = narrow(x, axis, before, before, -1), narrow(x, axis, extent - 2, after, -1)
    elif mode == "circular":
        head, tail = narrow(x, axis, extent - before, before), narrow(x, axis, 0, after)
    else:
        head = expand(narrow(x, axis, 0, 1), with_extent(x.shape, axis, before))
        tail = expand(narrow(x, axis, extent - 1, 1), with_extent(x.shape, axis, after))
    return concat([head, x, tail], axis)


def roll(x: UOp, shift: int, axis: int) -> UOp:
    extent = x.shape[axis]
    if extent == 0:
        return x
    moved = shift % extent
    tail, head = narrow(x, axis, extent - moved, moved), narrow(x, axis, 0, extent - moved)
    return concat([tail, head], axis)


def tile(x: UOp, counts: tuple[int, ...]) -> UOp:
    """Whole copies of `x`, side by side. Extra counts add axes at the front."""
    if len(counts) < len(x.shape) or min(counts, default=0) < 0:
        raise ValueError(f"can't repeat shape {x.shape} by {counts}")
    shape = (1,) * (len(counts) - len(x.shape)) + x.shape
    spaced = reshape(x, tuple([n for extent in shape for n in (1, extent)]))
    copies = expand(spaced, tuple([n for pair in zip(counts, shape) for n in pair]))
    return reshape(copies, tuple([extent * count for count, extent in zip(counts, shape)]))


def repeat_each(x: UOp, count: int, axis: int) -> UOp:
    """Each element `count` times in a row."""
    spaced = unsqueeze(x, axis + 1)
    copies = expand(spaced, with_extent(spaced.shape, axis + 1, count))
    return reshape(copies, with_extent(x.shape, axis, x.shape[axis] * count))


def triangle(x: UOp, diagonal: int, upper: bool) -> UOp:
    """`x` with zeros on one side of a diagonal of its last two axes."""
    if len(x.shape) < 2:
        raise ValueError(f"a triangle needs at least 2 dimensions, not shape {x.shape}")
    offset = coordinate(x.shape[-2:], 1) - coordinate(x.shape[-2:], 0)
    return (offset >= diagonal if upper else offset <= diagonal).where(x, 0)


def diagonal(x: UOp, offset: int = 0) -> UOp:
    """A diagonal of the last two axes, as one last axis."""
    rows, columns = map(static, x.shape[-2:])
    length = max(0, min(rows + min(offset, 0), columns - max(offset, 0)))
    start = (offset if offset >= 0 else -offset * columns) if length else 0
    flat = reshape(x, (*x.shape[:-2], rows * columns))
    return narrow(flat, len(flat.shape) - 1, start, length, columns + 1)
