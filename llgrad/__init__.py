"""llgrad compiles array code to native kernels."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from llgrad import dtypes, nn
    from llgrad.engine import Device, clear_caches, stats
    from llgrad.frontend.jit import jit
    from llgrad.frontend.transforms.checkpoint import checkpoint
    from llgrad.frontend.transforms.derivatives import (
        grad,
        hessian,
        jacobian,
        jvp,
        value_and_grad,
        vjp,
    )
    from llgrad.frontend.transforms.mapping import vmap
    from llgrad.ir.uop import UOp
    from llgrad.tensor import Function, Tensor, autocast, no_grad
    from llgrad.workbench.explain import explain
    from llgrad.workbench.export import export
    from llgrad.workbench.profile import profile

__all__ = [
    "Device",
    "Function",
    "Tensor",
    "UOp",
    "autocast",
    "checkpoint",
    "clear_caches",
    "dtypes",
    "explain",
    "export",
    "grad",
    "hessian",
    "jacobian",
    "jit",
    "jvp",
    "nn",
    "no_grad",
    "profile",
    "stats",
    "value_and_grad",
    "vjp",
    "vmap",
]

# Each name is imported on first use, so that a program loads only the layers that it needs.
_SUBMODULES = ("dtypes", "nn")
_HOMES = {
    "Device": "llgrad.engine",
    "Function": "llgrad.tensor",
    "Tensor": "llgrad.tensor",
    "UOp": "llgrad.ir.uop",
    "autocast": "llgrad.tensor",
    "checkpoint": "llgrad.frontend.transforms.checkpoint",
    "clear_caches": "llgrad.engine",
    "explain": "llgrad.workbench.explain",
    "export": "llgrad.workbench.export",
    "jit": "llgrad.frontend.jit",
    "no_grad": "llgrad.tensor",
    "profile": "llgrad.workbench.profile",
    "stats": "llgrad.engine",
    "vmap": "llgrad.frontend.transforms.mapping",
    **dict.fromkeys(
        ("grad", "hessian", "jacobian", "jvp", "value_and_grad", "vjp"),
        "llgrad.frontend.transforms.derivatives",
    ),
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def _load(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"llgrad.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'llgrad' has no attribute {name!r}")
    return globals().setdefault(name, getattr(importlib.import_module(_HOMES[name]), name))


if not TYPE_CHECKING:  # a type checker would accept any name at all
    __getattr__ = _load
