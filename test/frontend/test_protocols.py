"""A trace follows CPython in the corners of its protocols: errors, subclasses and hooks."""

import collections
import copy
import copyreg
import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from llgrad import grad, jit
from llgrad import numpy as xp
from test.frontend.both_ways import agrees, data, replays


@pytest.mark.parametrize("cause", [None, KeyError, 5])
def test_raise_from_keeps_its_cause(cause):
    def f(x):
        try:
            raise ValueError("bad") from cause
        except (ValueError, TypeError) as error:
            return x + 1, type(error), error.__suppress_context__

    (agrees if cause == 5 else replays)(f, data(3))


def test_an_error_under_grad_keeps_its_cause():
    def f(x):
        raise ValueError(np.shape(x)) from KeyError("why")

    with pytest.raises(ValueError) as raised:
        grad(f)(data(3))
    assert repr(raised.value.__cause__) == "KeyError('why')"


def test_flags_have_capital_keys_and_small_attributes():
    def f(x):
        return x + 1, x.flags["FORTRAN"], x.flags["W"], x.flags.writeable

    replays(f, data(3))
    agrees(lambda x: (x + 1, hasattr(x.flags, "C"), hasattr(x.flags, "WRITEABLE")), data(3))
    for read in (jit(lambda x: (x + 1, x.flags["writeable"])), lambda x: xp.ones(3).flags["w"]):
        with pytest.raises(KeyError):
            read(data(3))


class Doubling(collections.OrderedDict):
    def __setitem__(self, key, value):
        super().__setitem__(key, 2 * value)


class Named(dict):
    def __init__(self, name="none"):
        self.name = name


@pytest.mark.parametrize("kind", [dict, collections.defaultdict, Named])
def test_fromkeys_fills_a_new_dict_of_any_class(kind):
    def f(x):
        table = kind.fromkeys("ab", 1)
        return x + len(table), type(table), [*table.items()], getattr(table, "name", None)

    replays(f, data(3))


def test_setdefault_of_an_ordered_dict_calls_a_subclasss_methods():
    table = Doubling()

    def f(x):
        table.clear()
        table.setdefault("a", 1)
        return x + table["a"]

    agrees(f, data(3))


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: collections.defaultdict(5),
        lambda: [1, 2].remove(3),
        lambda: collections.deque([1]).remove(3),
        lambda: vars(np.ones(1)),
        lambda: np.ones(1).absent,
    ],
)
def test_a_caught_error_is_pythons_own(misuse):
    def f(x):
        try:
            misuse()
        except (AttributeError, TypeError, ValueError) as error:
            return x + 1, type(error), error.args
        return x, None

    agrees(f, data(3))


def test_a_copy_follows_a_reducer_that_is_registered_later(monkeypatch):
    class Box:
        size = 1

    box, f = Box(), jit(lambda x: x + copy.copy(box).size)
    assert f(np.zeros(1)) == 1 and f.report().traced == 1
    monkeypatch.setitem(copyreg.dispatch_table, Box, lambda _: (SimpleNamespace, (), {"size": 2}))
    assert f(np.zeros(1)) == 2


def test_subclasses_of_containers_keep_their_class_and_their_methods():
    class Queue(collections.deque):
        pass

    class Halving(dict):
        def __getitem__(self, key):
            return super().__getitem__(key) / 2

    class Hiding(set):
        def __iter__(self):
            return iter(())

    queue, ordered, halving, hiding = Queue([1]), Doubling(a=1), Halving(a=8), Hiding({1})
    agrees(lambda x: x + len(set(hiding)) + len({2}.union(hiding)), data(3))
    agrees(lambda x: (x + 1, type(queue + queue), type(2 * queue)), data(3))
    agrees(lambda x: x + (ordered | {"b": 1})["b"], data(3))
    agrees(lambda x: x + collections.OrderedDict(halving)["a"] + dict(halving)["a"], data(3))


@pytest.mark.parametrize("length", [-1, True])
def test_a_length_is_checked_as_python_checks_it(length):
    class Sized:
        def __len__(self):
            return length

    agrees(lambda x: (x + 1, len(Sized())), data(3))
    agrees(lambda x: (x + 1, bool(Sized())), data(3))


def test_an_instance_of_just_that_class_asks_no_metaclass():
    class Refusing(type):
        def __instancecheck__(cls, value):
            return False

    class Kind(metaclass=Refusing):
        pass

    value = Kind()
    replays(lambda x: (x + 1, isinstance(value, Kind), isinstance(1, Kind)), data(3))


def instance(**methods):
    return type("Odd", (), methods)()


class Forwarding:
    def __new__(cls, *args):
        return object.__new__(cls, *args)


NO_TRUTH, NO_SUM = instance(__bool__=None), instance(__add__=None)
NO_ITERATOR, BOOLEAN = instance(__iter__=lambda _: [1, 2]), instance(__int__=lambda _: True)
MISUSES = {
    "sum of strings": lambda: sum([], ""),
    "accumulate of a number": lambda: type(itertools.accumulate(5)),
    "dict of triples": lambda: dict([(1, 2), (1, 2, 3)]),
    "no truth": lambda: bool(NO_TRUTH),
    "no sum": lambda: NO_SUM + instance(__radd__=lambda *_: 1),
    "no iterator": lambda: sum(item for item in NO_ITERATOR),
    "int of a bool": lambda: int(BOOLEAN),
    "arguments of __new__": lambda: type(Forwarding(1)),
}


@pytest.mark.filterwarnings("ignore:__int__ returned")
@pytest.mark.parametrize("name", MISUSES)
def test_a_misused_protocol_does_what_it_does_in_python(name):
    misuse = MISUSES[name]
    agrees(lambda x: (x + 1, misuse()), data(3))


def test_a_loop_over_a_class_that_hands_on_an_iterator_is_compiled():
    class Samples:
        def __init__(self, values):
            self.values = values

        def __iter__(self):
            return iter(self.values)

    def f(x):
        total = 0.0
        for value in Samples(x):
            total = total / 2 + value
        return total

    replays(f, data(500))
