"""Float arguments as run-time values.

The function gets a stand-in for each. Python's arithmetic on stand-ins goes on a tape, which every
replay runs again on the host. Whatever looks at a value leaves a condition on the tape instead.
"""

import gc
import operator
import weakref
from collections.abc import Callable
from types import CellType
from typing import Any, NamedTuple

import numpy as np
from llgrad.engine.cell import this_thread
from llgrad.ir.dtype import FLOAT32, DType, convert, is_float
from llgrad.ir.ops import Op
from llgrad.ir.uop import UOp, const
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
    def __init__(self, arguments: list[float]) -> None:
        self.values: list[Any] = list(arguments)
        self.steps: list[Step] = []
        self.constants: dict[UOp, int] = {}  # each one's place
        self.open = True
        self._nodes: dict[tuple[int, DType], UOp] = {}
        self._pinned: set[int] = set()
        self._stand_ins: list[weakref.ref[Float]] = []

    def stand_in(self, place: int) -> "Float":
        self._stand_ins.append(weakref.ref(stand_in := Float(self, place)))
        return stand_in

    def recall(self) -> bool:
        """Whether the function has kept any stand-in. Where possible, a float takes its place."""
        kept = {id(x): x for ref in self._stand_ins if (x := ref()) is not None}
        for holder in gc.get_referrers(*kept.values()) if kept else ():
            if type(holder) is CellType:
                holder.cell_contents = float(holder.cell_contents)
            elif isinstance(holder, list | dict) and holder is not kept:
                items = enumerate(holder) if isinstance(holder, list) else holder.items()
                for key, item in list(items):
                    if id(item) in kept:
                        holder[key] = float(item)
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
            self.record(float.hex, place, fixed=True)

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


def _binary(function: Callable[[Any, Any], Any], reverse: bool = False) -> Any:
    def method(self: "Float", other: Any) -> Any:
        if hasattr(type(other), "_cell"):
            return NotImplemented
        tape, pair = self._tape, (other, self) if reverse else (self, other)
        if tape.open and (type(other) in (int, float, bool) or self._is_sibling(other)):
            try:
                result = function(*[x._value if type(x) is Float else x for x in pair])
            except ArithmeticError:
                result = None
            if type(result) in (float, bool):
                places = [x._place if type(x) is Float else tape.record(_giving(x)) for x in pair]
                place = tape.record(function, *places, fixed=type(result) is bool)
                return result if type(result) is bool else tape.stand_in(place)
        return function(*map(_plain, pair))

    return method


def _giving(value: Any) -> Callable[[], Any]:
    return lambda: value


def _unary(function: Callable[[Any], Any]) -> Any:
    def method(self: "Float") -> Any:
        tape = self._tape
        return (
            tape.stand_in(tape.record(function, self._place))
            if tape.open
            else function(self._value)
        )

    return method


def _pinning(function: Callable[..., Any]) -> Any:
    return lambda self, *args: function(float(self), *map(_plain, args))


def _plain(value: Any) -> Any:
    return float(value) if type(value) is Float else value


class Float:
    """Stands in for a float. It is no subclass, since C code would read one's value unnoticed."""

    __slots__ = ("__weakref__", "_place", "_tape", "_value")

    def __init__(self, tape: Tape, place: int) -> None:
        self._tape, self._place, self._value = tape, place, tape.values[place]

    def _is_sibling(self, other: Any) -> bool:
        return type(other) is Float and other._tape is self._tape

    def as_node(self, dtype: DType) -> UOp:
        return self._tape.constant(self._place, dtype)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return float  # for isinstance

    def __float__(self) -> float:
        self._tape.pin(self._place)
        return self._value  # type: ignore[no-any-return]

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __getattr__(self, name: str) -> Any:
        getattr(0.0, name)  # asking for what no float has says nothing about the value
        return getattr(float(self), name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(float(self), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        return getattr(ufunc, method)(*map(_plain, inputs), **options)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return float, (float(self),)

    __add__, __radd__ = _binary(operator.add), _binary(operator.add, True)
    __sub__, __rsub__ = _binary(operator.sub), _binary(operator.sub, True)
    __mul__, __rmul__ = _binary(operator.mul), _binary(operator.mul, True)
    __truediv__, __rtruediv__ = _binary(operator.truediv), _binary(operator.truediv, True)
    __floordiv__, __rfloordiv__ = _binary(operator.floordiv), _binary(operator.floordiv, True)
    __mod__, __rmod__ = _binary(operator.mod), _binary(operator.mod, True)
    __pow__, __rpow__ = _binary(operator.pow), _binary(operator.pow, True)
    __divmod__, __rdivmod__ = _binary(divmod), _binary(divmod, True)
    __lt__, __le__ = _binary(operator.lt), _binary(operator.le)
    __gt__, __ge__ = _binary(operator.gt), _binary(operator.ge)
    __eq__, __ne__ = _binary(operator.eq), _binary(operator.ne)
    __neg__, __pos__, __abs__ = _unary(operator.neg), _unary(operator.pos), _unary(abs)
    __int__, __round__, __hash__ = _pinning(int), _pinning(round), _pinning(hash)
    __repr__, __format__ = _pinning(repr), _pinning(format)
    __trunc__ = _pinning(float.__trunc__)
    __floor__, __ceil__ = _pinning(float.__floor__), _pinning(float.__ceil__)


DEFAULTS[Float] = FLOAT32  # it promotes as a Python float does
