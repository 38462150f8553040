"""State that code reads without naming it, and proxys that must pass for the real thing."""

import enum
from collections import defaultdict
from operator import attrgetter, methodcaller
from types import SimpleNamespace

import numpy as np
import pytest

from llgrad import jit
from test.frontend.both_ways import agrees, assert_same, data, replays

# Each of these gives a function, and a way to change what it reads.


def computed_name():
    class Weights:
        w0 = 1

    return lambda x: x * getattr(Weights, f"w{len(x) - 3}"), lambda k: setattr(Weights, "w0", k)


def attribute_getter():
    get, options = attrgetter("k"), SimpleNamespace(k=1)
    return lambda x: x * get(options), lambda k: setattr(options, "k", k)


def method_caller():
    weights = np.ones(3)
    dot = methodcaller("dot", weights)
    return lambda x: dot(x), weights.fill


def bound_operator():
    weights = np.ones(3)
    times = weights.__mul__
    return lambda x: x + times(2), weights.fill


def record():
    table = np.ones(1, [("mass", float)])
    row = table[0]
    return lambda x: x * row["mass"], table["mass"].fill


def enum_member():
    class Filter(enum.Enum):
        BOX = 1

    Filter.BOX.taps = np.ones(3)
    return lambda x: x * Filter.BOX.taps, Filter.BOX.taps.fill


def python_ufunc():
    scale = []
    times = np.frompyfunc(lambda v: v * scale[-1], 1, 1)
    return lambda x: x + times(np.arange(3)).astype(float), scale.append


def default_factory():
    weights = np.ones(3)
    table = defaultdict(lambda: weights * 2)
    return lambda x: (x * table["a"], table.clear()), weights.fill


@pytest.mark.parametrize(
    "make",
    [
        computed_name,
        attribute_getter,
        method_caller,
        bound_operator,
        record,
        enum_member,
        python_ufunc,
        default_factory,
    ],
)
def test_nothing_goes_stale(make):
    (f, change), x = make(), data(3)
    jitted = jit(f)
    for value in (1, 1, 2, 3):
        change(value)
        assert_same(jitted(x), f(x))


def test_integer_scalars_have_numpys_own_classes():
    replays(lambda x: (x.astype(int).sum(), x.astype(np.uint64)[0]), abs(data(3)))
    assert agrees(lambda x: np.unravel_index(x.argmin(), x.shape), data(2, 3)) != "plain"


def test_hasattr_tells_scalars_from_arrays():
    def f(x, k):
        return [hasattr(v, name) for v in (x, x.sum(), k) for name in ("__len__", "shape")]

    replays(f, data(3), 0.5)


def test_freezing_an_argument_reaches_the_caller():
    x = data(3)
    jit(lambda x: x.setflags(write=False))(x)
    assert not x.flags.writeable
