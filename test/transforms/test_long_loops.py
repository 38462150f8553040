"""Derivatives of long loops over matrices, strided views and growing tables, none unrolled."""

import numpy as np
import pytest

from llgrad import grad, jit
from llgrad.frontend.loops.derivatives import SHORT_LOOP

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
    assert_gradient(products, LONG)
    short = grad(products)
    np.testing.assert_allclose(short(P, 20), differences(products, P, 20), rtol=1e-5)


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
