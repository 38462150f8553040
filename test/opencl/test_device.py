"""The OpenCL device: names, transfers, replay, caches and errors."""

import gc
import os
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import llgrad
from llgrad import Device, Tensor, dtypes
from llgrad.cli import main
from llgrad.opencl import driver, helpers, transfers
from llgrad.opencl.device import OpenClRenderer
from llgrad.opencl.target import Target


def test_names(gpu):
    assert Device["opencl"] is Device["OPENCL:0"] is gpu and gpu.name == Device.GPU == "OPENCL"
    for name in ("OPENCL:99", "OPENCL:-1", "OPENCL:x"):
        with pytest.raises(ValueError, match="OpenCL has OPENCL"):
            Device[name]


def test_the_command_lists_devices(gpu, capsys):
    assert main(["devices"]) == 0
    first, second, *_ = capsys.readouterr().out.splitlines()
    assert first.startswith("CPU ") and second.startswith("OPENCL ") and gpu.target.name in second


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", dtypes.bfloat16, "float64"])
@pytest.mark.parametrize("shape", [(), (0, 3), (5, 7)])
def test_values_survive_a_round_trip(dtype, shape):
    array = np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype).T
    x = Tensor(array, device="CPU").gpu()
    assert (x.device, x.cpu().device) == ("OPENCL", "CPU")
    np.testing.assert_array_equal(x.cpu().numpy(), array, strict=True)
    np.testing.assert_array_equal(Tensor(array, device="OPENCL").numpy(), array, strict=True)


@pytest.mark.parametrize("nbytes", [4096, 6 * 1024, 9001])
def test_a_large_copy_passes_through_pinned_pieces(gpu, monkeypatch, nbytes):
    monkeypatch.setattr(transfers, "PIECE_BYTES", 1024)
    monkeypatch.setattr(gpu, "transfers", transfers.Transfers(3))
    array = np.random.default_rng(0).integers(0, 256, nbytes, np.uint8)
    np.testing.assert_array_equal(Tensor(array, device="OPENCL").realize().numpy(), array)
    assert len(gpu.transfers._pieces) == min(3, nbytes // 2048)


@pytest.mark.parametrize("is_direct", [True, False])
def test_kernels_are_queued_with_no_event_where_the_driver_can_be_called(monkeypatch, is_direct):
    import pyopencl as cl

    queued, enqueue = [], cl.enqueue_nd_range_kernel
    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", lambda *x: queued.append(enqueue(*x)))
    if not is_direct:
        monkeypatch.setattr("llgrad.opencl.entries.find_entry", lambda *_: None)
    llgrad.clear_caches()
    assert (Tensor([1.0, 2.0], device="OPENCL") + 1).tolist() == [2, 3]
    assert len(queued) == (not is_direct or sys.platform == "win32")


def test_empty_results():
    assert (Tensor.ones(0, 3, device="OPENCL") + 1).numpy().shape == (0, 3)


def test_gradients_cross_transfers_and_move_with_their_tensor():
    x = Tensor([1.0, 2.0], requires_grad=True, device="CPU")
    y = x.gpu()
    (y * y).cpu().sum().backward()
    assert (x.grad.device, x.grad.tolist()) == ("CPU", [2, 4])
    assert x.gpu_() is x and (x.grad.device, x.grad.tolist()) == ("OPENCL", [2, 4])
    assert x.cpu_().device == "CPU"


def test_mixing_devices_names_both():
    with pytest.raises(ValueError, match="CPU, OPENCL"):
        Tensor([1], device="CPU") + Tensor([1], device="OPENCL")


def test_a_bad_index_stops_later_steps():
    x = Tensor([1, 2, 3], device="OPENCL")
    assert x[Tensor([2], device="OPENCL") + 0].tolist() == [3]
    with pytest.raises(IndexError):
        x[Tensor([3], device="OPENCL") + 0].realize()


def test_threads_replay_one_function_with_their_own_arguments():
    scale = llgrad.jit(lambda x, k: x * k)

    def work(number):
        x = Tensor(np.full(100, number, np.float32), device="OPENCL")
        results = [scale(x, k + 0.5) for k in range(30)]
        return [result.numpy()[-1] for result in results]

    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(work, range(8)))
    np.testing.assert_array_equal(results, np.outer(range(8), np.arange(30) + 0.5))


def test_a_negative_argument_can_decide_how_many_groups_run():
    head = llgrad.jit(lambda x, n: x[:n] + 1)
    x = Tensor(np.zeros(1000, np.int32), device="OPENCL")
    for n in (-1, -2, -700, -999):
        assert head(x, n).tolist() == [1] * (1000 + n)


def test_a_kernel_is_built_once_and_then_comes_from_its_binary(gpu, monkeypatch):
    built, build = [], driver.build
    monkeypatch.setattr(driver, "build", lambda *x: built.append(type(x[1])) or build(*x))
    x = Tensor(np.arange(19, dtype=np.uint16), device=gpu)
    for _ in range(2):
        assert (x * x ^ x).tolist() == [k * k ^ k for k in range(19)]
        llgrad.clear_caches()
    assert built == [str, bytes]


@pytest.mark.parametrize(("capability", "count"), [((0, 0), 1), ((9, 0), 4)])
def test_only_a_driver_that_is_known_to_be_safe_gets_several_builds_at_once(
    capability, count, monkeypatch
):
    monkeypatch.setattr("llgrad.opencl.device._host_threads", lambda: 4)
    assert OpenClRenderer(Target(compute_capability=capability), None).builders == count


def test_a_schedules_kernels_are_built_together_and_then_loaded_together(gpu, monkeypatch):
    built, build, both = [], driver.build, threading.Barrier(2, timeout=30)
    monkeypatch.setattr(gpu.renderer, "builders", 2)

    def build_with_another(context, code, target):
        both.wait()
        built.append(type(code))
        return build(context, code, target)

    monkeypatch.setattr(driver, "build", build_with_another)
    x, filters = Tensor(np.arange(23, dtype=np.uint16), device=gpu), warnings.filters.copy()
    for _ in range(2):
        assert ((x * x | x).contiguous() - x).tolist() == [(k * k | k) - k for k in range(23)]
        llgrad.clear_caches()
    assert built == [str, str, bytes, bytes] and warnings.filters == filters


@pytest.mark.parametrize("device", ["OPENCL", "OPENCL:99"])
def test_a_backlog_starts_a_helper_that_ends_with_it_and_may_fail(gpu, monkeypatch, device):
    monkeypatch.setattr(helpers, "BACKLOG", 1)
    monkeypatch.setattr(gpu.renderer, "helpers", team := helpers.Helpers(device, 1))
    with team.ahead_of("another thread's"):
        assert not team._all
        assert gpu.renderer.compile("kernel void phase0(global int* x) { x[0] = 7; }")
        (helper,) = team._all
        assert team._idle == [helper] * (device == "OPENCL")
    assert helper.poll() is not None and not team._all


def test_a_build_that_fails_in_another_thread_raises_in_the_caller(gpu, monkeypatch):
    def refuse(*_):
        raise RuntimeError("no compiler")

    x, threads = Tensor(np.arange(29, dtype=np.uint16), device=gpu), threading.active_count()
    result = (x * x & x).contiguous() + x
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="no compiler"):
        patch.setattr(gpu.renderer, "builders", 2)
        patch.setattr(driver, "build", refuse)
        result.realize()
    assert threading.active_count() == threads and gc.isenabled()
    assert result.tolist() == [(k * k & k) + k for k in range(29)]


def test_freed_memory_is_reused(gpu):
    block = gpu.pool.take(12_345)
    gpu.pool.give(block, 12_345)
    x = Tensor(np.ones(12_345, np.uint8), device=gpu)
    assert x.uop.buffer.block is block


def test_running_out_of_memory_empties_the_pool_first(gpu):
    gpu.pool.give(gpu.pool.take(1000), 1000)
    with pytest.raises(MemoryError, match="OPENCL"):
        gpu.pool.take(1 << 50)
    assert gpu.pool.kept == 0 and Tensor([1, 2], device=gpu).tolist() == [1, 2]


def test_a_device_without_float64_says_so(gpu):
    renderer = OpenClRenderer(replace(gpu.target, has_float64=False), None)
    x = Tensor(np.ones(1 << 16, np.int32), device=gpu)
    for result in (x // (x + 1), x.float().sum(), x.float().cumsum(0)):
        assert "double" not in renderer.render(renderer.lower(result.schedule()[-1].ast))
    with pytest.raises(TypeError, match="has no float64"):
        renderer.lower(x.cast("float64").schedule()[-1].ast)


FORKS = """
import os, sys
from llgrad import Tensor
assert (Tensor([1], device="CPU") + 1).item() == 2 and "pyopencl" not in sys.modules
x = Tensor([1], device="OPENCL")
if os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]) or x.item() - 1)
for use in (x.item, (x + 1).realize, lambda: Tensor([2], device="OPENCL")):
    try:
        use()
    except RuntimeError as error:
        print(error, flush=True)
del x
print((Tensor([1], device="CPU") + 1).item(), flush=True)
os._exit(0)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_gets_an_error_and_keeps_the_cpu():
    command = [sys.executable, "-c", FORKS]
    output = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout
    assert output.count('"spawn"') == 3 and output.endswith("2\n")
