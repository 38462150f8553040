"""Several threads use llgrad at once. `make test-pythons` runs this without the GIL too."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

import llgrad
from llgrad import Tensor, jit
from llgrad.engine.evaluate import evaluate
from llgrad.engine.locks import graph_lock
from llgrad.ir.dtype import INT64
from llgrad.ir.uop import const
from llgrad.ops.movement import reshape

THREADS = 4


@pytest.fixture(autouse=True)
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def together(work):
    """The results of `work(number)` on threads that start at the same moment."""
    barrier = threading.Barrier(THREADS)

    def run(number):
        barrier.wait()
        return work(number)

    with ThreadPoolExecutor(THREADS) as threads:
        return list(threads.map(run, range(THREADS)))


def test_equal_nodes_are_one_object():
    first, *others = together(lambda _: [const(k << 40, INT64) for k in range(3000)])
    assert all(x is y for nodes in others for x, y in zip(first, nodes))


def test_a_node_stays_interned_while_others_drop_its_equal():
    def work(_):
        for _ in range(5000):
            node = const(123_456_789, INT64)
            assert const(123_456_789, INT64) is node
            del node

    together(work)


def test_no_thread_looks_through_a_node_that_another_is_computing():
    node = reshape((Tensor(np.arange(6)) * 2).uop, (2, 3))  # its input is free to be overwritten
    with ThreadPoolExecutor(1) as other, graph_lock:
        reshaped = other.submit(reshape, node, (3, 2))
        wait([reshaped], timeout=0.05)
        evaluate([node], llgrad.Device.default)
    assert reshaped.result().src == (node,)


def test_first_calls_on_arrays_with_changing_numbers_and_shapes():
    f = jit(lambda x, k: (x * k + 1).sum(0), strict=True)

    def work(number):
        for k in range(100):
            x = np.full((3, 5 + k % 2), number, np.float64)
            assert (f(x, float(k)) == 3 * (number * k + 1)).all()

    together(work)


def test_a_compiled_loop_with_draws():
    def walk(x, random):
        for i in range(1, len(x)):
            x[i] = x[i - 1] + random.random()
        return x

    def run(f, seed):
        random = np.random.default_rng(seed)
        return [f(np.zeros(300), random)[-1] for _ in range(30)]

    jitted = jit(walk, strict=True)
    assert together(lambda seed: run(jitted, seed)) == [run(walk, seed) for seed in range(THREADS)]


def test_results_that_are_passed_between_threads_keep_their_values():
    f, passed = jit(lambda x: x + 1, strict=True), [(0, Tensor.zeros(8).realize())]

    def work(_):
        for _ in range(500):
            count, x = passed[0]
            passed[0] = count + 1, f(x)
            assert x.tolist() == [count] * 8

    together(work)


@pytest.mark.parametrize("wrap", [jit, lambda f: f], ids=["jit", "eager"])
def test_readers_see_whole_updates(wrap):
    x = Tensor.zeros(2000).realize()

    @wrap
    def step():
        x.assign(x + 1).realize()

    def work(number):
        for _ in range(200):
            if number == 0:
                step()
            else:
                before = x.clone()
                values = (x * 2).numpy()
                assert values.min() == values.max()
                assert np.array_equal(before.numpy(), before.numpy())
                assert 2 * before.numpy().max() <= values[0]

    together(work)
    assert x.tolist() == [200] * 2000


def test_no_jitted_update_is_lost():
    total = Tensor.zeros(4).realize()
    add = jit(lambda: total.assign(total + 1), strict=True)
    together(lambda _: [add() for _ in range(200)])
    assert total.tolist() == [200 * THREADS] * 4


def test_pending_tensors_are_read_and_differentiated_by_all():
    weights = [Tensor(np.full(4, k, np.float32)) * 2 for k in range(40)]

    def work(number):
        for k, weight in enumerate(weights):
            x = Tensor(np.full(4, number, np.float32), requires_grad=True)
            (x * weight.detach()).sum().backward()
            assert x.grad.tolist() == weight.tolist() == [2 * k] * 4

    together(work)


def test_all_memory_is_given_back():
    before = llgrad.stats().bytes_in_use
    together(lambda _: [Tensor(np.ones(k + 1)).shape for k in range(1000)])
    assert llgrad.stats().bytes_in_use <= before
