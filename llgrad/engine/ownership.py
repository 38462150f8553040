"""What else can see a graph's values and memory. That decides what its kernels may overwrite."""

import sys
from typing import Any, NamedTuple

from llgrad.ir.func import Closure


class Ownership(NamedTuple):
    """With a `Func`, all that a schedule depends on."""

    held: tuple[bool, ...]  # for each equation, whether something outside the graph has its node
    evaluated: tuple[bool, ...]  # and whether a kernel has computed that before without storing it
    donated: tuple[bool, ...]  # for each parameter, whether its memory may be overwritten
    borrowed: tuple[bool, ...]  # and whether another library may change it


def ownership_of(graph: Closure) -> Ownership:
    """As reference counts show it."""
    nodes, buffers = graph.nodes, graph.buffers
    held = [count > uses for count, uses in zip(references(nodes), graph.node_uses)]
    alone = [count == uses for count, uses in zip(references(buffers), graph.buffer_uses)]
    borrowed = [buffer.borrowed for buffer in buffers]
    donated = [x and not y for x, y in zip(alone, borrowed)] if any(borrowed) else alone
    evaluated = [node.evaluated and node.buffer is None for node in nodes]
    return Ownership(tuple(held), tuple(evaluated), tuple(donated), tuple(borrowed))


def references(objects: list[Any]) -> list[int]:
    """How many references each object has, besides the list's.

    Values never change, so a count that shows no other reader is what makes it safe to store in
    place. A new object in the same list shows what the interpreter itself adds.
    """
    objects.append(object())
    *counts, baseline = map(sys.getrefcount, objects)
    objects.pop()
    return [count - baseline for count in counts]
