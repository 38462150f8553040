"""A loop whose scalars, offsets or lengths keep changing stops compiling."""

import numpy as np
import pytest

from llgrad import Device, Tensor, clear_caches, profile, stats

DATA = np.random.default_rng(0).integers(-3, 4, (120, 90)).astype(np.float32)


@pytest.fixture(autouse=True)
def cold(monkeypatch):
    clear_caches()
    monkeypatch.setattr("llgrad.engine.disk_cache.load", lambda key, maker="": None)


def compiles_after_warming_up(step, values, warm=6):
    for value in values[:warm]:
        step(value)
    before = stats().kernels_compiled
    for value in values[warm:]:
        step(value)
    return stats().kernels_compiled - before


def same_on_both(f):
    t = Tensor(DATA)
    return lambda i: np.testing.assert_array_equal((f(t, i) + 0).numpy(), f(DATA, i))


@pytest.mark.parametrize(
    "f",
    [
        lambda x, i: x * (i * 0.5) - i,
        lambda x, i: x * -0.0 if i % 2 else x * float(i),
        lambda x, i: x[i] * 2,
        lambda x, i: x[i : i + 4, 2 * i].sum(),
        lambda x, i: x[i] + x[60] + x[119 - i],
        lambda x, i: x[:, i : i + 8] @ x[i : i + 8],
    ],
)
def test_scalars_and_offsets(f):
    assert compiles_after_warming_up(same_on_both(f), range(40)) == 0


def test_writes_at_changing_offsets():
    t, expected = Tensor(DATA), DATA.copy()

    def step(i):
        t[i] = t[i - 1] + i
        expected[i] = expected[i - 1] + i
        t.realize()

    assert compiles_after_warming_up(step, range(1, 40)) == 0
    np.testing.assert_array_equal(t.numpy(), expected)


def test_an_unread_running_total_does_not_grow_for_ever():
    total = Tensor(DATA)

    def step(i):
        nonlocal total
        total = total + i
        np.testing.assert_array_equal((total * 2).numpy(), 2 * (DATA + i * (i + 1) // 2))

    assert compiles_after_warming_up(step, range(40), warm=10) == 0


def test_the_steps_of_one_lazy_loop_share_kernels():
    x, w = Tensor(DATA), Tensor(DATA[:90])
    h, expected, before = x[:8], DATA[:8], stats().kernels_compiled
    for i in range(30):
        h, expected = (h @ w + x[i]) % 5, (expected @ DATA[:90] + DATA[i]) % 5
    np.testing.assert_array_equal(h.numpy(), expected)
    assert stats().kernels_compiled - before <= 4


@pytest.mark.parametrize(
    "f",
    [
        lambda x, n: x[0, :n] * 2 + x[1, 1 : n + 1],
        lambda x, n: x[n:].sum(0),
        lambda x, n: x[:, :n].max(1),
        lambda x, n: x[:, :n] - x[:, :n].sum(1, keepdims=True),
        lambda x, n: x[:n].T * 2,
        lambda x, n: x[:n] @ x[:90],
        lambda x, n: x[:, :n] @ x[:n],
        lambda x, n: x[:90, :30].T @ x[:90, :n],
        lambda x, n: x[:n, :n].cumsum(1),
    ],
)
def test_lengths(f):
    compiles = compiles_after_warming_up(same_on_both(f), range(5, 89, 3))
    assert compiles <= 1 or Device.default.name != "CPU"  # one more class of extents, at most


def test_shapes_that_double_keep_exact_kernels():
    for n in (16, 32, 64, 128):
        x = Tensor(np.ones((n, n), np.float32), device="CPU")
        with profile() as p:
            (x @ x).realize()
        assert f"{n}x{n}_{n}" in str(p)


def test_several_changing_extents_need_no_huge_workspace(monkeypatch):
    pool, sizes = Device["CPU"].pool, []
    take = pool.take
    monkeypatch.setattr(pool, "take", lambda nbytes: sizes.append(nbytes) or take(nbytes))
    for n in range(6, 11):
        a, b = np.ones((n, n, n, n), np.float32), np.ones((n, n, 16), np.float32)
        left, right = Tensor(a, device="CPU").abs(), Tensor(b, device="CPU").abs()
        result = Tensor.einsum("abcd,bay->ydc", left, right)
        np.testing.assert_array_equal(result.numpy(), np.full((16, n, n), n * n))
    assert max(sizes) < 1 << 27


def test_lengths_of_every_size_compile_a_few_times():
    def step(n):
        x = np.arange(n, dtype=np.float32) % 7
        assert (Tensor(x, device="CPU") + 1).sum().item() == (x + 1).sum()

    lengths = [int(n) for n in np.geomspace(10, 2e6, 60)]
    assert compiles_after_warming_up(step, lengths, warm=0) <= 8


def test_layers_that_differ_only_in_a_number_share_one_kernel():
    x, before = Tensor(DATA), stats().kernels_compiled
    layers = [(x * scale).sum(1) for scale in (2.0, 3.0, 4.0, 5.0)]
    Tensor.realize(*layers)
    assert stats().kernels_compiled == before + 1
    assert [y.tolist() for y in layers] == [(DATA * k).sum(1).tolist() for k in (2, 3, 4, 5)]
