"""llgrad: on Tensors, under `jit` and without it, and on plain NumPy code."""

from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import llgrad
from bench.cases import Shape
from bench.libraries.base import GPT_RATE, Array, Function, decoding
from bench.libraries.numpy import NumPy
from bench.libraries.tensor import TensorFormulas
from bench.models import llgrad as models
from bench.models import seeded
from examples import gpt2, resnet, yolov3


class LlgradEager(TensorFormulas):
    package = llgrad
    xp = llgrad.Tensor

    def compile(self, function: Function) -> Function:
        return lambda *arguments: function(*arguments).realize()

    def reset(self) -> None:
        llgrad.clear_caches()

    def kernels_compiled(self) -> int:
        return llgrad.stats().kernels_compiled

    def peak_bytes(self) -> int:
        pool = llgrad.Device[self.device].pool  # it frees nothing below half of a GPU's memory
        return super().peak_bytes() if self.device == "CPU" else pool.in_use + pool.kept

    def decoding(self, q: Array, k: Array, v: Array) -> Array:
        return q.scaled_dot_product_attention(k, v, enable_gqa=True)

    def sort(self, x: Array) -> Array:
        return x.sort()[0]

    def top_50(self, x: Array) -> Array:
        return x.topk(50)[0]

    def conv_forward(self, x: Array, weight: Array, **settings: int) -> Array:
        return x.conv2d(weight, **settings)

    def conv_input_grad(self, slope: Array, weight: Array, shape: Shape, **settings: int) -> Array:
        x = self.xp.zeros(shape, dtype=slope.dtype, device=self.device, requires_grad=True)
        return x.conv2d(weight, **settings).gradient(x, gradient=slope)[0]

    def conv_weight_grad(self, slope: Array, x: Array, shape: Shape, **settings: int) -> Array:
        weight = self.xp.zeros(shape, dtype=slope.dtype, device=self.device, requires_grad=True)
        return x.conv2d(weight, **settings).gradient(weight, gradient=slope)[0]

    def attention_grad(self, q: Array, k: Array, v: Array, slope: Array, **settings: bool) -> Array:
        q, k, v = (x.clone().requires_grad_() for x in (q, k, v))
        result = q.scaled_dot_product_attention(k, v, **settings)
        by_q, by_k, by_v = result.gradient(q, k, v, gradient=slope)
        return by_q + by_k + by_v

    def recurrent(self, *operands: Array, kind: str, trains: bool) -> Array:
        x, *weights = leaves = [x.clone().requires_grad_(trains) for x in operands]
        layer = getattr(llgrad.nn, kind)(x.shape[2], weights[1].shape[1])
        layer.weight_ih_l0, layer.weight_hh_l0, layer.bias_ih_l0, layer.bias_hh_l0 = weights
        output = layer(x)[0]
        if not trains:
            return output.contiguous()
        return self.xp.cat([x.flatten() for x in output.square().sum().gradient(*leaves)])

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

    def state(self, weights: seeded.Weights) -> dict[str, Array]:
        return {name: self.upload(array) for name, array in weights}

    def resnet18(self) -> Function:
        return resnet.from_weights(self.state(seeded.resnet18()))

    def yolov3(self) -> Function:
        with TemporaryDirectory() as folder:
            return yolov3.Darknet(*seeded.write_darknet(seeded.yolov3(), Path(folder)), self.device)

    def gpt2_prompt(self) -> Function:
        model = gpt2.GPT2(seeded.GPT2, self.state(seeded.gpt2()))
        return lambda tokens: model(tokens, 0)

    def gpt2_step(self, in_halves: bool) -> Function:
        state = self.state(seeded.gpt2())
        model = models.TrainedGPT2(seeded.GPT2, state, "bfloat16" if in_halves else "float32")
        return self.training_step(model, llgrad.nn.optim.AdamW(list(state.values()), lr=GPT_RATE))

    def gpt2_decode(self) -> Function:
        model = gpt2.GPT2(seeded.GPT2, self.state(seeded.gpt2()))
        for cache, array in zip(chain(*model.cache), seeded.gpt2_cache()):
            cache.assign(self.upload(array)).realize()
        return decoding(model)


class LlgradNumPy(NumPy):
    """NumPy's own forms under `jit`, with ndarrays in and out."""

    version = ""
    reset, kernels_compiled = LlgradEager.reset, LlgradEager.kernels_compiled

    def compile(self, function: Function) -> Function:
        return llgrad.jit(function, device=self.device)
