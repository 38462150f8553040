"""Float arguments as run-time values.

The function gets a stand-in for each. Python's arithmetic on stand-ins goes on a tape, which every
replay runs again on the host. Whatever looks at a value leaves a condition on the tape instead.
"""

import gc
import math
import operator
import weakref
from collections.abc import Callable
from types import CellType
from typing import Any, NamedTuple

import numpy as np

from llgrad.engine.cell import this_thread
from llgrad.ir.dtype import FLOAT32, DType, convert, is_float
from llgrad.ir.ops import Op
from llgrad.ir.uop import Operand, UOp, const
from llgrad.tensor.promotion import DEFAULTS


class Step(NamedTuple):
    function: Callable[..., Any]
    operands: tuple[int, ...]  # places on the tape
    expected: Any = None  # for a condition, the result that the trace relies on


def play(steps: list[Step], values: list[Any]) -> bool:
    """Extend the arguments' values to the whole tape's. False if a condition fails."""
    for function, operands, expected in steps:
        result = function(*[values[place] for place in operands])
        if type(result) is complex or (expected is not None and result != expected):
            return False
        values.append(result)
    return True


class Tape:
    floats: tuple[type, ...] = (float,)  # the types that get stand-ins

    def __init__(self, arguments: list[Any]) -> None:
        self.values: list[Any] = list(arguments)
        self.steps: list[Step] = []
        self.constants: dict[UOp, int] = {}  # each one's place
        self.open = True
        self._nodes: dict[tuple[int, DType], UOp] = {}
        self._pinned: set[int] = set()
        self.stand_ins: list[weakref.ref[StandIn]] = []

    def stand_in(self, place: int) -> Any:
        return Float(self, place)

    def integer(self, function: Callable[[Any, Any], Any], operands: tuple[Any, Any]) -> Any:
        """The result of arithmetic that gives an int."""
        return function(*map(plain, operands))

    def ufunc(self, ufunc: Any, method: str, inputs: tuple[Any, ...], options: Any) -> Any:
        """The result of one of NumPy's ufuncs, which has a stand-in among its inputs."""
        return getattr(ufunc, method)(*map(plain, inputs), **options)

    def place(self, number: Any) -> int:
        return number._place if is_stand_in(number) else self.record(lambda: number)

    def recall(self) -> bool:
        """Whether the function has kept any stand-in. Where possible, a number takes its place."""
        kept = {id(x): x for ref in self.stand_ins if (x := ref()) is not None}
        for holder in gc.get_referrers(*kept.values()) if kept else ():
            if type(holder) is CellType:
                holder.cell_contents = plain(holder.cell_contents)
            elif isinstance(holder, list | dict) and holder is not kept:
                items = enumerate(holder) if isinstance(holder, list) else holder.items()
                for key, item in list(items):
                    if id(item) in kept:
                        holder[key] = plain(item)
        return bool(kept)

    def record(self, function: Callable[..., Any], *operands: int, fixed: bool = False) -> int:
        result = function(*[self.values[place] for place in operands])
        self.steps.append(Step(function, operands, result if fixed else None))
        self.values.append(result)
        return len(self.values) - 1

    def pin(self, place: int) -> None:
        """The trace holds only for this very value."""
        if self.open and place not in self._pinned:
            self._pinned.add(place)
            self.record(repr, place, fixed=True)

    def constant(self, place: int, dtype: DType) -> UOp:
        if not self.open or not is_float(dtype) or place in self._pinned:
            self.pin(place)
            return const(self.values[place], dtype)
        if (node := self._nodes.get((place, dtype))) is None:
            node = self._nodes[place, dtype] = object.__new__(UOp)  # unique, so not interned
            node.op, node.dtype, node.src = Op.CONST, dtype, ()
            node.buffer, node.evaluated = None, False
            # A float object of its own, by which its uses are found among a survey's holes.
            node.arg = float.fromhex(float(convert(self.values[place], dtype)).hex())
            node._derive()
            node.__class__ = _Watched
            self.constants[node] = place
        return node

    def close(self) -> None:
        """From now on, stand-ins and their nodes are just numbers."""
        self.open = False
        self._nodes.clear()
        for node in self.constants:
            node.__class__ = UOp


class _Watched(UOp):
    """A constant that is pinned if an operation looks at it, as `pow` does at its exponent."""

    __slots__ = ()

    @property
    def arg(self) -> Any:
        tape = getattr(this_thread.trace, "tape", None)
        if tape is not None and self in tape.constants:
            tape.pin(tape.constants[self])
        return vars(UOp)["arg"].__get__(self)

    # Python tries a subclass's reflection first, so `UOp`'s `other < self` would come back here.
    def __gt__(self, other: Operand) -> UOp:
        return self.like(other).apply(Op.LT, self)

    def __ge__(self, other: Operand) -> UOp:
        return self.like(other).apply(Op.LE, self)


def binary(function: Callable[[Any, Any], Any], reverse: bool = False) -> Any:
    def method(self: "StandIn", other: Any) -> Any:
        if hasattr(type(other), "_cell"):
            return NotImplemented
        tape, pair = self._tape, (other, self) if reverse else (self, other)
        if tape.open and (type(other) in (int, bool, *tape.floats) or self._is_sibling(other)):
            try:
                result = function(*[x._value if is_stand_in(x) else x for x in pair])
            except ArithmeticError:
                result = None
            if type(result) is int:
                return tape.integer(function, pair)
            if (is_test := type(result) in (bool, np.bool_)) or type(result) in tape.floats:
                place = tape.record(function, *map(tape.place, pair), fixed=is_test)
                return result if is_test else tape.stand_in(place)
        return function(*map(plain, pair))

    return method


def unary(function: Callable[[Any], Any]) -> Any:
    def method(self: "StandIn") -> Any:
        tape = self._tape
        return (
            tape.stand_in(tape.record(function, self._place))
            if tape.open
            else function(self._value)
        )

    return method


def pinning(function: Callable[..., Any], reverse: bool = False) -> Any:
    if reverse:
        return lambda self, other: function(plain(other), plain(self))
    return lambda *args: function(*map(plain, args))


def is_stand_in(value: Any) -> bool:
    return issubclass(type(value), StandIn)


def plain(value: Any) -> Any:
    """The number that a stand-in stands for. The trace then holds only for that."""
    if not is_stand_in(value):
        return value
    value._tape.pin(value._place)
    return value._value


class StandIn:
    """It is no subclass of its number's type, since C code would read the value unnoticed."""

    __slots__ = ("__weakref__", "_place", "_tape", "_value")

    def __init__(self, tape: Tape, place: int) -> None:
        self._tape, self._place, self._value = tape, place, tape.values[place]
        tape.stand_ins.append(weakref.ref(self))

    def _is_sibling(self, other: Any) -> bool:
        return is_stand_in(other) and other._tape is self._tape

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._value)  # for isinstance

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __getattr__(self, name: str) -> Any:
        getattr(self._value, name)  # asking for what no number has says nothing about the value
        return getattr(plain(self), name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(plain(self), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        return self._tape.ufunc(ufunc, method, inputs, options)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return type(self._value), (plain(self),)

    __add__, __radd__ = binary(operator.add), binary(operator.add, True)
    __sub__, __rsub__ = binary(operator.sub), binary(operator.sub, True)
    __mul__, __rmul__ = binary(operator.mul), binary(operator.mul, True)
    __truediv__, __rtruediv__ = binary(operator.truediv), binary(operator.truediv, True)
    __floordiv__, __rfloordiv__ = binary(operator.floordiv), binary(operator.floordiv, True)
    __mod__, __rmod__ = binary(operator.mod), binary(operator.mod, True)
    __pow__, __rpow__ = binary(operator.pow), binary(operator.pow, True)
    __divmod__, __rdivmod__ = binary(divmod), binary(divmod, True)
    __lt__, __le__ = binary(operator.lt), binary(operator.le)
    __gt__, __ge__ = binary(operator.gt), binary(operator.ge)
    __eq__, __ne__ = binary(operator.eq), binary(operator.ne)
    __int__, __float__ = pinning(int), pinning(float)
    __round__, __hash__ = pinning(round), pinning(hash)
    __repr__, __format__ = pinning(repr), pinning(format)
    __trunc__, __floor__, __ceil__ = pinning(math.trunc), pinning(math.floor), pinning(math.ceil)


class Float(StandIn):
    __slots__ = ()

    def as_node(self, dtype: DType) -> UOp:
        return self._tape.constant(self._place, dtype)

    __neg__, __pos__, __abs__ = unary(operator.neg), unary(operator.pos), unary(abs)


DEFAULTS[Float] = FLOAT32  # it promotes as a Python float does
