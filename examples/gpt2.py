"""Generate text with GPT-2. One compiled function serves every position in the text."""

import argparse
import json
import sys
import time
from pathlib import Path

import numpy as np

from llgrad import Tensor, jit, nn

# Settings that this file has built in. Another value would silently give other text.
FIXED = {
    "activation_function": ("gelu_new", "gelu_fast", "gelu_pytorch_tanh"),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "tie_word_embeddings": (True,),
}


class GPT2:
    """`config` and `weights` are those of a Hugging Face checkpoint."""

    def __init__(self, config, weights):
        self.weights = {name.removeprefix("transformer."): x for name, x in weights.items()}
        self.heads, self.context = config["n_head"], config["n_positions"]
        self.epsilon = config.get("layer_norm_epsilon", 1e-5)
        self.device = self.weights["wte.weight"].device
        layers = {name.split(".")[1] for name in self.weights if name.startswith("h.")}
        found = (len(layers), *self.weights["wpe.weight"].shape)
        for key, value in zip(("n_layer", "n_positions", "n_embd"), found):
            if config[key] != value:
                raise ValueError(f"the config has {key}={config[key]}, but the weights {value}")
        if self.heads < 1 or config["n_embd"] % self.heads:
            raise ValueError(f"n_head={self.heads} doesn't divide n_embd={config['n_embd']}")
        shape = (self.heads, self.context, config["n_embd"] // self.heads)
        # The keys and the values of the tokens so far, for each layer.
        self.cache = [
            [Tensor.zeros(shape, device=self.device).realize() for _ in range(2)]
            for _ in range(config["n_layer"])
        ]

    def linear(self, x, name):
        return x.linear(self.weights[f"{name}.weight"], self.weights[f"{name}.bias"])

    def norm(self, x, name):
        scale, shift = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return x.layernorm(eps=self.epsilon) * scale + shift

    def attend(self, x, layer, position):
        count, (keys, values) = len(x), self.cache[layer]
        x = self.linear(x, f"h.{layer}.attn.c_attn")
        q, k, v = x.reshape(count, 3, self.heads, -1).permute(1, 2, 0, 3)
        end = position + count
        keys[:, position:end], values[:, position:end] = k, v
        if position == 0:
            x = q.scaled_dot_product_attention(k, v, is_causal=True)
        else:  # `end` is a run-time size, so these slices grow with no new trace
            x = q.scaled_dot_product_attention(keys[:, :end], values[:, :end])
        return self.linear(x.transpose(0, 1).reshape(count, -1), f"h.{layer}.attn.c_proj")

    def states(self, tokens, position):
        """Read a prompt at position 0, or else one more token. Gives a vector for each token."""
        end = position + len(tokens)
        if not 0 <= position < end <= self.context or (position > 0 and len(tokens) > 1):
            raise ValueError(f"can't read {len(tokens)} tokens at {position} of {self.context}")
        x = self.weights["wte.weight"][tokens] + self.weights["wpe.weight"][position:end]
        for layer in range(len(self.cache)):
            x = x + self.attend(self.norm(x, f"h.{layer}.ln_1"), layer, position)
            wide = self.linear(self.norm(x, f"h.{layer}.ln_2"), f"h.{layer}.mlp.c_fc")
            x = x + self.linear(wide.gelu(approximate="tanh"), f"h.{layer}.mlp.c_proj")
        return x

    @jit
    def __call__(self, tokens, position):
        """The logits of the token that follows."""
        return self.weights["wte.weight"] @ self.norm(self.states(tokens, position)[-1], "ln_f")


def generate(model, prompt, count, temperature=0.0, seed=0):
    """Up to `count` tokens, as the context allows. At temperature 0, each is the likeliest."""
    random, tokens, position = np.random.default_rng(seed), prompt, 0
    for _ in range(min(count, model.context + 1 - len(prompt))):
        logits = model(Tensor(tokens, device=model.device), position).numpy()
        if temperature:
            logits = logits + temperature * random.gumbel(size=len(logits))
        position, tokens = position + len(tokens), [int(logits.argmax())]
        yield tokens[0]


def fetch(source, name):
    """The path of a file in a folder, or in a repository of the Hugging Face Hub."""
    if Path(source).expanduser().is_dir() or str(source).startswith((".", "/", "~")):
        return Path(source).expanduser() / name
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(source, name))


def load(source, device=None):
    config = json.loads(fetch(source, "config.json").read_bytes())
    if config.get("model_type") != "gpt2":
        raise ValueError(f"{source} is not a GPT-2 model")
    for key, values in FIXED.items():
        if config.get(key, values[0]) not in values:
            raise ValueError(f"{source} has {key}={config[key]}, which is not supported")
    weights = nn.state.safe_load(fetch(source, "model.safetensors"), device)
    return GPT2(config, {name: x.float().realize() for name, x in weights.items()})


def write(model, tokenizer, options):
    """Print the prompt and what follows it, as it comes."""
    from tokenizers.decoders import DecodeStream

    options.prompt.encode()  # raises if the shell passed bytes that aren't text
    prompt = tokenizer.encode(options.prompt).ids
    if not 0 < len(prompt) <= model.context:
        raise ValueError(f"the prompt has {len(prompt)} tokens, not 1 to {model.context}")
    print(options.prompt, end="", flush=True)
    stream, times = DecodeStream(prompt, skip_special_tokens=True), []
    for token in generate(model, prompt, options.count, options.temperature, options.seed):
        times.append(time.perf_counter())
        if token == tokenizer.token_to_id("<|endoftext|>"):
            break
        print(stream.step(tokenizer, token) or "", end="", flush=True)
    print()
    if len(times) > 2:  # the first two calls compile
        print(f"{(len(times) - 2) / (times[-1] - times[1]):.1f} tokens a second", file=sys.stderr)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The meaning of life is")
    parser.add_argument("--model", default="openai-community/gpt2", help="a Hub name or a folder")
    parser.add_argument("--device", help="CPU or OPENCL")
    parser.add_argument("--count", type=int, default=50, help="tokens (default: %(default)s)")
    parser.add_argument("--temperature", type=float, default=0.0, help="default: 0, for greedy")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    if options.count < 1 or options.seed < 0 or not options.temperature >= 0:
        parser.error("--count must be at least 1, and --seed and --temperature at least 0")

    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_buffer(fetch(options.model, "tokenizer.json").read_bytes())
        write(load(options.model, options.device), tokenizer, options)
    except KeyError as error:
        parser.error(f"{options.model} is incomplete: it has no {error}")
    except (IndexError, OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
