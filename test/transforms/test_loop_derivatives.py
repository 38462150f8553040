"""Derivatives and vmap through compiled loops, against finite differences of the plain function."""

import math

import numpy as np
import pytest

import llgrad
from llgrad import Tensor, grad, hessian, jacobian, jit, jvp, value_and_grad, vjp, vmap
from llgrad.engine.counters import counters
from llgrad.lower.control.routine import Allocate, Reserve, walk

RNG = np.random.default_rng(0)
X, DATA, MATRIX = RNG.uniform(0.5, 1.5, 4), RNG.normal(size=40), RNG.normal(size=(20, 20)) / 5


def recurrence(p):
    s = 0
    for x in DATA:
        s = p[0] * math.sin(s) + p[1] * x
    return s * p[2]


def rates(y, p):
    prey, predator = y
    return np.array(
        [p[0] * prey - p[1] * prey * predator, p[3] * prey * predator - p[2] * predator]
    )


def ode(p, steps=40, y=np.array([2.0, 1.0])):  # noqa: B008
    path = []
    for _ in range(steps):
        y = y + 0.01 * rates(y + 0.005 * rates(y, p), p)
        path.append(y)
    return np.mean((np.array(path) - 1) ** 2)


def newton(p):
    x = p[0]
    while abs(x**3 + p[1] * x - 9) > 1e-13:
        x = x - (x**3 + p[1] * x - 9) / (3 * x**2 + p[1])
    return x


def exits(p):
    total = p[3]
    for i in range(30):
        if DATA[i] < -1:
            continue
        for j in range(i):
            total += np.tanh(p[j % 4] * total) * DATA[j] / 9
            if DATA[j] > 1.2:
                break
            if i + j > 24:
                return total * p[0]
        else:
            total *= p[1]
    return total


def guarded_root(p):
    total = 0.0
    for x in DATA:
        if x * p[0] > 0:
            total += np.sqrt(x * p[0]) + np.log(x * p[1])
    return total


def swapped(p):
    old, new = DATA * p[0], np.zeros(40)
    for _ in range(21):
        new[1:-1] = old[1:-1] + p[1] * np.sin(old[2:] - 2 * old[1:-1] + old[:-2]) / 9
        old, new = new, old
    return old @ DATA


def three_alive(p):
    a, b = p * 1, p * p
    for x in DATA:
        a, b = (b, np.sin(a + b)) if x > 0 else (a, a * b / 2 + x)
    return (a * b).sum()


def in_place(p):
    a = MATRIX * p[0] + np.eye(20) * (3 + p[1])
    for k in range(19):
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
    return np.log(np.diag(a)).sum()


def recurrent(p):
    h, w = np.zeros(20), MATRIX * p[0]
    for x in DATA:
        h = np.tanh(w @ h + p[1] * x)
    return h.max() + np.prod(h[:5] + 1) + np.cumsum(h)[7]


def kalman(p):
    f, h = np.eye(4) + np.eye(4, k=2) * p[2], np.eye(2, 4)
    x, c, loss = np.zeros(4), np.eye(4), 0.0
    for z in DATA.reshape(-1, 2):
        x, c = f @ x, f @ c @ f.T + p[0] * np.eye(4)
        y, s = z - h @ x, h @ c @ h.T + p[1] * np.eye(2)
        gain = c @ h.T @ np.linalg.inv(s)
        x, c = x + gain @ y, (np.eye(4) - gain @ h) @ c
        loss += y @ np.linalg.solve(s, y) + np.log(np.linalg.det(s))
    return loss


def with_rules(p):
    y = p
    for x in DATA[:20]:
        y = np.sinc(y) + np.hypot(y, x) / 4 + np.copysign(p, x) / 3 + np.logaddexp(y[0], p[1]) / 5
        y = y / np.linalg.norm(y, 3) + np.cbrt(y[1] + 9)
    return y[2]


def scattered(p):
    bins, stack = np.zeros(5), [p[0]]
    for x in DATA:
        bins[int(abs(x) * 9) % 5] += p[int(x > 0)] * stack[-1]
        stack.append(np.cos(bins.sum() / 9) if x > 0 else stack.pop() * p[2])
    return np.sort(bins)[1] + sum(stack)


def spectral(p):
    u, k = DATA[:16] * p[0], np.fft.rfftfreq(16)
    for _ in range(20):
        u = np.fft.irfft(np.fft.rfft(u + 0.01 * u * u) * np.exp(1j * k * p[1] - k))
    return u[3]


def masked(p):
    h = DATA * p[1]
    for _ in range(100):
        h = h + 0.3
        h[h > 1] *= p[0] / 2
    return h.sum()


PROGRAMS = [recurrence, ode, newton, exits, guarded_root, swapped, three_alive, in_place]
PROGRAMS += [recurrent, kalman, with_rules, scattered, spectral, masked]


def differences(function, x, step=1e-6):
    columns = [
        (function(x + step * e) - function(x - step * e)) / (2 * step) for e in np.eye(len(x))
    ]
    return np.stack(columns, -1)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=2e-6, atol=2e-7)


def assert_looped(function):
    report = function.report()
    assert report.loops and report.latest in ("traced", "replayed"), report


@pytest.mark.parametrize("function", PROGRAMS)
def test_gradient(function):
    both = value_and_grad(function)
    for x in (X, X[::-1] * 0.9):
        value, gradient = both(np.array(x))
        assert_close(value, function(x))
        assert_close(gradient, differences(function, x))
    assert_looped(both)
    assert both.report().traces == 1


@pytest.mark.parametrize("function", PROGRAMS)
def test_tangent(function):
    along = jit(lambda x, v: jvp(function, (x,), (v,)), strict=True)
    value, tangent = along(X, DATA[:4])
    assert_close(value, function(X))
    assert_close(tangent, differences(function, X) @ DATA[:4])
    assert_looped(along)


@pytest.mark.parametrize("function", [recurrence, ode, newton, swapped])
def test_hessian(function):
    second = hessian(function)
    assert_close(second(X), differences(grad(function), X))
    assert_looped(second)


@pytest.mark.parametrize("function", [recurrence, newton, three_alive])
def test_reverse_over_reverse(function):
    first = grad(function)
    second = grad(lambda x: first(x) @ DATA[:4])
    assert_close(second(X), differences(first, X) @ DATA[:4])
    assert_looped(second)


def trajectory(p, count):
    y, path = p[:2], np.empty(count)
    for k in range(200):
        y = y + 0.01 * rates(y, p)
        path[k % count] = y[0]
    return path


@pytest.mark.parametrize("count", [2, 50])
def test_jacobian_by_either_mode(count):
    derivative = jacobian(trajectory)
    assert_close(derivative(X, count), differences(lambda p: trajectory(p, count), X))
    assert_looped(derivative)


def test_pullback_keeps_what_the_call_saw():
    data = DATA.copy()

    def filtered(p):
        s, out = p[0], np.empty(len(data))
        for k in range(len(data)):
            while abs(s) > 1:
                s *= p[2] / 2
            out[k] = s = s * p[1] + data[k] * s
        return out

    expected, before = differences(filtered, X), counters.kernels_run
    _, pullback = vjp(filtered, X)
    assert counters.kernels_run == before + 1
    data[:] = 0
    vjp(filtered, X * 2)
    for cotangent in (DATA, DATA[::-1]):
        assert_close(pullback(cotangent)[0], cotangent @ expected)
    with pytest.raises(ValueError, match="shape"):
        pullback(np.ones(3))


def test_write_between_a_call_and_its_pullback():
    def both(p, data):
        _, pullback = vjp(lambda p: sum(np.sin(p[0] * x) for x in data), p)
        data *= 2
        return pullback(1.0)[0][0]

    assert_close(jit(both)(X, DATA.copy()), np.cos(X[0] * DATA) @ DATA)


@pytest.mark.parametrize("function", [newton, ode, grad(ode), grad(newton)])
def test_vmap(function):
    mapped, batch = vmap(function), RNG.uniform(0.5, 1.5, (37, 4))
    assert_close(mapped(batch), [function(x) for x in batch])
    assert_looped(mapped)


def test_vmap_threads_examples_that_have_lists():
    mapped = vmap(grad(ode))
    assert_close(mapped(np.tile(X, (2000, 1))), [grad(ode)(X)] * 2000)
    assert mapped.report().loops[-1].is_threaded == (
        llgrad.Device["CPU"].renderer.target.threads > 1
    )


def test_complex_numbers():
    def orbit(c, turns=50):
        z = c * 0
        for _ in range(turns):
            z = 0.3 * z * z + c + 0.1 * z.conjugate()
        return z

    def by_parts(p):
        return np.array([(z := orbit(p[0] + 1j * p[1])).real, z.imag])

    c, seed, slopes = np.complex128(0.2, 0.1), 1 + 2j, differences(by_parts, np.array([0.2, 0.1]))
    tangent, (x, y) = slopes @ [1, 2], [1, -2] @ slopes
    both = jit(lambda c: (jvp(orbit, (c,), (seed,))[1], *vjp(orbit, c)[1](seed)), strict=True)
    assert_close(both(c), (complex(*tangent), complex(x, -y)))
    assert_close(vjp(orbit, np.array([c]))[1](np.array([seed]))[0], [complex(x, -y)])
    assert_looped(both)


def test_trees_with_many_leaves():
    def filtered(params):
        s = 0
        for x in DATA:
            s = np.sin(s + sum(params.values()) * x) / 2
        return np.array([s, 2 * s]), {"count": 3, "last": s, "params": params}

    derivative, params = jacobian(filtered, has_aux=True), {str(k): k / 50 for k in range(12)}
    slopes, aux = derivative(params)
    assert_close(
        slopes["3"], differences(lambda x: filtered({"": x[0]})[0], np.array([1.32]))[:, 0]
    )
    assert_close(aux["last"], filtered(params)[1]["last"])
    assert_looped(derivative)


def test_gradient_of_vmap():
    total, batch = grad(lambda xs: vmap(newton)(xs).sum()), RNG.uniform(0.5, 1.5, (9, 4))
    assert_close(total(batch), [differences(newton, x) for x in batch])
    assert_looped(total)


def test_a_branch_on_data_is_replayed():
    slope = grad(lambda x: math.sqrt(x[0]) if x[0] > 0 else x @ x)
    assert [slope(np.array([x, 1.0]))[0] for x in (4.0, -3.0, 1.0)] == [0.25, -6.0, 0.5]
    assert slope.report().traces == 1


def test_gradients_inside_a_loop():
    def descend(p):
        for _ in range(50):
            p = p - 0.01 * grad(recurrence)(p)
        return p

    assert_close((compiled := jit(descend, strict=True))(X), descend(X))
    assert_looped(compiled)


def test_random_draws_are_made_once():
    def walk_(p, rng):
        x = p[0]
        for _ in range(100):
            x = x * (1 + p[1] * rng.normal() / 20)
        return x

    slope, rng = grad(walk_), np.random.default_rng(1)
    assert_close(slope(X, rng), differences(lambda p: walk_(p, np.random.default_rng(1)), X))
    assert rng.normal() == np.random.default_rng(1).normal(size=101)[-1]
    assert_looped(slope)


def test_work_array_from_outside():
    def smooth(p, work):
        for k in range(1, len(work)):
            work[k] = np.sin(work[k - 1] * p[0] + work[k])
        return work.sum()

    slope, work, expected = grad(smooth), DATA.copy(), DATA.copy()
    assert_close(slope(X, work), differences(lambda p: smooth(p, DATA.copy()), X))
    smooth(X, expected)
    assert_close(work, expected)
    assert_looped(slope)


def test_errors_are_the_functions_own():
    def overrun(p, n):
        return sum(DATA[k] * p[0] for k in range(n))

    slope = grad(overrun)
    for n in (20, 30, 40):
        assert_close(slope(X, n)[0], DATA[:n].sum())
    with pytest.raises(IndexError, match="40"):
        slope(X, 41)


def test_tensors():
    def decay(w):
        h = w * 1
        for _ in range(3000):
            h = h + (w - h.softmax(0) - h.layernorm() / 9).relu() / 3000
        return h.square().sum()

    slope, w = jit(grad(decay)), Tensor(X)
    plain = jit(decay)
    assert_close(slope(w).numpy(), differences(lambda x: plain(Tensor(x)).numpy(), X))
    assert_looped(slope)


@pytest.fixture
def routines(monkeypatch):
    found, device = [], type(llgrad.Device["CPU"])
    link = device.link_routine
    monkeypatch.setattr(device, "link_routine", lambda *args: found.append(args[1]) or link(*args))
    return found


def stored_bytes(routine):
    statements = [x for x in walk(routine.body) if isinstance(x, Allocate | Reserve)]
    return sum(x.nbytes for x in statements)


def test_code_does_not_grow_with_the_trip_count(routines):
    for steps in (2_000, 20_000):
        grad(lambda p, steps=steps: ode(p, steps))(X)
        llgrad.clear_caches()
    assert len({len(list(walk(x.body))) for x in routines}) == 1 < len(routines)


def test_only_what_is_needed_is_stored(routines):
    def linear(p):
        u = DATA * p[0]
        for _ in range(10_000):
            u = 0.5 * (u + np.roll(u, 1)) + p[1]
        return u[0]

    def squashed(p):
        h = np.zeros(20)
        for _ in range(10_000):
            h = np.tanh((MATRIX * p[0]) @ h + p[1])
        return h[0]

    grad(linear)(X), grad(squashed)(X)
    assert stored_bytes(routines[0]) < 10_000 * 10
    assert stored_bytes(routines[1]) < 10_000 * 20 * 8 * 2.5


def path_until(p):
    y, path = p[:2], []
    for step in range(60):
        if step > 20 * p[3]:
            break
        y = y + 0.1 * np.sin(y[::-1]) * p[2]
        if step % 5 == 0:
            path.append(y)
    return np.array(path)


def test_vmap_of_a_loop_that_fills_a_list():
    batch, mapped = np.array([[1, 2, 0.5, 1], [3, 1, 0.2, 1], [0, 1, 2, 1]]), vmap(path_until)
    for rows in (batch, batch[:1]):
        np.testing.assert_allclose(mapped(rows), [path_until(p) for p in rows])
    slopes = grad(lambda rows: (vmap(path_until)(rows) ** 2).sum())
    one = grad(lambda p: (path_until(p) ** 2).sum())
    np.testing.assert_allclose(slopes(batch), [one(p) for p in batch])
    assert not mapped.report().parts and not mapped.report().plain and slopes.report().loops
    batch[2, 3] = 2
    with pytest.raises(ValueError, match="same shape"):
        mapped(batch)


def test_jacobians_of_a_loop_that_fills_a_list_are_not_unrolled():
    batch, step = np.array([[1, 2, 0.5, 1.01], [3, 1, 0.2, 1.01]]), 1e-6 * np.eye(4)[2]
    slopes = [(path_until(p + step) - path_until(p - step)) / 2e-6 for p in batch]
    each = jacobian(path_until)
    mapped, both = vmap(each, in_axes=1), jit(lambda a: (each(a[0]), each(a[1])), strict=True)
    for found in (mapped(batch.T), both(batch)):
        np.testing.assert_allclose(np.array(found)[..., 2], slopes, atol=1e-7)
    assert mapped.report().kernels == both.report().kernels == 1 and not mapped.report().parts


def test_a_bad_index_in_a_long_loop_raises_under_grad():
    def total(a, places):
        result = 0.0
        for step in range(30):
            result += np.sin(a[places[step : step + 2]] * step + 1).sum() * a.sum()
        return result

    with pytest.raises(IndexError):
        grad(total)(X, np.where(np.arange(31) == 3, 9, 0))


def test_a_singular_matrix_in_a_long_loop_raises_where_it_is_solved():
    def total(a, catches):
        result = 0.0
        for step in range(30):
            try:
                result += np.linalg.solve(a * (step != 1), a[0] ** 2)[0]
            except np.linalg.LinAlgError:
                if not catches:
                    raise
        return result

    a = np.diag([2.0, 3.0])
    assert grad(total)(a, True)[0, 0] == pytest.approx(29)
    with pytest.raises(np.linalg.LinAlgError):
        grad(total)(a, False)
