"""DLPack's `copy` and `device`, its flags, and old producers."""

import ctypes

import numpy as np
import pytest

import llgrad.numpy as xp
from llgrad import Tensor

fronts = pytest.mark.parametrize("make", [Tensor, xp.asarray])
imports = pytest.mark.parametrize("take", [Tensor.from_dlpack, xp.from_dlpack])


def flags(x, **options):
    """Those of a DLManagedTensorVersioned: 1 for read-only and 2 for a copy."""
    capsule = x.__dlpack__(max_version=(1, 0), **options)
    get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = get(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
    return ctypes.c_uint64.from_address(address + 24).value


class Remote:
    """An array on a CUDA device."""

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, dl_device, copy, **options):
        assert dl_device == (1, 0)
        return np.arange(3.0).__dlpack__(copy=True, **options)


class Old:
    """A producer from before the keywords."""

    def __dlpack_device__(self):
        return 1, 0

    def __dlpack__(self, stream=None):
        return np.arange(3.0).__dlpack__()


@fronts
def test_a_copy_is_flagged(make):
    x = make(np.arange(3.0))
    assert [flags(x), flags(x, copy=False), flags(x, copy=True), flags(x[::-1])] == [0, 0, 2, 2]
    assert flags(xp.asarray(Tensor([2.0], requires_grad=True))) == 2


@imports
def test_read_only_memory_is_exported_as_a_copy(take):
    x = take(np.broadcast_to(np.arange(3.0), 3))
    assert flags(x) == 2
    with pytest.raises(BufferError, match="read-only"):
        flags(x, copy=False)


@imports
@pytest.mark.parametrize(("copy", "first"), [(None, 5), (False, 5), (True, 0)])
def test_copy(take, copy, first):
    theirs = np.zeros(3)
    x = take(theirs[::-1], copy=copy, device="CPU")
    theirs[2] = 5
    assert x.tolist() == [first, 0, 0]


@imports
@pytest.mark.parametrize(
    "source",
    [
        lambda: Tensor([2.0, 1, 0])[::-1],
        lambda: Tensor([0.0, 1, 2], requires_grad=True),
        lambda: np.frombuffer(bytearray(b"?" + np.arange(3.0).tobytes()), offset=1),
        Remote,
    ],
)
def test_what_cannot_be_shared_is_copied_or_refused(take, source):
    assert take(source(), device="CPU").tolist() == [0, 1, 2]
    with pytest.raises(BufferError, match="share"):
        take(source(), device="CPU", copy=False)


@imports
def test_other_producers(take):
    assert all(take(Old(), copy=copy).tolist() == [0, 1, 2] for copy in (None, False, True))
    with pytest.raises(BufferError, match='device="CPU"'):
        take(Remote())
    with pytest.raises(AttributeError, match="__dlpack__"):
        take([1.0])


@imports
def test_devices(take, gpu):
    x = take(np.arange(3, dtype="f4"), device=gpu.name)
    assert (x.device, take(x).device, take(x, device="CPU").device) == (gpu.name, gpu.name, "CPU")
    assert take(x).tolist() == np.from_dlpack(x, device="cpu").tolist() == [0, 1, 2]
    assert flags(x, dl_device=(1, 0)) == 2
    for source, device in [(x, "CPU"), (np.ones(3), gpu.name), (xp.ones(3), gpu.name)]:
        with pytest.raises(BufferError, match="share"):
            take(source, device=device, copy=False)
    with pytest.raises(ValueError, match="copy"):
        xp.asarray(x, device="CPU", copy=False)
