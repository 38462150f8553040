"""Eigenvalues, SVD, QR and least squares, which NumPy computes on the host between two kernels.

The rules are those of Giles (2008), Townsend (2016) and Liao and others (2019). They are built from
ordinary operations and from these results, so they have derivatives in turn.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from llgrad.ir.dtype import BOOL, INT32, DType, complex_dtype, real_dtype
from llgrad.ir.index import least
from llgrad.ir.ops import Shape, Size
from llgrad.ir.uop import GRAD, UOp
from llgrad.lower.composite import Labels, operands_of, results_of
from llgrad.lower.procedure import HostProcedure
from llgrad.ops.axes import static
from llgrad.ops.contraction import matmul
from llgrad.ops.creation import zeros_like
from llgrad.ops.linalg import adjoint, folded, in_conjugates, on_diagonal, solve_triangular
from llgrad.ops.movement import concat, narrow, squeeze, triangle, unsqueeze
from llgrad.ops.reductions import total
from llgrad.ops.wrappers import detach, pass_through, with_gradient


class HostFunction(HostProcedure):
    """A call of a library's function. An extra last result is false if it raised."""

    takes_batches: ClassVar[bool] = True
    real_results: ClassVar[tuple[int, ...]] = ()

    def call(self, *operands: Any) -> Sequence[Any]:
        raise NotImplementedError

    def run(self, operands: Sequence[Any], results: Sequence[Any]) -> None:
        *results, succeeded = results
        if not self.takes_batches:
            cores = [x.shape[x.ndim - len(own) :] for x, own in zip(operands, self.labels.operands)]
            operands = [np.broadcast_to(x, succeeded.shape + y) for x, y in zip(operands, cores)]
        succeeded[...] = True
        for at in [()] if self.takes_batches else np.ndindex(succeeded.shape):
            try:
                values = self.call(*[x[at] for x in operands])
            except Exception:  # the plain function then runs, and raises it again
                succeeded[...] = False
                return
            for result, value in zip(results, values, strict=True):
                result[at] = value

    def dtype(self, operands: Sequence[UOp], result: int) -> DType:
        if result == len(self.labels.results) - 1:
            return BOOL
        return real_dtype(operands[0].dtype) if result in self.real_results else operands[0].dtype

    def domain(self, operands: Sequence[UOp]) -> tuple[Shape, dict[str, Size]]:
        """The batch and the labels' extents, in which k is the lesser of m and n."""
        batch, extents = super().domain(operands)
        if {"m", "n"} <= extents.keys():
            extents.setdefault("k", least(extents["m"], extents["n"]))
        return batch, extents

    def siblings(self, node: UOp) -> Sequence[UOp]:
        """All the results of the call that `node` is one result of."""
        return results_of(node) or self(*node.src)


def _as_row(x: UOp, dtype: DType) -> UOp:
    return unsqueeze(x, len(x.shape) - 1).cast(dtype)


def _gaps(x: UOp, dtype: DType) -> UOp:
    """At [i, j], 1 / (x[j] - x[i]), or 0 on the diagonal."""
    gaps = _as_row(x, x.dtype) - unsqueeze(x, len(x.shape))
    return on_diagonal(gaps).where(0, 1 / on_diagonal(gaps).where(1, gaps)).cast(dtype)


def _columns(a: UOp, start: Size, stop: Size) -> UOp:
    return narrow(a, len(a.shape) - 1, start, stop - start)


def _leading(basis: UOp, gradient: UOp, count: Size) -> tuple[UOp, UOp]:
    """The first `count` columns of a unitary matrix, and their gradient.

    The other columns contribute only through having to stay orthogonal to these.
    """
    if (width := basis.shape[-1]) == count:
        return basis, gradient
    first, rest = _columns(basis, 0, count), _columns(basis, count, width)
    turning = matmul(rest, matmul(adjoint(_columns(gradient, count, width)), first))
    return first, _columns(gradient, 0, count) - turning


@dataclass(frozen=True)
class Eigh(HostFunction):
    upper: bool  # the triangle that it reads
    has_vectors: bool = True

    real_results = (0,)

    @property
    def labels(self) -> Labels:
        return Labels(("nn",), ("n", *["nn"] * self.has_vectors, ""))

    def call(self, *operands: Any) -> Sequence[Any]:
        arguments: Any = operands[0], "U" if self.upper else "L"
        return np.linalg.eigh(*arguments) if self.has_vectors else [np.linalg.eigvalsh(*arguments)]

    @in_conjugates
    def gradient(self, node: UOp, gradient: UOp) -> UOp:
        values, vectors, _ = self.siblings(node)
        if node.arg.result:
            left = matmul(vectors, _gaps(values, node.dtype) * matmul(adjoint(vectors), gradient))
        else:
            left = vectors * _as_row(gradient, vectors.dtype)
        return folded(matmul(left, adjoint(vectors)), self.upper)


def eigenvalues(a: UOp, upper: bool) -> list[UOp]:
    """A Hermitian matrix's eigenvalues, and whether they were found.

    The eigenvectors are computed too if a gradient needs them.
    """
    values, *_, succeeded = Eigh(upper, bool(a.flags & GRAD))(a)
    return [values, succeeded]


@dataclass(frozen=True)
class Eig(HostFunction):
    """The eigenvalues and vectors of any matrix.

    They are complex, also where NumPy's would be real.
    """

    has_vectors: bool

    @property
    def labels(self) -> Labels:
        return Labels(("nn",), ("n", *["nn"] * self.has_vectors, ""))

    def dtype(self, operands: Sequence[UOp], result: int) -> DType:
        dtype = super().dtype(operands, result)
        return dtype if dtype == BOOL else complex_dtype(real_dtype(dtype))

    def call(self, *operands: Any) -> Sequence[Any]:
        return np.linalg.eig(*operands) if self.has_vectors else [np.linalg.eigvals(*operands)]


@dataclass(frozen=True)
class SVD(HostFunction):
    full: bool
    has_vectors: bool = True

    @property
    def labels(self) -> Labels:
        results = ("mm", "k", "nn") if self.full else ("mk", "k", "kn")
        return Labels(("mn",), (*(results if self.has_vectors else "k"), ""))

    def dtype(self, operands: Sequence[UOp], result: int) -> DType:
        dtype = super().dtype(operands, result)
        return real_dtype(dtype) if self.labels.results[result] == "k" else dtype

    def call(self, *operands: Any) -> Sequence[Any]:
        if self.has_vectors:
            return np.linalg.svd(operands[0], self.full)
        return [np.linalg.svd(operands[0], compute_uv=False)]

    @in_conjugates
    def gradient(self, node: UOp, gradient: UOp) -> UOp:
        u, s, vh, _ = self.siblings(node)
        v, count = adjoint(vh), s.shape[-1]
        left, right = _columns(u, 0, count), adjoint(_columns(v, 0, count))
        if node.arg.result == 1:
            return matmul(left * _as_row(gradient, u.dtype), right)
        if node.arg.result == 0:
            return matmul(_through_vectors(*_leading(u, gradient, count), s), right)
        return matmul(left, adjoint(_through_vectors(*_leading(v, adjoint(gradient), count), s)))


def _through_vectors(u: UOp, gradient: UOp, s: UOp) -> UOp:
    """The matrix's gradient from that of the left singular vectors, times the right ones."""
    inner, row = matmul(adjoint(u), gradient), _as_row(s, u.dtype)
    skew = inner - adjoint(inner)
    turns = skew * _gaps(s * s, u.dtype) * row
    if u.dtype.kind == "c":  # each pair of vectors shares a change of phase
        turns = on_diagonal(skew).where(skew / (4 * row), turns)
    within = matmul(u, turns)
    return within if u.shape[-2] == u.shape[-1] else within + (gradient - matmul(u, inner)) / row


def singular_values(a: UOp) -> list[UOp]:
    found = SVD(False, bool(a.flags & GRAD))(a)
    return [found[1 if a.flags & GRAD else 0], found[-1]]


@dataclass(frozen=True)
class QR(HostFunction):
    mode: str  # "reduced", "complete" or "r"

    @property
    def labels(self) -> Labels:
        results = {"reduced": ("mk", "kn"), "complete": ("mm", "mn"), "r": ("kn",)}[self.mode]
        return Labels(("mn",), (*results, ""))

    def call(self, *operands: Any) -> Sequence[Any]:
        found: Any = np.linalg.qr(operands[0], self.mode)  # type: ignore[call-overload]
        return [found] if self.mode == "r" else found

    @in_conjugates
    def gradient(self, node: UOp, gradient: UOp) -> UOp:
        """The gradient, for which the columns past the first square are just `q @ r`."""
        (q, r, _), (a,), rows = self.siblings(node), operands_of(node), len(node.shape) - 2
        count, width = min(map(static, a.shape[-2:])), a.shape[-1]
        q, to_q = _leading(q, zeros_like(q) if node.arg.result else gradient, count)
        to_r = narrow(gradient if node.arg.result else zeros_like(r), rows, 0, count)
        square, to_rest = (
            _columns(narrow(r, rows, 0, count), 0, count),
            _columns(to_r, count, width),
        )
        if width != count:
            to_q += matmul(_columns(a, count, width), adjoint(to_rest))
        inner = matmul(_columns(to_r, 0, count), adjoint(square)) - matmul(adjoint(q), to_q)
        inner = triangle(inner, 0, True)
        inner = (inner + adjoint(inner)) * on_diagonal(inner).where(0.5, inner.like(1))
        first = adjoint(solve_triangular(square, adjoint(to_q + matmul(q, inner)), lower=False))
        return concat([first, matmul(q, to_rest)], rows + 1)


@dataclass(frozen=True)
class PseudoInverse(HostFunction):
    cutoff: float  # singular values count from this share of the largest

    labels = Labels(("mn",), ("nm", ""))

    def call(self, *operands: Any) -> Sequence[Any]:
        return [np.linalg.pinv(operands[0], self.cutoff)]

    @in_conjugates
    def gradient(self, node: UOp, gradient: UOp) -> UOp:
        """The gradient at constant rank. The products are ordered for a tall matrix."""
        a, p, g = node.src[0], node, adjoint(gradient)
        outside = g - matmul(a, matmul(p, g))
        to_left = matmul(outside, matmul(p, adjoint(p)))
        to_right = matmul(adjoint(p), matmul(p, g - matmul(g, matmul(p, a))))
        return to_left + to_right - matmul(adjoint(p), matmul(gradient, adjoint(p)))


@dataclass(frozen=True)
class LeastSquares(HostFunction):
    """The solution, the residuals or else zeros, the rank, and the singular values."""

    cutoff: float

    labels = Labels(("mn", "mc"), ("nc", "c", "", "k", ""))
    takes_batches, real_results = False, (1, 3)

    def dtype(self, operands: Sequence[UOp], result: int) -> DType:
        return INT32 if result == 2 else super().dtype(operands, result)

    def call(self, *operands: Any) -> Sequence[Any]:
        x, residuals, rank, s = np.linalg.lstsq(operands[0], operands[1], self.cutoff)
        return x, residuals if residuals.size else 0, rank, s


def least_squares(a: UOp, b: UOp, cutoff: float) -> list[UOp]:
    """The results of `LeastSquares`, with derivatives from equivalent formulas."""
    x, residuals, rank, s, succeeded = LeastSquares(cutoff)(detach(a), detach(b))
    if (a.flags | b.flags) & GRAD:
        solution = matmul(PseudoInverse(cutoff)(a)[0], b)
        error, rows = b - matmul(a, solution), (len(x.shape) - 2,)
        squares = squeeze(total((error * error.conj()).real, rows), rows)
        pairs = (x, solution), (residuals, squares), (s, singular_values(a)[0])
        x, residuals, s = (with_gradient(value, (own,), pass_through) for value, own in pairs)
    return [x, residuals, rank, s, succeeded]
