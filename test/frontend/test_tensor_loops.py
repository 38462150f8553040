"""Loops and branches in functions of Tensors and Arrays."""

import math

import numpy as np
import pytest

import llgrad.numpy as xp
from llgrad import Tensor, explain, jit
from test.frontend.both_ways import data, fronts_agree

PROGRAMS = {}


@pytest.fixture(autouse=True)
def _short_loops_count_as_long(monkeypatch):
    monkeypatch.setattr("llgrad.frontend.graph.pacing.FINE_OPERATIONS", 64)


def program(*args, make=Tensor):
    def register(function):
        PROGRAMS[function.__name__] = function, args, make
        return function

    return register


def floats(*shape, seed=0):
    return data(*shape, seed=seed, dtype=np.float32)


@program(abs(floats(8)) + 1)
def convergence(a):
    x, steps = a, 0
    while (x * x - a).abs().max() > 1e-3:
        x, steps = (x + a / x) / 2, steps + 1
    return x, steps


@program(floats(70))
def recurrence_in_place(x):
    for i in range(1, len(x)):
        x[i] += 0.5 * x[i - 1]
    return x, x[3:9:2], x[:0] * 2


@program(floats(20))
def items_and_branches(x):
    total, kept = 0, Tensor(0.0, device=x.device)
    for i, value in enumerate(x):
        if value > 0:
            total += value.item() * i
            kept += math.sqrt(value)
    return total, kept, Tensor(float(total)), Tensor.full((2,), int(total), dtype="int32")


@program(floats(20))
def an_element_is_a_view(x):
    for i in range(19):
        if x[i] > x[i + 1]:
            before = x[i] * 1
            x[i], x[i + 1] = x[i + 1], x[i]
            x[0] -= before
    return x.clone()


@program(np.arange(20, dtype=np.int32) % 7 - 2, floats(20).astype(np.float16))
def dtypes_and_tensors_as_indices(k, h):
    counts = Tensor.zeros(5, dtype="int32", device=k.device)
    for i in range(20):
        if k[i] != 1:
            old = counts[k[i]]
            counts[k[i]] += 1
            counts[0] = old / 2 + i
    return counts, counts / 3, k.sum() * h, h * 0.1


@program(floats(4), floats(4, 4, seed=1) / 20, floats(70, 4, seed=2))
def small_network_with_a_list(h, w, xs):
    states = []
    for x in xs:
        h = (h @ w.T + x).tanh()
        states.append(h)
    return Tensor.stack(states)


@program(floats(6), floats(6, seed=1))
def least_of_elements(a, b):
    d = Tensor.zeros(7, 7, device=a.device)
    for i in range(6):
        for j in range(6):
            d[i + 1, j + 1] = (a[i] - b[j]).abs() + min(d[i, j], d[i, j + 1], d[i + 1, j])
    return d[-1], d


@program(floats(3, 4))
def branch_with_no_loop(x):
    return x.T if x.sum() > 0 else x.T * 2, x.softmax(-1)


@program(data(30), make=xp.asarray)
def scalars_of_arrays(a):
    best, total, out = -math.inf, 0, np.zeros_like(a)
    for i in range(len(a)):
        if a[i] > best:
            best = a[i]
            total += np.sqrt(abs(best))
        out[i] = max(total, 1.5)
    return best, total, out, float(total)


@program(data(12, 5), make=xp.asarray)
def convergence_of_arrays(a):
    weights, errors = xp.ones(5, device=a.device), []
    while (error := np.abs(a).max()) > 1:
        a *= 0.5
        weights = weights + a[1:].T.sum(axis=1)
        errors.append(error)
    return a, a[::-2].T, weights, errors


@pytest.mark.parametrize("name", PROGRAMS)
def test_compiles_whole(name):
    function, args, make = PROGRAMS[name]
    report = fronts_agree(function, lambda: [make(x, device="CPU") for x in args], strict=True)
    assert report.replayed and (report.loops or "no_loop" in name)


def test_needs_no_strict():
    assert fronts_agree(convergence, lambda: [Tensor([2.0, 3.0])]).loops


def test_a_new_length_needs_no_trace():
    jitted = jit(convergence)
    for length in (3, 9, 5, 40):
        roots, _ = jitted(Tensor.full((length,), 9.0))
        np.testing.assert_allclose(roots.numpy(), np.full(length, 3), 1e-3)
    assert jitted.report().traces == 2 and jitted.report().loops


def test_explain_changes_no_tensor():
    x = Tensor.ones(70).realize()
    assert explain(recurrence_in_place, x).loops and x.tolist() == [1] * 70


def test_earlier_readers_keep_their_values():
    jitted, x = jit(recurrence_in_place, strict=True), Tensor.ones(70)
    jitted(x)
    first = x.numpy()
    doubled, copy, view = x * 2, x.clone(), x[5:]
    jitted(x)
    assert doubled.tolist() == (2 * first).tolist() and copy.tolist() == first.tolist()
    assert view.tolist() == x.tolist()[5:] != first.tolist()[5:]
    assert Tensor.ones(70).tolist() == [1] * 70


def test_views_and_shared_memory_as_arguments():
    jitted, memory, plain = jit(recurrence_in_place, strict=True), floats(3, 70), floats(3, 70)
    for row in range(3):
        jitted(Tensor.from_numpy(memory)[row])
        recurrence_in_place(Tensor.from_numpy(plain)[row])
    np.testing.assert_allclose(memory, plain, 1e-5)
    assert jitted.report().traces == 2


def test_bad_index_raises_with_the_earlier_writes_made():
    def f(x, n):
        for i in range(n):
            if x[i] > 0:
                x[i] *= 2

    jitted, x = jit(f), Tensor.ones(20)
    with pytest.raises(IndexError):
        jitted(x, 21)
    assert x.tolist() == [2] * 20


def test_what_graphs_do_better_stays_a_graph():
    def steps(x, w):
        for _ in range(70):
            x = (x @ w).tanh()
        return x

    w = Tensor(floats(2, 2), requires_grad=True)
    jitted = jit(steps)
    jitted(Tensor.ones(1, 2), w).sum().backward()
    assert w.grad is not None and not jitted.report().loops
    jitted(Tensor.ones(48, 48), Tensor.ones(48, 48))
    assert jitted.report().traced == 2 and not jitted.report().loops
