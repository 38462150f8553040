"""Turns each fused group of tensor-stage nodes into a KERNEL, in which shapes are ranges."""

import math
from collections.abc import Container, Sequence
from operator import itemgetter
from typing import NamedTuple

from llgrad.ir.dtype import INT64
from llgrad.ir.graph import Recursion, substitute, toposort, unwind
from llgrad.ir.index import (
    Index,
    as_value,
    clamp,
    free_ranges,
    from_terms,
    high,
    inside,
    low,
    ravel,
    terms,
)
from llgrad.ir.ops import MOVEMENT, Op, Size
from llgrad.ir.shape import numel
from llgrad.ir.uop import FALSE, TRUE, UOp, const, identity
from llgrad.lower.fusion.groups import Group
from llgrad.lower.fusion.queries import owner
from llgrad.lower.indexing import NodeElement, moved, only_ranges, pieces, reduced
from llgrad.lower.kernel import find, fold, kernel, load, param_for, store
from llgrad.lower.procedure import ProcedureCall, is_procedure
from llgrad.lower.ranges import Replacement, replace_ranges, simplify_ranges

LEAST_PICKED = 128  # terms of a one-hot sum: fewer are as fast to add as to index


class Kernel(NamedTuple):
    """A KERNEL and its arguments, which fill its slots in this order."""

    ast: UOp
    writes: tuple[UOp, ...]  # tensor-stage nodes
    reads: tuple[UOp, ...]
    scalars: tuple[UOp, ...]  # a VAR or a SIZE of the whole graph, or a CONST

    def unnumbered(self) -> UOp:
        """The KERNEL with the graph's own VARs and SIZEs in place of its numbered scalars."""
        first = len(self.writes) + len(self.reads)
        numbered = [node for node in toposort(self.ast) if node.op in (Op.VAR, Op.SIZE)]
        return substitute(self.ast, {n: self.scalars[n.arg.slot - first] for n in numbered})

    @classmethod
    def numbered(cls, ast: UOp, writes: Sequence[UOp], reads: Sequence[UOp]) -> "Kernel":
        """Give slots to the `reads` that `ast` still uses, and then to its run-time scalars."""
        nodes = toposort(ast)
        inputs = [node for node in find(Op.PARAM, nodes) if node.arg.slot >= len(writes)]
        inputs.sort(key=lambda node: node.arg.slot)
        scalars = [node for node in nodes if node.op in (Op.VAR, Op.SIZE)]
        renamed = {
            node: type(node)(node.op, node.dtype, (), node.arg._replace(slot=slot))
            for slot, node in enumerate([*inputs, *scalars], len(writes))
            if slot != node.arg.slot
        }
        used = tuple([reads[node.arg.slot - len(writes)] for node in inputs])
        return cls(
            substitute(ast, renamed) if renamed else ast, tuple(writes), used, tuple(scalars)
        )


def kernelize(groups: Sequence[Group]) -> list[Kernel]:
    """A kernel for each group.

    The kernel of an UPDATE stores only the new values: its buffer must start with the old ones.
    """
    stored = {node for group in groups for node in group.writes}
    return [_Builder(group, stored).build() for group in groups]


class _Builder:
    """Builds the KERNEL of one group, by evaluating each element that it stores."""

    def __init__(self, group: Group, stored: Container[UOp]) -> None:
        self.group, self.stored = group, stored
        self.writes = group.writes
        self.reads: dict[UOp, UOp] = {}
        self.values: dict[NodeElement, UOp] = {}

    def build(self) -> Kernel:
        group, root = self.group, self.group.root
        if root.op is Op.UPDATE and 0 in root.src[1].shape:
            return Kernel(kernel((), ()), (root,), (), ())
        if root.op is Op.COMPOSITE:
            ast = self._call() if is_procedure(root) else self._composite()
            return Kernel.numbered(ast, self.writes, list(self.reads))
        axes, output = only_ranges(group.indices), param_for(0, root)
        *positions, value = [unwind(self.value(element)) for element in group.values()]
        serial: Sequence[Index] = ()
        if root.op is Op.UPDATE:
            index = clamp(positions[0], numel(root.shape))
            if root.arg.combine is not None:
                value = load(output, index).apply(root.arg.combine, value)
            if not root.arg.unique:
                serial = [axis for axis in axes if axis not in _distinguished(index)]
        else:
            indices = list(group.indices)
            if root.op is Op.CONCAT:
                indices[root.arg] += sum(x.shape[root.arg] for x in root.src[: group.piece])
            index = ravel(indices, root.shape)
            value = _along_axis(root, value, indices)
        stores = [store(output, index, value)]
        for slot, element in enumerate(group.extra, 1):
            index = ravel(element.indices, element.node.shape)
            stores.append(store(param_for(slot, element.node), index, self.values[element]))
        ast = simplify_ranges(kernel(axes, stores, serial))
        return Kernel.numbered(ast, self.writes, list(self.reads))

    def _call(self) -> UOp:
        root = self.group.root
        memories = [self._read(owner(operand)) for operand in root.src]
        memories += [param_for(slot, node) for slot, node in enumerate(self.writes)]
        shapes = [node.shape for node in (*root.src, *self.writes)]
        return ProcedureCall(root.arg.composite, memories, shapes).kernel()

    def _read(self, node: UOp) -> UOp:
        return self.reads.setdefault(node, param_for(len(self.writes) + len(self.reads), node))

    def _composite(self) -> UOp:
        """The KERNEL of a composite. A store may use only some of its ranges.

        The ranges are not simplified, so that a plan can tell them apart.
        """
        group, composite = self.group, self.group.root.arg.composite
        operands = [unwind(self.value(element)) for element in group.values()]
        values, stores = composite.kernel(operands, group.by_label), []
        for slot, (node, labels) in enumerate(zip(self.writes, composite.labels.results)):
            index = ravel(group.labelled(node, labels).indices, node.shape)
            stores.append(store(param_for(slot, node), index, values[slot]))
        used = frozenset[Index]().union(*[statement.ranges for statement in stores])
        return kernel([axis for axis in only_ranges(group.indices) if axis in used], stores)

    def value(self, element: NodeElement) -> Recursion[UOp]:
        if (known := self.values.get(element)) is None:
            known = self.values[element] = yield from self._compute(element)
        return known

    def _compute(self, element: NodeElement) -> Recursion[UOp]:
        node, indices, mask = element
        op = node.op
        if op in (Op.CONST, Op.VAR):
            return node
        if mask is FALSE or 0 in node.shape:
            return const(0, node.dtype)
        memory = owner(node)
        if memory.op is Op.PARAM or (memory in self.stored and memory not in self.writes):
            source, place = self._read(memory), ravel(indices, node.shape)
            # A bias under padding needs no mask, and with one it would differ from lane to lane.
            is_broadcast = not mask.ranges <= free_ranges(place)
            is_safe = is_broadcast and inside(place, numel(node.shape)) is TRUE
            return load(source, place, TRUE if is_safe else mask)
        if op is Op.IOTA:
            return as_value(ravel(indices, node.shape))
        if op is Op.REDUCE:
            if 0 in node.src[0].shape:
                return identity(node.arg.combine, node.dtype)
            inner, axes = reduced(element)
            return _reduce_or_index(node.arg.combine, (yield self.value(inner)), axes)
        if op in (Op.PAD, Op.CONCAT):
            return (yield from self._choose(element))
        result: UOp
        if op in MOVEMENT:
            result = yield self.value(moved(element))
        elif op is Op.GATHER:
            position = []
            for index, extent in zip(node.src[1:], node.src[0].shape):
                position.append(clamp((yield self.value(element.of(index))), extent))
            # Clamped indices are in bounds, so no mask is needed.
            result = yield self.value(NodeElement(node.src[0], tuple(position)))
        else:
            operands = []
            for source in node.src:
                operands.append((yield self.value(element.of(source))))
            converts = op is Op.CAST and node.arg is None and not isinstance(operands[0], Index)
            result = operands[0].cast(node.dtype) if converts else node.replace((*operands,))
        return result

    def _choose(self, element: NodeElement) -> Recursion[UOp]:
        """The value of a PAD or a CONCAT: a chain of WHEREs over its pieces."""
        *others, (_, last) = pieces(element)
        result: UOp = yield self.value(last)
        for condition, piece in reversed(others):
            if condition is not FALSE and 0 not in piece.node.shape:
                value = yield self.value(piece)
                zero_elsewhere = value.op is Op.LOAD and value.src[2] is piece.mask
                if condition is TRUE or (zero_elsewhere and result is const(0, value.dtype)):
                    result = value
                elif value is TRUE and result is FALSE:
                    result = condition
                else:
                    result = condition.where(value, result)
        return result


def _reduce_or_index(combine: Op, value: UOp, axes: Sequence[Index]) -> UOp:
    """Reduce a value. A sum of `where(position == label, x, 0)` becomes x at that label."""
    is_selection = value.op is Op.WHERE and value.src[0].op is Op.EQ
    if combine is Op.ADD and len(axes) == 1 and is_selection and value.src[2] is value.like(0):
        (axis,), (position, label), term = axes, value.src[0].src, value.src[1]
        is_one_hot = position is as_value(axis) and axis not in label.ranges
        # An inner reduction may go along the same range.
        is_simple = not find(Op.RANGE_REDUCE, toposort(value))
        if is_one_hot and is_simple and low(axis.extent) >= LEAST_PICKED:
            picked = replace_ranges(term, {axis: Replacement(clamp(label, axis.extent), ())})
            return ((label >= 0) & (label < as_value(axis.extent))).where(picked + 0, 0)
    return fold(combine, value, axes)


def _along_axis(root: UOp, value: UOp, indices: Sequence[Size]) -> UOp:
    """Apply the root's scan or sort, if it is one."""
    if root.op is Op.SCAN and isinstance(axis := indices[root.arg.axes[0]], Index):
        return UOp(Op.RANGE_SCAN, value.dtype, (value, axis), root.arg.combine)
    if root.op is Op.ARGSORT:
        last = indices[-1]
        return (
            UOp(Op.RANGE_ARGSORT, INT64, (value, last))
            if isinstance(last, Index)
            else const(0, INT64)
        )
    return value


def _distinguished(index: Size) -> set[Index]:
    """The ranges that `index` determines, as a number determines its digits.

    Points that differ along such a range never store to the same place.
    """
    parts = sorted(
        ((abs(k), atoms) for atoms, k in terms(index).items() if atoms), key=itemgetter(0)
    )
    spans = [high(term) - low(term) for term in (from_terms({atoms: k}) for k, atoms in parts)]
    digits = set()
    for at, (coefficient, atoms) in enumerate(parts):
        above = math.gcd(*[k for k, _ in parts[at + 1 :]])
        separate = sum(spans[:at]) < coefficient and (not above or sum(spans[: at + 1]) < above)
        if separate and len(atoms) == 1:
            digits.add(atoms[0])
    return digits
