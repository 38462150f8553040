"""argmax and argmin read their operand once, and find the first extreme or the first NaN."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import llgrad.numpy as xp
from llgrad import Device, Tensor
from llgrad.ir.graph import toposort
from llgrad.ir.ops import Op
from llgrad.testing import check_program

RANDOM = np.random.default_rng(0)


def check(array, axis, names=("argmax", "argmin")):
    for name in names:
        found = getattr(xp, name)(xp.asarray(array), axis=axis)
        assert_array_equal(np.asarray(found), getattr(np, name)(array, axis=axis), strict=True)


@pytest.mark.skipif(not Device.default.renderer.folds_pairs, reason="it takes two passes here")
@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize("dtype", ["float16", "float64", "int8", "bool"])
def test_one_pass(dtype, axis):
    (item,) = Tensor(np.ones((300, 400), dtype)).argmax(axis).schedule()
    assert [node.arg for node in toposort(item.ast) if node.op is Op.RANGE_REDUCE] == [
        Op.ARGEXTREME
    ]


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((300_007,), 0), ((70, 301), 1), ((3000, 200), 0), ((500, 3), 1), ((3, 50, 70), None)],
)
def test_ties_nans_and_infinities(shape, axis):
    ties = RANDOM.integers(-20, 20, shape).astype(np.float32)
    if axis is None:
        ties = ties.transpose(0, 2, 1)
    with_nans = np.where(RANDOM.random(ties.shape) < 0.003, np.float32("nan"), ties)
    for array in (ties, with_nans, np.full_like(ties, -np.inf), ties * 0, ties.cumsum(axis or 0)):
        check(array, axis)


@pytest.mark.parametrize("dtype", ["float64", "int64", "uint64", "uint32", "uint8", "bool"])
def test_dtypes(dtype):
    array = RANDOM.integers(-3, 3, (40, 77)).astype(dtype)
    array[0] = 0
    check(array, 1, ["argmax"])
    check(array, 0, ["argmin"])


@pytest.mark.parametrize("plan", [0, 1, 2])
def test_fused_with_its_neighbours(plan):
    def program():
        x = Tensor(np.random.default_rng(1).integers(0, 4, (90, 3, 37)).astype(np.float32))
        yield (x[:, None, :, 0] - x[None, :20, :, 1]).square().sum(-1).argmin(1)
        yield x.argmax(2, keepdim=True) == Tensor.arange(37)
        yield x.permute(1, 0, 2)[:, ::2, 1:].flip(2).argmax()

    check_program(program, plan=plan)
