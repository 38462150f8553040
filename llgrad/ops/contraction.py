"""Matrix products and einsum. Each step is a sum directly over a product of two operands."""

import re
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from llgrad.ir.ops import Op, Size
from llgrad.ir.shape import broadcast
from llgrad.ir.uop import UOp
from llgrad.ops.axes import Axes
from llgrad.ops.elementwise import combine, widen
from llgrad.ops.movement import diagonal, permute, reshape, squeeze, unsqueeze
from llgrad.ops.reductions import total

SEARCHED_OPERANDS = 5  # every order of up to so many is tried, which takes a few milliseconds
USUAL_EXTENT = 256  # what a run-time extent counts as
_MOST_LABELS = 52  # that NumPy takes
_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


def contract(a: UOp, b: UOp, axes: Axes) -> UOp:
    """The sum of `a * b` over `axes`, which are dropped. Halves give float32."""
    return squeeze(total(combine(Op.MUL, widen(a), widen(b)), axes), axes)


def matmul(a: UOp, b: UOp) -> UOp:
    """NumPy's matmul: a vector acts as one row or column, and batch axes broadcast."""
    problem = f"can't multiply matrices of shapes {a.shape} and {b.shape}"
    if not a.shape or not b.shape or a.shape[-1] != b.shape[-min(2, len(b.shape))]:
        raise ValueError(problem)
    try:
        batch = broadcast(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise ValueError(problem) from None
    if len(b.shape) == 1:
        return contract(a, b, (len(a.shape) - 1,)).cast(a.dtype)
    left = unsqueeze(a, len(a.shape))
    if len(a.shape) == 1:
        return contract(left, b, (len(batch),)).cast(a.dtype)
    return contract(left, unsqueeze(b, len(b.shape) - 2), (len(batch) + 1,)).cast(a.dtype)


class _Operand(NamedTuple):
    node: UOp
    labels: tuple[str, ...]  # one for each axis


def einsum(formula: str, nodes: Sequence[UOp]) -> UOp:
    """Contracts two operands at a time, in an order that costs little."""
    inputs, output = _parse(formula, nodes)
    extents: dict[str, Size] = {}
    for node, labels in zip(nodes, inputs):
        own: dict[str, Size] = {}
        for label, extent in zip(labels, node.shape):
            known = extents.get(label, 1)
            if own.setdefault(label, extent) != extent or (known != 1 and extent not in (1, known)):
                shapes = ", ".join(str(node.shape) for node in nodes)
                raise ValueError(f"einsum {formula!r} doesn't fit shapes {shapes}")
            extents[label] = extent if known == 1 else known
    operands = [_distinct(_Operand(widen(node), labels)) for node, labels in zip(nodes, inputs)]

    def needed(*excluded: int) -> set[str]:
        others = (operand.labels for k, operand in enumerate(operands) if k not in excluded)
        return set(output).union(*others)

    operands = [_sum_out(operand, needed(k)) for k, operand in enumerate(operands)]
    for i, j in map(sorted, _pairs(operands, output)):
        operands.append(_contract_pair(operands[i], operands[j], needed(i, j), output))
        del operands[j], operands[i]
    return _arrange(operands[0], output).cast(nodes[0].dtype)


def _pairs(operands: Sequence[_Operand], output: Sequence[str]) -> list[tuple[int, int]]:
    """The positions of the two operands to contract at each step. Each result is appended last."""
    labels = [*dict.fromkeys(label for x in operands for label in x.labels)]
    if len(operands) < 3 or len(labels) > _MOST_LABELS:
        return [(0, 1)] * (len(operands) - 1)
    arguments: list[Any] = []
    for node, own in operands:
        shape = [max(n, 1) if isinstance(n, int) else min(n.high, USUAL_EXTENT) for n in node.shape]
        arguments += np.broadcast_to(False, shape), [*map(labels.index, own)]
    search = "optimal" if len(operands) <= SEARCHED_OPERANDS else "greedy", sys.maxsize
    steps = np.einsum_path(*arguments, [*map(labels.index, output)], optimize=search)[0][1:]
    # With nothing to sum over, NumPy takes all at once.
    return steps if len(steps) == len(operands) - 1 else [(0, 1)] * (len(operands) - 1)


def _parse(formula: str, nodes: Sequence[UOp]) -> tuple[list[tuple[str, ...]], tuple[str, ...]]:
    """The labels of each operand and of the result. An ellipsis's axes count from its right."""
    left, arrow, right = "".join(formula.split()).partition("->")
    terms = [term for text in (*left.split(","), right) if (term := _TERM.fullmatch(text))]
    if not len(terms) - 1 == len(nodes) == left.count(",") + 1:
        raise ValueError(f"{formula!r} is not an einsum formula for {len(nodes)} operands")

    def expand(term: re.Match[str], hidden: int) -> tuple[str, ...]:
        return (*term[1], *[f".{k}" for k in range(hidden if term[2] else 0, 0, -1)], *term[3])

    hidden = [len(node.shape) - len(term[1] + term[3]) for node, term in zip(nodes, terms)]
    inputs = [expand(term, count) for term, count in zip(terms, hidden)]
    for node, term, labels in zip(nodes, terms, inputs):
        if len(labels) != len(node.shape):
            raise ValueError(f"einsum term {term[0]!r} doesn't fit shape {node.shape}")
    uses = Counter(label for labels in inputs for label in labels)
    if not arrow:
        right = "..." + "".join(sorted(k for k, n in uses.items() if n == 1 and k.isalpha()))
    result = _TERM.fullmatch(right)
    assert result is not None
    output = expand(result, max(hidden))
    if len(set(output)) < len(output) or not set(output) <= set(uses):
        raise ValueError(f"in einsum {formula!r}, a result's label is repeated or in no operand")
    return inputs, output


def _distinct(operand: _Operand) -> _Operand:
    """Take diagonals until no label repeats."""
    node, labels = operand
    while repeated := [label for label in labels if labels.count(label) > 1]:
        pair = [axis for axis, label in enumerate(labels) if label == repeated[0]][:2]
        rest = [axis for axis in range(len(labels)) if axis not in pair]
        node = diagonal(permute(node, (*rest, *pair)))
        labels = (*[labels[axis] for axis in rest], repeated[0])
    return _Operand(node, labels)


def _sum_out(operand: _Operand, needed: set[str]) -> _Operand:
    axes = tuple([axis for axis, label in enumerate(operand.labels) if label not in needed])
    kept = tuple([label for label in operand.labels if label in needed])
    return _Operand(squeeze(total(operand.node, axes), axes), kept)


def _arrange(operand: _Operand, labels: tuple[str, ...]) -> UOp:
    """The operand with one axis for each of `labels`, of extent 1 where it has none."""
    node, own = operand
    order = tuple([own.index(label) for label in labels if label in own])
    shape = tuple([node.shape[own.index(label)] if label in own else 1 for label in labels])
    return reshape(permute(node, order), shape)


def _contract_pair(a: _Operand, b: _Operand, needed: set[str], output: tuple[str, ...]) -> _Operand:
    present = a.labels + b.labels
    kept = tuple([k for k in dict.fromkeys(output + present) if k in needed and k in present])
    labels = tuple(dict.fromkeys(kept + present))
    axes = tuple(range(len(kept), len(labels)))
    return _Operand(contract(_arrange(a, labels), _arrange(b, labels), axes), kept)
