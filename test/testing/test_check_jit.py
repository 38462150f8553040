"""`check_jit` passes what `jit` gets right, and names each difference that is planted."""

import itertools
import random
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest

import llgrad.numpy as xp
from llgrad import Tensor, jit, nn
from llgrad.frontend.jit import Jitted
from llgrad.testing import check_jit

COUNT = 0

fronts = pytest.mark.parametrize("front", [np.array, Tensor, xp.asarray])


class Box:
    __slots__ = ("extra", "value")
    made = 0


def subject(front):
    """A function with an effect of each kind, and its arguments."""
    total, log, box = 0, [], Box()

    def f(x, state, *, seen):
        global COUNT
        nonlocal total
        COUNT, total, Box.made = COUNT + 1, total + 1, Box.made + 1
        x += 1
        state.h = box.value = x * 2
        state.table[len(log)] = None
        log.append(total)
        seen.add(total)
        return state.h, x[1:], 1

    return f, front([1.0, 2.0, 3.0]), SimpleNamespace(table={}, box=box, log=log)


@fronts
def test_the_objects_end_as_five_calls_leave_them(front):
    f, x, state = subject(front)
    before = COUNT
    report = check_jit(f, x, state, seen=(seen := set()))
    assert report.traced + report.replayed + report.parts == 5
    assert (x.tolist(), state.log, seen) == ([6, 7, 8], [1, 2, 3, 4, 5], {1, 2, 3, 4, 5})
    assert COUNT == before + 5


def bump_global(*_):
    globals()["COUNT"] += 1


def bump_total(f, *_):
    f.__closure__[f.__code__.co_freevars.index("total")].cell_contents += 1


# Each takes the function, its two arguments and its result. One that gives a tuple replaces that.
FAULTS = {
    r"values of the result\[1\]|shares memory": lambda f, x, s, r: (r[0], x[1:] + 0, 1),
    r"not the same object as the result\[0\]": lambda f, x, s, r: (r[0] + 0, *r[1:]),
    r"the result\[2\] is 1.0, and not 1": lambda f, x, s, r: (*r[:2], 1.0),
    r"the values of args\[0\]": lambda f, x, s, r: x.__iadd__(0.01),
    r"len\(args\[1\].log\) is 4": lambda f, x, s, r: s.log.append(0),
    r"args\[1\].log is a list, and not a list, the former": lambda f, x, s, r: setattr(
        s, "log", [*s.log]
    ),
    r"args\[1\].table\[2\] is 0": lambda f, x, s, r: s.table.update({2: 0}),
    r"attributes of args\[1\]": lambda f, x, s, r: setattr(s, "new", 0),
    r"box.extra is 0, and not absent": lambda f, x, s, r: setattr(s.box, "extra", 0),
    r"\.made is -1": lambda f, x, s, r: setattr(Box, "made", -1),
    r"__globals__\['COUNT'\]": bump_global,
    r"f's total is 4, and not 3": bump_total,
    r"the printed text is 'hello": lambda f, x, s, r: print("hello"),
    r"the exception is ZeroDivisionError": lambda f, x, s, r: 1 / 0,
    r"state of the random generators\[0\]": lambda f, x, s, r: np.random.rand(),
}


@fronts
@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_in_the_third_call_is_named(front, message, monkeypatch):
    calls, real = itertools.count(1), Jitted.__call__

    def faulty(self, x, state, **named):
        result = real(self, x, state, **named)
        new = FAULTS[message](self.__wrapped__, x, state, result) if next(calls) == 3 else None
        return new if type(new) is tuple else result

    monkeypatch.setattr(Jitted, "__call__", faulty)
    with pytest.raises(AssertionError, match=f"in call 3 under jit, .*({message})"):
        check_jit(*subject(front), seen=set())


def test_exceptions_printing_and_random_draws_are_repeated(capsys):
    generator, recent = np.random.default_rng(0), deque(maxlen=2)

    def f(x):
        recent.append(x * generator.normal() + np.random.rand(3) + random.random())
        print("mean", recent[-1].mean())
        if len(recent) == 2:
            raise KeyError("full")

    check_jit(f, np.ones(3))
    assert len(recent) == 2 and not capsys.readouterr().out


def test_a_training_step_with_dropout():
    model = nn.Linear(3, 2)
    optimizer = nn.optim.Adam([model.weight, model.bias])

    def step(x):
        optimizer.zero_grad()
        with Tensor.train():
            loss = model(x.dropout(0.5)).square().mean()
            loss.backward()
            optimizer.step()
        return loss.detach()

    report = check_jit(step, Tensor.ones(4, 3))
    assert report.latest == "replayed", report


def test_a_jitted_method_keeps_its_options():
    class Clock:
        time = 0.0

        @jit(strict=True)
        def tick(self, x, dt):
            self.time += dt
            return x * self.time

    assert check_jit((clock := Clock()).tick, np.ones(2), dt=0.5).latest == "replayed"
    assert clock.time == 2.5


def test_what_cannot_be_undone_is_no_fault_of_jit():
    with pytest.raises(ValueError, match="doesn't repeat itself"):
        check_jit(lambda x, numbers: x * next(numbers), np.ones(2), itertools.count())
