"""Finding the tensors of a model, and saving and loading them as safetensors files."""

import os
from collections import deque
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from llgrad.engine.signals import Uninterrupted
from llgrad.ir.dtype import bfloat16, is_float
from llgrad.nn.files import replacing
from llgrad.nn.optim import Optimizer
from llgrad.tensor import Tensor, no_grad
from llgrad.tensor.base import device_of
from llgrad.tensor.generator import state_cell
from llgrad.trace.transformed import Forwarding

__all__ = [
    "get_parameters",
    "get_state_dict",
    "load_state_dict",
    "random_state",
    "safe_load",
    "safe_save",
]

# The version covers the keys and the meaning of optimizer state and random state.
_VERSION_KEY, _VERSION = "llgrad.format", "1"
_STORED_DTYPES = frozenset("BOOL I8 I16 I32 I64 U8 U16 U32 U64 F16 BF16 F32 F64".split())  # noqa: SIM905
_NAMES_SHOWN = 8  # in an error about keys

# What files that are mistaken for safetensors start with.
_LOOKALIKES = {
    b"version https://git-lfs": "a Git LFS pointer: run `git lfs pull`",
    b"PK\x03\x04": "a zip archive, such as torch.save and numpy.savez write",
    b"\x1f\x8b\x08": "compressed with gzip: unpack it first",
    b"\x80\x02\x8a": "a pickle, such as torch.save writes",
    b"<!doctype": "a web page",
    b"<html": "a web page",
}


def get_state_dict(obj: object, prefix: str = "") -> dict[str, Tensor]:
    """The tensors in an object's attributes, lists and dicts, each under its dotted path.

    They are the object's own tensors, not copies.
    """
    state: dict[str, Tensor] = {}
    for name, tensor in _walk(obj, prefix):
        if state.setdefault(name, tensor) is not tensor:
            raise ValueError(f"two different tensors have the name {name!r}")
    return state


def get_parameters(obj: object) -> list[Tensor]:
    """The tensors of `get_state_dict(obj)`. One that has several names is listed once."""
    return list({id(tensor): tensor for _, tensor in _walk(obj, "")}.values())


def _walk(root: object, prefix: str) -> list[tuple[str, Tensor]]:
    found: list[tuple[str, Tensor]] = []
    closed: dict[int, object] = {}  # the objects that are being walked, and those with no tensor
    # An object to enter under its name, or one to leave, with the count of tensors before it.
    stack: list[tuple[str | int, object]] = [(prefix, root)]
    while stack:
        mark, obj = stack.pop()
        if isinstance(mark, int):
            if len(found) > mark:
                del closed[id(obj)]  # a shared layer is listed under each of its names
        elif isinstance(obj, Forwarding):  # a jitted model has the plain one's names
            stack.append((mark, obj.__wrapped__))
        elif isinstance(obj, Tensor):
            found.append((mark.removesuffix("."), obj))
        elif id(obj) not in closed and not isinstance(obj, str | int | float):
            closed[id(obj)] = obj
            stack.append((len(found), obj))
            stack += reversed([(f"{mark}{name}.", child) for name, child in _children(obj)])
    return found


def _children(obj: Any) -> Iterable[tuple[object, object]]:
    if isinstance(obj, Optimizer):
        return obj._saved().items()
    if isinstance(obj, Mapping):
        return obj.items()
    if isinstance(obj, list | tuple | deque):
        return zip(getattr(obj, "_fields", range(len(obj))), obj, strict=True)
    # A wrapped function, such as a jitted one, holds tensors that aren't the model's.
    if isinstance(obj, type | ModuleType) or "__wrapped__" in getattr(obj, "__dict__", ()):
        return ()
    declared = [vars(cls).get("__slots__", ()) for cls in reversed(type(obj).__mro__)]
    slots = [name for names in declared for name in ([names] if isinstance(names, str) else names)]
    filled = [(name, getattr(obj, name, None)) for name in slots if not name.startswith("__")]
    return [*filled, *getattr(obj, "__dict__", {}).items()]


def random_state(device: str | None = None) -> Tensor:
    """The seed and the counter of a device's random numbers, to save and load like a weight."""
    return Tensor._of(state_cell(device_of(device)))


def load_state_dict(model: object, state_dict: Mapping[str, Tensor], strict: bool = True) -> None:
    """Copy values into a model's tensors, which keep their dtypes and devices.

    With `strict`, each of the model's tensors needs a value. Other keys are ignored. After an
    error, the model is unchanged.
    """
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"expected a dict such as safe_load gives, not {type(state_dict).__name__}")
    targets = get_state_dict(model)
    # A tied weight needs only one of its names.
    given = {id(targets[name]): name for name in targets if name in state_dict}
    missing = [name for name, tensor in targets.items() if id(tensor) not in given]
    if strict and missing:
        unused = [name for name in state_dict if name not in targets]
        hint = f"; it has unused keys {_listed(unused)}" if unused else ""
        raise KeyError(f"the state dict is missing {_listed(missing)}{hint}")
    with no_grad():
        values = {name: _fitted(name, state_dict[name], targets[name]) for name in given.values()}
        if values:
            Tensor.realize(*values.values())
        with Uninterrupted():
            for name, value in values.items():
                targets[name].assign(value)


def _listed(names: list[str]) -> str:
    rest = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + rest


def _fitted(name: str, value: object, target: Tensor) -> Tensor:
    if isinstance(value, np.ndarray):
        value = Tensor(value, device=target.device)
    if not isinstance(value, Tensor):
        raise TypeError(f"{name!r} is a {type(value).__name__}, not a Tensor")
    if value.shape != target.shape:
        raise ValueError(f"{name!r} has shape {value.shape}, but the model's has {target.shape}")
    if is_float(value.dtype) and not is_float(target.dtype):
        raise TypeError(f"{name!r} has dtype {value.dtype}, but the model's has {target.dtype}")
    return value.to(target.device).cast(target.dtype).clone()


def safe_save(
    tensors: Mapping[str, Tensor],
    fn: str | os.PathLike[str],
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write tensors to the safetensors file `fn`. If that fails, an earlier file stays whole."""
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    if not isinstance(tensors, Mapping):
        kind = type(tensors).__name__
        raise TypeError(f"expected a dict such as get_state_dict gives, not {kind}")
    for name, tensor in tensors.items():
        if not isinstance(name, str) or not isinstance(tensor, Tensor):
            raise TypeError(f"expected a name and a Tensor, not {name!r}: {type(tensor).__name__}")
    if "__metadata__" in tensors:
        raise ValueError("safetensors reserves the name '__metadata__'")
    header = {**(metadata or {}), _VERSION_KEY: _VERSION}
    for key, text in header.items():
        if not isinstance(key, str) or not isinstance(text, str):
            raise TypeError(f"metadata maps strings to strings, not {key!r} to {text!r}")
    arrays = {name: np.asarray(tensor.numpy(), order="C") for name, tensor in tensors.items()}
    with replacing(Path(fn).expanduser()) as temporary:
        try:
            save_file(arrays, temporary, header)
        except SafetensorError as error:
            raise OSError(f"can't write {fn}: {error}") from None


def safe_load(fn: str | os.PathLike[str], device: str | None = None) -> dict[str, Tensor]:
    """Read every tensor of the safetensors file `fn`."""
    from safetensors import SafetensorError, safe_open

    path = Path(fn).expanduser()
    with open(path, "rb") as raw:
        start = raw.read(32)
    try:
        with safe_open(path, framework="numpy") as file:
            version = (file.metadata() or {}).get(_VERSION_KEY, _VERSION)
            if version != _VERSION:
                raise ValueError(f"{path} has format {version!r}: it needs a newer llgrad")
            names = list(file.keys())
            for name in names:
                stored = file.get_slice(name).get_dtype()
                if stored not in _STORED_DTYPES:
                    raise TypeError(f"{name!r} in {path} has the unsupported dtype {stored}")
                if stored == "BF16":
                    bfloat16()  # teaches NumPy the name
            return {name: Tensor(file.get_tensor(name), device=device) for name in names}
    except SafetensorError as error:
        for magic, kind in _LOOKALIKES.items():
            if start.lstrip().lower().startswith(magic.lower()):
                raise ValueError(f"{path} is not a safetensors file, but {kind}") from None
        raise ValueError(f"{path} is truncated, or not a safetensors file: {error}") from None
