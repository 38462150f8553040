"""Rules for setting and deleting attributes.

A local object is changed at once. A change to an outside object goes into the heap's log.
"""

from functools import partial
from types import (
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from llgrad.engine.cell import Cell
from llgrad.frontend.interpreter.primitives import MISSING
from llgrad.frontend.stops import Break
from llgrad.frontend.tracer.attributes import (
    CELL_CONTENTS,
    attribute_name,
    bound,
    is_data_descriptor,
    lookup,
    table_of,
)
from llgrad.frontend.tracer.context import Context, natively, rule
from llgrad.frontend.tracer.kinds import (
    is_mutable,
)
from llgrad.frontend.tracer.library import ENGINE_OBJECTS, on_arrays
from llgrad.frontend.tracer.modes import settings
from llgrad.numpy.base import Array
from llgrad.tensor import Tensor
from llgrad.tensor.front import Front
from llgrad.tensor.modes import mode


def _is_part(t: Context, value: Any, name: Any) -> bool:
    """Whether an attribute is the real or the imaginary part of an array."""
    return name in ("real", "imag") and (t.type_of(value) is np.ndarray or type(value) is Array)


@rule(setattr, delattr)
def _change(t: Context, value: Any, name: Any, /, *new: Any) -> None:
    if value is mode or (value is Tensor and name == "training"):
        # Set it now, for the trace's operations. A replay sets only the final value.
        t.settings, t.uses_settings = t.settings or settings(), True
        natively(setattr if new else delattr, value, name, *map(t.heap.key, new))
    elif issubclass(type(value), Cell) and t.recorder.owns(value):
        setattr(value, name, *new)
    elif new and (t.is_proxy(value) if name == "shape" else _is_part(t, value, name)):
        on_arrays(t, setattr, (value, name, *new))
    elif (kind := t.type_of(value)) is not type(value) or issubclass(
        kind, (Array, *ENGINE_OBJECTS)
    ):
        raise Break(f"setting {kind.__name__}.{name}")
    else:
        method = lookup(t, kind, "__setattr__" if new else "__delattr__")
        t.call(bound(t, method, value, kind), (attribute_name(name), *new))
    t.touch()


_PLAIN_OBJECTS = (object, SimpleNamespace, ModuleType, BaseException, partial)


@rule(*[getattr(x, name) for x in _PLAIN_OBJECTS for name in ("__setattr__", "__delattr__")])
def _ordinary_change(t: Context, instance: Any, name: str, /, *new: Any) -> None:
    kind, heap = type(instance), t.heap
    member, is_outside = lookup(t, kind, name), heap.is_outside(instance)
    refusal = Break(f"setting {kind.__name__}.{name}")
    if issubclass(kind, Front) and is_outside and name in ("requires_grad", *Front.__slots__):
        raise refusal
    if type(member) is property:
        t.call(heap.attribute(member, "fset" if new else "fdel"), (instance, *new))
    elif type(member) in (MemberDescriptorType, GetSetDescriptorType):
        is_slot = member is CELL_CONTENTS or is_mutable(member.__objclass__)
        if name in ("__dict__", "__class__") or not (
            is_slot or (kind is FunctionType and not is_outside)
        ):
            raise refusal
        if not is_outside:
            natively(member.__set__ if new else member.__delete__, instance, *new)
        elif new:
            heap.write(instance, member.__set__, member, *new)
        elif heap.slot(instance, member) is MISSING:
            raise refusal
        else:
            heap.remove(instance, member.__delete__, member)
    elif is_data_descriptor(t, member):
        method = lookup(t, type(member), "__set__" if new else "__delete__")
        if method is MISSING:
            raise refusal
        t.call(method, (member, instance, *new))
    elif (table := table_of(t, instance)) is None or not (
        new or heap.item(table, name) is not MISSING
    ):
        raise refusal
    else:
        t.call(dict.__setitem__ if new else dict.__delitem__, (table, name, *new))
    t.touch()


@rule(type.__setattr__)
def _set_class_attribute(t: Context, kind: type, name: str, value: Any, /) -> None:
    is_special = name.startswith("__") or lookup(t, type(kind), name) is not MISSING
    if is_special or not is_mutable(kind) or str(kind.__module__).startswith("llgrad.tensor"):
        raise Break(f"setting {kind.__name__}.{name}")
    t.heap.members.clear()
    t.heap.write(kind, type.__setattr__, name, value, name)
    t.touch()
