"""The functions of the Array API standard that are more than a NumPy function of the same name."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, NamedTuple

import numpy as np

from llgrad.engine.device import Device, opened_devices
from llgrad.ir.dtype import DType
from llgrad.ir.shape import MAX_RANK
from llgrad.numpy import creation, sorting
from llgrad.numpy.base import SCALAR, Array
from llgrad.numpy.dispatch import call
from llgrad.numpy.operands import DTYPES, copy_of
from llgrad.tensor import dlpack


@cache
def on_arrays(function: Any) -> Callable[..., Any]:
    """A NumPy function that gives Arrays, whatever its arguments are.

    The standard has no scalars, so it gives 0-d arrays in their place.
    """

    @wraps(function, ("__name__",), ())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        value = call(function, args, kwargs)
        return value[...] if type(value) is Array and value._role is SCALAR else value

    heading = f"NumPy's `{function.__name__}`, for lazy Arrays. NumPy's own description follows."
    wrapper.__doc__ = f"{heading}\n\n{function.__doc__}"
    return wrapper


def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Array:
    """Another library's array as an Array.

    It is on `device`, or else where `x` is. On the CPU it shares the memory if it can. `copy=True`
    always copies, and `copy=False` raises BufferError in place of copying.

    >>> xp.from_dlpack(np.ones(2)).tolist()
    [1.0, 1.0]
    """
    if isinstance(x, Array) and (device is None or Device[device].name == x.device):
        return call(np.asarray, (x,), {"copy": copy})  # type: ignore[no-any-return]
    array, target = dlpack.receive(x, device, copy)
    if array.dtype not in DTYPES:  # it stays an ndarray, as any such result does
        return array if target is None else array.copy()  # type: ignore[return-value]
    return creation.sharing(array) if target is None else copy_of(array, target)


def sort(x: Any, /, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Array:
    """The sorted values. The sort is always stable.

    >>> xp.sort(xp.asarray([1, 3, 2]), descending=True).tolist()
    [3, 2, 1]
    """
    return sorting.sort(x, axis, descending=descending)


def argsort(x: Any, /, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Array:
    """The indices that sort an array. The sort is always stable.

    >>> xp.argsort(xp.asarray([30, 10, 20])).tolist()
    [1, 2, 0]
    """
    return sorting.argsort(x, axis, descending=descending)


def clip(x: Any, /, min: Any = None, max: Any = None) -> Array:
    """Each element forced into [min, max]. None is no bound.

    >>> xp.clip(xp.arange(4), max=1).tolist()
    [0, 1, 1, 1]
    """
    return on_arrays(np.clip)(x, min, max)  # type: ignore[no-any-return]


def expm1(x: Any, /) -> Array:
    """`exp(x) - 1`. At complex zeros, infinities and NaN it follows the standard, not NumPy.

    >>> xp.expm1(xp.asarray([0.0, 1.0])).tolist()
    [0.0, 1.718...]
    """
    if (x := on_arrays(np.asarray)(x)).dtype.kind != "c":
        return on_arrays(np.expm1)(x)  # type: ignore[no-any-return]
    return on_arrays(np.where)(np.isfinite(x) & (x != 0), np.expm1(x), np.exp(x) - 1)  # type: ignore[no-any-return]


def count_nonzero(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Array:
    """How many elements aren't 0. Without an axis, NumPy before 2.3 would give a Python int.

    >>> xp.count_nonzero(xp.arange(3)).item()
    2
    """
    axis = tuple(range(np.ndim(x))) if axis is None else axis
    return on_arrays(np.count_nonzero)(x, axis, keepdims=keepdims)  # type: ignore[no-any-return]


def broadcast_arrays(*arrays: Any) -> list[Array]:
    """Views of the arrays that all have one shape.

    >>> [x.shape for x in xp.broadcast_arrays(xp.ones((2, 1)), xp.ones(3))]
    [(2, 3), (2, 3)]
    """
    return list(call(np.broadcast_arrays, arrays, {}))


def meshgrid(*arrays: Any, indexing: str = "xy") -> list[Array]:
    """For each vector, its value at every point of the grid that they span.

    >>> [x.shape for x in xp.meshgrid(xp.arange(2), xp.arange(3))]
    [(3, 2), (3, 2)]
    """
    return list(call(np.meshgrid, arrays, {"indexing": indexing}))


def unique_values(x: Any, /) -> Array:
    """The distinct values. They are sorted, which NumPy's aren't, since scikit-learn needs that.

    >>> xp.unique_values(xp.asarray([7, 3, 7])).tolist()
    [3, 7]
    """
    return call(np.unique, (x,), {"equal_nan": False})  # type: ignore[no-any-return]


class FloatInfo(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


def finfo(type: Any, /) -> FloatInfo:
    """The limits of a float dtype, or of an array's, as Python's numbers.

    >>> xp.finfo(xp.float16).max
    65504.0
    """
    info = np.finfo(type.dtype if isinstance(type, Array) else type)
    numbers = (info.eps, info.max, info.min, info.smallest_normal)
    eps, greatest, least, normal = map(float, numbers)
    return FloatInfo(info.bits, eps, greatest, least, normal, info.dtype)


class NamespaceInfo:
    """What `__array_namespace_info__()` gives."""

    def capabilities(self) -> dict[str, Any]:
        return {
            "boolean indexing": True,
            "data-dependent shapes": True,
            "max dimensions": MAX_RANK,
        }

    def default_device(self) -> str:
        return Device.default.name

    def devices(self) -> list[str]:
        """The CPU, the default device, and any others that are in use."""
        known = (Device[Device.CPU], Device.default, *opened_devices())
        return list(dict.fromkeys(device.name for device in known))

    def default_dtypes(self, *, device: Any = None) -> dict[str, DType]:
        return np.__array_namespace_info__().default_dtypes()  # type: ignore[return-value]

    def dtypes(self, *, device: Any = None, kind: Any = None) -> dict[str, DType]:
        found: Any = np.__array_namespace_info__().dtypes(kind=kind)
        return {name: dtype for name, dtype in found.items() if dtype in DTYPES}
