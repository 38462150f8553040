"""The tape: the values that the forward pass stores for the backward pass, and their layout.

A value is stored only if it can't be recomputed from counters, from outer bodies' values, or from
memory that hasn't changed. The values of one body and dtype share an array, with an axis for each
regular loop around it. Any other loop starts a growing list, with a row for each iteration.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

from llgrad.ir.dtype import INT64, POINTER, DType
from llgrad.ir.graph import substitute, toposort
from llgrad.ir.index import Index, as_index, as_value, product
from llgrad.ir.ops import Shape, Size
from llgrad.ir.uop import TRUE, UOp, both, const
from llgrad.lower.control import routine as ir
from llgrad.lower.control.builder import MAX_EXTENT
from llgrad.lower.control.memory import Block, Element, Layout, row_major
from llgrad.transforms.loops.cut import least_cut
from llgrad.transforms.loops.region import pointer_of, zeroed
from llgrad.transforms.loops.scopes import AT_START, NoteUpdate, Scope, temporaries


@dataclass(eq=False)
class Table:
    """The stored values of one dtype, for each iteration of a scope and of some loops within it."""

    scope: Scope
    inner: tuple[Scope, ...]
    dtype: DType
    width: int = 0
    memory: Block = field(init=False)  # or the header of a list

    @property
    def rows(self) -> Scope | None:
        """The innermost loop with an unknown trip count, which adds a row in each iteration."""
        return next((x for x in self.scope.around()[:-1] if not x.is_regular), None)

    @property
    def axes(self) -> list[Scope]:
        around = self.scope.around()
        return [*around[: around.index(self.rows or around[-1])][::-1], *self.inner]

    def arranged(self, along_axes: list[Size], along_width: Size) -> Shape:
        """Order a table's axes. An innermost loop's goes last, so that it can use vectors."""
        at = len(along_axes) - bool(along_axes and not self.axes[-1].children)
        return (*along_axes[:at], along_width, *along_axes[at:])

    @property
    def shape(self) -> Shape:
        """The shape of one row."""
        return self.arranged([x.count for x in self.axes], self.width)


class Slot(NamedTuple):
    table: Table
    number: int


class Tape:
    def __init__(self, root: Scope) -> None:
        self._root, self._region, self._builder = root, root.region, root.region.builder
        self._wanted: dict[Scope, dict[UOp, None]] = defaultdict(dict)
        self._tables: dict[tuple[Scope, tuple[Scope, ...], DType], Table] = {}
        self._updates: dict[tuple[Scope, int], list[tuple[Slot, UOp, UOp]]] = defaultdict(list)
        self._copies: dict[Scope, list[tuple[Scope, ir.Load]]] = defaultdict(list)
        self._first_rows: dict[Scope, UOp] = {}  # a note, for a loop whose rows follow others
        self._cursors: dict[Scope, Element] = {}
        self._data: dict[Table, Block] = {}  # each table's memory during the forward pass
        self.load_again, self._copier = cache(self._load_again), cache(self._outermost_copier)
        self.slots: dict[tuple[Scope, UOp], Slot] = {}
        self.reloaded: list[Block] = []  # read again by the backward pass, so they must not change

    # What to store

    def want(self, scope: Scope, value: UOp) -> None:
        self._wanted[scope][value] = None

    def choose(self) -> None:
        for scope in self._root.nested():
            self._choose_in(scope)
            is_repeated = scope.parent is not None and scope.parent is not self._root
            if is_repeated and any(x.rows is scope for x in self._tables.values()):
                assert scope.parent is not None and scope.loop is not None
                self._first_rows[scope] = note = self._builder.inserted(
                    scope.loop.number - 1, INT64
                )
                scope.parent.notes[note] = []
                self.want(scope.parent, note)

    def _choose_in(self, scope: Scope) -> None:
        def sources(node: UOp) -> Iterable[UOp]:
            if scope.latest(node) is None or self._copier(scope, node):
                return ()
            load = self.load_again(scope, node)
            return node.src if load is None else needs_of(load)

        def is_lost(node: UOp) -> bool:
            is_own = node in scope.places and node is not scope.counter
            is_known = scope is self._root and is_own and scope.is_reached(scope.places[node])
            return is_own and not (is_known or sources(node) or self._copier(scope, node))

        wanted = list(self._wanted[scope])
        may_store = lambda x: not isinstance(x, Index) and x.dtype != POINTER
        stored = set(least_cut(wanted, sources, is_lost, may_store))
        for node in toposort(*wanted, sources=lambda x: () if x in stored else sources(x)):
            if (place := scope.latest(node)) is None:
                if scope.parent is not None:
                    self.want(scope.parent, node)
            elif node in stored or node in scope.notes:
                self.slots[scope, node] = slot = self._slot(scope, (), node.dtype)
                for at in scope.notes.get(node, [NoteUpdate(scope, place + 1, node)]):
                    self._updates[at.scope, at.place].append((slot, node, at.value))
            elif copier := self._copier(scope, node):
                self._copy(scope, scope.body[place], copier)  # type: ignore[arg-type]
            elif load := self.load_again(scope, node):
                self.reloaded.append(load.element.layout.block)

    def _slot(self, scope: Scope, inner: tuple[Scope, ...], dtype: DType) -> Slot:
        table = self._tables.setdefault((scope, inner, dtype), Table(scope, inner, dtype))
        table.width += 1
        return Slot(table, table.width - 1)

    def _load(self, scope: Scope, node: UOp) -> ir.Load | None:
        place = scope.places.get(node, AT_START)
        return x if place != AT_START and type(x := scope.body[place]) is ir.Load else None

    def _load_again(self, scope: Scope, node: UOp) -> ir.Load | None:
        """The statement that loads a value, if it would give the same at the end of the region."""
        root, load = self._root, self._load(scope, node)
        if load is None or (scope is root and root.is_reached(root.places[node])):
            return None
        pointer, region = pointer_of(load), self._region
        is_known = pointer in root.places and root.is_reached(root.places[pointer])
        if scope.owner(pointer) not in (None, root) or not (is_known or region.is_outer(pointer)):
            return None
        first = root.places[node] if scope is root else scope.around()[-2].place
        later = [x for x in root.body[first:] if isinstance(x, ir.Store)]
        changes = any(region.may_overlap(pointer, pointer_of(x)) for x in later)
        changes |= any(x.place >= first and x.may_write(pointer) for x in root.children.values())
        return None if changes or region.blocks[pointer].sources else load

    def _outermost_copier(self, scope: Scope, node: UOp) -> Scope | None:
        """The outermost loop over which a load repeats its elements, or None.

        Each such element is then stored only once.
        """
        load, best, is_repeated = self._load(scope, node), None, False
        if load is None or load.mask is not TRUE or self.load_again(scope, node):
            return None
        used, place = temporaries(*needs_of(load), pointer_of(load)), scope.places[node]
        for outer in scope.around():
            is_affine = all(x is outer.counter or x not in outer.places for x in used)
            is_plain = outer.is_regular and outer.is_reached(place) and is_affine
            if not is_plain or outer.may_write(pointer_of(load)):
                break
            is_repeated |= outer.counter not in used
            best, place = outer if is_repeated else None, outer.place
        return best

    def _copy(self, scope: Scope, load: ir.Load, outermost: Scope) -> None:
        assert outermost.parent is not None
        used, nest = temporaries(*needs_of(load)), _between(scope, outermost)
        inner = tuple([x for x in nest if x.counter in used])
        self.slots[scope, load.value] = self._slot(outermost.parent, inner, load.value.dtype)
        self._copies[outermost].append((scope, load))

    # Where it is

    def element(self, slot: Slot, data: Block, value: Callable[[Size], Size]) -> Element:
        """The element of `data`, its table's memory, that holds a slot in the current iteration.

        `value` gives the current value of a counter or a note.
        """
        table, row = slot.table, value(self._row(slot.table.rows))
        layout = Layout(data, table.dtype, 0, row_major((1, *table.shape)))
        counters = [value(x.loop.counter) for x in table.axes if x.loop]
        return Element(layout, (row, *table.arranged(counters, slot.number)))

    def _row(self, scope: Scope | None) -> Size:
        if scope is None or scope.loop is None:
            return 0
        return self._first_row(scope) + scope.loop.counter

    def _first_row(self, scope: Scope) -> Size:
        note = self._first_rows.get(scope)
        return 0 if note is None else self._builder.atom(note, 0, MAX_EXTENT)

    def open(self) -> dict[Table, Block]:
        """Emit the statements that find each table's memory after the forward pass."""
        builder = self._builder
        return {x: self._memory(x, builder.body, builder.temporary(POINTER)) for x in self.tables}

    def _memory(self, table: Table, out: list[ir.Statement], pointer: UOp) -> Block:
        """A table's memory. For a list, that takes a statement which sets `pointer`."""
        if table.rows is None:
            return table.memory
        out.append(_access(ir.Load, pointer, Element(Layout(table.memory, POINTER, 0, (1,)), (0,))))
        return self._builder.block(pointer, table.memory)

    @property
    def tables(self) -> list[Table]:
        return list(self._tables.values())

    # The forward pass

    def emit(self) -> None:
        """Emit the region's statements, with those that fill the tape."""
        builder, pointer = self._builder, self._region.early_pointer
        for table in self.tables:
            nbytes = builder.count(table.shape, ir.OUT_OF_MEMORY) * table.dtype.itemsize
            table.memory = zeroed(builder, pointer(), None if table.rows else nbytes)
            self._data[table] = table.memory
        for scope in self._first_rows:
            cursor = zeroed(builder, pointer(), INT64.itemsize, [const(0, INT64)])
            self._cursors[scope] = Element(Layout(cursor, INT64, 0, (1,)), (0,))
        for statement in self._body(self._root, self._region.number):
            builder.emit(statement)

    def _body(self, scope: Scope, number: int) -> list[ir.Statement]:
        out = list[ir.Statement]()
        if scope.loop and (scope.loop.stop is None or scope.exits):
            self._reserve(scope, scope.loop.counter + 1, out, number)
        for place, x in enumerate([*scope.body, None]):
            for slot, note, value in self._updates.get((scope, place), ()):
                element = self._forward(slot)
                if value is not note and note in temporaries(value):
                    out.append(_access(ir.Load, old := self._inserted(number, note), element))
                    value = substitute(value, {note: old})
                out.append(_access(ir.Store, value, element))
            if isinstance(x, ir.Loop):
                self._loop(scope.children[x], x, out)
            elif x is not None:
                out.append(x)
        return out

    def _loop(self, scope: Scope, loop: ir.Loop, out: list[ir.Statement]) -> None:
        if (note := self._first_rows.get(scope)) is not None:
            assert scope.parent is not None
            out.append(_access(ir.Load, note, self._cursors[scope]))
            out.append(_access(ir.Store, note, self._forward(self.slots[scope.parent, note])))
        if loop.stop is not None and not scope.exits:
            self._reserve(scope, scope.count, out, loop.number - 1)
        body = self._body(scope, loop.number)
        stored = temporaries(*[x.value for x in ir.walk(body) if isinstance(x, ir.Store)])
        is_ordered = not set(loop.carries).isdisjoint(stored)  # as a product's partial results are
        folds = () if is_ordered else loop.folds
        out.append(replace(loop, body=body, folds=folds))
        for inner, load in self._copies[scope]:
            out += self._copied(inner, load, scope)

    def _reserve(self, scope: Scope, turns: Size, out: list[ir.Statement], number: int) -> None:
        end = self._first_row(scope) + turns
        if scope in self._cursors:
            out.append(_access(ir.Store, as_value(end), self._cursors[scope]))
        for table in [x for x in self.tables if x.rows is scope]:
            out.append(ir.Reserve(table.memory, end * product(table.shape) * table.dtype.itemsize))
            self._data[table] = self._memory(table, out, self._builder.inserted(number, POINTER))

    def _copied(self, scope: Scope, load: ir.Load, outermost: Scope) -> list[ir.Statement]:
        """A nest that copies a load's elements to the tape, with only the loops that move it."""
        slot, has_run = self.slots[scope, load.value], TRUE
        for x in [x for x in _between(scope, outermost) if x not in slot.table.inner]:
            has_run = both(has_run, x.has_run)
        value = self._inserted(load.value.arg.number, load.value)
        body: list[ir.Statement] = [replace(load, value=value, mask=has_run, facts=())]
        body.append(_access(ir.Store, value, self._forward(slot)))
        for loop in [x.loop for x in reversed(slot.table.inner) if x.loop]:
            body = [ir.Loop(loop.counter, loop.stop, [], [], body=body)]
        return body

    def _forward(self, slot: Slot) -> Element:
        return self.element(slot, self._data[slot.table], lambda size: size)

    def _inserted(self, number: int, like: UOp) -> UOp:
        return self._builder.inserted(number, like.dtype)


def needs_of(load: ir.Load) -> list[UOp]:
    """The values that determine which element a statement loads."""
    layout = load.element.layout
    sizes = [*load.element.subscripts, layout.offset, *layout.strides]
    return [load.mask, *[size for size in sizes if not isinstance(size, int)]]


def _between(scope: Scope, outermost: Scope) -> list[Scope]:
    around = scope.around()
    return around[: around.index(outermost) + 1][::-1]


def _access(kind: type[ir.Access], value: UOp, element: Element) -> ir.Access:
    return kind(value, element, as_index(element.position), ())
