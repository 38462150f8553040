"""What the interpreter takes each procedure to compute, in NumPy and in double precision.

A result may be as far off as a backward stable method would leave it: the operands' slack and a few
roundings for each row, times the matrix's condition number.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from llgrad.ir.ops import Op
from llgrad.ir.uop import UOp
from llgrad.lower.procedure import HostProcedure
from llgrad.ops import linalg, sparse
from llgrad.ops.axes import static
from llgrad.testing.estimates import EITHER_ZERO, UNKNOWN, Array, Estimate

ROUNDINGS = 8  # for each row
MOST_ERROR = 0.1  # beyond this share of a result, the bound itself doesn't hold
NEAR_TIE = 1e-3  # of two pivots' magnitudes, which rounding might put in the other order

# Takes the procedure and one item of each operand. Gives the results, and a condition number.
Reference = Callable[..., tuple[Sequence[Any], float]]


def _condition(a: Array) -> float:
    return float(np.linalg.cond(a)) if np.isfinite(a).all() else np.inf


def _solution(a: Array, b: Array) -> tuple[Sequence[Any], float]:
    is_solved = (condition := _condition(a)) < 1e15
    return [np.linalg.solve(a, b) if is_solved else b * np.nan], condition


def _triangular(step: linalg.TriangularSolve, t: Array, b: Array) -> tuple[Sequence[Any], float]:
    t = np.tril(t) if step.lower else np.triu(t)
    if step.unit:
        np.fill_diagonal(t, 1)
    return _solution(t.T if step.transposes else t, b)


def _cholesky(_: object, a: Array) -> tuple[Sequence[Any], float]:
    try:
        factor = np.linalg.cholesky(a)
    except np.linalg.LinAlgError:
        return [a * np.nan, 0], np.inf
    return [factor, (abs(factor.diagonal()) ** 2 / abs(a.diagonal())).min()], _condition(
        factor
    ) ** 2


def _lu(_: object, a: Array) -> tuple[Sequence[Any], float]:
    lu, pivots, condition = a.copy(), [], _condition(a)
    for k in range(len(a)):
        sizes = abs(lu[k:, k].real) + abs(lu[k:, k].imag)
        pivots.append(best := k + int(sizes.argmax()))
        condition = np.inf if (sizes > (1 - NEAR_TIE) * sizes.max()).sum() > 1 else condition
        lu[[k, best]] = lu[[best, k]]
        lu[k + 1 :, k] /= lu[k, k] or 1
        lu[k + 1 :, k + 1 :] -= np.outer(lu[k + 1 :, k], lu[k, k + 1 :])
    sizes = abs(lu.real) + abs(lu.imag)
    terms = np.maximum((np.tril(sizes, -1) * sizes.T).sum(1), sizes.diagonal())
    return [lu, pivots, np.nan_to_num(sizes.diagonal() / terms).min()], condition


def _lu_solve(step: linalg.LUSolve, lu: Array, pivots: Array, b: Array) -> Any:
    a = (np.tril(lu, -1) + np.eye(len(lu))) @ np.triu(lu)
    for k in reversed(range(len(a))):
        a[[k, pivots[k]]] = a[[pivots[k], k]]
    return _solution(a.T if step.transposes else a, b)


def _sparse(step: Any, values: Array, columns: Array, starts: Array, *dense: Array) -> Any:
    rows, is_transposed = len(starts) - 1, isinstance(step, sparse.TransposedProduct)
    width = (
        step.width if is_transposed else len(dense[0]) if dense else max(rows, columns.max() + 1)
    )
    a, used = np.zeros((rows, width), values.dtype), slice(starts[0], starts[-1])
    np.add.at(a, (np.repeat(np.arange(rows), np.diff(starts)), columns[used]), values[used])
    y = (a.T if is_transposed else a) @ dense[0] if dense else a.diagonal()
    terms = abs(values).sum() * (abs(dense[0]).max() if dense else 1)
    return [y, True], terms / (abs(y).max() or np.inf)


_REFERENCES: dict[type, Reference] = {
    linalg.TriangularSolve: _triangular,
    linalg.Cholesky: _cholesky,
    linalg.LU: _lu,
    linalg.LUSolve: _lu_solve,
    **dict.fromkeys(
        (sparse.SparseProduct, sparse.TransposedProduct, sparse.SparseDiagonal), _sparse
    ),
}


def has_reference(node: UOp) -> bool:
    """Whether a composite has a definition here. Any other is interpreted by its expansion."""
    composite = node.arg.composite if node.op is Op.COMPOSITE else None
    is_known = isinstance(composite, HostProcedure) or type(composite) in _REFERENCES
    return is_known and 0 not in node.src[0].shape


def reference(node: UOp, operands: Sequence[Estimate]) -> Estimate:
    (step, at), shape = node.arg, tuple(map(static, node.shape))
    if isinstance(step, HostProcedure):
        nodes = [step.result(node.src[: len(operands)], k) for k in range(len(step.labels.results))]
        results = [np.zeros([*map(static, x.shape)], x.dtype) for x in nodes]
        step.run([x.value for x in operands], results)
        is_exact = all(x.slack is None for x in operands)
        return Estimate.within(results[at], np.array(0 if is_exact else UNKNOWN))
    batch = shape[: len(shape) - len(step.labels.results[at])]
    value, slack = np.zeros(shape, node.dtype), np.zeros(shape)
    for point in np.ndindex(batch):
        items = [_item(x, len(own), batch, point) for x, own in zip(operands, step.labels.operands)]
        wide = [x.astype(np.result_type(x, float)) if x.dtype.kind in "fc" else x for x, _ in items]
        found, condition = _REFERENCES[type(step)](step, *wide)
        roundings = ROUNDINGS * len(wide[0]) * np.finfo(node.src[0].dtype).eps
        error, value[point] = condition * (roundings + sum(x for _, x in items)), found[at]
        size = abs(np.asarray(found[at])).max(initial=0) if node.dtype.kind in "fc" else 0
        is_sure = error < MOST_ERROR and np.isfinite(size)
        zeros = EITHER_ZERO if node.dtype.kind in "fc" else 0
        slack[point] = max(error * size, zeros) if is_sure else UNKNOWN
    return Estimate.within(value, slack)


def _item(x: Estimate, rank: int, batch: Any, point: Any) -> tuple[Array, float]:
    """One item of an operand, and its slack relative to its largest element."""
    shape = batch + x.value.shape[x.value.ndim - rank :]
    value, radius = (np.broadcast_to(y, shape)[point] for y in (x.value, x.radius))
    if not radius.any():
        return value, 0
    is_inexact = value.dtype.kind in "fc"
    return value, radius.max() * len(value) / abs(value).max() if is_inexact else np.inf
