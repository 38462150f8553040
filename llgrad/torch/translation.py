"""From ATen operations to a closed graph, by the table of rules."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node, map_arg

from llgrad.engine.buffer import Buffer, buffer_node
from llgrad.engine.device import Device
from llgrad.ir.dtype import FLOAT64, UINT64, DType
from llgrad.ir.func import Closure, close
from llgrad.ir.graph import toposort
from llgrad.ir.index import high
from llgrad.ir.ops import Op, Shape, Size
from llgrad.ir.uop import UOp
from llgrad.ops.creation import full
from llgrad.ops.movement import expand, permute, reshape
from llgrad.torch.coverage import place_of
from llgrad.torch.layouts import Count, TensorLayout, described, parts, strided
from llgrad.torch.rules import Operation, RunTimeFloat, find_rule
from llgrad.torch.sizes import NeedsTie, NeedsValues, Sizes, Symbol, symbols_of
from llgrad.workbench.lines import Line

WRITE = torch.ops.aten.copy_.default  # how a functional graph changes one of its inputs

# A rule or a graph builder declines its arguments by raising one of these. PyTorch then runs them.
_REFUSALS = (ValueError, TypeError, IndexError, OverflowError)


class Declined(Exception):
    """Raised when a rule can't build an operation. Its arguments are the node and the reason."""


def is_tensor_valued(node: Node) -> bool:
    return any(isinstance(x, TensorLayout) for x in parts(described(node)))


def _around(node: Node) -> list[TensorLayout | Count]:
    """An operation's operands and results."""
    return [x for other in (node, *node.all_input_nodes) for x in parts(described(other))]


def symbols_in(node: Node) -> set[Symbol]:
    return set[Symbol]().union(*[x.symbols for x in _around(node)])


class Translation:
    """Some operations as tensor-stage nodes, on inputs that have no memory yet."""

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self.built: dict[Node, Any] = {}  # a UOp for each, or a list of them
        self.inputs: dict[Buffer, Node] = {}
        self.states: list[Buffer] = []  # of the generator, one for each draw

    @classmethod
    def of(cls, nodes: Sequence[Node], values: Mapping[Symbol, int], exact: bool) -> "Translation":
        """Translate operations with as many run-time sizes as the rules allow, unless `exact`."""
        fixed, ties = set(values) if exact else set(), list[tuple[int, int]]()
        layouts = [
            x for node in nodes if values for x in _around(node) if isinstance(x, TensorLayout)
        ]
        in_shapes = set[Symbol]().union(*[layout.symbols for layout in layouts])
        while True:
            translation = cls(Sizes(values, fixed, in_shapes, ties))
            try:
                for node in nodes:
                    translation.add(node)
            except NeedsValues as needed:
                fixed.update(x for x in values if values[x] in map(values.get, needed.args))
            except NeedsTie as tie:
                ties.append(tie.args)
            else:
                return translation

    def add(self, node: Node) -> None:
        try:
            self.built[node] = self._build(node)
        except _REFUSALS as error:
            shapes = [x.shape for x in _around(node) if isinstance(x, TensorLayout)]
            tie = self.sizes.coincidence(n for shape in shapes for n in shape)
            if tie and tie not in self.sizes.ties:
                raise NeedsTie(*tie) from None
            # The first axis is most often a batch, whose extent no rule needs.
            for symbols in symbols_of(n for shape in shapes for n in shape[1:]), symbols_in(node):
                if varying := symbols & self.sizes.varying:
                    raise NeedsValues(*varying) from None
            raise Declined(node, str(error)) from error

    def close(self, results: Sequence[Node]) -> Closure:
        """Close the graph, with each result's axes in the order of PyTorch's memory."""
        stored = [permute(self.built[x], described(x).order(self.sizes.given)) for x in results]
        return close([UOp(Op.DETACH, x.dtype, (x,)) for x in stored])

    def lines(self) -> dict[UOp, Line | None]:
        """The model's line that each node was first built for."""
        lines: dict[UOp, Line | None] = {}
        inputs = set(self.inputs.values())
        for node, built in self.built.items():
            roots = [x for x in (built if isinstance(built, list) else [built]) if type(x) is UOp]
            place = None if node in inputs else place_of(node)
            for value in toposort(*roots, sources=lambda x: () if x in lines else x.src):
                lines.setdefault(value, place and Line(*place))
        return lines

    def _build(self, node: Node) -> Any:
        if node.target is operator.getitem:
            return self.built[node.args[0]][node.args[1]]
        found = described(node)
        layouts = found if isinstance(found, list) else [found]
        results = [x and (x.dtype, self.sizes.shape(x.shape)) for x in layouts]
        if all(x is None or 0 in x[1] for x in results):
            made = [None] * len(results)
        else:
            rule, (dtype, shape) = find_rule(node.target), next(filter(None, results))
            assert rule is not None
            operation = Operation(node, dtype, shape, self.sizes, self._draw)
            made = rule(operation, *map_arg(_arguments(node), self._value))
            made = made if isinstance(found, list) else [made]
        fitted = [wanted and _fitted(x, *wanted) for x, wanted in zip(made, results, strict=True)]
        return fitted if isinstance(found, list) else fitted[0]

    def _value(self, node: Node) -> Any:
        if node not in self.built:
            self.built[node] = self._input(node, described(node))
        return self.built[node]

    def _input(self, node: Node, found: Any) -> Any:
        if isinstance(found, Count):
            return self.sizes.of(found.expression)
        if found is float:
            return RunTimeFloat(reshape(self._memory(node, FLOAT64)(1), ()))
        if not isinstance(found, TensorLayout):
            raise TypeError("an argument is neither a tensor nor a number")
        if 0 in (shape := self.sizes.shape(found.shape)):
            return full(shape, 0, found.dtype)
        strides, order = tuple(map(self.sizes.of, found.strides)), found.order(self.sizes.given)
        return strided(self._memory(node, found.dtype), shape, strides, order)

    def _memory(self, node: Node, dtype: DType) -> Callable[[Size], UOp]:
        def flat(length: Size) -> UOp:
            self.inputs[buffer := Buffer(Device[Device.CPU], dtype, high(length))] = node
            return buffer_node(buffer, (length,))

        return flat

    def _draw(self) -> UOp:
        self.states.append(Buffer(Device[Device.CPU], UINT64, 2))
        return buffer_node(self.states[-1], (2,))


def _arguments(node: Node) -> list[Any]:
    """All of an operation's arguments, with defaults, in the order of its schema."""
    rest = node.target._schema.arguments[len(node.args) :]
    return [*node.args, *[node.kwargs.get(x.name, x.default_value) for x in rest]]


def _fitted(x: UOp | None, dtype: DType, shape: Shape) -> UOp:
    """Cast, reshape or broadcast a rule's result to the dtype and shape that PyTorch traced."""
    if x is None or 0 in shape:
        return full(shape, 0, dtype)
    is_alike = [n for n in x.shape if n != 1] == [n for n in shape if n != 1]
    return (reshape if is_alike else expand)(x.cast(dtype), shape)


class Refusals:
    """Finds out which operations can't be built, by trying each kind on likely sizes."""

    def __init__(self, hints: Mapping[Symbol, int]) -> None:
        self._hints = hints
        self._known: dict[tuple[Any, str], str] = {}

    def of(self, node: Node) -> str:
        """Why PyTorch must run an operation, or nothing."""
        layouts = [x for x in _around(node) if isinstance(x, TensorLayout)]
        if obstacle := next((x.obstacle for x in layouts if x.obstacle), ""):
            return obstacle
        if find_rule(node.target) is None or not is_tensor_valued(node):
            return "llgrad has no rule for it"
        key = node.target, repr((map_arg((node.args, node.kwargs), described), described(node)))
        if key not in self._known:
            try:
                Translation(Sizes(self._hints, self._hints)).add(node)
                self._known[key] = ""
            except Declined as declined:
                self._known[key] = declined.args[1]
        return self._known[key]
