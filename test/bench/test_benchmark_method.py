"""The benchmark counts only right answers, and survives a peer that fails."""

import json
from pathlib import Path

import numpy as np
import pytest

from bench import data, suites
from bench.__main__ import main
from bench.cases import Case, Input
from bench.harness import Harness
from bench.libraries import open_library
from bench.worker import Failure, Worker

CHAIN = Case("chain", (Input((300, 301)),) * 2, "300x301", transposed=(1,))


@pytest.mark.parametrize("device", ["CPU", "OPENCL"])
def test_labels_are_unique(device):
    labels = [case.label for case in suites.select(device, "all", None)]
    assert len(set(labels)) == len(labels)


def test_selection_by_workload_shapes_and_label():
    def labels(shapes, *only):
        return [case.label for case in suites.select("CPU", shapes, list(only))]

    assert len(labels("yardstick")) == 20
    assert labels("yardstick", "sum", "softmax/short") == ["sum", "softmax/short"]
    assert labels("other", "sum") == ["sum/prime", "sum/float64"]


def test_a_transposed_operand_is_stored_swapped():
    assert [x.shape for x in data.make_inputs(CHAIN)] == [(300, 301), (301, 300)]


def last_element(value):
    def spoil(result):
        result[-1, -1] += value
        return result

    return spoil


@pytest.mark.parametrize(
    "spoil", [last_element(0.01), last_element(np.nan), np.transpose, np.float64]
)
def test_a_wrong_result_is_refused(tmp_path, spoil):
    Harness().solve(CHAIN, "CPU", tmp_path)
    result = open_library("numpy", "CPU").bind(CHAIN, data.load_inputs(tmp_path, CHAIN))()
    assert 0 < data.check(tmp_path, CHAIN, result) < 1e-5
    with pytest.raises(ArithmeticError, match="wrong result"):
        data.check(tmp_path, CHAIN, spoil(result))


def test_a_worker_that_dies_is_reported_and_replaced(tmp_path):
    Harness().solve(CHAIN, "CPU", tmp_path)
    worker = Worker({}, ("numpy", "CPU"))
    try:
        assert worker.wait_until_open() == np.__version__
        worker.process.kill()
        with pytest.raises(Failure, match="ended with status -9"):
            worker.request("prepare", CHAIN, tmp_path)
        assert worker.request("prepare", CHAIN, tmp_path)["error"] < 1e-5
    finally:
        worker.close()


def test_a_whole_run_with_a_missing_peer(tmp_path, monkeypatch, capsys):
    (tmp_path / "numexpr.py").write_text("raise ModuleNotFoundError(name='numexpr')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    output = tmp_path / "results.json"
    arguments = "--only tiny --libraries llgrad,numpy,numexpr --round-seconds 0.001 --json"
    assert main([*arguments.split(), str(output)]) == 0
    (row,) = json.loads(output.read_text())["rows"]
    for name in ("llgrad", "numpy"):
        entry = row["times"][name]
        assert len(entry["rounds"]) == 3 and entry["seconds"] == min(entry["rounds"])
    assert "numexpr is not installed" in capsys.readouterr().out


def test_cases_that_are_prepared_together_keep_their_own_inputs_and_order(tmp_path):
    arguments = "--only tiny --shapes all --libraries numpy --jobs 2 --round-seconds 0.001 --json"
    assert main([*arguments.split(), str(tmp_path / "results.json")]) == 0
    rows = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert [row["label"] for row in rows] == ["tiny", "tiny/prime", "tiny/float64"]
    assert all(row["times"]["numpy"]["seconds"] > 0 for row in rows)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--only sfotmax", "no workload 'sfotmax'"),
        ("--libraries blas", "no library 'blas'"),
        ("--device opencl --libraries jax", "no library 'jax'"),
        ("--rounds 0", "must be positive"),
        ("--jobs 0", "must be positive"),
        ("--json .", "is a folder"),
        ("--baseline absent.json", "absent.json"),
        ("--baseline list.json", "not a result"),
        ("--baseline cpu.json --device OPENCL", "measured on CPU"),
        ("--baseline cpu.json --json cpu.json", "would overwrite"),
    ],
)
def test_bad_arguments_are_named(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("list.json").write_text("[]")
    Path("cpu.json").write_text('{"device": "CPU", "rows": []}')
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert message in capsys.readouterr().err
