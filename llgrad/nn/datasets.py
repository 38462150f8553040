"""MNIST and Fashion-MNIST, from a folder of IDX files or from a checked download."""

import math
import os
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from llgrad.nn.files import replacing
from llgrad.settings import settings
from llgrad.tensor import Tensor

__all__ = ["mnist"]

_NAMES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
_SIDE = 28
_TIMEOUT = 30  # seconds of silence before a server is given up
_CHUNK = 1 << 16
_MAX_DOWNLOAD = 64 << 20  # the largest file has 26 MB


class _Source(NamedTuple):
    mirrors: tuple[str, ...]
    checksums: tuple[str, ...]  # SHA-256 of each gzipped file, in the order of _NAMES


_SOURCES = {
    "mnist": _Source(
        (
            "https://storage.googleapis.com/cvdf-datasets/mnist/",
            "https://ossci-datasets.s3.amazonaws.com/mnist/",
        ),
        (
            "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
            "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
            "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
            "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
        ),
    ),
    "fashion-mnist": _Source(
        (
            "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
            "https://storage.googleapis.com/tensorflow/tf-keras-datasets/",
        ),
        (
            "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
            "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
            "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
            "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
        ),
    ),
}


def mnist(
    path: str | os.PathLike[str] | None = None, fashion: bool = False, device: str | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Train images, train labels, test images and test labels, all uint8.

    Images are (N, 1, 28, 28). `path` is a folder of the four IDX files, gzipped or not. Without
    it, MNIST, or Fashion-MNIST if `fashion` is set, is downloaded to the cache folder once.

    >>> images, labels, test_images, test_labels = nn.datasets.mnist(path="mnist")
    >>> images.shape[1:]
    (1, 28, 28)
    """
    folder = _fetch("fashion-mnist" if fashion else "mnist") if path is None else Path(path)
    files = [_find(folder.expanduser(), name) for name in _NAMES]
    arrays = [*_read_split(*files[:2]), *_read_split(*files[2:])]
    a, b, c, d = (Tensor(array, device=device) for array in arrays)
    return a, b, c, d


def _find(folder: Path, name: str) -> Path:
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is not a folder: expected one that holds IDX files")
    dotted = name.replace("-idx", ".idx")
    # Some unpackers put each file in a folder of its own name.
    for spelling in (f"{name}.gz", f"{dotted}.gz", name, dotted, f"{name}/{dotted}"):
        for candidate in (folder / spelling, folder / spelling / name):
            if candidate.is_file():
                return candidate
    raise FileNotFoundError(f"{folder} has no file {name} or {dotted}, with or without .gz")


def _read_split(images_file: Path, labels_file: Path) -> list[NDArray[np.uint8]]:
    images, labels = _read_idx(images_file, (_SIDE, _SIDE)), _read_idx(labels_file, ())
    if len(images) != len(labels):
        raise ValueError(
            f"{images_file} has {len(images)} images, but {labels_file} has {len(labels)} labels"
        )
    return [images[:, None], labels]


def _read_idx(path: Path, item: tuple[int, ...]) -> NDArray[np.uint8]:
    """An IDX file of unsigned bytes, whose items have the shape `item`."""
    import gzip

    with open(path, "rb") as raw:
        # By content, since browsers unpack a download and keep its name.
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        try:
            count = _parse_header(path, file.read(8 + 4 * len(item)), item)
            expected, data = count * math.prod(item), bytearray()
            # In pieces, so that a damaged count can't ask for more memory than the file fills.
            while len(data) <= expected and (chunk := file.read(_CHUNK)):
                data += chunk
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{path} is truncated or damaged: {error}") from None
    if len(data) < expected:
        raise ValueError(f"{path} is truncated: it has {len(data)} of {expected} bytes of data")
    if len(data) > expected:
        raise ValueError(f"{path} is damaged: it goes on after the {count} items it declares")
    return np.frombuffer(data, np.uint8).reshape(count, *item)


def _parse_header(path: Path, header: bytes, item: tuple[int, ...]) -> int:
    """The number of items."""
    axes = 1 + len(item)
    if not bytes([0, 0, 8, axes]).startswith(header[:4]):
        kind = "images" if item else "labels"
        raise ValueError(f"{path} is not an IDX file of {kind}: it starts with {header!r}")
    if len(header) < 4 + 4 * axes:
        raise ValueError(f"{path} is truncated: its header is incomplete")
    count, *shape = struct.unpack(f">{axes}I", header[4:])
    if tuple(shape) != item:
        raise ValueError(f"{path} has images of shape {tuple(shape)}, not {item}")
    return int(count)


def _fetch(dataset: str) -> Path:
    """The dataset's folder in the cache, after downloading whatever is missing or damaged."""
    import platformdirs

    cache = settings.cache_dir or platformdirs.user_cache_path("llgrad", appauthor=False)
    folder, source = cache / "datasets" / dataset, _SOURCES[dataset]
    folder.mkdir(parents=True, exist_ok=True)
    for name, checksum in zip(_NAMES, source.checksums, strict=True):
        target = folder / f"{name}.gz"
        if not target.is_file() or _checksum(target) != checksum:
            _download([mirror + target.name for mirror in source.mirrors], target, checksum)
    return folder


def _checksum(path: Path) -> str:
    import hashlib

    return hashlib.sha256(path.read_bytes()).hexdigest()


def _download(urls: list[str], target: Path, checksum: str) -> None:
    from http.client import HTTPException

    failures = []
    for url in urls:
        try:
            with replacing(target) as temporary:
                _copy(url, temporary, target.name)
                if (found := _checksum(temporary)) != checksum:
                    raise OSError(f"the checksum is {found}, not {checksum}")
            return
        except (OSError, HTTPException) as error:
            failures.append(f"  {url}: {error}")
    advice = "Pass path= to read a folder that holds the IDX files."
    raise OSError("\n".join([f"couldn't download {target.name}:", *failures, advice]))


def _copy(url: str, destination: Path, label: str) -> None:
    from urllib.request import urlopen

    from tqdm import tqdm

    with urlopen(url, timeout=_TIMEOUT) as response, open(destination, "wb") as file:
        size = getattr(response, "length", None)
        with tqdm(total=size, desc=label, unit="B", unit_scale=True) as progress:
            while chunk := response.read(_CHUNK):
                progress.update(file.write(chunk))
                if file.tell() > _MAX_DOWNLOAD:
                    raise OSError(f"the server sent more than {_MAX_DOWNLOAD} bytes")
