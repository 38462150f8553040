"""A replay stores new gradients over the old ones, unless anything could tell."""

import numpy as np
import pytest

from llgrad import Tensor, jit


@pytest.fixture
def trained():
    weight = Tensor([1.0, 2.0, 3.0], requires_grad=True)

    @jit(strict=True)
    def step(x, at):
        loss = (weight * x[at]).sum()
        weight.grad = None
        loss.backward()

    def run(value, at=0):
        step(Tensor([float(value)]), Tensor([at] * 3))

    for value in range(3):
        run(value)
    return weight, run


def test_a_step_needs_one_set_of_gradients(trained):
    weight, run = trained
    before = id(weight.grad.uop.buffer)
    run(7)
    assert (id(weight.grad.uop.buffer), weight.grad.tolist()) == (before, [7] * 3)


@pytest.mark.parametrize(
    "hold",
    [lambda x: x, lambda x: x[:], lambda x: x * 1, lambda x: x.clone().realize(), np.asarray],
)
def test_a_gradient_that_is_held_stays(trained, hold):
    weight, run = trained
    held = hold(weight.grad)
    run(7)
    assert (held.tolist(), weight.grad.tolist()) == ([2] * 3, [7] * 3)


def test_a_bad_index_leaves_the_old_gradient(trained):
    weight, run = trained
    with pytest.raises(IndexError):
        run(7, at=1)
    assert weight.grad.tolist() == [2] * 3
