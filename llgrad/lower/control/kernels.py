"""Sorts, selections and FFTs within a routine, which calls the kernels that a graph has for them.

A kernel gets copies of its operands, so that it shares no memory with other statements.
"""

from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

from llgrad.ir.dtype import INT64, POINTER, UINT8, DType, is_complex
from llgrad.ir.graph import substitute, toposort
from llgrad.ir.index import Index, as_index, high, low, new_size, plain, product
from llgrad.ir.ops import Op, Param, Size
from llgrad.ir.shape import numel
from llgrad.ir.uop import UOp
from llgrad.lower import pipeline
from llgrad.lower.backend import Backend
from llgrad.lower.choices import Choices
from llgrad.lower.complex import split_complex
from llgrad.lower.composite import keeps_kernel
from llgrad.lower.control.arrays import MAX_SORTED, Expander
from llgrad.lower.control.builder import MAX_EXTENT, RoutineBuilder
from llgrad.lower.control.facts import usual
from llgrad.lower.control.memory import View
from llgrad.lower.control.routine import Loop, NativeCall
from llgrad.lower.fourier import transform_of
from llgrad.lower.fusion.kernelize import Kernel
from llgrad.lower.kernel import scratch_bytes

ELEMENT_CYCLES = 8.0  # for planning: about what one phase takes for each element
MANY_ELEMENTS = 1024  # with fewer, loops compile sooner and do as well
LAUNCHED_TRANSFORM = 12_000  # real numbers: from here a launch, which fuses, repays its start


@dataclass(frozen=True)
class Phase:
    """A kernel's phase, as a function that a routine calls with a task, scratch and arguments."""

    node: UOp
    dtypes: tuple[DType, ...]  # of those
    cycles: float  # about what a task takes

    def __repr__(self) -> str:
        return "kernel"


class _Planned(NamedTuple):
    kernel: Kernel
    program: UOp


@lru_cache(32)  # a loop's body is traced several times
def _plan(root: UOp, backend: Backend) -> _Planned:
    (kernel,) = pipeline.lower_graph([root], backend).kernels
    return _Planned(kernel, split_complex(backend.plan(kernel.ast, Choices())))


def looks_up(node: UOp) -> bool:
    """Whether a node is a sort, a selection or a search."""
    return node.op is Op.ARGSORT or (node.op is Op.COMPOSITE and node.arg.composite.looks_up)


def row_length(node: UOp) -> Size:
    """The length of the rows that a sort, a selection or a search works on."""
    if node.op is Op.ARGSORT:
        return node.shape[-1]
    return node.arg.composite.domain(node.src)[1]["n"]  # type: ignore[no-any-return]


def _is_search(node: UOp) -> bool:
    return node.op is Op.COMPOSITE and node.arg.composite.is_search


def is_long(node: UOp) -> bool:
    """Whether a node sorts or scans rows that may be too long for a routine's own loops."""
    return looks_up(node) and not _is_search(node) and high(row_length(node)) > MAX_SORTED


def is_worth_calling(node: UOp, backend: Backend) -> bool:
    if transform_of(node):
        is_small = usual(numel(node.shape)) * (1 + is_complex(node.dtype)) < LAUNCHED_TRANSFORM
        return is_small and keeps_kernel(node.arg.composite, node.src, [0], backend)
    length, copied = row_length(node), usual(numel(node.src[0].shape))
    if 0 in node.shape or high(length) < 2:
        return False
    if node.op is Op.COMPOSITE and not node.arg.composite.has_kernel(node.src, [0], backend):
        return False
    if _is_search(node):
        return low(length) > 0 and usual(numel(node.shape)) >= max(MANY_ELEMENTS, copied // 4)
    return is_long(node) or copied >= MANY_ELEMENTS


def call_kernel(builder: RoutineBuilder, expander: Expander, backend: Backend, node: UOp) -> View:
    """Emit calls of the single kernel that computes a node. They are skipped if an extent is 0."""
    extents = dict.fromkeys([n for x in (node, *node.src) for n in x.shape if isinstance(n, Index)])
    sizes: dict[Size, Size] = {
        n: new_size(slot, max(low(n), 1), min(max(high(n), 2), MAX_EXTENT))
        for slot, n in enumerate(extents)
    }
    sources = {}
    for slot, x in enumerate(node.src):
        shape = tuple([sizes.get(n, n) for n in x.shape])
        sources[UOp(Op.PARAM, x.dtype, (), Param(slot, high(numel(shape)), shape))] = x
    kernel, program = _plan(node.replace((*sources,)), backend)  # type: ignore[arg-type]
    given = [next(n for n in extents if sizes[n] is size) for size in kernel.scalars]
    operands = [expander.stored(sources[x]) for x in kernel.reads]
    result = builder.allocate(node.dtype, node.shape)
    values = {
        x: builder.greatest(given[x.arg.slot - 1 - len(operands)], 1)
        for x in toposort(kernel.ast)
        if x.op is Op.SIZE
    }

    def known(size: Size) -> Size:
        return plain(substitute(as_index(size), {x: as_index(n) for x, n in values.items()}))

    def memory(nbytes: Size) -> UOp:
        return builder.allocate(UINT8, (known(nbytes),)).block.pointer

    arguments = [view.block.pointer for view in (result, *operands)]
    arguments += [*map(builder.value, given), *map(memory, program.arg.nbytes)]
    dtypes = tuple([x.dtype for x in arguments])
    cycles = ELEMENT_CYCLES * max([usual(numel(x.shape)) for x in (node, *node.src)])
    unless_empty = product([builder.least(n, 1) for n in extents])

    def run(function: UOp, task: Size, _: list[UOp]) -> None:
        words = [builder.value(task), memory(scratch_bytes(function.arg.node)), *arguments]
        builder.emit(NativeCall(builder.temporary(INT64), function, words))

    for phase in program.src:
        tasks = known(phase.arg.tasks)

        function = UOp(Op.CALL, POINTER, (), Phase(phase, dtypes, cycles / max(usual(tasks), 1)))
        builder.loop(tasks * unless_empty, partial(run, function))
        if isinstance(loop := builder.body[-1], Loop):
            loop.is_independent = True
    return result
