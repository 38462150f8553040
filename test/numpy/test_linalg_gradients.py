"""The derivatives of linear algebra, against differences of NumPy's own results."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from llgrad import Tensor, grad, hessian, jit, jvp, vmap
from llgrad.testing import interpret
from test.numpy.test_linalg import definite, normal, regular

linalg = pytest.importorskip("scipy.linalg")
la, stress, STEP = np.linalg, pytest.mark.stress, 1e-6
SQUARE, DEFINITE, TALL = regular(3), definite(3) + np.diag([0.0, 3, 7]), normal(5, 3)


def size(x):
    """A real function of an array that tells its elements apart."""
    weights = np.cos(np.arange(x.size) + 1.0).reshape(x.shape)
    return np.sum((x * x.conj()).real * weights) + np.sum((x.real + 2 * x.imag) * weights**2)


def moduli(*arrays):
    """The same for vectors whose signs are arbitrary."""
    return sum(size(abs(x)) for x in arrays)


def rebuilt(u, s, vh):
    return size(u * s**2 @ vh)


CASES = {
    "solve": (lambda a: size(la.solve(a, a.T[:, :2] ** 2)), SQUARE),
    "inv": (lambda a: size(la.inv(a)), SQUARE),
    "det": (lambda a: size(la.det(a)), SQUARE),
    "slogdet": (lambda a: sum(map(size, la.slogdet(a))), SQUARE),
    "cholesky": (lambda a: size(la.cholesky(a)), DEFINITE),
    "upper": (lambda a: size(la.cholesky(a, upper=True)), DEFINITE),
    "triangular": (lambda a: size(linalg.solve_triangular(a, a[0], "C")), DEFINITE),
    "unit": (lambda a: size(linalg.solve_triangular(a, a, 0, True, True)), SQUARE),
    "cho_solve": (lambda a: size(linalg.cho_solve(linalg.cho_factor(a), a.T)), DEFINITE),
    "lu": (lambda a: size(linalg.lu_solve(linalg.lu_factor(a), a[0] ** 2)), SQUARE),
    "lu.T": (lambda a: size(linalg.lu_solve(linalg.lu_factor(a), a[0] ** 2, 1)), SQUARE),
    "eigh": (lambda a: moduli(*la.eigh(a)) + size(la.eigvalsh(a, "U")), DEFINITE),
    "svd": (lambda a: rebuilt(*la.svd(a, False)) + size(la.svdvals(a)), TALL),
    "full svd": (lambda a: moduli(*la.svd(a[:4].T)), TALL),
    "qr": (lambda a: size(la.qr(a).Q @ la.qr(a).R ** 2 @ la.qr(a, "r")), TALL),
    "wide qr": (lambda a: moduli(*la.qr(a.T), *la.qr(a[:4], "complete")), TALL),
    "norms": (lambda a: la.norm(a, 2) + 2 * la.norm(a, -2) + 4 * la.norm(a, "nuc"), TALL),
    "symmetric": (lambda a: size(linalg.solve(+a, a[0] ** 2, True, True, assume_a="sym")), SQUARE),
    "transposed": (lambda a: size(linalg.solve(a.real, a[0].real ** 2, transposed=True)), SQUARE),
    "pinv": (lambda a: size(la.pinv(a)) + size(la.pinv(a.T)), TALL),
    "lstsq": (lambda a: sum(map(size, la.lstsq(a, a[:, 0] ** 2))), TALL),
}
QUICK = ("solve", "cholesky", "eigh")


def slope(function, a, direction):
    return (function(a + STEP * direction) - function(a - STEP * direction)) / (2 * STEP)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[stress] * (x not in QUICK)) for x in CASES]
)
def test_first_derivatives(name):
    (function, a), direction = CASES[name], normal(*CASES[name][1].shape, seed=1)
    assert_allclose(np.sum(grad(function)(a) * direction), slope(function, a, direction), 1e-6)


@stress
@pytest.mark.parametrize("name", CASES)
def test_complex_and_second_derivatives(name):
    real, a = CASES[name]
    function = lambda parts: real(parts[0] + 1j * parts[1])
    point, direction = np.stack([a, normal(*a.shape, seed=2) / 3]), normal(2, *a.shape, seed=1)
    gradient = grad(function)
    assert_allclose(np.sum(gradient(point) * direction), slope(function, point, direction), 1e-5)
    curvature = jvp(gradient, (point,), (direction,))[1]
    assert_allclose(curvature, slope(gradient, point, direction), 1e-4, 1e-5)


def test_a_singular_matrix_has_cofactors():
    a = np.array([[0.0, 1, 2], [0, 3, 5], [0, 7, 1]])
    assert_allclose(grad(lambda a: la.det(a))(a), [[-32, 0, 0], [13, 0, 0], [-1, 0, 0]], atol=1e-12)


def test_batching_and_hessians():
    a, b = regular(11, 3), normal(3)
    solved = vmap(lambda a: (la.solve(a, b), la.lstsq(a, b)[0]))(a)
    assert_allclose(solved, [la.solve(a, b)] * 2)
    inverse = la.inv(a[0])
    expected = -np.einsum("jk,li->ijkl", inverse, inverse)
    assert_allclose(hessian(lambda a: la.slogdet(a)[1])(a[0]), expected, atol=1e-12)


@stress
@pytest.mark.parametrize("order", [3, 20, 40])
def test_a_loop_of_solves(order):
    def last(a, x):
        for _ in range(30):
            x = np.tanh(la.solve(a, x) * order)
        return x.sum()

    a, x, direction = regular(order), normal(order), normal(order, order, seed=1)
    expected = slope(lambda a: last(a, x), a, direction)
    assert_allclose(np.sum(grad(last)(a, x) * direction), expected, 1e-5, 1e-8)


def test_tensors():
    a = Tensor(DEFINITE, requires_grad=True)
    (a.cholesky().flatten()[::4].log().sum() * 2).backward()
    assert_allclose(a.grad.numpy(), la.inv(DEFINITE))  # symmetric, as in PyTorch
    x, b = Tensor(regular(11, 3)), normal(11, 3)
    assert_allclose(x.solve(b).numpy(), la.solve(x.numpy(), b[..., None])[..., 0])
    assert_allclose(interpret(x.det()), la.det(x.numpy()))


@stress
def test_the_likelihood_of_a_gaussian_process():
    def loss(theta, x, y):
        length, noise = np.exp(theta)
        kernel = np.exp(-((x[:, None] - x) ** 2) / length) + noise * np.eye(len(x))
        factor = la.cholesky(kernel)
        return y @ linalg.cho_solve((factor, True), y) / 2 + np.log(np.diag(factor)).sum()

    theta, x, y = np.array([0.1, -1.0]), normal(90), normal(90, seed=1)
    assert_allclose(jit(loss, strict=True)(theta, x, y), loss(theta, x, y))
    expected = [slope(lambda t: loss(t, x, y), theta, unit) for unit in np.eye(2)]
    assert_allclose(grad(loss)(theta, x, y), expected, 1e-6)


def test_a_differentiated_function_catches_its_own_error():
    def jittered(x):
        try:
            return la.cholesky(np.diag(x)).sum()
        except la.LinAlgError:
            return la.cholesky(np.diag(x + 5)).sum()

    gradient = grad(jittered)
    for x, slopes in [([1, 4], [1 / 2, 1 / 4]), ([-1, 4], [1 / 4, 1 / 6])] * 2:
        assert_allclose(gradient(np.array(x, float)), slopes)
    with pytest.raises(la.LinAlgError):
        gradient(np.array([-9.0, 1.0]))
