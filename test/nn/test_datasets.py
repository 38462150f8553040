"""Reading MNIST from folders as users have them, and downloading it from a local server."""

import dataclasses
import functools
import gzip
import hashlib
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest

from llgrad.nn import datasets
from support.idx_files import NAMES, encode, write_dataset


def assert_holds(tensors, arrays):
    for tensor, array in zip(tensors, arrays, strict=True):
        expected = (array[:, None] if array.ndim == 3 else array).astype(np.uint8)
        np.testing.assert_array_equal(tensor.numpy(), expected, strict=True)


@pytest.mark.parametrize("compress", [True, False])
@pytest.mark.parametrize("spelling", ["{0}", "{0}.gz", "{1}", "{1}.gz", "{0}/{0}", "{0}/{1}"])
def test_names_and_compression(tmp_path, compress, spelling):
    arrays = write_dataset(tmp_path, compress=False)
    for name in NAMES:
        data = (tmp_path / name).read_bytes()
        (tmp_path / name).unlink()
        path = tmp_path / spelling.format(name, name.replace("-idx", ".idx"))
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(gzip.compress(data) if compress else data)
    assert_holds(datasets.mnist(str(tmp_path)), arrays)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "truncated"),
        (lambda data: data[:10], "truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: data + b"\n", "goes on"),
        (lambda data: gzip.compress(data)[:-20], "truncated"),
        (lambda data: data[:4] + b"\xff" * 4 + data[8:], "truncated"),
        (lambda data: b"<!DOCTYPE html>" + data, "not an IDX file of images"),
        (lambda data: encode(np.zeros(40)), "not an IDX file of images"),
        (lambda data: encode(np.zeros((40, 32, 32))), r"\(32, 32\)"),
        (lambda data: encode(np.zeros((39, 28, 28))), "39 images.*40 labels"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, damage, message):
    write_dataset(tmp_path, compress=False)
    path = tmp_path / NAMES[0]
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=f"{NAMES[0]}.*{message}"):
        datasets.mnist(tmp_path)


def test_a_missing_file_or_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere is not a folder"):
        datasets.mnist(tmp_path / "nowhere")
    with pytest.raises(FileNotFoundError, match=NAMES[0]):
        datasets.mnist(tmp_path)


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A local server as Fashion-MNIST's second mirror. Its first mirror has no files."""
    root = tmp_path / "served"
    root.mkdir()
    arrays = write_dataset(root)
    server = HTTPServer(
        ("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=root)
    )
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    url = f"http://127.0.0.1:{server.server_port}/"
    sums = [hashlib.sha256((root / f"{name}.gz").read_bytes()).hexdigest() for name in NAMES]
    source = datasets._Source((url + "gone/", url), tuple(sums))
    settings = dataclasses.replace(datasets.settings, cache_dir=tmp_path / "cache")
    monkeypatch.setattr(datasets, "_SOURCES", {"fashion-mnist": source})
    monkeypatch.setattr(datasets, "settings", settings)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield root, tmp_path / "cache" / "datasets" / "fashion-mnist", arrays
    server.shutdown()
    server.server_close()


def test_a_download_shows_progress_and_happens_once(served, capsys):
    root, _, arrays = served
    assert_holds(datasets.mnist(fashion=True), arrays)
    assert f"{NAMES[0]}.gz: 100%" in capsys.readouterr().err
    for path in root.iterdir():
        path.unlink()
    assert_holds(datasets.mnist(fashion=True), arrays)


def test_a_damaged_cache_is_repaired(served):
    _, cache, arrays = served
    datasets.mnist(fashion=True)
    (cache / f"{NAMES[2]}.gz").write_bytes(b"damaged")
    assert_holds(datasets.mnist(fashion=True), arrays)


def test_a_wrong_checksum_leaves_nothing_behind(served):
    root, cache, _ = served
    (root / f"{NAMES[0]}.gz").write_bytes(gzip.compress(encode(np.zeros((40, 28, 28)))))
    with pytest.raises(OSError, match=r"(?s)404.*checksum.*Pass path="):
        datasets.mnist(fashion=True)
    assert not list(cache.iterdir())
