"""Checks that a function under `jit` does just what the plain function does."""

import io
import random
import re
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from types import MethodType
from typing import Any

import numpy as np

from llgrad.engine.device import Device
from llgrad.frontend.jit import Jitted, jit
from llgrad.frontend.policy import PATIENCE
from llgrad.frontend.report import Report
from llgrad.frontend.stretch import home_of
from llgrad.tensor import Tensor
from llgrad.tensor.generator import state_cell
from llgrad.testing.differential import InvalidProgramError
from llgrad.testing.snapshots import Snapshot, Values, Words

Facts = dict[str, Any]

_ABSENT = Words("absent")
_DECIMAL = re.compile(r"(\d+\.\d+(?:e[-+]?\d+)?)")
_TOLERANCES = {2: 2e-2, 4: 1e-4, 8: 1e-9}  # by the size of a float, relative to the largest value


def check_jit(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Assert that `jit(f)(*args, **kwargs)` does what `f` does, in each of five calls.

    It compares results, exceptions and printed text, and every object that the function or its
    arguments reach. Each call runs plain, is undone, and runs jitted, so the objects end as five
    calls leave them. `f` may be jitted already. Gives its report.

    >>> history = []
    >>> check_jit(lambda x: history.append(x * 2), np.ones(3)).latest
    'replayed'
    """
    if isinstance(f, MethodType) and isinstance(f.__func__, Jitted):
        return check_jit(f.__func__, f.__self__, *args, **kwargs)
    jitted = f if isinstance(f, Jitted) else jit(f)
    plain = jitted.__wrapped__
    draws = np.random.rand.__self__, random.random.__self__, Tensor._of(state_cell(Device.default))  # type: ignore[attr-defined]
    roots = {"args": args, "kwargs": kwargs, "f": plain, "the random generators": draws}

    def facts(function: Any, before: Snapshot) -> Facts:
        return _observe(partial(function, *args, **kwargs), roots, before)[1].facts

    for call in range(1, PATIENCE + 1):
        before = Snapshot(roots, home_of(plain))
        expected = facts(plain, before)
        before.restore()
        if _difference(found := facts(jitted, before), expected):
            before.restore()
            if difference := _difference(facts(plain, before), expected):
                raise ValueError(f"the plain function doesn't repeat itself: {difference}")
            _require_same(found, expected, call, jitted)
    return jitted.report()


def check_calls(program: Callable[[Any], Any]) -> list[Any]:
    """Run `program(jit)` twice, once with a `jit` that does nothing, and compare every call.

    The program makes its own objects, and may change them between calls. A call that raises gives
    the exception. The result is the way that each call ran, as in `Report.latest`.
    """
    expected, ways = _plain_calls(program), list[Any]()

    def compare(facts: Facts, function: Any) -> None:
        ways.append(function.report().latest)
        _require_same(facts, expected[len(ways) - 1], len(ways), function)

    program(partial(_watched, jit, compare))
    return ways


def are_alike(first: Callable[[Any], Any], second: Callable[[Any], Any]) -> bool:
    """Whether two programs for `check_calls` do the same without `jit`."""
    return not any(map(_difference, _plain_calls(first), _plain_calls(second)))


def _plain_calls(program: Callable[[Any], Any]) -> list[Facts]:
    calls: list[Facts] = []
    try:
        program(partial(_watched, lambda f, **_: f, lambda facts, _: calls.append(facts)))
    except Exception as error:
        raise InvalidProgramError(f"the program fails without jit: {error!r}") from error
    return calls


def _watched(wrap: Any, note: Any, f: Any = None, **options: Any) -> Any:
    """A decorator like `wrap`, which hands `note` the facts after each call."""
    if f is None:
        return partial(_watched, wrap, note, **options)
    function, latest = wrap(f, **options), Snapshot({}, home_of(f))

    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal latest
        roots = {"args": args, "kwargs": kwargs, "f": f}
        result, latest = _observe(partial(function, *args, **kwargs), roots, latest)
        note(latest.facts, function)
        return result

    return call


def _require_same(found: Facts, expected: Facts, call: int, jitted: Any) -> None:
    if difference := _difference(found, expected):
        raise AssertionError(f"in call {call} under jit, {difference}\n{jitted.report()}")


def _observe(
    call: Callable[[], Any], roots: dict[str, Any], before: Snapshot
) -> tuple[Any, Snapshot]:
    with redirect_stdout(io.StringIO()) as output:
        try:
            result, error = call(), None
        except Exception as raised:
            result, error = None, raised
    after = Snapshot({"the exception": error, **roots, "the result": result}, before.home, before)
    parts = _DECIMAL.split(output.getvalue())
    after.facts |= {
        "the printed text": "#".join(parts[::2]),
        "the printed numbers": Values(np.array(parts[1::2], np.float32)),
    }
    if error is not None:
        after.facts["the exception"] = Words(f"{type(error).__name__}: {error}")
    return result if error is None else error, after


def _difference(found: Facts, expected: Facts) -> str | None:
    for name in expected | found:
        ours, theirs = found.get(name, _ABSENT), expected.get(name, _ABSENT)
        if not _is_same(ours, theirs):
            ours, theirs = (x.array if type(x) is Values else x for x in (ours, theirs))
            return f"{name} is {ours!r}, and not {theirs!r}"
    return None


def _is_same(ours: Any, theirs: Any) -> bool:
    if type(ours) is not type(theirs):
        return False
    if isinstance(ours, frozenset):  # which may hold a NaN
        return sorted(map(repr, ours)) == sorted(map(repr, theirs))
    if isinstance(ours, tuple):
        return len(ours) == len(theirs) and all(map(_is_same, ours, theirs))
    if not isinstance(ours, float | complex | np.generic | np.ndarray):
        return bool(ours == theirs)
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        return False
    if ours.tobytes() == theirs.tobytes():
        return True
    if ours.dtype.kind not in "fc" and ours.dtype.name != "bfloat16":
        return bool(np.array_equal(ours, theirs))
    tolerance = _TOLERANCES.get(ours.real.itemsize, 1e-9)
    ours, theirs = ours.astype(complex), theirs.astype(complex)
    scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
    return bool(np.allclose(ours, theirs, 0, tolerance * scale, equal_nan=True))
