"""Activation checkpointing gives the plain call's results, in less memory."""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

import llgrad
from llgrad import Device, Tensor, checkpoint, jit, nn
from test.frontend.watching import only_replays

ROWS, WIDTH, WIDE, BLOCKS = 512, 8, 128, 8


def call(function, *args):
    return function(*args)


def block(x, up, down):
    return x + ((x @ up).tanh().dropout(0.25) @ down) * 0.1


def network(apply, weights, x):
    for up, down in weights:
        x = apply(block, x, up, down)
    return x.square().mean()


def by_backward(apply, weights, x):
    leaves = [[w.clone().requires_grad_() for w in pair] for pair in weights]
    network(apply, leaves, x).backward()
    return [w.grad for pair in leaves for w in pair]


def after_reading_the_loss(apply, weights, x):
    leaves = [[w.clone().requires_grad_() for w in pair] for pair in weights]
    (loss := network(apply, leaves, x)).item()
    return loss.gradient(*[w for pair in leaves for w in pair])


def by_grad(apply, weights, x):
    return [w for pair in llgrad.grad(lambda w: network(apply, w, x))(weights) for w in pair]


@pytest.fixture
def peak_of(monkeypatch):
    pool, levels = Device.default.pool, []
    take = type(pool).take
    monkeypatch.setattr(
        type(pool), "take", lambda self, n: levels.append(self.in_use + n) or take(self, n)
    )

    def measure(function):
        levels.clear()
        before = llgrad.stats().bytes_in_use
        Tensor.realize(*(results := function()))
        return max(levels) - before, [x.numpy() for x in results]

    return measure


@pytest.mark.parametrize(
    ("way", "jitted"),
    [(by_backward, False), (after_reading_the_loss, False), (by_backward, True), (by_grad, True)],
)
def test_the_same_gradients_in_less_memory(way, jitted, peak_of):
    rng = np.random.default_rng(0)
    new = lambda *shape: Tensor(rng.standard_normal(shape, np.float32))
    weights, x = [(new(WIDTH, WIDE), new(WIDE, WIDTH)) for _ in range(BLOCKS)], new(ROWS, WIDTH)
    found = []
    for apply in (call, checkpoint):
        run = jit(way, strict=True) if jitted else way
        with Tensor.train():
            run(apply, weights, x)
            Tensor.manual_seed(1)
            with only_replays():
                found.append(peak_of(lambda: run(apply, weights, x)))
    (plain, expected), (saving, gradients) = found
    assert saving < plain / 2
    for a, b in zip(gradients, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-3 * abs(b).max())


@pytest.mark.parametrize("wrap", [lambda f: f, jit])
def test_several_results_closures_and_effects(wrap):
    found = []
    for apply in (call, checkpoint):
        norm, calls = nn.BatchNorm(2), []
        w = Tensor([2.0, -1.0], requires_grad=True)

        def part(x, norm=norm, calls=calls, w=w):
            calls.append(1)
            y = (norm(x) * w).exp()
            return {"y": y[1:], "sum": y.sum(), "x": x, "wide": y.double(), "top": y.argmax()}

        run = wrap(lambda x, apply=apply, part=part: apply(part, x))
        x = Tensor([[1.0, 2.0], [4.0, 3.0], [0.0, 7.0]], requires_grad=True)
        with Tensor.train():
            results = run(x)
        loss = sum(y.sin().sum() for y in results.values())
        found.append([y.numpy() for y in (*loss.gradient(x, w), norm.running_mean)])
        assert (len(calls), norm.num_batches_tracked.item()) == (1, 1)
    for a, b in zip(*found):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5)


def test_nested_and_under_other_transforms():
    w = Tensor([0.5, -1.5])
    inner = lambda x: (x * w).sin()
    plain = lambda x: (inner(x.exp()) * x).sum()
    saving = lambda x: checkpoint(lambda x: checkpoint(inner, x.exp()) * x, x).sum()
    x = Tensor([[0.1, 0.2], [0.3, 0.4]])
    for transform in (llgrad.hessian, lambda f: llgrad.vmap(llgrad.grad(f))):
        np.testing.assert_allclose(transform(saving)(x).numpy(), transform(plain)(x).numpy(), 1e-5)


def test_changing_lengths_and_numbers():
    slope = jit(llgrad.grad(lambda x, k: checkpoint(lambda x: (x * k).sin()[1:], x).sum()))
    for length in range(5, 11):
        x, k = np.arange(length, dtype=np.float32), length / 8
        expected = k * np.cos(k * x) * (x > 0)
        np.testing.assert_allclose(slope(Tensor(x), k).numpy(), expected, atol=1e-5)


def test_a_replay_for_a_new_length_has_a_gradient():
    w = Tensor([1.5, 2.0], requires_grad=True)
    run = jit(lambda x: checkpoint(lambda x: (x * w).sin()[1:], x))
    for length in range(20, 26):
        with only_replays() if length > 23 else nullcontext():
            (slope,) = run(Tensor(np.ones((length, 2), np.float32))).sum().gradient(w)
        np.testing.assert_allclose(slope.numpy(), (length - 1) * np.cos([1.5, 2]), 1e-5)


def test_a_result_must_show_its_tensors():
    with pytest.raises(TypeError, match="not SimpleNamespace"):
        checkpoint(lambda x: SimpleNamespace(y=x.exp()), Tensor([1.0]))
