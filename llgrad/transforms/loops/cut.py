"""Chooses the fewest values to store, from which all that are needed can be computed again."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from llgrad.ir.graph import toposort
from llgrad.ir.uop import UOp

_End = tuple[UOp, bool]  # a node is an edge of capacity 1, from (node, False) to (node, True)


def least_cut(
    needed: Sequence[UOp],
    sources: Callable[[UOp], Iterable[UOp]],
    is_lost: Callable[[UOp], bool],
    may_store: Callable[[UOp], bool],
) -> list[UOp]:
    """The fewest nodes that cut every path from a needed node to a lost one.

    A lost node is one that can't be computed again. Of the minimum cuts, this is the one nearest
    the needed nodes. It is found by Ford and Fulkerson's method for maximum flow.
    """
    nodes = toposort(*needed, sources=sources)
    room: dict[_End, dict[_End, int]] = defaultdict(lambda: defaultdict(int))
    for node in nodes:
        room[node, False][node, True] = 1 if may_store(node) else len(nodes)
        room[node, True].update({(source, False): len(nodes) for source in sources(node)})
    goals = {(node, True) for node in nodes if is_lost(node)}
    reached: dict[_End, _End | None] = {}
    for start in [(node, False) for node in needed]:
        while start not in reached:  # from there, no path is left
            end, came_from = _search(start, room, goals, reached)
            if end is None:
                reached |= came_from
            while end is not None and (before := came_from[end]) is not None:
                room[before][end] -= 1
                room[end][before] += 1
                end = before
    return [node for node in nodes if (node, False) in reached and (node, True) not in reached]


def _search(
    start: _End, room: dict[_End, dict[_End, int]], goals: set[_End], dead: dict[_End, _End | None]
) -> tuple[_End | None, dict[_End, _End | None]]:
    came_from: dict[_End, _End | None] = {start: None}
    for here in (found := [start]):
        if here in goals:
            return here, came_from
        onward = [x for x, left in room[here].items() if left and x not in came_from]
        onward = [x for x in onward if x not in dead]
        came_from.update(dict.fromkeys(onward, here))
        found += onward
    return None, came_from
