"""Taking a function's result apart, so that each replay can build another like it."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any, Protocol, TypeAlias

import numpy as np

from llgrad.tensor import Tensor
from llgrad.trace.floats import is_stand_in, plain
from llgrad.trace.guard import Source
from llgrad.trace.reach import IMMUTABLE
from llgrad.trace.recorder import Unreplayable

# Takes the result's distinct tensors or arrays, and the values on the tape of floats.
Builder: TypeAlias = Callable[[list[Any], list[Any]], Any]

_CONSTANTS = (*IMMUTABLE, np.number, np.bool_, np.dtype, Enum)


class Surroundings(Protocol):
    def holds(self, value: Any) -> bool:
        """Whether a value existed before the call."""


def take_apart(
    value: Any,
    leaves: dict[int, Any],
    outside: Surroundings,
    kinds: Any = Tensor,
    other: Callable[[Any], Builder | None] = lambda value: None,
) -> Builder:
    """Adds the objects of these `kinds` in `value` to `leaves`, by id. `other` gets the rest."""
    kind = type(value)
    if issubclass(kind, kinds):
        place = list(leaves).index(id(value)) if id(value) in leaves else len(leaves)
        leaves[id(value)] = value
        return _Leaf(place)
    if is_stand_in(value) and value._tape.open:
        place = value._place
        return lambda leaves, floats: floats[place]
    if issubclass(kind, _CONSTANTS):
        return _Constant(value)
    if kind is tuple or (isinstance(value, tuple) and hasattr(kind, "_make")):
        make, items = getattr(kind, "_make", tuple), value
    elif kind is list and not outside.holds(value):
        make, items = list, value
    elif kind in (dict, OrderedDict) and not outside.holds(value):
        make, items = kind, list(value.items())
    elif build := other(value):
        return build
    else:
        raise Unreplayable(f"it returns a {kind.__name__} that a replay can't make")
    parts = [take_apart(item, leaves, outside, kinds, other) for item in items]
    return _Container(make, parts)


@dataclass(slots=True)
class _Leaf:
    place: int

    def __call__(self, leaves: list[Any], floats: list[Any]) -> Any:
        return leaves[self.place]


@dataclass(slots=True)
class _Constant:
    value: Any

    def __call__(self, leaves: list[Any], floats: list[Any]) -> Any:
        return self.value


@dataclass(slots=True)
class _Container:
    make: Callable[[list[Any]], Any]
    parts: list[Builder]

    def __call__(self, leaves: list[Any], floats: list[Any]) -> Any:
        return self.make([part(leaves, floats) for part in self.parts])


def call_builder(source: Source, build: Builder, leaves: list[str], floats: str) -> str:
    """A name for what `build` makes of these variables, with no call where none is needed."""
    if isinstance(build, _Leaf):
        return leaves[build.place]
    if isinstance(build, _Constant):
        return source.constant(build.value)
    if isinstance(build, _Container):
        parts = [call_builder(source, part, leaves, floats) for part in build.parts]
        return source.let(f"{source.constant(build.make)}([{', '.join(parts)}])")
    return source.let(f"{source.constant(build)}([{', '.join(leaves)}], {floats})")


def with_plain_floats(value: Any) -> Any:
    """A result with numbers for the stand-ins in it. Lists and dicts are changed in place."""
    if is_stand_in(value):
        return plain(value)
    if type(value) in (list, dict):
        for key, item in list(enumerate(value) if type(value) is list else value.items()):
            if is_stand_in(item) or type(item) is tuple:
                value[key] = with_plain_floats(item)
    elif type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_make")):
        items = [with_plain_floats(item) for item in value]
        if any(new is not old for new, old in zip(items, value)):
            return getattr(value, "_make", tuple)(items)
    return value
