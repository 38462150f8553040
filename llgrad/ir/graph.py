"""Walks over graphs. None recurses, because graphs can be deeper than Python's stack."""

from collections.abc import Callable, Generator, Iterable, Mapping
from operator import attrgetter
from typing import Any, TypeAlias, TypeVar

from llgrad.ir.uop import UOp

T = TypeVar("T")

# A recursive function written as a generator: it yields its calls, and receives their results.
Recursion: TypeAlias = Generator[Any, Any, T]

_sources: Callable[[UOp], Iterable[UOp]] = attrgetter("src")


def toposort(*roots: UOp, sources: Callable[[UOp], Iterable[UOp]] = _sources) -> list[UOp]:
    """Every node that `roots` reach through `sources`, each after its own sources."""
    order: list[UOp] = []
    seen: set[UOp] = set()
    path: list[UOp] = []
    pending = [iter(roots)]
    while pending:
        for node in pending[-1]:
            if node not in seen:
                seen.add(node)
                if below := sources(node):
                    path.append(node)
                    pending.append(iter(below))
                    break
                order.append(node)
        else:
            pending.pop()
            if path:
                order.append(path.pop())
    return order


def substitute(root: UOp, replacements: Mapping[Any, UOp]) -> UOp:
    """`root` with some nodes replaced, all at once. The replacements are left as they are."""
    new: dict[UOp, UOp] = dict(replacements)
    for node in toposort(root, sources=lambda node: () if node in replacements else node.src):
        if node not in replacements:
            new[node] = node.replace(tuple([new[source] for source in node.src]))
    return new[root]


def rebuild(roots: Iterable[UOp], change: Callable[[UOp, UOp], UOp]) -> dict[UOp, UOp]:
    """Rebuild a graph from the leaves up, and map each old node to its new one.

    `change(old, rebuilt)` returns the new node, where `rebuilt` is `old` on its new sources.
    """
    new: dict[UOp, UOp] = {}
    for node in toposort(*roots):
        new[node] = change(node, node.replace(tuple([new[source] for source in node.src])))
    return new


def unwind(call: Recursion[T]) -> T:
    """Run a `Recursion` on an explicit stack."""
    stack: list[Recursion[Any]] = [call]
    result: Any = None
    while stack:
        try:
            stack.append(stack[-1].send(result))
            result = None
        except StopIteration as returned:
            stack.pop()
            result = returned.value
    return result  # type: ignore[no-any-return]
