"""Finds the shapes that are common enough, among a replay's run-time ones, for an exact trace."""

from collections.abc import Sequence
from typing import Any

from llgrad.engine.cache import LRUCache

# Exact plans are faster, and a small exact replay has a shortcut. A shape gets them once it has had
# this many calls, and this share of the replay's time, which is this many times that of a trace.
CALLS, SHARE, TRACES = 16, 1 / 8, 4
REMEMBERED = 64  # shapes


class Usage:
    """The calls and the time that each shape has had, in one replay with run-time extents."""

    def __init__(self, positions: list[int]) -> None:
        """`positions` says which of the guard's numbers are run-time extents."""
        self._positions, self._total = positions, 0.0
        self._spent = LRUCache[tuple[int, ...], tuple[int, float]](REMEMBERED)
        self._due: tuple[int, ...] | None = None
        self.trace_seconds = 0.0

    def shapes(self, numbers: Sequence[Any]) -> tuple[int, ...]:
        return tuple([numbers[at] for at in self._positions])

    def note(self, shapes: tuple[int, ...], seconds: float) -> None:
        calls, spent = self._spent.get(shapes) or (0, 0.0)
        self._spent[shapes], self._total = (calls + 1, spent + seconds), self._total + seconds
        if calls >= CALLS and spent > max(SHARE * self._total, TRACES * self.trace_seconds):
            self._due, self._spent[shapes] = shapes, (0, 0.0)

    def is_due(self, shapes: tuple[int, ...]) -> bool:
        """Whether to trace these shapes now. If that trace fails, their count starts again."""
        if shapes != self._due:
            return False
        self._due = None
        return True
