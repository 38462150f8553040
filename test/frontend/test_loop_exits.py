"""Loops that stay compiled around Python: host steps, `try` statements and generators."""

import contextlib
from types import SimpleNamespace

import numpy as np
import pytest

from llgrad import jit
from support.interrupts import ctrl_c_after
from test.frontend.both_ways import assert_same, data, replays

N = 3000  # turns, of which Python takes over a few


def printing(a, state):
    x = 0.25
    for step in range(N):
        x = 3.7 * x * (1 - x)
        a[step % 50] += x
        if step % 700 == 0:
            print(step, x, a[0])
    return x


def backwards_with_changes_to_objects(a, state):
    u = a.copy()
    for step in range(N, 0, -3):
        if step % 900 == 0:
            print(f"{state.count} {u.max():.3f}", len(state.log))
        u = np.roll(u, 1) * 0.5 + a
        state.count += 1
        state.log.append(u[0])
    return u


def report(step, a):
    if step % 1000 == 1:
        print(step, a[1])
        a[1] = 0


def nested_with_a_helper(a, state):
    found = []
    for i in range(30):
        for j in range(100):
            a[j % 50] += i
            report(100 * i + j, a)
        found.append(a[1])
    return found


def until_it_says_so(a, state):
    step = 0
    while True:
        a *= 0.999
        step += 1
        if step == N:
            print("done after", step)
            break
    return step


def with_a_last_word(a, state):
    for step in range(N):
        a[0] += 1
        if a[0] > 2 * N:
            return step
    print("not yet")


def with_a_named_iterator(a, state):
    steps = iter(range(N))
    for step in steps:
        a[0] += step
        if step % 1000 == 5:
            print(next(steps))


def drawing(a, state):
    for step in range(N):
        a[0] += state.generator.random()
        if step % 1000 == 0:
            print(state.generator.integers(100))


def failing_later(a, state):
    for step in range(N):
        a[step // 50] += 1
        if step % 1000 == 0:
            print(step)


HOST_STEPS = [
    *(printing, backwards_with_changes_to_objects, nested_with_a_helper, until_it_says_so),
    *(with_a_last_word, with_a_named_iterator, drawing, failing_later),
]


@pytest.mark.parametrize("function", HOST_STEPS)
def test_python_takes_a_branch_and_the_loop_goes_on(function, capsys):
    def outcomes(function):
        a, state = data(50), SimpleNamespace(count=0, log=[], generator=np.random.default_rng(0))
        for _ in range(3):
            result = None
            with contextlib.suppress(IndexError):
                result = function(a, state)
            yield result, a.copy(), state.count, list(state.log), capsys.readouterr().out

    assert_same(list(outcomes(jitted := jit(function))), list(outcomes(function)))
    report = jitted.report()
    assert report.loops and report.parts and not report.plain
    assert function is failing_later or not report.fallbacks


def test_text_from_a_counter_needs_no_trace_for_each_value(capsys):
    @jit
    def f(a):
        for step in range(20):
            for i in range(1, len(a)):
                a[i] += a[i - 1] / 2
            print(str(step))

    f(np.zeros(2000))
    assert f.report().traces < 8 and not f.report().fallbacks


# Inside `try`


def test_a_loop_inside_try_is_compiled_whole():
    def f(a, places):
        total = 0
        try:
            for place in places:
                total += a[place]
        except IndexError:
            total = -total
        finally:
            a[0] += 1
        return total

    replays(f, data(40), np.arange(40), strict=True)
    assert_same(jit(f)(data(30), np.arange(40)), f(data(30), np.arange(40)))


def counted(a):
    total = 0
    try:
        for step in range(10**15):
            total += 2
            a[0] = step
    except KeyboardInterrupt:
        return total - 2 * a[0]


def unbounded(a):
    total = 0
    try:
        for _ in range(20):
            while True:
                a[0] = total
                total += 1
    except KeyboardInterrupt:
        return 2 * (total - a[0])


@pytest.mark.parametrize("function", [counted, unbounded])
def test_try_sees_ctrl_c_with_the_work_so_far(function):
    with ctrl_c_after(0.7, of_processor=True):
        assert (jitted := jit(function))(a := np.zeros(1, int)) == 2
    assert a[0] > 10**7 and jitted.report().loops


# Generators


def pairs(n):
    for i in range(n):
        for j in range(i):
            yield i, j


def positives(a):
    yield 1.0
    for x in a:
        if x > 0:
            yield x


def collatz(n):
    while n != 1:
        n = 3 * n + 1 if n % 2 else n // 2
        yield n


def over_pairs(a):
    total = 0
    for i, j in pairs(len(a)):
        if i == j + 1:
            continue
        total += a[i] * a[j]
        a[j] = a[j] / 2
    return total, i


def with_ways_out(a):
    found = []
    for x in positives(a):
        if x > 100:
            return found
        if len(found) == 9:
            break
        found.append(x)
    else:
        found.append(0.0)
    return found


def within_loops(a):
    longest = 0
    for start in range(2, 100):
        for n in collatz(start):
            for k in range(20):
                a[k] += n % 3
            longest = max(longest, n)
    return longest


@pytest.mark.parametrize("function", [over_pairs, with_ways_out, within_loops])
@pytest.mark.parametrize("scale", [1, 50])
def test_a_generators_loops_are_compiled(function, scale):
    replays(function, data(70) * scale, strict=True, calls=2)


@pytest.mark.parametrize("how", ["for", "any"])
def test_a_generator_that_data_has_left_can_go_on(how):
    def f(a):
        items = positives(a)
        if how == "any":
            any(x > 5 for x in items)
        for x in items if how == "for" else ():
            if x > 5:
                break
        print(end="")
        return list(items)

    assert_same(jit(f)(data(70)), f(data(70)))
