"""Complex arrays, elements and array statements in compiled loops."""

import cmath

import numpy as np
import pytest

import llgrad.numpy as xp
from llgrad import Tensor, jit
from test.frontend.both_ways import agrees, assert_same, data, fronts_agree, waves


def elements(z, x):
    out, total = np.empty_like(z), 0
    for i in range(len(z)):
        w = z[i] * z[i - 1].conjugate() / (x[i] + 9j) - z[i] ** 3
        out[i] = w if w.real > 0 and w != z[i] else -w
        if i % 7 == 0:
            out[i // 2] = x[i]
        total += w * abs(w)
    return out, total, z[3].item()


def statements(z, x):
    a, y = np.outer(z[:6], z[6:12]) / 9, np.zeros(6, z.dtype)
    for i in range(len(z)):
        y = a @ y / (1 + np.linalg.norm(y)) + np.exp(1j * x[i]) * z[i]
        y[1:] -= np.vdot(y, y).real / 99 + y.prod() / 99 + y.cumsum()[:-1] / 9
    return y, y.sum()


def parts(z, x):
    out = np.zeros(len(z), z.dtype)
    for i in range(len(z)):
        out.real[i], z.imag[i] = z.imag[i], x[i]
        z.view(x.dtype)[2 * i] += 1
        out[i:].imag += x[: 2 * 3].view(z.dtype).sum().imag
    return out, out.imag, z.real[2:]


def functions(z, x):
    found = []
    for w in z:
        size, angle = cmath.polar(w)
        c = cmath.sqrt(w) + cmath.exp(1j * angle) + cmath.rect(size, 2) ** 1.5 + cmath.log(w, 3)
        found.append(c + complex(np.tanh(w) * np.angle(w)) ** -2 * cmath.isfinite(w))
    return np.array(found), found


def in_a_routine(function, *args, **options):
    jitted = jit(function, strict=True, **options)
    for _ in range(2):
        ours, theirs = ([np.copy(x) if np.ndim(x) else x for x in args] for _ in range(2))
        assert_same((jitted(*ours), ours), (function(*theirs), theirs))
    assert jitted.report().loops and not jitted.report().plain
    return jitted.report().loops


@pytest.mark.parametrize("function", [elements, statements, parts, functions])
def test_double_precision(function):
    in_a_routine(function, waves(41), data(41))


@pytest.mark.parametrize("function", [elements, statements, parts])
def test_single_precision(function):
    in_a_routine(function, waves(41, dtype="F"), data(41, dtype="f"))


def test_a_complex_number_made_from_a_float_argument():
    def turned(z, dt):
        for _ in range(200):
            z = z * np.exp(1j * dt * abs(z) ** 2)
        return z

    in_a_routine(turned, waves(41), 1e-4)


def scaled(z, c, mask):
    for i in range(len(z)):
        w = z[i] * c
        z[i] = w / (z[i] + 3) if mask[i] else w


def test_a_loop_over_elements_is_vectorized_and_keeps_numpys_bits():
    z, mask, jitted = waves(1001), data(1001) > 0, jit(scaled, strict=True)
    want = z.copy()
    for c in waves(5).tolist():
        jitted(z, c, mask), scaled(want, c, mask)
    assert z.tobytes() == want.tobytes()
    assert jitted.report().loops[0].lanes > 1 and jitted.report().replayed >= 2


@pytest.mark.parametrize(
    "step",
    [
        lambda c: 1 / c,
        lambda c: cmath.log(c),
        lambda c: c**-1.5,
        lambda c: c < 1,
        lambda c: float(c),
    ],
)
def test_errors_are_pythons(step):
    agrees(lambda x: [step(complex(k - 30, 0)) for k in range(len(x))], data(41), calls=1)


def test_lists_of_complex_arrays():
    in_a_routine(lambda z: np.array([z[:3] * w for w in z if w.real > 0]), waves(41))


def rotated(z):
    for k in range(500):
        z = z * (1j / (k + 1)) + z.conj() * z.real / 9
    return z, z.imag


@pytest.mark.parametrize("front", [Tensor, xp.asarray])
def test_tensors_and_arrays(front):
    assert fronts_agree(rotated, lambda: (front(waves(5)),), strict=True).loops


def test_on_opencl(gpu):
    in_a_routine(scaled, waves(1001), 2j, data(1001) > 0, device=gpu.name)


def test_reductions_and_products_on_opencl(gpu):
    z, function = waves(3, 700, dtype="F"), lambda z: (z.sum(1), z @ z.conj().T)
    for got, want in zip(function(xp.asarray(z, device=gpu.name)), function(z)):
        np.testing.assert_allclose(np.asarray(got), want, atol=1e-3, strict=True)


def escaping(c):
    rows, columns = np.mgrid[: len(c), : len(c[0])]
    counts, c = np.zeros(c.shape, int), c.copy()
    rows.shape = columns.shape = c.shape = c.size
    z = np.zeros_like(c)
    for turn in range(30):
        z = z * z + c
        is_out = abs(z) > 2
        counts[rows[is_out], columns[is_out]] = turn
        if turn % 2:  # which must make the mask's positions be found again
            is_out[::5] = True
        kept = c[is_out]
        np.logical_not(is_out, is_out)
        z, c, rows, columns = z[is_out], c[is_out], rows[is_out], columns[is_out]
    return counts, z, kept


def test_arrays_that_shrink():
    in_a_routine(escaping, waves(9, 11) / 2)
