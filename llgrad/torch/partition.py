"""Cuts a graph of ATen operations into segments, between the operations that PyTorch must run.

The result is a graph again, which calls both. A view that leaves a segment isn't stored: PyTorch
takes it of its base, so it costs no copy, and shares memory as it would have.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from llgrad.torch.coverage import ledger
from llgrad.torch.layouts import Count, TensorLayout, conform, described, is_view, parts
from llgrad.torch.segment import Segment
from llgrad.torch.sizes import Expression, Symbol, compute
from llgrad.torch.translation import WRITE, Refusals, is_tensor_valued, symbols_in
from llgrad.torch.variant import Ports

_USUAL_SIZE = 1009  # stands for one that depends on data, and is unlikely to equal another
_KNOWN_TO_HOLD = torch.ops.aten._assert_tensor_metadata.default  # tracing has checked it


def partition(module: GraphModule, is_backward: bool) -> GraphModule:
    return _Partition(module, is_backward).result()


def _base(node: Node, inside: Callable[[Node], bool] = lambda node: True) -> Node:
    """The node whose memory a view shares, following views back while they are `inside`."""
    while inside(node) and is_view(node):
        node = node.args[0]
    return node


class _Partition:
    """Builds the new graph in one pass, gathering operations into the current segment."""

    def __init__(self, module: GraphModule, is_backward: bool) -> None:
        self._module, self._is_backward = module, is_backward
        self._graph = Graph()
        self._made: dict[Node, Node] = {}  # from the old graph to the new
        self._counts: dict[Expression, Node] = {}
        self._hints: dict[Symbol, int] = {}  # a likely value of each symbol that is known so far
        self._refusals = Refusals(self._hints)
        self._pending: dict[Node, None] = {}  # the segment that is being gathered
        self._has_as_strided = any("as_strided" in str(x.target) for x in module.graph.nodes)

    def result(self) -> GraphModule:
        nodes = self._module.graph.nodes
        for node in nodes:
            if node.op == "placeholder":
                self._made[node] = self._graph.placeholder(node.name)
        for node in nodes:
            if node.op == "placeholder":
                self._receive(node, self._made[node], is_trusted=not self._is_backward)
            elif node.op == "get_attr":
                self._made[node] = self._copy(node)
            elif node.op == "output":
                self._flush()
                self._copy(node)
            elif node.target is not _KNOWN_TO_HOLD and not self._is_known_count(node):
                self._add(node)
        return GraphModule(self._module, self._graph)

    def _add(self, node: Node) -> None:
        inputs, pending = node.all_input_nodes, self._pending
        if node.target is operator.getitem:
            if inputs[0] in pending:
                pending[node] = None
            else:
                self._receive(node, self._copy(node), is_trusted=is_view(node))
        elif not any(map(is_tensor_valued, (node, *inputs))) and (inputs or not node.is_impure()):
            self._receive(node, self._copy(node))  # Python's arithmetic, or a check of it
        elif reason := self._obstacle(node):
            self._flush()
            ledger.note(f"{node.target}: {reason}", node)
            self._receive(node, self._copy(node), is_view(node) or node.is_impure(False))
        else:
            if pending and next(reversed(pending)).target is WRITE and node.target is not WRITE:
                self._flush()  # a segment writes to its inputs last
            self._pending[node] = None
            for item in node.users if isinstance(described(node), list) else ():
                self._pending[item] = None

    def _obstacle(self, node: Node) -> str:
        """Why PyTorch must run an operation, or nothing."""
        if not symbols_in(node) <= self._hints.keys():
            return "a size depends on data"
        if reason := self._refusals.of(node):
            return reason
        results = [x for x in parts(described(node)) if isinstance(x, TensorLayout)]
        if node.target is WRITE:
            is_input = node.args[0].op == "placeholder" and results[0].is_dense(self._hints)
            return "" if is_input else "it writes to a tensor with gaps"
        if is_view(node) or all(x.offset == 0 and x.is_dense(self._hints) for x in results):
            return ""
        return "as_strided may read the gaps in its result" if self._has_as_strided else ""

    def _is_known_count(self, node: Node) -> bool:
        count = described(node)
        is_pure = node.op == "call_function" and not node.is_impure()
        return is_pure and isinstance(count, Count) and count.symbols <= self._hints.keys()

    def _receive(self, node: Node, new: Node, is_trusted: bool = True) -> None:
        """Record a value that PyTorch computes, and define the symbols that first appear in it.

        Only the strides that Dynamo guards, and those of views, are sure to be as they were traced.
        """
        found, example = described(node), node.meta.get("val")
        if isinstance(found, Count) and self._is_new(found.expression):
            self._define(found.expression, example, new)
        elif isinstance(found, TensorLayout) and found.shape:
            for method, expressions in ("size", found.shape), ("stride", found.strides):
                for axis, expression in enumerate(expressions):
                    if self._is_new(expression):
                        size = self._graph.call_method(method, (new, axis))
                        self._define(expression, getattr(example, method)(axis), size)
            if not (is_trusted or found.obstacle) and found.symbols <= self._hints.keys():
                new = self._conformed(new, found)
        self._made[node] = new

    def _conformed(self, new: Node, layout: TensorLayout) -> Node:
        return self._graph.call_function(conform, (new, tuple(map(self._count, layout.strides))))

    def _is_new(self, expression: Expression) -> bool:
        return getattr(expression, "is_Symbol", False) and expression not in self._hints

    def _define(self, symbol: Symbol, example: Any, value: Node) -> None:
        self._hints[symbol] = _USUAL_SIZE if example.node.hint is None else example.node.hint
        self._counts[symbol] = value

    def _copy(self, node: Node) -> Node:
        return self._graph.node_copy(node, self._value)

    def _value(self, node: Node) -> Any:
        """A node of the old graph in the new. Views and sizes are computed when first wanted."""
        if node not in self._made:
            found = described(node)
            is_count = isinstance(found, Count)
            self._made[node] = self._count(found.expression) if is_count else self._copy(node)
        return self._made[node]

    def _count(self, expression: Expression) -> Any:
        if type(expression) is not int and expression not in self._counts:
            symbols = list(expression.free_symbols)

            def count(*values: int) -> Any:
                return compute(expression, dict(zip(symbols, values)))

            given = tuple([self._counts[symbol] for symbol in symbols])
            self._counts[expression] = self._graph.call_function(count, given)
        return self._counts.get(expression, expression)

    def _flush(self) -> None:
        """End the segment, and call it."""
        inside, self._pending = self._pending, {}
        writes = [node for node in inside if node.target is WRITE]
        leaving = [x for x in inside if any(self._is_reader(y, inside) for y in x.users)]
        bases = dict.fromkeys(_base(node, inside.__contains__) for node in leaving)
        outputs = [node for node in bases if node in inside and node.target is not WRITE]
        if not outputs and not writes:
            return
        read = dict.fromkeys(x for node in inside for x in node.all_input_nodes if x not in inside)
        inputs = [node for node in read if not isinstance(described(node), Count)]
        symbols = sorted(set[Symbol]().union(*map(symbols_in, inside)), key=str)
        viewed = {_base(node) for node in inputs if is_view(node)}
        ports = Ports(inputs, writes, outputs, viewed)
        segment = Segment([*inside], symbols, ports, self._is_backward)
        given = (*map(self._count, symbols), *map(self._argument, inputs))
        call = self._graph.call_function(segment.run, given)
        for at, node in enumerate(outputs):
            new = self._graph.call_function(operator.getitem, (call, at))
            layout = described(node)
            self._made[node] = new if layout.is_dense(self._hints) else self._conformed(new, layout)
        for node in writes:
            self._made[node] = self._made[node.args[0]]

    def _is_reader(self, user: Node, inside: dict[Node, None]) -> bool:
        """Whether a node outside the segment needs its inputs' values."""
        return not (user in inside or user.target is _KNOWN_TO_HOLD or self._is_known_count(user))

    def _argument(self, node: Node) -> Node:
        """A segment takes a float that changes as a tensor."""
        if described(node) is not float:
            return self._value(node)
        options = {"dtype": torch.float64, "device": "cpu"}
        return self._graph.call_function(torch.scalar_tensor, (self._value(node),), options)
