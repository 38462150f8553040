"""Maps, reductions, rows and transposes, at sizes that leave work-items without a point.

Each case names the phases that it should get, so that it keeps reaching the plan that it is for.
"""

from dataclasses import replace

import numpy as np
import pytest

from llgrad import Tensor, dtypes
from llgrad.engine.compiler import get_program
from llgrad.ir.graph import toposort
from llgrad.ir.ops import Op
from llgrad.ir.verify import verify_loops
from llgrad.lower.kernel import find
from llgrad.opencl import layout, transposes
from llgrad.opencl.device import OpenClRenderer
from llgrad.opencl.plans import build_program
from llgrad.opencl.target import Target

pytestmark = pytest.mark.oclgrind
stress = pytest.mark.stress  # PoCL takes a second over a kernel with barriers

RANDOM = np.random.default_rng(0)
HOPPER = Target(compute_units=132, compute_capability=(9, 0))


@pytest.fixture(autouse=True)
def small_device(gpu, monkeypatch):
    """A device that small arrays fill, with the smallest work-groups that GPUs have."""
    target = replace(gpu.target, compute_units=1, max_items=256)
    monkeypatch.setattr(gpu, "renderer", OpenClRenderer(target, gpu.renderer.context))


def values(*shape, dtype=np.float32):
    """Small integers, whose sums are exact in any order."""
    return RANDOM.integers(-3, 4, shape).astype(dtype)


def run(function, *arrays):
    """A function's result, and its last program."""
    inputs = [Tensor(array, device="OPENCL") for array in arrays]
    result = function(*inputs)
    renderer = inputs[0].uop.buffer.device.renderer
    ast = result.schedule()[-1].ast
    verify_loops(build_program(ast, renderer.target))
    return function(*inputs).numpy(), get_program(ast, renderer)


def check(function, *arrays):
    result, program = run(function, *arrays)
    np.testing.assert_array_equal(result, function(*arrays))
    return program


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


@pytest.mark.parametrize(
    ("shape", "dtype", "access"),
    [
        ((20_004,), "float32", "float4*"),
        ((20_003,), "float32", None),
        pytest.param((33, 258), "float32", "float2*", marks=stress),
        pytest.param((67, 5, 64), "float16", "uint4*", marks=stress),
        pytest.param((5002,), "int64", "long2*", marks=stress),
        pytest.param((3, 1, 7), "int8", None, marks=stress),
    ],
)
def test_maps_move_vectors_where_they_are_aligned(shape, dtype, access):
    source = check(
        lambda x, y: x * y + x, values(*shape, dtype=dtype), values(shape[-1], dtype=dtype)
    ).src
    assert access in source if access else "*(global" not in source


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[1:, 1:-3] + x[:-1, 4:],
        pytest.param(lambda x: x[::-2, ::-3] + 1, marks=stress),
        pytest.param(lambda x: x[:, 4:] > x[:, :1], marks=stress),
    ],
)
def test_maps_of_views(function):
    check(function, values(61, 100))


@pytest.mark.parametrize(
    ("shape", "axes", "phases"),
    [
        ((70_001,), 0, 2),
        ((37, 301), 1, 1),
        ((301, 36), 0, 1),
        ((9001, 5), 0, 2),
        pytest.param((1001,), 0, 1, marks=stress),
        pytest.param((3, 40_004), 1, 2, marks=stress),
        pytest.param((2051, 11), 1, 1, marks=stress),
        pytest.param((7, 2052), 0, 1, marks=stress),
        pytest.param((9, 5, 7, 7), (0, 2, 3), 1, marks=stress),
        pytest.param((401, 2, 100), (0, 2), 2, marks=stress),
        pytest.param((3, 50, 12), 1, 1, marks=stress),
        pytest.param((9, 2, 11, 3), (1, 3), 1, marks=stress),
    ],
)
def test_sums(shape, axes, phases):
    assert len(check(lambda x: (x + 1).sum(axes), values(*shape)).grids) == phases


@stress
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "float16", "float64", "bfloat16"])
def test_teams_combine_every_dtype(dtype):
    x = np.minimum(values(5, 203), np.arange(-2, 3)[:, None])
    x = np.maximum(x, 0 if dtype in ("bool", "uint64") else -3)
    check(lambda x: x.max(1), x.astype(dtypes.bfloat16 if dtype == "bfloat16" else dtype))


@stress
def test_a_team_keeps_nan():
    x = values(3, 1003)
    x[1, 1002] = np.nan
    check(lambda x: x.min(1), x)


@stress
@pytest.mark.parametrize("shape", [(37, 203), (203, 36)])
def test_a_matrix_times_a_vector(shape):
    check(lambda a, b: a @ b, values(*shape), values(shape[1]))
    check(lambda a, b: b @ a, values(*shape), values(shape[0]))


@stress
def test_a_long_reduction_within_another_gets_its_own_phase():
    assert len(check(lambda x: x.sum(1).max(), values(70, 101)).grids) == 2
    assert len(check(lambda x: x.sum(1).max(), values(701, 3)).grids) == 1


def weighted_mean(w, x):
    return (w[..., None] * x).sum(-2) / w.sum(-1)[..., None]


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (weighted_mean, [(3, 203), (3, 203, 12)]),
        pytest.param(weighted_mean, [(3, 36), (3, 36, 36)], marks=stress),
        pytest.param(weighted_mean, [(301,), (301, 7)], marks=stress),
        pytest.param(weighted_mean, [(9001,), (9001, 5)], marks=stress),
        pytest.param(lambda w, x: (x * (w - w.max())).sum(1), [(203,), (9, 203)], marks=stress),
        pytest.param(lambda w, x: x.sum(1) - w.max(), [(37,), (37, 37)], marks=stress),
    ],
)
def test_few_long_reductions_get_teams_though_they_share_another(function, shapes):
    arrays = [abs(values(*shape)) for shape in shapes]
    ast = function(*[Tensor(x, device="OPENCL") for x in arrays]).schedule()[-1].ast
    assert (
        len(find(Op.RANGE_REDUCE, toposort(ast))) == 2
        and not layout.WorkLayout(ast, HOPPER).serial_folds
    )
    check(function, *arrays)


@pytest.mark.parametrize(
    ("shape", "is_held"),
    [
        ((67, 203), True),
        pytest.param((5, 1028), True, marks=stress),
        pytest.param((2051, 10), True, marks=stress),
        pytest.param((2051, 3), True, marks=stress),
        pytest.param((3, 7), True, marks=stress),
        pytest.param((2, 17_001), False, marks=stress),
    ],
)
def test_softmax_reads_a_row_once_if_it_fits_in_registers(shape, is_held):
    x = RANDOM.normal(size=shape).astype(np.float32)
    result, program = run(lambda x: x.softmax(-1), x)
    np.testing.assert_allclose(result, softmax(x.astype(float)), rtol=1e-5)
    assert ("for (" not in program.src) == is_held


@stress
def test_layer_normalization():
    x, weight = RANDOM.normal(3, 1, (70, 260)).astype(np.float32), values(260)
    result, program = run(lambda x, weight: x.layernorm(eps=0) * weight, x, weight)
    expected = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True) * weight
    np.testing.assert_allclose(result, expected, atol=1e-5)
    assert len(program.grids) == 1


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((67, 131), "float32"),
        pytest.param((132, 68), "float32", marks=stress),
        pytest.param((3, 17, 40), "float64", marks=stress),
        pytest.param((72, 24), "int8", marks=stress),
        pytest.param((2001, 3), "float32", marks=stress),
    ],
)
def test_transposes_go_through_local_memory(shape, dtype, monkeypatch):
    monkeypatch.setattr(transposes, "CACHED", 0)
    x = values(*shape, dtype=dtype)
    swap = lambda x: x.transpose(-1, -2) if isinstance(x, Tensor) else x.swapaxes(-1, -2)
    program = check(lambda x, y, z: swap(x) * swap(y) + z, x, x[::-1], swap(x))
    assert "barrier" in program.src


@stress
def test_long_sums_keep_their_accuracy(monkeypatch):
    monkeypatch.setattr(layout, "LONGEST_SUM", 64)
    x = np.full(150_001, 0.1, np.float32)
    result, program = run(lambda x: x.sum(), x)
    assert program.grids[0].tasks >= len(x) // 256 // 64
    np.testing.assert_allclose(result, x.sum(dtype=float), rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int64", "bool"])
def test_warps_exchange_values_directly_where_there_is_ptx(dtype):
    ast = Tensor(values(4000, 64, dtype=dtype), device="OPENCL").max(1).schedule()[-1].ast
    verify_loops(build_program(ast, HOPPER))
    renderer = OpenClRenderer(HOPPER, None)
    source = renderer.render(renderer.lower(ast))
    assert "shfl.sync" in source and "barrier" not in source


def test_a_sum_that_reads_no_row_leaves_the_rows_to_be_read_along():
    logits = Tensor(np.zeros((512, 3001), np.float32), device="OPENCL", requires_grad=True)
    loss = logits.log_softmax(-1).mean()
    plan = layout.WorkLayout(loss.gradient(logits)[0].schedule()[-1].ast, HOPPER)
    assert plan.folds and plan.rest and not plan.is_across


@pytest.mark.parametrize("items", [1, 64])
def test_groups_respect_the_device(items):
    target = Target(max_items=items)
    x = Tensor(np.zeros((2000, 3000), np.float32), device="OPENCL")
    for result in (x + 1, x.sum(), x.sum(0), x.softmax(-1), x.T + 1):
        program = build_program(result.schedule()[-1].ast, target)
        assert all(phase.arg.items <= items for phase in program.src)


def test_many_reductions_fit_in_local_memory():
    x = Tensor(np.zeros(8000), device="OPENCL")
    ast = sum((x + k).max() for k in range(8)).schedule()[-1].ast
    areas = find(Op.SCRATCH, toposort(build_program(ast, Target())))
    assert len(find(Op.RANGE_REDUCE, toposort(ast))) == 8
    assert 0 < sum(area.arg.length * area.dtype.itemsize for area in areas) <= 16 << 10
