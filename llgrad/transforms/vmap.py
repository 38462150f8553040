"""Batching: a graph that was built for one example is built again for all of them.

The example is an EXAMPLE node, which has no value. A rule takes a node that depends on it, the
node's sources, and the batch. Each source that depends on the example comes with the batch as a new
first axis, and the rule gives the node in that form. Whatever is the same for every example stays
as it is, so a product of a matrix and a batch of vectors becomes a product of two matrices.
"""

import itertools
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import NamedTuple

from llgrad.ir.dtype import INT64
from llgrad.ir.graph import toposort
from llgrad.ir.ops import ELEMENTWISE, MOVEMENT, Op, Region, Size
from llgrad.ir.shape import numel
from llgrad.ir.uop import MAPPED, UOp
from llgrad.lower.composite import operands_of, results_of
from llgrad.ops import convolution
from llgrad.ops.movement import coordinate, expand, iota, permute, reshape
from llgrad.ops.reductions import reduce_all, size_as, sum_to
from llgrad.ops.wrappers import Custom, RuleKind, detach, with_gradient
from llgrad.transforms.partials import Gradients

_serials = itertools.count()


class Batch:
    """One use of `vmap`: the `arg` of its EXAMPLE nodes."""

    def __init__(self, size: Size) -> None:
        self.size, self.serial = size, next(_serials)  # a later one is nested in an earlier one

    def example(self, x: UOp) -> UOp:
        """The node for any one item along the first axis of `x`."""
        return UOp(Op.EXAMPLE, x.dtype, (x,), self)

    def is_in(self, root: UOp) -> bool:
        """Whether a value differs between the examples."""
        return any(x.op is Op.EXAMPLE and x.arg is self for x in toposort(root, sources=_mapped))

    def of(self, roots: Sequence[UOp]) -> list[UOp]:
        """Rebuild each root for all the examples, with the batch as a new first axis."""
        found: dict[UOp, UOp] = {}
        for node in toposort(*roots, sources=_mapped):
            if node.op is Op.EXAMPLE:
                if node.arg is self:
                    found[node] = node.src[0]
            elif any(x in found for x in node.src):
                if node.op not in VMAP_RULES:
                    raise NotImplementedError(f"vmap has no rule for the operation {node.op}")
                sources = [Source(found.get(x, x), x in found) for x in node.src]
                found[node] = VMAP_RULES[node.op](node, sources, self)
        return [found[root] if root in found else self.repeated(root) for root in roots]

    def repeated(self, x: UOp) -> UOp:
        return expand(x, (self.size, *x.shape))


def on_every_example(function: Callable[[UOp], UOp], x: UOp) -> UOp:
    """Apply a function that needs values, and that treats each element alike, to whole batches."""
    if not x.flags & MAPPED:
        return function(x)
    batches = [node.arg for node in toposort(x, sources=_mapped) if node.op is Op.EXAMPLE]
    batch: Batch = max(batches, key=attrgetter("serial"))
    return batch.example(on_every_example(function, *batch.of([x])))


class Source(NamedTuple):
    node: UOp
    is_batched: bool

    def aligned(self, rank: int) -> UOp:
        """The node, reshaped to broadcast against a batched value whose examples have this rank."""
        if not self.is_batched:
            return self.node
        size, *shape = self.node.shape
        return reshape(self.node, (size, *[1] * (rank - len(shape)), *shape))

    def whole(self, batch: Batch) -> UOp:
        """The node with the batch as its first axis, even if it is the same for every example."""
        return self.node if self.is_batched else batch.repeated(self.node)


Sources = Sequence[Source]


def _mapped(node: UOp) -> list[UOp]:
    return [] if node.op is Op.EXAMPLE else [x for x in node.src if x.flags & MAPPED]


def _elementwise(node: UOp, sources: Sources, batch: Batch) -> UOp:
    return node.replace(tuple([x.aligned(len(node.shape)) for x in sources]))


def _move(node: UOp, sources: Sources, batch: Batch) -> UOp:
    op, arg, (x, _), shape = node.op, node.arg, sources[0], (batch.size, *node.shape)
    if op is Op.RESHAPE:
        return reshape(x, shape)
    if op is Op.EXPAND:
        return expand(sources[0].aligned(len(node.shape)), shape)
    if op is Op.PERMUTE:
        return permute(x, (0, *[axis + 1 for axis in arg]))
    if op is Op.WINDOW:
        return UOp(op, node.dtype, (x,), arg._replace(axis=arg.axis + 1))
    return UOp(op, node.dtype, (x, *node.src[1:]), Region((0, *arg.starts), (1, *arg.steps), shape))


def _concat(node: UOp, sources: Sources, batch: Batch) -> UOp:
    return UOp(Op.CONCAT, node.dtype, tuple([x.whole(batch) for x in sources]), node.arg + 1)


def _along_axes(node: UOp, sources: Sources, batch: Batch) -> UOp:
    axes = tuple([axis + 1 for axis in node.arg.axes])
    return UOp(node.op, node.dtype, (sources[0].node,), node.arg._replace(axes=axes))


def _gather(node: UOp, sources: Sources, batch: Batch) -> UOp:
    x, *indices = sources
    first = [coordinate((batch.size, *node.shape), 0)] if x.is_batched else []
    return node.replace((x.node, *first, *[index.aligned(len(node.shape)) for index in indices]))


def _update(node: UOp, sources: Sources, batch: Batch) -> UOp:
    old, positions, values = sources
    shape, count = node.src[1].shape, numel(node.shape)
    places = None if positions.is_batched else _moved_iota(positions.node, count, batch)
    if places is None:
        starts = coordinate((batch.size, *shape), 0) * size_as(count, INT64)
        places = positions.node + starts
    return node.replace((old.whole(batch), places, values.aligned(len(shape))))


def _moved_iota(positions: UOp, count: Size, batch: Batch) -> UOp | None:
    """Batch the positions of a view as a view of one IOTA, which lowering recognises. Else None."""
    if positions.op is Op.IOTA and numel(positions.shape) == count:
        return iota((batch.size, *positions.shape))
    if positions.op not in MOVEMENT or positions.op is Op.PAD:
        return None
    inner = _moved_iota(positions.src[0], count, batch)
    return inner and _move(positions, [Source(inner, True)], batch)


def _check(node: UOp, sources: Sources, batch: Batch) -> UOp:
    x, condition = sources
    return node.replace((x.whole(batch), reduce_all(condition.node, Op.MIN)))


def _composite(node: UOp, sources: Sources, batch: Batch) -> UOp:
    """Batch a composite, with the new axis before its own batch axes."""
    composite, operands = node.arg.composite, operands_of(node)
    rank, labels = len(composite.domain(operands)[0]), composite.labels.operands
    batched = [x.aligned(rank + len(own)) for x, own in zip(sources, labels)]
    results = [composite.result(batched, at) for at in range(len(results_of(node)))]
    return node.replace((*batched, *results))


def _custom(node: UOp, sources: Sources, batch: Batch) -> UOp:
    custom, (value, *inputs) = node.arg, sources
    is_batched = tuple([x.is_batched for x in inputs])
    if custom.rule in convolution.BUILDERS and is_batched == (True, False):
        # As more images of one convolution, whose weight's gradient is then one contraction.
        (size, count, *rest), weight = inputs[0].node.shape, inputs[1].node
        images = reshape(inputs[0].node, (size * count, *rest))
        result = convolution.BUILDERS[custom.rule](images, weight, *custom.settings)
        return reshape(result, (size, *node.shape))
    whole, nodes = value.whole(batch), [x.node for x in inputs]
    if custom.kind is RuleKind.PURE:
        return with_gradient(whole, nodes, _pure_gradient, custom, is_batched)
    return with_gradient(whole, nodes, _gradient_by_example, node, batch, kind=custom.kind)


def _pure_gradient(
    node: UOp, gradient: UOp, custom: Custom, is_batched: Sequence[bool]
) -> Gradients:
    batch = Batch(node.shape[0])
    inputs = [batch.example(x) if own else x for x, own in zip(node.src[1:], is_batched)]
    example = UOp(Op.CUSTOM, node.dtype, (batch.example(node), *inputs), custom)
    return _gradient_by_example(node, gradient, example, batch)


def _gradient_by_example(node: UOp, gradient: UOp, example: UOp, batch: Batch) -> Gradients:
    """Apply the rule of the node for one example, and batch what it builds."""
    terms = example.arg.rule(example, batch.example(gradient), *example.arg.settings)
    given = {
        at: sum_to(x, example.src[1 + at].shape) for at, x in enumerate(terms) if x is not None
    }
    found = dict(zip(given, batch.of([*given.values()])))
    return [found.get(at) for at in range(len(terms))]


VMAP_RULES: dict[Op, Callable[[UOp, Sources, Batch], UOp]] = {
    **dict.fromkeys(ELEMENTWISE | {Op.ARGSORT, Op.CONTIGUOUS, Op.DETACH}, _elementwise),
    **dict.fromkeys(MOVEMENT, _move),
    Op.CONCAT: _concat,
    Op.REDUCE: _along_axes,
    Op.SCAN: _along_axes,
    Op.GATHER: _gather,
    Op.UPDATE: _update,
    Op.CHECK: _check,
    Op.LEAF: lambda node, sources, batch: detach(sources[0].node),  # the example's own
    Op.CUSTOM: _custom,
    Op.COMPOSITE: _composite,
}
