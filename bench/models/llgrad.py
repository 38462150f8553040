"""The models in llgrad that no example has."""

from llgrad import Tensor


class TrainedGPT2:
    """From rows of tokens to every token's logits, with products and attention in `dtype`."""

    def __init__(self, config: dict[str, int], state: dict[str, Tensor], dtype: str) -> None:
        self.state, self.dtype = state, dtype
        self.heads, self.layers = config["n_head"], config["n_layer"]

    def linear(self, x: Tensor, name: str) -> Tensor:
        weight, bias = (self.state[f"{name}.{part}"] for part in ("weight", "bias"))
        return x.cast(self.dtype).linear(weight.cast(self.dtype), bias.cast(self.dtype))

    def norm(self, x: Tensor, name: str) -> Tensor:
        return x.layernorm() * self.state[f"{name}.weight"] + self.state[f"{name}.bias"]

    def __call__(self, tokens: Tensor) -> Tensor:
        embedding, length = self.state["wte.weight"], tokens.shape[1]
        x = (embedding[tokens] + self.state["wpe.weight"][:length]).flatten(0, 1)
        for name in [f"h.{layer}" for layer in range(self.layers)]:
            y = self.linear(self.norm(x, f"{name}.ln_1"), f"{name}.attn.c_attn")
            q, k, v = y.reshape(*tokens.shape, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
            y = q.scaled_dot_product_attention(k, v, is_causal=True)
            x = x + self.linear(y.transpose(1, 2).reshape(x.shape), f"{name}.attn.c_proj").float()
            y = self.linear(self.norm(x, f"{name}.ln_2"), f"{name}.mlp.c_fc")
            x = x + self.linear(y.gelu(approximate="tanh"), f"{name}.mlp.c_proj").float()
        return (self.norm(x, "ln_f").cast(self.dtype) @ embedding.cast(self.dtype).T).float()
