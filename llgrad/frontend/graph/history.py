"""Gradients through a replay.

A result that needs a gradient remembers the replay's inputs. Only if someone asks for the gradient
is the traced graph built again on those, and differentiated.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from llgrad.engine.buffer import Buffer, buffer_node
from llgrad.frontend.graph.sizes import SizeTape, bind
from llgrad.frontend.stops import GiveUp
from llgrad.ir.dtype import DType, convert
from llgrad.ir.func import close
from llgrad.ir.ops import Op, Shape
from llgrad.ir.uop import GRAD, UOp
from llgrad.ops.wrappers import Custom, RuleKind, detach
from llgrad.transforms.vjp import gradients, tap


def is_user_defined(node: UOp) -> bool:
    """Whether a node's gradient is a `Function`'s, whose context holds tensors of the trace."""
    return node.op is Op.CUSTOM and node.arg.kind is not RuleKind.PURE


class History:
    """A trace's graph as a closed `Func`, from which `backward` can rebuild any
    replay's history."""

    def __init__(
        self,
        roots: list[UOp],
        places: Mapping[Buffer, int],
        tape: SizeTape,
        varies: Callable[[Buffer], bool],
    ) -> None:
        """`places` maps each placeholder to its cell's position in the guard's list."""
        graph = close(roots, differentiable=True)
        if any(is_user_defined(node) for node in graph.nodes if node.buffer is None):
            raise GiveUp("a result's gradient goes through a Function")
        if any(varies(buffer) and buffer not in places for buffer in graph.buffers):
            raise GiveUp("a result's gradient needs an ndarray")
        self.cells = [places[buffer] for buffer in graph.buffers if buffer in places]
        count = itertools.count()
        # For each parameter, a position in `cells`, or else data that came from the host.
        self._inputs = [next(count) if buffer in places else buffer for buffer in graph.buffers]
        self._func, self._constants = graph.func, graph.constants
        self._floats = {at: tape.position(x.place) for at, x in graph.variables.items()}
        self._sizes = [*map(tape.position, tape.sizes)]

    def result(
        self, root: int, buffer: Buffer, shape: Shape, inputs: list[UOp], numbers: Sequence[Any]
    ) -> UOp:
        """The node for a root's value in one replay. `inputs` are the values of `self.cells`."""
        node = buffer_node(buffer, shape, GRAD)
        node.op, node.src = Op.CUSTOM, (buffer_node(buffer, shape), *inputs)
        node.arg = Custom(_differentiate, (self, root, tuple(numbers)))
        return node

    def rebuild(self, root: int, inputs: list[UOp], numbers: Sequence[Any]) -> UOp:
        def parameter(slot: int, dtype: DType, shape: Shape, flags: int) -> UOp:
            if isinstance(given := self._inputs[slot], Buffer):
                return buffer_node(given, shape)
            return inputs[given] if flags & GRAD else detach(inputs[given])

        constants = [
            convert(numbers[self._floats[at]], dtype) if at in self._floats else value
            for at, (value, dtype) in enumerate(self._constants)
        ]
        func = bind(self._func, [numbers[at] for at in self._sizes]) if self._sizes else self._func
        return func.apply(parameter, constants)[func.results[root]]


def _differentiate(
    node: UOp, gradient: UOp, history: History, root: int, numbers: Sequence[Any]
) -> list[UOp | None]:
    # Two inputs may be the same node, so each is wrapped in a tap that collects its own gradient.
    taps = [tap(x) if x.flags & GRAD else x for x in node.src[1:]]
    found = gradients([(history.rebuild(root, taps, numbers), gradient)], set(taps).__contains__)
    return [found.get(x) for x in taps]
