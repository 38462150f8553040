"""Losses: values, gradients, saturated inputs and bad labels."""

import numpy as np
import pytest

from llgrad import Tensor
from support.slopes import assert_matches, random_arrays

LABELS = np.array([2, 0, 4, 2])
ROWS = np.arange(4)


def surprise(x):
    return np.log(np.exp(x).sum(1, keepdims=True)) - x


def binary(p, y, positive=1):
    return -positive * y * np.log(p) - (1 - y) * np.log(1 - p)


@pytest.mark.parametrize(
    ("function", "reference"),
    [
        (lambda x: x.cross_entropy(Tensor(LABELS)), lambda x: surprise(x)[ROWS, LABELS].mean()),
        (
            lambda x: x.cross_entropy(Tensor(LABELS), "none", 0.25),
            lambda x: 0.75 * surprise(x)[ROWS, LABELS] + 0.25 * surprise(x).mean(1),
        ),
        (
            lambda x: x[None].sparse_categorical_crossentropy(Tensor([[2, -1, 4, -1]])),
            lambda x: surprise(x)[[0, 2], [2, 4]].mean(),
        ),
        (
            lambda x: x.nll_loss(Tensor(LABELS), Tensor(np.arange(1.0, 6))),
            lambda x: -np.average(x[ROWS, LABELS], weights=LABELS + 1),
        ),
    ],
)
def test_class_labels(function, reference):
    assert_matches(function, reference, *random_arrays((4, 5)))


@pytest.mark.parametrize(
    ("function", "reference"),
    [
        (Tensor.cross_entropy, lambda x, y: (surprise(x) * y).sum(1).mean()),
        (Tensor.binary_crossentropy, lambda x, y: binary(x, y).mean()),
        (
            lambda x, y: (x - 0.5).binary_crossentropy_logits(y, "sum", Tensor(np.arange(5.0))),
            lambda x, y: binary(1 / (1 + np.exp(0.5 - x)), y, np.arange(5)).sum(),
        ),
        (Tensor.mse_loss, lambda x, y: ((x - y) ** 2).mean()),
    ],
)
def test_targets_that_are_floats(function, reference):
    assert_matches(function, reference, *np.random.default_rng(0).uniform(0.1, 0.9, (2, 4, 5)))


def test_infinite_and_huge_logits_of_other_classes_do_no_harm():
    x = Tensor([[0, -np.inf, 0], [1e4, -1e4, 0]], requires_grad=True)
    loss = x.cross_entropy(Tensor(np.array([0, 1], np.uint8)), reduction="none")
    loss.sum().backward()
    np.testing.assert_allclose(loss.numpy(), [np.log(2), 2e4], rtol=1e-6)
    np.testing.assert_allclose(x.grad.numpy(), [[-0.5, 0, 0.5], [1, -1, 0]], atol=1e-7)


def test_saturated_binary_losses():
    x = Tensor([-250.0, 0, 250], requires_grad=True)
    loss = x.binary_crossentropy_logits(Tensor([1.0, 1, 1]), "none")
    loss.sum().backward()
    np.testing.assert_allclose(loss.numpy(), [250, np.log(2), 0], rtol=1e-6)
    assert x.grad.tolist() == [-1, -0.5, 0]
    p = Tensor([0.0, 1, 0], requires_grad=True)
    loss = p.binary_crossentropy(Tensor([0.0, 1, 1]), "none")
    loss.sum().backward()
    assert loss.tolist() == [0, 0, 100]
    np.testing.assert_allclose(p.grad.numpy(), [0, 0, -1e12], rtol=1e-6)


@pytest.mark.parametrize("label", [3, -2])
def test_a_bad_label_raises_from_the_loss_and_from_the_gradient(label):
    x = Tensor.ones(2, 3, requires_grad=True)
    with pytest.raises(IndexError, match="label"):
        x.cross_entropy(Tensor([0, label])).item()
    with pytest.raises(IndexError, match="label"):
        x.cross_entropy(Tensor([0, label])).backward()
        x.grad.numpy()


def test_errors():
    x = Tensor.ones(2, 3)
    with pytest.raises(ValueError, match=r"\(2, 3\).*\(3,\)"):
        x.cross_entropy(Tensor([0, 1, 2]))
    with pytest.raises(TypeError, match="integers"):
        x.nll_loss(Tensor([0.0, 1.0]))
    with pytest.raises(ValueError, match="average"):
        x.mse_loss(x, "average")
    with pytest.raises(ValueError, match=r"\(2, 3\).*\(2, 1\)"):
        x.binary_crossentropy(Tensor.ones(2, 1))
