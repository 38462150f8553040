"""Unread values don't keep their inputs alive without bound."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import llgrad
from llgrad import Device, Tensor, nn
from llgrad.engine import cell, pinning

BATCH = (64, 64)
BATCH_BYTES, BATCHES, HELD = 4 * 64 * 64, 100, 4


@pytest.fixture
def batches(monkeypatch):
    """Batch k is full of k. Few of the earlier ones may be in memory when the next is made."""
    for module in (cell, pinning):
        monkeypatch.setattr(module, "PINNED_BYTES", HELD * BATCH_BYTES)
    monkeypatch.setattr(pinning, "GROWTH_PART", 1 << 40)  # other tests leave tensors behind
    pinning._watched.clear()

    def make():
        pool = Device.default.pool
        before = pool.in_use
        for number in range(BATCHES):
            yield Tensor(np.full(BATCH, number, np.float32))
            assert pool.in_use - before < 6 * HELD * BATCH_BYTES

    return make()


def test_a_running_total_through_a_layer_with_gradients(batches):
    model, correct = nn.Linear(64, 2), 0
    model.weight.assign(Tensor(np.repeat([[0.0], [1.0]], 64, 1).astype("f")))
    model.bias.assign(Tensor([1.0, 0.0]))
    for x in batches:
        correct += (model(x).argmax(1) == 1).sum()
    assert correct.item() == 64 * (BATCHES - 1)


def test_a_total_as_large_as_a_batch(batches):
    assert (sum(batches).numpy() == sum(range(BATCHES))).all()


def test_a_list_of_small_results(batches):
    means = [x.mean() for x in batches]
    assert [mean.item() for mean in means] == list(range(BATCHES))


@pytest.mark.parametrize("hide", [lambda y: y.detach(), lambda y: y.detach().flatten()])
def test_detached_results_let_go_of_their_graphs(batches, hide):
    w, sums, early = Tensor.ones(64, 1, requires_grad=True), [], None
    for x in batches:
        y = x @ w
        sums.append(hide(y))
        early = y if len(sums) == 2 else early
    assert [total.max().item() for total in sums] == [64 * k for k in range(BATCHES)]
    early.sum().backward()  # a base that is still held keeps its graph
    assert (w.grad.numpy() == 64).all()


def test_writes_into_one_result(batches):
    means = Tensor.zeros(BATCHES)
    for at, x in enumerate(batches):
        means[at] = x.mean()
    assert means.tolist() == list(range(BATCHES))


def test_results_of_other_threads(batches):
    with ThreadPoolExecutor(4) as threads:
        means = [threads.submit(x.mean).result() for x in batches]
    assert [mean.item() for mean in means] == list(range(BATCHES))


def test_a_bad_index_is_raised_only_to_its_reader(batches):
    bad = next(batches)[Tensor([64]) + 0].sum()
    assert sum(x.max() for x in batches).item() == sum(range(BATCHES))
    with pytest.raises(IndexError):
        bad.item()


def test_values_that_would_free_nothing_stay_pending(batches):
    before, kept = llgrad.stats().kernels_run, []
    for _ in range(5 * HELD):
        x, y = (Tensor(np.ones(BATCH, np.float32)) for _ in range(2))
        kept += [x, x.sum(), y[:, :, None] * y]
    assert llgrad.stats().kernels_run == before
