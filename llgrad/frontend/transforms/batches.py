"""The primitive of `vmap`: `map_batch` applies a function to each item along the first axes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from llgrad.frontend.transforms.fronts import as_fronts, maker, require_numeric
from llgrad.ir.ops import TRANSPARENT
from llgrad.ir.uop import UOp
from llgrad.numpy.base import Array, result
from llgrad.tensor import Tensor
from llgrad.tensor.front import Front
from llgrad.transforms.scope import OpenBatch

Results = tuple[list[Any], list[Any]]
Mapped = Callable[[list[Any]], Results]

UNALIKE = "under vmap, the results for all examples must have one structure"
_DIFFERS = "out_axes is None for a result that differs between the examples"


def map_batch(function: Mapped, batched: list[Any]) -> Results:
    """Apply `function` to each example. `batched` has one or more arrays of the same length.

    The function takes an item of each, and gives two lists. The results in the first are stacked,
    and those in the second must be the same for every example. A write to an item reaches its
    array.
    """
    if not all(isinstance(x, Front) for x in batched):
        return loop_over(function, batched)

    def on_fronts(examples: list[Any]) -> Results:
        stacked, shared = function(examples)
        return as_fronts(stacked, batched), shared

    return vectorize(on_fronts, batched, OpenBatch(batched[0]._extents[0]))


def loop_over(function: Mapped, batched: list[Any]) -> Results:
    """`map_batch` by its definition, for a function that can't be traced for all the examples."""
    results = [function([x[at] for x in batched]) for at in range(batched[0].shape[0])]
    if not results:
        raise ValueError("vmap must call this function for each example, and there is none")
    if len({len(stacked) for stacked, _ in results}) > 1:
        raise ValueError(UNALIKE)
    for first, *others in zip(*[shared for _, shared in results]):
        if not all(x is first or np.array_equal(x, first, equal_nan=True) for x in others):
            raise ValueError(_DIFFERS)
    return [_stack(list(items)) for items in zip(*[x for x, _ in results])], results[0][1]


def _stack(items: list[Any]) -> Any:
    if not isinstance(items[0], Front):
        require_numeric(items[0])
    return Tensor.stack(*items) if isinstance(items[0], Tensor) else np.stack(items)


def vectorize(function: Mapped, batched: list[Any], batch: OpenBatch) -> Results:
    """`map_batch` by one call, where there are only Tensors and Arrays."""
    nodes = [batch.example(x.uop) for x in batched]
    with batch:
        examples = [_example(x, node) for x, node in zip(batched, nodes)]
        stacked, shared = function([*examples])
        roots = [x.uop for x in stacked]
    if any(isinstance(x, Front) and batch.is_in(x.uop) for x in shared):
        raise ValueError(_DIFFERS)
    written = [(x, y.uop) for x, y, old in zip(batched, examples, nodes) if _changed(y, old)]
    values = [value for _, value in written]
    for front, _ in written:
        is_repeated = sum(x._cell is front._cell for x in batched) > 1
        if is_repeated or batch.reads_whole([*roots, *values], front._cell.value):
            batch.refuse("it writes to an argument that it also reads by another name")
    found = batch.of([*roots, *values])
    for (front, _), value in zip(written, found[len(roots) :]):
        front._write(value)
    return [
        maker(x, has_axes=True)(node, x._cell.device) for x, node in zip(stacked, found)
    ], shared


def _example(front: Any, node: UOp) -> Any:
    if not isinstance(front, Array):
        return front._new(node)
    example = result(node, front._cell.device)
    if node.shape:
        example._role = front._role
    return example


def _changed(example: Any, old: UOp) -> bool:
    """Whether an example was written.

    A wrapper that only autograd sees, such as `detach`, is no write.
    """
    node = example.uop
    while node.op in TRANSPARENT:
        node = node.src[0]
    return node is not old
