"""Turning what users pass into Arrays and nodes. Python's numbers stay weak, as in NEP 50."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import NDArray

from llgrad.engine.buffer import upload
from llgrad.engine.device import Device
from llgrad.ir.dtype import BOOL, DType, limits
from llgrad.ir.ops import Shape
from llgrad.ir.uop import UOp, const
from llgrad.numpy.base import Array, Unsupported, fresh, result
from llgrad.numpy.casts import convert
from llgrad.numpy.hooks import device_named
from llgrad.numpy.layout import order_by_strides
from llgrad.ops.axes import Axes, as_extent, is_int_proxy
from llgrad.ops.movement import stack
from llgrad.tensor.promotion import DEFAULTS

# By size, since `longlong` equals `int64` as a dtype, but its scalars are of another class.
_CODES = "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16"
DTYPES = {dtype: dtype for dtype in map(np.dtype, _CODES.split())}
PLAIN = (np.ndarray, np.memmap)  # other subclasses change what operations mean
_NUMBERS = (float, int, bool, complex)


def supported(spelling: Any) -> DType:
    dtype = np.dtype(spelling)
    if dtype not in DTYPES or dtype.metadata:
        raise Unsupported(f"dtype {dtype}")
    return DTYPES[dtype]


def copy_of(array: NDArray[Any], device: Device) -> Array:
    """A copy of an ndarray that keeps its memory order."""
    order = None if array.flags.c_contiguous else order_by_strides(array.strides)
    return fresh(upload(array if order is None else array.transpose(order), device), device, order)


def constant(number: Any, dtype: DType) -> UOp:
    """A Python number, or the proxy that `jit` passes for one, as a node."""
    if dtype.kind in "iu":
        low, high = limits(dtype)
        number = int(number) if isinstance(number, float) else number
        if not low <= number <= high:
            raise Unsupported(f"an integer that {dtype} can't hold")
    if type(number) in _NUMBERS:
        return const(number, dtype)
    return number.as_node(dtype)  # type: ignore[no-any-return]


def node_of(operand: Any, dtype: DType) -> UOp:
    return convert(operand.uop, dtype) if isinstance(operand, Array) else constant(operand, dtype)


def device_of(values: Iterable[Any]) -> Device:
    """The one device of the Arrays among some values."""
    found = None
    for value in values:
        if isinstance(value, Array):
            device = (value if type(value) is Array else value._selection[0])._cell.device
            if found is not None and device is not found:
                raise MixedDevices(f"arrays are on different devices: {found.name}, {device.name}")
            found = device
    return found or device_named()


class MixedDevices(ValueError):
    """Operands are on different devices.

    Unlike other errors, this isn't handed to NumPy, which can't see it.
    """


def as_array(value: Any, device: Device | None = None) -> Array:
    if isinstance(value, Array):
        return value
    kind, device = type(value), device or device_named()
    if kind in DEFAULTS:
        return result(constant(value, np.dtype(promotes_as(value))), device)
    if kind in PLAIN:
        supported(value.dtype.newbyteorder("="))
        return copy_of(value, device)
    if isinstance(value, np.generic):
        if hasattr(kind, "as_node"):  # the proxy that `jit` passes
            return result(constant(value, value.dtype), device)
        return result(const(value.item(), supported(value.dtype)), device)
    if kind not in (list, tuple, range) and not (
        issubclass(kind, tuple) and hasattr(kind, "_fields")
    ):
        raise Unsupported(f"an operand of type {kind.__name__}")
    if is_literal(value):
        host = np.array(value)
        supported(host.dtype)
        return copy_of(host, device)
    items = arrays(*value, device=device)
    dtype = common_dtype(items)
    return fresh(stack([item.uop.cast(dtype) for item in items], 0), device_of(items))


def is_literal(items: Iterable[Any]) -> bool:
    """Whether nested sequences hold only numbers that are known now."""
    kinds = set(map(type, items)) - {*_NUMBERS, range}
    if not all(kind in (list, tuple) or issubclass(kind, np.generic) for kind in kinds):
        return False
    return not kinds or all(is_literal(item) for item in items if type(item) in (list, tuple))


def arrays(*values: Any, device: Device | None = None) -> list[Array]:
    if device is None or any(isinstance(value, Array) for value in values):
        device = device_of(values)
    return [as_array(value, device) for value in values]


def operands(values: Sequence[Any]) -> tuple[Sequence[Any], Device]:
    """Arrays and Python numbers, and their device."""
    device = device_of(values)
    for value in values:
        if type(value) is not Array and type(value) not in DEFAULTS:
            return [x if type(x) in DEFAULTS else as_array(x, device) for x in values], device
    return values, device


def promotes_as(operand: Any) -> Any:
    """An operand's dtype, or `int`, `float` or `complex` if it is weak."""
    if isinstance(operand, Array):
        return operand.dtype
    if isinstance(operand, float):
        return float
    return BOOL if type(operand) is bool else complex if isinstance(operand, complex) else int


def common_dtype(values: Iterable[Any]) -> DType:
    kinds = map(promotes_as, values)
    return np.result_type(*[kind() if isinstance(kind, type) else kind for kind in kinds])


def integer(value: Any) -> int:
    if type(value) is bool:
        raise Unsupported("a bool in place of an integer")
    return operator.index(value)


def integers(value: Any) -> tuple[int, ...]:
    """A shape or the like: one integer, or a sequence of them."""
    if isinstance(value, int):
        return (integer(value),)
    if isinstance(value, tuple | list | range):
        return tuple(map(integer, value))
    return tuple(map(integer, value.tolist())) if np.ndim(value) == 1 else (integer(value),)


def extents(value: Any) -> Shape:
    """A shape, in which the run-time sizes of a jitted function stay as they are."""
    given = value if isinstance(value, tuple | list) else (value,) if is_int_proxy(value) else None
    if given is None:
        return integers(value)
    return tuple([as_extent(n) if is_int_proxy(n) else integer(n) for n in given])


def one_axis(axis: Any, rank: int) -> int:
    return normalize_axis_index(integer(axis), rank)


def some_axes(axis: Any, rank: int) -> Axes:
    """None, an axis or a tuple of them, in ascending order."""
    if axis is None:
        return tuple(range(rank))
    if type(axis) is not tuple:
        return (one_axis(axis, rank),)
    return tuple(sorted(normalize_axis_tuple(integers(axis), rank)))
