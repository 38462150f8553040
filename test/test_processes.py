"""Whole programs under Ctrl-C, a fork, a kill and a damaged cache, each in its own process."""

import os
import signal
import stat
import subprocess
import sys
import textwrap
from functools import partial
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs signals and fork")
stress = pytest.mark.stress

PATIENCE = 60  # seconds before a process counts as hung
PRELUDE = """\
import os, signal, sys, time
import numpy as np
import llgrad
from llgrad import Tensor, jit

def work():
    x = Tensor(np.ones((300, 300), np.float32))
    assert ((x @ x).sum(0) + 1).tolist() == [90_001] * 300
"""


@pytest.fixture
def start(tmp_path):
    def start(script, **variables):
        environment = os.environ | {"LLGRAD_CACHE_DIR": str(tmp_path), "LLGRAD_NUM_THREADS": "3"}
        return subprocess.Popen(
            [sys.executable, "-c", PRELUDE + textwrap.dedent(script)],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            cwd=Path(__file__).parents[1],
            env=environment | {"LLGRAD_DEVICE": "CPU"} | variables,
        )

    return start


@pytest.fixture(params=["CPU", pytest.param("OPENCL", marks=stress)])
def device(request):
    return "CPU" if request.param == "CPU" else request.getfixturevalue("gpu").name


def finish(process):
    try:
        output, errors = process.communicate(timeout=PATIENCE)
    finally:
        process.kill()
    assert (process.returncode, errors) == (0, "")
    return output


def test_ctrl_c_at_any_moment_leaves_each_step_whole_or_undone(start):
    script = """
        import random
        a, b = (Tensor(np.zeros(200_000, np.float32)) for _ in range(2))

        @jit
        def step():
            a[...] += 1
            b[...] = a.flip(0) * 2

        signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGINT))
        for _ in range(60):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-4, 5e-3))
                while True:
                    step()
            except KeyboardInterrupt:
                pass
            x, y = a.numpy(), b.numpy()
            assert (x == x[0]).all() and (y == 2 * x).all()
        step()
        assert a[0].item() == x[0] + 1
        work()
    """
    finish(start(script))


def test_ctrl_c_ends_a_long_jitted_loop(start, device):
    script = """
        step = jit(lambda x: (x @ x).tanh())
        x = step(step(Tensor.rand(200, 200)))
        try:
            print("running", flush=True)
            while True:
                x = step(x)
        except KeyboardInterrupt:
            work()
            print(round(step(x).max().item(), 3))
    """
    process = start(script, LLGRAD_DEVICE=device)
    assert process.stdout.readline() == "running\n"
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(0.2)
    process.send_signal(signal.SIGINT)
    assert finish(process) == "1.0\n"


def test_signals_are_heard_during_one_long_jitted_call(start):
    script = """
        def loop(x):
            for _ in range(100):
                x = (x @ x).tanh()
            return x

        loop, x = jit(loop), Tensor.rand(512, 512).realize()
        loop(x)
        # A handler runs only when the call comes back to Python.
        heard = []
        signal.signal(signal.SIGALRM, lambda *_: heard.append(1))
        signal.setitimer(signal.ITIMER_REAL, 1e-4, 1e-4)
        loop(x)
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert len(heard) >= 50
    """
    finish(start(script))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_idle_workers_sleep_and_a_forked_child_works(start):
    script = """
        from pathlib import Path

        def workers():
            tasks = [x for x in Path("/proc/self/task").iterdir() if int(x.name) != os.getpid()]
            lines = [line for x in tasks for line in (x / "status").read_text().splitlines()]
            return [line for line in lines if line.startswith("State") or "ctxt_switches" in line]

        work()
        assert len(workers()) >= 3
        while any("running" in line for line in workers()):
            time.sleep(0.05)
        before = workers()
        time.sleep(0.3)
        assert workers() == before  # none has been scheduled since

        if (child := os.fork()) == 0:
            work()
            os._exit(Tensor([3]).square().item())
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9
        work()  # and the interpreter exits with them spinning
    """
    finish(start(script, OPENBLAS_NUM_THREADS="1", PYTHONWARNINGS="ignore::DeprecationWarning"))


def test_a_fork_waits_for_a_thread_that_is_compiling(start):
    script = """
        import threading
        from llgrad.engine.locks import graph_lock

        def compile_meanwhile():
            with graph_lock:
                begun.set()
                time.sleep(0.2)
                print((x * 5).item())

        x, begun = Tensor([3]), threading.Event()
        threading.Thread(target=compile_meanwhile).start()
        begun.wait()
        if (child := os.fork()) == 0:
            os._exit((x * x).item())
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9
    """
    assert finish(start(script, PYTHONWARNINGS="ignore::DeprecationWarning")) == "15\n"


@stress
def test_the_cache_is_private_and_survives_a_kill_and_truncation(start, tmp_path, device):
    start = partial(start, LLGRAD_DEVICE=device)
    dying = """
        os.umask(0)
        replace, writes = os.replace, []

        def die_on_the_second(source, destination):
            writes.append(source)
            if len(writes) == 2:
                os.truncate(source, 100)
                os.kill(os.getpid(), signal.SIGKILL)
            replace(source, destination)

        os.replace = die_on_the_second
        work()
    """
    reporting = """
        sys.addaudithook(lambda event, _: event.startswith("pickle.") and os._exit(3))
        work()
        print(llgrad.stats().kernels_compiled)
    """
    with start(dying) as process:
        assert process.wait(PATIENCE) == -signal.SIGKILL
    assert len(list(tmp_path.rglob("partial-*"))) == 1
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in tmp_path.rglob("*"))
    assert int(finish(start(reporting))) > 0
    assert int(finish(start(reporting))) == 0
    for path in tmp_path.rglob("*.llgrad"):
        os.truncate(path, path.stat().st_size // 2)
    assert int(finish(start(reporting))) > 0


def test_the_users_cache_folder_may_be_unusable(start, tmp_path, device):
    (file := tmp_path / "file").touch()
    folders = {"LLGRAD_CACHE_DIR": "", "XDG_CACHE_HOME": str(file), "POCL_CACHE_DIR": str(tmp_path)}
    process = start("print((Tensor([1]) + 1).item())", LLGRAD_DEVICE=device, **folders)
    assert finish(process) == "2\n"


@stress
@pytest.mark.usefixtures("gpu")
def test_the_users_own_opencl_kernels_still_work(start):
    script = """
        import pyopencl as cl

        assert (Tensor([1], device="OPENCL") + 1).item() == 2
        context = llgrad.Device["OPENCL"].renderer.context
        queue, memory = cl.CommandQueue(context), cl.Buffer(context, cl.mem_flags.READ_WRITE, 4)
        for name, dtype in ("int", np.int32), ("float", np.float32):
            source = f"kernel void phase0(global {name}* x, {name} y) {{ x[0] = y; }}"
            kernel = cl.Kernel(cl.Program(context, source).build(), "phase0")
            kernel.set_scalar_arg_dtypes([None, dtype])
            kernel(queue, (1,), None, memory, 3)
            cl.enqueue_copy(queue, result := np.empty(1, dtype), memory)
            print(result[0])
        print(cl._PYOPENCL_NO_CACHE)
    """
    process = start(script, PYOPENCL_NO_CACHE="0", PYTHONWARNINGS="ignore")
    assert finish(process).split() == ["3", "3.0", "False"]


@stress
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_levels_off_once_the_caches_are_full(start):
    script = """
        import itertools
        from llgrad.engine import cache, disk_cache

        disk_cache.MAX_BYTES = 0
        for each in cache._caches.values():
            each.capacity //= 4
        x = Tensor([1.5, 2.5])
        names = "floor ceil trunc round sqrt square neg abs reciprocal".split()
        chains = itertools.product(names, repeat=4)

        def usage_after(count):
            for chain in itertools.islice(chains, count):
                y = x
                for name in chain:
                    y = getattr(y, name)()
                y.realize()
            with open("/proc/self/statm") as pages, open("/proc/self/maps") as mappings:
                return int(pages.read().split()[1]), len(mappings.readlines())

        empty, full, last = map(usage_after, (10, 750, 500))
        assert llgrad.stats().kernels_compiled >= 1250
        for before, middle, after in zip(empty, full, last):
            assert after - middle < (middle - before) / 8, (empty, full, last)
    """
    finish(start(script))
