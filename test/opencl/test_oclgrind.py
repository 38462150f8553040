"""Runs the tests marked `oclgrind` in a simulator that reports races and stray accesses."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
MARKED = [
    path.name for path in sorted(HERE.glob("test_*.py")) if "mark.oclgrind" in path.read_text()
]
MARKED.remove(Path(__file__).name)

RACY = """
import pyopencl as cl
context = cl.create_some_context(interactive=False)
queue, memory = cl.CommandQueue(context), cl.Buffer(context, cl.mem_flags.READ_WRITE, 8)
source = "kernel void f(global int* p) { p[0] = get_local_id(0); p[get_local_id(0) + 1] = 1; }"
cl.Program(context, source).build().f(queue, (2,), (2,), memory).wait()
"""

pytestmark = pytest.mark.skipif(not shutil.which("oclgrind"), reason="Oclgrind isn't installed")


def simulate(folder, *arguments):
    """What Oclgrind finds while Python runs."""
    log = folder / "findings.txt"
    options = ["--data-races", "--compute-units", "2", "--local-mem-size", "49152"]
    options += ["--build-options", "-cl-opt-disable"]  # it can't run all that its optimizer makes
    command = ["oclgrind", *options, "--max-errors", "3", "--log", log, sys.executable, *arguments]
    environment = {name: x for name, x in os.environ.items() if not name.startswith("PYTEST")}
    result = subprocess.run(command, capture_output=True, text=True, env=environment | {"CI": "1"})
    if result.returncode == pytest.ExitCode.NO_TESTS_COLLECTED:
        pytest.skip("no test is of this kind")
    assert result.returncode == 0, result.stdout + result.stderr
    return log.read_text()


def test_faults_are_found(tmp_path):
    findings = simulate(tmp_path, "-c", RACY)
    assert "data race" in findings and "Invalid write" in findings


@pytest.mark.parametrize("kind", ["not stress", pytest.param("stress", marks=pytest.mark.stress)])
@pytest.mark.parametrize("name", MARKED)
def test_no_races_or_stray_accesses(name, kind, tmp_path):
    options = ["-q", "-p", "no:cacheprovider", "-m", f"oclgrind and {kind}"]
    assert simulate(tmp_path, "-m", "pytest", *options, HERE / name) == ""
