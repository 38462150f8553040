"""tinygrad under `TinyJit`, on its CPU device."""

from importlib.metadata import version
from typing import Any

import tinygrad

from bench.libraries.base import Array, Function
from bench.libraries.tensor import TensorFormulas


class Tinygrad(TensorFormulas):
    package = tinygrad
    xp = tinygrad.Tensor
    version = version("tinygrad")

    def compile(self, function: Function) -> Function:
        return tinygrad.TinyJit(lambda *arguments: function(*arguments).realize())

    def training_step(self, model: Function, optimizer: Any) -> Function:
        def step(x: Array, labels: Array) -> Array:
            with tinygrad.Context(TRAINING=1):
                optimizer.zero_grad()
                loss = model(x).sparse_categorical_crossentropy(labels)
                loss.backward()
                return loss.realize(*optimizer.schedule_step())

        return self.compile(step)
