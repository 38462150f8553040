"""Recognizes SciPy's functions by their public names, since llgrad never imports SciPy."""

import sys
from functools import cache
from types import FunctionType
from typing import Any

import numpy as np

from llgrad.lazy import load

_MODULES: dict[str, list[str]] = {}  # for each function's name, the modules that have one
_CACHED = type(cache(len))


def declare(*names: str) -> None:
    """Register SciPy's functions that depend only on their arguments, by names such as
    "scipy.linalg.solve".

    The last part must be the function's `__name__`, and not an alias.
    """
    for name in names:
        module, _, last = name.rpartition(".")
        _MODULES.setdefault(last, []).append(module)


def scipy_name(function: Any) -> str | None:
    """The declared name of an object, or None. A patch that replaces SciPy's function has none."""
    kind = type(function)
    if kind is FunctionType:
        if not str(function.__globals__.get("__name__")).startswith("scipy."):
            return None
    elif kind is _CACHED:
        if not str(getattr(function, "__module__", None)).startswith("scipy."):
            return None
    elif kind is not np.ufunc and (kind.__name__, kind.__module__) != ("_Function", "uarray"):
        return None
    if "scipy" not in sys.modules:
        return None
    load("llgrad.numpy.extras")  # which declares the names
    name = getattr(function, "__name__", "")
    for module in _MODULES.get(name, ()):
        if module in sys.modules and vars(sys.modules[module]).get(name) is function:
            return f"{module}.{name}"
    return None
