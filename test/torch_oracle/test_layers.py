"""Layers against PyTorch's, through state dicts that PyTorch made."""

import numpy as np
import pytest
import torch

from llgrad import Tensor, nn

CASES = [
    ("Linear", (5, 3), {}, (2, 4, 5)),
    ("Linear", (5, 3), {"bias": False}, (5,)),
    ("Conv1d", (4, 6, 3), {"stride": 2, "groups": 2}, (2, 4, 9)),
    ("Conv2d", (4, 6, (3, 2), 2, 1), {}, (2, 4, 7, 6)),
    ("ConvTranspose2d", (4, 6, 3, 2, 1, 1), {"groups": 2}, (2, 4, 3, 5)),
    ("ConvTranspose1d", (4, 6, 3, 2, 1, 1), {}, (2, 4, 5)),
    ("InstanceNorm1d", (4,), {}, (4, 5)),
    ("InstanceNorm2d", (4,), {"affine": True, "track_running_stats": True}, (3, 4, 2, 5)),
    ("LayerNorm", (5,), {"bias": False}, (3, 5)),
    ("BatchNorm2d", (4,), {}, (3, 4, 2, 5)),
    ("BatchNorm2d", (4,), {"momentum": None, "affine": False}, (3, 4, 2, 5)),
    ("BatchNorm2d", (4,), {"track_running_stats": False}, (3, 4, 2, 5)),
    ("LayerNorm", ((2, 5),), {}, (3, 2, 5)),
    ("GroupNorm", (2, 4), {}, (3, 4, 5)),
    ("RMSNorm", (5,), {"eps": 1e-6}, (3, 5)),
]


def assert_close(ours, theirs):
    np.testing.assert_allclose(
        ours.numpy(), theirs.detach().numpy(), rtol=1e-4, atol=2e-5, strict=True
    )


@pytest.mark.parametrize(("name", "arguments", "options", "shape"), CASES)
def test_training_and_evaluation(name, arguments, options, shape):
    torch.manual_seed(0)
    ours, theirs = (getattr(module, name)(*arguments, **options) for module in (nn, torch.nn))
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    state = nn.state.get_state_dict(ours)
    assert state.keys() == theirs.state_dict().keys()
    nn.state.load_state_dict(ours, theirs.state_dict())
    for key, _ in theirs.named_parameters():
        state[key].requires_grad = True
    for training in (True, True, False):
        x = (torch.randn(shape) + 2).requires_grad_()
        mine = Tensor(x.detach().numpy(), requires_grad=True)
        with Tensor.train(training):
            result, expected = ours(mine), theirs.train(training)(x)
        weights = torch.randn(expected.shape)
        (result * Tensor(weights.numpy())).sum().backward()
        (expected * weights).sum().backward()
        assert_close(result, expected)
        assert_close(mine.grad, x.grad)
    for key, tensor in theirs.state_dict().items():
        assert_close(state[key], tensor)
    for key, parameter in theirs.named_parameters():
        assert_close(state[key].grad, parameter.grad)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("Linear", (50, 400)),
        ("Conv2d", (8, 400, 3)),
        ("ConvTranspose2d", (8, 400, 3)),
        ("Embedding", (100, 50)),
    ],
)
def test_initialisation(name, arguments):
    torch.manual_seed(0)
    Tensor.manual_seed(0)
    ours, theirs = (getattr(module, name)(*arguments) for module in (nn, torch.nn))
    for key, tensor in theirs.state_dict().items():
        assert getattr(ours, key).numpy().std() == pytest.approx(tensor.std().item(), rel=0.1)
