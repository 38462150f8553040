"""Writes the straight-line Python of a guard, and of what a replay does after its kernels.

The source holds only generated names. Every key, name and value of the user's is a constant in the
function's namespace.
"""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import combinations, count, groupby
from operator import is_
from traceback import walk_tb
from types import CodeType
from typing import Any

import numpy as np

MISS: Any = object()  # what a guard gives if its trace doesn't fit the call

COMPILED_SOURCES = 64  # traces that differ only in constants have the same source
PAIRWISE = 8  # up to this many objects, comparing each pair is faster than making a set

_VARIABLE = re.compile(r"\bv\d+\b")
_REFUSAL = ": return MISS"
_INEXACT = (float, complex, np.inexact)


class SourceWriter:
    """Collects lines of Python, with the constants and the variable names that they use."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.namespace: dict[str, Any] = {"same": same, "MISS": MISS, "missed": _missed}
        self._constants: dict[int, str] = {}
        self.nans: set[int] = set()  # the ids of the NaNs that the guard requires by identity
        self._numbers = count()  # two threads may write shortcuts at once, and need distinct names

    def branch(self) -> "SourceWriter":
        """A writer with lines of its own, which shares this one's names."""
        other = SourceWriter()
        other.namespace, other._constants = self.namespace, self._constants
        other._numbers = self._numbers
        return other

    def constant(self, value: Any) -> str:
        """The name by which the lines can refer to an object."""
        if value is None:
            return "None"
        name = self._constants.get(id(value)) or f"k{next(self._numbers)}"
        self.namespace[name], self._constants[id(value)] = value, name
        return name

    def variable(self) -> str:
        return f"v{next(self._numbers)}"

    def let(self, expression: str) -> str:
        """Assign an expression to a new variable, and return its name."""
        name = self.variable()
        self.lines.append(f"{name} = {expression}")
        return name

    def unpack(self, expression: str, length: int) -> list[str]:
        """Variables for the items of something that must have `length` of them."""
        names = [self.variable() for _ in range(length)]
        self.lines.append(f"{listed(names)} = {expression}")
        return names

    def call(self, function: Any, *arguments: str) -> str:
        return f"{self.constant(function)}({', '.join(arguments)})"

    def refuse_if(self, condition: str) -> None:
        self.lines.append(f"if {condition}{_REFUSAL}")

    def require_is(self, expression: str, value: Any) -> None:
        self.refuse_if(f"{expression} is not {self.constant(value)}")

    def require_same(self, name: str, value: Any) -> None:
        expected = self.constant(value)
        self.nans.update(map(id, nans(value)))
        self.refuse_if(f"{name} is not {expected} and not same({name}, {expected})")

    def require_distinct(self, names: list[str]) -> None:
        """Make the guard miss if any two of these variables are the same object."""
        if len(names) > PAIRWISE:
            self.refuse_if(f"len({{{', '.join(f'id({x})' for x in names)}}}) != {len(names)}")
        elif len(names) > 1:
            self.refuse_if(" or ".join(f"{a} is {b}" for a, b in combinations(names, 2)))

    def function(self, parameters: str, checks: list[str], rest: list[str]) -> Callable[..., Any]:
        """Compile a function of `checks` and then `rest`.

        An exception in a check counts as a miss.
        """
        lines = [f"def replay({parameters}):"]
        if checks:
            lines += [
                "  try:",
                *[f"    {x}" for x in _joined(checks)],
                "  except Exception as error: return missed(error)",
            ]
        scope: dict[str, Callable[..., Any]] = {}
        exec(_compiled("\n".join(lines + [f"  {x}" for x in rest])), self.namespace, scope)
        return scope["replay"]


def _joined(lines: list[str]) -> Iterator[str]:
    """Merge each run of checks into one `if`, which compiles faster, and drop repeated checks."""
    tested: set[str] = set()
    for are_refusals, run in groupby(lines, lambda line: line.endswith(_REFUSAL)):
        if not are_refusals:
            yield from run
        elif new := [line for line in dict.fromkeys(run) if line not in tested]:
            tested.update(new)
            conditions = [f"({line[len('if ') : -len(_REFUSAL)]})" for line in new]
            yield f"if {' or '.join(conditions)}{_REFUSAL}"


def _missed(error: Exception) -> Any:
    """MISS, for an exception in a guard.

    A guard calls none of the user's code. So if the traceback has some, a signal's handler raised
    it, and it is raised again.
    """
    for frame, _ in walk_tb(error.__traceback__):
        if not frame.f_globals.get("__name__", "llgrad").startswith(("llgrad", "numpy")):
            raise error
    return MISS


def variables_in(text: str) -> list[str]:
    """The generated variables that some lines or an expression mention."""
    return _VARIABLE.findall(text)


def listed(names: Any) -> str:
    return f"[{', '.join(names)}]"


@lru_cache(COMPILED_SOURCES)
def _compiled(source: str) -> CodeType:
    return compile(source, "<jit replay>", "exec")


def nans(value: Any) -> list[Any]:
    """The NaNs in a number, or in nested sequences of numbers."""
    if type(value) in (tuple, list, frozenset):
        return [nan for item in value if type(item) is not int for nan in nans(item)]
    return [value] if issubclass(type(value), _INEXACT) and value != value else []


def same(first: Any, second: Any) -> bool:
    """Whether no program could tell two values apart: 1 isn't 1.0, and 0.0 isn't -0.0."""
    kind = type(first)
    if kind is not type(second):
        return False
    if issubclass(kind, tuple | list | frozenset):
        if len(first) != len(second):
            return False
        return all(map(is_, first, second)) or all(map(same, first, second))
    if nans(first):  # a container finds a NaN by its identity
        return first is second
    if issubclass(kind, np.generic):
        return bool(first.dtype == second.dtype and first.tobytes() == second.tobytes())
    if issubclass(kind, float | complex | slice | range | np.dtype):
        return bool(repr(first) == repr(second) and getattr(first, "metadata", None) is None)
    return bool(first == second)
