"""What happens when a compiled loop runs: errors, signals, sizes, and how it is planned."""

import math
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest

import llgrad
from llgrad import jit
from llgrad.llvm.routines import native
from support.interrupts import ctrl_c_after
from test.frontend.both_ways import agrees, assert_same, data, replays
from test.frontend.watching import no_compiling

# Errors come with the earlier writes made


def gather(out, a, places):
    for i in range(len(places)):
        out[i] += a[places[i]]


def reciprocals(out, a, places):
    for i in range(len(places)):
        out[i] += 1 / (int(places[i]) - 99) + math.sqrt(places[i])


def narrowed(out, a, places):
    small = np.zeros(1, np.int8)
    for i in range(len(places)):
        small[0] = int(places[i]) * 2
        out[i] += small[0]


def asserting(out, a, places):
    for i, place in enumerate(places):
        assert 0 <= place < len(a), "no such place"
        out[i] += 1


@pytest.mark.parametrize("function", [gather, reciprocals, narrowed, asserting])
@pytest.mark.parametrize("bad", [99, -99])
def test_an_error_comes_after_the_earlier_writes(function, bad):
    places = np.arange(40)
    replays(function, np.zeros(40), data(40), places)
    places[30] = bad
    agrees(function, np.zeros(40), data(40), places, device="CPU")


def test_a_failure_undoes_draws_and_changes_to_objects():
    def f(generator, state, a):
        for i in range(50):
            state.total += generator.random() + a[i]

    ours, theirs = ((np.random.default_rng(0), SimpleNamespace(total=0.0)) for _ in range(2))
    for function, args in ((jit(f), ours), (f, theirs)):
        with pytest.raises(IndexError):
            function(*args, np.ones(30))
    assert (ours[0].random(), ours[1]) == (theirs[0].random(), theirs[1])


def test_a_python_int_never_wraps():
    def power(n):
        value = 1
        for _ in range(n):
            value = value * 3 + 1
        return value

    f = jit(power, device="CPU")
    assert [f(n) for n in (20, 30, 39, 40, 200, 25)] == [*map(power, (20, 30, 39, 40, 200, 25))]
    assert f.report().replayed and f.report().plain


def test_a_sum_keeps_its_order():
    def total(a):
        result = 0.0
        for i in range(len(a)):
            result += a[i] * a[i] * a[i] + np.sqrt(abs(a[i]))
        return result

    a = data(5001) * 10.0 ** np.arange(-5, 6).repeat(500)[:5001]
    assert jit(total, strict=True)(a) == total(a)


@pytest.mark.parametrize(
    "use",
    [
        lambda x: [0, 1, 2].index(x),
        lambda x: [0, 1, 1].count(x),
        lambda x: len(f"{x}") + len(str(x * 100)) + len(repr(x)) + len("%d" % (x * 10)),  # noqa: UP031
        lambda x: x in {1, 2},
        lambda x: {0: 5, 1: 6, 2: 9}[x],
        lambda x: [x, 1] == [1, 1],
        lambda x: ((x, 0), 1) < ((1, 1), 0),
        lambda x: sorted([x, 1])[0],
        lambda x: isinstance(x, np.integer) + (type(x) is np.int64) + hash(x),
    ],
)
def test_python_never_sees_a_stand_in_for_a_number(use):
    def f(a):
        total = 0
        for x in a:
            total += use(x)
        return total

    agrees(f, np.arange(30) % 3, calls=2)


def test_a_branch_that_cant_be_compiled_is_left_out_until_it_is_taken(capsys):
    @jit
    def f(a):
        for i in range(len(a)):
            a[i] += 1
            if a[i] > 3:
                print(f"{a[i]} at {i}")

    a = np.zeros(50)
    a[7] = 1
    f(a), f(a)
    assert f.report().latest == "replayed" and not capsys.readouterr().out
    f(a)
    assert capsys.readouterr().out == "4.0 at 7\n" and a.sum() == 151


# Signals and threads


def forever(a, x):
    while x != 2:
        x = x * (1 - x) * 3.9
        a[0] += 1


def rows_forever(a, x):
    for i in range(len(a)):
        y = x
        while y != 2:
            y = y * (1 - y) * 3.9
        a[i] = y


def one_row_forever(a, x):
    """A worker takes the last rows, and the caller is left waiting for it."""
    for i in range(len(a)):
        y = x if i == len(a) // 2 else 2.0
        for _ in range(10_000):
            a[i] = math.sqrt(a[i] + 1)
        while y != 2:
            y = y * (1 - y) * 3.9
        a[i] += y


@pytest.mark.parametrize("function", [forever, rows_forever, one_row_forever])
def test_a_signal_stops_a_loop(function):
    f, a = jit(function, strict=True), np.zeros(4096 if function is rows_forever else 128)
    for _ in range(5):  # which gives it a shortcut
        f(a, 2.0)
    with pytest.raises(KeyboardInterrupt), ctrl_c_after(0.3):
        f(a, 0.3)
    f(a, 2.0)
    assert f.report().loops


def test_a_flag_that_another_thread_sets_ends_a_loop():
    def spin(state, a):
        while not state.is_done:
            a += 1

    def stop():
        while not a[0]:
            time.sleep(0.01)
        state.is_done = True

    state, a = SimpleNamespace(is_done=False), np.zeros(3)
    threading.Thread(target=stop, daemon=True).start()
    jit(spin)(state, a)
    assert a[0] > 0


# Sizes and plans


def smoothed(a, steps):
    out = a.copy()
    for _ in range(steps):
        for i in range(1, len(a)):
            out[i] = (out[i] + out[i - 1]) / 2
    return out


def test_new_lengths_and_counts_need_no_trace():
    f = jit(smoothed, strict=True)
    f(data(30), 20), f(data(40), 21)
    with no_compiling():
        for length, steps in ((50, 3), (7, 100), (1000, 2)):
            assert np.array_equal(f(data(length), steps), smoothed(data(length), steps))
    assert f.report().traces == 2


def test_a_loop_that_needs_a_length_is_compiled_for_each():
    def counts(values, edges):
        found = np.zeros(len(edges) + 1, int)
        for value in values:
            found[np.searchsorted(edges, value)] += 1
        return found

    f = jit(counts, strict=True)
    for length in (20, 30, 40):
        args = data(50), np.sort(data(length))
        assert np.array_equal(f(*args), counts(*args))


def test_a_routine_with_nothing_to_undo_takes_a_shortcut(monkeypatch):
    def find(a, x):
        at = 0
        while a[at] != x:
            at += 1
        return at, a[at:]

    f, a = jit(find, strict=True), np.arange(30.0)
    for _ in range(5):
        f(a, 3.0)
    with monkeypatch.context() as patch:
        patch.delattr(native.NativeRoutine, "__call__")
        assert_same(f(a, 7.0), find(a, 7.0))
    with pytest.raises(IndexError):
        f(a, 0.5)


def test_a_warm_disk_cache_compiles_nothing():
    jit(smoothed)(data(30), 20)
    native._libraries.clear()
    with no_compiling():
        jit(smoothed)(data(30), 20)


def test_independent_iterations_are_vectorized_and_threaded():
    def f(a):
        out = np.empty_like(a)
        for i in range(len(a)):
            x = a[i]
            for _ in range(50):
                x = x * x / 4 + 0.3 if x > 0 else -x
            out[i] = x
        for i in range(1, len(a)):
            out[i] += out[i - 1]
        return out

    jitted = jit(f, strict=True)
    jitted(data(100_000))
    outer, inner, scan = jitted.report().loops
    assert outer.lanes > 1 and outer.is_threaded == (llgrad.Device["CPU"].target.threads > 1)
    assert "inside" in inner.reason and "may write" in scan.reason and scan.lanes == 1


def test_a_loop_over_large_arrays_stays_a_graph():
    def diffuse(u):
        for _ in range(20):
            u = (np.roll(u, 1) + np.roll(u, -1)) / 2
        return u

    small, large = jit(diffuse), jit(diffuse)
    small(data(100)), large(data(300_000))
    assert small.report().loops and not large.report().loops
