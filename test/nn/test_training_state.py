"""Nothing that a training program asks for is silently ignored."""

import copy

import numpy as np
import pytest

from llgrad import Device, Function, Tensor, grad, jit, nn, no_grad
from llgrad.nn.optim import LAMB, LARS, SGD, Adam, AdamW
from llgrad.nn.state import get_parameters, get_state_dict


def plain(function):
    return function


both_ways = pytest.mark.parametrize("wrap", [plain, jit])


def leaf(*values):
    return Tensor([float(x) for x in values], requires_grad=True)


@pytest.mark.parametrize("jitted", ["nothing", "layer", "backward", "step"])
@pytest.mark.parametrize("kind", ["dropout", "batch norm", "attention"])
def test_a_step_through_a_layer_needs_a_chosen_mode(kind, jitted):
    wraps = {jitted: jit}
    layer = {
        "dropout": lambda x: x.dropout(0.5),
        "batch norm": nn.BatchNorm(2),
        "attention": lambda x: x.scaled_dot_product_attention(x, x, dropout_p=0.5),
    }[kind]
    layer, w = wraps.get("layer", plain)(layer), Tensor.eye(2, requires_grad=True)
    optimizer = SGD([w], lr=0.5)

    @wraps.get("backward", plain)
    def backward():
        optimizer.zero_grad()
        layer(w * 2).sum().backward()

    step = wraps.get("step", plain)(lambda: (backward(), optimizer.step()))
    with Tensor.train(False):
        step(), step()
    before = w.tolist()
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"Tensor.train\(\).*Tensor.train\(False\)"):
            step()
    assert w.tolist() == before and Tensor.training is False
    with Tensor.train(False):
        step()
    assert w.tolist() != before


@both_ways
@pytest.mark.parametrize(
    "find",
    [
        lambda w: grad(lambda w: w.dropout().sum())(w),
        lambda w: grad(lambda both: both[0].dropout().sum())([w])[0],
        lambda w: w.dropout().sum().gradient(w)[0],
        lambda w: (Tensor.ones(1, 2).dropout() @ w).sum().gradient(w)[0],
        lambda w: (w * nn.BatchNorm(2, 0, False)(Tensor.ones(1, 2))).sum().gradient(w)[0],
    ],
)
def test_an_assigned_gradient_needs_a_chosen_mode(wrap, find):
    w = leaf(1, 2)
    optimizer = SGD([w], lr=1)

    @wrap
    def step():
        w.grad = find(w)
        optimizer.step()

    with pytest.raises(RuntimeError, match="inference mode by default"):
        step()
    with Tensor.train(False):
        step()
    assert w.tolist() == [0, 1]


def test_steps_that_need_no_mode(monkeypatch):
    w, frozen = leaf(1, 2), nn.BatchNorm(2)
    optimizer = SGD([w], lr=1)
    w.dropout().sum().backward()  # as for a saliency map
    optimizer.zero_grad()
    (frozen(Tensor.ones(1, 2)).sum() * 0 + w.dropout(0).sum()).backward()
    w.dropout().sum().gradient(w)
    optimizer.step()
    monkeypatch.setattr(Tensor, "training", False)
    optimizer.zero_grad()
    w.dropout().sum().backward()
    optimizer.step()
    assert w.tolist() == [-1, 0]


class Double(Function):
    def forward(ctx, x):
        return x * 2

    def backward(ctx, gradient):
        return gradient * 2


@pytest.mark.parametrize(
    "use",
    [
        plain,
        lambda x: (x * 2 + 1).realize(),
        lambda x: x.reshape(1).softmax().relu()[0],
        lambda x: Tensor.zeros(2).assign(x).double().sum(),
        Double.apply,
        jit(lambda x: x * 2),
        lambda x: jit(Tensor.add)(x, leaf(1)).sum(),
    ],
)
@both_ways
def test_a_released_loss_is_refused(wrap, use):
    w = leaf(1, 2)
    step = wrap(lambda: w.square().sum().backward())
    for read in (False, True, False, True):
        w.grad = None
        loss = step()
        assert not read or loss.item() == 5
        with pytest.raises(RuntimeError, match="retain_graph=True"):
            (use(loss) + w.sum()).backward()
        assert w.grad.tolist() == [2, 4]


def test_a_released_loss_can_be_made_a_constant():
    w = leaf(1, 2)
    loss = w.sum().backward()
    with no_grad():
        scaled = loss * 1
    other = leaf(0)
    other.assign(loss)
    for constant in (loss.detach(), scaled, Tensor(loss), loss.long(), other):
        w.grad = None
        (w * constant).sum().backward()
        assert w.grad.tolist() == [3, 3]


@pytest.mark.parametrize(
    "write",
    [
        lambda x, array: array.fill(5),
        lambda x, array: x.assign(5),
        lambda x, array: x.__setitem__(Tensor([0, 1]), 5),
        lambda x, array: Tensor.from_numpy(array[:2]).assign(5),
        lambda x, array: jit(lambda x: x.assign(5))(x),
    ],
)
@pytest.mark.parametrize("is_lent", [False, True])
def test_a_write_to_shared_memory_leaves_the_gradient(write, is_lent):
    x = Tensor([1.0, 2.0]) if is_lent else Tensor.from_numpy(np.array([1, 2], np.float32))
    array, w = np.asarray(x), leaf(1, 1)
    loss = (x * w).sum() + (x[1] * w).sum()
    write(x, array)
    (loss + (x * w).sum()).backward()
    assert (w.grad.tolist(), array.tolist()) == ([8, 9], [5, 5])


@pytest.mark.parametrize("rows", [slice(1, 3), slice(None, None, 2048), [2, 1]])
def test_a_gradient_keeps_only_the_shared_rows_that_it_reads(rows):
    array, w = np.ones((4096, 2), np.float32), leaf(1, 1)
    data, pool = Tensor.from_numpy(array), Device["CPU"].pool
    before = pool.in_use
    loss = (data[rows] @ w).sum() + (data.T[:, 0] * w).sum()
    assert pool.in_use - before < array.nbytes / 4
    array.fill(5)
    loss.backward()
    assert w.grad.tolist() == [3, 3]


@both_ways
def test_a_rate_that_was_read_keeps_its_value(wrap):
    w = leaf(0)
    optimizer = SGD([w], lr=1.0)
    state, w.grad = get_state_dict(optimizer), Tensor([1.0])

    @wrap
    def step():
        optimizer.lr *= 0.5
        optimizer.lr.assign(optimizer.lr * 0.5)
        optimizer.lr[0] *= 2
        optimizer.step()

    rates = [(optimizer.lr, step())[0] for _ in range(4)]
    assert [rate.item() for rate in rates] == [1, 0.5, 0.25, 0.125]
    assert (state["lr"].item(), w.item()) == (0.0625, -0.9375)
    assert wrap is plain or "1 trace" in step.report()
    optimizer.lr = rates[0]
    assert copy.deepcopy(optimizer).lr.item() == 1


ADAPTIVE = {"b1": 0.5, "b2": 0.6, "eps": 0.1, "weight_decay": 0.3}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (SGD, {"momentum": 0.5, "weight_decay": 0.3, "nesterov": True}),
        (LARS, {"momentum": 0.5, "weight_decay": 0.3, "eta": 0.2}),
        *[(kind, ADAPTIVE) for kind in (Adam, AdamW, LAMB)],
    ],
)
def test_setting_an_option_is_as_giving_it(kind, options):
    def train(given, later):
        w = leaf(1, -2)
        optimizer = kind([w], 0.1, **given)
        for name, value in later.items():
            setattr(optimizer, name, value)
        for _ in range(2):
            w.grad = w.detach().square()
            optimizer.step()
        return w.tolist()

    assert train({}, options) == train(options, {}) != train({}, {})


def test_a_jitted_step_follows_its_options():
    w = leaf(1)
    optimizer, w.grad = LARS([w], 0.5, momentum=0, weight_decay=0, eta=0), Tensor([1.0])
    step = jit(optimizer.step)
    step(), step(), step()
    optimizer.skip_list = [w]
    step(), step(), step()
    assert w.item() == -0.5
    optimizer.momentum = 1
    step()
    assert w.item() == -1.5


@pytest.mark.parametrize(
    ("make", "name", "value", "error", "message"),
    [
        (lambda: Adam([leaf(1)]), "betas", (0.5, 0.5), AttributeError, "lr, b1, b2"),
        (lambda: Adam([leaf(1)]), "params", [], AttributeError, "can't set params"),
        (lambda: Adam([leaf(1)]), "b1", 1, ValueError, "below 1"),
        (lambda: SGD([leaf(1)]), "weight_decay", -1, ValueError, "not negative"),
        (lambda: nn.BatchNorm(1), "training", True, AttributeError, "Tensor.train"),
        (lambda: nn.Conv2d(1, 1, 1), "padding_mode", "reflect", AttributeError, "x.pad"),
        (lambda: nn.Embedding(1, 1), "max_norm", 1, AttributeError, "scale"),
        (lambda: leaf(1), "data", 5.0, AttributeError, "assign"),
    ],
)
def test_an_assignment_that_would_do_nothing_raises(make, name, value, error, message):
    with pytest.raises(error, match=message):
        setattr(make(), name, value)


@both_ways
def test_data_is_a_detached_view(wrap):
    layer = nn.Linear(1, 1)
    SGD(get_parameters(layer))

    @wrap
    def update():
        layer.bias.data[...] = 3
        layer.bias.data -= 1

    update(), update()
    assert layer.bias.data().tolist() == [2] and layer.bias.requires_grad
    assert not layer.bias.data.requires_grad
