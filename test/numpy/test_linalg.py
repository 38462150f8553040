"""Factorizations, solves and host steps, against NumPy and SciPy."""

import numpy as np
import pytest
from numpy.linalg import LinAlgError
from numpy.testing import assert_allclose, assert_array_equal

import llgrad.numpy as xp
from llgrad import Tensor, explain, grad, jit, stats
from test.frontend.both_ways import agrees, replays
from test.workbench.conftest import exported  # noqa: F401  (a fixture)
from test.workbench.test_export import needs_gcc

la, stress = np.linalg, pytest.mark.stress


def normal(*shape, dtype=float, seed=0):
    parts = np.random.default_rng(seed).normal(size=(2, *shape))
    return (parts[0] + 1j * parts[1] if np.dtype(dtype).kind == "c" else parts[0]).astype(dtype)


def regular(*shape, dtype=float):
    """Far from singular, but every pivot needs a swap."""
    n = shape[-1]
    return (normal(*shape, n, dtype=dtype) / n**0.5 + 4 * np.eye(n)[::-1]).astype(dtype)


def definite(*shape, dtype=float):
    a = regular(*shape, dtype=dtype)
    return a @ a.conj().mT


def all_of_them(a, s, b):
    return la.solve(a, b), la.inv(a), la.cholesky(s), la.slogdet(a), la.det(a / 4)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((11, 3), float),
        ((12,), float),
        ((75,), float),
        ((5, 2), complex),
        *[pytest.param(x, float, marks=stress) for x in ((1,), (9, 8), (3, 2, 20), (2, 300))],
        *[pytest.param(x, complex, marks=stress) for x in ((7,), (20,), (33,), (301,))],
        pytest.param((40,), np.float32, marks=stress),
    ],
)
def test_small_and_blocked_factorizations(shape, dtype):
    a, s = regular(*shape, dtype=dtype), definite(*shape, dtype=dtype)
    replays(all_of_them, a, s, normal(*shape, shape[-1], dtype=dtype), strict=True, calls=2)


def test_one_compilation_serves_every_large_order():
    """Some orders end within a panel, or a tile, or are past one pass of a product."""
    for n in (75, 33, 64, 97, 530):
        a, s, before = regular(n), definite(n), stats().kernels_compiled
        assert_allclose(xp.linalg.solve(xp.asarray(a), s), la.solve(a, s), atol=1e-11)
        assert_allclose(xp.linalg.cholesky(xp.asarray(s)), la.cholesky(s), atol=1e-13)
        assert n == 75 or stats().kernels_compiled - before <= 2  # which check the margins


@pytest.mark.parametrize(
    "function",
    [
        lambda a, s: la.solve(a, s[0, 0]),
        lambda a, s: la.solve(a[:, None], s.astype(np.float32)),
        lambda a, s: la.cholesky(s + np.tril(a, -1), upper=True),
        lambda a, s: la.inv((a * 9).astype(int).mT)[::2],
        lambda a, s: (la.matrix_power(a, -3), la.matrix_power(a, 0), la.matrix_power(a, 1) is a),
        lambda a, s: la.multi_dot([a[0, 0], s[0], a[1][:, :2], s[1][:2]]),
        lambda a, s: (la.det(a[:, :0, :0]), la.inv(a[:0]), la.solve(a, s[..., :0])),
        lambda a, s: (la.det(a * 0), la.slogdet(a * 0), la.det(a * [[1e200], [1e200], [1e-200]])),
    ],
)
def test_shapes_and_dtypes(function):
    replays(function, regular(11, 3), definite(11, 3), strict=True, calls=2)


def test_a_nan_stays_in_its_own_matrix():
    a = regular(11, 3)
    a[4] = np.nan
    replays(lambda a: la.inv(a), a, strict=True, calls=2)


def singular(n):
    """Each kind, and some that only rounding decides."""
    ones, repeated, empty = np.ones((n, n)), regular(n), regular(n)
    repeated[-1], empty[:, 1] = repeated[0], 0
    return [ones, repeated, empty, np.arange(n * n * 1.0).reshape(n, n), -np.eye(n)]


@pytest.mark.parametrize("n", [3, 75])
@pytest.mark.parametrize("function", [la.inv, la.cholesky])
def test_a_replay_raises_just_when_numpy_does(function, n):
    def attempt(a, log):
        log[0] += 1
        try:
            function(a)
        except LinAlgError as error:
            return str(error)
        return "fine"

    jitted, log = jit(attempt, strict=True), np.zeros(1)
    for a in (definite(n), definite(n), *singular(n), np.diag(10.0 ** -np.arange(n))):
        assert jitted(a, log) == attempt(a, np.zeros(1))
    assert log[0] == 8
    assert jitted.report().replayed >= 2


def test_every_front_raises_at_the_call():
    a = np.ones((3, 3))
    calls = [
        lambda: xp.linalg.inv(xp.asarray(a)),
        lambda: Tensor(a).solve(Tensor(a)),
        lambda: Tensor(-a).cholesky(),
        lambda: jit(lambda x: (x.inverse(), 1)[1])(Tensor(a)),
        lambda: grad(lambda x: la.inv(x).sum())(a),
        lambda: Tensor(a * np.nan).svd(),
    ]
    for call in calls:
        with pytest.raises(LinAlgError):
            call()
    with pytest.raises(ValueError, match="square matrices"):
        Tensor(a[:2]).det()
    with pytest.raises(ValueError, match="doesn't fit"):
        Tensor(a).solve(Tensor(a[:2]))


def test_constants_are_factored_once():
    function = jit(lambda x: la.inv(np.eye(3) * 2 + np.tri(3)) @ x)
    function(np.ones(3))
    assert function.report().kernels == 1


def test_loops_with_orders_that_change():
    def leading_minors(s, b):
        total = np.zeros(len(s))
        for k in range(len(s) + 1):
            total[:k] += la.solve(s[:k, :k], b[:k]) * la.slogdet(s[:k, :k])[1]
        return total

    function, s, b = jit(leading_minors, strict=True), definite(30), normal(30)
    assert_allclose(function(s, b), leading_minors(s, b))
    assert function.report().loops


def test_a_loop_of_large_complex_solves():
    def resolvents(a, b, points):
        total = np.zeros_like(b)
        for z in points:
            total += la.solve(a * z + 50 * np.eye(len(a)), b)
        return total

    a, b, z = (normal(*shape, dtype=complex) for shape in [(200, 200), (200, 8), (32,)])
    assert_allclose(jit(resolvents, strict=True)(a, b, z / 4), resolvents(a, b, z / 4))


def scipys(a, s, b):
    from scipy import linalg

    factor, lu = linalg.cho_factor(s), linalg.lu_factor(a)
    return (
        (factor, linalg.cho_solve(factor, b), lu, linalg.lu_solve(lu, b, trans=2)),
        linalg.solve_triangular(linalg.cholesky(s, lower=True), b, trans="C", lower=True),
        linalg.solve_triangular(a / 9, b, unit_diagonal=True),
        linalg.solve(s, b, assume_a="pos").copy() + linalg.solve(a, b).copy(),
    )


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((3, 2), complex),
        ((75,), float),
        *[pytest.param((50, 20), x, marks=stress) for x in (float, np.float32, complex)],
    ],
)
def test_scipys_functions(shape, dtype):
    pytest.importorskip("scipy.linalg")
    a, s = regular(shape[0], dtype=dtype), definite(shape[0], dtype=dtype)
    replays(scipys, a, s, normal(*shape, dtype=dtype), strict=True, calls=2)


def test_scipys_errors():
    linalg = pytest.importorskip("scipy.linalg")
    function = lambda a, b: linalg.solve_triangular(a, b)
    for a in (np.diag([1.0, 0.0]), np.diag([1.0, np.inf]), np.ones((2, 3))):
        agrees(function, a, np.ones(2), calls=2)


@pytest.mark.parametrize(
    "function",
    [
        lambda a: (la.eigh(a[:, :3] * 2, "U"), la.eigvalsh(a[0, :3]) + 1),
        lambda a: (la.svd(a + 1), la.svd(a.mT, False), la.svdvals(a.astype(np.float32))),
        lambda a: (la.qr(a), la.qr(a[0], "complete"), la.qr(a.mT, "r"), la.pinv(a * 1j)),
        lambda a: (la.lstsq(a[0], a[1, :, 0]), la.lstsq(a[0].T, a[1, :3], rcond=1e-9)),
        lambda a: (la.eigvals(a[0, :3] @ a[0, :3].T) + 0, la.eig(a[:, :3])[1] + 0),
    ],
)
def test_a_decomposition_keeps_the_graph_whole(function):
    replays(function, normal(2, 5, 3), calls=3)


def test_a_loop_may_call_the_host(gpu):
    def lowest(stack):
        total = la.svdvals(stack[0])[0]
        for k in range(2, len(stack)):
            total += la.eigvalsh(stack[k, : k % 3 + 1, : k % 3 + 1])[0]
        return total

    def after(a, x):
        total, scale = 0.0, la.svdvals(a)[0]
        for k in range(len(x)):
            total += x[k] * scale
        return total

    function, stack = jit(lowest, strict=True), normal(40, 3, 3)
    assert_allclose(function(stack), lowest(stack))
    assert function.report().loops
    assert agrees(after, stack[0], normal(3000), device=gpu.name, calls=2) == "parts"


def test_host_steps_that_fail_or_guess_wrong():
    fit, roots = jit(lambda a: la.lstsq(a, a[:, 0])[1]), jit(lambda a: la.eigvals(a[:2]) * 2)
    for a in (np.eye(3, 2), np.eye(3, 2), np.ones((3, 2)), np.array([[0, 1.0], [-1, 0], [0, 0]])):
        assert fit(a).shape == la.lstsq(a, a[:, 0])[1].shape
        assert_allclose(roots(a), la.eigvals(a[:2]) * 2, strict=True)
    agrees(lambda a: la.svd(a), np.full((2, 2), np.nan), calls=2)


def test_filters_keep_the_graph_whole():
    ndimage = pytest.importorskip("scipy.ndimage")

    def edges(image, weights, sigma):
        smooth = ndimage.gaussian_filter(image * 2, (sigma, 1), mode="wrap")
        sharp = ndimage.convolve(smooth, weights) + ndimage.median_filter(image, size=3)
        return sharp, ndimage.binary_dilation(sharp > 0, iterations=2)

    replays(edges, normal(9, 8), normal(3, 3), 1.5, strict=True, calls=3)
    agrees(lambda x: ndimage.sobel(x, mode="unknown"), normal(4, 4), calls=2)


@pytest.mark.parametrize("function", [lambda a: a.T @ a, lambda a: np.cov(a)])
def test_a_product_with_its_own_transpose_computes_one_triangle(function):
    a = normal(270, 301)
    assert any(kernel.name.startswith("gram") for kernel in explain(function, a).kernels)
    found = jit(function)(a)
    assert_allclose(found, function(a), atol=1e-11)
    assert_array_equal(found, found.T)


@pytest.mark.parametrize("shape", [(300, 3), pytest.param((70,), marks=stress)])
def test_on_a_device(gpu, shape):
    function = lambda a, b: (la.solve(a, b), la.eigvalsh(a))
    replays(function, regular(*shape), normal(*shape, 2), device=gpu.name, strict=True, calls=2)


@needs_gcc
def test_an_export_reports_a_singular_matrix(exported):  # noqa: F811
    native = exported(lambda a: la.inv(a), regular(9, 3), sizes=[{0: "count"}])
    a, found = regular(21, 3), np.zeros((21, 3, 3))
    assert native(a, found, 21) == 0
    assert_allclose(found, la.inv(a))
    assert native(a * 0, found, 21) != 0
