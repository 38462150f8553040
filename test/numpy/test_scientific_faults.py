"""Corners of complex numbers, selections and SciPy that were once wrong, slow or unclear."""

import itertools
import math
import platform

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import llgrad.numpy as xp
from llgrad import grad, jit, vmap
from test.frontend.both_ways import agrees, assert_same, outcome, replays

RANDOM = np.random.default_rng(0)
MATRIX = 2 * np.eye(3) + RANDOM.random((3, 3))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_constant_nan_keeps_its_sign(dtype):
    for value in (math.nan, -math.nan, math.nan):
        expected = math.copysign(1, value)
        assert bool(xp.signbit(xp.asarray(value, dtype=dtype))) == (expected < 0)
        assert xp.copysign(xp.ones(3, dtype=dtype), value).tolist() == [expected] * 3


def test_a_complex_power_of_minus_one_is_a_reciprocal():
    def function(z):
        other = z.copy()
        other **= -1
        return z**-1, other

    z = np.array([0, 1j, -1, complex(-1, -0.0), complex(math.inf, 1)])
    with np.errstate(all="ignore"):
        expected = function(z)
    for found, right in zip(jit(function, strict=True)(z), expected):
        assert_array_equal(found.view(float), right.view(float))
        assert_array_equal(np.signbit(found[1:].imag), np.signbit(right[1:].imag))


def test_the_function_power_takes_no_short_cut():
    def function(z):
        return np.array([np.power(z, k) for k in (-1, 2, 0.5)])

    z = np.array([0, complex(0, -0.0), complex(-0.0, 0), complex(0, math.inf)])
    with np.errstate(all="ignore"):
        right = function(z).view(float)
    found = jit(function, strict=True)(z).view(float)
    assert_array_equal(found, right)
    assert_array_equal(np.signbit(found[right == 0]), np.signbit(right[right == 0]))


def test_a_loop_takes_any_number_of_points():
    def function(masks):
        total = 0
        for mask in masks:
            total += (np.argwhere(mask) - np.arange(2)).sum() + np.argwhere(mask[0]).sum()
        return total

    masks = RANDOM.random((40, 3, 3)) < 0.2
    assert {0, 1, 2} <= set(masks.sum((1, 2)))
    jitted = jit(function, strict=True, device="CPU")
    assert jitted(masks) == function(masks)
    assert "run by NumPy" not in str(jitted.report())


def test_scipys_determinant():
    linalg = pytest.importorskip("scipy.linalg")
    found, right = jit(lambda a: linalg.det(a), strict=True)(MATRIX), linalg.det(MATRIX)
    assert type(found) is type(right) and found == pytest.approx(right)
    assert_allclose(grad(lambda a: linalg.det(a))(MATRIX), right * np.linalg.inv(MATRIX).T)


@pytest.mark.parametrize("name", ["expm", "eigh", "lstsq"])
def test_a_lost_gradient_names_the_function_that_was_called(name):
    function = getattr(pytest.importorskip("scipy.linalg"), name)
    others = (np.ones(3),) if name == "lstsq" else ()
    with pytest.raises(RuntimeError, match=f"can't flow through scipy.linalg.{name},"):
        grad(lambda a: function(a, *others)[0].sum())(MATRIX)


@pytest.mark.parametrize(
    "term, slope",
    [
        (lambda x: math.fsum(x * x), [0, 6, 8]),
        (lambda x: math.fsum([1e20, x[1], -1e20]) ** 2, [0, 6, 0]),
        (lambda x: math.dist(x, np.zeros(3)), [0, 0.6, 0.8]),
        (lambda x: math.dist((x[0], x[1]), (4, 0)), [-0.8, 0.6, 0]),
    ],
)
def test_sums_and_distances_of_math_have_derivatives_in_loops(term, slope):
    def function(x):
        total = 0.0
        for _ in range(40):
            total += term(x)
        return total / 40

    assert_allclose(grad(function)(np.array([0.0, 3, 4])), slope)


ENDS = [0.0, 1.0, -2.0, math.inf, -math.inf, math.nan]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="NumPy calls the C library's cpow")
def test_complex_powers_of_infinities_and_nan():
    def function(z):
        return np.array([z**2.5, z**-0.5, z ** (1 - 2j), *(z ** z[:, None])])

    z = np.array([complex(x, y) for x in ENDS for y in ENDS])
    assert_allclose(jit(function, strict=True)(z).view(float), function(z).view(float), atol=1e-9)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_logsumexp_with_terms_and_weights_that_are_not_finite(dtype):
    pytest.importorskip("scipy", minversion="1.16")
    from scipy.special import logsumexp

    def function(a, b):
        return logsumexp(a, 1, b), *logsumexp(a, 1, b, return_sign=True)

    rows = np.array(list(itertools.product([*ENDS, 1000, -1000], repeat=4)), dtype)
    replays(function, rows[:, :2], rows[:, 2:], strict=True, calls=2)


def test_polygamma_at_poles_and_infinities():
    special = pytest.importorskip("scipy.special")
    function = lambda x: [special.polygamma(order, x) for order in range(4)]
    replays(function, np.array([*ENDS, -1e300]), strict=True, calls=2)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "function",
    [
        lambda a: np.linalg.inv(a),
        lambda a: np.linalg.det(a),
        lambda a: np.array(np.linalg.slogdet(a)),
        lambda a: np.linalg.cholesky(a),
    ],
)
def test_a_matrix_that_is_not_finite_gives_what_numpy_gives(function):
    jitted, regular = jit(function, strict=True), MATRIX @ MATRIX.T
    for value, place, scale in itertools.product(ENDS[3:], np.ndindex(3, 3), (1, 0)):
        a = regular * [scale, 1, 1]
        a[place] = value
        assert_same(outcome(jitted, [a]), outcome(function, [a]))
    plain = jitted.report().plain
    assert_same(jitted(regular), function(regular))
    assert jitted.report().plain == plain


def test_vmap_of_arrays_takes_a_matrix_with_a_nan():
    batch = np.array([MATRIX, MATRIX])
    batch[1, 0, 1] = math.nan
    found = vmap(np.linalg.det)(xp.asarray(batch))
    assert_allclose(np.array(found), [np.linalg.det(MATRIX), math.nan])


@pytest.mark.parametrize("order", "CF")
def test_quantiles_and_positions_lie_in_memory_as_numpys_do(order):
    def function(a):
        forms = itertools.product((np.percentile, np.nanpercentile), (30, [10, 20]))
        rows, *others = np.nonzero(a > 0.5)
        return [f(a, q, axis=1) for f, q in forms], rows, others, rows.ravel(), a[rows, *others]

    assert agrees(function, np.array(RANDOM.random((3, 4, 5)), order=order), calls=2) != "plain"
