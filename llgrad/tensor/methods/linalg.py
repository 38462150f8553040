"""Linear algebra on the last two axes, with the arguments and results of `torch.linalg`."""

import operator
from collections.abc import Sequence
from typing import Self

import numpy as np

from llgrad.ir.dtype import is_half
from llgrad.ir.uop import UOp
from llgrad.ops import decompositions, linalg
from llgrad.ops.axes import static
from llgrad.ops.creation import eye
from llgrad.ops.failures import DIVERGED, INDEFINITE, SINGULAR, Condition, checked
from llgrad.ops.movement import expand, squeeze, unsqueeze
from llgrad.ops.wrappers import pass_through, with_gradient
from llgrad.tensor.base import Operand, TensorBase


def _matrix(a: UOp, is_square: bool = True) -> UOp:
    if is_half(a.dtype):
        raise TypeError(f"linear algebra needs at least float32, not {a.dtype.name}")
    if len(a.shape) < 2 or (is_square and a.shape[-1] != a.shape[-2]):
        raise ValueError(f"expected {'square ' * is_square}matrices, not shape {a.shape}")
    return linalg.with_known_order(a) if is_square else a


def _hermitian(a: UOp) -> UOp:
    """A matrix of which one triangle is read. As in PyTorch, both triangles share the gradient."""
    return with_gradient(a, ((a + linalg.adjoint(a)) * 0.5,), pass_through)


def _as_columns(b: UOp, a: UOp) -> tuple[UOp, bool]:
    """A right side as a matrix, and whether it was a vector or a batch of vectors."""
    are_vectors = len(b.shape) == 1 or b.shape == a.shape[:-1]
    columns = unsqueeze(b, len(b.shape)) if are_vectors else b
    if columns.shape[-2:-1] != a.shape[-1:]:
        raise ValueError(f"a right side of shape {b.shape} doesn't fit matrices {a.shape}")
    return columns, are_vectors


def _as_given(x: UOp, are_vectors: bool) -> UOp:
    return squeeze(x, (len(x.shape) - 1,)) if are_vectors else x


class LinearAlgebra(TensorBase):
    def _checked(self, values: Sequence[UOp], condition: Condition) -> tuple[Self, ...]:
        return tuple(map(self._new, checked(values, [condition], self._cell.device)))

    def _system(self, b: Operand) -> tuple[UOp, UOp, bool]:
        a, side = self._promoted(b, to_float=True)
        return _matrix(a), *_as_columns(side, _matrix(a))

    def cholesky(self, upper: bool = False) -> Self:
        """The triangular L with `L @ L.conj().T == self`, or with `upper` its conjugate transpose.

        Raises `np.linalg.LinAlgError` unless each matrix is positive definite.

        >>> Tensor([[4.0, 2.0], [2.0, 2.0]]).cholesky().tolist()
        [[2.0, 0.0], [1.0, 1.0]]
        """
        factor, margin = linalg.cholesky(_hermitian(_matrix(self._floats())), upper)
        return self._checked([factor], (margin > 0, INDEFINITE))[0]

    def solve(self, b: Operand) -> Self:
        """The x with `self @ x == b`. `b` holds vectors or matrices, and batches broadcast.

        Raises `np.linalg.LinAlgError` if a matrix is singular.

        >>> Tensor([[2.0, 0.0], [0.0, 4.0]]).solve(Tensor([1.0, 1.0])).tolist()
        [0.5, 0.25]
        """
        a, side, are_vectors = self._system(b)
        x = _as_given(linalg.solve(a, side), are_vectors)
        return self._checked([x], (linalg.factor_lu(a)[2] > 0, SINGULAR))[0]

    def solve_triangular(self, b: Operand, *, upper: bool, unitriangular: bool = False) -> Self:
        """As `solve`, from one triangle. With `unitriangular`, the diagonal is taken to be ones.

        >>> lower = Tensor([[2.0, 0.0], [1.0, 1.0]])
        >>> lower.solve_triangular(Tensor([2.0, 4.0]), upper=False).tolist()
        [1.0, 3.0]
        """
        a, side, are_vectors = self._system(b)
        x = linalg.solve_triangular(a, side, not upper, unit=bool(unitriangular))
        return self._new(_as_given(x, are_vectors))

    def cholesky_solve(self, factor: Operand, upper: bool = False) -> Self:
        """The x with `a @ x == self`, given the `factor` that `a.cholesky(upper)` gives.

        >>> factor = Tensor([[4.0, 2.0], [2.0, 2.0]]).cholesky()
        >>> Tensor([6.0, 4.0]).cholesky_solve(factor).tolist()
        [1.0, 1.0]
        """
        b, a = self._promoted(factor, to_float=True)
        side, are_vectors = _as_columns(b, a := _matrix(a))
        return self._new(_as_given(linalg.solve_cholesky(a, side, not upper), are_vectors))

    def inverse(self) -> Self:
        """The inverse of each matrix. Raises `np.linalg.LinAlgError` if one is singular.

        >>> Tensor([[2.0, 1.0], [1.0, 1.0]]).inverse().tolist()
        [[1.0, -1.0], [-1.0, 2.0]]
        """
        a = _matrix(self._floats())
        return self._checked([linalg.inverse(a)], (linalg.factor_lu(a)[2] > 0, SINGULAR))[0]

    def det(self) -> Self:
        """The determinant of each matrix.

        >>> Tensor([[2.0, 1.0], [1.0, 2.0]]).det().item()
        3.0
        """
        return self._new(linalg.determinant(_matrix(self._floats())))

    def slogdet(self) -> tuple[Self, Self]:
        """The sign of each determinant, and the logarithm of its magnitude.

        >>> [x.item() for x in Tensor([[-2.0]]).slogdet()]
        [-1.0, 0.693...]
        """
        sign, logarithm = linalg.slogdet(_matrix(self._floats()))
        return self._new(sign), self._new(logarithm)

    def matrix_power(self, n: int) -> Self:
        """The product of `n` copies of each matrix, or of its inverse if `n` is negative.

        >>> Tensor([[1, 1], [1, 0]]).matrix_power(4).tolist()
        [[5, 3], [3, 2]]
        """
        a = _matrix((self.inverse() if (n := operator.index(n)) < 0 else self).uop)
        unit = expand(eye(a.shape[-1], a.shape[-1], a.dtype), a.shape)
        return self._new(linalg.power(a, abs(n)) if n else unit)

    # NumPy computes these, on the host.

    def _decomposed(self, results: Sequence[UOp]) -> tuple[Self, ...]:
        if 0 in self.shape:
            raise ValueError(f"can't decompose shape {self.shape}, which has no elements")
        return self._checked(results[:-1], (results[-1], DIVERGED))

    def eigh(self, upper: bool = False) -> tuple[Self, ...]:
        """The ascending eigenvalues of Hermitian matrices, and their eigenvectors as columns.

        It reads the lower triangle, or the `upper` one.

        >>> values, vectors = Tensor([[2.0, 1.0], [1.0, 2.0]]).eigh()
        >>> values.tolist()
        [1.0, 3.0]
        """
        a = _hermitian(_matrix(self._floats()))
        return self._decomposed(decompositions.Eigh(bool(upper))(a))

    def eigvalsh(self, upper: bool = False) -> Self:
        """The eigenvalues that `eigh` gives.

        >>> Tensor([[2.0, 1.0], [1.0, 2.0]]).eigvalsh().tolist()
        [1.0, 3.0]
        """
        a = _hermitian(_matrix(self._floats()))
        return self._decomposed(decompositions.eigenvalues(a, bool(upper)))[0]

    def svd(self, full_matrices: bool = True) -> tuple[Self, ...]:
        """The u, s and vh whose `u * s @ vh` is each matrix. `full_matrices` makes u and vh square.

        >>> [x.shape for x in Tensor.ones(3, 2).svd(full_matrices=False)]
        [(3, 2), (2,), (2, 2)]
        """
        a = _matrix(self._floats(), is_square=False)
        return self._decomposed(decompositions.SVD(bool(full_matrices))(a))

    def svdvals(self) -> Self:
        """The singular values, in descending order.

        >>> Tensor([[3.0, 0.0], [0.0, -4.0]]).svdvals().tolist()
        [4.0, 3.0]
        """
        a = _matrix(self._floats(), is_square=False)
        return self._decomposed(decompositions.singular_values(a))[0]

    def qr(self, mode: str = "reduced") -> tuple[Self, ...]:
        """The orthonormal q and the upper triangular r whose `q @ r` is each matrix.

        `mode` is "reduced", or "complete" for a square q.

        >>> [x.shape for x in Tensor.ones(3, 2).qr()]
        [(3, 2), (2, 2)]
        """
        if mode not in ("reduced", "complete"):
            raise ValueError(f'mode is "reduced" or "complete", not {mode!r}')
        return self._decomposed(decompositions.QR(mode)(_matrix(self._floats(), is_square=False)))

    def pinv(self, rtol: float | None = None) -> Self:
        """The pseudo-inverse. Singular values below `rtol` times the largest count as zero.

        >>> Tensor([[2.0], [0.0]]).pinv().tolist()
        [[0.5, 0.0]]
        """
        a = _matrix(self._floats(), is_square=False)
        usual = float(np.finfo(a.dtype).eps) * max(map(static, a.shape[-2:]))
        step = decompositions.PseudoInverse(usual if rtol is None else float(rtol))
        return self._decomposed(step(a))[0]
