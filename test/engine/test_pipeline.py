"""The pipeline, step by step: schedule, compile, run."""

import numpy as np
import pytest

from llgrad import Device, Tensor, UOp, clear_caches, stats
from llgrad.engine import (
    ExecItem,
    ScheduleItem,
    get_program,
    lower_schedule_item,
    method_cache,
    schedule_cache,
)

DATA = np.arange(24, dtype=np.float32).reshape(4, 6)


def run(items):
    for item in items:
        ExecItem(lower_schedule_item(item).prg, item.bufs).run()


def test_running_the_items_realizes_the_tensors():
    x = Tensor(DATA)
    a = (x @ x.T).relu()
    b = a.sum(0).reshape(2, 2)
    items = Tensor.schedule(a, b)
    assert [type(item) for item in items] == [ScheduleItem] * 2
    assert isinstance(items[0].ast, UOp)
    assert "range_reduce ADD" in str(items[0]) and "float32[24]" in str(items[0])
    assert "phase0" in get_program(items[0].ast, Device.default.renderer).src
    run(items)
    before = stats().kernels_run
    np.testing.assert_array_equal(b.numpy().ravel(), (DATA @ DATA.T).sum(0))
    np.testing.assert_array_equal(a.numpy(), DATA @ DATA.T)
    assert stats().kernels_run == before
    assert Tensor.schedule(a, b) == []


def test_a_dropped_schedule_changes_nothing():
    t = Tensor(DATA)
    t += 1
    t[0] = 7
    before = stats().kernels_run
    assert t.schedule()
    assert stats().kernels_run == before
    np.testing.assert_array_equal(t.numpy(), np.vstack([np.full(6, 7), DATA[1:] + 1]))


def test_a_half_run_schedule_loses_nothing():
    t = Tensor(DATA)
    t += 1
    t[0] = 7
    run(t.schedule()[:1])
    np.testing.assert_array_equal(t.numpy(), np.vstack([np.full(6, 7), DATA[1:] + 1]))


@pytest.mark.parametrize("first", [run, lambda items: None])
def test_a_stale_item_that_stores_in_place_raises(first):
    t = Tensor(DATA)
    t += 1
    items = t.schedule()
    first(items)
    t.realize()
    with pytest.raises(RuntimeError, match="stale"):
        run(items)
    np.testing.assert_array_equal(t.numpy(), DATA + 1)


def test_an_item_that_stores_elsewhere_can_run_again():
    x = Tensor(DATA)
    y = x + 1
    items = y.schedule()
    run(items * 2)
    np.testing.assert_array_equal(y.numpy(), DATA + 1)


def test_items_out_of_order_raise():
    x = Tensor(DATA)
    with pytest.raises(RuntimeError, match="in order"):
        run(((x @ x.T) @ x).schedule()[::-1])


def test_run_time_scalars_travel_in_bufs():
    x = Tensor(DATA)
    for k in range(4):
        y = x[k] * (k + 2.5)
        (item,) = y.schedule()
        run([item])
        np.testing.assert_array_equal(y.numpy(), DATA[k] * (k + 2.5))
    assert len(item.bufs) == 4


def test_pieces_of_a_concatenation_are_all_needed():
    x = Tensor(DATA)
    y = x.cat(*[x + k for k in range(5)])
    items = y.schedule()
    run(items[:-1])
    assert y.schedule()
    run(items[-1:])
    np.testing.assert_array_equal(y.numpy(), np.vstack([DATA, *[DATA + k for k in range(5)]]))


def test_a_bad_index_raises_when_its_item_runs():
    x = Tensor(DATA)
    with pytest.raises(IndexError):
        run(x[Tensor([1, 2]) * 3].schedule())


def test_arguments_that_do_not_fit_are_refused():
    big, small, whole = (Tensor(x) + 1 for x in (DATA, DATA[0], DATA.astype(np.int32)))
    program = lower_schedule_item(big.schedule()[0]).prg
    for bufs in (small.schedule()[0].bufs, whole.schedule()[0].bufs, [], [1, 2]):
        with pytest.raises(ValueError, match="argument"):
            ExecItem(program, bufs).run()
    with pytest.raises(TypeError, match="ast"):
        get_program(big.uop, Device.default.renderer)


def test_caches_are_hit_by_structure_and_can_be_cleared():
    clear_caches()
    for data in (DATA, DATA + 1):
        (Tensor(data).exp() * 3).realize()
    assert len(method_cache) == len(schedule_cache) == 1
    clear_caches()
    assert len(method_cache) == len(schedule_cache) == 0


def test_an_unknown_device_is_named():
    with pytest.raises(ValueError, match="'TPU'.*CPU"):
        Device["tpu"]
