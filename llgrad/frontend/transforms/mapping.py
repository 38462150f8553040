"""What `vmap` does: a function of one example, applied to a batch."""

from __future__ import annotations  # or a trace would evaluate those of the inner functions

from collections.abc import Callable
from typing import Any

import numpy as np

from llgrad.frontend.transforms.batches import UNALIKE, map_batch
from llgrad.frontend.transforms.trees import are_alike, leaves, map_prefix, map_tree
from llgrad.numpy.base import Array
from llgrad.tensor import Tensor

_INPUTS = "in_axes must be an int, None, or a tuple with an entry for each positional argument"
_OUTPUTS = "out_axes must be an int, None, or have the structure of the result"


def move_axis(x: Any, source: int, destination: int) -> Any:
    source, destination = source % x.ndim, destination % x.ndim
    if source == destination:
        return x
    others = (*range(source), *range(source + 1, x.ndim))  # in a loop, a list's items aren't known
    order = (*others[:destination], source, *others[destination:])
    return x.permute(order) if isinstance(x, Tensor) else x.transpose(order)


def mapped(function: Any, options: Any, /, *args: Any, **keywords: Any) -> Any:
    in_axes, out_axes = options
    batched: list[Any] = []
    returned: list[Any] = []

    def arguments(change: Callable[[Any, int], Any]) -> Any:
        """With each mapped array changed. Any other argument is the same object."""

        def part(axis: int | None, tree: Any) -> Any:
            return tree if axis is None else map_tree(lambda x: change(x, axis), tree)

        return map_prefix(part, in_axes, args, _INPUTS), part(0, keywords)

    def flat(examples: list[Any]) -> tuple[list[Any], list[Any]]:
        remaining = examples[::-1]
        given, named = arguments(lambda x, axis: remaining.pop())
        stacked: list[Any] = []
        shared: list[Any] = []

        def add(axis: int | None, tree: Any) -> Any:
            (shared if axis is None else stacked).extend(leaves(tree))
            return map_tree(lambda x: 0, tree)

        returned.append(map_prefix(add, out_axes, function(*given, **named), _OUTPUTS))
        return stacked, shared

    arguments(lambda x, axis: batched.append(_axis_first(x, axis)))
    sizes = [x.shape[0] for x in batched]
    if not sizes:
        raise ValueError("vmap needs an array to map over, but in_axes picks none")
    if any(size != sizes[0] for size in sizes):
        raise ValueError(f"the axes that vmap maps over must have one size, not {sizes}")
    stacked, shared = [found[::-1] for found in map_batch(flat, batched)]
    if not all(are_alike(form, returned[0]) for form in returned[1:]):
        raise ValueError(UNALIKE)

    def filled(axis: int | None, form: Any) -> Any:
        return map_tree(
            lambda _: shared.pop() if axis is None else _placed(stacked.pop(), axis), form
        )

    return map_prefix(filled, out_axes, returned[0], _OUTPUTS)


def _axis_first(x: Any, axis: int) -> Any:
    if not isinstance(x, (np.ndarray, Tensor, Array)):
        raise ValueError(
            f"vmap can't map over axis {axis} of {type(x).__name__}, which is no array. To pass an "
            "argument whole, give it by position, with None in in_axes"
        )
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(f"vmap can't map over axis {axis} of an array of shape {x.shape}")
    return move_axis(x, axis, 0)


def _placed(x: Any, axis: int) -> Any:
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(f"out_axes is {axis}, but the stacked result has shape {x.shape}")
    return move_axis(x, 0, axis)
