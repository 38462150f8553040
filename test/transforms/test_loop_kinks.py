"""A compiled loop has the derivatives of the same turns written out, also where slopes are odd."""

import math

import numpy as np
import pytest

from llgrad import explain, grad, jit, jvp, vjp
from test.transforms.test_loop_derivatives import DATA, X, assert_close, assert_looped, differences
from test.workbench.conftest import exported  # noqa: F401  (a fixture)
from test.workbench.test_export import needs_gcc

GAPPED = np.where(DATA > 1, np.nan, DATA)


def last_root_unused(p):
    total, root = 0.0, 1.0
    for i in range(40, -1, -1):
        total, root = total + root, np.sqrt(p[0] * i)
    return total


def diagonal_unused(p):
    x, distances = DATA * p[0], np.zeros((20, 20))
    for i in range(20):
        for j in range(20):
            distances[i, j] = math.sqrt((x[i] - x[j]) ** 2 + (x[i + 1] - x[j + 1]) ** 2)
    return distances[0, 1:].sum()


def missing_data(p):
    mean, total = p[2:], 0.0
    for y in GAPPED:
        error = (y - mean) * p[1]
        square = error @ error
        if not np.isnan(y):
            mean, total = mean + 0.1 * error, total + square
    return total


def from_rest(p):
    u = v = 0.0
    for _ in range(40):
        drag = p[0] * math.sqrt(u * u + v * v)
        u, v = u + 0.01 * (p[1] - drag * u), v - 0.01 * (9.8 + drag * v)
    return u


def complex_zero(p):
    wave = np.array([1, 0j])
    for _ in range(40):
        wave = wave - 0.01j * (p[0] * wave[::-1] + p[1] * abs(wave) ** 2 * wave)
    return wave[1].imag


def along(function, x, direction):
    return jvp(function, (x,), (direction,))[1]


@pytest.mark.parametrize(
    "function", [last_root_unused, diagonal_unused, missing_data, from_rest, complex_zero]
)
def test_what_has_no_part_in_the_result_gives_no_nan(function):
    expected, gradient = differences(function, X), grad(function)
    assert_close(gradient(X), expected)
    assert_close(gradient(X), expected)
    assert_looped(gradient)
    assert_close(along(function, X, X), expected @ X)


def test_a_stored_pullback_gives_none_either():
    assert_close(vjp(last_root_unused, X)[1](1.0)[0], differences(last_root_unused, X))


@needs_gcc
def test_explain_and_export_give_none_either(exported):  # noqa: F811
    assert "a routine" in str(explain(grad(last_root_unused), X))
    native, found = exported(grad(last_root_unused), X), np.zeros(4)
    assert native(X, found) == 0
    assert_close(found, differences(last_root_unused, X))


def test_states_that_cannot_be_reached():
    logsumexp = pytest.importorskip("scipy.special").logsumexp

    def likelihood(p):
        moves = np.where(np.eye(3) + np.eye(3, k=1), 0, -np.inf) + p[3] * np.eye(3)
        scores = np.array([0, -np.inf, -np.inf])
        for y in DATA:
            scores = logsumexp(scores[:, None] + moves, axis=0) - (p[:3] - y) ** 2
        return logsumexp(scores)

    assert_close(grad(likelihood)(X), differences(likelihood, X))


def test_a_computed_zero_does_not_hide_an_infinite_slope():
    def squares(p):
        total = 0.0
        for i in range(40):
            total += np.sqrt(p * i) ** 2
        return total

    assert np.isnan(grad(squares)(0.0)) and np.isnan(along(squares, 0.0, 1.0))


def test_a_cotangent_of_minus_zero_has_its_derivative():
    def pulled(p):
        return vjp(from_rest, p)[1](-(p[0] - X[0]))[0]

    found = jit(lambda p: along(pulled, p, np.eye(4)[0]), strict=True)(X)
    assert_close(found, -differences(from_rest, X))


@pytest.mark.parametrize("count", [3, 20])
def test_equal_extremes_share_the_gradient(count):
    def spread(x):
        return sum((x + y).max() + 2 * (x * y).min() for y in DATA)

    gradient = grad(spread)
    assert_close(gradient(np.ones(count)), (len(DATA) + 2 * DATA.sum()) / count)
    assert_looped(gradient)


def test_the_cause_of_writing_out_a_loop_is_given():
    def eigenvalues(p):
        return sum(np.linalg.eigvalsh(np.diag(p * y))[0] for y in DATA[:14])

    def logarithms(p):
        return sum(math.log(p[0] - y) for y in DATA)

    (gradient := grad(eigenvalues))(X)
    assert "written out: " in gradient.report() and "eigh" in gradient.report()
    with pytest.raises(RuntimeError, match="written out, because"):
        grad(logarithms)(X / 2)
