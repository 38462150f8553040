"""Under `jit`, a function has the same effects, in the same order. See contract.py."""

import copy
import io
import pickle
import random
import threading
from collections import defaultdict, deque, namedtuple
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np
import pytest
import tqdm

import llgrad
from test.frontend.contract import Contract, State, fronts

contract = Contract()
runs, numpy_only = contract.runs, contract.numpy_only
GAIN = 1.0


# What a function changes


@runs("trrrr")
def a_simulation_step(jit, x):
    @jit
    def step(self, dt):
        self.t += dt
        self.steps += 1
        self.u = self.u * dt + self.t
        self.history.append(self.u)

    state = State(t=0.0, steps=0, u=x, history=[])
    for dt in (0.5, 0.5, 0.25, 0.125, 1.0):
        step(state, dt)


@runs("trrr")
def variables_of_each_scope(jit, x):
    class Counted:
        calls = 0

    @jit
    def f(x):
        global GAIN
        nonlocal total
        GAIN, total, Counted.calls = GAIN * 2, total + x, Counted.calls + 1
        return total * GAIN

    total = x * 0
    with mock.patch.dict(globals()):
        f(x), f(x), f(x), f(x)


@runs("ttrrr")
def containers_of_each_kind(jit, x):
    @jit
    def f(x, recent, groups, seen):
        recent.append(x * 2)
        groups["all"].append(x + 1)
        seen.add("f")
        return recent[-1] + 1

    args = deque(maxlen=1), defaultdict(list), set()
    for _ in range(5):
        f(x, *args)


@runs("trt")
def arguments_that_become_one_object(jit, x):
    @jit
    def f(x, first, second):
        first.k = 5.0
        return x * second.k

    f(x, State(k=1.0), State(k=1.0)), f(x, State(k=1.0), State(k=1.0))
    f(x, state := State(k=1.0), state)


@runs("trtt")
def arrays_that_become_one(jit, x):
    @jit
    def f(first, second):
        first += 1
        return first * second

    f(x, x * 1), f(x, x * 1), f(x, x), f(x, x[::-1])


@runs("trr")
def new_objects_in_each_result(jit, x):
    @dataclass(frozen=True)
    class Result:
        value: object
        notes: list

    Pair = namedtuple("Pair", "first second")

    @jit
    def f(x):
        result = Result(x * 2, [])
        return Pair(result, replace(result, value=x)), copy.copy(result), lambda: result

    for _ in range(3):
        f(x)[0].first.notes.append("changed")


@runs("tpr")
def changes_before_an_exception(jit, x):
    @jit
    def f(x, log, key):
        x += 1
        log.append(x * 2)
        log.append({"a": 1}[key])

    log = []
    f(x, log, "a"), f(x, log, "b"), f(x, log, "a")


@runs("trr")
def a_generator_as_the_result(jit, x):
    def multiples(y):
        yield from (y, y * 2)

    f = jit(lambda x: multiples(x + 1))
    for _ in range(3):
        assert [y.tolist() for y in f(x)] == [[2, 3, 4], [4, 6, 8]]


# Around what isn't compiled


@runs("bbb")
def printing_in_a_loop(jit, x):
    @jit
    def f(x):
        for step in range(3):
            x = x * 2 + 1
            print(f"step {step}: {float(x.sum()):.2f}")
        return x

    f(x), f(x), f(x)


@runs("bbb")
def random_draws(jit, x):
    generator, other = np.random.default_rng(0), random.Random(0)
    f = jit(lambda x: x * generator.normal() + other.random())
    f(x), f(x), f(x)


@runs("bbbp")
def an_iterator_from_outside(jit, x):
    rates = iter([0.5, 0.25, 0.125])
    f = jit(lambda x: x * next(rates) + 1)
    f(x), f(x), f(x), f(x)


@numpy_only("t")
def a_long_random_walk(jit, x):
    @jit
    def walk(x, steps):
        for _ in range(steps):
            x = x + np.random.randn(len(x))
        return x

    np.random.seed(0)
    walk(x, 1000)


@numpy_only("bb")
def a_checkpoint_after_a_draw(jit, x):
    @jit
    def step(state):
        state.u = state.u * 2 + np.random.rand(3)
        (file := io.BytesIO()).write(state.u)
        return pickle.loads(pickle.dumps(state)), np.frombuffer(file.getvalue())

    np.random.seed(0)
    step(state := State(u=x)), step(state)


@numpy_only("bbb")
def a_library_object_that_holds_a_written_array(jit, x):
    interpolate = pytest.importorskip("scipy.interpolate")
    values = x.copy()
    lookup = interpolate.RegularGridInterpolator([x], values)

    @jit
    def f(x):
        values[:] += 1
        return lookup(x[:, None]) * 2

    f(x), f(x), f(x)


@numpy_only("trr")
def a_sparse_matrix(jit, x):
    matrix = pytest.importorskip("scipy.sparse").csr_array(np.tri(3))
    f = jit(lambda x: (matrix @ (x * 2)) * x + 1)
    f(x), f(x), f(x)


@numpy_only("bbb")
def a_series_as_an_argument(jit, x):
    series = pytest.importorskip("pandas").Series([4.0, 5.0, 6.0], index=[*"abc"])

    @jit
    def f(x, series):
        y = np.exp(x) * series.to_numpy() + series["b"]
        return y * 2, (series * y).to_numpy()

    f(x, series), f(x, series)
    series["b"] = 7.0
    f(x, series)


@runs("bbb")
def a_progress_bar(jit, x):
    @jit
    def f(x):
        with tqdm.tqdm(range(3), file=(file := io.StringIO()), **options) as steps:
            for step in steps:
                x = x * 2 + step
                steps.set_description(f"{float(x.sum())}")
        return x, file.getvalue()

    options = {"bar_format": "{desc} {n}/{total}", "mininterval": 0, "miniters": 1}
    f(x), f(x), f(x)


@runs("bbb")
def random_draws_of_pytorch(jit, x):
    torch = pytest.importorskip("torch")
    f = jit(lambda x: (x + 1) * torch.rand(()).item() - float(torch.rand(3).sum()))
    torch.manual_seed(0)
    f(x), f(x), f(x)


@runs("bb")
def a_call_of_scipy_stats(jit, x):
    stats = pytest.importorskip("scipy.stats")
    f = jit(lambda x, z: x * float(stats.norm.cdf(z)))
    f(x, 1.0), f(x, 2.0)


test_a_program_runs_as_it_does_plain = contract.test()


@fronts
@pytest.mark.parametrize("overlaps", [False, True])
def test_threads_keep_each_others_changes(front, overlaps):
    results, barrier, x = [], threading.Barrier(4, timeout=60), front([1.0, 2.0])

    @llgrad.jit
    def f(x):
        results.append(x * 2)
        if overlaps:
            barrier.wait()

    threads = [threading.Thread(target=lambda: [f(x) for _ in range(20)]) for _ in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert [y.tolist() for y in results] == [[2, 4]] * 80
    assert f.report().parts if overlaps else f.report().replayed
