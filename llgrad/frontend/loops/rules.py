"""Finds a function's rules for a routine, and imports the modules that register them."""

import sys
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

# ruff: noqa: F401
from llgrad.frontend.loops.containers import (
    list_arrays,
    list_methods,
    lists,
    sequences,
    tables,
    texts,
)
from llgrad.frontend.loops.core import complexes
from llgrad.frontend.loops.core.context import LOOP_RULES
from llgrad.frontend.loops.draws import python_random
from llgrad.frontend.loops.numpy import arrays, calls, indexing
from llgrad.lazy import load

_TRANSFORMS = "llgrad.frontend.transforms."


def rules_for(function: Any) -> Sequence[Callable[..., Any]]:
    """A function's rules. Those for draws and transforms are loaded when a trace may need them."""
    if "numpy.random" in sys.modules:
        load("llgrad.frontend.loops.draws.distributions")
    if type(function) is FunctionType and str(function.__module__).startswith(_TRANSFORMS):
        load("llgrad.frontend.loops.transforms.batches")
        load("llgrad.frontend.loops.transforms.derivatives")
    return LOOP_RULES.get(id(function), ())
