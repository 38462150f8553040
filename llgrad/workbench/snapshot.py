"""The Python objects and ndarrays that a function can reach, to be put back after a trace."""

from collections import deque
from collections.abc import Callable, Container, Iterator
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from llgrad.trace.arrays.holders import contents, update
from llgrad.trace.arrays.mirror import Change
from llgrad.trace.arrays.reach import ArrayReach, module_of
from llgrad.trace.code import names_in
from llgrad.trace.reach import NAMESPACES


class Snapshot:
    def __init__(self, reach: ArrayReach) -> None:
        self._holders = {id(x): (x, contents(x)) for x in _holders(reach)}
        self._arrays = [(x, x.tobytes()) for x in reach.arrays if _is_plain_and_writable(x)]
        functions = [x for x in reach.values if type(x) is FunctionType]
        self._globals = reach.names.union(*[names_in(x.__code__).globals for x in functions])

    def changes(self) -> Iterator[Change]:
        for holder, before in self._holders.values():
            now = contents(holder)
            if type(holder) is dict and "__builtins__" in holder:
                now = _merged(before, now, self._globals)
            yield Change(holder, before, now)

    def written_arrays(self) -> list[Any]:
        return [array for array, before in self._arrays if array.tobytes() != before]

    def restore(self) -> None:
        for holder, before, now in self.changes():
            if list(now) != list(before) or any(now[key] is not before[key] for key in now):
                update(holder, now, before)
        for array, data in self._arrays:
            if array.tobytes() != data:
                array[...] = np.frombuffer(data, array.dtype).reshape(array.shape)


def _is_plain_and_writable(array: Any) -> bool:
    return type(array) is np.ndarray and array.flags.writeable and not array.dtype.hasobject


def _holders(reach: ArrayReach) -> Iterator[Any]:
    for value in reach.values:
        kind = type(value)
        if kind in (list, set, deque) or issubclass(kind, (dict, *NAMESPACES)):
            yield value
        elif reach.is_own(module_of(value)):
            yield vars(value) if kind is ModuleType else value
            if kind is FunctionType:
                yield from (value.__globals__, *(value.__closure__ or ()))
            elif not issubclass(kind, type | ModuleType):
                yield kind


def _merged(before: dict[Any, Any], now: dict[Any, Any], names: Container[str]) -> dict[Any, Any]:
    """A module's globals, changed only in these names. Imports and other threads change others."""
    is_ours: Callable[[Any], bool] = lambda key: (
        key in names and not isinstance(now.get(key), ModuleType)
    )
    kept = {key: x for key, x in before.items() if key in now or not is_ours(key)}
    return kept | {key: x for key, x in now.items() if is_ours(key)}
