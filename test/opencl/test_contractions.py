"""Tiled contractions: awkward sizes, every layout, producers and epilogues, and halves.

The data are small integers, so that every sum is exact in any order.
"""

import numpy as np
import pytest

from llgrad import Device, Tensor, dtypes
from llgrad.ir.graph import toposort
from llgrad.ir.ops import Op
from llgrad.ir.verify import verify_loops
from llgrad.lower.partials import Phases
from llgrad.opencl import contractions
from llgrad.opencl.passes import finish
from llgrad.opencl.render import render
from llgrad.opencl.target import Target
from llgrad.opencl.tile_costs import REGISTER_SHAPES, RegisterShape

RANDOM = np.random.default_rng(0)
HOPPER = Target(compute_units=132, compute_capability=(9, 0))


def values(*shape, dtype=np.float32):
    return RANDOM.integers(-3, 4, shape).astype(dtype)


def on_gpu(array, transposed=False, **options):
    if transposed:
        return Tensor(array.swapaxes(-1, -2), device="OPENCL").transpose(-1, -2)
    return Tensor(array, device="OPENCL", **options)


def planned(result, target):
    """The loops of the last kernel of a result, or None if it isn't tiled."""
    ast = result.schedule()[-1].ast
    phases = Phases(ast)
    if not contractions.plan_contraction(ast, target, phases):
        return None
    verify_loops(phases.program())
    return phases.program()


def check(result, expected):
    assert planned(result, Device["OPENCL"].target) is not None
    np.testing.assert_array_equal(result.numpy(), expected)


def check_product(m, k, n, layout, dtype=np.float32):
    a, b = values(m, k, dtype=dtype), values(k, n, dtype=dtype)
    result = on_gpu(a, layout[0] == "t") @ on_gpu(b, layout[1] == "t")
    check(result, (a.astype(np.float64) @ b.astype(np.float64)).astype(np.int64).astype(dtype))


@pytest.fixture(autouse=True)
def always_tile(monkeypatch, gpu):
    monkeypatch.setattr(contractions, "LEAST_PRODUCTS", 0)
    monkeypatch.setattr(contractions, "LEAST_FILL", 0)
    if not gpu.target.has_inline_ptx:
        # A driver for a processor takes seconds to compile the larger tiles.
        small = [RegisterShape(32, 32, 8, 4, 8, 2), RegisterShape(16, 16, 16, 2, 2, 4)]
        monkeypatch.setattr(contractions, "REGISTER_SHAPES", small)


@pytest.mark.oclgrind
@pytest.mark.parametrize(
    ("m", "k", "n", "layout"),
    [
        (67, 37, 69, "nn"),
        (36, 44, 40, "tt"),
        (10, 701, 9, "nt"),
    ],
)
def test_products(m, k, n, layout):
    check_product(m, k, n, layout)


@pytest.mark.parametrize("dtype", [np.float64, np.int8])
def test_other_dtypes(dtype):
    check_product(34, 48, 35, "nt", dtype)


@pytest.mark.stress
@pytest.mark.parametrize("shape", REGISTER_SHAPES, ids=str)
def test_every_register_tile(shape, monkeypatch):
    monkeypatch.setattr(contractions, "REGISTER_SHAPES", [shape])
    k = 3 * shape.depth + 4 * REGISTER_SHAPES.index(shape)
    check_product(shape.rows + 3, k + 1, shape.columns - 1, "tt")
    check_product(shape.rows - 4, k, 2 * shape.columns + 4, "nn")


def test_products_that_lag_and_an_epilogue_that_loads_several_rows(monkeypatch):
    shape = RegisterShape(32, 32, 8, 8, 4, 1, lags=True)
    monkeypatch.setattr(contractions, "REGISTER_SHAPES", [shape])
    a, b, total = values(64, 27), values(27, 44), values(64, 44)
    result = on_gpu(total).realize()
    result += on_gpu(a) @ on_gpu(b)
    check(result, total + a @ b)


def test_batches_producers_and_two_results():
    a, b, bias = values(3, 40, 30, dtype=np.int16), values(3, 27, 50), values(50)
    left = on_gpu(a)[:, ::-1, 2:29].cast(dtypes.float32)
    product = left @ (on_gpu(b) + 1) + on_gpu(bias)
    rectified = product.relu()
    rectified.realize(product)
    expected = a[:, ::-1, 2:29] @ (b + 1) + bias
    np.testing.assert_array_equal(product.numpy(), expected)
    np.testing.assert_array_equal(rectified.numpy(), np.maximum(expected, 0))


@pytest.mark.oclgrind
def test_overlapping_tiles_update_each_element_once():
    a, b, total = values(37, 21), values(21, 43), values(37, 43)
    result = on_gpu(total).realize()
    result += on_gpu(a) @ on_gpu(b)
    check(result, total + a @ b)


def test_the_tail_of_k_spreads_no_infinity():
    a, b = values(40, 21), np.ones((21, 41), np.float32)
    a[3, :], a[5, -1], a[7, 0] = np.inf, -np.inf, np.nan
    check(on_gpu(a) @ on_gpu(b), np.repeat(a.sum(1, keepdims=True), 41, 1))


def convolution(device, x, w, gradient):
    x, w = (Tensor(array, device=device, requires_grad=True) for array in (x, w))
    result = x.conv2d(w, padding=1)
    result.backward(Tensor(gradient, device=device))
    return [tensor.numpy() for tensor in (result, x.grad, w.grad)]


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float16, marks=pytest.mark.stress)])
def test_a_convolution_and_its_gradients(dtype):
    shapes = (2, 8, 6, 7), (12, 8, 3, 3), (2, 12, 6, 7)
    arrays = [values(*shape, dtype=dtype) for shape in shapes]
    for got, expected in zip(convolution("OPENCL", *arrays), convolution("CPU", *arrays)):
        np.testing.assert_array_equal(got, expected)


def test_plans_suit_the_shape(monkeypatch):
    monkeypatch.undo()

    def plan(m, k, n, dtype=np.float32):
        return planned(Tensor(np.empty((m, k), dtype)) @ Tensor(np.empty((k, n), dtype)), HOPPER)

    assert plan(8, 8, 8) is None
    assert plan(1, 512, 512) is None
    assert len(plan(1024, 64, 1024).src) == 1
    partial, _ = plan(32, 50_000, 10).src
    assert partial.arg.tasks >= HOPPER.compute_units // 2
    assert "asm" not in render(finish(plan(512, 512, 512), HOPPER))
    assert "mma.sync" in render(finish(plan(512, 512, 512, np.float16), HOPPER))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_plans_keep_to_a_small_device(dtype, monkeypatch):
    monkeypatch.undo()
    target = Target(compute_units=4, max_items=128, local_bytes=16 << 10)
    x = Tensor(np.empty((512, 512), dtype))
    program = planned(x @ x, target)
    areas = [node for node in toposort(program) if node.op is Op.SCRATCH]
    assert max(area.arg.length * area.dtype.itemsize for area in areas) <= target.local_bytes
    assert program.src[0].arg.items <= target.max_items


@pytest.mark.parametrize(("k", "items"), [(4096, 256), (4095, 128), (128, 128)])
def test_the_largest_tile_is_for_long_sums_of_whole_vectors(monkeypatch, k, items):
    monkeypatch.setattr(contractions, "REGISTER_SHAPES", REGISTER_SHAPES)
    x, y = (Tensor(np.empty((4096, k), np.float32), device="CPU") for _ in range(2))
    assert planned(x @ y.T, HOPPER).src[0].arg.items == items
