"""Gradients through a replay.

A result that needs a gradient remembers the replay's inputs. Only if someone asks for the gradient
is the traced graph built again on those, and differentiated.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from llgrad.engine.buffer import Buffer, buffer_node
from llgrad.frontend.graph.sizes import SizeTape, bind
from llgrad.frontend.stops import GiveUp
from llgrad.ir.graph import toposort
from llgrad.ir.index import Index
from llgrad.ir.ops import Op, Shape
from llgrad.ir.uop import GRAD, UOp, const
from llgrad.ops.wrappers import Custom, detach
from llgrad.tensor import Function
from llgrad.tensor.backward import gradients


def is_user_defined(node: UOp) -> bool:
    """Whether a node's gradient is a `Function`'s, whose context holds tensors of the trace."""
    return node.op is Op.CUSTOM and node.arg.rule.__module__ == Function.__module__


def _sources(node: UOp) -> tuple[UOp, ...]:
    return node.src if node.buffer is None else ()


class History:
    """A traced graph as a list of steps, which holds none of the placeholders."""

    def __init__(
        self,
        roots: list[UOp],
        places: Mapping[Buffer, int],
        tape: SizeTape,
        varies: Callable[[Buffer], bool],
    ) -> None:
        floats, self._sizes = tape.constants, [*map(tape.position, tape.sizes)]
        nodes = toposort(*roots, sources=_sources)
        positions = {node: position for position, node in enumerate(nodes)}
        self.cells = sorted({places[x.buffer] for x in nodes if x.buffer in places})
        slots = {place: slot for slot, place in enumerate(self.cells)}
        self._roots = [positions[root] for root in roots]
        self._steps: list[tuple[str, Any]] = []
        for node in nodes:
            if is_user_defined(node):
                raise GiveUp("a result's gradient goes through a Function")
            if node.buffer in places:
                self._steps.append(("input", (slots[places[node.buffer]], node.flags & GRAD)))
            elif node in floats:
                self._steps.append(("float", (tape.position(floats[node]), node.dtype)))
            elif isinstance(node, Index):
                self._steps.append(("node", node))
            elif node.buffer is not None:
                if varies(node.buffer):
                    raise GiveUp("a result's gradient needs an ndarray")
                self._steps.append(("node", buffer_node(node.buffer, node.shape)))
            else:
                sources = [positions[source] for source in node.src]
                self._steps.append(("operation", (node.op, node.dtype, sources, node.arg)))

    def result(
        self, root: int, buffer: Buffer, shape: Shape, inputs: list[UOp], floats: Sequence[Any]
    ) -> UOp:
        """The node for a root's value in one replay. `inputs` are the values of `self.cells`."""
        node = buffer_node(buffer, shape, GRAD)
        node.op, node.src = Op.CUSTOM, (buffer_node(buffer, shape), *inputs)
        node.arg = Custom(_differentiate, (self, root, tuple(floats)))
        return node

    def rebuild(self, root: int, inputs: list[UOp], floats: Sequence[Any]) -> UOp:
        nodes: list[UOp] = []
        for kind, step in self._steps[: self._roots[root] + 1]:
            if kind == "input":
                nodes.append(inputs[step[0]] if step[1] else detach(inputs[step[0]]))
            elif kind == "float":
                nodes.append(const(floats[step[0]], step[1]))
            elif kind == "node":
                nodes.append(step)
            else:
                op, dtype, sources, arg = step
                nodes.append(UOp(op, dtype, tuple([nodes[at] for at in sources]), arg))
        return bind(nodes[-1:], [floats[at] for at in self._sizes])[0] if self._sizes else nodes[-1]


def _differentiate(
    node: UOp, gradient: UOp, history: History, root: int, floats: Sequence[Any]
) -> list[UOp | None]:
    # Two inputs can be one node, so each gets a node of its own where its gradient is read off.
    taps = [
        UOp(Op.CUSTOM, x.dtype, (x, x), Custom(_onward, (slot,))) if x.flags & GRAD else x
        for slot, x in enumerate(node.src[1:])
    ]
    found = gradients(history.rebuild(root, taps, floats), gradient, set(taps).__contains__)
    return [found.get(tap) for tap in taps]


def _onward(node: UOp, gradient: UOp, slot: int) -> tuple[UOp]:
    return (gradient,)
