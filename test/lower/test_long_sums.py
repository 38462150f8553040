"""Long float32 sums stay accurate. Equal terms are the worst case: each rounds the same way."""

from dataclasses import replace

import numpy as np
import pytest

import llgrad
from llgrad import Device, Tensor
from llgrad.opencl.device import OpenClRenderer

TENTH = float(np.float32(0.1))


@pytest.fixture(params=["CPU", "OPENCL"])
def tenths(request):
    device = Device["CPU"] if request.param == "CPU" else request.getfixturevalue("gpu")
    return lambda *shape: Tensor(np.full(shape, TENTH, np.float32), device=device)


@pytest.mark.parametrize("shape", [(2_000_003, 2), (700_001, 3), (500_000, 8)])
def test_columns_of_a_tall_array(tenths, shape):
    np.testing.assert_allclose(tenths(*shape).mean(0).numpy(), TENTH, rtol=1e-5)


def test_a_sum_that_its_kernel_reads_again(tenths):
    x = tenths(1_000_001, 2)
    np.testing.assert_allclose((x / x.sum(0)).numpy(), 1 / 1_000_001, rtol=1e-5)


def test_a_deep_product(tenths):
    x = tenths(32, 60_000)
    np.testing.assert_allclose((x @ x.T).numpy(), 60_000 * TENTH**2, rtol=3e-5)


@pytest.mark.parametrize("length", [512, 513, 131_072, 131_073, 400_001])
def test_every_term_counts_once(tenths, length):
    terms = np.random.default_rng(length).integers(-9, 10, (length, 5)).astype(np.float32)
    assert Tensor(terms, device=tenths().device).sum(0).tolist() == terms.sum(0).tolist()


@pytest.mark.parametrize("columns", [(), (3,)])
def test_the_gradient_of_rows_that_are_taken_often(columns):
    def gradient(table, rows):
        return (table[rows] * TENTH).sum().gradient(table)[0]

    table = Tensor.ones(3, *columns, device="CPU", requires_grad=True)
    jitted = llgrad.jit(gradient)
    for count in (100_000, 120_000, 140_000, 160_000):
        rows = Tensor(np.arange(count) % 2 * 2, device="CPU")
        for function in (gradient, jitted):
            result = function(table, rows).numpy()
            assert result.dtype == np.float32 and not result[1].any()
            np.testing.assert_allclose(result[::2], count // 2 * TENTH, rtol=1e-7)


def test_a_short_scatter_to_one_of_many_elements():
    table, rows = Tensor.zeros(1000, device="CPU"), Tensor(np.zeros(16_000, int), device="CPU")
    result = table.scatter(0, rows, Tensor(np.full(16_000, TENTH), device="CPU"), "add")
    np.testing.assert_allclose(result[0].item(), 16_000 * TENTH, rtol=1e-7)


def test_a_sparse_scatter_stays_one_kernel_in_place():
    table, rows = Tensor(np.zeros(1 << 16, np.float32)), Tensor(np.arange(1 << 15))
    result = table.scatter(0, rows, Tensor.ones(1 << 15), "add")
    assert not any("float64" in str(item.ast) for item in result.schedule())


@pytest.mark.parametrize(("shape", "axis"), [((3000, 32), 0), ((2, 200_000), 1)])
def test_running_sums_on_a_busy_device_without_float64(gpu, monkeypatch, shape, axis):
    target = replace(gpu.target, has_float64=False)
    monkeypatch.setattr(gpu, "renderer", OpenClRenderer(target, gpu.renderer.context))
    for name, value in {"ENOUGH_ITEMS": 2, "ENOUGH_ROWS": 2, "ITEMS": 32, "SUM_BLOCK": 64}.items():
        monkeypatch.setattr(f"llgrad.opencl.ordered.{name}", value)
    x = np.full(shape, TENTH, np.float32)
    result = Tensor(x, device=gpu).cumsum(axis).numpy()
    np.testing.assert_allclose(result, x.cumsum(axis, np.float64), rtol=4e-6)
