"""The parts of a kernel-stage graph: how to build them and how to take them apart."""

import math
from collections.abc import Iterable, Sequence
from typing import cast

from llgrad.ir.dtype import COMPLEX64, COMPLEX128, FLOAT32, FLOAT64, VOID, DType, is_inexact
from llgrad.ir.graph import toposort
from llgrad.ir.index import Index, as_index, high, plain, ravel
from llgrad.ir.ops import MemoryAccess, Op, Param, Size
from llgrad.ir.shape import numel
from llgrad.ir.uop import TRUE, UOp
from llgrad.lower.procedure import find_call

WIDER = {FLOAT32: FLOAT64, COMPLEX64: COMPLEX128}  # for a long sum that can't be blocked


def param(slot: int, dtype: DType, size: int) -> UOp:
    return UOp(Op.PARAM, dtype, (), Param(slot, size))


def param_for(slot: int, node: UOp) -> UOp:
    """The memory that holds a tensor-stage node."""
    return param(slot, node.dtype, high(numel(node.shape)))


def load(memory: UOp, index: Size, mask: UOp = TRUE) -> UOp:
    return UOp(Op.LOAD, memory.dtype, (memory, as_index(index), mask), MemoryAccess())


def store(memory: UOp, index: Size, value: UOp) -> UOp:
    return UOp(Op.STORE, VOID, (memory, as_index(index), TRUE, value), MemoryAccess())


def fold(combine: Op, value: UOp, axes: Sequence[Index]) -> UOp:
    """Reduce a value over some ranges. With no ranges, there is no RANGE_REDUCE."""
    if not axes:
        return value.src[0] if combine is Op.ARGEXTREME else value
    return UOp(Op.RANGE_REDUCE, value.dtype, (value, *axes), combine)


def is_inexact_sum(node: UOp) -> bool:
    """Whether a reduction or a scan adds floats, so that its order decides its rounding error."""
    return node.arg is Op.ADD and is_inexact(node.dtype)


def kernel(axes: Sequence[Index], stores: Sequence[UOp], serial: Iterable[Index] = ()) -> UOp:
    return UOp(Op.KERNEL, VOID, (*axes, *stores), tuple(sorted(axis.arg for axis in serial)))


def axes_of(binder: UOp) -> tuple[Index, ...]:
    """The ranges that a KERNEL or a reduction runs over, outermost first."""
    sources = binder.src[1:] if binder.op is Op.RANGE_REDUCE else binder.src
    return cast(tuple[Index, ...], tuple([node for node in sources if node.op is Op.RANGE]))


def stores_of(ast: UOp) -> tuple[UOp, ...]:
    return tuple([node for node in ast.src if node.op is Op.STORE])


def count_results(ast: UOp) -> int:
    """How many of a kernel's first arguments it writes."""
    call = find_call(ast)
    return len(call.memories) - call.operand_count if call else len(stores_of(ast))


def serial_axes(ast: UOp) -> tuple[Index, ...]:
    """The ranges that must run in order, because their points may store to the same place."""
    return tuple([axis for axis in axes_of(ast) if axis.arg in ast.arg])


def address(access: UOp) -> Size:
    """The index of a LOAD or a STORE."""
    return plain(access.src[1])


def points(axes: Iterable[Index]) -> int:
    """An upper bound on the number of points that some ranges have."""
    return math.prod(high(axis.extent) for axis in axes)


def flat_index(axes: Sequence[Index]) -> Size:
    """The row-major position of a point of some ranges."""
    return ravel(axes, tuple([axis.extent for axis in axes]))


def padded_index(axes: Sequence[Index]) -> Size:
    """As `flat_index`, in memory that is laid out for each range's largest extent."""
    return ravel(axes, tuple([high(axis.extent) for axis in axes]))


def level(*roots: UOp) -> list[UOp]:
    """The nodes under `roots` that are outside any reduction, and those reductions themselves."""
    return toposort(*roots, sources=lambda node: () if node.op is Op.RANGE_REDUCE else node.src)


def find(op: Op, nodes: Iterable[UOp]) -> list[UOp]:
    return [node for node in nodes if node.op is op]


def arguments(ast: UOp) -> dict[int, UOp]:
    """The PARAM, VAR or SIZE for each slot that is used."""
    return {n.arg.slot: n for n in toposort(ast) if n.op in (Op.PARAM, Op.VAR, Op.SIZE)}


def scratch_bytes(loops: UOp) -> int:
    areas = find(Op.SCRATCH, toposort(loops))
    return max((x.arg.offset + x.arg.length * x.dtype.itemsize for x in areas), default=0)


def kernel_name(ast: UOp) -> str:
    """A short description: the kind of kernel, its extents, and those of its reductions."""
    if call := find_call(ast):
        return call.name
    nodes = toposort(ast)
    kinds = dict.fromkeys((Op.RANGE_ARGSORT, Op.RANGE_SORT), "sort")
    kinds |= {Op.RANKED: "select", Op.NTH: "nonzero", Op.BISECT: "search"}
    kinds |= {Op.RANGE_SCAN: "scan", Op.RANGE_REDUCE: "reduce", Op.RANGE_FOURIER: "fft"}
    kind = next((name for op, name in kinds.items() if find(op, nodes)), "map")
    shapes = [axes_of(binder) for binder in (ast, *find(Op.RANGE_REDUCE, nodes))]
    return "_".join(
        [kind, *["x".join(str(axis.extent) for axis in axes) or "1" for axes in shapes]]
    )
