"""The `llgrad` command, and its demo."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import llgrad
from llgrad.cli import demo, fuzz, main


@pytest.fixture
def quick(monkeypatch):
    """The demo's own examples, on small arrays and timed once."""
    small = [
        example._replace(shapes=tuple(tuple(min(n, 37) for n in s) for s in example.shapes))
        for example in demo.EXAMPLES
    ]
    monkeypatch.setattr(demo, "EXAMPLES", small)
    monkeypatch.setattr(demo, "TIMING_SECONDS", 0)
    monkeypatch.setattr(demo, "SETTLING_SECONDS", 0)
    return small


def test_demo_reports_each_example(quick, capsys):
    assert main(["demo"]) == 0
    source, table = capsys.readouterr().out.split("\n\n")
    _, *rows = table.splitlines()
    assert source.startswith("@llgrad.jit\ndef escape_times") and "escape_times" in rows[0]
    assert len(rows) == len(quick)
    for row, example in zip(rows, quick):
        assert row.startswith(example.name) and row.endswith("matches")
        assert row.count(" ms") == 3


@pytest.mark.parametrize(
    "wrong", [lambda x: x + 0.01, lambda x: x * float("nan"), lambda x: x[None] * 1]
)
def test_demo_fails_on_a_mismatch(quick, capsys, wrong):
    quick[:] = [demo.Example("identity", ((5,),), wrong, lambda x: x)]
    assert main(["demo"]) == 1
    output = capsys.readouterr()
    assert "MISMATCH" in output.out and "identity" in output.err


@pytest.mark.parametrize("arguments", [[], ["dmeo"], ["demo", "--fast"]])
def test_bad_arguments_print_the_usage(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert "usage: llgrad" in capsys.readouterr().err


def test_module_runs_the_command():
    command = [sys.executable, "-m", "llgrad", "--version"]
    output = subprocess.check_output(command, text=True, cwd=Path(__file__).parents[2])
    assert output == f"llgrad {llgrad.__version__}\n"


@pytest.mark.parametrize(
    ("arguments", "ending"),
    [(["fuzz", "--seconds", "x"], "x is not a positive number"), (["explain"], ": FILE.py:NAME")],
)
def test_bad_arguments_are_named(arguments, ending, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert capsys.readouterr().err.rstrip().endswith(ending)


def test_a_device_that_cannot_be_used_gets_a_plain_error():
    command = [sys.executable, "-m", "llgrad", "demo"]
    environment = os.environ | {"LLGRAD_DEVICE": "TPU"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith("llgrad demo: unknown device 'TPU'")


@pytest.mark.parametrize("variable", ["LLGRAD_DEBUG", "LLGRAD_NUM_THREADS"])
def test_a_bad_setting_gets_a_plain_error(variable):
    command = [sys.executable, "-m", "llgrad", "cache"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {variable: "x"})
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith(f"llgrad: {variable} must be") and done.stderr.count("\n") == 1


def test_fuzz_shows_progress_without_a_terminal(monkeypatch, capsys):
    monkeypatch.setattr(fuzz, "PROGRESS_SECONDS", 0.01)
    assert main(["fuzz", "--seed=0", "--programs=1", "--device=CPU"]) == 0
    output = capsys.readouterr()
    assert output.err.startswith("# 0 programs so far, 0 failed\n") and "so far" not in output.out


def test_a_closed_pipe_ends_the_command_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "llgrad", "cache"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, "")
