"""Convolutions and their transposes, against loops over the kernel's taps."""

import numpy as np
import pytest

import llgrad
from llgrad import Tensor, dtypes
from support.slopes import assert_matches, random_arrays


def taps(kernel, counts, stride, dilation):
    """Each position in a kernel, and the slices of the larger image that it touches."""
    strides, dilations = (np.broadcast_to(n, len(kernel)) for n in (stride, dilation))
    for tap in np.ndindex(*kernel):
        axes = zip(tap, counts, strides, dilations)
        yield (..., *tap), (..., *[slice(k * d, k * d + n * s, s) for k, n, s, d in axes])


def convolve(x, w, groups=1, stride=1, dilation=1, padding=0):
    x = np.pad(x, [(0, 0), (0, 0), *np.broadcast_to(padding, (x.ndim - 2, 2))])
    counts = (x.shape[2:] - (np.array(w.shape[2:]) - 1) * dilation - 1) // stride + 1
    x, grouped = x.reshape(len(x), groups, -1, *x.shape[2:]), w.reshape(groups, -1, *w.shape[1:])
    result = sum(
        np.einsum("ngc...,goc->ngo...", x[region], grouped[tap])
        for tap, region in taps(w.shape[2:], counts, stride, dilation)
    )
    return result.reshape(len(x), -1, *counts)


def spread(x, w, groups=1, stride=1, dilation=1, padding=0, output_padding=0):
    full = (np.array(x.shape[2:]) - 1) * stride + (np.array(w.shape[2:]) - 1) * dilation + 1
    result = np.zeros((len(x), groups, w.shape[1], *(full + output_padding)))
    x, grouped = x.reshape(len(x), groups, -1, *x.shape[2:]), w.reshape(groups, -1, *w.shape[1:])
    for tap, region in taps(w.shape[2:], x.shape[3:], stride, dilation):
        result[region] += np.einsum("ngc...,gco->ngo...", x, grouped[tap])
    result = result[(..., *[slice(padding, n - padding) for n in result.shape[3:]])]
    return result.reshape(len(x), -1, *result.shape[3:])


@pytest.mark.parametrize(
    ("image", "kernel", "options"),
    [
        ((2, 3, 6, 19), (5, 3, 3, 3), {"padding": 1}),
        ((2, 4, 7, 8), (6, 2, 3, 2), {"stride": 2, "groups": 2, "padding": 1}),
        ((1, 3, 9, 6), (3, 1, 3, 2), {"stride": (2, 1), "dilation": 2, "groups": 3}),
        ((2, 2, 5, 6), (3, 2, 1, 1), {"stride": 2}),
        ((2, 2, 14), (3, 2, 4), {"stride": 3, "dilation": 2, "padding": 8}),
        ((1, 2, 4, 3, 5), (2, 2, 2, 3, 2), {"stride": (1, 1, 2)}),
        ((2, 2, 4, 7), (3, 2, 3, 2), {"stride": (3, 1), "dilation": 2, "padding": 1}),  # one row
    ],
)
def test_convolution(image, kernel, options):
    name = f"conv{len(kernel) - 2}d"
    assert_matches(
        lambda x, w, b: getattr(x, name)(w, b, **options),
        lambda x, w, b: convolve(x, w, **options) + b.reshape(-1, *[1] * (w.ndim - 2)),
        *random_arrays(image, kernel, kernel[:1]),
    )


@pytest.mark.parametrize(
    ("padding", "sides"),
    [("same", [(0, 1), (1, 1)]), ("valid", 0), ((2, 0, 1, 3), [(1, 3), (2, 0)])],
)
def test_spellings_of_padding_on_an_unbatched_image(padding, sides):
    x, w = random_arrays((2, 4, 5), (3, 2, 2, 3))
    actual = Tensor(x).conv2d(Tensor(w), padding=padding).numpy()
    np.testing.assert_allclose(actual, convolve(x[None], w, padding=sides)[0])


@pytest.mark.parametrize(
    ("image", "kernel", "options"),
    [
        ((2, 4, 3, 4), (4, 3, 3, 2), {"stride": 2, "padding": 1, "output_padding": 1, "groups": 2}),
        ((1, 2, 5), (2, 3, 3), {"dilation": 2, "output_padding": 1}),
        ((2, 3, 1, 1), (3, 2, 4, 3), {"dilation": (1, 2), "stride": 3, "output_padding": 2}),
    ],
)
def test_transposed_convolution(image, kernel, options):
    assert_matches(
        lambda x, w: x.conv_transpose2d(w, **options),
        lambda x, w: spread(x, w, **options),
        *random_arrays(image, kernel),
    )


def test_gradients_of_gradients():
    loss = lambda x, w: (x.conv1d(w, stride=2) ** 2).sum() / 2
    assert_matches(
        llgrad.grad(loss),
        lambda x, w: spread(convolve(x, w, stride=2), w, stride=2),
        *random_arrays((2, 2, 7), (3, 2, 3)),
    )


def test_halves_accumulate_in_float32():
    x = Tensor(np.ones((1, 1000, 3), np.float16))
    result = x.conv1d(x)
    assert (result.dtype, result.item()) == (dtypes.float16, 3000)


def test_an_empty_batch():
    w = Tensor.ones(3, 2, 2, 2, requires_grad=True)
    result = Tensor.ones(0, 2, 4, 4).conv2d(w)
    result.sum().backward()
    assert result.numpy().shape == (0, 3, 3, 3) and not w.grad.numpy().any()


@pytest.mark.parametrize(
    ("kernel", "options", "message"),
    [
        ((3, 4, 2, 2), {}, r"\(1, 2, 4, 4\).*\(3, 4, 2, 2\)"),
        ((3, 1, 2, 2), {"groups": 2}, "groups"),
        ((3, 2, 5, 5), {}, "larger"),
        ((3, 2, 2, 2), {"stride": 0}, "stride"),
        ((3, 2, 2, 2), {"stride": 2, "padding": "same"}, "same"),
        ((3, 2, 2, 2), {"padding": (1, 1, 1)}, "padding"),
        ((3, 2, 2, 2), {"bias": Tensor([1.0])}, "bias"),
    ],
)
def test_errors(kernel, options, message):
    with pytest.raises(ValueError, match=message):
        Tensor.ones(1, 2, 4, 4).conv2d(Tensor.ones(*kernel), **options)
