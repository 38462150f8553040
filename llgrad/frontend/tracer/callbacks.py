"""NumPy's functions that call the user's, such as `np.vectorize`, when their arrays are constants.

NumPy runs them during the trace. Each call back is traced, so what it reads is guarded.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from llgrad.frontend.interpreter.primitives import MISSING
from llgrad.frontend.stops import Break
from llgrad.frontend.tracer.constants import STEP_ELEMENTS, spend
from llgrad.frontend.tracer.context import Context, Proxy, rule
from llgrad.frontend.tracer.kinds import name_of
from llgrad.frontend.tracer.library import build, call_numpy, contents, is_array, on_arrays
from llgrad.numpy.base import Array
from llgrad.numpy.host_calls import leaves, map_leaves


def _run(t: Context, name: str, function: Any, args: Any, keywords: Mapping[str, Any]) -> Any:
    """Run a NumPy function that calls back into the trace.

    It must give new arrays, and write to none.
    """
    if t.recorder.options.needs_graph and t.recorder.options.has_effects:
        raise Break(f"a call of {name}")  # which is then opaque, and may give anything

    def leaf(value: Any) -> Any:
        return _traced(t, name, value) if _is_function(t, value) else _constant(t, name, value)

    args, keywords = t.copy((tuple(args), dict(keywords)), leaf)
    arrays = [x for x in leaves((args, [*keywords.values()])) if type(x) is np.ndarray]
    calls = math.prod({x.shape: x.size for x in arrays}.values())  # at most, if they broadcast
    spend(t, calls * STEP_ELEMENTS, f"{name} of a large array")
    result = build(t, function, args, keywords, is_numpy=True)
    return on_arrays(t, lambda: result, ())


def _is_function(t: Context, value: Any) -> bool:
    return type(value) is not type and t.call(callable, (value,))


def _constant(t: Context, name: str, value: Any) -> Any:
    if isinstance(value, Array) and not t.is_proxy(value):
        raise Break(f"{name} of an Array")
    return contents(t, value, name) if is_array(value) else t.concrete(value)


def _traced(t: Context, name: str, function: Any) -> Callable[..., Any]:
    def given(value: Any) -> Any:
        if type(value) is not np.ndarray:
            return t.concrete(value)
        copy = value.copy("K")
        copy.flags.writeable = False  # a write would have to reach the original
        return on_arrays(t, lambda: copy, ())

    def call(*args: Any, **keywords: Any) -> Any:
        t.touch()
        result = t.call(function, *map_leaves(given, (args, keywords)))
        return t.copy(result, partial(_constant, t, name))

    return call


def _taking_functions(function: Any) -> None:
    @rule(function)
    def call(t: Context, /, *args: Any, **keywords: Any) -> Any:
        given = leaves(t.copy((*args, *keywords.values()), lambda x: x))
        if not any(_is_function(t, x) for x in given):
            return call_numpy(t, function, args, keywords)
        return _run(t, f"np.{name_of(function)}", function, args, keywords)


_taking_functions(np.apply_along_axis)
_taking_functions(np.piecewise)


class Vectorized(Proxy):
    """A proxy for the result of `np.vectorize` or `np.frompyfunc`.

    As a decorator, it has no function at first.
    """

    def __init__(self, t: Context, maker: Any, function: Any, args: Any, keywords: Any) -> None:
        self.kind, self.name = np.ufunc if maker is np.frompyfunc else maker, f"np.{maker.__name__}"
        self.make, self.function = partial(_make, maker, *t.concrete((args, keywords))), function
        if not (function is MISSING or t.call(callable, (function,))):
            raise Break(f"a call of {self.name}")
        build(t, self.make, (id,), {}, is_numpy=True)  # which checks the options

    def recipe(self) -> tuple[Any, ...]:
        return (self.make,) if self.function is MISSING else (self.make, self.function)


def _make(maker: Any, args: Any, keywords: Any, *function: Any) -> Any:
    return maker(*function, *args, **keywords)


@rule(np.vectorize)
def _vectorize(t: Context, pyfunc: Any = MISSING, *args: Any, **keywords: Any) -> Vectorized:
    return Vectorized(t, np.vectorize, pyfunc, args, keywords)


@rule(np.frompyfunc)
def _from_function(t: Context, function: Any, /, *args: Any, **keywords: Any) -> Vectorized:
    return Vectorized(t, np.frompyfunc, function, args, keywords)


@rule(np.vectorize.__call__, np.ufunc.__call__)
def _call_vectorized(t: Context, value: Any, /, *args: Any, **keywords: Any) -> Any:
    if type(value) is not Vectorized:
        raise Break(f"a call of {name_of(value)}")
    if value.function is MISSING and len(args) == 1 and not keywords:
        t.touch()
        value.function = args[0]
        return value
    real = value.make(_traced(t, value.name, value.function))
    may_write = value.kind is np.ufunc and (keywords or len(args) > real.nin)
    if may_write or value.function is MISSING:
        raise Break(f"a call of {value.name}")
    return _run(t, value.name, real, args, keywords)
