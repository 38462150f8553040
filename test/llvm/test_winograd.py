"""3x3 convolutions by Winograd's method: its blocks, its tails, and values that aren't finite."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from llgrad import Device, Tensor, explain, jit
from llgrad.llvm import winograd
from llgrad.llvm.device import Cpu
from llgrad.llvm.renderer import LlvmRenderer
from llgrad.llvm.target import describe_target
from llgrad.llvm.variants import vary
from llgrad.testing.interpreter import Interpreter
from support.cpu_paths import paths

WIDE = {"vector_bytes": 64, "vector_registers": 32, "threads": 3}


def cpu(**changes):
    device = Cpu()
    device.target = replace(describe_target(None), **changes)
    device.renderer = LlvmRenderer(device.target)
    vary(device, None)  # guard pages
    return device


@pytest.fixture
def always(monkeypatch):
    """The method is used at sizes that are too small to gain from it."""
    monkeypatch.setattr(winograd, "DIRECT_CYCLES", 1e9)


def whole_numbers(*shape):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(np.float32)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def direct(x, weight, padding=1, groups=1):
    x = np.pad(x.astype(np.float64), [(0, 0), (0, 0), (padding, padding), (padding, padding)])
    windows = np.split(sliding_window_view(x, (3, 3), (2, 3)), groups, 1)
    pairs = zip(windows, np.split(weight, groups))
    return np.concatenate([np.einsum("bcyxij,kcij->bkyx", *pair) for pair in pairs], 1)


def computed(result, device):
    assert "winograd" in paths(result, device.target)
    return result.numpy()


@pytest.mark.parametrize("changes", [{}, WIDE], ids=["native", "wide"])
@pytest.mark.parametrize(
    "shape, outputs, padding, groups",
    [
        ((1, 16, 37, 45), 16, 1, 1),  # many tiles, which share the filters
        ((3, 147, 5, 7), 83, 1, 1),  # few, with a tail in every block
        ((2, 40, 4, 301), 38, 0, 2),
    ],
)
def test_whole_numbers_are_exact(shape, outputs, padding, groups, changes, always):
    device = cpu(**changes)
    x, weight = whole_numbers(*shape), whole_numbers(outputs, shape[1] // groups, 3, 3)
    expected, bias = direct(x, weight, padding, groups), whole_numbers(outputs)
    image, filters, shift, skip = (
        Tensor(array, device=device) for array in (x, weight, bias, np.float32(expected))
    )
    result = image.conv2d(filters, shift, groups, padding=padding)
    wanted = expected + bias[:, None, None]
    if groups == 1:  # the last kernel is still the convolution
        result, wanted = (result + skip).relu(), np.maximum(wanted + expected, 0)
    np.testing.assert_array_equal(computed(result, device), wanted)


def test_tiles_that_outgrow_the_cache_are_transformed_once(always):
    device = cpu(l2_bytes=1 << 14, **WIDE)
    x, weight = whole_numbers(3, 147, 5, 7), whole_numbers(83, 147, 3, 3)
    result = Tensor(x, device=device).conv2d(Tensor(weight, device=device), padding=1)
    assert paths(result, device.target) & {"phases", "inherits"} == {"phases"}
    np.testing.assert_array_equal(computed(result, device), direct(x, weight))


def test_channels_may_be_last(always):
    device, x, weight = cpu(), whole_numbers(2, 9, 10, 24), whole_numbers(20, 3, 3, 24)
    image, filters = (Tensor(y, device=device).permute(0, 3, 1, 2) for y in (x, weight))
    result = image.conv2d(filters).permute(0, 2, 3, 1).contiguous()
    expected = direct(x.transpose(0, 3, 1, 2), weight.transpose(0, 3, 1, 2), padding=0)
    np.testing.assert_array_equal(computed(result, device), expected.transpose(0, 2, 3, 1))


def test_the_gradient_by_the_image_uses_it_too(always):
    device, slope, weight = cpu(), whole_numbers(2, 24, 6, 7), whole_numbers(24, 17, 3, 3)
    x = Tensor.zeros(2, 17, 6, 7, device=device, requires_grad=True)
    result = x.conv2d(Tensor(weight, device=device), padding=1)
    (gradient,) = result.gradient(x, gradient=Tensor(slope, device=device))
    expected = direct(slope, weight.transpose(1, 0, 2, 3)[..., ::-1, ::-1])
    np.testing.assert_array_equal(computed(gradient, device), expected)


def test_what_is_not_finite_neither_spreads_nor_changes(always):
    device, x, weight = cpu(), whole_numbers(1, 16, 11, 12), whole_numbers(20, 16, 3, 3)
    x[0, 0, 2, 3], x[0, 5, 7, 8], x[0, 9, 10, 0], x[0, 1, 3, 4] = np.inf, np.nan, -np.inf, np.inf
    weight[17, 3, 1, 1] = np.inf
    result = Tensor(x, device=device).conv2d(Tensor(weight, device=device), padding=1)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(computed(result, device), direct(x, weight))


def test_a_transform_that_overflows_leaves_the_result_finite(always):
    device, x = cpu(), np.full((1, 16, 11, 12), 2.0**127, np.float32)
    weight = whole_numbers(20, 16, 3, 3) / 1024
    result = Tensor(x, device=device).conv2d(Tensor(weight, device=device), padding=1)
    np.testing.assert_array_equal(computed(result, device), direct(x, weight))


def test_the_oracle_allows_for_a_large_pixel_under_a_zero_tap(always):
    device, x, weight = cpu(), normal(1, 16, 11, 12), normal(20, 16, 3, 3)
    x[0, 0, 4, 4], weight[:, :, 1, 1] = 1e9, 0
    result = Tensor(x, device=device).conv2d(Tensor(weight, device=device), padding=1)
    estimate = Interpreter().estimate(result.uop)
    assert estimate.admits(computed(result, device)).all()
    assert estimate.radius[0, :, 8:].max() < 0.05


def test_the_bits_depend_on_no_number_of_threads():
    x, weight, results = normal(1, 160, 14, 14), normal(48, 160, 3, 3), []
    for device in (cpu(threads=1), cpu(threads=16)):
        result = Tensor(x, device=device).conv2d(Tensor(weight, device=device), padding=1)
        results.append(computed(result, device))
    np.testing.assert_array_equal(*results)
    np.testing.assert_allclose(results[0], direct(x, weight), atol=1e-4)


def test_a_batch_may_keep_changing():
    weight = whole_numbers(32, 32, 3, 3)
    layer = jit(lambda x, weight: x.conv2d(weight, padding=1))
    for batch in (2, 3, 5, 6, 7, 4):
        x = whole_numbers(batch, 32, 12, 12)
        result = layer(Tensor(x, device="CPU"), Tensor(weight, device="CPU"))
        np.testing.assert_array_equal(result.numpy(), direct(x, weight))


@pytest.mark.parametrize(
    "dtype, channels, size, settings",
    [
        ("float64", 64, 3, {}),
        ("float16", 64, 3, {}),
        ("float32", 3, 3, {}),
        ("float32", 64, 5, {}),
        ("float32", 64, 3, {"stride": 2}),
        ("float32", 64, 3, {"dilation": 2}),
    ],
)
def test_other_convolutions_are_direct(dtype, channels, size, settings):
    shapes = (1, channels, 28, 28), (64, channels, size, size)
    x, weight = (Tensor(np.ones(shape, dtype), device="CPU") for shape in shapes)
    assert "winograd" not in paths(x.conv2d(weight, **settings), Device["CPU"].target)


def test_numpy_code_is_direct():
    def convolve(x, weight):
        return np.einsum("cyxij,kcij->kyx", sliding_window_view(x, (3, 3), (1, 2)), weight)

    (kernel,) = explain(
        jit(convolve, device="CPU"), normal(64, 30, 30), normal(64, 64, 3, 3)
    ).kernels
    assert kernel.plan and not any("winograd" in name for name in kernel.plan)
