"""`Func`: a tensor graph that is closed over numbered parameters and constants.

A `Func` holds no buffer, so the engine can use it as a cache key, and a replay can keep one to
compute gradients later. `close` turns a graph into a `Func`, and `Func.apply` does the reverse.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from llgrad.ir.dtype import INT64, DType, Scalar
from llgrad.ir.graph import toposort
from llgrad.ir.index import Index, high, new_size
from llgrad.ir.ops import Op, Shape, Size, Variable
from llgrad.ir.uop import UOp

# An equation is (op, dtype, arg, flags, *sources). A source is either the position of another
# equation, or a one-element tuple of a dtype, which stands for the next lifted constant. A None
# among the starts of a SLICE or a PAD also stands for the next constant. The arg of a PARAM is
# (number, shape).
Equation: TypeAlias = tuple[Any, ...]

_CONST, _VAR, _PARAM, _SIZE = Op.CONST, Op.VAR, Op.PARAM, Op.SIZE
_CUSTOM, _LEAF, _SLICE, _PAD = Op.CUSTOM, Op.LEAF, Op.SLICE, Op.PAD
_FAR = 1 << 48  # beyond any offset


class Func(NamedTuple):
    """A graph as a flat list of equations, with its buffers and constants lifted out."""

    body: tuple[Equation, ...]  # sources first
    results: tuple[int, ...]  # positions in the body

    def sources(self, position: int) -> list[int]:
        return [source for source in self.body[position][4:] if type(source) is int]

    def apply(
        self,
        parameter: Callable[[int, DType, Shape, int], UOp],
        constants: Iterable[Scalar | Variable],
        make: Callable[[Op, DType, tuple[UOp, ...], Any, int], UOp] | None = None,
    ) -> list[UOp]:
        """Build a graph from the equations, and return the node of each.

        `parameter(number, dtype, shape, flags)` makes the node for a parameter. `constants` fills
        the lifted constants in order, and a `Variable` among them becomes a run-time scalar.
        `make(op, dtype, src, arg, flags)` builds every other node, and may return a simpler one.
        """
        nodes: list[UOp] = []
        given = iter(constants)
        for op, dtype, arg, flags, *sources in self.body:
            if op is _PARAM:
                nodes.append(parameter(arg[0], dtype, arg[1], flags))
                continue
            if op is _SIZE:
                nodes.append(arg)
                continue
            if op is _SLICE or op is _PAD:
                shape = nodes[sources[0]].shape if type(sources[0]) is int else ()
                arg = arg._replace(starts=tuple(_starts(op, arg, shape, given)))
            # One without its rule may list later equations, which it doesn't need.
            if op is _CUSTOM:
                sources = [x for x in sources if type(x) is not int or x < len(nodes)]
            src = tuple([nodes[x] if type(x) is int else _scalar(next(given), x) for x in sources])
            nodes.append(make(op, dtype, src, arg, flags) if make else UOp(op, dtype, src, arg))
        return nodes


def _scalar(value: Scalar | Variable, source: tuple[DType]) -> UOp:
    return UOp(_VAR if isinstance(value, Variable) else _CONST, source[0], (), value)


def _starts(op: Op, region: Any, shape: Shape, given: Iterator[Any]) -> Iterator[Size]:
    """The starts of a SLICE or a PAD, with the lifted ones filled in from `given`."""
    for start, step, count, extent in zip(*region, shape):
        if start is not None or not isinstance(start := next(given), Variable):
            yield start
        elif op is _PAD:
            yield new_size(start.slot, -_FAR, _FAR)
        else:
            reach = max(count - 1, 0) * step if isinstance(count, int) else 0
            yield new_size(start.slot, max(-reach, 0), max(high(extent) - 1 - max(reach, 0), 0))


class Closure(NamedTuple):
    """The result of `close`: a `Func`, with the buffers and constants that were lifted out."""

    func: Func
    nodes: list[UOp]  # one for each equation
    buffers: list[Any]  # one for each parameter
    constants: list[tuple[Scalar, DType]]  # each use of a number, and each offset, in order
    # For each constant that came from a trace's VAR: its position, and that VAR's arg.
    variables: dict[int, Any]
    node_uses: list[int]  # how many references the graph itself holds to each node
    buffer_uses: list[int]


def pending_sources(node: UOp) -> tuple[UOp, ...]:
    """The sources that computing `node` needs."""
    if node.buffer is not None:
        return ()
    return node.src[:1] if node.op is _CUSTOM else node.src


def all_sources(node: UOp) -> tuple[UOp, ...]:
    """As `pending_sources`, but with the inputs of gradient rules too."""
    return node.src if node.buffer is None else ()


def close(roots: Sequence[UOp], differentiable: bool = False) -> Closure:
    """Turn the pending graph under `roots` into a `Func` and its arguments.

    No root may be a CONST or a VAR. With `differentiable`, the `Func` keeps its gradient rules.
    """
    order = toposort(*roots, sources=all_sources if differentiable else pending_sources)
    nodes = [node for node in order if node.op is not _CONST and node.op is not _VAR]
    positions = {node: position for position, node in enumerate(nodes)}
    body, node_uses, buffer_uses = list[Equation](), [0] * len(nodes), list[int]()
    slots: dict[Any, int] = {}
    constants: list[tuple[Scalar, DType]] = []
    variables = {}
    for node in nodes:
        if (buffer := node.buffer) is not None:
            slot = slots.setdefault(buffer, len(slots))
            if slot == len(buffer_uses):
                buffer_uses.append(0)
            buffer_uses[slot] += 1
            body.append((_PARAM, node.dtype, (slot, node.shape), node.flags))
            continue
        if type(node) is Index:
            body.append((_SIZE, node.dtype, node, 0))
            continue
        op, arg = node.op, node.arg
        if op is _SLICE or op is _PAD:
            constants += [(start, INT64) for start in arg.starts if type(start) is int]
            starts = tuple([None if type(start) is int else start for start in arg.starts])
            arg = tuple.__new__(type(arg), (starts, *arg[1:]))
        elif (op is _CUSTOM or op is _LEAF) and not differentiable:
            arg = None
        equation = [op, node.dtype, arg, node.flags]
        for source in node.src:
            if (position := positions.get(source)) is not None:
                node_uses[position] += 1
                equation.append(position)
            elif source.op is _CONST:
                constants.append((source.arg, source.dtype))
                equation.append((source.dtype,))
            elif source.op is _VAR:
                variables[len(constants)] = source.arg
                constants.append((source.arg.value, source.dtype))
                equation.append((source.dtype,))
        body.append(tuple(equation))
    func = Func(tuple(body), tuple([positions[root] for root in roots]))
    return Closure(func, nodes, list(slots), constants, variables, node_uses, buffer_uses)
