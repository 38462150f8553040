"""Each way of computing a Fourier transform is taken, and is about as accurate as NumPy.

`python test/lower/test_fourier.py` prints the table in docs/accuracy.md.
"""

from unittest import mock

import numpy as np
import pytest

from llgrad import Device, Tensor
from llgrad.lower.fourier import find_fourier
from llgrad.ops.fourier import Fourier
from llgrad.testing import interpret


def signal(kind, shape, dtype):
    values = np.random.default_rng(0).normal(size=(*shape, 2))
    if kind in ("rfft", "ihfft"):
        return values[..., 0].astype(dtype)
    return values.astype(dtype).view(np.result_type(dtype, 1j))[..., 0]


def error(y, kind, x, axis=-1, n=None):
    """The root mean square, relative to the result's, in units of epsilon."""
    exact = getattr(np.fft, kind)(x.astype(np.result_type(x, np.longdouble)), n, axis)
    assert y.shape == exact.shape
    return float(np.linalg.norm(y - exact) / np.linalg.norm(exact) / np.finfo(x.dtype).eps)


def lengths_of_kernels(y):
    found = [find_fourier(item.ast) for item in Tensor.schedule(y) if hasattr(item, "ast")]
    return sorted(parts.transform.length for parts in found if parts)


def check(device, kind, shape, dtype, axis, lengths, n=None):
    x = signal(kind, shape, dtype)
    y = getattr(Tensor(x, device=device), kind)(n, axis)
    assert lengths is None or lengths_of_kernels(y) == lengths
    assert error(y.numpy(), kind, x, axis, n) < 4


@pytest.mark.parametrize(
    ("kind", "shape", "dtype", "axis", "lengths"),
    [
        ("fft", (21, 512), "f4", 1, [512]),  # the last vector of lines overlaps
        ("ifft", (3, 210), "f8", 1, [210]),  # a vector repeats a line
        ("fft", (96,), "f8", 0, [96]),  # no vectors
        ("fft", (60, 3, 67), "f8", 0, [60]),  # several vectors of columns
        ("fft", (2, 143, 3), "f4", 1, [143]),  # masked columns
        ("ifft", (5, 101), "f8", 1, [101]),  # a convolution in scratch
        ("rfft", (13, 256), "f8", 1, [256]),
        ("irfft", (13, 129), "f4", 1, [256]),
        ("hfft", (38, 9), "f4", 0, [74]),
        ("ihfft", (30, 9), "f8", 0, [30]),
        ("rfft", (4, 15), "f8", 1, [15]),
        ("ihfft", (37, 5), "f4", 0, [37]),
        ("irfft", (5001, 2), "f8", 0, [50, 100]),  # two long lines, one after the other
        ("fft", (4096,), "f4", 0, [64, 64]),  # split, with tables of twiddle factors
        ("rfft", (2500,), "f8", 0, [25, 50]),
        ("irfft", (1251,), "f8", 0, [25, 50]),
        ("fft", (4099,), "f8", 0, [96] * 4),  # a convolution of split transforms
    ],
)
def test_on_the_cpu(kind, shape, dtype, axis, lengths):
    check(Device.CPU, kind, shape, dtype, axis, lengths)


@pytest.mark.parametrize(("axis", "n"), [(0, 24), (1, 32), (1, 7)])
def test_padding_and_cropping_fuse(axis, n):
    check(Device.CPU, "fft", (9, 11), "f8", axis, [n], n)


@pytest.mark.parametrize(
    ("kind", "shape", "dtype", "axis", "lengths"),
    [("ifft", (3, 40), "f4", 1, [5, 8]), ("rfft", (12, 5), "f8", 0, [6])],
)
def test_on_opencl(gpu, kind, shape, dtype, axis, lengths):
    check(gpu.name, kind, shape, dtype, axis, lengths)


@pytest.mark.parametrize("kind", ["rfft", "irfft"])
def test_columns_in_and_rows_out_with_a_spare_lane(kind):
    x = signal(kind, (3, 6, 3), "f8")
    y = getattr(Tensor(x).permute(2, 0, 1), kind)().numpy()
    assert error(y, kind, x.transpose(2, 0, 1)) < 4


def test_lines_that_are_all_alike():
    y = Tensor.ones(4, 9).fft(axis=0).numpy()
    np.testing.assert_array_equal(y, np.fft.fft(np.ones((4, 9)), axis=0))


@pytest.mark.parametrize("kind", ["ifft", "rfft", "hfft"])
def test_the_interpreter_has_its_own_definition(kind):
    x = signal(kind, (300, 2), "f4")
    with mock.patch.object(Fourier, "expand", side_effect=AssertionError):
        assert error(interpret(getattr(Tensor(x), kind)(axis=0)), kind, x, 0) < 1


@pytest.mark.parametrize(("axis", "n"), [(0, 15), (1, 21), (1, 37)])
def test_a_real_result_of_odd_length(axis, n):
    check(Device.CPU, "irfft", (8, 11), "f8", axis, [n], n)


def test_a_line_never_depends_on_its_neighbours():
    x = signal("rfft", (9, 64), "f8")
    clean = Tensor(x).rfft().numpy()
    x[3, 5], x[6] = np.nan, x[6] * 1e300
    y = Tensor(x).rfft().numpy()
    assert np.isnan(y[3].real).all() and (np.delete(y - clean, [3, 6], 0) == 0).all()
    assert (clean[:, [0, -1]].imag == 0).all()


@pytest.mark.stress
@pytest.mark.parametrize("length", [*range(1, 70), 74, 127, 1009, 1024, 2310, 8198, 10007, 30000])
@pytest.mark.parametrize("kind", ["fft", "rfft", "irfft"])
def test_every_kind_of_length(kind, length):
    shape, axis = [((length,), 0), ((11, length), 1), ((length, 19), 0)][length % 3]
    check(None, kind, shape, "f4" if length % 4 < 2 else "f8", axis, None, length)


if __name__ == "__main__":
    from scipy import fft

    for kind, shape in [
        ("fft", (64, 1024)), ("fft", (64, 1000)), ("fft", (64, 1009)), ("fft", (1 << 20,)),
        ("fft", (100003,)), ("rfft", (64, 1024)), ("irfft", ((1 << 17) + 1,)),
    ]:  # fmt: skip
        cells = []
        for x in (signal(kind, shape, dtype) for dtype in ("f4", "f8")):
            results = getattr(Tensor(x), kind)().numpy(), getattr(fft, kind)(x)
            cells += [f"{error(y, kind, x):.2f}" for y in results]
        print(f"| `{kind}` | {' x '.join(f'{n:,}' for n in shape)} | {' | '.join(cells)} |")
