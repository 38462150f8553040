"""Finding the tensors of a model, and saving and loading them as safetensors files."""

from collections import deque
from collections.abc import Iterable, Mapping, MutableMapping
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from llgrad.engine.locks import graph_lock
from llgrad.engine.shared import SharedCell
from llgrad.engine.signals import Uninterrupted
from llgrad.frontend.transformed import Forwarding
from llgrad.ir.dtype import INT64
from llgrad.nn.checkpoints import as_tensor, is_number, safe_load, safe_save
from llgrad.nn.lr_scheduler import LRScheduler
from llgrad.nn.optimizer import Optimizer
from llgrad.tensor import Tensor, no_grad
from llgrad.tensor.base import device_of
from llgrad.tensor.dlpack import is_torchs
from llgrad.tensor.generator import state_cell
from llgrad.tensor.promotion import rank

__all__ = [
    "get_parameters",
    "get_state_dict",
    "load_state_dict",
    "random_state",
    "safe_load",
    "safe_save",
]

_NAMES_SHOWN = 8  # in an error about keys


def get_state_dict(obj: object, prefix: str = "") -> dict[str, Tensor]:
    """The tensors in an object's attributes, lists and dicts, each under its dotted path.

    They are the object's own tensors, not copies. If the object is a dict, each number directly in
    it is listed too, as a new tensor.

    >>> list(nn.state.get_state_dict({"model": nn.Linear(4, 2), "step": 100}))
    ['model.weight', 'model.bias', 'step']
    """
    numbers = [(prefix + name, as_tensor(name, obj[key])) for name, key in _numbers(obj).items()]  # type: ignore[index]
    return _named([*_walk(obj, prefix), *numbers])


def _numbers(obj: object) -> dict[str, object]:
    """The key of each number that stands directly in a dict, by its name."""
    items = obj.items() if isinstance(obj, MutableMapping) else ()
    return {f"{key}": key for key, value in items if is_number(value)}


def _named(tensors: list[tuple[str, Tensor]]) -> dict[str, Tensor]:
    state: dict[str, Tensor] = {}
    for name, tensor in tensors:
        if state.setdefault(name, tensor) is not tensor:
            raise ValueError(f"two different tensors have the name {name!r}")
    return state


def get_parameters(obj: object) -> list[Tensor]:
    """The tensors of `get_state_dict(obj)`. One that has several names is listed once.

    >>> [x.shape for x in nn.state.get_parameters(nn.Linear(4, 2))]
    [(2, 4), (2,)]
    """
    return list({id(tensor): tensor for _, tensor in _walk(obj, "")}.values())


def _walk(root: object, prefix: str) -> list[tuple[str, Tensor]]:
    found: list[tuple[str, Tensor]] = []
    closed: dict[int, object] = {}  # by id, the objects being walked and those that hold no tensor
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
        elif not _is_setting(obj) and id(obj) not in closed:
            closed[id(obj)] = obj
            stack.append((len(found), obj))
            stack += reversed([(f"{mark}{name}.", child) for name, child in _children(obj)])
    return found


def _is_setting(obj: object) -> bool:
    """Whether a value is a plain setting, such as a layer's sizes.

    These aren't tracked by id, which a trace can't do.
    """
    items = obj if type(obj) is tuple else (obj,)
    return all(item is None or isinstance(item, str | int | float) for item in items)


def _children(obj: Any) -> Iterable[tuple[object, object]]:
    if isinstance(obj, Optimizer | LRScheduler):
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
    """The seed and the counter of a device's random numbers, to save and load like a weight.

    >>> state = nn.state.get_state_dict({"model": nn.Linear(4, 2), "rng": nn.state.random_state()})
    """
    return Tensor._of(state_cell(device_of(device)))


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]  # the model's, which kept their values
    unexpected_keys: list[str]  # the state dict's, which weren't used


def load_state_dict(
    model: Any, state_dict: Mapping[str, Any], strict: bool = True
) -> IncompatibleKeys:
    """Copy values into a model's tensors, which keep their dtypes and devices.

    If the model is a dict, the numbers directly in it are replaced too. Gives the missing and the
    unexpected keys. With `strict`, either raises KeyError, except for a missing number. After an
    error, the model is unchanged.

    >>> model = nn.Linear(2, 1, bias=False)
    >>> keys = nn.state.load_state_dict(model, {"weight": Tensor([[3.0, 4.0]])})
    >>> model.weight.tolist()
    [[3.0, 4.0]]
    """
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"expected a dict such as safe_load gives, not {type(state_dict).__name__}")
    targets, keys = _named(_walk(model, "")), _numbers(model)
    # A tied weight needs only one of its names.
    given = {id(targets[name]): name for name in targets if name in state_dict}
    missing = [name for name, tensor in targets.items() if id(tensor) not in given]
    unused = [name for name in state_dict if name not in targets and name not in keys]
    if strict and (missing or unused):
        faults = [f"is missing {_listed(missing)}"] if missing else []
        faults += [f"has unused keys {_listed(unused)}"] if unused else []
        raise KeyError(f"the state dict {' and '.join(faults)}; strict=False loads the rest")
    numbers = {
        key: _number(name, state_dict[name], model[key])
        for name, key in keys.items()
        if name in state_dict
    }
    with no_grad():
        values = {name: _fitted(name, state_dict[name], targets[name]) for name in given.values()}
        if values:
            Tensor.realize(*values.values())
        with graph_lock, Uninterrupted():
            for name, value in values.items():
                targets[name].assign(value)
            for key, number in numbers.items():
                model[key] = number
    return IncompatibleKeys(missing + [name for name in keys if name not in state_dict], unused)


def _number(name: str, value: Any, current: object) -> object:
    """A saved number as Python's or NumPy's.

    It keeps its saved type, since a float often starts out as the int 0.
    """
    value = Tensor(value) if is_torchs(value) else value
    if not (is_number(value) or isinstance(value, Tensor | np.ndarray)):
        raise TypeError(f"{name!r} is a {type(value).__name__}, not a number")
    array = value.numpy() if isinstance(value, Tensor) else np.asarray(value)
    if array.size != 1:
        raise ValueError(f"{name!r} has shape {array.shape}, but the model's is one number")
    return array.flat[0] if isinstance(current, np.generic) else array.item()


def _listed(names: list[str]) -> str:
    rest = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + rest


def _fitted(name: str, value: object, target: Tensor) -> Tensor:
    if is_torchs(value):
        value = Tensor(value, device=target.device)
    elif isinstance(value, np.ndarray) or is_number(value):
        value = Tensor(np.asarray(value), device=target.device)
    if not isinstance(value, Tensor):
        raise TypeError(f"{name!r} is a {type(value).__name__}, not a Tensor")
    if isinstance(target._cell, SharedCell) and not target._cell.writable:
        raise ValueError(f"the model's {name!r} shares a read-only array")
    if value.shape != target.shape:
        raise ValueError(f"{name!r} has shape {value.shape}, but the model's has {target.shape}")
    if rank(value.dtype) > max(rank(target.dtype), rank(INT64)):
        raise TypeError(f"{name!r} has dtype {value.dtype}, but the model's has {target.dtype}")
    return value.to(target.device).cast(target.dtype).clone()
