"""Every kind of CPU plan, at sizes that reach its blocks, tails and threads, on several targets."""

from dataclasses import replace

import numpy as np
import pytest

import llgrad.numpy as xp
from llgrad import Tensor
from llgrad.ir.graph import toposort
from llgrad.ir.ops import Op
from llgrad.llvm.device import Cpu
from llgrad.llvm.plans import build_program
from llgrad.llvm.renderer import LlvmRenderer
from llgrad.llvm.target import describe_target
from llgrad.llvm.variants import vary
from llgrad.lower.choices import Choices
from support.cpu_paths import paths


def device_for(**changes):
    device = Cpu()
    device.target = replace(describe_target(changes.pop("cpu", None)), **changes)
    device.renderer = LlvmRenderer(device.target)
    return device


# Small caches reach blocking and streaming with small arrays. LLVM splits too wide a vector.
SMALL_CACHES = {"l1_bytes": 8 << 10, "l2_bytes": 32 << 10, "l3_bytes": 128 << 10}
TARGETS = {
    "native": {},
    "wide": {"vector_bytes": 64, "vector_registers": 32, "threads": 3, **SMALL_CACHES},
    "x86-64": {"cpu": "x86-64", **SMALL_CACHES},
    "haswell": {"cpu": "haswell"},
}


@pytest.fixture(
    scope="module",
    params=["native", "wide", "x86-64", pytest.param("haswell", marks=pytest.mark.stress)],
)
def device(request):
    try:
        return device_for(**TARGETS[request.param])
    except ValueError as error:
        pytest.skip(str(error))


def whole_numbers(shape, dtype=np.float32):
    """Any order of summing these gives the same bits."""
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


CASES = {
    "map": (lambda x, y: x * y + 1, (100_003,), (100_003,)),
    "broadcast": (lambda x, y: x + y, (301, 67), (301, 1)),
    "strides": (lambda x: x[::2, ::3] + x[::-2, ::-3], (101, 103)),
    "strides in short rows": (lambda x: x[::2, ::2] + x[1::2, 1::2], (200, 28)),
    "short sums side by side": (lambda x: x.sum(2), (37, 11, 13, 14)),
    "stencil": (lambda x: x[1:-1, 2:] + x[1:-1, :-2] + x[2:, 1:-1], (203, 301)),
    "transpose": (lambda x: x.T + 1, (301, 523)),
    "transpose with part of a square left": (lambda x: x.T + 1, (45, 39)),
    "aligned transpose": (lambda x: x.T + 1, (512, 256)),
    "sum": (lambda x: x.sum(), (600_011,)),
    "row sums": (lambda x: x.sum(1), (67, 1003)),
    "column sums": (lambda x: x.sum(0), (1001, 523)),
    "column maxima": (lambda x: (x - 9).max(0), (1001, 523)),
    "narrow column sums": (lambda x: x.sum(0), (70_001, 3)),
    "sums around an axis": (lambda x: x.sum((0, 2)), (2, 6, 4914)),
    "quotients in a tail": (lambda x: ((x * x + 1) / (x * x + 1)).sum(), (6,)),
    "rows": (lambda x: x % 3 - (x % 3).sum(1, keepdims=True), (33, 5003)),
    "short rows": (lambda x: x - x.max(1, keepdims=True), (5003, 3)),
    "nearest": (lambda a, b: ((a[:, None] - b[None]) ** 2).sum(-1).min(1), (203, 7), (301, 7)),
    "scan": (lambda x: x.cumsum(0) + x.cumsum(1), (50, 61)),
    "product": (lambda a, b: a @ b, (101, 777), (777, 213)),
    "transposed factors": (lambda a, b, c: a.T @ b.T + c, (203, 101), (131, 203), (131,)),
    "computed factors": (lambda a, b: (a * 2) @ (b + 1), (61, 90), (90, 70)),
    "few rows": (lambda a, b: a @ b, (7, 601), (601, 523)),
    "few columns": (lambda a, b: a @ b, (523, 301), (301, 7)),
    "few rows of dot products": (lambda a, b: a @ b.T, (6, 301), (523, 301)),
    "a narrower last tile": (lambda a, b: a @ b, (70, 300), (300, 1000)),
    "turned epilogue": (lambda a, b, c: (a @ b).T + c, (301, 90), (90, 70), (70, 301)),
    "long sum of products": (lambda a, b: a @ b, (32, 20_011), (20_011, 9)),
    "batched": (lambda a, b: a @ b, (3, 4, 50, 60), (4, 60, 70)),
    "matrix times vector": (lambda a, b: a @ b, (523, 1001), (1001,)),
    "vector times matrix": (lambda a, b: a @ b, (1001,), (1001, 523)),
}


PACKED = {"packed", "prefetch", "threads"}
# What each case is there to reach, on every target. Most also load whole vectors.
PATHS = {
    "map": {"threads"},
    "transpose": {"squares", "threads"},
    "aligned transpose": {"squares", "threads"},
    "sum": {"phases", "threads"},
    "column sums": {"strips", "threads"},
    "column maxima": {"strips", "threads"},
    "narrow column sums": {"phases", "threads"},
    "rows": {"threads"},
    "nearest": {"phases"},
    "product": PACKED,
    "transposed factors": PACKED,
    "computed factors": PACKED | {"phases"},
    "few rows": PACKED,
    "a narrower last tile": PACKED,
    "turned epilogue": PACKED,
    "long sum of products": PACKED | {"phases"},
    "batched": PACKED,
    "matrix times vector": {"threads"},
    "vector times matrix": {"strips", "threads"},
}
# And with wide vectors and small caches.
WIDE_PATHS = {
    **{name: {"streaming"} for name in ("map", "stencil", "transpose", "rows")},
    "strides": {"vectors"},
    "strides in short rows": {"vectors"},
    "few columns": PACKED,
    "few rows of dot products": {"dot tiles"},
}


@pytest.mark.parametrize("name", CASES)
def test_plan(name, device):
    f, *shapes = CASES[name]
    arrays = [whole_numbers(shape) for shape in shapes]
    result, target = f(*[Tensor(array, device=device) for array in arrays]), device.target
    expected = PATHS.get(name, set()) | (set() if "strides" in name else {"vectors"})
    if TARGETS["wide"].items() <= vars(target).items():
        expected |= WIDE_PATHS.get(name, set())
    if not target.has_streaming_stores:
        expected -= {"streaming"}
    assert expected <= paths(result, target)
    np.testing.assert_array_equal(result.numpy(), f(*arrays))


def test_a_softmax_keeps_its_powers_and_fetches_the_next_row():
    device = device_for(l2_bytes=256 << 10)
    result = Tensor(whole_numbers((300, 1000)), device=device).softmax(-1)
    assert {"scratch", "prefetch"} <= paths(result, device.target)


def test_a_product_fetches_no_gathered_row_past_the_last():
    device = device_for(l2_bytes=2 << 10)
    vary(device, None)  # guard pages
    table, weight = whole_numbers((50, 90)), whole_numbers((90, 70))
    rows = np.random.default_rng(0).integers(0, 50, 512)
    result = Tensor(table, device=device)[Tensor(rows, device=device)] @ Tensor(
        weight, device=device
    )
    assert paths(result, device.target) >= PACKED
    np.testing.assert_array_equal(result.numpy(), table[rows] @ weight)


def test_the_tail_of_a_transposed_line_spares_the_next_line_of_the_panel():
    a, b = whole_numbers((101, 8)), whole_numbers((8, 35, 35))
    device = device_for(vector_bytes=64, vector_registers=32)
    wanted = {"packed": True, "swapped": False, "block_n": 18 * 35}
    device.renderer.plan = lambda kernel, _: build_program(kernel, device.target, Choices(wanted))
    device.renderer.key += str(wanted)
    result = Tensor.einsum("mk,kwh->mhw", Tensor(a, device=device), Tensor(b, device=device))
    assert "packed" in paths(result, device.target, wanted)
    np.testing.assert_array_equal(result.numpy(), np.einsum("mk,kwh->mhw", a, b))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, np.uint8, np.bool_])
def test_part_of_a_square_reads_nothing_past_its_matrix(dtype):
    device, data = device_for(), whole_numbers((70, 71), dtype)
    vary(device, None)  # guard pages
    np.testing.assert_array_equal(Tensor(data, device=device).T.contiguous().numpy(), data.T)


@pytest.mark.parametrize("width", [7, 28, 112, 333, 40_001])
@pytest.mark.parametrize("stride", [1, 2, 3])
def test_a_short_window_pads_as_it_reads(width, stride, device):
    x = whole_numbers((2, 5, width))
    pooled = Tensor(x, device=device).max_pool2d(3, stride, padding=1)
    assert len(Tensor.schedule(pooled)) == 1
    padded = np.pad(x, ((0, 0), (1, 1), (1, 1)), constant_values=-np.inf)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))
    np.testing.assert_array_equal(pooled.numpy(), windows[:, ::stride, ::stride].max((3, 4)))


def test_a_bias_under_padding_is_loaded_with_no_mask():
    x, bias = whole_numbers((3, 20, 20)), whole_numbers((3, 1, 1))
    padded = (Tensor(x) + Tensor(bias)).pad((1, 1, 1, 1))
    (item,) = Tensor.schedule(padded)
    assert str(item.ast).count(", if ") == 1
    np.testing.assert_array_equal(padded.numpy(), np.pad(x + bias, ((0, 0), (1, 1), (1, 1))))


@pytest.mark.parametrize("dtype", [np.float64, np.int32, np.int64, np.uint8])
def test_products_of_other_dtypes(dtype, device):
    a, b = whole_numbers((61, 130), dtype), whole_numbers((130, 75), dtype)
    result = Tensor(a, device=device) @ Tensor(b, device=device)
    assert "packed" in paths(result, device.target)
    np.testing.assert_array_equal(result.numpy(), a @ b)


@pytest.mark.parametrize(
    "f", [lambda x: x.sum(), lambda x: x.sum(0), lambda x: x.softmax(-1), lambda x: x.T @ x]
)
def test_bits_do_not_depend_on_the_thread_count(f):
    data = np.random.default_rng(1).standard_normal((2003, 301)).astype(np.float32)
    results = [f(Tensor(data, device=device_for(threads=n))).numpy() for n in (1, 5)]
    np.testing.assert_array_equal(*results)


def test_a_panel_is_kept_between_tasks_but_not_between_launches():
    device, random = device_for(threads=16), np.random.default_rng(1)
    for _ in range(3):
        a, b = (random.integers(-4, 5, x).astype(np.float32) for x in [(900, 300), (300, 70)])
        product = Tensor(a, device=device) @ Tensor(b, device=device)
        assert "inherits" in paths(product, device.renderer.target)
        np.testing.assert_array_equal(product.numpy(), a @ b)


def test_few_rows_share_out_a_large_matrix_by_its_rows():
    random = np.random.default_rng(1)
    a, b = (random.integers(-4, 5, x).astype(np.float32) for x in [(7, 1531), (1531, 1409)])
    result = (Tensor(a) @ Tensor(b) + 1).relu()
    assert {"packed", "phases"} <= paths(result, describe_target())
    np.testing.assert_array_equal(result.numpy(), np.maximum(a @ b + 1, 0))


def attention_and_gradients(device):
    arrays = np.random.default_rng(1).standard_normal((3, 2, 300, 24)).astype(np.float32)
    q, k, v = (Tensor(x, device=device, requires_grad=True) for x in arrays)
    result = q.scaled_dot_product_attention(k, v, is_causal=True)
    return Tensor.cat(result, *result.square().sum().gradient(q, k, v)).numpy()


def test_the_gradient_of_attention(device):
    found = attention_and_gradients(device)
    np.testing.assert_allclose(found, attention_and_gradients("CPU"), atol=1e-4)


def test_the_bits_of_attentions_gradient_do_not_depend_on_the_thread_count():
    np.testing.assert_array_equal(*[attention_and_gradients(device_for(threads=n)) for n in (1, 5)])


def test_bits_do_not_depend_on_whether_few_threads_make_stores_stream():
    data = np.random.default_rng(1).standard_normal((203, 1001)).astype(np.float32)
    devices = [device_for(threads=n, l2_bytes=256 << 10, l3_bytes=256 << 10) for n in (1, 5)]
    results = [Tensor(data, device=device).softmax(-1).numpy() for device in devices]
    np.testing.assert_array_equal(*results)


@pytest.mark.stress
@pytest.mark.parametrize("name", CASES)
def test_no_plan_orders_a_sum_by_the_thread_count(name):
    f, *shapes = CASES[name]
    arrays = [np.random.default_rng(x).standard_normal(x).astype(np.float32) for x in shapes]
    devices = [device_for(threads=n, **SMALL_CACHES) for n in (1, 48)]
    results = [f(*[Tensor(x, device=device) for x in arrays]).numpy() for device in devices]
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_product_with_a_factor_that_is_broadcast_along_the_sum(dtype):
    a = (np.arange(24 * 128).reshape(24, 128) % 5).astype(dtype)
    b = (np.arange(33).reshape(1, 33) % 3).astype(dtype)
    product = Tensor(a).T @ Tensor(b).expand(24, 33)
    np.testing.assert_array_equal(product.numpy(), a.T @ np.broadcast_to(b, (24, 33)))


def result_of(f, device, *arrays):
    return np.array(f(*[xp.asarray(array, device=device) for array in arrays]))


ORDERINGS = {
    "sort": (np.sort, (20_011,), np.float64),
    "sort of rows": (np.sort, (5, 301), np.int32),
    "order": (lambda x: np.argsort(x, stable=True), (2, 4001), np.float32),
    "median": (np.median, (70_001,), np.float32),
    "median of a stack": (lambda x: np.median(x, 0), (6, 101), np.float64),
    "partition": (lambda x: np.sort(np.partition(x, 70)[:70]), (3001,), np.float64),
    "positions": (lambda x: np.flatnonzero(x > 900), (70_001,), np.float64),
    "search": (lambda x: np.searchsorted(np.arange(-99.0, 300), x), (3001,), np.float64),
}


@pytest.mark.parametrize("name", ORDERINGS)
def test_ordering(name, device):
    f, shape, dtype = ORDERINGS[name]
    x = np.random.default_rng(0).integers(-999, 999, shape).astype(dtype)
    np.testing.assert_array_equal(result_of(f, device, x), f(x))


@pytest.mark.parametrize(("shape", "dtype"), [((300_001,), np.bool_), ((3, 9001), np.float64)])
@pytest.mark.parametrize("f", [np.argmax, np.any, np.count_nonzero])
def test_a_long_mask_is_read_by_blocks(f, shape, dtype, device):
    x = np.zeros(shape, dtype)
    assert "lane bits" in paths(Tensor(x, device=device).any(-1), device.target)
    for place in (None, -1, 8999, 8192, 70, 0):
        x[..., place or 0] = place is not None
        reduce = lambda x: f(x > 0, axis=-1)
        np.testing.assert_array_equal(result_of(reduce, device, x), reduce(x))


def test_expensive_work_under_a_mask_is_skipped(device):
    x = np.random.default_rng(0).random(1001)
    tensor = Tensor(x, device=device)
    result = (tensor > 0.97).where(tensor.tan() ** 1.3, tensor)
    assert "lazy" in paths(result, device.target)
    np.testing.assert_allclose(result.numpy(), np.where(x > 0.97, np.tan(x) ** 1.3, x), 1e-14)


def test_work_that_is_the_same_for_every_element_stays_out_of_a_branch(device):
    tensor = Tensor(np.ones(1001), device=device)
    result = (tensor > 0.97).where(tensor * tensor[0].tan() ** 1.3, tensor)
    assert "lazy" not in paths(result, device.target)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_remainders_are_exact(dtype, device):
    random = np.random.default_rng(0)
    a, b = (random.normal(size=(2, 4000)) * 10.0 ** random.integers(-9, 9, (2, 4000))).astype(dtype)
    a[:1000] = b[:1000] * random.integers(-99, 99, 1000).astype(dtype)
    a[-49:], b[-49:] = np.reshape(
        np.meshgrid(*[[0, -0.0, np.inf, np.nan, 1e-44, 3e38, -1]] * 2), (2, -1)
    )
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(result_of(np.fmod, device, a, b), np.fmod(a, b))


def test_einsum_takes_the_cheapest_order():
    shapes = (90, 2), (2, 80), (80, 3), (3, 70), (70,)
    arrays = [whole_numbers(shape) for shape in shapes]
    result = Tensor.einsum("ab,bc,cd,de,e->a", *map(Tensor, arrays))
    products = [x for x in toposort(result.uop) if x.op is Op.MUL]
    assert sum(np.prod(x.shape) for x in products) == 3 * 70 + 80 * 3 + 2 * 80 + 90 * 2
    np.testing.assert_array_equal(result.numpy(), np.linalg.multi_dot(arrays))


def test_a_weight_that_meets_few_columns_is_fetched_ahead():
    device, choices = device_for(), Choices()
    x, weight = (Tensor(whole_numbers((rows, 384)), device=device) for rows in (64, 1536))
    build_program((weight @ x.T).schedule()[-1].ast, device.target, choices)
    assert choices.made["rows_ahead"].value > 0
