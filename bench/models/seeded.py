"""Random checkpoints for the published architectures, at any size, one array at a time."""

import zlib
from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from bench.cases import Shape

Weights = Iterator[tuple[str, np.ndarray]]
Section = tuple[str, dict[str, Any]]  # of a Darknet cfg

GPT2 = {"n_layer": 12, "n_head": 12, "n_embd": 768, "n_positions": 1024, "vocab_size": 50_257}
ANCHORS = (10, 13, 16, 30, 33, 23, 30, 61, 62, 45, 59, 119, 116, 90, 156, 198, 373, 326)


def noise(name: str, shape: Shape, deviation: float, mean: float = 0) -> np.ndarray:
    """Uniform, so that a variance near 1 is never negative."""
    array = np.random.default_rng(zlib.crc32(name.encode())).random(shape, np.float32)
    array *= deviation * 12**0.5
    array += mean - deviation * 3**0.5
    return array


def _kernel(name: str, *shape: int) -> tuple[str, np.ndarray]:
    return f"{name}.weight", noise(name, shape, prod(shape[1:]) ** -0.5)


def _vectors(name: str, count: int, **means: float) -> Weights:
    for key, mean in means.items():
        yield f"{name}.{key}", noise(name + key, (count,), 0.1, mean)


def _batch_norm(name: str, count: int) -> Weights:
    """In the order of a Darknet file."""
    return _vectors(name, count, bias=0, weight=1, running_mean=0, running_var=1)


def resnet18(width: int = 64, classes: int = 1000) -> Weights:
    layers, channels = [("conv1", "bn1", width, 3, 7)], width
    for stage in range(4):
        for block in range(2):
            name, outputs = f"layer{stage + 1}.{block}.", width << stage
            layers.append((name + "conv1", name + "bn1", outputs, channels, 3))
            layers.append((name + "conv2", name + "bn2", outputs, outputs, 3))
            if outputs != channels:
                layers.append((name + "downsample.0", name + "downsample.1", outputs, channels, 1))
            channels = outputs
    for convolution, norm, outputs, inputs, size in layers:
        yield _kernel(convolution, outputs, inputs, size, size)
        yield from _batch_norm(norm, outputs)
        yield f"{norm}.num_batches_tracked", np.zeros((), np.int64)
    yield _kernel("fc", classes, channels)
    yield from _vectors("fc", classes, bias=0)


def gpt2(config: dict[str, int] = GPT2) -> Weights:
    width = config["n_embd"]
    yield _kernel("wte", config["vocab_size"], width)
    yield _kernel("wpe", config["n_positions"], width)
    yield from _vectors("ln_f", width, weight=1, bias=0)
    linears = {
        "attn.c_attn": (1, 3),
        "attn.c_proj": (1, 1),
        "mlp.c_fc": (1, 4),
        "mlp.c_proj": (4, 1),
    }
    for layer in range(config["n_layer"]):
        for norm in ("ln_1", "ln_2"):
            yield from _vectors(f"h.{layer}.{norm}", width, weight=1, bias=0)
        for part, (inputs, outputs) in linears.items():
            name, shape = f"h.{layer}.{part}", (inputs * width, outputs * width)
            yield f"{name}.weight", noise(name, shape, shape[0] ** -0.5)
            yield from _vectors(name, shape[1], bias=0)


def gpt2_cache(config: dict[str, int] = GPT2) -> Iterator[np.ndarray]:
    """Each layer's keys and then its values, as if a text had been read."""
    shape = (config["n_head"], config["n_positions"], config["n_embd"] // config["n_head"])
    return (noise(f"cache {number}", shape, 1) for number in range(2 * config["n_layer"]))


def yolov3(
    side: int = 416, classes: int = 80, width: int = 32, depths: Shape = (1, 2, 8, 8, 4)
) -> list[Section]:
    """The network of Redmon and Farhadi's "YOLOv3: An Incremental Improvement"."""
    layers: list[Section] = []

    def convolve(filters: int, size: int, stride: int = 1, last: bool = False) -> None:
        options = {"filters": filters, "size": size, "stride": stride, "pad": 1}
        kind = {"activation": "linear"} if last else {"batch_normalize": 1, "activation": "leaky"}
        layers.append(("convolutional", options | kind))

    convolve(width, 3)
    stage_ends = []
    for depth in depths:
        convolve(width := 2 * width, 3, stride=2)
        for _ in range(depth):
            convolve(width // 2, 1)
            convolve(width, 3)
            layers.append(("shortcut", {"from": (-3,), "activation": "linear"}))
        stage_ends.append(len(layers) - 1)
    for scale, mask in enumerate([(6, 7, 8), (3, 4, 5), (0, 1, 2)]):
        width //= 2
        if scale:
            layers.append(("route", {"layers": (-4,)}))
            convolve(width, 1)
            layers.append(("upsample", {"stride": 2}))
            layers.append(("route", {"layers": (-1, stage_ends[-1 - scale])}))
        for _ in range(3):
            convolve(width, 1)
            convolve(2 * width, 3)
        convolve(3 * (5 + classes), 1, last=True)
        layers.append(("yolo", {"mask": mask, "anchors": ANCHORS, "classes": classes, "num": 9}))
    return [("net", {"width": side, "height": side, "channels": 3}), *layers]


def darknet(sections: list[Section]) -> Weights:
    """Named by the number of their layer, in the order of a .weights file."""
    channels = [3]
    for number, (kind, options) in enumerate(sections[1:]):
        if kind == "route":
            channels.append(sum(channels[1:][layer] for layer in options["layers"]))
            continue
        channels.append(count := options.get("filters", channels[-1]))
        if kind == "convolutional":
            name, size = str(number), options["size"]
            normalizes = "batch_normalize" in options
            yield from _batch_norm(name, count) if normalizes else _vectors(name, count, bias=0)
            yield _kernel(f"{name}.conv", count, channels[-2], size, size)


def write_darknet(sections: list[Section], folder: Path) -> tuple[Path, Path]:
    """A .cfg file, and a .weights file of version 0.2."""
    cfg, weights, lines = folder / "network.cfg", folder / "network.weights", []
    for kind, options in sections:
        lines += [f"[{kind}]"]
        lines += [f"{key}={','.join(map(str, np.ravel(x)))}" for key, x in options.items()] + [""]
    cfg.write_text("\n".join(lines), encoding="utf-8")
    with open(weights, "wb") as file:
        np.array([0, 2, 0, 0, 0], "<i4").tofile(file)
        for _, array in darknet(sections):
            array.astype("<f4", copy=False).tofile(file)
    return cfg, weights
