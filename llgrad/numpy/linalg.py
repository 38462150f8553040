"""The Array API's linalg extension. Products and norms are compiled; NumPy runs the rest."""

from typing import TYPE_CHECKING, Any

import numpy as np

from llgrad.numpy.standard import on_arrays

__all__ = [  # noqa: F822
    "cholesky", "cross", "det", "diagonal", "eigh", "eigvalsh", "inv", "matmul", "matrix_norm",
    "matrix_power", "matrix_rank", "matrix_transpose", "outer", "pinv", "qr", "slogdet", "solve",
    "svd", "svdvals", "tensordot", "trace", "vecdot", "vector_norm",
]  # fmt: skip

globals().update({name: on_arrays(getattr(np.linalg, name)) for name in __all__})

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
