"""Gradients of functions."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from llgrad.engine.cell import this_thread
from llgrad.frontend.differentiate import differentiate
from llgrad.frontend.dispatch import Dispatcher
from llgrad.frontend.graph.recorder import Options
from llgrad.frontend.stops import OfTensors
from llgrad.frontend.transformed import Transformed
from llgrad.numpy.host_calls import map_leaves
from llgrad.tensor.front import Front


def grad(function: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """A function that gives the gradient of `function`, whose result is one number.

    `argnums` picks one positional argument, or several for a tuple of gradients. Such an argument
    is a float tensor or NumPy array, or tuples, lists and dicts of them, and its gradient has the
    same structure. No tensor's `grad` changes. The result can be differentiated again.
    """
    return Gradient(function, argnums, False)


def value_and_grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0
) -> Callable[..., tuple[Any, Any]]:
    """As `grad`, but giving `function`'s value and then the gradient."""
    return Gradient(function, argnums, True)


class Gradient(Transformed):
    """NumPy code has a graph only while it is traced, so that goes through `jit`'s machinery."""

    __slots__ = ("_dispatcher",)

    def __init__(
        self, function: Callable[..., Any], argnums: int | Sequence[int], with_value: bool
    ) -> None:
        if not callable(function):
            raise TypeError(f"a gradient is that of a function, not of {type(function).__name__}")
        super().__init__(function, argnums if isinstance(argnums, int) else (*argnums,), with_value)

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        if this_thread.trace or _has_fronts(args, keywords):
            return differentiate(self.__wrapped__, self._options, args, keywords)
        if not hasattr(self, "_dispatcher"):
            # Another like this, or the dispatcher would hold its own holder.
            alike = Gradient(self.__wrapped__, *self._options)
            self._dispatcher = Dispatcher(alike, Options(needs_graph=True))
        try:
            return self._dispatcher.call(args, keywords)
        except OfTensors:
            return differentiate(self.__wrapped__, self._options, args, keywords)


def _has_fronts(args: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    if args and isinstance(args[0], Front | np.ndarray):
        return isinstance(args[0], Front)
    found: list[Any] = []
    map_leaves(found.append, (args, keywords))
    return any(isinstance(leaf, Front) for leaf in found)
