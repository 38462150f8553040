"""The contents of the objects outside a trace. Reads are guarded, and changes are logged."""

import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from enum import Enum
from types import (
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    WrapperDescriptorType,
)
from typing import Any

from llgrad.frontend.graph.numbers import FLOATS, is_number, plain
from llgrad.frontend.graph.recorder import Recorder
from llgrad.frontend.interpreter.primitives import MISSING
from llgrad.frontend.source import same
from llgrad.frontend.stops import Break
from llgrad.frontend.tracer.kinds import is_atom, is_fixed
from llgrad.frontend.tracer.reader import VARIES, Reader
from llgrad.tensor import Tensor
from llgrad.tensor.front import Front

CONTAINERS = (OrderedDict, dict, list, deque, set, frozenset)


def container_base(kind: type) -> Any:
    return next((base for base in CONTAINERS if issubclass(kind, base)), None)


class Heap(Reader):
    """The fields and items of outside objects, as the trace sees them after its own writes."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self.members: dict[Hashable, tuple[Any, type]] = {}  # the results of `attributes.lookup`
        self.log: list[list[Any]] = []  # a function, the object that it changes, more arguments
        # By place, the expression of each number that is read and replaced.
        self.counters: dict[int, str] = {}
        self.is_copied = False  # whether a deep copy depends on which objects are the same
        self.has_learned = False  # whether it changes a number that it guarded as a constant
        self._weak_keys: set[int] = set()
        self._fields: dict[int, dict[Any, Any]] = defaultdict(dict)  # read or written, by holder
        self._numbers: dict[tuple[int, Any], tuple[Any, str]] = {}  # as read, with the expression
        self._replaced: list[tuple[int, Any, Any]] = []  # holders, keys and first values
        self._shadows: dict[int, Any] = {}  # see `view`
        self.packed: set[int] = set()  # the lists that the guard copies to arrays
        # For each shadow, the class of an item that has `__del__`.
        self._finalized: dict[int, type | None] = {}
        self._writes: dict[int, list[list[Any]]] = defaultdict(list)
        self._latest: dict[int, dict[Any, list[Any]]] = defaultdict(dict)  # each field's write

    # Reading

    def _field(self, holder: Any, key: Any, expression: str, get: Callable[[], Any]) -> Any:
        """Read a field once, and guard it.

        In `expression`, `{}` stands for the holder's variable.
        """
        fields = self._fields[id(holder)]
        if key not in fields:
            path, value = self.path(holder), get()
            expression = expression.replace("{}", path.name)
            if value is MISSING:
                self.source.require_is(expression, MISSING)
            else:
                value = self.read(expression, value, self._key_of(holder, key))
                if type(value) in (int, *FLOATS) or is_number(value):
                    self._numbers[id(holder), key] = value, expression
            fields[key] = value
        return fields[key]

    def attribute(self, holder: Any, name: str) -> Any:
        """An attribute that C code keeps for an object, such as a function's `__code__`."""
        if (name,) in (fields := self._fields.get(id(holder), {})):
            return fields[name,]
        if not self.is_outside(holder):
            return getattr(holder, name)
        return self._field(holder, (name,), f"{{}}.{name}", lambda: getattr(holder, name))

    def require(self, holder: Any, name: str) -> None:
        """Guard that an outside object's attribute is the very object that it is now."""
        if (name,) not in (fields := self._fields[id(holder)]):
            fields[name,] = value = getattr(holder, name)
            self.source.require_is(f"{self.path(holder).name}.{name}", value)

    def slot(self, holder: Any, descriptor: Any) -> Any:
        """What a builtin descriptor gives, or MISSING."""
        if not self.is_outside(holder):
            return slot_value(descriptor, holder)
        if descriptor in (fields := self._fields[id(holder)]):
            return fields[descriptor]
        expression = self.source.call(slot_value, self.source.constant(descriptor), "{}")
        if (value := slot_value(descriptor, holder)) is not MISSING:
            expression = self.source.call(descriptor.__get__, "{}")
            is_ordinary = type(type(holder).__getattribute__) is WrapperDescriptorType
            if is_ordinary and descriptor.__name__ in ("__dict__", "cell_contents"):
                expression = f"{{}}.{descriptor.__name__}"  # which is faster
        return self._field(holder, descriptor, expression, lambda: value)

    def item(self, holder: Any, key: Any) -> Any:
        """A dict's value, or a class's own attribute, or MISSING."""
        if not self.is_outside(holder) or id(holder) in self._shadows:
            return dict.get(self.view(holder), key, MISSING)
        if key in (fields := self._fields[id(holder)]):
            return fields[key]
        source, name = self.source, self._spelled(key)
        table = vars(holder) if issubclass(type(holder), type) else holder
        place = "{}" if table is holder else source.constant(table)
        if type(table) not in (dict, MappingProxyType):
            expression = source.call(dict.get, place, name, source.constant(MISSING))
            return self._field(holder, key, expression, lambda: dict.get(table, key, MISSING))
        if (value := table.get(key, MISSING)) is MISSING:
            source.refuse_if(f"{name} in {place.replace('{}', self.path(holder).name)}")
            return fields.setdefault(key, MISSING)
        return self._field(holder, key, f"{place}[{name}]", lambda: value)

    def is_untouched(self, container: Any) -> bool:
        """Whether a container is outside, and has neither been written nor been read as a whole."""
        is_direct = id(container) not in self._shadows and self.is_unchanged(container)
        return is_direct and self.is_outside(container)

    def is_unchanged(self, container: Any) -> bool:
        return not self._writes.get(id(container))

    def element(self, sequence: Any, index: int) -> Any:
        """An item of an untouched list or deque. The index must be in range."""
        return self._field(sequence, index, f"{{}}[{index}]", lambda: sequence[index])

    def length(self, container: Any) -> Any:
        return self._field(container, len, "len({})", lambda: len(container))

    def view(self, container: Any) -> Any:
        """A container's contents as the trace sees them.

        A local container is returned as it is. An outside one gives its *shadow*: a copy, with
        every item guarded and the trace's writes applied.
        """
        if not self.is_outside(container):
            return container
        if id(container) not in self._shadows:
            path, base = self.path(container), container_base(type(container))
            items = self._read_items(path, self._iterated(path, base), [*base.__iter__(container)])
            if issubclass(base, dict):
                shadow = base([(key, self.item(container, key)) for key in self._keys(items)])
            elif base is deque:
                shadow = deque(items, plain(self.attribute(container, "maxlen")))
            else:
                shadow = items if base is list else base(self._keys(items))
            kinds = {*map(type, shadow.values() if issubclass(base, dict) else shadow)}
            self._finalized[id(container)] = next(filter(has_finalizer, kinds), None)
            for method, _, *args in self._writes[id(container)]:
                method(shadow, *args)
            self._shadows[id(container)] = shadow
        return self._shadows[id(container)]

    def _keys(self, keys: Iterable[Any]) -> list[Any]:
        return [self.key(key) for key in keys]

    def key(self, value: Any) -> Any:
        """A value that C code can hash and compare without running any of the user's code."""
        if is_number(value) or is_atom(value):
            return plain(value)
        kind = type(value)
        if issubclass(kind, tuple | frozenset) and kind.__eq__ in (tuple.__eq__, frozenset.__eq__):
            items = self._keys(value if issubclass(kind, tuple) else self.view(value))
            return tuple.__new__(kind, items) if issubclass(kind, tuple) else frozenset(items)
        is_tensor = issubclass(kind, Tensor) and kind.__hash__ is Tensor.__hash__  # by identity
        if not (
            is_fixed(value) or has_identity(kind) or (is_tensor and id(value) not in self.twins)
        ):
            raise Break(f"a {kind.__name__} as a key")
        if not self.is_outside(value):
            return value
        if is_fixed(value) or not kind.__weakrefoffset__:
            return self.fix(value)
        if id(value) not in self._weak_keys:  # a trace mustn't keep it alive
            reference = self.source.constant(weakref.ref(value))
            self.source.refuse_if(f"{self.path(value).name} is not {reference}()")
            self._weak_keys.add(id(value))
        return value

    def _spelled(self, key: Any) -> str:
        """The guard's expression for a key."""
        if type(key) is tuple and not is_atom(key):
            return f"({''.join([f'{self._spelled(x)}, ' for x in key])})"
        return self.path(key).name if id(key) in self._weak_keys else self.source.constant(key)

    def _key_of(self, holder: Any, key: Any) -> Hashable:
        """A key that identifies a field across all the traces of a function."""
        is_held = type(key) is str or is_atom(key)
        return self.path(holder).key, key if is_held else hash(key)

    # Writing

    def write(self, holder: Any, method: Any, key: Any, value: Any, *named: Any) -> None:
        """Set a field of an outside object, by `method(holder, *named, value)`."""
        self._require_no_finalizer(holder, key)
        if (shadow := self._shadows.get(id(holder))) is not None:
            method(shadow, *named, value)
        old, expression = self._numbers.get((id(holder), key), (value, ""))
        if is_number(old) and old is not value:
            self.counters[old._place] = expression
        elif not (old is value or same(old, value)) and (
            is_number(value) or type(value) is type(old)
        ):
            self._options.seen[self._key_of(holder, key)], self.has_learned = VARIES, True
        if key not in self._latest[id(holder)] and key in self._fields[id(holder)]:
            self._replaced.append((id(holder), key, self._fields[id(holder)][key]))
        self._fields[id(holder)][key] = value
        if (entry := self._latest[id(holder)].get(key)) is not None:
            entry[-1] = value  # no earlier value needs computing
        else:
            self._latest[id(holder)][key] = self._add(method, holder, *named, value)

    def _require_no_finalizer(self, holder: Any, key: Any) -> None:
        """Break if overwriting a field would drop an object with a `__del__`, such as a file."""
        if self._options.needs_graph:
            return
        if key in (fields := self._fields[id(holder)]):
            old = fields[key] if id(fields[key]) in self.paths else None
        elif id(holder) in self._shadows:
            return self._require_no_finalizers_in(holder)
        else:  # a guard for the value itself would need a trace for each of its types
            source, name, old = self.source, self.path(holder).name, _peek(holder, key)
            read = source.call(_peek, name, self._spelled(key))
            if type(holder) is dict:
                read = f"{name}.get({self._spelled(key)})"
            kind = source.let(f"type({read})")
            if has_finalizer(type(old)):
                source.require_is(kind, type(old))
            else:
                is_other = f"{kind} is not {source.constant(type(old))}"
                source.refuse_if(f"{is_other} and {source.call(has_finalizer, kind)}")
        if has_finalizer(type(old)):
            raise Break(f"it drops a {type(old).__name__}")

    def _require_no_finalizers_in(self, container: Any) -> None:
        if (
            kind := self._finalized.get(id(container))
        ) is not None and not self._options.needs_graph:
            raise Break(f"it may drop a {kind.__name__}")

    def replacements(self) -> list[Any]:
        """The new values of the fields that were read, and then written."""
        pairs = [(self._fields[holder].get(key), old) for holder, key, old in self._replaced]
        return [new for new, old in pairs if new is not old]

    def change(self, container: Any, method: Any, args: list[Any], is_blind: bool) -> Any:
        """Log a method that changes an outside container.

        With `is_blind`, it can't fail and reads nothing, as `append`, so the contents need no
        guard.
        """
        result = None
        if not is_blind or id(container) in self._shadows:
            shadow = self.view(container)
            if not is_blind:
                self._require_no_finalizers_in(container)
            result = container if (result := method(shadow, *args)) is shadow else result
        self._latest.pop(id(container), None)
        self._add(method, container, *args)
        return result

    def remove(self, holder: Any, method: Any, key: Any, *named: Any) -> None:
        self._require_no_finalizer(holder, key)
        self._fields[id(holder)][key] = MISSING
        self._latest[id(holder)].pop(key, None)
        self._add(method, holder, *named)

    def _add(self, method: Any, holder: Any, *args: Any) -> list[Any]:
        self.log.append(entry := [method, holder, *args])
        self._writes[id(holder)].append(entry)
        return entry

    # Around an opaque call, in a trace that will have no guard

    def take_log(self, is_wanted: Callable[[list[Any]], bool]) -> list[list[Any]]:
        taken = list(filter(is_wanted, self.log))
        self.log = [entry for entry in self.log if not is_wanted(entry)]
        for entry in taken:
            self._writes.pop(id(entry[1]), None)
            self._latest.pop(id(entry[1]), None)
        return taken

    def field_writes(self) -> list[list[Any]]:
        """The log's entries for objects that only had fields set.

        Those can safely be made twice.
        """
        fields = {id(entry) for latest in self._latest.values() for entry in latest.values()}
        others = {id(entry[1]) for entry in self.log if id(entry) not in fields}
        return [entry for entry in self.log if id(entry[1]) not in others]

    def forget(self) -> None:
        """Forget what was read, since an opaque call may have changed it.

        Objects with pending writes are kept.
        """
        self.counters.clear()
        self.members.clear()
        for table in (self._fields, self._shadows):
            for key in [key for key in table if not self._writes.get(key)]:
                del table[key]

    def adopt(self, value: Any) -> Any:
        """Bring an opaque call's result into the trace."""
        if issubclass(type(value), Front) and self._recorder.owns(value._cell):
            return value
        return self.read(self.source.variable(), value, object())

    def require_no_aliases(self) -> None:
        """Guard that no object which is written is the same as another that the trace used."""
        if self.is_copied:
            self.source.require_distinct([path.name for path in self.paths.values()])
        used = {*[key for key, fields in self._fields.items() if fields], *self._shadows}
        used |= self.packed
        paths = [
            self.paths[key] for key in used | {id(x[1]) for x in self.log} if key in self.paths
        ]
        for kind in {type(entry[1]) for entry in self.log if not is_fixed(entry[1])}:
            self.source.require_distinct([x.name for x in paths if type(x.value) is kind])


def slot_value(descriptor: Any, holder: Any) -> Any:
    try:
        return descriptor.__get__(holder, type(holder))
    except (AttributeError, ValueError):
        return MISSING


def _peek(holder: Any, key: Any) -> Any:
    """A dict's item, a class's own attribute, or a descriptor's value."""
    if issubclass(type(holder), type):
        return vars(holder).get(key)
    is_slot = type(key) in (MemberDescriptorType, GetSetDescriptorType)
    return slot_value(key, holder) if is_slot else dict.get(holder, key)


def has_finalizer(kind: type) -> bool:
    return hasattr(kind, "__del__")


def has_identity(kind: type) -> bool:
    """Whether instances are equal and hash alike by identity alone, or as an enum's members do."""
    if issubclass(kind, Enum):
        return type(kind.__eq__) is not FunctionType
    return kind.__eq__ is object.__eq__ and kind.__hash__ is object.__hash__
