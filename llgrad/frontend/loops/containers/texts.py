"""Strings and bytes in a loop. One that changes between calls is read as an array of its codes."""

import operator
from functools import partial
from types import MethodType
from typing import Any

from llgrad.frontend.loops.core.context import DECLINED, LoopContext, loop_rule, primitive
from llgrad.frontend.loops.core.forms import for_each_option
from llgrad.frontend.loops.core.iteration import FEW_TURNS, Indexed
from llgrad.frontend.loops.core.scalars import COMPARISONS, as_index, is_dynamic
from llgrad.frontend.loops.core.stand_ins import require, stands_in
from llgrad.frontend.loops.core.values import Character, Limit, Mixed, NdArray, Text, codes_of
from llgrad.frontend.stops import GiveUp
from llgrad.lower.control.facts import usual

MAX_SEARCHED = 1024  # characters. Beyond that, Python's search gains more than its loop loses
_ASCII = [chr(code) for code in range(128)]
# What each method of a character gives, by its code.
_METHODS = {
    name: tuple([getattr(c, name)() for c in _ASCII])
    for name in ("isalnum", "isalpha", "isdigit", "islower", "isspace", "isupper")
}
_METHODS |= {name: tuple([ord(getattr(c, name)()) for c in _ASCII]) for name in ("lower", "upper")}


def _is_text(t: LoopContext, value: Any) -> bool:
    """Whether a value is text. An outside string is noted, to become a `Text` once it changes."""
    if type(value) in (str, bytes) and id(value) in t.text_keys:
        t.recorder.options.seen[t.text_keys[id(value)], Text] = True
    return type(value) in (Text, str, bytes)


def _codes(t: LoopContext, text: Any) -> NdArray:
    return text.codes if type(text) is Text else NdArray(t.inputs.table(codes_of(text)))


@loop_rule(chr)
def _character(t: LoopContext, code: Any, /) -> Any:
    if not is_dynamic(code):
        return DECLINED
    t.lessons.has_characters = True
    size = t.builder.within(as_index(t, code), 0, 0x10FFFF, "a character's code is out of range")
    return Character(t.integer(size))


@loop_rule(ord)
def _code(t: LoopContext, character: Any, /) -> Any:
    return character.code if type(character) is Character else DECLINED


@loop_rule(len)
def _length(t: LoopContext, text: Any, /) -> Any:
    if type(text) is Character:
        return 1
    return t.call(len, (text.codes,)) if type(text) is Text else DECLINED


@loop_rule(operator.getitem)
def _item(t: LoopContext, text: Any, key: Any, /) -> Any:
    parts = (key.start, key.stop, key.step) if type(key) is slice else (key,)
    if not _is_text(t, text) or not (type(text) is Text or any(map(is_dynamic, parts))):
        return DECLINED
    kind, key = t.type_of(text), key if type(key) is slice else t.integer(as_index(t, key))
    found = t.call(operator.getitem, (_codes(t, text), key))
    if type(key) is slice:
        return Text(found, kind, (text, key))
    return t.call(chr if kind is str else int, (found,))


def _iterate(function: Any, t: LoopContext, text: Any, /) -> Any:
    if not _is_text(t, text) or (type(text) is not Text and len(text) <= FEW_TURNS):
        return DECLINED
    count, kind = as_index(t, t.call(len, (text,))), type(function(t.type_of(text)()))

    def item(k: Any) -> Any:
        return t.call(operator.getitem, (text, t.integer(k if function is iter else count - 1 - k)))

    return Indexed(t, count, item, kind, (function, text))


for _function in (iter, reversed):
    loop_rule(_function)(partial(_iterate, _function))


# Comparisons


def _is_computed(*values: Any) -> bool:
    return any(type(x) in (Character, Text) for x in values)


def _compare(test: Any, t: LoopContext, a: Any, b: Any, /) -> Any:
    if not _is_computed(a, b):
        return DECLINED
    if Mixed in (type(a), type(b)):
        return for_each_option(t, partial(_compare, test, t), a, b)
    if all(type(x) is Character or (type(x) is str and len(x) == 1) for x in (a, b)):
        return t.call(test, [t.call(ord, (x,)) for x in (a, b)])
    kinds = {t.type_of(a), t.type_of(b)}
    if test in (operator.eq, operator.ne) and type(None) in kinds:
        return test is operator.ne
    if len(kinds) > 1:
        raise Limit("a comparison of a string with something else")
    return t.call(_compare_items, (test, *[(x,) if type(x) is Character else x for x in (a, b)]))


def _compare_items(test: Any, a: Any, b: Any) -> Any:
    for k in range(min(len(a), len(b))):
        if a[k] != b[k]:
            return test(a[k], b[k])
    return test(len(a), len(b))


for _name in COMPARISONS:
    loop_rule(getattr(operator, _name))(partial(_compare, getattr(operator, _name)))


# Searches and methods


def _is_search(t: LoopContext, text: Any, part: Any, /) -> bool:
    are_strings = type(text) in (Text, str) and type(part) in (Text, str, Character)
    if not (are_strings and _is_computed(text, part) and t.type_of(text) is t.type_of(part) is str):
        return False
    is_long = usual(as_index(t, t.call(len, (text,)))) > MAX_SEARCHED
    options = t.recorder.options
    if is_long and t.open_loops and not (options.is_strict or options.needs_graph):
        raise GiveUp("Python searches a long string faster")
    return True


@stands_in(_is_search, str.find)
def _find(text: Any, part: Any) -> int:
    for start in range(len(text) - len(part) + 1):
        if (text[start] if _is_character(part) else text[start : start + len(part)]) == part:
            return start
    return -1


_is_character = primitive(lambda t, value: type(value) is Character)
stands_in(_is_search, operator.contains)(lambda text, part: _find(text, part) >= 0)


@stands_in(_is_search, str.index)
def _index(text: Any, part: Any) -> int:
    require((place := _find(text, part)) >= 0)
    return int(place)


def _look_up(table: tuple[Any, ...], character: str) -> Any:
    found = table[ord(character)]  # past ASCII the index fails, so Python gives the answer
    return chr(found) if type(table[0]) is int else found


for _name, _table in _METHODS.items():
    _is_computed_character = lambda t, character, /: type(character) is Character
    stands_in(_is_computed_character, getattr(str, _name))(partial(_look_up, _table))


@loop_rule(getattr)
def _method(t: LoopContext, text: Any, name: Any, /, *default: Any) -> Any:
    if not _is_computed(text):
        return DECLINED
    if text.kind is not str or name not in ("find", "index", *_METHODS):
        raise Limit(f"{text.kind.__name__}.{name} of a value that a loop computes")
    return MethodType(getattr(str, name), text)
