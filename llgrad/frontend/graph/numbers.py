"""Numbers as run-time values.

A trace gets a proxy for each number that changes between calls. Arithmetic on proxies becomes lines
of the guard, which each replay computes again. A comparison becomes a condition of the guard, and
any other use of the value *specializes* the trace to it.
"""

import math
import operator
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from llgrad.frontend.source import SourceWriter
from llgrad.ir.dtype import COMPLEX64, FLOAT32, DType, convert, is_complex, is_float, real_dtype
from llgrad.ir.ops import Op
from llgrad.ir.uop import UOp, complex_of, const
from llgrad.numpy.base import Array
from llgrad.tensor.promotion import DEFAULTS

COMPLEXES = (complex, np.complex128, np.complex64)
FLOATS = (float, np.float64, np.float32, *COMPLEXES)  # which a proxy can stand for
_PARTS = operator.attrgetter("real"), operator.attrgetter("imag")

_INFIX = {operator.add: "+", operator.sub: "-", operator.mul: "*", operator.truediv: "/"}
_INFIX |= {operator.iadd: "+", operator.isub: "-", operator.imul: "*", operator.itruediv: "/"}


class NumberTape:
    """The run-time numbers of one trace. Each has a *place*, or index, and a name in the guard."""

    def __init__(self, source: SourceWriter) -> None:
        self.source = source
        self.values: list[Any] = []
        self.names: list[str] = []
        self.steps: dict[int, tuple[str, tuple[int, ...]]] = {}  # each expression and its operands
        self.specialized: set[int] = set()
        self.passed: dict[int, int] = {}  # for each place that kernels need, its position
        self._parts: dict[int, list[int]] = {}  # the places of each complex number's two parts
        self._variables: dict[tuple[int, DType], FloatVariable] = {}

    def _add(self, name: str, value: Any) -> int:
        self.names.append(name)
        self.values.append(value)
        return len(self.values) - 1

    def input(self, name: str, value: Any) -> Any:
        """A proxy for a variable of the guard."""
        return self.proxy(self._add(name, value))

    def proxy(self, place: int) -> Any:
        kind = type(self.values[place])
        return (Float if kind is float else ComplexNumber if kind is complex else NumpyScalar)(
            self, place
        )

    def place(self, number: Any) -> int:
        if is_number(number):
            return number._place  # type: ignore[no-any-return]
        return self._add(self.source.constant(number), number)

    def position(self, place: int) -> int:
        """Where a number is among those that the guard gives to a replay."""
        return self.passed.setdefault(place, len(self.passed))

    def apply(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        """Call a pure function on proxies and constants, and have each replay call it again."""
        if all(x._place in self.specialized for x in operands if is_number(x)):
            return function(*map(plain, operands))
        try:
            result = function(*[x._value if is_number(x) else x for x in operands])
        except Exception:
            return function(*map(plain, operands))
        if type(result) is int:
            return self.integer(function, operands, result)
        if type(result) in (bool, np.bool_):
            self.require(function, *map(self.place, operands))
            return result
        if type(result) in FLOATS:
            return self.proxy(self.record(function, [*map(self.place, operands)], result))
        for operand in operands:
            plain(operand)
        return result

    def integer(self, function: Callable[..., Any], operands: Sequence[Any], result: int) -> Any:
        raise NotImplementedError

    def _expression(self, function: Callable[..., Any], places: Sequence[int]) -> str:
        names = [self.names[place] for place in places]
        if symbol := _INFIX.get(function):
            return f"{names[0]} {symbol} {names[1]}"
        return self.source.call(function, *names)

    def record(self, function: Callable[..., Any], places: Sequence[int], result: Any) -> int:
        expression = self._expression(function, places)
        place = self._add(name := self.source.let(expression), result)
        self.steps[place] = expression, tuple(places)
        if function not in _INFIX:  # a power, say, may be of another type next time
            self.source.require_is(f"type({name})", type(result))
        return place

    def require(self, test: Callable[..., Any], *places: int) -> None:
        """Guard that a test of these numbers comes out as it does now."""
        holds = test(*[self.values[place] for place in places])
        self.source.refuse_if(f"{'not ' if holds else ''}{self._expression(test, places)}")

    def specialize(self, place: int) -> None:
        """Guard that a number has exactly its present value."""
        if place not in self.specialized:
            self.specialized.add(place)
            self.source.require_same(self.names[place], self.values[place])

    def parts(self, place: int) -> list[int]:
        """The places of a complex number's real and imaginary parts."""
        if place not in self._parts:
            self._parts[place] = [self.record(x, [place], x(self.values[place])) for x in _PARTS]
        return self._parts[place]

    def constant(self, place: int, dtype: DType) -> UOp:
        """The graph's node for a number: a VAR, or a constant if it is specialized."""
        has_parts = type(self.values[place]) in COMPLEXES
        if is_complex(dtype) and place not in self.specialized:
            if not has_parts:
                return self.constant(place, real_dtype(dtype)).cast(dtype)
            return complex_of(*[self.constant(x, real_dtype(dtype)) for x in self.parts(place)])
        if has_parts and not is_complex(dtype):
            return self.constant(place, np.result_type(self.values[place])).cast(dtype)
        if not is_float(dtype) or place in self.specialized:
            self.specialize(place)
            return const(self.values[place], dtype)
        if (place, dtype) not in self._variables:
            value = convert(self.values[place], dtype)
            self._variables[place, dtype] = FloatVariable(weakref.ref(self), place, value)
        return UOp(Op.VAR, dtype, (), self._variables[place, dtype])


@dataclass(frozen=True, eq=False)
class FloatVariable:
    """The arg of a VAR in a traced graph."""

    tape: "weakref.ref[NumberTape]"
    place: int
    value: Any  # in the call that is traced, rounded to the node's dtype

    def specialize(self) -> Any:
        if (tape := self.tape()) is not None:
            tape.specialize(self.place)
        return self.value


def binary(function: Callable[[Any, Any], Any], reverse: bool = False) -> Any:
    def method(self: "Number", other: Any) -> Any:
        if hasattr(type(other), "_cell"):
            return NotImplemented
        pair = (other, self) if reverse else (self, other)
        if type(other) in (int, bool, *FLOATS) or is_number(other):
            return self._tape.apply(function, pair)
        return function(*map(plain, pair))

    return method


def unary(function: Callable[[Any], Any]) -> Any:
    return lambda self: self._tape.apply(function, (self,))


def specializing(function: Callable[..., Any]) -> Any:
    return lambda *args: function(*map(plain, args))


def is_number(value: Any) -> bool:
    return issubclass(type(value), Number)


def plain(value: Any) -> Any:
    """The real number for a proxy, to which the trace is then specialized.

    Other values pass through.
    """
    if not is_number(value):
        return value
    value._tape.specialize(value._place)
    return value._value


class Number:
    """A proxy for a number that changes between calls.

    Its methods serve llgrad's own code, since the user's meets it only through the tracer. It is no
    subclass of its number's type, because C code would read the value unnoticed.
    """

    __slots__ = ("_place", "_tape", "_value")

    def __init__(self, tape: NumberTape, place: int) -> None:
        self._tape, self._place, self._value = tape, place, tape.values[place]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._value)  # for isinstance

    def as_node(self, dtype: DType) -> UOp:
        return self._tape.constant(self._place, dtype)

    @property
    def real(self) -> Any:
        return self._tape.apply(_PARTS[0], (self,))

    @property
    def imag(self) -> Any:
        return self._tape.apply(_PARTS[1], (self,))

    def __getattr__(self, name: str) -> Any:
        getattr(self._value, name)  # raise for a missing attribute without specializing
        return getattr(plain(self), name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(plain(self), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if any(issubclass(type(x), Array) for x in (*inputs, *options.get("out", ()))):
            return NotImplemented
        return getattr(ufunc, method)(*map(plain, inputs), **options)

    __bool__, __abs__ = unary(bool), unary(abs)
    __neg__, __pos__ = unary(operator.neg), unary(operator.pos)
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
    __complex__ = specializing(complex)
    __int__, __float__ = specializing(int), specializing(float)
    __round__, __hash__ = specializing(round), specializing(hash)
    __repr__, __format__ = specializing(repr), specializing(format)
    __trunc__, __floor__, __ceil__ = (
        specializing(math.trunc),
        specializing(math.floor),
        specializing(math.ceil),
    )


class Float(Number):
    __slots__ = ()


class ComplexNumber(Number):
    __slots__ = ()


class NumpyScalar(Number):
    """A proxy for a NumPy float or complex number, whose dtype counts in promotion."""

    __slots__ = ()

    @property
    def dtype(self) -> DType:
        return self._value.dtype  # type: ignore[no-any-return]


DEFAULTS[Float], DEFAULTS[ComplexNumber] = FLOAT32, COMPLEX64  # they promote as Python's own do
