"""What `grad`, `jvp`, `vjp` and `jacobian` do, on trees of arguments and results."""

from __future__ import annotations  # or a trace would evaluate those of the inner functions

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from llgrad.engine.cell import this_thread
from llgrad.frontend.transforms.batches import map_batch
from llgrad.frontend.transforms.fronts import as_fronts, may_have_gradient, usual_size
from llgrad.frontend.transforms.mapping import move_axis
from llgrad.frontend.transforms.tapes import linearize, pull, push, push_forward
from llgrad.frontend.transforms.trees import (
    describe,
    is_container,
    leaves,
    map_prefix,
    map_tree,
    with_leaves,
)
from llgrad.numpy.base import Array
from llgrad.numpy.creation import eye
from llgrad.tensor import Tensor

# From trees to flat lists, and back


def _flattened(
    function: Any, argnums: Any, has_aux: bool, args: Sequence[Any], keywords: dict[str, Any]
) -> tuple[Any, ...]:
    """Restate a call on trees as one on flat lists. Returns four things:

    the function on a flat list; the primals; the chosen arguments, by position; and a function that
    turns the flat outputs back into the result and the aux.
    """
    places = (argnums,) if isinstance(argnums, int) else argnums
    chosen = {}
    for place in places:
        if not -len(args) <= place < len(args):
            raise TypeError(f"argnums is {argnums}, but there are {len(args)} positional arguments")
        chosen[place % len(args)] = args[place]
    primals = leaves(chosen) if this_thread.trace else as_fronts(leaves(chosen), (args, keywords))
    returned: list[Any] = []

    def flat(inputs: list[Any]) -> tuple[list[Any], list[Any]]:
        given = with_leaves(chosen, inputs)
        result = function(*[given.get(at, x) for at, x in enumerate(args)], **keywords)
        if has_aux and not (isinstance(result, (tuple, list)) and len(result) == 2):
            raise TypeError(f"with has_aux, the function gives a pair, not {describe(result)}")
        value, aux = result if has_aux else (result, None)
        returned.append((map_tree(_blank, value), aux))
        return leaves(value), [x for x in leaves(aux) if may_have_gradient(x)]

    def trees(outputs: list[Any], others: list[Any]) -> tuple[Any, Any]:
        form, aux = returned.pop()
        if remaining := others[::-1]:
            aux = map_tree(lambda x: remaining.pop() if may_have_gradient(x) else x, aux)
        return with_leaves(form, outputs), aux

    return flat, primals, chosen, trees


def _blank(leaf: Any) -> int:
    return 0


def _by_argument(chosen: dict[int, Any], argnums: Any, count: int, found: list[Any]) -> Any:
    """Arrange one value for each chosen leaf in the structure that `argnums` asks for."""
    trees = with_leaves(chosen, found)
    if isinstance(argnums, int):
        return trees[argnums % count]
    return tuple([trees[place % count] for place in argnums])


def _seeds(values: Any, given: Any, name: str) -> list[Any]:
    """The leaves of `given`, in the order of those of `values`."""
    seeds, problem = [], f"the {name}s must have the structure of their values"

    def add(value: Any, seed: Any) -> None:
        if is_container(seed) or (value is None) != (seed is None):
            expected = "None" if value is None else "an array or a number"
            raise ValueError(f"{problem}: {expected} doesn't match {describe(seed)}")
        if value is not None:
            seeds.append(seed)

    map_prefix(add, values, given, problem)
    return seeds


# The bodies


def gradient(function: Any, options: Any, /, *args: Any, **keywords: Any) -> Any:
    argnums, has_aux, with_value = options
    flat, primals, chosen, trees = _flattened(function, argnums, has_aux, args, keywords)
    outputs, others, tape = linearize(flat, primals)
    value, aux = trees(outputs, others)
    is_tree = value is None or is_container(value)
    if is_tree or math.prod(value.shape) != 1 or value.dtype.kind not in "fV":
        what = describe(value) if is_tree else f"{value.dtype} of shape {value.shape}"
        raise TypeError(f"a gradient needs a function that gives one float, not {what}")
    found = _by_argument(chosen, argnums, len(args), pull(tape, [1.0]))
    if with_value:
        return ((value, aux) if has_aux else value), found
    return (found, aux) if has_aux else found


def jvp(function: Any, options: Any, /, *args: Any) -> tuple[Any, ...]:
    (has_aux,), count = options, len(args) // 2
    given, tangents = args[:count], _seeds(args[:count], args[count:], "tangent")
    flat, primals, _, trees = _flattened(function, tuple(range(count)), has_aux, given, {})
    outputs, others, found = push_forward(flat, primals, tangents)
    value, aux = trees(outputs, others)
    tangent = with_leaves(value, found)
    return (value, tangent, aux) if has_aux else (value, tangent)


def vjp(function: Any, options: Any, /, *args: Any) -> tuple[Any, ...]:
    flat, primals, _, trees = _flattened(function, tuple(range(len(args))), options[0], args, {})
    outputs, others, tape = linearize(flat, primals)
    value, aux = trees(outputs, others)
    return value, aux, tape, map_tree(_blank, (value, args))


def pullback(function: Any, forms: Any, tape: Any, cotangent: Any, /) -> Any:
    value, primals = forms
    return with_leaves(primals, pull(tape, _seeds(value, cotangent, "cotangent")))


def jacobian(function: Any, options: Any, /, *args: Any, **keywords: Any) -> Any:
    argnums, has_aux = options
    flat, given, chosen, trees = _flattened(function, argnums, has_aux, args, keywords)
    primals: list[Any] = []

    def noting(inputs: list[Any]) -> Any:
        primals.extend(inputs)  # in which numbers have become arrays
        return flat(inputs)

    results, others, tape = linearize(noting, given)
    value, aux = trees(results, others)
    if _is_forward(primals, results):
        columns = [_unit_responses(push, tape, primals, at) for at in range(len(primals))]
        rows = [
            [_last(column[at], y, x) for column, x in zip(columns, primals)]
            for at, y in enumerate(results)
        ]
    else:
        found = [_unit_responses(pull, tape, results, at) for at in range(len(results))]
        rows = [
            [_first(block, y, x) for block, x in zip(row, primals)]
            for row, y in zip(found, results)
        ]
    blocks = with_leaves(value, [_by_argument(chosen, argnums, len(args), row) for row in rows])
    return (blocks, aux) if has_aux else blocks


def _is_forward(primals: list[Any], results: list[Any]) -> bool:
    for result in results:
        if result.dtype.kind in "biu":
            raise TypeError(f"a Jacobian needs a function that gives floats, not {result.dtype}")
    takes_complex, gives_complex = [
        any(x.dtype.kind == "c" for x in arrays) for arrays in (primals, results)
    ]
    if takes_complex and gives_complex:
        raise TypeError(
            "a function from complex numbers to complex numbers has no one Jacobian unless it is "
            "holomorphic: take the real and the imaginary part of its result"
        )
    if takes_complex or gives_complex:
        return gives_complex
    return usual_size(primals) <= usual_size(results)


def _unit_responses(apply: Any, tape: Any, arrays: list[Any], at: int) -> list[Any]:
    """`push` or `pull` of a 1 in each element of one array, stacked unless it is a scalar."""

    def respond(unit: list[Any]) -> tuple[list[Any], list[Any]]:
        return apply(tape, [None] * at + unit + [None] * (len(arrays) - at - 1)), []

    x = arrays[at]
    if not x.shape:
        return respond([1.0])[0]
    size = math.prod(x.shape)
    units: Any
    if isinstance(x, (Tensor, Array)):
        units = (Tensor.eye if isinstance(x, Tensor) else eye)(size, dtype=x.dtype, device=x.device)
    else:
        units = np.eye(size, dtype=x.dtype)
    return map_batch(respond, [units.reshape((size, *x.shape))])[0]


def _last(block: Any, y: Any, x: Any) -> Any:
    """A block of the Jacobian of y by x, from tangents of y."""
    if len(x.shape) > 1:  # now, since a routine reshapes only what is contiguous
        block = block.reshape((*x.shape, *y.shape))
    for _ in range(len(x.shape)):
        block = move_axis(block, 0, -1)
    return block


def _first(block: Any, y: Any, x: Any) -> Any:
    """A block of the Jacobian of y by x, from cotangents of x, in forward mode's dtype."""
    if block.dtype != y.dtype and block.dtype.kind != "c":
        block = block.cast(y.dtype) if isinstance(block, Tensor) else block.astype(y.dtype)
    return block.reshape((*y.shape, *x.shape)) if y.shape else block
