"""The models in PyTorch, as one would tune them.

Batch norm is folded into the convolutions, and images are stored with their channels last.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.models.seeded import Section, Weights

State = dict[str, Tensor]


def load(weights: Weights, device: str = "cpu", dtype: torch.dtype = torch.float32) -> State:
    state = {}
    for name, array in weights:
        x = torch.from_numpy(array).to(device, dtype)
        state[name] = x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x
    return state


def _fold(state: State, convolution: str, norm: str, epsilon: float) -> None:
    scale = state[f"{norm}.weight"] * (state[f"{norm}.running_var"] + epsilon).rsqrt()
    state[f"{convolution}.weight"] *= scale[:, None, None, None]
    state[f"{convolution}.bias"] = state[f"{norm}.bias"] - state[f"{norm}.running_mean"] * scale


def _convolve(state: State, x: Tensor, name: str, stride: int = 1) -> Tensor:
    kernel = state[f"{name}.weight"]
    return F.conv2d(x, kernel, state[f"{name}.bias"], stride, kernel.shape[-1] // 2)


class ResNet18:
    def __init__(self, state: State) -> None:
        self.state = state
        for name in [key.removesuffix(".weight") for key, x in state.items() if x.ndim == 4]:
            _fold(state, name, name.replace("conv", "bn").replace("sample.0", "sample.1"), 1e-5)

    def __call__(self, images: Tensor) -> Tensor:
        state, x = self.state, images.contiguous(memory_format=torch.channels_last)
        x = F.max_pool2d(_convolve(state, x, "conv1", 2).relu_(), 3, 2, 1)
        for name in [f"layer{stage}.{block}" for stage in range(1, 5) for block in range(2)]:
            shrinks = f"{name}.downsample.0.weight" in state
            y = _convolve(state, x, f"{name}.conv1", 2 if shrinks else 1).relu_()
            y = _convolve(state, y, f"{name}.conv2")
            x = y.add_(_convolve(state, x, f"{name}.downsample.0", 2) if shrinks else x).relu_()
        return F.linear(x.mean((2, 3)), state["fc.weight"], state["fc.bias"])


class Darknet:
    def __init__(self, sections: list[Section], state: State) -> None:
        self.layers, self.state = sections[1:], state
        self.kept = set()  # the layers that a later one reads, other than the next
        for number, (kind, options) in enumerate(self.layers):
            sources = options.get("layers", options.get("from", ()))
            self.kept.update(source % number for source in sources)
            if "batch_normalize" in options:
                _fold(state, f"{number}.conv", str(number), 1e-6)
            elif kind == "convolutional":
                state[f"{number}.conv.bias"] = state[f"{number}.bias"]

    def __call__(self, images: Tensor) -> Tensor:
        x, values, boxes = images.contiguous(memory_format=torch.channels_last), [], []
        for number, (kind, options) in enumerate(self.layers):
            if kind == "convolutional":
                x = _convolve(self.state, x, f"{number}.conv", options["stride"])
                x = F.leaky_relu_(x, 0.1) if options["activation"] == "leaky" else x
            elif kind == "shortcut":
                x = x + values[options["from"][0]]
            elif kind == "route":
                x = torch.cat([values[source] for source in options["layers"]], 1)
            elif kind == "upsample":
                x = F.interpolate(x, scale_factor=options["stride"])
            else:
                sizes = x.new_tensor(options["anchors"]).view(-1, 2)[list(options["mask"])]
                boxes.append(self.boxes(x, sizes / images.shape[-1]))
            values.append(x if number in self.kept else None)
        return torch.cat(boxes, 1)

    def boxes(self, x: Tensor, anchors: Tensor) -> Tensor:
        x = x.permute(0, 2, 3, 1).unflatten(3, (len(anchors), -1))
        steps, squashed = torch.arange(x.shape[1], device=x.device), x.sigmoid()
        cells = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), -1)[:, :, None]
        centers, confidence = (squashed[..., :2] + cells) / len(steps), squashed[..., 4:5]
        parts = centers, x[..., 2:4].exp() * anchors, confidence, squashed[..., 5:] * confidence
        return torch.cat(parts, -1).flatten(1, 3)


class _Layers:
    def __init__(self, config: dict[str, int], state: State) -> None:
        self.state, self.heads, self.layers = state, config["n_head"], config["n_layer"]

    def linear(self, x: Tensor, name: str) -> Tensor:
        return torch.addmm(self.state[f"{name}.bias"], x, self.state[f"{name}.weight"])

    def norm(self, x: Tensor, name: str) -> Tensor:
        return F.layer_norm(
            x, x.shape[-1:], self.state[f"{name}.weight"], self.state[f"{name}.bias"]
        )


class TrainedGPT2(_Layers):
    """From rows of tokens to every token's logits. With `in_halves`, under autocast."""

    def __init__(self, config: dict[str, int], state: State, in_halves: bool) -> None:
        super().__init__(config, state)
        self.in_halves = in_halves

    def __call__(self, tokens: Tensor) -> Tensor:
        embedding, length = self.state["wte.weight"], tokens.shape[1]
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=self.in_halves):
            x = (F.embedding(tokens, embedding) + self.state["wpe.weight"][:length]).flatten(0, 1)
            for name in [f"h.{layer}" for layer in range(self.layers)]:
                y = self.linear(self.norm(x, f"{name}.ln_1"), f"{name}.attn.c_attn")
                q, k, v = y.view(*tokens.shape, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
                y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
                x = x + self.linear(y.transpose(1, 2).reshape(x.shape), f"{name}.attn.c_proj")
                y = self.linear(self.norm(x, f"{name}.ln_2"), f"{name}.mlp.c_fc")
                x = x + self.linear(F.gelu(y, approximate="tanh"), f"{name}.mlp.c_proj")
            return F.linear(self.norm(x, "ln_f"), embedding).to(embedding.dtype)


class GPT2(_Layers):
    def __init__(self, config: dict[str, int], state: State) -> None:
        super().__init__(config, state)
        shape = (1, self.heads, config["n_positions"], config["n_embd"] // self.heads)
        self.cache = [state["wte.weight"].new_zeros(shape) for _ in range(2 * self.layers)]

    def __call__(self, tokens: Tensor, position: int) -> Tensor:
        count, end = len(tokens), position + len(tokens)
        x = self.state["wte.weight"][tokens] + self.state["wpe.weight"][position:end]
        for layer, (keys, values) in enumerate(zip(self.cache[::2], self.cache[1::2])):
            y = self.linear(self.norm(x, f"h.{layer}.ln_1"), f"h.{layer}.attn.c_attn")
            q, k, v = y.view(1, count, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
            keys[:, :, position:end], values[:, :, position:end] = k, v
            if count > 1:
                y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            else:
                y = F.scaled_dot_product_attention(q, keys[:, :, :end], values[:, :, :end])
            x = x + self.linear(y.transpose(1, 2).reshape(count, -1), f"h.{layer}.attn.c_proj")
            y = self.linear(self.norm(x, f"h.{layer}.ln_2"), f"h.{layer}.mlp.c_fc")
            x = x + self.linear(F.gelu(y, approximate="tanh"), f"h.{layer}.mlp.c_proj")
        return self.state["wte.weight"] @ self.norm(x[-1], "ln_f")
