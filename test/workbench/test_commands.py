"""`llgrad explain` and `llgrad cache`."""

import subprocess
import sys

import pytest

from llgrad import Device
from llgrad.cli import main
from llgrad.engine import disk_cache


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    path = tmp_path / "my model.py"
    path.write_text("def f(x, at):\n    return x[at] * 2\n", encoding="utf-8-sig", newline="\r\n")
    return path


@pytest.mark.parametrize("front", [[], ["--numpy"]])
def test_explain_prints_and_saves(model, tmp_path, capsys, front):
    options = ["--show", "render", "--save", str(tmp_path / "f.html")]
    assert main(["explain", f"{model}:f", *front, "4x3", "2:int64", *options]) == 0
    output = capsys.readouterr().out
    assert "my model.py:2  return x[at] * 2" in output and "define void" in output
    assert "<svg" in (tmp_path / "f.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["{}"], "doesn't name a function"),
        (["{}:g"], "defines no 'g'"),
        (["{}.py:f"], "No such file"),
        (["{}:f", "4*3"], "not a shape"),
        (["{}:f", "4:real"], "real"),
        (["{}:f", "4"], "missing 1 required"),
        (["{}:f", "--device", "TPU"], "unknown device"),
        (["{}:__name__"], "is not a function"),
        (["{}:f", "4", "2"], "my model.py:2: "),
        (["{0}:f", "4", "2:int64", "--save", "{0}/f.html"], "Not a directory"),
    ],
)
def test_explain_gives_plain_errors(model, capsys, arguments, message):
    assert main(["explain", *[argument.format(model) for argument in arguments]]) == 1
    assert message in capsys.readouterr().err


def test_explain_says_when_there_is_no_assembly(model, capsys, monkeypatch):
    monkeypatch.setattr(type(Device["CPU"].renderer), "assembly", lambda *_: "")
    assert main(["explain", f"{model}:f", "4", "2:int64", "--show", "assembly"]) == 0
    assert "CPU shows no assembly" in capsys.readouterr().out


def test_explain_gives_no_line_for_a_function_that_is_not_the_users():
    command = [sys.executable, "-m", "llgrad", "explain", "numpy:tanh", "4", "--numpy"]
    output = subprocess.check_output(command, text=True)
    assert "1 kernel" in output and "  from " not in output


def test_cache_shows_and_clears_only_its_own_files(capsys):
    assert main(["cache"]) == 0 and "0 entries" in capsys.readouterr().out
    disk_cache.store("key", b"code")
    (other := disk_cache.entries()[0].with_name("notes.txt")).write_text("mine")
    assert main(["cache", "show"]) == 0 and "1 entry" in capsys.readouterr().out
    assert main(["cache", "clear"]) == 0 and "removed 1 entry" in capsys.readouterr().out
    assert disk_cache.load("key") is None and other.exists()
