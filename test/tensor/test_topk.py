"""The first few of a long row are selected from its blocks, and are those that a sort gives."""

import numpy as np
import pytest

from llgrad import Tensor
from llgrad.ir.graph import toposort
from llgrad.ir.ops import Op


@pytest.mark.parametrize(
    ("shape", "axis", "count", "dtype", "largest"),
    [
        ((2, 1301), 1, 5, np.float32, True),
        ((777, 3), 0, 1, np.uint8, False),
        ((1024,), 0, 4, np.bool_, True),
    ],
)
def test_ties_keep_their_order(shape, axis, count, dtype, largest):
    x = np.random.default_rng(0).integers(0, 200, shape).astype(dtype)
    values, positions = Tensor(x).topk(count, axis, largest)
    assert (
        max(n.shape[-1] for n in toposort(positions.uop) if n.op is Op.ARGSORT) < shape[axis] // 4
    )
    order = (x * (-1.0 if largest else 1.0)).argsort(axis, kind="stable").take(range(count), axis)
    np.testing.assert_array_equal(positions.numpy(), order)
    np.testing.assert_array_equal(values.numpy(), np.take_along_axis(x, order, axis))


def test_nan_is_greatest_and_padding_is_never_chosen():
    x = np.full(1001, np.nan, np.float32)
    x[1000] = 1
    assert Tensor(x).topk(3, largest=False)[1].tolist() == [1000, 0, 1]
    assert Tensor(x).topk(3)[1].tolist() == [0, 1, 2]


def test_the_gradient_reaches_only_the_chosen():
    x = Tensor(np.arange(600, dtype=np.float32) % 300, requires_grad=True)
    (gradient,) = x.topk(2)[0].sum().gradient(x)
    assert np.flatnonzero(gradient.numpy()).tolist() == [299, 599]
