"""The real lists that a routine's lists become, once it has run."""

from typing import Any, NamedTuple

import numpy as np

from llgrad.frontend.loops.containers import lists
from llgrad.frontend.loops.containers.lists import DATA, END, START, WORD
from llgrad.frontend.loops.core import forms
from llgrad.frontend.loops.core.context import LoopContext
from llgrad.frontend.loops.core.forms import Mismatch, Structure
from llgrad.frontend.loops.core.front_values import FrontArray
from llgrad.frontend.loops.core.values import FRESH, ItemType, List, Row
from llgrad.ir.dtype import POINTER, UINT64, DType
from llgrad.ir.index import low
from llgrad.ir.ops import Size
from llgrad.ir.uop import UOp
from llgrad.lower.control.memory import Block, origins, row_major


def require_own_items(t: LoopContext, returned: list[Block]) -> None:
    """Refuse a routine that could notice that its lists hold copies of their arrays."""
    kept = {origin for block in returned for origin in origins(block)}
    gives_item = any(x.identity is None and x.block in kept for x in t.listed)
    for block, earlier_writes, loop, identity in t.listed:
        sources = {y for x in origins(block) for y in (x, *x.overlaps)}
        is_own = block.number > loop and not block.sources  # made in the turn that lists it
        for at, written in enumerate(t.writes):
            is_filling = written is block and at < earlier_writes and is_own
            if not is_filling and sources.intersection(origins(written)):
                raise Mismatch("it writes to an array that a list holds")
        is_new = is_own and type(identity) is int and identity == FRESH
        is_twice = sum(other.block is block for other in t.listed) > 1
        if identity is None:  # it was taken from a list
            is_named = t.keeps_listed_arrays and block in kept
        else:
            is_seen = t.keeps_listed_arrays or gives_item
            is_named = is_seen and (not is_new or is_twice or not sources.isdisjoint(kept))
        if is_named:
            raise Mismatch("it keeps a list that holds an array with another name")


def decoder(t: LoopContext, items: List) -> "tuple[Decoder, list[UOp | Size]]":
    """The function that builds the real list, and the outputs that it needs."""
    address = t.builder.load(lists.header_word(items, DATA, POINTER))
    ends = [lists.header_size(t, items, word) for word in (START, END)]
    return _decoder(t, items.type, items.kind), [items.header.pointer, address, *ends]


def _decoder(t: LoopContext, item_type: ItemType, kind: type) -> "Decoder":
    parts = dict(item_type.parts)
    for path, part in parts.items():
        t.keeps_listed_arrays |= type(part) is Structure and part.kind is np.ndarray
        if type(part) is Structure and part.kind is list:
            parts[path] = _decoder(t, part.details[0].shared, part.details[1])
    return Decoder(kind, parts, *lists.fields_of(t, item_type), list(t.lessons.tags))


class Decoder(NamedTuple):
    kind: type
    parts: dict[Any, Any]
    fields: dict[Any, list[tuple[int, DType]]]
    words: int  # in a row
    tags: list[Any]

    def __call__(self, results: Any, header: int, address: int, start: int, end: int) -> Any:
        if header not in results.made:
            rows = results.memory[address][start * self.words * WORD :] if end > start else None
            results.made[header] = self.kind(
                self._column(results, (), rows, end - start) if end > start else ()
            )
        return results.made[header]

    def _column(self, results: Any, path: Any, rows: Any, count: int) -> list[Any]:
        """One part of each item."""
        part = self.parts[path]
        if type(part) is Decoder:
            headers = self._field(rows, self.fields[path][0][0], UINT64, (count,)).tolist()
            words = [results.memory[x][: 4 * WORD].view(UINT64).tolist() for x in headers]
            return [part(results, x, y[DATA], y[START], y[END]) for x, y in zip(headers, words)]
        if type(part) is not Structure:
            fields = [self._field(rows, *x, (count,)) for x in self.fields[path]]
            kind = None if part.tags[1:] else self.tags[part.tags[0]]
            if fields and fields[0].dtype.type is kind:
                return list(fields[0])
            registers = [field.tolist() for field in fields]
            if kind in (int, float):
                return registers[0] if type(registers[0][0]) is kind else [*map(kind, registers[0])]
            codes = registers[0] if part.tags[1:] else part.tags * count
            pairs = zip(map(self.tags.__getitem__, codes), registers[-1] if registers else codes)
            return [tag[0] if type(tag) is tuple else tag(number) for tag, number in pairs]
        if part.kind is np.ndarray:
            (word, dtype), shape = self.fields[path][0], (count, *part.details[1])
            field = self._field(rows, word, dtype, shape)
            return [field[k, ...].copy() for k in range(count)]
        if part.kind is FrontArray:
            return list(map(part.details.copy_of, self._column(results, (*path, 0), rows, count)))
        if part.kind is str:
            return list(map(chr, self._column(results, (*path, 0), rows, count)))
        width = 2 if part.kind is complex else part.details
        columns = [self._column(results, (*path, k), rows, count) for k in range(width)]
        if part.kind is complex:
            return list(map(forms.complex_number, *columns))
        if part.kind is tuple and width:
            return list(zip(*columns))
        if part.kind is Row:
            return list(map(list, zip(*columns)))
        return [tuple.__new__(part.kind, x) for x in (zip(*columns) if width else [()] * count)]

    def _field(self, rows: Any, word: int, dtype: DType, shape: tuple[int, ...]) -> Any:
        strides = [self.words * WORD, *[dtype.itemsize * low(x) for x in row_major(shape[1:])]]
        return np.ndarray(shape, dtype, rows, word * WORD, strides)
