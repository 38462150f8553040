"""How many kernels a program becomes."""

from itertools import pairwise

import numpy as np
import pytest

from llgrad import Device, Tensor, stats
from support.cpu_paths import paths


def ones(*shape):
    return Tensor(np.ones(shape, np.float32))


def kernels(*tensors):
    return len(Tensor.schedule(*tensors))


def is_packed(tensor):
    return "packed" in paths(tensor, Device["CPU"].target)


def test_a_chain_is_one_kernel():
    x, y = ones(4096), ones(4096)
    assert kernels((x * y + 1).tanh() * (-x * x).exp() + y) == 1


@pytest.mark.parametrize("shape", [(4096, 1024), (3, 5), (4, 33, 1000), (100, 20000)])
def test_a_row_operation_is_one_kernel(shape):
    x, w = ones(*shape), ones(shape[-1])
    assert kernels(x.softmax(-1)) == 1
    assert kernels(x.layernorm() * w + w) == 1


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_a_dense_layer_is_one_kernel(approximate):
    layer = (ones(512, 768) @ ones(300, 768).T + ones(300)).gelu(approximate)
    assert kernels(layer) == 1 and is_packed(layer)


def test_each_layer_of_a_network_is_one_kernel():
    x, w = ones(64, 64), ones(64, 64)
    result = ((x @ w).relu() @ w + x).tanh() @ w
    assert kernels(result) == 3 and is_packed(result)


def test_a_sum_of_products_is_added_up_as_it_goes():
    items = Tensor.schedule(sum(ones(20, 8) @ ones(8, 30) for _ in range(12)))
    assert len(items) == 12 and max(len(item.bufs) for item in items) <= 5


def test_a_broadcast_product_is_added_by_its_reader():
    rows = (ones(20, 8) @ ones(8, 30)).reshape(600, 1)
    assert kernels(rows + ones(1, 50) + ones(600, 8) @ ones(8, 50)) == 2


def test_nested_reductions_store_nothing_between_them():
    a, b = ones(500, 3), ones(700, 3)
    assert kernels(((a[:, None] - b[None]) ** 2).sum(-1).min(1)) == 1


def test_an_expensive_value_is_not_repeated_under_a_broadcast():
    x, v = ones(100, 50), ones(50)
    assert kernels(x * v.exp()) == 2
    assert kernels(x * (v + 1)) == 1


def test_a_long_reduction_that_is_broadcast_back_gets_its_own_kernel():
    x = ones(1 << 20)
    assert kernels(x - x.mean()) == 2


def test_outputs_that_feed_each_other_share_a_kernel():
    w, g, m = ones(1000), ones(1000), ones(1000)
    momentum = m * 0.9 + g
    assert kernels(w - momentum, momentum) == 1


def test_contiguous_is_a_barrier():
    x = ones(10)
    assert kernels((x + 1).contiguous() * 2) == 2


def test_a_reshape_of_a_buffer_needs_no_kernel():
    assert kernels(ones(4, 6).reshape(8, 3).contiguous()) == 0


def test_a_sum_of_many_inputs_is_cut_to_fit_a_kernels_arguments():
    total = sum(Tensor([float(k), 1]) for k in range(300))
    assert all(len(item.bufs) <= 64 for item in total.schedule())
    assert total.tolist() == [sum(range(300)), 300]


def test_reading_the_loss_first_repeats_no_product():
    def count(read_first):
        w = Tensor(np.ones((32, 32), np.float32), requires_grad=True)
        loss = ((ones(32, 32) @ w).tanh() @ w).square().sum()
        if read_first:
            loss.item()
        loss.backward()
        return sum("range_reduce" in str(item.ast) for item in w.grad.schedule())

    assert count(read_first=True) == count(read_first=False) - 2


def test_time_steps_of_a_stencil_do_not_multiply_their_work():
    x, expected = Tensor(np.arange(100.0)), np.arange(100.0)
    for _ in range(40):
        x, expected = ((v[:-2] + v[1:-1] + v[2:]) / 4 for v in (x, expected))
    assert all(len(str(item.ast).splitlines()) < 60 for item in x.schedule())
    before = stats().kernels_run
    np.testing.assert_array_equal(x.numpy(), expected)
    assert stats().kernels_run - before <= 40


def test_a_stencil_that_writes_most_of_its_input_is_one_pass():
    expected = np.arange(900.0).reshape(30, 30) ** 2
    u = Tensor(expected)
    for x in (u, expected):
        x[1:-1, 1:-1] = (x[2:, 1:-1] + x[:-2, 1:-1] + x[1:-1, 2:] + x[1:-1, :-2]) / 4
    assert kernels(u) == 1
    np.testing.assert_array_equal(u.numpy(), expected)


def test_a_write_into_zeros_is_one_pass():
    out = Tensor.zeros(200)
    out[1:-1] = ones(198).exp()
    assert kernels(out) == 1
    np.testing.assert_allclose(out.numpy(), [0, *[np.e] * 198, 0], rtol=1e-6)


def test_a_piece_that_is_never_read_is_not_computed():
    x = ones(50, 50)
    product = x @ x
    assert kernels(Tensor.stack(x + 1, product)[0] + product) == 1


def test_a_long_scan_leaves_expensive_work_to_a_parallel_kernel():
    x = ones(100_000)
    assert kernels((x * 2).cumsum(0)) == 1
    assert kernels(x.sin().cumsum(0)) == 2


@pytest.mark.parametrize("activation", [Tensor.silu, Tensor.gelu, lambda x: x.gelu("tanh")])
def test_a_gradient_computes_an_activations_gate_again(activation):
    x, first, second = ones(64, 32), ones(32, 48).requires_grad_(), ones(48, 16).requires_grad_()
    gradients = (activation(x @ first) @ second).square().sum().gradient(first, second)
    texts = [str(item.ast) for item in Tensor.schedule(*gradients)]
    assert sum("sigmoid" in text or "erf" in text for text in texts) == 2
    assert max(text.count("load") for text in texts) == 3  # no factor is two stored values


def test_a_weights_gradient_comes_before_the_backward_pass_goes_on():
    widths = [8, 12, 20, 28, 36]
    x, weights = ones(256, 8), [ones(*pair).requires_grad_() for pair in pairwise(widths)]
    for weight in weights:
        x = (x @ weight).tanh()
    sizes = [item.bufs[0].size for item in Tensor.schedule(*x.sum().gradient(*weights))]
    assert sizes.index(28 * 36) < sizes.index(20 * 28) < sizes.index(8 * 12)


def test_a_sum_that_selects_one_term_picks_it():
    values = np.random.default_rng(0).standard_normal((5, 200)).astype(np.float32)
    values[:, 1], values[2, 199] = np.nan, -0.0
    labels = np.array([[-1], [0], [199], [200], [77]])
    picked = (Tensor.arange(200) == Tensor(labels)).where(Tensor(values) * 2, 0).sum(1)
    assert "range_reduce" not in str(picked.schedule()[-1].ast)
    expected = np.where(np.arange(200) == labels, values * 2, 0).sum(1)
    assert picked.numpy().tobytes() == expected.tobytes()
