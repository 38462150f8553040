"""The function that Dynamo calls with each graph that it captures."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd
from torch.fx import GraphModule

from llgrad.torch.attention import keep_attention_whole
from llgrad.torch.coverage import ledger
from llgrad.torch.decompositions import decompositions
from llgrad.torch.partition import partition


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compile one of Dynamo's graphs. `torch.compile` finds this under the name "llgrad".

    `mode` is accepted, so that code written for Inductor runs, and changes nothing.

    >>> torch.compile(lambda x: x * x + 1, backend=backend)(torch.arange(3))
    tensor([1, 2, 5])
    """
    if options:
        raise ValueError(f"the llgrad backend has no options, but got {', '.join(options)}")
    values = [node.meta.get("example_value") for node in module.graph.nodes]
    devices = {value.device.type for value in values if isinstance(value, torch.Tensor)}
    if devices and "cpu" not in devices:  # decompositions would only slow it
        ledger.note(f"a graph on {', '.join(sorted(devices))}")
        return module.forward  # type: ignore[no-any-return]
    keep_attention_whole(module)
    return aot_autograd(  # type: ignore[no-any-return]
        fw_compiler=partial(_compile, is_backward=False),
        bw_compiler=partial(_compile, is_backward=True),
        decompositions=decompositions(),
        partition_fn=min_cut_rematerialization_partition,
        keep_inference_input_mutations=True,
    )(module, example_inputs)


backend.reset = ledger.clear  # type: ignore[attr-defined]  # for `torch.compiler.reset`


def _compile(module: GraphModule, example_inputs: Sequence[Any], is_backward: bool) -> Any:
    ledger.graphs += 1
    return make_boxed_func(partition(module, is_backward).forward)
