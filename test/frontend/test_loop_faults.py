"""Loops that `jit` once got wrong. Each may fall back, but must agree with the plain function."""

import gc
import math
import sys
import threading
import weakref
from collections import Counter, deque

import numpy as np
import pytest

from llgrad import jit
from llgrad.frontend.loops import tracer
from llgrad.lower.control import plans
from test.frontend.both_ways import agrees, assert_same, data

X = data(60)
PROGRAMS = []


def given(*args):
    return lambda function: PROGRAMS.append(pytest.param(function, args, id=function.__name__))


@given(X, [0.0])
def appends_to_a_list_that_it_has_read(x, history):
    w = history[-1]
    for _ in range(20):
        for v in x:
            w += 0.01 * (v - w)
        history.append(w)


@given(X, [0.0])
def appends_in_both_branches(x, out):
    first = out[-1]
    for v in x:
        if v > 100:
            out.append(first)
        else:
            out.append(v)


@given(X)
def a_loop_over_a_table_that_stays_empty(x):
    counts = Counter()
    for i, (_, count) in zip(range(len(x)), counts.items()):
        x[i] = count
    return sum(counts[i] for i in range(len(x)) if x[i] > 0)


@given(X)
def a_branch_whose_loop_is_refused_where_its_paths_meet(x):
    for i in range(len(x)):
        if x[i] > 0:
            x[i] = any(iter(x > 1))


@given(X, deque(maxlen=3))
def a_bounded_deque_from_outside(x, window):
    for v in x:
        window.append(v)
        mean = sum(window) / len(window)
    return mean


@given(200)
def a_comparison_with_a_huge_int(n):
    for k in range(n):
        if 3**k > 10**38 or 2**k - 3**k < -(10**50):
            return k


@given(np.zeros((5, 3)), np.random.default_rng(0))
def a_chosen_row_is_a_copy(a, generator):
    for _ in range(20):
        row = generator.choice(a)
        row += 1


@given(X)
def any_leaves_the_rest_of_its_generator(x):
    signs = (v > 3 for v in x)
    for _ in x:
        pass
    return any(signs), len(list(signs))


@given(data(20, 20))
def the_layout_of_a_carried_array(a):
    for _ in range(len(a) - 1):
        a = a.T
    return a * 2, (a * 2).ravel("K")


@given(X)
def an_item_of_a_list_is_still_a_view(x):
    return [x[i : i + 2] for i in range(20)][3]


@given(X)
def a_chosen_list_is_the_same_list(x):
    a, b = [v for v in x], [-v for v in x]  # noqa: C416
    return (a if x[0] > 0 else b), a, b


@given(X.astype(np.float32))
def a_python_number_is_weak_only_in_elementwise_calls(x):
    total = 0
    for v in x:
        if v > 100:
            total += v
    return np.append(x, total), np.dot(total, x)


@given(X)
def a_nan_in_a_list(x):
    seen, count = [], 0
    for v in x:
        seen.append(w := float(v) if v < 3 else math.nan)
        count += w in seen
    return count


@given(np.zeros(30, int))
def the_default_of_an_empty_minimum(counts):
    for count in counts:
        least = min(range(count), default=-1)
    return least


@given(X, [0])
def a_generator_that_is_left_cleans_up(x, closed):
    def numbers():
        try:
            yield from range(3)
        finally:
            closed[0] += 1

    for k in numbers():
        if x[k] < 100:
            break


@pytest.mark.parametrize(("function", "args"), PROGRAMS)
def test_a_program_agrees(function, args):
    agrees(function, *args, calls=2)


@pytest.mark.parametrize(
    "item",
    [
        lambda x, i: 1j * x[i],
        lambda x, i: x.reshape(30, 2)[i % 30, float(x[i]) > 0],
        lambda x, i: np.nanmax(x[i + 1 :]),
        lambda x, i: math.trunc(np.int64(i)),
        lambda x, i: math.floor(np.int64(i) + 2**60),
        lambda x, i: np.stack(np.nonzero(x.reshape(20, 3) > x[i])),
        lambda x, i: np.array([complex(v, i) for v in x]),
        lambda x, i: np.array([i * k for k in range(60)], dtype=np.uint8),
        lambda x, i: np.array([(2**60 + k, 0.5) for k in range(i + 1)], dtype=np.int64),
        lambda x, i: np.stack([v for v in x if v > 100]),
        lambda x, i: (i in range(5, 10**9, 7), i in range(50, 3, -3)),
    ],
)
def test_an_expression_agrees(item):
    def f(x):
        for i in range(len(x)):
            result = item(x, i)
        return result

    agrees(f, X, calls=2)


def test_a_trace_that_stops_early_keeps_nothing_alive():
    def numbers(closed):
        try:
            yield from range(9)
        finally:
            closed.append(True)

    def f(x, closed):
        for k in numbers(closed):
            if k > 1:
                break
        return x + 1

    x = np.ones(3)
    alive = weakref.ref(x)
    gc.disable()
    try:
        jit(f)(x, [])
        del x
        assert alive() is None
    finally:
        gc.enable()


def test_a_list_that_is_read_may_become_the_one_that_grows():
    def f(items, out):
        total = 0
        for v in items:
            total += v
            if v == 3:
                out.append(100)
        return total

    jitted = jit(f)
    assert [jitted([*range(20)], []), jitted(*[[*range(20)]] * 2)] == [190, 290]


def test_a_large_integer_from_an_array_loses_a_bet_and_no_bits():
    def f(seeds):
        out = np.zeros((len(seeds), 20), np.int64)
        for i in range(len(seeds)):
            for j in range(20):
                out[i, j] = seeds[i] // 2 + j
        return out

    jitted = jit(f)
    for seeds in (np.arange(15), np.arange(15) + 2**62, np.arange(15) - 2**62):
        assert_same(jitted(seeds), f(seeds))
    assert not jitted.report().plain


def test_a_path_that_is_given_up_leaves_no_array_to_compute():
    def f(a, b, n):
        c = b + 1
        for i in (y for y in range(n) if a[y] > 0):
            for j in range(i + 1, n):
                b[:j] = +c[n - j :]
        return b

    jitted = jit(f)
    gc.disable()  # only garbage holds such an array
    try:
        for n in (17, 1):
            assert_same(jitted(np.ones(n), np.ones(n), n), f(np.ones(n), np.ones(n), n))
    finally:
        gc.enable()


def test_lanes_that_store_in_one_place(monkeypatch):
    def f(a, out):
        for j in range(len(a)):
            for k in range(len(out)):
                if j == k and a[j] > 0:
                    out[k] = a[j] * 2

    monkeypatch.setattr(plans, "CLEAR_GAIN", 0.001)
    jitted, out = jit(f, strict=True), np.zeros(60)
    jitted(X, out)
    assert_same(out, np.where(X > 0, X * 2, 0))
    assert max(loop.lanes for loop in jitted.report().loops) > 1


def test_a_function_that_was_too_long_to_trace_gets_shorter_tries(monkeypatch):
    def f(x):
        for i in range(len(x)):
            for j in range(len(x)):
                x[j] += sum(x[k] > i for k in range(len(x)))
        return x

    monkeypatch.setattr(tracer, "MAX_STEPS", 500)
    monkeypatch.setattr(tracer, "FEWER_STEPS", 100)
    jitted = jit(f)
    assert_same(jitted(data(20)), f(data(20)))
    monkeypatch.setattr(tracer, "MAX_STEPS", 10**6)
    assert_same(jitted(data(200, dtype=int)[:20]), f(data(200, dtype=int)[:20]))
    assert not jitted.report().loops


def test_a_call_that_fails_rewinds_no_other_threads_draws():
    def f(generator, n):
        return sum(generator.random() for _ in range(n)) / (n - n)

    jitted, generator, drawn, done = jit(f, device="CPU"), np.random.default_rng(0), [], []

    def work():
        while not done:
            drawn.append(generator.random())

    interval, thread = sys.getswitchinterval(), threading.Thread(target=work)
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        for _ in range(50):
            with pytest.raises(ZeroDivisionError):
                jitted(generator, 50)
    finally:
        done.append(True)
        thread.join()
        sys.setswitchinterval(interval)
    assert len(set(drawn)) == len(drawn)
