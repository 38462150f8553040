"""bfloat16 products by AMX and by AVX-512's dot products: emulated, and real where they exist."""

import ctypes
from dataclasses import replace
from functools import cache
from uuid import uuid4

import numpy as np
import pytest
from ml_dtypes import bfloat16

import llgrad
from llgrad import Tensor, jit
from llgrad.ir.verify import verify_loops
from llgrad.llvm.device import Cpu
from llgrad.llvm.loader import compile_object, load
from llgrad.llvm.plans import build_program
from llgrad.llvm.renderer import LlvmRenderer
from llgrad.llvm.target import describe_other_machine, describe_target
from llgrad.llvm.variants import vary
from llgrad.lower.choices import Choices
from support.cpu_paths import paths
from support.x86 import emulating

CACHES = {"cache_line": 64, "l1_bytes": 48 << 10, "l2_bytes": 256 << 10}
WIDE = {"vector_bytes": 64, "vector_registers": 32, "threads": 3, **CACHES}


def device_for(kind, wanted=None, **changes):
    """A device with guard pages, which notes its plans in `made`."""
    if kind.startswith("real"):
        host, device = describe_target(), Cpu()
        if not (host.has_matrix_tiles if kind == "real tiles" else "+avx512bf16" in host.features):
            pytest.skip("the host lacks these instructions")
        flags = {"has_matrix_tiles": kind == "real tiles", "has_fast_dots": True}
        device.target = replace(host, **WIDE | flags | changes)
        device.renderer = LlvmRenderer(device.target)
    else:
        flag = "has_matrix_tiles" if kind == "tiles" else "has_fast_dots"
        device = emulating(**WIDE | {flag: True} | changes)
    vary(device, None)
    device.made = {}

    def plan(kernel, _):
        program = build_program(kernel, device.target, choices := Choices(wanted))
        verify_loops(program)
        device.made |= {name.rpartition(".")[2]: x.value for name, x in choices.made.items()}
        return program

    device.renderer.plan = plan
    device.renderer.key += uuid4().hex  # no plan comes from a cache
    return device


def whole_numbers(shape):
    """Any order of summing these gives the same bits."""
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(np.float32)


def in_halves(device, *arrays):
    return [Tensor(x.astype(bfloat16), device=device) for x in arrays]


def rounded(tensor):
    return tensor.numpy().astype(bfloat16).astype(np.float32)


def channels_last(x):
    return x.permute(0, 3, 1, 2)


CASES = {
    "rows that overlap": (lambda a, b: a @ b, (129, 64), (64, 70)),
    "odd sizes": (lambda a, b: a @ b, (101, 77), (77, 213)),
    "a layer": (lambda x, w, b: x.linear(w.T, b).relu(), (70, 131), (90, 131), (90,)),
    "transposed left": (lambda a, b: a.T @ b, (203, 171), (203, 67)),
    "both transposed": (lambda a, b: a.T @ b.T, (65, 101), (131, 65)),
    "blocks of k": (lambda a, b: a @ b, (100, 4301), (4301, 70)),
    "few rows": (lambda x, w: x @ w.T, (20, 256), (320, 256)),
    "a long sum": (lambda a, b: a.T @ b, (20_011, 40), (20_011, 33)),
    "batches": (lambda a, b: a @ b, (3, 2, 50, 60), (2, 60, 70)),
    "computed factors": (lambda a, b: (a + 1) @ (b[::2, ::3] * 2 + 1), (91, 90), (180, 270)),
    "broadcast along k": (
        lambda a, b: Tensor.einsum("mij,ijn->mn", a.expand(40, 30, 3), b),
        (40, 30, 1),
        (30, 3, 9000),
    ),
    "convolution": (lambda x, w: x.conv2d(w, padding=1), (2, 24, 13, 14), (70, 24, 3, 3)),
    "strided convolution": (lambda x, w: x.conv2d(w, stride=2), (2, 40, 15, 15), (64, 40, 3, 3)),
    "channels last": (
        lambda x, w: channels_last(x).conv2d(channels_last(w)).permute(0, 2, 3, 1),
        (2, 12, 13, 40),
        (64, 3, 3, 40),
    ),
}
PLANS = {
    "rows that overlap": {"in_place": True},
    "few rows": {"in_place": True},
    "odd sizes": {"in_place": False},
}
KINDS = ["tiles", "dots", "real tiles", "real dots"]
FOR_ALL_KINDS = ("rows that overlap", "odd sizes")  # the rest differ only in how they are packed


@cache
def expected_of(name):
    f, *shapes = CASES[name]
    return rounded(f(*[Tensor(whole_numbers(shape)) for shape in shapes]))


@pytest.mark.parametrize(
    ("name", "kind"),
    [(x, kind) for x in CASES for kind in KINDS if "tiles" in kind or x in FOR_ALL_KINDS],
)
def test_product(name, kind):
    f, *shapes = CASES[name]
    device = device_for(kind)
    found = rounded(f(*in_halves(device, *map(whole_numbers, shapes))))
    assert {"paired": True, **PLANS.get(name, {})}.items() <= device.made.items()
    np.testing.assert_array_equal(found, expected_of(name))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("in_place", [False, True])
def test_special_values_are_kept(kind, in_place):
    a, b = np.ones((75, 64), np.float32), np.ones((64, 75), np.float32)
    a[3], a[40], a[70, -1], a[71, 0] = 2.0**-130, 2.0**-70, np.inf, np.nan
    b[:, 5], b[:, 40], b[:, 70], b[0, 71] = 2.0**100, 2.0**-70, 2.0**-131, np.inf
    device = device_for(kind, {"paired": True, "in_place": in_place})
    x, y = in_halves(device, a, b)
    with np.errstate(all="ignore"):
        expected = (a.astype(np.float64)[:, :, None] * b).sum(1).astype(np.float32)
    np.testing.assert_array_equal((x.float() @ y.float()).numpy(), expected)
    assert device.made["paired"] and device.made["in_place"] == in_place


@pytest.mark.parametrize("kind", ["tiles", "real tiles"])
def test_lengths_that_keep_changing(kind):
    device, step = device_for(kind), jit(lambda x, w: (x @ w).T @ x)
    weight = whole_numbers((64, 96)) // 3
    for length in (290, 301, 333, 512, 257, 1001):
        rows = whole_numbers((length, 64))
        found = rounded(step(*in_halves(device, rows, weight)))
        np.testing.assert_array_equal(found, ((rows @ weight).T @ rows).astype(bfloat16))
    assert device.made["paired"] and step.report().traces < 6


@pytest.mark.parametrize("kind", ["tiles", "real tiles"])
def test_gradients_under_autocast(kind):
    def gradients(device):
        shapes = (200, 70), (70, 1700)
        x, w = (Tensor(whole_numbers(x), device=device, requires_grad=True) for x in shapes)
        with llgrad.autocast():
            y = x @ w
        return Tensor.cat(*[g.flatten() for g in y.sign().mul(y).sum().gradient(x, w)]).numpy()

    device = device_for(kind)
    np.testing.assert_array_equal(gradients(device), gradients("CPU"))
    assert device.made["paired"]


@pytest.mark.parametrize("kind", ["tiles", "dots"])
def test_a_subnormal_number_changes_no_other_result(kind):
    """Which results share a tile may depend on the number of threads, and their bits must not."""
    random = np.random.default_rng(0)
    a, b = (random.normal(size=(64, 64)) * 2.0 ** random.integers(-9, 9, (64, 64)) for _ in "ab")
    device, results = device_for(kind, {"paired": True}), []
    for a[0] in (1, 1e-39):
        x, y = in_halves(device, a, b)
        results.append((x.float() @ y.float()).numpy()[1:])
    np.testing.assert_array_equal(*results)


def test_an_expensive_factor_that_is_packed_often_is_stored_first():
    device, (a, b) = device_for("tiles"), map(whole_numbers, [(40, 20, 3), (20, 3, 9000)])
    x, y = in_halves(device, a, b)
    result = Tensor.einsum("mij,ijn->mn", x.flip(2), y)
    assert paths(result, device.target) >= {"paired", "phases"}
    np.testing.assert_array_equal(rounded(result), np.einsum("mij,ijn->mn", a[:, :, ::-1], b))


@pytest.mark.skipif("x86" not in describe_target().triple, reason="names x86 processors")
@pytest.mark.parametrize(
    ("cpu", "has_tiles", "used"),
    [
        ("sapphirerapids", True, {"tdpbf16ps"}),
        ("sapphirerapids", False, set()),
        ("znver4", False, {"vdpbf16ps"}),
    ],
)
def test_llvm_has_the_instructions(cpu, has_tiles, used):
    renderer = LlvmRenderer(replace(describe_other_machine(cpu), has_matrix_tiles=has_tiles))
    (x,) = in_halves("CPU", whole_numbers((96, 96)))
    text = renderer.assembly(renderer.render(renderer.lower((x @ x).schedule()[-1].ast)))
    assert {name for name in ("tdpbf16ps", "vdpbf16ps") if name in text} == used


def test_another_librarys_configuration_of_the_tiles_is_restored():
    device = device_for("real tiles", threads=1)
    source = "\n".join(
        f"define void @{x}(ptr %p) {{ call void @llvm.x86.{x}(ptr %p) ret void }}"
        for x in ("ldtilecfg", "sttilecfg")
    )
    library, function = load(compile_object(source, device.target), device.target), ctypes.CFUNCTYPE
    put, get = (
        function(None, ctypes.c_char_p)(library.address(x + "tilecfg")) for x in ("ld", "st")
    )
    (x,) = in_halves(device, np.ones((96, 96)))
    for theirs in (bytes([1, *[0] * 15, 8, *[0] * 31, 3, *[0] * 15]), bytes(64)):
        put(theirs)
        assert ((x @ x).numpy() == 96).all() and device.made["paired"]
        get(found := ctypes.create_string_buffer(64))
        assert found.raw == theirs


@pytest.mark.parametrize("kind", ["tiles", "real tiles"])
def test_a_subnormal_number_counts_where_it_matters(kind):
    device = device_for(kind)
    cases = [  # the two terms of one sum, whose neighbours are all large
        [(2.0**-130, 2.0**127), (1, 1)],
        [(2.0**127, 2.0**-130), (1, 1)],
        [(2.0**-130, np.inf), (1, 1)],
        [(2.0**-63, 2.0**-62), (2.0**-64, 2.0**-64)],
        [(2.0**-60 + 2.0**-67, 2.0**-60 + 2.0**-67), (-(2.0**-60), 2.0**-60 + 2.0**-66)],
    ]
    for terms in cases:
        a, b = np.ones((64, 64)), np.ones((64, 64))
        a[37], b[2:, 41] = 0, 0
        a[37, :2], b[:2, 41] = np.transpose(terms)
        a[37, 2] = 1
        x, y = in_halves(device, a, b)
        assert (x.float() @ y.float()).numpy()[37, 41] == sum(p * q for p, q in terms) != 0
    assert device.made["paired"]


def test_bits_do_not_depend_on_the_thread_count():
    data, results = np.random.default_rng(0).normal(size=(2100, 130)), []
    for device in (device_for("tiles", threads=n) for n in (1, 7)):
        x, y = in_halves(device, data, data)
        results.append((x.float().T @ y.float()).numpy())
        assert device.made["paired"]
    np.testing.assert_array_equal(*results)
