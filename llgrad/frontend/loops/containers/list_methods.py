"""The methods of a routine's lists, with `sorted`, `heapq` and `bisect`, written as plain loops."""

import bisect
import heapq
import operator
from functools import partial
from typing import Any

import numpy as np

from llgrad.frontend.loops.containers.lists import shift
from llgrad.frontend.loops.core.context import DECLINED, LoopContext, loop_rule
from llgrad.frontend.loops.core.forms import choose, lift
from llgrad.frontend.loops.core.iteration import is_indexed
from llgrad.frontend.loops.core.scalars import is_dynamic
from llgrad.frontend.loops.core.stand_ins import require, stands_in
from llgrad.frontend.loops.core.values import (
    HashTable,
    HashTableView,
    Limit,
    List,
    is_ndarray,
    is_real,
    options_of,
)
from llgrad.ir.uop import TRUE

FEW_SORTED = 9  # numbers, as in a median filter. The exchanges grow with the square


def _is_list(t: LoopContext, items: Any, /, *others: Any) -> bool:
    return type(items) is List and items.kind is list


def _becomes_list(t: LoopContext, items: Any, /, *others: Any) -> bool:
    if t.regions:
        t.note_changing(items)
    return _is_list(t, items)


def _is_extended(t: LoopContext, items: Any, more: Any, /) -> bool:
    if _is_list(t, items) and hasattr(t.type_of(more), "__radd__"):  # which Python tries first
        raise Limit(f"the sum of a list and a {t.type_of(more).__name__}")
    return _is_list(t, items)


@stands_in(_is_extended, operator.iadd)
def _extended(items: list[Any], more: Any) -> list[Any]:
    items.extend(more)
    return items


@stands_in(_is_list, list.reverse)
def _reverse(items: list[Any]) -> None:
    for k in range(len(items) // 2):
        items[k], items[-1 - k] = items[-1 - k], items[k]


@stands_in(_becomes_list, list.insert)
def _insert(items: list[Any], at: int, item: Any) -> None:
    at = min(at, len(items)) if at >= 0 else max(at + len(items), 0)
    items.append(item)
    shift(items, at, 1)
    items[at] = item


def _takes_index(t: LoopContext, items: Any, at: Any, /) -> bool:
    return type(at) is not slice and _becomes_list(t, items)


def _is_in_the_middle(t: LoopContext, items: Any, at: Any, /) -> bool:
    return not (type(at) is int and at in (0, -1)) and _takes_index(t, items, at)


@stands_in(_is_in_the_middle, list.pop)
def _pop_at(items: list[Any], at: int) -> Any:
    item = items[at]
    shift(items, at % len(items), -1)
    items.pop()
    return item


@stands_in(_takes_index, operator.delitem)
def _delete(items: list[Any], at: int) -> None:
    items.pop(at)


def _takes_slice(t: LoopContext, items: Any, at: Any, /) -> bool:
    return type(at) is slice and at.step is None and _becomes_list(t, items)


@stands_in(_takes_slice, operator.delitem)
def _delete_slice(items: list[Any], at: slice) -> None:
    start, count = 0 if at.start is None else len(items[: at.start]), len(items[at])
    for k in range(start, len(items) - count):
        items[k] = items[k + count]
    for _ in range(count):
        items.pop()


def _looks_for(t: LoopContext, items: Any, item: Any, /) -> bool:
    return type(items) is List or (is_dynamic(item) and not is_ndarray(items))


@stands_in(_looks_for, list.index, tuple.index)
def _index(items: Any, item: Any) -> int:
    require(item == item)  # Python finds a NaN by its identity
    for k in range(len(items)):
        if items[k] == item:
            return k
    raise ValueError


@stands_in(_looks_for, list.count, tuple.count)
def _count(items: Any, item: Any) -> int:
    require(item == item)
    return sum(1 for other in items if other == item)


@stands_in(_becomes_list, list.remove)
def _remove(items: list[Any], item: Any) -> None:
    items.pop(_index(items, item))


@stands_in(_is_list, list.copy)
def _copy(items: list[Any]) -> list[Any]:
    return list(items)


def _are_lists(t: LoopContext, a: Any, b: Any, /) -> bool:
    return List in (type(a), type(b)) and all(type(x) is list or _is_list(t, x) for x in (a, b))


@stands_in(_are_lists, operator.add)
def _joined(a: list[Any], b: list[Any]) -> list[Any]:
    items = list(a)
    for item in b:
        items.append(item)
    return items


# Sorting


def _needs_loops(t: LoopContext, items: Any, /, *, key: Any = None, reverse: Any = False) -> bool:
    if type(items) in (list, tuple):
        return any(map(is_dynamic, t.heap.view(items)))
    return t.type_of(items) not in (range, set) and is_indexed(items)


@stands_in(_needs_loops, sorted)
def _sorted(given: Any, /, *, key: Any = None, reverse: Any = False) -> list[Any]:
    items = list(given)
    ranks = items if key is None else [key(item) for item in items]
    return [items[place] for place in _order(ranks, reverse)]


@loop_rule(sorted, is_first=True)
def _sorted_few(t: LoopContext, given: Any, /) -> Any:
    """A few numbers are sorted by exchanges of neighbours, which need no memory or branches."""
    items = [*t.heap.view(given)] if type(given) in (list, tuple) else []
    are_numbers = all(is_real(option) for x in items for option in options_of(x))
    if len(items) > FEW_SORTED or not are_numbers or not any(map(is_dynamic, items)):
        return DECLINED
    for end, item in enumerate(items):
        t.call(require, (t.call(operator.eq, (item, item)),))
        for k in range(end, 0, -1):
            a, b = items[k - 1 : k + 1]
            swaps = lift(t, t.call(bool, (t.call(operator.lt, (b, a)),))).node
            items[k - 1 : k + 1] = choose(t, [(swaps, (b, a)), (TRUE, (a, b))])
    return items


def _order(ranks: list[Any], reverse: Any) -> Any:
    """A stable merge of the runs that are in order. With a NaN, the order is CPython's own."""
    count = len(ranks)
    starts, runs = np.empty(count + 1, np.int64), 0
    for k in range(count):
        require(ranks[k] == ranks[k])
        starts[runs] = k
        runs += k == 0 or _precedes(ranks[k], ranks[k - 1], reverse)
    starts[runs] = count
    order, merged, width = np.arange(count), np.empty(count, np.int64), 1
    while width < runs:
        for run in range(0, runs, 2 * width):
            start, middle = int(starts[run]), int(starts[min(run + width, runs)])
            end = int(starts[min(run + 2 * width, runs)])
            i, j = start, middle
            for k in range(start, end):
                takes_right = j < end
                if takes_right and i < middle:
                    takes_right = _precedes(ranks[order[j]], ranks[order[i]], reverse)
                merged[k] = order[j if takes_right else i]
                i, j = i + 1 - takes_right, j + takes_right
        order, merged, width = merged, order, 2 * width
    return order


def _precedes(a: Any, b: Any, reverse: Any) -> bool:
    return bool(b < a if operator.index(reverse) else a < b)


def _is_sorted_in_place(t: LoopContext, items: Any, /, **options: Any) -> bool:
    return not t.heap.is_outside(items) and _needs_loops(t, items, **options)


@stands_in(_is_sorted_in_place, list.sort)
def _sort(items: list[Any], /, *, key: Any = None, reverse: Any = False) -> None:
    ranks = given = list(items)
    if key is not None:
        items.clear()  # as in CPython, the key function finds the list empty
        ranks = [key(item) for item in given]
        require(not items)
        for item in given:
            items.append(item)
    for k, place in enumerate(_order(ranks, reverse)):
        items[k] = given[place]


def _is_ranked(t: LoopContext, items: Any, /, *, key: Any = None) -> bool:
    return key is not None and type(items) in (List, HashTable, HashTableView)


def _best(beats: Any, given: Any, /, *, key: Any) -> Any:
    items = list(given)
    best, best_rank = 0, key(items[0])
    for k in range(1, len(items)):
        if beats(rank := key(items[k]), best_rank):
            best, best_rank = k, rank
    return items[best]


stands_in(_is_ranked, min)(partial(_best, operator.lt))
stands_in(_is_ranked, max)(partial(_best, operator.gt))


# Heaps and sorted lists


def _becomes_heap(t: LoopContext, items: Any, /, *others: Any) -> bool:
    t.note_changing(items)
    return _is_list(t, items)


@stands_in(_becomes_heap, heapq.heappush)
def _push(heap: list[Any], item: Any) -> None:
    heap.append(item)
    _rise(heap, len(heap) - 1, item, 0)


def _rise(heap: list[Any], at: int, item: Any, top: int) -> None:
    while at > top and item < heap[(at - 1) // 2]:
        heap[at], at = heap[(at - 1) // 2], (at - 1) // 2
    heap[at] = item


def _replace(heap: list[Any], item: Any, top: int = 0) -> Any:
    """As in CPython, the gap sinks to a leaf, and the new item rises from there."""
    least, at = heap[top], top
    while (child := 2 * at + 1) < len(heap):
        if child + 1 < len(heap) and not heap[child] < heap[child + 1]:
            child += 1
        heap[at], at = heap[child], child
    _rise(heap, at, item, top)
    return least


stands_in(_becomes_heap, heapq.heapreplace)(lambda heap, item: _replace(heap, item))


@stands_in(_becomes_heap, heapq.heappop)
def _pop(heap: list[Any]) -> Any:
    last = heap.pop()
    return _replace(heap, last) if heap else last


@stands_in(_becomes_heap, heapq.heappushpop)
def _push_and_pop(heap: list[Any], item: Any) -> Any:
    return _replace(heap, item) if heap and heap[0] < item else item


@stands_in(_becomes_heap, heapq.heapify)
def _heapify(heap: list[Any]) -> None:
    for top in reversed(range(len(heap) // 2)):
        _replace(heap, heap[top], top)


def _is_searched(t: LoopContext, items: Any, item: Any, /) -> bool:
    return is_ndarray(items) or type(items) is List or is_dynamic(item)


def _bisect(is_left: bool, items: Any, item: Any) -> int:
    low, high = 0, len(items)
    while low < high:
        middle = (low + high) // 2
        if items[middle] < item if is_left else not item < items[middle]:
            low = middle + 1
        else:
            high = middle
    return low


def _insort(is_left: bool, items: list[Any], item: Any) -> None:
    _insert(items, _bisect(is_left, items, item), item)


for _side in ("left", "right"):
    stands_in(_is_searched, getattr(bisect, f"bisect_{_side}"))(partial(_bisect, _side == "left"))
    stands_in(_becomes_heap, getattr(bisect, f"insort_{_side}"))(partial(_insort, _side == "left"))
