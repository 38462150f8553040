"""Weights are prepared once for many calls, and every write to them is seen."""

import gc

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import llgrad
from llgrad import Tensor, jit, nn
from llgrad.engine import ExecItem, keeping, lower_schedule_item
from llgrad.engine.buffer import kept_memory
from llgrad.llvm import contractions, winograd

SHAPE = (32, 32, 3, 3)


@pytest.fixture(autouse=True)
def even_small_weights(monkeypatch):
    monkeypatch.setattr(keeping, "FEWEST_BYTES", 0)
    monkeypatch.setattr(winograd, "DIRECT_CYCLES", 1e9)
    kept_memory.clear()


def whole(*shape, seed=0):
    return np.random.default_rng([*shape, seed]).integers(-3, 4, shape).astype(np.float32)


def on_cpu(array):
    return Tensor(array, device="CPU")


class Model:
    def __init__(self, weight=None):
        self.weight = on_cpu(whole(*SHAPE)) if weight is None else weight
        self.forward = jit(lambda model, x: x.conv2d(model.weight), strict=True)

    def check(self, calls=1):
        for seed in range(calls):
            x = whole(1, 32, 8, 8, seed=seed)
            windows = sliding_window_view(x, (3, 3), (2, 3))
            expected = np.einsum("bcyxij,kcij->bkyx", windows, self.weight.numpy())
            with llgrad.no_grad():
                np.testing.assert_array_equal(self.forward(self, on_cpu(x)).numpy(), expected)


def warm_model():
    model = Model()
    model.check(calls=keeping.FEW_CALLS + 1)
    assert len(kept_memory) == 1
    return model


def test_later_calls_use_what_the_first_has_prepared():
    model = warm_model()
    ((_, (filters,)),) = kept_memory.values()
    filters.block.bytes[:] = 0
    with llgrad.no_grad():
        assert not model.forward(model, on_cpu(whole(1, 32, 8, 8))).numpy().any()


@pytest.mark.parametrize("shape", [(40, 300, 70), (50, 4500, 37)], ids=["whole", "blocked"])
def test_a_product_keeps_its_panels(shape, monkeypatch):
    monkeypatch.setattr(contractions, "WORTH_KEEPING", 0)
    rows, depth, columns = shape
    weight = on_cpu(whole(2, columns, depth))
    layer = jit(lambda x: x @ weight.transpose(1, 2), strict=True)
    for seed in range(2):
        x = whole(2, rows, depth, seed=seed)
        expected = x @ weight.numpy().transpose(0, 2, 1)
        np.testing.assert_array_equal(layer(on_cpu(x)).numpy(), expected)
    ((_, (panels,)),) = kept_memory.values()
    panels.block.bytes[:] = 0
    assert not layer(on_cpu(x)).numpy().any()


def assign(model):
    model.weight.assign(on_cpu(whole(*SHAPE, seed=1)))


def in_place(model):
    address = model.weight.uop.buffer.block.address
    model.weight += 1
    assert model.weight.realize().uop.buffer.block.address == address


def one_element(model):
    model.weight[3, 4, 1, 1] = 9


def under_jit(model):
    jit(lambda weight: weight.assign(weight * 2), strict=True)(model.weight)


def in_a_compiled_loop(model):
    @jit(strict=True)
    def raise_row(weight, count):
        for at in range(count):
            weight[at % 32, 0, 0, 0] += 1

    raise_row(model.weight, 5000)


def by_hand(model):
    model.weight *= 3
    for item in model.weight.schedule():
        lower_schedule_item(item).run()


def by_a_kernel_on_its_buffer(model):
    (item,) = (on_cpu(whole(*SHAPE, seed=2)) * 2).schedule()
    ExecItem(lower_schedule_item(item).prg, [model.weight.uop.buffer, *item.bufs[1:]]).run()


def load_state_dict(model):
    nn.state.load_state_dict(model, {"weight": on_cpu(whole(*SHAPE, seed=1))})


def replace(model):
    model.weight = on_cpu(whole(*SHAPE, seed=1))


def through_dlpack(model):
    view = np.from_dlpack(model.weight)
    if not view.flags.writeable:
        pytest.skip("this NumPy can't write through DLPack")
    view += 1


def optimizer_step(model):
    optimizer = nn.optim.SGD([model.weight], lr=1.0)
    model.weight.sum().backward()
    optimizer.step()


@pytest.mark.parametrize(
    "write",
    [
        *(assign, in_place, one_element, under_jit, in_a_compiled_loop, by_hand),
        *(by_a_kernel_on_its_buffer, load_state_dict, replace, through_dlpack, optimizer_step),
    ],
)
def test_a_write_is_seen(write):
    model = warm_model()
    before = model.weight.numpy()
    write(model)
    model.check(calls=2)
    assert (model.weight.numpy() != before).any()
    assert len(kept_memory) == 1


def test_a_result_whose_memory_is_reused_is_seen():
    scaled, base = jit(lambda x, y: x * y), on_cpu(whole(*SHAPE))
    for _ in range(4):
        model = Model(scaled(base, on_cpu(np.float32([1]))))
    model.check(calls=keeping.FEW_CALLS + 1)
    for factor in (2, 3):
        model.weight = scaled(base, on_cpu(np.float32([factor])))
    model.check()


@pytest.mark.parametrize("is_lent", [False, True])
def test_nothing_is_kept_of_shared_memory(is_lent):
    if is_lent:
        model = warm_model()
        array = np.from_dlpack(model.weight)
    else:
        model = Model(Tensor.from_numpy(array := whole(*SHAPE)))
    for _ in range(3):
        model.check()
        assert not kept_memory
        if array.flags.writeable:
            array += 1


def test_weights_that_keep_changing_are_no_longer_kept():
    model = warm_model()
    for _ in range(keeping.ATTEMPTS + 1):
        in_place(model)
        model.check()
    assert not kept_memory


def test_data_in_a_container_leaves_the_weights_kept():
    weight = on_cpu(whole(*SHAPE))
    layer = jit(lambda batch: batch["image"].conv2d(weight), strict=True)
    for seed in range(keeping.ATTEMPTS + 3):
        x = on_cpu(whole(1, 32, 16, 16, seed=seed))
        np.testing.assert_array_equal(layer({"image": x}).numpy(), x.conv2d(weight).numpy())
    ((watches, _),) = kept_memory.values()
    assert [watch() for watch in watches] == [weight.uop.buffer]


def test_arguments_and_training_keep_nothing():
    x, weight = on_cpu(whole(1, 32, 8, 8)), on_cpu(whole(*SHAPE))
    jit(Tensor.conv2d)(x, weight)
    weight.requires_grad = True
    jit(lambda x: x.conv2d(weight))(x)
    jit(lambda x: x.conv2d(weight).sum().backward())(x)
    assert not kept_memory


def test_a_small_model_and_a_long_batch_keep_nothing(monkeypatch):
    weight = on_cpu(whole(64, 64))
    jit(lambda x: x @ weight)(on_cpu(whole(1 << 14, 64)))
    monkeypatch.undo()
    Model().check()
    assert not kept_memory


def test_the_memory_is_given_back():
    model = warm_model()
    leaf = Tensor([1.0, 2.0], requires_grad=True, device="CPU")
    (leaf * leaf).sum().backward()
    leaf.grad.realize()
    assert not kept_memory
    model.check(calls=keeping.FEW_CALLS + 1)
    llgrad.clear_caches()
    assert not kept_memory
    model.check()
    assert kept_memory
    model.weight = None
    assert not kept_memory
    model = warm_model()
    model.forward = None
    gc.collect()
    assert not kept_memory


def test_a_function_in_a_cycle_gives_the_memory_back():
    model = warm_model()
    cycle = [model.forward]
    cycle.append(cycle)
    model.forward = cycle = None
    gc.collect()
    assert not kept_memory


def test_a_call_in_another_thread_may_prepare_other_weights_meanwhile(monkeypatch):
    first, second = Model(), Model(on_cpu(whole(*SHAPE, seed=1)))
    second.forward, waiting = first.forward, [second]
    first.check()
    kept_memory.clear()

    def set_and_switch(executable, name, value):
        vars(executable)[name] = value
        if name == "_watches" and waiting:
            executable._attempts = 0
            waiting.pop().check()

    monkeypatch.setattr(keeping.Keeping, "__setattr__", set_and_switch)
    first.check()
    assert not waiting
    second.check()


def test_the_memory_is_bounded(monkeypatch):
    first = warm_model()
    ((_, kept),) = kept_memory.values()
    monkeypatch.setattr(keeping, "MOST_BYTES", kept[0].nbytes * 3 // 2)
    second = warm_model()
    ((watches, _),) = kept_memory.values()
    assert watches[0]() is second.weight.uop.buffer
    first.check()


def test_what_is_computed_from_weights_alone_is_computed_once():
    weight, norm = on_cpu(whole(*SHAPE)), nn.BatchNorm(32, eps=0)
    for tensor in nn.state.get_parameters(norm) + [norm.running_mean, norm.running_var]:
        tensor.to_("CPU")
    layer, x = jit(lambda x: norm(x.conv2d((weight * 2).contiguous()))), on_cpu(whole(1, 32, 8, 8))
    counts = []
    for _ in range(3):
        before = llgrad.stats().kernels_run
        first = layer(x).numpy()
        counts.append(llgrad.stats().kernels_run - before)
    assert counts[2] < counts[0]
    norm.running_var.assign(norm.running_var * 4)
    np.testing.assert_array_equal(layer(x).numpy(), first / 2)
