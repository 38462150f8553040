"""NumPy's functions that have no graph in a loop, written in terms of others."""

import operator
from typing import Any

import numpy as np

from llgrad.frontend.loops.core.context import LoopContext
from llgrad.frontend.loops.core.scalars import is_dynamic
from llgrad.frontend.loops.core.stand_ins import require, stands_in
from llgrad.frontend.loops.core.values import is_ndarray, is_real


def _have_array(t: LoopContext, a: Any, b: Any, /, *others: Any, **options: Any) -> bool:
    return any(is_ndarray(x) or is_dynamic(x) for x in (a, b))


@stands_in(_have_array, np.allclose)
def _are_close(*args: Any, **options: Any) -> bool:
    return bool(np.all(np.isclose(*args, **options)))


@stands_in(lambda t, a, b, /: is_ndarray(a) and is_ndarray(b), np.array_equal)
def _are_equal(a: Any, b: Any) -> bool:
    if a.ndim != b.ndim:
        return False
    require(a.shape == b.shape)
    return bool((a == b).all())


def _is_vector(t: LoopContext, value: Any) -> bool:
    return is_ndarray(value) and len(t.array(value).shape) == 1


@stands_in(lambda t, a, at, /: _is_vector(t, a) and is_dynamic(at), np.delete)
def _delete(a: Any, at: Any) -> Any:
    require(type(at) is not bool and -len(a) <= (at := operator.index(at)) < len(a))
    return np.concatenate((a[: at % len(a)], a[at % len(a) + 1 :]))


def _are_bins(t: LoopContext, x: Any, bins: Any, /, right: Any = False) -> bool:
    return (is_real(x) or is_ndarray(x)) and _is_vector(t, bins) and type(right) is bool


@stands_in(_are_bins, np.digitize)
def _digitize(x: Any, bins: Any, right: bool = False) -> Any:
    require(np.result_type(x, bins).kind != "c" and np.all(bins[:-1] <= bins[1:]))
    return np.searchsorted(bins, x, "left" if right else "right")


@stands_in(lambda t, a, x, /: is_ndarray(a) and is_real(x), operator.contains)
def _contains(a: Any, x: Any) -> bool:
    return bool((a == x).any())


@stands_in(lambda t, a, by, /: _is_vector(t, a) and is_dynamic(by), np.roll)
def _roll(a: Any, by: Any) -> Any:
    cut = -operator.index(by) % max(len(a), 1)
    return np.concatenate((a[cut:], a[:cut]))


def _are_counted(t: LoopContext, a: Any, /, *, minlength: Any = 0) -> bool:
    return bool(t.open_loops) and _is_vector(t, a) and t.array(a).dtype.kind == "i"


@stands_in(_are_counted, np.bincount)
def _bincount(a: Any, *, minlength: Any = 0) -> Any:
    require((length := operator.index(minlength)) >= 0)
    for item in a:
        require(item >= 0)
        length = max(length, int(item) + 1)
    counts = np.zeros(length, np.intp)
    for item in a:
        counts[item] += 1
    return counts


@stands_in(lambda t, at, shape, /: is_dynamic(at) and type(shape) is tuple, np.unravel_index)
def _unravel(at: Any, shape: tuple[int, ...]) -> tuple[Any, ...]:
    rest, places = operator.index(at), tuple[Any, ...]()
    for extent in reversed(shape):
        require(operator.index(extent) > 0)
        rest, places = rest // int(extent), (np.intp(rest % int(extent)), *places)
    require(rest == 0)
    return places
