"""What `explain` finds out about each kernel of a function."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from llgrad.engine.device import Renderer
from llgrad.engine.executable import Check, Executable
from llgrad.engine.locks import graph_lock
from llgrad.engine.program import Program, make_program
from llgrad.engine.trial import Trial
from llgrad.ir.graph import toposort
from llgrad.ir.ops import TRANSPARENT, Op
from llgrad.ir.uop import UOp
from llgrad.lower.choices import Choice, Choices, Value
from llgrad.lower.fusion.chaining import chain_attention
from llgrad.lower.fusion.groups import fuse, owner
from llgrad.lower.fusion.overwrite import Step
from llgrad.lower.work import Work, count_work
from llgrad.workbench.capture import Capture
from llgrad.workbench.lines import Line

T = TypeVar("T")

SAMPLES = 3  # of each kernel's time; the least counts


class Stage(NamedTuple):
    name: str
    seconds: float  # that the pass took
    text: str


@dataclass(eq=False, repr=False)
class KernelReport:
    """One kernel, from the user's lines to machine code."""

    name: str
    backward: bool  # whether it stores something that depends on a gradient
    lines: list[Line]
    reason: str  # why fusion stopped here
    after: list[int]  # the positions of the kernels whose results it reads
    plan: dict[str, Choice]
    work: Work
    stages: list[Stage]  # the last is the source
    compile_seconds: float  # from that to machine code
    _renderer: Renderer
    seconds: float = 0  # of one run; 0 if a bad index stops the function first

    @property
    def source(self) -> str:
        """LLVM IR or OpenCL C."""
        return self.stages[-1].text

    @cached_property
    def assembly(self) -> str:
        """Empty if the device's driver doesn't show it."""
        return self._renderer.assembly(self.source)

    def __repr__(self) -> str:
        return f"<KernelReport {self.name}>"


def report_kernels(captured: Capture) -> list[KernelReport]:
    """Compile each kernel afresh, and time it on copies of the inputs."""
    schedule, graph = captured.schedule, captured.graph
    device, steps = schedule.device, [step for step in schedule.steps if isinstance(step, Step)]
    origins: dict[UOp, set[Line]] = {}
    for node, home in zip(graph.nodes, schedule.homes):
        moves_nothing = node.op in (Op.RESHAPE, Op.CONTIGUOUS, Op.CHECK, *TRANSPARENT)
        if (line := captured.lines.get(node)) and node.buffer is None and not moves_nothing:
            origins.setdefault(home, set()).add(line)
    reasons, programs = _reasons(captured), []
    reports: list[KernelReport] = []
    compiled: dict[UOp, tuple[Choices, list[Stage], float, Program]] = {}
    for step, plan in zip(steps, captured.recipe.known_plans(schedule)):
        ast, writes = step.kernel.ast, step.kernel.writes
        if ast not in compiled:
            compiled[ast] = _compile(ast, device.renderer, plan)
        choices, stages, seconds, program = compiled[ast]
        programs.append(program)
        reads = {*step.kernel.reads, *step.donors.values()}
        members = _members(writes, reads)
        reports.append(
            KernelReport(
                program.name,
                step.backward,
                sorted({line for node in members for line in origins.get(node, ())}),
                reasons.get(writes[0], "it copies a value that must outlive an update"),
                [at for at, x in enumerate(steps[: len(reports)]) if reads & {*x.kernel.writes}],
                choices.made,
                count_work(ast),
                stages,
                seconds,
                device.renderer,
            )
        )
    executable = Executable(device, schedule.inputs, schedule.steps, schedule.outputs, programs)
    with graph_lock:
        inputs = [buffer.numpy() for buffer in graph.buffers]
    for report, kernel in zip(reports, Trial(executable, inputs, ()).kernels()):
        sample = kernel.sampler(kernel.program)
        report.seconds = min(sample() for _ in range(SAMPLES))
    return reports


def _members(writes: Sequence[UOp], reads: set[UOp]) -> list[UOp]:
    nodes = toposort(*writes, sources=lambda node: () if node in reads else node.src)
    return [node for node in nodes if node not in reads]


def _reasons(captured: Capture) -> dict[UOp, str]:
    """Why each node that ends a kernel is stored. Fusion runs again, to be asked."""
    schedule, renderer = captured.schedule, captured.schedule.device.renderer
    flags = [step.flag for step in schedule.steps if isinstance(step, Check)]
    roots = [*flags, *schedule.outputs]
    results = captured.graph.roots[: len(captured.results)]
    nodes = toposort(*roots)
    asked = {
        **{owner(x.src[0]): "an update starts from it" for x in nodes if x.op is Op.UPDATE},
        **{owner(x): "realize() or contiguous() stores it" for x in nodes if x.op is Op.CONTIGUOUS},
        **dict.fromkeys(flags, "it checks indices"),
        **dict.fromkeys(schedule.outputs, "it is the new value of a tensor or a gradient"),
        **{schedule.homes[position]: "it is a result" for position in results},
    }
    chains = chain_attention(roots, renderer.fuses_attention)
    reasons = {}
    for group in fuse(chains.outputs, renderer.parallel_rows, chains.inlined):
        node = chains.originals.get(group.root, group.root)
        reasons[node] = group.reason or asked.get(
            node, "its readers' indices would nest too deeply"
        )
    return reasons


def _compile(
    ast: UOp, renderer: Renderer, plan: Mapping[str, Value]
) -> tuple[Choices, list[Stage], float, Program]:
    choices, stages = Choices(plan), [Stage("kernel", 0, str(ast))]

    def run(name: str, step: Callable[..., T], *operands: Any) -> T:
        start = time.perf_counter()
        result = step(*operands)
        stages.append(Stage(name, time.perf_counter() - start, str(result)))
        return result

    with graph_lock:
        loops = run("legalize", renderer.finish, run("plan", renderer.plan, ast, choices))
        source = run("render", renderer.render, loops)
        start = time.perf_counter()
        binary = renderer.compile(source)
    seconds = time.perf_counter() - start
    return choices, stages, seconds, make_program(ast, loops, source, renderer.key, binary)
