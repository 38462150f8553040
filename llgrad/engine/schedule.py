"""Schedules: the kernels that compute a graph, and what becomes of its nodes afterwards."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import compress, groupby
from operator import and_
from typing import Any, NamedTuple

from llgrad.engine.compiler import get_programs
from llgrad.engine.device import Device, Renderer
from llgrad.engine.executable import CheckStep, Executable
from llgrad.engine.ownership import Ownership
from llgrad.engine.specialization import generalized
from llgrad.ir.dtype import BOOL, DType, Scalar
from llgrad.ir.func import Func
from llgrad.ir.index import high
from llgrad.ir.ops import MOVEMENT, TRANSPARENT, Op, Param, Shape, Variable
from llgrad.ir.shape import numel
from llgrad.ir.uop import BACKWARD, GRAD, TRUE, UNCHECKED, UOp
from llgrad.lower import pipeline
from llgrad.lower.fusion.kernelize import Kernel
from llgrad.lower.fusion.overwrite import Step, place_in_donors, shrinking_first
from llgrad.lower.fusion.queries import owner

# With more checks than this, those with one message are joined. Fewer stay apart, so that each can
# share a kernel with what it checks.
SEPARATE_CHECKS = 8

# A value that a tensor still holds is stored, the second time that it is needed, if its chain
# is this long. Storing sooner would change the kernels of programs that merely repeat.
WORTH_KEEPING_DEPTH = 16
_REDUCING = (Op.REDUCE, Op.COMPOSITE)


@dataclass(eq=False)
class Schedule:
    """The kernels and checks that compute a `Func`. It holds no buffer, so it can be cached."""

    device: Device
    inputs: list[UOp]  # a PARAM for each parameter
    steps: list[Step | CheckStep]
    outputs: list[UOp]  # what must be in a buffer afterwards
    homes: list[UOp]  # for each equation, the node whose memory would hold its value
    settled: list[tuple[int, int]]  # (an equation's position, position in `outputs`)
    evaluated: list[int]  # positions of nodes that outlive the run with no buffer
    varying: tuple[int, ...]  # the constants that are run-time scalars, in the order of their slots
    roots: list[UOp]  # of the graph, as the passes got it
    seen: list[UOp]  # its nodes that may outlive the run
    _executable: Executable | None = None

    @property
    def executable(self) -> Executable:
        """The steps, compiled."""
        if self._executable is None:
            self._executable = self._compile(self.device.renderer)
        return self._executable

    @cached_property
    def executable_on_borrowed(self) -> Executable:
        """The steps, compiled to overwrite inputs that another library allocated."""
        return self._compile(self.device.renderer.for_any_alignment())

    def generalized_steps(self, renderer: Renderer) -> list[Step | CheckStep]:
        """The steps, with their padding, and arguments for the constants that keep changing."""
        calls = [step for step in self.steps if isinstance(step, Step)]
        calls = renderer.pad_temporaries(calls, self.outputs)
        kernels = generalized([call.kernel for call in calls], renderer)
        final = (call._replace(kernel=kernel) for call, kernel in zip(calls, kernels))
        return [next(final) if isinstance(step, Step) else step for step in self.steps]

    def _compile(self, renderer: Renderer) -> Executable:
        steps = self.generalized_steps(renderer)
        programs = get_programs([x.kernel.ast for x in steps if isinstance(x, Step)], renderer)
        return Executable(self.device, self.inputs, steps, self.outputs, programs)

    @property
    def kernels(self) -> list[Kernel]:
        return [step.kernel for step in self.steps if isinstance(step, Step)]


def make_schedule(
    func: Func,
    constants: Sequence[Scalar],
    ownership: Ownership,
    device: Device,
    varying: tuple[int, ...] = (),
    first_slot: int = 0,
) -> Schedule:
    """Fuse a `Func` into kernels, and choose where they store in place.

    The `varying` constants become run-time scalars from `first_slot` on. The slots below that are
    for the SIZEs that it already has.
    """
    slots = {at: Variable(slot) for slot, at in enumerate(varying, first_slot)}
    graph = _to_graph(func, [slots.get(at, x) for at, x in enumerate(constants)], ownership)
    roots = [owner(check.flag) for check in graph.checks]
    outliving = _alive_afterwards(func, ownership, set(func.results))
    stays = (*func.results, *_worth_keeping(func, ownership, graph.values, outliving))
    roots += [owner(graph.values[at]) for at in stays]
    seen = [*compress(graph.values, outliving)]
    job = pipeline.lower_graph(roots, device.renderer, seen)
    home: Callable[[UOp], UOp] = lambda node: owner(job.became(owner(node)))
    checks = [CheckStep(home(flag), message) for flag, message in dict.fromkeys(graph.checks)]
    homes, kernels = list(map(home, graph.values)), job.kernels
    flags, wanted = [check.flag for check in checks], map(home, roots[len(graph.checks) :])

    stored = {node for current in kernels for node in current.writes}
    stored.update(node for node in wanted if node.op is not Op.PARAM)  # an empty one has no kernel
    settled = {at for at, home in enumerate(homes) if home in stored} | set(func.results)
    alive = _alive_afterwards(func, ownership, settled)
    inputs = {at for at, (op, *_) in enumerate(func.body) if op is Op.PARAM}
    kept = [at for at in sorted(settled - inputs) if alive[at]]
    outputs = {homes[at]: None for at in (*func.results, *kept)}
    needed = {*outputs, *flags, *[homes[at] for at in inputs if alive[at]]}
    backward = {homes[at] for at, x in enumerate(func.body) if x[3] & BACKWARD and at not in inputs}
    places = {node: place for place, node in enumerate(outputs)}
    return Schedule(
        device,
        graph.inputs,
        _place(kernels, checks, ownership.donated, needed, backward),
        list(outputs),
        homes,
        [(at, places[homes[at]]) for at in kept],
        [at for at, x in enumerate(func.body) if alive[at] and at not in settled and x[4:]],
        varying,
        roots,
        seen,
    )


class _Graph(NamedTuple):
    """A `Func` as a graph over PARAMs, without the nodes that compute nothing."""

    values: list[UOp]  # for each equation
    inputs: list[UOp]
    checks: list[CheckStep]


def _to_graph(func: Func, constants: list[Scalar | Variable], ownership: Ownership) -> _Graph:
    """Apply a `Func` to PARAMs, dropping autograd's nodes and collecting its checks."""
    inputs: list[UOp] = []
    checks: list[CheckStep] = []

    def parameter(slot: int, dtype: DType, shape: Shape, flags: int) -> UOp:
        size = numel(shape)
        memory = UOp(Op.PARAM, dtype, (), Param(slot, high(size), (size,)))
        if slot == len(inputs):
            inputs.append(memory)
        return UOp(Op.RESHAPE, dtype, (memory,), shape)

    def make(op: Op, dtype: DType, src: tuple[UOp, ...], arg: Any, flags: int) -> UOp:
        if op is Op.CHECK and flags & UNCHECKED:
            checks.append(CheckStep(src[1], arg))
            if src[0] is src[1]:  # computed only to be checked: all such share one result
                return UOp(Op.CONTIGUOUS, BOOL, (TRUE,))
        return src[0] if op in TRANSPARENT or op is Op.CHECK else UOp(op, dtype, src, arg)

    values = func.apply(parameter, constants, make)
    borrowed = {memory for memory, is_borrowed in zip(inputs, ownership.borrowed) if is_borrowed}
    for at in func.results:
        if owner(value := values[at]) in borrowed:  # the result must not change with it
            values[at] = UOp(Op.CAST, value.dtype, (value,))
    return _Graph(values, inputs, list(_joined(checks)) if checks[SEPARATE_CHECKS:] else checks)


def _joined(checks: list[CheckStep]) -> Iterator[CheckStep]:
    """One check for each run with the same message, so that their conditions fuse."""
    for message, run in groupby(checks, lambda check: check.message):
        flags = [flag.src[0] if flag.op is Op.CONTIGUOUS else flag for flag, _ in run]
        yield CheckStep(reduce(and_, dict.fromkeys(flags)), message)


def _alive_afterwards(func: Func, ownership: Ownership, settled: Collection[int]) -> list[bool]:
    """Which nodes can still be reached once those at the `settled` positions have buffers."""
    alive, changed = list(ownership.held), True
    while changed:  # more than twice only where a CUSTOM names an input that comes after it
        changed = False
        for at, (op, _, _, flags, *_) in reversed(list(enumerate(func.body))):
            remembers = at not in settled or (flags & GRAD and op is not Op.LEAF)
            for source in func.sources(at) if alive[at] and remembers else ():
                if not alive[source]:
                    alive[source], changed = True, changed or source > at
    return alive


def _worth_keeping(
    func: Func, ownership: Ownership, values: list[UOp], alive: list[bool]
) -> Iterator[int]:
    """The positions of nodes to store because they outlive the run and would be recomputed."""
    held, evaluated, *_ = ownership
    sizes = [high(numel(value.shape)) for value in values]
    inputs = [at for at, (op, *_) in enumerate(func.body) if op is Op.PARAM]
    largest = max(sizes[at] for at in (*func.results, *inputs))
    # Nodes that extend a chain, such as a running total: they depend on a node that was computed
    # before without being stored, and that no tensor holds any more.
    growing: set[int] = set()
    reducing: set[int] = set()
    depths: list[int] = []
    for at, (op, _, _, flags, *given) in enumerate(func.body):
        sources = [x for x in given[: 1 if op is Op.CUSTOM else None] if type(x) is int]
        depths.append(max([depths[x] for x in sources], default=-1) + 1)
        if op in _REDUCING or reducing.intersection(sources):
            reducing.add(at)
        dropped = any(evaluated[x] and not held[x] for x in sources)
        if not evaluated[at] and (dropped or growing.intersection(sources)):
            growing.add(at)
        if not alive[at] or op in (Op.PARAM, Op.SIZE):
            continue
        if op in _REDUCING and flags & GRAD:  # the backward pass will want it
            yield at
        elif held[at] and op not in MOVEMENT and sizes[at] <= largest:
            costly = at in reducing or depths[at] >= WORTH_KEEPING_DEPTH
            if at in growing or (evaluated[at] and costly):
                yield at


def _place(
    kernels: list[Kernel],
    checks: list[CheckStep],
    donated: Sequence[bool],
    needed: set[UOp],
    backward: set[UOp],
) -> list[Step | CheckStep]:
    """Order the steps: each check as early as it can run, and results over spare inputs."""
    kernels = shrinking_first(kernels, needed, {check.flag for check in checks})
    writers = {node: at for at, current in enumerate(kernels) for node in current.writes}
    last_check = max((writers.get(check.flag, -1) for check in checks), default=-1)

    def is_spare(node: UOp, position: int) -> bool:
        if node.op is not Op.PARAM or node in needed:
            return node not in needed
        return bool(donated[node.arg.slot]) and position > last_check

    def is_backward(node: UOp) -> bool:  # it may be stored in another layout
        return node in backward or (node.op is Op.PERMUTE and owner(node.src[0]) in backward)

    steps: list[tuple[int, Step | CheckStep]] = [
        (at, step._replace(backward=any(map(is_backward, step.kernel.writes))))
        for at, step in place_in_donors(kernels, is_spare)
    ]
    steps += [(writers.get(check.flag, -1), check) for check in checks]
    return [step for _, step in sorted(steps, key=lambda pair: pair[0])]
