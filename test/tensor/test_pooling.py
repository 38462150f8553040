"""Pooling and interpolation."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from llgrad import Tensor
from support.slopes import assert_matches, random_arrays


def pool(reduce, x, size, stride, sides=(0, 0), fill=np.nan, dilation=1):
    x = np.pad(x, [(0, 0), sides, sides], constant_values=fill)
    windows = sliding_window_view(x, ((size - 1) * dilation + 1,) * 2, (1, 2))
    return reduce(windows[:, ::stride, ::stride, ::dilation, ::dilation], axis=(-2, -1))


@pytest.mark.parametrize(
    ("function", "reference"),
    [
        (lambda x: x.max_pool2d(), lambda x: pool(np.max, x, 2, 2)),
        (lambda x: x.max_pool2d(2, 3), lambda x: pool(np.max, x, 2, 3)),
        (lambda x: x.max_pool2d(3, 2, padding=1), lambda x: pool(np.nanmax, x, 3, 2, (1, 1))),
        (lambda x: x.max_pool2d(2, 1, 2), lambda x: pool(np.max, x, 2, 1, dilation=2)),
        (lambda x: x.max_pool2d(ceil_mode=True), lambda x: pool(np.nanmax, x, 2, 2, (0, 1))),
        (lambda x: x.avg_pool2d(), lambda x: pool(np.mean, x, 2, 2)),
        (lambda x: x.avg_pool2d(3, 2, padding=1), lambda x: pool(np.mean, x, 3, 2, (1, 1), 0)),
        (lambda x: x.avg_pool2d(ceil_mode=True), lambda x: pool(np.nanmean, x, 2, 2, (0, 1))),
        (
            lambda x: x.avg_pool2d(3, 1, padding=1, count_include_pad=False),
            lambda x: pool(np.nanmean, x, 3, 1, (1, 1)),
        ),
    ],
)
def test_pooling(function, reference):
    assert_matches(function, reference, *random_arrays((2, 6, 7)))


@pytest.mark.parametrize(
    ("row", "stride", "expected"),
    [
        ([1, 1, 2, 2], 2, [1, 0, 1, 0]),
        ([1, 1, 2, 2], 1, [1, 0, 2, 0]),
        ([5, np.nan, np.nan, np.nan], 2, [0, 1, 0, 1]),
    ],
)
def test_the_first_maximum_or_the_last_nan_gets_the_gradient(row, stride, expected):
    x = Tensor(np.array([row], np.float32), requires_grad=True)
    x.max_pool1d(2, stride).sum().backward()
    assert x.grad.tolist() == [expected]


def test_padding_never_wins():
    x = Tensor([[-np.inf, -np.inf]], requires_grad=True)
    x.max_pool1d(2, padding=1).sum().backward()
    assert x.grad.tolist() == [[1, 1]]
    assert Tensor([[-5, -7]]).max_pool1d(2, padding=1).tolist() == [[-5, -7]]


def test_indices_are_flat_positions_in_the_image():
    x = Tensor([[[1.0, 9, 2], [4, 3, 2], [7, 8, 8]]])
    values, indices = x.max_pool2d(2, padding=1, return_indices=True)
    assert (values.tolist(), indices.tolist()) == ([[[1, 9], [7, 8]]], [[[0, 1], [6, 7]]])


@pytest.mark.parametrize("size", [(8, 3), (5, 12)])
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "linear", "corners"])
def test_interpolate(mode, size):
    def resize(row, new):
        old, points = len(row), np.arange(new)
        if "nearest" in mode:
            return row[((points + 0.5 * (mode != "nearest")) * old // new).astype(int)]
        centres = (points + 0.5) * old / new - 0.5
        wanted = np.linspace(0, old - 1, new) if mode == "corners" else centres
        return np.interp(wanted, np.arange(old), row)

    options = {"align_corners": True} if mode == "corners" else {"mode": mode}
    assert_matches(
        lambda x: x.interpolate(size, **options),
        lambda x: np.apply_along_axis(
            resize, 3, np.apply_along_axis(resize, 2, x, size[0]), size[1]
        ),
        *random_arrays((1, 2, 4, 6)),
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x.max_pool2d(5), "larger"),
        (lambda x: x.max_pool2d(2, padding=2), "half"),
        (lambda x: x.avg_pool2d(0), "kernel_size"),
        (lambda x: x.interpolate((2, 2), mode="cubic"), "cubic"),
        (lambda x: x.interpolate(), "scale_factor"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call(Tensor.ones(1, 1, 4, 4))
