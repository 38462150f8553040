"""Views read and write their base, as NumPy's do."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from numpy.testing import assert_array_equal

from llgrad import Tensor, stats


def numbered(*shape):
    return np.arange(np.prod(shape, dtype=int), dtype=np.float32).reshape(shape)


def draw_views(data, tensor, array):
    for _ in range(data.draw(st.integers(1, 3))):
        order = data.draw(st.permutations(range(array.ndim)))
        tensor, array = tensor.permute(order), array.transpose(order)
        key = data.draw(arrays.basic_indices(array.shape, allow_newaxis=True, max_dims=4))
        key = key if isinstance(key, tuple) else (key,)
        key = key if ... in key else (*key, ...)  # so that NumPy gives a view, never a scalar
        tensor, array = tensor[key], array[key]
        if data.draw(st.booleans()):
            tensor, array = tensor.reshape(-1), array.reshape(-1)
    return tensor, array


@given(st.data())
def test_reading(data):
    view, expected = draw_views(data, Tensor(numbered(3, 4, 19)), numbered(3, 4, 19))
    assert_array_equal(view.numpy(), expected, strict=True)
    assert_array_equal((view + 1).numpy(), expected + 1)


@given(st.data())
def test_writing(data):
    array = numbered(3, 4, 19)
    tensor = Tensor(array)
    before = tensor * 1
    view, expected = draw_views(data, tensor, array)
    view -= Tensor(numbered(*view.shape)) + 1000
    expected -= numbered(*view.shape) + 1000
    assert_array_equal(tensor.numpy(), array)
    assert_array_equal(view.numpy(), expected)
    assert_array_equal(before.numpy(), numbered(3, 4, 19))


def test_a_view_sees_later_writes_and_a_copy_does_not():
    x = Tensor.zeros(2, 2)
    views, copies = [x.T, x.flatten(), x.detach()], [x.T.flatten(), x.T.contiguous(), x.flip(0)]
    x += 1
    assert [t.numpy().sum() for t in views + copies] == [4, 4, 4, 0, 0, 0]


def test_augmented_assignment_to_a_slice():
    x = Tensor([1, 2, 3, 4])
    x[1:3] += 10
    x[[0, 0]] *= 5
    assert x.tolist() == [5, 12, 13, 4]


def test_assign_casts_and_broadcasts():
    x = Tensor.zeros(2, 3, dtype="int32")
    assert x.assign(Tensor([1.9, 2, 3])) is x
    x[1] = [[7, 8, 9]]
    assert x.tolist() == [[1, 2, 3], [7, 8, 9]]


def test_writes_to_overlapping_elements_are_refused():
    x = Tensor.arange(4)
    for view in (x.expand(2, 4), x.unfold(0, 2, 1)):
        with pytest.raises(RuntimeError, match="share memory"):
            view += 1
    x.expand(2, 4)[1, 2] = 9
    assert x.tolist() == [0, 1, 9, 3]


def test_a_lone_view_computes_only_itself():
    row = (Tensor.arange(10**12).reshape(10**9, -1) * 2)[7, :3]
    assert row.realize().tolist() == [14000, 14002, 14004]


def test_a_loop_over_rows_stops_compiling():
    x, total = Tensor(numbered(40, 5)), Tensor.zeros(5).realize()
    for i in range(40):
        if i == 10:
            compiled = stats().kernels_compiled
        total = (total + x[i] * (i + 2.0)).realize()
    assert stats().kernels_compiled == compiled
    assert_array_equal(total.numpy(), np.arange(2, 42) @ numbered(40, 5))


@pytest.mark.parametrize(
    ("mode", "numpy_mode"),
    [("constant",) * 2, ("reflect",) * 2, ("replicate", "edge"), ("circular", "wrap")],
)
def test_padding(mode, numpy_mode):
    a = numbered(2, 4, 19)
    expected = np.pad(a, ((0, 0), (3, 0), (1, 2)), numpy_mode)
    assert_array_equal(Tensor(a).pad((1, 2, 3, 0), mode).numpy(), expected)
    assert_array_equal(Tensor(a).pad((None, (3, -1), (1, 2)), mode).shape, (2, 6, 22))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda x: x.cat(x[:, :0], -x[:, 2:], dim=1), lambda a: np.hstack([a, -a[:, 2:]])),
        (lambda x: Tensor.stack([x, x * 2], -1), lambda a: np.stack([a, a * 2], -1)),
        (lambda x: x.split([3, 16], 1)[1], lambda a: a[:, 3:]),
        (lambda x: x.chunk(2)[1], lambda a: a[3:]),
        (lambda x: x.repeat(2, 1, 3), lambda a: np.tile(a, (2, 1, 3))),
        (lambda x: x.repeat_interleave(2, 1), lambda a: a.repeat(2, 1)),
        (lambda x: x.roll((2, -30), (0, 1)), lambda a: np.roll(a, (2, -30), (0, 1))),
        (lambda x: x.flip((0, 1)), np.flip),
        (lambda x: x.tril(1), lambda a: np.tril(a, 1)),
        (lambda x: x.triu(-2), lambda a: np.triu(a, -2)),
        (lambda x: x.pad2d((-2, 1, 0, -4), 9), lambda a: np.append(a[:1, 2:], [[9]], 1)),
        (lambda x: x.shrink((None, (2, 5))), lambda a: a[:, 2:5]),
        (lambda x: x[0].unfold(0, 2, 9), lambda a: [[0, 1], [9, 10]]),
        (lambda x: x[:, :1].expand(-1, 3), lambda a: a[:, [0, 0, 0]]),
    ],
)
def test_rearranging(ours, theirs):
    assert_array_equal(ours(Tensor(numbered(5, 19))).numpy(), theirs(numbered(5, 19)))


def test_a_shape_can_be_passed_by_name():
    x = Tensor.arange(2).reshape(shape=(-1, 1)).expand(shape=(2, 2))
    assert x.tolist() == [[0, 0], [1, 1]]


def test_sizes_and_axes_may_be_numpy_vectors():
    x = Tensor.arange(6)
    assert [piece.tolist() for piece in x.split(np.array([2, 4]))] == [[0, 1], [2, 3, 4, 5]]
    assert x.reshape(1, 2, 3).sum(np.array([0, 2])).tolist() == [3, 12]
