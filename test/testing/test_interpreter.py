"""The interpreter gives NumPy's values, and allows only what rounding can do."""

import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_array_equal

from llgrad import Tensor, stats
from llgrad.testing import interpret, sample_array
from llgrad.testing.interpreter import Interpreter

X = sample_array([4, 6], "float32")
INDEX = np.array([3, 0, 3])


def scattered(x):
    x = x * 1
    x[INDEX] = x[:3] + 1
    return x


CASES = {
    "views": (lambda t: t.T[::-2, 1:].reshape(-1), lambda x: x.T[::-2, 1:].reshape(-1)),
    "pad": (lambda t: t.pad([(1, 0), (0, 2)]), lambda x: np.pad(x, [(1, 0), (0, 2)])),
    "windows": (lambda t: t.unfold(1, 2, 2), lambda x: x.reshape(4, 3, 2)),
    "concat": (lambda t: t.cat(-t), lambda x: np.concatenate([x, -x])),
    "product": (lambda t: t @ t.T, lambda x: x @ x.T),
    "scan": (lambda t: t.cumsum(1), lambda x: x.cumsum(1)),
    "sort": (lambda t: t.argsort(0), lambda x: x.argsort(0, "stable")),
    "argmax": (lambda t: t.argmax(1), lambda x: x.argmax(1)),
    "gather": (lambda t: t[:, Tensor(INDEX)], lambda x: x[:, INDEX]),
    "scatter": (scattered, scattered),
    "saturation": (lambda t: (t * 99).cast("int8"), lambda x: (x * 99).clip(-128, 127).astype("b")),
}


@pytest.mark.parametrize("name", CASES)
def test_values_are_numpys_and_exact(name):
    f, reference = CASES[name]
    before, result = stats().kernels_run, f(Tensor(X))
    assert_array_equal(interpret(result), reference(X), strict=True)
    assert Interpreter().estimate(result.uop).slack is None
    assert stats().kernels_run == before


def admits(tensor, values):
    return Interpreter().estimate(tensor.uop).admits(np.array(values, tensor.dtype)).tolist()


def test_exact_values_are_compared_by_their_bits():
    x = Tensor([1.0, 0.0, nan, inf]) * 1
    assert admits(x, [1, 0, nan, inf]) == [True] * 4
    assert admits(x, [1 + 2**-23, -0.0, inf, nan]) == [False] * 4


def test_complex_slack_holds_for_each_part():
    z = Tensor(np.array([1 + 2j, 0.1 + 0.3j], np.complex64))
    assert admits(z * z, [-3 + 4j, -0.08 + 0.06j]) == [True, True]
    assert admits(z * z, [-3 + 4.000001j, -0.0801 + 0.06j]) == [False, False]


def test_slack_follows_cancellation():
    small = Tensor([1e-3] * 2).exp() - 1
    assert admits(small, [np.expm1(1e-3) + 2e-7, np.expm1(1e-3) + 2e-5]) == [True, False]


def test_a_comparison_is_free_only_near_a_tie():
    assert admits(Tensor([0.0, 0.1]).exp() > 1, [True, False]) == [True, False]


def test_a_bad_index_raises():
    with pytest.raises(IndexError):
        interpret(Tensor(X)[Tensor(INDEX) * Tensor(INDEX)])
