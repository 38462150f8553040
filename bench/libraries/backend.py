"""PyTorch's models, compiled by llgrad's backend."""

import torch

import llgrad
from bench.libraries.base import Function
from bench.libraries.torch import Torch
from llgrad.torch import backend


class LlgradBackend(Torch):
    version = ""

    def compile(self, function: Function) -> Function:
        return torch.compile(function, backend=backend, dynamic=False)

    def reset(self) -> None:
        torch.compiler.reset()
        llgrad.clear_caches()

    def kernels_compiled(self) -> int:
        return llgrad.stats().kernels_compiled
