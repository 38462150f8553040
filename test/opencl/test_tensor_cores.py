"""Products and attention on tensor cores: in a simulator, and on a card if there is one.

Both plan for three compute units, so that at these sizes each group takes several tiles. The
products are of small integers, whose sums are exact in any order.
"""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pytest

from llgrad import Device, Tensor, jit
from llgrad.engine import get_program
from llgrad.lower.kernel import stores_of
from llgrad.opencl import contractions, driver, hopper, matrix_attention, warpgroups
from llgrad.opencl.device import OpenClRenderer
from llgrad.opencl.plans import build_program
from llgrad.opencl.tensor_cores import has_tensor_cores
from llgrad.opencl.tile_costs import MATRIX_SHAPES
from support.machines import AMPERE, BACKGROUND, BF16, BULK, F16, HOPPER, WARPGROUPS, WARPS, Machine
from support.simulator import Simulator

attend = Tensor.scaled_dot_product_attention
slow = partial(pytest.param, marks=pytest.mark.stress)


@pytest.fixture
def _needs_a_device():
    """The simulator needs none."""


# Contractions


@pytest.mark.parametrize(
    ("layout", "dtype"), [("nn", BF16), ("nt", F16), ("tn", F16), ("tt", BF16)]
)
def test_every_transposition(either, layout, dtype):
    either.check_product(136, 200, 72, layout, dtype)
    is_hopper = either.uses(WARPGROUPS)
    assert is_hopper == either.device.renderer.target.has_warpgroups != either.uses(WARPS)
    assert either.uses(BULK) == is_hopper != either.uses(BACKGROUND)


@pytest.mark.parametrize(
    "shape", [x if x.columns == 256 else slow(x) for x in warpgroups.SHAPES], ids=str
)
def test_every_warpgroup_tile(machine_for, shape, monkeypatch):
    monkeypatch.setattr(warpgroups, "SHAPES", [shape])
    monkeypatch.setattr(warpgroups, "SPLITS", [1])
    machine, number = machine_for(replace(HOPPER, compute_units=1)), sum(shape) // 64
    machine.check_product(
        2 * shape.rows + 8, 136, shape.columns - 8, "nt"[number % 2] + "tn"[number // 2 % 2]
    )
    assert machine.uses(f"m64n{shape.columns}k16")


@pytest.mark.stress
@pytest.mark.parametrize("shape", MATRIX_SHAPES, ids=str)
def test_every_warp_tile(machine_for, shape, monkeypatch):
    monkeypatch.setattr(contractions, "MATRIX_SHAPES", [shape])
    machine, k = machine_for(AMPERE), 3 * shape.depth + 8 * MATRIX_SHAPES.index(shape)
    machine.check_product(shape.rows + 4, k + 4, shape.columns - 4, "tt", F16)
    machine.check_product(shape.rows - 8, k, 2 * shape.columns + 8, "nn", F16)
    assert machine.uses(WARPS)


@pytest.mark.parametrize(("sizes", "layout"), [((131, 77, 67), "nn"), ((35, 37, 21), "tt")])
def test_odd_sizes(either, sizes, layout):
    either.check_product(*sizes, layout)
    assert either.uses(BULK) != either.uses(WARPS)


def test_a_long_sum_is_split(machine):
    machine.check_product(40, 4104, 24, "tn")
    assert machine.uses(BULK) and machine.phases == 2


def test_the_tail_of_k_spreads_no_infinity(either):
    a, b = either.integers(40, 88), np.ones((72, 48), BF16)
    a[3, :], a[5, 71], a[7, 0], a[9, 72] = np.inf, -np.inf, np.nan, np.nan
    either.check(lambda a, b: a[:, :72] @ b, a, b)


def test_prologues_and_epilogues_fuse(machine):
    shapes = (2, 72, 136), (136, 200), (200,), (2, 72, 200)
    x, w, bias, residual = (machine.integers(*shape) for shape in shapes)
    layer = lambda x, w, bias, residual: x.relu().linear(w, bias).gelu("tanh") + residual
    machine.check(layer, x, w, bias, residual, tolerance=1e-2)
    assert machine.uses(WARPGROUPS) and len(machine.sources) == machine.phases == 1


def test_a_computed_factor_that_is_used_often_is_packed(machine):
    machine.check(lambda a, b: (a * 2) @ b, machine.integers(64, 72), machine.integers(72, 328))
    assert machine.phases == 2 and not machine.uses(BACKGROUND)


def test_sums_that_are_not_rounded(machine):
    a, b = machine.integers(72, 64) * 16, machine.integers(64, 104) + 16
    machine.check(lambda a, b: a.float() @ b.float() + 1, a.astype(BF16), b.astype(BF16))
    assert machine.uses(WARPGROUPS)


def test_heads_that_are_not_contiguous(machine):
    x, w = machine.integers(2, 3, 128, 64), machine.integers(192, 40)
    machine.check(lambda x, w: x.transpose(1, 2).reshape(2, 128, 192) @ w, x, w)
    machine.check(lambda x, w: x[:, 1:, ::-1] @ w[8:72], x, w)
    assert machine.uses("tensor.4d") and machine.uses(BACKGROUND)


def test_an_update_in_place_reaches_each_element_once(machine):
    a, b, total = machine.integers(72, 64), machine.integers(64, 88), machine.integers(72, 88)
    result = machine.tensor(total).realize()
    result += machine.tensor(a) @ machine.tensor(b)
    np.testing.assert_array_equal(result.numpy(), total + (a @ b).astype(BF16))
    assert machine.uses(WARPGROUPS)


def test_sizes_that_change(machine):
    a, b = machine.integers(150, 64), machine.integers(64, 72)
    first_rows = jit(lambda a, b, count: (a[:count] @ b).float().sum(0))
    tensors = machine.tensor(a), machine.tensor(b)
    for count in (70, 80, 90, 150, 3):
        expected = (a[:count] @ b).sum(0)
        np.testing.assert_array_equal(first_rows(*tensors, count).numpy(), expected)
    assert any("ulong p" in source and BULK in source for source in machine.sources)


@pytest.mark.parametrize("stride", [1, slow(2)])
def test_a_convolution_and_its_gradients(machine, stride):
    def convolve(x, w):
        x.requires_grad = w.requires_grad = True
        result = x.conv2d(w, stride=stride, padding=1)
        gradients = result.gradient(x, w, gradient=result.detach().sign())
        return Tensor.cat(*[part.flatten() for part in (result, *gradients)])

    machine.check(convolve, machine.integers(8, 16, 5, 6), machine.integers(24, 16, 3, 3))
    assert sum(WARPGROUPS in source for source in machine.sources) >= 3
    assert not machine.uses(WARPS) or stride > 1


def test_plans_suit_the_shape():
    def phases(m, k, n):
        product = Tensor(np.empty((m, k), F16)) @ Tensor(np.empty((k, n), F16))
        program = build_program(product.schedule()[-1].ast, replace(HOPPER, compute_units=132))
        return [phase.arg for phase in program.src]

    assert phases(8192, 768, 3072) == [(132, 384)]
    assert len(phases(256, 8192, 256)) == 2
    assert phases(64, 64, 64)[0].items <= 128


def test_layers_hand_halves_to_each_other():
    device = Simulator(replace(HOPPER, compute_units=132))
    x, w, bias = (
        Tensor(np.empty(s, BF16), device=device) for s in ((4, 512, 512), (512, 512), 512)
    )
    heads = x.layernorm().linear(w, bias).reshape(4, 512, 8, 64).transpose(1, 2)
    mixed = attend(heads, heads, heads).transpose(1, 2).reshape(x.shape)
    items = (x + mixed.linear(w, bias)).layernorm().schedule()
    assert all(statement.src[0].dtype == BF16 for x in items for statement in stores_of(x.ast))
    sources = [get_program(item.ast, device.renderer).src for item in items]
    assert [WARPGROUPS in source for source in sources] == [False, True, True, True, False]


# Other kernels that only a simulator or a card runs in good time


@pytest.mark.parametrize("dtype", [np.float32, slow(np.int64)])
def test_radix_sort_of_wide_keys(machine, dtype, monkeypatch):
    monkeypatch.setattr("llgrad.opencl.ordered.LEAST_RADIX", 0)
    monkeypatch.setattr("llgrad.opencl.ordered.ITEMS", 1)
    x = machine.random.integers(-(1 << 62), 1 << 62, 4000).astype(dtype)
    x[::7], x[5] = x[0], np.nan if dtype == np.float32 else np.iinfo(dtype).max
    machine.check(lambda x: x.argsort(descending=True), x)
    assert machine.phases == 3 * x.itemsize


def test_rounding_and_sigmoid_in_ptx(either):
    x = np.float32([0, -0.0, 1.00390625, 1.01171875, 1e-40, 3.4e38, np.inf, np.nan, -100, -80, 20])
    either.check(lambda x: x.cast(BF16), x)
    got = either.tensor(x).sigmoid().numpy()
    np.testing.assert_allclose(got, 1 / (1 + np.exp(-x.astype(np.float64))), 5e-7, 1e-44)
    assert either.uses("bf16x2") and either.uses("rcp.approx")


# Attention


def check_attention(machine, shapes, *masks, dtype=BF16, **options):
    arrays = [machine.normal(*shape, dtype=dtype) for shape in shapes]
    tolerance = 2e-2 if dtype == BF16 else 3e-3
    result = machine.check(lambda *x: attend(*x, **options), *arrays, *masks, tolerance=tolerance)
    assert machine.uses("ex2.approx") and len(machine.sources) == 1
    assert machine.uses(WARPGROUPS) == machine.device.renderer.target.has_warpgroups
    return result


def test_causal_attention_with_grouped_heads(either):
    shapes = (1, 2, 200, 64), (1, 1, 200, 64), (1, 1, 200, 64)
    check_attention(either, shapes, is_causal=True, enable_gqa=True)


@pytest.mark.parametrize(
    ("depth", "width"),
    [(80, 80), (20, 7), *[slow(x, x) for x in (32, 96, 128)]],
)
def test_head_sizes(either, depth, width):
    check_attention(either, [(2, 70, depth), (2, 140, depth), (2, 140, width)], dtype=F16)


@pytest.mark.stress
@pytest.mark.parametrize("features", [160, 192, 256])
def test_large_heads(machine, features):
    check_attention(machine, [(2, 200, features)] * 3, is_causal=True)


@pytest.mark.stress
@pytest.mark.parametrize("block", matrix_attention.WARPGROUP_BLOCKS, ids=str)
def test_every_block(machine, block, monkeypatch):
    monkeypatch.setattr(matrix_attention, "WARPGROUP_BLOCKS", [block])
    check_attention(machine, [(3, 520, 64)] * 3, is_causal=True)


def test_scores_that_are_not_finite_or_huge(either):
    bias = either.normal(2, 19, 145, dtype=np.float32)
    bias[1, 0], bias[1, 1, :140], bias[1, 2, 144], bias[1, 3, 0] = -np.inf, -np.inf, np.inf, np.nan
    bias[1, 4], bias[1, 5, 77] = np.finfo(np.float32).min, 1e30
    result = check_attention(either, [(2, 19, 16), (2, 145, 16), (2, 145, 16)], bias, dtype=F16)
    assert not result[1, 0].any() and np.isnan(result[1, 2:4]).all()
    assert np.isfinite(result[1, [1, 4, 5]]).all()


def test_a_band_that_leaves_rows_with_no_key(machine):
    def banded(q, k, v):
        device = "CPU" if q.device == "CPU" else machine.device
        rows, keys = (Tensor.arange(x.shape[-2], device=device) for x in (q, k))
        return attend(q, k, v, (keys <= rows[:, None] - 5) & (keys > rows[:, None] - 70))

    arrays = [machine.normal(n, 32) for n in (460, 256, 256)]
    result = machine.check(banded, *arrays, tolerance=2e-2)
    assert not result[:5].any() and not result[330:].any() and machine.uses(WARPGROUPS)


def test_keys_that_are_transposed_and_queries_that_are_computed(machine):
    arrays = machine.normal(2, 40, 64), machine.normal(2, 64, 136), machine.normal(2, 64, 136)
    turned = lambda q, k, v: attend(q * 2, k.transpose(1, 2), v.transpose(1, 2))
    machine.check(turned, *arrays, tolerance=2e-2)
    assert machine.uses(WARPGROUPS)


@pytest.mark.parametrize("heads", [slow(2), 8])
def test_one_query_splits_a_growing_cache(machine_for, heads):
    machine = machine_for(replace(HOPPER, compute_units=8))
    step = lambda q, k, v, n: attend(q, k[:, :n], v[:, :n], enable_gqa=True)
    arrays = [machine.normal(*shape) for shape in ((heads, 1, 64), (2, 600, 64), (2, 600, 64))]
    tensors, fast = [machine.tensor(array) for array in arrays], jit(step)
    for n in (530, 531, 2):
        expected = step(*[Tensor(array, device="CPU") for array in arrays], n).float()
        np.testing.assert_allclose(fast(*tensors, n).float().numpy(), expected.numpy(), 2e-2, 2e-2)
    assert machine.phases == 2 and BULK in machine.sources[-1]


def test_weights_are_rounded_only_if_the_result_is(machine):
    arrays = [machine.normal(20, 16) for _ in range(3)]
    machine.check(lambda *x: attend(*[a.float() for a in x]), *arrays, tolerance=1e-5)
    assert not machine.uses("mma")


# Drivers

PTX = b".version 8.7\n.target sm_90, texmode_independent\n.entry a()\n{\n//sm_90a setmaxnreg;\n}\n"


def test_retargeting():
    lines = hopper.retarget(PTX + b".entry b()\n{\n}").decode().splitlines()
    assert lines[1] == ".target sm_90a, texmode_independent"
    assert lines[2:] == [
        ".entry a()",
        ".minnctapersm 1",
        "{",
        "setmaxnreg;",
        "}",
        ".entry b()",
        "{",
        "}",
    ]


@pytest.fixture
def context_of(monkeypatch):
    """Stands in for a driver that gives one binary, and may refuse to load it again."""

    def install(binary, refuses):
        def program(context, *code):
            def build(*_, **__):
                if refuses and len(code) > 1:
                    raise cl.RuntimeError("invalid binary")
                return SimpleNamespace(binaries=[binary])

            return SimpleNamespace(build=build)

        monkeypatch.setattr(cl, "Program", program)
        monkeypatch.setattr("llgrad.opencl.entries.find_entry", lambda *_: None)
        return SimpleNamespace(devices=[])

    return install


@pytest.mark.parametrize(
    ("binary", "refuses", "expected"),
    [
        (PTX, False, True),
        (PTX, True, False),
        (PTX.replace(b"8.7", b"8.4"), False, False),
        (b"\x7fELF", False, False),
    ],
    ids=["willing", "refusing", "old", "opaque"],
)
def test_a_driver_decides_on_warpgroups(binary, refuses, expected, context_of):
    context, unknown = context_of(binary, refuses), replace(HOPPER, has_warpgroups=False)
    assert driver.with_warpgroups(context, unknown).has_warpgroups == expected
    assert driver.with_warpgroups(context, AMPERE) == AMPERE


def test_a_kernel_that_the_driver_refuses_gets_the_next_best_code(context_of):
    x = Tensor(np.empty((1024, 1024), F16))
    renderer = OpenClRenderer(replace(HOPPER, name="refusing"), context_of(PTX, True))
    ast = (x @ x).schedule()[-1].ast
    assert WARPGROUPS in renderer.render(renderer.lower(ast))
    program = get_program(ast, renderer)
    assert WARPS in program.src and WARPGROUPS not in program.src and program.target == renderer.key


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_full_sizes_on_a_card(gpu, dtype, monkeypatch):
    if not has_tensor_cores(gpu.target):
        pytest.skip("the device has no tensor cores")
    machine = Machine(Device[Device.GPU], monkeypatch)
    for sizes, layout in (
        ((4096, 768, 3072), "nt"),
        ((768, 4096, 768), "tn"),
        ((2001, 1031, 1501), "nn"),
    ):
        machine.check_product(*sizes, layout, dtype)
    machine.sources.clear()
    check_attention(machine, [(4, 12, 1000, 64)] * 3, dtype=dtype, is_causal=True)
