"""Composites: named operations that stay one node until a graph is lowered.

A composite may have several results. Each is a COMPOSITE node on the same operands, so walks and
substitutions need no special case. A node may also list all the results after its operands. A
schedule that computes one of them then keeps the others too, if they are still referred to.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from llgrad.ir.dtype import DType
from llgrad.ir.graph import rebuild, toposort
from llgrad.ir.index import Index, high, low
from llgrad.ir.ops import Op, Shape, Size
from llgrad.ir.shape import broadcast
from llgrad.ir.uop import UOp
from llgrad.lower.backend import Backend


class Labels(NamedTuple):
    """A letter for each of the last axes of each operand and result, as in einsum.

    The axes before those are a batch. They broadcast, as does a labelled axis of extent 1.
    `vmap` adds one more, so every method must accept a batch on any of the operands.
    """

    operands: tuple[str, ...]
    results: tuple[str, ...]


class Output(NamedTuple):
    """The `arg` of a COMPOSITE."""

    composite: "Composite"
    result: int = 0


class Composite(ABC):
    """An operation's definition. A subclass is a frozen dataclass, whose fields are settings."""

    is_procedure = False  # see procedure.py
    looks_up = False  # whether it is a lookup along the label `n`: see `Backend.looks_up`
    is_search = False  # whether that lookup reads only a few elements of a row

    @property
    @abstractmethod
    def labels(self) -> Labels: ...

    @abstractmethod
    def expand(self, operands: Sequence[UOp], result: int) -> UOp:
        """One result, from simpler operations."""

    def gradient(self, node: UOp, gradient: UOp) -> Sequence[UOp | None] | None:
        """The operands' gradients, from one result's. If None, the expansion is differentiated."""
        return None

    def tangent(self, node: UOp, tangents: Sequence[UOp | None]) -> UOp | None:
        """One result's tangent, from the operands' tangents, in which None means 0.

        If this returns None, the tangent is found by transposing the gradient.
        """
        return None

    def has_kernel(self, operands: Sequence[UOp], used: Collection[int], backend: Backend) -> bool:
        """Whether `kernel` should compute the results, of which a graph needs those in `used`."""
        return self.looks_up and backend.looks_up

    def kernel(self, operands: Sequence[UOp], axes: Mapping[str, Index]) -> Sequence[UOp]:
        """The results as kernel-stage values, from kernel-stage operands and each label's range."""
        raise NotImplementedError

    def dtype(self, operands: Sequence[UOp], result: int) -> DType:
        return operands[0].dtype

    def __call__(self, *operands: UOp) -> list[UOp]:
        """Apply the operation. Returns a node for each result, each of which lists them all."""
        results = [self.result(operands, at) for at in range(len(self.labels.results))]
        return [node.replace((*operands, *results)) for node in results]

    def result(self, operands: Sequence[UOp], at: int) -> UOp:
        return UOp(Op.COMPOSITE, self.dtype(operands, at), tuple(operands), Output(self, at))

    def domain(self, operands: Sequence[UOp]) -> tuple[Shape, dict[str, Size]]:
        """The batch's shape, and each label's extent."""
        batch: Shape = ()
        extents: dict[str, Size] = {}
        for operand, labels in zip(operands, self.labels.operands):
            first = len(operand.shape) - len(labels)
            batch = broadcast(batch, operand.shape[:first]) if first else batch
            for label, extent in zip(labels, operand.shape[first:]):
                if extents.get(label, 1) == 1:
                    extents[label] = extent
        return batch, extents

    def shape(self, src: Sequence[UOp], result: int) -> Shape:
        if listed := src[len(self.labels.operands) :]:
            return listed[result].shape
        batch, extents = self.domain(src)
        return (*batch, *[extents[label] for label in self.labels.results[result]])


def operands_of(node: UOp) -> tuple[UOp, ...]:
    return node.src[: len(node.arg.composite.labels.operands)]


def results_of(node: UOp) -> tuple[UOp, ...]:
    """The results that a COMPOSITE lists: all or none."""
    return node.src[len(node.arg.composite.labels.operands) :]


def expansion(node: UOp, operands: Sequence[UOp]) -> UOp:
    """A COMPOSITE's value on these operands, from simpler operations."""
    value: UOp = node.arg.composite.expand(operands, node.arg.result)
    return value if value.shape == node.shape else UOp(Op.EXPAND, value.dtype, (value,), node.shape)


def expand_composites(roots: Sequence[UOp], backend: Backend) -> dict[UOp, UOp]:
    """Expand one level of composites, and return a map of the nodes that changed.

    An expansion may contain further composites, so callers repeat this until the map is empty.

    A composite that keeps its kernel becomes its first result, with a RESULT for each other.
    """
    used: dict[tuple[Composite, tuple[UOp, ...]], set[int]] = defaultdict(set)
    composites = [x for x in toposort(*roots, sources=_needed) if x.op in (Op.COMPOSITE, Op.RESULT)]
    for node in composites:
        call = node.src[0] if node.op is Op.RESULT else node
        if not results_of(call):
            at = call.arg.result if call is node else node.arg
            used[call.arg.composite, operands_of(call)].add(at)

    def expanded(old: UOp, new: UOp) -> UOp:
        if old.op is not Op.COMPOSITE:
            return new
        composite, operands = old.arg.composite, operands_of(new)
        at: int = old.arg.result
        if listed := results_of(new):
            return listed[at]
        if not keeps_kernel(composite, operands, used[composite, operands_of(old)], backend):
            return expansion(old, operands)
        first: UOp = composite.result(operands, 0)
        return UOp(Op.RESULT, old.dtype, (first,), at) if at else first

    changes = rebuild(roots, expanded) if composites else {}
    return {old: new for old, new in changes.items() if old is not new}


def keeps_kernel(
    composite: Composite, operands: Sequence[UOp], used: Collection[int], backend: Backend
) -> bool:
    """Whether a composite gets a kernel of its own, and so is not expanded."""
    if composite.is_procedure:
        return composite.has_kernel(operands, used, backend)
    batch, extents = composite.domain(operands)
    has_ranges = 0 not in batch and all(low(n) > 0 and high(n) > 1 for n in extents.values())
    return has_ranges and composite.has_kernel(operands, used, backend)


def _needed(node: UOp) -> tuple[UOp, ...]:
    listed = results_of(node) if node.op is Op.COMPOSITE else ()
    return (listed[node.arg.result],) if listed else node.src
