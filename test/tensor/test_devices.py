"""Moving tensors between devices. A second instance of the CPU backend stands in for another."""

import pytest

from llgrad import Device, Tensor
from llgrad.llvm.device import open_device


@pytest.fixture(scope="module")
def other():
    device = open_device("CPU")
    device.name = "OTHER"
    return device


def test_mixing_devices_names_both(other):
    here, there = Tensor([0]), Tensor([0], device=other)
    for mix in (Tensor.add, Tensor.cat, Tensor.assign, Tensor.__getitem__, Tensor.matmul):
        with pytest.raises(ValueError, match=f"{Device.default.name}, OTHER"):
            mix(here, there)


def test_gradients_flow_across_a_transfer(other):
    x = Tensor([1.0, 2.0], requires_grad=True)
    y = (x * 3).to(other)
    (y * y).sum().backward()
    assert (y.device, y.tolist()) == ("OTHER", [3, 6])
    assert (x.grad.device, x.grad.tolist()) == (x.device, [18, 36])


def test_a_leaf_moves_with_its_gradient(other):
    x = Tensor([1.0, 2.0], requires_grad=True)
    x.sum().backward()
    assert x.to_(other) is x
    (x * x).sum().backward()
    assert (x.grad.device, x.grad.tolist()) == ("OTHER", [3, 5])


def test_equal_constants_stay_on_their_own_devices(other):
    here, there = Tensor.arange(3).realize(), Tensor.arange(3, device=other).realize()
    assert here.uop.buffer.device is Device.default and there.uop.buffer.device is other
