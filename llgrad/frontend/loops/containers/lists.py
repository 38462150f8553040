"""Lists and deques whose lengths or subscripts depend on data.

One starts as a real list. Once that proves too little, the trace starts again, and makes it in
memory: a header, and a row of words for each item. Its items must all have one structure.
"""

import operator
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from types import MethodType
from typing import Any

import numpy as np

from llgrad.frontend.loops.core import forms
from llgrad.frontend.loops.core.context import (
    DECLINED,
    DeadEnd,
    Listed,
    LoopContext,
    loop_rule,
    primitive,
)
from llgrad.frontend.loops.core.forms import Form, Structure
from llgrad.frontend.loops.core.front_values import FrontArray
from llgrad.frontend.loops.core.iteration import Indexed
from llgrad.frontend.loops.core.scalars import as_index, is_dynamic
from llgrad.frontend.loops.core.values import (
    ItemType,
    Limit,
    List,
    Maybe,
    NdArray,
    Row,
    is_ndarray,
    is_real,
    options_of,
)
from llgrad.frontend.loops.numpy.indexing import position, row_of, sliced
from llgrad.frontend.stops import Restart
from llgrad.frontend.tracer.iterators import items_of
from llgrad.ir.dtype import INT64, POINTER, DType
from llgrad.ir.index import product
from llgrad.ir.ops import Size
from llgrad.ir.uop import FALSE, UOp
from llgrad.lower.control.builder import MAX_EXTENT
from llgrad.lower.control.facts import with_fact
from llgrad.lower.control.memory import Block, Element, Layout, View, row_major, whole
from llgrad.lower.control.routine import Allocate, Reserve

DATA, ROOM, END, START = range(4)  # words of the header. The rows from START to END are in use
WORD = 8
MAX_WRITTEN_OUT = 256  # items of a new list that aren't all the same
MAX_ROWS = 1 << 14  # lists that a loop makes for another. Each takes microseconds, and stays
_MANY_ROWS = "a list holds very many lists"


def note_new(t: LoopContext, items: Any) -> Any:
    """A list or a deque that has just been made, or its proxy if it needs one."""
    if getattr(items, "maxlen", None) is not None:
        return items
    if t.site not in t.lessons.lists:
        t.list_sites[id(items)] = t.site, items
        return items
    made = empty(t, t.site, type(items))
    if len(items) > 1 and all(x is items[0] for x in items):
        repeat(t, made, items[0], len(items))
    elif len(items) > MAX_WRITTEN_OUT:
        raise Limit("it changes a long list in a loop")
    else:
        _extend(t, made, items)
    return made


def empty(t: LoopContext, site: Hashable, kind: type, pointer: UOp | None = None) -> List:
    header = t.builder.block(pointer or t.builder.temporary(POINTER))
    t.builder.emit(Allocate(header, None))
    made = List(header, t.lessons.lists.setdefault(site, ItemType()).shared, kind)
    if made.type.is_nested:
        made.header = _lasting_header(t, made)
    _set(t, made, START, 0)
    _set(t, made, END, 0)
    return made


def _lasting_header(t: LoopContext, items: List) -> Block:
    """A header for a list inside a list, in new memory, so that the next turn doesn't reuse it."""
    builder, null = t.builder, t.inputs.null()
    counts = [loop.stop for loop in builder.open_loops]
    if counts[1:] or None in counts or builder.needs_gradient or not t.launches:
        raise Limit("a list holds lists, and is no simple table")
    for count in counts:
        if (fits := builder.at_most(count or 0, MAX_ROWS)) is FALSE:
            raise Limit(_MANY_ROWS)
        builder.check(fits, _MANY_ROWS)

    def forget_memory(items: List) -> None:
        builder.store(header_word(items, DATA, POINTER), null)
        _set(t, items, ROOM, 0)

    forget_memory(items)
    builder.emit(Reserve(items.header, 4 * WORD))
    header = _nested_header(t, builder.load(header_word(items, DATA, POINTER)))
    forget_memory(replace(items, header=header))
    t.is_doubtful = True
    return header


def _nested_header(t: LoopContext, pointer: UOp) -> Block:
    if t.header_memory is None:
        t.header_memory = t.builder.block(t.inputs.null())
    return t.builder.block(pointer, t.header_memory)


# Memory


def header_word(items: List, number: int, dtype: DType = INT64) -> Element:
    return Element(Layout(items.header, dtype, 0, (1,)), (number,))


def header_size(t: LoopContext, items: List, number: int) -> Size:
    if number == START and not items.type.is_queue:
        return 0
    return t.builder.atom(t.builder.load(header_word(items, number)), 0, MAX_EXTENT)


def _set(t: LoopContext, items: List, number: int, size: Size) -> None:
    t.touch()
    t.builder.store(header_word(items, number), t.builder.value(size))


def length(t: LoopContext, items: List) -> Size:
    count = header_size(t, items, END) - header_size(t, items, START)
    t.builder.facts = with_fact(t.builder.facts, count)
    return count


def _data(t: LoopContext, items: List) -> Block:
    if t.list_memory is None:
        t.list_memory = t.builder.block(t.inputs.null())
    block = t.builder.block(t.builder.load(header_word(items, DATA, POINTER)), t.list_memory)
    block.header = items.header
    return block


def fields_of(t: LoopContext, kind: ItemType) -> tuple[dict[Any, list[tuple[int, DType]]], int]:
    """The layout of an item: each leaf's words and their dtypes, and the number of words in all."""
    fields, words = {}, 0
    for path, part in kind.parts.items():
        if type(part) is Form:
            fields[path] = list(enumerate(forms.dtypes_of(t, part), words))
            words += len(fields[path])
        elif part.kind is list:
            fields[path], words = [(words, POINTER)], words + 1
        elif part.kind is np.ndarray:
            words += words % 2 * (part.details[0].itemsize > WORD)
            fields[path] = [(words, part.details[0])]
            words += -(-product(part.details[1]) * part.details[0].itemsize // WORD)
    is_wide = any(dtype.itemsize > WORD for found in fields.values() for _, dtype in found)
    return fields, max(words + words % 2 * is_wide, 1)  # which keeps a complex128 aligned


def rows_of(t: LoopContext, items: List, word: int, dtype: DType, shape: Any = ()) -> View:
    """One field of all of the items."""
    row = fields_of(t, items.type)[1] * WORD // dtype.itemsize
    offset = header_size(t, items, START) * row + word * WORD // dtype.itemsize
    layout = Layout(_data(t, items), dtype, offset, (row, *row_major(shape)))
    return whole(layout, (length(t, items), *shape))


# Items


def _leaves(t: LoopContext, value: Any, path: Any = ()) -> dict[Any, Any]:
    """As `forms.leaves_of`, but an array or a list is one leaf."""
    if type(value) is list:
        t.note_changing(value)
    if type(value) is List:
        return {path: value}
    if is_ndarray(value):
        return {path: t.array(value)}
    if type(value) is FrontArray:
        return {path: Structure(FrontArray, value.species), (*path, 0): t.array(value.array)}
    if type(value) not in (tuple, Row):
        return forms.leaves_of(t, value, path)
    leaves = {path: Structure(type(value), len(value))}
    for at, part in enumerate(value):
        leaves |= _leaves(t, part, (*path, at))
    return leaves


def _part(t: LoopContext, leaf: Any) -> Form | Structure:
    if type(leaf) is NdArray:
        shape = tuple([t.inputs.specialized(n) for n in leaf.shape])
        if None in shape or leaf.order:
            raise Limit("a list holds arrays of different shapes")
        return Structure(np.ndarray, (leaf.dtype, shape))
    if type(leaf) is List and not leaf.type.is_nested:
        leaf.type.is_nested = True
        raise Restart
    if type(leaf) is List:
        return Structure(list, (leaf.type, leaf.kind))
    if type(leaf) is Structure and leaf.kind in (list, Maybe):
        raise Limit("a list holds a named tuple with a list, or a part that may be None")
    return leaf if type(leaf) is Structure else forms.form_of(t, leaf).unbounded()


def _holds(outer: ItemType, kind: ItemType) -> bool:
    inner = [x.details[0] for x in outer.parts.values() if type(x) is Structure and x.kind is list]
    return outer is kind or any(_holds(x.shared, kind) for x in inner)


def _admit(t: LoopContext, kind: ItemType, leaves: dict[Any, Any]) -> None:
    if kind.parts and _has_rows(kind.parts) != _has_rows(leaves):
        _do_without_rows(kind)
    parts = {path: _part(t, leaf) for path, leaf in leaves.items()}
    for path, part in kind.parts.items():
        if type(part) is Structure and part.kind is list:  # whose type may have been merged since
            kind.parts[path] = Structure(list, (part.details[0].shared, part.details[1]))
    if any(type(leaf) is List and _holds(leaf.type, kind) for leaf in leaves.values()):
        raise Limit("a list holds lists of its own kind")
    forms.require_alike(kind.parts or parts, parts)
    has_grown = kind.is_read and not kind.parts
    for path, part in kind.parts.items():
        if type(part) is Form:
            parts[path] |= part  # type: ignore[operator]
            has_grown |= not forms.holds(t, part, parts[path])  # type: ignore[arg-type]
    kind.parts = parts
    if has_grown:
        raise Restart


def _write(t: LoopContext, items: List, at: Size, leaves: dict[Any, Any]) -> None:
    for path, fields in fields_of(t, items.type)[0].items():
        if type(leaf := leaves[path]) is NdArray:
            source = t.view(leaf)
            loop = max(t.open_loops, default=-1)
            t.listed.append(Listed(source.block, len(t.writes), loop, leaf.identity))
            view = row_of(rows_of(t, items, *fields[0], items.type.parts[path].details[1]), at)
            t.write(view, t.expander.read(source._replace(shape=view.shape)))
            continue
        if type(leaf) is List:
            t.builder.store(rows_of(t, items, *fields[0]).element([at]), leaf.header.pointer)
            continue
        registers, needs = forms.pack(t, items.type.parts[path], leaf)
        t.builder.check(needs, forms.MISFIT)
        for field, register in zip(fields, registers):
            t.builder.store(rows_of(t, items, *field).element([at]), register)


def _read(t: LoopContext, items: List, at: Size) -> Any:
    if not (leaves := dict(items.type.parts)):
        if not t.regions:
            raise Limit("it reads from a list before it shows what the items are")
        items.type.is_read = True
        t.builder.check(FALSE, "it reads from an empty list")
        raise DeadEnd("it reads from an empty list")
    if _has_rows(leaves):  # a row that is read may then be changed
        _do_without_rows(items.type)
    for path, fields in fields_of(t, items.type)[0].items():
        if type(part := leaves[path]) is Form:
            registers = [
                t.builder.load(rows_of(t, items, *field).element([at])) for field in fields
            ]
            leaves[path] = forms.unpack(t, part, registers)
        elif part.kind is list:
            header = _nested_header(t, t.builder.load(rows_of(t, items, *fields[0]).element([at])))
            leaves[path] = List(header, part.details[0].shared, part.details[1])
        else:
            view = row_of(rows_of(t, items, *fields[0], part.details[1]), at)
            leaves[path] = NdArray(t.expander.stored(t.expander.read(view)))
            t.listed.append(Listed(leaves[path].view.block, 0, MAX_EXTENT, None))
    return forms.from_leaves(t, leaves)


def _grow(t: LoopContext, items: List, leaves: dict[Any, Any], count: Size) -> Size:
    """Add rows for items like this one. Gives the place of the first."""
    _admit(t, items.type, leaves)
    t.settle_arrays(_data(t, items))
    first, end = length(t, items), header_size(t, items, END) + count
    t.builder.emit(Reserve(items.header, end * (WORD * fields_of(t, items.type)[1])))
    _set(t, items, END, end)
    return first


def _append(t: LoopContext, items: List, value: Any) -> None:
    leaves = _leaves(t, Row(value) if items.type.has_rows and _is_row(t, value) else value)
    _write(t, items, _grow(t, items, leaves, 1), leaves)


def _is_row(t: LoopContext, value: Any) -> bool:
    """Whether a value is a list of numbers that the previous instruction built, as `[i, j]` is."""
    if type(value) is not list or id(value) not in t.list_sites or not value:
        return False
    *callers, (code, at) = t.site  # type: ignore[misc]
    is_new = t.list_sites[id(value)][0] == (*callers, (code, at - 1))  # type: ignore[has-type]
    return is_new and all(is_real(x) for item in value for x in options_of(item))


def _do_without_rows(kind: ItemType) -> None:
    kind.has_rows, kind.parts = False, {}
    raise Restart


def _has_rows(parts: dict[Any, Any]) -> bool:
    return type(parts[()]) is Structure and parts[()].kind is Row


def _extend(t: LoopContext, items: List, values: Any) -> None:
    if type(values) is List or is_ndarray(values):
        t.call(_append_each, (items, values))
        return
    for value in list(items_of(t, values)):
        _append(t, items, value)


def _append_each(items: list[Any], values: Any) -> None:
    for k in range(len(values)):  # which ends even if they are one list
        items.append(values[k])


def repeat(t: LoopContext, items: List, value: Any, count: Size) -> None:
    leaves = _leaves(t, value)
    if any(type(leaf) is NdArray for leaf in leaves.values()):
        raise Limit("a list holds one array several times")
    count = t.builder.within(t.builder.greatest(count, 0), 0, MAX_EXTENT, "a list is too long")
    _grow(t, items, leaves, count)
    t.builder.loop(count, lambda k, _: _write(t, items, k, leaves))


def _pop(t: LoopContext, items: List, at: Any = -1) -> Any:
    if type(at) is not int or at not in (0, -1):
        raise Limit("it takes an item from the middle of a deque")
    if at == 0 and not items.type.is_queue:
        items.type.is_queue = True
        raise Restart
    value = _read(t, items, position(t, at, length(t, items)))
    word = START if at == 0 else END
    _set(t, items, word, header_size(t, items, word) + (1 if at == 0 else -1))
    return value


@primitive
def shift(t: LoopContext, items: List, first: Any, by: int) -> None:
    """Move the items from `first` on by one place, up or down. The one at that end is lost."""
    start, last = as_index(t, first), length(t, items) - 1
    kinds = {x.kind for x in items.type.parts.values() if type(x) is Structure}
    # With the header read only once, a loop over numbers becomes a block move.
    views = [rows_of(t, items, *x) for y in fields_of(t, items.type)[0].values() for x in y]

    def move(k: Size, _: Any) -> None:
        to = last - k if by > 0 else start + k
        if np.ndarray in kinds:
            return _write(t, items, to, _leaves(t, _read(t, items, to - by)))
        for view in views:
            t.builder.store(view.element([to]), t.builder.load(view.element([to - by])))

    t.settle_arrays(_data(t, items))
    t.touch()
    t.builder.loop(last - start, move)


def _clear(t: LoopContext, items: List) -> None:
    _set(t, items, START, 0)
    _set(t, items, END, 0)


def _method(name: str, implementation: Callable[..., Any], kinds: Any = (list, deque)) -> None:
    for kind in kinds:
        loop_rule(getattr(kind, name))(partial(_call_method, implementation))


def _call_method(implementation: Any, t: LoopContext, items: Any, *args: Any) -> Any:
    if type(items) is List:
        return implementation(t, items, *args)
    is_added = implementation in (_append, _extend) and type(items) in (list, deque)
    if is_added and t.heap.is_outside(items) and (t.regions or id(items) in t.additions):
        return implementation(t, _additions(t, items), *args)
    return DECLINED


_method("append", _append)
_method("extend", _extend)
_method("clear", _clear)
_method("pop", _pop)
_method("popleft", lambda t, items: _pop(t, items, 0), [deque])


def _additions(t: LoopContext, items: Any) -> List:
    """What the routine appends to an outside list."""
    if id(items) not in t.additions:
        is_whole = type(items) is list and not items and t.heap.is_unchanged(items)
        with t.builder.inside(t.prologue):  # so its number must come before those of all loops
            added = empty(t, t.heap.path(items).key, list, t.builder.inserted(0, POINTER))
        t.heap.extend_unseen(items, added)  # type: ignore[attr-defined]
        t.additions[id(items)] = added, is_whole
    return t.additions[id(items)][0]


def as_read(t: LoopContext, items: Any) -> Any:
    """The list to read for an outside one. If that was empty, it is the routine's additions."""
    if id(items) not in t.additions:
        return items
    added, is_whole = t.additions[id(items)]
    if not is_whole:
        raise Limit("a loop or a branch adds to a list from outside, which it also reads")
    t.source.refuse_if(t.heap.path(items).name)
    return added


@loop_rule(getattr)
def _attribute(t: LoopContext, items: Any, name: Any, /, *default: Any) -> Any:
    if type(items) is not List:
        return DECLINED
    if not callable(method := getattr(items.kind, name, None)):
        raise Limit(f"{items.kind.__name__}.{name}")
    return MethodType(method, items)


@loop_rule(len)
def _length(t: LoopContext, items: Any, /) -> Any:
    return t.integer(length(t, items)) if type(items) is List else DECLINED


def _truth(test: Any, t: LoopContext, items: Any, /) -> Any:
    return t.call(test, (_length(t, items),)) if type(items) is List else DECLINED


for _test in (bool, operator.truth, operator.not_):
    loop_rule(_test)(partial(_truth, _test))


def _taken(items: list[Any], start: int, step: int, count: int) -> list[Any]:
    return [items[start + k * step] for k in range(count)]


@loop_rule(operator.getitem)
def _get_item(t: LoopContext, items: Any, key: Any, /) -> Any:
    if type(items) is not List:
        return DECLINED
    if type(key) is slice and items.kind is list:
        start, step, count = sliced(t, key, length(t, items))
        return t.call(_taken, (items, *map(t.integer, (start, step, count))))
    return _read(t, items, position(t, as_index(t, key), length(t, items)))


@loop_rule(operator.setitem)
def _set_item(t: LoopContext, items: Any, key: Any, value: Any, /) -> Any:
    if type(items) in (list, deque) and is_dynamic(key):
        t.note_changing(items)
    if type(items) is not List:
        return DECLINED
    at, leaves = as_index(t, key), _leaves(t, value)
    _admit(t, items.type, leaves)
    t.settle_arrays(_data(t, items))
    t.touch()
    return _write(t, items, position(t, at, length(t, items)), leaves)


@loop_rule(operator.mul)
def _repeated(t: LoopContext, a: Any, b: Any, /) -> Any:
    items, count = (a, b) if type(a) is list else (b, a)
    if type(items) is not list or len(t.heap.view(items)) != 1 or is_ndarray(count):
        return DECLINED
    if not is_dynamic(count) and t.site not in t.lessons.lists:
        return DECLINED
    repeat(t, made := empty(t, t.site, list), t.heap.view(items)[0], as_index(t, count))
    return made


@loop_rule(reversed)
def _reversed(t: LoopContext, items: Any, /) -> Any:
    if type(items) is not List or items.kind is not list:
        return DECLINED
    count = length(t, items)
    item = lambda k: _read(t, items, position(t, count - 1 - k, length(t, items)))
    return Indexed(t, count, item, type(reversed([])), None)


@loop_rule(iter)
def _iterate(t: LoopContext, items: Any, /) -> Any:
    if type(items) is not List:
        return DECLINED
    if items.kind is deque:
        raise Limit("a loop over a deque")
    has_item = lambda k: t.builder.at_most(k + 1, length(t, items))
    return Indexed(t, None, partial(_read, t, items), type(iter([])), None, has_item)
