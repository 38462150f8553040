"""Train a small GPT on the characters of a text file, and then let it write.

The precision is mixed. Products and attention run in bfloat16, while the weights, the optimizer,
the residual stream, the norms and the loss stay in float32. bfloat16 has float32's range, so the
loss needs no scaling. Each whole step is one compiled function.
"""

import argparse
import math
import time
from pathlib import Path

import numpy as np
from tqdm import tqdm

from llgrad import Device, Tensor, autocast, jit, nn, no_grad


def matrix(rows, columns):
    return Tensor.normal(rows, columns, std=0.02)


class Block:
    def __init__(self, width, heads):
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.mix = matrix(3 * width, width), matrix(width, width)
        self.up, self.down = matrix(4 * width, width), matrix(width, 4 * width)

    def attend(self, x):
        batch, length, width = x.shape
        q, k, v = (x @ self.qkv.T).reshape(batch, length, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        x = q.scaled_dot_product_attention(k, v, is_causal=True)
        return x.transpose(1, 2).reshape(batch, length, width) @ self.mix.T

    def __call__(self, x):
        x = x + self.attend(self.norm1(x))
        return x + (self.norm2(x) @ self.up.T).gelu(approximate="tanh") @ self.down.T


class GPT:
    """Its weights are float32, and its products are computed in `dtype`."""

    def __init__(self, vocabulary, context, width, heads, layers, dtype):
        self.context, self.dtype = context, dtype
        self.tokens, self.positions = matrix(vocabulary, width), matrix(context, width)
        self.blocks = [Block(width, heads) for _ in range(layers)]
        self.norm = nn.LayerNorm(width)

    def __call__(self, tokens):
        """For tokens of shape (batch, context), the logits of the token that follows each."""
        x = self.tokens[tokens] + self.positions
        with autocast(dtype=self.dtype, enabled=self.dtype != "float32"):
            for block in self.blocks:
                x = block(x)
            return (self.norm(x) @ self.tokens.T).float()


def make_step(model, optimizer):
    """A function that learns from rows of `context + 1` tokens, and gives their loss."""

    @jit(strict=True)  # raises if any part of it can't be compiled
    def step(rows):
        optimizer.zero_grad()
        loss = model(rows[:, :-1]).sparse_categorical_crossentropy(rows[:, 1:])
        loss.backward()
        optimizer.step()
        return loss

    return step


def pick_rows(tokens, batch, context, random):
    starts = random.integers(len(tokens) - context, size=(batch, 1))
    return tokens[starts + np.arange(context + 1)]


def learning_rate(peak, progress):
    """A short warm-up, and then half a cosine down to zero."""
    return peak * min(1, 10 * progress) * (1 + math.cos(math.pi * progress)) / 2


def train(model, tokens, steps, batch, peak_lr, random):
    """Yields the loss of each step."""
    optimizer = nn.optim.AdamW(nn.state.get_parameters(model), b2=0.95)
    step = make_step(model, optimizer)
    for number in range(steps):
        optimizer.lr = learning_rate(peak_lr, (number + 0.5) / steps)
        rows = pick_rows(tokens, batch, model.context, random)
        yield step(Tensor(rows, device=model.tokens.device)).item()


def generate(model, prompt, count, temperature, random):
    """Yields `count` tokens that follow the prompt. At temperature 0, each is the likeliest."""
    predict, tokens = jit(model, strict=True), list(prompt)
    for _ in range(count):
        recent = tokens[-model.context :]
        # Padding keeps the shape, and so the trace. No token attends to those after it.
        padded = recent + [0] * (model.context - len(recent))
        with no_grad():
            logits = predict(Tensor([padded], device=model.tokens.device)).numpy()
        logits = logits[0, len(recent) - 1]
        tokens.append(int((logits + temperature * random.gumbel(size=len(logits))).argmax()))
        yield tokens[-1]


def read_text(path, context):
    """The file's text, with no byte order mark, and with each line ending as a newline."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}): save it as UTF-8") from None
    if not text:
        raise ValueError(f"{path} is empty")
    if len(text) <= context:
        raise ValueError(
            f"{path} is too short: --context {context} needs {context + 1} characters, "
            f"and it has {len(text)}"
        )
    return text


def make_parser():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--device", help="CPU or OPENCL")
    parser.add_argument(
        "--dtype",
        choices=["bfloat16", "float32"],
        default="bfloat16",
        help="of products and attention (default: %(default)s)",
    )
    parser.add_argument("--prompt", help="what the sample begins with (default: as the file does)")
    for name, default, meaning in [
        ("steps", 1000, "of training"),
        ("batch", 16, "rows in a step"),
        ("context", 128, "characters in a row"),
        ("layers", 4, "transformer blocks"),
        ("width", 128, "features of a character"),
        ("heads", 2, "of attention"),
        ("lr", 2e-3, "the peak learning rate"),
        ("count", 300, "characters to sample"),
        ("temperature", 0.8, "0 is greedy"),
        ("seed", 0, "of the weights, the batches and the sample"),
    ]:
        meaning += " (default: %(default)s)"
        parser.add_argument(f"--{name}", type=type(default), default=default, help=meaning)
    return parser


def main(arguments=None):
    parser = make_parser()
    options = parser.parse_args(arguments)
    for name in ("steps", "batch", "context", "layers", "width", "heads"):
        if getattr(options, name) < 1:
            parser.error(f"--{name} must be at least 1")
    for name in ("lr", "count", "temperature", "seed"):
        if not 0 <= getattr(options, name) < math.inf:
            parser.error(f"--{name} must be finite and at least 0")
    if options.width % options.heads:
        parser.error(f"--heads {options.heads} doesn't divide --width {options.width}")
    try:
        text = read_text(options.text.expanduser(), options.context)
        device = Device[options.device] if options.device else Device.default
    except (OSError, RuntimeError, ValueError) as error:
        parser.error(str(error))

    alphabet = sorted(set(text))
    numbers = {character: number for number, character in enumerate(alphabet)}
    tokens = np.fromiter(map(numbers.get, text), np.int32)
    prompt = options.prompt or text[0]
    if unknown := sorted(set(prompt) - set(alphabet)):
        parser.error(f"--prompt has characters that {options.text} lacks: {unknown}")

    Tensor.manual_seed(options.seed)
    random = np.random.default_rng(options.seed)
    sizes = (options.context, options.width, options.heads, options.layers)
    model = GPT(len(alphabet), *sizes, options.dtype)
    for parameter in nn.state.get_parameters(model):
        parameter.to_(device.name).realize()

    losses, times = [], [time.perf_counter()]
    training = train(model, tokens, options.steps, options.batch, options.lr, random)
    for loss in (bar := tqdm(training, total=options.steps)):
        bar.set_description(f"loss {loss:.3f}", refresh=False)
        losses.append(loss)
        times.append(time.perf_counter())
    print(f"{options.steps} steps in {times[-1] - times[0]:.1f} s", end=", ")
    print(f"of which the first, which compiles, took {times[1] - times[0]:.1f} s")
    print(f"first loss: {losses[0]:.6f}\nlast loss: {losses[-1]:.6f}\n")

    start = [numbers[character] for character in prompt]
    sample = generate(model, start, options.count, options.temperature, random)
    print(prompt + "".join(alphabet[token] for token in sample))


if __name__ == "__main__":
    main()
