"""The builtin containers: making them, and their methods."""

import operator
from collections import OrderedDict, defaultdict, deque
from collections.abc import Mapping, Sequence
from functools import cmp_to_key
from types import SimpleNamespace
from typing import Any

from llgrad.frontend.graph.numbers import is_number, plain
from llgrad.frontend.interpreter.primitives import MISSING
from llgrad.frontend.stops import Break, Raised
from llgrad.frontend.tracer import polyfills
from llgrad.frontend.tracer.attributes import ClassTable, bound, lookup, table_of
from llgrad.frontend.tracer.context import Context, natively, rule
from llgrad.frontend.tracer.heap import container_base
from llgrad.frontend.tracer.iterators import items_of
from llgrad.frontend.tracer.kinds import SIMPLE

VIEWS = tuple(
    [type(x) for d in ({0: 0}, OrderedDict({0: 0})) for x in (d.keys(), d.values(), d.items())]
)


def _table(text: str) -> dict[str, str]:
    return dict(entry.partition(":")[::2] for entry in text.split())


# A letter for each argument: a value that is only stored or given back, an index, a key, an
# iterable of values, an iterable of keys, or a container of the same kind.
_SEQUENCE_READS = _table("__len__ __getitem__:i __add__:c __mul__:i __rmul__:i copy")
_SEQUENCE_WRITES = _table(
    """append:v appendleft:v extend:s extendleft:s __iadd__:s __imul__:i insert:iv pop:i popleft
    clear reverse rotate:i __setitem__:iv __delitem__:i"""
)
_DICT_READS = _table("__len__ keys values items copy __or__:c")
_DICT_WRITES = _table("__delitem__:k pop:kv popitem:i clear move_to_end:ki")
_SET_READS = _table(
    """__len__ __contains__:k copy __or__:c __and__:c __sub__:c __xor__:c __le__:c __lt__:c __ge__:c
    __gt__:c __eq__:c __ne__:c union:K intersection:K difference:K issubset:K isdisjoint:K
    issuperset:K symmetric_difference:K"""
)
_SET_WRITES = _table("add:k discard:k remove:k clear update:K __ior__:c __isub__:c __iand__:c")
_BLIND = ("append", "appendleft", "extend", "extendleft", "add", "discard", "update")
_COMBINING = ("__or__", "__add__", "__mul__", "__rmul__")
_COMPARISONS = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__", "index", "count")


def index(t: Context, value: Any) -> Any:
    if type(value) is slice:
        return slice(*[index(t, x) for x in (value.start, value.stop, value.step)])
    return value if type(value) in SIMPLE else plain(t.call(operator.index, (value,)))


def _keys_of(t: Context, iterable: Any) -> list[Any]:
    """The items that a set's method takes. From another set, C code may bypass `__iter__`."""
    kind = type(iterable)
    is_set = issubclass(kind, set | frozenset)
    if is_set and lookup(t, kind, "__iter__") is not container_base(kind).__iter__:
        raise Break(f"the items of a {kind.__name__}")
    return list(items_of(t, iterable))


def _argument(t: Context, role: str, value: Any, base: type) -> Any:
    """Convert an argument of a container's method by its letter in the tables above."""
    if role == "c":
        kinds: Any = (set, frozenset) if base in (set, frozenset) else base
        if not issubclass(type(value), kinds):
            return NotImplemented
        return t.heap.view(value)
    if role in "sK":
        items = _keys_of(t, value) if role == "K" else list(items_of(t, value))
        return items if role == "s" else [t.heap.key(item) for item in items]
    return index(t, value) if role == "i" else t.heap.key(value) if role == "k" else value


def call_method(t: Context, method: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """Call a builtin method of a tuple, list, deque, dict, set or dict's view."""
    name, owner, heap = method.__name__, method.__objclass__, t.heap
    container, *args = args
    base = container_base(type(container)) or owner
    if issubclass(owner, VIEWS):
        if id(container) in t.views and "keys" in owner.__name__ and _SET_READS.get(name) == "c":
            return natively(
                method, container, *[x if id(x) in t.views else t.data(x) for x in args]
            )
        if id(container) not in t.views or name not in ("__len__", "__contains__"):
            raise Break(f"{owner.__name__}.{name}")
        if name == "__contains__" and "keys" not in owner.__name__:
            return t.call(polyfills.contains, (container, *args))
        return natively(method, container, *map(heap.key, args))
    is_dict, is_set = issubclass(base, dict), base in (set, frozenset)
    if is_dict:
        reads, writes = _DICT_READS, _DICT_WRITES
    else:
        reads, writes = (_SET_READS, _SET_WRITES) if is_set else (_SEQUENCE_READS, _SEQUENCE_WRITES)
    if name in _COMPARISONS and not (is_set or keywords):
        return natively(method, *t.data((container, *args)))
    if name == "__contains__" and not is_set:
        return _contains(t, container, *args)
    is_local_pop = is_set and name == "pop" and not heap.is_outside(container)
    roles = "" if is_local_pop else reads.get(name, writes.get(name))
    if roles is None or keywords or len(args) > len(roles) or (owner is defaultdict):
        raise Break(f"{owner.__name__}.{name}")
    if name == "__setitem__" and type(args[0]) is slice:
        roles = "is"
    args = [_argument(t, role, value, base) for role, value in zip(roles, args)]
    if "c" in roles and args[0] is NotImplemented:
        return NotImplemented
    if name in reads:
        return _read(t, method, container, args)
    t.touch()
    if not heap.is_outside(container):
        return natively(method, container, *args)
    if name == "__setitem__" and type(args[0]) is int:
        natively(operator.getitem, heap.view(container), args[0])
        at = args[0] % len(heap.view(container))
        return heap.write(container, method, at, args[1], at)
    is_blind = name in _BLIND and len(args) == 1
    return natively(heap.change, container, method, [*map(_snapshot, roles, args)], is_blind)


def _snapshot(role: str, value: Any) -> Any:
    return value.copy() if role == "c" else value


def _read(t: Context, method: Any, container: Any, args: list[Any]) -> Any:
    """Call a method that doesn't change its container, and guard no more than it reads."""
    name, heap = method.__name__, t.heap
    if heap.is_untouched(container) and type(container) in (list, deque, dict, set):
        if name == "__len__":
            return heap.length(container)
        is_index = name == "__getitem__" and type(args[0]) is int
        if is_index and -len(container) <= args[0] < len(container):
            return heap.element(container, args[0])
    # These give an instance of a subclass, which a shadow would lose.
    keeps_class = name == "copy" or (
        name in _COMBINING and method.__objclass__ in (OrderedDict, deque)
    )
    if keeps_class and type(container) is not container_base(type(container)):
        raise Break(f"{type(container).__name__}.{name}")
    result = natively(method, heap.view(container), *args)
    if type(result) in VIEWS:
        t.views[id(result)] = result, method, container
    return result


def _contains(t: Context, container: Any, value: Any) -> Any:
    if issubclass(type(container), dict):
        return t.heap.item(container, t.heap.key(value)) is not MISSING
    items = t.heap.view(container)
    if all(type(x) in SIMPLE or is_number(x) for x in (value, *items)):
        return t.data(value) in t.data(tuple(items))
    return t.call(polyfills.contains, (container, value))


@rule(list.remove, deque.remove)
def _remove(t: Context, items: Any, value: Any, /) -> None:
    base = container_base(type(items))
    try:
        place = t.call(base.index, (items, value))
    except Raised as raised:
        if type(raised.error) is ValueError:  # whose message differs from that of `remove`
            natively(base.remove, base(), t.data(value))
        raise
    t.call(base.__delitem__, (items, place))


# Dicts


@rule(dict.get)
def _get(t: Context, table: Any, key: Any, default: Any = None, /) -> Any:
    found = t.heap.item(_checked(table), t.heap.key(key))
    return default if found is MISSING else found


def _checked(table: Any) -> Any:
    if not issubclass(type(table), dict):
        raise Break("a dict's method on another object")
    return table


@rule(dict.__getitem__)
def _item(t: Context, table: Any, key: Any, /) -> Any:
    if (found := _get(t, table, key, MISSING)) is not MISSING:
        return found
    if (otherwise := lookup(t, type(table), "__missing__")) is MISSING:
        raise Raised(KeyError(t.heap.key(key)))
    return t.call(bound(t, otherwise, table, type(table)), (key,))


@rule(defaultdict.__missing__)
def _missing(t: Context, table: Any, key: Any, /) -> Any:
    if (factory := t.heap.attribute(table, "default_factory")) is None:
        raise Raised(KeyError(t.heap.key(key)))
    t.call(operator.setitem, (table, key, value := t.call(factory, ())))
    return value


@rule(dict.__setitem__, OrderedDict.__setitem__)
def _set_item(t: Context, table: Any, key: Any, value: Any, /) -> None:
    method, key = container_base(type(_checked(table))).__setitem__, t.heap.key(key)
    t.touch()
    if t.heap.is_outside(table):
        t.heap.write(table, method, key, value, key)
    else:
        method(table, key, value)


def _require_direct_access(table: Any, name: str) -> None:
    """Break for a subclass of OrderedDict, whose C methods call any that the subclass overrides."""
    if issubclass(type(table), OrderedDict) and type(table) is not OrderedDict:
        raise Break(f"{type(table).__name__}.{name}")


@rule(dict.setdefault, OrderedDict.setdefault)
def _set_default(t: Context, table: Any, key: Any, default: Any = None, /) -> Any:
    _require_direct_access(table, "setdefault")
    if (found := _get(t, table, key, MISSING)) is MISSING:
        _set_item(t, table, key, found := default)
    return found


@rule(dict.update, OrderedDict.update, dict.__init__, OrderedDict.__init__)
def _update(t: Context, table: Any, source: Any = (), /, **named: Any) -> None:
    _require_direct_access(table, "update")
    is_direct = type(source) is dict or type(table) is not OrderedDict  # which uses `__getitem__`
    is_dict = issubclass(type(source), dict) and is_direct
    if is_dict and lookup(t, type(source), "__iter__") is dict.__iter__:
        pairs = [*t.heap.view(source).items(), *named.items()]
    elif type(source) in (list, tuple) and not t.heap.is_outside(source) and _are_pairs(source):
        pairs = [*source, *named.items()]
    else:
        pairs = t.call(polyfills.pairs, (source, named))
    for key, value in pairs:
        _set_item(t, table, key, value)


def _are_pairs(items: Any) -> bool:
    return all(type(item) is tuple and len(item) == 2 for item in items)


@rule(dict.__ior__)
def _merge(t: Context, table: Any, source: Any, /) -> Any:
    _update(t, table, source)
    return table


@rule(vars(dict)["fromkeys"])
def _from_keys(t: Context, kind: type, keys: Any, value: Any = None, /) -> Any:
    pairs = [(key, value) for key in items_of(t, keys)]
    if kind is dict:
        return t.call(dict, (pairs,))
    table = t.call(kind, ())
    for pair in pairs:
        t.call(operator.setitem, (table, *pair))
    return table


@rule(defaultdict.__init__)
def _start_default(
    t: Context, table: Any, factory: Any = None, /, *args: Any, **named: Any
) -> None:
    if t.heap.is_outside(table) or not (factory is None or t.call(callable, (factory,))):
        raise Break("defaultdict.__init__")
    table.default_factory = factory
    _update(t, table, *args, **named)


@rule(SimpleNamespace.__init__)
def _start_namespace(t: Context, namespace: Any, /, **named: Any) -> None:
    _update(t, table_of(t, namespace), named)


def class_table_method(t: Context, name: str, table: Any, *args: Any) -> Any:
    """Call a method of a class's `__dict__`, on a dict of the items that it may look at."""
    if type(table) is not ClassTable or not hasattr(dict, name):
        raise Break(f"mappingproxy.{name}")
    keys = [*vars(table.owner)]
    if name in ("get", "__getitem__", "__contains__") and args:
        keys = [t.heap.key(args[0])]
    elif not t.heap.is_unchanged(table.owner):
        raise Break("the attributes of a class that it has changed")
    else:
        t.source.require_same(t.source.let(f"[*{t.source.constant(vars(table.owner))}]"), keys)
    items = {key: x for key in keys if (x := t.heap.item(table.owner, key)) is not MISSING}
    return t.call(getattr(dict, name), (items, *args))


# Making them


@rule(dict)
def _dict(t: Context, /, *args: Any, **named: Any) -> dict[Any, Any]:
    touched = t.touched
    _update(t, table := dict[Any, Any](), *args, **named)
    if args and type(args[0]) in (dict, list, tuple):
        t.touched = touched  # only the new dict has changed
    return table


@rule(tuple)
def _tuple(t: Context, items: Any = (), /) -> tuple[Any, ...]:
    return items if type(items) is tuple else tuple(items_of(t, items))


@rule(list)
def _list(t: Context, items: Any = (), /) -> list[Any]:
    return list(items_of(t, items))


@rule(set)
def _set(t: Context, items: Any = (), /) -> set[Any]:
    if type(items) in (set, frozenset):
        return set(t.data(items))
    if type(items) is not list:  # so that a break at one of them loses none
        return t.call(set, (_keys_of(t, items),))  # type: ignore[no-any-return]
    return set(map(t.heap.key, t.heap.view(items)))


@rule(frozenset)
def _frozen_set(t: Context, items: Any = (), /) -> frozenset[Any]:
    return frozenset(_set(t, items))


@rule(deque)
def _deque(t: Context, iterable: Any = (), maxlen: Any = None) -> Any:
    return natively(deque, list(items_of(t, iterable)), index(t, maxlen))


@rule(slice)
def _slice(t: Context, *parts: Any) -> Any:
    return natively(slice, *parts)


@rule(range)
def _range(t: Context, *bounds: Any) -> Any:
    if any(map(is_number, bounds)):  # a graph would need a trace for each count
        t.recorder.prefer_routine()
    return natively(range, *[index(t, bound) for bound in bounds])


@rule(tuple.__new__)
def _new_tuple(t: Context, kind: Any, items: Any = (), /) -> Any:
    return natively(tuple.__new__, kind, list(items_of(t, items)))


@rule(list.__init__)
def _start_list(t: Context, items: Any, source: Any = (), /) -> None:
    t.call(list.__setitem__, (items, slice(None), source))


# Sorting


@rule(sorted)
def _sorted(t: Context, iterable: Any, /, *, key: Any = None, reverse: Any = False) -> list[Any]:
    items = list(items_of(t, iterable))
    ranks = items if key is None else [t.call(key, (item,)) for item in items]
    try:
        ranks = t.data(ranks)
    except Break:  # sorting only asks whether one is less than another
        compare = cmp_to_key(lambda a, b: -t.call(bool, (t.call(operator.lt, (a, b)),)))
        ranks = [*map(compare, ranks)]
    order = natively(sorted, range(len(items)), key=ranks.__getitem__, reverse=t.concrete(reverse))
    return [items[at] for at in order]


@rule(list.sort)
def _sort(t: Context, items: Any, /, *, key: Any = None, reverse: Any = False) -> None:
    _start_list(t, items, _sorted(t, items, key=key, reverse=reverse))
