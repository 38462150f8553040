"""Complex numbers under `jit`, against NumPy."""

import itertools
import sys

import numpy as np
import pytest

from llgrad import jit
from test.frontend.both_ways import agrees, data, replays, waves

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
DTYPES = (np.complex64, np.complex128)


def grid(parts, dtype):
    """Every pair of these parts and their negatives."""
    parts = [*parts, *[-x for x in parts]]
    return np.array([complex(x, y) for x in parts for y in parts], dtype)


def extremes(dtype):
    info = np.finfo(dtype)
    sizes = [info.smallest_subnormal, info.tiny * 3, info.eps**2, info.eps * 8, 1e-3, 0.5]
    sizes += [1 - info.eps, 1, 1 + info.eps, 2, 30, np.log(info.max) + 0.3, 1e4, info.max**0.5 * 2]
    return grid([0.0, *map(float, sizes), float(info.max), np.inf, np.nan], dtype)


def assert_close(got, want, z, ulps):
    """Special values are the same, and the error is small beside the modulus."""
    info, wrong = np.finfo(want.dtype), np.zeros(want.shape, bool)
    size = np.maximum(*[np.where(np.isfinite(x), abs(x), 0) for x in (want.real, want.imag)])
    for a, b in ((got.real, want.real), (got.imag, want.imag)):
        fits = (a == b) | (abs(a - b) <= ulps * (info.eps * size + info.smallest_subnormal))
        # Beside a NaN, C leaves most signs open.
        is_signed = (np.signbit(a) == np.signbit(b)) | ~np.isfinite(z) & np.isnan(want)
        is_open = ~np.isfinite(z) & np.isnan(want) & (abs(a) == abs(b))
        wrong |= ~np.where(np.isnan(b), np.isnan(a), fits & is_signed | is_open)
    assert got.dtype == want.dtype
    assert not wrong.any(), (wrong.sum(), [*zip(z[wrong], got[wrong], want[wrong])][:6])


FUNCTIONS = """absolute sign reciprocal square rint sqrt exp exp2 expm1 log log2 log10 log1p sin cos
    tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh arctanh"""


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", FUNCTIONS.split())
def test_a_function_has_numpys_cuts_and_special_values(name, dtype):
    function, z = getattr(np, name), np.append(extremes(dtype), waves(500, dtype=dtype))
    if sys.platform == "win32":  # its C library, which NumPy calls, overflows too soon
        z = z[-500:]
    if name in ("sign", "log1p"):  # NumPy's own modulus overflows
        z = z[np.isfinite(abs(z)) | ~np.isfinite(z)]
    if name == "log1p":  # NumPy's rounds |1 + z|
        z = z[~(abs(z) < 0.3)]
    if name == "arccosh":  # versions of NumPy differ here, as C's standards do
        z = z[~((z.real == 0) & np.isnan(z.imag))]
    assert_close(jit(lambda z: function(z), strict=True)(z), function(z), z, 6)


@pytest.mark.parametrize("dtype", DTYPES)
def test_operators_give_numpys_bits(dtype):
    names = "add subtract divide equal not_equal less less_equal greater maximum minimum fmax fmin"
    functions = [getattr(np, name) for name in names.split()]
    values = grid([0.0, 1e-30, 1.5, 7, 1e30, np.inf, np.nan], dtype)
    a, b = map(np.array, zip(*itertools.product(values, repeat=2)))
    results = jit(lambda a, b: [f(a, b) for f in functions], strict=True)(a, b)
    for function, got in zip(functions, results):
        want = function(a, b)
        for part in (np.real, np.imag):
            np.testing.assert_array_equal(part(got), part(want), function.__name__, strict=True)


def test_powers():
    z = np.append(grid([0.0, 0.5, 1, 3], complex), waves(50))
    exponents = [0, 1, 2, 3, 7, -1, -2, 0.5, 2.5, -0.3, 1j, 2 - 1j]
    known = jit(lambda z: [z**n for n in exponents], strict=True)(z)
    given = jit(np.power, strict=True)(z, np.array(exponents)[:, None])
    for n, *found in zip(exponents, known, given):
        for got, want in zip(found, (z**n, np.power(z, complex(n)))):
            np.testing.assert_allclose(got, want, 1e-14)


def parts_written(z, x):
    w = z.copy()
    w.real, w.imag[::2] = x, 3
    w.imag[[1, 3]] += x[0]
    z.real *= 2
    return w, z.imag, w.real[1:], (z * w).real


def retyped(z, x):
    pairs = z.view(float)
    pairs[:, 1::2] += 1
    return pairs, x[:, 2:6].view(complex) * 2, (x * 2).view(complex), np.diagonal(z.imag)


def scattered(z, x):
    out, at = np.zeros((5, 7), complex), np.array([4, 0, 4, 2])
    np.add.at(out, at, z[at])
    out[1, ::-2] = 1j
    out[x > 0] *= z[x > 0]
    return out, z[:, at]


CASES = {
    "promotion": lambda z, x: (
        z.astype("F") * 2.5,
        x.astype("f") * 1j,
        x * z.astype("F"),
        1j * (x > 0),
    ),
    "parts": lambda z, x: (
        z.real * z.imag,
        np.conj(z),
        z.conj().T,
        np.angle(z),
        np.iscomplexobj(z),
    ),
    "movement": lambda z, x: (
        z.T + 1,
        z[::-1, ::2] * 1j,
        np.pad(z, 1, constant_values=2j),
        np.r_[z, x],
    ),
    "creation": lambda z, x: (
        np.full(3, 1j),
        np.eye(3, dtype="F"),
        np.array([z[0, 0], 2j]),
        z.astype(bool),
    ),
    "sums": lambda z, x: (z.sum(), z.mean(0), z.prod(1), z.cumsum(1), z.cumprod(0), np.nansum(z)),
    "spread": lambda z, x: (z.var(), z.std(0), np.nanvar(z), np.linalg.norm(z), np.cov(z)),
    "dots": lambda z, x: (z @ z.T.conj(), x @ z.T, np.vdot(z, z * x), np.vecdot(z, z * x)),
    "slides": lambda z, x: (np.convolve(z[0], z[1, :3]), np.correlate(z[0], z[1, :3], "same")),
    "others": lambda z, x: (
        z.round(1),
        np.nan_to_num(z / (x > 0)),
        np.isclose(z, x),
        np.where(x > 0, z, 1),
    ),
    "scattered": scattered,
}


@pytest.mark.parametrize("function", CASES.values(), ids=CASES)
def test_it_compiles_whole(function):
    replays(function, waves(5, 7), data(5, 7), calls=2, strict=True)


def test_parts_and_pairs_are_views():
    replays(parts_written, waves(9), data(9), calls=2, strict=True)
    replays(retyped, waves(3, 4), data(3, 8), calls=2, strict=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("m, k, n", [(70, 90, 61), (3, 700, 50), (100, 100, 1)])
def test_products(m, k, n, dtype):
    a, b = waves(m, k, dtype=dtype), waves(k, n, seed=1, dtype=dtype)
    replays(lambda a, b: a @ b + 1j, a, b, calls=2, strict=True)


@pytest.mark.parametrize("parts", [[0, 1, np.inf], [1, 2, np.nan]])
def test_extremes_and_sorts_are_in_numpys_order(parts):
    def function(z):
        found = z.max(), z.min(0), z.max(1), z.argmax(), z.argmin(1), z.T.argmax(1)
        return *found, np.sort(z, 0), np.argsort(z, None, kind="stable")

    z = np.random.default_rng(0).permutation(grid(parts, complex)).reshape(12, 3)
    for got, want in zip(jit(function, strict=True)(z), function(z)):
        np.testing.assert_array_equal([got.real, got.imag], [want.real, want.imag], strict=True)


@pytest.mark.parametrize("kind", [complex, np.complex128, np.complex64])
def test_a_number_that_changes_is_an_argument(kind):
    function = lambda z, c: (z * (c * 2 + 1) + c.imag - abs(c), c.conjugate() * z.real)
    jitted, z = jit(function, strict=True), waves(9, dtype=np.complex64)
    for c in map(kind, waves(6)):
        for got, want in zip(jitted(z, c), function(z, c)):
            np.testing.assert_allclose(got, want, 1e-5, strict=True)
    assert jitted.report().replayed >= 3


@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
@pytest.mark.parametrize(
    "function",
    [
        np.floor,
        np.median,
        lambda z: z.clip(-1, 1),
        lambda z: z.astype(float),
        lambda z: z // 2,
    ],
)
def test_the_rest_is_numpys(function):
    agrees(lambda z: function(z + 1), waves(6), calls=2)
