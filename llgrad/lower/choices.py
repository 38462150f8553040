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
    """Records a planner's decisions in `made`, and overrides those named in `wanted`.

    The options of a decision depend on earlier ones. A wanted value that is not among the options
    is ignored.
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
        """The decisions that differ from their defaults."""
        return {name: x.value for name, x in self.made.items() if x.value != x.default}


class Chooser(Protocol):
    def __call__(self, name: str, default: T, others: Iterable[T]) -> T: ...


def by_default(name: str, default: T, others: Iterable[T]) -> T:
    """A `Chooser` that always takes the default, and records nothing."""
    return default


def around(value: int, unit: int = 1, most: int = 1 << 62) -> list[int]:
    """Multiples of `unit` from a quarter of `value` to four times it."""
    scaled = (int(value * factor) for factor in (0.25, 0.5, 2, 4))
    return [-(-max(min(x, most), 1) // unit) * unit for x in scaled]
