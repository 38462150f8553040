"""The parts of the benchmark that need PyTorch or Matplotlib."""

import json

import pytest

from bench import suites
from bench.__main__ import main
from bench.cases import Input
from bench.chart import draw
from bench.harness import Harness
from bench.models import seeded


@pytest.mark.parametrize("case", suites.convolutions("small", (2, 4, 10, 10), 6, 3, 2, 2))
def test_a_convolution_and_its_gradients_match_the_reference(case, device, tmp_path):
    Harness().solve(case, "CPU", tmp_path)
    harness = Harness()
    harness.open("llgrad", device)
    assert harness.prepare(case, tmp_path)["error"] < 1e-5


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float32", marks=pytest.mark.stress)])
def test_a_small_gpt2_trains_as_the_reference_does(dtype, tmp_path, monkeypatch):
    for name, size in {"n_layer": 1, "n_head": 2, "n_embd": 32, "vocab_size": 50}.items():
        monkeypatch.setitem(seeded.GPT2, name, size)
    tokens = [Input(shape, bounds=(0, 50), integer=True) for shape in ((2, 24), (48,))]
    case = suites.gpt2_step(dtype)._replace(inputs=tuple(tokens))
    Harness().solve(case, "CPU", tmp_path)
    harness = Harness()
    harness.open("llgrad", "CPU")
    assert harness.prepare(case, tmp_path)["error"] < (1e-3 if dtype == "bfloat16" else 1e-5)


def test_a_suite_is_reported_and_drawn(tmp_path, capsys):
    arguments = "--suite contractions --only matmul/16 --libraries llgrad,numpy --rounds 1"
    chart, results = tmp_path / "chart.svg", tmp_path / "results.json"
    assert main([*arguments.split(), "--chart", str(chart), "--json", str(results)]) == 0
    assert f"1 of {len(suites.CONTRACTIONS)}" in capsys.readouterr().out
    assert set(json.loads(results.read_text())["rows"][0]["times"]) == {"llgrad", "numpy"}
    assert "matmul/16" in chart.read_text() and "the fastest peer" in chart.read_text()


def test_npbench_is_drawn_fastest_first_beside_numba(tmp_path):
    def row(label, **seconds):
        return {"label": label, "times": {name: {"seconds": x} for name, x in seconds.items()}}

    rows = [row("slow", llgrad=2, numpy=1, numba=1), row("fast", llgrad=1, numpy=9), row("lost")]
    draw({"suite": "npbench", "rows": rows}, tmp_path / "chart.svg")
    text = (tmp_path / "chart.svg").read_text()
    assert text.index(">fast<") < text.index(">slow<") and ">Numba<" in text and "lost" not in text
