"""Classifies values by how a guard checks them, and functions by whose code they are."""

import os
import site
import sys
import sysconfig
from collections import OrderedDict, defaultdict
from enum import Enum, auto
from functools import cache
from types import (
    BuiltinFunctionType,
    ClassMethodDescriptorType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
    UnionType,
    WrapperDescriptorType,
)
from typing import Any

import numpy as np

from llgrad.engine.device import Device
from llgrad.numpy.scipy_names import scipy_name
from llgrad.tensor import Tensor

SIMPLE = {bool, int, float, complex, str, bytes, range, CodeType}
SIMPLE |= {type(None), type(...), type(NotImplemented)}
BUILTIN_METHODS = (MethodDescriptorType, WrapperDescriptorType, ClassMethodDescriptorType)
DISPATCHER, CACHED = type(np.sum), type(cache(len))
# The builtin bases of the objects that a trace can create, and that a replay can create again.
CREATABLE = (object, dict, OrderedDict, defaultdict, list, SimpleNamespace)

_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9
_RECORDS = (type(sys.float_info), type(sys.version_info))
_FIXED: tuple[type, ...] = (
    type,
    ModuleType,
    np.ufunc,
    DISPATCHER,
    np.finfo,
    np.iinfo,
    Device,
    UnionType,
)
_FIXED += (*BUILTIN_METHODS, GetSetDescriptorType, MemberDescriptorType)
_COMMON = {list, tuple, dict, MethodType, Tensor}  # never fixed: a quick test for the usual cases
_STANDARD = os.path.dirname(os.__file__), os.path.join(sys.base_exec_prefix, "DLLs")  # on Windows
# These parts of the standard library are worth entering. Entering any other would be right too.
_ENTERED = """abc argparse collections contextlib copy dataclasses enum fractions functools numbers
    operator types typing _collections_abc"""
_LIBRARIES = ("llgrad.nn", "llgrad.frontend", "llgrad.tensor.modes", "llgrad.transforms.mode")
_GRAPH_BUILDERS = ("llgrad.tensor", "llgrad.ops", "llgrad.ir", "llgrad.engine.device")


def is_atom(value: Any) -> bool:
    """Whether a value is immutable all the way down, so that an equal one can stand for it."""
    kind = type(value)
    if kind in SIMPLE or kind in _RECORDS or issubclass(kind, np.dtype):
        return True
    if kind is tuple or kind is frozenset:
        return all(map(is_atom, value))
    if kind is slice:
        return is_atom((value.start, value.stop, value.step))
    return issubclass(kind, np.generic) and not issubclass(kind, np.void)


def is_fixed(value: Any) -> bool:
    """Whether an object is guarded by its identity."""
    kind = type(value)
    if kind is FunctionType:
        source = origin(value.__globals__.get("__name__"))
        return source in (Origin.NUMPY, Origin.GRAPH) or scipy_name(value) is not None
    if kind is BuiltinFunctionType:
        return value.__self__ is None or isinstance(value.__self__, ModuleType | type)
    if kind in _COMMON:
        return False
    return kind is object or issubclass(kind, _FIXED) or is_cythons(kind) or bool(scipy_name(value))


def is_cythons(kind: type) -> bool:
    return kind.__name__ in ("cython_function_or_method", "fused_cython_function")


def is_mutable(kind: type) -> bool:
    """Whether a class's attributes can be set, as those of one written in Python can."""
    return kind.__flags__ & (_IMMUTABLE_TYPE | _HEAP_TYPE) == _HEAP_TYPE


class Origin(Enum):
    """Whose code a module is, which decides whether the tracer enters it."""

    USER = auto()  # entered
    LIBRARY = auto()  # entered, but a report names none of its lines
    INSTALLED = auto()  # entered if it is the jitted function's own package, or uses llgrad
    GRAPH = auto()  # llgrad's operations, which are called as they are
    NUMPY = auto()
    OPAQUE = auto()


@cache
def origin(module: Any) -> Origin:
    name = str(module)
    package = name.partition(".")[0]
    file = vars(sys.modules[package]).get("__file__") if package in sys.modules else None
    if package == "numpy":
        return Origin.NUMPY
    if package == "llgrad":
        if name.startswith(_LIBRARIES):
            return Origin.LIBRARY
        if name.startswith((*_GRAPH_BUILDERS, "llgrad.numpy")):
            return Origin.GRAPH
        return Origin.USER if name.startswith(("llgrad.testing", "llgrad.cli")) else Origin.OPAQUE
    if isinstance(file, str) and file.startswith(_installed_folders()):
        return Origin.INSTALLED
    is_standard = not isinstance(file, str) or file.startswith(_STANDARD)  # not the user's wave.py
    if package in sys.stdlib_module_names and is_standard:
        return Origin.LIBRARY if package in _ENTERED.split() else Origin.OPAQUE
    return Origin.USER


@cache
def _installed_folders() -> tuple[str, ...]:
    folders = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("platlib")]
    # Windows also lists the whole prefix, which may hold the standard library or the user's code.
    return tuple([folder + os.sep for folder in folders if folder not in site.PREFIXES])


def package_of(scope: dict[str, Any]) -> str:
    return str(scope.get("__name__")).partition(".")[0]


def uses_llgrad(scope: dict[str, Any]) -> bool:
    modules = [x for x in [*scope.values()] if type(x) is ModuleType]
    owners = [x.__module__ for x in [*scope.values()] if type(x) in (type, FunctionType)]
    return any(str(x).startswith("llgrad") for x in [*owners, *[x.__name__ for x in modules]])


def name_of(function: Any) -> str:
    """A callable's name, found without running any of the user's code."""
    kind = type(function)
    has_name = kind in (FunctionType, BuiltinFunctionType, *BUILTIN_METHODS, np.ufunc, DISPATCHER)
    if has_name or issubclass(kind, type) or is_cythons(kind) or kind is CACHED:
        return str(getattr(function, "__qualname__", function.__name__))
    return f"a {kind.__name__}"
