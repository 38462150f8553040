"""A fault in any stage of the compiler costs a NumPy function its speed, and nothing else."""

import signal
import sys

import numpy as np
import pytest

from llgrad import clear_caches, explain, grad, jit, vmap
from llgrad.engine import disk_cache
from llgrad.frontend import faults
from llgrad.ir import Rules

# The attribute to break, for each stage that both kinds of program go through, or only one.
SHARED = {
    "trace": "llgrad.frontend.tracer.tracer.Tracer._call_function",
    "replay": "llgrad.frontend.source.SourceWriter.function",
    "compile": "llgrad.llvm.loader._parsed",
    "load": "llgrad.llvm.loader.load",
}
OF_GRAPHS = {
    "fuse": "llgrad.lower.pipeline.fuse",
    "kernelize": "llgrad.lower.pipeline.kernelize",
    "plan": "llgrad.llvm.renderer.LlvmRenderer.plan",
    "legalize": "llgrad.llvm.renderer.LlvmRenderer.finish",
    "render": "llgrad.llvm.renderer.LlvmRenderer.render",
    "link": "llgrad.llvm.device.Cpu.link",
}
OF_ROUTINES = {
    "follow": "llgrad.frontend.loops.tracer.LoopTracer.call",
    "launch": "llgrad.frontend.loops.replay.with_launches",
    "plan": "llgrad.llvm.routines.native.plan",
    "render": "llgrad.llvm.routines.native.RoutineText",
}


class Planted(Exception):
    pass


def fail(*_, **__):
    raise Planted("on\npurpose")


@pytest.fixture(autouse=True)
def as_for_users(monkeypatch):
    """Faults are forgiven, and no cache hides a stage."""
    monkeypatch.setattr(faults, "are_raised", False)
    monkeypatch.setattr(disk_cache, "load", lambda key, maker="": None)
    clear_caches()


def whole_arrays(a, log):
    log.append(len(log))
    a[1:] += np.sqrt(a[:-1])
    return a.sum() * 2


def loop(a, log):
    log.append(len(log))
    for i in range(1, len(a)):
        if a[i] > a[i - 1] / 2:
            a[i] += a[i - 1] / 4
    return a[-1]


def in_parts(a, log):
    a += 1
    print("between")
    log.append(len(log))
    a *= np.exp(-a)
    return a.max()


def check(function, jitted, calls=3):
    ours, theirs = [(np.linspace(1, 2, 40), []) for _ in range(2)]
    for _ in range(calls):
        assert jitted(*ours) == pytest.approx(function(*theirs))
        np.testing.assert_allclose(ours[0], theirs[0])
        assert ours[1] == theirs[1]
    report = jitted.report()
    (fault,) = report.faults
    assert fault.reason == "llgrad has a fault: Planted: on purpose"
    assert report.count(fault.reason) == 1
    return report


each_stage = pytest.mark.parametrize(
    ("function", "target"),
    [
        pytest.param(function, target, id=f"{function.__name__}-{stage}")
        for function, own in ((whole_arrays, OF_GRAPHS), (loop, OF_ROUTINES))
        for stage, target in (SHARED | own).items()
    ],
)


@each_stage
def test_the_plain_function_runs_once_for_each_call(function, target, monkeypatch):
    monkeypatch.setattr(target, fail)
    report = check(function, jit(function))
    assert not report.loops and (function is loop or report.plain == 3)


@each_stage
def test_strict_raises_and_changes_nothing(function, target, monkeypatch):
    monkeypatch.setattr(target, fail)
    a, log = np.ones(40), []
    with pytest.raises(Planted):
        jit(function, strict=True)(a, log)
    assert log == [] and (a == 1).all()


@pytest.mark.parametrize("function", [whole_arrays, loop])
def test_these_tests_raise_by_default(function, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(SHARED["replay"], fail)
    with pytest.raises(Planted):
        jit(function)(np.ones(40), [])


def test_a_fault_after_a_break_repeats_nothing(monkeypatch, capsys):
    monkeypatch.setattr("llgrad.frontend.run.resuming", fail)
    assert check(in_parts, jit(in_parts)).parts == 3
    assert capsys.readouterr().out == "between\n" * 6


def test_a_fault_in_the_shortcut_leaves_the_replay(monkeypatch):
    monkeypatch.setattr("llgrad.llvm.device.Cpu.link_direct", fail)
    f = jit(lambda x: x * x + 1)
    for _ in range(30):
        assert f(np.arange(3.0)).tolist() == [1, 2, 5]
    assert "Planted" in f.report() and f.report().latest == "replayed"


def test_what_wraps_a_large_result_fails_before_any_write(monkeypatch):
    def f(a):
        a += 1
        return a * 2

    monkeypatch.setattr("llgrad.llvm.device.Cpu.as_owner", fail)
    result = (jitted := jit(f))(a := np.zeros(1 << 18))
    assert (a == 1).all() and (result == 2).all() and jitted.report().faults


def test_a_loop_is_written_out_if_only_routines_fail(monkeypatch):
    def power(x):
        for _ in range(20):
            x = x * 2
        return x.sum()

    monkeypatch.setattr(OF_ROUTINES["plan"], fail)
    for f, expected in ((jit(power), 3 * 2**20), (grad(power), 2**20)):
        assert np.all(f(np.ones(3)) == expected)
        assert f.report().traced == 1 and "worked around: llgrad has a fault" in f.report()


def test_vmap_has_a_plain_function_too(monkeypatch):
    monkeypatch.setattr(OF_GRAPHS["fuse"], fail)
    assert (f := vmap(np.sum))(np.ones((2, 3))).tolist() == [3, 3]
    assert f.report().faults


@pytest.mark.parametrize(
    "call",
    [grad(np.sum), lambda x: explain(np.sum, x), jit(np.sum, rules=Rules())],
    ids=["grad", "explain", "rules"],
)
def test_it_raises_where_the_plain_function_is_no_answer(call, monkeypatch):
    monkeypatch.setattr(OF_GRAPHS["fuse"], fail)
    with pytest.raises(Planted):
        call(np.ones(3))


def test_the_users_own_errors_are_no_faults():
    with pytest.raises(ValueError, match="unknown device"):
        jit(np.sum, device="TPU")(np.ones(3))
    with pytest.raises(ValueError, match="broadcast"):
        (f := jit(np.add))(np.ones(3), np.ones(4))
    assert not f.report().faults


@pytest.mark.skipif(sys.platform == "win32", reason="it has no SIGUSR1")
def test_a_signal_handlers_exception_is_no_fault(monkeypatch):
    monkeypatch.setattr(OF_GRAPHS["fuse"], lambda *_, **__: signal.raise_signal(signal.SIGUSR1))
    before = signal.signal(signal.SIGUSR1, fail)
    try:
        with pytest.raises(Planted):
            (f := jit(np.sum))(np.ones(3))
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert not f.report().faults and not f.report().plain
