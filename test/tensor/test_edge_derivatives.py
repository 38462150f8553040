"""Derivatives at special points, against closed forms and series."""

import math

import numpy as np
import pytest
from numpy.polynomial import Polynomial
from numpy.testing import assert_allclose, assert_array_equal

from llgrad import Tensor, grad, jit


def slope(function, argument=0):
    """The derivative of an elementwise function."""
    return grad(lambda *args: function(*args).sum(), argument)


def hessian(function, x):
    return [grad(lambda x: grad(function)(x)[row])(x).tolist() for row in range(len(x))]


@pytest.mark.parametrize(("dtype", "tolerance"), [("f8", 1e-11), ("f4", 1e-4)])
def test_sinc(dtype, tolerance):
    terms = [(-1) ** (k // 2) * np.pi**k / math.factorial(k + 1) * (k % 2 == 0) for k in range(40)]
    x, function = np.array([0, 1e-30, -1e-9, 1e-4, 0.1, -0.318, 0.319, 0.7, 1.3], dtype), np.sinc
    for order in (1, 2, 3):
        function = slope(function)
        assert_allclose(function(x), Polynomial(terms).deriv(order)(x.astype(float)), tolerance)


def test_powers():
    x, y, log = np.array([0, 0, 0, 2, 0.0]), np.array([0, 2, 3, 0, np.inf]), math.log(2)
    by_x, by_y = slope(np.power), slope(np.power, 1)
    assert by_x(x, y).tolist() == [0] * 5
    assert slope(by_x)(x, y).tolist() == [0, 2, 0, 0, 0]
    assert slope(by_x, 1)(x, y)[1:].tolist() == slope(by_y)(x, y)[1:].tolist() == [0, 0, 0.5, 0]
    assert_allclose(slope(by_y, 1)(x, y), [0, 0, 0, log**2, 0])


def test_a_polynomial_at_zero():
    function = lambda x: np.sum([1.0, 2, 3, 4] * x ** np.arange(4))
    for expected in (2, 6, 24, 0):
        function = grad(function)
        assert function(np.float64(0)) == expected


@pytest.mark.parametrize("make", [Tensor, np.array])
@pytest.mark.parametrize("point", [[0.0, 0, 0], [0.0, 5, 0], [2.0, 0, 0], [2**-40, 2**-20, 3]])
def test_products_near_zero(make, point):
    (a, b, c), x = point, make(np.float32(point))
    assert_allclose(hessian(lambda x: x.prod(), x), [[0, c, b], [c, 0, a], [b, a, 0]])
    expected = [[0, 1 + c, b], [1 + c, 0, a], [b, a, 0]]
    assert_allclose(hessian(lambda x: x.cumprod(0).sum(), x), expected)


def test_a_third_derivative_among_three_zeros():
    for function in (lambda x: x.prod(), lambda x: x.cumprod(0).sum()):
        assert hessian(lambda x: grad(function)(x)[0], np.zeros(3))[1] == [0, 0, 1]


def test_cumprod_of_a_length_that_changes():
    curvature = jit(slope(slope(lambda x: x.cumprod(0))))
    for length in range(2, 9):  # at zero, only x[0] * x[1] curves
        assert curvature(Tensor(np.zeros(length))).tolist() == [1, 1] + [0] * (length - 2)


@pytest.mark.parametrize("order", [0.5, 1.5, 2, 3, -1])
def test_a_zero_row_leaves_the_other_norms_alone(order):
    total = lambda x: (np.linalg.norm(x, order, axis=-1) ** 2).sum()
    x = np.array([[0.0, 0], [3, 4]])
    for function in (grad(total), slope(grad(total))):
        assert_allclose(function(x), [[0, 0], function(x[1])])


def test_interp():
    xp, fp = np.array([0.0, 0, 1, 2, 2, 4, 4]), np.array([9.0, 1, 3, 4, 6, 7, 9])
    x = np.array([-np.inf, -1, 0, 0.5, 1, 2, 3, 4, 5, np.inf])
    by_x, by_xp, by_fp = slope(np.interp, (0, 1, 2))(x, xp, fp)
    assert_array_equal(by_x, [0, 0, 2, 2, 1, 0.5, 0.5, 0, 0, 0])  # at a knot, from the right
    assert_array_equal(by_xp, [0, -3, -2, 0, -0.75, -0.25, 0])
    assert_array_equal(by_fp, [2, 1.5, 1.5, 0, 1.5, 0.5, 3])
    assert_array_equal(slope(slope(np.interp), 2)(x, xp, fp), [0, -2, 1, 1, -1, 1, 0])
    assert np.isfinite(slope(slope(np.interp, 1), 1)(x, xp, fp)).all()


def test_ends_at_which_pytorch_gives_nan():
    zeros, far = np.zeros(1), np.array([-np.inf])
    assert slope(np.logaddexp)(far, far) == slope(np.logaddexp2)(far, far) == 0.5
    for function, x in [(np.hypot, zeros), (np.arctan2, zeros), (np.arctan2, far)]:
        assert slope(function)(x, zeros) == slope(slope(function))(x, zeros) == 0


def test_what_a_mask_leaves_out_has_no_derivatives():
    total = lambda x: (np.log(x[x > 0]) * x[2]).sum() + np.nanstd(np.where(x > 0, x, np.nan))
    expected = np.zeros((4, 4))
    expected[2:, 2:] = [[0.5, 0.25], [0.25, -0.125]]
    assert_allclose(hessian(total, np.array([0.0, -1, 2, 4])), expected, atol=1e-15)
