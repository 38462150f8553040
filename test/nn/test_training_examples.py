"""The examples that train on MNIST run, on generated data."""

import re
import runpy
from pathlib import Path

import pytest

from support.idx_files import write_dataset

EXAMPLES = Path(__file__).parents[2] / "examples"
FASHION = Path("/usr/share/datasets/fashion-mnist")


@pytest.fixture
def run(tmp_path, capsys):
    write_dataset(tmp_path, train=200, test=20)

    def run(name, *arguments, data=tmp_path):
        runpy.run_path(str(EXAMPLES / name))["main"](["--data", str(data), *arguments])
        return capsys.readouterr().out

    return run


def number_after(label, text):
    return float(re.search(rf"{label} ([-+.e\d]+)", text)[1])


def test_pipeline_tour(run):
    output = run("pipeline_tour.py", "--steps", "2")
    assert "--- item 1 ---" in output
    assert 0 < number_after("hidden weights changed by", output) < 0.1
    assert 0 < number_after("output weights changed by", output) < 0.1


def test_mnist_learns_alike_with_and_without_jit(run):
    jitted, plain = (run("mnist.py", "--steps", "4", *flag) for flag in ([], ["--no-jit"]))
    loss = number_after("last loss:", jitted)
    assert loss < 2
    assert loss == pytest.approx(number_after("last loss:", plain), rel=1e-2, abs=1e-4)


def test_a_missing_folder_is_a_usage_error(run, tmp_path, capsys):
    with pytest.raises(SystemExit):
        run("mnist.py", data=tmp_path / "nowhere")
    assert "nowhere is not a folder" in capsys.readouterr().err


@pytest.mark.stress
@pytest.mark.skipif(not FASHION.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_mnist_reaches_89_percent_on_fashion(run):
    assert number_after("test accuracy:", run("mnist.py", data=FASHION)) >= 89
