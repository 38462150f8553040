"""LSTM and GRU against PyTorch's."""

import numpy as np
import pytest
import torch

import llgrad
from llgrad import Tensor, nn
from test.frontend.watching import no_compiling, only_replays

both_kinds = pytest.mark.parametrize("name", ["LSTM", "GRU"])


def pair(name, *arguments, dtype=torch.float32, **options):
    torch.manual_seed(0)
    ours, theirs = (getattr(module, name)(*arguments, **options) for module in (nn, torch.nn))
    assert [*nn.state.get_state_dict(ours)] == [*theirs.state_dict()]
    for key, value in theirs.to(dtype).state_dict().items():
        setattr(ours, key, Tensor(value, requires_grad=True))
    return ours, theirs


def flat(tree):
    return [y for x in tree for y in flat(x)] if isinstance(tree, tuple | list) else [tree]


def score(results):
    return sum(((x + k) * x).sum() for k, x in enumerate(flat(results), 1))


def assert_close(ours, theirs, tolerance=2e-5):
    for a, b in zip(flat(ours), flat(theirs), strict=True):
        torch.testing.assert_close(a.torch(), b.detach(), rtol=10 * tolerance, atol=tolerance)


def compare(ours, theirs, shape, state_shape, wrap=lambda f: f, calls=1):
    def step(x, *state):
        results = ours(x, *((state[1:] and [state]) or state))
        return results, score(results).gradient(x, *state, *nn.state.get_parameters(ours))

    step = wrap(step)
    for _ in range(calls):
        count = 0 if state_shape is None else 1 + ("LSTM" in type(theirs).__name__)
        x, *state = given = [
            torch.randn(s, requires_grad=True) for s in (shape, *[state_shape] * count)
        ]
        results = theirs(x, *((state[1:] and [tuple(state)]) or state))
        expected = results, torch.autograd.grad(score(results), [*given, *theirs.parameters()])
        assert_close(step(*[Tensor(x, requires_grad=True) for x in given]), expected)
    return step


@both_kinds
def test_layers_in_both_directions_under_jit(name):
    ours, theirs = pair(name, 7, 29, 2, batch_first=True, bidirectional=True)
    step = compare(ours, theirs, (5, 9, 7), (4, 5, 29), llgrad.jit(strict=True))
    with only_replays():
        compare(ours, theirs, (5, 9, 7), (4, 5, 29), lambda _: step)


@both_kinds
def test_no_batch_no_bias_and_no_first_state(name):
    compare(*pair(name, 3, 5, bias=False), (6, 3), None)


@both_kinds
def test_cells(name):
    ours, theirs = pair(f"{name}Cell", 3, 5)
    compare(ours, theirs, (4, 3), (4, 5))
    assert_close(ours(Tensor.ones(3)), theirs(torch.ones(3)))


@both_kinds
def test_the_work_to_compile_is_the_same_for_any_length(name):
    layer, _ = pair(name, 7, 29)

    def kernels(length):
        x = Tensor(np.ones((length, 5, 7), np.float32), requires_grad=True)
        return Tensor.schedule(*layer(x)[0].square().sum().gradient(x, layer.weight_hh_l0))

    short, long = kernels(20), kernels(20_000)
    loops = [
        [x.ast.src[0].arg[0].name for x in y if x.ast.src[0].op.name == "CALL"]
        for y in (short, long)
    ]
    assert loops == [[name.lower(), f"{name.lower()}_gradient"]] * 2
    assert len(long) <= len(short) + 2


def test_inference_replays_for_new_lengths():
    ours, theirs = pair("GRU", 7, 29)
    run = llgrad.jit(llgrad.no_grad()(lambda x: ours(x)), strict=True)
    for length in (10, 11, 12, 13):
        assert_close(run(Tensor(x := torch.randn(length, 5, 7))), theirs(x))
    x = torch.randn(17, 5, 7)
    with only_replays(), no_compiling():
        results = run(Tensor(x))
    assert_close(results, theirs(x))


@both_kinds
def test_forward_mode_second_derivatives_and_vmap(name):
    ours, theirs = pair(name, 2, 3, dtype=torch.float64)
    x, v = torch.randn(2, 2, 1, 2, dtype=torch.float64)
    mine, other = (lambda x: score(ours(x))), (lambda x: score(theirs(x)))
    found = llgrad.jvp(llgrad.grad(mine), (Tensor(x),), (Tensor(v),))[1]
    assert_close(found, torch.autograd.functional.hvp(other, x, v)[1], 1e-10)
    found = llgrad.vmap(llgrad.grad(mine))(Tensor(torch.stack([x, v])))
    expected = [torch.autograd.functional.jacobian(other, y) for y in (x, v)]
    assert_close(found, torch.stack(expected), 1e-10)


def test_dropout_is_between_layers():
    ours, theirs = pair("GRU", 7, 29, 2, dropout=1.0)
    x = torch.randn(9, 5, 7)
    for training in (True, False):
        with Tensor.train(training), llgrad.no_grad():
            assert_close(ours(Tensor(x)), theirs.train(training)(x))


def test_on_opencl(gpu):
    ours, theirs = pair("GRU", 2, 4)
    for parameter in nn.state.get_parameters(ours):
        parameter.to_(gpu.name)
    x = torch.randn(5, 4, 2, requires_grad=True)
    mine = Tensor(x, gpu.name, requires_grad=True)
    expected = torch.autograd.grad(theirs(x)[0].sum(), x)
    assert_close(ours(mine)[0].sum().gradient(mine), expected)


def test_an_empty_batch():
    output, (h, _) = nn.LSTM(2, 3)(Tensor.zeros(4, 0, 2))
    assert (output.numpy().shape, h.numpy().shape) == ((4, 0, 3), (1, 0, 3))


@pytest.mark.parametrize(
    ("shape", "state", "error", "message"),
    [
        ((4, 1, 5), None, ValueError, "2 features"),
        ((0, 1, 2), None, ValueError, "at least one step"),
        ((4, 1, 2), [(1, 2, 3)] * 2, ValueError, r"state of shape \(1, 1, 3\)"),
        ((4, 1, 2), [(1, 1, 3)], TypeError, "a pair"),
    ],
)
def test_bad_input(shape, state, error, message):
    with pytest.raises(error, match=message):
        nn.LSTM(2, 3)(Tensor.zeros(shape), state and [*map(Tensor.zeros, state)])
