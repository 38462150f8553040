"""Derivatives of long loops over matrices, strided views and growing tables, none unrolled."""

import numpy as np
import pytest

import llgrad
from llgrad import grad, hessian, jacobian, jit, jvp, vjp, vmap
from llgrad.frontend.loops.transforms import derivatives
from llgrad.frontend.loops.transforms.derivatives import SHORT_LOOP
from llgrad.lower.control.routine import Allocate, Reserve, walk

RNG = np.random.default_rng(0)
P, LONG = np.array([0.7, 0.4]), SHORT_LOOP + 1
WIDE, TABLE = RNG.normal(size=(104, 104)) / 10, RNG.normal(size=(4, 6, 4))


def differences(function, p, *args, step=1e-5):
    moves = step * np.eye(len(p))
    slopes = [(function(p + d, *args) - function(p - d, *args)) / (2 * step) for d in moves]
    return np.stack(slopes, -1)


def is_looped(function):
    report = function.report()
    return report.kernels == 1 and bool(report.loops) and not (report.plain or report.parts)


def assert_gradient(function, *args):
    slopes = grad(function)
    np.testing.assert_allclose(slopes(P, *args), differences(function, P, *args), rtol=1e-5)
    assert is_looped(slopes)


def products(p, count):
    x = WIDE * p[0]
    for _ in range(count):
        x = WIDE @ x * p[1] + WIDE * p[0]
    return (x * x).sum()


def test_only_a_short_loop_of_large_products_is_unrolled():
    short = grad(products)
    for count in (20, 21):
        np.testing.assert_allclose(short(P, count), differences(products, P, count), rtol=1e-5)
        assert not short.report().loops
    assert_gradient(products, LONG)


def recurrence(step, order, dtype=float):
    """A loop in which `step` takes a positive definite matrix that changes, and a constant one."""
    real, imag = np.random.default_rng(1).normal(size=(2, order, order))
    w = (real + 1j * imag if dtype is complex else real) / order**0.5
    fixed, moving = w @ w.conj().T + np.eye(order), (w + w.conj().T) / 9

    def run(p, count=LONG):
        s = p[0]
        for _ in range(count):
            s = 0.9 * s + np.sin(np.real(step(fixed + moving * s * p[1], w)) / 9) / 9 + p[0] / 20
        return s

    return run


def solved(a, w):
    return np.linalg.solve(a, a[0] * w[0]) @ w[1]


def eigenvalues(a, w):
    return np.linalg.eigvalsh(a) @ w[0]


def logarithm(a, w):
    values, vectors = np.linalg.eigh(a)
    return ((vectors * np.log(values)) @ vectors.conj().T * w).sum()


def polar(a, w):
    u, s, vh = np.linalg.svd(a @ w)
    return (u @ vh * w).sum() + s[0]


def fitted(a, w):
    x, residuals, *_ = np.linalg.lstsq(a[:, :2], w[0], rcond=None)
    return x[0] + residuals[0]


STEPS = {
    "solve": (solved, 33, complex),
    "constant": (lambda a, w: np.linalg.solve(w, a[:, :2]).sum() / 99, 33),
    "inv": (lambda a, w: (np.linalg.inv(a) * w).sum(), 33),
    "cholesky": (lambda a, w: (np.linalg.cholesky(a) * w).sum(), 33),
    "slogdet": (lambda a, w: np.linalg.slogdet(a)[1], 33),
    "eigh": (logarithm, 5),
    "svd": (polar, 5),
    "qr": (lambda a, w: sum((x * w).sum() for x in np.linalg.qr(a)), 5),
    "lstsq": (fitted, 5),
}


SLOW = dict.fromkeys(("constant", "inv"), pytest.mark.stress)


@pytest.mark.parametrize("name", [pytest.param(x, marks=SLOW.get(x, ())) for x in STEPS])
def test_gradient_through_a_factorization(name):
    assert_gradient(recurrence(*STEPS[name]))


@pytest.mark.parametrize(
    ("step", "order"), [(eigenvalues, 3), pytest.param(solved, 33, marks=pytest.mark.stress)]
)
def test_a_hessian_equals_that_of_the_unrolled_loop(step, order, monkeypatch):
    unrolled = hessian(recurrence(step, order))
    expected = unrolled(P, 18)
    assert not unrolled.report().loops
    monkeypatch.setattr(derivatives, "SHORT_LOOP", 0)
    llgrad.clear_caches()
    looped = hessian(recurrence(step, order))
    np.testing.assert_allclose(looped(P, 18), expected, rtol=1e-9)
    assert is_looped(looped)


def test_other_transforms_of_a_host_step():
    run = recurrence(eigenvalues, 3)
    expected = differences(run, P)
    forward = jit(lambda p: jvp(run, (p,), (P,))[1])
    columns, mapped = jacobian(lambda p: run(p) * np.ones(3)), vmap(grad(run))
    np.testing.assert_allclose(forward(P), expected @ P, rtol=1e-5)
    np.testing.assert_allclose(columns(P), [expected] * 3, rtol=1e-5)
    np.testing.assert_allclose(mapped(np.array([P * 2, P]))[1], expected, rtol=1e-5)
    np.testing.assert_allclose(vjp(run, P)[1](1.0)[0], expected, rtol=1e-5)
    assert all(map(is_looped, (forward, columns, mapped)))


def test_a_while_loop_and_a_singular_matrix():
    def root(p, a):
        x = np.ones(33)
        while abs(error := a @ x + p[0] * x**3 - p[1]).max() > 1e-13:
            x = x - np.linalg.solve(a + np.diag(3 * p[0] * x**2), error)
        return x.sum()

    assert_gradient(root, WIDE[:33, :33] + 2 * np.eye(33))
    with pytest.raises(np.linalg.LinAlgError):
        grad(root)(P * [0, 1], np.zeros((33, 33)))


def test_the_tape_is_quadratic(monkeypatch):
    found, device = [], type(llgrad.Device["CPU"])
    link = device.link_routine
    monkeypatch.setattr(device, "link_routine", lambda *args: found.append(args[1]) or link(*args))
    run = recurrence(STEPS["cholesky"][0], 64)
    grad(lambda p: run(p, 300))(P)
    memory = [x.nbytes for x in walk(found[0].body) if isinstance(x, Allocate | Reserve)]
    assert sum(memory) < 300 * 12 * 64**2 * 8


def test_reshaping_a_strided_array():
    def total(p):
        a = TABLE * p[0]
        for _ in range(30):
            a[:, 3:] = np.sin(a[:, :3].reshape(6, 8) * p[1]).reshape(4, 3, 4)
            a[::2].reshape(2, 24)[:, :5] += a[1::2, 3:].reshape(-1)[:5] / 9
        return (a * TABLE).sum()

    assert_gradient(total)


@pytest.mark.parametrize(
    "reshaped",
    [
        lambda a: a[:, :3].reshape(-1),
        lambda a: a[:, :, ::2].reshape(-1),
        lambda a: a[::-1].reshape(2, 2, 24),
        lambda a: np.reshape(a[:, 1:5], (8, 1, 8)),
        lambda a: a[:, :4].T.reshape(2, 2, 4, 4),
        lambda a: a[:, :4].T.reshape(16, 4, order="F"),
    ],
)
def test_a_reshaped_array_is_a_view_where_it_is_in_numpy(reshaped):
    def run(a):
        total = 0.0
        for step in range(30):
            part = reshaped(a)
            part[1] += step
            total += part[0].sum() + part[1].sum()
        return total

    found, expected, compiled = TABLE.copy(), TABLE.copy(), jit(run, strict=True)
    np.testing.assert_allclose(compiled(found), run(expected))
    np.testing.assert_allclose(found, expected)
    assert is_looped(compiled)


def test_interpolating_in_a_growing_list():
    def delayed(p, count):
        times, values = [0.0], [1.0]
        for step in range(count):
            past = np.interp(0.01 * step - p[1] * 0.333, times, values)
            values.append(values[-1] - 0.01 * p[0] * past)
            times.append(0.01 * (step + 1))
        return np.interp(np.array([-1, 0.555, 1e9]), np.array(times), values).sum()

    assert_gradient(delayed, 100)
