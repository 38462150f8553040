"""Every pass from a tensor graph to a device's code, in order. `explain` walks these lists."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from llgrad.ir.graph import rebuild
from llgrad.ir.uop import UOp
from llgrad.lower.backend import Backend
from llgrad.lower.canonical import canonical_form
from llgrad.lower.choices import Choices
from llgrad.lower.complex import split_complex
from llgrad.lower.composite import expand_composites
from llgrad.lower.fusion.chaining import chain_attention
from llgrad.lower.fusion.fuse import fuse
from llgrad.lower.fusion.groups import Group
from llgrad.lower.fusion.kernelize import Kernel, kernelize
from llgrad.lower.fusion.layouts import Layouts
from llgrad.lower.fusion.overwrite import readers_first
from llgrad.lower.fusion.queries import owner
from llgrad.lower.fusion.scatters import in_float64, is_long_scatter_sum

Job = TypeVar("Job")


class Pass(NamedTuple, Generic[Job]):
    name: str
    run: Callable[[Job], None]


@dataclass
class GraphJob:
    """The state of the graph passes: a graph over PARAMs, and the kernels that store its roots."""

    roots: list[UOp]
    backend: Backend
    seen: Collection[UOp] = ()  # if stored, these may be read from outside, as the roots are
    inlined: set[UOp] = field(default_factory=set)  # must be in the kernel that reads them
    groups: list[Group] = field(default_factory=list)
    kernels: list[Kernel] = field(default_factory=list)  # in an order in which they can run
    _changes: list[Mapping[UOp, UOp]] = field(default_factory=list)

    def became(self, node: UOp) -> UOp:
        """The node that the passes so far have put in place of one of the original graph."""
        for changes in self._changes:
            node = changes.get(node, node)
        return node

    def change(self, changes: Mapping[UOp, UOp]) -> None:
        self._changes.append(changes)
        self.roots = [changes.get(node, node) for node in self.roots]
        self.inlined = {changes.get(node, node) for node in self.inlined}


@dataclass
class KernelJob:
    """The state of the kernel passes, which take a KERNEL to a binary."""

    graph: UOp  # the KERNEL, and after planning the PROGRAM
    backend: Backend
    choices: Choices
    source: str = ""
    binary: bytes = b""


def _expand(job: GraphJob) -> None:
    while changes := expand_composites(job.roots, job.backend):
        job.change(changes)


def _canonicalize(job: GraphJob) -> None:
    job.change(canonical_form.rewrite_all(job.roots, job.backend))


def _chain_attention(job: GraphJob) -> None:
    changes, inlined = chain_attention(job.roots, job.backend.fuses_attention)
    job.change(changes)
    job.inlined |= inlined


def _fuse(job: GraphJob) -> None:
    job.groups = fuse(job.roots, job.backend.parallel_rows, job.inlined)


def _choose_layouts(job: GraphJob) -> None:
    if not job.backend.prefers_channels_last or not any(x.contraction for x in job.groups):
        return
    layouts = Layouts(job.groups, {owner(job.became(node)) for node in job.seen})
    if layouts.axes:
        job.change(layouts.rewrite(job.roots))
        job.inlined |= layouts.inlined
        _fuse(job)
        for group in job.groups:
            if group.root in layouts.stored:
                group.reason = "it is an image between layers, with its channels last"


def _kernelize(job: GraphJob) -> None:
    job.kernels = kernelize(job.groups)


def _widen_scatters(job: GraphJob) -> None:
    # How many values meet in one element shows only in a kernel's indices, so fusion runs again.
    kernels = job.kernels if job.backend.scatters_in_order else []
    if long := {kernel.writes[0] for kernel in kernels if is_long_scatter_sum(kernel.ast)}:
        job.change(rebuild(job.roots, lambda old, new: in_float64(new) if old in long else new))
        _fuse(job)
        _kernelize(job)


def _order(job: GraphJob) -> None:
    job.kernels = readers_first(job.kernels)


def _plan(job: KernelJob) -> None:
    job.graph = job.backend.plan(job.graph, job.choices)


def _split(job: KernelJob) -> None:
    job.graph = split_complex(job.graph)


def _legalize(job: KernelJob) -> None:
    job.graph = job.backend.finish(job.graph)


def _render(job: KernelJob) -> None:
    job.source = job.backend.render(job.graph)


def _compile(job: KernelJob) -> None:
    job.binary = job.backend.compile(job.source)


# Once for each graph that misses the schedule cache.
GRAPH_PASSES: Sequence[Pass[GraphJob]] = (
    Pass("expand", _expand),  # composites become simpler operations, or keep their own kernels
    Pass("canonicalize", _canonicalize),  # one form for many spellings: canonical/
    Pass("attention", _chain_attention),  # two contractions and a softmax become one kernel
    Pass("fuse", _fuse),  # which values are stored, and by which kernel
    Pass("layouts", _choose_layouts),  # images that nobody sees get their channels last
    Pass("kernelize", _kernelize),  # shapes become ranges and indices
    Pass("widen", _widen_scatters),  # long float32 sums by a scatter go through float64
    Pass("order", _order),  # a value is read before it is updated in place
)
# The engine then chooses what is stored in place, and which numbers become arguments.
# Once for each kernel that misses the caches of programs.
KERNEL_PASSES: Sequence[Pass[KernelJob]] = (
    Pass("plan", _plan),  # ranges become tasks, loops and vectors: loops/, cpu/, gpu/
    Pass("split", _split),  # complex values become pairs of real ones: complex/
    Pass("legalize", _legalize),  # only what the target has: legalize/, math/
    Pass("render", _render),  # LLVM IR or OpenCL C
    Pass("compile", _compile),
)


def lower_graph(roots: Sequence[UOp], backend: Backend, seen: Collection[UOp] = ()) -> GraphJob:
    """Run the graph passes. The result's `kernels` store the `roots`."""
    job = GraphJob(list(roots), backend, seen)
    for step in GRAPH_PASSES:
        step.run(job)
    return job
