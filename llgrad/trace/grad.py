"""Gradients of functions."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

from llgrad.ir.dtype import is_float
from llgrad.ir.graph import toposort
from llgrad.ir.ops import Op
from llgrad.ir.uop import GRAD, UOp
from llgrad.tensor import Tensor
from llgrad.tensor.backward import differentiable_sources, gradients
from llgrad.tensor.modes import mode, recording
from llgrad.tensor.ops.creation import full, zeros_like
from llgrad.tensor.ops.wrappers import Custom, detach


def grad(function: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """A function that gives the gradient of `function`, whose result is one number.

    `argnums` picks one positional argument, or several for a tuple of gradients. Such an argument
    is a float tensor, or tuples, lists and dicts of them, and its gradient has the same structure.
    No tensor's `grad` changes. The result can be differentiated again.
    """
    both = value_and_grad(function, argnums)

    @wraps(function)
    def gradient(*args: Any, **kwargs: Any) -> Any:
        return both(*args, **kwargs)[1]

    return gradient


def value_and_grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0
) -> Callable[..., tuple[Any, Any]]:
    """As `grad`, but giving `function`'s value and then the gradient."""
    places = (argnums,) if isinstance(argnums, int) else tuple(argnums)

    @wraps(function)
    def both(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if not all(-len(args) <= place < len(args) for place in places):
            raise TypeError(f"argnums is {argnums}, but there are {len(args)} positional arguments")
        arguments = list(args)
        with recording(True):
            chosen = {place % len(args): _map(_tap, args[place]) for place in places}
            for place, tapped in chosen.items():
                arguments[place] = _map(Tensor.clone, tapped)  # the function may write to these
            result = function(*arguments, **kwargs)
        if not isinstance(result, Tensor) or result.numel() != 1 or not is_float(result.dtype):
            raise TypeError(f"a gradient needs a function that gives one float, not {result!r}")
        taps: set[UOp] = set()
        _map(lambda tensor: taps.add(tensor.uop), chosen)
        root = result.uop
        # If some outer differentiation can see this result, it needs the history.
        nested = mode.records and any(
            node.flags & GRAD and node not in taps and not differentiable_sources(node)
            for node in toposort(root, sources=differentiable_sources)
        )
        with recording(nested):
            found = gradients(root, full(root.shape, 1, root.dtype), taps.__contains__)
            grads = _map(lambda x: x._new(found.get(x.uop) or zeros_like(x.uop)), chosen)
        ordered = tuple([grads[place % len(args)] for place in places])
        value = result._new(root if nested else detach(root))
        return value, ordered[0] if isinstance(argnums, int) else ordered

    return both


def _tap(argument: Any) -> Tensor:
    """The same value under a node of its own, where the gradient is read off."""
    tensor = argument if isinstance(argument, Tensor) else Tensor(argument)
    if not is_float(tensor.dtype):
        raise TypeError(f"only floats have gradients, not {tensor.dtype}")
    node = tensor.uop
    return tensor._new(UOp(Op.CUSTOM, node.dtype, (node, node), Custom(_onward, (object(),))))


def _onward(node: UOp, gradient: UOp, identity: object) -> tuple[UOp]:
    return (gradient,)


def _map(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _map(function, value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return getattr(tree, "_make", type(tree))([_map(function, value) for value in tree])
    return function(tree)
