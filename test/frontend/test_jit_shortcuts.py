"""From its third call in a row, a small function reuses the results that were dropped."""

import sys
import weakref
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

import numpy as np
import pytest

import llgrad
from llgrad import Tensor, jit
from llgrad.engine.realize import peek
from test.frontend.watching import floats


def warm(function, *arguments):
    jitted = jit(function, device="CPU")  # tensors stay on their own
    for _ in range(4):
        jitted(*arguments)
    assert jitted._dispatcher._shortcut is not None
    return jitted


def python_calls(function, *arguments):
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        function(*arguments)
    finally:
        sys.setprofile(None)
    return calls


@pytest.mark.parametrize("make", [partial(Tensor, device="CPU"), np.asarray])
def test_a_call_runs_almost_no_python(make):
    x = make(np.ones(4, np.float32))
    f = warm(lambda x: (x + 1, {"sum": x.sum()}), x)
    assert len(python_calls(f, x)) <= 3


HOLDERS = {
    "tensor": (lambda y: y, Tensor.tolist),
    "view": (lambda y: y[:], Tensor.tolist),
    "pending": (lambda y: y * 1, Tensor.tolist),
    "copy": (lambda y: y.clone().realize(), Tensor.tolist),
    "reshaped": (lambda y: y.reshape(1, 2).clone().realize(), lambda y: y.tolist()[0]),
    "leaf": (lambda y: y.requires_grad_().realize(), Tensor.tolist),
    "array": (np.asarray, np.ndarray.tolist),
    "buffer": (lambda y: y.uop.buffer, lambda buffer: buffer.numpy().tolist()),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_no_later_call_changes_a_result_that_is_held(holder):
    hold, read = HOLDERS[holder]
    f = warm(lambda x: (x + 1, x * 2), floats(0, 0))
    held = [hold(f(floats(k, 1))[k % 2]) for k in range(6)]
    assert [read(x) for x in held] == [[2 * k, 2] if k % 2 else [k + 1, 2] for k in range(6)]


def test_a_weak_reference_never_sees_another_value():
    f = warm(lambda x: x + 1, floats(0))
    y = f(floats(1))
    tensor, node = weakref.ref(y), weakref.ref(y.uop)
    del y
    assert tensor() is None
    assert f(floats(5)).uop is not node()


def test_what_is_done_to_a_result_stays_with_it():
    f = warm(lambda x: x + 1, x := floats(1))
    y = f(x)
    y += 10
    y.name, y.requires_grad = "first", True
    y.sum().backward()
    del y
    y = f(x)
    assert (y.item(), y.requires_grad, y.grad, vars(y)) == (2, False, None, {})


def test_results_go_back_in_and_temporaries_are_private():
    f = warm(lambda x: (x + 1).realize().flip(0) * 2, floats(0, 0))
    x, expected = floats(1, 2), np.array([1, 2])
    for _ in range(6):
        x, expected = f(x), (expected + 1)[::-1] * 2
    assert x.tolist() == expected.tolist()


def test_dropped_results_are_not_in_use():
    x = floats(1, 2, 3)
    f = warm(lambda x: x + 1, x)
    before = llgrad.stats()
    y = f(x)
    assert llgrad.stats().bytes_in_use == before.bytes_in_use + 12
    del y
    after = llgrad.stats()
    assert (after.bytes_in_use, after.kernels_run) == (before.bytes_in_use, before.kernels_run + 1)
    assert "1 trace, 4 replays" in f.report()


def test_numbers_pending_inputs_and_profiles():
    x = floats(1, 2, 3)
    f = jit(lambda x, k, n: (x[:n].sum() * k, k + 1))
    for k, n in [(0.5, 2), (1.5, 3), (2.5, 2), (3.5, 3), (4.5, 2), (5.5, 3)]:
        total, next_k = f(x, k, n)
        assert (total.item(), next_k) == (k * n * (n + 1) / 2, k + 1)
    assert f(x + 1, 2.0, 2)[0].item() == 10
    f = warm(lambda x: x * 7, x)
    with llgrad.profile() as profile:
        f(x)
    assert "map_3" in str(profile)


def test_a_bad_index_still_raises():
    x = floats(1, 2)
    f = warm(lambda x, at: x[at], x, Tensor([1]))
    with pytest.raises(IndexError):
        f(x, Tensor([2]))
    assert f(x, Tensor([0])).item() == 1


def test_threads_share_no_result_and_see_no_store_half_done():
    state = Tensor(np.zeros(40_000, np.float32))
    read = warm(lambda x: state + x, floats(0))

    @jit
    def bump():
        state.assign(state + 1)

    def work(k):
        x = floats(10_000 * k)
        for _ in range(300):
            if k == 0:
                bump()
            else:
                values = read(x).numpy()
                assert values.min() == values.max() and values[0] // 10_000 == k

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert state.numpy().tolist() == [300] * 40_000


@pytest.mark.parametrize("way", ["replay", "whole", "view"])
def test_a_reader_waits_for_a_store_in_place(monkeypatch, way):
    state = floats(0, 0)
    bump = jit(lambda: state.assign(state + 1))
    bump(), bump()
    read = {"replay": warm(lambda: state * 1), "whole": lambda: state, "view": lambda: state[1:]}
    executable, readers = bump._dispatcher._latest.last.executable, []
    store = executable.runner

    def read_meanwhile(*frame):
        readers.append(pool.submit(lambda: read[way]().numpy()[0]))
        wait(readers, 0.1)
        return store(*frame)

    monkeypatch.setattr(executable, "runner", read_meanwhile)
    with ThreadPoolExecutor(1) as pool:
        bump()
    assert [reader.result() for reader in readers] == [3]


def test_a_view_of_memory_outlasts_a_store():
    state = Tensor([1.0], device="CPU")
    view = peek(state.uop)
    jit(lambda: state.assign(state + 1))()
    assert (view.tolist(), state.tolist()) == ([1], [2])


def test_large_results_take_the_short_way_too_and_are_not_kept():
    x, at = Tensor(np.arange(100_000, dtype=np.float32)), Tensor([1])
    f = warm(lambda x, at: (x[at], (x + 1).contiguous().flip(0) * 2, x.reshape(10, -1) * 3), x, at)
    pool = llgrad.Device[x.device].pool
    before, (picked, flipped, rows) = pool.in_use, f(x, at)
    assert f(x * 0, at)[1].numpy()[0] == 2
    assert (picked.item(), flipped.numpy()[0], rows.numpy()[1, 0]) == (1, 200_000, 30_000)
    del picked, flipped, rows
    assert pool.in_use == before
    with pytest.raises(IndexError):
        f(x, Tensor([100_000]))


def test_large_ndarrays_own_blocks_of_the_pool():
    def f(x, at, scale):
        return x * scale, x.T + 1, x[at, 0].sum()

    x, at = np.arange(60_000.0).reshape(200, 300), np.array([1, 2])
    jitted, pool = warm(f, x, at, 2.0), llgrad.Device["CPU"].pool
    before, first, second = pool.in_use, jitted(x, at, 2.0), jitted(-x, at, 2.0)
    assert "run" not in python_calls(jitted, x, at, 2.0)
    for found, expected in zip(first + second, f(x, at, 2.0) + f(-x, at, 2.0)):
        np.testing.assert_array_equal(found, expected, strict=True)
        assert type(found) is type(expected) and found.strides == expected.strides
        assert found.base is None
    del first, second
    assert pool.in_use == before
    with pytest.raises(IndexError):
        jitted(x, at + 200, 2.0)
