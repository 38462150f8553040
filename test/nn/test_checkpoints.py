"""Strict loading, saved numbers, sharded files, and what a killed save leaves."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from llgrad import Tensor, nn
from llgrad.nn.files import replacing
from llgrad.nn.state import (
    get_parameters,
    get_state_dict,
    load_state_dict,
    random_state,
    safe_load,
    safe_save,
)


def test_extra_keys_raise_or_are_returned():
    model = {"a": Tensor([0.0]), "b": Tensor([0.0])}
    one = Tensor([1.0])
    with pytest.raises(KeyError, match="unused keys 'c'"):
        load_state_dict(model, dict.fromkeys("abc", one))
    assert model["a"].tolist() == [0]
    keys = load_state_dict(model, dict.fromkeys("ac", one), strict=False)
    assert (keys.missing_keys, keys.unexpected_keys, model["a"].tolist()) == (["b"], ["c"], [1])
    assert load_state_dict(model, dict.fromkeys("ab", one)) == ([], [])


def test_numbers_in_the_dict_come_back_exactly(tmp_path):
    numbers = {"step": 2**62 + 1, "best": 0.1, "done": True, 7: np.float32(0.3), "worst": np.inf}
    run = {"model": nn.Linear(1, 1), "name": "x", **numbers}
    safe_save(get_state_dict(run), tmp_path / "run")
    assert len(get_parameters(run)) == 2
    run |= {"step": 0, "best": 0, "done": False, 7: np.float32(0), "worst": 0.0}
    load_state_dict(run, safe_load(tmp_path / "run"))
    assert [(type(run[key]), run[key]) for key in numbers] == [
        (type(x), x) for x in numbers.values()
    ]
    safe_save({"step": 5}, tmp_path / "run")
    assert safe_load(tmp_path / "run")["step"].item() == 5
    with pytest.raises(OverflowError, match="'step'"):
        get_state_dict({"step": 2**64})


def test_a_failed_load_leaves_the_numbers():
    run = {"step": 1, "w": Tensor([0.0])}
    with pytest.raises(ValueError, match="'w' has shape"):
        load_state_dict(run, {"step": 2, "w": Tensor([1.0, 2.0])})
    with pytest.raises(ValueError, match="'step' has shape"):
        load_state_dict(run, {"step": Tensor([1, 2]), "w": Tensor([1.0])})
    assert (run["step"], run["w"].tolist()) == (1, [0])


def test_a_run_that_the_first_release_saved_goes_on_as_it_did_there():
    model = [nn.Linear(2, 2), nn.BatchNorm(2)]
    optimizer = nn.optim.Adam(get_parameters(model))
    run = {"model": model, "optimizer": optimizer, "random": random_state(), "step": 9}
    saved = safe_load(Path(__file__).with_name("format_1.safetensors"))
    assert load_state_dict(run, saved) == (["step"], []) and run["step"] == 9
    with Tensor.train():
        (Tensor.rand(4, 2).sequential(model) * Tensor.rand(4, 2)).sum().backward()
    optimizer.step()
    np.testing.assert_allclose(
        model[0].weight.numpy(), [[0.157526, -0.794981], [-0.514566, 0.791563]], rtol=1e-4
    )
    np.testing.assert_allclose(model[1].running_mean.numpy(), [0.065927, 0.049516], rtol=1e-4)


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_save_clears_away_a_killed_one_but_not_a_live_one(tmp_path):
    script = """if True:
        import os, pathlib, sys
        from llgrad.nn.files import replacing
        with replacing(pathlib.Path(sys.argv[1])) as file:
            file.with_name("a library's own").touch()
            os.kill(os.getpid(), 9)"""
    with replacing(tmp_path / "live") as live:
        live.write_text("kept")
        before = set(tmp_path.iterdir())
        subprocess.run([sys.executable, "-c", script, tmp_path / "model"], check=False, timeout=60)
        assert set(tmp_path.iterdir()) > before
        safe_save({"w": Tensor([1.0])}, tmp_path / "model")
        assert set(tmp_path.iterdir()) == before | {tmp_path / "model"}
    assert sorted(os.listdir(tmp_path)) == ["live", "model"]
    assert (tmp_path / "live").read_text() == "kept"


def test_a_save_is_of_one_moment_while_training_goes_on(tmp_path, monkeypatch):
    weights = [Tensor([0.0]), Tensor([0.0])]
    optimizer, read = nn.optim.SGD(weights, lr=1), Tensor.numpy
    weights[0].grad = weights[1].grad = Tensor([1.0])
    with monkeypatch.context() as patch:
        patch.setattr(Tensor, "numpy", lambda tensor: (optimizer.step(), read(tensor))[1])
        safe_save(get_state_dict(weights), tmp_path / "run")
    assert [x.item() for x in (*safe_load(tmp_path / "run").values(), *weights)] == [0, 0, -2, -2]


@pytest.fixture
def index(tmp_path):
    """Writes an index, for shards in a folder that also has a neighbour."""
    folder = tmp_path / "model"
    (folder / "parts").mkdir(parents=True)
    safe_save({"a": Tensor([1.0]), "bé": Tensor([2])}, folder / "one.safetensors")
    safe_save({"c": Tensor([3.0])}, tmp_path / "blob")
    (folder / "parts" / "two.safetensors").symlink_to(tmp_path / "blob")

    def write(last="parts/two.safetensors", encoding="utf-8", name="m.safetensors.index.json"):
        files = {"a": "one.safetensors", "bé": "./one.safetensors", "c": last}
        text = json.dumps({"metadata": {}, "weight_map": files}, indent=2, ensure_ascii=False)
        (folder / name).write_text(text, encoding, newline="\r\n")
        return folder / name

    return write


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"encoding": "utf-8-sig", "name": "index"},
        {"encoding": "utf-16"},
        {"last": "parts\\two.safetensors"},
    ],
)
def test_a_sharded_checkpoint_opens_by_its_index(index, form):
    loaded = safe_load(index(**form))
    assert {name: x.tolist() for name, x in loaded.items()} == {"a": [1], "bé": [2], "c": [3]}


@pytest.mark.parametrize(
    ("last", "error", "message"),
    [
        ("gone.safetensors", FileNotFoundError, "1 of its 2 shards.*gone.safetensors"),
        ("one.safetensors", ValueError, "one.safetensors lacks 'c'"),
        ("m.safetensors.index.json", ValueError, "not a safetensors file"),
        *[(x, ValueError, "no file in its folder") for x in ("../blob", "/blob", "C:blob", "", 3)],
    ],
)
def test_a_bad_shard_is_named(index, last, error, message):
    with pytest.raises(error, match=message):
        safe_load(index(last))


@pytest.mark.parametrize(
    ("text", "message"), [('{"weight_map": {', "bad JSON"), ('{"n_layer": 2}', "no weight_map")]
)
def test_other_json_is_named(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(ValueError, match=f"config.json.*{message}"):
        safe_load(tmp_path / "config.json")
