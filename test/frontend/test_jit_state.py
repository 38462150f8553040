"""What a jitted function changes, and what outlives it."""

import gc
import weakref

import numpy as np
import pytest

import llgrad
from llgrad import Tensor, jit, nn
from test.frontend.watching import counting_traces, floats, only_replays


def test_writes_reach_the_caller():
    @jit
    def f(x, y):
        x += 1
        y[1:] = x[:-1]
        return x + y

    def plain(x, y):
        return f.__wrapped__(x, y)

    for pick in [lambda a, b: (a, b), lambda a, b: (a, a), lambda a, b: (a.flip(0), a)] * 2:
        seen = []
        for function in (f, plain):
            a, b = floats(1, 2, 4), floats(8, 16, 32)
            seen.append([function(*pick(a, b)).tolist(), a.tolist(), b.tolist()])
        assert seen[0] == seen[1]


def test_an_argument_may_be_the_captured_tensor():
    state = floats(1)

    @jit
    def f(x):
        state.assign(state * 2)
        return x + 0

    assert [f(x).item() for x in (floats(7), state, floats(7), state)] == [7, 4, 7, 16]


def test_state_is_updated_in_place_only_when_nothing_else_can_see_it():
    state = floats(1, 2)
    f = jit(lambda: state.assign(state * 2))
    f()
    memory = weakref.ref(state.uop.buffer)
    f()
    assert state.uop.buffer is memory()
    copy, lazy = state.clone(), state + 1
    f()
    assert (copy.tolist(), lazy.tolist(), state.tolist()) == ([4, 8], [5, 9], [8, 16])


def test_two_tensors_over_one_buffer_part_ways():
    @jit
    def f(a, b):
        a += 1
        b *= 3

    for _ in range(2):
        a = floats(1, 2)
        b = (a + 0).realize()
        f(a, b)
        b = a.reshape(2, 1).clone().realize()
        f(a, b)
        assert (a.tolist(), b.tolist()) == ([3, 4], [[6], [9]])


def test_values_swap():
    a, b = floats(1), floats(2)

    @jit
    def swap():
        old = a.clone()
        a.assign(b)
        b.assign(old)
        return old

    assert [(swap().item(), a.item(), b.item()) for _ in range(3)] == [
        (1, 2, 1),
        (2, 1, 2),
        (1, 2, 1),
    ]


def test_a_bad_index_leaves_the_earlier_writes():
    count, table = floats(0), floats(1, 2, 3)

    @jit
    def f(index):
        count.assign(count + 1)
        table[index] = table[index] * 2

    for _ in range(2):  # while tracing, and then in a replay
        before = count.item(), table.tolist()
        with pytest.raises(IndexError):
            f(Tensor([3]))
        assert (count.item() - 1, table.tolist()) == before
        f(Tensor([1]))
    assert table.tolist() == [1, 8, 3]


def test_an_exception_leaves_the_earlier_writes():
    weight, kept = floats(1, requires_grad=True), []

    @jit
    def f():
        (weight * 2).sum().backward()
        weight.assign(weight + 1)
        kept.append(weight * 10)
        raise KeyError

    with pytest.raises(KeyError):
        f()
    assert (weight.item(), weight.grad.item(), kept[0].item()) == (2, 2, 20)


def test_draws_continue_the_sequence():
    draw, seen = lambda: Tensor.rand(3), []
    for function in (draw, jit(draw)):
        Tensor.manual_seed(1)
        seen.append([function().tolist() for _ in range(3)] + [draw().tolist()])
    assert seen[0] == seen[1]


def test_tensors_that_escape_are_right():
    history, state = [], floats(0)

    @jit
    def f(x):
        state.assign(state + x)
        history.append(state * 2)
        return history[-1]

    results = [f(floats(k)) for k in (1, 2, 3)]
    assert [y.item() for y in history] == [2, 6, 12]
    assert all(a is b for a, b in zip(results, history))


def test_a_tensor_that_escapes_unseen_is_right():
    class Sink:
        pass

    sink = Sink()
    f = jit(lambda x: setattr(sink, chr(97), x + 1))
    assert [(f(floats(k)), sink.a.item())[1] for k in range(4)] == [1, 2, 3, 4]


def test_state_made_on_first_use_is_replayed_afterwards():
    class Total:
        @jit
        def add(self, x):
            if not hasattr(self, "sum"):
                self.sum = Tensor.zeros(1)
            self.sum += x

    total = Total()
    with counting_traces() as traces:
        for k in range(5):
            total.add(floats(k))
    assert (total.sum.item(), len(traces)) == (10, 2)


def test_changes_to_python_objects_happen_every_time():
    class Buffers:
        def __init__(self):
            self.front, self.back, self.count = floats(1), floats(2), 0

        @jit
        def swap(self):
            self.front, self.back = self.back, self.front
            return self.front + 0

        @jit
        def tick(self):
            self.count += 1
            return self.front * self.count

    buffers = Buffers()
    assert [buffers.swap().item() for _ in range(4)] == [2, 1, 2, 1]
    assert [buffers.tick().item() for _ in range(3)] == [1, 2, 3]


def test_shared_memory_is_read_and_written():
    @jit
    def f(x):
        old = x.clone()
        x += 1
        return old

    array = np.zeros(4, np.float32)
    f(Tensor.from_numpy(array[::2]))
    array *= 5
    with only_replays():
        old = f(Tensor.from_numpy(array[::2]))
    assert (array.tolist(), old.tolist()) == ([6, 0, 6, 0], [5, 5])
    array.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        f(Tensor.from_numpy(array[::2]))


def test_overlapping_shared_memory():
    @jit
    def f(x, y):
        x += 1
        return y * 2

    array, share = np.zeros(2, np.float32), Tensor.from_numpy
    assert f(share(array), share(array.copy())).tolist() == [0, 0]
    assert f(share(array), share(array)).tolist() == [4, 4]
    captured = share(array)
    assert jit(lambda x: f(x, captured))(share(array)).tolist() == [6, 6]
    assert array.tolist() == [3, 3]


def test_an_array_may_change_after_a_tensor_has_read_it():
    @jit
    def f():
        array = np.ones(2, np.float32)
        doubled = Tensor.from_numpy(array) * 2
        array[0] = 5
        return doubled

    assert [f().tolist() for _ in range(3)] == [[2, 2]] * 3


@pytest.mark.parametrize("as_arguments", [False, True])
def test_training_matches_the_plain_run(as_arguments):
    class Model:
        def __init__(self):
            self.layers = [nn.Linear(3, 4), nn.BatchNorm(4), Tensor.relu, nn.Linear(4, 1)]

        def __call__(self, x):
            return x.sequential(self.layers).dropout(0.25)

    def step(model, optimizer, x):
        with Tensor.train():
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
        return loss

    def train(wrap):
        Tensor.manual_seed(0)
        model = Model()
        optimizer = nn.optim.SGD(nn.state.get_parameters(model), momentum=0.9)
        function = wrap(step if as_arguments else lambda x: step(model, optimizer, x))
        losses = []
        for k in range(4):
            optimizer.lr = 0.01 * (k + 1)
            losses.append(function(*(model, optimizer) * as_arguments, Tensor.randn(8, 3)))
        return [*losses, *nn.state.get_parameters(model), model.layers[0].weight.grad]

    with counting_traces() as traces:
        for found, expected in zip(train(jit), train(lambda f: f), strict=True):
            np.testing.assert_allclose(found.numpy(), expected.numpy(), rtol=1e-4, atol=1e-6)
    assert len(traces) == 1


def test_nothing_is_kept_alive():
    class Model:
        def __init__(self):
            self.weight = floats(2, requires_grad=True)

        @jit
        def __call__(self, x):
            return x * self.weight

    gc.collect()
    gc.disable()
    try:
        before = llgrad.stats().bytes_in_use
        model = Model()
        assert [model(floats(3)).item() for _ in range(2)] == [6, 6]
        reference = weakref.ref(model)
        del model
        assert reference() is None
        assert llgrad.stats().bytes_in_use <= before + 16  # the random state
    finally:
        gc.enable()


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_store_in_place_changes_no_earlier_value(requires_grad):
    state = floats(0).requires_grad_(requires_grad)
    bump = jit(llgrad.no_grad()(lambda: state.assign(state + 1)))
    pending = {}
    for step in range(12):
        if step % 4 == 0:
            pending[step] = state * state
        node = weakref.ref(state.uop) if step % 4 == 2 else lambda: None
        bump()
        assert node() is not state.uop
    assert [x.item() for x in pending.values()] == [0, 16, 64]
    assert (state.item(), state.requires_grad) == (12, requires_grad)
    if requires_grad:
        (pending[4] + state).sum().backward()
        assert state.grad.item() == 9
