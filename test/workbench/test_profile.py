"""`profile`, and LLGRAD_DEBUG."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from llgrad import Device, Tensor, clear_caches, grad, jit, profile
from llgrad.engine import lower_schedule_item
from llgrad.engine.events import observers
from llgrad.workbench.roofline import roofline_of


def kinds(recorded):
    return [event.kind for event in recorded.events]


def test_every_kind_of_event_is_recorded_in_order():
    clear_caches()
    with profile() as p:
        result = (Tensor(np.ones(11, np.float32)) * 7).numpy()
    Tensor([1.0]).numpy()
    assert result.tolist() == [7] * 11 and not observers
    assert kinds(p) == ["upload", "compile", "forward", "download"]
    assert (p.events[2].operations, p.events[2].nbytes) == (11, 88)
    assert all(word in str(p) for word in ("map_11", "GFLOP/s", "GB/s", "%", "total"))
    assert "<table>" in p._repr_html_()


def test_a_trace_made_earlier_tells_forward_from_backward():
    w = Tensor(np.eye(4, dtype=np.float32), requires_grad=True)

    @jit
    def step(x):
        w.grad = None
        ((x @ w).exp() @ w).square().sum().backward()

    step(x := Tensor(np.ones((4, 4), np.float32)))
    expected = w.grad.numpy()
    with profile() as p:
        step(x)
    assert kinds(p)[0] == "forward" and kinds(p)[-1] == "backward"
    np.testing.assert_array_equal(w.grad.numpy(), expected)


def test_grad_and_a_kernel_run_by_hand():
    x = Tensor([1.0, 2.0])
    with profile() as p:
        grad(lambda x: (x * x).sum())(x).realize()
        lower_schedule_item((x + 5).schedule()[0]).run()
    assert [kind for kind in kinds(p) if kind != "compile"] == ["backward", "forward"]


def test_run_time_sizes_count_at_their_values():
    total, x = jit(lambda x, n: x[:n].sum()), Tensor(np.ones(90, np.float32))
    for n in (10, 20, 30):
        total(x, n)
    with profile() as p:
        assert total(x, 40).item() == 40
    assert [event.operations for event in p.events if event.kind == "forward"] == [40]


def test_a_bad_index_still_raises_and_ends_the_profile():
    pick = jit(lambda x, at: x[at])
    with pytest.raises(IndexError), profile():
        pick(Tensor([1.0]), Tensor([3]))
    assert not observers


def test_the_saved_trace_has_a_named_track_for_each_event(tmp_path):
    with profile() as p:
        (Tensor([1.0, 2.0]) + 5).numpy()
    p.save(tmp_path / "trace.json")
    records = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    spans = [record for record in records if record["ph"] == "X"]
    named = {record["tid"] for record in records if record["name"] == "thread_name"}
    assert [span["cat"] for span in spans] == kinds(p)
    assert [span["dur"] for span in spans] == [1e6 * event.seconds for event in p.events]
    assert all(span["ts"] >= 0 and span["tid"] in named for span in spans)


def test_opencl_kernels_are_timed_in_order_with_the_other_work(gpu):
    x = Tensor(np.arange(8, dtype=np.float32), device=gpu)
    with profile() as p:
        np.testing.assert_array_equal((x * 2).numpy(), 2 * np.arange(8))
    (kernel,) = [event for event in p.events if event.kind == "forward"]
    assert kernel.device == gpu.name and kernel.seconds > 0


def test_the_roofline_is_measured_once(monkeypatch):
    measured = roofline_of("CPU")
    roofline_of.cache_clear()
    monkeypatch.setattr(type(Device["CPU"]), "measure_roofline", None)
    assert roofline_of("CPU") == measured


@pytest.mark.stress
@pytest.mark.parametrize("name", ["CPU", "OPENCL"])
def test_a_real_roofline_is_plausible(name, monkeypatch, gpu):
    monkeypatch.undo()
    assert all(1e7 < rate < 1e16 for rate in Device[name].measure_roofline())


def test_debug_prints_kernels_code_and_totals(tmp_path):
    code = "from llgrad import Tensor; x = Tensor([1., 2.]); (x * 3).numpy(); (x * 3).numpy()"
    settings = {"LLGRAD_DEBUG": "3", "LLGRAD_CACHE_DIR": str(tmp_path)}
    log = subprocess.check_output(
        [sys.executable, "-c", code],
        env=os.environ | settings,
        cwd=Path(__file__).parents[2],
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert log.count("llgrad: forward") == 2 and "total forward: 2" in log
    assert "define void @phase0" in log
