"""The gradient of one call, by reverse-mode differentiation of its graph."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from llgrad.ir.dtype import is_float
from llgrad.ir.graph import toposort
from llgrad.ir.ops import Op
from llgrad.ir.shape import numel
from llgrad.ir.uop import GRAD, UOp
from llgrad.numpy.base import SCALAR, fresh
from llgrad.numpy.base import result as scalar
from llgrad.ops.creation import full, zeros_like
from llgrad.ops.wrappers import Custom, detach, pass_through
from llgrad.tensor import Tensor
from llgrad.tensor.front import Front
from llgrad.tensor.leaf import note_mode
from llgrad.tensor.modes import mode, recording
from llgrad.transforms.vjp import differentiable_sources, gradients


def differentiate(
    function: Callable[..., Any],
    options: tuple[Any, ...],
    args: Sequence[Any],
    keywords: Mapping[str, Any],
    as_front: Callable[[Any], Front] = Tensor,
) -> Any:
    """`options` has `argnums`, and whether to give the value too. `as_front` converts a number."""
    argnums, with_value = options
    places = (argnums,) if isinstance(argnums, int) else argnums
    if not all(-len(args) <= place < len(args) for place in places):
        raise TypeError(f"argnums is {argnums}, but there are {len(args)} positional arguments")
    arguments = list(args)
    tap = lambda value: _tap(value if isinstance(value, Front) else as_front(value))
    with recording(True):
        chosen = {place % len(args): _map(tap, args[place]) for place in places}
        for place, tapped in chosen.items():
            arguments[place] = _map(lambda x: _like(x, x.uop), tapped)  # it may write to these
        result = function(*arguments, **keywords)
    taps: set[UOp] = set()
    _map(lambda front: taps.add(front.uop), chosen)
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
        lacks = mode.lacks
        found = gradients([(root, full(root.shape, 1, root.dtype))], taps.__contains__)
        for node in found:
            note_mode(node.src[0], mode.lacks > lacks)
        grads = _map(lambda x: _like(x, found.get(x.uop) or zeros_like(x.uop)), chosen)
    ordered = tuple([grads[place % len(args)] for place in places])
    gradient = ordered[0] if isinstance(argnums, int) else ordered
    return (_like(result, root if nested else detach(root)), gradient) if with_value else gradient


def _like(model: Any, node: UOp) -> Any:
    if isinstance(model, Tensor):
        return model._new(node)
    return (scalar if model._role is SCALAR else fresh)(node, model._cell.device)


def _tap(argument: Any) -> Any:
    """The same value under a node of its own, where the gradient is read off."""
    if not is_float(argument.dtype):
        raise TypeError(f"only floats have gradients, not {argument.dtype}")
    node = argument.uop
    return _like(
        argument, UOp(Op.CUSTOM, node.dtype, (node, node), Custom(pass_through, (object(),)))
    )


def _map(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _map(function, value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return getattr(tree, "_make", type(tree))([_map(function, value) for value in tree])
    return function(tree)
