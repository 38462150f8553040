"""Gradients inside, outside and through jitted functions."""

import numpy as np
import pytest

from llgrad import Function, Tensor, grad, jit
from test.frontend.watching import counting_traces, floats, only_replays


class Cube(Function):
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x * x

    def backward(ctx, gradient):
        return gradient * 3 * ctx.saved_tensors[0].square()


def test_backward_outside_sees_the_values_of_its_own_call():
    weight = floats(2, 3, requires_grad=True)
    f = jit(lambda x, k: ((x * weight * weight).sum() * k, x * weight, x.detach() + 1))
    f(floats(0, 0, requires_grad=True) * 1, 1.0)
    x = floats(1, 5, requires_grad=True)
    with only_replays():
        total, product, plain = f(x * 2, 1.0)
    weight.assign(0).realize()
    (total + product.sum()).backward()
    assert not plain.requires_grad
    assert (x.grad.tolist(), weight.grad.tolist()) == ([12, 24], [10, 70])


def test_a_float_argument_reaches_the_gradient():
    f = jit(lambda x, k: (x * k).sum())
    assert [grad(f)(floats(1), k).item() for k in (2.0, 3.0)] == [2, 3]


def test_one_value_in_two_places():
    f, x = jit(lambda a, b: (a * a * b).sum()), floats(2, requires_grad=True)
    for pair in [(x, x), (x, x.clone()), (x, x * 1)] * 2:
        x.grad = None
        f(*pair).backward()
        assert x.grad.item() == 12


@pytest.mark.parametrize("cube", [lambda x: x * x * x, Cube.apply])
def test_grad_and_jit_nest_either_way(cube):
    def f(x):
        return cube(x).sum()

    firsts = [grad(jit(f)), jit(grad(f))]
    seconds = [grad(grad(jit(f))), grad(jit(grad(f))), jit(grad(grad(f)))]
    for k in (2, 3):
        assert [g(floats(k)).item() for g in firsts] == [3 * k * k] * 2
        assert [g(floats(k)).item() for g in seconds] == [6 * k] * 3


@pytest.mark.parametrize("cube", [lambda x: x * x * x, Cube.apply])
def test_gradients_accumulate_and_clear(cube):
    weight = floats(2, requires_grad=True)
    f = jit(lambda x: (cube(weight) * x).sum().backward())
    with counting_traces() as traces:
        for _ in range(2):
            weight.grad = None
            assert [f(floats(k)).item() for k in (1, 2, 3)] == [8, 16, 24]
            assert weight.grad.item() == 72
    assert len(traces) == 2


def test_backward_inside_reaches_what_came_before():
    f, x = jit(lambda h: (h * h).sum().backward()), floats(1, requires_grad=True)
    for k in (2, 3):
        x.grad = None
        f(x * k)
        assert x.grad.item() == 2 * k * k


def test_a_recorded_write_carries_its_gradient():
    weight = floats(2, requires_grad=True)
    f, state = jit(lambda h: h.assign(h * weight)), floats(1)
    for _ in range(3):
        f(state)
    state.sum().backward()
    assert (state.item(), weight.grad.item()) == (8, 12)


def test_the_gradient_uses_the_same_draw():
    f, x = jit(lambda x: x * Tensor.rand(4)), floats(1, 1, 1, 1, requires_grad=True)
    f(x)
    y = f(x)
    f(x)
    y.sum().backward()
    np.testing.assert_array_equal(x.grad.numpy(), y.numpy())


def test_leaves_made_inside():
    @jit
    def f(x):
        x.requires_grad = True
        return x * 3, Tensor.ones(1, requires_grad=True)

    for _ in range(2):
        y, leaf = f(x := floats(2))
        (y * leaf).sum().backward()
        assert (x.grad.item(), leaf.grad.item()) == (3, 6)


def test_shared_memory_may_change_before_backward():
    array, weight = np.ones(2, np.float32), floats(1, 1, device="CPU", requires_grad=True)
    loss = jit(lambda x: (x * weight).sum())(Tensor.from_numpy(array))
    array[:] = 7
    loss.backward()
    assert weight.grad.tolist() == [1, 1]
