"""Run-time floats in NumPy code: NumPy's own scalars too, and ufuncs of them."""

import operator
from typing import Any

import numpy as np

from llgrad.ir.dtype import DType
from llgrad.ir.uop import UOp
from llgrad.numpy.base import Array
from llgrad.trace.floats import Float, StandIn, Tape, is_stand_in, unary

FLOATS = (float, np.float64, np.float32)


class ArrayTape(Tape):
    floats = FLOATS

    def stand_in(self, place: int) -> Any:
        return (Float if type(self.values[place]) is float else Scalar)(self, place)

    def ufunc(self, ufunc: Any, method: str, inputs: tuple[Any, ...], options: Any) -> Any:
        if any(issubclass(type(x), Array) for x in (*inputs, *options.get("out", ()))):
            return NotImplemented
        result = self.apply(ufunc, inputs) if method == "__call__" and not options else None
        return super().ufunc(ufunc, method, inputs, options) if result is None else result

    def apply(self, function: Any, operands: tuple[Any, ...]) -> Any:
        """A stand-in for a function of numbers, which each replay calls again. Or else None."""
        known = [x._tape is self if is_stand_in(x) else type(x) in (int, *FLOATS) for x in operands]
        if not (self.open and all(known)):
            return None
        result = function(*[x._value if is_stand_in(x) else x for x in operands])
        if type(result) in FLOATS:
            return self.stand_in(self.record(function, *map(self.place, operands)))
        if type(result) in (bool, np.bool_):
            self.record(function, *map(self.place, operands), fixed=True)
            return result
        return None


class Scalar(StandIn):
    """Stands in for a NumPy float, whose dtype counts in promotion."""

    __slots__ = ()

    def as_node(self, dtype: DType) -> UOp:
        return self._tape.constant(self._place, dtype)

    @property
    def dtype(self) -> DType:
        return self._value.dtype  # type: ignore[no-any-return]

    __neg__, __pos__, __abs__ = unary(operator.neg), unary(operator.pos), unary(abs)
