"""Tiled contractions: awkward sizes, every layout, producers and epilogues, and halves.

The data are small integers, so that every sum is exact in any order.
"""

import numpy as np
import pytest

from llgrad import Device, Tensor, dtypes
from llgrad.ir.dtype import FLOAT32, INT64, UINT16, UINT32
from llgrad.ir.graph import toposort
from llgrad.ir.index import as_value, clamp, new_coordinate
from llgrad.ir.ops import Op
from llgrad.ir.verify import verify_loops
from llgrad.lower.loops.vectors import lane, lanes_of, stack
from llgrad.lower.partials import Phases
from llgrad.opencl import contractions
from llgrad.opencl.passes import finish
from llgrad.opencl.render import render
from llgrad.opencl.target import Target
from llgrad.opencl.tensor_cores import has_tensor_cores
from llgrad.opencl.tile_costs import MATRIX_SHAPES, REGISTER_SHAPES, MatrixShape, RegisterShape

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


class SlowInstructions:
    """Does what the matrix instructions do, through local memory, for groups of `ITEMS`."""

    ITEMS = 128

    def __init__(self, dtype):
        self.dtype, self.memory = dtype, None
        item = new_coordinate("item", self.ITEMS)
        self.item, self.warp, self.row, self.pair = item, item // 32 * 32, item // 4 % 8, item % 4

    def publish(self, builder, words):
        """Gives a function for any word of any item in the warp."""
        if self.memory is None:
            builder.scratch(UINT32, 1, shared=True)  # the panels have the first offset
            self.memory = builder.scratch(UINT32, self.ITEMS * 8, shared=True)
        builder.barrier()
        for at, word in enumerate(words):
            builder.store(self.memory, self.item * 8 + at, word)
        builder.barrier()
        return lambda item, at: builder.load(self.memory, (self.warp + item) * 8 + at)

    def load(self, builder, memory, index, transposed):
        read = self.publish(builder, [as_value(index).cast(UINT32)])

        def element(block, row, column):
            row, column = (column, row) if transposed else (row, column)
            start = clamp(read(8 * block + row, 0).cast(INT64), memory.arg.length - 7)
            return builder.load(memory, start + column).bitcast(UINT16).cast(UINT32)

        return stack(
            [
                element(block, self.row, 2 * self.pair)
                | element(block, self.row, 2 * self.pair + 1) << 16
                for block in range(4)
            ]
        )

    def multiply(self, builder, left, right, sums):
        read = self.publish(
            builder, [lane(x, i) for x in (left, right) for i in range(lanes_of(x))]
        )

        def halves(word):
            return [x.cast(UINT16).bitcast(self.dtype).cast(FLOAT32) for x in (word, word >> 16)]

        def add_pair(pair, totals):
            for at in range(4):
                a = read(4 * self.row + pair % 4, at // 2 + pair // 4 * 2)
                b = read(4 * (2 * self.pair + at % 2) + pair % 4, 4 + pair // 4)
                for x, y in zip(halves(a), halves(b)):
                    totals[at] += x * y
            return totals

        return stack(builder.loop(0, 8, 1, add_pair, [lane(sums, at) for at in range(4)]))


class ImmediateCopies(contractions.BackgroundCopies):
    def copy(self, builder, memory, index, value):
        builder.store(memory, index, value, lanes_of(value))

    def wait(self, builder):
        pass


@pytest.mark.parametrize(
    ("m", "k", "n", "layout"),
    [(40, 40, 72, "nn"), pytest.param(35, 37, 21, "tt", marks=pytest.mark.stress)],
)
def test_matrix_tiles_with_portable_instructions(m, k, n, layout, monkeypatch):
    monkeypatch.setattr(contractions, "has_tensor_cores", lambda target: True)
    monkeypatch.setattr(contractions, "TensorCores", SlowInstructions)
    monkeypatch.setattr(contractions, "BackgroundCopies", ImmediateCopies)
    monkeypatch.setattr(contractions, "MATRIX_SHAPES", [MatrixShape(32, 32, 16, 16, 16)])
    check_product(m, k, n, layout, np.float16)


@pytest.fixture
def tensor_cores():
    if not has_tensor_cores(Device["OPENCL"].target):
        pytest.skip("the device has no tensor cores")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("layout", ["nn", "nt", "tn", "tt"])
@pytest.mark.parametrize("sizes", [(264, 200, 136), (131, 77, 257), (10, 2002, 20)])
def test_tensor_cores(sizes, layout, dtype, tensor_cores):
    check_product(*sizes, layout, getattr(dtypes, dtype))


@pytest.mark.parametrize("shape", MATRIX_SHAPES, ids=str)
def test_every_matrix_tile(shape, monkeypatch, tensor_cores):
    monkeypatch.setattr(contractions, "MATRIX_SHAPES", [shape])
    k = 3 * shape.depth + 8 * MATRIX_SHAPES.index(shape)
    check_product(shape.rows + 4, k + 4, shape.columns - 4, "tt", np.float16)
    check_product(shape.rows - 8, k, 2 * shape.columns + 8, "nn", np.float16)
