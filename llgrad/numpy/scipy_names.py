"""Recognizes SciPy's functions by their public names, since llgrad never imports SciPy."""

import sys
from functools import cache
from types import FunctionType
from typing import Any

import numpy as np

from llgrad.lazy import load

_PACKAGES = ("scipy.fft", "scipy.linalg", "scipy.ndimage", "scipy.special")
_declared: set[str] = set()
_CACHED = type(cache(len))


def declare(*names: str) -> None:
    """Register functions of SciPy that depend only on their arguments, as "scipy.linalg.solve".

    The last part must be the function's `__name__`, and not an alias.
    """
    assert all(name.rpartition(".")[0] in _PACKAGES for name in names)
    _declared.update(names)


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
    name = getattr(function, "__name__", "")
    for package in _PACKAGES:
        if package in sys.modules and vars(sys.modules[package]).get(name) is function:
            load("llgrad.numpy.extras")  # which declares the names
            if (full := f"{package}.{name}") in _declared:
                return full
    return None
