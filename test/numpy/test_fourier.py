"""`np.fft`, `scipy.fft` and the Array API's extension: arguments, dtypes, errors and loops."""

import numpy as np
import pytest

import llgrad.numpy as xp
from llgrad import jit
from test.frontend.both_ways import agrees, data, replays

KINDS = ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")


@pytest.fixture(params=["numpy", "scipy"])
def fft(request):
    return pytest.importorskip(f"{request.param}.fft")


def signal(kind, *shape):
    return data(*shape) if kind in ("rfft", "ihfft") else data(*shape) + 1j * data(*shape, seed=1)


@pytest.mark.parametrize("kind", KINDS)
def test_lengths_axes_and_norms(fft, kind):
    f = getattr(fft, kind)
    replays(
        lambda x: (f(x), f(x, 12, 0, "ortho"), f(x, n=3, norm="forward")),
        signal(kind, 5, 6),
        calls=2,
    )


@pytest.mark.parametrize("kind", ["fft", "rfft", "irfft"])
def test_several_axes(fft, kind):
    two, some = getattr(fft, f"{kind}2"), getattr(fft, f"{kind}n")
    x = signal(kind, 2, 4, 1, 3)
    replays(lambda x: (two(x, (2, 4)), some(x, (-1, 4), (3, 0)), some(x)), x, calls=2)


@pytest.mark.parametrize("dtype", ["?", "i1", "f4", "c8"])
def test_dtypes_and_memory_order(fft, dtype):
    replays(lambda x: (fft.fft(x.T), fft.irfft(x[::-1], axis=0)), data(3, 4, dtype=dtype), calls=2)


def test_no_lines_and_one_point(fft):
    replays(lambda x: (fft.fft(x[:0]), fft.rfft(x, 1), fft.irfft(x, 1), fft.rfft(x, 2)), data(3, 4))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "call",
    [
        "fft(x, 0)", "fft(x, -1)", "fft(x, 2.0)", "fft(x, axis=2)", "fft(x, norm='x')",
        "fft(x[0, 0])", "fft(x[:, :0])", "fft(x[:, :0], 4)", "irfft(x[:, :1])", "rfft(x * 1j)",
        "fft2(x[0])", "fftn(x, (2,), (0, 1))", "fftn(x, axes=(0, 0))", "fftn(x, axes=())",
        "fftn(x, (3,))", "fftn(x, 3, 0)", "fftn(x, axes=0)", "fft(x, workers=0)", "fftfreq(0)",
        "fft(x.astype('f2'))", "irfft(x.astype('f2'))", "fftshift(x[0, 0])", "fftshift(x, 2)",
    ],
)  # fmt: skip
def test_errors_and_corners_are_the_librarys(fft, call):
    agrees(eval(f"lambda x: fft.{call}", {"fft": fft}), data(3, 4), calls=2)


def test_out():
    replays(lambda x, out: np.fft.rfft(x, out=out[::-1]), data(6), np.zeros(4, complex))


def test_helpers(fft):
    def f(x, step):
        k = fft.fftfreq(len(x), step)[:, None] + fft.rfftfreq(7, d=x[0, 0])
        return k, fft.fftshift(x), fft.ifftshift(x, 0), fft.fftshift(x, axes=[1]), fft.fftfreq(6)

    jitted, x = jit(f, strict=True), data(5, 4)
    for step in (0.1, 0.3, 0.7, 0.9):
        for got, want in zip(jitted(x, step), f(x, step)):
            np.testing.assert_array_equal(got, want, strict=True)


def test_a_convolution_of_a_fast_length():
    fft = pytest.importorskip("scipy.fft")

    def f(a, b):
        n = fft.next_fast_len(len(a) + len(b) - 1, real=True)
        return fft.irfft(fft.rfft(a, n, workers=-1) * fft.rfft(b, n), n, overwrite_x=True)

    replays(f, data(30), data(8))


@pytest.mark.parametrize("kind", [1, 2, 3, 4])
@pytest.mark.parametrize("name", ["dct", "dst"])
def test_cosine_and_sine_transforms(name, kind):
    fft = pytest.importorskip("scipy.fft")
    forward, inverse = getattr(fft, name), getattr(fft, f"i{name}n")
    f = lambda x: (forward(x, kind, 5, norm="ortho"), inverse(x, kind), forward(x, kind, 2))
    replays(f, data(4, 4), calls=2)


def test_the_array_api_extension():
    x = data(4, 6, dtype="f4")
    back = xp.fft.irfftn(xp.fft.rfftn(x), s=x.shape, axes=(0, 1))
    np.testing.assert_allclose(np.array(back), x, atol=1e-5, strict=True)
    assert isinstance(back, xp.Array) and xp.fft.rfftfreq(4, dtype=xp.float32).dtype == xp.float32
    assert xp.fft.fftshift(xp.fft.fftfreq(4, d=0.25)).tolist() == [-2, -1, 0, 1]


def test_a_changing_number_of_lines_is_one_trace():
    f = jit(lambda x: np.fft.irfft(np.fft.rfft(x) * 2, axis=1) + np.fft.fft(x.T, axis=0).T.real)
    for lines in range(9, 40, 3):
        x = data(lines, 8)
        np.testing.assert_allclose(f(x), 2 * x + np.fft.fft(x).real, atol=1e-12)
    assert f.report().traces <= 4
