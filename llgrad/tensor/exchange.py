"""Memory in common with other libraries, for both fronts: `__array__` and DLPack."""

from typing import Any

from numpy.typing import NDArray

import numpy as np
from llgrad.tensor import view as views
from llgrad.tensor.front import Front

DLPACK_CPU, DLPACK_OPENCL = 1, 4


def window_on(flat: NDArray[Any], front: Front) -> NDArray[Any]:
    """What a front shows of its cell's elements: a view, wherever strides can describe it."""
    if front._view is None:
        return flat.reshape(front.shape)
    layout: Any = views.layout(front._view)
    if 0 in front.shape:
        return flat[:0].reshape(front.shape)
    offset, *strides = (size * flat.itemsize for size in (layout[0], *layout[1]))
    return np.ndarray(front.shape, flat.dtype, flat.view(np.uint8), offset, strides)
