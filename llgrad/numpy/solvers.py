"""Factorizations, solves and determinants: those of `np.linalg`, and of `scipy.linalg`."""

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from llgrad.engine.cell import this_thread
from llgrad.engine.device import Device
from llgrad.ir.dtype import BOOL, FLOAT64, INT32, INT64, DType, real_dtype
from llgrad.ir.index import high
from llgrad.ir.ops import Size
from llgrad.ir.uop import GRAD, MAPPED, UOp, const, number_of
from llgrad.lower.linalg.dense import SLIMMEST
from llgrad.numpy.base import Array, Unsupported, arranged, fresh, result
from llgrad.numpy.dispatch import implements
from llgrad.numpy.operands import arrays, as_array, device_of, integer
from llgrad.numpy.products import dot
from llgrad.ops import linalg
from llgrad.ops.axes import as_number
from llgrad.ops.creation import eye
from llgrad.ops.failures import INDEFINITE, NOT_FINITE, SINGULAR, Condition, checked
from llgrad.ops.movement import coordinate, expand, narrow, squeeze, unsqueeze

RESULTS: Any = np.linalg._linalg  # has the classes of named results

# By the bytes of a float: a pivot with less margin may be zero in LAPACK's order of operations.
DOUBTFUL = {4: 2.0**-21, 8: 2.0**-43}


def can_ask_numpy(*nodes: UOp) -> bool:
    """Whether the plain function can still run in place of a graph whose check has failed."""
    if (trace := this_thread.trace) is None:  # NumPy can't be given one example of a `vmap`
        return not any(x.flags & (GRAD | MAPPED) for x in nodes)
    return trace.may_abandon and not any(x.flags & GRAD for x in nodes)


def _has_pivots(margin: UOp, message: str, *operands: UOp) -> Condition:
    """The condition that a factorization's pivots are clear of zero.

    A matrix that is nearly singular, or isn't finite, is left to NumPy. Its result, and whether it
    raises, then depend on NumPy's LAPACK.
    """
    return margin > (DOUBTFUL[margin.dtype.itemsize] if can_ask_numpy(*operands) else 0), message


def _fitted(x: UOp, axis: int, extent: Size) -> UOp:
    """`x` with `extent` as the length of an axis, which must be equal to it."""
    if as_number(x.shape[axis]) != as_number(extent):
        raise Unsupported("extents that differ")
    return narrow(x, len(x.shape) + axis, 0, extent)


def _square(a: UOp) -> UOp:
    if len(a.shape) < 2:
        raise Unsupported("an array that is no matrix")
    return linalg.with_known_order(_fitted(a, -1, a.shape[-2]))


def _as_columns(b: UOp, order: Size) -> UOp:
    if not b.shape:
        raise Unsupported("a scalar")
    return _fitted(unsqueeze(b, 1) if len(b.shape) == 1 else b, -2, order)


def _shaped_as(x: UOp, b: UOp) -> UOp:
    return squeeze(x, (len(x.shape) - 1,)) if len(b.shape) == 1 else x


# NumPy's


def result_dtype(given: Sequence[Array]) -> DType:
    if any(x.dtype.kind == "f" and x.itemsize < 4 for x in given):
        raise Unsupported("float16")
    return np.result_type(*[x.dtype if x.dtype.kind in "fc" else FLOAT64 for x in given])


def _widened(*values: Any) -> tuple[list[UOp], DType, Device]:
    """The operands in double precision, as NumPy computes, and the dtype to round the result to."""
    given = arrays(*values)
    dtype, device = result_dtype(given), device_of(given)
    wide = np.result_type(dtype, FLOAT64) if device.renderer.has_float64 else dtype
    return [x.uop.cast(wide) for x in given], dtype, device


@implements(np.linalg.cholesky)
def _cholesky(a: Any, /, *, upper: Any = False) -> Array:
    (matrix,), dtype, device = _widened(a)
    factor, margin = linalg.cholesky(_square(matrix), bool(upper))
    conditions = [_has_pivots(margin, INDEFINITE, matrix)]
    return fresh(checked([factor.cast(dtype)], conditions, device)[0], device)


def _is_regular(a: UOp, *others: UOp) -> Condition:
    return _has_pivots(linalg.factor_lu(a)[2], SINGULAR, a, *others)


@implements(np.linalg.solve)
def _solve(a: Any, b: Any) -> Array:
    (matrix, side), dtype, device = _widened(a, b)
    matrix = _square(matrix)
    x = _shaped_as(linalg.solve(matrix, _as_columns(side, matrix.shape[-1])), side)
    return fresh(checked([x.cast(dtype)], [_is_regular(matrix, side)], device)[0], device)


@implements(np.linalg.inv)
def _inverse(a: Any) -> Array:
    (matrix,), dtype, device = _widened(a)
    value = linalg.inverse(matrix := _square(matrix)).cast(dtype)
    return fresh(checked([value], [_is_regular(matrix)], device)[0], device)


def _of_pivots(a: UOp, device: Device, *results: tuple[UOp, float]) -> list[UOp]:
    """Finish some determinants. Each comes with the value that it takes if a pivot is zero.

    Any other matrix that isn't finite is left to NumPy.
    """
    if not can_ask_numpy(a):
        return [value for value, _ in results]
    margin = linalg.factor_lu(a)[2]
    values = [margin.eq(0).where(if_singular, value) for value, if_singular in results]
    return checked(values, [(margin.ne(SLIMMEST), NOT_FINITE)], device)


@implements(np.linalg.det)
def _determinant(a: Any) -> Array:
    (matrix,), dtype, device = _widened(a)
    value = linalg.determinant(matrix := _square(matrix)).cast(dtype)
    return result(_of_pivots(matrix, device, (value, 0))[0], device)


@implements(np.linalg.slogdet)
def _slogdet(a: Any) -> Any:
    (matrix,), dtype, device = _widened(a)
    sign, logarithm = linalg.slogdet(matrix := _square(matrix))
    sign, logarithm = sign.cast(dtype), logarithm.cast(real_dtype(dtype))
    parts = _of_pivots(matrix, device, (sign, 0), (logarithm, -np.inf))
    return RESULTS.SlogdetResult(*[result(part, device) for part in parts])


@implements(np.linalg.matrix_power)
def _matrix_power(a: Any, n: Any) -> Array:
    given, n = as_array(a), integer(n)
    matrix = _square((_inverse(given) if n < 0 else given).uop)
    if n == 1:
        return given
    unit = expand(eye(matrix.shape[-1], matrix.shape[-1], matrix.dtype), matrix.shape)
    return fresh(linalg.power(matrix, abs(n)) if n else unit, device_of((given,)))


@implements(np.linalg.multi_dot)
def _multi_dot(factors: Any) -> Array:
    """`np.linalg.multi_dot`, in the order that takes the fewest multiplications."""
    given = arrays(*factors)
    if len(given) < 2 or any(x.ndim != 2 for x in given[1:-1]) or {0, 3} & {x.ndim for x in given}:
        raise Unsupported("operands that are no matrices")
    ends = [
        high(x.uop.shape[at]) if x.ndim == 2 else 1 for x, at in ((given[0], 0), (given[-1], 1))
    ]
    sizes = [ends[0], *[high(x.uop.shape[0]) for x in given[1:]], ends[1]]

    @cache
    def best(first: int, end: int) -> tuple[int, int]:
        """The cost of some factors' product, and where to split them."""
        area, splits = sizes[first] * sizes[end], range(first + 1, end)
        costs = [best(first, k)[0] + best(k, end)[0] + area * sizes[k] for k in splits]
        return min(zip(costs, splits), default=(0, 0))

    def product(first: int, end: int) -> Array:
        split = best(first, end)[1]
        return dot(product(first, split), product(split, end)) if split else given[first]

    return product(0, len(given))


# SciPy's. These compute in the operands' own precision, and take one matrix at a time.

_GENERAL, _HERMITIAN = (None, "gen", "general"), ("her", "hermitian")


class _LinearSystem:
    """The operands of one of SciPy's functions: a square matrix, and any right side."""

    def __init__(self, overwrites: Any, check_finite: Any, *values: Any) -> None:
        given = arrays(*values)
        # Under a derivative, not overwriting is allowed.
        if overwrites and not any(x.uop.flags & GRAD for x in given):
            raise Unsupported("overwriting")
        if any(x.ndim > 2 or x.itemsize < 4 or not x.size for x in given):
            raise Unsupported("a batch, a narrow dtype or no elements")
        dtype, self.device = result_dtype(given), device_of(given)
        self.nodes = [x.uop.cast(dtype) for x in given]
        self.a = _square(self.nodes[0])
        finite = [(x - x).eq(0) for x in self.nodes] if check_finite else []
        self._conditions = [(holds, NOT_FINITE) for holds in finite]

    @property
    def b(self) -> UOp:
        return _as_columns(self.nodes[1], self.a.shape[0])

    def is_unread(self, lower: Any) -> UOp:
        """A mask of the triangle that isn't read."""
        row, column = (coordinate(self.a.shape, axis) for axis in (0, 1))
        return row < column if lower else column < row

    def require(self, condition: Condition) -> None:
        self._conditions.append(condition)

    def results(self, *values: UOp, by_columns: bool = True) -> list[Array]:
        """Results as Arrays. Those that come from LAPACK are column-major."""
        found = checked(values, self._conditions, self.device)
        order = (1, 0) if by_columns else None
        return [arranged(x, self.device, order if x.shape[1:] else None) for x in found]

    def solution(self, x: UOp, by_columns: bool = True) -> Array:
        return self.results(_shaped_as(x, self.nodes[1]), by_columns=by_columns)[0]

    def cholesky(self, lower: Any) -> UOp:
        factor, margin = linalg.cholesky(self.a, not lower)
        self.require(_has_pivots(margin, INDEFINITE, *self.nodes))
        return factor


def _transposition(trans: Any, a: UOp) -> tuple[UOp, bool]:
    """The matrix, conjugated if that is asked for, and whether to transpose it."""
    kind = "NTC".index(trans) if trans in ("N", "T", "C") else (0, 1, 2).index(integer(trans))
    return a.conj() if kind == 2 else a, kind > 0


@implements("scipy.linalg.solve_triangular")
def _solve_triangular(
    a: Any,
    b: Any,
    trans: Any = 0,
    lower: Any = False,
    unit_diagonal: Any = False,
    overwrite_b: Any = False,
    check_finite: Any = True,
) -> Array:
    x = _LinearSystem(overwrite_b, check_finite, a, b)
    matrix, transposes = _transposition(trans, x.a)
    if not unit_diagonal:
        x.require((linalg.diagonal_of(x.a).ne(0), SINGULAR))
    return x.solution(
        linalg.solve_triangular(matrix, x.b, bool(lower), transposes, bool(unit_diagonal))
    )


@cache
def _is_cholesky_lapacks() -> bool:
    """Whether SciPy gives LAPACK's own factor, as it does before 1.18."""
    return bool(import_module("scipy.linalg").cholesky(np.eye(2)).flags.f_contiguous)


@implements("scipy.linalg.cholesky")
def _scipy_cholesky(
    a: Any, lower: Any = False, overwrite_a: Any = False, check_finite: Any = True
) -> Array:
    x = _LinearSystem(overwrite_a, check_finite, a)
    return x.results(x.cholesky(lower), by_columns=_is_cholesky_lapacks())[0]


@implements("scipy.linalg.cho_factor")
def _cho_factor(
    a: Any, lower: Any = False, overwrite_a: Any = False, check_finite: Any = True
) -> Any:
    """`cho_factor`. LAPACK leaves the other triangle as it was, and later SciPys clear it."""
    x = _LinearSystem(overwrite_a, check_finite, a)
    if _is_cholesky_lapacks():
        return x.results(x.is_unread(lower).where(x.a, x.cholesky(lower)))[0], lower
    flag = const(bool(lower), BOOL if isinstance(lower, bool) else as_array(lower).dtype)
    return x.results(x.cholesky(lower), by_columns=False)[0], fresh(flag, x.device)


@implements("scipy.linalg.cho_solve")
def _cho_solve(
    c_and_lower: Any, b: Any, overwrite_b: Any = False, check_finite: Any = True
) -> Array:
    factor, lower = c_and_lower
    if isinstance(lower, Array) and (known := number_of(lower.uop)) is not None:
        lower = known
    x = _LinearSystem(overwrite_b, check_finite, factor, b)
    return x.solution(linalg.solve_cholesky(x.a, x.b, bool(lower)))


@implements("scipy.linalg.lu_factor")
def _lu_factor(a: Any, overwrite_a: Any = False, check_finite: Any = True) -> Any:
    """`lu_factor`. A singular matrix is no error, since SciPy only warns."""
    x = _LinearSystem(overwrite_a, check_finite, a)
    if can_ask_numpy(x.a):
        x.require(_is_regular(x.a))
    return tuple(x.results(*linalg.factor_lu(x.a)[:2]))


@implements("scipy.linalg.lu_solve")
def _lu_solve(
    lu_and_piv: Any, b: Any, trans: Any = 0, overwrite_b: Any = False, check_finite: Any = True
) -> Array:
    lu, given = lu_and_piv
    x, pivots = _LinearSystem(overwrite_b, check_finite, lu, b), as_array(given).uop
    if pivots.dtype not in (INT32, INT64) or len(pivots.shape) != 1 or isinstance(trans, str):
        raise Unsupported("these pivots, or trans as a letter")
    pivots, (matrix, transposes) = _fitted(pivots, -1, x.a.shape[0]), _transposition(trans, x.a)
    x.require((linalg.are_pivots(pivots), "a pivot is out of range"))
    return x.solution(linalg.solve_lu(matrix, pivots, x.b, transposes))


@implements("scipy.linalg.solve")
def _scipy_solve(
    a: Any,
    b: Any,
    lower: Any = False,
    overwrite_a: Any = False,
    overwrite_b: Any = False,
    check_finite: Any = True,
    assume_a: Any = None,
    transposed: Any = False,
) -> Array:
    x = _LinearSystem(overwrite_a or overwrite_b, check_finite, a, b)
    if transposed and (x.a.dtype.kind == "c" or assume_a not in _GENERAL):
        raise Unsupported("transposed=True, for a matrix that is complex or special")
    if assume_a in ("pos", "positive definite"):
        return x.solution(linalg.solve_cholesky(x.cholesky(lower), x.b, bool(lower)), False)
    matrix = x.a
    if assume_a in ("sym", "symmetric") or (assume_a in _HERMITIAN and x.a.dtype.kind == "f"):
        matrix = x.is_unread(lower).where(linalg.transposed(x.a), x.a)
    elif assume_a not in _GENERAL:
        raise Unsupported(f"assume_a={assume_a!r}")
    x.require(_is_regular(matrix, x.b))
    return x.solution(linalg.solve(matrix, x.b, bool(transposed)), by_columns=False)


@implements("scipy.linalg.det")
def _scipy_determinant(a: Any, overwrite_a: Any = False, check_finite: Any = True) -> Array:
    x = _LinearSystem(overwrite_a, check_finite, a)
    if real_dtype(x.a.dtype) != FLOAT64:
        raise Unsupported("single precision")
    return x.results(*_of_pivots(x.a, x.device, (linalg.determinant(x.a), 0)))[0][()]


@implements("scipy.linalg.inv")
def _scipy_inverse(a: Any, overwrite_a: Any = False, check_finite: Any = True) -> Array:
    x = _LinearSystem(overwrite_a, check_finite, a)
    x.require(_is_regular(x.a))
    return x.results(linalg.inverse(x.a), by_columns=False)[0]
