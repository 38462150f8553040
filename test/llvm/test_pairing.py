"""bfloat16 products by AMX and by AVX-512's dot products: emulated, and real where they exist."""

from dataclasses import replace

import numpy as np
import pytest
from ml_dtypes import bfloat16

from llgrad import Tensor
from llgrad.ir.verify import verify_loops
from llgrad.llvm.device import Cpu
from llgrad.llvm.plans import build_program
from llgrad.llvm.renderer import LlvmRenderer
from llgrad.llvm.target import describe_target
from llgrad.llvm.variants import vary
from llgrad.lower.choices import Choices
from support.x86 import emulating

WIDE = {"vector_bytes": 64, "vector_registers": 32, "l2_bytes": 256 << 10, "threads": 3}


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
    device.renderer.key += str(np.random.default_rng().random())  # no plan comes from a cache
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
    "whole tiles": (lambda a, b: a @ b, (128, 96), (96, 160)),
    "odd sizes": (lambda a, b: a @ b, (101, 77), (77, 213)),
    "a layer": (lambda x, w, b: x.linear(w.T, b).relu(), (70, 131), (90, 131), (90,)),
    "transposed left": (lambda a, b: a.T @ b, (203, 171), (203, 67)),
    "both transposed": (lambda a, b: a.T @ b.T, (65, 101), (131, 65)),
    "blocks of k": (lambda a, b: a @ b, (150, 3301), (3301, 140)),
    "few rows": (lambda x, w: x @ w.T, (20, 256), (320, 256)),
    "a long sum": (lambda a, b: a.T @ b, (20_011, 40), (20_011, 33)),
    "batches": (lambda a, b: a @ b, (3, 2, 50, 60), (2, 60, 70)),
    "computed factors": (lambda a, b: (a + 1) @ (b[::2, ::3] * 2 + 1), (91, 90), (180, 270)),
    "convolution": (lambda x, w: x.conv2d(w, padding=1), (2, 24, 13, 14), (70, 24, 3, 3)),
    "strided convolution": (lambda x, w: x.conv2d(w, stride=2), (2, 200, 15, 15), (64, 200, 3, 3)),
    "channels last": (
        lambda x, w: channels_last(x).conv2d(channels_last(w)).permute(0, 2, 3, 1),
        (2, 12, 13, 40),
        (64, 3, 3, 40),
    ),
}
KINDS = ["tiles", "dots", "real tiles", "real dots"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", CASES)
def test_product(name, kind):
    f, *shapes = CASES[name]
    arrays = list(map(whole_numbers, shapes))
    device = device_for(kind, {"paired": True})
    found = rounded(f(*in_halves(device, *arrays)))
    assert device.made["paired"]
    np.testing.assert_array_equal(found, rounded(f(*in_halves("CPU", *arrays))))
