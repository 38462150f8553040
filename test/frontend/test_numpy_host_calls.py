"""Jitted NumPy code that needs its values, loops for long, or is differentiated."""

import copy
import functools
import pickle
import re
import subprocess
import sys
import time
import warnings

import numpy as np
import pytest

import llgrad
from llgrad import grad, jit, value_and_grad
from test.frontend.both_ways import agrees, assert_same, data, how, replays
from test.frontend.watching import no_compiling


def converge(x):
    steps, error = 0, 1
    while error > 1e-3:
        new = (x + 2 / x) / 2
        error, x, steps = np.abs(new - x).max(), new, steps + 1
    return x, steps


def through_handles(x):
    before = x * 2
    x.flat[0] = 5
    np.fill_diagonal(x, before.max())
    x += 1
    return before, x


def through_plain(x):
    grid = np.mgrid[:3, :3][0] * 1.0
    early = grid + x
    grid[1] = x[0]
    grid += x
    return early, grid


@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.linalg.tensorsolve(x @ x.T, x[0]) + 1,
        lambda x: (x[x > 0], np.unique(x.round()), x.tolist(), int(x.sum())),
        through_handles,
    ],
)
def test_a_host_call_is_computed_and_the_call_goes_on(f):
    assert agrees(f, data(3, 3)) == "parts"


def test_an_array_that_numpy_made_can_be_written():
    replays(through_plain, data(3, 3))


def test_kernels_are_reused_after_a_host_call():
    f, x = jit(converge, device="CPU"), np.full(1 << 19, 50.0)
    for _ in range(6):
        f(x)
    before = llgrad.stats().kernels_run
    with no_compiling():
        assert_same(f(x), converge(x))
    assert llgrad.stats().kernels_run > before


def test_a_named_value_is_not_computed_again_after_a_host_call():
    def f(matrix, x):
        y = matrix @ x
        return y if abs(y - x).max() > 0 else x

    def until_the_host_call(matrix, x):
        f(matrix, x)

    counts = []
    for g in (f, until_the_host_call):
        before = llgrad.stats().kernels_run
        jit(g)(data(50, 50), data(50))
        counts.append(llgrad.stats().kernels_run - before)
    assert counts[0] == counts[1]


def test_strict_raises_for_a_failure_of_a_stand_in_but_not_for_the_users_own():
    with pytest.raises(RuntimeError, match=r"memoryview.*test_numpy_host_calls.py:\d+"):
        jit(lambda x: memoryview(x).nbytes, strict=True)(data(2))
    with pytest.raises(KeyError):
        jit(lambda x: x * {}["scale"], strict=True)(data(2))


def test_host_calls_of_constants_are_replayed():
    def f(x):
        for weight in np.linalg.inv(np.eye(2) * 2).sum(0):
            x = x * float(weight) if weight > 0 else x
        return x[np.arange(3)] + np.hanning(5)[np.arange(3)]

    replays(f, data(4))


def test_a_replay_does_not_compute_a_constant_that_was_only_read():
    f, x = jit(lambda x: x * float(np.arange(9.0).std())), data(3)
    f(x)
    before = llgrad.stats().kernels_run
    assert_same(f(x), f.__wrapped__(x))
    assert llgrad.stats().kernels_run == before + 1


@pytest.mark.parametrize(
    "f",
    [
        lambda x, k: (np.max([x, -x], axis=0), np.mean([x[0], k]), np.linalg.norm((x[0], x[1]))),
        lambda x, k: (np.r_[0, x, k], np.r_[x[0], 1], np.c_[x, x > 0], np.c_[np.outer(x, x), x]),
        lambda x, k: x[np.r_[0:2, 3]] + np.sum([1, 2]),
        lambda x, k: np.interp(k, np.sort(x), x),
    ],
)
def test_lists_of_arrays_and_single_points_are_replayed(f):
    replays(f, data(4, dtype=np.float32), 0.5)


def test_strict_names_the_line_and_changes_nothing():
    @jit(strict=True)
    def f(x):
        x += 1
        return np.i0(x)

    x, line = np.zeros(2), f.__wrapped__.__code__.co_firstlineno + 3
    with pytest.raises(RuntimeError, match=rf"i0.* \(.*test_numpy_host_calls.py:{line}\)"):
        f(x)
    assert not x.any()


def test_report():
    f = jit(lambda x, n: x * float(x[0]) if n else x + 1)
    assert f.report().endswith("not called yet")
    for x, n in [(data(2), 0), (data(2), 0), (data(2), 1), (data(2, dtype=">f8"), 0)]:
        f(x, n)
    pattern = r"1 trace, 1 replay\n.*1 call\n +float\(\) \(.*py:\d+\)\n.*NumPy: 1 call\n.*>f8"
    assert re.search(pattern, f.report())


def diffuse(u, steps):
    for _ in range(steps):
        u[1:-1] += 0.2 * (u[2:] - 2 * u[1:-1] + u[:-2])


def orbit(position, steps):
    velocity = np.zeros_like(position)
    for _ in range(steps):
        offsets = position[:, None] - position
        velocity -= 0.01 * (offsets / (1 + offsets**2)).sum(1)
        position = position + 0.01 * velocity
    return position


@pytest.mark.parametrize("f", [diffuse, orbit])
def test_a_longer_loop_needs_no_more_kernels_or_memory(f):
    x = data(300)
    llgrad.clear_caches()
    replays(f, x, 60, calls=2)
    kernels, memory = len(llgrad.engine.method_cache), llgrad.Device["CPU"].pool.kept
    replays(f, x, 300, calls=2)
    assert len(llgrad.engine.method_cache) <= kernels + 3  # a remainder of the loop may differ
    assert llgrad.Device["CPU"].pool.kept <= 2 * memory


@pytest.mark.parametrize("commits", [False, True])
def test_a_loop_that_cant_be_compiled_runs_in_numpy_with_no_warning(commits):
    def f(x, log):
        log.append(time.time() > 0 if commits else None)
        out, total = np.zeros(len(x)), x[0] * 0
        for i in range(1, len(x)):
            out[i] = out[i - 1] / 2 + x[i]
            total += len(str(x[i]))
        x[0] = total
        return out, total, x

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert agrees(f, data(2000), []) == "plain"


def test_new_lengths_stop_compiling():
    f = jit(lambda x: np.sqrt(x * x + 1) - x.mean(), strict=True)
    for n in range(70_000, 70_005):
        f(np.ones(n))
    with no_compiling():
        for n in range(70_005, 70_020):
            for _ in range(2):
                assert_same(f(np.ones(n)), np.full(n, 2**0.5 - 1))
    assert f.report().traces == 3


def rosenbrock(x, a=100.0):
    terms = np.zeros(len(x))
    terms[1:] = a * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2
    return terms.sum()


def slope(x):
    found = np.zeros_like(x)
    found[1:] = 200 * (x[1:] - x[:-1] ** 2)
    found[:-1] += -400 * x[:-1] * (x[1:] - x[:-1] ** 2) - 2 * (1 - x[:-1])
    return found


def test_gradients():
    forms = [value_and_grad(rosenbrock), value_and_grad(jit(rosenbrock))]
    for f in [*forms, jit(value_and_grad(rosenbrock), strict=True)]:
        for x in (data(5), data(5, seed=1)):
            assert_same(f(x), (rosenbrock(x), slope(x)))
    assert_same(grad(grad(lambda x: np.sin(x)))(1.0), -np.sin(1.0))
    found = grad(lambda p, k: (p["w"] * k).sum(), (0, 1))({"w": np.ones(2)}, 3.0)
    assert_same(found, ({"w": np.full(2, 3.0)}, np.float64(2)))


def test_a_gradient_passes_branches_and_loops():
    def f(x):
        for _ in range(150):
            x = x * 1.01
        return (x * x).sum() if x.sum() > 0 else x.sum()

    assert_same(grad(f)(np.ones(2)), np.full(2, 2 * 1.01**300))
    assert_same(grad(f)(-np.ones(2)), np.full(2, 1.01**150))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.linalg.cond(x),
        lambda x: float(str(float(x.sum()))) * x.sum(),
        lambda x: np.random.default_rng(0).normal(x).sum() + x.sum(),
    ],
)
def test_a_gradient_through_a_host_call_is_an_error(f):
    for g in (grad(f), jit(grad(f))):
        with pytest.raises(RuntimeError, match="gradient can't flow"):
            g(data(2, 2))


@jit
def decorated(x):
    return x + 1


def test_pickling():
    assert pickle.loads(pickle.dumps(decorated)) is copy.deepcopy(decorated) is decorated
    f, x = jit(grad(rosenbrock), strict=True), data(5)
    f(x)
    again = pickle.loads(pickle.dumps(f))
    assert again.report().endswith("not called yet")
    assert_same(again(x), slope(x))
    assert how(again) == "traced"


@pytest.mark.stress
def test_a_scripts_function_pickles():
    script = """if True:
        import pickle, numpy as np, llgrad
        @llgrad.jit
        def f(x): return x + 1
        print(pickle.loads(pickle.dumps(f))(np.ones(1)))
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[2.]\n"


def test_an_array_over_a_memoryview_shares_its_memory():
    agrees(lambda x: np.asarray(x.data), data(3))


def test_an_array_that_a_library_keeps_stays_its_own():
    @functools.cache
    def table():
        return np.zeros(3)

    def f(x):
        old = x + table()
        table()[:] += 1
        return old

    jitted = jit(f)
    assert [jitted(np.zeros(3))[0] for _ in range(3)] == [0, 1, 2]
    assert table().tolist() == [3, 3, 3]
