"""`np.fft`, `scipy.fft` and the Array API's extension: arguments, dtypes, errors and loops."""

import numpy as np
import pytest

import llgrad.numpy as xp
from llgrad import Tensor, grad, hessian, jit, jvp, vmap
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


def test_transforms_of_type_4_of_odd_and_even_lengths():
    fft = pytest.importorskip("scipy.fft")
    f = lambda x: [fft.dct(x, 4, n, axis) for n, axis in ((1, 0), (3, 1), (6, 0), (7, 0), (74, 1))]
    replays(f, data(7, 74), strict=True, calls=2)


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


def smoothing(kinds, n, axis, steps=40):
    forward, back = (getattr(np.fft, kind) for kind in kinds.split())

    def f(u):
        for _ in range(steps):
            u = back(forward(u, axis=axis) * (0.9 + 0.1j), n, axis).real + 0.1 * np.sin(u)
        return u

    return f


@pytest.mark.parametrize(
    ("kinds", "shape", "axis"),
    [("rfft irfft", (96,), 0), ("ihfft hfft", (2, 15, 3), 1), ("fft ifft", (5, 37), 1)],
)
def test_in_a_routine(kinds, shape, axis):
    jitted = jit(f := smoothing(kinds, shape[axis], axis), strict=True)
    np.testing.assert_allclose(jitted(x := data(*shape)), f(x), atol=1e-11)
    assert "a loop, in order" in str(jitted.report())


def test_in_a_routine_on_tensors():
    @jit
    def f(t):
        while t.abs().max() > 1e-6:
            t = (t.rfft() * 0.5).irfft()
        return t

    np.testing.assert_allclose(f(Tensor([1.0, 0, 0, -1])).numpy() * 2**20, [1, 0, 0, -1], atol=1e-5)
    assert "a loop, in order" in str(f.report())


def test_a_routine_launches_the_kernel_of_a_large_one():
    jitted = jit(f := smoothing("rfft irfft", 64, 1), strict=True)
    np.testing.assert_allclose(jitted(x := data(256, 64)), f(x), atol=1e-11)
    assert "run as kernels" in str(jitted.report())


@pytest.mark.stress
def test_in_a_routine_on_opencl(gpu):
    jitted = jit(f := smoothing("rfft irfft", 32, 1, 400), strict=True, device=gpu.name)
    np.testing.assert_allclose(jitted(x := data(40, 32)), f(x), atol=1e-9)
    assert "a loop" in str(jitted.report())


@pytest.mark.parametrize(
    ("kinds", "shape"),
    [
        ("rfft irfft", (1, 32)),
        ("ihfft hfft", (2, 15, 3)),
        pytest.param("fft ifft", (2, 37), marks=pytest.mark.stress),
    ],
)
def test_the_gradient_of_a_routine(kinds, shape):
    """Its transforms are the routine's own loops, and no call of a kernel."""
    step, x, change = smoothing(kinds, shape[1], 1), data(*shape), data(*shape, seed=1) * 1e-6
    slopes = grad(f := lambda x: (step(x) ** 2).sum())
    assert np.vdot(slopes(x), change) == pytest.approx((f(x + change) - f(x - change)) / 2, 1e-6)
    assert "a loop, in order" in str(slopes.report())


@pytest.mark.parametrize("n", [5, 6])
def test_transforms_compose(n):
    f = lambda x: np.fft.irfft(np.fft.rfft(x, axis=0) * [1j, 2], n, axis=0)[:, 0] + x[:, 1]
    basis = np.eye(2 * n).reshape(2 * n, n, 2)
    matrix, x = np.array([f(x) for x in basis]), data(n, 2)
    np.testing.assert_allclose(vmap(f)(basis), matrix, atol=1e-14)
    np.testing.assert_allclose(jvp(f, (x,), (x,))[1], f(x), atol=1e-13)
    found = hessian(lambda x: (f(x) ** 2).sum() / 2)(x)
    np.testing.assert_allclose(found.reshape(2 * n, -1), matrix @ matrix.T, atol=1e-13)


@pytest.mark.stress
def test_a_long_convolution_keeps_its_tables():
    x = data(n := 8198)
    replays(lambda x: np.fft.irfft(np.fft.rfft(x) * 1j), x, calls=2)
    energy = grad(lambda x: (abs(np.fft.fft(x)) ** 2).sum())
    np.testing.assert_allclose(energy(x), 2 * n * x, atol=1e-8)
