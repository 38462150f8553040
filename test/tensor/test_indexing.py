"""Integer tensors and masks as indices, gather and scatter."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from numpy.testing import assert_allclose, assert_array_equal

from llgrad import Tensor
from llgrad.ir.graph import toposort
from llgrad.ir.ops import Op

ARRAY = np.arange(3 * 4 * 19, dtype=np.float32).reshape(3, 4, 19)
ROWS, MASK = np.array([2, -3, 2]), ARRAY % 7 < 3


def lazily(key):
    """The key's arrays as tensors whose values aren't known yet."""
    return tuple(Tensor(k) | Tensor(k) if isinstance(k, np.ndarray) else k for k in key)


@pytest.mark.parametrize(
    "key",
    [
        (ROWS,),
        (..., ROWS),
        (ROWS[:, None], slice(None, None, -2), ROWS),
        (None, slice(1, 3), ROWS, np.array(5)),
        (MASK,),
        (slice(None), MASK[0]),
        (np.array([True, False, True]), slice(None), np.array([0, 18])),
        (ARRAY < 0,),
    ],
)
def test_reading_and_writing(key):
    x, expected = Tensor(ARRAY), ARRAY.copy()
    assert_array_equal(x[lazily(key)].numpy(), ARRAY[key], strict=True)
    values = -np.arange(ARRAY[key].size, dtype=np.float32).reshape(ARRAY[key].shape)
    x[lazily(key)], expected[key] = Tensor(values), values
    assert_array_equal(x.numpy(), expected)


@settings(max_examples=10)
@given(arrays.integer_array_indices(ARRAY.shape, result_shape=st.just((2, 21))))
def test_the_last_of_equal_indices_wins(key):
    x, expected = Tensor(ARRAY), ARRAY.copy()
    x[key] = expected[key] = -np.arange(42.0).reshape(2, 21)
    assert_array_equal(x.numpy(), expected)


def test_a_scalar_through_a_mask_and_a_view():
    x, expected = Tensor(ARRAY), ARRAY.copy()
    x[1:].T[:, Tensor([True, False, False, True])] = -1
    expected[1:].T[:, [0, 3]] = -1
    assert_array_equal(x.numpy(), expected)


@pytest.mark.parametrize("bad", [4, -5, 2**40, -(2**63)])
def test_a_bad_index_raises_and_changes_nothing(bad):
    x = Tensor([1.0, 2, 3, 4], requires_grad=True)
    if x.device == "CPU":  # where indices in memory are checked at once
        with pytest.raises(IndexError, match=f"index {bad} is out of range for an axis of size 4"):
            x[[0, bad]]
    (index,) = lazily([np.array([0, bad])])
    with pytest.raises(IndexError, match="out of range"):
        x[index].numpy()
    with pytest.raises(IndexError, match="out of range"):
        x[index].sum().gradient(x)[0].numpy()
    with pytest.raises(IndexError, match="out of range"):
        index.one_hot(4).numpy()
    with pytest.raises(IndexError, match="out of range"):
        x[index] = 0
        x.realize()
    assert x.tolist() == [1, 2, 3, 4]


def test_indices_that_cannot_be_bad_are_not_checked():
    x, unknown = Tensor(ARRAY[0, 0]), Tensor([5, -70]) * 3
    is_checked = lambda index: any(node.op is Op.CHECK for node in toposort(x[index].uop))
    safe = [x.argsort(), x.argmax(), Tensor.arange(18, -1, -2), unknown % 19, unknown.clamp(-3, 3)]
    assert not any(map(is_checked, safe))
    assert all(map(is_checked, [unknown, unknown % 20, x.argmax() + 1]))


def test_gather_and_scatter():
    index = np.random.default_rng(0).integers(0, 4, (3, 6, 19))
    gathered = Tensor(ARRAY).gather(1, Tensor(index))
    assert_array_equal(gathered.numpy(), np.take_along_axis(ARRAY, index, 1))
    expected = ARRAY.copy()
    np.put_along_axis(expected, index, -gathered.numpy(), 1)
    assert_array_equal(Tensor(ARRAY).scatter(1, Tensor(index), -gathered).numpy(), expected)


@pytest.mark.parametrize(
    ("how", "with_self", "without"),
    [
        ("sum", [15, 10, 14], [5, 10, 4]),
        ("prod", [60, 10, 40], [6, 10, 4]),
        ("mean", [5, 10, 7], [2.5, 10, 4]),
        ("amax", [10, 10, 10], [3, 10, 4]),
        ("amin", [2, 10, 4], [2, 10, 4]),
    ],
)
def test_scatter_reduce(how, with_self, without):
    arguments = (Tensor.full(3, 10.0), 0, Tensor([0, 2, 0]), Tensor([2.0, 4, 3]), how)
    results = [Tensor.scatter_reduce(*arguments, include_self=own) for own in (True, False)]
    assert_allclose(Tensor.stack(results).numpy(), [with_self, without])


def test_one_hot_and_nonzero():
    hot = Tensor([2, 0]).one_hot()
    assert hot.tolist() == [[0, 0, 1], [1, 0, 0]]
    assert hot.nonzero().tolist() == [[0, 2], [1, 0]]
