"""llgrad, under `jit` and without it."""

from typing import Any

import llgrad
from bench.libraries.base import Array, Function
from bench.libraries.tensor import TensorFormulas


class LlgradEager(TensorFormulas):
    package = llgrad
    xp = llgrad.Tensor

    def compile(self, function: Function) -> Function:
        return lambda *arguments: function(*arguments).realize()

    def reset(self) -> None:
        llgrad.clear_caches()

    def kernels_compiled(self) -> int:
        return llgrad.stats().kernels_compiled

    def training_step(self, model: Function, optimizer: Any) -> Function:
        def step(x: Array, labels: Array) -> Array:
            with llgrad.Tensor.train():
                optimizer.zero_grad()
                loss = model(x).sparse_categorical_crossentropy(labels)
                loss.backward()
                optimizer.step()
            return loss

        return self.compile(step)


class Llgrad(LlgradEager):
    def compile(self, function: Function) -> Function:
        return llgrad.jit(function)
