"""Writes out a procedure's loops: inlined in a routine, or as a routine that a schedule calls."""

import ctypes
import itertools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from llgrad.ir.dtype import INT64, POINTER
from llgrad.ir.graph import substitute, toposort
from llgrad.ir.index import Index, as_index, as_value, plain
from llgrad.ir.ops import Op, Shape, Size
from llgrad.ir.uop import GRAD, UOp
from llgrad.lower.backend import Backend, Registers
from llgrad.lower.composite import expansion, operands_of
from llgrad.lower.control.arrays import Expander
from llgrad.lower.control.assignments import graph_sources
from llgrad.lower.control.builder import GREATEST, LEAST, RoutineBuilder
from llgrad.lower.control.facts import usual
from llgrad.lower.control.kernels import call_kernel, is_worth_calling, row_length
from llgrad.lower.control.memory import Layout, View, row_major, whole
from llgrad.lower.control.routine import (
    Access,
    Allocate,
    Check,
    Launch,
    Loop,
    NativeCall,
    Routine,
    Statement,
    Store,
    walk,
    without_dead_code,
)
from llgrad.lower.control.writer import LoopArray, LoopWriter
from llgrad.lower.fourier import transform_of
from llgrad.lower.kernel import find
from llgrad.lower.procedure import (
    HostProcedure,
    LoopProcedure,
    Procedure,
    ProcedureCall,
    is_procedure,
)

# What planning takes an extent that is an argument to be. How many threads run is decided later.
USUAL_EXTENT, USUAL_BATCH = 1000, 1 << 16
_PLAIN = (
    Access,
    Check,
    Allocate,
    Loop,
    NativeCall,
    Launch,
)  # a launch here writes only its own results


def write_procedure(
    builder: RoutineBuilder, registers: Registers, procedure: LoopProcedure, views: Sequence[View]
) -> None:
    """Emit the loops for a whole batch. The views are of the operands, and then of the results."""
    writer, labels = LoopWriter(builder, registers), procedure.labels
    ranks = [len(x.shape) - len(own) for x, own in zip(views, (*labels.operands, *labels.results))]
    batch = views[-1].shape[: ranks[-1]]

    def item(view: View, rank: int, point: Shape) -> LoopArray:
        at = [0 if n == 1 else i for i, n in zip(point[len(point) - rank :], view.shape)]
        first = view.element(at).subscripts
        return LoopArray(writer, View(view.layout, view.shape[rank:], first, view.steps[rank:]))

    def enter(point: Shape) -> None:
        if len(point) == len(batch):
            procedure.loops(writer, *[item(x, rank, point) for x, rank in zip(views, ranks)])
        else:
            for index in writer.each(batch[len(point)], unrolled=1):
                enter((*point, index))

    enter(())


def _host_call(procedure: HostProcedure, views: Sequence[View]) -> Launch:
    """A statement that calls a host procedure. Each view must cover its whole block."""
    words = [x for view in views for x in (view.block.pointer, *map(as_value, view.shape))]
    kinds, count = [(x.dtype, len(x.shape)) for x in views], len(procedure.labels.operands)
    read = (ctypes.c_int64 * len(words)).from_address

    def run(address: int) -> None:
        given, arrays = iter(read(address)[:]), []
        for dtype, rank in kinds:
            pointer, *shape = itertools.islice(given, 1 + rank)
            face = {
                "version": 3,
                "shape": (*shape,),
                "typestr": dtype.str,
                "data": (pointer, False),
            }
            arrays.append(np.asarray(SimpleNamespace(__array_interface__=face)))
        procedure.run(arrays[:count], arrays[count:])

    return Launch(run, words, [])


def is_opaque(node: UOp) -> bool:
    """Whether a node is a procedure whose statements are emitted as constants in a derivative."""
    return is_procedure(node) and node.arg.composite.is_opaque([*map(usual, node.src[0].shape)])


def is_substitution(procedure: Procedure, operands: Sequence[UOp]) -> bool:
    """Whether it solves for one changing vector with constant factors, so its tape is small."""
    *factors, b = operands
    has_vector = procedure.is_solve and b.shape[-1] == 1 and b.flags & GRAD
    return bool(has_vector) and not any(x.flags & GRAD for x in factors)


class Inliner:
    """Replaces the composites in a routine's array statements by statements or simpler nodes."""

    def __init__(
        self,
        builder: RoutineBuilder,
        expander: Expander,
        backend: Callable[[], Backend],
        admit: Callable[[Procedure], None],
        with_rule: Callable[[UOp], UOp],
    ) -> None:
        """`admit` raises if this routine can't hold a procedure.

        `with_rule` gives a reduction the derivatives that it has in a graph.
        """
        self._builder, self._expander = builder, expander
        self._backend, self._admit, self._with_rule = backend, admit, with_rule
        self._plain: set[UOp] = set()  # nodes that have none below them
        self._results: dict[tuple[Any, tuple[UOp, ...]], list[View]] = {}
        self._end: tuple[list[Statement], int] = [], 0  # of the statements when those last held

    def inlined(self, root: UOp) -> UOp:
        """An equal node without composites. Procedures and long sorts are emitted at once."""
        new: dict[UOp, UOp] = {}
        for node in toposort(root, sources=self._sources):
            if node.op is Op.COMPOSITE:
                new[node] = self._value(node, tuple([new.get(x, x) for x in operands_of(node)]))
            elif node.op is Op.ARGSORT and self._sources(node):
                sort = node.replace(tuple([new.get(x, x) for x in node.src]))
                new[node] = self._called(sort) if self._is_called(sort) else sort
            elif node.op is Op.REDUCE and node.flags & GRAD and self._sources(node):
                new[node] = self._with_rule(node.replace(tuple([new.get(x, x) for x in node.src])))
            elif not new.keys().isdisjoint(self._sources(node)):
                new[node] = node.replace(tuple([new.get(x, x) for x in node.src]))
            self._plain.add(new.get(node, node))
        return new.get(root, root)

    def _sources(self, node: UOp) -> tuple[UOp, ...]:
        if node.op is Op.COMPOSITE:
            return operands_of(node)
        return () if node in self._plain else graph_sources(node)

    def _value(self, node: UOp, operands: tuple[UOp, ...]) -> UOp:
        (composite, at), backend, builder = node.arg, self._backend(), self._builder
        if transform_of(node):
            # If not called, it has loops of its own in its statement, which may become a launch.
            node = node.replace(operands)
            is_called = backend is backend.host and self._is_called(node)
            return self._called(node) if is_called else node
        if composite.looks_up and not (composite.is_search or composite.labels.results[at]):
            builder.check(builder.at_most(1, row_length(node)), "it selects from an empty row")
        if composite.looks_up and self._is_called(node.replace(operands)):
            return self._called(node.replace(operands))
        if not (composite.is_procedure and composite.has_kernel(operands, [at], backend)):
            return self.inlined(expansion(node, operands))
        is_constant = is_opaque(node) and not is_substitution(composite, operands)
        if not (builder.needs_gradient and is_constant):
            return self._result(composite, operands, at)
        builder.needs_gradient = False  # a series around it has its derivatives
        try:
            return self._result(composite, tuple(map(_constant, operands)), at)
        finally:
            builder.needs_gradient = True

    def _result(self, procedure: Procedure, operands: tuple[UOp, ...], at: int) -> UOp:
        if not self._has_results(key := (procedure, operands)):
            self._results[key] = self._compute(procedure, operands)
        return self._expander.read(self._results[key][at])

    def _compute(self, procedure: Procedure, operands: tuple[UOp, ...]) -> list[View]:
        self._admit(procedure)
        builder, places = self._builder, range(len(procedure.labels.results))
        is_hosts = isinstance(procedure, HostProcedure)
        views = [*map(self._expander.stored if is_hosts else self._view, operands)]
        nodes = [procedure.result(operands, at) for at in places]
        results = [builder.allocate(node.dtype, node.shape) for node in nodes]
        if isinstance(procedure, HostProcedure):
            builder.emit(_host_call(procedure, views + results))
        elif isinstance(procedure, LoopProcedure):
            registers = self._backend().registers or Registers()
            write_procedure(builder, registers, procedure, views + results)
        return results

    def _is_called(self, node: UOp) -> bool:
        is_able = not self._builder.needs_gradient and node.buffer is None
        return is_able and is_worth_calling(node, self._backend().host)

    def _called(self, node: UOp) -> UOp:
        if not self._has_results(key := (node.arg, node.src)):
            host = self._backend().host
            self._results[key] = [call_kernel(self._builder, self._expander, host, node)]
        return self._expander.read(self._results[key][0])

    def _has_results(self, key: tuple[Any, tuple[UOp, ...]]) -> bool:
        """Whether a procedure's results are still valid.

        A write to older memory discards them all.
        """
        (body, count), builder = self._end, self._builder
        since = list(walk(body[count:]))
        made = {x.block for x in since if isinstance(x, Allocate)}
        written = {x.element.layout.block for x in since if isinstance(x, Store)}
        is_plain = all(isinstance(x, _PLAIN) for x in body[count:])
        if body is not builder.body or not is_plain or not written <= made:
            self._results.clear()
        self._end = builder.body, len(builder.body)
        return key in self._results

    def _view(self, node: UOp) -> View:
        if node.op is Op.PERMUTE and node.buffer is None:
            return self._view(node.src[0]).permuted(node.arg)
        return self._expander.memory(node) or self._expander.stored(node)


def _constant(x: UOp) -> UOp:
    return UOp(Op.DETACH, x.dtype, (x,)) if x.flags & GRAD else x


class StepRoutine(NamedTuple):
    """The routine for a KERNEL that is a procedure's CALL."""

    routine: Routine
    sources: list[UOp]  # the kernel's PARAM or SIZE for each input
    atoms: dict[UOp, UOp]  # for each of those SIZEs, what stands for it in the routine

    def in_kernel(self, size: Size) -> Size:
        """One of the routine's sizes that depends only on its inputs, in the kernel's terms."""
        return plain(substitute(as_index(size), {y: x for x, y in self.atoms.items()}))


def step_routine(call: ProcedureCall, registers: Registers) -> StepRoutine:
    assert isinstance(call.procedure, LoopProcedure)
    builder = RoutineBuilder(lambda node: (LEAST, GREATEST), lambda reason: (reason,))
    blocks = {x: builder.block(builder.input(POINTER)) for x in dict.fromkeys(call.memories)}
    atoms: dict[UOp, UOp] = {}
    for size in find(Op.SIZE, toposort(*[as_index(n) for shape in call.shapes for n in shape])):
        assert isinstance(size, Index)
        guess = USUAL_BATCH if size in call.batch else USUAL_EXTENT
        atoms[size] = builder.atom(builder.input(INT64), size.low, size.high, guess)
    views = []
    for memory, given in zip(call.memories, call.shapes):
        shape = tuple([plain(substitute(as_index(n), atoms)) for n in given])
        views.append(whole(Layout(blocks[memory], memory.dtype, 0, row_major(shape)), shape))
    write_procedure(builder, registers, call.procedure, views)
    routine = without_dead_code(Routine(builder.inputs, builder.body, [], builder.blocks, []))
    return StepRoutine(routine, [*blocks, *atoms], atoms)
