"""Random numbers in a compiled loop: the same stream, and the same state afterwards."""

import random

import numpy as np
import pytest

from llgrad import jit
from test.frontend.both_ways import assert_same


def walk(generator, legacy):
    x, total = 0.0, 0
    for _ in range(25):
        x += generator.normal(1, 2) + generator.uniform(-1, 3) + generator.random()
        x += generator.standard_normal(3).sum() + generator.exponential(2.0)
        total += generator.poisson(30) + generator.choice([1, 5]) + generator.choice(9)
        total += generator.randint(7) if legacy else generator.integers(-3, 2**40)
    return x, total


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState])
def test_draws_give_numpys_stream(make):
    ours, theirs, jitted = make(5), make(5), jit(walk, strict=True)
    for _ in range(3):
        is_legacy = make is np.random.RandomState
        found, expected = jitted(ours, is_legacy), walk(theirs, is_legacy)
        assert found == (pytest.approx(expected[0], rel=1e-13), expected[1])
        assert type(found[1]) is type(expected[1])
        assert ours.normal() == theirs.normal()


def test_a_random_state_draws_c_longs():
    def draw(generator, end):
        for _ in range(25):
            wide, counts = generator.randint(0, end, 3) * 2**20, generator.poisson(4, 3)
        return wide, counts

    def outcome(function, end):
        try:
            return function(np.random.RandomState(1), end)
        except ValueError as error:  # where a long has 32 bits
            return str(error)

    jitted = jit(draw, strict=True)
    for end in (2**29, 2**30, 2**31, 2**31 + 1):
        assert_same(outcome(jitted, end), outcome(draw, end))
    assert jitted.report().loops


def sample(generator, x):
    found = []
    for k in range(1, 26):
        generator.shuffle(x)
        picks = generator.choice(x, 3), generator.choice(3, p=[0.2, 0.5, 0.3])
        reals = generator.gamma(k / 10, 2), generator.lognormal(0, 0.5), generator.laplace(k)
        found.append((*picks, *reals, generator.permutation(5)))
        x[0] += generator.binomial(2 * k, k / 25) + generator.beta(0.5, k / 9)
        x[1] += generator.chisquare(k) + generator.standard_t(k)
        x[2:] += generator.normal(x[2:] / 9, 2) + generator.poisson(abs(x[2:]) % 5)
        if isinstance(generator, np.random.Generator):
            x[0] += generator.binomial(40 * k, k / 25)
        else:
            x[:2] += generator.choice(x, 2, replace=False)
    return found, x, generator.random()


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState])
def test_other_distributions_give_numpys_stream(make):
    assert_same(jit(sample, strict=True)(make(5), np.arange(9.0)), sample(make(5), np.arange(9.0)))


def test_a_function_seeds_its_own_draws():
    def estimate(seed):
        np.random.seed(seed)
        other, inside = np.random.default_rng(seed), 0
        for _ in range(101):
            inside += np.random.rand() ** 2 + other.random() ** 2 < 1 + np.random.randn()
        return inside

    jitted = jit(estimate, strict=True)
    for seed in (1, 2, 3, 3):
        assert (jitted(seed), np.random.randn()) == (estimate(seed), np.random.randn())


def test_draws_give_pythons_stream():
    def draw(a):
        total = 0
        for _ in range(400):
            total += random.random() + random.randint(-3, 2**40) + random.uniform(1, 2)
            total += random.gauss(0, 1) + random.choice(a)
        random.shuffle(a)
        return total, a

    jitted = jit(draw, strict=True)
    for seed in range(3):
        random.seed(seed)
        found = jitted(np.arange(20)), random.getstate()
        random.seed(seed)
        assert_same(found, (draw(np.arange(20)), random.getstate()))
