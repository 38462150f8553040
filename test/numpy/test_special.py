"""`scipy.special`, compiled: values, derivatives, loops and devices."""

import math
from unittest import mock

import numpy as np
import pytest

from llgrad import grad, jit
from test.frontend.both_ways import agrees, data, replays

special = pytest.importorskip("scipy.special")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

UNARY = [
    "erf",
    "erfc",
    "erfcx",
    "ndtr",
    "log_ndtr",
    "erfinv",
    "erfcinv",
    "ndtri",
    "gamma",
    "gammaln",
    "digamma",
    "expit",
    "log_expit",
    "logit",
    "entr",
]
FLOATS = (np.float32, np.float64)
every_float = pytest.mark.parametrize("dtype", FLOATS)


def edges(dtype):
    info = np.finfo(dtype)
    x = [0, info.tiny, 1e-20, 1e-3, 0.25, 0.5, 0.995, 1, 1.5, 2, 2.5, 3, 7.9, 8, 9.25, 12.5, 20]
    x += [26.25, 33.5, 100.5, 170.5, 200.5, 1e4, 1e30, info.max, np.inf, np.nan]
    return np.concatenate([x, np.negative(x)]).astype(dtype)


def assert_close(got, want, ulps=1000):
    """SciPy's own errors reach hundreds of ULP in the tails."""
    info = np.finfo(want.dtype)
    np.testing.assert_allclose(got, want, ulps * info.eps, info.tiny, strict=True)


@every_float
@pytest.mark.parametrize("name", UNARY)
def test_values_and_special_cases(name, dtype):
    function, x = getattr(special, name), edges(dtype)
    got, want = jit(lambda x: function(x), strict=True)(x), function(x)
    if name in ("gamma", "gammaln"):  # which depend on SciPy's version
        x = x[kept := (x != 0) & (abs(x) < 1e38) & ((x > 0) | (x % 1 != 0))]
        got, want = got[kept], want[kept]
    assert_close(got, want)


@every_float
def test_poles_and_factorials(dtype):
    gamma = jit(lambda x: (special.gamma(x), special.gammaln(x)), strict=True)
    x = np.array([0, -0.0, -1, -2, -1e30, np.inf, 1, 2], dtype)
    np.testing.assert_array_equal(gamma(x)[0], [np.inf, -np.inf, *[np.nan] * 3, np.inf, 1, 1])
    np.testing.assert_array_equal(gamma(x)[1], [*[np.inf] * 6, 0, 0])
    counts = range(14 if dtype is np.float32 else 23)
    assert gamma(np.array(counts, dtype) + 1)[0].tolist() == list(map(math.factorial, counts))


@pytest.mark.parametrize("name", ["xlogy", "xlog1py"])
def test_a_zero_times_a_logarithm(name):
    function = getattr(special, name)
    x, y = np.meshgrid(*[[0, -0.0, 0.5, -0.5, 1, -1, -2, 3, np.inf, np.nan]] * 2)
    got = jit(lambda x, y: function(x, y), strict=True)(x, y)
    assert_close(got, want := function(x, y), 4)
    assert (np.signbit(got) == np.signbit(want))[want == 0].all()


def test_dtypes_scalars_and_out():
    def f(x, counts, scale):
        special.expit(x, out=x[::-1])
        narrow = x.astype(np.float32)
        others = special.ndtr(scale), special.erfc(x[0]), special.polygamma(1, x)
        return special.gammaln(counts + 1), special.xlogy(2, narrow), special.erf(x > 0.5), others

    replays(f, data(7), np.arange(5), 0.25)


def test_what_is_not_compiled_is_scipys():
    assert agrees(lambda x: special.erf(x * 1j) + special.j0(x), data(4)) != "replayed"
    agrees(lambda x: special.softmax(x, axis=3), data(4))
    agrees(lambda x: special.softmax(x[:0]), data(4))


def test_a_patch_is_seen():
    f, x = jit(lambda x: special.softmax(x) + special.erf(x)), data(3)
    f(x), f(x)
    with mock.patch.multiple(special, softmax=lambda x: x, erf=special.erfc):
        assert_close(f(x), x + special.erfc(x))


@pytest.mark.parametrize(("axis", "dtype"), [(None, float), (0, "f4"), ((0, 2), int), (-1, float)])
def test_softmax_and_logsumexp(axis, dtype):
    def f(x):
        kept = special.logsumexp(x, axis, keepdims=True)
        return (
            special.softmax(x, axis),
            special.log_softmax(x, axis),
            special.logsumexp(x, axis),
            kept,
        )

    replays(f, data(3, 4, 5, dtype=dtype), calls=2)


def test_logsumexp_at_its_edges():
    inf, nan = np.inf, np.nan
    a = np.array([[0, -50], [-inf, -inf], [inf, 1], [nan, 1], [3, 3], [inf, -inf], [2, 1]])
    b = np.array([[1, 1], [1, 2], [0, 2], [0, 3], [1, -1], [-1, 1], [-1, 0.5]])

    def f(a, b):
        signed = special.logsumexp(a, 1, b, return_sign=True)
        return (
            special.logsumexp(a, 1),
            special.logsumexp(a, 1, b),
            *signed,
            special.logsumexp(a[0, 0]),
        )

    for got, want in zip(jit(f, strict=True)(a, b), f(a, b)):
        assert_close(got, want, 8)


@pytest.mark.parametrize("name", UNARY)
def test_derivatives_match_differences(name):
    function = getattr(special, name)
    inside = name in ("erfinv", "erfcinv", "ndtri", "logit", "entr")
    x = np.array([0.004, 0.3, 0.5, 0.8] if inside else [-7.3, -0.4, 0.3, 1.0, 4.5, 9.5])
    step = 1e-6 * abs(x)
    first = grad(lambda x: function(x).sum())
    second = grad(lambda x: first(x).sum())
    for f, slope in ((function, first), (first, second)):
        differences = (f(x + step) - f(x - step)) / (2 * step)
        np.testing.assert_allclose(slope(x), differences, rtol=1e-5, atol=1e-8)


def test_derivatives_of_logsumexp_at_a_tie():
    x, first = np.array([1.0, 1.0, -2.0]), grad(special.logsumexp)
    np.testing.assert_allclose(first(x), p := special.softmax(x))
    np.testing.assert_allclose(grad(lambda x: first(x)[0])(x), p[0] * (np.eye(3)[0] - p))


def test_derivatives_in_the_tails():
    first = grad(special.log_ndtr)
    assert first(-1e6) == pytest.approx(1e6 + 1e-6, rel=1e-15)
    assert grad(first)(-1e6) == pytest.approx(-1 + 1e-12, rel=1e-14)
    assert grad(special.expit)(50.0) == pytest.approx(math.exp(-50), rel=1e-14, abs=0)
    assert grad(special.xlogy, (0, 1))(0.0, 0.0) == (0, 0)
    fourth = grad(grad(grad(grad(special.gammaln))))
    assert fourth(-2.25) == pytest.approx(special.polygamma(3, -2.25), rel=1e-13)


def test_loops():
    def f(x, out):
        total = 0.0
        for i in range(len(x)):
            total += math.lgamma(x[i]) + math.erfc(x[i]) + math.gamma(x[i] / 4) + special.ndtr(x[i])
            out[i] = special.softmax(out[i - 1] + special.expit(total))
        return total

    jitted = jit(f, strict=True)
    x, out, expected = data(200), data(200, 3), data(200, 3)
    assert jitted(x, out) == pytest.approx(f(x, expected), rel=1e-12)
    np.testing.assert_allclose(out, expected, 1e-10)
    assert "a loop" in str(jitted.report())
    x[150] = -2
    with pytest.raises(ValueError):
        jitted(x, out)


@every_float
def test_on_opencl(gpu, dtype):
    def f(x):
        return special.log_ndtr(x), special.gammaln(x), special.erfinv(x / 16), special.digamma(x)

    x = data(50, dtype=dtype)
    for got, want in zip(jit(f, strict=True, device=gpu.name)(x), f(x)):
        np.testing.assert_allclose(got, want, *[100 * np.finfo(dtype).eps] * 2)
