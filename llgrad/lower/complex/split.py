"""Splits the complex values of a kernel's loops into pairs of real ones.

Parameters stay interleaved, so a vector of them is two whole vectors and two shuffles. Scratch
memory, which nothing else sees, becomes a plane for each part and needs none.
"""

from llgrad.ir.dtype import VOID, is_complex, real_dtype
from llgrad.ir.graph import toposort
from llgrad.ir.index import Index, plain
from llgrad.ir.ops import ELEMENTWISE, Op
from llgrad.ir.uop import UOp, complex_of
from llgrad.lower.complex.operations import on_parts
from llgrad.lower.loops.access import permuted_mask
from llgrad.lower.loops.builder import index_node, plane_bytes
from llgrad.lower.loops.vectors import shuffle, splat
from llgrad.lower.machine import lanes_of


def split_complex(program: UOp) -> UOp:
    nodes = toposort(program)
    if not any(is_complex(node.dtype) for node in nodes):
        return program
    splitter = _Splitter()
    for node in nodes:
        splitter.new[node] = splitter.rewritten(node)
    return splitter.new[program]


def _block(statements: list[UOp]) -> UOp:
    return UOp(Op.BLOCK, VOID, tuple(statements))


class _Splitter:
    def __init__(self) -> None:
        self.new: dict[UOp, UOp] = {}  # a complex value becomes a COMPLEX node
        self._loads: dict[UOp, list[UOp]] = {}

    def _parts(self, node: UOp) -> tuple[UOp, ...]:
        return self.new[node].src if is_complex(node.dtype) else (self.new[node],)

    def _vectors(self, node: UOp, lanes: int) -> list[UOp]:
        return [splat(part, lanes) for part in self._parts(node)]

    def rewritten(self, node: UOp) -> UOp:
        op, src = node.op, node.src
        if op is Op.BLOCK:  # which also lists values, to have them computed or loaded there
            return _block([y for x in src for y in self._loads.get(x) or self._parts(x)])
        if op is Op.FOR:
            return UOp(op, VOID, tuple([part for x in src for part in self._parts(x)]), node.arg)
        if op is Op.RESULT:
            at = sum(len(self._parts(carry)) for carry in src[0].src[4 : 4 + node.arg])
            loop, part = (self.new[src[0]],), real_dtype(node.dtype)
            first = UOp(op, part, loop, at)
            return first if part == node.dtype else complex_of(first, UOp(op, part, loop, at + 1))
        if op in (Op.LOAD, Op.STORE, Op.PREFETCH) and is_complex(src[0].dtype):
            return self._access(node)
        if op in ELEMENTWISE and any(is_complex(x.dtype) for x in (node, *src)):
            value = on_parts(UOp(op, node.dtype, tuple([self.new[x] for x in src]), node.arg))
            return value if is_complex(node.dtype) else splat(value, lanes_of(node))
        if not is_complex(node.dtype):
            return node.replace(tuple([self.new[x] for x in src]))
        return complex_of(*[self._part(node, at) for at in (0, 1)])

    def _part(self, node: UOp, at: int) -> UOp:
        """The real or the imaginary part of memory, a carry or a rearranged vector."""
        op, arg, dtype = node.op, node.arg, real_dtype(node.dtype)
        if op is Op.PARAM:
            arg = arg._replace(size=2 * arg.size)
        elif op is Op.SCRATCH:
            arg = arg._replace(offset=arg.offset + at * plane_bytes(dtype, arg.length))
        elif op is Op.CARRY and at:
            arg = arg._replace(number=-arg.number)
        return UOp(op, dtype, tuple([self._vectors(x, lanes_of(x))[at] for x in node.src]), arg)

    def _access(self, node: UOp) -> UOp:
        op, memories, index = node.op, self._parts(node.src[0]), self.new[node.src[1]]
        is_interleaved = node.src[0].op is Op.PARAM
        lanes = 1 if op is Op.PREFETCH else node.arg.lanes
        is_shuffled = is_interleaved and lanes > 1 and not index.shape
        indices = [index, index]
        if is_interleaved:
            twice = plain(index) * 2 if isinstance(index, Index) else index * 2
            indices = [index_node(twice), index_node(twice + (lanes if is_shuffled else 1))]
        if op is Op.PREFETCH:
            places = list(zip(memories, indices))[: 1 if is_interleaved else 2]
            return _block([node.replace(place) for place in places])
        masks, halves = [self.new[node.src[2]]] * 2, (range(lanes), range(lanes, 2 * lanes))
        if is_shuffled:
            masks = [permuted_mask(masks[0], [at // 2 for at in half]) for half in halves]
        operands = list(zip(memories, indices, masks))
        if op is Op.STORE:
            values = self._vectors(node.src[3], lanes)
            if is_shuffled:
                values = [shuffle(values, [at // 2 + at % 2 * lanes for at in x]) for x in halves]
            return _block([node.replace((*x, value)) for x, value in zip(operands, values)])
        values = self._loads[node] = [UOp(op, x[0].dtype, x, node.arg) for x in operands]
        if is_shuffled:
            values = [shuffle(values, range(part, 2 * lanes, 2)) for part in (0, 1)]
        return complex_of(*values)
