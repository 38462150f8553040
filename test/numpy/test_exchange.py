"""Memory in common with other libraries, for both fronts."""

import numpy as np
import pytest

import llgrad.numpy as xp
from llgrad import Tensor, jit

fronts = pytest.mark.parametrize("make", [Tensor, xp.asarray])
exports = pytest.mark.parametrize("export", [np.asarray, np.from_dlpack])


@fronts
@exports
def test_an_export_is_the_same_memory(make, export):
    x = make(np.zeros((2, 3))) + 1
    x.tolist()
    address = x._cell.value.buffer.block.address
    theirs = export(x.T)
    assert theirs.ctypes.data == address
    theirs[2, 0] = 5
    doubled = x * 2
    x[1] = 7
    theirs[0, 0] = 0
    assert x.tolist() == theirs.T.tolist() == [[0, 1, 5], [7, 7, 7]]
    assert doubled.tolist() == [[2, 2, 10], [2, 2, 2]]


@fronts
@exports
def test_a_borrower_changes_no_earlier_result(make, export):
    x = make(np.ones(3))
    pending, same = x + 1, x[[0, 1, 2]]
    export(x)[:] = 9
    assert (x.tolist(), pending.tolist(), same.tolist()) == ([9] * 3, [2] * 3, [1] * 3)


@fronts
@exports
def test_exported_memory_outlives_its_owner(make, export):
    theirs = export(make(np.ones(100)) * 2)
    others = [make(np.full(100, 7.0)) for _ in range(5)]
    assert theirs.tolist() == [2] * 100 and others[0].tolist() == [7] * 100


@fronts
def test_laziness_returns_when_the_export_is_dropped(make):
    x = make(np.ones(3))
    theirs = np.asarray(x)
    assert (x + 1)._cell.value.buffer is not None
    del theirs
    assert (x + 2)._cell.value.buffer is None


@fronts
def test_copies_on_request_and_for_negative_strides(make):
    x = make(np.arange(3.0))
    for theirs in (np.array(x), np.from_dlpack(x, copy=True), np.from_dlpack(x[::-1])):
        assert theirs.strides == (8,)
        theirs[:] = 9
    assert x.tolist() == [0, 1, 2]
    with pytest.raises(BufferError, match="negative strides"):
        np.from_dlpack(x[::-1], copy=False)
    with pytest.raises(ValueError, match="copy"):
        np.asarray(x, np.float32, copy=False)


@pytest.mark.parametrize("front", [lambda x: x, xp.asarray])
def test_a_value_that_needs_a_gradient_is_copied(front):
    x = front(Tensor([1.0], requires_grad=True) * 2)
    assert not np.shares_memory(np.asarray(x), np.asarray(x))
    assert np.asarray(x).flags.writeable == isinstance(x, Tensor)
    with pytest.raises(ValueError, match="gradient"):
        np.asarray(x, copy=False)


def test_a_jitted_write_reaches_the_borrower():
    def step(x):
        x += 1

    step, x = jit(step), Tensor(np.zeros(2))
    step(x), step(x)
    theirs = np.asarray(x)
    step(x), step(x)
    assert theirs.tolist() == [4, 4]
    del theirs
    step(x)
    assert x.tolist() == [5, 5]


@pytest.mark.parametrize("take", [xp.from_dlpack, lambda array: xp.asarray(array, copy=False)])
def test_an_import_is_the_same_memory(take):
    theirs = np.zeros((2, 4))
    x = take(theirs[:, ::2])
    x += 1
    theirs[0, 0] = 5
    assert x.tolist() == theirs[:, ::2].tolist() == [[5, 1], [1, 1]]


def test_an_array_is_a_view_of_a_tensor():
    tensor = Tensor([1.0, 2.0])
    xp.asarray(tensor)[0] = 3
    assert tensor.tolist() == [3, 2]


def test_the_namespace():
    x = xp.asarray([[2.0, 0.0], [1.0, 4.0]])
    assert x.__array_namespace__() is xp and all(hasattr(xp, name) for name in xp.__all__)
    assert x.device == xp.__array_namespace_info__().default_device()
    assert xp.sort(x, descending=True).tolist() == [[2, 0], [4, 1]]
    assert type(xp.linalg.det(x)) is type(xp.unique_counts(x).counts) is xp.Array
    assert xp.zeros(2, dtype=complex, device=x.device).dtype == complex
    assert xp.finfo(x).eps == 2.0**-52
