"""PyTorch, eager and compiled, in true float32. Beside OpenCL it runs on CUDA."""

import os
from importlib import import_module

import numpy as np
import torch
import torch.nn.functional as F
from ml_dtypes import bfloat16

from bench.cases import Shape
from bench.libraries.base import (
    ADAM_RATE,
    EPSILON,
    GPT_RATE,
    SGD_RATE,
    TUNING_RATE,
    Array,
    Formulas,
    Function,
    decoding,
)
from bench.models import seeded
from bench.models import torch as models


class Torch(Formulas):
    xp = torch
    version = str(torch.__version__)

    def __init__(self, device: str) -> None:
        super().__init__("cpu" if device == "CPU" else "cuda")
        if self.device == "cuda" and not torch.cuda.is_available():
            raise RuntimeError("PyTorch finds no CUDA device")
        torch.backends.cuda.matmul.allow_tf32 = False
        torch.backends.cudnn.allow_tf32 = False
        torch.backends.cudnn.benchmark = True

    def upload(self, array: np.ndarray) -> Array:
        if array.dtype == bfloat16:
            return self.upload(array.view(np.int16)).view(torch.bfloat16)
        return torch.tensor(array, device=self.device)

    def download(self, array: Array) -> np.ndarray:
        if array.dtype == torch.bfloat16:
            return self.download(array.view(torch.int16)).view(bfloat16)
        return np.asarray(array.cpu())

    def synchronize(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()

    def reset(self) -> None:
        if self.device == "cuda":
            torch.cuda.empty_cache()

    def peak_bytes(self) -> int:
        return super().peak_bytes() if self.device == "cpu" else torch.cuda.max_memory_reserved()

    def axpy(self, x: Array, y: Array) -> Array:
        return torch.add(y, x, alpha=2.5)

    def softmax(self, x: Array) -> Array:
        return x.softmax(-1)

    def layernorm(self, x: Array, weight: Array, bias: Array) -> Array:
        return F.layer_norm(x, weight.shape, weight, bias, EPSILON)

    def transpose(self, x: Array) -> Array:
        return x.T.contiguous()

    def nearest(self, queries: Array, points: Array) -> Array:
        return torch.cdist(queries, points).amin(1).square()

    def dense(self, x: Array, weight: Array, bias: Array) -> Array:
        return F.gelu(F.linear(x, weight, bias), approximate="tanh")

    def conv(self, x: Array, weight: Array) -> Array:
        return F.conv2d(x, weight, padding=1)

    def conv_forward(self, x: Array, weight: Array, **settings: int) -> Array:
        return F.conv2d(x, weight, **settings)

    def conv_input_grad(self, slope: Array, weight: Array, shape: Shape, **settings: int) -> Array:
        return torch.nn.grad.conv2d_input(shape, weight, slope, **settings)

    def conv_weight_grad(self, slope: Array, x: Array, shape: Shape, **settings: int) -> Array:
        return torch.nn.grad.conv2d_weight(x, shape, slope, **settings)

    def attention_grad(self, q: Array, k: Array, v: Array, slope: Array, **settings: bool) -> Array:
        leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        result = F.scaled_dot_product_attention(*leaves, **settings)
        by_q, by_k, by_v = torch.autograd.grad(result, leaves, slope)
        return by_q + by_k + by_v

    def recurrent(self, *operands: Array, kind: str, trains: bool) -> Array:
        x, *weights = leaves = [x.detach().requires_grad_(trains) for x in operands]
        first = x.new_zeros(1, x.shape[1], weights[1].shape[1])
        layer, state = (torch.lstm, (first, first)) if kind == "LSTM" else (torch.gru, first)
        # This is what torch.nn's layers call.
        output = layer(x, state, weights, True, 1, 0.0, trains, False, False)[0]
        if not trains:
            return output
        return torch.cat([x.flatten() for x in torch.autograd.grad(output.square().sum(), leaves)])

    def attention(self, q: Array, k: Array, v: Array) -> Array:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    def decoding(self, q: Array, k: Array, v: Array) -> Array:
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)

    def sort(self, x: Array) -> Array:
        return x.sort(stable=True).values

    def median(self, frames: Array) -> Array:
        return frames.median(0).values

    def top_50(self, x: Array) -> Array:
        return x.topk(50).values

    def mlp_step(self, w1: Array, b1: Array, w2: Array, b2: Array) -> Function:
        def model(x: Array) -> Array:
            return F.linear(F.linear(x, w1, b1).relu(), w2, b2)

        weights = [weight.requires_grad_() for weight in (w1, b1, w2, b2)]
        return self.training_step(model, torch.optim.SGD(weights, SGD_RATE))

    def cnn_step(self, conv1: Array, conv2: Array, w: Array, b: Array) -> Function:
        norms = [torch.nn.BatchNorm2d(len(conv)).to(w) for conv in (conv1, conv2)]

        def model(x: Array) -> Array:
            for conv, norm in zip((conv1, conv2), norms):
                x = F.max_pool2d(norm(F.conv2d(x, conv, padding=1)).relu(), 2)
            return F.linear(x.flatten(1), w, b)

        weights = [weight.requires_grad_() for weight in (conv1, conv2, w, b)]
        weights += [weight for norm in norms for weight in norm.parameters()]
        return self.training_step(model, torch.optim.Adam(weights, ADAM_RATE, fused=True))

    def training_step(self, model: Function, optimizer: torch.optim.Optimizer) -> Function:
        forward = self.compile(lambda x, labels: F.cross_entropy(model(x), labels))

        def step(x: Array, labels: Array) -> Array:
            optimizer.zero_grad()
            loss = forward(x, labels)
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step

    def state(self, weights: seeded.Weights) -> models.State:
        return models.load(weights, self.device, getattr(torch, self.precision))

    def inference(self, model: Function) -> Function:
        return torch.no_grad()(lambda *arguments: model(*arguments))

    def resnet18(self) -> Function:
        return self.inference(models.ResNet18(self.state(seeded.resnet18())))

    def yolov3(self) -> Function:
        sections = seeded.yolov3()
        return self.inference(models.Darknet(sections, self.state(seeded.darknet(sections))))

    def gpt2_prompt(self) -> Function:
        model = self.inference(models.GPT2(seeded.GPT2, self.state(seeded.gpt2())))
        return lambda tokens: model(tokens, 0)

    def gpt2_step(self, in_halves: bool) -> Function:
        state = self.state(seeded.gpt2())
        model = models.TrainedGPT2(seeded.GPT2, state, in_halves and self.precision == "float32")
        weights = [weight.requires_grad_() for weight in state.values()]
        return self.training_step(model, torch.optim.AdamW(weights, GPT_RATE, fused=True))

    def gpt2_decode(self) -> Function:
        model = models.GPT2(seeded.GPT2, self.state(seeded.gpt2()))
        for cache, array in zip(model.cache, seeded.gpt2_cache()):
            cache.copy_(torch.from_numpy(array))
        return decoding(self.inference(model))

    def _from_transformers(self, name: str) -> tuple[torch.nn.Module, Function]:
        load = import_module("bench.models.transformers").load  # only one suite needs the package
        return load(name, getattr(torch, self.precision), self.device)

    def transformers(self, name: str) -> Function:
        return torch.no_grad()(self.compile(self._from_transformers(name)[1]))

    def transformers_step(self, name: str) -> Function:
        model, forward = self._from_transformers(name)
        optimizer = torch.optim.SGD(model.train().parameters(), TUNING_RATE)
        return self.training_step(forward, optimizer)


class TorchCompile(Torch):
    def __init__(self, device: str) -> None:
        super().__init__(device)
        # On the CPU, a pool of compiling processes would still be starting while kernels are timed.
        # Beside a GPU, it gets as many as llgrad has threads that build.
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1" if device == "CPU" else "8")

    def compile(self, function: Function) -> Function:
        return torch.compile(function, dynamic=False)

    def inference(self, model: Function) -> Function:
        """An int that changes becomes dynamic, as a position must."""
        return super().inference(torch.compile(model.__call__))

    def reset(self) -> None:
        super().reset()
        torch.compiler.reset()

    def nearest(self, queries: Array, points: Array) -> Array:
        return self.squared_distances(queries, points).amin(1)
