"""Attention and its gradient on a GPU give what float64 gives on the CPU.

Halves run on tensor cores, in the simulator and on a card. The sweeps with FMA run in the
simulator too, and on whichever OpenCL device there is.
"""

from functools import partial

import numpy as np
import pytest

from llgrad import Tensor, jit
from llgrad.engine import get_program
from llgrad.lower.attention_gradient import is_attention_gradient
from llgrad.opencl import attention, attention_gradient
from llgrad.opencl.target import Target
from llgrad.opencl.tensor_cores import has_tensor_cores
from support.machines import BF16, BULK, F16, HOPPER, WARPGROUPS, WARPS, Machine, on_the_device
from support.simulator import Simulator

F32 = np.dtype(np.float32)
TOLERANCES = {BF16: 3e-2, F16: 4e-3, F32: 2e-5}
attend = Tensor.scaled_dot_product_attention
slow = partial(pytest.param, marks=pytest.mark.stress)


@pytest.fixture
def _needs_a_device():
    """The simulator needs none."""
    yield
    Tensor.rand(1).realize()  # dropout leaves a write pending


@pytest.fixture(params=["simulator", slow("device")])
def plain(request, monkeypatch):
    """A machine with no tensor cores."""
    if request.param == "simulator":
        return Machine(Simulator(Target()), monkeypatch)
    return _without_tensor_cores(request, monkeypatch)


def _without_tensor_cores(request, monkeypatch):
    changes = {"compute_units": 1, "compute_capability": (0, 0), "has_warpgroups": False}
    return on_the_device(request, monkeypatch, **changes)


def operands(machine, batch, queries, keys, depth, width=None, heads=None, dtype=BF16):
    """The query, the key, the value, and a gradient for the result."""
    shared, width = batch if heads is None else (*batch[:-1], heads), width or depth
    shapes = [(queries, depth), (keys, depth), (keys, width), (queries, width)]
    batches = (batch, shared, shared, batch)
    return [machine.normal(*b, *shape, dtype=dtype) for b, shape in zip(batches, shapes)]


def differentiated(function, q, k, v, incoming, *masks):
    q, k, v = (x.clone().requires_grad_() for x in (q, k, v))
    with Tensor.train():
        result = function(q, k, v, *masks)
    return [result, *result.gradient(q, k, v, gradient=incoming)]


def check(machine, arrays, *masks, function=attend, **options):
    """Gives the source of the gradient's kernel."""
    function, tolerance = partial(function, **options), TOLERANCES[arrays[0].dtype]
    Tensor.manual_seed(1)
    found = differentiated(function, *map(machine.tensor, (*arrays, *masks)))
    (ast,) = [x.ast for x in Tensor.schedule(*found) if is_attention_gradient(x.ast)]
    Tensor.realize(*found)
    Tensor.manual_seed(1)
    wide = [Tensor(x, device="CPU") for x in (*[x.astype(np.float64) for x in arrays], *masks)]
    for actual, wanted in zip(found, differentiated(function, *wide)):
        assert actual.dtype == arrays[0].dtype
        np.testing.assert_allclose(actual.numpy().astype(float), wanted.numpy(), *[tolerance] * 2)
    return get_program(ast, machine.device.renderer).src


def band(q, k, v, device):
    device = "CPU" if q.device == "CPU" else device
    rows, keys = (Tensor.arange(x.shape[-2], device=device) for x in (q, k))
    return attend(q, k, v, (keys <= rows[:, None] - 5) & (keys > rows[:, None] - 70))


def hostile_bias(machine, queries, keys):
    bias = machine.normal(queries, keys, dtype=np.float32)
    bias[0], bias[1, :-5], bias[2, 7:], bias[3], bias[4, 9] = -1e30, -1e30, -np.inf, -np.inf, 1e30
    return bias


# On tensor cores


def test_causal_with_grouped_heads(either):
    arrays = operands(either, (1, 2), 136, 136, 64, heads=1)
    source = check(either, arrays, is_causal=True, enable_gqa=True)
    is_hopper = either.device.renderer.target.has_warpgroups
    assert (WARPGROUPS in source) == (BULK in source) == is_hopper != (WARPS in source)
    assert source.count("kernel void") == 2


@pytest.mark.parametrize(
    ("depth", "width", "phases"),
    [slow(20, 7, 6), slow(32, 32, 2), slow(80, 80, 2), slow(128, 128, 2), slow(256, 256, 3)],
)
def test_head_sizes(machine, depth, width, phases):
    source = check(machine, operands(machine, (2,), 70, 140, depth, width, dtype=F16))
    assert BULK in source and source.count("kernel void") == phases


@pytest.mark.stress
@pytest.mark.parametrize("block", attention_gradient.WARPGROUP_BLOCKS, ids=str)
def test_every_block(machine, block, monkeypatch):
    monkeypatch.setattr(attention_gradient, "WARPGROUP_BLOCKS", [block])
    assert BULK in check(machine, operands(machine, (2,), 384, 640, 64), is_causal=True)


@pytest.mark.stress
def test_a_bias_that_is_huge_or_hides_a_row(either):
    arrays = operands(either, (2,), 40, 90, 16, dtype=F16)
    assert "mma" in check(either, arrays, hostile_bias(either, 40, 90))


@pytest.mark.stress
def test_a_band_that_leaves_blocks_empty(machine):
    function = partial(band, device=machine.device)
    assert BULK in check(machine, operands(machine, (), 460, 256, 32), function=function)


@pytest.mark.stress
def test_dropout_and_padded_keys(machine):
    visible = np.arange(100) < np.array([100, 37])[:, None, None]
    assert BULK in check(machine, operands(machine, (2,), 70, 100, 32), visible, dropout_p=0.25)


@pytest.mark.stress
def test_operands_that_are_transposed_or_computed(machine):
    by_columns = lambda x: x.transpose(1, 2).contiguous().transpose(1, 2)
    turned = lambda q, k, v: attend(q * 2, by_columns(k), by_columns(v))
    source = check(machine, operands(machine, (2,), 40, 136, 64, dtype=F16), function=turned)
    assert BULK in source and source.count("kernel void") == 3


@pytest.mark.stress
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_lengths_that_change(machine, dtype):
    def step(q, k, v, incoming, n):
        parts = [x[:, :n] for x in (q, k, v, incoming)]
        return Tensor.stack(*differentiated(partial(attend, is_causal=True), *parts)).float().sum(2)

    arrays, fast = operands(machine, (2,), 150, 150, 16, dtype=dtype), jit(step)
    tensors, wide = list(map(machine.tensor, arrays)), [Tensor(x, device="CPU") for x in arrays]
    for n in (70, 80, 90, 150, 40):
        expected, tolerance = step(*[x.float() for x in wide], n).numpy(), 10 * TOLERANCES[dtype]
        np.testing.assert_allclose(fast(*tensors, n).numpy(), expected, tolerance, tolerance)


@pytest.mark.parametrize(("dtype", "features"), [(BF16, 64), (F16, 128), (F32, 64)], ids=str)
def test_full_sizes_on_a_card(gpu, dtype, features, monkeypatch):
    if not has_tensor_cores(gpu.target):
        pytest.skip("the device has no tensor cores")
    machine = Machine(gpu, monkeypatch)
    arrays = operands(machine, (2, 12), 1024, 1024, features, dtype=dtype)
    check(machine, arrays, is_causal=True)
    function, tensors = partial(attend, is_causal=True), list(map(machine.tensor, arrays))
    first, *others = (Tensor.stack(*differentiated(function, *tensors)).numpy() for _ in range(4))
    assert all(np.array_equal(first, other) for other in others)


# With FMA


@pytest.fixture(params=[0, 3])
def shares(request, monkeypatch):
    """Of the keys, in a single sweep. With 0, there are two sweeps."""
    monkeypatch.setattr(attention_gradient, "_shares", lambda *_: request.param)
    return request.param


@pytest.mark.parametrize("shares", [0, slow(1), 3], indirect=True)
def test_float32_that_leaves_every_tail(plain, shares):
    source = check(plain, operands(plain, (2,), 75, 141, 24, 7, dtype=F32), is_causal=True)
    assert ("barrier" in source.split("phase1")[1]) == (shares == 0)


@pytest.mark.oclgrind
def test_float32_on_the_device(request, monkeypatch):
    machine = _without_tensor_cores(request, monkeypatch)
    source = check(machine, operands(machine, (2,), 20, 37, 12, dtype=F32), is_causal=True)
    assert "barrier" not in source.split("phase1")[1]  # there is a single sweep


@pytest.mark.stress
def test_halves_without_tensor_cores(plain):
    arrays = operands(plain, (1, 2), 70, 70, 32, heads=1, dtype=F16)
    assert "mma" not in check(plain, arrays, enable_gqa=True, is_causal=True)


@pytest.mark.stress
def test_float32_with_a_bias_and_dropout(plain):
    arrays = operands(plain, (2,), 30, 50, 8, dtype=F32)
    check(plain, arrays, hostile_bias(plain, 30, 50), dropout_p=0.25)


@pytest.mark.stress
def test_float32_in_a_band(plain, shares):
    check(
        plain,
        operands(plain, (), 260, 128, 16, dtype=F32),
        function=partial(band, device=plain.device),
    )


@pytest.mark.stress
@pytest.mark.parametrize(
    "tiles", attention_gradient.TILINGS, ids=lambda x: attention_gradient._name(x.scores)
)
def test_every_tile(plain, tiles, monkeypatch):
    monkeypatch.setattr(attention_gradient, "TILINGS", [tiles])
    check(plain, operands(plain, (), 70, 90, 40, dtype=F32), is_causal=True)


@pytest.mark.stress
@pytest.mark.parametrize("tiling", attention.TILINGS, ids=range(len(attention.TILINGS)))
def test_every_tile_of_the_forward_pass(machine, tiling, monkeypatch):
    monkeypatch.setattr(attention, "TILINGS", [tiling])
    q, k, v, _ = operands(machine, (), 70, 90, 36, 40, dtype=F32)
    machine.check(partial(attend, is_causal=True), q, k, v, tolerance=TOLERANCES[F32])
    assert machine.uses(f"reqd_work_group_size({tiling.scores.items},") and machine.uses("shfl")


# Plans


def test_a_single_sweep_needs_enough_heads():
    shares = partial(attention_gradient._shares, target=Target(compute_units=132))
    assert (shares(2, 128), shares(96, 16), shares(768, 4)) == (0, 8, 1)


def _programs(target, length, features, dtype, **options):
    device = Simulator(target)
    tensors = [Tensor(np.empty((2, length, features), dtype), device=device) for _ in range(4)]
    items = Tensor.schedule(*differentiated(partial(attend, **options), *tensors))
    return items, [get_program(item.ast, device.renderer) for item in items]


@pytest.mark.parametrize(("target", "dtype"), [slow(HOPPER, BF16), (Target(), F32)])
def test_memory_is_linear_in_the_length(target, dtype):
    items, programs = _programs(target, 8192, 16, dtype, is_causal=True)
    stored = sum(x.size * x.dtype.itemsize for x in {x for item in items for x in item.bufs})
    assert stored + sum(sum(x.workspace) for x in programs) < 10 * 2 * 8192 * 16 * dtype.itemsize


@pytest.mark.stress
@pytest.mark.parametrize("features", [128, 200])
def test_wide_heads_fit_a_small_gpu(features):
    target = Target(max_items=256, local_bytes=32 << 10)
    items, programs = _programs(target, 512, features, F32)
    assert is_attention_gradient(items[-1].ast) and programs[-1].scratch <= target.local_bytes
