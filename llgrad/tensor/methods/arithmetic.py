"""Operators and their method forms, including those that write in place."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Self, TypeVar

import numpy as np

from llgrad.ir.dtype import BOOL, FLOAT32, is_float, is_half
from llgrad.ir.index import Index
from llgrad.ir.ops import Op
from llgrad.ir.uop import UOp
from llgrad.ops import elementwise
from llgrad.ops.axes import static
from llgrad.ops.indexing import fit
from llgrad.ops.movement import look_through
from llgrad.tensor.base import Operand, TensorBase
from llgrad.tensor.methods.described import describe
from llgrad.tensor.promotion import as_node, fits, floating, rank, result_type

T = TypeVar("T", bound=TensorBase)
Binary = Callable[[UOp, UOp], UOp]

_OPERANDS = (TensorBase, int, float, complex, np.generic, np.ndarray)
_KINDS = {"numbers": "iufVc", "integers": "iu", "bools and integers": "biu"}


def _only(kinds: str, op: Op) -> Binary:
    def build(a: UOp, b: UOp) -> UOp:
        if a.dtype.kind not in _KINDS[kinds]:
            raise TypeError(f"{op.name.lower()} is for {kinds}, not {a.dtype}")
        return UOp(op, a.dtype, (a, b))

    return build


def _power(base: UOp, exponent: UOp) -> UOp:
    size = exponent
    while cast := look_through(size, Op.CAST):
        _, size = cast
    if isinstance(size, Index):  # an int argument of a jitted function
        exponent = exponent.like(static(size))
    if exponent.op is Op.CONST and exponent.dtype.kind == "i" and exponent.arg < 0:
        raise ValueError(f"{base.dtype} can't be raised to a negative power: cast it to a float")
    return elementwise.power(base, exponent)


def _copysign(a: UOp, b: UOp) -> UOp:
    if not is_float(a.dtype):
        raise TypeError(f"copysign is for real numbers, not {a.dtype}")
    return elementwise.copysign(a, b)


def _apply(
    build: Binary, tensor: TensorBase, other: Operand, to_float: bool, reverse: bool = False
) -> UOp:
    """Build a binary operation.

    As in PyTorch, a scalar that scales a 16-bit float counts as float32.
    """
    operands = [tensor.uop, tensor._operand(other)]
    dtype = working = floating(result_type(operands)) if to_float else result_type(operands)
    scales_halves = is_half(dtype) and build in (_multiply, _divide)
    if scales_halves and any(
        not isinstance(x, UOp) or (not x.shape and x.dtype != dtype) for x in operands
    ):
        working = FLOAT32
    a, b = as_node(operands[0], working), as_node(operands[1], working)
    return (build(b, a) if reverse else build(a, b)).cast(dtype)


def _operator(
    build: Binary, to_float: bool = False, reverse: bool = False
) -> Callable[[T, Operand], T]:
    def method(self: T, other: Operand, /) -> T:
        if not isinstance(other, _OPERANDS):
            return NotImplemented
        return self._new(_apply(build, self, other, to_float, reverse))

    return method


def _in_place(build: Binary, to_float: bool = False) -> Callable[[T, Operand], T]:
    def method(self: T, other: Operand, /) -> T:
        result = _apply(build, self, other, to_float)
        if result.shape != self._extents:
            raise ValueError(f"can't store a result of shape {result.shape} in shape {self.shape}")
        if rank(result.dtype) > rank(self.dtype):
            raise TypeError(f"can't store a {result.dtype} result in a {self.dtype} tensor")
        self._write(result.cast(self.dtype))
        return self

    return method


def _named(build: Binary, to_float: bool = False) -> Callable[[T, Operand], T]:
    def method(self: T, other: Operand, /) -> T:
        return self._new(_apply(build, self, other, to_float))

    return method


def _extreme(op: Op) -> Callable[[T, Operand], T]:
    def method(self: T, other: Operand, /) -> T:
        return self._new(elementwise.combine(op, *self._promoted(self._bound(other))))

    return method


def _comparison(op: Op, reverse: bool = False) -> Callable[[T, Any], T]:
    def method(self: T, other: Any, /) -> T:
        if not isinstance(other, _OPERANDS):
            return NotImplemented  # type: ignore[no-any-return]
        operands = [self.uop, self._operand(other)]
        dtype = result_type(operands)
        if isinstance(operands[1], int) and not fits(operands[1], dtype):
            # Wrapping the number around would change the answer. It lies beyond every element.
            dtype, operands[1] = FLOAT32, math.inf if operands[1] > 0 else -math.inf
        a, b = (as_node(operand, dtype) for operand in operands)
        return self._new(UOp(op, BOOL, (b, a) if reverse else (a, b)))

    return method


_add, _multiply = partial(elementwise.combine, Op.ADD), partial(elementwise.combine, Op.MUL)
_subtract, _divide = _only("numbers", Op.SUB), _only("numbers", Op.DIV)
_floor_divide, _modulo = _only("numbers", Op.FLOORDIV), _only("numbers", Op.MOD)
_and, _or, _xor = (_only("bools and integers", op) for op in (Op.AND, Op.OR, Op.XOR))
_left, _right = _only("integers", Op.SHL), _only("integers", Op.SHR)


class Arithmetic(TensorBase):
    __add__ = _operator(_add)
    __sub__ = _operator(_subtract)
    __mul__ = _operator(_multiply)
    __truediv__ = _operator(_divide, to_float=True)
    __floordiv__ = _operator(_floor_divide)
    __mod__ = _operator(_modulo)
    __pow__ = _operator(_power)
    __and__ = _operator(_and)
    __or__ = _operator(_or)
    __xor__ = _operator(_xor)
    __lshift__ = _operator(_left)
    __rshift__ = _operator(_right)

    __radd__ = __add__
    __rsub__ = _operator(_subtract, reverse=True)
    __rmul__ = __mul__
    __rtruediv__ = _operator(_divide, to_float=True, reverse=True)
    __rfloordiv__ = _operator(_floor_divide, reverse=True)
    __rmod__ = _operator(_modulo, reverse=True)
    __rpow__ = _operator(_power, reverse=True)
    __rand__ = __and__
    __ror__ = __or__
    __rxor__ = __xor__
    __rlshift__ = _operator(_left, reverse=True)
    __rrshift__ = _operator(_right, reverse=True)

    __iadd__ = _in_place(_add)
    __isub__ = _in_place(_subtract)
    __imul__ = _in_place(_multiply)
    __itruediv__ = _in_place(_divide, to_float=True)
    __ifloordiv__ = _in_place(_floor_divide)
    __imod__ = _in_place(_modulo)
    __ipow__ = _in_place(_power)
    __iand__ = _in_place(_and)
    __ior__ = _in_place(_or)
    __ixor__ = _in_place(_xor)
    __ilshift__ = _in_place(_left)
    __irshift__ = _in_place(_right)

    __lt__ = _comparison(Op.LT)
    __le__ = _comparison(Op.LE)
    __gt__ = _comparison(Op.LT, reverse=True)
    __ge__ = _comparison(Op.LE, reverse=True)
    __eq__ = _comparison(Op.EQ)  # type: ignore[assignment]
    __ne__ = _comparison(Op.NE)  # type: ignore[assignment]
    __hash__ = object.__hash__

    mul = _named(_multiply)
    pow = _named(_power)
    mod = _named(_modulo)
    fmod = _named(_only("numbers", Op.FMOD))
    maximum = _extreme(Op.MAX)
    minimum = _extreme(Op.MIN)
    bitwise_and = _named(_and)
    bitwise_or = _named(_or)
    bitwise_xor = _named(_xor)
    lshift = _named(_left)
    rshift = _named(_right)
    logaddexp = _named(elementwise.logaddexp, to_float=True)
    copysign = _named(_copysign, to_float=True)
    atan2 = _named(lambda y, x: y.apply(Op.ATAN2, x), to_float=True)

    def add(self, other: Operand, *, alpha: float = 1) -> Self:
        """`self + alpha * other`.

        >>> Tensor([1, 2]).add(Tensor([3, 4]), alpha=10).tolist()
        [31, 42]
        """
        return self._new(_apply(_add, self, other if alpha == 1 else alpha * other, False))  # type: ignore[operator]

    def sub(self, other: Operand, *, alpha: float = 1) -> Self:
        """`self - alpha * other`.

        >>> Tensor([5, 7]).sub(2).tolist()
        [3, 5]
        """
        return self._new(_apply(_subtract, self, other if alpha == 1 else alpha * other, False))  # type: ignore[operator]

    def div(self, other: Operand, rounding_mode: str | None = None) -> Self:
        """True division, or with a `rounding_mode`, a quotient rounded by "floor" or "trunc".

        >>> Tensor([7, -7]).div(2, rounding_mode="floor").tolist()
        [3, -4]
        """
        builds = {None: _divide, "floor": _floor_divide, "trunc": elementwise.divide_truncating}
        if rounding_mode not in builds:
            raise ValueError(f'rounding_mode must be "floor" or "trunc", not {rounding_mode!r}')
        if rounding_mode and result_type([self.uop, self._operand(other)]) == BOOL:
            raise TypeError("rounded division is for numbers, not bool")
        return self._new(_apply(builds[rounding_mode], self, other, rounding_mode is None))

    def isclose(
        self, other: Operand, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
    ) -> Self:
        """Where `abs(self - other) <= atol + rtol * abs(other)`, or the two are equal.

        >>> Tensor([1.0, 1.1]).isclose(1.0).tolist()
        [True, False]
        """
        if rtol < 0 or atol < 0:
            raise ValueError(f"rtol and atol can't be negative, but are {rtol} and {atol}")
        a, b = self._promoted(other)
        x, y = self._promoted(other, to_float=True)
        gap = abs(x - y)
        limit = as_node(atol, gap.dtype) + as_node(rtol, gap.dtype) * abs(y)
        close = a.eq(b) | (elementwise.is_finite(gap) & (gap <= limit))
        return self._new(close | (x.ne(x) & y.ne(y)) if equal_nan else close)

    def neg(self) -> Self:
        """`-self`.

        >>> Tensor([1, -2]).neg().tolist()
        [-1, 2]
        """
        if self.dtype == BOOL:
            raise TypeError("neg is for numbers, not bool: use ~")
        return self._new(-self.uop)

    def abs(self) -> Self:
        """The magnitude of each element.

        >>> Tensor([1, -2]).abs().tolist()
        [1, 2]
        """
        return self._new(elementwise.absolute(self.uop))

    def bitwise_not(self) -> Self:
        """`~self`, for bools and integers.

        >>> Tensor([0, 5]).bitwise_not().tolist()
        [-1, -6]
        """
        if is_float(self.dtype):
            raise TypeError(f"not is for bools and integers, not {self.dtype}")
        return self._new(~self.uop)

    def logical_not(self) -> Self:
        """Where the elements are zero or false.

        >>> Tensor([0, 5]).logical_not().tolist()
        [True, False]
        """
        return self._new(~self.uop.cast(BOOL))

    __neg__, __abs__, __invert__ = neg, abs, bitwise_not

    def __pos__(self) -> Self:
        return self

    def where(self, x: Operand, y: Operand) -> Self:
        """`x` where this tensor is true, and `y` elsewhere.

        >>> Tensor([True, False]).where(Tensor([1, 2]), 0).tolist()
        [1, 0]
        """
        branches = [self._operand(x), self._operand(y)]
        if isinstance(branches[0], UOp) and branches[0].dtype == BOOL != self.dtype:
            raise TypeError(
                "where is a method of the condition: for PyTorch's x.where(condition, y), "
                "write condition.where(x, y)"
            )
        dtype = result_type(branches)
        return self._new(self.uop.cast(BOOL).where(*[as_node(b, dtype) for b in branches]))

    def masked_fill(self, mask: TensorBase, value: Operand) -> Self:
        """A copy with `value` wherever `mask` is true.

        >>> Tensor([1, 2]).masked_fill(Tensor([True, False]), 0).tolist()
        [0, 2]
        """
        condition = self._node(mask)
        if condition.dtype != BOOL:
            raise TypeError(f"a mask must be bool, not {condition.dtype}")
        return self._new(condition.where(self._node(value, self.dtype), self.uop))

    def assign(self, value: Any) -> Self:
        """Overwrite the elements. `value` is cast and broadcast. A leaf stays a leaf.

        >>> Tensor.zeros(2).assign(3).tolist()
        [3.0, 3.0]
        """
        if isinstance(value, list | tuple):
            value = np.asarray(value)
        self._write(fit(self._node(value, self.dtype), self._extents))
        return self


_DESCRIPTIONS = """
    mul(3) | `self * other`. | [1, 2] | [3, 6]
    pow(2) | `self ** other`. | [2, 3] | [4, 9]
    mod(3) | `self % other`, which has the sign of `other`. | [-4, 4] | [2, 1]
    fmod(3) | The remainder that has the sign of `self`, as in C. | [-4, 4] | [-1, 1]
    maximum(2) | The greater of `self` and `other`, or NaN if either is. | [1, 3] | [2, 3]
    minimum(2) | The lesser of `self` and `other`, or NaN if either is. | [1, 3] | [1, 2]
    bitwise_and(6) | `self & other`. | [3, 5] | [2, 4]
    bitwise_or(6) | The bits that are set in `self` or in `other`. | [1, 8] | [7, 14]
    bitwise_xor(6) | `self ^ other`. | [3, 5] | [5, 3]
    lshift(2) | `self << other`. | [1, 3] | [4, 12]
    rshift(2) | `self >> other`. | [4, 13] | [1, 3]
    logaddexp(0) | `log(exp(self) + exp(other))`, with no overflow. | [0] | [0.693...]
    copysign(-1) | The magnitude of `self`, with the sign of `other`. | [-2, 3] | [-2.0, -3.0]
    atan2(-1) | The angle of the point (other, self) in radians. | [0, 1] | [3.141..., 2.356...]
"""
describe(Arithmetic, _DESCRIPTIONS)
