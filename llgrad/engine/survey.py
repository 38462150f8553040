"""One walk over a pending graph, which gives all that its schedule can depend on."""

import sys
from collections.abc import Hashable
from typing import Any, NamedTuple

from llgrad.engine.buffer import Buffer
from llgrad.ir.dtype import INT64, DType, Scalar
from llgrad.ir.graph import toposort
from llgrad.ir.ops import Op
from llgrad.ir.uop import UOp

_CONST, _CUSTOM, _LEAF, _SLICE, _PAD = Op.CONST, Op.CUSTOM, Op.LEAF, Op.SLICE, Op.PAD


class Survey(NamedTuple):
    """A graph, taken apart into its structure, its buffers and its constants."""

    structure: Hashable  # graphs share a schedule if this, `held` and `private` are equal
    nodes: list[UOp]  # sources first; no constants, and nothing below a buffer
    roots: tuple[int, ...]  # positions in `nodes`
    held: tuple[bool, ...]  # for each node, whether something outside the graph refers to it
    buffers: list[Buffer]
    private: tuple[bool, ...]  # for each buffer, whether only these nodes refer to it
    holes: list[tuple[Scalar, DType]]  # each use of a constant and each offset, in order


def pending_sources(node: UOp) -> tuple[UOp, ...]:
    """The sources that computing `node` needs."""
    if node.buffer is not None:
        return ()
    return node.src[:1] if node.op is _CUSTOM else node.src


def survey(roots: list[UOp]) -> Survey:
    nodes = [node for node in toposort(*roots, sources=pending_sources) if node.op is not _CONST]
    positions = {node: position for position, node in enumerate(nodes)}
    entries, slots, holes, edges, holders = _describe(nodes, positions)
    buffers = list(slots)
    # Each node is also a key of `positions`, and each buffer one of `slots`.
    held = tuple([count > known + 1 for count, known in zip(references(nodes), edges)])
    private = tuple([count == known + 1 for count, known in zip(references(buffers), holders)])
    places = tuple([positions[root] for root in roots])
    return Survey((entries, places), nodes, places, held, buffers, private, holes)


def _describe(
    nodes: list[UOp], positions: dict[UOp, int]
) -> tuple[tuple[Any, ...], dict[Buffer, int], list[tuple[Scalar, DType]], list[int], list[int]]:
    """An entry for each node, and the references that nodes hold to each other and to buffers."""
    entries = []
    slots: dict[Buffer, int] = {}
    holes: list[tuple[Scalar, DType]] = []
    edges = [0] * len(nodes)
    holders: list[int] = []
    for node in nodes:
        if (buffer := node.buffer) is not None:
            slot = slots.setdefault(buffer, len(slots))
            if slot == len(holders):
                holders.append(0)
            holders[slot] += 1
            entries.append((slot, node.dtype, node.shape, node.flags, buffer.borrowed))
            continue
        op, arg = node.op, node.arg
        if op is _SLICE or op is _PAD:
            holes += [(start, INT64) for start in arg.starts if type(start) is int]
            arg = (*arg[1:], *[None if type(start) is int else start for start in arg.starts])
        elif op is _CUSTOM or op is _LEAF:
            arg = None
        entry = [op, node.dtype, arg, node.flags, node.evaluated]
        for source in node.src:
            if (position := positions.get(source)) is not None:
                edges[position] += 1
                entry.append(position)
            elif source.op is _CONST:
                holes.append((source.arg, source.dtype))
                entry.append(source.dtype.char)
        entries.append(tuple(entry))  # type: ignore[arg-type]
    return tuple(entries), slots, holes, edges, holders


def references(objects: list[Any]) -> list[int]:
    """How many references each object has, besides the list's.

    Values never change, so a count that shows no other reader is what makes it safe to store in
    place. A new object in the same list shows what the interpreter itself adds.
    """
    objects.append(object())
    *counts, baseline = map(sys.getrefcount, objects)
    objects.pop()
    return [count - baseline for count in counts]
