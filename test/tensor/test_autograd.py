"""Leaves, accumulation, modes, custom functions and gradients of functions."""

import gc
import threading
import weakref

import pytest

import llgrad
from llgrad import Function, Tensor, grad, no_grad, value_and_grad


def leaf(*values):
    return Tensor([float(value) for value in values], requires_grad=True)


def test_gradients_accumulate_until_they_are_cleared():
    x = leaf(1, 2)
    assert x.grad is None
    (x * x).sum().backward()
    (x * 3).sum().backward()
    assert x.grad.tolist() == [5, 7] and not x.grad.requires_grad
    x.grad *= 2
    assert x.grad.tolist() == [10, 14]
    x.grad = None
    x.sum().backward()
    assert x.grad.tolist() == [1, 1]


def test_equal_leaves_have_separate_gradients():
    a, b = Tensor.zeros(2, requires_grad=True), Tensor.zeros(2, requires_grad=True)
    (a + b).sum().backward()
    a.grad += 1
    assert (a.grad.tolist(), b.grad.tolist()) == ([2, 2], [1, 1])


def test_a_copy_of_a_leaf_is_not_a_leaf():
    x = leaf(1, 2)
    copy = x.clone()
    copy *= 3
    copy.sum().backward()
    assert (x.tolist(), x.grad.tolist(), copy.grad) == ([1, 2], [3, 3], None)


def test_reading_before_backward():
    x = leaf(1, 2)
    loss = (x * x).realize().sum()
    assert loss.item() == 5
    loss.backward()
    assert (loss.item(), x.grad.tolist()) == (5, [2, 4])


def test_backward_releases_the_graph():
    x = leaf(1, 2)
    loss = (x * x).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    assert x.grad.tolist() == [4, 8]
    with pytest.raises(RuntimeError, match="retain_graph"):
        loss.backward()


def test_backward_releases_a_loss_but_not_its_operands():
    x = leaf(1, 2)
    hidden = x * x
    loss = hidden.sum().backward()
    x.grad = None
    (hidden.sum() * loss.detach()).backward()
    assert (loss.requires_grad, x.grad.tolist()) == (False, [10, 20])


@pytest.mark.parametrize("read_first", [True, False])
def test_a_kept_loss_pins_nothing(read_first):
    x = leaf(1, 2)
    hidden = x.exp()
    loss, alive = hidden.sum(), weakref.ref(hidden.uop)
    if read_first:
        loss.item()
    loss.backward()
    if not read_first:
        loss.item()
    del hidden
    x.grad = None
    assert alive() is None


@pytest.mark.parametrize("style", ["assign", "subtract", "no_grad", "detach", "slice"])
def test_a_leaf_stays_a_leaf_through_updates(style):
    w = leaf(8, 16)
    for _ in range(3):
        w.grad = None
        (w * w).sum().backward()
        if style == "assign":
            w.assign(w - 0.25 * w.grad)
        elif style == "subtract":
            w -= 0.25 * w.grad
        elif style == "no_grad":
            with no_grad():
                w -= 0.25 * w.grad
        elif style == "detach":
            w.detach().assign(w - 0.25 * w.grad)
        else:
            w[:1], w[1:] = (w - 0.25 * w.grad).split(1)
    assert (w.tolist(), w.grad.tolist(), w.requires_grad) == ([1, 2], [4, 8], True)


def test_a_later_write_does_not_change_a_gradient():
    x = leaf(1, 2)
    loss = (x * x).sum().realize()
    x.assign(x + 100).realize()
    loss.backward()
    assert x.grad.tolist() == [2, 4]


def test_an_overwritten_duplicate_gets_no_gradient():
    values, x = Tensor([1.0, 2.0, 3.0], requires_grad=True), Tensor.zeros(3)
    x[[1, 1, 2]] = values
    assert (x * Tensor([5.0, 6.0, 7.0])).sum().gradient(values)[0].tolist() == [0, 6, 7]


def test_no_grad():
    x = leaf(1, 2)
    y = x * 2
    with no_grad():
        results = [x * 2, x[:1], x.sum()]
        y += 1
        in_thread = []
        thread = threading.Thread(target=lambda: in_thread.append(x * 2))
        thread.start()
        thread.join()
    results.append(no_grad()(lambda: x + 1)())
    assert not any(result.requires_grad for result in results) and in_thread[0].requires_grad
    y.sum().backward()
    assert (y.tolist(), x.grad.tolist()) == ([3, 5], [2, 2])


def test_detach_and_freezing():
    x, frozen = leaf(1, 2), leaf(3, 4)
    loss = (x * x.detach() + frozen).sum()
    frozen.requires_grad = False
    loss.backward()
    assert (x.grad.tolist(), frozen.grad) == ([1, 2], None)


def test_a_view_can_become_a_leaf():
    x = Tensor.arange(4.0).reshape(2, 2).T.requires_grad_()
    (x * x).sum().backward()
    assert x.grad.tolist() == [[0, 4], [2, 6]]


def test_gradients_of_gradients():
    x, unused = leaf(1, 2), leaf(5)
    first, zero = (x**3).sum().gradient(x, unused, create_graph=True)
    assert x.grad is None and zero.tolist() == [0]
    first.sum().backward()
    assert (first.tolist(), x.grad.tolist()) == ([3, 12], [6, 12])


def test_training_mode_is_restored():
    with pytest.raises(KeyError), Tensor.train():
        assert Tensor.training
        assert not Tensor.train(False)(lambda: Tensor.training)()
        raise KeyError
    assert not Tensor.training


class Scale(Function):
    """Gives a gradient that is wrong on purpose, to show that it is the one used."""

    def forward(ctx, x, y, factor=1):
        ctx.save_for_backward(y)
        ctx.factor = factor
        return x * y

    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0] * ctx.factor, None


class Exp(Function):
    @staticmethod
    def forward(ctx, x):
        result = x.exp()
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


def test_function():
    x, y = leaf(1), leaf(3, 4)
    result = Scale.apply(x, y, factor=10)
    y.assign(0)
    result.sum().backward()
    assert (result.tolist(), x.grad.tolist(), y.grad) == ([3, 4], [70], None)
    with no_grad():
        assert not Scale.apply(x, y).requires_grad


def test_function_fuses():
    x = leaf(1, 2)
    result = Exp.apply(x * 2) + 1
    assert len(result.detach().schedule()) == 1


def test_function_with_several_outputs_runs_backward_once():
    calls = []

    class Spread(Function):
        def forward(ctx, count, x):
            return x + 1, x * 2, x * 3, x.argmax()

        def backward(ctx, a, b, c, position):
            calls.append(ctx.needs_input_grad)
            return None, a + b * 2 + c * 3

    x = leaf(1, 2)
    a, b, _, position = Spread.apply(3, x)
    (a + b * 10).sum().backward()
    assert (x.grad.tolist(), calls, position.requires_grad) == ([21, 21], [(False, True)], False)


def test_function_can_be_differentiated_twice():
    assert grad(grad(lambda x: Exp.apply(2 * x)))(0.0).item() == 4


@pytest.mark.parametrize(
    ("returned", "error", "message"),
    [
        (lambda g: (g, g), ValueError, "2 gradients for 1"),
        (lambda g: g[:2], ValueError, r"shape \(2,\) for an argument of shape \(3,\)"),
        (lambda g: 1.0, TypeError, "tensors or None"),
    ],
)
def test_a_bad_backward_is_named(returned, error, message):
    class Bad(Function):
        forward = lambda ctx, x: x
        backward = lambda ctx, gradient: returned(gradient)

    x = leaf(1, 2, 3)
    with pytest.raises(error, match=f"Bad.backward.*{message}"):
        Bad.apply(x).sum().backward()


def test_grad_follows_the_structure_of_its_arguments():
    same = Tensor([1.0, 2.0])
    function = lambda scale, p, x: (p["w"] * x * scale).sum() + p["rest"][0]
    value, (by_p, by_x) = value_and_grad(function, (1, 2))(3, {"w": same, "rest": [4.0, 5.0]}, same)
    assert value.item() == 19 and not value.requires_grad and not by_x.requires_grad
    assert by_p["w"].tolist() == by_x.tolist() == [3, 6]
    assert [g.item() for g in by_p["rest"]] == [1, 0]


def test_nested_grads_keep_their_variables_apart():
    assert grad(lambda x: x * grad(lambda y: x + y)(x))(1.0).item() == 1
    assert grad(lambda x: grad(lambda y: x * x * y)(2.0))(3.0).item() == 6


def test_grad_inside_no_grad_and_under_backward():
    w = leaf(3)
    slope = grad(lambda x: (w * x * x).sum())
    with no_grad():
        assert slope(Tensor([2.0])).tolist() == [12]
    assert w.grad is None
    slope(Tensor([2.0])).sum().backward()
    assert w.grad.tolist() == [4]


def test_nothing_needs_the_cycle_collector():
    def work():
        x = leaf(1, 2)
        x.assign(Exp.apply(x)[Tensor([1, 0]) % 2])
        grad(lambda y: Scale.apply(y, x).softmax()[0])(x).sum().backward()
        x.grad.numpy()
        return weakref.ref(x.uop)

    gc.disable()
    try:
        node = work()
        llgrad.clear_caches()
        assert node() is None
    finally:
        gc.enable()


def test_detaching_a_computed_value_lets_go_of_its_history():
    x = leaf(1, 2)
    hidden = x.exp()
    state, alive = (hidden * 2).realize(), weakref.ref(hidden.uop)
    state = state.detach()[::-1] + 1
    del hidden
    assert alive() is None
