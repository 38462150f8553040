"""Images between convolutions are stored with their channels last, where nobody can tell."""

import numpy as np
import pytest

from llgrad import Tensor, explain, jit
from llgrad.engine import lower_schedule_item
from llgrad.llvm import winograd
from llgrad.testing.interpreter import Interpreter

pytestmark = pytest.mark.usefixtures("by_winograd")


@pytest.fixture
def by_winograd(monkeypatch):
    monkeypatch.setattr(winograd, "DIRECT_CYCLES", 1e9)


def whole(*shape):
    numbers = np.random.default_rng(shape).integers(-1, 2, shape)
    return Tensor(numbers.astype(np.float32), device="CPU")


def stem(batch=1):
    return whole(batch, 3, 7, 9).conv2d(whole(43, 3, 3, 3), padding=1).relu()


def names(result):
    return [str(item).split()[0] for item in result.schedule()]


def assert_right(result):
    expected = Interpreter().estimate(result.uop)
    assert expected.admits(result.numpy()).all()


def residual(x):
    y = x.conv2d(whole(32, 43, 3, 3), padding=1).relu().conv2d(whole(43, 32, 3, 3), padding=1)
    return (x + y).relu().conv2d(whole(16, 43, 1, 1))


def test_a_residual_block_needs_no_kernel_to_pad_or_to_transpose():
    result = residual(stem(batch=3))
    assert names(result)[1:] == [
        "reduce_3x7x9x43_3x3x3",
        "reduce_3x7x9x32_43x3x3",
        "reduce_3x7x9x43_32x3x3",
        "reduce_3x16x63_43",
    ]
    assert_right(result)


def strided(x):
    y = x.conv2d(whole(64, 43, 1, 1)).relu()
    return y.conv2d(whole(16, 64, 3, 3), stride=2, padding=1)


def separable(x):
    return x.conv2d(whole(43, 1, 3, 3), groups=43, padding=1).relu().conv2d(whole(16, 43, 1, 1))


def unpadded(x):
    return x.conv2d(whole(16, 43, 3, 3)).max_pool2d(2).flatten(1) @ whole(96, 5)


@pytest.mark.parametrize("network", [strided, separable, unpadded])
def test_other_layers_follow(network):
    result = network(stem())
    assert "reduce_7x9x43_3x3x3" in names(result)
    assert_right(result)


def test_a_wide_depthwise_window_keeps_its_rows():
    result = stem().conv2d(whole(43, 1, 5, 5), groups=43, padding=2).conv2d(whole(16, 43, 1, 1))
    assert "reduce_43x7x9_5x5" in names(result)


def test_what_is_not_finite_is_computed_again_with_its_padding():
    x = np.ones((1, 16, 5, 6), np.float32)
    x[0, 3, 0, 0], x[0, 9, 4, 4] = np.inf, np.nan
    y = Tensor(x, device="CPU").conv2d(whole(16, 16, 1, 1).abs() + 1)
    result = y.conv2d(whole(16, 16, 3, 3).abs() + 1, padding=1).numpy()
    assert np.isposinf(result[0, :, :2, :2]).all() and np.isnan(result[0, :, 3:, 3:]).all()
    assert np.isfinite(result).sum() == 16 * (30 - 4 - 6)


def test_an_image_that_is_still_held_keeps_its_layout():
    x = stem()
    expected, result = Interpreter().estimate(x.uop), residual(x)
    assert "reduce_43x7x9_3x3x3" in names(result)
    result.realize()
    assert not x.schedule() and expected.admits(x.numpy()).all()


def test_a_schedule_may_be_dropped_halfway():
    result = residual(stem(batch=3))
    for item in result.schedule()[:2]:
        lower_schedule_item(item).run()
    assert_right(result)


def test_explain_gives_the_reason_and_the_line():
    def network(x, first, second):
        y = x.conv2d(first).relu()
        return y.conv2d(second)

    given = whole(1, 3, 7, 9), whole(43, 3, 1, 1), whole(16, 43, 3, 3)
    first, second = explain(jit(network), *given).kernels[-2:]
    assert "channels last" in first.reason
    assert [line.text for line in second.lines] == ["return y.conv2d(second)"]
