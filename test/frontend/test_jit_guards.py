"""Nothing that a jitted function reads goes stale."""

import enum
import functools
import random
import types

import numpy as np
import pytest

import llgrad
from llgrad import Tensor, jit, no_grad
from llgrad.frontend.run import MAX_TRACES
from test.frontend.watching import counting_traces, floats, only_replays

SCALE = 2


def scaled(x):
    return x * SCALE


def test_a_global_that_a_helper_reads(monkeypatch):
    f, x = jit(lambda x: scaled(x)), floats(1)
    for value in (3, 5, floats(7), floats(9), 3):
        monkeypatch.setitem(globals(), "SCALE", value)
        assert f(x).item() == float(value)
    monkeypatch.setitem(globals(), "scaled", lambda x: -x)
    assert f(x).item() == -1


def test_a_closure_variable():
    f = jit(lambda x: x / k)
    for k in (2, 4, 0.0, -0.0):
        assert f(floats(1)).item() == (1 / k if k else np.copysign(np.inf, k))


class Slotted:
    __slots__ = ("value",)


class Base:
    value = 1

    @property
    def through(self):
        return self.value

    def read_value(self):
        return self.value


class Derived(Base):
    pass


def set_value(holder, value):
    holder.value = value


def set_item(holder, value):
    holder[0] = value


HOLDERS = {
    "attribute": (Derived, set_value, lambda h: h.value),
    "property": (Derived, set_value, lambda h: h.through),
    "class": (
        lambda: type("Made", (Base,), {})(),
        lambda h, v: set_value(type(h), v),
        Base.read_value,
    ),
    "getattr": (Derived, set_value, lambda h: getattr(h, "read_" + "eulav"[::-1])()),
    "vars": (Derived, set_value, lambda h: next(iter(vars(h).values()))),
    "slot": (Slotted, set_value, lambda h: h.value),
    "namespace": (types.SimpleNamespace, set_value, lambda h: h.value),
    "module": (lambda: types.ModuleType("settings"), set_value, lambda h: h.value),
    "list": (lambda: [0], set_item, lambda h: h[0]),
    "dict": (dict, set_item, lambda h: h[0]),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_values_inside_objects(holder):
    make, write, read = HOLDERS[holder]
    held = make()
    f, x = jit(lambda x: x * read(held)), floats(1)
    for value in (2, 3, floats(4), floats(5)):
        write(held, value)
        assert f(x).item() == float(value)
        with only_replays():
            assert f(x).item() == float(value)


OTHER = types.SimpleNamespace(value=1)
TEMPLATE = "{0.value}"
WHOLE_READS = {
    "equal": lambda h: h == OTHER,
    "made": lambda h: h != types.SimpleNamespace(**{"eulav"[::-1]: 1}),
    "in": lambda h: h in [OTHER],
    "repr": lambda h: len(repr(h)),
    "f-string": lambda h: len(f"{[h]}"),
    "percent": lambda h: len("%s" % h),  # noqa: UP031
    "field": lambda h: len(TEMPLATE.format(h)),
}


@pytest.mark.parametrize("read", WHOLE_READS)
@pytest.mark.parametrize("make", [floats, np.array])
def test_a_namespace_that_is_read_as_a_whole(read, make):
    held, read = (Derived if read == "field" else types.SimpleNamespace)(), WHOLE_READS[read]
    f = jit(lambda x: x * read(held))
    for value in (1, 20, 1):
        held.value = value
        assert f(make(1.0)).item() == read(held)


def test_a_namespace_is_not_read_by_messages_or_by_tests_against_constants():
    options = types.SimpleNamespace(mode="fast", epoch=0, model=types.SimpleNamespace(width=2))

    @jit
    def f(x):
        if options.mode != "fast":
            raise ValueError(f"no mode {options.mode!r}")
        return x * options.model.width

    f(floats(1))
    options.epoch += 1
    with only_replays():
        assert f(floats(1)).item() == 2


def test_an_attribute_that_comes_to_hide_the_classes():
    held = Derived()
    f = jit(lambda x: x * held.value)
    assert f(floats(1)).item() == 1
    held.value = 2
    assert f(floats(1)).item() == 2


def test_what_the_code_never_names_may_change():
    class Trainer:
        def __init__(self):
            self.weight, self.log, self.steps = floats(np.random.rand()), [], 0

        @jit
        def step(self):
            return self.weight * 2

    trainer = Trainer()
    trainer.step()
    with only_replays():
        for _ in range(3):
            trainer.log.append(trainer.step())
            trainer.steps += 1


def test_identity_is_seen():
    Mode, first, second = enum.Enum("Mode", "ADD KEEP"), Derived(), Derived()
    f = jit(lambda x, mode, other: x + (mode is Mode.ADD) + 2 * (other is first))
    cases = [(Mode.KEEP, second), (Mode.ADD, second), (Mode.KEEP, first), (Mode.KEEP, second)]
    assert [f(floats(0), *case).item() for case in cases] == [0, 1, 2, 0]


def test_functions_as_arguments():
    f = jit(lambda x, g: g(x))
    with counting_traces() as traces:
        for k in (1, 1, 2, 2):
            assert f(floats(1), lambda x, k=k: x + k).item() == 1 + k
    assert len(traces) == 2
    assert [f(floats(-1), g).item() for g in (Tensor.relu, Tensor.abs, abs, Tensor.sign)] == [
        0,
        1,
        1,
        -1,
    ]


@pytest.mark.parametrize("size", [2, 1 << 19])
def test_a_captured_array(size):
    array = np.zeros(size, np.float32)
    f = jit(lambda: Tensor(array[:2]) + float(array[-1]))
    for k in range(3):
        array[:] = k
        assert f().tolist() == [2 * k, 2 * k]


def test_data_that_is_new_each_time():
    batches, generator = iter(range(100)), np.random.default_rng(0)
    sources = [
        lambda: Tensor([next(batches)]),
        lambda: Tensor(np.random.rand(1)),
        lambda: Tensor(generator.random(1)),
        lambda: Tensor([random.random()]),
    ]
    for source in map(jit, sources):
        assert len({source().item() for _ in range(4)}) == 4


def test_a_tensor_in_a_place_that_cant_be_checked():
    table = functools.cache(lambda: floats(1))
    table()
    f = jit(lambda x: x + table())
    assert f(floats(1)).item() == 2
    table.cache_clear()
    table().assign(5)
    assert f(floats(1)).item() == 6


def test_modes_and_gradients():
    @jit
    def f(x):
        return x * 0 + Tensor.training + 2 * x.requires_grad + 4 * (x.grad is not None)

    x = floats(1)
    assert f(x).item() == 0
    with Tensor.train():
        assert f(x).item() == 1
    x.requires_grad = True
    assert (f(x).item(), f(x).requires_grad) == (2, True)
    with no_grad():
        assert not f(x).requires_grad
    x.grad = floats(0)
    assert f(x).item() == 6


def test_the_cache_is_bounded_and_can_be_cleared():
    f, x = jit(lambda x, label: x), floats(1)
    for label in range(MAX_TRACES + 1):
        f(x, str(label))
    with counting_traces() as traces:
        f(x, "1"), f(x, "0")
        assert len(traces) == 1
        llgrad.clear_caches()
        f(x, "0")
        assert len(traces) == 2


def test_users_text_stays_text():
    key = '"]; raise SystemExit #{}\n'
    held = Derived()
    setattr(held, key, 2)
    f = jit(lambda x, **named: x * named[key] * getattr(held, key))
    f(floats(1), **{key: 3})
    with only_replays():
        assert f(floats(1), **{key: 3}).item() == 6


def test_a_closure_variable_that_has_no_value_yet():
    f = jit(lambda x, shifted: x + shift if shifted else x + 0)
    f(floats(1), False)
    with only_replays():
        assert f(floats(1), False).item() == 1
    shift = 2
    assert f(floats(1), True).item() == 3
