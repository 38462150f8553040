"""The workloads in the spelling that llgrad and tinygrad share. `xp` is the Tensor class."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from bench.libraries.base import ADAM_RATE, SGD_RATE, Array, Formulas, Function


class TensorFormulas(Formulas, ABC):
    package: Any  # the module that has Device and nn

    @abstractmethod
    def training_step(self, model: Function, optimizer: Any) -> Function:
        """A function from a batch and its labels to the loss, which updates the weights."""

    def upload(self, array: np.ndarray) -> Array:
        return self.xp(array, device=self.device).realize()

    def download(self, array: Array) -> np.ndarray:
        return np.array(array.numpy())

    def synchronize(self) -> None:
        self.package.Device[self.device].synchronize()

    def softmax(self, x: Array) -> Array:
        return x.softmax(-1)

    def layernorm(self, x: Array, weight: Array, bias: Array) -> Array:
        return x.layernorm() * weight + bias

    def transpose(self, x: Array) -> Array:
        return x.T.contiguous()

    def dense(self, x: Array, weight: Array, bias: Array) -> Array:
        return (x @ weight.T + bias).gelu(approximate="tanh")

    def conv(self, x: Array, weight: Array) -> Array:
        return x.conv2d(weight, padding=1)

    def attention(self, q: Array, k: Array, v: Array) -> Array:
        return q.scaled_dot_product_attention(k, v, is_causal=True)

    def mlp_step(self, w1: Array, b1: Array, w2: Array, b2: Array) -> Function:
        def model(x: Array) -> Array:
            return (x @ w1.T + b1).relu() @ w2.T + b2

        return self.training_step(model, self.package.nn.optim.SGD([w1, b1, w2, b2], lr=SGD_RATE))

    def cnn_step(self, conv1: Array, conv2: Array, w: Array, b: Array) -> Function:
        nn = self.package.nn
        norms = [nn.BatchNorm(conv.shape[0]) for conv in (conv1, conv2)]

        def model(x: Array) -> Array:
            for conv, norm in zip((conv1, conv2), norms):
                x = norm(x.conv2d(conv, padding=1)).relu().max_pool2d((2, 2))
            return x.flatten(1) @ w.T + b

        weights = [conv1, conv2, w, b, *(x for norm in norms for x in (norm.weight, norm.bias))]
        return self.training_step(model, nn.optim.Adam(weights, lr=ADAM_RATE))
