"""The primitives of differentiation: `linearize` runs a function, and `push` and `pull` apply its
derivative, any number of times.

A tangent or a cotangent is None for zeros, a Python number that fills the shape, or an array of
just that shape. It is cast to the dtype of what it belongs to.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from llgrad.engine.device import Device
from llgrad.frontend.transforms.fronts import Maker, as_fronts, maker, require_numeric
from llgrad.ir.dtype import DType
from llgrad.ir.graph import toposort
from llgrad.ir.ops import Shape
from llgrad.ir.uop import GRAD, UOp
from llgrad.numpy.operands import as_array, constant
from llgrad.ops.axes import as_numbers
from llgrad.ops.creation import zeros_like
from llgrad.ops.movement import expand
from llgrad.ops.wrappers import detach
from llgrad.tensor.front import Front
from llgrad.tensor.leaf import note_mode
from llgrad.transforms.jvp import tangents_of
from llgrad.transforms.mode import mode, recording
from llgrad.transforms.residuals import Subgraph, split_pullback
from llgrad.transforms.vjp import differentiable_sources, gradients, tap

FlatFunction = Callable[[list[Any]], tuple[list[Any], list[Any]]]


def linearize(function: FlatFunction, primals: list[Any]) -> tuple[list[Any], list[Any], Any]:
    """Run `function` on copies of the primals. Returns its two lists, and a tape.

    The first list has the outputs. The second has further arrays, which aren't differentiated.
    """
    fronts = as_fronts(primals, None)

    def on_fronts(inputs: list[Any]) -> tuple[list[Any], list[Any]]:
        outputs, others = function(inputs)
        return as_fronts(outputs, fronts), as_fronts(others, fronts)

    return record(on_fronts, fronts)


def push(tape: Any, tangents: list[Any]) -> list[Any]:
    """A tangent for each output, from one for each primal."""
    return tape.push(tangents)  # type: ignore[no-any-return]


def pull(tape: Any, cotangents: list[Any]) -> list[Any]:
    """A cotangent for each primal, from one for each output."""
    return tape.pull(cotangents)  # type: ignore[no-any-return]


def push_forward(
    function: FlatFunction, primals: list[Any], tangents: list[Any]
) -> tuple[list[Any], list[Any], list[Any]]:
    """As `linearize`, with the outputs' tangents in place of a tape. Nothing need be kept."""
    outputs, others, tape = linearize(function, primals)
    return outputs, others, push(tape, tangents)


class TapePort(NamedTuple):
    """Describes one input or output of a tape."""

    shape: Shape
    dtype: DType
    device: Device
    maker: Maker

    @classmethod
    def of(cls, front: Any) -> "TapePort":
        return cls(front._extents, front.dtype, front._cell.device, maker(front))

    def make(self, node: UOp) -> Any:
        return self.maker(node, self.device)

    def seed(self, value: Any, name: str) -> UOp:
        """Convert a tangent or a cotangent for this port to a node.

        `name` is for error messages.
        """
        if isinstance(value, int | float) and not isinstance(value, np.generic):
            return expand(constant(value, self.dtype), self.shape)
        if not isinstance(value, Front):
            require_numeric(value)
            value = as_array(value, self.device)
        node: UOp = value.uop
        if value._cell.device is not self.device:
            raise ValueError(f"a {name} is on {value.device}, and its value on {self.device.name}")
        require_fit(name, node, self)
        return expand(node.cast(self.dtype), self.shape)


def require_fit(name: str, seed: Any, value: Any) -> None:
    """Raise unless a tangent or a cotangent has its value's shape, and a dtype that fits it."""
    if seed.shape != value.shape:
        given, needed = as_numbers(seed.shape), as_numbers(value.shape)
        raise ValueError(f"a {name} of shape {given} doesn't fit a value of shape {needed}")
    if seed.dtype.kind == "c" and value.dtype.kind != "c":
        raise TypeError(f"a {name} of {seed.dtype} doesn't fit a value of {value.dtype}")


def record(function: FlatFunction, primals: list[Any]) -> tuple[list[Any], list[Any], "GraphTape"]:
    """`linearize`, where there are only Tensors and Arrays."""
    for primal in primals:
        if primal.dtype.kind in "biu":
            raise TypeError(f"only floats have gradients, not {primal.dtype}")
    inputs, taps = [*map(TapePort.of, primals)], [tap(primal.uop) for primal in primals]
    with recording(True):
        results, others = function([port.make(node) for port, node in zip(inputs, taps)])
        roots = [result.uop for result in results]
        extras = [other.uop for other in others]
    tape = GraphTape(inputs, taps, [*map(TapePort.of, results)], roots)
    if others:
        others = _made([*map(TapePort.of, others)], extras, _is_nested(extras, taps))
    return _made(tape.outputs, roots, tape.is_seen(())), others, tape


def _is_nested(roots: Sequence[UOp], taps: Sequence[UOp]) -> bool:
    """Whether a gradient flows from the roots to anything but these taps."""
    own = set(taps)
    return mode.records and any(
        node.flags & GRAD and node not in own and not differentiable_sources(node)
        for node in toposort(*roots, sources=differentiable_sources)
    )


def _made(ports: Sequence[TapePort], nodes: Sequence[UOp], keeps_history: bool) -> list[Any]:
    return [port.make(x if keeps_history else detach(x)) for port, x in zip(ports, nodes)]


class GraphTape:
    """A tape as a graph: from a tap on each primal to the roots, which are the outputs' nodes."""

    def __init__(
        self, inputs: list[TapePort], taps: list[UOp], outputs: list[TapePort], roots: list[UOp]
    ) -> None:
        self.inputs, self.outputs, self._taps, self._roots = inputs, outputs, taps, roots
        self._is_nested = _is_nested(roots, taps)

    def is_seen(self, seeds: Sequence[UOp]) -> bool:
        """Whether an outer differentiation can see the results, which then need their history."""
        return mode.records and (self._is_nested or any(seed.flags & GRAD for seed in seeds))

    def push(self, tangents: Sequence[Any]) -> list[Any]:
        given = zip(self._taps, self.inputs, tangents)
        seeds = {node: port.seed(x, "tangent") for node, port, x in given if x is not None}
        with recording(is_seen := self.is_seen([*seeds.values()])):
            return _made(self.outputs, tangents_of(self._roots, seeds), is_seen)

    def pull(self, cotangents: Sequence[Any]) -> list[Any]:
        given = zip(self._roots, self.outputs, cotangents)
        seeds = [(root, port.seed(x, "cotangent")) for root, port, x in given if x is not None]
        lacks = mode.lacks
        with recording(is_seen := self.is_seen([seed for _, seed in seeds])):
            found = gradients(seeds, set(self._taps).__contains__)
            for node in found:
                note_mode(node.src[0], mode.lacks > lacks)
            return _made(self.inputs, [found.get(x) or zeros_like(x) for x in self._taps], is_seen)

    def split(self) -> tuple["ClosedPullback", list[Any]] | None:
        """`pull` as a closed function and the arrays that it needs."""
        if (parts := split_pullback(self._roots, self._taps)) is None:
            return None
        linear, residuals = parts
        kept = _made(self.inputs[:1] * len(residuals), residuals, self.is_seen(()))
        return ClosedPullback(linear, self.inputs, self.outputs), kept


class HostTape(ABC):
    """A tape that a routine has filled. It is pulled at once, with ndarrays and numbers."""

    @abstractmethod
    def pull(self, cotangents: Sequence[Any]) -> list[Any]: ...


class ClosedPullback:
    """The backward pass of a tape that outlives its trace, as a function of the residuals."""

    def __init__(self, linear: Subgraph, inputs: list[TapePort], outputs: list[TapePort]) -> None:
        self.linear, self.inputs, self.outputs = linear, inputs, outputs

    def bind(self, *residuals: Any) -> "StoredTape":
        return StoredTape(self, residuals)


class StoredTape(NamedTuple):
    """A tape as a replay returns it: a pullback, and the residuals. It supports only `pull`."""

    pullback: ClosedPullback
    residuals: tuple[Any, ...]

    def pull(self, cotangents: Sequence[Any]) -> list[Any]:
        inputs, outputs = self.pullback.inputs, self.pullback.outputs
        front = next((x for x in (*self.residuals, *cotangents) if isinstance(x, Front)), None)
        if front is not None:  # NumPy code may be pulled on another device than it ran on
            inputs, outputs = (
                [port._replace(device=front._cell.device) for port in ports]
                for ports in (inputs, outputs)
            )
        seeds = [port.seed(x, "cotangent") for port, x in zip(outputs, cotangents)]
        kept = [
            x if isinstance(x, Front) else as_array(x, inputs[0].device) for x in self.residuals
        ]
        found = self.pullback.linear.apply([*seeds, *[x.uop for x in kept]])
        return _made(inputs, found, mode.records)
