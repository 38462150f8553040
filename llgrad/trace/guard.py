"""Guards: straight-line Python that checks whether a trace fits a call, and fetches its cells.

The source holds only generated names. Every key, name and value of the user's is a constant in the
function's namespace. A shortcut is a guard that goes on to make the whole call.
"""

from collections.abc import Callable
from copy import copy
from functools import lru_cache
from itertools import combinations
from types import CodeType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

# Takes the function, its positional arguments and its keywords. Gives the trace's cells and the
# values on its tape of floats, or None.
Guard: TypeAlias = Callable[
    [Any, tuple[Any, ...], dict[str, Any]], "tuple[list[Any], list[Any]] | None"
]
# Takes the same. Gives the call's result, or None with nothing changed.
Shortcut: TypeAlias = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]

COMPILED_SOURCES = 64  # traces that differ only in constants have the same source
PAIRWISE = 8  # up to this many objects, comparing each pair is faster than making a set


class Source:
    """A guard being written."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.namespace: dict[str, Any] = {"same": same}
        self._count = 0
        self._checks: int | None = None  # how many of the lines refuse the call if they raise

    def copy(self) -> "Source":
        other = copy(self)
        other.lines, other.namespace = self.lines.copy(), self.namespace.copy()
        return other

    def constant(self, value: Any) -> str:
        if value is None:
            return "None"
        name = f"k{len(self.namespace)}"
        self.namespace[name] = value
        return name

    def variable(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def let(self, expression: str) -> str:
        name = self.variable()
        self.lines.append(f"{name} = {expression}")
        return name

    def unpack(self, expression: str, count: int) -> list[str]:
        """Variables for the items of something that must have `count` of them."""
        names = [self.variable() for _ in range(count)]
        self.lines.append(f"[{', '.join(names)}] = {expression}")
        return names

    def refuse_if(self, condition: str) -> None:
        self.lines.append(f"if {condition}: return None")

    def require_is(self, expression: str, value: Any) -> None:
        self.refuse_if(f"{expression} is not {self.constant(value)}")

    def require_same(self, name: str, value: Any) -> None:
        expected = self.constant(value)
        self.refuse_if(f"{name} is not {expected} and not same({name}, {expected})")

    def require_distinct(self, names: list[str]) -> None:
        """No two may be the same object."""
        if len(names) > PAIRWISE:
            self.refuse_if(f"len({{{', '.join(f'id({x})' for x in names)}}}) != {len(names)}")
        elif len(names) > 1:
            self.refuse_if(" or ".join(f"{a} is {b}" for a, b in combinations(names, 2)))

    def end_checks(self) -> None:
        """An exception in any later line is a real one."""
        self._checks = len(self.lines)

    def returning(self, result: str) -> Callable[..., Any]:
        checks = self.lines[: self._checks]
        lines = [
            "def guard(function, args, keywords):",
            "  try:",
            *[f"    {line}" for line in checks],
            "  except (ArithmeticError, LookupError, AttributeError, TypeError, ValueError):",
            "    return None",
            *[f"  {line}" for line in self.lines[len(checks) :]],
            f"  return {result}",
        ]
        scope: dict[str, Callable[..., Any]] = {}
        exec(_compiled("\n".join(lines)), self.namespace, scope)
        return scope["guard"]


class Script(NamedTuple):
    """A guard's checks, and the expressions for what it gives."""

    source: Source
    fetched: list[str]
    tape: str

    def guard(self) -> Guard:
        return self.source.returning(f"[{', '.join(self.fetched)}], {self.tape}")


@lru_cache(COMPILED_SOURCES)
def _compiled(source: str) -> CodeType:
    return compile(source, "<jit guard>", "exec")


def same(first: Any, second: Any) -> bool:
    """Whether no program could tell two values apart: 1 isn't 1.0, and 0.0 isn't -0.0."""
    if type(first) is not type(second):
        return False
    if isinstance(first, np.ndarray | np.generic):
        alike = first.dtype == second.dtype and first.shape == second.shape
        return bool(alike and first.tobytes() == second.tobytes())
    if isinstance(first, float | complex | slice):
        return repr(first) == repr(second)
    return bool(first == second)
