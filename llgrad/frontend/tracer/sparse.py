"""SciPy's matrices in compressed rows or columns: their products with arrays, and their diagonals.

The tracer enters these functions in place of SciPy's methods. So a matrix is an ordinary object,
whose three arrays are inputs like any others.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from llgrad.frontend.tracer.context import Context, rule
from llgrad.frontend.tracer.library import numpy_function
from llgrad.ir.dtype import INT32, INT64
from llgrad.ir.uop import UOp
from llgrad.numpy.base import Array, Unsupported, fresh
from llgrad.numpy.dispatch import implements
from llgrad.numpy.operands import arrays, device_of
from llgrad.ops import sparse
from llgrad.ops.axes import as_number, static
from llgrad.ops.failures import BAD_SPARSE, checked
from llgrad.ops.movement import narrow, squeeze, unsqueeze

_CLASSES = ("csr_array", "csc_array", "csr_matrix", "csc_matrix")


def is_compressed(kind: type) -> bool:
    module = vars(sys.modules.get("scipy.sparse", sys))
    return any(kind is module.get(name) for name in _CLASSES)


def replacement(t: Context, method: Any, args: Sequence[Any]) -> Callable[..., Any] | None:
    """The function to enter in place of a call of one of SciPy's, if there is one."""
    if not str(method.__globals__.get("__name__")).startswith("scipy.sparse"):
        return None
    if not args or not is_compressed(type(args[0])):
        return None
    if len(t.call(getattr, (args[0], "_shape"))) != 2:
        return None
    if not args[1:]:
        return _UNARY.get(method.__name__)
    if args[2:] or t.type_of(args[1]) is not np.ndarray or not t.call(getattr, (args[1], "ndim")):
        return None
    return _times if method.__qualname__ == "spmatrix.__mul__" else _BINARY.get(method.__name__)


def _is_by_columns(a: Any) -> bool:
    return bool(a._format == "csc")


def _in_rows(a: Any) -> tuple[Any, Any, Any, Any]:
    """The matrix or its transpose, whichever is in compressed rows."""
    return a.data, a.indices, a.indptr, a._shape[::-1] if _is_by_columns(a) else a._shape


def _times(a: Any, x: Any) -> Any:
    return sparse_product(*_in_rows(a), x, _is_by_columns(a))


def _times_from_right(a: Any, x: Any) -> Any:
    return sparse_product(*_in_rows(a), x.T, not _is_by_columns(a)).T


def _transposed_class(kind: type) -> Any:
    return getattr(sys.modules["scipy.sparse"], _CLASSES[_CLASSES.index(kind.__name__) ^ 1])


rule(_transposed_class)(lambda t, kind: t.heap.fix(_transposed_class(kind)))


def _transposed(a: Any) -> Any:
    other = object.__new__(_transposed_class(type(a)))
    other._shape, other.maxprint = a._shape[::-1], a.maxprint
    other.indptr, other.indices, other.data = a.indptr, a.indices, a.data
    return other


_BINARY = {"__matmul__": _times, "dot": _times, "__rmatmul__": _times_from_right}
_UNARY: dict[str, Callable[[Any], Any]] = {
    "T": _transposed,
    "transpose": _transposed,
    "diagonal": lambda a: sparse_diagonal(*_in_rows(a)),
    "dtype": lambda a: a.data.dtype,
    "shape": lambda a: a._shape,
    "get_shape": lambda a: a._shape,
}


# The tracer treats these as NumPy's functions: each runs on ndarrays, and is also compiled.


@numpy_function
def sparse_product(
    data: Any, indices: Any, indptr: Any, shape: Any, x: Any, transposes: Any
) -> Any:
    matrix = sys.modules["scipy.sparse"].csr_array((data, indices, indptr), shape)
    return (matrix.T if transposes else matrix) @ x


@numpy_function
def sparse_diagonal(data: Any, indices: Any, indptr: Any, shape: Any) -> Any:
    return sys.modules["scipy.sparse"].csr_array((data, indices, indptr), shape).diagonal()


def _matrix(given: Sequence[Array], shape: Any, dtype: Any) -> list[UOp]:
    values, columns, starts = (x.uop for x in given)
    if dtype.kind not in "fc" or dtype.itemsize < 4:
        raise Unsupported(f"dtype {dtype}")
    is_flat = all(x.ndim == 1 and x.size for x in given) and len(given[0]) == len(given[1])
    is_whole = is_flat and as_number(starts.shape[0]) == shape[0] + 1 and shape[0] and shape[1]
    if not is_whole or not {columns.dtype, starts.dtype} <= {INT32, INT64}:
        raise Unsupported("a matrix that is empty, or whose arrays don't fit")
    return [values.cast(dtype), narrow(columns, 0, 0, values.shape[0]), starts]


@implements(sparse_product)
def _product(data: Any, indices: Any, indptr: Any, shape: Any, x: Any, transposes: Any) -> Array:
    *given, x = arrays(data, indices, indptr, x)
    dtype, device = np.result_type(given[0].dtype, x.dtype), device_of(given)
    if x.ndim > 2 or x.shape[0] != shape[0 if transposes else 1] or not x.size:
        raise Unsupported("this shape")
    matrix, dense = _matrix(given, shape, dtype), x.uop.cast(dtype)
    dense = unsqueeze(dense, 1) if x.ndim == 1 else dense
    if transposes:
        dense = narrow(dense, 0, 0, matrix[2].shape[0] - 1)
    step = sparse.TransposedProduct(static(shape[1])) if transposes else sparse.SparseProduct()
    y, is_valid = (step.result((*matrix, dense), at) for at in (0, 1))
    y = squeeze(y, (1,)) if x.ndim == 1 else y
    return fresh(checked([y], [(is_valid, BAD_SPARSE)], device)[0], device)


@implements(sparse_diagonal)
def _diagonal(data: Any, indices: Any, indptr: Any, shape: Any) -> Array:
    given = arrays(data, indices, indptr)
    matrix, device = _matrix(given, shape, given[0].dtype), device_of(given)
    y, is_valid = (sparse.SparseDiagonal().result(matrix, at) for at in (0, 1))
    y = y if shape[0] <= shape[1] else narrow(y, 0, 0, static(shape[1]))
    return fresh(checked([y], [(is_valid, BAD_SPARSE)], device)[0], device)
