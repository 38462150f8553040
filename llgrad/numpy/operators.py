"""Array's operators. Each applies a ufunc, or makes a host call if that isn't compiled."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from llgrad.ir.dtype import BOOL
from llgrad.numpy.base import SCALAR, Array
from llgrad.numpy.dispatch import IMPLEMENTATIONS, explain, name_of
from llgrad.numpy.host_calls import host_call

OPERATORS: dict[str, Callable[..., Any]] = {}  # by the name of the special method

_ORDINARY = (Array, float, int)


def _operate(ufunc: np.ufunc, original: Any, *operands: Any, **out: Any) -> Any:
    try:
        return IMPLEMENTATIONS[ufunc](*operands, **out)
    except Exception as error:
        reason = explain(name_of(ufunc), error)
    return host_call(reason, original, operands)


_SHORT_POWERS = {(int, -1): np.reciprocal, (int, 2): np.square, (float, 0.5): np.sqrt}


def _short_power(base: Array, exponent: Any) -> Any:
    """The ufunc that NumPy uses for `**` with some exponents.

    It gives complex zeros other signs than `power`.
    """
    is_complex_array = base.dtype.kind == "c" and base._role is not SCALAR
    is_known = is_complex_array and type(exponent) in (int, float)
    return _SHORT_POWERS.get((type(exponent), exponent)) if is_known else None


def _binary(name: str, ufunc: np.ufunc, reflects: bool = True) -> None:
    original = getattr(operator, f"__{name}__", divmod)

    def forward(self: Array, other: Any, *, reverse: bool = False) -> Any:
        pair, kind = (other, self) if reverse else (self, other), type(other)
        if kind not in _ORDINARY and getattr(kind, "__array_ufunc__", True) is None:
            return NotImplemented
        # Here the operators aren't the ufunc: `[0] * n` repeats, and `mask ** 2` is a square.
        if (kind in (list, tuple) and self._role is SCALAR) or (
            name == "pow" and self.dtype == BOOL
        ):
            return host_call(f"the operator {name}", original, pair)
        if name == "pow" and not reverse and (short := _short_power(self, other)):
            return short(self)
        return _operate(ufunc, original, *pair)

    def in_place(self: Array, other: Any) -> Any:
        if self._role is SCALAR:
            return forward(self, other)
        if name == "pow" and (short := _short_power(self, other)):
            return short(self, out=self)
        return _operate(ufunc, getattr(operator, f"__i{name}__"), self, other, out=self)

    OPERATORS[f"__{name}__"] = forward
    if reflects:
        OPERATORS[f"__r{name}__"] = lambda self, other: forward(self, other, reverse=True)
    if hasattr(operator, f"__i{name}__"):
        OPERATORS[f"__i{name}__"] = in_place


def _unary(name: str, ufunc: np.ufunc) -> None:
    OPERATORS[f"__{name}__"] = lambda self: _operate(ufunc, getattr(operator, name), self)


_ARITHMETIC: dict[str, Any] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide,
    "floordiv": np.floor_divide, "mod": np.remainder, "divmod": np.divmod, "pow": np.power,
    "matmul": np.matmul, "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
    "lshift": np.left_shift, "rshift": np.right_shift,
}  # fmt: skip
_COMPARISONS: dict[str, Any] = {
    "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
    "eq": np.equal, "ne": np.not_equal,
}  # fmt: skip
_UNARY: dict[str, Any] = {
    "neg": np.negative,
    "pos": np.positive,
    "abs": np.abs,
    "invert": np.invert,
}

for _name, _ufunc in (_ARITHMETIC | _COMPARISONS).items():
    _binary(_name, _ufunc, reflects=_name in _ARITHMETIC)
for _name, _ufunc in _UNARY.items():
    _unary(_name, _ufunc)
