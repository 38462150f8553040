"""Splits a routine between the host and a device: independent loops become kernels.

What is left is an ordinary routine for the host. It has two more inputs, a C function and that
function's first argument, through which it makes *requests*. Those launch the kernels, and keep
the host's copy of each block and the device's in agreement.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from enum import IntEnum, auto
from typing import Any, NamedTuple

from llgrad.ir.dtype import FLOAT64, INT64, POINTER, SIGNED, is_float
from llgrad.ir.graph import toposort
from llgrad.ir.index import Index, as_value, high
from llgrad.ir.ops import Op, Size
from llgrad.ir.uop import UOp, const
from llgrad.lower.control import routine as ir
from llgrad.lower.control.builder import select
from llgrad.lower.control.dependence import obstacle
from llgrad.lower.control.memory import Block, may_overlap, origins
from llgrad.lower.control.plans import LoopPlan
from llgrad.lower.control.routine import Loop, Statement, walk

LEAST_WORK = 256  # iterations, with those of inner loops. The host does fewer before a launch would
FEW_ITEMS = 256  # with fewer, a loop stays on the host if a loop within it has many more
MAX_SCRATCH = 1 << 16  # bytes of one array that a work-item makes
MAX_CAPTURED = 56  # values that a kernel takes: some drivers allow only 1,024 bytes of arguments
_OWN_NUMBERS = 1 << 29  # the temporaries that this pass adds are numbered from here
_REFUSED = ("a kernel has failed a check", None, 0)


class Request(IntEnum):
    """The function's second argument. It gives 0, unless the routine must stop."""

    NEW = auto()  # (pointer, bytes, whether the host writes with no more requests)
    FETCH = auto()  # (pointer, whether to write): the host is about to use any of a block
    READ = auto()  # (pointer, offset, bytes): the host is about to read these
    WROTE = auto()  # (pointer, offset, bytes)
    LAUNCH = auto()  # (kernel, the stop of each loop of its nest, each value that it captures)


class KernelPlan(LoopPlan):
    def __str__(self) -> str:
        return f"{self.reason} ({self.file}:{self.line})"


class Launched(NamedTuple):
    """A nest of loops that becomes one kernel, with a work-item for each innermost iteration."""

    nest: list[Loop]
    captured: list[UOp]
    written: list[UOp]  # the pointers among those


class Offloader:
    """Rewrites a routine for the host."""

    def __init__(self, routine: ir.Routine, has_float64: bool) -> None:
        statements, self._has_float64 = list(walk(routine.body)), has_float64
        self._origins = {block.pointer: set(origins(block)) for block in routine.blocks}
        self.written, self.kernels = self._stored(routine.body), list[Launched]()
        self.notes: dict[Any, LoopPlan] = {}
        sizes = {x.block: x.nbytes for x in statements if isinstance(x, ir.Allocate)}
        loaded = [x.value for x in statements if isinstance(x, ir.Load)]
        lists = {y for x in loaded for y in self._origins.get(x, ())}
        lists |= {block for block, nbytes in sizes.items() if nbytes is None}
        aliased = {x for x in routine.blocks if x.overlaps and self.written & {x, *x.overlaps}}
        self._hosts_own = lists | aliased
        self._chosen: set[Loop] = set()
        self._choose(routine.body)
        self._mirrored = self._used(list(self._chosen))
        self._add_small(routine.body, frozenset(self._mirrored))
        if any(not isinstance(sizes.get(x, 0), int) for x in self._mirrored):
            # Such memory moves, and a block that meets it at a label may get its old address.
            self._mirrored |= {y for x in routine.blocks if x.sources for y in origins(x)}
        self._mirrored = (self._mirrored | {x for x in routine.blocks if x.is_input}) - lists
        self.results = [at for at, x in enumerate(routine.outputs) if self._is_mirrored(x)]
        self._numbers, self._calls = itertools.count(_OWN_NUMBERS), list[ir.NativeCall]()
        for dtype in (POINTER, INT64):
            routine.inputs.append(ir.temporary(-1 - len(routine.inputs), dtype))
        self._function, self._context = routine.inputs[-2:]
        routine.body = self._rewrite(routine.body, is_fetched=False)
        self.arity = max([len(x.arguments) for x in self._calls], default=0)
        for call in self._calls:
            call.arguments += [const(0, INT64)] * (self.arity - len(call.arguments))

    def _stored(self, body: list[Any]) -> set[Block]:
        stores = [x for x in walk(body) if isinstance(x, ir.Store)]
        given = [y for x in walk(body) for y in _memories(x)]
        stored = {y for x in stores for y in origins(x.element.layout.block)}
        return stored.union(*[self._origins[pointer] for pointer in given])

    def _used(self, loops: list[Loop]) -> set[Block]:
        return {y for loop in loops for x in _captured(loop) for y in self._origins.get(x, ())}

    def _is_mirrored(self, pointer: UOp) -> bool:
        return not self._mirrored.isdisjoint(self._origins.get(pointer, ()))

    # Which loops become kernels

    def _obstacle(self, loop: Loop) -> str | None:
        if reason := obstacle(loop):
            return reason
        if any(map(_memories, walk(loop.body))):
            return "it sorts or selects"
        if loop.carries:
            return "each iteration needs a value from the one before"
        statements = list(walk(loop.body))
        sizes = [x.nbytes for x in statements if isinstance(x, ir.Allocate)]
        if None in sizes or self._used([loop]) & self._hosts_own:
            return "it uses a list, or arrays that overlap"
        if any(high(nbytes or 0) > MAX_SCRATCH for nbytes in sizes):
            return "it makes an array that may be large"
        nodes = toposort(*[value for x in statements for value in ir.values_of(x)])
        if not self._has_float64 and any(node.dtype == FLOAT64 for node in nodes):
            return "the device has no float64"
        return "it uses too many values" if len(_captured(loop)) > MAX_CAPTURED else None

    def _choose(self, body: list[Statement]) -> float:
        """Choose the loops of a body that become kernels, and return the most work-items of any."""
        most = 0.0
        for loop in [x for x in body if isinstance(x, Loop)]:
            reason, items = self._obstacle(loop), math.prod(x.trips for x in _nest(loop))
            if not reason and _work(loop) < LEAST_WORK:
                reason = "a kernel would not pay"
            inner = self._choose(loop.body) if reason or items < FEW_ITEMS else 0
            if not reason and inner > 16 * items:
                reason = "a loop within it has more iterations"
            if reason:
                self._note(loop, False, f"on the host: {reason}")
            else:
                self._chosen.difference_update(walk(loop.body))
                self._take(loop)
            most = max(most, inner if reason else items)
        return most

    def _add_small(self, body: list[Statement], resident: frozenset[Block]) -> None:
        """Offload small loops between kernels too, which is cheaper than copying their arrays."""
        for loop in [x for x in body if isinstance(x, Loop) and x not in self._chosen]:
            if self._chosen.intersection(walk(loop.body)):
                self._add_small(loop.body, resident)
            elif (used := self._used([loop])) & resident and not self._obstacle(loop):
                self._take(loop)
                self._mirrored |= used

    def _take(self, loop: Loop) -> None:
        self._chosen.add(loop)
        nest = _nest(loop)
        for x in [x for x in walk([loop]) if isinstance(x, Loop)]:
            self._note(x, x in nest, "a kernel" if x in nest else "in order, within a kernel")

    def _note(self, loop: Loop, is_kernel: bool, how: str) -> None:
        if loop.place is not None:
            file, line = loop.place
            self.notes[file, line] = KernelPlan(file, line, 1, is_kernel, how)

    # The host's statements

    def _request(self, request: Request, *values: UOp | Size) -> list[Statement]:
        words = [self._context, *map(_as_word, (int(request), *values))]
        answer = ir.temporary(next(self._numbers), INT64)
        self._calls.append(ir.NativeCall(answer, self._function, words))
        return [self._calls[-1], ir.Check(answer.eq(0), _REFUSED)]

    def _rewrite(self, body: list[Statement], is_fetched: bool) -> list[Statement]:
        """Replace the chosen loops by launches, and add the requests that copy memory."""
        new: list[Statement] = []
        for x in body:
            if isinstance(x, Loop):
                new += self._loop(x, is_fetched)
            elif isinstance(x, ir.Allocate) and x.block in self._mirrored:
                new += [x, *self._request(Request.NEW, x.block.pointer, x.nbytes or 0, +is_fetched)]
            elif is_fetched or not isinstance(x, ir.Access):
                for pointer in filter(self._is_mirrored, () if is_fetched else _memories(x)):
                    new += self._request(Request.FETCH, pointer, 1)
                new.append(x)
            elif self._is_mirrored(pointer := x.element.layout.block.pointer):
                size = const(x.value.dtype.itemsize, INT64)
                span = pointer, _as_word(x.index) * size, select(x.mask, size, const(0, INT64))
                if isinstance(x, ir.Load):
                    new += [*self._request(Request.READ, *span), x]
                else:
                    new += [x, *self._request(Request.WROTE, *span)]
            else:
                new.append(x)
        return new

    def _loop(self, loop: Loop, is_fetched: bool) -> list[Statement]:
        captured, stored, new = _captured(loop), self._stored([loop]), list[Statement]()
        written = [x for x in captured if stored.intersection(self._origins.get(x, ()))]
        if loop in self._chosen:
            self.kernels.append(Launched(nest := _nest(loop), captured, written))
            stops = [x.stop or 0 for x in nest]
            return self._request(Request.LAUNCH, len(self.kernels) - 1, *stops, *captured)
        is_alone = self._chosen.isdisjoint(walk(loop.body))
        for pointer in filter(self._is_mirrored, captured if is_alone and not is_fetched else ()):
            new += self._request(Request.FETCH, pointer, int(pointer in written))
        return [*new, replace(loop, body=self._rewrite(loop.body, is_alone))]


def _memories(x: Statement) -> list[UOp]:
    """The pointers that a statement hands to one of the CPU's kernels."""
    if isinstance(x, ir.NativeCall) and x.function.op is Op.CALL:
        return [value for value in x.arguments if value.dtype == POINTER]
    return []


def _captured(loop: Loop) -> list[UOp]:
    """The temporaries that a loop takes from outside."""
    used = toposort(*[value for x in walk([loop]) for value in ir.values_of(x)])
    return [x for x in used if x.op is Op.CARRY and x.arg.number < loop.number]


def _nest(loop: Loop) -> list[Loop]:
    """The loop and the independent loops nested in it, which together form a kernel's grid."""
    nest = [loop]
    stored = [x.element.layout.block for x in walk(loop.body) if isinstance(x, ir.Store)]
    while nest[-1].body:
        *before, inner = nest[-1].body
        if not isinstance(inner, Loop) or inner.carries or obstacle(inner):
            break
        read = [x.element.layout.block for x in before if isinstance(x, ir.Load)]
        may_repeat = all(isinstance(x, ir.Load | ir.Check) for x in before)
        is_fixed = ir.newest(inner.stop or 0) < loop.number
        if not (may_repeat and is_fixed) or any(may_overlap(a, b) for a in read for b in stored):
            break
        nest.append(inner)
    return nest


def _work(loop: Loop) -> float:
    return loop.trips * max(1, sum(_work(x) for x in loop.body if isinstance(x, Loop)))


def _as_word(value: UOp | Size) -> UOp:
    """A pointer, or an int64 with the value in its low bytes."""
    if isinstance(value, int | Index):
        return as_value(value)
    if is_float(value.dtype):
        value = value.bitcast(SIGNED[value.dtype.itemsize])
    return value if value.dtype == POINTER else value.cast(INT64)
