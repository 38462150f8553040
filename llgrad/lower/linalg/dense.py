"""Triangular solves, Cholesky's factorization, and LU with partial pivoting. All work in place.

A small matrix gets the textbook's loops. A larger one gets those on narrow panels, and is otherwise
halved recursively, so that nearly all the work is in products (Toledo, 1997). One loop over the
panels does the recursion: see `_panels`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from llgrad.ir.dtype import INT64, is_complex, real_dtype
from llgrad.ir.index import high, least
from llgrad.ir.ops import Op, Size
from llgrad.ir.uop import UOp
from llgrad.lower.linalg.products import Multiplier, fma, minus_dot
from llgrad.lower.machine import at_least

if TYPE_CHECKING:
    from llgrad.lower.control.writer import LoopArray, LoopWriter

SMALL = 32  # up to this order, products would cost more than they save
PANEL = 8  # columns, a power of two. Wider panels need fewer products, and are slower themselves
UNROLLED_ELEMENTS = 16  # of the right sides that get no loop. More would be slow to compile
SLIMMEST = 2.0**-100  # a margin that is positive in any float, and below any rounding error


def _is_small(w: LoopWriter, order: Size) -> bool:
    return w.usual(order) <= SMALL


def _panels(w: LoopWriter, order: Size) -> Iterator[tuple[Size, Size, Size]]:
    """Yield each panel's start and end, and the width of the finished block that ends with it.

    That width is the largest power of two that divides the end. The recursion would now use this
    block to update the next one of the same width.
    """
    for start in w.range(0, order, PANEL, unrolled=1):
        end = least(start + PANEL, order)
        yield start, end, w.index((w.value(end) & -w.value(end)) - 1, order) + 1


def _over(x: UOp, divisor: UOp) -> UOp:
    """`x / divisor`. A real one is rounded once, so equal rows of a singular matrix cancel."""
    return x * (1 / divisor) if is_complex(x.dtype) else x / divisor


def _magnitude(x: UOp) -> UOp:
    return abs(x.real) + abs(x.imag) if is_complex(x.dtype) else abs(x)


# Triangular solves


def right_sides(w: LoopWriter, b: LoopArray, x: LoopArray) -> Iterator[LoopArray]:
    """Copy `b` into `x`, and yield `x`: whole, or a column at a time if that fits in registers."""
    if not x[:, :1].fits_registers:
        w.copy(x, b)
        yield x
        return
    for j in w.each(x.shape[1], unrolled=UNROLLED_ELEMENTS // high(x.shape[0])):
        with w.cached(x[:, j : j + 1]) as column:
            w.copy(column, b[:, j : j + 1])
            yield column


def solve_triangular(w: LoopWriter, t: LoopArray, x: LoopArray, lower: bool, unit: bool) -> None:
    """`x = inv(t) @ x`. With `unit`, the diagonal is taken to be ones."""
    if not lower:
        t, x = t.flipped(0, 1), x.flipped(0)
    if _is_small(w, x.shape[0]) or x.shape[1] == 1:
        _substitute(w, t, x, unit)
    else:
        _substitute_in_blocks(w, Multiplier(w, t, x), t, x, unit)


def _substitute(w: LoopWriter, t: LoopArray, x: LoopArray, unit: bool) -> None:
    """Forward substitution: along the rows of `t` or down its columns, as its memory runs."""
    n = x.shape[0]
    by_rows = t.has_contiguous_rows or _is_small(w, n)
    for j in w.each(x.shape[1], unrolled=1):
        with w.cached(x[:, j]) as column:
            for i in w.range(n):
                rest = minus_dot(w, column[i], t[i, :i], column[:i]) if by_rows else column[i]
                value = column[i] = rest if unit else _over(rest, t[i, i])
                for below in () if by_rows else w.each(i + 1, n):
                    column[below] = fma(-t[below, i], value, column[below])


def _substitute_in_blocks(
    w: LoopWriter, products: Multiplier, t: LoopArray, x: LoopArray, unit: bool
) -> None:
    """Forward substitution by panels, with matrix products for the updates.

    `t` may have more rows than columns, if those are a power of two. The solution's products with
    the extra rows are then subtracted from the same rows of `x`.
    """
    m, n = t.shape
    for start, end, half in _panels(w, n):
        _substitute(w, t[start:end, start:end], x[start:end], unit)
        done, rows = slice(end - half, end), slice(end, least(end + half, n) + end // n * (m - n))
        products.add(x[rows], t[rows, done], x[done], negated=True)


# Cholesky


def cholesky(w: LoopWriter, a: LoopArray) -> None:
    """Factor a matrix's lower triangle in place. A pivot that isn't positive leaves a zero."""
    n = a.shape[0]
    if _is_small(w, n):
        return _cholesky_by_rows(w, a)
    products = Multiplier(w, a, a)
    for start, end, half in _panels(w, n):
        _cholesky_by_rows(w, a[start:end, start:end])
        panel = slice(start, start + PANEL)  # only a whole one has rows below it
        _substitute(w, a[panel, panel].conj(), a[end:, panel].T, unit=False)
        done, following = slice(end - half, end), slice(end, least(end + half, n))
        factors = a[end:, done], a[following, done].T.conj()
        products.add(a[end:, following], *factors, negated=True, lower=True)


def _cholesky_by_rows(w: LoopWriter, a: LoopArray) -> None:
    for i in w.range(a.shape[0]):
        for j in w.range(i):
            a[i, j] = _over(minus_dot(w, a[i, j], a[i, :j], a[j, :j].conj()), a[j, j])
        square = minus_dot(w, a[i, i], a[i, :i], a[i, :i].conj()).real
        a[i, i] = (square < 0).where(0, square).apply(Op.SQRT).cast(a.dtype)


def cholesky_margin(w: LoopWriter, a: LoopArray, factor: LoopArray) -> UOp:
    """The least ratio of a pivot to its diagonal element, which measures cancellation."""
    share = lambda k: _share(factor[k, k].real * factor[k, k].real, a[k, k].real)
    return w.fold(Op.MIN, real_dtype(a.dtype), a.shape[0], share)


def _share(part: UOp, whole: UOp) -> UOp:
    """`part / whole` as a margin: 0 for a zero pivot, and `SLIMMEST` for one that isn't finite."""
    share = (part < whole).where(at_least(part / whole, SLIMMEST), 1)
    return part.eq(0).where(0, (part < math.inf).where(share, SLIMMEST))


# LU


def factor_lu(w: LoopWriter, a: LoopArray, pivots: LoopArray) -> None:
    """As LAPACK's getrf. Row k has been swapped with row `pivots[k]`, for each k in turn."""
    n = a.shape[0]
    if _is_small(w, n):
        return _eliminate(w, a, pivots, 0)
    products, columns = Multiplier(w, a, a), w.empty(a.dtype, (PANEL, n))
    for start, end, half in _panels(w, n):
        panel = columns.T[start:, : end - start]
        _copy_panel(w, panel, a[start:, start:end])
        _eliminate(w, panel, pivots[start:], start)
        for k in w.range(start, end):
            swap_rows(w, a, k, pivots[k])
        _copy_panel(w, a[start:, start:end], panel)
        rest, done = a[end - half :], slice(end - half, end)
        _substitute_in_blocks(w, products, rest[:, done], rest[:, end : least(end + half, n)], True)


def _copy_panel(w: LoopWriter, target: LoopArray, source: LoopArray) -> None:
    """Copy `PANEL` columns. If there are fewer, the last one is copied again, to avoid a branch."""
    columns = [least(j, source.shape[1] - 1) for j in range(PANEL)]
    for i in w.range(source.shape[0]):
        for j in columns:
            target[i, j] = source[i, j]


def _eliminate(w: LoopWriter, a: LoopArray, pivots: LoopArray, first_row: Size) -> None:
    """Gauss's method, on a matrix that is square or tall."""
    m, n = a.shape
    unrolled = PANEL if isinstance(m, int) else 1  # a panel's every column would get its own loops
    for k in w.range(n, unrolled=unrolled):
        best = _largest(w, a[k:, k]) + w.value(k)
        pivots[k] = (best + w.value(first_row)).cast(pivots.dtype)
        swap_rows(w, a, k, best)
        pivot = a[k, k].eq(0).where(1, a[k, k])  # with a zero, so is all that is below it
        for i in w.each(k + 1, m):
            a[i, k] = _over(a[i, k], pivot)
        column, row, rest = a[k + 1 :, k], a[k, k + 1 :], a[k + 1 :, k + 1 :]
        if not rest.has_contiguous_rows:
            column, row, rest = row, column, rest.T
        for i in w.range(rest.shape[0]):
            factor = -column[i]
            for j in w.each(rest.shape[1]):
                rest[i, j] = fma(factor, row[j], rest[i, j])


def _largest(w: LoopWriter, x: LoopArray) -> UOp:
    """The first position of the largest magnitude."""
    (count,) = x.shape
    most = w.fold(Op.MAX, real_dtype(x.dtype), count, lambda i: _magnitude(x[i]))
    position = lambda i: (_magnitude(x[i]) < most).where(w.value(count), w.value(i))
    return w.fold(Op.MIN, INT64, count, position)


def swap_rows(w: LoopWriter, a: LoopArray, k: Size, other: UOp) -> None:
    """Swap row `k` with row `other`, which is `k` or later.

    Registers can't be indexed, so a matrix that is held in them tests each later row.
    """
    m, n = a.shape
    if a.held is not None:
        for i in w.range(k + 1, m):
            chosen = other.cast(INT64).eq(w.value(i))
            for j in w.range(n):
                a[k, j], a[i, j] = chosen.where(a[i, j], a[k, j]), chosen.where(a[k, j], a[i, j])
        return
    i = w.index(other, m)
    with w.when(w.value(i).ne(w.value(k))):
        for j in w.each(n):
            a[k, j], a[i, j] = a[i, j], a[k, j]


def lu_margin(w: LoopWriter, a: LoopArray, lu: LoopArray) -> UOp:
    """The least share that a pivot has, of the magnitudes of the terms that it is the sum of.

    It is 1 if the first row and column are all NaN, as for missing data. Any method then gives NaN.
    """
    dtype = real_dtype(lu.dtype)

    def share(k: Size) -> UOp:
        terms = w.fold(Op.ADD, dtype, k, lambda j: _magnitude(lu[k, j]) * _magnitude(lu[j, k]))
        return _share(_magnitude(lu[k, k]), terms)

    (n, _), is_small = lu.shape, _is_small(w, lu.shape[0])
    if not is_small:  # a loop that carries nothing can be threaded
        shares = w.empty(dtype, (n,))
        for k in w.each(n):
            shares[k] = share(k)
    margin = w.fold(Op.MIN, dtype, n, share if is_small else shares.__getitem__)
    has_number = lambda k: (a[0, k].eq(a[0, k]) | a[k, 0].eq(a[k, 0])).where(1, margin.like(0))
    return w.fold(Op.MAX, dtype, n, has_number).eq(0).where(1, margin)


def solve_lu(
    w: LoopWriter, lu: LoopArray, pivots: LoopArray, x: LoopArray, transposed: bool
) -> None:
    """As LAPACK's getrs."""
    n = x.shape[0]
    for k in () if transposed else w.range(n):
        swap_rows(w, x, k, pivots[k])
    solve_triangular(w, lu.T if transposed else lu, x, lower=True, unit=not transposed)
    solve_triangular(w, lu.T if transposed else lu, x, lower=False, unit=transposed)
    for k in w.range(n) if transposed else ():
        swap_rows(w, x, n - 1 - k, pivots[n - 1 - k])
