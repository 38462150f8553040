"""The libraries that can be timed. Each is imported only in the process that times it."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bench.libraries.base import Library

__all__ = ["CPU_PEERS", "GPU_PEERS", "OURS", "SUITE_LIBRARIES", "open_library"]

_CLASSES = {
    "llgrad": ("llgrad", "Llgrad"),
    "llgrad-eager": ("llgrad", "LlgradEager"),
    "llgrad-numpy": ("llgrad", "LlgradNumPy"),
    "numpy": ("numpy", "NumPy"),
    "scipy": ("scipy", "SciPy"),
    "torch": ("torch", "Torch"),
    "torch.compile": ("torch", "TorchCompile"),
    "onnxruntime": ("onnxruntime", "OnnxRuntime"),
    "jax": ("jax", "Jax"),
    "numba": ("numba", "Numba"),
    "numexpr": ("numexpr", "NumExpr"),
    "tinygrad": ("tinygrad", "Tinygrad"),
}
OURS = ("llgrad", "llgrad-eager", "llgrad-numpy")
CPU_PEERS = tuple(name for name in _CLASSES if name not in OURS)
GPU_PEERS = ("torch", "torch.compile")
# What a suite times unless it is told otherwise, where that isn't everything.
SUITE_LIBRARIES = {
    "kernels": tuple(name for name in _CLASSES if name not in ("scipy", "onnxruntime")),
    "library": ("llgrad-numpy", "numpy", "scipy", "torch", "jax"),
    "field": ("llgrad-numpy", "numpy"),
    "contractions": ("llgrad", "numpy", "torch", "torch.compile", "jax"),
    "bfloat16": ("llgrad", "torch"),
    "models": ("llgrad", "torch", "torch.compile", "onnxruntime"),
    "networks": ("llgrad", "torch", "torch.compile"),
    "torch": ("llgrad", "torch", "torch.compile", "onnxruntime"),
    "programs": ("llgrad-numpy", "numpy"),
    "loops": ("llgrad-numpy", "numba"),
    "npbench": ("llgrad", "numpy"),
}


def open_library(name: str, device: str, suite: str = "") -> "Library":
    is_backend = (name, suite) == ("llgrad", "torch")
    module, cls = ("backend", "LlgradBackend") if is_backend else _CLASSES[name]
    library: Library = getattr(import_module(f"{__name__}.{module}"), cls)(device)
    return library
