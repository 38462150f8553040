"""Complex numbers, as pairs of floats, and `cmath`.

Python and NumPy round them in slightly different ways. Where Python would raise, or has a special
case, a check fails and leaves the call to Python.
"""

import cmath
import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from llgrad.frontend.interpreter.bytecode import VERSION
from llgrad.frontend.loops.core.context import DECLINED, LoopContext, loop_rule
from llgrad.frontend.loops.core.forms import for_each_option, lift
from llgrad.frontend.loops.core.integers import BY_ZERO
from llgrad.frontend.loops.core.scalars import COMPARISONS, as_element, is_dynamic
from llgrad.frontend.loops.core.values import (
    PYTHON_DTYPES,
    Complex,
    Limit,
    Mixed,
    dtype_of,
    is_complex_number,
    is_real,
    settled,
)
from llgrad.ir.dtype import COMPLEX64, COMPLEX128, DType, complex_dtype, is_complex, real_dtype
from llgrad.ir.ops import Op
from llgrad.ir.uop import TRUE, UOp, complex_of, const
from llgrad.lower.complex import on_parts
from llgrad.lower.complex.arithmetic import over_real, product
from llgrad.lower.complex.functions import WHOLE_POWERS
from llgrad.numpy.complex_formulas import formula
from llgrad.ops.elementwise import is_finite, is_infinite, is_nan

_NOT_FINITE = "a complex number isn't finite"
_ONE = const(1, COMPLEX128)


def as_node(t: LoopContext, value: Any, dtype: DType = COMPLEX128) -> UOp:
    """Any number, as a COMPLEX node."""
    parts = (value.real, value.imag) if is_complex_number(value) else (value, 0.0)
    return complex_of(*[as_element(t, part, real_dtype(dtype)) for part in parts])


def from_node(node: UOp, is_numpy: bool = True) -> Any:
    """The number for a node that may have complex operations in it."""
    node, dtype = on_parts(node), real_dtype(node.dtype)
    kind = dtype.type if is_numpy else float if dtype.kind == "f" else bool
    if not is_complex(node.dtype):
        return settled(kind, node)
    return Complex(*[settled(kind, part) for part in node.src])


def _is_number(value: Any) -> bool:
    return is_complex_number(value) or is_real(value) or type(value) is Mixed


def _numbers_rule(*functions: Any, needs_complex: bool = True) -> Callable[[Any], None]:
    """Register a rule for calls on numbers, some of which are run-time values.

    The rule gets the numbers' types, and then the numbers. For a complex number, the type is that
    of its parts.
    """

    def register(implementation: Callable[..., Any]) -> None:
        @loop_rule(*functions)
        def apply(t: LoopContext, /, *args: Any) -> Any:
            is_unknown = any(type(x) is Complex or is_dynamic(x) for x in args)
            has_complex = not needs_complex or any(map(is_complex_number, args))
            if not (is_unknown and has_complex and all(map(_is_number, args))):
                return DECLINED
            if implementation.__code__.co_argcount != 2 + len(args):
                raise Limit(f"{functions[0].__name__} of {len(args)} numbers")

            def operate(*reals: Any) -> Any:
                if not all(map(is_real, reals)):
                    raise Limit("an operand that is no number")
                return implementation(t, [lift(t, x).kind for x in reals], *args)

            return for_each_option(
                t, operate, *[x.real if is_complex_number(x) else x for x in args]
            )

    return register


def _numpy_dtype(kinds: list[type], a: Any, b: Any) -> DType | None:
    """The complex dtype in which NumPy computes an operator, or None if Python computes it."""
    takes_float = kinds == [float, np.float64] and not is_complex_number(b)  # which is a float
    if takes_float or all(kind in PYTHON_DTYPES for kind in kinds):
        return None
    return np.result_type(1j, *[dtype_of(kind) for kind in kinds if kind not in PYTHON_DTYPES])


def _times(a: UOp, b: UOp) -> UOp:
    return complex_of(*product((a.real, a.imag), (b.real, b.imag)))


def _over(a: UOp, b: UOp) -> UOp:
    """Complex division as Python rounds it: by dividing, where NumPy multiplies by a reciprocal."""
    (real, imag), below = over_real((a.real, a.imag), (b.real, b.imag))
    return complex_of(real / below, imag / below)


def _power(t: LoopContext, z: UOp, exponent: UOp) -> UOp:
    """Python's complex power, which multiplies out a small whole exponent, starting from 1."""
    n, imag = exponent.src
    if n.op is Op.CONST and imag is imag.like(0) and abs(n.arg) <= WHOLE_POWERS and not n.arg % 1:
        result, count = _ONE, int(abs(n.arg))
        for bit in range(count.bit_length()):
            result, z = _times(result, z) if count >> bit & 1 else result, _times(z, z)
        return _over(_ONE, result) if n.arg < 0 else result
    _check(t, z.real.ne(0) | z.imag.ne(0) | imag.eq(0), BY_ZERO)
    return on_parts(z.apply(Op.POW, exponent))


def _check(t: LoopContext, condition: UOp, reason: str = _NOT_FINITE) -> None:
    t.builder.check(condition, reason)


def _with_real(t: LoopContext, name: str, x: UOp, y: UOp, is_first: bool) -> UOp:
    """Arithmetic between a complex and a real number, as in Python 3.14 and later.

    The real operand has no imaginary part at all, which matters for infinities and signed zeros.
    """
    function, (z, k) = getattr(operator, name), (y, x.real) if is_first else (x, y.real)
    if name in ("add", "sub"):
        return complex_of(
            function(x.real, y.real), -z.imag if is_first and name == "sub" else z.imag
        )
    if name == "truediv" and is_first:
        raise Limit("a real number divided by a complex one")
    _check(t, k.ne(0) if name == "truediv" else TRUE, BY_ZERO)
    return complex_of(function(z.real, k), function(z.imag, k))


def _in_python(t: LoopContext, name: str, a: Any, b: Any) -> UOp:
    x, y = as_node(t, a), as_node(t, b)
    if VERSION >= 14 and name != "pow" and not (is_complex_number(a) and is_complex_number(b)):
        return _with_real(t, name, x, y, is_complex_number(b))
    if name in ("add", "sub"):
        return getattr(operator, name)(x, y)  # type: ignore[no-any-return]
    result = (
        _times(x, y) if name == "mul" else _over(x, y) if name == "truediv" else _power(t, x, y)
    )
    if name != "mul":
        _check(t, is_finite(result))
    elif VERSION >= 14:  # which looks for the infinity in a product of NaNs
        _check(t, ~(is_nan(result.real) & is_nan(result.imag)))
    return result


def _arithmetic(name: str, op: Op) -> None:
    @_numbers_rule(getattr(operator, name), getattr(operator, f"i{name}"), *[pow] * (op is Op.POW))
    def apply(t: LoopContext, kinds: list[type], a: Any, b: Any) -> Any:
        if (dtype := _numpy_dtype(kinds, a, b)) is None:
            return from_node(_in_python(t, name, a, b), is_numpy=False)
        x, y = as_node(t, a, dtype), as_node(t, b, dtype)
        return from_node(_times(x, y) if op is Op.MUL else x.apply(op, y))


def _comparison(name: str, ufunc: np.ufunc) -> None:
    @_numbers_rule(getattr(operator, name))
    def apply(t: LoopContext, kinds: list[type], a: Any, b: Any) -> Any:
        dtype = _numpy_dtype(kinds, a, b)
        if dtype is None and name not in ("eq", "ne"):
            raise Limit("complex numbers have no order")
        x, y = (as_node(t, z, COMPLEX128 if dtype is None else dtype) for z in (a, b))
        if dtype is None and int in kinds:
            _check(t, abs((x, y)[kinds.index(int)].real) < 2.0**53, "an int is no float exactly")
        return from_node(formula(ufunc, x.dtype)(x, y), dtype is not None)


for _name, _op in {
    "add": Op.ADD,
    "sub": Op.SUB,
    "mul": Op.MUL,
    "truediv": Op.DIV,
    "pow": Op.POW,
}.items():
    _arithmetic(_name, _op)
for _name, _ufunc in COMPARISONS.items():
    _comparison(_name, _ufunc)


def _own_node(t: LoopContext, kind: type, z: Any) -> UOp:
    return as_node(t, z, complex_dtype(dtype_of(kind)))


@_numbers_rule(abs)
def _modulus(t: LoopContext, kinds: list[type], z: Any) -> Any:
    size = on_parts(abs(_own_node(t, kinds[0], z)))
    _check(t, is_finite(size) if kinds[0] is float else TRUE)
    return from_node(size, kinds[0] is not float)


def _unary(build: Callable[[UOp], UOp], *functions: Any, gives_own: bool = True) -> None:
    @_numbers_rule(*functions)
    def apply(t: LoopContext, kinds: list[type], z: Any) -> Any:
        return from_node(build(_own_node(t, kinds[0], z)), gives_own and kinds[0] is not float)


def _conjugate(z: Any) -> Any:
    """Stands for the bound method `conjugate` in a trace. It runs only after a break."""
    return z.conjugate()


_unary(operator.neg, operator.neg)
_unary(lambda z: z, operator.pos)
_unary(UOp.conj, _conjugate)
_unary(lambda z: z.ne(0), bool, operator.truth, gives_own=False)
_unary(lambda z: z.eq(0), operator.not_, gives_own=False)


def _maker(kind: type, dtype: DType) -> None:
    @loop_rule(kind)
    def make(t: LoopContext, real: Any = 0, imag: Any = DECLINED) -> Any:
        args = (real,) if imag is DECLINED else (real, imag)
        is_unknown = any(type(x) is Complex or is_dynamic(x) for x in args)
        if not (is_unknown and all(map(_is_number, args))):
            return DECLINED
        if imag is DECLINED:
            return from_node(as_node(t, real, dtype), kind is not complex)
        if any(map(is_complex_number, args)):
            raise Limit("a complex number as a part of another")
        return from_node(
            complex_of(*[as_node(t, x, dtype).real for x in args]), kind is not complex
        )


for _kind, _dtype in {
    complex: COMPLEX128,
    np.complex128: COMPLEX128,
    np.complex64: COMPLEX64,
}.items():
    _maker(_kind, _dtype)


@loop_rule(getattr)
def _attribute(t: LoopContext, z: Any, name: Any, /, *default: Any) -> Any:
    if type(z) is not Complex:
        return DECLINED
    if name in ("real", "imag"):
        return getattr(z, name)
    if name == "conjugate" or (name in ("conj", "item") and z.kind is not complex):
        return partial(complex if name == "item" else _conjugate, z)
    if name not in ("dtype", "shape", "ndim", "size", "itemsize") or z.kind is complex:
        raise Limit(f"{z.kind.__name__}.{name}")
    return getattr(z.kind(), name)


# cmath


def _cmath(function: Any, build: Callable[[UOp], UOp], is_checked: bool = True) -> None:
    @_numbers_rule(function, needs_complex=False)
    def apply(t: LoopContext, kinds: list[type], z: Any) -> Any:
        result = on_parts(build(node := as_node(t, z)))
        _check(t, is_finite(node) & is_finite(result) if is_checked else TRUE)
        return from_node(result, is_numpy=False)


_ELEMENTARY = "sqrt exp log log10 sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh"
for _name in _ELEMENTARY.split():
    _cmath(getattr(cmath, _name), operator.methodcaller("apply", Op[_name.upper()]))
for _name, _test in {"isnan": is_nan, "isinf": is_infinite, "isfinite": is_finite}.items():
    _cmath(getattr(cmath, _name), _test, is_checked=False)
_cmath(cmath.phase, lambda z: z.imag.apply(Op.ATAN2, z.real), is_checked=False)


@loop_rule(cmath.log, is_first=True)
def _logarithm(t: LoopContext, z: Any, base: Any, /) -> Any:
    return t.call(operator.truediv, [t.call(cmath.log, (x,)) for x in (z, base)])


@_numbers_rule(cmath.polar, needs_complex=False)
def _polar(t: LoopContext, kinds: list[type], z: Any) -> Any:
    return t.call(abs, (t.call(complex, (z,)),)), t.call(cmath.phase, (z,))


@_numbers_rule(cmath.rect, needs_complex=False)
def _rectangular(t: LoopContext, kinds: list[type], size: Any, angle: Any) -> Any:
    size = t.call(float, (size,))
    z = Complex(*[t.call(operator.mul, (size, t.call(f, (angle,)))) for f in (math.cos, math.sin)])
    _check(t, is_finite(as_node(t, z)))
    return z
