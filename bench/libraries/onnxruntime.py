"""ONNX Runtime, on models that PyTorch exports."""

import os

import numpy as np
import onnxruntime
import torch

from bench.libraries.base import Function, Library, Unsupported
from bench.models import seeded
from bench.models import torch as models

EXPORTED = ("minilm", "resnet50")  # of the models from `transformers`


class _Module(torch.nn.Module):
    def __init__(self, forward: Function, weights: torch.nn.Module | None = None) -> None:
        super().__init__()
        self.function, self.weights = forward, weights

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.function(x)


def _session(module: _Module, x: np.ndarray) -> onnxruntime.InferenceSession:
    program = torch.onnx.export(module.eval(), (torch.from_numpy(x),), verbose=False)
    options = onnxruntime.SessionOptions()
    if hasattr(os, "sched_getaffinity"):  # by default, it takes every core of the machine
        cores = len(os.sched_getaffinity(0))
        options.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS", cores))
    return onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)


def _exported(module: _Module) -> Function:
    """A function whose first call exports the model, for that input's shape."""
    session = None

    def run(x: np.ndarray) -> np.ndarray:
        nonlocal session
        session = session or _session(module, x)
        return session.run(None, {session.get_inputs()[0].name: x})[0]

    return run


class OnnxRuntime(Library):
    version = onnxruntime.__version__

    def resnet18(self) -> Function:
        return _exported(_Module(models.ResNet18(models.load(seeded.resnet18()))))

    def transformers(self, name: str) -> Function:
        if name not in EXPORTED:
            raise Unsupported
        from bench.models.transformers import load  # only one suite needs the package

        model, forward = load(name, torch.float32, "cpu")
        return _exported(_Module(forward, model))
