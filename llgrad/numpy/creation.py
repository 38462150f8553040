"""New arrays, copies and casts."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llgrad.engine.cell import Cell, this_thread
from llgrad.engine.device import Device
from llgrad.ir.dtype import FLOAT32, FLOAT64, INT64, DType, is_float
from llgrad.ir.shape import MAX_RANK, numel
from llgrad.ir.uop import UOp, const
from llgrad.numpy.base import (
    READ_ONLY,
    SCALAR,
    WRITABLE,
    Array,
    Unsupported,
    arranged,
    fresh,
    over,
    result,
)
from llgrad.numpy.casts import as_element, convert
from llgrad.numpy.dispatch import implements
from llgrad.numpy.hooks import device_named, hooks
from llgrad.numpy.layout import is_contiguous, named_order
from llgrad.numpy.masked import Masked
from llgrad.numpy.operands import (
    MixedDevices,
    as_array,
    common_dtype,
    constant,
    copy_of,
    device_of,
    extents,
    integer,
    node_of,
    operands,
    supported,
)
from llgrad.numpy.ufuncs import apply, cast
from llgrad.ops import creation
from llgrad.ops.axes import is_int_proxy, is_negative
from llgrad.ops.indexing import fit
from llgrad.ops.movement import coordinate, expand, iota, permute, reshape, stack
from llgrad.ops.reductions import size_as
from llgrad.tensor import Tensor
from llgrad.tensor import view as views
from llgrad.tensor.front import Front
from llgrad.tensor.promotion import DEFAULTS
from llgrad.tensor.transfer import transfer


def _device(name: Any, model: Array | None = None) -> Device:
    """The device for a `device=` argument. In NumPy code, "cpu" means wherever that code runs."""
    if name is None or name == "cpu":
        return device_named() if model is None else model._cell.device
    return device_named(name)


def _filled(shape: Any, value: Any, dtype: DType, order: Any, device: Device) -> Array:
    if len(creation.checked(shape)) > MAX_RANK:
        raise Unsupported("too many axes")

    node = node_of(value if type(value) in DEFAULTS else as_array(value, device), dtype)
    if order is not None and not node.shape:
        return fresh(expand(node, tuple([shape[axis] for axis in order])), device, order)
    return arranged(fit(node, shape), device, order)


@implements(np.full)
def full(
    shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C", *, device: Any = None
) -> Array:
    shape = extents(shape)
    place = _device(device, fill_value if isinstance(fill_value, Array) else None)
    dtype = as_array(fill_value, place).dtype if dtype is None else supported(dtype)
    return _filled(shape, fill_value, dtype, named_order(order, len(shape)), place)


@implements(np.full_like)
def full_like(
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    order: Any = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> Array:
    a = as_array(a)
    shape = a._extents if shape is None else extents(shape)
    order = named_order(order, len(shape), a) if len(shape) == a.ndim or order != "K" else None
    dtype = a.dtype if dtype is None else supported(dtype)
    return _filled(shape, fill_value, dtype, order, _device(device, a))


def _constants(plain: Any, like: Any, value: int) -> None:
    @implements(plain)
    def new(shape: Any, dtype: Any = None, order: Any = "C", *, device: Any = None) -> Array:
        return full(shape, value, FLOAT64 if dtype is None else dtype, order, device=device)

    @implements(like)
    def new_like(a: Any, *args: Any, **kwargs: Any) -> Array:
        return full_like(a, value, *args, **kwargs)


_constants(np.zeros, np.zeros_like, 0)
_constants(np.empty, np.empty_like, 0)
_constants(np.ones, np.ones_like, 1)


def _offsets(rows: Any, columns: Any) -> UOp:
    """Which diagonal each element of a matrix is on."""
    shape = creation.checked(extents((rows, rows if columns is None else columns)))
    return coordinate(shape, 1) - coordinate(shape, 0)


@implements(np.eye)
def eye(
    N: Any, M: Any = None, k: Any = 0, dtype: Any = float, order: Any = "C", *, device: Any = None
) -> Array:
    node = _offsets(N, M).eq(constant(integer(k), INT64))
    return arranged(node.cast(supported(dtype)), _device(device), named_order(order, 2))


@implements(np.identity)
def _identity(n: Any, dtype: Any = None) -> Array:
    return eye(n, dtype=dtype)


@implements(np.tri)
def _tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Array:
    node = _offsets(N, M) <= constant(integer(k), INT64)
    return fresh(node.cast(supported(dtype)), device_named())


@implements(np.arange)
def _arange(
    start: Any, /, stop: Any = None, step: Any = 1, dtype: Any = None, *, device: Any = None
) -> Array:
    bounds = (0, start, step) if stop is None else (start, stop, step)
    if not all(isinstance(x, int | float | np.int64) and type(x) is not bool for x in bounds):
        raise Unsupported("bounds that aren't Python numbers")
    is_sized = any(map(is_int_proxy, bounds[:2])) and all(isinstance(x, int) for x in bounds)
    if is_sized and step == 1 and (dtype is None or supported(dtype) == INT64):
        start, stop, _ = bounds
        position = iota(extents((max(stop - start, 0),)))
        return fresh(position + constant(start, INT64), _device(device))
    start, stop, step = (float(x) if isinstance(x, float) else integer(x) for x in bounds)
    natural = INT64 if type(start + stop + step) is int else FLOAT64
    dtype = natural if dtype is None else supported(dtype)
    if dtype.itemsize < 4 and dtype.kind not in "iu":
        raise Unsupported(f"dtype {dtype}")
    for bound in (start, stop, step):
        constant(bound, natural)
    count = math.ceil((stop - start) / step)
    if count == 0 and stop != start:
        raise Unsupported("a step that dwarfs the range")
    position = iota(creation.checked((max(count, 0),)))
    # NumPy stores the first two elements, and goes on by their difference in the result's dtype.
    first, second = constant(start, dtype), constant(start + step, dtype)
    node = position.cast(dtype)
    if (start, step) != (0, 1) or math.copysign(1, start) < 0:
        node = first + node * const(second.arg - first.arg, dtype)
        if is_float(dtype):
            node = position.eq(0).where(first, position.eq(1).where(second, node))
    return fresh(node, _device(device))


@implements(np.linspace)
def _linspace(
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    *,
    device: Any = None,
) -> Any:
    (start, stop), place = operands((start, stop))
    place = place if device is None else _device(device)
    working, count = common_dtype((start, stop, 0.0)), extents((num,))[0]
    is_narrowed = working == FLOAT64 and dtype is not None and supported(dtype) != FLOAT64
    if is_narrowed and not (retstep or place.renderer.has_float64):  # NumPy works in float64
        on_host = _linspace(start, stop, num, endpoint, dtype=dtype, device=Device.CPU)
        return to_device(on_host, place.name)
    first, last, parts = node_of(start, working), node_of(stop, working), count - bool(endpoint)
    if first.shape or last.shape or is_negative(parts - 1) or working not in (FLOAT32, FLOAT64):
        raise Unsupported("arrays of bounds, or too few points")
    position, length = iota(creation.checked((count,))), last - first
    divisor, along = size_as(parts, working), position.cast(working)
    step = length / divisor
    node = step.eq(0).where(along / divisor * length, along * step) + first
    if endpoint:
        node = position.eq(size_as(parts, INT64)).where(last, node)
    values = fresh(node, place)
    if dtype is not None:
        dtype = supported(dtype)
        values = astype(apply(np.floor, values) if dtype.kind in "iu" else values, dtype)
    return (values, result(step, place)) if retstep else values


def duplicate(a: Array, dtype: DType, order: Any = "K") -> Array:
    """A new ndarray with the same values."""
    if type(a) is Masked and order in ("K", "C"):
        return cast(a, dtype)
    axes = named_order(order, a.ndim, a)
    node = a.uop if axes is None else permute(a.uop, axes)
    return fresh(convert(node, dtype), a._cell.device, axes)


def to_device(a: Array, device: Any, /, *, stream: None = None) -> Array:
    if stream is not None:
        raise ValueError("llgrad's devices have no streams")
    source, target = a._cell.device, _device(device, a)
    if source is target:
        return a
    return over(Cell(transfer(a.uop, source, target), target), None, a._role)


@implements(np.array)
def array(
    object: Any,
    dtype: Any = None,
    *,
    copy: bool | None = True,
    order: Any = "K",
    ndmin: int = 0,
    device: Any = None,
) -> Array:
    dtype, order = None if dtype is None else supported(dtype), order or "K"
    if order not in ("C", "F", "A", "K"):
        raise Unsupported(f"order={order!r}")
    if copy is False and not isinstance(object, Front):
        if hooks.on_host_call is not None and this_thread.trace:
            raise Unsupported("copy=False")  # a trace can't track memory that another library owns
        object = sharing(np.asarray(object, copy=False))
    a, is_new = _converted(object, dtype, device)
    dtype = a.dtype if dtype is None else dtype
    moved = a if device is None else to_device(a, device)
    if copy is False and moved is not a:
        raise MixedDevices(f"an array on {a.device} needs a copy to reach {moved.device}")
    a, is_new = moved, is_new or moved is not a
    fits = a._role is not SCALAR and a.dtype == dtype and (order in "AK" or is_contiguous(a, order))
    if copy is False and (is_new or not fits):
        raise Unsupported("copy=False")
    if (copy and not is_new) or not fits:
        a = duplicate(a, dtype, order)
    return a[(None,) * (ndmin - a.ndim)] if integer(ndmin) > a.ndim else a


def _converted(value: Any, dtype: DType | None, device: Any) -> tuple[Array, bool]:
    """Any value as an Array, and whether that is a new one which nothing else refers to."""
    if isinstance(value, Array):
        return value, False
    if isinstance(value, Front):
        supported(value.dtype)
        return _from_tensor(value), False
    place = _device(device)
    if dtype is not None and type(value) in DEFAULTS:
        return fresh(constant(value, dtype), place), True
    if dtype is not None and type(value) in (list, tuple, range):
        if _holds_only_numbers(value):
            return copy_of(np.array(value, dtype), place), True
        items = [
            _converted(item, dtype, device_of(value) if device is None else device)[0]
            for item in value
        ]
        return fresh(stack([as_element(item, dtype) for item in items], 0), device_of(items)), True
    return as_array(value, place), not isinstance(value, np.ndarray)


def _holds_only_numbers(items: Any) -> bool:
    return all(
        _holds_only_numbers(x)
        if type(x) in (list, tuple)
        else type(x) in (bool, int, float, complex) or isinstance(x, np.generic)
        for x in items
    )


def sharing(memory: NDArray[Any]) -> Array:
    """An Array over an ndarray's own memory. Operations on it run at once."""
    supported(memory.dtype)
    tensor = Tensor.from_numpy(memory)
    return over(tensor._cell, tensor._view, WRITABLE if memory.flags.writeable else READ_ONLY)


def _from_tensor(tensor: Front) -> Array:
    if tensor._view is not None and views.layout(tensor._view) is None:
        return fresh(tensor.uop, tensor._cell.device)
    return over(tensor._cell, tensor._view)


@implements(np.asarray, np.asanyarray)
def asarray(
    a: Any, dtype: Any = None, order: Any = None, *, device: Any = None, copy: bool | None = None
) -> Array:
    if type(a) is Array and a._role is not SCALAR and dtype is order is device is copy is None:
        return a
    return array(a, dtype, copy=copy, order=order, device=device)


def _in_order(order: str) -> Callable[..., Array]:
    return lambda a, dtype=None: array(a, dtype, copy=None, order=order, ndmin=1)


implements(np.ascontiguousarray)(_in_order("C"))
implements(np.asfortranarray)(_in_order("F"))


@implements(np.copy)
def _copy(a: Any, order: Any = "K") -> Array:
    return array(a, order=order)


def astype(a: Array, dtype: Any, order: Any = "K", *, copy: bool = True) -> Array:
    dtype = supported(dtype)
    if a._role is SCALAR:
        return result(convert(a.uop, dtype), a._cell.device)
    return array(a, dtype, copy=True if copy else None, order=order)


@implements(np.astype)
def _astype(x: Any, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Array:
    if not isinstance(x, Array):
        raise Unsupported("an operand that is no Array")
    return to_device(astype(x, dtype, copy=copy), device)


@implements(np.meshgrid)
def _meshgrid(*xi: Any, sparse: bool = False, indexing: str = "xy") -> tuple[Array, ...]:
    vectors, axes = [as_array(x) for x in xi], list(range(len(xi)))
    if indexing not in ("xy", "ij"):
        raise Unsupported(f"indexing={indexing!r}")
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    shape = tuple([numel(vectors[axis]._extents) for axis in axes])
    grids = []
    for vector, axis in zip(vectors, axes):
        node = reshape(vector.uop, tuple([n if k == axis else 1 for k, n in enumerate(shape)]))
        grids.append(fresh(node if sparse else expand(node, shape), vector._cell.device))
    return tuple(grids)
