"""Arguments and results of jitted functions."""

import functools
import inspect
import threading
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest

import llgrad
from llgrad import Tensor, jit
from llgrad.frontend.compile import compile_trace
from test.frontend.watching import counting_traces, floats, no_compiling, only_replays

Pair = namedtuple("Pair", "first second")


def test_six_results_are_all_read_afterwards():
    f = jit(lambda x: x * 2 + 1)
    f(floats(0, 0))
    with only_replays():
        results = [f(floats(k, -k)) for k in range(6)]
    assert [y.tolist() for y in results] == [[2 * k + 1, 1 - 2 * k] for k in range(6)]


def test_a_result_goes_back_in():
    f, s = jit(lambda x: x.flip(0) + 1), floats(1, 2, 3)
    for _ in range(5):
        s = f(s)
    assert s.tolist() == [8, 7, 6]


def test_a_replay_is_one_kernel_and_its_result_is_computed():
    f, x = jit(lambda x, y: x * y + 1), floats(1, 2)
    f(x, x)
    before = llgrad.stats().kernels_run
    y = f(x, x)
    assert llgrad.stats().kernels_run == before + 1
    assert y.tolist() == [2, 5]
    assert llgrad.stats().kernels_run == before + 1


def test_nested_containers_go_in_and_out():
    @jit
    def f(pair, *, table):
        total = pair.first + table["items"][0]
        return {"pair": Pair(total, [pair.second, None]), "same": total, "size": (len(total), "a")}

    for k in range(3):
        second = floats(5, 6)
        with counting_traces() as traces:
            result = f(Pair(floats(k, 1), second), table={"items": [floats(1, 2)]})
        assert len(traces) == (k == 0)
        assert result["pair"].first.tolist() == [k + 1, 3]
        assert result["pair"].first is result["same"]
        assert result["pair"].second[0] is second
        assert result["size"] == (2, "a")


def test_any_other_result_is_right_too():
    @dataclass
    class Box:
        value: Tensor

    f = jit(lambda x: Box(x + 1))
    assert [f(floats(k)).value.item() for k in range(3)] == [1, 2, 3]


def test_keywords_in_any_order():
    f = jit(lambda a, b: a - b)
    x, y = floats(5), floats(3)
    assert [f(a=x, b=y).item(), f(b=x, a=y).item(), f(x, b=y).item()] == [2, -2, 2]


def test_methods_and_wrapping():
    class Scaler:
        def __init__(self, weight):
            self.weight = floats(weight)

        @jit
        def apply(self, x, shift=0):
            """Scale it."""
            return x * self.weight + shift

    assert Scaler(2).apply(floats(3)).item() == 6
    with only_replays():
        assert Scaler(5).apply(floats(3)).item() == 15
    assert (Scaler.apply.__name__, Scaler.apply.__doc__) == ("apply", "Scale it.")
    assert list(inspect.signature(Scaler(1).apply).parameters) == ["x", "shift"]
    assert jit(functools.partial(Scaler(2).apply, shift=1))(floats(1)).item() == 3


def test_nested_jit_fuses():
    inner = jit(lambda x: x * 3)
    outer, x = jit(lambda x: inner(inner(x) + 1)), floats(1, 2)
    outer(x)
    before = llgrad.stats().kernels_run
    with only_replays():
        assert outer(x).tolist() == [12, 21]
    assert llgrad.stats().kernels_run == before + 1


def test_lazy_arguments_views_and_shapes():
    f, m = jit(lambda x, y: x * 10 + y), np.arange(4, dtype=np.float32).reshape(2, 2)
    t = Tensor(m)
    cases = [
        (t, t + 1, m, m + 1),
        (t, t, m, m),
        (t, t.clone(), m, m),
        (t.T, t, m.T, m),
        (t[0], t[1], m[0], m[1]),
        (Tensor.ones(2, 2), Tensor(3.0), np.ones((2, 2)), 3),
        (t.int(), t.int(), m, m),
    ]
    for x, y, a, b in cases * 2:
        result = f(x, y)
        assert result.dtype == x.dtype
        np.testing.assert_array_equal(result.numpy(), a * 10 + b)


def test_results_alias_as_they_do_without_jit():
    @jit
    def f(x):
        y = x + 1
        return x[1:], x.clone(), y, y[:1], Tensor.zeros(2), Tensor(4.0), x[:0] * 2

    for _ in range(3):
        x = floats(1, 2)
        view, copy, y, head, zeros, four, empty = f(x)
        assert (zeros.tolist(), four.item(), empty.shape) == ([0, 0], 4, (0,))
        for tensor in (view, head, zeros, four):
            tensor += 10
            tensor.realize()
        assert (x.tolist(), copy.tolist(), y.tolist()) == ([1, 12], [1, 2], [12, 3])


@pytest.mark.parametrize("read", [Tensor.item, Tensor.numpy, bool, float])
def test_a_value_can_be_read(read):
    def f(x):
        return read(x[:1] + 1), x * 2

    jitted = jit(f)
    for k in (-1, 2, 3):
        found, expected = jitted(floats(k, 5)), f(floats(k, 5))
        np.testing.assert_array_equal(found[0], expected[0])
        assert found[1].tolist() == expected[1].tolist()
    assert jitted.report().parts == 3
    if read in (Tensor.item, bool, float):
        assert jit(f, strict=True)(floats(1, 2))[0] == read(floats(2))
        return
    with pytest.raises(RuntimeError, match="can't be compiled as a whole"):
        jit(f, strict=True)(floats(1, 2))


def test_constants_can_be_read():
    f = jit(lambda x: x * Tensor([1, 2]).sum().item() + Tensor([10, 20]))
    f(floats(0, 0))
    with only_replays():
        assert f(floats(1, 2)).tolist() == [13, 26]


def test_ndarrays_and_tensors_mix():
    f = jit(lambda array, x: Tensor(array * 2) + x)
    for k in range(3):
        assert f(np.full(2, k, np.float32), floats(1, 2)).tolist() == [2 * k + 1, 2 * k + 2]


def test_bad_input_is_refused():
    with pytest.raises(TypeError, match="takes a function"):
        jit(3)


def test_realize_is_a_barrier():
    f, x = jit(lambda x: (x + 1).realize().flip(0) * 2), floats(1, 2)
    f(x)
    before = llgrad.stats().kernels_run
    assert f(x).tolist() == [6, 4]
    assert llgrad.stats().kernels_run == before + 2


def test_a_trace_may_be_longer_than_the_cap_on_pending_work():
    @jit
    def f(x):
        for _ in range(2100):
            x += 1

    x = floats(0)
    f(x)
    with only_replays():
        f(x)
    assert x.item() == 4200


@pytest.mark.parametrize(
    "body", [lambda t, i: t * i, lambda t, i: t[i] + 1, lambda t, i: t[i : i + 4].sum()]
)
def test_changing_integers_stop_compiling(body):
    f, values = jit(body), np.arange(64, dtype=np.float32)
    t = Tensor(values)
    for i in range(1, 5):
        f(t, i).numpy()
    with no_compiling():
        for i in range(5, 50):
            np.testing.assert_array_equal(f(t, i).numpy(), body(values, i))


def test_moving_slices_stop_tracing():
    f, data = jit(lambda batch: batch.sum()), Tensor(np.arange(40, dtype=np.float32))
    with counting_traces() as traces:
        assert [f(data[i : i + 2]).item() for i in range(30)] == [2 * i + 1 for i in range(30)]
    assert len(traces) == 3


def test_moving_slices_can_still_be_written():
    @jit
    def f(batch, write):
        if write:
            batch += 1
        return batch.sum()

    data = Tensor(np.zeros(12, np.float32))
    for write in (False, True):
        for i in range(0, 12, 2):
            assert f(data[i : i + 2], write).item() == 2 * write
    assert data.tolist() == [1] * 12


def test_eight_threads_call_one_function():
    count, start = floats(0), threading.Barrier(8)
    pure = jit(lambda x: (x * x).sum() + x)

    @jit
    def bump():
        count.assign(count + 1)
        return count.clone()

    def work(k):
        start.wait()
        x = floats(k, 1)
        assert all(pure(x).tolist() == [k * k + 1 + k, k * k + 2] for _ in range(50))
        return [bump().item() for _ in range(50)]

    with ThreadPoolExecutor(8) as pool:
        seen = [value for values in pool.map(work, range(8)) for value in values]
    assert sorted(seen) == list(range(1, 401))


def test_other_threads_see_nothing_of_a_trace(monkeypatch):
    state, seen = floats(1), []

    def compile_later(*arguments):
        with ThreadPoolExecutor(1) as pool:
            seen.append(pool.submit(lambda: (state * 2).item()).result())
        return compile_trace(*arguments)

    monkeypatch.setattr("llgrad.frontend.stretch.compile_trace", compile_later)
    jit(lambda: state.assign(state + 1))()
    assert (seen, state.item()) == ([2], 2)
