"""`llgrad fuzz` finds nothing in llgrad, and does find what is planted there."""

import importlib
import os
import signal
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from random import Random

import numpy as np
import pytest

from llgrad import Device, Tensor, jit, nn
from llgrad.cli import main
from llgrad.frontend.tracer.heap import Heap
from llgrad.ir.ops import Op
from llgrad.llvm.renderer import LlvmRenderer
from llgrad.lower import folds
from llgrad.lower.control import dependence
from llgrad.testing import (
    check_program,
    conditions,
    equivalence,
    fuzzing,
    loop_generator,
    sample_array,
)
from llgrad.testing.generator import generate
from llgrad.testing.loop_generator import generate_loops
from llgrad.testing.programs import FuzzProgram
from llgrad.testing.python_generator import generate_python

stress = pytest.mark.stress


@pytest.mark.parametrize(
    ("kind", "device", "first", "count"),
    [
        ("arrays", "CPU", 0, 50),
        ("python", "CPU", 0, 100),
        ("loops", "CPU", 0, 60),
        ("transforms", "CPU", 0, 25),
        ("derivatives", "CPU", 0, 8),
        pytest.param("derivatives", "CPU", 8, 25, marks=stress),
        pytest.param("transforms", "CPU", 25, 80, marks=stress),
        pytest.param("loops", "CPU", 60, 200, marks=stress),
        pytest.param("python", "CPU", 100, 500, marks=stress),
        pytest.param("arrays", "CPU", 50, 400, marks=stress),
        pytest.param("all", "OPENCL", 0, 25, marks=stress),
    ],
)
def test_seeded_programs_pass(kind, device, first, count, capsys, request):
    if device == "OPENCL":
        request.getfixturevalue("gpu")
    status = main(
        ["fuzz", f"--seed={first}", f"--programs={count}", f"--device={device}", f"--kind={kind}"]
    )
    output = capsys.readouterr().out
    assert (status, output.splitlines()[-1]) == (0, f"# {count} programs on {device}, 0 failed"), (
        output
    )


def test_a_seed_always_gives_the_same_program():
    assert generate(Random(5)) == generate(Random(5)) != generate(Random(6))


def test_every_retuned_constant_exists():
    backends = [importlib.import_module(f"llgrad.{name}.variants") for name in ("llvm", "opencl")]
    for path in [path for module in (conditions, *backends) for path in module.TUNING]:
        module, _, name = path.rpartition(".")
        assert hasattr(importlib.import_module(module), name), path


def test_a_failure_shrinks_to_a_script_that_runs_by_itself(monkeypatch):
    inputs = tuple(
        f'v{n} = Tensor(sample_array([12, 64], "float32", "normal", {n}))' for n in (1, 2)
    )
    body = ("v3 = v1 * v2", "v4 = v3.flip(0)", "v5 = v4.max(1)", "v6 = v5 + 1", "yield v3, v6")
    identity = folds.identity
    monkeypatch.setattr(folds, "identity", lambda op, dtype: identity(Op.MIN, dtype))
    with pytest.raises(AssertionError, match="got inf") as failure:
        FuzzProgram(inputs, body, (6,), plan=3, device="CPU").check()
    script = failure.value.__notes__[0].partition("\n\n")[2]
    assert script.count(" = ") == 2 and "[2, 2]" in script and ".max(1)" in script
    monkeypatch.undo()
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_missing_guard_is_found_and_shrunk(monkeypatch):
    monkeypatch.setattr(Heap, "length", lambda heap, container: len(container))
    programs = (generate_python(Random(seed)) for seed in range(1000))
    program = next(x for x in programs if "len(log)" in repr(x) and fuzzing.failure_of(x))
    with pytest.raises(AssertionError, match="under jit") as failure:
        program.check()
    script = failure.value.__notes__[0].partition("\n\n")[2]
    assert "len(" in script and script.count("\n") < 25
    monkeypatch.undo()
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("name", "planted"),
    [
        ("may_overlap", lambda a, b: a is b),
        ("_moves_evenly", lambda subscript, loop: True),
        ("_differ", lambda gaps, facts: any(gap != 0 for gap in gaps)),
        ("_elsewhere", lambda size, loop: size + 1),
    ],
)
@stress
def test_an_error_in_the_dependence_test_is_found(name, planted, monkeypatch):
    # With all kinds of statement, it takes hundreds of programs to find each.
    monkeypatch.setattr(loop_generator, "ALIASED", 0.5)
    monkeypatch.setitem(loop_generator.LOOPS, "s", "$A[$I] = $A[$i] + 1 | $M[$I, $I] += $x")
    monkeypatch.setattr(dependence, name, planted)
    failures = (fuzzing.failure_of(generate_loops(Random(seed))) for seed in range(1500))
    assert next(filter(None, failures)).kind == "wrong value"


@pytest.mark.parametrize(("large", "counts"), [(2**60, False), (2**20, True)])
def test_a_wrong_value_counts_unless_the_order_of_a_sum_decides_it(large, counts, monkeypatch):
    body = ("@jit", "def f(a):", "    return a.sum()", f"f(np.array([{large}, -{large}, 1.0]))")
    wrong = lambda f: jit(lambda a: f(a) + 1)
    monkeypatch.setattr(equivalence, "jit", wrong)
    assert bool(fuzzing.failure_of(loop_generator.LoopProgram((), body, ()))) == counts


def test_a_read_past_a_buffer_is_a_crash_and_the_fuzzer_goes_on():
    inputs = ('v1 = Tensor(sample_array([4], "float32"))',)
    stray = "__import__('ctypes').string_at(v1.uop.buffer.block.address + 16, 1)"
    worker = fuzzing.Worker("CPU")
    try:
        failure = worker._ask(FuzzProgram(inputs, (stray, "yield v1"), (6,), device="CPU"))
        assert failure.kind == "crash" and "SIG" in failure.message
        assert worker.try_seed(0) is None
    finally:
        worker.stop()


def test_the_real_device_comes_back_after_a_failure():
    before = Device.default

    def program():
        yield Tensor([1.0]).reshape(2)

    with pytest.raises(ValueError, match="can't be interpreted"):
        check_program(program, plan=1)
    assert Device.default is before and (Tensor([1]) + 1).item() == 2


def test_both_runs_of_a_program_draw_the_same_random_numbers():
    def program(n):
        yield nn.Linear(n, 2)(Tensor(sample_array(n, "float32"))) + Tensor.rand(2)

    check_program(program, [3, 4])
    with pytest.raises(ValueError, match="nothing would be checked"):
        check_program(program, [])


def test_a_program_that_stops_early_when_compiled_fails():
    def program(counts):
        yield from [Tensor([1.0]) + 1] * counts.pop()

    with pytest.raises(AssertionError, match="yields 1 results, not 2"):
        check_program(partial(program, [1, 2]))


@pytest.mark.parametrize("shape", [(70_001,), (300, 301)])
def test_bits_do_not_depend_on_the_threads(shape):
    results, array = [], sample_array(shape, "float32", "normal")
    for threads in (1, 3, 16):
        with conditions.under_test("CPU", 0) as device:
            device.target = replace(device.target, threads=min(threads, 3))
            device.renderer = LlvmRenderer(replace(device.target, threads=threads))
            x = Tensor(array)
            results.append([y.numpy() for y in (x.sum(), x.sum(0), x.cumsum(0), x.T @ x)])
    for other in results[1:]:
        assert all(map(np.array_equal, results[0], other))


@pytest.mark.parametrize("option", ["--seconds=-1", "--jobs=0", "--jobs=9999", "--programs=x"])
def test_bad_options_are_refused(option, capsys):
    with pytest.raises(SystemExit):
        main(["fuzz", option])
    assert option.partition("=")[0] in capsys.readouterr().err


def test_an_unknown_device_is_named(capsys):
    assert main(["fuzz", "--device", "abacus"]) == 2
    assert "ABACUS" in capsys.readouterr().err


@stress
def test_ctrl_c_prints_the_count():
    command = [sys.executable, "-m", "llgrad", "fuzz", "--seconds=600", "--jobs=2"]
    root = Path(__file__).parents[2]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=root) as process:
        process.stdout.readline()
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(3)
        os.kill(process.pid, signal.SIGINT)
        assert " programs on " in process.communicate(timeout=60)[0]
    assert process.returncode == 130
