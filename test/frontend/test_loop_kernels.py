"""A long loop of large array statements is traced once, and launches a graph's kernels."""

import signal

import numpy as np
import pytest

from llgrad import Tensor, jit
from llgrad.frontend.graph import pacing
from llgrad.frontend.loops.launch import launches
from llgrad.lower.control import assignments
from test.frontend.both_ways import assert_same, data

N = 24


@pytest.fixture
def all_is_large(monkeypatch):
    monkeypatch.setattr(assignments, "LARGE_STATEMENT", N)
    monkeypatch.setattr(launches, "LAUNCH_SIZE", N)
    monkeypatch.setattr(launches, "JOINED_TURNS", 3)


def launches_kernels(jitted):
    report = jitted.report()
    return not (report.plain or report.parts) and "run as kernels" in report.loops[0].reason


def fresh_arrays(u, v):
    for _ in range(20):
        new = np.zeros_like(u)
        new[1:-1, 1:-1] = (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) / 4
        u = new
    return u


def in_place(u, v):
    for step in range(20):
        u[1:] = (u[1:] + u[:-1]) / 2 + v.T[1:] / (step + 1)
        u[0, 0] = v[step, 1]


def swapped(u, v):
    for _ in range(19):
        v[::-1, ::2] = u[:, 1::2] * 0.5 + 1
        u, v = v, u
    return u, v


def copied_across(u, v):
    for _ in range(20):
        old = u.copy()
        u[:] = v
        v[:] = old
    return old, old.copy()


def conjugate_gradients(u, v):
    a, x, r = u @ u.T + 1000 * np.eye(N), np.zeros(N), v[0].copy()
    p, size = r.copy(), r @ r
    for step in range(100):
        q = a @ p
        alpha = size / (p @ q)
        x += alpha * p
        r -= alpha * q
        before, size = size, r @ r
        if size < 1e-9:
            return x, step
        p = r + size / before * p


def row_after_row(u, v):
    for n in range(N - 1):
        u[n + 1] = np.roll(u[n], 1) * 0.9 + v[:, n]


def scalars_of_each_kind(u, v):
    found, top = [], np.float16(0)
    for step in range(20):
        is_any, top = (u > 2).any(), u.astype(np.float16).max()
        u = np.where(is_any, u - np.float32(step) / top, u + u.argmax() + (step > 3))
        found.append(u.sum())
    return u, top, is_any, found


def gathered(u, v):
    order = np.argsort(v[0])
    for _ in range(20):
        u = u[order] + np.cumsum(v, 1)
        u[order[:3]] += 1
    return u


PROGRAMS = [
    *(fresh_arrays, in_place, swapped, copied_across, conjugate_gradients, row_after_row),
    *(scalars_of_each_kind, gathered),
]


@pytest.mark.parametrize("function", PROGRAMS)
def test_kernels_do_what_the_statements_do(function, all_is_large):
    jitted, ours, theirs = jit(function), *[(data(N, N), data(N, N, seed=1)) for _ in range(2)]
    for _ in range(2):
        assert_same((jitted(*ours), ours), (function(*theirs), theirs))
    assert launches_kernels(jitted)


@pytest.mark.parametrize("pick", [lambda a: (a[:N], a[1:]), lambda a: (a[:N, ::-1], a[1:])])
def test_overlapping_arguments_keep_their_meaning(pick, all_is_large):
    ours, theirs = data(N + 1, N), data(N + 1, N)
    jit(in_place, strict=True)(*pick(ours)), in_place(*pick(theirs))
    assert_same(ours, theirs)


def test_a_long_loop_of_tensors_launches_kernels_too():
    def relax(x, matrix):
        for _ in range(2000):
            x[1:] = (matrix @ x)[1:].tanh()
        return x.sum(1)

    x, matrix = data(104, 104, dtype=np.float32), np.eye(104, dtype=np.float32)[::-1] * 2
    jitted = jit(relax)
    found = jitted(Tensor(x), Tensor(matrix)).numpy()
    for _ in range(50):  # by when it has settled
        x[1:] = np.tanh(matrix @ x)[1:]
    np.testing.assert_allclose(found, x.sum(1), 1e-3, 1e-3)
    assert launches_kernels(jitted)


def diffuse(u, steps):
    for _ in range(steps):
        u = (np.roll(u, 1) + np.roll(u, -1)) / 2
    return u


def test_a_short_loop_is_written_out_until_its_count_changes():
    jitted, u = jit(diffuse, strict=True), data(300_000)
    jitted(u, 20)
    assert not jitted.report().loops
    for steps in (21, 40, 14):
        assert_same(jitted(u, steps), diffuse(u, steps))
    assert launches_kernels(jitted) and jitted.report().traces == 2
    assert_same(jitted(u[1:], 30), diffuse(u[1:], 30))
    assert launches_kernels(jitted)


def test_a_long_loop_is_traced_once_and_hears_a_signal(monkeypatch):
    def interrupt(*_):
        raise TimeoutError

    def after_a_launch(self, address, launch=launches.Kernels.__call__):
        launch(self, address)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(launches.Kernels, "__call__", after_a_launch)
    monkeypatch.setattr(pacing, "MAX_OPERATIONS", 10**6)  # it sees from the range what is to come
    before = signal.signal(signal.SIGINT, interrupt)
    try:
        with pytest.raises(TimeoutError):
            jit(diffuse)(data(300_000), 10**12)
    finally:
        signal.signal(signal.SIGINT, before)
