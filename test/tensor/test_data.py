"""Getting values in and out."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from llgrad import Device, Tensor, dtypes


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        (3, "int64"),
        (0.5, "float32"),
        (True, "bool"),
        ([], "float32"),
        ([[1, 2.5]], "float32"),
        (range(3), "int64"),
        (np.float64(0.1), "float64"),
        ([np.ones(2)], "float64"),
        (np.arange(6, dtype=">i2").reshape(2, 3).T, "int16"),
    ],
)
def test_round_trip(data, dtype):
    assert_array_equal(Tensor(data).numpy(), np.array(data, dtype), strict=True)


def test_explicit_dtypes_lose_nothing():
    assert Tensor([0.1], dtype=dtypes.float64).tolist() == [0.1]
    assert Tensor([2**64 - 1, 1], dtype=dtypes.uint64).tolist() == [2**64 - 1, 1]
    assert Tensor([1.5], dtype=dtypes.bfloat16).tolist() == [1.5]
    assert Tensor(b"ab").tolist() == [97, 98]


def test_data_is_copied_both_ways():
    array = np.zeros(3, np.float32)
    x = Tensor(array)
    array[0] = x.numpy()[1] = x[2:].numpy()[0] = x.data()[1] = 5
    assert x.tolist() == [0, 0, 0]


def test_factories():
    assert Tensor.zeros(2, 1).tolist() == Tensor.zeros((2, 1)).tolist() == [[0], [0]]
    assert Tensor([1, 2]).ones_like().dtype == Tensor.full((), 4).dtype == dtypes.int64
    assert_array_equal(Tensor.eye(2, 3).numpy(), np.eye(2, 3))
    assert Tensor.arange(7, -3, -4).tolist() == [7, 3, -1]
    assert Tensor.arange(3, 0).shape == (0,)
    assert_allclose(Tensor.arange(0.1, 1, 0.25).numpy(), np.arange(0.1, 1, 0.25), rtol=1e-7)
    line = Tensor.linspace(0.1, 0.7, 37, dtype=dtypes.float64).numpy()
    assert_allclose(line, np.linspace(0.1, 0.7, 37))
    assert (line[0], line[-1]) == (0.1, 0.7)


def test_python_protocols():
    x = Tensor([[1, 2], [3, 4]])
    assert len(x) == 2 and [row.tolist() for row in x] == [[1, 2], [3, 4]]
    one = x[0, 0]
    assert (bool(one), int(one), float(one), "ab"[one], f"{one:03d}") == (True, 1, 1.0, "b", "001")
    assert {x: 1, x.clone(): 2}[x] == 1
    assert (x == "text") is False
    assert_array_equal(np.asarray(x, float), [[1, 2], [3, 4]])
    assert isinstance(np.eye(2) @ x, Tensor) and isinstance(np.float32(2) * x, Tensor)


def test_repr_computes_nothing():
    x = Tensor.ones(10**6, 10**6, requires_grad=True).exp()
    assert repr(x) == f"<Tensor float32[1000000, 1000000] on {Device.default.name} requires_grad>"


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_are_independent_leaves(duplicate):
    x = Tensor([1.0, 2.0], requires_grad=True)
    x.sum().backward()
    first, second = duplicate([x, x])
    first.sum().backward()
    assert first is second and first.tolist() == [1, 2]
    assert (first.grad.tolist(), x.grad.tolist()) == ([2, 2], [1, 1])


def test_moving_to_the_same_device_changes_nothing():
    x = Tensor([1.0], device="cpu")
    assert x.device == "CPU" and x.cpu() is x and x.to(Device["CPU"]) is x and x.cpu_() is x


@pytest.mark.parametrize(
    "key", [np.s_[...], np.s_[1:, ::-2], np.s_[::-1, 1, None, 1::3], np.s_[2, :, 4]]
)
@pytest.mark.parametrize("order", ["C", "F"])
def test_from_numpy_shares_memory(key, order):
    base = np.arange(60, dtype=np.float32).reshape(3, 4, 5).copy(order)
    expected = base.copy()
    x = Tensor.from_numpy(base[key])
    earlier = x * 1
    base += 100
    x *= 2
    assert_array_equal(earlier.numpy(), expected[key])
    expected += 100
    expected[key] *= 2
    assert_array_equal(base, expected)
    assert_array_equal(x.numpy(), expected[key])


def test_read_only_memory_is_not_written():
    array = np.broadcast_to(np.arange(3.0), (2, 3))
    x = Tensor.from_numpy(array)
    with pytest.raises(ValueError, match="read-only"):
        x[0] += 1
    assert x.tolist() == array.tolist() == [[0, 1, 2]] * 2


def test_from_dlpack_shares_memory():
    array = np.zeros(3)
    Tensor.from_dlpack(array)[1] = 4
    assert array.tolist() == [0, 4, 0]


def test_a_subclass_of_ndarray_shares_its_elements():
    array = np.ma.masked_array([1.0, 2.0], [False, True])
    Tensor.from_numpy(array).assign(5)
    assert array.data.tolist() == [5, 5]
