"""`explain`, for PyTorch's models."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from llgrad.engine.device import Device
from llgrad.engine.options import CompileOptions
from llgrad.torch.entry import backend
from llgrad.torch.segment import Segment, listeners
from llgrad.torch.translation import Declined
from llgrad.torch.variant import Variant

if TYPE_CHECKING:  # these load the whole front end, which a model's first call needn't wait for
    from llgrad.workbench.explain import Explanation
    from llgrad.workbench.kernels import KernelReport, Stage


def explain(function: Callable[..., Any], /, *args: Any, **keywords: Any) -> "Explanation":
    """Show the kernels of `function(*args, **keywords)`, each with the model's own lines.

    `function` is a module or a function, compiled or not. The call is really made, and each kernel
    is timed on copies of its inputs. If the function calls `backward`, those kernels are shown too.

    >>> len(explain(lambda x: x.exp().sum(), torch.ones(3)).kernels)
    1
    """
    from llgrad.workbench.explain import Explanation

    kernels: list[KernelReport] = []
    stages: list[Stage] = []

    def listen(segment: Segment, numbers: list[int], tensors: Sequence[Any]) -> None:
        with suppress(Declined):
            found, passes = _report(segment, segment.compile(numbers, exact=True), tensors)
            first = len(kernels)
            kernels.extend(replace(x, after=[first + at for at in x.after]) for x in found)
            stages[:] = [*map(_joined, stages, passes)] or passes

    listeners.append(listen)
    try:
        torch.compile(function, backend=backend)(*args, **keywords)
    finally:
        listeners.remove(listen)
    name = getattr(function, "__name__", type(getattr(function, "_orig_mod", function)).__name__)
    return Explanation(name, Device.CPU, kernels, stages, None, None)


def _joined(first: "Stage", second: "Stage") -> "Stage":
    seconds, text = first.seconds + second.seconds, f"{first.text}\n\n{second.text}"
    return first._replace(seconds=seconds, text=text)


def _report(
    segment: Segment, variant: Variant, tensors: Sequence[Any]
) -> tuple[list["KernelReport"], list["Stage"]]:
    from llgrad.workbench.capture import Capture
    from llgrad.workbench.kernels import report_kernels, walk_graph_passes

    given, graph = dict(zip(segment.ports.inputs, tensors)), variant.graph
    for buffer, node in variant.translation.inputs.items():
        memory = given[node].detach().as_strided([buffer.size], [1])
        buffer.device.copy_in(buffer.allocate(), memory.view(torch.uint8).numpy())
    for state in variant.translation.states:
        state.device.copy_in(state.allocate(), np.zeros(state.size, state.dtype))
    results = [graph.nodes[at] for at in graph.func.results]
    schedule_of = lambda func: variant.schedule
    lines = variant.translation.lines()
    captured = Capture(graph, schedule_of, CompileOptions(), results, [], [], {}, lines)
    job, stages = walk_graph_passes(variant.schedule)
    return report_kernels(captured, job), stages
