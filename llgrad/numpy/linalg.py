"""The Array API's linalg extension, and the rest of `np.linalg` that is compiled."""

from typing import TYPE_CHECKING, Any

import numpy as np

from llgrad.numpy.standard import on_arrays

__all__ = [  # noqa: F822
    "cholesky", "cross", "det", "diagonal", "eig", "eigh", "eigvals", "eigvalsh", "inv", "lstsq",
    "matmul", "matrix_norm", "matrix_power", "matrix_rank", "matrix_transpose", "multi_dot",
    "outer", "pinv", "qr", "slogdet", "solve", "svd", "svdvals", "tensordot", "trace", "vecdot",
    "vector_norm",
]  # fmt: skip

globals().update({name: on_arrays(getattr(np.linalg, name)) for name in __all__})

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
