"""Gradients against finite differences along a random direction, in float64."""

import numpy as np

from llgrad import Tensor

STEP = 1e-6


def random_arrays(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape) for shape in shapes]


def assert_matches(function, reference, *arrays):
    """`function` of Tensors has the values and the slopes of `reference` of arrays."""
    tensors = [Tensor(array, requires_grad=True) for array in arrays]
    result, expected = function(*tensors), reference(*arrays)
    assert result.shape == np.shape(expected)
    np.testing.assert_allclose(result.numpy(), expected, rtol=1e-9, atol=1e-12)
    rng = np.random.default_rng(1)
    weights = rng.standard_normal(result.shape)
    (result * Tensor(weights)).sum().backward()
    for number, (tensor, array) in enumerate(zip(tensors, arrays)):
        direction = rng.standard_normal(array.shape)
        above, below = (
            reference(*arrays[:number], array + step * direction, *arrays[number + 1 :])
            for step in (STEP, -STEP)
        )
        slope = ((above - below) * weights).sum() / (2 * STEP)
        assert tensor.grad.shape == array.shape
        actual = (tensor.grad.numpy() * direction).sum()
        np.testing.assert_allclose(actual, slope, rtol=1e-5, atol=1e-7)
