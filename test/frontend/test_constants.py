"""What a function makes from constants alone is computed by its trace, however NumPy does it."""

import collections
import typing
from types import ModuleType, SimpleNamespace

import numpy as np
import numpy.typing as npt
import pytest

import llgrad
from llgrad import Tensor, grad, jit
from test.frontend.both_ways import agrees, data, replays

T = typing.TypeVar("T")


class Box(typing.Generic[T]):
    def __init__(self, value):
        self.value = value


class Items(list):
    pass


def written_through_views():
    z = np.zeros(4, complex)
    real, imaginary = z.real, np.asarray(z.imag)
    z[1] = 2j
    z *= 1 + 1j
    real += np.arange(4)
    return abs(z) + imaginary


def decorated():
    @np.vectorize(otypes=[float])
    def halved(k, by=1):
        return k // by

    return halved(np.arange(4), by=2)


TABLES = {
    "phases": lambda: np.abs(np.exp(1j * np.arange(4))),
    "fft": lambda: np.fft.irfft(np.fft.rfft(np.arange(4.0)) * np.arange(3)),
    "items": lambda: sum(z.imag for z in np.roots([1, 1, 1, 5])[:2] ** 2 * 1j),
    "views": written_through_views,
    "strings": lambda: np.array(["a", "b", "a", "c"]) == "a",
    "dates": lambda: np.arange("2020-01-01", "2020-01-05", dtype="M8[D]").astype(int),
    "records": lambda: np.ones(4, [("a", "f8"), ("b", "i4")])["a"],
    "vectorize": lambda: np.vectorize(lambda k: k * 2.0 if k else 7.0)(np.arange(4)),
    "decorator": decorated,
    "signature": lambda: np.vectorize(np.sum, signature="(n)->()")(np.eye(4) * 3),
    "frompyfunc": lambda: np.frompyfunc(max, 2, 1)(np.arange(4), 2).astype(float),
    "along": lambda: np.apply_along_axis(lambda row: row @ row, 1, np.tri(4)),
    "piecewise": lambda: np.piecewise(np.arange(4.0), [np.arange(4) > 1], [lambda k: -k, 5]),
    "generic": lambda: Box[int](3).value + len(list[int]("ab")),
    "original": lambda: Items[int]().__orig_class__.__args__[0] is int,
    "cast": lambda: typing.cast(collections.deque[Box[T]] | None, 2),
    "alias": lambda: typing.cast(npt.NDArray[np.float64], 2),
    "absent": lambda: 1 + hasattr(llgrad, "missing") + getattr(np, "missing", 2),
}


@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
def test_it_compiles_as_a_whole(table):
    replays(lambda x: x * table(), data(4), calls=2, strict=True)


def test_it_is_a_tensors_operand_and_has_no_gradient():
    f = lambda x: (x * np.fft.fft([1.0, 2.0]).real).sum()
    assert jit(f, strict=True)(Tensor.ones(2)).item() == 2
    assert grad(f)(np.ones(2)).tolist() == [3, -1]


@pytest.mark.parametrize(
    "use",
    [lambda x, z: (x * 2, z), lambda x, z: (x * 2 * z).astype(float), lambda x, z: (x * 2, z[1:])],
)
def test_one_that_is_still_needed_is_a_break(use):
    assert agrees(lambda x: use(x + 1, np.ones(4, object)), data(4)) == "parts"


@pytest.mark.parametrize(
    "table",
    [lambda: np.zeros(3 << 20, "f4, f4")["f0"], lambda: np.vectorize(abs)(np.arange(1500))],
)
def test_a_large_one_is_a_break_unless_strict(table):
    f = lambda x: (x + 1) * table()[:4]
    assert agrees(f, data(4), calls=2) == "parts"
    replays(f, data(4), calls=2, strict=True)


def test_what_a_vectorized_function_reads_is_guarded_and_its_effects_are_replayed():
    state = SimpleNamespace(gain=2, seen=[])

    def scaled(k):
        state.seen.append(k)
        return k * state.gain

    f = jit(lambda x: x * np.vectorize(scaled, "d")([1, 2]), strict=True)
    for state.gain in (2, 2, 3):
        assert f(np.ones(2)).tolist() == [state.gain, 2 * state.gain]
    assert state.seen == [1, 2] * 3 and f.report().replayed == 1


def test_a_vectorized_function_of_an_argument_is_a_break():
    assert agrees(lambda x: np.vectorize(lambda k: max(k, 0.0))(x * 2) + 1, data(4)) == "parts"


def test_a_modules_getattr_is_followed():
    module, values = ModuleType("lazy"), {"k": 2.0}
    module.__getattr__ = lambda name: values[name]
    f = jit(lambda x: x * module.k, strict=True)
    for values["k"] in (2.0, 2.0, 3.0):
        assert f(np.ones(1)) == values["k"]
    module.k = 5.0
    assert f(np.ones(1)) == 5
