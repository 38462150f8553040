"""All that a path through a loop or a branch can change, so that paths can part and meet again.

That is a frame's variables, the contents of the objects that the trace has made, and the fields of
outside objects that it has written.
"""

from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any, NamedTuple

from llgrad.frontend.graph.numbers import is_number
from llgrad.frontend.graph.recorder import Recorder
from llgrad.frontend.interpreter.frames import NULL, Frame, Unread
from llgrad.frontend.interpreter.machine import Generator
from llgrad.frontend.interpreter.primitives import MISSING, load_cell
from llgrad.frontend.loops.core.context import LoopContext
from llgrad.frontend.loops.core.values import Limit, Text, Value, codes_of
from llgrad.frontend.tracer.heap import Heap, container_base, slot_value
from llgrad.frontend.tracer.iterators import Cursor
from llgrad.frontend.tracer.kinds import SIMPLE, is_atom
from llgrad.frontend.tracer.reader import ReadPath
from llgrad.frontend.tracer.rebuild import slots_of
from llgrad.lower.control.facts import Facts

SLOT, STACK, FIELD, OBJECT = range(4)  # the first part of a value's key


class State(NamedTuple):
    values: dict[Any, Any]
    # By id: each object, and what about it must be the same where paths meet.
    shapes: dict[int, tuple[Any, Any]]
    facts: Facts


class LoopHeap(Heap):
    """Remembers what each field held before a path first wrote to it."""

    def __init__(self, recorder: Recorder, t: LoopContext) -> None:
        super().__init__(recorder)
        self._t = t
        self.written: dict[Hashable, tuple[Any, ...]] = {}  # the holder, method, key, names, value

    def varies(self, key: Hashable, value: Any) -> bool:
        varies, lessons = super().varies(key, value), self._t.lessons
        if type(value) in (int, str, bytes):
            varies &= not lessons.is_exact
            lessons.has_sizes |= varies
        return varies

    def read(self, expression: str, value: Any, key: Hashable, varies: bool = False) -> Any:
        """Read an outside value. A string that is looped over becomes an array once it changes."""
        if type(value) in (str, bytes):
            self._t.text_keys[id(value)] = key
            self._options.seen.setdefault(key, value)
            if (key, Text) in self._options.seen and self.varies(key, value):
                name = self.fetch(expression, value)
                self.source.require_is(f"type({name})", type(value))
                codes = super().read(self.source.call(codes_of, name), codes_of(value), (key, Text))
                text = Text(self._t.array(codes), type(value))
                return self.add_twin(ReadPath(name, key, value), text)
        return super().read(expression, value, key, varies)

    def write(self, holder: Any, method: Any, key: Any, value: Any, *named: Any) -> None:
        if (place := (FIELD, id(holder), key)) not in self.written:
            if (first := self._present(holder, key) if self._t.regions else None) is MISSING:
                raise Limit("a loop or a branch gives an object a new attribute or key")
            self.written[place] = holder, method, key, named, first
        super().write(holder, method, key, value, *named)

    def begin_field(self, holder: Any, key: Any, value: Any) -> None:
        """Track a field of the tracer's own. `key` is the function that sets it."""
        self._fields[id(holder)][key] = value
        self.written[FIELD, id(holder), key] = holder, key, key, (), value

    def _read_front(self, path: ReadPath) -> Any:
        return self.add_twin(path, self._t.fronts.read(path))

    def _present(self, holder: Any, key: Any) -> Any:
        if isinstance(holder, dict | type):
            return self.item(holder, key)
        return self.view(holder)[key] if container_base(type(holder)) else self.slot(holder, key)

    def current(self, place: Hashable) -> Any:
        holder, _, key, *_ = self.written[place]
        return self._fields[id(holder)][key]

    def put(self, place: Hashable, value: Any) -> None:
        holder, method, key, named, _ = self.written[place]
        if value is not self.current(place):
            super().write(holder, method, key, value, *named)

    def change(self, container: Any, method: Any, args: list[Any], is_blind: bool) -> Any:
        self._require_certain(container)
        return super().change(container, method, args, is_blind)

    def extend_unseen(self, items: Any, more: Any) -> None:
        """Add to a list that the trace doesn't read."""
        if self._fields.get(id(items)) or id(items) in self._shadows:
            raise Limit("a loop or a branch adds to a list from outside, which it also reads")
        self._add(type(items).extend, items, more)

    def remove(self, holder: Any, method: Any, key: Any, *named: Any) -> None:
        self._require_certain(holder)
        super().remove(holder, method, key, *named)

    def _require_certain(self, holder: Any) -> None:
        if self._t.regions:
            raise Limit(f"it changes a {type(holder).__name__} in a loop or a branch")
        for place in [place for place, entry in self.written.items() if entry[0] is holder]:
            del self.written[place]


class States:
    def __init__(self, t: LoopContext, heap: LoopHeap) -> None:
        self._t, self._heap = t, heap
        self._objects: dict[int, Any] = {}  # each that this path has seen, and that can change
        self.roots: list[Any] = []  # further objects that it can reach

    def capture(self, frame: Frame, at: int, stack: list[Any]) -> State:
        """The state in which a frame would go on from an instruction."""
        self._t.settle_arrays()
        live = [k for k in range(len(frame.slots)) if frame.code.is_live(k, at)]
        values: dict[Hashable, Any] = {(SLOT, k): frame.slots[k] for k in live}
        values |= {(STACK, k): value for k, value in enumerate(stack)}
        values |= {place: self._heap.current(place) for place in self._heap.written}
        callers = [x for other in self._t.machine.frames[:-1] for x in (*other.slots, *other.stack)]
        logged = [value for entry in self._heap.log for value in entry[2:]]
        shapes = self._search([*values.values(), *callers, *logged, *self.roots])
        for key, value in self._objects.items():
            shape, contents = _contents(value)
            shapes[key] = value, shape
            values |= {(OBJECT, key, k): item for k, item in enumerate(contents)}
        return State(values, shapes, self._t.builder.facts)

    @contextmanager
    def forgetting(self) -> Iterator[None]:
        """A block whose new objects are then tracked only if a later state reaches them."""
        before = dict(self._objects)
        try:
            yield
        finally:
            self._objects = before

    def _search(self, pending: list[Any]) -> dict[int, Any]:
        """Note the objects that some values lead to. Gives how far each iterator has come."""
        seen, positions = set[int](), {}
        for value in pending:
            kind = type(value)
            if kind in SIMPLE or kind is Unread or id(value) in seen or isinstance(value, Value):
                continue
            seen.add(id(value))
            if is_number(value) or self._heap.is_outside(value):
                continue
            if kind is Generator and value.needs_closing:
                raise Limit("a loop or a branch may drop a generator that cleans up")
            if isinstance(value, Cursor | Generator):
                positions[id(value)] = value, _position(value)
            elif isinstance(value, list | dict | set | deque | CellType) or slots_of(kind):
                self._objects[id(value)] = value
            pending += _referents(value)
        return positions

    def has(self, state: State, key: Any) -> bool:
        return key in state.values or key in self._heap.written

    def value(self, state: State, key: Any) -> Any:
        """A key's value in a state. A field that the state lacks still has its original value."""
        return state.values[key] if key in state.values else self._heap.written[key][-1]

    def restore(self, state: State, frame: Frame) -> None:
        self._t.forget_pending()
        values = state.values
        for k, value in enumerate(frame.slots):
            frame.slots[k] = values.get((SLOT, k), value if type(value) is Unread else NULL)
        frame.stack[:] = [value for key, value in values.items() if key[0] == STACK]
        for place in self._heap.written:
            self._heap.put(place, self.value(state, place))
        self._objects = {}
        for key, (value, shape) in state.shapes.items():
            if not isinstance(value, Cursor | Generator):
                count, self._objects[key] = len(shape) if type(shape) is tuple else shape, value
                _fill(value, shape, [values[OBJECT, key, k] for k in range(count)])
            elif _position(value) != shape:
                raise Limit("it takes items from an iterator in a loop or a branch")
        if any(isinstance(entry[0], type) for entry in self._heap.written.values()):
            self._heap.members.clear()
        self._t.builder.facts = state.facts


def difference(first: State, second: State) -> Any:
    """An object whose structure differs between two states, or else MISSING."""
    shared = [(x, second.shapes[key]) for key, x in first.shapes.items() if key in second.shapes]
    return next((a[0] for a, b in shared if a[1] != b[1]), MISSING)


def _position(iterator: Any) -> Any:
    if isinstance(iterator, Generator):
        return iterator.resumed
    return iterator._count, iterator._is_spent


def _contents(value: Any) -> tuple[Any, list[Any]]:
    """What must stay the same, as a count or as a tuple of keys, and the values that may differ."""
    if isinstance(value, dict):
        return tuple(dict.keys(value) if type(value) is dict else value), [*value.values()]
    if isinstance(value, set):
        return tuple(value), [None] * len(value)
    if isinstance(value, list | deque):
        return len(value), [*value]
    found = [load_cell(value)] if type(value) is CellType else []
    found = found or [slot_value(slot, value) for slot in slots_of(type(value))]
    return len(found), [NULL if item is MISSING else item for item in found]


def _fill(value: Any, shape: Any, items: list[Any]) -> None:
    now, present = _contents(value)
    if now == shape and all(a is b for a, b in zip(present, items)):
        return
    if base := container_base(type(value)):
        base.clear(value)
        if issubclass(base, dict):
            for key, item in zip(shape, items):
                base.__setitem__(value, key, item)
        else:
            (base.update if base is set else base.extend)(value, shape if base is set else items)
        return
    slots = [vars(CellType)["cell_contents"]] if type(value) is CellType else slots_of(type(value))
    for slot, old, item in zip(slots, present, items):
        if item is not old:
            slot.__delete__(value) if item is NULL else slot.__set__(value, item)


def _referents(value: Any) -> Iterable[Any]:
    kind, found = type(value), list[Any]()
    if isinstance(value, list | dict | deque | CellType) or slots_of(kind):
        found += _contents(value)[1]
    elif isinstance(value, tuple) and not is_atom(value):
        found += value
    elif kind is FunctionType:
        found += [*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__]
    elif kind is MethodType:
        found += value.__func__, value.__self__
    elif kind is partial:
        found += value.func, value.args, value.keywords
    elif kind is Generator:
        is_running = value.frame in value.machine.frames
        return [] if is_running else [*value.frame.slots, *value.frame.stack]
    if kind.__dictoffset__ and not isinstance(value, FunctionType | partial | Cursor):
        found.append(object.__getattribute__(value, "__dict__"))
    return found
