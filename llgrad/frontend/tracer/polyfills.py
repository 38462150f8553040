"""Builtins that call back into Python, written in Python, so that the tracer can enter them."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from llgrad.frontend.interpreter.primitives import MISSING


def any_(items: Iterable[Any], /) -> bool:
    for item in items:  # noqa: SIM110
        if item:
            return True
    return False


def all_(items: Iterable[Any], /) -> bool:
    for item in items:  # noqa: SIM110
        if not item:
            return False
    return True


def contains(items: Iterable[Any], value: Any, /) -> bool:
    for item in items:  # noqa: SIM110
        if item is value or item == value:
            return True
    return False


def extreme(beats: Any, items: Iterable[Any], key: Callable[[Any], Any] | None) -> Any:
    best = best_rank = MISSING
    for item in items:
        rank = item if key is None else key(item)
        if best is MISSING or beats(rank, best_rank):
            best, best_rank = item, rank
    return best


def reduce(
    function: Callable[[Any, Any], Any], items: Iterable[Any], total: Any = MISSING, /
) -> Any:
    for item in items:
        total = item if total is MISSING else function(total, item)
    if total is MISSING:
        raise TypeError("reduce() of empty iterable with no initial value")
    return total


def pairs(source: Any, named: dict[str, Any]) -> list[tuple[Any, Any]]:
    """The items that `dict(source, **named)` would have."""
    if hasattr(source, "keys"):
        found = [(key, source[key]) for key in source.keys()]  # noqa: SIM118
    else:
        found = [_pair(at, item) for at, item in enumerate(source)]
    return found + list(named.items())


def _pair(at: int, item: Any) -> tuple[Any, Any]:
    if len(parts := tuple(item)) != 2:
        message = f"dictionary update sequence element #{at} has length {len(parts)}; 2 is required"
        raise ValueError(message)
    return parts


def accumulate(iterable: Iterable[Any], func: Any = None, *, initial: Any = None) -> Iterator[Any]:
    return _running_totals(iter(iterable), func, initial)


def _running_totals(items: Iterator[Any], func: Any, initial: Any) -> Iterator[Any]:
    total = MISSING
    if initial is not None:
        yield (total := initial)
    for item in items:
        total = item if total is MISSING else total + item if func is None else func(total, item)
        yield total


def starmap(function: Callable[..., Any], iterable: Iterable[Any], /) -> Iterator[Any]:
    return (function(*args) for args in iterable)


def compress(data: Iterable[Any], selectors: Iterable[Any]) -> Iterator[Any]:
    return (item for item, is_kept in zip(data, selectors) if is_kept)
