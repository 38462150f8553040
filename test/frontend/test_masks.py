"""The length of a selection is a run-time size, so a changed mask costs no trace."""

import numpy as np
import pytest

import llgrad
from frontend.both_ways import assert_same
from llgrad import Tensor, jit

SIZE = 40_000
RANDOM = np.random.default_rng(0)


def assigned(x, mask):
    y = x.copy()
    y[mask] = np.cumsum(x[mask])
    return y


def clipped(x, mask):
    for _ in range(3):
        x = x[np.abs(x - np.median(x)) < 2 * x.std()]
    return x.mean(), len(x)


FUNCTIONS = {
    "result": lambda x, mask: np.tan(x[mask]) * 2,
    "rows": lambda x, mask: x.reshape(-1, 4)[mask[::4], 1:].T,
    "columns": lambda x, mask: x.reshape(4, -1)[:, mask[::4]],
    "nonzero": lambda x, mask: x.reshape(200, -1)[np.nonzero(mask.reshape(200, -1))],
    "argwhere": lambda x, mask: np.argwhere(mask.reshape(20, 50, -1)),
    "lengths": lambda x, mask: (len(found := np.where(mask)[0]) // 2, found[-1], found.shape),
    "compress": lambda x, mask: (np.extract(mask, x), x.reshape(4, -1).compress(mask[:99], 1)),
    "twice": lambda x, mask: np.sort(x[mask & (x > 0)]) - x[mask & (x > 0)],
    "unique": lambda x, mask: np.unique((x * 99).astype(int), True, True, True),
    "unique rows": lambda x, mask: np.unique(x.reshape(2, -1).round(), return_counts=True, axis=1),
    "assigned": assigned,
    "clipped": clipped,
}


def draw(share=0.5):
    return RANDOM.normal(size=SIZE), RANDOM.random(SIZE) < share


def assert_one_trace(function, device):
    jitted = jit(function, device=device)  # which is never left to NumPy for being faster there
    for share in (0.5, 0.1, 0.9):
        arguments = draw(share)
        assert_same(jitted(*arguments), function(*arguments))
    assert (jitted.report().traced, jitted.report().replayed) == (1, 2)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_changed_mask_is_replayed(name):
    assert_one_trace(FUNCTIONS[name], "CPU")


def test_on_opencl(gpu):
    assert_one_trace(FUNCTIONS["result"], gpu.name)


def test_none_and_one_have_traces_of_their_own():
    function = lambda x, mask: (x[mask] + np.flatnonzero(mask), np.zeros(3)[: len(x[mask])])
    jitted, x = jit(function, device="CPU"), draw()[0]
    for count in (5, 0, 1, 9, 1, 0, SIZE):
        mask = np.arange(SIZE) >= SIZE - count
        assert_same(jitted(x, mask), function(x, mask))
    assert (jitted.report().traced, jitted.report().replayed) == (3, 4)


def test_a_count_that_python_needs_is_a_break():
    function = lambda x, mask: [x[at] for at in np.flatnonzero(mask)][:2] + [str(x[mask].shape)]
    jitted = jit(function)
    for _ in range(3):
        arguments = draw(0.0002)
        assert_same(jitted(*arguments), function(*arguments))


def test_values_of_the_wrong_length_raise_before_anything_is_written():
    @jit(strict=True)
    def put(x, mask, values):
        x[mask] = values

    x, mask = np.zeros(5), np.array([True, False, True, True, False])
    put(x, mask, np.arange(3.0))
    put(x, mask[::-1].copy(), np.arange(3.0))
    with pytest.raises(ValueError, match="cannot assign 3 input values"):
        put(x, ~mask, np.ones(3))
    assert x.tolist() == [0, 0, 1, 2, 2] and put.report().replayed == 1


def test_a_gradient_is_replayed():
    slope = llgrad.grad(lambda x: np.sum(np.sort(x[x > 0])[1:] ** 2))
    for _ in range(3):
        x = RANDOM.normal(size=50)
        np.testing.assert_allclose(slope(x), np.where(x > x[x > 0].min(), 2 * x, 0))
    assert slope.report().replayed == 2


def test_tensors():
    weight = Tensor(np.ones(60), requires_grad=True)

    @jit
    def step(x):
        weight.grad = None
        chosen = (x * weight).masked_select(x > 0)
        chosen.square().mean().backward()
        return chosen.detach(), x.round().unique(return_counts=True)[1]

    for _ in range(4):
        x = RANDOM.normal(size=60)
        chosen, counts = step(Tensor(x))
        np.testing.assert_array_equal(chosen.numpy(), x[x > 0])
        np.testing.assert_array_equal(counts.numpy(), np.unique(x.round(), return_counts=True)[1])
        np.testing.assert_allclose(weight.grad.numpy(), (x > 0) * 2 * x**2 / (x > 0).sum())
    assert step.report().replayed >= 2 and not step.report().parts


IN_LOOPS = {
    "sort": lambda row: np.sort(row)[::7].sum() + np.argsort(row)[:3].sum(),
    "quantiles": lambda row: np.median(np.append(row, 1)) + np.percentile(np.append(row, 0), 30),
    "unique": lambda row: (
        np.unique(np.floor(row * 5), return_counts=True)[1].std() if len(row) else 0
    ),
    "selected": lambda row: np.cumsum(row[row > 0]).sum() + np.flatnonzero(row > 2).sum(),
}


@pytest.mark.parametrize("name", IN_LOOPS)
def test_a_loop_calls_the_kernels(name):
    def function(x):
        found = np.zeros(200)
        for at in range(200):
            found[at] = IN_LOOPS[name](x[: at * at // 8])
        return found

    jitted, x = jit(function, strict=True), RANDOM.normal(size=5000)
    np.testing.assert_allclose(jitted(x), function(x), atol=1e-9)
    assert "a loop" in str(jitted.report())


@pytest.mark.parametrize(("share", "counts"), [(0.01, 1), (0.5, 0)])
def test_expensive_work_under_a_sparse_mask_is_done_on_the_selection(share, counts):
    def f(a, limit):
        return np.exp(a[a < limit]).sum()

    a, jitted = np.random.default_rng(0).random(1 << 17), jit(f, device="CPU")
    for limit in (share, 0.9, a.min(), 0.02):
        limit = np.array(limit)
        assert jitted(a, limit) == pytest.approx(f(a, limit))
    replay, _ = jitted._dispatcher._find((a, limit), {})
    assert len(replay.steps) == 2 * counts and len(replay.counts) == counts
