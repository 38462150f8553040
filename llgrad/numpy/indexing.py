"""Reading and writing by subscript, and the functions that do the same."""

import operator
from types import EllipsisType, NoneType
from typing import Any

import numpy as np

from llgrad.engine.cache import LRUCache
from llgrad.engine.cell import this_thread
from llgrad.ir.dtype import BOOL, INT64
from llgrad.ir.index import low
from llgrad.ir.ops import Op, Size
from llgrad.ir.shape import broadcast, numel
from llgrad.ir.uop import UOp
from llgrad.numpy.base import (
    SCALAR,
    WRITABLE,
    Array,
    Unsupported,
    alias,
    arranged,
    fresh,
    over,
    result,
    writable,
)
from llgrad.numpy.casts import as_element, convert
from llgrad.numpy.creation import asarray
from llgrad.numpy.dispatch import deliver, implements
from llgrad.numpy.formulas import COMBINERS
from llgrad.numpy.layout import KNOWN_VIEWS, common_order, placement, strided
from llgrad.numpy.masked import Masked, masked, positions_of, snapshot, spread
from llgrad.numpy.operands import (
    arrays,
    as_array,
    constant,
    device_of,
    node_of,
    one_axis,
    operands,
    promotes_as,
)
from llgrad.numpy.ufuncs import loop_dtypes
from llgrad.ops import indexing, searching
from llgrad.ops.axes import is_int_proxy
from llgrad.ops.movement import expand, flatten, permute, reshape
from llgrad.ops.reductions import size_as
from llgrad.tensor import view as views
from llgrad.tensor.promotion import DEFAULTS
from llgrad.tensor.subscript import Subscript, subscript

_SLICE = object()  # marks a slice in a cache key: slices can't be hashed before Python 3.12
_LITERALS = frozenset({int, NoneType, EllipsisType, object})
_basic_views: LRUCache[tuple[Any, ...], UOp] = LRUCache(KNOWN_VIEWS)


def _basic_view(array: Array, key: Any) -> UOp | None:
    """The view for a subscript that has no arrays in it."""
    items = key if type(key) is tuple else (key,)
    parts: list[Any] = []
    for item in items:
        if type(item) is slice:
            parts += (_SLICE, item.start, item.stop, item.step)
        elif item is None or item is ... or _is_integer(item):
            parts.append(item)
        else:
            return None
    base = array._layout()
    if not _LITERALS.issuperset(map(type, (*parts, *base.shape))):
        return subscript(base, [int(x) if isinstance(x, np.integer) else x for x in items]).view
    if (view := _basic_views.get(known := (base, *parts))) is None:
        view = _basic_views[known] = subscript(base, items).view
    return view


def _is_integer(item: Any) -> bool:
    return type(item) is int or isinstance(item, np.integer) or is_int_proxy(item)


def _items(array: Array, key: Any) -> list[Any]:
    """A subscript as a list of integers, slices, None, `...` and Arrays."""
    items = list(key) if type(key) is tuple else [key]
    for place, item in enumerate(items):
        if type(item) in (int, slice) or item is None or item is ... or is_int_proxy(item):
            continue
        if isinstance(item, np.integer):
            items[place] = int(item)
            continue
        index = items[place] = as_array(
            [] if type(item) is list and not item else item, device_of((array, item))
        )
        if type(item) is list and not index.size:
            items[place] = index.astype(INT64)
        elif index.dtype.kind == "f" or (index.dtype == BOOL and not index.ndim):
            raise Unsupported(f"an index of {index.dtype}")
    return items


def _is_mask(item: Any) -> bool:
    return isinstance(item, Array) and item.dtype == BOOL


def _locate(array: Array, items: list[Any]) -> Subscript:
    """As in NumPy, integers count as index arrays in deciding where those arrays' axes go."""
    found = subscript(array._layout(), [x.uop if isinstance(x, Array) else x for x in items])
    places = [place for place, item in enumerate(items) if isinstance(item, Array | int)]
    return found._replace(in_front=places[-1] - places[0] >= len(places))


def _select(
    array: Array, items: list[Any], count: "Size | None" = None
) -> tuple[Subscript, indexing.Selection]:
    """With a `count`, a mask is taken to have so many true elements, which is checked."""
    found, device = _locate(array, items), array._cell.device
    if count is None:
        return found, found.select(lambda mask: positions_of(mask, device))
    (mask,) = found.arrays.values()
    selection = found.select(lambda mask: searching.true_positions(mask, count))
    return found, selection._replace(valid=searching.count_true(mask).eq(size_as(count, INT64)))


def _leading_mask(array: Array, items: list[Any]) -> Array | None:
    """The mask, if the subscript is just one mask over the leading axes."""
    mask, *rest = items
    fits = not rest and _is_mask(mask) and mask._extents == array._extents[: mask.ndim]
    return mask if fits else None


def _narrowed(array: Array, items: list[Any]) -> tuple[Array, list[Any]]:
    """`a[0, mask, 1:]` as `a[0, :, 1:][mask]`, if only integers come before one mask."""
    place = next((at for at, item in enumerate(items) if type(item) is not int), 0)
    if len(items) > 1 and _is_mask(mask := items[place]):
        basic = (*items[:place], *[slice(None)] * mask.ndim, *items[place + 1 :])
        if (view := _basic_view(array, basic)) is not None:
            return over(array._cell, view), [mask]
    return array, items


def getitem(array: Array, key: Any) -> Array:
    if (view := _basic_view(array, key)) is not None:
        if view.shape or key is ... or (type(key) is tuple and any(x is ... for x in key)):
            return alias(array, view, WRITABLE if array._role is SCALAR else None)
        return result(views.read(view, array._cell.value), array._cell.device)
    (array, items), cell = _narrowed(array, _items(array, key)), array._cell
    mask = _leading_mask(array, items)
    # The other axes keep their order in memory, which only a gather does.
    if mask is not None and (array.ndim - mask.ndim < 2 or common_order([array]) is None):
        return masked(snapshot(array), snapshot(mask))
    if all(x._role is SCALAR for x in items if isinstance(x, Array)):
        picks = [x for x in items if isinstance(x, Array | int)]
        # The result is a view, so the offset's value is needed.
        if not len(picks) == len(items) == array.ndim:
            return getitem(array, _with_integers(items))
    found, selection = _select(array, items)
    node = selection.read(views.read(found.view, cell.value))
    if not node.shape and not any(item is ... for item in items):
        return result(node, cell.device)
    return arranged(node, cell.device, _gathered_order(array, found, len(node.shape)))


def _with_integers(items: list[Any]) -> tuple[Any, ...]:
    return tuple([operator.index(x) if isinstance(x, Array) else x for x in items])


def _gathered_order(array: Array, found: Subscript, rank: int) -> tuple[int, ...] | None:
    """The memory order of a gather.

    NumPy puts the index arrays' axes outermost, and keeps the others' order.
    """
    widths = {axis: len(x.shape) if x.dtype == BOOL else 1 for axis, x in found.arrays.items()}
    indexed = {axis + k for axis, width in widths.items() for k in range(width)}
    carried = [axis for axis in range(len(found.view.shape)) if axis not in indexed]
    before, own = 0 if found.in_front else min(found.arrays), rank - len(carried)
    order = common_order([over(array._cell, found.view)]) or range(len(found.view.shape))
    places = [carried.index(axis) for axis in order if axis in carried]
    axes = (*range(before, before + own), *[k if k < before else k + own for k in places])
    return None if axes == tuple(range(rank)) else axes


def _assigned(array: Array, value: Any, to_view: bool = False) -> UOp:
    dtype, device = array.dtype, device_of((array, value))
    if type(value) in DEFAULTS:
        return constant(value, dtype)
    if dtype.kind in "iu":  # NumPy checks that each number fits
        if type(value) in (list, tuple, range):
            return asarray(value, dtype, device=device).uop
        if isinstance(value, np.generic) and value.dtype != dtype:
            return constant(value.item(), dtype)
    value = as_array(value, device)
    return as_element(value, dtype) if to_view else convert(value.uop, dtype)


def _as_copied(target: Array, source: Any) -> Any:
    """What NumPy assigns from a vector to another that crosses it, as a column does a row.

    It may read an element that it has just written. Assigning their positions shows which.
    """
    if type(source) is not Array or source._cell is not target._cell:
        return source
    while source.ndim > 1 and source._extents[0] == 1:
        source = getitem(source, 0)
    if not (target.ndim == source.ndim == 1 and target.dtype == source.dtype):
        return source
    (to, (by,)), (start, (step,)) = placement(target), placement(source)
    if by == step or by * step <= 0 or source.shape != target.shape or source.size < 2:
        return source
    to, by, start, step, count = map(int, (to, by, start, step, target.shape[0]))
    size = max(to, start, to + (count - 1) * by, start + (count - 1) * step) + 1
    memory, sources = np.empty(size, np.int64), start + step * np.arange(count)
    written, read = memory[to::by][:count], memory[start::step][:count]
    read[:] = sources
    written[:] = read
    if np.array_equal(written, sources):
        return source
    return getitem(strided(source._cell, 0, (size,), (1,), dtype=source.dtype), written.copy())


def setitem(array: Array, key: Any, value: Any) -> None:
    view, cell = _basic_view(writable(array), key), array._cell
    if view is not None:
        if type(value) is Array and value._cell is cell and value._layout() is view:
            return  # `a[key] += b` has already written through the view
        node = _assigned(array, _as_copied(over(cell, view), value), to_view=True)
        if len(node.shape) > len(view.shape) and not (view.shape and hasattr(value, "shape")):
            raise Unsupported("a sequence for one element")
        over(cell, view)._write(indexing.fit(node, view.shape))
        return
    array, items = _narrowed(array, _items(array, key))
    if (mask := _leading_mask(array, items)) is not None:
        chosen = _under_mask(array, mask, value)
        if chosen is not None:
            _write_where(array, spread(mask, array.ndim), expand(chosen, array._extents))
            return
    to_view = not any(isinstance(item, Array) and item.ndim for item in items)
    node, found = _assigned(array, value, to_view), _locate(array, items)
    if not node.shape and (condition := found.lone_mask()) is not None:
        _write_where(over(cell, found.view), condition, node)
        return
    if mask is not None and mask.ndim == array.ndim and len(node.shape) > 1:
        raise Unsupported("a matrix of values for a mask")
    _scatter(array, items, node, None)


def _write_where(array: Array, condition: UOp, values: UOp) -> None:
    """`array[condition] = values` as a select over the whole array, in its memory order."""
    nodes = [condition, values, array.uop]
    if (order := common_order([array])) is not None:
        nodes = [permute(expand(node, array._extents), order) for node in nodes]
    array._write(fresh(UOp.where(*nodes), array._cell.device, order).uop)


def _under_mask(array: Array, mask: Array, value: Any) -> UOp | None:
    """The values for `array[mask] = value`, in a form that broadcasts to the whole array."""
    rest = array.ndim - mask.ndim
    if type(value) is Masked:
        values, own = value._selection
        same = own.uop is mask.uop and values.ndim == array.ndim
        return convert(values.uop, array.dtype) if same else None
    node = _assigned(array, value)
    if len(node.shape) == rest + 1 and node.shape[0] == 1:
        return reshape(node, node.shape[1:])
    return node if len(node.shape) <= rest else None


def _scatter(array: Array, items: list[Any], values: UOp, combine: Any) -> None:
    if views.is_retyped(array._layout()):
        _scatter(copy := fresh(array.uop, array._cell.device), items, values, combine)
        return array._write(copy.uop)
    # Under `jit`, the number of values gives the mask's count, which then needn't be read.
    has_rows = _leading_mask(array, items) is not None and this_thread.trace is not None
    has_rows = has_rows and len(values.shape) == array.ndim - items[0].ndim + 1
    count = values.shape[0] if has_rows and low(values.shape[0]) > 1 else None
    found, selection = _select(array, items, count)
    old = array._cell.value
    places = indexing.gather(views.positions(found.view, old.shape), selection.indices)
    if len(values.shape) > len(places.shape) and (combine is not None or not places.shape):
        raise Unsupported("too many axes of values")
    values = indexing.fit(values, places.shape)
    unique = numel(places.shape) == 1 or all(x.dtype == BOOL for x in found.arrays.values())
    array._store(selection.checked(indexing.update(old, places, values, combine, unique)))


def at(ufunc: np.ufunc, array: Any, key: Any, value: Any, /) -> None:
    items = _items(writable(array), key)
    (_, value), _ = operands((array, value))
    dtypes = loop_dtypes(ufunc, None, array.dtype, promotes_as(value))
    if dtypes[-1] != array.dtype or not any(isinstance(item, Array) for item in items):
        raise Unsupported("values of a wider dtype, or no index array")
    node = node_of(value, array.dtype)
    if ufunc is np.subtract:
        ufunc, node = np.add, -node
    _scatter(array, items, node, COMBINERS[ufunc])


@implements(np.take)
def take(a: Any, indices: Any, axis: Any = None, out: Any = None, mode: str = "raise") -> Array:
    a, indices = arrays(a, indices)
    node = flatten(a.uop) if axis is None else a.uop
    axis = 0 if axis is None else one_axis(axis, a.ndim)
    extent, index = node.shape[axis], indices.uop
    if index.dtype.kind not in "iu" or index.dtype == np.uint64 or 0 in node.shape:
        raise Unsupported("these indices")
    index, size = index.cast(INT64), size_as(extent, INT64)
    if mode == "wrap":
        index = index % size
    elif mode == "clip":
        index = index.apply(Op.MAX, 0).apply(Op.MIN, size - 1)
    elif mode != "raise":
        raise Unsupported(f"mode={mode!r}")
    along = [index if other == axis else None for other in range(len(node.shape))]
    return deliver(result(indexing.select(node.shape, along).read(node), a._cell.device), out)


@implements(np.copyto)
def _copyto(dst: Any, src: Any, *, where: Any = True) -> None:
    (src, where, _), device = operands((src, where, writable(dst)))
    kind = promotes_as(src)
    weak = isinstance(kind, type)
    if not np.can_cast(np.result_type(dst.dtype, kind()) if weak else kind, dst.dtype, "same_kind"):
        raise Unsupported("this cast")
    src = _as_copied(dst, src) if where is True else src
    node = indexing.fit(node_of(src, dst.dtype), dst._extents)
    if where is not True:
        mask = as_array(where, device).uop
        if mask.dtype != BOOL or broadcast(mask.shape, node.shape) != node.shape:
            raise Unsupported("this mask")
        node = mask.where(node, dst.uop)
    dst._write(node)
