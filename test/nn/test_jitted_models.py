"""`jit(model)` stands in for the model."""

import copy
import pickle

import pytest

from llgrad import Tensor, jit, nn
from llgrad.nn.state import get_parameters, get_state_dict, load_state_dict


class Stack:
    def __init__(self, wrap=lambda layer: layer):
        Tensor.manual_seed(0)
        self.layers, self.scale = [wrap(nn.Linear(2, 3)), nn.Linear(3, 1)], 1

    def __call__(self, x):
        return x.sequential(self.layers) * self.scale

    def __getitem__(self, index):
        return self.layers[index]

    def __len__(self):
        return len(self.layers)


@pytest.mark.parametrize("wrap", [jit, jit(strict=True), lambda model: jit(jit(model))])
def test_state_has_the_plain_models_names(wrap):
    model, plain, x = wrap(Stack(wrap)), Stack(), Tensor([1.0, 2.0])
    assert list(get_state_dict(model)) == list(get_state_dict(plain))
    model(x), model(x)
    load_state_dict(model, {name: t * 0 + 1 for name, t in get_state_dict(plain).items()})
    assert model(x).tolist() == [13]


@pytest.mark.parametrize("wrap_step", [lambda step: step, jit])
def test_a_jitted_sublayer_is_trained(wrap_step):
    def train(model):
        optimizer = nn.optim.SGD(get_parameters(model), lr=0.1)

        @wrap_step
        def step(x):
            optimizer.zero_grad()
            model(x).square().sum().backward()
            optimizer.step()

        for _ in range(4):
            step(Tensor([1.0, 2.0]))
        return model[0].weight.flatten().tolist()

    assert train(Stack(jit)) == pytest.approx(train(Stack()), rel=1e-5)


def test_attributes_and_items_are_the_models():
    plain, x = Stack(), Tensor([1.0, 2.0])
    model = jit(plain)
    once = [model(x).item() for _ in range(3)][-1]
    model.scale = 2
    assert plain.scale == 2 and model(x).item() == 2 * once
    assert len(model) == 2 and model[1] is plain[1] and list(model) == plain.layers
    assert "layers" in dir(model) and jit(nn.Linear(1, 1))
    del model.scale
    with pytest.raises(AttributeError, match="scale"):
        model(x)


def test_copies_and_class_attributes():
    class Holder:
        model = jit(Stack())

    x = Tensor([1.0, 2.0])
    for twin in (copy.deepcopy(Holder.model), pickle.loads(pickle.dumps(Holder.model))):
        twin.scale = 3
        assert twin(x).item() == pytest.approx(3 * Holder().model(x).item())


def test_a_model_that_holds_itself_jitted():
    model = Stack()
    model.fast = jit(model)
    assert list(get_state_dict(model)) == list(get_state_dict(Stack()))
