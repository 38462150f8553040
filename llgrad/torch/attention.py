"""Attention with dropout, as one custom PyTorch operation.

On a CPU PyTorch has no fused one: it computes the weights in full, and keeps them for the gradient.
The operation here and its gradient take a generator's state instead, from which each computes the
same mask.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule
from torch.nn.functional import scaled_dot_product_attention

from llgrad.engine.device import Device
from llgrad.engine.evaluate import evaluate
from llgrad.ir.uop import UOp
from llgrad.ops.wrappers import contiguous
from llgrad.torch.memory import upload_tensor
from llgrad.torch.rules.attending import attention, attention_gradient

_SETTINGS = "float dropout, bool causal, Tensor? mask, float? scale, Tensor state"
_library = torch.library.Library("llgrad", "DEF")


def keep_attention_whole(module: GraphModule) -> None:
    """Rewrite the attention calls in one of Dynamo's graphs to use this operation."""
    calls = module.graph.find_nodes(op="call_function", target=scaled_dot_product_attention)
    is_transformed = any("increment_nesting" in str(node.target) for node in module.graph.nodes)
    if calls and not is_transformed:  # `torch.func` has no rules for them
        for node in calls:
            node.target = _attend
        module.recompile()


def _attend(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    operands, mask = (query, key, value), attn_mask
    if not (
        type(dropout_p) is float
        and 0 < dropout_p < 1
        and (scale is None or type(scale) is float)
        and all(x.is_cpu and x.dim() == 4 and x.dtype == query.dtype for x in operands)
        and not any(hasattr(x, "__tensor_flatten__") for x in operands)  # such as a DTensor
        and not torch.is_autocast_enabled("cpu")
        and (mask is None or not (is_causal or mask.requires_grad))
        and (mask is None or mask.dtype in (torch.bool, query.dtype))
        and key.shape == value.shape
        and (query.shape[0], query.shape[3]) == (key.shape[0], key.shape[3])
        and (query.shape[1] == key.shape[1] or enable_gqa)
    ):
        given = *operands, mask, dropout_p, is_causal
        return scaled_dot_product_attention(*given, scale=scale, enable_gqa=enable_gqa)
    state = torch.randint(1 << 62, (2,), device="cpu")
    return torch.ops.llgrad.attention(*operands, dropout_p, is_causal, mask, scale, state)[0]


def _define(name: str, schema: str, build: Callable[..., Sequence[UOp]], fake: Any) -> None:
    def run(*args: Any) -> tuple[Any, ...]:
        """Run the operation eagerly, by the rule that a segment would use."""
        given = [upload_tensor(x) if isinstance(x, torch.Tensor) else x for x in args]
        evaluate(results := [*map(contiguous, build(None, *given))], Device[Device.CPU])
        found = [torch.from_numpy(x.buffer.numpy()).view(x.shape) for x in results]
        return tuple([like.copy_(x) for like, x in zip(fake(*args), found)])

    _library.define(f"{name}{schema}")
    _library.impl(name, run, "CPU")
    torch.library.register_fake(f"llgrad::{name}", fake, lib=_library)


def _results(query: Any, *_: Any) -> tuple[Any, ...]:
    rows = query.new_empty(query.shape[:3], dtype=torch.promote_types(query.dtype, torch.float32))
    return query.new_empty(query.shape), rows, torch.empty_like(rows)


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
    *operands, ctx.dropout, ctx.causal, mask, ctx.scale, state = inputs
    ctx.save_for_backward(*operands, *output, mask, state)


def _backward(ctx: Any, gradient: Any, *_: Any) -> tuple[Any, ...]:
    *saved, mask, state = ctx.saved_tensors
    settings = ctx.dropout, ctx.causal, mask, ctx.scale, state
    return *torch.ops.llgrad.attention_backward(gradient, *saved, *settings), *[None] * 5


_define(
    "attention",
    f"(Tensor q, Tensor k, Tensor v, {_SETTINGS}) -> (Tensor, Tensor, Tensor)",
    attention,
    _results,
)
_define(
    "attention_backward",
    "(Tensor g, Tensor q, Tensor k, Tensor v, Tensor sums, Tensor row_max, Tensor share, "
    f"{_SETTINGS}) -> (Tensor, Tensor, Tensor)",
    attention_gradient,
    lambda gradient, *rest: tuple([x.new_empty(x.shape) for x in rest[:3]]),
)
torch.library.register_autograd("llgrad::attention", _backward, setup_context=_save, lib=_library)
