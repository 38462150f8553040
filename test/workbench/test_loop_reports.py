"""`explain` and `profile` of functions that `jit` compiles as routines."""

import json
import runpy
import sys

import numpy as np
import pytest

from llgrad import Device, clear_caches, explain, jit, profile
from llgrad.cli import main

pytestmark = pytest.mark.skipif(Device.default.name != "CPU", reason="routines run on the CPU")


def smooth(x, out):
    level = 0.0
    for i in range(len(x)):
        level = 0.5 * level + x[i]
        out[i] = level
    for j in range(len(x)):
        out[j] = np.exp(-out[j]) * 2
    return level


def test_explain_shows_the_routine_that_jit_runs():
    x, out = np.ones(100_000), np.zeros(100_000)
    report = explain(smooth, x, out)
    assert not out.any() and not report.kernels and report.routine.seconds > 0
    (jitted := jit(smooth))(x, out)
    assert tuple(report.loops) == jitted.report().loops
    recurrence, independent = report.loops
    assert recurrence.lanes == 1 and independent.lanes > 1
    assert independent.is_threaded == (Device["CPU"].target.threads > 1)
    (row,) = [line for line in str(report).splitlines() if "for i in range(len(x)):" in line]
    assert f"test_loop_reports.py:{recurrence.line}" in row and "value from the one before" in row
    traced, planned, rendered = report.routine.stages
    assert f"# line {independent.line}" in traced.text and " by " not in traced.text
    assert f" by {independent.lanes}" in planned.text and rendered.text == report.routine.source
    assert "define void @routine" in rendered.text and "routine:" in report.routine.assembly
    page = report._repr_html_()
    assert all(x in page for x in ("for j in range", recurrence.reason, "@routine", "routine:"))


def test_a_loop_that_is_neither_vectorized_nor_threaded_has_both_reasons():
    def transpose(a, out):
        for i in range(len(a)):
            out[i, 0] = a[i, 0]

    (loop,) = explain(transpose, np.ones((20, 9)), np.ones((20, 9))).loops
    assert (loop.lanes, loop.is_threaded) == (1, False)
    assert "vectors" in loop.reason and "thread" in loop.reason


def test_a_while_loop_is_shown_by_its_test():
    def halve(x):
        for i in range(len(x)):
            while x[i] > 1 and i < 99:
                x[i] /= 2

    assert "while x[i] > 1 and i < 99:" in str(explain(halve, np.full(20, 9.0)))


def test_explain_changes_no_array_generator_or_attribute():
    class Walk:
        def __init__(self):
            self.random, self.path, self.steps = np.random.default_rng(0), np.zeros(40)[::-1], 0

        @jit
        def go(self, shifted):
            for i in range(39):
                self.path[i] = shifted[i] + self.random.normal()
                self.steps += 1

    walk = Walk()
    assert "random numbers" in str(explain(walk.go, walk.path[1:]))
    assert not walk.path.any() and walk.steps == 0 and "not called" in Walk.go.report()
    assert walk.random.normal() == np.random.default_rng(0).normal()


def test_a_failed_check_is_shown():
    def chase(links):
        at = 0
        for _ in range(30):
            at = links[at]
        return at

    report = explain(chase, np.array([1, 5]))
    assert report.routine.seconds == 0 and "index" in report.routine.failure.reason
    assert "index is out of range" in str(report) and "index is out" in report._repr_html_()


def test_a_jitted_function_brings_its_options():
    branch = lambda x: x * 2 if x.sum() > 0 else -x
    assert "a routine with 0 loops" in str(explain(jit(branch, strict=True), np.ones(3)))


def test_a_short_loop_is_written_out():
    def twice(x):
        for _ in range(2):
            x = x * x + 1
        return x

    report = explain(twice, np.ones(9))
    assert report.routine is None and report.loops == [] and len(report.kernels) == 1


def test_a_function_that_jit_compiles_in_parts(capsys):
    def ending(x):
        for i in range(1, len(x)):
            x[i] += x[i - 1]
        print(x)

    def beginning(x):
        print("starting")
        ending(x)

    report = explain(ending, np.ones(30))
    assert len(report.loops) == 1 and "only the first" in str(report) and "print" in str(report)
    assert not capsys.readouterr().out
    with pytest.raises(RuntimeError, match="long loop comes after a break.*print"):
        explain(beginning, np.ones(30))


def test_profile_shows_routines_and_their_loops(tmp_path):
    clear_caches()
    jitted, x = jit(smooth), np.ones(50)
    with profile() as p:
        for _ in range(3):
            jitted(x, x.copy())
    assert [event.kind for event in p.events[-4:]] == ["compile", *["routine"] * 3]
    assert p.events[-1].loops == (loops := jitted.report().loops) and p.events[-1].seconds > 0
    for text in (str(p), p._repr_html_()):
        assert f"loop at test_loop_reports.py:{loops[0].line}" in text
        assert "for j in range(len(x)):" in text and all(x.reason in text for x in loops)
    p.save(tmp_path / "trace.json")
    records = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert records[len(p.events) - 1]["args"] == {"loops": [str(loop) for loop in loops]}


SCRIPT = """\
def f(x, steps):
    for _ in range(steps):  # <script> \x1b[2J
        x[0] = x[0] * x[1] + 1
"""


def test_users_text_stays_text(tmp_path):
    (script := tmp_path / "<i>.py").write_text(SCRIPT)
    function = runpy.run_path(str(script))["f"]
    with profile() as p:
        report = explain(function, np.ones(2), 50)
    for shown in (report, p):
        assert "<script>" in str(shown) and "\x1b" not in str(shown)
        assert "<script>" not in shown._repr_html_() and "<i>" not in shown._repr_html_()


@pytest.mark.parametrize(
    ("stage", "text"), [("kernel", "# line 2"), ("render", "define void"), ("assembly", "routine:")]
)
def test_the_command_shows_loops(tmp_path, capsys, monkeypatch, stage, text):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (script := tmp_path / "loop.py").write_text(SCRIPT)
    options = ["--numpy", "--show", stage, "--save", str(tmp_path / "f.html")]
    assert main(["explain", f"{script}:f", "2", "=50", *options]) == 0
    output = capsys.readouterr().out
    assert "loop.py:2  for _ in range(steps):" in output and text in output
    assert "loop.py:2" in (tmp_path / "f.html").read_text("utf-8")
    assert main(["explain", f"{script}:f", "2", "=x"]) == 1
    assert "is not a number" in capsys.readouterr().err
