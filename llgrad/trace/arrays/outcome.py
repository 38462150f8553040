"""What a call returns and rebinds, in a form that a replay can make again."""

from collections.abc import Callable
from itertools import combinations
from types import CellType
from typing import Any

import numpy as np

from llgrad.engine.device import Device
from llgrad.numpy.base import SCALAR, Array
from llgrad.numpy.operands import DTYPES, copy_of
from llgrad.trace.arrays.holders import contents, update
from llgrad.trace.arrays.mirror import Change, Mirror
from llgrad.trace.arrays.reach import ArrayReach
from llgrad.trace.recorder import Unreplayable
from llgrad.trace.results import Builder, take_apart


class Outcome:
    """`build` takes the ndarrays for `arrays`, followed by the objects that `fetched` names."""

    def __init__(self, mirror: Mirror, reach: ArrayReach, arrays: dict[int, Any]) -> None:
        self._mirror, self._reach, self._arrays = mirror, reach, arrays
        self.fetched: list[str] = []

    def builder(self, result: Any, changes: list[Change], device: Device) -> Builder:
        """Also puts an Array in `arrays` in place of each constant ndarray."""
        build = self._take_apart(result)
        rebindings = [self._rebinding(change) for change in changes]
        constants = [x for x in self._arrays.values() if not isinstance(x, Array)]
        for array in constants:
            if array.dtype not in DTYPES or not array.flags.writeable:
                raise Unreplayable("it returns a constant array that a replay can't make")
        if any(np.may_share_memory(*pair) for pair in combinations(constants, 2)):
            raise Unreplayable("it returns constant arrays that share memory")
        self._arrays.update({id(array): copy_of(array, device) for array in constants})
        if not rebindings:
            return build

        def rebind_and_build(leaves: list[Any], floats: list[Any]) -> Any:
            for holder, items in rebindings:
                target = holder(leaves, floats)
                old = contents(target)
                update(target, old, old | {key: x(leaves, floats) for key, x in items.items()})
            return build(leaves, floats)

        return rebind_and_build

    def _rebinding(self, change: Change) -> tuple[Builder, dict[Any, Builder]]:
        """New arrays under the old names. A new number would fail the next guard anyway."""
        original, before, now = change
        items = {key: x for key, x in now.items() if before.get(key) is not x}
        are_arrays = all(isinstance(x, Array) and x._role is not SCALAR for x in items.values())
        if list(now) != list(before) or not are_arrays or type(original) is CellType:
            raise Unreplayable("it changes Python objects")
        return self._fetch(original), {key: self._take_apart(x) for key, x in items.items()}

    def _fetch(self, original: Any) -> Builder:
        if (name := self._reach.variable(original)) is None:
            if not isinstance(original, dict):
                raise Unreplayable(f"it uses a {type(original).__name__} that can't be found again")
            name = self._reach.source.constant(original)  # a module's globals
        self.fetched.insert(0, name)
        place = -len(self.fetched)
        return lambda leaves, floats: leaves[place]

    def _take_apart(self, value: Any) -> Builder:
        return take_apart(value, self._arrays, self._mirror, (Array, np.ndarray), self._other)

    def _other(self, value: Any) -> Builder | None:
        mirror = self._mirror
        if mirror.holds(value):
            return self._fetch(mirror.original(value))
        if (kind := mirror.original(type(value))) is type(value):
            return None
        return _instance(kind, {key: self._take_apart(x) for key, x in contents(value).items()})


def _instance(kind: type, parts: dict[str, Builder]) -> Callable[..., Any]:
    def build(leaves: list[Any], floats: list[Any]) -> Any:
        instance: Any = object.__new__(kind)
        update(instance, {}, {key: part(leaves, floats) for key, part in parts.items()})
        return instance

    return build
