"""Adds Array's methods and protocols, from tables. What isn't listed is a host call."""

import math
import operator
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from llgrad.ir.dtype import is_complex
from llgrad.numpy import (
    binning,  # noqa: F401  (it registers its functions)
    creation,
    functions,
    indexing,
    operators,
    products,  # noqa: F401  (it registers its functions)
    reductions,
    selections,
    shapes,
    sorting,
    ufuncs,
)
from llgrad.numpy.base import READ_ONLY, SCALAR, WRITABLE, Array, Unsupported, over, writable
from llgrad.numpy.dispatch import IMPLEMENTATIONS, attempt, call, name_of
from llgrad.numpy.handles import Flags, FlatIterator
from llgrad.numpy.hooks import hooks
from llgrad.numpy.host_calls import host_call, leaves
from llgrad.numpy.layout import placement
from llgrad.numpy.operands import as_array
from llgrad.tensor import dlpack, exchange
from llgrad.tensor.front import Front


def _install(name: str, member: Any) -> None:
    if getattr(member, "__module__", None) in (__name__, operators.__name__):
        member.__name__, member.__qualname__ = name, f"Array.{name}"
    if not name.startswith("_"):
        member.__doc__ = f"As NumPy's `{name}`.\n\n{_numpys_doc(name)}"
    setattr(Array, name, member)


def _numpys_doc(name: str) -> str:
    owner = next((x for x in (np.ndarray, np.float64, np.int64) if hasattr(x, name)), None)
    return (owner and getattr(owner, name).__doc__) or ""


# Methods


def _packing(function: Callable[..., Array]) -> Callable[..., Array]:
    """Accept both `f(2, 3)` and `f((2, 3))`."""
    return lambda a, *args, **kwargs: function(a, *((args,) if len(args) > 1 else args), **kwargs)


def _copy(a: Array, order: Any = "C") -> Array:
    return creation.astype(a, a.dtype, order)


def _conjugate(a: Array) -> Array:
    return ufuncs.apply(np.conjugate, a) if is_complex(a.dtype) else a


def _set_flags(a: Array, write: Any = None) -> None:
    if write is not None:
        Flags(a).writeable = write


def _fill(a: Array, value: Any) -> None:
    if np.ndim(value):
        raise Unsupported("several values")
    indexing.setitem(a, ..., value)


_AS_FUNCTIONS = """all any argmax argmin argpartition argsort cumprod cumsum diagonal dot max mean
    min nonzero prod ravel repeat round searchsorted squeeze std sum swapaxes take trace var"""
_METHODS: dict[str, Callable[..., Any] | None] = {
    **{name: IMPLEMENTATIONS[getattr(np, name)] for name in _AS_FUNCTIONS.split()},
    "__getitem__": indexing.getitem,
    "__setitem__": indexing.setitem,
    "__delitem__": None,
    "__copy__": partial(_copy, order="K"),
    "__deepcopy__": lambda a, memo: _copy(a, "K"),
    "astype": creation.astype,
    "clip": functions.clip,
    "compress": lambda a, condition, *args, **options: selections.compress(
        condition, a, *args, **options
    ),
    "conj": _conjugate,
    "conjugate": _conjugate,
    "copy": _copy,
    "fill": _fill,
    "flatten": shapes.flatten,
    "partition": sorting.in_place(sorting.partition, 1),
    "reshape": _packing(shapes.reshape),
    "setflags": _set_flags,
    "sort": sorting.in_place(sorting.sort, 0),
    "transpose": _packing(shapes.transpose),
    "view": shapes.view,
}
_PROPERTIES: dict[str, Callable[[Array], Any]] = {
    "T": shapes.transpose,
    "mT": shapes.matrix_transpose,
    "real": shapes.real,
    "imag": shapes.imag,
    "flags": Flags,
    "flat": FlatIterator,
    "base": lambda a: None if a._view is None else over(a._cell, None, a._role),
    "strides": lambda a: tuple([stride * a.itemsize for stride in placement(a)[1]]),
}
# These give objects through which the memory can be written later.
_HANDLES = ("data", "ctypes")


def _method(name: str, implementation: Callable[..., Any] | None) -> Callable[..., Any]:
    def original(host: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(host, name)(*args, **kwargs)

    label = "indexing" if name.endswith("item__") else f"ndarray.{name}"
    function = getattr(operator, name, original) if name.endswith("item__") else original
    return lambda *args, **kwargs: attempt(label, implementation, function, args, kwargs)


def _property(name: str) -> property:
    def get(self: Array) -> Any:
        original, label = operator.attrgetter(name), f"ndarray.{name}"
        return attempt(label, _PROPERTIES.get(name), original, (self,), {}, name in _HANDLES)

    def assign(self: Array, value: Any) -> None:
        if name != "flat" and is_complex(self.dtype) and self._role is WRITABLE:
            get(self)[...] = value
        else:
            host_call(f"setting ndarray.{name}", setattr, (self, name, value), writes=True)

    return property(get, assign if name in ("flat", "real", "imag") else None)


def _of_scalars(name: str) -> property:
    """An attribute that only some scalars have, such as `is_integer`."""

    def get(self: Array) -> Any:
        if self._role is not SCALAR or not hasattr(self.dtype.type, name):
            raise AttributeError(f"'Array' object has no attribute {name!r}")
        return host_call(name, getattr, (self, name), wrap=False)

    return property(get)


def _reading(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Build a method that returns Python's own values, such as `item`."""
    return lambda *args, **kwargs: host_call(name, function, args, kwargs, wrap=False)


_READERS: dict[str, tuple[str, Callable[..., Any]]] = {
    "__bool__": ("bool()", bool),
    "__int__": ("int()", int),
    "__float__": ("float()", float),
    "__trunc__": ("math.trunc()", math.trunc),
    "__complex__": ("complex()", complex),
    "__str__": ("printing", str),
    "__format__": ("printing", format),
    "__contains__": ("the operator in", operator.contains),
    "item": ("ndarray.item", lambda host, *args: host.item(*args)),
    "tolist": ("ndarray.tolist", lambda host: host.tolist()),
}


def _index(self: Array) -> int:
    if self.ndim or self.dtype.kind not in "iu":  # NumPy asks this of every subscript
        raise TypeError("only integer scalar arrays can be converted to a scalar index")
    return host_call("an array used as an integer", operator.index, (self,), wrap=False)  # type: ignore[no-any-return]


def _hash(self: Array) -> int:
    if self._role is not SCALAR:
        raise TypeError("unhashable type: 'Array'")
    return host_call("hash()", hash, (self,), wrap=False)  # type: ignore[no-any-return]


def _round(self: Array, *digits: Any) -> Any:
    return host_call("round()", round, (self, *digits))


def _len(self: Array) -> int:
    if not self.ndim:
        raise TypeError("len() of unsized object")
    return self.shape[0]


def _iter(self: Array) -> Iterator[Array]:
    if not self.ndim:
        raise TypeError("iteration over a 0-d array")
    return (self[place] for place in range(len(self)))


def _repr(self: Array) -> str:
    text: str = host_call("printing", repr, (self,), wrap=False)
    return "A" + text[1:] if text.startswith("array") and hooks.on_host_call is None else text


def _set_shape(self: Array, shape: Any) -> None:
    try:
        self._view = self.reshape(shape, copy=False)._view
    except ValueError as error:
        if "copy" not in str(error):
            raise
        raise AttributeError("Incompatible shape for in-place modification") from None


def _resize(self: Array, *shape: Any, refcheck: bool = True) -> None:
    def resized(host: Any) -> Any:
        order: Any = "F" if host.flags.fnc else "C"
        new = np.zeros(shape[0] if len(shape) == 1 else shape, host.dtype, order)
        new.ravel(order)[: host.size] = host.ravel(order)[: new.size]
        return new

    if shape and shape[0] is not None:
        new = host_call("ndarray.resize", resized, (writable(self),))
        self._cell, self._view = new._cell, new._view


def _reduce(self: Array) -> tuple[Any, ...]:
    return as_array, (host_call("pickling", lambda host: host.copy("K"), (self,), wrap=False),)


# NumPy's protocols

_UFUNC_METHODS: dict[str, Callable[..., Any]] = {
    "reduce": reductions.reduce,
    "accumulate": reductions.accumulate,
    "outer": ufuncs.outer,
    "at": indexing.at,
}


def _array_ufunc(self: Array, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
    if method == "__call__":
        return call(ufunc, inputs, kwargs)
    known = _UFUNC_METHODS.get(method)
    label, original = f"{name_of(ufunc)}.{method}", getattr(ufunc, method)
    return attempt(label, known and partial(known, ufunc), original, inputs, kwargs, method == "at")


def _array_function(self: Array, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    found = args and args[0] is self
    if found or any(leaf is self for leaf in leaves((*args, *kwargs.values()))):
        return call(function, args, kwargs)
    # This is a `like=` argument, or in a container that a host call wouldn't look into.
    undispatched = getattr(function, "_implementation", None)
    return undispatched(*args, **kwargs) if undispatched else call(function, args, kwargs)


def _array(self: Array, dtype: Any = None, copy: bool | None = None) -> Any:
    def convert(host: Any) -> Any:
        if copy is False and self._role is WRITABLE and not self._cell.shared:
            raise ValueError(exchange.CANT_SHARE)
        return np.array(host, dtype, copy=copy)

    shares = not copy and self._role is not SCALAR and (dtype is None or dtype == self.dtype)
    shares = shares or copy is False
    return host_call("conversion to an ndarray", convert, (self,), writes=shares, wrap=False)


def _dlpack(
    self: Array,
    /,
    *,
    stream: Any = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> Any:
    def export(host: Any) -> Any:
        is_lent = self._role is READ_ONLY or (self._role is WRITABLE and self._cell.shared)
        array = host if is_lent else np.array(host)
        return dlpack.export(array, is_lent, copy, stream, max_version)

    dlpack.check_device(self, dl_device)
    return host_call("DLPack", export, (self,), writes=not copy, wrap=False)


def install_namespace(namespace: ModuleType) -> None:
    """Name the module that has the Array API standard's functions."""

    def array_namespace(self: Array, /, *, api_version: str | None = None) -> ModuleType:
        if api_version not in (None, "2021.12", "2022.12", "2023.12", "2024.12"):
            raise ValueError(f"version {api_version!r} of the Array API standard is not supported")
        return namespace

    _install("__array_namespace__", array_namespace)


_OWN: dict[str, Any] = {
    "__index__": _index,
    "__hash__": _hash,
    "__round__": _round,
    "__len__": _len,
    "__iter__": _iter,
    "__repr__": _repr,
    "__reduce__": _reduce,
    "__array_ufunc__": _array_ufunc,
    "__array_function__": _array_function,
    "__array__": _array,
    "__dlpack__": _dlpack,
    "__dlpack_device__": dlpack.device_of,
    "resize": _resize,
    "shape": property(vars(Front)["shape"].fget, _set_shape),
    "to_device": creation.to_device,
}

for _name, _member in (operators.OPERATORS | _OWN).items():
    _install(_name, _member)
for _name, _reader in _READERS.items():
    _install(_name, _reading(*_reader))
for _name, _implementation in _METHODS.items():
    _install(_name, _method(_name, _implementation))
for _name in dir(np.ndarray):
    if not _name.startswith("_") and not hasattr(Array, _name) and hasattr(np.ndarray, _name):
        _is_method = callable(getattr(np.ndarray, _name))
        _install(_name, _method(_name, None) if _is_method else _property(_name))
for _name in {*dir(np.float64), *dir(np.int64)} - {*dir(Array)}:
    if not _name.startswith("_"):
        _install(_name, _of_scalars(_name))
