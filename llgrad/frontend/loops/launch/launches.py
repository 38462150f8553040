"""Replaces each run of large array statements in a routine by a launch of a graph's kernels.

A run's statements are fused as a graph's operations are, and get the same plans. Whatever can't be
part of a run keeps its own loops, so this pass changes only the speed.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import NamedTuple

from llgrad.engine.buffer import Buffer, buffer_node
from llgrad.engine.device import Device
from llgrad.engine.locks import graph_lock
from llgrad.frontend.graph.pacing import HUGE, SEGMENT_OPERATIONS
from llgrad.frontend.loops.core.context import LoopContext
from llgrad.frontend.loops.launch.kernels import Kernels, LaunchWord, Operand
from llgrad.frontend.loops.launch.regions import Place, ViewedRegion, is_dense, is_fixed
from llgrad.frontend.stops import Restart
from llgrad.ir.dtype import DType
from llgrad.ir.graph import toposort
from llgrad.ir.index import Index, as_index, evaluate, high
from llgrad.ir.ops import ELEMENTWISE, Op
from llgrad.ir.shape import numel
from llgrad.ir.uop import TRUE, UOp
from llgrad.lower.control.assignments import Assignment, graph_sources, is_scalar
from llgrad.lower.control.dependence import obstacle
from llgrad.lower.control.memory import View, may_overlap, origins
from llgrad.lower.control.routine import (
    POOLED_BYTES,
    Access,
    Allocate,
    Check,
    Launch,
    Load,
    Loop,
    Routine,
    Statement,
    Store,
    values_of,
    walk,
)
from llgrad.numpy.operands import DTYPES

# Kernels are faster than a routine's own loops for a statement of this many elements, or if they
# spare a temporary of this many bytes. It takes several times more to beat a loop that is threaded.
LAUNCH_SIZE, IN_PARALLEL = HUGE, 4
# A loop that is one run gets up to this many turns in each iteration, so that those fuse too.
JOINED_TURNS = 16
MAX_STATEMENTS = 96  # of a run. More fuse little better, and take longer to schedule


class _Unit(NamedTuple):
    """The statements of one assignment, or else a single statement."""

    statements: list[Statement]
    assignment: Assignment | None

    @property
    def is_large(self) -> bool:
        return self.assignment is not None and self.assignment.is_large


def _units(t: LoopContext, body: list[Statement]) -> list[_Unit]:
    known = t.expander.assignments
    groups = [[*group] for _, group in groupby(body, lambda x: known.get(x, x))]
    return [_Unit(group, known.get(group[0])) for group in groups]


def _assignments(t: LoopContext, body: list[Statement]) -> list[Assignment]:
    """The array assignments that some statements belong to."""
    known = t.expander.assignments
    return [*dict.fromkeys(known[x] for x in walk(body) if x in known and type(x) is not Allocate)]


def has_products(t: LoopContext, body: list[Statement]) -> bool:
    """Whether some statements multiply large matrices, which a graph's kernels do faster."""
    return any(x.has_product for x in _assignments(t, body))


def _pin_sizes(t: LoopContext, routine: Routine) -> None:
    """Start again, if a loop has huge statements that only run-time sizes keep from a launch."""
    pinned, count = t.lessons.pinned, len(t.lessons.pinned)
    for loop in [x for x in walk(routine.body) if isinstance(x, Loop) and x.place]:
        for x in [unit.assignment for unit in _units(t, loop.body) if unit.assignment]:
            nodes = toposort(x.node, sources=graph_sources)
            views = [x.view, *[view for view in map(t.expander.memory, nodes) if view]]
            counts = [numel(node.shape) for node in nodes]
            values = t.inputs.values_behind([*counts, *[n for y in views for n in y.strides]])
            if values and max(evaluate(n, values) for n in counts) >= HUGE:
                pinned.update(values.values())
    if len(pinned) > count:
        raise Restart


def turns_to_join(t: LoopContext, loop: Loop) -> int:
    """How many of a loop's turns should share a launch."""
    if loop.stop is None or not t.launches or not any(x.is_large for x in _assignments(t, [loop])):
        return 1
    units = _units(t, loop.body)
    is_plain = all(x.assignment or type(x.statements[0]) in (Load, Check, Allocate) for x in units)
    if not is_plain or _is_parallel(loop):
        return 1
    first = next((at for at, x in enumerate(units) if x.is_large), 0)
    run = _Run.longest(t, units[first:])
    if run is None or any(x.is_large for x in units[first + run.length :]):
        return 1
    nodes = toposort(*[x.node for x in run.assignments], sources=graph_sources)
    operations = sum(x.op in ELEMENTWISE or x.op is Op.REDUCE for x in nodes) + len(run.assignments)
    turns = min(SEGMENT_OPERATIONS // operations, JOINED_TURNS, high(loop.stop))
    return turns if run.pays(LAUNCH_SIZE, lambda _: False) else 1


def _is_parallel(loop: Loop) -> bool:
    return not loop.carries and obstacle(loop) is None


def with_launches(t: LoopContext, routine: Routine) -> Routine:
    """A copy of a routine in which runs of large array statements are launches."""
    if t.launches and t.lessons.has_sizes:
        _pin_sizes(t, routine)
    if not t.launches or not any(x.is_large for x in _assignments(t, routine.body)):
        return routine
    users = defaultdict[UOp, set[Statement | None]](set)
    for user, values in [(None, routine.outputs), *[(x, values_of(x)) for x in walk(routine.body)]]:
        for value in _temporaries(values):
            users[value].add(user)

    def is_used_outside(statements: set[Statement], value: UOp) -> bool:
        return not users[value] <= statements

    def rewritten(body: list[Statement], least: int) -> Iterator[Statement]:
        units = _units(t, body)
        while units:
            run = _Run.longest(t, units)
            length = run.length if run else 1
            statements = [x for unit in units[:length] for x in unit.statements]
            del units[:length]
            is_needed = partial(is_used_outside, set(walk(statements)))
            if run and run.pays(least, is_needed):
                yield from run.launched(is_needed)
            elif isinstance(loop := statements[0], Loop) and loop.place is not None:
                is_large = any(x.is_large for x in _assignments(t, loop.body))
                inner = IN_PARALLEL * LAUNCH_SIZE if is_large and _is_parallel(loop) else least
                yield replace(loop, body=[*rewritten(loop.body, inner)]) if is_large else loop
            else:
                yield from statements

    with graph_lock, t.recorder.paused():
        return replace(routine, body=[*rewritten(routine.body, LAUNCH_SIZE)])


def _temporaries(values: list[UOp]) -> list[UOp]:
    return [node for node in toposort(*values) if node.op is Op.CARRY]


class _Run:
    """Array assignments that can be one launch, with the loads of what they write.

    Other statements among them are moved before them.
    """

    def __init__(self, t: LoopContext) -> None:
        self._t, self.length = t, 0  # in units
        self._steps: list[Assignment | Load] = []
        self._before: list[Statement] = []
        self._allocations: list[Allocate] = []
        self._views = defaultdict[Place, list[View]](list)
        self._written: set[Place] = set()
        self._loaded: set[UOp] = set()

    @classmethod
    def longest(cls, t: LoopContext, units: list[_Unit]) -> "_Run | None":
        """The longest run from the first unit. It begins and ends with a large assignment."""
        run, length = cls(t), 0
        for at, unit in enumerate(units[:MAX_STATEMENTS], 1):
            if (unit.is_large or length) and run._take(unit):
                length = at if unit.is_large else length
            elif not (length and run._pass(unit.statements)):
                break
        run = cls(t)
        for unit in units[:length]:
            run.length += run._take(unit) or run._pass(unit.statements)
        return run if length else None

    @property
    def assignments(self) -> list[Assignment]:
        return [x for x in self._steps if isinstance(x, Assignment)]

    def pays(self, least: int, is_needed: Callable[[UOp], bool]) -> bool:
        """Whether a launch is faster.

        `is_needed` says whether a temporary is used after the run.
        """
        spared = [high(x.nbytes or 0) for x in self._allocations if not is_needed(x.block.pointer)]
        is_huge = any(x.elements >= least or x.has_product for x in self.assignments)
        return is_huge or max(spared, default=0) >= least

    def _take(self, unit: _Unit) -> bool:
        """Add a unit to the run's steps. Returns False if it can't be one."""
        first, step = unit.statements[0], unit.assignment
        if step is not None:
            nodes = toposort(step.node, sources=graph_sources)
            if not all(map(self._is_fixed, nodes)) or not is_dense(step.view.block):
                return False
            reads, writes = [x for x in map(self._t.expander.memory, nodes) if x], [step.view]
        elif type(first) is Load and first.mask is TRUE and first.value.dtype in DTYPES:
            reads, writes = [_view_of(first)], []
            if Place.of(reads[0]) not in self._written:
                return False
        else:
            return False
        written = self._written | {*map(Place.of, writes)}
        places = {*self._views, *map(Place.of, (*reads, *writes))}
        shifts = _temporaries([as_index(place.shift) for place in places])
        if not all(map(is_fixed, (*reads, *writes))) or not self._loaded.isdisjoint(shifts):
            return False
        if any(a != b and may_overlap(a.block, b.block) for a in written for b in places):
            return False
        for view in (*writes, *reads):
            self._views[Place.of(view)].append(view)
        self._written = written
        if step is None:
            assert type(first) is Load
            self._loaded.add(first.value)
        else:
            own = [x for x in unit.statements if type(x) is Allocate and x.block is step.view.block]
            self._allocations += own
        self._steps.append(step or first)  # type: ignore[arg-type]
        return True

    def _is_fixed(self, node: UOp) -> bool:
        """Whether a kernel can compute a node: it has no run-time size, and only plain scalars."""
        if is_scalar(node):
            parts = self._dependent(node.src[0]) - self._loaded
            is_plain = all(x.op in ELEMENTWISE and not isinstance(x, Index) for x in parts)
            return is_plain and node.dtype in DTYPES
        starts = node.arg.starts if node.op in (Op.SLICE, Op.PAD) else ()
        is_size = isinstance(node, Index) or node.op is Op.NONNEGATIVE
        return not is_size and all(type(n) is int for n in (*node.shape, *starts))

    def _dependent(self, value: UOp) -> set[UOp]:
        """The parts of a routine's value that depend on the run's loads."""
        found = set[UOp]()
        for node in toposort(value) if self._loaded else ():
            if node in self._loaded or not found.isdisjoint(node.src):
                found.add(node)
        return found

    def _pass(self, statements: list[Statement]) -> bool:
        """Move some statements before the run. Returns False if that could change a result."""
        inner = list(walk(statements))
        made = {*self._loaded, *[x.block.pointer for x in self._allocations]}
        if not made.isdisjoint(_temporaries([value for x in inner for value in values_of(x)])):
            return False
        for x in inner:
            if isinstance(x, Access):
                places = self._views if isinstance(x, Store) else self._written
                if any(may_overlap(x.element.layout.block, place.block) for place in places):
                    return False
            elif not (isinstance(x, Check | Allocate) or (isinstance(x, Loop) and not x.place)):
                return False
        self._before += statements
        return True

    def launched(self, is_needed: Callable[[UOp], bool]) -> list[Statement]:
        device, arguments = self._t.recorder.program.device, dict[UOp, int]()
        word: Callable[[UOp], int] = lambda value: arguments.setdefault(value, len(arguments))
        regions = {place: ViewedRegion.around(views) for place, views in self._views.items()}
        before = {place: _blank(device, place.dtype, x.shape) for place, x in regions.items()}
        after, loaded = self._evaluate(regions, before, word)
        unused = [x for x in self._allocations if not is_needed(x.block.pointer)]
        operands = []
        for place, region in regions.items():
            if all(x.block is not place.block for x in unused):
                size, is_written = place.dtype.itemsize, place in self._written
                shift = None if place.shift == 0 else word(as_index(place.shift * size))
                is_pooled = not any(x.is_input for x in origins(place.block))
                is_pooled &= before[place].buffer.nbytes >= POOLED_BYTES
                is_aligned = is_pooled and shift is None and not region.first
                result = after[place] if is_written else None
                at = (word(place.block.pointer), shift, region.first * size)
                operands.append(Operand(at, before[place], result, is_aligned))
        results = [value for value in loaded if is_needed(value)]
        for own, value in enumerate(results, len(arguments)):
            operands.append(Operand(own, _blank(device, value.dtype, ()), loaded[value], True))
        statements = [*self._before, *[x for x in self._allocations if x not in unused]]
        if all(x.after is None for x in operands):
            return statements
        kernels = Kernels(operands, len(arguments) + len(results), device)
        return [*statements, Launch(kernels, [*arguments], results)]

    def _evaluate(
        self,
        regions: dict[Place, ViewedRegion],
        before: dict[Place, UOp],
        word: Callable[[UOp], int],
    ) -> tuple[dict[Place, UOp], dict[UOp, UOp]]:
        """What each region holds after the steps, and the node for each load's value."""
        values, loaded = dict(before), dict[UOp, UOp]()

        def read(view: View) -> UOp:
            return regions[place := Place.of(view)].read(view, values[place])

        def scalar(value: UOp) -> UOp:
            if value in loaded or value.op is Op.CONST:
                return loaded.get(value, value)
            if not self._dependent(value):
                return UOp(Op.VAR, value.dtype, (), LaunchWord(word(value)))
            arg = None if value.op is Op.CAST else value.arg
            return UOp(value.op, value.dtype, tuple(map(scalar, value.src)), arg)

        for step in self._steps:
            if isinstance(step, Load):
                loaded[step.value] = read(_view_of(step))
                continue
            new: dict[UOp, UOp] = {}
            for node in toposort(step.node, sources=graph_sources):
                if is_scalar(node):
                    new[node] = scalar(node.src[0])
                elif view := self._t.expander.memory(node):
                    new[node] = read(view)
                elif node.op is Op.CHECK:  # which the routine has made
                    new[node] = new[node.src[0]]
                else:
                    new[node] = node.replace(tuple([new[source] for source in node.src]))
            place = Place.of(step.view)
            values[place] = regions[place].write(step.view, values[place], new[step.node])
        return values, loaded


def _blank(device: Device, dtype: DType, shape: tuple[int, ...]) -> UOp:
    """A placeholder node, whose buffer is never allocated."""
    return buffer_node(Buffer(device, dtype, math.prod(shape)), shape)


def _view_of(load: Load) -> View:
    return View(load.element.layout, (), load.element.subscripts, ())
