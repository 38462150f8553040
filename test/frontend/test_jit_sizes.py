"""An int argument that keeps changing is a run-time size, and results are the plain run's."""

import numpy as np
import pytest

from llgrad import Tensor, dtypes, jit
from test.frontend.watching import counting_traces, no_compiling, only_replays

LENGTH = 40
POSITIONS = [3, 4, 5, 17, 39, 38, 2, 1, 0, 40, 41, -1, -2, -40, -41, 1000, 2**70, 6]


def table(device=None, **options):
    values = np.random.default_rng(0).standard_normal((LENGTH, 6)).astype(np.float32)
    return Tensor(values, device=device, **options)


def outcome(function, *arguments):
    try:
        return function(*arguments).numpy()
    except (IndexError, ValueError, OverflowError, ZeroDivisionError, RuntimeError) as error:
        return type(error)


def assert_same(body, positions, device=None):
    f = jit(body)
    for position in positions:
        x, y = table(device), table(device)
        found, expected = outcome(f, x, position), outcome(body, y, position)
        if isinstance(expected, type):
            assert found is expected, position
        else:
            assert (found.shape, found.dtype) == (expected.shape, expected.dtype), position
            np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5, err_msg=position)
            np.testing.assert_allclose(x.numpy(), y.numpy(), rtol=1e-4, atol=1e-5)


def written(x, n):
    x[n : n + 1] = 7
    x[:n] *= 2
    return x.sum(0)


def through_a_reshape(x, n):
    x.T[:, : n + 1].T.reshape(-1)[0] = 5
    return x.sum(0)


def masked(x, n):
    scores = x[: n + 2] @ x[n : n + 2].T
    allowed = Tensor.arange(n + 2, device=x.device)[:, None]
    return (allowed <= Tensor.arange(n, n + 2, device=x.device)).where(scores, 0).sum(0)


ONE_TRACE = {
    "index": lambda x, n: x[n] + 1,
    "prefix": lambda x, n: x[: n + 1].softmax(0).max(0),
    "suffix": lambda x, n: x[n:].mean(0),
    "window": lambda x, n: x[n // 2 : n // 2 + 3] * 2,
    "float operand": lambda x, n: x * n + n / 3,
    "int operand": lambda x, n: (x * 9).cast(dtypes.int32) % n + (n & 3),
    "gather": lambda x, n: x[Tensor.arange(2, device=x.device) + n],
    "shape": lambda x, n: x[:n].reshape(x[:n].shape[0] * 2, -1).sum(0) / x[:n].shape[0],
    "join": lambda x, n: (x[:n].cat(x[:1]) * x[: n + 1]).sum(0),
    "product": lambda x, n: x[:n].T @ x[:n],
    "write": written,
    "reshape and write": through_a_reshape,
    "mask": masked,
    "view": lambda x, n: x[n],
    "length": lambda x, n: x[:n] + 1,
}
OTHERS = {
    "step": lambda x, n: x[:n:2].sum(0) + x[n::3].sum(0),
    "step back": lambda x, n: x[n::-2].sum(0),
    "branch": lambda x, n: x[0] + 1 if x[:n].shape[0] == 5 else x[1] + 1,
    "loop": lambda x, n: sum([x[k] for k in range(n % 4)], x[0]) + 1,
    "fixed partner": lambda x, n: (x[:n] + x[:5]).sum(0),
    "squeeze": lambda x, n: x[:n].squeeze().sum(0),
    "pool": lambda x, n: x[:n].T.unfold(1, 3, 1).sum((1, 2)),
    "sort": lambda x, n: x[:n].sort(0)[0][:1] + 1,
    "read": lambda x, n: x[0] * Tensor.arange(9)[:n].sum().item(),
    "power": lambda x, n: (x * 2).cast(dtypes.int32) ** (n % 5 - 1),
    "scan": lambda x, n: x[:n].cumsum(0).sum(0),
}


@pytest.mark.parametrize("name", ONE_TRACE)
def test_one_trace_serves_every_position(name):
    f, x = jit(ONE_TRACE[name]), table()
    f(x, 3), f(x, 4)
    with only_replays(), no_compiling():
        for position in range(2, LENGTH - 2):
            f(x, position)


@pytest.mark.parametrize("name", [*ONE_TRACE, *OTHERS])
def test_results_and_errors_are_the_plain_ones(name):
    assert_same({**ONE_TRACE, **OTHERS}[name], POSITIONS)


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_cache_is_decoded_with_no_new_trace(on_gpu, request):
    device = request.getfixturevalue("gpu") if on_gpu else None

    def step(x, n):
        x[n] = x[n - 1].tanh()
        keys = x[None, : n + 1]
        return x[None, n : n + 1].scaled_dot_product_attention(keys, keys)

    with counting_traces() as traces:
        assert_same(step, [1, 2, 3, 20, 39], device)
    assert len(traces) == 2


def test_a_result_of_a_changing_length_on_a_gpu(gpu):
    assert_same(ONE_TRACE["length"], [3, 4, 5], gpu)


def test_a_bad_index_costs_no_later_trace():
    f, x = jit(lambda x, n: x[n] + 1), table()
    f(x, 0), f(x, 1)
    with pytest.raises(IndexError, match="index 40 is out of range"):
        f(x, 40)
    with only_replays():
        np.testing.assert_array_equal(f(x, 9).numpy(), x.numpy()[9] + 1)


def test_ints_come_back_as_ints():
    f = jit(lambda x, n: (x[n] + 1, n + 1))
    for position in range(5):
        following = f(table(), n=position)[1]
        assert type(following) is int and following == position + 1


@pytest.mark.parametrize("inside", [False, True])
def test_gradients(inside):
    def loss(x, n):
        value = (x[:n].square().sum(0) * x[n]).sum()
        if inside:
            value.backward()
        return value

    f = jit(loss)
    with counting_traces() as traces:
        for position in (2, 3, 30):
            found, expected = table(requires_grad=True), table(requires_grad=True)
            values = f(found, position), loss(expected, position)
            for value in () if inside else values:
                value.backward()
            np.testing.assert_allclose(found.grad.numpy(), expected.grad.numpy(), 1e-5, 1e-6)
    assert len(traces) == 2


def test_what_a_call_keeps_has_fixed_sizes():
    kept = []

    @jit
    def f(x, n):
        if n == 5:
            kept.extend([x[:n], x[:n] + 1, n])
        return x[:n].sum()

    x = table()
    for position in range(2, 8):
        assert f(x, position).item() == pytest.approx(x.numpy()[:position].sum(), abs=1e-5)
    np.testing.assert_array_equal(kept[0].numpy(), x.numpy()[:5])
    np.testing.assert_array_equal(kept[1].numpy(), x.numpy()[:5] + 1)
    assert len(kept) == 3 and type(kept[2]) is int
