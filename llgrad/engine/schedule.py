"""Schedules: the kernels that compute a graph, and what becomes of its nodes afterwards."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import groupby
from operator import and_
from typing import NamedTuple

from llgrad.engine.device import Device, Renderer
from llgrad.engine.executable import Check, Executable
from llgrad.engine.families import generalized
from llgrad.engine.program import get_program
from llgrad.engine.survey import Survey, pending_sources
from llgrad.ir.dtype import BOOL
from llgrad.ir.index import high, new_size
from llgrad.ir.ops import MOVEMENT, TRANSPARENT, Op, Param, Size, Variable
from llgrad.ir.shape import numel
from llgrad.ir.uop import BACKWARD, GRAD, TRUE, UNCHECKED, UOp
from llgrad.lower.fusion.groups import owner
from llgrad.lower.fusion.kernelize import Kernel
from llgrad.lower.fusion.overwrite import Step, place_in_donors
from llgrad.lower.pipeline import lower_graph

# Past this many, checks are joined. Until then, each may share a kernel with what it checks.
SEPARATE_CHECKS = 8

# A value that a tensor still holds is stored, the second time that it is needed, if its chain
# is this long. Storing sooner would change the kernels of programs that merely repeat.
WORTH_KEEPING_DEPTH = 16
_FAR = 1 << 48  # beyond any offset
_REDUCING = (Op.REDUCE, Op.COMPOSITE)


@dataclass(eq=False)
class Schedule:
    """Steps over numbered inputs. It holds no buffer, so any graph of one structure can use it."""

    device: Device
    inputs: list[UOp]  # a PARAM for each buffer of the survey
    steps: list[Step | Check]
    outputs: list[UOp]  # what must be in a buffer afterwards
    homes: list[UOp]  # for each node of the survey, the node whose memory would hold it
    settled: list[tuple[int, int]]  # (position in the survey, position in `outputs`)
    evaluated: list[int]  # positions of nodes that outlive the run with no buffer
    varying: tuple[int, ...]  # the holes that are run-time scalars, in the order of their slots
    roots: list[UOp]  # of the graph, as the passes got it
    _executable: Executable | None = None

    @property
    def executable(self) -> Executable:
        """The steps, compiled."""
        if self._executable is None:
            self._executable = self._compile(self.device.renderer)
        return self._executable

    @cached_property
    def executable_on_borrowed(self) -> Executable:
        """The same, for inputs that it overwrites although the device didn't allocate them."""
        return self._compile(self.device.renderer.for_any_alignment())

    def _compile(self, renderer: Renderer) -> Executable:
        steps = [
            x._replace(kernel=generalized(x.kernel, renderer)) if isinstance(x, Step) else x
            for x in self.steps
        ]
        programs = [get_program(x.kernel.ast, renderer) for x in steps if isinstance(x, Step)]
        return Executable(self.device, self.inputs, steps, self.outputs, programs)

    @property
    def kernels(self) -> list[Kernel]:
        return [step.kernel for step in self.steps if isinstance(step, Step)]


def make_schedule(
    graph: Survey, device: Device, varying: tuple[int, ...] = (), first_slot: int = 0
) -> Schedule:
    """Fuse a graph into kernels, and choose where they store in place.

    A VAR or a SIZE that the graph already has keeps its slot, which must be below `first_slot`.
    """
    form = _closed_form(graph, varying, first_slot)
    roots = [owner(check.flag) for check in form.checks]
    roots += [owner(form.values[at]) for at in (*graph.roots, *_worth_keeping(graph))]
    job = lower_graph(roots, device.renderer)
    home: Callable[[UOp], UOp] = lambda node: owner(job.became(owner(node)))
    checks = [Check(home(flag), message) for flag, message in dict.fromkeys(form.checks)]
    homes, kernels = list(map(home, form.values)), job.kernels
    flags, wanted = [check.flag for check in checks], map(home, roots[len(form.checks) :])

    stored = {node for current in kernels for node in current.writes}
    stored.update(node for node in wanted if node.op is not Op.PARAM)  # an empty one has no kernel
    settled = {at for at, home in enumerate(homes) if home in stored} | set(graph.roots)
    alive = _alive_afterwards(graph, settled)
    kept = [at for at in sorted(settled) if alive[at] and graph.nodes[at].buffer is None]
    outputs = {homes[at]: None for at in (*graph.roots, *kept)}
    needed = {*outputs, *flags}
    needed.update(h for h, node, lives in zip(homes, graph.nodes, alive) if lives and node.buffer)
    places = {node: place for place, node in enumerate(outputs)}
    return Schedule(
        device,
        form.inputs,
        _place(kernels, checks, homes, graph, needed),
        list(outputs),
        homes,
        [(at, places[homes[at]]) for at in kept],
        [at for at, node in enumerate(graph.nodes) if alive[at] and at not in settled and node.src],
        varying,
        roots,
    )


class _Form(NamedTuple):
    """A graph with parameters for its buffers, and without the nodes that compute nothing."""

    values: list[UOp]  # for each node of the survey
    inputs: list[UOp]
    checks: list[Check]


def _closed_form(graph: Survey, varying: Collection[int], first_slot: int) -> _Form:
    form = _Form([], [], [])
    slots = {hole: slot for slot, hole in enumerate(varying, first_slot)}
    scalars = (slots.get(hole) for hole in range(len(graph.holes)))
    inputs = {buffer: slot for slot, buffer in enumerate(graph.buffers)}
    new: dict[UOp, UOp] = {}

    def source(node: UOp) -> UOp:
        if node.op is not Op.CONST:
            return new.get(node, node)
        slot = next(scalars)
        return node if slot is None else UOp(Op.VAR, node.dtype, (), Variable(slot))

    for node in graph.nodes:
        if node.buffer is not None:
            slot, size = inputs[node.buffer], numel(node.shape)
            memory = UOp(Op.PARAM, node.dtype, (), Param(slot, high(size), (size,)))
            if slot == len(form.inputs):
                form.inputs.append(memory)
            value = UOp(Op.RESHAPE, node.dtype, (memory,), node.shape)
        else:
            arg = node.arg
            if node.op in (Op.SLICE, Op.PAD):
                arg = arg._replace(starts=tuple(_starts(node, scalars)))
            src = tuple(map(source, node.src))
            if node.op in TRANSPARENT or node.op is Op.CHECK:
                value = src[0]
            else:
                value = UOp(node.op, node.dtype, src, arg)
            if node.op is Op.CHECK and node.flags & UNCHECKED:
                form.checks.append(Check(src[1], arg))
                if src[0] is src[1]:  # computed only to be checked: all such share one result
                    value = UOp(Op.CONTIGUOUS, BOOL, (TRUE,))
        new[node] = value
        form.values.append(value)
    if len(form.checks) > SEPARATE_CHECKS:
        form.checks[:] = _joined(form.checks)
    borrowed = {form.inputs[slot] for buffer, slot in inputs.items() if buffer.borrowed}
    for at in graph.roots:
        if owner(value := form.values[at]) in borrowed:  # the result must not change with it
            form.values[at] = UOp(Op.CAST, value.dtype, (value,))
    return form


def _joined(checks: list[Check]) -> Iterator[Check]:
    """One check for each run with the same message, so that their conditions fuse."""
    for message, run in groupby(checks, lambda check: check.message):
        flags = [flag.src[0] if flag.op is Op.CONTIGUOUS else flag for flag, _ in run]
        yield Check(reduce(and_, dict.fromkeys(flags)), message)


def _starts(node: UOp, scalars: Iterator[int | None]) -> Iterator[Size]:
    for start, step, count, extent in zip(*node.arg, node.src[0].shape):
        if not isinstance(start, int) or (slot := next(scalars)) is None:
            yield start
        elif node.op is Op.PAD:
            yield new_size(slot, -_FAR, _FAR)
        else:
            reach = max(count - 1, 0) * step if isinstance(count, int) else 0
            yield new_size(slot, max(-reach, 0), max(high(extent) - 1 - max(reach, 0), 0))


def _alive_afterwards(graph: Survey, settled: Collection[int]) -> list[bool]:
    """Which nodes can still be reached once those at the `settled` positions have buffers."""
    alive = list(graph.held)
    positions = {node: position for position, node in enumerate(graph.nodes)}
    changed = True
    while changed:  # more than twice only where a CUSTOM names an input that comes after it
        changed = False
        for at, node in reversed(list(enumerate(graph.nodes))):
            remembers = at not in settled or (node.flags & GRAD and node.op is not Op.LEAF)
            for source in node.src if alive[at] and remembers and node.buffer is None else ():
                if (position := positions.get(source)) is not None and not alive[position]:
                    alive[position], changed = True, changed or position > at
    return alive


def _worth_keeping(graph: Survey) -> Iterator[int]:
    """Nodes that outlive the run, and would otherwise be computed again and again."""
    alive = _alive_afterwards(graph, set(graph.roots))
    largest = max([high(numel(graph.nodes[at].shape)) for at in graph.roots])
    largest = max([largest, *[buffer.size for buffer in graph.buffers]])
    positions = {node: position for position, node in enumerate(graph.nodes)}
    # Whether a node builds on one that was computed before, and that no tensor holds any more.
    growing: set[UOp] = set()
    reducing: set[UOp] = set()
    for at, node in enumerate(graph.nodes):
        sources = [source for source in pending_sources(node) if source in positions]
        if node.op in _REDUCING or reducing.intersection(sources):
            reducing.add(node)
        dropped = any(x.evaluated and not graph.held[positions[x]] for x in sources)
        if not node.evaluated and (dropped or growing.intersection(sources)):
            growing.add(node)
        if not alive[at] or node.buffer is not None:
            continue
        if node.op in _REDUCING and node.flags & GRAD:  # the backward pass will want it
            yield at
        elif graph.held[at] and node.op not in MOVEMENT and high(numel(node.shape)) <= largest:
            costly = node in reducing or node.depth >= WORTH_KEEPING_DEPTH
            if node in growing or (node.evaluated and costly):
                yield at


def _place(
    kernels: list[Kernel], checks: list[Check], homes: list[UOp], graph: Survey, needed: set[UOp]
) -> list[Step | Check]:
    """Add the checks, each as early as it can run, and let results overwrite what is spare."""
    writers = {node: at for at, current in enumerate(kernels) for node in current.writes}
    last_check = max((writers.get(check.flag, -1) for check in checks), default=-1)

    def is_spare(node: UOp, position: int) -> bool:
        if node.op is not Op.PARAM or node in needed:
            return node not in needed
        slot = node.arg.slot
        return graph.private[slot] and not graph.buffers[slot].borrowed and position > last_check

    backward = {home for x, home in zip(graph.nodes, homes) if x.flags & BACKWARD and not x.buffer}
    steps: list[tuple[int, Step | Check]] = [
        (at, step._replace(backward=not backward.isdisjoint(step.kernel.writes)))
        for at, step in place_in_donors(kernels, is_spare)
    ]
    steps += [(writers.get(check.flag, -1), check) for check in checks]
    return [step for _, step in sorted(steps, key=lambda pair: pair[0])]
