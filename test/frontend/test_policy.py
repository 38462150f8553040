"""Where it is in doubt whether compiling pays, both ways are timed. The clock here is a fake."""

import numpy as np
import pytest

from llgrad import jit
from llgrad.frontend import dispatch
from llgrad.frontend.interpreter.machine import Machine
from llgrad.frontend.policy import LEAST_LOSS, PATIENCE, SHARE


@pytest.fixture
def costs(monkeypatch):
    """The seconds that a call takes each way, and under "spent", all of them so far."""
    costs = {"spent": 0.0}

    def charged(name, way):
        original = getattr(dispatch.Dispatcher, name)

        def method(self, args, keywords, *rest):
            is_trace = way == "compiled" and rest[0] is None
            costs["spent"] += costs.get("trace", costs[way]) if is_trace else costs[way]
            return original(self, args, keywords, *rest)

        monkeypatch.setattr(dispatch.Dispatcher, name, method)

    charged("_plain", "plain")
    charged("_compiled", "compiled")
    monkeypatch.setattr(dispatch, "perf_counter", lambda: costs["spent"])
    return costs


def branches(x):
    return x + 1 if x.sum() > 0 else x - 1


@pytest.mark.parametrize(("compiled", "plain", "winner"), [(1, 3, "parts"), (3, 1, "plain")])
def test_the_faster_way_gets_nearly_all_calls(costs, compiled, plain, winner):
    costs.update(compiled=compiled / 50, plain=plain / 50)  # too long to go unchecked
    f = jit(branches)
    for _ in range(PATIENCE + 1):
        f(np.ones(4))
    before = costs["spent"]
    for _ in range(300):
        assert f(np.ones(4)).tolist() == [2] * 4
    assert 6.02 < costs["spent"] - before <= 6 * (1 + SHARE) + 1e-9
    assert getattr(f.report(), winner) > 290


def test_the_choice_follows_a_change(costs):
    costs.update(compiled=0.03, plain=0.01)
    f = jit(branches)
    for _ in range(20):
        f(np.ones(4))
    assert f.report().latest == "plain"
    assert "was timed, and is faster" in f.report()
    costs["compiled"] = 0.001
    for _ in range(120):
        f(np.ones(4))
    assert f.report().parts > 20


def test_parts_that_seem_nearly_as_fast_are_seldom_tried(costs):
    costs.update(compiled=0.0101, plain=0.01)
    f = jit(branches)
    for _ in range(200):
        f(np.ones(4))
    assert PATIENCE < f.report().parts <= PATIENCE + 200 * SHARE / LEAST_LOSS


@pytest.mark.parametrize("items", [list, tuple, " ".join, enumerate, lambda x: zip(x, x)])
def test_a_long_loop_over_objects_is_given_up_early(items, monkeypatch):
    def grouped(words):
        groups = {}
        for word in items(words):
            groups.setdefault(repr(word)[-2:], []).append(word)
        return groups

    monkeypatch.setattr(Machine, "_go", counting(Machine._go, jumps := []))
    words = [str(n) for n in range(20_000)]
    assert (f := jit(grouped))(words) == grouped(words)
    assert f.report().plain == 1 and 0 < len(jumps) < 500


def test_a_loop_that_may_end_early_is_followed():
    def scaled(x, words):
        for at, word in enumerate(words):
            if word == "900":
                return x * at

    f = jit(scaled)
    assert f(np.ones(2), [str(n) for n in range(20_000)]).tolist() == [900, 900]
    assert f.report().traced == 1


def counting(function, calls):
    return lambda *args: calls.append(None) or function(*args)


@pytest.mark.parametrize(
    ("plain", "strict", "way"), [(1, False, "plain"), (3, False, "replayed"), (1, True, "replayed")]
)
def test_a_slow_replay_is_compared_too(costs, plain, strict, way):
    costs.update(compiled=0.02, plain=plain / 100)
    f = jit(lambda x: np.sort(x), strict=strict)
    for _ in range(12):
        f(np.ones(50))
    assert f.report().latest == way


def test_a_new_length_is_traced_only_once_its_calls_would_repay_that(costs):
    costs.update(trace=1e-3, compiled=1e-6, plain=1e-5)
    f = jit(lambda x: x * (2, 3)[len(x) % 2])  # the index needs the length's value
    for n in range(1100, 1120):
        f(np.ones(n))
    assert f.report().traces == PATIENCE
    for _ in range(200):
        f(np.ones(1200))
    assert f.report().traces == PATIENCE + 1 and f.report().replayed > 50


def test_what_cant_be_compiled_is_not_tried_at_each_call(costs):
    costs.update(compiled=0.1, plain=1e-5)
    f = jit(lambda x: x * 2)
    for _ in range(1000):
        f(np.ones(2, object))
    assert (f.report().traces, f.report().plain) == (1, 1000)


@pytest.mark.parametrize(
    ("function", "way"), [(np.negative, "plain"), (lambda x: -x + 1, "replayed")]
)
def test_a_brief_call_is_compared_only_if_it_has_nothing_to_fuse(costs, function, way):
    costs.update(compiled=4e-5, plain=2e-5)
    f, x = jit(lambda x: function(x)), np.ones(1 << 16)
    for _ in range(200):
        f(x)
    assert getattr(f.report(), way) > 180


def test_one_large_call_is_compared_once_numpy_has_warmed_up(costs):
    costs.update(compiled=1e-4, plain=1e-3)
    f, x = jit(lambda x: np.insert(x, 3, 0.0)), np.ones(1 << 18)
    for _ in range(PATIENCE + 2):
        f(x)
    costs["plain"] = 5e-5
    for _ in range(10):
        f(x)
    assert f.report().latest == "plain"
