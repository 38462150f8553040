"""How a call of a transformed function runs.

Tensors and Arrays have a graph anyway, so their call runs at once. NumPy code has one only while it
is traced, so it goes through `jit`'s machinery, and later calls are replays.
"""

import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from llgrad.engine.cache import LRUCache
from llgrad.engine.cell import this_thread
from llgrad.frontend.dispatch import Dispatcher
from llgrad.frontend.options import Options
from llgrad.frontend.stops import OfTensors
from llgrad.frontend.transformed import unwrapped
from llgrad.frontend.transforms.bodies import BODIES, MAY_BREAK
from llgrad.frontend.transforms.tapes import GraphTape
from llgrad.frontend.transforms.trees import CONTAINERS
from llgrad.tensor.front import Front

# The traces of this many functions are kept for a transform that is made anew for each call.
MAX_FUNCTIONS = 64

_ARRAYS = (np.ndarray, Front, GraphTape)  # a tape that isn't stored holds a graph

# By the body and the function's code: the latest dispatcher, and the transform that uses it.
_latest = LRUCache[Hashable, tuple[Dispatcher, Callable[[], Any]]](MAX_FUNCTIONS)


def call(
    owner: Any,
    body: str,
    function: Callable[..., Any],
    options: tuple[Any, ...],
    args: tuple[Any, ...],
    keywords: dict[str, Any],
) -> Any:
    """Call a transform: at once for Tensors and Arrays, and through a dispatcher for NumPy code."""
    if not (this_thread.trace or _has_graph((*args, keywords) if keywords else args)):
        dispatcher = getattr(owner, "_dispatcher", None) or dispatcher_for(owner, body, function)
        try:
            return dispatcher.call((function, options, *args), keywords)
        except OfTensors:
            pass
    return BODIES[body](function, options, *args, **keywords)


def _has_graph(values: Iterable[Any]) -> bool | None:
    """Whether the first array in some trees is a Tensor or an Array. None if they have none."""
    for value in values:
        if isinstance(value, _ARRAYS):
            return not isinstance(value, np.ndarray)
        if isinstance(value, CONTAINERS):
            found = _has_graph(value.values() if isinstance(value, dict) else value)
            if found is not None:
                return found
    return None


def dispatcher_for(owner: Any, body: str, function: Any) -> Dispatcher:
    """A transform's dispatcher. It reuses that of a dead transform, as for `grad(f)(x)` in a loop.

    The function is an argument of its traces, so their guards tell two closures apart.
    """
    if owner is not None and hasattr(owner, "_dispatcher"):
        return owner._dispatcher  # type: ignore[no-any-return]
    inner = unwrapped(function)
    key: Any = body, getattr(inner, "__code__", None) or getattr(inner, "__name__", type(inner))
    dispatcher, user = _latest.get(key) or (None, _nobody)
    if dispatcher is None or user() is not None:
        options = Options(is_forced=True, needs_graph=body not in MAY_BREAK)
        dispatcher = Dispatcher(BODIES[body], options, users=function)
        _latest[key] = dispatcher, _nobody
    if owner is not None:
        owner._dispatcher, _latest[key] = dispatcher, (dispatcher, weakref.ref(owner))
    return dispatcher


def _nobody() -> None:
    """Acts as a dead weak reference to a transform."""
