"""Finds which of a graph's values are referred to from outside it, and so can't be overwritten."""

from typing import NamedTuple

from llgrad.cpython import references
from llgrad.ir.func import Closure


class Ownership(NamedTuple):
    """What refers to a graph from outside. A schedule depends only on this and the `Func`."""

    held: tuple[bool, ...]  # for each equation, whether something outside the graph has its node
    evaluated: tuple[bool, ...]  # and whether a kernel has computed that before without storing it
    donated: tuple[bool, ...]  # for each parameter, whether its memory may be overwritten
    borrowed: tuple[bool, ...]  # and whether another library may change it


def ownership_of(graph: Closure) -> Ownership:
    """Derive a graph's `Ownership` from reference counts."""
    nodes, buffers = graph.nodes, graph.buffers
    held = [count > uses for count, uses in zip(references(nodes), graph.node_uses)]
    alone = [count == uses for count, uses in zip(references(buffers), graph.buffer_uses)]
    borrowed = [buffer.borrowed for buffer in buffers]
    donated = [x and not y for x, y in zip(alone, borrowed)] if any(borrowed) else alone
    evaluated = [node.evaluated and node.buffer is None for node in nodes]
    return Ownership(tuple(held), tuple(evaluated), tuple(donated), tuple(borrowed))
