"""What a jitted NumPy function captures and changes: nothing goes stale, or happens twice."""

import functools
import itertools
import logging
import math
import random
import sys
import time
import types
from collections import deque
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pytest
from numpy import zeros
from numpy.random import rand

from llgrad import jit
from test.frontend.both_ways import agrees, assert_same, data, how, replays

SCALE, WEIGHTS, CALLS = 2, np.ones(4), 0


def padded(x):
    out = zeros(len(x) + 2)
    out[1:-1] = x * SCALE * np.exp(WEIGHTS)
    return out


def test_globals_are_seen(monkeypatch):
    f, x, module = jit(lambda x: padded(x), strict=True), data(4), sys.modules[__name__]
    monkeypatch.setattr(module, "WEIGHTS", np.ones(4))
    for change in (
        lambda: None,
        lambda: WEIGHTS.fill(3),
        lambda: monkeypatch.setattr(module, "WEIGHTS", data(4)),
        lambda: monkeypatch.setattr(module, "SCALE", 5),
        lambda: monkeypatch.setattr(module, "padded", np.negative),
    ):
        change()
        assert_same(f(x), padded(x))
    assert "3 traces, 2 replays" in f.report()


def test_writes_to_globals_and_closures_happen_once(monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "CALLS", 0)
    total, log = 0, []

    @jit
    def f(x):
        global CALLS
        nonlocal total
        CALLS += 1
        total = total + x
        log.append(x.sum())
        return memoryview(x)[0] if CALLS == 3 else float(x[0])

    assert [f(np.ones(2)) for _ in range(9)] == [1] * 9
    assert_same((CALLS, total, log), (9, np.full(2, 9.0), [np.float64(2)] * 9))


class Field:
    __slots__ = ("values",)

    def __init__(self, values):
        self.values = values

    def __add__(self, other):
        return Field(self.values + other.values)


class Grid:
    rate = 0.25

    def __init__(self):
        self.u, self.parts = data(8), {"edge": Field(data(2))}

    @property
    def laplacian(self):
        out = np.zeros(self.u.shape)
        out[1:-1] = self.u[2:] - 2 * self.u[1:-1] + self.u[:-2]
        return out

    def step(self):
        self.u += self.rate * self.laplacian


class Heated(Grid):
    @jit(strict=True)
    def step(self, heat=1.0):
        super().step()
        self.u[[0, -1]] = (self.parts["edge"] + self.parts["edge"]).values * heat


def test_methods():
    ours, theirs = Heated(), Heated()
    for change in (
        "",
        "",
        "x.u = data(8, seed=1)",
        "x.rate = 0.1",
        "x.parts['edge'].values[0] = 9",
    ):
        for x in (ours, theirs):
            exec(change, globals(), {"x": x})
        ours.step(heat=2.0), Heated.step.__wrapped__(theirs, heat=2.0)
        assert_same(ours.u, theirs.u)
    assert how(ours.step) == "replayed"


@dataclass
class State:
    position: np.ndarray
    time: float = 0.0
    history: list = field(default_factory=list)
    recent: deque = field(default_factory=lambda: deque(maxlen=0))


@dataclass(frozen=True)
class Frozen:
    position: np.ndarray


class Named(NamedTuple):
    position: np.ndarray

    def doubled(self):
        return self.position * 2


def advance(state, dt):
    state.position = state.position + dt
    state.time += dt
    state.history.append({"at": state.position, "state": Frozen(state.position[:2])})
    state.recent.append(state.position)
    return state


def test_objects_are_changed_as_without_jit():
    replays(advance, State(data(3)), 0.5)
    replays(lambda s: replace(s, position=s.position + 1), Frozen(data(3)))
    replays(lambda s: s._replace(position=s.doubled()), Named(data(3)))


def rebind(table, items):
    table["w"] = table.pop("v") if "v" in table else table["w"] * 2
    items.reverse()
    items[0] -= 1
    del items[2:]


def descend(parameters):
    for name in parameters:
        parameters[name] -= 1


def replace_all(parameters):
    for name in parameters:
        parameters[name] = parameters[name] / 2


def test_containers_are_changed_as_without_jit():
    agrees(rebind, {"v": data(2), "z": 1}, [data(2), data(3), data(4)])
    replays(descend, {"a": data(2), "b": data(3)})
    replays(replace_all, {"a": data(2), "b": data(3)})


def test_random_numbers_are_drawn_afresh_and_once():
    def f(x, generator):
        generator.shuffle(x)
        return x + generator.normal(size=x.shape) + np.random.default_rng(1).random()

    assert agrees(f, data(4, 2), np.random.default_rng(0)) == "parts"


@pytest.mark.parametrize(
    "g",
    [
        lambda x: x + np.random.rand(3),
        lambda x: x + rand(3),
        lambda x: x + np.random.normal(),
        lambda x: x + random.random(),
        lambda x: x + random.gauss(0, 1),
        lambda x: x + np.random.default_rng(np.random.randint(99)).random(),
        lambda x: (np.random.shuffle(y := x + np.eye(3)), y),
    ],
)
def test_global_generators(g):
    results = []
    for function in (jit(g), g):
        np.random.seed(0), random.seed(0)
        results.append([function(np.ones(3)) for _ in range(8)])
    assert_same(*results)


def test_the_outside_world_is_not_frozen(tmp_path, caplog, capsys):
    counter, logger, path = itertools.count(), logging.getLogger("simulation"), tmp_path / "x.npy"
    name, x = str(path), np.zeros(2)
    clock = jit(lambda x: x + time.perf_counter())
    assert clock(x)[0] < clock(x)[0]
    count = jit(lambda x: x + next(counter))
    assert [count(x)[0] for _ in range(3)] == [0, 1, 2]
    load = jit(lambda x: x + np.load(name))
    noisy = jit(lambda x: (print(x + 1, f"{x.sum():.1f}"), logger.error("at %s", x[0])))
    for k in range(3):
        np.save(path, x + k)
        assert load(x)[0] == k
        noisy(x)
    assert capsys.readouterr().out == "[1. 1.] 0.0\n" * 3
    assert caplog.messages == ["at 0.0"] * 3


def test_a_librarys_setting_is_seen(monkeypatch):
    f = jit(lambda x: x + logging.DEBUG, strict=True)
    for level in (10, 10, 11):
        monkeypatch.setattr(logging, "DEBUG", level)
        assert f(np.zeros(1))[0] == level


def test_a_branch_that_is_not_taken_costs_nothing():
    def f(x, verbose=False):
        if verbose:
            print(np.random.rand(), time.time())
        return x + 1

    replays(f, data(3))


def test_array_headers_and_keys():
    def reshaped(x):
        x.shape = (2, 2)
        return {x[0, 0]: x + 1}

    def matched(x):
        match x:
            case np.ndarray():
                return x + 1

    agrees(reshaped, data(4))
    agrees(matched, data(4))


def test_type_tests_see_ndarrays():
    def f(x, k):
        kinds = isinstance(x, np.ndarray), type(x) is np.ndarray, isinstance(x.sum(), float)
        return x + 1, kinds, type(k) is float, np.isscalar(x[0]), np.isscalar(x), np.ndim(k)

    replays(f, data(3), 1.5)


def test_helpers_of_every_kind():
    helpers = types.ModuleType("helpers")
    exec("import numpy\ndef grow(x):\n y = numpy.empty(3); y[:] = x * k; return y", vars(helpers))
    helpers.k = 2
    inner = jit(lambda x: x + 1)
    shifted = functools.partial(np.add, data(3))

    def f(x):
        import numpy as xp
        from numpy import ones

        y = ones(3)
        y[:] = functools.reduce(xp.add, map(inner, [x, shifted(x)]))
        return helpers.grow(y)

    replays(f, data(3))
    jitted = jit(f)
    jitted(data(3))
    helpers.k = 3
    assert_same(jitted(data(3)), f(data(3)))


def test_cached_helpers_keep_real_arrays():
    @functools.cache
    def table(n):
        return np.zeros(n)

    f = jit(lambda x: x + table(len(x)))
    f(np.ones(2))
    table(2)[:] = 5
    assert_same(f(np.ones(2)), np.full(2, 6.0))


@pytest.mark.parametrize("commits", [False, True])
def test_no_stand_in_outlives_the_call(commits):
    @jit
    def f(x):
        if commits:
            time.time()
        y = x + 1
        return lambda: y * 2, (row for row in y)

    double, rows = f(np.ones(2))
    assert_same((double(), list(rows)), (np.full(2, 4.0), [np.float64(2)] * 2))


def test_new_floats_are_not_traced_again():
    def f(x, rate, time):
        return x * np.exp(-rate * time) + math.sqrt(time) * np.sqrt(rate) / (1 + rate)

    jitted, x = jit(f), data(4, dtype=np.float32)
    for rate in (0.1, 0.2, 0.3, 0.4):
        assert_same(jitted(x, rate, 2.0), f(x, rate, 2.0))
    assert "1 trace, 3 replays" in jitted.report()
    for rate in np.linspace(1, 2, 12):
        assert_same(jitted(x, rate, 2.0), f(x, rate, 2.0))
    assert "2 traces, 14 replays" in jitted.report()
