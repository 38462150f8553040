"""Optimizers, and whole training runs, against PyTorch's."""

import numpy as np
import pytest
import torch

import llgrad
from llgrad import Tensor, nn


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-12)])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1, "nesterov": True}),
        ("Adam", {}),
        ("Adam", {"weight_decay": 0.1}),
        ("AdamW", {}),
    ],
)
def test_steps_with_a_changing_rate_and_missing_gradients(name, options, dtype, tolerance):
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape).astype(dtype) for shape in [(3, 7), (5,), ()]]
    mine, other = [Tensor(a) for a in arrays], [torch.tensor(a) for a in arrays]
    ours = getattr(nn.optim, name)(mine, **options)
    theirs = getattr(torch.optim, name)(other, **options)
    for step in range(10):
        ours.zero_grad()
        theirs.zero_grad()
        for a, b in list(zip(mine, other))[: 3 - step % 2]:
            grad = rng.standard_normal(a.shape).astype(dtype)
            a.grad, b.grad = Tensor(grad), torch.tensor(grad)
        ours.step()
        theirs.step()
        ours.lr = theirs.param_groups[0]["lr"] = 0.1 / (step + 1)
    for a, b in zip(mine, other):
        np.testing.assert_allclose(a.numpy(), b.numpy(), atol=tolerance, rtol=0, strict=True)


@pytest.mark.parametrize("jitted", [False, True])
def test_a_cnn_follows_the_same_path(jitted):
    def layers(m, *between):
        return [m.Conv2d(1, 4, 3, bias=False), m.BatchNorm2d(4), *between, m.Linear(36, 5)]

    torch.manual_seed(0)
    between = torch.nn.ReLU(), torch.nn.MaxPool2d(2), torch.nn.Flatten()
    other = torch.nn.Sequential(*layers(torch.nn, *between))
    mine = layers(nn, Tensor.relu, Tensor.max_pool2d, lambda x: x.flatten(1))
    nn.state.load_state_dict(mine, {key: t.numpy() for key, t in other.state_dict().items()})
    ours = nn.optim.AdamW(nn.state.get_parameters(mine), lr=0.01)
    theirs = torch.optim.AdamW(other.parameters(), lr=0.01)

    def step(x, y):
        ours.zero_grad()
        loss = x.sequential(mine).cross_entropy(y)
        loss.backward()
        ours.step()
        return loss

    step = llgrad.jit(step) if jitted else step
    for _ in range(6):
        x, y = torch.randn(8, 1, 8, 8), torch.randint(5, (8,))
        theirs.zero_grad()
        expected = torch.nn.functional.cross_entropy(other(x), y)
        expected.backward()
        theirs.step()
        with Tensor.train():
            loss = step(Tensor(x.numpy()), Tensor(y.numpy()))
        assert loss.item() == pytest.approx(expected.item(), rel=1e-4)
    for key, tensor in nn.state.get_state_dict(mine).items():
        np.testing.assert_allclose(tensor.numpy(), other.state_dict()[key].numpy(), atol=1e-4)
