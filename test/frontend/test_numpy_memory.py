"""ndarrays in and out of a jitted function: layouts, aliasing, writes and exceptions."""

import functools
import gc
import sys
import threading
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest

import llgrad
from llgrad import jit
from test.frontend.both_ways import agrees, assert_same, data, how, replays

LAYOUTS = {
    "row-major": lambda: data(6, 8),
    "Fortran": lambda: np.asfortranarray(data(6, 8)),
    "strided": lambda: data(12, 24)[::2, 1::3],
    "reversed": lambda: data(6, 8)[::-1, ::-1],
    "empty": lambda: data(0, 8),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_is_read_and_written(layout):
    def f(x):
        x[:, 1:] += x[:, :-1]
        return x * 2, x[1:], x

    def make():
        x = LAYOUTS[layout]()
        return x, x if x.base is None else x.base

    replays(lambda x, base: f(x), make=make)
    replays(f, make=lambda: (LAYOUTS[layout](),))


def test_one_function_takes_many_layouts():
    f = jit(lambda x: x + 1)
    for make in [*LAYOUTS.values(), lambda: np.broadcast_to(data(8), (6, 8))] * 2:
        assert_same(f(make()), make() + 1)


def unaligned():
    x = np.zeros(8 * 9 + 1, np.uint8)[1:].view(float)
    x[:] = data(9)
    return x


@pytest.mark.parametrize(
    ("make", "way"),
    [
        (unaligned, "replayed"),
        (lambda: unaligned()[::-2], "replayed"),
        (lambda: data(9).astype(">f8"), "plain"),
        (lambda: np.ones(9, "f8,u1")["f0"], "plain"),
    ],
)
def test_awkward_memory_works(make, way):
    def f(x):
        x[1:] *= 2
        return x + 1, x[::2], x.copy()

    assert agrees(f, make=lambda: (make(),)) == way


@pytest.mark.parametrize(
    "x",
    [
        np.ma.masked_less(data(5), 0),
        data(5).astype(object),
        np.arange(5).view("m8[s]"),
    ],
)
def test_other_arrays_run_in_numpy(x):
    assert agrees(lambda x: (x + x).sum(), x) == "plain"
    assert agrees(lambda x, y: ((x + x).sum(), y * 2), x, data(5)) == "parts"


def test_memory_maps_compile(tmp_path):
    mapped = np.memmap(tmp_path / "x", float, "w+", shape=8)

    @jit(strict=True)
    def f(x):
        x += 1
        return x.sum()

    assert [f(mapped), f(mapped)] == [8, 16]
    assert np.fromfile(tmp_path / "x").tolist() == [2] * 8


def test_overlapping_arguments():
    def f(a, b):
        a += b
        b[0] = 7
        return a.sum()

    jitted, ours, theirs = jit(f), data(12), data(12)
    for a, b in [(0, 6), (0, 1), (0, 0), (2, 0), (0, 6), (1, 2), (6, 0)]:
        assert_same(*[g(x[a : a + 6], x[b : b + 6]) for g, x in ((jitted, ours), (f, theirs))])
        assert_same(ours, theirs)
    replays(f, make=lambda: (data(6),) * 2)
    replays(f, make=lambda: tuple(data(6, 2).T))


def swap(a, b):
    kept = a.copy()
    a[:] = b
    b[:] = kept


def keep_old(x):
    old = x.copy()
    x *= 2
    return old, old.copy(), old + 1


def reuse(x, y):
    z = x + y
    x[:] = y * 2
    return z


def leapfrog(u, v):
    for _ in range(3):
        v[1:-1] = u[2:] - u[:-2]
        u, v = v, u
    return u


@pytest.mark.parametrize("f", [swap, reuse, leapfrog, lambda x, y: keep_old(x)])
def test_old_values_survive_writes(f):
    replays(f, data(1000), data(1000, seed=1))


Pair = namedtuple("Pair", "first second")


@dataclass
class Fit:
    slope: np.ndarray
    error: float


@pytest.mark.parametrize(
    "f",
    [
        lambda x: {"a": [x.T, x.sum()], "b": Pair(x + 1, None), "n": x.shape},
        lambda x: (y := x * 2, y[1], y.T, y, y.copy()),
        lambda x: (x.reshape(-1), np.asarray(x), x.astype(int), x[0, 0], x[0, 0, ...]),
        lambda x: (np.zeros(3), np.zeros(3), np.hanning(4), np.array([1, 2]), np.array(3.0)),
        lambda x: (np.broadcast_to(x, (2, *x.shape)), x.diagonal(), x.argmax(), x.any()),
        lambda x: Fit(x + 1, x.max()),
    ],
)
def test_results_are_numpys(f):
    replays(f, data(3, 3))


def test_results_keep_their_memory():
    f, x = jit(lambda x: x + 1), np.zeros(1 << 15)
    gc.collect()
    before = llgrad.stats().bytes_in_use
    views = [f(x + k)[5:] for k in range(4)]
    assert [view[-1] for view in views] == [1, 2, 3, 4]
    del views
    assert llgrad.stats().bytes_in_use == before


def test_a_write_costs_only_what_it_touches():
    @jit
    def f(x):
        x[5] += 1

    x = np.zeros(1 << 20)
    llgrad.clear_caches()
    f(x), f(x)
    assert x.sum() == x[5] == 2
    assert llgrad.Device["CPU"].pool.kept < x.nbytes


@pytest.mark.stress
def test_large_writes_to_memory_of_any_alignment():
    @jit
    def f(x, y):
        x[:] = y * 2
        x[1:] += 1

    x, y = np.zeros((1 << 24) + 1), np.ones(1 << 24)
    f(x[1:], y), f(x[:-1], y)
    assert x[0] == 2
    assert (x[1:] == 3).all()


def test_read_only_arrays_raise_numpys_error():
    def f(x, y):
        x += 1
        y += 1

    jitted, x, y = jit(f), np.zeros(3), np.zeros(3)
    jitted(x, y)
    y.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        jitted(x, y)
    assert (x[0], y[0]) == (2, 1)


def bad_index(x, i):
    x[0] += 1
    x[i]
    x[1] += 1


def caught_index(x, i):
    try:
        return x[i]
    except IndexError:
        return -x


def bad_shape(x, i):
    x[0] += 1
    return x + np.ones(7)


@pytest.mark.parametrize("f", [bad_index, caught_index, bad_shape])
@pytest.mark.parametrize("prints", [False, True])
def test_an_exception_leaves_the_earlier_writes(f, prints, capsys):
    def g(x, i):
        if prints:
            print("once")
        i += 2  # in range at first
        return f(x, i)

    agrees(g, data(5), np.array([0, 1]))
    assert capsys.readouterr().out.count("once") == 10 * prints


def test_floating_point_errors_are_numpys_when_asked_for():
    f, x = jit(lambda x: 1 / x), np.zeros(3)
    assert f(x)[0] == f(x)[0] == np.inf
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        f(x)

    def inside(x):
        with np.errstate(divide="raise"):
            return 1 / x

    assert agrees(inside, x) == "plain"


def test_threads_write_interleaved_columns():
    @jit
    def f(column):
        column += 1

    def work(k):
        for _ in range(50):
            f(x[:, k])

    x = np.zeros((2000, 4))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert (x == 50).all()
    assert how(f) == "replayed"


def test_opencl(gpu):

    def f(x, k):
        x[1:] *= k
        return np.ones(3) + x.sum(), x[::2]

    replays(f, data(9), 0.5, device="OPENCL")
    assert (
        agrees(lambda x: np.linalg.tensorinv(x + 1, 1) * 2, data(3, 3), device="OPENCL") == "parts"
    )


def test_small_calls_hold_no_references_and_check_their_arguments():
    f, x, i = jit(lambda x, i, k: (x[i] * k, x.sum()), strict=True), data(4), np.array([0, 3])
    for _ in range(4):
        f(x, i, 1.0)
    before = [sys.getrefcount(value) for value in (x, i, x.dtype)]
    for k in range(50):
        assert f(x, i, k / 2)[0][1] == x[3] * k / 2
    assert [sys.getrefcount(value) for value in (x, i, x.dtype)] == before
    for other in (x[::-1], x.astype(np.float32), data(5), data(4, 1)):
        f(x, i, 1.0), f(x, i, 1.0), f(x, i, 1.0)
        assert_same(f(other, i, 2.0), f.__wrapped__(other, i, 2.0))
    f(x, i, 1.0), f(x, i, 1.0), f(x, i, 1.0)
    with pytest.raises(IndexError, match="index 4 is out of bounds"):
        f(x, i + 1, 1.0)


def test_threads_that_trace_at_once_get_their_own_constants():
    meeting = threading.Barrier(2)

    def meet():
        meeting.wait(60)

    wait = functools.lru_cache(0)(meet)  # called as it is, so that both graphs are pending

    @jit
    def f(x):
        twos = np.ones(2000) * 2
        wait()
        return x + 1, twos

    with ThreadPoolExecutor(2) as pool:
        (_, first), (_, second) = pool.map(f, [data(3), data(3)])
    first[:] = 0
    assert (second == 2).all()
    assert how(f) == "parts"
