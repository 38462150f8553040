"""Views: which elements of a cell a front object shows.

A view is a chain of movement nodes over a placeholder for the cell's value. Replayed on the value
it reads, and replayed on an IOTA it gives the positions to write. A DETACH in the chain hides the
reads and the writes from autograd.

A view has no dtype of its own until a step *retypes* it. A REAL or an IMAG shows one part of
complex elements. A further placeholder shows both along a new last axis, or pairs as complex again.
"""

import math
from collections.abc import Callable, Sequence
from operator import index
from typing import Any, TypeAlias

from llgrad.ir.dtype import VOID, DType, is_complex, real_dtype
from llgrad.ir.ops import Op, Param, Shape
from llgrad.ir.shape import numel
from llgrad.ir.uop import TRACKED, UOp, complex_of
from llgrad.ops import movement
from llgrad.ops.axes import as_number, as_numbers
from llgrad.ops.indexing import update
from llgrad.ops.wrappers import detach

Numbers: TypeAlias = tuple[int, ...]

_REPLAY: dict[Op, Callable[[UOp, Any], UOp]] = {
    Op.RESHAPE: movement.reshape,
    Op.EXPAND: movement.expand,
    Op.PERMUTE: movement.permute,
    Op.SLICE: movement.take_region,
    Op.WINDOW: lambda x, arg: movement.window(x, *arg),
    Op.DETACH: lambda x, arg: x,
    Op.REAL: lambda x, arg: x.real,
    Op.IMAG: lambda x, arg: x.imag,
    Op.PARAM: lambda x, arg: (
        movement.as_pairs(x) if is_complex(x.dtype) else movement.from_pairs(x)
    ),
}
_PARTS = (Op.REAL, Op.IMAG)


def whole(shape: Shape) -> UOp:
    """The view of every element, in order."""
    return UOp(Op.PARAM, VOID, (), Param(0, shape=shape))


def part(view: UOp, op: Op, dtype: DType) -> UOp:
    """The REAL or the IMAG parts of a view whose elements have this complex dtype."""
    return UOp(op, real_dtype(dtype), (view,))


def reinterpreted(view: UOp, dtype: DType) -> UOp:
    """Complex elements as twice as many floats along the last axis, or the other way round."""
    *outer, count = view.shape
    if not is_complex(dtype):
        pairs = UOp(Op.PARAM, dtype, (view,), Param(0, shape=(*view.shape, 2)))
        return movement.reshape(pairs, (*outer, 2 * count))
    pairs = movement.reshape(view, (*outer, count // 2, 2))
    return UOp(Op.PARAM, dtype, (pairs,), Param(0, shape=pairs.shape[:-1]))


def is_retyped(view: UOp) -> bool:
    return view.dtype is not VOID


def is_whole(view: UOp) -> bool:
    return not view.src


def _steps(view: UOp) -> list[UOp]:
    steps = []
    while view.src:
        steps.append(view)
        view = view.src[0]
    steps.reverse()
    return steps


def is_fixed(view: UOp) -> bool:
    """Whether no run-time size has a part in it."""
    starts = view.arg.starts if view.op is Op.SLICE else ()
    return all(type(n) is int for n in (*view.shape, *starts)) and all(map(is_fixed, view.src))


def is_detached(view: UOp) -> bool:
    return any(step.op is Op.DETACH for step in _steps(view))


def detached(view: UOp) -> UOp:
    return view if is_detached(view) else UOp(Op.DETACH, view.dtype, (view,))


def read(view: UOp, value: UOp) -> UOp:
    if value.flags & TRACKED and is_detached(view):
        value = detach(value)
    for step in _steps(view):
        value = _REPLAY[step.op](value, step.arg)
    return value


def positions(view: UOp, shape: Shape) -> UOp:
    """Where each element lies in a cell of this shape, for writing. It must not be retyped."""
    assert not is_retyped(view)
    if overlaps(view):
        raise RuntimeError(
            f"can't write to a view of shape {view.shape} whose elements share memory, "
            "such as an expanded one: clone it first"
        )
    return read(view, movement.iota(shape))


def write(view: UOp, old: UOp, values: UOp) -> UOp:
    """`old` with the view's elements replaced by `values`, which have the view's shape."""
    if is_retyped(view):
        return _write_retyped(view, old, values)
    steps = _steps(view)
    if any(step.op not in (Op.RESHAPE, Op.PERMUTE, Op.DETACH) for step in steps):
        return update(old, positions(view, old.shape), values, unique=True)
    for step in reversed(steps):
        if step.op is Op.PERMUTE:
            values = movement.permute(values, movement.inverse(step.arg))
        else:
            values = movement.reshape(values, step.src[0].shape)
    return values


def _write_retyped(view: UOp, old: UOp, values: UOp) -> UOp:
    steps = _steps(view)
    at = max(at for at, step in enumerate(steps) if step.op in (*_PARTS, Op.PARAM))
    last, is_part = steps[at], steps[at].op in _PARTS
    rest = last.src[0] if is_part else whole(last.shape)
    for step in steps[at + 1 :]:
        rest = UOp(step.op, rest.dtype, (rest,), step.arg)
    if is_part:  # the other parts of just these elements are written again
        z = read(rest, old)
        parts = (values, z.imag) if last.op is Op.REAL else (z.real, values)
        return write(rest, old, complex_of(*parts))
    new = write(rest, read(last, old), values)
    return write(last.src[0], old, _REPLAY[Op.PARAM](new, None))


def layout(view: UOp) -> tuple[int, Numbers] | None:
    """The first element's position and each axis's stride, or None if no strides describe it."""
    steps = _steps(view)
    offset = 0
    strides: Numbers | None = _row_major(as_numbers((steps[0].src[0] if steps else view).shape))
    for step in steps:
        assert strides is not None
        arg, old = step.arg, as_numbers(step.src[0].shape)
        if step.op is Op.PERMUTE:
            strides = tuple([strides[axis] for axis in arg])
        elif step.op is Op.EXPAND:
            strides = tuple([0 if a != b else s for a, b, s in zip(old, as_numbers(arg), strides)])
        elif step.op is Op.SLICE:
            for start, stride in zip(as_numbers(arg.starts), strides):
                offset = offset + start * stride
            strides = tuple([stride * by for stride, by in zip(strides, arg.steps)])
        elif step.op is Op.WINDOW:
            along = strides[arg.axis]
            strides = (*strides[: arg.axis], along * arg.stride, *strides[arg.axis + 1 :])
            strides += (along * arg.dilation,)
        elif step.op is Op.RESHAPE:
            strides = _reshaped(old, strides, as_numbers(arg))
            if strides is None:
                return None
        elif step.op is Op.PARAM and is_complex(step.dtype):
            moves = [stride for stride, extent in zip(strides[:-1], old) if extent != 1]
            if strides[-1] != 1 or any(x % 2 for x in (offset, *moves)):
                return None
            offset, strides = offset // 2, tuple([stride // 2 for stride in strides[:-1]])
        elif step.op is not Op.DETACH:
            offset, strides = 2 * offset + (step.op is Op.IMAG), tuple([2 * x for x in strides])
            strides += (1,) * (step.op is Op.PARAM)
    assert strides is not None
    return offset, strides


def _row_major(shape: Numbers) -> Numbers:
    return tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])


def _reshaped(shape: Numbers, strides: Numbers, new: Numbers) -> Numbers | None:
    """The strides after a reshape to `new`, or None if that needs a copy."""
    if 0 in shape:
        return _row_major(new)
    runs: list[tuple[int, int]] = []  # (extent, stride), outermost first
    for extent, stride in zip(shape, strides):
        if extent != 1:
            joins = runs and runs[-1][1] == stride * extent
            runs.append((runs.pop()[0] * extent if joins else extent, stride))
    result: list[int] = []
    left = 1
    step = 1
    for extent in reversed(new):
        if left == 1 and extent != 1:
            left, step = runs.pop()
        if left % extent != 0:
            return None
        result.append(step)
        left, step = left // extent, step * extent
    return tuple(reversed(result))


def overlaps(view: UOp) -> bool:
    """Whether two of a view's elements may share memory. Only `expand` and windows cause that."""
    if numel(view.shape) == 0 or all(s.op not in (Op.EXPAND, Op.WINDOW) for s in _steps(view)):
        return False
    found = layout(view)
    assert found is not None
    reach = 0
    axes = [(abs(s), n) for s, n in zip(found[1], as_numbers(view.shape)) if n != 1]
    for stride, extent in sorted(axes, key=lambda axis: axis[0]):
        if stride <= reach:
            return True
        reach = reach + (extent - 1) * stride
    return False


def from_strides(shape: tuple[int, ...], strides: Sequence[int]) -> UOp:
    """The view with these strides, in elements, over the flat span from its lowest address."""
    axes = [axis for axis in range(len(shape)) if shape[axis] > 1 and strides[axis]]
    axes.sort(key=lambda axis: -abs(strides[axis]))
    extents = tuple([shape[axis] for axis in axes])
    view = whole((1 + sum((shape[axis] - 1) * abs(strides[axis]) for axis in axes),))
    if tuple([abs(strides[axis]) for axis in axes]) != _row_major(extents):
        for axis in axes:
            view = movement.window(view, 0, shape[axis], dilation=abs(strides[axis]))
    view = movement.permute(movement.reshape(view, extents), movement.inverse(axes))
    view = movement.reshape(view, tuple([n if k in axes else 1 for k, n in enumerate(shape)]))
    view = movement.flip(view, tuple([axis for axis in axes if strides[axis] < 0]))
    return movement.expand(view, shape)


def placed(
    value: UOp,
    offset: int,
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: DType | None = None,
) -> UOp:
    """The view with this layout in a cell's value. Strides may be negative, zero or overlapping."""
    flat = movement.flatten(whole(value.shape))
    if dtype is not None and dtype != value.dtype:
        flat = reinterpreted(flat, dtype)
    offset, shape, strides = index(offset), tuple(map(index, shape)), tuple(map(index, strides))
    if 0 in shape:
        return movement.reshape(movement.narrow(flat, 0, 0, 0), shape)
    reaches = [(extent - 1) * stride for extent, stride in zip(shape, strides)]
    lowest, span = offset + sum(min(reach, 0) for reach in reaches), 1 + sum(map(abs, reaches))
    if lowest < 0 or lowest + span > as_number(flat.shape[0]):
        raise ValueError(f"shape {shape} with strides {strides} reaches outside its memory")
    return read(from_strides(shape, strides), movement.narrow(flat, 0, lowest, span))


def diagonal(view: UOp, value: UOp, dtype: DType) -> UOp:
    """The main diagonal of the last two axes, for a view of `value` whose elements have `dtype`."""
    found = layout(view)
    assert found is not None
    start, (*outer, down, across) = found
    *batch, rows, columns = as_numbers(view.shape)
    line = placed(value, start, (*batch, min(rows, columns)), (*outer, down + across), dtype)
    return detached(line) if is_detached(view) else line
