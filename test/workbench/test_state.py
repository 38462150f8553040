"""`explain` and `export` leave a function's state as it was."""

import numpy as np
import pytest

from llgrad import Tensor, explain, export

calls = 0
fronts = pytest.mark.parametrize("front", [Tensor, np.array])


class Recurrent:
    def __init__(self, h):
        self.h, self.past, self.last = h, [], h * 0

    def step(self, x):
        global calls
        calls += 1
        self.h = self.h + x
        self.past.append(self.h)
        return x * 2 + self.h

    def look(self, x):
        self.last = x + self.h
        return self.last * 2


@fronts
def test_a_replaced_attribute_is_put_back_and_cannot_be_exported(front, tmp_path):
    model, x = Recurrent(front([1.0, 2.0])), front([10.0, 10.0])
    h = model.h
    assert explain(model.step, x).kernels
    with pytest.raises(ValueError, match="changes a captured"):
        export(model.step, x, path=tmp_path / "f")
    assert model.h is h and h.tolist() == [1, 2] and model.past == [] and calls == 0


@fronts
def test_an_attribute_that_is_only_set_can_be_exported(front, tmp_path):
    model = Recurrent(front([1.0, 2.0]))
    export(model.look, front([10.0, 10.0]), path=tmp_path / "f")
    assert (tmp_path / "f.o").exists() and model.last.tolist() == [0, 0]


def test_closures_and_ndarrays_of_tensor_code(tmp_path):
    scales, total = np.ones(4, np.float32)[::-2], Tensor([0.0, 0.0])

    def doubling(x):
        scales[:] *= 2
        return x * Tensor(scales)

    def adding(x):
        nonlocal total
        total = total + x

    for function in (doubling, adding):
        assert explain(function, Tensor.ones(2)).kernels
        with pytest.raises(ValueError, match="changes a captured"):
            export(function, Tensor.ones(2), path=tmp_path / "f")
    assert scales.tolist() == [1, 1] and total.tolist() == [0, 0]
