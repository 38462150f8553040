"""Factorizations, solves and determinants, with their derivatives. The last two axes are a matrix.

Nothing here raises for a singular matrix. A factorization also gives its *margin*: the smallest
fraction of a pivot that survives cancellation. That is 0 if it has failed, and the fronts check it.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import TYPE_CHECKING, Any

import numpy as np

from llgrad.ir.dtype import INT32, INT64, DType, is_complex, real_dtype
from llgrad.ir.graph import toposort
from llgrad.ir.index import Index, high
from llgrad.ir.ops import Op
from llgrad.ir.uop import UOp, complex_of
from llgrad.lower.backend import Backend
from llgrad.lower.composite import Labels, operands_of
from llgrad.lower.kernel import find
from llgrad.lower.linalg import dense
from llgrad.lower.linalg.products import gram
from llgrad.lower.procedure import LoopProcedure
from llgrad.ops.axes import as_number, static
from llgrad.ops.contraction import matmul
from llgrad.ops.creation import eye, full
from llgrad.ops.indexing import gather
from llgrad.ops.movement import coordinate, iota, is_pending, move_axis, reshape, squeeze, triangle
from llgrad.ops.reductions import reduce, size_as, total
from llgrad.ops.wrappers import detach, with_gradient

if TYPE_CHECKING:
    from llgrad.lower.control.writer import LoopArray, LoopWriter

Gradients = Sequence[UOp | None]

# `a @ a.T` computes one triangle if it has this many rows and products. A smaller one is faster as
# a contraction, which needs no mirroring and takes what follows it as its epilogue.
GRAM_ROWS, GRAM_PRODUCTS = 96, 1 << 24


def transposed(a: UOp) -> UOp:
    return move_axis(a, len(a.shape) - 1, len(a.shape) - 2)


def adjoint(a: UOp) -> UOp:
    return transposed(a).conj()


def diagonal_of(a: UOp) -> UOp:
    """The diagonals of square matrices, whose order may be known only at run time."""
    indices = [coordinate(a.shape[:-1], axis) for axis in range(len(a.shape) - 1)]
    return gather(a, [*indices, indices[-1]])


def on_diagonal(a: UOp) -> UOp:
    return coordinate(a.shape[-2:], 0).eq(coordinate(a.shape[-2:], 1))


def folded(a: UOp, upper: bool = False) -> UOp:
    """The gradient of a triangle, from that of the Hermitian matrix that it stands for."""
    both = a + adjoint(a)
    return on_diagonal(a).where(both * 0.5, triangle(both, 0, upper))


def as_matrices(scalars: UOp) -> UOp:
    return reshape(scalars, (*scalars.shape, 1, 1))


def in_conjugates(rule: Callable[[Any, UOp, UOp], UOp]) -> Callable[[Any, UOp, UOp], Gradients]:
    """Adapt a gradient rule of one operand that works on conjugates, as published rules do."""
    return wraps(rule)(lambda self, node, gradient: [rule(self, node, gradient.conj()).conj()])


def with_known_order(a: UOp) -> UOp:
    """Return `a`, and specialize the trace to its order if that is small."""
    order = a.shape[-1]
    is_size = isinstance(order, Index) and find(Op.SIZE, toposort(order))
    if is_size and as_number(order) <= dense.SMALL:
        static(order)  # the trace then starts again
    return a


class _OnMatrices(LoopProcedure):
    longest_exact = dense.SMALL

    def is_opaque(self, shape: Sequence[int]) -> bool:
        return shape[-1] > dense.SMALL

    def has_kernel(self, operands: Sequence[UOp], used: Collection[int], backend: Backend) -> bool:
        return super().has_kernel(operands, used, backend) and 0 not in operands[0].shape

    def expand(self, operands: Sequence[UOp], result: int) -> UOp:
        """The results for matrices with no elements, whose margin is 1."""
        if 0 not in operands[0].shape:
            return super().expand(operands, result)
        return full(self.shape(operands, result), 1, self.dtype(operands, result))


# Triangular solves


@dataclass(frozen=True)
class TriangularSolve(_OnMatrices):
    """`inv(t) @ b`, or `inv(t.T) @ b`. It reads one triangle, and with `unit` not the diagonal."""

    lower: bool
    transposes: bool = False
    unit: bool = False

    labels = Labels(("nn", "nk"), ("nk",))
    is_solve = True

    def loops(self, w: LoopWriter, /, *arrays: LoopArray) -> None:
        t, b, result = arrays
        for x in dense.right_sides(w, b, result):
            lower = self.lower != self.transposes
            dense.solve_triangular(w, t.T if self.transposes else t, x, lower, self.unit)

    def gradient(self, node: UOp, gradient: UOp) -> Gradients:
        t = node.src[0]
        to_b = solve_triangular(t, gradient, self.lower, not self.transposes, self.unit)
        left, right = (node, to_b) if self.transposes else (to_b, node)
        offset = -int(self.unit) if self.lower else int(self.unit)
        return -triangle(matmul(left, transposed(right)), offset, not self.lower), to_b


def solve_triangular(
    t: UOp, b: UOp, lower: bool, transposes: bool = False, unit: bool = False
) -> UOp:
    return TriangularSolve(lower, transposes, unit).result((t, b), 0)


# Cholesky


@dataclass(frozen=True)
class Cholesky(_OnMatrices):
    """The lower factor of a matrix that is given by its lower triangle, and the margin."""

    labels = Labels(("nn",), ("nn", ""))

    def dtype(self, operands: Sequence[UOp], result: int) -> DType:
        return real_dtype(operands[0].dtype) if result else operands[0].dtype

    def loops(self, w: LoopWriter, /, *arrays: LoopArray) -> None:
        a, result, margin = arrays
        with w.cached(result) as factor:
            for i in w.each(a.shape[0]):
                w.copy(factor[i, : i + 1], a[i, : i + 1])
                for j in w.each(i + 1, a.shape[0]):
                    factor[i, j] = 0
            dense.cholesky(w, factor)
            margin[()] = dense.cholesky_margin(w, a, factor)

    @in_conjugates
    def gradient(self, node: UOp, gradient: UOp) -> UOp:
        """The rule of Murray, "Differentiation of the Cholesky decomposition" (2016)."""
        inner = matmul(adjoint(node), gradient)
        inner = on_diagonal(inner).where(inner * 0.5, triangle(inner, 0, False))
        half = solve_triangular(node.conj(), inner, lower=True, transposes=True)
        return folded(solve_triangular(node.conj(), adjoint(half), lower=True, transposes=True))


def cholesky(a: UOp, upper: bool = False) -> tuple[UOp, UOp]:
    """The factor of a matrix that is given by the same triangle, and the margin."""
    a = transposed(a) if upper else a
    factor, margin = (Cholesky().result((a,), at) for at in (0, 1))
    return transposed(factor) if upper else factor, detach(margin)


def solve_cholesky(factor: UOp, b: UOp, lower: bool) -> UOp:
    first, second = (factor, factor.conj()) if lower else (factor.conj(), factor)
    return solve_triangular(second, solve_triangular(first, b, lower, not lower), lower, lower)


# LU


@dataclass(frozen=True)
class LU(_OnMatrices):
    """Both factors in one matrix, the pivots as LAPACK gives them but from 0, and the margin."""

    labels = Labels(("nn",), ("nn", "n", ""))

    def dtype(self, operands: Sequence[UOp], result: int) -> DType:
        return (operands[0].dtype, INT32, real_dtype(operands[0].dtype))[result]

    def loops(self, w: LoopWriter, /, *arrays: LoopArray) -> None:
        a, result, pivots, margin = arrays
        with w.cached(result) as lu:
            w.copy(lu, a)
            dense.factor_lu(w, lu, pivots)
            margin[()] = dense.lu_margin(w, a, lu)

    def gradient(self, node: UOp, gradient: UOp) -> Gradients:
        lower, upper = _factors(node)
        inner = triangle(matmul(transposed(lower), triangle(gradient, -1, False)), -1, False)
        inner += triangle(matmul(triangle(gradient, 0, True), transposed(upper)), 0, True)
        inner = transposed(solve_triangular(node, transposed(inner), lower=False))
        return [solve_lu(lower, self.result(operands_of(node), 1), inner, transposes=True)]


def _factors(lu: UOp) -> tuple[UOp, UOp]:
    return on_diagonal(lu).where(1, triangle(lu, -1, False)), triangle(lu, 0, True)


def factor_lu(a: UOp) -> tuple[UOp, UOp, UOp]:
    lu, pivots, margin = (LU().result((a,), at) for at in range(3))
    return lu, pivots, detach(margin)


@dataclass(frozen=True)
class LUSolve(_OnMatrices):
    """`inv(a) @ b` or `inv(a.T) @ b`, from the factors and the pivots of `a`."""

    transposes: bool

    labels = Labels(("nn", "n", "nk"), ("nk",))
    is_solve = True

    def loops(self, w: LoopWriter, /, *arrays: LoopArray) -> None:
        lu, pivots, b, result = arrays
        for x in dense.right_sides(w, b, result):
            dense.solve_lu(w, lu, pivots, x, self.transposes)

    def gradient(self, node: UOp, gradient: UOp) -> Gradients:
        lu, pivots, b = node.src
        to_b = solve_lu(lu, pivots, gradient, not self.transposes)
        # The solution of the plain system, and the right side of the transposed one.
        x, y = (to_b, b) if self.transposes else (node, gradient)
        y = solve_triangular(lu, y, lower=False, transposes=True)
        to_upper = matmul(y, transposed(x))
        y = solve_triangular(lu, y, lower=True, transposes=True, unit=True)
        to_lower = matmul(y, transposed(matmul(_factors(lu)[1], x)))
        return -(triangle(to_upper, 0, True) + triangle(to_lower, -1, False)), None, to_b


def are_pivots(pivots: UOp) -> UOp:
    """Whether each element is a pivot that `factor_lu` could give."""
    given = pivots.cast(INT64)
    return (iota(pivots.shape) <= given) & (given < size_as(pivots.shape[0], INT64))


def solve_lu(lu: UOp, pivots: UOp, b: UOp, transposes: bool = False) -> UOp:
    return LUSolve(transposes).result((lu, pivots, b), 0)


# What is computed from LU. The rules of these skip the factors' own, which take cubic time.


def _factored(a: UOp, nudged: bool) -> tuple[UOp, UOp]:
    """The LU factors and pivots. If `nudged`, a zero pivot becomes the size of a rounding error."""
    lu, pivots, _ = factor_lu(a)
    if nudged:
        scale = reduce(abs(lu), Op.MAX, (len(a.shape) - 2, len(a.shape) - 1))
        error = scale.eq(0).where(1, scale) * float(np.finfo(a.dtype).eps)
        lu = (on_diagonal(lu) & lu.eq(0)).where(error.cast(a.dtype), lu)
    return lu, pivots


def solve(a: UOp, b: UOp, transposes: bool = False, nudged: bool = False) -> UOp:
    value = solve_lu(*_factored(a, nudged), b, transposes)
    return with_gradient(value, (a, b), _solve_gradient, transposes, nudged)


def _solve_gradient(node: UOp, gradient: UOp, transposes: bool, nudged: bool) -> Gradients:
    to_b = solve(node.src[1], gradient, not transposes, nudged)
    left, right = (node, to_b) if transposes else (to_b, node)
    return -matmul(left, transposed(right)), to_b


def inverse(a: UOp, nudged: bool = False) -> UOp:
    value = solve_lu(*_factored(a, nudged), eye(a.shape[-1], a.shape[-1], a.dtype))
    return with_gradient(value, (a,), _inverse_gradient)


def _inverse_gradient(node: UOp, gradient: UOp) -> Gradients:
    return [-matmul(matmul(transposed(node), gradient), transposed(node))]


def _signed_pivots(a: UOp, nudged: bool) -> UOp:
    """The factors of the determinant."""
    lu, pivots = _factored(a, nudged)
    stays = pivots.cast(INT64).eq(coordinate(pivots.shape, len(pivots.shape) - 1))
    return stays.where(diagonal_of(lu), -diagonal_of(lu))


def _sign_and_logarithm(factors: UOp) -> tuple[UOp, UOp]:
    sizes, last = abs(factors), (len(factors.shape) - 1,)
    signs = (factors < 0).where(-1, factors.like(1)) if factors.dtype.kind == "f" else None
    signs = sizes.eq(0).where(0, signs or factors / sizes.cast(factors.dtype))
    return squeeze(reduce(signs, Op.MUL, last), last), squeeze(
        total(sizes.apply(Op.LOG), last), last
    )


def slogdet(a: UOp) -> tuple[UOp, UOp]:
    sign, logarithm = _sign_and_logarithm(_signed_pivots(a, False))
    if is_complex(a.dtype):
        sign = with_gradient(sign, (a,), _sign_gradient)
    return sign, with_gradient(logarithm, (a,), _logarithm_gradient)


def _logarithm_gradient(node: UOp, gradient: UOp) -> Gradients:
    a = node.src[1]
    return [as_matrices(gradient).cast(a.dtype) * transposed(inverse(a))]


def _sign_gradient(node: UOp, gradient: UOp) -> Gradients:
    turn = (gradient * node).imag
    return _logarithm_gradient(node, complex_of(turn.like(0), turn))


def determinant(a: UOp, nudged: bool = False) -> UOp:
    """The determinant. Beyond order 2 it goes through logarithms, so no product overflows."""
    factors, last = _signed_pivots(a, nudged), (len(a.shape) - 2,)
    if high(a.shape[-1]) <= 2:
        value = squeeze(reduce(factors, Op.MUL, last), last)
    else:
        sign, logarithm = _sign_and_logarithm(factors)
        value = sign * logarithm.apply(Op.EXP).cast(a.dtype)
    return with_gradient(value + 0, (a,), _determinant_gradient)  # which makes -0.0 plain zero


def _determinant_gradient(node: UOp, gradient: UOp) -> Gradients:
    """The cofactors. For a singular matrix, those of a nearby regular one."""
    a = node.src[1]
    return [as_matrices(gradient * determinant(a, True)) * transposed(inverse(a, True))]


# Products


@dataclass(frozen=True)
class Gram(_OnMatrices):
    """`a @ a.T`, or `a.T @ a`."""

    transposes: bool

    @property
    def labels(self) -> Labels:
        return Labels(("kn" if self.transposes else "nk",), ("nn",))

    def expand(self, operands: Sequence[UOp], result: int) -> UOp:
        a = transposed(operands[0]) if self.transposes else operands[0]
        return matmul(a, transposed(a))

    def has_kernel(self, operands: Sequence[UOp], used: Collection[int], backend: Backend) -> bool:
        return backend.registers is not None and backend.registers.nbytes > 0  # not on a GPU

    def loops(self, w: LoopWriter, /, *arrays: LoopArray) -> None:
        gram(w, arrays[0].T if self.transposes else arrays[0], arrays[1])

    def gradient(self, node: UOp, gradient: UOp) -> Gradients:
        a, both = node.src[0], gradient + transposed(gradient)
        return [matmul(a, both) if self.transposes else matmul(both, a)]


def product(a: UOp, b: UOp) -> UOp:
    """`matmul`, which computes one triangle if one factor is the other's transpose."""
    if min(len(a.shape), len(b.shape)) >= 2 and a.dtype.kind in "fc" and a.dtype.itemsize >= 4:
        rows, depth = (n if isinstance(n, int) else 0 for n in a.shape[-2:])
        is_large = rows >= GRAM_ROWS and rows * rows * depth >= GRAM_PRODUCTS and depth >= rows // 4
        if is_large and (transposed(a) is b or transposed(b) is a):
            transposes = is_pending(a, Op.PERMUTE) and not is_pending(b, Op.PERMUTE)
            return Gram(transposes).result((b if transposes else a,), 0)
    return matmul(a, b)


def power(a: UOp, exponent: int) -> UOp:
    """A positive power of a matrix, by repeated squaring."""
    if exponent == 1:
        return a
    half = power(matmul(a, a), exponent // 2)
    return matmul(half, a) if exponent % 2 else half
