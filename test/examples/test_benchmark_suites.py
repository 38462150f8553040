"""The parts of the benchmark that need PyTorch or Matplotlib."""

import json

import pytest

from bench import suites
from bench.__main__ import main
from bench.harness import Harness


@pytest.mark.parametrize("case", suites.convolutions("small", (2, 4, 10, 10), 6, 3, 2, 2))
def test_a_convolution_and_its_gradients_match_the_reference(case, device, tmp_path):
    Harness().solve(case, "CPU", tmp_path)
    harness = Harness()
    harness.open("llgrad", device)
    assert harness.prepare(case, tmp_path)["error"] < 1e-5


def test_a_suite_is_reported_and_drawn(tmp_path, capsys):
    arguments = "--suite contractions --only matmul/16 --libraries llgrad,numpy --rounds 1"
    chart, results = tmp_path / "chart.svg", tmp_path / "results.json"
    assert main([*arguments.split(), "--chart", str(chart), "--json", str(results)]) == 0
    assert f"1 of {len(suites.CONTRACTIONS)}" in capsys.readouterr().out
    times = json.loads(results.read_text())["rows"][0]["times"]
    speed = times["numpy"]["seconds"] / times["llgrad"]["seconds"]
    assert f"{speed:.2f}x numpy" in chart.read_text()
