"""Counts a kernel's arithmetic and memory traffic, independently of its plan."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from llgrad.ir.dtype import FLOAT64, real_dtype
from llgrad.ir.graph import toposort
from llgrad.ir.index import Index, evaluate, high
from llgrad.ir.ops import ELEMENTWISE, Op
from llgrad.ir.uop import UOp
from llgrad.lower.kernel import axes_of
from llgrad.lower.procedure import find_call

_ARITHMETIC = ELEMENTWISE - {Op.CAST, Op.BITCAST} | {Op.RANGE_SCAN, Op.SOFTMAX}


class Work(NamedTuple):
    operations: int = 0  # `exp` counts as one, and a multiply-add as two
    nbytes: int = 0  # each element that is read or written counts once
    is_double: bool = False  # whether it computes in float64


def count_work(ast: UOp, sizes: Mapping[int, int] | None = None) -> Work:
    """Count a kernel's work. `sizes` gives run-time sizes by slot, or else their bounds count."""

    def points(axes: Iterable[Index]) -> int:
        return math.prod(
            high(x.extent) if sizes is None or x.ranges else evaluate(x.extent, sizes) for x in axes
        )

    nodes, operations = toposort(ast), 0
    touched: dict[tuple[Op, UOp], int] = {}
    for node in nodes:
        if node.op in _ARITHMETIC:
            operations += points(node.ranges) * (2 if node.op is Op.FMA else 1)
        elif node.op is Op.RANGE_REDUCE:
            operations += points(node.ranges.union(axes_of(node)))
        elif node.op is Op.RANGE_FOURIER:  # the customary count
            count = points(node.ranges - {node.src[2]}) * node.arg.length
            operations += round(count * math.log2(node.arg.length) * (2.5 if node.arg.real else 5))
        elif node.op in (Op.LOAD, Op.STORE):
            memory = node.src[0]
            count = touched.get((node.op, memory), 0) + points(node.ranges)
            touched[node.op, memory] = min(count, memory.arg.size)
    if call := find_call(ast):  # whose operations aren't known
        for memory, shape in zip(call.memories, call.shapes):
            counts = [high(n) if sizes is None else evaluate(n, sizes) for n in shape]
            touched[Op.CALL, memory] = math.prod(counts)
    nbytes = sum(count * memory.dtype.itemsize for (_, memory), count in touched.items())
    return Work(operations, nbytes, any(real_dtype(node.dtype) == FLOAT64 for node in nodes))
