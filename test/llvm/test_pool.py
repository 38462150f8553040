"""Sequences of kernels on the native thread pool."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from llgrad.llvm.loader import compile_object, load
from llgrad.llvm.memory import ALIGNMENT
from llgrad.llvm.pool import MAX_ARGUMENTS, SPIN_NANOSECONDS, PoolLaunch, Sequence, StopUnless, Word
from llgrad.llvm.target import describe_target
from llgrad.system import system

TARGET = describe_target()


def kernel(name, body):
    """A kernel that runs `body` for each %task, with the arguments ptr %p and ptr %q."""
    return f"""define void @{name}(ptr %args, i64 %begin, i64 %end, ptr %scratch, i64 %ended) {{
    entry:
      %p = load ptr, ptr %args
      %q.at = getelementptr ptr, ptr %args, i64 1
      %q = load ptr, ptr %q.at
      br label %loop
    loop:
      %task = phi i64 [ %begin, %entry ], [ %next, %latch ]
      %p.task = getelementptr i64, ptr %p, i64 %task
      %q.task = getelementptr i64, ptr %q, i64 %task
      {body}
      br label %latch
    latch:
      %next = add i64 %task, 1
      %more = icmp slt i64 %next, %end
      br i1 %more, label %loop, label %exit
    exit:
      ret void
    }}"""


KERNELS = {
    # p[task] += 1
    "count": "atomicrmw add ptr %p.task, i64 1 monotonic",
    # p[task] = q[-task] + 1
    "mirror": """%back = sub i64 0, %task
      %from = getelementptr i64, ptr %q, i64 %back
      %old = load i64, ptr %from
      %new = add i64 %old, 1
      store i64 %new, ptr %p.task""",
    # p[task] = args[task]
    "echo": """%from = getelementptr i64, ptr %args, i64 %task
      %word = load i64, ptr %from
      store i64 %word, ptr %p.task""",
    # p[task] = ended, and q[task] = the task that last wrote to scratch
    "inherit": """store i64 %ended, ptr %p.task
      %writer = load i64, ptr %scratch
      store i64 %writer, ptr %q.task
      store i64 %task, ptr %scratch
      call void @yield_core()""",
    # p[task] = scratch, and then wait until q[0] tasks have arrived
    "meet": """store ptr %scratch, ptr %p.task
      atomicrmw sub ptr %q, i64 1 seq_cst
      br label %wait
    wait:
      call void @yield_core()
      %absent = load atomic i64, ptr %q seq_cst, align 8
      %waiting = icmp sgt i64 %absent, 0
      br i1 %waiting, label %wait, label %met
    met:""",
}
SOURCE = system.thread_functions() + "\n".join(kernel(*item) for item in KERNELS.items())
LIBRARY = load(compile_object(SOURCE, TARGET), TARGET)
PATIENCE = 30  # seconds before a hang counts as a failure


def launch(name):
    """Runs frame[1] tasks, with the arguments frame[2] and frame[3]."""
    return PoolLaunch(LIBRARY.address(name), Word(1, 0), (Word(2, 0), Word(3, 0)))


def sequence(steps, threads=2, scratch_bytes=0):
    return Sequence(steps, scratch_bytes, replace(TARGET, threads=threads))


def each_runs_once(counter, tasks):
    counts = np.zeros(tasks + 2, np.int64)
    assert counter.run([0, tasks, counts.ctypes.data + 8, 0]) == -1
    return counts.tolist() == [0, *[1] * tasks, 0]


def test_a_kernel_is_told_whose_scratch_it_inherits():
    steps, (ended, writers) = sequence([launch("inherit")], 3, 8), np.zeros((2, 100), np.int64)
    for _ in range(20):
        steps.run([0, 100, ended.ctypes.data, writers.ctypes.data])
        assert 1 <= np.count_nonzero(ended == 0) <= 9  # once for each thread in each share
        np.testing.assert_array_equal(writers[ended > 0], ended[ended > 0] - 1)


@contextlib.contextmanager
def meeting(threads, guests, scratch_bytes=0):
    """Runs a task for each thread in the background. All wait until `guests` have arrived."""
    areas, absent = np.zeros(threads, np.int64), np.array([guests])
    steps = sequence([launch("meet")], threads, scratch_bytes)
    frame = [0, threads, areas.ctypes.data, absent.ctypes.data]
    caller = threading.Thread(target=steps.run, args=(frame,))
    caller.start()
    try:
        deadline = time.monotonic() + PATIENCE
        while absent[0] > guests - threads:
            assert time.monotonic() < deadline, "a thread never took its task"
            time.sleep(0.001)
        yield areas
    finally:
        absent[0] = 0
        caller.join()


@pytest.mark.parametrize("threads", [1, 2, 3, 7, 24])
def test_every_task_runs_exactly_once(threads):
    counter = sequence([launch("count")], threads)
    for tasks in [*range(50), 511, 512, 513, 769, 1025, 6145, 100_003]:
        assert each_runs_once(counter, tasks), tasks


@pytest.mark.parametrize("threads", [1, 2])
def test_negative_task_count_runs_nothing(threads):
    counts = np.zeros(1, np.int64)
    step = launch("count")._replace(tasks=Word(1, -5))
    sequence([step], threads).run([0, 2, counts.ctypes.data, 0])
    assert counts[0] == 0


@pytest.mark.parametrize("threads", [2, 3, 7])
def test_all_threads_wake_and_have_their_own_scratch(threads):
    for scratch_bytes in (100, 70_000, 5000):
        with meeting(threads, threads, scratch_bytes) as areas:
            assert np.diff(np.sort(areas)).min() >= scratch_bytes
            assert not (areas % ALIGNMENT).any()
        time.sleep(20 * SPIN_NANOSECONDS / 1e9)


@pytest.mark.parametrize("threads", [2, 7])
@pytest.mark.parametrize("rounds", [500, pytest.param(200_000, marks=pytest.mark.stress)])
def test_step_sees_all_writes_of_the_one_before(threads, rounds):
    first, second = np.arange(61), np.arange(61)
    there = PoolLaunch(LIBRARY.address("mirror"), Word(0, 61), (Word(2, 0), Word(1, 8 * 60)))
    back = there._replace(args=(Word(1, 0), Word(2, 8 * 60)))
    sequence([there, back] * rounds, threads).run([0, first.ctypes.data, second.ctypes.data])
    assert (first == np.arange(61) + 2 * rounds).all()


def test_arguments_are_slot_plus_offset():
    out = np.zeros(MAX_ARGUMENTS, np.int64)
    words = [Word(1, 0), Word(0, -1), *(Word(2, -k) for k in range(MAX_ARGUMENTS - 2))]
    step = PoolLaunch(LIBRARY.address("echo"), Word(0, MAX_ARGUMENTS), tuple(words))
    sequence([step]).run([0, out.ctypes.data, 9])
    assert out[1:].tolist() == [-1, *(9 - k for k in range(MAX_ARGUMENTS - 2))]


@pytest.mark.parametrize(
    ("flags", "result", "launches"), [([1, 2], -1, 2), ([0, 1], 0, 0), ([255, 0], 2, 1)]
)
def test_failed_check_stops_the_sequence(flags, result, launches):
    counts, flags = np.zeros(9, np.int64), np.array(flags, np.uint8)
    steps = sequence(
        [StopUnless(Word(3, 0)), launch("count"), StopUnless(Word(3, 1)), launch("count")]
    )
    assert steps.run([0, 9, counts.ctypes.data, flags.ctypes.data]) == result
    assert (counts == launches).all()


def test_check_reads_what_a_kernel_wrote():
    flag = np.array([-1])
    steps = sequence([StopUnless(Word(2, 0)), launch("count"), StopUnless(Word(2, 0))])
    assert steps.run([0, 1, flag.ctypes.data, 0]) == 2


def test_empty_sequence():
    assert sequence([]).run([0]) == -1


def test_malformed_steps_and_frames_are_refused():
    with pytest.raises(ValueError, match="at most 256 arguments"):
        sequence([launch("count")._replace(args=(Word(0, 0),) * (MAX_ARGUMENTS + 1))])
    with pytest.raises(ValueError, match="no slot -1"):
        sequence([StopUnless(Word(-1, 0))])
    with pytest.raises(ValueError, match="use 4 slots, but the frame has 3"):
        sequence([launch("count")]).run([0, 0, 0])


def test_eight_python_threads_share_a_sequence():
    counter = sequence([launch("count")], 3, scratch_bytes=64)
    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(lambda tasks: each_runs_once(counter, tasks), range(2000)))


def test_launch_runs_on_its_caller_while_the_pool_is_busy():
    with meeting(2, 3):
        assert each_runs_once(sequence([launch("count")]), 100)


@contextlib.contextmanager
def compiling():
    stop = threading.Event()

    def compile_until_stopped():
        while not stop.wait(1e-4):
            load(compile_object(SOURCE, TARGET), TARGET).address("count")

    compiler = threading.Thread(target=compile_until_stopped)
    compiler.start()
    try:
        yield
    finally:
        stop.set()
        compiler.join()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("activity", [contextlib.nullcontext, compiling, lambda: meeting(2, 3)])
def test_forked_child_compiles_and_runs_on_new_workers(activity):
    counter = sequence([launch("count")])
    assert each_runs_once(counter, 100)
    with activity():
        for _ in range(3):
            time.sleep(0.003)
            if (child := os.fork()) == 0:
                status = 1
                try:
                    signal.signal(signal.SIGALRM, signal.SIG_DFL)
                    signal.alarm(PATIENCE)
                    library = load(compile_object(SOURCE, TARGET), TARGET)
                    fresh = sequence([launch("count")._replace(address=library.address("count"))])
                    with meeting(2, 2):
                        status = int(not (each_runs_once(counter, 99) and each_runs_once(fresh, 9)))
                finally:
                    os._exit(status)
            assert os.waitpid(child, 0)[1] == 0
    assert each_runs_once(counter, 100)


def run_script(script, **environment):
    """Runs `script` in a new interpreter, after this module's definitions."""
    prelude = f"import runpy; globals().update(runpy.run_path({__file__!r}))\n"
    done = subprocess.run(
        [sys.executable, "-c", prelude + script],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=2 * PATIENCE,
    )
    return done.returncode, done.stdout, done.stderr


def test_interpreter_exits_with_workers_asleep_spinning_and_running():
    script = """
assert each_runs_once(sequence([launch("count")], 3), 100)
time.sleep(0.01)
def run_for_ever():
    counts, steps = np.zeros(1000, np.int64), sequence([launch("count")] * 1000)
    while True:
        steps.run([0, 1000, counts.ctypes.data, 0])
threading.Thread(target=run_for_ever, daemon=True).start()
time.sleep(0.02)
print(each_runs_once(sequence([launch("count")], 4), 100))
"""
    assert run_script(script) == (0, "True\n", "")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_workers_get_their_affinity_back():
    script = """
with meeting(2, 3):
    masks = [os.sched_getaffinity(int(thread)) for thread in os.listdir("/proc/self/task")]
print(len(masks) >= 3, all(mask == os.sched_getaffinity(0) for mask in masks))
"""
    assert run_script(script) == (0, "True True\n", "")


def test_new_process_with_a_warm_cache_compiles_nothing(tmp_path):
    script = """
from llgrad.llvm import pool
compiled, compile_unoptimized = [], pool.compile_unoptimized
pool.compile_unoptimized = lambda *args: compiled.append(args) or compile_unoptimized(*args)
print(each_runs_once(sequence([launch("count")]), 100), len(compiled))
"""
    assert run_script(script, LLGRAD_CACHE_DIR=str(tmp_path)) == (0, "True 2\n", "")
    assert run_script(script, LLGRAD_CACHE_DIR=str(tmp_path)) == (0, "True 0\n", "")
