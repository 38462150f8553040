"""Reading and writing safetensors files, and reading a set of them by its index."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from llgrad.engine.locks import graph_lock
from llgrad.engine.signals import Uninterrupted
from llgrad.ir.dtype import bfloat16, complex_dtype
from llgrad.nn.files import replacing
from llgrad.tensor import Tensor

# The version covers the keys and the meaning of optimizer state and random state.
_VERSION_KEY, _VERSION = "llgrad.format", "1"
# Safetensors has no complex128. A file of format 2 lists tensors that are stored as their pairs.
_COMPLEX_KEY, _COMPLEX_VERSION = "llgrad.complex", "2"
_STORED_DTYPES = frozenset("BOOL I8 I16 I32 I64 U8 U16 U32 U64 F16 BF16 F32 F64 C64".split())  # noqa: SIM905

# What files that are mistaken for safetensors start with.
_LOOKALIKES = {
    b"version https://git-lfs": "a Git LFS pointer: run `git lfs pull`",
    b"PK\x03\x04": "a zip archive, such as torch.save and numpy.savez write",
    b"\x1f\x8b\x08": "compressed with gzip: unpack it first",
    b"\x80\x02\x8a": "a pickle, such as torch.save writes",
    b"<!doctype": "a web page",
    b"<html": "a web page",
}
_JSON_OBJECT = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*"')


def is_number(value: object) -> bool:
    """Whether a value is saved as a tensor with no axes."""
    if isinstance(value, np.generic):
        return value.dtype.kind in "biufc"
    return type(value) in (bool, int, float, complex)


def as_tensor(name: str, number: Any) -> Tensor:
    """A number with all its bits: a Python float is a float64."""
    array = np.asarray(number)
    if array.dtype.hasobject:
        raise OverflowError(f"{name!r} is {number}, which doesn't fit in 64 bits")
    return Tensor(array, device="CPU")


def safe_save(
    tensors: Mapping[str, Any],
    fn: str | os.PathLike[str],
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write tensors and numbers, by name, to the safetensors file `fn`.

    If that fails, an earlier file stays whole. `metadata` maps strings to strings.

    >>> nn.state.safe_save(nn.state.get_state_dict(nn.Linear(4, 2)), "model.safetensors")
    """
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    if not isinstance(tensors, Mapping):
        kind = type(tensors).__name__
        raise TypeError(f"expected a dict such as get_state_dict gives, not {kind}")
    tensors = {name: as_tensor(name, x) if is_number(x) else x for name, x in tensors.items()}
    for name, tensor in tensors.items():
        if not isinstance(name, str) or not isinstance(tensor, Tensor):
            raise TypeError(f"expected a name and a Tensor, not {name!r}: {type(tensor).__name__}")
    if "__metadata__" in tensors:
        raise ValueError("safetensors reserves the name '__metadata__'")
    header = {**(metadata or {}), _VERSION_KEY: _VERSION}
    if paired := [name for name, tensor in tensors.items() if tensor.is_complex()]:
        header |= {_VERSION_KEY: _COMPLEX_VERSION, _COMPLEX_KEY: json.dumps(paired)}
    for key, text in header.items():
        if not isinstance(key, str) or not isinstance(text, str):
            raise TypeError(f"metadata maps strings to strings, not {key!r} to {text!r}")
    with graph_lock, Uninterrupted():  # lazy copies, all of one moment, even if training goes on
        tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    tensors |= {name: tensors[name].view_as_real() for name in paired}
    arrays = {name: np.asarray(tensor.numpy(), order="C") for name, tensor in tensors.items()}
    with replacing(Path(fn).expanduser()) as temporary:
        try:
            save_file(arrays, temporary, header)
        except SafetensorError as error:
            raise OSError(f"can't write {fn}: {error}") from None


def safe_load(fn: str | os.PathLike[str], device: str | None = None) -> dict[str, Tensor]:
    """Read every tensor of the safetensors file `fn`, onto `device`.

    `fn` may also be the index of a sharded checkpoint, such as "model.safetensors.index.json".

    >>> nn.state.safe_save({"w": Tensor([1, 2])}, "model.safetensors")
    >>> nn.state.safe_load("model.safetensors")["w"].tolist()
    [1, 2]
    """
    path = Path(fn).expanduser()
    try:
        return _read(path, None, device)
    except _Unrecognized:
        if not (".json" in path.name.lower() or _JSON_OBJECT.match(_start(path))):
            raise
    tensors: dict[str, Tensor] = {}
    for shard, names in _shards(path).items():
        tensors |= _read(shard, names, device)
    return tensors


class _Unrecognized(ValueError):
    """A file is neither safetensors nor a known lookalike."""


def _start(path: Path) -> bytes:
    with open(path, "rb") as file:
        return file.read(32)


def _read(path: Path, names: list[str] | None, device: str | None) -> dict[str, Tensor]:
    """The tensors that an index names, or else all."""
    from safetensors import SafetensorError, safe_open

    start = _start(path)
    try:
        with safe_open(path, framework="numpy") as file:
            header = file.metadata() or {}
            if (version := header.get(_VERSION_KEY, _VERSION)) not in (_VERSION, _COMPLEX_VERSION):
                raise ValueError(f"{path} has format {version!r}: it needs a newer llgrad")
            present = dict.fromkeys(file.keys())
            names = list(present) if names is None else names
            for name in names:
                if name not in present:
                    raise ValueError(f"{path} lacks {name!r}, which the index says that it holds")
                stored = file.get_slice(name).get_dtype()
                if stored not in _STORED_DTYPES:
                    raise TypeError(f"{name!r} in {path} has the unsupported dtype {stored}")
                if stored == "BF16":
                    bfloat16()  # teaches NumPy the name
            paired = _paired(path, header) if version == _COMPLEX_VERSION else []
            arrays = ((name, file.get_tensor(name)) for name in names)
            return {
                name: Tensor(_as_complex(path, name, x) if name in paired else x, device=device)
                for name, x in arrays
            }
    except SafetensorError as error:
        for magic, kind in _LOOKALIKES.items():
            if start.lstrip().lower().startswith(magic.lower()):
                raise ValueError(f"{path} is not a safetensors file, but {kind}") from None
        raise _Unrecognized(f"{path} is truncated, or not a safetensors file: {error}") from None


def _paired(path: Path, header: Mapping[str, str]) -> list[Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(names := json.loads(header.get(_COMPLEX_KEY, "")), list):
            return names
    raise ValueError(f"{path} has format {_COMPLEX_VERSION}, but no list of its complex tensors")


def _as_complex(path: Path, name: str, pairs: Any) -> Any:
    if pairs.shape[-1:] != (2,) or pairs.dtype.char not in "fd":
        raise ValueError(f"{name!r} in {path} is listed as complex, but holds no pairs of floats")
    return pairs.view(complex_dtype(pairs.dtype))[..., 0]


def _shards(index: Path) -> dict[Path, list[str]]:
    """Each file that an index lists, with the names of its tensors."""
    try:
        contents = json.loads(index.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{index} is not a checkpoint's index: bad JSON: {error}") from None
    files = contents.get("weight_map") if isinstance(contents, dict) else None
    if not isinstance(files, dict):
        raise ValueError(f"{index} is JSON, but not a checkpoint's index: it has no weight_map")
    shards: dict[Path, list[str]] = {}
    for name, file in files.items():
        # Windows's rules know both separators. A link may lead anywhere, as a download cache's do.
        relative = PureWindowsPath(file if isinstance(file, str) else "")
        if relative.anchor or not relative.parts or ".." in relative.parts:
            raise ValueError(f"{index} puts {name!r} in {file!r}, which is no file in its folder")
        shards.setdefault(index.parent.joinpath(*relative.parts), []).append(name)
    if missing := [shard for shard in shards if not shard.is_file()]:
        count = f"{len(missing)} of its {len(shards)} shards"
        raise FileNotFoundError(f"{index} lacks {count}: there is no file {missing[0]}")
    return shards
