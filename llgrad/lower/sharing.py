"""Kernels that differ only in constants become one kernel with run-time arguments.

An unrolled loop over `x[t]` would otherwise compile once for each step.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence

from llgrad.ir.dtype import INT64
from llgrad.ir.graph import toposort
from llgrad.ir.index import as_index, new_size, plain, terms
from llgrad.ir.ops import Op, Variable
from llgrad.ir.uop import FALSE, TRUE, UOp, const
from llgrad.lower.kernel import axes_of
from llgrad.lower.kernelize import Kernel

VARIANTS = 2  # this many are compiled with their constants, which makes slightly better code
MAX_SCALARS = 64  # OpenCL promises room for only 128 arguments

_INDEX_SOURCE = {Op.LOAD: 1, Op.STORE: 1, Op.NONNEGATIVE: 0}


def share_kernels(kernels: Sequence[Kernel]) -> list[Kernel]:
    result = list(kernels)
    similar = defaultdict(list)
    for at, (ast, writes, reads, scalars) in enumerate(kernels):
        similar[axes_of(ast), len(writes), len(reads), len(scalars)].append(at)
    for candidates in similar.values():
        if len({kernels[at].ast for at in candidates}) <= VARIANTS:
            continue
        families: dict[UOp, dict[int, tuple[UOp, ...]]] = defaultdict(dict)
        for at in candidates:
            general = _generalize(kernels[at], None, 1 << 62)
            families[general.ast][at] = general.scalars[len(kernels[at].scalars) :]
        for family in families.values():
            columns = list(zip(*family.values()))
            varying = {at for at, column in enumerate(columns) if len(set(column)) > 1}
            scalars = kernels[next(iter(family))].scalars
            if len(set(family.values())) > VARIANTS and len(varying) + len(scalars) <= MAX_SCALARS:
                sizes = [abs(x.arg) for at in varying for x in columns[at] if x.dtype == INT64]
                bound = 1 << max(24, max(sizes, default=0).bit_length())
                for at in family:
                    result[at] = _generalize(kernels[at], varying, bound)
    return result


def _generalize(original: Kernel, chosen: Collection[int] | None, bound: int) -> Kernel:
    """Turn constants and constant offsets into arguments: the `chosen` in order, or all."""
    scalars = list(original.scalars)
    first = len(original.writes) + len(original.reads)
    seen = -1

    def slot_for(value: UOp) -> int | None:
        nonlocal seen
        seen += 1
        if chosen is not None and seen not in chosen:
            return None
        scalars.append(value)
        return first + len(scalars) - 1

    new: dict[UOp, UOp] = {}
    for node in toposort(original.ast):
        sources = [new[source] for source in node.src]
        for at, source in enumerate(node.src):
            if source.op is Op.CONST and source not in (TRUE, FALSE):
                if (slot := slot_for(source)) is not None:
                    sources[at] = UOp(Op.VAR, source.dtype, (), Variable(slot))
            elif at == _INDEX_SOURCE.get(node.op):
                offset = terms(plain(source)).get((), 0)
                if (slot := slot_for(const(offset, INT64))) is not None:
                    variable = new_size(slot, -bound, bound)
                    sources[at] = as_index(plain(sources[at]) - offset + variable)
        new[node] = node.replace(tuple(sources))
    return original._replace(ast=new[original.ast], scalars=tuple(scalars))
