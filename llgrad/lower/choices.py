"""A plan as data: the named decisions that a backend makes for one kernel."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, Protocol, TypeAlias, TypeVar

Value: TypeAlias = int | str
T = TypeVar("T", bound=Value)


class Choice(NamedTuple):
    value: Value
    default: Value
    options: tuple[Value, ...]  # each gives a right result; the default is one of them


class Choices:
    """Passed through a planner, it overrides the `wanted` decisions, and records all in `made`.

    What can be chosen depends on earlier choices. A wish that isn't on offer has no effect.
    """

    def __init__(self, wanted: Mapping[str, Value] | None = None) -> None:
        self.wanted = wanted or {}
        self.made: dict[str, Choice] = {}

    def choose(self, name: str, default: T, others: Iterable[T]) -> T:
        options = sorted({default, *others})
        value = next((x for x in options if x == self.wanted.get(name)), default)
        self.made[name] = Choice(value, default, tuple(options))
        return value

    def changes(self) -> dict[str, Value]:
        """The wishes that made a difference."""
        return {name: x.value for name, x in self.made.items() if x.value != x.default}


class Chooser(Protocol):
    def __call__(self, name: str, default: T, others: Iterable[T]) -> T: ...


def by_default(name: str, default: T, others: Iterable[T]) -> T:
    """A `Chooser` for decisions that aren't on offer."""
    return default


def around(value: int, unit: int = 1, most: int = 1 << 62) -> list[int]:
    """Multiples of `unit` from a quarter of `value` to four times it."""
    scaled = (int(value * factor) for factor in (0.25, 0.5, 2, 4))
    return [-(-max(min(x, most), 1) // unit) * unit for x in scaled]
