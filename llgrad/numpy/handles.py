"""`a.flags` and `a.flat` for an Array. Each refers to the Array, and can change it."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from llgrad.numpy.base import READ_ONLY, SCALAR, WRITABLE, Array
from llgrad.numpy.host_calls import host_call
from llgrad.numpy.layout import is_contiguous

_SHORT_NAMES = {"C": "C_CONTIGUOUS", "F": "F_CONTIGUOUS", "W": "WRITEABLE", "A": "ALIGNED"}


def flag_name(key: Any) -> str:
    """The attribute for `flags[key]`. An unknown key raises NumPy's own error."""
    np.empty(0).flags[key]
    name: str = key.decode() if isinstance(key, bytes) else key
    return _SHORT_NAMES.get(name, name).lower()


class Flags:
    """An Array's `flags`. NumPy answers for those that aren't defined here."""

    __slots__ = ("_array",)

    aligned = True

    def __init__(self, array: Array) -> None:
        self._array = array

    @property
    def c_contiguous(self) -> bool:
        return is_contiguous(self._array)

    @property
    def f_contiguous(self) -> bool:
        return is_contiguous(self._array, "F")

    contiguous, fortran = c_contiguous, f_contiguous

    @property
    def owndata(self) -> bool:
        return self._array._view is None

    @property
    def writeable(self) -> bool:
        return self._array._role is WRITABLE

    @writeable.setter
    def writeable(self, wanted: Any) -> None:
        if self._array._role is SCALAR:
            raise ValueError("Cannot set flags on array scalars.")
        if wanted and not getattr(self._array._cell, "writable", True):
            raise ValueError("cannot set WRITEABLE flag to True of this array")
        self._array._role = WRITABLE if wanted else READ_ONLY

    def __getitem__(self, key: str) -> Any:
        if hasattr(Flags, name := flag_name(key)):
            return getattr(self, name)
        return self._ask(lambda flags: flags[key])

    def __setitem__(self, key: str, value: Any) -> None:
        setattr(self, flag_name(key), value)

    def __getattr__(self, name: str) -> Any:
        getattr(np.empty(0).flags, name)
        return self._ask(lambda flags: getattr(flags, name))

    def _ask(self, question: Callable[[Any], Any]) -> Any:
        return host_call("ndarray.flags", lambda host: question(host.flags), (self._array,))


def _through_numpy(name: str) -> Callable[..., Any]:
    def run(host: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(host.flat, name)(*args, **kwargs)

    def method(self: "FlatIterator", *args: Any, **kwargs: Any) -> Any:
        return host_call("ndarray.flat", run, (self.base, *args), kwargs)

    return method


class FlatIterator:
    """An Array's `flat`. NumPy does its indexing and its comparisons."""

    __slots__ = ("base", "index")

    def __init__(self, array: Array) -> None:
        self.base, self.index = array, 0

    def __len__(self) -> int:
        return self.base.size

    def __iter__(self) -> Iterator[Array]:
        return self

    def __next__(self) -> Array:
        if self.index >= len(self):
            raise StopIteration
        self.index += 1
        return self.base[np.unravel_index(self.index - 1, self.base.shape)]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return self.base.ravel().__array__(dtype, copy)

    __getitem__, __setitem__ = _through_numpy("__getitem__"), _through_numpy("__setitem__")
    __eq__, __ne__, copy = map(_through_numpy, ("__eq__", "__ne__", "copy"))
    __lt__, __le__, __gt__, __ge__ = map(_through_numpy, ("__lt__", "__le__", "__gt__", "__ge__"))
