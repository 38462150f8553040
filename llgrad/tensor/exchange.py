"""Memory in common with other libraries, for both fronts: `__array__` and DLPack."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from llgrad.engine.device import Device
from llgrad.engine.loan import lend
from llgrad.tensor import view as views
from llgrad.tensor.front import Front

DLPACK_CPU, DLPACK_OPENCL = 1, 4

CANT_SHARE = (
    "can't share this memory: it is on another device, it needs a gradient (use a detached copy), "
    "or no strides describe it"
)


def window_on(flat: NDArray[Any], front: Front) -> NDArray[Any]:
    """What a front shows of its cell's elements. Strides must be able to describe that."""
    if front._view is None:
        return flat.reshape(front.shape)
    if 0 in front.shape:
        return flat[:0].reshape(front.shape)
    layout: Any = views.layout(front._view)
    offset, *strides = (size * flat.itemsize for size in (layout[0], *layout[1]))
    return np.ndarray(front.shape, flat.dtype, flat.view(np.uint8), offset, strides)


def lent(front: Front) -> NDArray[Any] | None:
    """An ndarray over a front's own memory, if there can be one."""
    if front._view is not None and views.layout(front._view) is None:
        return None
    flat = lend(front._cell)
    return None if flat is None else window_on(flat, front)


def dlpack_device(front: Front) -> tuple[int, int]:
    name = front._cell.device.name
    return (
        (DLPACK_CPU, 0) if name == Device.CPU else (DLPACK_OPENCL, int(name.partition(":")[2] or 0))
    )


def check_dlpack(front: Front, dl_device: Any) -> None:
    if tuple(dl_device or dlpack_device(front)) != (DLPACK_CPU, 0):
        raise BufferError("DLPack is supported only on the CPU: ask for that device, or move there")


def capsule(
    array: NDArray[Any], is_lent: bool, copy: bool | None, stream: Any, max_version: Any
) -> Any:
    """A DLPack capsule. Negative strides end a PyTorch process, so those are copied."""
    backwards = any(stride < 0 for stride in array.strides)
    if copy is False and (backwards or not is_lent):
        raise BufferError("can't share memory with negative strides" if is_lent else CANT_SHARE)
    if backwards or (copy and is_lent):
        array = array.copy()
    versioned: Any = {} if max_version is None else {"max_version": max_version}
    return array.__dlpack__(stream=stream, **versioned)
