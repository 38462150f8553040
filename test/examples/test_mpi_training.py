"""Ranks that average their gradients match one process on the joined batch."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from examples import mpi_training

MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec"


def launch(ranks, *arguments):
    command = [MPIEXEC, "-n", ranks, sys.executable, mpi_training.__file__, *arguments]
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300)


def test_two_ranks_match_one(device, tmp_path):
    for ranks in (1, 2):
        # The batch is odd, so the ranks' shares differ.
        options = ["--steps", 100, "--batch", 255, "--save", tmp_path / str(ranks)]
        run = launch(ranks, "--device", device, *options)
        assert run.returncode == 0, run.stderr
        assert float(re.search(rf"ranks: {ranks}, test accuracy: (.*)%", run.stdout)[1]) > 90
    one, two = load_file(tmp_path / "1"), load_file(tmp_path / "2")
    assert len(one) == 6
    for name, weight in one.items():
        np.testing.assert_allclose(two[name], weight, rtol=0, atol=1e-4)


def test_an_error_ends_every_rank():
    run = launch(2, "--device", "ABACUS")
    assert run.returncode != 0 and "error: unknown device 'ABACUS'" in run.stderr
