"""Coming out of the mirror: real things in place of twins and stand-ins."""

from collections.abc import Callable
from operator import is_not
from typing import Any

import numpy as np

from llgrad.numpy.base import Array
from llgrad.trace.arrays.holders import contents, update
from llgrad.trace.arrays.library import give_up, real
from llgrad.trace.arrays.mirror import (
    ATOMS,
    CONTAINERS,
    INERT,
    Change,
    Mirror,
    is_named_tuple,
)
from llgrad.trace.arrays.reach import is_pure
from llgrad.trace.floats import is_stand_in
from llgrad.trace.reach import NAMESPACES


def arrays_in(mirror: Mirror, result: Any, changes: list[Change]) -> dict[int, Any]:
    """The Arrays and ndarrays that outlive a call, by id. Gives up on what could hide others."""
    found: dict[int, Any] = {}
    walk = _Walk(mirror, lambda x: found.setdefault(id(x), x), writes=False)
    for value in (result, *[x for change in changes for x in _new_items(change).items()]):
        walk.real(value)
    return found


def restore(mirror: Mirror, result: Any, changes: list[Change], hosts: dict[int, Any]) -> Any:
    """Make the changes, and give the real result. `hosts` has the ndarray for each Array."""
    walk = _Walk(mirror, lambda x: hosts.get(id(x), x), writes=True)
    for change in changes:
        old, new = contents(change.original), walk.real(_new_items(change))
        kept = {
            key: new.get(key, old.get(key))
            for key in map(walk.real, change.now)
            if key in new or key in old
        }
        # What another thread has added meanwhile stays.
        added = {key: x for key, x in old.items() if key not in change.before and key not in kept}
        update(change.original, old, kept | added)
    return walk.real(result)


def _new_items(change: Change) -> dict[Any, Any]:
    before = change.before
    return {key: x for key, x in change.now.items() if key not in before or before[key] is not x}


class _Walk:
    """With `writes`, it converts new objects in place."""

    def __init__(self, mirror: Mirror, leaf: Callable[[Any], Any], writes: bool) -> None:
        self._mirror, self._leaf, self._writes = mirror, leaf, writes
        self._done: dict[int, tuple[Any, Any]] = {}  # holding each value keeps its id taken

    def real(self, value: Any) -> Any:
        kind = type(value)
        if kind in ATOMS:
            return value
        if issubclass(kind, Array) or (kind is np.ndarray and not value.dtype.hasobject):
            return self._leaf(value)
        if is_stand_in(value):
            return real(value) if self._writes else value
        if self._mirror.holds(value):
            return self._mirror.original(value)
        if id(value) not in self._done:
            self._done[id(value)] = value, value  # in case it holds itself
            self._done[id(value)] = value, self._new(value)
        return self._done[id(value)][1]

    def _new(self, value: Any) -> Any:
        kind = type(value)
        if kind is tuple or is_named_tuple(value):
            return getattr(kind, "_make", tuple)([self.real(item) for item in value])
        original = self._mirror.original(kind)
        if kind in (*CONTAINERS, *NAMESPACES) or original is not kind:
            old = contents(value)
            new = {self.real(key): self.real(x) for key, x in old.items()}
            if self._writes:
                if original is not kind:
                    object.__setattr__(value, "__class__", original)
                if isinstance(value, dict | set) and any(map(is_not, old, new)):
                    value.clear()  # an equal key wouldn't replace a stand-in
                    old = {}
                update(value, old, new)
            return value
        is_inert = issubclass(kind, INERT) or (kind is type and is_pure(value.__module__))
        if (found := real(value)) is value and not (self._writes or is_inert):
            give_up(f"it returns or keeps a {kind.__name__}")
        return found
