"""A text encoder over batches of natural lengths: `python -m bench.lengths`.

It has MiniLM's architecture and seeded weights. Each batch is padded to its longest text, so nearly
every call has a new shape. The libraries take turns at each batch.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from bench.models.seeded import noise

LAYERS, HEADS, WIDTH, HIDDEN, VOCABULARY, POSITIONS = 6, 12, 384, 1536, 30_522, 512
WARM_UP = 3  # batches

Encode = Callable[[np.ndarray, np.ndarray], np.ndarray]


def weights() -> dict[str, np.ndarray]:
    shapes = {"words": (VOCABULARY, WIDTH), "positions": (POSITIONS, WIDTH)}
    state = {name: noise(name, shape, 1) for name, shape in shapes.items()}
    linears = dict.fromkeys(("query", "key", "value", "output"), (WIDTH, WIDTH))
    linears |= {"up": (HIDDEN, WIDTH), "down": (WIDTH, HIDDEN)}
    norms = ["norm", *[f"{layer}.norm{k}" for layer in range(LAYERS) for k in (1, 2)]]
    for name in norms:
        state[f"{name}.weight"] = noise(name, (WIDTH,), 0.1, 1)
        state[f"{name}.bias"] = noise(f"{name}.bias", (WIDTH,), 0.1)
    for layer in range(LAYERS):
        for part, shape in linears.items():
            name = f"{layer}.{part}"
            state[f"{name}.weight"] = noise(name, shape, shape[1] ** -0.5)
            state[f"{name}.bias"] = noise(f"{name}.bias", shape[:1], 0.1)
    return state


def batches(count: int, size: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Tokens, and which of them aren't padding. Lengths are log-normal, as those of sentences."""
    rng, made = np.random.default_rng(0), []
    for _ in range(count):
        lengths = np.clip(rng.lognormal(3, 0.6, size).astype(int), 3, POSITIONS)
        mask = np.arange(lengths.max()) < lengths[:, None]
        made.append((rng.integers(VOCABULARY, size=mask.shape) * mask, mask))
    return made


def encoder(state: dict[str, Any], linear: Any, norm: Any, attend: Any, gelu: Any) -> Any:
    """From tokens and their mask to the mean of each text's last hidden states."""

    def layer(function: Any, x: Any, name: str) -> Any:
        return function(x, state[f"{name}.weight"], state[f"{name}.bias"])

    def encode(tokens: Any, mask: Any) -> Any:
        batch, length = tokens.shape
        x = layer(norm, state["words"][tokens] + state["positions"][:length], "norm")
        for n in range(LAYERS):
            q, k, v = (
                layer(linear, x, f"{n}.{part}").reshape(batch, length, HEADS, -1).transpose(1, 2)
                for part in ("query", "key", "value")
            )
            y = attend(q, k, v, mask[:, None, None]).transpose(1, 2).reshape(x.shape)
            x = layer(norm, x + layer(linear, y, f"{n}.output"), f"{n}.norm1")
            y = gelu(layer(linear, x, f"{n}.up"))
            x = layer(norm, x + layer(linear, y, f"{n}.down"), f"{n}.norm2")
        return (x * mask[..., None]).sum(1) / mask.sum(1)[:, None]

    return encode


def in_llgrad() -> Encode:
    from llgrad import Tensor, jit

    def norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return x.layernorm() * weight + bias

    def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return x @ weight.T + bias

    state = {name: Tensor(array) for name, array in weights().items()}
    model = jit(encoder(state, linear, norm, Tensor.scaled_dot_product_attention, Tensor.gelu))
    return lambda tokens, mask: model(Tensor(tokens), Tensor(mask)).numpy()


def in_torch() -> Encode:
    import torch
    from torch.nn import functional

    def norm(x: Any, weight: Any, bias: Any) -> Any:
        return functional.layer_norm(x, (WIDTH,), weight, bias)

    state = {name: torch.from_numpy(array) for name, array in weights().items()}
    attend = functional.scaled_dot_product_attention
    model = torch.inference_mode()(encoder(state, functional.linear, norm, attend, functional.gelu))
    return lambda tokens, mask: model(torch.from_numpy(tokens), torch.from_numpy(mask)).numpy()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.lengths", description=__doc__)
    parser.add_argument("--batches", type=int, default=30)
    parser.add_argument("--size", type=int, default=16, help="texts in a batch")
    options = parser.parse_args()
    data = batches(options.batches, options.size)
    libraries = {"llgrad": in_llgrad(), "PyTorch": in_torch()}
    seconds: dict[str, list[float]] = {name: [] for name in libraries}
    for batch in data:
        results = []
        for name, encode in libraries.items():
            time.sleep(0.02)  # for the other library's threads to stop spinning
            start = time.perf_counter()
            results.append(encode(*batch))
            seconds[name].append(time.perf_counter() - start)
        np.testing.assert_allclose(results[0], results[1], atol=1e-3)
    lengths = [mask.shape[1] for _, mask in data]
    print(f"{len(data)} batches, of {len(set(lengths))} lengths: {min(lengths)} to {max(lengths)}")
    print(f"| library | the first {WARM_UP} batches | the others |\n|---|---|---|")
    for name, times in seconds.items():
        print(f"| {name} | {sum(times[:WARM_UP]):.2f} s | {sum(times[WARM_UP:]):.2f} s |")


if __name__ == "__main__":
    main()
