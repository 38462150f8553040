"""Subscripts of arrays: an element is a load or a store, and a slice is a view."""

import operator
from functools import cache, partial
from typing import Any

import numpy as np

from llgrad.frontend.loops.core import complexes
from llgrad.frontend.loops.core.context import DECLINED, LoopContext, loop_rule
from llgrad.frontend.loops.core.forms import lift
from llgrad.frontend.loops.core.iteration import Flat
from llgrad.frontend.loops.core.scalars import as_element, as_index, is_integer
from llgrad.frontend.loops.core.stand_ins import require
from llgrad.frontend.loops.core.values import (
    SOME_VIEW,
    Limit,
    Mixed,
    NdArray,
    Scalar,
    is_complex_number,
    is_ndarray,
    is_real,
    options_of,
)
from llgrad.frontend.loops.numpy import (
    calls,
    numpy_stand_ins,  # noqa: F401  (it registers its rules)
)
from llgrad.frontend.stops import Break
from llgrad.ir.dtype import BOOL, INT64, UINT64, is_complex, real_dtype
from llgrad.ir.index import ceil_div, high, low, product, unravel
from llgrad.ir.ops import Op, Size
from llgrad.ir.uop import TRUE, UOp, both, complex_of
from llgrad.lower.control.assignments import as_leaf
from llgrad.lower.control.builder import negation
from llgrad.lower.control.facts import with_fact
from llgrad.lower.control.memory import View, whole
from llgrad.lower.control.routine import Jump, Store, walk
from llgrad.ops.indexing import gather
from llgrad.ops.movement import expand

BAD_INDEX = "an index is out of range"
# A sum of a few int64s within this doesn't wrap, so it is an index that can be reasoned about.
_MODEST, _LARGE = 2**59, "an integer in an array is very large"
_WHOLE = slice(None)


def position(t: LoopContext, index: Size, extent: Size) -> Size:
    """Check a subscript against an axis, and return it as a position that isn't negative."""
    builder = t.builder
    if builder.proves(-index - 1):
        index += extent
    elif not builder.proves(index):
        value, top = builder.value(index), max(high(extent) - 1, 0)
        value = (value < 0).where(value + builder.value(extent), value)
        builder.check(value.cast(UINT64) < builder.value(extent).cast(UINT64), BAD_INDEX)
        return _known_below(t, builder.atom(value, 0, top), extent)
    builder.check(builder.at_most(0, index), BAD_INDEX)
    builder.check(negation(builder.at_most(extent, index)), BAD_INDEX)
    return index


def _known_below(t: LoopContext, size: Size, limit: Size) -> Size:
    t.builder.facts = with_fact(t.builder.facts, limit - 1 - size)
    return size


def _end(t: LoopContext, value: Any, extent: Size, first: int) -> Size:
    """An end of a slice, within [first, extent + first]."""
    builder, index = t.builder, as_index(t, value)
    if builder.proves(-index - 1):
        return builder.greatest(index + extent, first)
    if builder.proves(index):
        return builder.least(index, extent + first)
    node = builder.value(index)
    node = (node < 0).where(node + builder.value(extent), node).apply(Op.MAX, first)
    atom = builder.atom(
        node.apply(Op.MIN, builder.value(extent + first)), first, high(extent) + first
    )
    return _known_below(t, atom, extent + first + 1)


def sliced(t: LoopContext, item: slice, extent: Size) -> tuple[Size, Size, Size]:
    """A slice's start, step and length on an axis."""
    step = 1 if item.step is None else as_index(t, item.step)
    if step == 0:
        raise Break("a slice whose step is 0")
    is_forward = high(step) > 0
    if not isinstance(step, int):
        ends = (1, 2**31) if is_forward else (-(2**31), -1)
        step = t.builder.within(step, *ends, "a slice's step has the other sign")
    first, defaults = (0, (0, extent)) if is_forward else (-1, (extent - 1, -1))
    start, stop = (
        end if value is None else _end(t, value, extent, first)
        for value, end in zip((item.start, item.stop), defaults)
    )
    distance = t.builder.greatest(stop - start if is_forward else start - stop, 0)
    return start, step, ceil_div(distance, step if is_forward else -step)


def _is_integer(t: LoopContext, item: Any) -> bool:
    numbers = [lift(t, x) for x in options_of(item) if is_real(x)]
    return bool(numbers) and all(is_integer(x) and x.node.dtype != BOOL for x in numbers)


def _items(key: Any, rank: int) -> list[Any]:
    """A subscript's items, with an explicit slice for each axis that it leaves out."""
    items = list(key) if type(key) is tuple else [key]
    dots = [at for at, item in enumerate(items) if item is ...]
    spare = rank - sum(item is not None and item is not ... for item in items)
    if spare < 0 or dots[1:]:
        raise Break("too many indices for an array")
    at = dots[0] if dots else len(items)
    return [*items[:at], *[_WHOLE] * spare, *items[at + 1 :]]


def subview(t: LoopContext, view: View, items: list[Any]) -> View:
    """Apply an integer or a slice to each axis of a view. None adds an axis."""
    starts: list[Size] = []
    shape, steps = list[Size](), list[Any]()
    for item in items:
        if item is None:
            shape.append(1)
            steps.append((0,) * len(view.first))
        elif type(item) is slice:
            start, step, length = sliced(t, item, view.shape[len(starts)])
            shape.append(length)
            steps.append(tuple([x * step for x in view.steps[len(starts)]]))
            starts.append(start)
        else:
            starts.append(position(t, as_index(t, item), view.shape[len(starts)]))
    return View(view.layout, tuple(shape), view.element(starts).subscripts, tuple(steps))


def row_of(view: View, at: Size) -> View:
    """`view[at]`, for a whole layout and a position that needs no check."""
    return View(view.layout, view.shape[1:], (at, *view.first[1:]), view.steps[1:])


def basic(t: LoopContext, array: NdArray, key: Any) -> tuple[View, bool] | None:
    """The view for a subscript with no arrays in it, and whether that names one element."""
    given = key if type(key) is tuple else (key,)
    if not all(x is None or x is ... or type(x) is slice or _is_integer(t, x) for x in given):
        return None
    view = subview(t, t.view(array), _items(key, len(array.shape)))
    return view, not view.shape and not any(item is ... for item in given)


def _advanced(t: LoopContext, array: NdArray, key: Any) -> tuple[NdArray, Any]:
    """Prepare a subscript for `llgrad.numpy`: apply its slices, and make its ints NumPy's."""
    if type(key) is not tuple:
        return array, key
    if any(type(x) is slice and not _is_fixed_slice(x) for x in key) or _has_sizes(array):
        arrays = [t.array(x) for x in key if is_ndarray(x)]
        if any(x.dtype == BOOL and len(x.shape) > 1 for x in arrays):
            raise Limit("a mask of several axes beside a slice")
        items = [x for x in _items(key, len(array.shape)) if x is not None]
        slices = [x if type(x) is slice else _WHOLE for x in items]
        array = NdArray(subview(t, t.view(array), slices), is_writable=array.is_writable)
        key = tuple([_WHOLE if type(x) is slice else x for x in key])
    return array, tuple([_as_numpy_int(t, x) if type(x) in (Scalar, Mixed) else x for x in key])


def _as_numpy_int(t: LoopContext, value: Any) -> Scalar:
    if not _is_integer(t, value):
        raise Limit("a subscript that is a bool or a float")
    return Scalar(INT64.type, t.builder.value(as_index(t, value)))


def _is_fixed_slice(item: slice) -> bool:
    return all(x is None or type(x) is int for x in (item.start, item.stop, item.step))


def _has_sizes(array: NdArray) -> bool:
    return any(low(n) != high(n) for n in array.shape)


def _hoisted(t: LoopContext, array: View, view: View) -> UOp | None:
    """Load an integer element before the loop if possible, so that proofs see a constant."""
    if t.site in t.lessons.changing_loads or array != whole(array.layout, array.shape):
        return None
    is_valid, value = TRUE, t.builder.value
    for at, extent in zip(view.first, array.shape):
        is_valid = both(is_valid, value(at).cast(UINT64) < value(extent).cast(UINT64))
    if (found := t.builder.hoist(view.element(()), is_valid)) is None:
        return None
    t.hoisted.append((found[1], view.block, t.site))
    if view.dtype != INT64 or not t.may_bet:
        return found[0]
    t.bets.add(t.finding(_LARGE))
    return t.builder.value(t.builder.within(t.builder.size(found[0]), -_MODEST, _MODEST, _LARGE))


def _selected(t: LoopContext, array: NdArray, mask: NdArray) -> Any:
    """`array[mask]`, whose length is known only at run time."""
    if len(mask.shape) > len(array.shape):
        raise Break("too many indices for an array")
    for a, b in zip(array.shape, mask.shape):
        t.require_equal(a, b, "a mask doesn't fit its array")
    positions = _true_positions(t, mask)
    if len(mask.shape) < len(array.shape):
        return t.call(operator.getitem, (array, positions))
    source, *indices = [t.expander.read(t.view(x)) for x in (array, *positions)]
    return t.pending(NdArray(node=gather(source, indices)))  # they need no checks


def _true_positions(t: LoopContext, mask: NdArray) -> Any:
    """`np.nonzero` of a mask. An earlier result is reused if the mask can't have changed since."""
    view, builder = t.view(mask), t.builder
    positions, known, last = mask.positions or (None,) * 3
    if known == view and last in builder.body:
        at = builder.body.index(last) + 1
        since, skips = (
            builder.body[at:],
            [x for x in walk(builder.body[:at]) if isinstance(x, Jump)],
        )
        written = [x.element.layout.block for x in walk(since) if isinstance(x, Store)]
        is_changed = any(builder.may_overlap(block, view.block) for block in written)
        if not (is_changed or any(jump.label in since for jump in skips)):
            return positions
    for axis in (positions := t.call(np.nonzero, (mask,))):
        if axis.node in t.expander.views:  # nothing writes to them, so they need no copy
            axis.view, axis.node = t.expander.views[axis.node], None
        t.view(axis)
    mask.positions = positions, view, builder.body[-1]
    return positions


def _alignment(t: LoopContext, array: NdArray, key: Any) -> calls.Alignment:
    """Which axes must match. With an index array for each axis, all broadcast together."""
    items = key if type(key) is tuple else ()
    are_integers = all(is_ndarray(x) and t.array(x).dtype != BOOL for x in items)
    if not (items[1:] and are_integers and len(items) == len(array.shape)):
        return calls.align_mask
    return lambda arrays: [[(at + 1, k) for at, k in x] for x in calls.align_axes(arrays[1:])]


@loop_rule(operator.getitem)
def _get(t: LoopContext, container: Any, key: Any, /) -> Any:
    if not is_ndarray(container):
        return DECLINED
    array = t.array(container)
    if is_ndarray(key) and t.array(key).dtype == BOOL:
        t.has_selection = True
        if t.lessons.stores_selections and t.array(key).shape:
            return _selected(t, array, t.array(key))
    if (found := basic(t, array, key)) is None:
        return calls.call(
            t, operator.getitem, _advanced(t, array, key), aligns=_alignment(t, array, key)
        )
    view, is_element = found
    if is_element:
        hoisted = _hoisted(t, t.view(array), view) if view.dtype.kind in "iu" else None
        node = t.builder.load(view.element(())) if hoisted is None else hoisted
        return (
            complexes.from_node(node) if is_complex(view.dtype) else Scalar(view.dtype.type, node)
        )
    return NdArray(view, is_writable=array.is_writable, identity=SOME_VIEW)


@loop_rule(operator.setitem)
def _set(t: LoopContext, container: Any, key: Any, value: Any, /) -> Any:
    if not is_ndarray(container):
        return DECLINED
    if not (array := t.array(container)).is_writable:
        raise Break("a write to a read-only array")
    if (found := basic(t, array, key)) is None:
        operands = (*_advanced(t, array, key), value)
        return calls.call(t, operator.setitem, operands, aligns=_alignment(t, array, key))
    view, is_element = found
    if is_complex_number(value) and is_complex(view.dtype):
        node = complex_of(*map(as_leaf, complexes.as_node(t, value, view.dtype).src))
        return t.write(view, expand(node, view.shape))
    if is_real(value) or type(value) is Mixed:
        node = as_leaf(as_element(t, value, real_dtype(view.dtype))).cast(view.dtype)
        return t.write(view, expand(node, view.shape))
    if type(value) is NdArray and value.view == view:
        return None  # `a[key] += b` has already written through the view
    if is_element:
        raise Limit("a sequence for one element")
    source = t.array(value).view if is_ndarray(value) else None
    while source and source.shape[1:] and source.shape[0] == 1:
        source = row_of(source, 0)
    if source and _may_cross(t, view, source):
        places = view.offset, view.strides[0], source.offset, source.strides[0]
        return t.call(_copy_in_order, (NdArray(view), NdArray(source), *map(t.integer, places)))
    items = t.heap.view(value) if type(value) in (tuple, list) else ()
    if items and view.shape == (len(items),) and all(is_real(x) or type(x) is Mixed for x in items):
        dtype = real_dtype(view.dtype)
        value = [Scalar(dtype.type, as_element(t, x, dtype)) for x in items]
    return calls.call(t, operator.setitem, (NdArray(view), ..., value), aligns=calls.align_axes)


@loop_rule(np.copyto)
def _copy_to(t: LoopContext, target: Any, source: Any, /) -> Any:
    is_plain = is_ndarray(target) and is_ndarray(source)
    if not (is_plain and t.array(target).dtype == t.array(source).dtype):
        return DECLINED
    return _set(t, target, ..., source)


# Unless their directions differ, NumPy assigns one vector to another with no copy in between. So a
# row can get an element of a column that the same assignment has just written.


def _may_cross(t: LoopContext, target: View, source: View) -> bool:
    is_alike = len(target.shape) == len(source.shape) == 1 and target.dtype == source.dtype
    if not is_alike or target.strides == source.strides or source.shape == (1,):
        return False
    is_opposite = t.builder.proves(-target.strides[0] * source.strides[0])
    if is_opposite or not (
        _is_copied_in_order() and t.builder.may_overlap(target.block, source.block)
    ):
        return False
    if target.block is not source.block:
        raise Limit("it assigns between two vectors that may cross")
    return True


@cache
def _is_copied_in_order() -> bool:
    numbers = np.arange(5)
    numbers[::2] = numbers[:3]
    return bool(numbers[4] == 1)


def _copy_in_order(target: Any, source: Any, to: int, by: int, start: int, step: int) -> None:
    """Assign a vector as NumPy does, given the offset and the stride of each side.

    It goes up through memory, or down if the target begins within the source.
    """
    require((count := len(target)) == len(source))
    if (by < 0) != (step < 0):
        target[:] = source.copy()
        return
    if by < 0:
        to, start = to + (count - 1) * by, start + (count - 1) * step
    if (start < to < start + count * abs(step)) != (by < 0):
        for k in reversed(range(count)):
            target[k] = source[k]
    else:
        for k in range(count):
            target[k] = source[k]


# `ndarray.flat`


def _flat_key(t: LoopContext, flat: Flat, index: Any) -> tuple[Any, ...]:
    shape = t.array(flat.array).shape
    if not _is_integer(t, index) or 0 in shape:
        raise Limit("this subscript of ndarray.flat")
    place = position(t, as_index(t, index), product(shape))
    return tuple(map(t.integer, unravel(place, shape)))


def _through_flat(function: Any, t: LoopContext, flat: Any, index: Any, /, *value: Any) -> Any:
    if type(flat) is not Flat or not all(is_real(x) for y in value for x in options_of(y)):
        return DECLINED
    return t.call(function, (flat.array, _flat_key(t, flat, index), *value))


for _function in (operator.getitem, operator.setitem):
    loop_rule(_function)(partial(_through_flat, _function))
