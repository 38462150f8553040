"""However many operands, results and run-time numbers a graph has, each kernel's arguments fit."""

import numpy as np
import pytest

import llgrad
from llgrad import Tensor, jit
from llgrad.engine import executable
from llgrad.engine.device import Call

PROMISED = 128  # by OpenCL: 1,024 bytes
MANY = 300


@pytest.fixture(autouse=True)
def arguments_fit(monkeypatch):
    counts, plan = [], executable.FrameLayout.__init__

    def counted(self, *arguments):
        plan(self, *arguments)
        counts.extend(len(step.slots) for step in self.steps if isinstance(step, Call))

    monkeypatch.setattr(executable.FrameLayout, "__init__", counted)
    llgrad.clear_caches()
    yield
    assert max(counts) <= PROMISED


def decay(rate, x, steps):
    for _ in range(steps):
        x = x * rate
    return x


@pytest.mark.parametrize("steps", [MANY, pytest.param(5000, marks=pytest.mark.stress)])
def test_the_gradient_of_a_long_loop_with_one_parameter(steps):
    slope = llgrad.grad(lambda rate: decay(rate, 1.0, steps))(Tensor(np.array(0.9999))).item()
    np.testing.assert_allclose(slope, steps * 0.9999 ** (steps - 1), rtol=1e-10)


@pytest.mark.parametrize("device", ["CPU", "gpu"])
def test_many_results(request, device):
    chain = [Tensor([0, 1], device=request.getfixturevalue(device) if device == "gpu" else device)]
    for _ in range(MANY):
        chain.append(chain[-1] + 1)
    Tensor.realize(*chain)
    assert [x.tolist() for x in chain] == [[count, count + 1] for count in range(MANY + 1)]


def test_many_offsets_that_keep_changing():
    values = np.arange(2 * MANY)
    x = Tensor(values)
    for shift in range(4):
        total = sum(x[at + shift : at + shift + 2] for at in range(MANY))
        assert total.tolist() == [values[at : at + MANY].sum() for at in (shift, shift + 1)]


def test_many_constants_that_keep_changing():
    x = Tensor([1, 2])
    for shift in range(4):
        total = sum(x * (at + shift) for at in range(2, MANY))
        assert total.tolist() == [k * sum(range(2 + shift, MANY + shift)) for k in (1, 2)]


def test_many_ints_that_keep_changing():
    weighted = jit(lambda x, *factors: sum(x * factor for factor in factors))
    for shift in range(5):
        factors = range(shift, MANY + shift)
        assert weighted(Tensor([1, 2]), *factors).tolist() == [sum(factors), 2 * sum(factors)]
