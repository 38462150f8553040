"""Bounded in-memory caches, and the one call that empties them all."""

import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Generic, TypeVar

from llgrad.engine.signals import guard_removals

__all__ = ["LRUCache", "clear_caches", "on_clear"]

K = TypeVar("K")
V = TypeVar("V")

# Finding the oldest entries takes a sort, so a full cache drops 1/EVICTED_PART of them at once.
EVICTED_PART = 16

_clock = itertools.count()
_caches: "weakref.WeakValueDictionary[int, LRUCache[Any, Any]]" = guard_removals(
    weakref.WeakValueDictionary()
)
_callbacks: list[Callable[[], object]] = []


@dataclass(slots=True)
class _Entry(Generic[K, V]):
    key: K
    value: V
    last_used: int


class LRUCache(Generic[K, V]):
    """A mapping of at most `capacity` entries, which forgets those least recently used.

    A hit hashes its key once. Every change is a single dict operation, so threads, finalizers
    and forked children need no lock.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._entries: dict[K, _Entry[K, V]] = {}
        _caches[next(_clock)] = self

    def get(self, key: K) -> V | None:
        """The value for `key`, which now counts as recently used, or None."""
        entry = self._entries.get(key)
        if entry is None:
            return None
        entry.last_used = next(_clock)
        return entry.value

    def __setitem__(self, key: K, value: V) -> None:
        self._entries[key] = _Entry(key, value, next(_clock))
        if len(self._entries) > self.capacity:
            entries = sorted(self._entries.values(), key=attrgetter("last_used"), reverse=True)
            for entry in entries[self.capacity - self.capacity // EVICTED_PART :]:
                self._entries.pop(entry.key, None)

    def __contains__(self, key: K) -> bool:
        return key in self._entries

    def __len__(self) -> int:
        return len(self._entries)

    def values(self) -> list[V]:
        """A snapshot of the values."""
        return [entry.value for entry in list(self._entries.values())]

    def clear(self) -> None:
        """Forget every entry."""
        self._entries.clear()


def on_clear(callback: Callable[[], object]) -> None:
    """Have `clear_caches` call `callback`, after it has emptied the `LRUCache`s."""
    _callbacks.append(callback)


def clear_caches() -> None:
    """Empty every in-memory cache. The cache on disk stays.

    >>> llgrad.clear_caches()
    """
    for reference in _caches.valuerefs():
        if (cache := reference()) is not None:
            cache.clear()
    for callback in _callbacks:
        callback()
