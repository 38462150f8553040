"""A run of ATen operations that is compiled as one `Func`, when its sizes are first known."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import Node, map_arg

from llgrad.engine.locks import graph_lock
from llgrad.torch.coverage import ledger
from llgrad.torch.layouts import Count, conform, described
from llgrad.torch.sizes import Symbol, compute
from llgrad.torch.translation import Declined, Translation
from llgrad.torch.variant import Ports, Variant

MAX_VARIANTS = 64  # of a segment that are kept, each for a class of sizes or for exact ones

# Each is told of a call before it runs: the segment, the values of its symbols, and its inputs.
listeners: list[Callable[["Segment", list[int], Sequence[Any]], None]] = []


class Segment:
    """Some consecutive operations of a graph, with a compiled variant for each class of sizes."""

    def __init__(
        self, nodes: list[Node], symbols: list[Symbol], ports: Ports, is_backward: bool
    ) -> None:
        self.nodes, self.symbols, self.ports, self.is_backward = nodes, symbols, ports, is_backward
        self._variants: list[Variant] = []  # the newest first
        # The latest values for which compiling was declined.
        self._declined: list[int] | None = None

    def run(self, *arguments: Any) -> list[Any]:
        """Compute the outputs. The arguments are the symbols' values, and then the inputs."""
        count = len(self.symbols)
        numbers, tensors = [*arguments[:count]], arguments[count:]
        for listener in listeners:
            listener(self, numbers, tensors)
        if variant := self._variant(numbers):
            try:
                return variant.run(numbers, tensors)
            except IndexError:
                pass  # PyTorch has its own error for this, which mustn't be chained to ours
        return self._run_in_pytorch(numbers, tensors)

    def compile(self, numbers: list[int], exact: bool = False) -> Variant:
        with graph_lock:
            translation = Translation.of(self.nodes, dict(zip(self.symbols, numbers)), exact)
            return Variant(translation, self.ports, self.is_backward)

    def _variant(self, numbers: list[int]) -> Variant | None:
        for variant in self._variants:
            if not numbers or variant.translation.sizes.admits(numbers):
                return variant
        if numbers == self._declined:
            return None
        try:
            variant = self.compile(numbers)
        except Declined as declined:
            (node, reason), self._declined = declined.args, numbers
            ledger.note(f"{node.target} and the rest of its segment: {reason}", node)
            return None
        self._variants = [variant, *self._variants[: MAX_VARIANTS - 1]]
        ledger.segments += 1
        ledger.kernels += variant.executable.kernel_count
        return variant

    def _run_in_pytorch(self, numbers: list[int], tensors: Sequence[Any]) -> list[Any]:
        values, given = dict(zip(self.symbols, numbers)), zip(self.ports.inputs, tensors)
        made = {node: x.item() if described(node) is float else x for node, x in given}

        def value(node: Node) -> Any:
            found = described(node)
            return compute(found.expression, values) if isinstance(found, Count) else made[node]

        for node in self.nodes:
            args, keywords = map_arg((node.args, node.kwargs), value)
            made[node] = node.target(*args, **keywords)
        layouts = [described(node).without_gaps(values) for node in self.ports.outputs]
        strides = [tuple([compute(n, values) for n in layout.strides]) for layout in layouts]
        return [*map(conform, map(made.get, self.ports.outputs), strides)]
