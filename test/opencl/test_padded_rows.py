"""On Hopper, a temporary with odd rows is stored with padding, so its products need no copy."""

import numpy as np
import pytest

from llgrad import Tensor, jit
from llgrad.engine.executable import Executable
from support.machines import BULK

ROWS, FEATURES, CLASSES, PITCH = 72, 8, 515, 576


@pytest.fixture
def _needs_a_device():
    """The simulator needs none."""


@pytest.fixture
def temporaries(monkeypatch):
    """The bytes of each temporary of the schedules that are compiled for the GPU."""
    found, make = [], Executable.__init__

    def record(self, device, *arguments):
        make(self, device, *arguments)
        found.extend(self.temporaries if device.name != "CPU" else ())

    monkeypatch.setattr(Executable, "__init__", record)
    return found


def test_values_that_overwrite_each_other_share_one_padded_block(machine, temporaries):
    @jit
    def function(x, w, labels):
        logits = (x @ w.T).contiguous()
        return (logits - logits.gather(1, labels).contiguous()).contiguous() @ w

    x, w = machine.integers(ROWS, FEATURES), machine.integers(CLASSES, FEATURES)
    machine.check(function, x, w, CLASSES - 1 - 3 * np.arange(ROWS)[:, None])
    assert [size for size in temporaries if size >= ROWS * CLASSES * 2] == [ROWS * PITCH * 2]


@pytest.mark.parametrize(
    "other_use",
    [lambda y: y, lambda y: y.reshape(CLASSES, ROWS).T.contiguous()],
    ids=["a result", "read across its rows"],
)
def test_rows_that_must_stay_dense(machine, other_use):
    def function(x, bias, w):
        y = (x + bias).contiguous()
        return y @ w, other_use(y)

    arrays = [machine.integers(*x) for x in ((ROWS, CLASSES), (CLASSES,), (CLASSES, FEATURES))]
    found = jit(function)(*map(machine.tensor, arrays))
    for actual, wanted in zip(found, function(*[Tensor(x, device="CPU") for x in arrays])):
        np.testing.assert_array_equal(actual.numpy(), wanted.numpy())
    assert machine.uses(BULK) and machine.uses("phase1")  # which copies the rows first
