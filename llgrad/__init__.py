"""llgrad compiles array code to native kernels.

The examples in its docstrings assume these imports:

    import numpy as np
    import llgrad
    import llgrad.numpy as xp
    from llgrad import Tensor, nn
"""

from typing import TYPE_CHECKING

from llgrad import lazy

__version__ = "0.1.0"

if TYPE_CHECKING:
    from llgrad import dtypes, nn
    from llgrad.engine import Device, clear_caches, stats
    from llgrad.frontend.jit import jit
    from llgrad.frontend.public import (
        grad,
        hessian,
        jacobian,
        jvp,
        value_and_grad,
        vjp,
        vmap,
    )
    from llgrad.frontend.transforms.checkpoint import checkpoint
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

_HOMES = {
    "dtypes": "dtypes",
    "engine": "Device clear_caches engine stats",
    "frontend.jit": "jit",
    "frontend.transforms.checkpoint": "checkpoint",
    "frontend.public": "grad hessian jacobian jvp value_and_grad vjp vmap",
    "ir": "ir",
    "ir.uop": "UOp",
    "nn": "nn",
    "numpy": "numpy",
    "tensor": "Function Tensor autocast no_grad",
    "workbench.explain": "explain",
    "workbench.export": "export",
    "workbench.profile": "profile",
}

if not TYPE_CHECKING:  # a type checker would accept any name at all
    __getattr__, __dir__ = lazy.exports(globals(), _HOMES)
