"""Nothing outlives its tensors, even with the garbage collector off."""

import contextlib
import gc
import sys
import weakref

import numpy as np
import pytest

import llgrad
from llgrad import Device, Tensor, UOp, nn
from llgrad.engine import get_program
from llgrad.ir import uop


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def live_nodes():
    llgrad.clear_caches()
    return sum(issubclass(type(thing), UOp) for thing in gc.get_objects())


def small_cnn():
    convolution, norm, linear = nn.Conv2d(1, 2, 3), nn.BatchNorm(2), nn.Linear(8, 3)
    layers = [convolution, norm, Tensor.relu, Tensor.max_pool2d, lambda x: x.flatten(1), linear]
    optimizer = nn.optim.Adam(nn.state.get_parameters(layers))
    images, labels = Tensor.rand(16, 1, 6, 6).realize(), Tensor.randint(16, high=3).realize()

    def step():
        with Tensor.train():
            picked = Tensor.randint(4, high=16)
            optimizer.zero_grad()
            loss = images[picked].sequential(layers).cross_entropy(labels[picked])
            loss.backward()
            optimizer.step()
            return loss

    return step


def programs():
    for item in Tensor.schedule((Tensor.ones(4, 4) @ Tensor(np.eye(4, dtype="f"))).softmax()):
        get_program(item.ast, Device.default.renderer)


def backward():
    x = Tensor([1.0, 2.0], requires_grad=True)
    (x * x).sum().backward()
    x.grad.realize()


def jitted_steps():
    step = llgrad.jit(small_cnn())
    for _ in range(3):
        step().item()


JOBS = {
    "tensor": lambda: Tensor([2]),
    "lazy": lambda: Tensor([2]) * 3 + 1,
    "realized": lambda: (Tensor([2]) * 3 + 1).item(),
    "schedule": lambda: Tensor.schedule(Tensor([2]) + 1),
    "programs": programs,
    "random": lambda: Tensor.rand(3).realize(),
    "layers": lambda: (nn.Conv2d(1, 2, 3), nn.BatchNorm(2), nn.Linear(2, 2), nn.Embedding(2, 2)),
    "backward": backward,
    "cnn": lambda: small_cnn()().item(),
    "jitted cnn": jitted_steps,
}


@pytest.mark.parametrize("job", JOBS)
def test_live_nodes_return_to_their_start(job, no_collector):
    Device.default  # a backend's modules may hold constants
    before = live_nodes()
    JOBS[job]()
    assert live_nodes() == before


@pytest.mark.parametrize("steps", [30, pytest.param(2000, marks=pytest.mark.stress)])
@pytest.mark.parametrize("jitted", [False, True])
def test_memory_stays_flat(jitted, steps, no_collector):
    llgrad.clear_caches()  # or what earlier tests left there is evicted meanwhile
    step = llgrad.jit(small_cnn()) if jitted else small_cnn()

    def usage_after(count):
        for _ in range(count):
            step().item()
        held = llgrad.stats().bytes_in_use, len(uop._interned)
        garbage = gc.collect()  # also empties Python's free lists, which count as blocks
        return held, garbage, sys.getallocatedblocks()

    held_before, _, blocks_before = usage_after(10)
    held, garbage, blocks = usage_after(steps)
    assert (held, garbage) == (held_before, 0)
    assert blocks - blocks_before < 500


def test_a_finalizer_in_a_cycle_may_keep_a_tensor(no_collector):
    class Owner:
        def __del__(self):
            kept.append(self.tensor)

    before, kept = llgrad.stats().bytes_in_use, []
    owner = Owner()
    owner.tensor, owner.cycle = Tensor([1, 2]), owner
    del owner
    gc.collect()
    others = [Tensor([7, 7]) for _ in range(100)]
    assert kept[0].tolist() == [1, 2]
    others += others, kept.pop()
    del others
    gc.collect()
    assert llgrad.stats().bytes_in_use == before


def test_a_bad_index_in_a_replay_keeps_no_argument(no_collector):
    f, x = llgrad.jit(lambda x, at: x[at] + 1), np.ones(4)
    f(x, np.array([1]))
    before = sys.getrefcount(x)
    with contextlib.suppress(IndexError):
        f(x, np.array([9]))
    assert sys.getrefcount(x) == before


@pytest.mark.parametrize("make", [Tensor.zeros, Tensor.arange, lambda n: Tensor.arange(n) * 2.0])
def test_a_cached_schedule_keeps_no_value_that_needs_no_input(make):
    for _ in range(2):  # a miss of the cache, and a hit
        memory = weakref.ref((tensor := make(4321).realize()).uop.buffer)
        tensor[0] = 1
        tensor.realize()
        del tensor
        assert memory() is None
