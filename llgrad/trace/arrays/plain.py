"""What an Array becomes when NumPy takes over in the middle of a call.

The function's variables still hold it, so it stays, as a thin cover over the real ndarray. All
that it gives is real, and soon little else is left.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from llgrad.numpy.base import Array
from llgrad.numpy.escape import map_leaves
from llgrad.tensor.front import Front


class Plain(Front):
    __slots__ = Array.__slots__  # the same layout, so that an Array can become one

    def __getattribute__(self, name: str) -> Any:
        return getattr(_host(self), name)  # `__class__` too, for isinstance

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_host(self), name, uncovered(value))

    def __getitem__(self, key: Any) -> Any:
        return _host(self)[_host(key) if type(key) is Plain else key]

    def __setitem__(self, key: Any, value: Any) -> None:
        _host(self)[_host(key) if type(key) is Plain else key] = value

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        return _call(getattr(ufunc, method), inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return _call(function, args, options)


_SLOT = vars(Plain)["_selection"]
_host = _SLOT.__get__


def dissolve(array: Array, host: Any) -> None:
    del array._cell
    array.__class__ = Plain  # type: ignore[assignment]
    _SLOT.__set__(array, host)


def uncovered(value: Any) -> Any:
    return _host(value) if type(value) is Plain else value


def _call(function: Any, args: Any, options: Any) -> Any:
    args, options = map_leaves(uncovered, (list(args), options))
    return function(*args, **options)


def _forward(function: Callable[..., Any], reverse: bool = False) -> Any:
    if reverse:
        return lambda self, other: function(uncovered(other), _host(self))
    return lambda *args: function(*map(uncovered, args))


_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_OTHER_OPERATORS = "lt le gt ge eq ne neg pos abs invert index contains"

for _name in _ARITHMETIC.split():
    setattr(Plain, f"__{_name}__", _forward(getattr(operator, f"__{_name}__")))
    setattr(Plain, f"__r{_name}__", _forward(getattr(operator, f"__{_name}__"), reverse=True))
    setattr(Plain, f"__i{_name}__", _forward(getattr(operator, f"__i{_name}__")))
for _name in _OTHER_OPERATORS.split():
    setattr(Plain, f"__{_name}__", _forward(getattr(operator, _name)))
for _function in (bool, int, float, complex, str, repr, format, hash, len, iter, round, divmod):
    setattr(Plain, f"__{_function.__name__}__", _forward(_function))
Plain.__rdivmod__ = _forward(divmod, reverse=True)  # type: ignore[attr-defined]
Plain.__array__ = lambda self, dtype=None, copy=None: np.array(_host(self), dtype, copy=copy)  # type: ignore[attr-defined]
