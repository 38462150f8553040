"""State dicts, the stored format, and resuming a run."""

import collections
import dataclasses
import json
import os
import struct

import numpy as np
import pytest
import safetensors

from llgrad import Tensor, dtypes, nn
from llgrad.nn.state import (
    get_parameters,
    get_state_dict,
    load_state_dict,
    random_state,
    safe_load,
    safe_save,
)


def values(obj):
    return {name: tensor.tolist() for name, tensor in get_state_dict(obj).items()}


def write_by_hand(path, entries, metadata):
    """A safetensors file, from (dtype, shape, little-endian bytes) for each name."""
    header, data = {"__metadata__": metadata}, b""
    for name, (dtype, shape, content) in entries.items():
        offsets = [len(data), len(data) + len(content)]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
        data += content
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path


def test_names_follow_attributes_and_containers():
    @dataclasses.dataclass(slots=True)
    class Slotted:
        inner: object

    class Model:
        pass

    model, shared = Model(), Tensor([1.0])
    model.layers = [nn.Linear(1, 1, bias=False), Tensor.relu, {"tied": shared}]
    model.pair = collections.namedtuple("Pair", "left right")(shared, None)
    model.slotted, model.library = Slotted(Tensor([2.0])), np
    model.layers[0].parent = model
    names = ["layers.0.weight", "layers.2.tied", "pair.left", "slotted.inner"]
    assert list(get_state_dict(model)) == names
    assert list(get_state_dict(model, "net.")) == [f"net.{name}" for name in names]
    assert get_state_dict(model)["pair.left"] is shared
    assert len(get_parameters(model)) == 3
    with pytest.raises(ValueError, match="'a.b'"):
        get_state_dict({"a.b": shared, "a": {"b": Tensor([0.0])}})


def test_a_tangle_of_other_objects_is_walked_once():
    tangle = [[] for _ in range(50)]
    for node in tangle:
        node.extend(tangle)
    layer = {"weight": Tensor([1.0])}
    assert list(get_state_dict([tangle, layer, layer])) == ["1.weight", "2.weight"]


def test_every_dtype_and_shape_round_trips(tmp_path):
    grid = np.arange(6).reshape(2, 3)
    arrays = {name: grid.astype(getattr(dtypes, name)) for name in dtypes.__all__ if name[0] != "c"}
    arrays |= {"scalar": np.array(2.5), "empty": np.zeros((0, 3)), "naïve name": grid}
    tensors = {name: Tensor(array) for name, array in arrays.items()}
    arrays["view"], tensors["view"] = grid.T, Tensor(grid).T
    safe_save(tensors, tmp_path / "all.safetensors", {"epoch": "3"})
    loaded = safe_load(tmp_path / "all.safetensors")
    assert loaded.keys() == arrays.keys()
    for name, array in arrays.items():
        np.testing.assert_array_equal(loaded[name].numpy(), array, strict=True)
    with safetensors.safe_open(tmp_path / "all.safetensors", "numpy") as file:
        assert file.metadata() == {"epoch": "3", "llgrad.format": "1"}


def test_format_1_keeps_its_keys_and_their_meaning(tmp_path):
    floats = lambda *numbers: ("F32", [len(numbers)], struct.pack(f"<{len(numbers)}f", *numbers))
    entries = {
        "random": ("U64", [2], struct.pack("<2Q", 0x0370734413198A2E, 0x85A308D3)),
        "adam.steps": ("I64", [1], struct.pack("<q", 1)),
        "adam.lr": floats(0.5),
        "adam.m.0": floats(1, -1),
        "adam.v.0": floats(5, 20),
        "sgd.lr": floats(0.25),
        "sgd.velocity.0": floats(4),
        "weights.0": floats(1, 2),
        "weights.1": floats(3),
    }
    path = write_by_hand(tmp_path / "old.safetensors", entries, {"llgrad.format": "1"})
    weights = [Tensor([0.0, 0.0]), Tensor([0.0])]
    adam = nn.optim.Adam(weights[:1], b1=0.5, b2=0.5, eps=0)
    sgd = nn.optim.SGD(weights[1:], momentum=0.5)
    run = {"weights": weights, "adam": adam, "sgd": sgd, "random": random_state()}
    assert get_state_dict(run).keys() == entries.keys()
    load_state_dict(run, safe_load(path))
    weights[0].grad, weights[1].grad = Tensor([1.0, 2.0]), Tensor([2.0])
    adam.step()
    sgd.step()
    np.testing.assert_allclose(weights[0].numpy(), [2 / 3, 2 - 1 / 12], rtol=1e-6)
    assert weights[1].tolist() == [2.0]
    assert (Tensor.rand(3) * 2**24).tolist() == [12118006, 345321, 1875157]


def test_a_newer_format_or_unknown_dtype_is_refused(tmp_path):
    with pytest.raises(ValueError, match="format '3'.*newer llgrad"):
        safe_load(write_by_hand(tmp_path / "new", {}, {"llgrad.format": "3"}))
    with pytest.raises(TypeError, match="'w'.*F8_E4M3"):
        safe_load(write_by_hand(tmp_path / "small", {"w": ("F8_E4M3", [1], b"\0")}, {}))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "truncated"),
        (lambda data: data[:20], "truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (lambda data: b"PK\x03\x04" + data, "zip"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, damage, message):
    path = tmp_path / "model.safetensors"
    safe_save({"w": Tensor([1.0, 2.0])}, path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=f"model.safetensors.*{message}"):
        safe_load(path)


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("no space left")

    path = tmp_path / "model.safetensors"
    safe_save({"w": Tensor([1.0])}, path)
    with pytest.raises(TypeError, match="'w'"):
        safe_save({"w": [2.0]}, path)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        safe_save({"w": Tensor([2.0])}, path)
    assert values(safe_load(path)) == {"w": [1.0]}
    assert list(tmp_path.iterdir()) == [path]


def test_saving_keeps_links_and_permissions(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.touch()
    real.chmod(0o640)
    link.symlink_to(real)
    safe_save({"w": Tensor([1.0])}, link)
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o640
    assert values(safe_load(real)) == {"w": [1.0]}


@pytest.mark.parametrize(
    ("second", "error", "message"),
    [
        ({"c": [1, 1]}, KeyError, "missing 'b'.*unused keys 'c'"),
        ({"b": [1]}, ValueError, r"'b' has shape \(1,\).*\(2,\)"),
        ({"b": [0.5, 0.5]}, TypeError, "'b' has dtype float32"),
    ],
)
def test_a_failed_load_changes_nothing(second, error, message):
    model = {"a": Tensor([0.0]), "b": Tensor([0, 0])}
    state = {name: Tensor(value) for name, value in {"a": [1.0], **second}.items()}
    with pytest.raises(error, match=message):
        load_state_dict(model, state)
    assert values(model) == {"a": [0.0], "b": [0, 0]}


def test_loading_copies_into_the_tensors_that_are_there():
    a, b = Tensor([1.0], requires_grad=True), Tensor([2.0])
    load_state_dict({"a": a, "b": b, "tied": a}, {"a": b, "b": a})
    assert values([a, b]) == {"0": [2.0], "1": [1.0]}
    assert a.requires_grad and not b.requires_grad
    wide = Tensor(np.array([5.0]))
    load_state_dict({"a": a, "b": b}, {"b": wide}, strict=False)
    wide += 1
    assert (a.tolist(), b.tolist(), b.dtype) == ([2.0], [5.0], dtypes.float32)


def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    def start(seed):
        Tensor.manual_seed(seed)
        layers = [nn.Linear(4, 4, bias=False), nn.BatchNorm(4)]
        optimizer = nn.optim.Adam(get_parameters(layers), lr=0.1 / seed)
        return {"model": layers, "optimizer": optimizer, "random": random_state()}

    def train(run):
        with Tensor.train():
            for _ in range(2):
                run["optimizer"].zero_grad()
                Tensor.rand(4, 4).sequential(run["model"]).dropout().sum().backward()
                run["optimizer"].step()
        return values(run)

    unbroken = start(1)
    halfway = train(unbroken)
    safe_save(get_state_dict(unbroken), tmp_path / "run.safetensors")
    expected = train(unbroken)
    resumed = start(2)
    load_state_dict(resumed, safe_load(tmp_path / "run.safetensors"))
    assert train(resumed) == expected != halfway


def test_a_long_chain_of_objects_is_walked():
    weights, chain = [Tensor([k]) for k in range(2000)], None
    for weight in reversed(weights):
        chain = {"weight": weight, "next": chain}
    assert list(map(id, get_parameters(chain))) == list(map(id, weights))
    assert get_state_dict(chain)["next." * 1999 + "weight"] is weights[-1]
