"""Dicts and sets at keys that depend on data.

A small one that is only read is searched key by key. One that the function makes and fills becomes
a `HashTable`: lists of its keys and its values in order, and a hash table of places in those lists.
The searches are plain Python, which the tracer enters.
"""

import operator
from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial
from types import MethodType
from typing import Any

import numpy as np

from llgrad.frontend.loops.containers import lists
from llgrad.frontend.loops.core.context import DECLINED, LoopContext, loop_rule, primitive
from llgrad.frontend.loops.core.forms import for_each_option, lift
from llgrad.frontend.loops.core.iteration import Indexed
from llgrad.frontend.loops.core.scalars import as_index
from llgrad.frontend.loops.core.stand_ins import require, stands_in
from llgrad.frontend.loops.core.values import (
    Character,
    HashTable,
    HashTableView,
    ItemType,
    Limit,
    List,
    Mixed,
    Scalar,
    Value,
    is_real,
)
from llgrad.frontend.stops import GiveUp, Restart
from llgrad.frontend.tracer.kinds import is_atom
from llgrad.lower.control.routine import Loop, walk

KINDS = (dict, defaultdict, Counter, set)
MAX_SEARCHED = 64  # keys that are compared one by one
FIRST_SLOTS = 16  # of a hash table. It grows fourfold whenever it is half full
MAX_LOOPS = 64  # side by side. Each place that adds a key makes four, which are slow to compile
_EMPTY, _REMOVED = -1, -2  # slots with no place in them. A search goes on past the second kind
_SET_METHODS = ("add", "discard", "remove")
_DICT_METHODS = ("get", "items", "keys", "pop", "setdefault", "values")
_BITS, _GOLDEN = 2**64 - 1, 0x9E3779B97F4A7C15  # for Fibonacci hashing


def note_new(t: LoopContext, real: Any) -> Any:
    """A dict or a set that has just been made, or its proxy if it needs one."""
    if t.site not in t.lessons.lists:
        t.list_sites[id(real)] = t.site, real
        return real
    kind = type(real)
    if len(real) > (1 if kind is set else MAX_SEARCHED):  # a set's order depends on its history
        raise Limit(f"it changes a long {kind.__name__} in a loop")
    keys, values, slots = (lists.empty(t, (t.site, role), list) for role in range(3))
    table = HashTable(keys, values, slots, kind, getattr(real, "default_factory", None), t.site)
    if (t.site, _REMOVED) in t.lessons.lists:
        table.removals = lists.empty(t, (t.site, _REMOVED), list)
        lists.repeat(t, table.removals, 0, 2)
    for key in real:
        _in_pythons_types(t, key)  # which refuses other keys
        t.call(list.append, (keys, key))
        t.call(list.append, (values, None if kind is set else real[key]))
    if real:
        t.call(_rehash, (table, FIRST_SLOTS << len(real).bit_length()))
    else:
        t.call(_make_slots, (slots, FIRST_SLOTS))
    return table


# Keys


def _is_computed(key: Any) -> bool:
    return any(map(_is_computed, key)) if type(key) is tuple else isinstance(key, Value)


def _in_pythons_types(t: LoopContext, key: Any) -> Any:
    """A key with Python's numbers for NumPy's, so that comparisons are exact, as in a dict."""
    if type(key) is tuple:
        return tuple([_in_pythons_types(t, part) for part in key])
    if type(key) is Mixed:
        return for_each_option(t, partial(_in_pythons_types, t), key)
    if is_real(key):
        number = t.call(float if lift(t, key).node.dtype.kind == "f" else int, (key,))
        t.call(require, (t.call(operator.eq, (number, number)),))  # a NaN is found by identity
        return number
    if key is None or type(key) in (str, Character):
        return key
    raise Limit(f"a {t.type_of(key).__name__} as a key that depends on data")


def _hash_of(t: LoopContext, key: Any) -> Any:
    """A hash of a key. Unlike Python's, it is the same in each process, also for a string."""
    if type(key) is tuple:
        return t.call(_mixed, [_hash_of(t, part) for part in key])
    if type(key) is Mixed:
        return for_each_option(t, partial(_hash_of, t), key)
    if type(key) in (str, Character):
        return key.code if type(key) is Character else sum(map(ord, key))
    return 0 if key is None else t.call(_hash_float, (key,)) if t.type_of(key) is float else key


_comparable, _hash = primitive(_in_pythons_types), primitive(_hash_of)


def _hash_float(x: float) -> int:
    is_an_int = abs(x) < 2.0**64 and x == np.floor(x)
    return int(x) if is_an_int else int(np.float64(x).view(np.int64))


def _mixed(*parts: int) -> int:
    bits = 0
    for part in parts:
        bits = (bits ^ part & _BITS) * _GOLDEN & _BITS
        bits ^= bits >> 32
    return (bits * _GOLDEN & _BITS) >> 32  # only a product's high bits depend on all of a factor's


# A table


def _slot(table: HashTable, key: Any) -> int:
    """The slot that holds a key's place, or else the empty one where that would go."""
    key, (keys, _, slots) = _comparable(key), _lists(table)
    at = _mixed(_hash(key)) & len(slots) - 1
    while (place := slots[at]) != _EMPTY:
        is_taken = _removals(table) is None or place != _REMOVED
        if is_taken and _comparable(keys[place]) == key:
            break
        at = at + 1 & len(slots) - 1
    return at


_lists = primitive(lambda t, table: (table.keys, table.values, table.slots))
_removals = primitive(lambda t, table: table.removals)


def _place(table: HashTable, key: Any) -> int:
    return _lists(table)[2][_slot(table, key)]  # type: ignore[no-any-return]


def _store(table: HashTable, key: Any, value: Any = None) -> None:
    (keys, values, slots), at = _lists(table), _slot(table, key)
    if slots[at] != _EMPTY:
        values[slots[at]] = value
        return
    slots[at] = len(keys)
    keys.append(key)
    values.append(value)
    if 2 * len(keys) > len(slots):
        _compact(table)
        _rehash(table, len(slots) * (4 if 4 * len(keys) > len(slots) else 1))


def _rehash(table: HashTable, count: int) -> None:
    keys, _, slots = _lists(table)
    _make_slots(slots, count)
    for place, key in enumerate(keys):
        at = _mixed(_hash(_comparable(key))) & len(slots) - 1
        while slots[at] != _EMPTY:
            at = at + 1 & len(slots) - 1
        slots[at] = place


def _compact(table: HashTable) -> None:
    """Drop the removed entries from the lists, which leaves the slots out of date."""
    if (removals := _removals(table)) is None:
        return
    (keys, values, slots), count = _lists(table), 0
    is_kept = np.zeros(len(keys), bool)
    for place in slots:
        if place >= 0:
            is_kept[place] = True
    for place in range(len(is_kept)):
        keys[count], values[count] = keys[place], values[place]
        count += int(is_kept[place])
    while len(keys) > count:
        keys.pop(), values.pop()
    removals[0] = 0


def _pop(table: HashTable, key: Any, *default: Any) -> Any:
    (_, values, slots), at = _lists(table), _slot(table, key)
    if (place := slots[at]) == _EMPTY:
        if not default:
            raise KeyError
        return default[0]
    slots[at], removals = _REMOVED, _removals(table)
    removals[0], removals[1] = removals[0] + 1, removals[1] + 1
    return values[place]


def _remove(table: HashTable, key: Any) -> None:
    _pop(table, key)


def _prepare_loop(table: HashTable) -> int:
    """Close the gaps between the entries. Returns how many have ever been removed."""
    if (removals := _removals(table))[0]:
        _compact(table)
        _rehash(table, len(_lists(table)[2]))
    return removals[1]  # type: ignore[no-any-return]


@primitive
def _make_slots(t: LoopContext, slots: List, count: Any) -> None:
    if sum(isinstance(x, Loop) for x in walk(t.builder.body)) > MAX_LOOPS:
        raise GiveUp("it fills dicts or sets in very many places")
    t.call(list.clear, (slots,))
    lists.repeat(t, slots, _EMPTY, as_index(t, count))


def _get(table: HashTable, key: Any, default: Any = None) -> Any:
    place = _place(table, key)
    return default if place == _EMPTY else _lists(table)[1][place]


def _set_default(table: HashTable, key: Any, default: Any = None) -> Any:
    return _item_or_new(table, key, lambda: default)


def _item(table: HashTable, key: Any) -> Any:
    require((place := _place(table, key)) != _EMPTY)
    return _lists(table)[1][place]


def _item_or_new(table: HashTable, key: Any, factory: Any) -> Any:
    if (place := _place(table, key)) == _EMPTY:
        _store(table, key, value := factory())
        return value
    return _lists(table)[1][place]


def _is_read(t: LoopContext, table: Any, /, *others: Any) -> bool:
    return type(table) is HashTable


def _is_written(t: LoopContext, table: Any, key: Any, /, *others: Any) -> bool:
    """Whether a write goes to a `HashTable`. If a real dict needs to be one, the trace restarts."""
    is_plain = lambda x: type(x) in (Scalar, Mixed, Character, list) or is_real(x) or is_atom(x)
    parts = [part for x in others for part in (x if type(x) is tuple else (x,))]
    if type(table) in KINDS and _is_computed(key) and all(map(is_plain, parts)):
        t.note_changing(table)
    return type(table) is HashTable


def _is_assigned(t: LoopContext, table: Any, key: Any, value: Any, /) -> bool:
    return _is_written(t, table, key, value) and table.kind is not set


def _is_removed_from(t: LoopContext, table: Any, key: Any, default: Any = None, /) -> bool:
    if _is_written(t, table, key) and table.removals is None:
        t.lessons.lists[table.site, _REMOVED] = ItemType()
        raise Restart
    return type(table) is HashTable


def _is_deleted(t: LoopContext, table: Any, key: Any, /) -> bool:
    return _is_removed_from(t, table, key) and table.kind in (dict, defaultdict)


stands_in(_is_deleted, operator.delitem)(_remove)
stands_in(_is_removed_from, set.remove)(_remove)
stands_in(_is_removed_from, set.discard)(lambda table, key: _pop(table, key, None))
stands_in(_is_removed_from, dict.pop)(_pop)
stands_in(_is_read, dict.get)(_get)
stands_in(_is_read, operator.contains)(lambda table, key: _place(table, key) != _EMPTY)
stands_in(_is_assigned, operator.setitem, dict.__setitem__)(_store)
stands_in(_is_written, set.add)(_store)
stands_in(_is_written, dict.setdefault)(_set_default)


@loop_rule(operator.getitem)
def _subscript(t: LoopContext, table: Any, key: Any, /) -> Any:
    if type(table) in (defaultdict, Counter) and _is_computed(key):
        t.note_changing(table)
    if type(table) is not HashTable or table.kind is set:
        return DECLINED
    if table.factory is not None:
        return t.call(_item_or_new, (table, key, table.factory))
    return t.call(_get, (table, key, 0)) if table.kind is Counter else t.call(_item, (table, key))


@loop_rule(getattr)
def _method(t: LoopContext, table: Any, name: Any, /, *default: Any) -> Any:
    if type(table) is not HashTable:
        return DECLINED
    if name not in (_SET_METHODS if table.kind is set else _DICT_METHODS):
        raise Limit(f"{table.kind.__name__}.{name} of a value that a loop computes")
    return MethodType(getattr(table.kind, name), table)


def _view(method: Any, t: LoopContext, table: Any, /) -> Any:
    return HashTableView(table, method, type(method({}))) if type(table) is HashTable else DECLINED


def _of_keys(function: Any, t: LoopContext, table: Any, /) -> Any:
    table = table.table if type(table) is HashTableView else table
    if type(table) is not HashTable:
        return DECLINED
    removed = 0 if table.removals is None else t.call(operator.getitem, (table.removals, 0))
    count = t.call(operator.sub, (t.call(len, (table.keys,)), removed))
    return count if function is len else t.call(function, (count,))


def _in_any_order(function: Any, t: LoopContext, table: Any, /) -> Any:
    """A function of a set's items that doesn't depend on their order."""
    is_set = type(table) is HashTable and table.kind is set
    return t.call(function, (replace(table, kind=dict),)) if is_set else DECLINED


for _getter in (dict.keys, dict.values, dict.items):
    loop_rule(_getter)(partial(_view, _getter))
for _function in (len, bool, operator.truth, operator.not_):
    loop_rule(_function)(partial(_of_keys, _function))
for _builtin in (sorted, min, max):
    loop_rule(_builtin, is_first=True)(partial(_in_any_order, _builtin))


@loop_rule(iter)
def _iterate(t: LoopContext, view: Any, /) -> Any:
    if type(view) not in (HashTable, HashTableView):
        return DECLINED
    table, method = (view, dict.keys) if type(view) is HashTable else (view.table, view.method)
    if table.kind is set:
        raise Limit("a loop over a set, whose order only Python knows")
    removed = None if table.removals is None else t.call(_prepare_loop, (table,))
    count = lists.length(t, table.keys)

    def has_item(k: Any) -> Any:
        if removed is not None:
            now = t.call(operator.getitem, (table.removals, 1))
            t.require_equal(as_index(t, now), as_index(t, removed), "a dict has shrunk")
        t.builder.check(t.builder.at_most(lists.length(t, table.keys), count), "a dict has grown")
        return t.builder.at_most(k + 1, count)

    def item(k: Any) -> Any:
        key, value = (
            t.call(operator.getitem, (x, t.integer(k))) for x in (table.keys, table.values)
        )
        return key if method is dict.keys else value if method is dict.values else (key, value)

    return Indexed(t, None, item, type(iter(method({}))), None, has_item)


# A real dict or set


def _is_searched(kinds: Any, t: LoopContext, real: Any, key: Any, /, *default: Any) -> bool:
    if type(real) not in kinds or not _is_computed(key):
        return False
    if len(t.heap.view(real)) > MAX_SEARCHED:
        raise Limit(f"a search in a long {type(real).__name__}")
    return True


@stands_in(partial(_is_searched, (*KINDS, frozenset)), operator.contains)
def _is_among(real: Any, key: Any) -> bool:
    key, is_found = _comparable(key), False
    for known in _keys(real):
        is_found |= _comparable(known) == key
    return is_found


@primitive
def _keys(t: LoopContext, real: Any) -> Any:
    """An iterator over a real table's keys. Its loop is unrolled, so each key is a constant."""
    return t.call(iter, (dict.fromkeys(t.heap.view(real)),))


@stands_in(partial(_is_searched, (dict, defaultdict, Counter)), dict.get)
def _search(real: Any, key: Any, default: Any = None) -> Any:
    key = _comparable(key)
    for known in _keys(real):
        if _comparable(known) == key:
            return real[known]
    return default


@stands_in(partial(_is_searched, (dict,)), operator.getitem)
def _search_or_fail(real: Any, key: Any) -> Any:
    key = _comparable(key)
    for known in _keys(real):
        if _comparable(known) == key:
            return real[known]
    raise KeyError
