"""Attention's gradient as one kernel gives what the separate operations give."""

import math

import numpy as np
import pytest

import llgrad
from llgrad import Device, Tensor, jit
from llgrad.engine import get_program
from llgrad.lower.attention_gradient import is_attention_gradient
from llgrad.testing import check_program

on_cpu = pytest.mark.skipif(Device.default.name != "CPU", reason="test/opencl has those for a GPU")
attention = Tensor.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def no_write_is_left_pending():
    yield
    Tensor.rand(1).realize()


def arrays(batch, queries, keys, depth, width=None, dtype=np.float32, heads=None):
    """The query, the key, the value, and a gradient for the result."""
    random, width = np.random.default_rng(0), width or depth
    shared = batch if heads is None else (*batch[:-1], heads)
    shapes = [(queries, depth), (keys, depth), (keys, width), (queries, width)]
    batches = (batch, shared, shared, batch)
    return [random.standard_normal((*b, *s)).astype(dtype) for b, s in zip(batches, shapes)]


def written_out(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, enable_gqa=False):
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.transpose(-1, -2) / math.sqrt(q.shape[-1])
    visible = Tensor(np.tri(*scores.shape[-2:], dtype=bool) | (not is_causal))
    if attn_mask is not None and attn_mask.dtype == bool:
        visible = visible & attn_mask
    elif attn_mask is not None:
        scores = scores + attn_mask
    seen = visible.any(-1, keepdim=True)
    weights = (visible | ~seen).where(scores, -math.inf).softmax(-1) * seen
    return weights.dropout(dropout_p).contiguous() @ v


def differentiated(function, given, **options):
    """The result and the gradients, still pending."""
    *leaves, incoming = [Tensor(x, requires_grad=at < 3) for at, x in enumerate(given)]
    Tensor.manual_seed(1)
    with Tensor.train():
        result = function(*leaves, **options)
    return [result, *result.gradient(*leaves, gradient=incoming)]


def is_fused(tensors):
    return any(is_attention_gradient(item.ast) for item in Tensor.schedule(*tensors))


def check(given, tolerance=2e-5, function=attention, reference=written_out, **options):
    found = differentiated(function, given, **options)
    assert is_fused(found) or Device.default.name != "CPU"  # a GPU leaves out some shapes
    Tensor.realize(*found)
    expected = differentiated(reference, [x.astype(np.float64) for x in given], **options)
    for actual, wanted in zip(found, expected):
        np.testing.assert_allclose(actual.numpy(), wanted.numpy(), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("shape", "causal"),
    [
        (((2, 8), 256, 256, 32), True),
        (((2,), 131, 77, 24, 7), True),
        (((), 33, 201, 5, 130), False),
        (((3,), 17, 3, 2), False),
    ],
)
def test_shapes(shape, causal):
    check(arrays(*shape), is_causal=causal)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 4e-3), (np.float64, 1e-13)])
def test_dtypes(dtype, tolerance):
    check(arrays((2,), 40, 70, 16, dtype=dtype), tolerance)


def test_grouped_heads():
    check(arrays((2, 6), 35, 35, 8, heads=2), is_causal=True, enable_gqa=True)


def test_a_mask_that_hides_whole_rows():
    visible = np.random.default_rng(1).random((70, 150)) < 0.5
    visible[3], visible[5, :140] = False, False
    check(arrays((2,), 70, 150, 8), attn_mask=Tensor(visible), is_causal=True)


def test_a_row_that_is_masked_by_a_huge_number_keeps_even_weights():
    bias = np.random.default_rng(1).standard_normal((40, 50)).astype(np.float32)
    bias[0], bias[1, :45], bias[2, 7:] = -1e30, -1e30, -np.inf
    check(arrays((2,), 40, 50, 8), attn_mask=Tensor(bias))


@pytest.mark.parametrize("causal", [False, True])
def test_dropout_drops_the_weights_that_a_separate_dropout_would(causal):
    check(arrays((2, 2), 70, 110, 16), dropout_p=0.3, is_causal=causal)


def test_views_of_one_tensor_and_constant_operands():
    def packed(function):
        def run(x, y, z):
            q, k = ((x + y)[..., at : at + 8].transpose(0, 1) for at in (0, 8))
            both = function(q, k, k, is_causal=True) + function(Tensor.ones_like(q), q, q * 2)
            return both.transpose(0, 1) * z[..., :8]

        return run

    *given, incoming = arrays((40,), 3, 3, 16)
    check([*given, incoming[..., :8]], 1e-4, packed(attention), packed(written_out))


@pytest.mark.parametrize("dropout", [0.0, 0.2])
def test_second_derivatives(dropout):
    def curvature(function):
        *leaves, incoming = [
            Tensor(x, requires_grad=True) for x in arrays((2,), 20, 24, 4, 6, "f8")
        ]
        Tensor.manual_seed(1)
        with Tensor.train():
            loss = (function(*leaves, is_causal=True, dropout_p=dropout).tanh() * incoming).sum()
        slopes = loss.gradient(*leaves, create_graph=True)
        return sum(x.square().sum() for x in slopes).gradient(*leaves, incoming)

    for actual, wanted in zip(curvature(attention), curvature(written_out)):
        np.testing.assert_allclose(actual.numpy(), wanted.numpy(), rtol=1e-10, atol=1e-12)


@on_cpu
def test_a_result_that_is_read_first_leaves_its_statistics():
    leaves = [Tensor(x, requires_grad=True) for x in arrays((2,), 64, 64, 16)[:3]]
    loss = attention(*leaves).square().sum()
    loss.item()
    items = Tensor.schedule(*loss.gradient(*leaves))
    assert not any("softmax" in str(item.ast) for item in items)
    assert is_attention_gradient(items[-1].ast)


@on_cpu
def test_reading_one_gradient_leaves_the_others():
    given = arrays((2,), 64, 64, 16)
    _, by_query, by_key, by_value = differentiated(attention, given)
    by_key.realize()
    assert not Tensor.schedule(by_query, by_value)
    _, *expected = differentiated(written_out, given)
    for actual, wanted in zip((by_query, by_key, by_value), expected):
        np.testing.assert_allclose(actual.numpy(), wanted.numpy(), atol=2e-5)


def test_jitted_steps_and_gradients_through_a_replay():
    given = arrays((2,), 40, 40, 8)
    expected = [x.numpy() for x in differentiated(written_out, given, is_causal=True)]
    forward = jit(lambda q, k, v: attention(q, k, v, is_causal=True))
    whole = jit(lambda q, k, v, g: forward(q, k, v).gradient(q, k, v, gradient=g))
    for _ in range(3):
        tensors = [Tensor(x, requires_grad=at < 3) for at, x in enumerate(given)]
        for found in (differentiated(forward, given)[1:], whole(*tensors)):
            for actual, wanted in zip(found, expected[1:]):
                np.testing.assert_allclose(actual.numpy(), wanted, atol=2e-5)


@on_cpu
def test_lengths_that_keep_changing_share_kernels():
    compiled = []
    for length in range(40, 110, 7):
        given = arrays((2,), length, length, 8)
        before = llgrad.stats().kernels_compiled
        found = Tensor.cat(*differentiated(attention, given, is_causal=True)).numpy()
        compiled.append(llgrad.stats().kernels_compiled - before)
    expected = Tensor.cat(*differentiated(written_out, given, is_causal=True)).numpy()
    np.testing.assert_allclose(found, expected, atol=2e-5)
    assert not any(compiled[-4:])


@on_cpu
@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_memory_is_linear_in_the_length(dropout):
    def nbytes(length):
        given = arrays((2,), length, length, 8)
        items = Tensor.schedule(*differentiated(attention, given, dropout_p=dropout))
        programs = [get_program(item.ast, Device.default.renderer) for item in items]
        buffers = {x for item in items for x in item.bufs}
        stored = sum(x.size * x.dtype.itemsize for x in buffers)
        return stored + sum(sum(x.workspace) + x.scratch for x in programs)

    assert nbytes(8192) <= 8 * nbytes(1024)


@on_cpu
@pytest.mark.parametrize(
    "plan", [1, 2, *[pytest.param(n, marks=pytest.mark.stress) for n in (3, 4)]]
)
def test_other_plans(plan):
    def program():
        given = arrays((2,), 75, 61, 12, 20)
        yield from differentiated(attention, given, is_causal=True, dropout_p=0.25)

    check_program(program, plan=plan)
