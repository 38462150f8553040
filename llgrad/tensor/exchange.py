"""Sharing a Tensor's or an Array's memory with other libraries."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from llgrad.engine.loan import lend
from llgrad.tensor import view as views
from llgrad.tensor.front import Front

CANT_SHARE = (
    "can't share this memory: it is on another device, it needs a gradient (use a detached copy), "
    "or no strides describe it"
)


def window_on(flat: NDArray[Any], front: Front) -> NDArray[Any]:
    """A front's view as an ndarray over `flat`, its cell's elements.

    Strides must be able to describe the view.
    """
    if front._view is None:
        return flat.reshape(front.shape)
    dtype = front.dtype
    if 0 in front.shape:
        return flat[:0].view(dtype).reshape(front.shape)
    layout: Any = views.layout(front._view)
    offset, *strides = (size * dtype.itemsize for size in (layout[0], *layout[1]))
    return np.ndarray(front.shape, dtype, flat.view(np.uint8), offset, strides)


def lent(front: Front) -> NDArray[Any] | None:
    """An ndarray over a front's own memory, if there can be one."""
    if front._view is not None and views.layout(front._view) is None:
        return None
    flat = lend(front._cell)
    return None if flat is None else window_on(flat, front)
