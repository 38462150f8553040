"""Inputs that array compilers are known to get wrong, from memory and as constants.

Those that need a process of their own are in test/test_processes.py.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

from llgrad import Tensor, dtypes, jit

COPIES = 19  # enough for whole vectors and a tail

ELEMENTWISE = {
    "maximum keeps NaN": ("float32", [[nan, 3], [3, nan]], Tensor.maximum, [nan, nan]),
    "zero times anything": ("float32", [[8, -inf, 6, nan]], lambda v: v * 0, [0, nan, 0, nan]),
    "log of exp": ("float32", [[120, -120]], lambda x: x.exp().log(), [inf, -inf]),
    "zero": ("float32", [[1, 2]], lambda x: 1 / (x * 0.0), [inf, inf]),
    "negative zero": ("float32", [[1, 2]], lambda x: 1 / (x * -0.0), [-inf, -inf]),
    "last bit": ("float32", [[1, 2]], lambda x: x * (1 + 2**-23), [1 + 2**-23, 2 + 2**-22]),
    "negative bases": ("float32", [[-3, -3, -3, 0], [3, 4, 1.5, 0]], pow, [-27, 81, nan, 1]),
    "to half": ("float64", [[1 + 2**-11 + 2**-40, 0]], Tensor.half, [1 + 2**-10, 0]),
    "through half": ("float32", [[2049, 1]], lambda x: x.half().float(), [2048, 1]),
    "quotient": ("int32", [[-11, 11], [3, -3]], lambda a, b: a // b, [-4, -4]),
    "remainder": ("int32", [[-11, 11], [3, -3]], lambda a, b: a % b, [1, -1]),
    "division traps": ("int64", [[-(2**63), 19], [-1, 0]], lambda a, b: a // b, [-(2**63), 0]),
}


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_from_memory(name):
    dtype, operands, function, expected = ELEMENTWISE[name]
    result = function(*[Tensor(values * COPIES, dtype=dtype) for values in operands])
    assert_array_equal(result.numpy(), expected * COPIES)


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_as_constants(name):
    dtype, operands, function, expected = ELEMENTWISE[name]
    results = [function(*[Tensor(v, dtype=dtype) for v in values]) for values in zip(*operands)]
    assert_array_equal(Tensor.stack(results).numpy(), expected)


@pytest.mark.parametrize("position", [0, 20, 36])
def test_reductions_keep_nan(position):
    values = np.arange(37, dtype=np.float32)
    values[position] = nan
    x = Tensor(values)
    assert np.isnan(x.max().item()) and np.isnan(x.min().item())
    assert x.argmax().item() == x.argmin().item() == position


def test_indexing_ignores_what_it_skips():
    assert Tensor([8, -inf, 6, nan])[[2, 0]].tolist() == [6, 8]


def test_division_is_exact():
    for n in (Tensor.arange(1, 400), Tensor(np.arange(1, 400))):
        assert ((4 * n) // n).tolist() == [4] * 399
        assert (n.float() / n.float()).tolist() == [1] * 399


def test_long_sums_do_not_stall():
    ones = Tensor.ones(2**24 + 4096)
    assert ones.sum().item() == 16781312
    assert ones.realize().sum().item() == 16781312


def test_large_angles():
    expected = [-0.6173264, -0.8721836]
    assert_allclose(Tensor([2.0**30, 2.0**100] * COPIES).sin().numpy(), expected * COPIES, 1e-6)
    assert_allclose(Tensor(2.0**100).sin().item(), expected[1], 1e-6)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (Tensor.sigmoid, [0, 0.25, 0]),
        (Tensor.tanh, [0, 1, 0]),
        (Tensor.softplus, [0, 0.5, 1]),
        (Tensor.gelu, [0, 0.5, 1]),
        (lambda x: x.gelu("tanh"), [0, 0.5, 1]),
        (Tensor.elu, [0, 1, 1]),
    ],
)
def test_saturated_gradients(function, expected):
    x = Tensor([-250.0, 0, 250] * COPIES, requires_grad=True)
    function(x).sum().backward()
    assert_allclose(x.grad.numpy(), expected * COPIES, atol=1e-7)


def test_bounds_respect_wraparound():
    assert (Tensor.arange(120, 140).cast(dtypes.int8) < 0).sum().item() == 12
    assert Tensor([9, 0, 200], dtype=dtypes.uint8).min().item() == 0
    wrapped = Tensor.arange(126, 130).cast(dtypes.int8)
    assert Tensor.arange(200)[wrapped].tolist() == [126, 127, 72, 73]


def test_empty_operands():
    assert (Tensor.ones(3, 0) @ Tensor.ones(0, 2)).tolist() == [[0, 0]] * 3
    assert Tensor.ones(2, 0).sum(1).tolist() == [0, 0]
    assert Tensor(np.ones((2, 0))).prod(1).tolist() == [1, 1]


def test_padding_stays_where_it_is():
    for zeros in (Tensor([0.0, 0.0]), Tensor.zeros(2)):
        assert zeros.exp().pad((1, 1)).tolist() == [0, 1, 1, 0]
        assert zeros.pad((1, 1)).exp().tolist() == [1, 1, 1, 1]


def test_strides_are_honoured():
    m = np.arange(19 * 37, dtype=np.float32).reshape(19, 37)
    assert not (Tensor(m) - Tensor(np.asfortranarray(m))).numpy().any()
    assert_array_equal((Tensor(m)[:, ::-2] + 0).numpy(), m[:, ::-2])


def test_overlapping_updates():
    array = np.arange(37 * 37, dtype=np.float32).reshape(37, 37)
    m, v = Tensor(array), Tensor(array[0])
    m -= m.T
    v[2:] = v[:-2]
    assert_array_equal(m.numpy(), array - array.T)
    assert v.tolist() == [0, 1, *range(35)]


def test_equal_tensors_share_no_storage():
    p, other = Tensor.full(3, 6.0).realize(), Tensor.full(3, 6.0).realize()
    b = p * 2
    p[1] = -4
    assert (p.tolist(), other.tolist(), b.tolist()) == ([6, -4, 6], [6] * 3, [12] * 3)


def test_a_replay_overwrites_no_earlier_result():
    flip, states = jit(lambda s: s.flip(0) + 1), [Tensor(np.arange(37))]
    for _ in range(6):
        states.append(flip(states[-1]))
    for step, state in enumerate(states):
        assert_array_equal(state.numpy(), np.arange(37)[:: (-1) ** step] + step)


def test_scalars_are_not_frozen():
    scale, t = jit(lambda t, k: t * k), Tensor([1.0, 2.0])
    for k in (3, 5, 7, 3.0, 5.5, 7.5):
        assert scale(t, k).tolist() == [k, 2 * k]
    by_sum = jit(lambda t: t * t.sum().item())
    assert [by_sum(t * k).tolist() for k in (1, 2)] == [[3, 6], [12, 24]]


def test_threads_call_one_jitted_function():
    square = jit(lambda x: (x * x).sum())
    with ThreadPoolExecutor(8) as threads:
        found = threads.map(lambda k: square(Tensor(np.full(37, k))).item(), range(64))
    assert list(found) == [37 * k * k for k in range(64)]


def test_deep_graphs():
    x = total = Tensor([1.0, 2.0], requires_grad=True)
    for _ in range(20_000):
        total = total + x
    assert "float32[2]" in repr(total)
    assert total.tolist() == [20_001, 40_002]
    total.sum().backward()
    assert x.grad.tolist() == [20_001, 20_001]
    del total


@pytest.mark.stress
def test_offsets_past_32_bits():
    x = Tensor.zeros(2**31 + 64, dtype=dtypes.uint8).realize()
    x[2**31 + 5] = 7
    assert (x[2**31 + 5] + 1).item() == 8
    assert x[Tensor([2**31 + 5, 5])].tolist() == [7, 0]
    assert x.argmax().item() == 2**31 + 5
