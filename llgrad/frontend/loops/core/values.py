"""The proxies for what only a running routine knows."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from llgrad.frontend.graph.numbers import COMPLEXES, is_number
from llgrad.frontend.stops import Break
from llgrad.frontend.tracer.context import Proxy
from llgrad.ir.dtype import BOOL, FLOAT64, INT64, DType
from llgrad.ir.ops import Op, Shape
from llgrad.ir.uop import UOp
from llgrad.lower.control.memory import Block, View
from llgrad.numpy.base import Array
from llgrad.numpy.operands import DTYPES, PLAIN
from llgrad.ops.movement import inverse

PYTHON_DTYPES: dict[type, DType] = {bool: BOOL, int: INT64, float: FLOAT64}
REAL_DTYPES = [dtype for dtype in DTYPES if dtype.kind != "c"]
SOME_VIEW, FRESH = -1, -2  # what an array is, if not one of the caller's
PRESENT = "present"


class Limit(Break):
    """A routine can't do this, though a graph might."""


class Value(Proxy):
    made = 0
    __hash__ = None  # type: ignore[assignment]

    def _refuse(self, *args: object) -> NoReturn:
        raise Limit("Python needs a value that a loop computes", reads=True)

    __bool__ = __index__ = __float__ = __len__ = __iter__ = __neg__ = _refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __str__ = __format__ = _refuse


@dataclass(eq=False)
class Scalar(Value):
    """A Python number, or a NumPy scalar. A Python int's node is an int64 or a uint64."""

    kind: type
    node: UOp
    # For a Python int that may not fit: its bounds, and whether the node has all of its bits.
    wide: tuple[int, int, UOp] | None = None


@dataclass(eq=False)
class Mixed(Value):
    """One of several kinds of number, or another constant. `s = 0` and then `s += x` give one."""

    tag: UOp
    options: dict[int, Any]  # by the tag's value

    @property
    def kind(self) -> type:  # type: ignore[override]
        raise Limit("it uses a value whose type depends on data")

    def only(self, is_possible: Callable[[int, Any], bool]) -> Any:
        """The same value, where some of its options are known not to apply."""
        options = {code: x for code, x in self.options.items() if is_possible(code, x)}
        return Mixed(self.tag, options) if len(options) > 1 else next(iter(options.values()))


@dataclass(eq=False)
class Either(Value):
    """The result of a function whose `return` statements give different structures."""

    tag: UOp
    options: list[Any]


@dataclass(eq=False)
class Maybe(Value):
    """A tuple or an array, unless it is None or unassigned."""

    state: Any  # PRESENT, None or NULL, or a Mixed of those
    value: Any

    @property
    def kind(self) -> type:  # type: ignore[override]
        raise Limit("it uses a value whose type depends on data")

    def recipe(self) -> tuple[Any, ...]:
        return _if_present, self.state, self.value


def _if_present(state: Any, value: Any) -> Any:
    return value if state == PRESENT else state


@dataclass(eq=False)
class NdArray(Value):
    """A view of memory. A new array is *pending* instead, until something needs its memory."""

    view: View | None = None
    node: UOp | None = None  # what a pending array holds, with its axes in `order`
    order: tuple[int, ...] | None = None
    is_writable: bool = True
    identity: Any = FRESH  # or SOME_VIEW, or the place among the caller's arrays; maybe a Scalar
    masked: Array | None = None  # for `a[mask]`, which is always pending
    spent_at: Any = None  # where what it reads was overwritten, on the bet that it was dead
    positions: Any = None  # of a mask's true elements, with its view and the statement after which
    kind = np.ndarray

    @property
    def dtype(self) -> DType:
        source: Any = next(x for x in (self.view, self.node, self.masked) if x is not None)
        return source.dtype  # type: ignore[no-any-return]

    @property
    def shape(self) -> Shape:
        if self.view is not None:
            return self.view.shape
        if self.node is None:
            raise Limit("indexing by a mask, whose result's shape depends on data", reads=True)
        axes = inverse(self.order or range(len(self.node.shape)))
        return tuple([self.node.shape[axis] for axis in axes])


@dataclass(eq=False)
class Complex(Value):
    """A complex number. Its parts are Python's floats or NumPy's, and decide its type."""

    real: Any
    imag: Any

    @property
    def kind(self) -> type:  # type: ignore[override]
        part = self.real.kind if isinstance(self.real, Value) else self.real.__class__
        return complex if part is float else np.complex128 if part is np.float64 else np.complex64


@dataclass(eq=False)
class ItemType:
    """What the items of some lists may be."""

    parts: dict[Any, Any] = field(default_factory=dict)  # the form or the structure at each path
    is_queue: bool = False  # whether items are taken from the front
    is_read: bool = False  # before any item was added
    is_nested: bool = False  # whether such a list is an item of another
    has_rows: bool = True  # whether a short list may be stored as a `Row`
    merged_into: "ItemType | None" = None  # once one variable has held lists of both

    @property
    def shared(self) -> "ItemType":
        return self if self.merged_into is None else self.merged_into.shared


@dataclass(eq=False)
class List(Value):
    """A list or a deque whose length or subscripts depend on data."""

    header: Block
    type: ItemType
    kind: Any = list


class Row(tuple[Any, ...]):
    """A short list, as in `found.append([i, j])`, that another list holds and nothing reads."""


@dataclass(eq=False)
class HashTable(Value):
    """A dict or a set whose keys depend on data."""

    keys: List
    values: List
    slots: List  # a hash table of places in those two
    kind: Any
    factory: Any  # of a defaultdict
    site: Any  # where it was made
    # How many removed entries the lists still hold, and how many there have been, if any may be.
    removals: List | None = None

    def recipe(self) -> tuple[Any, ...]:
        slots = None if self.removals is None else self.slots
        return _real_table, self.kind, self.factory, self.keys, self.values, slots


def _real_table(kind: Any, factory: Any, keys: list[Any], values: list[Any], slots: Any) -> Any:
    if kind is set:
        return set(keys)
    if slots is not None:
        places = sorted([place for place in slots if place >= 0])
        keys, values = ([items[place] for place in places] for items in (keys, values))
    table = kind() if factory is None else kind(factory)
    dict.update(table, zip(keys, values))
    return table


@dataclass(eq=False)
class HashTableView(Value):
    """The keys, the values or the items of a `HashTable`."""

    table: HashTable
    method: Any  # of `dict`, which gives it
    kind: Any

    def recipe(self) -> tuple[Any, ...]:
        return self.method, self.table


@dataclass(eq=False)
class Text(Value):
    """A string or bytes, as an array of codes."""

    codes: NdArray
    kind: Any
    part_of: tuple[Any, ...] = ()  # another and a slice, unless it comes from outside

    def recipe(self) -> tuple[Any, ...]:
        return operator.getitem, *self.part_of


def codes_of(text: str | bytes) -> Any:
    if isinstance(text, bytes):
        return np.frombuffer(text, np.uint8)
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")


@dataclass(eq=False)
class Character(Value):
    """A string of length 1."""

    code: Any
    kind = str

    def recipe(self) -> tuple[Any, ...]:
        return chr, self.code


def dtype_of(kind: type) -> DType:
    return PYTHON_DTYPES.get(kind) or DTYPES[np.dtype(kind)]


def settled(kind: type, node: UOp) -> Any:
    """A Scalar, or an ordinary number if its node is a constant."""
    is_known = node.op is Op.CONST and not issubclass(kind, Array)
    return kind(node.arg) if is_known else Scalar(kind, node)


def is_real(value: Any) -> bool:
    """Whether a value is a real number that `lift` takes."""
    kind = type(value)
    if kind is Scalar or kind in PYTHON_DTYPES:
        return True
    if is_number(value):
        return type(value._value) not in COMPLEXES
    return issubclass(kind, np.generic) and value.dtype in REAL_DTYPES


def is_complex_number(value: Any) -> bool:
    return type(value._value if is_number(value) else value) in (Complex, *COMPLEXES)


def is_ndarray(value: Any) -> bool:
    return type(value) is NdArray or type(value) in PLAIN


def options_of(value: Any) -> list[Any]:
    return list(value.options.values()) if type(value) is Mixed else [value]
