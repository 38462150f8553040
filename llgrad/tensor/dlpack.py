"""DLPack in both directions, for both fronts.

NumPy makes and consumes the capsules. It has no bfloat16, and can't know that an array is our copy,
so those two fields of a capsule are edited here.
"""

import ctypes
import sys
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llgrad.engine.device import Device
from llgrad.ir.dtype import as_dtype
from llgrad.tensor.exchange import CANT_SHARE
from llgrad.tensor.front import Front

# From dlpack.h.
CPU, OPENCL = (1, 0), 4
HOST_MEMORY = (1, 3, 11, 13)  # ordinary, pinned by CUDA or ROCm, and managed by CUDA
UINT, BFLOAT = 1, 4
IS_COPIED = 2


class _Tensor(ctypes.Structure):
    """The start of a DLTensor, and so of a DLManagedTensor."""

    _fields_ = [
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    ]


class _Versioned(ctypes.Structure):
    """The start of a DLManagedTensorVersioned."""

    _fields_ = [
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    ]


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _contents(capsule: Any) -> Any:
    """A capsule's `tensor` and `flags`. One from before DLPack 1.0 has nowhere to keep flags."""
    if _name_of(capsule) != b"dltensor_versioned":
        tensor = _Tensor.from_address(_pointer_of(capsule, b"dltensor"))
        return SimpleNamespace(tensor=tensor, flags=0)
    contents = _Versioned.from_address(_pointer_of(capsule, b"dltensor_versioned"))
    if contents.version[0] != 1:
        raise BufferError(f"version {contents.version[0]} of DLPack is not supported")
    return contents


def device_of(front: Front) -> tuple[int, int]:
    name = front._cell.device.name
    return CPU if name == Device.CPU else (OPENCL, int(name.partition(":")[2] or 0))


def check_device(front: Front, dl_device: Any) -> None:
    if tuple(dl_device or device_of(front)) != CPU:
        raise BufferError("DLPack is supported only on the CPU: ask for that device, or move there")


def export(
    array: NDArray[Any], is_lent: bool, copy: bool | None, stream: Any, max_version: Any
) -> Any:
    """A capsule for an array that is either a front's own memory, or a copy that nothing holds."""
    # Negative strides end a PyTorch process, and it writes to what is marked read-only.
    is_unsafe = any(stride < 0 for stride in array.strides) or not array.flags.writeable
    if copy is False and (is_unsafe or not is_lent):
        reason = "can't share memory that is read-only or has negative strides"
        raise BufferError(reason if is_lent else CANT_SHARE)
    if is_unsafe or (copy and is_lent):
        array, is_lent = array.copy(), False
    bits = array.view(np.uint16) if array.dtype.name == "bfloat16" else array
    capsule = bits.__dlpack__(stream=stream, max_version=max_version)
    contents = _contents(capsule)
    if bits is not array:
        contents.tensor.code = BFLOAT
    if not is_lent:
        contents.flags |= IS_COPIED
    return capsule


def receive(source: Any, device: Any, copy: bool | None) -> tuple[NDArray[Any], Device | None]:
    """Another library's array in host memory, and the device to copy it to. None means share it."""
    if not hasattr(source, "__dlpack__"):
        raise AttributeError(f"{type(source).__name__} has no __dlpack__")
    if device is None and isinstance(source, Front):
        device = source.device
    if device is None and source.__dlpack_device__()[0] not in HOST_MEMORY:
        raise BufferError('this array is on another device: pass device="CPU" to copy it')
    target: Device = Device[Device.CPU if device is None else device]
    options = {"dl_device": None if device is None else CPU, "copy": None if copy else copy}
    try:
        capsule = source.__dlpack__(max_version=(1, 0), **options)
    except TypeError:  # the standard's way to find a producer from before 2023.12
        capsule = source.__dlpack__()
    contents = _contents(capsule)
    is_bfloat16 = (contents.tensor.code, contents.tensor.bits) == (BFLOAT, 16)
    if is_bfloat16:
        contents.tensor.code = UINT
    was_copied = contents.flags & IS_COPIED
    array = np.from_dlpack(SimpleNamespace(__dlpack__=lambda **_: capsule))
    can_share = target.name == Device.CPU and array.flags.aligned
    if copy is False and (was_copied or not can_share):
        raise BufferError(f"can't share this memory with {target.name}: it needs a copy")
    array = array.view(as_dtype("bfloat16")) if is_bfloat16 else array
    return array, target if copy or not can_share else None


def is_torchs(value: Any) -> bool:
    """Whether it is a PyTorch tensor. There can be none unless PyTorch has been imported."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def torch_values(tensor: Any) -> NDArray[Any]:
    """A PyTorch tensor's values, wherever it is and whatever its history. They may be shared."""
    return receive(tensor.detach().cpu().resolve_conj().resolve_neg(), None, None)[0]
