"""Layers: their parameters, their values and their errors."""

import numpy as np
import pytest

from llgrad import Tensor, nn

X = np.random.default_rng(0).normal(3, 2, (3, 4, 2, 5)).astype(np.float32)


def assert_close(tensor, expected):
    np.testing.assert_allclose(tensor.numpy(), expected, rtol=1e-4, atol=1e-5)


def standardized(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def scrambled(layer):
    """Give a layer another weight and bias than ones and zeros. Returns both."""
    weight, bias = np.random.default_rng(1).random((2, *layer.weight.shape), np.float32)
    nn.state.load_state_dict(layer, {"weight": weight, "bias": bias}, strict=False)
    return weight, bias


@pytest.mark.parametrize(
    ("make", "given", "weight", "result"),
    [
        (lambda: nn.Linear(5, 7), (2, 3, 5), (7, 5), (2, 3, 7)),
        (lambda: nn.Conv1d(4, 6, 3, stride=2, groups=2), (1, 4, 9), (6, 2, 3), (1, 6, 4)),
        (lambda: nn.Conv2d(2, 3, (2, 3), padding="same"), (2, 5, 5), (3, 2, 2, 3), (3, 5, 5)),
        (lambda: nn.ConvTranspose2d(2, 3, 3, 2, 1, 1), (1, 2, 4, 4), (2, 3, 3, 3), (1, 3, 8, 8)),
    ],
)
def test_shapes(make, given, weight, result):
    layer = make()
    assert (layer.weight.shape, layer(Tensor.zeros(*given)).shape) == (weight, result)


def test_linear_and_its_initialisation():
    layer = nn.Linear(100, 50)
    weight, bias = layer.weight.numpy(), layer.bias.numpy()
    assert 0.099 < weight.max() <= 0.1 and -0.1 <= weight.min() < -0.099
    assert 0 < np.abs(bias).max() <= 0.1
    x = X.reshape(-1)[:100]
    assert_close(layer(Tensor(x)), weight @ x + bias)


def test_batch_norm_trains_and_then_uses_its_statistics():
    layer = nn.BatchNorm2d(4)
    weight, bias = (array[:, None, None] for array in scrambled(layer))
    with Tensor.train():
        assert_close(layer(Tensor(X)), standardized(X, (0, 2, 3)) * weight + bias)
    mean, var = 0.1 * X.mean((0, 2, 3)), 0.9 + 0.1 * X.var((0, 2, 3), ddof=1)
    expected = (X - mean[:, None, None]) / np.sqrt(var[:, None, None] + 1e-5) * weight + bias
    assert_close(layer(Tensor(X)), expected)
    assert_close(layer.running_mean, mean)
    assert_close(layer.running_var, var)
    assert layer.num_batches_tracked.item() == 1


def test_batch_norm_without_state():
    layer = nn.BatchNorm(4, affine=False, track_running_stats=False)
    assert not nn.state.get_state_dict(layer)
    assert_close(layer(Tensor(X)), standardized(X, (0, 2, 3)))


def test_layer_group_and_rms_norm():
    layer, group, rms = nn.LayerNorm((2, 5)), nn.GroupNorm(2, 4), nn.RMSNorm(5)
    weight, bias = scrambled(layer)
    assert_close(layer(Tensor(X)), standardized(X, (2, 3)) * weight + bias)
    weight, bias = (array[:, None, None] for array in scrambled(group))
    expected = standardized(X.reshape(3, 2, -1), 2).reshape(X.shape) * weight + bias
    assert_close(group(Tensor(X)), expected)
    weight, _ = scrambled(rms)
    assert_close(rms(Tensor(X)), X / np.sqrt((X * X).mean(-1, keepdims=True) + 1e-6) * weight)


def test_embedding_picks_rows_and_adds_their_gradients():
    layer = nn.Embedding(4, 2)
    layer.weight.requires_grad = True
    rows = layer(Tensor([[3, 0], [3, 1]]))
    np.testing.assert_array_equal(rows.numpy(), layer.weight.numpy()[[[3, 0], [3, 1]]])
    rows.sum().backward()
    assert layer.weight.grad.tolist() == [[1, 1], [1, 1], [0, 0], [2, 2]]
    for bad in (4, -1):
        with pytest.raises(IndexError):
            layer(Tensor([bad])).numpy()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.Conv2d(3, 4, 3, groups=2), "groups=2"),
        (lambda: nn.Conv2d(3, 4, (1, 2, 3)), "kernel_size"),
        (lambda: nn.GroupNorm(3, 4), "3 groups"),
        (lambda: nn.BatchNorm(1)(Tensor(X)), r"1 channels.*\(3, 4, 2, 5\)"),
        (lambda: nn.LayerNorm(1)(Tensor(X)), r"\(1,\).*\(3, 4, 2, 5\)"),
        (lambda: nn.BatchNorm(4, track_running_stats=False)(Tensor.ones(1, 4)), "more than one"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call()
