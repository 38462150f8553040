"""Past the limits in docs/limits.md there is a clear error, and within them costs scale."""

import cProfile
import pstats
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import llgrad
from llgrad import Tensor, jit, nn
from llgrad.engine import disk_cache

IMPOSSIBLE = {
    "result": lambda: Tensor.zeros(2**45).realize(),
    "temporary": lambda: Tensor.arange(2**44).cumsum(0)[-1].item(),
    "product": lambda: (Tensor.ones(2**25, 2) @ Tensor.ones(2, 2**25)).realize(),
    "jitted": lambda: jit(lambda x: x.expand(2**45) + 1)(Tensor([1.0])),
}
OVERFLOWING = {
    "creation": lambda: Tensor.zeros(2**40, 2**40),
    "random": lambda: Tensor.rand(2**40, 2**40),
    "empty": lambda: Tensor.zeros(0, 2**70),
    "broadcast": lambda: Tensor.ones(2**40, 1) + Tensor.ones(2**40),
    "repeat": lambda: Tensor([1, 2]).repeat(2**62),
    "pad": lambda: Tensor([1, 2]).pad((2**63, 0)),
    "concatenation": lambda: Tensor.cat(*[Tensor.ones(2**60)] * 16),
    "windows": lambda: Tensor.ones(2**50).unfold(0, 2**20, 1),
    "product": lambda: Tensor.ones(2**30, 2**30) @ Tensor.ones(2**30, 2**30),
}


@pytest.mark.parametrize("name", IMPOSSIBLE)
def test_an_impossible_allocation_raises_and_loses_nothing(name):
    kept = Tensor([1, 2]) + 1
    with pytest.raises(MemoryError, match="bytes"):
        IMPOSSIBLE[name]()
    assert kept.tolist() == [2, 3]


@pytest.mark.parametrize("name", OVERFLOWING)
def test_a_size_that_overflows_is_refused_by_the_call(name):
    with pytest.raises(ValueError, match="too many elements"):
        OVERFLOWING[name]()


def test_rank():
    assert (Tensor.ones(*[1] * 62, 2, 2) + 1).sum(-1).numpy().ndim == 63
    with pytest.raises(ValueError, match="at most 64 axes, not 65"):
        Tensor.ones(*[1] * 65)


def test_more_operands_than_a_kernel_takes():
    tensors = [Tensor([float(i)]) for i in range(300)]
    assert sum(tensors).item() == jit(lambda *all: sum(all))(*tensors).item() == 44850
    scaled = jit(lambda x, *factors: sum(x * factor for factor in factors))
    assert scaled(tensors[1], *map(float, range(300))).item() == 44850


# Each takes a function that makes an array or a tensor, and a number of steps.


def shuffles(make, steps):
    x = make(np.arange(60))
    for _ in range(steps):
        x = x.reshape(6, 10).T.reshape(-1)
    return x


def lookups(make, steps):
    x = table = make(np.roll(np.arange(60), 7))
    for _ in range(steps):
        x = table[x]
    return x


def arithmetic(make, steps):
    x = make(np.arange(60))
    for step in range(steps):
        x = (x * 3 + step) ^ (x >> 2)
    return x


def stencil(make, steps):
    x = make(np.arange(2000))
    for _ in range(steps):
        x = x[1:] - x[:-1] * 3
    return x


def row_sums(make, steps):
    x = make(np.arange(60).reshape(6, 10))
    for step in range(steps):
        x = x + x.sum(step % 2, keepdims=True)
    return x


def writes(make, steps):
    x = make(np.arange(2000))
    for step in range(steps):
        x[step + 1] = x[step] * 3
    return x


CHAINS = [shuffles, lookups, arithmetic, stencil, row_sums, writes]


@pytest.mark.parametrize("chain", CHAINS)
def test_chains(chain):
    assert_array_equal(chain(Tensor, 25).numpy(), chain(np.array, 25))


@pytest.fixture
def cost(monkeypatch):
    """Python's calls and peak bytes for a job, from cold caches. Unlike times, these repeat."""
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 0)

    def measure(job, *arguments):
        llgrad.clear_caches()
        profile = cProfile.Profile()
        tracemalloc.start()
        try:
            profile.runcall(job, *arguments)
            return np.array([pstats.Stats(profile).total_calls, tracemalloc.get_traced_memory()[1]])
        finally:
            tracemalloc.stop()

    return measure


def assert_linear(cost, job, size):
    job(2)  # imports
    assert (cost(job, 10 * size) <= 14 * cost(job, size)).all()


@pytest.mark.stress
@pytest.mark.parametrize("jitted", [False, True])
@pytest.mark.parametrize("chain", CHAINS)
def test_cost_is_linear_in_depth(cost, chain, jitted):
    def job(steps):
        run = lambda x: chain(lambda _: x + 0, steps)
        start = Tensor(chain(np.array, 0))
        assert_array_equal((jit(run) if jitted else run)(start).numpy(), chain(np.array, steps))

    assert_linear(cost, job, 40)


@pytest.mark.stress
@pytest.mark.parametrize("jitted", [False, True])
def test_cost_is_linear_in_parameters(cost, jitted):
    def job(count):
        layers = [nn.Linear(8, 8) for _ in range(count)]
        optimizer = nn.optim.Adam(nn.state.get_parameters(layers))

        def step(x):
            with Tensor.train():
                optimizer.zero_grad()
                for layer in layers:
                    x = x + layer(x).tanh()
                loss = x.square().mean().backward()
                optimizer.step()
                return loss

        assert np.isfinite((jit(step) if jitted else step)(Tensor.ones(4, 8)).item())

    assert_linear(cost, job, 5)


@pytest.mark.stress
def test_more_data_takes_no_more_python_and_proportionate_memory(cost):
    peaks = {}

    def job(rows):
        pool, x = llgrad.Device.default.pool, Tensor.rand(rows, 64)
        y = (x @ x[:64].T).softmax().cumsum(0).sum(1).sort()[0]
        assert y[-1].item() == pytest.approx(rows, rel=1e-3)
        peaks[rows] = pool.in_use + pool.kept

    job(64)
    assert cost(job, 400_000)[0] <= 2 * cost(job, 40_000)[0]
    assert peaks[400_000] <= 12 * peaks[40_000]
