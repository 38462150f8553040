"""Float arguments are run-time values, unless the trace looks at them."""

import math

import numpy as np
import pytest

from llgrad import Tensor, dtypes, jit
from llgrad.frontend.graph.numbers import NumberTape
from llgrad.frontend.source import SourceWriter
from llgrad.ir.dtype import FLOAT32
from llgrad.ir.uop import const
from test.frontend.watching import counting_traces, floats, no_compiling

VALUES = [3.0, 5.0, 7.0, 0.1, 2.0, 0.5, -0.0, 0.0, 1e39, math.inf, math.nan]


def assert_same(body, x, values):
    f = jit(body)
    for k in values:
        found, expected = f(x, k).numpy(), body(x, k).numpy()
        assert found.dtype == expected.dtype
        np.testing.assert_array_equal(found, expected)
        np.testing.assert_array_equal(
            np.signbit(found[found == 0]), np.signbit(expected[found == 0])
        )


@pytest.mark.parametrize("dtype", [dtypes.float32, dtypes.float16, dtypes.int32])
def test_one_trace_serves_every_value(dtype):
    with counting_traces() as traces:
        assert_same(lambda t, k: (t * k).maximum(-k), floats(1, 3).cast(dtype), VALUES)
    assert len(traces) == 1


def test_arithmetic_is_in_double_precision():
    f = jit(lambda t, k: (t * ((1 - k) * 1e12), k / 3))
    with counting_traces() as traces:
        for k in (1 - 1e-12, 1 - 3e-12):
            scaled, third = f(floats(1), k=k)
            assert scaled.item() == np.float32((1 - k) * 1e12)
            assert type(third) is float and third == k / 3
    assert len(traces) == 1


def test_a_comparison_needs_a_trace_for_each_outcome():
    with counting_traces() as traces:
        assert_same(lambda t, k: t * k if k > 1 else t + k, floats(1, 3), [2.0, 0.5, 3.0, 0.25])
    assert len(traces) == 2


@pytest.mark.parametrize(
    "body",
    [
        lambda t, k: t**k,
        lambda t, k: t * math.sqrt(k),
        lambda t, k: t * np.exp(k) + np.float32(3) * k,
        lambda t, k: t[: int(k)] + round(k),
        lambda t, k: t + Tensor.full((3,), k) + Tensor(k) + Tensor([k, 1.0, k]),
        lambda t, k: t * len(f"{k}{k:.1f}") * isinstance(k, float) * k.is_integer(),
    ],
)
def test_whatever_looks_at_the_value_gets_it(body):
    assert_same(body, floats(-np.inf, 1.1, 3), [2.0, 0.5, 3.0, 2.0])


def test_pinned_values_stop_compiling():
    f, t = jit(lambda t, k: t * math.cos(k)), floats(1)
    for k in range(4):
        f(t, float(k))
    with no_compiling():
        for k in range(4, 9):
            assert f(t, float(k)).item() == np.float32(math.cos(k))


def test_pythons_errors_are_raised():
    f = jit(lambda t, k: t * (1 / k))
    assert f(floats(1), 2.0).item() == 0.5
    with pytest.raises(ZeroDivisionError):
        f(floats(1), 0.0)


def test_a_float_may_be_used_many_times():
    def body(t, k):
        for _ in range(300):
            t = t + k
        return t

    f = jit(body)
    assert [f(floats(0), k).item() for k in (1.0, 0.5)] == [300, 150]


def test_a_float_that_is_kept_is_a_float():
    kept = []
    f = jit(lambda t, k: kept.append(k * 2) or t * k)
    assert [f(floats(1), k).item() for k in (1.0, 2.0, 3.0)] == [1, 2, 3]
    assert kept == [2, 4, 6] and {type(k) for k in kept} == {float}


def test_equal_numbers_of_other_types_differ():
    f, t = jit(lambda t, k: t * k), Tensor([True])
    assert [f(t, k).dtype for k in (True, 1, 1.0)] == [dtypes.bool, dtypes.int64, dtypes.float32]


def test_a_node_can_be_compared_with_a_run_time_float():
    node = NumberTape(SourceWriter()).input("k", 1.5).as_node(FLOAT32)
    other = const(2, FLOAT32)
    assert (other < node).src == (node > other).src == (other, node)
    assert (other <= node).src == (node >= other).src == (other, node)
