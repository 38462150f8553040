"""Random numbers: the generator, the distributions, and the counter."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import llgrad
from llgrad import Tensor, dtypes, nn

COUNT = 20_000


@pytest.fixture(autouse=True)
def seeded():
    Tensor.manual_seed(1)


def test_the_generator_is_threefry():
    # The published answer of Threefry-2x32, with 20 rounds, for a zero key and counter.
    Tensor.manual_seed(0)
    assert Tensor.rand(dtype=dtypes.float64).item() * 2**53 == 0x6B200159_99BA4EFE >> 11


def test_lazy_draws_can_be_realized_in_any_order():
    eager = [Tensor.rand(5).tolist() for _ in range(3)]
    Tensor.manual_seed(1)
    lazy = [Tensor.rand(5) for _ in range(3)]
    Tensor.manual_seed(2)
    assert [draw.tolist() for draw in reversed(lazy)] == eager[::-1]
    assert len({*np.ravel(eager), *Tensor.rand(5).tolist()}) == 20


def test_a_jitted_draw_continues_the_sequence():
    expected = [Tensor.rand(5).tolist() for _ in range(5)]
    draw = llgrad.jit(lambda: Tensor.rand(5))
    for _ in range(2):
        Tensor.manual_seed(1)
        assert [*[draw().tolist() for _ in range(4)], Tensor.rand(5).tolist()] == expected


def test_clearing_the_caches_keeps_the_sequence():
    expected = [Tensor.rand(5).tolist() for _ in range(4)]
    Tensor.manual_seed(1)
    Tensor.rand(5), Tensor.rand(5)
    llgrad.clear_caches()
    assert Tensor.rand(5).tolist() == expected[2]
    state = nn.state.random_state()
    llgrad.clear_caches()
    assert (Tensor.rand(5).tolist(), state.tolist()) == (expected[3], [1, 4])


def test_the_counter_and_the_seed_compile_nothing():
    for seed in range(6):
        if seed == 1:
            compiled = llgrad.stats().kernels_compiled
        Tensor.manual_seed(seed)
        for _ in range(3):
            Tensor.rand(5).realize()
    assert llgrad.stats().kernels_compiled == compiled


def test_threads_never_share_a_draw():
    with ThreadPoolExecutor(8) as pool:
        draws = list(pool.map(lambda _: Tensor.rand(5).tolist(), range(64)))
    Tensor.manual_seed(1)
    assert sorted(draws) == sorted(Tensor.rand(5).tolist() for _ in range(64))


def assert_distributed(tensor, cdf):
    """Kolmogorov and Smirnov's test, at a level of about 0.001."""
    sample = np.sort(tensor.numpy().astype(float).ravel())
    assert np.abs(cdf(sample) - (np.arange(COUNT) + 0.5) / COUNT).max() < 2 / COUNT**0.5


def normal(mean, std):
    return np.vectorize(lambda x: (1 + math.erf((x - mean) / std / 2**0.5)) / 2)


def uniform(low, high):
    return lambda x: (x - low) / (high - low)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_rand_stays_below_one(dtype):
    draw = Tensor.rand(COUNT, dtype=dtype)
    assert draw.dtype.name == dtype
    assert 0 <= draw.numpy().min() and draw.numpy().max() < 1
    assert_distributed(draw, uniform(0, 1))


@pytest.mark.parametrize(
    ("draw", "cdf"),
    [
        (lambda: Tensor.randn(COUNT, dtype=dtypes.float64), normal(0, 1)),
        (lambda: Tensor.normal((100, 200), mean=3, std=2), normal(3, 2)),
        (lambda: Tensor.uniform(100, 200, low=-3, high=5), uniform(-3, 5)),
        (lambda: Tensor.glorot_uniform(100, 200), uniform(-(0.02**0.5), 0.02**0.5)),
        (lambda: Tensor.kaiming_uniform(100, 200), uniform(-(0.03**0.5), 0.03**0.5)),
        (lambda: Tensor.kaiming_normal(100, 200), normal(0, 0.1)),
        (
            lambda: Tensor.randint(COUNT, low=-(2**62), high=2**62 + 2**61),
            uniform(-(2**62), 1.5 * 2**62),
        ),
    ],
)
def test_distributions(draw, cdf):
    assert_distributed(draw(), cdf)


def test_randint_covers_its_range_evenly():
    draw = Tensor.randint(COUNT, low=-2, high=3)
    assert draw.dtype == dtypes.int64
    np.testing.assert_allclose(np.bincount(draw.numpy() + 2), [COUNT / 5] * 5, rtol=0.06)


def test_randperm():
    first, second = Tensor.randperm(100).tolist(), Tensor.randperm(100).tolist()
    assert sorted(first) == sorted(second) == list(range(100)) != first != second


def test_multinomial():
    weights = np.array([0, 1, 0, 3, 4, 0], np.float32)
    repeated = Tensor(weights).multinomial(COUNT, replacement=True).numpy()
    distinct = Tensor(np.tile(weights, (COUNT, 1))).multinomial(3).numpy()
    assert (np.sort(distinct) == [1, 3, 4]).all()
    for draws in (repeated, distinct[:, 0]):
        np.testing.assert_allclose(np.bincount(draws, minlength=6), weights / 8 * COUNT, rtol=0.07)


@pytest.mark.parametrize("weights", [[0.0, 0.0], [2.0, -1.0], [1.0, np.nan], [1.0, np.inf]])
def test_multinomial_refuses_bad_weights(weights):
    with pytest.raises(IndexError, match="weights"):
        Tensor(weights).multinomial().numpy()


def test_dropout():
    x = Tensor.ones(COUNT, requires_grad=True)
    assert x.dropout().numpy().all()
    with Tensor.train():
        result = x.dropout(0.75)
        assert not x.dropout(1).numpy().any()
    result.sum().backward()
    assert set(result.tolist()) == {0, 4} and result.numpy().mean() == pytest.approx(1, abs=0.05)
    assert x.grad.tolist() == result.tolist()


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: Tensor.rand(2, dtype=dtypes.int32), TypeError),
        (lambda: Tensor.rand(-2), ValueError),
        (lambda: Tensor.randint(2, low=3, high=3), ValueError),
        (lambda: Tensor.randint(2, high=300, dtype=dtypes.uint8), ValueError),
        (lambda: Tensor.normal(2, std=-1), ValueError),
        (lambda: Tensor.ones(2).multinomial(3), ValueError),
        (lambda: Tensor.ones(2).dropout(1.5), ValueError),
        (lambda: Tensor.manual_seed(0.5), TypeError),
    ],
)
def test_a_refused_call_draws_nothing(call, error):
    with pytest.raises(error):
        call()
    assert nn.state.random_state().tolist() == [1, 0]
