"""Gradients of functions."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from llgrad.engine.cell import this_thread
from llgrad.engine.recipe import Recipe
from llgrad.ir.dtype import is_float
from llgrad.ir.graph import toposort
from llgrad.ir.ops import Op
from llgrad.ir.shape import numel
from llgrad.ir.uop import GRAD, UOp
from llgrad.numpy.base import SCALAR, fresh
from llgrad.numpy.base import result as scalar
from llgrad.numpy.operands import as_array
from llgrad.ops.creation import full, zeros_like
from llgrad.ops.wrappers import Custom, detach
from llgrad.tensor import Tensor
from llgrad.tensor.backward import differentiable_sources, gradients
from llgrad.tensor.front import Front
from llgrad.tensor.modes import mode, recording
from llgrad.trace.arrays.recorder import current, differentiating
from llgrad.trace.dispatch import Dispatcher
from llgrad.trace.transformed import Transformed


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
        if this_thread.trace or (args and isinstance(args[0], Front)):
            return self._differentiate(*args, **keywords)
        if not hasattr(self, "_dispatcher"):
            # Another like this, or the dispatcher would hold its own holder.
            alike = Gradient(self.__wrapped__, *self._options)
            self._dispatcher = Dispatcher(alike, Recipe(), otherwise=alike._differentiate)
        return self._dispatcher.call(args, keywords)

    def _differentiate(self, /, *args: Any, **keywords: Any) -> Any:
        argnums, with_value = self._options
        places = (argnums,) if isinstance(argnums, int) else argnums
        if not all(-len(args) <= place < len(args) for place in places):
            raise TypeError(f"argnums is {argnums}, but there are {len(args)} positional arguments")
        arguments = list(args)
        with recording(True), differentiating():
            chosen = {place % len(args): _map(_tap, args[place]) for place in places}
            for place, tapped in chosen.items():
                arguments[place] = _map(lambda x: _like(x, x.uop), tapped)  # it may write to these
            result = self.__wrapped__(*arguments, **keywords)
        taps: set[UOp] = set()
        _map(lambda front: taps.add(front.uop), chosen)
        if current() and isinstance(result, float | np.floating | np.ndarray):
            result = as_array(result)  # it doesn't depend on the arguments
        if not isinstance(result, Front) or numel(result.shape) != 1 or not is_float(result.dtype):
            what = type(result).__name__
            if isinstance(result, Front):
                what = f"{result.dtype} of shape {result.shape}"
            raise TypeError(f"a gradient needs a function that gives one float, not {what}")
        root = result.uop
        # If some outer differentiation can see this result, it needs the history.
        nested = mode.records and any(
            node.flags & GRAD and node not in taps and not differentiable_sources(node)
            for node in toposort(root, sources=differentiable_sources)
        )
        with recording(nested):
            found = gradients(root, full(root.shape, 1, root.dtype), taps.__contains__)
            grads = _map(lambda x: _like(x, found.get(x.uop) or zeros_like(x.uop)), chosen)
        ordered = tuple([grads[place % len(args)] for place in places])
        gradient = ordered[0] if isinstance(argnums, int) else ordered
        return (
            (_like(result, root if nested else detach(root)), gradient) if with_value else gradient
        )


def _like(model: Any, node: UOp) -> Any:
    if isinstance(model, Tensor):
        return model._new(node)
    return (scalar if model._role is SCALAR else fresh)(node, model._cell.device)


def _tap(argument: Any) -> Any:
    """The same value under a node of its own, where the gradient is read off."""
    if not isinstance(argument, Front):
        argument = as_array(argument) if current() else Tensor(argument)
    if not is_float(argument.dtype):
        raise TypeError(f"only floats have gradients, not {argument.dtype}")
    node = argument.uop
    return _like(argument, UOp(Op.CUSTOM, node.dtype, (node, node), Custom(_onward, (object(),))))


def _onward(node: UOp, gradient: UOp, identity: object) -> tuple[UOp]:
    return (gradient,)


def _map(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _map(function, value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return getattr(tree, "_make", type(tree))([_map(function, value) for value in tree])
    return function(tree)
