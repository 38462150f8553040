"""What `explain` finds out about each kernel of a function."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeVar

from llgrad.engine.compiler import make_program
from llgrad.engine.device import Renderer
from llgrad.engine.executable import CheckStep, Executable
from llgrad.engine.locks import graph_lock
from llgrad.engine.program import Program
from llgrad.engine.schedule import Schedule
from llgrad.engine.trial import Trial
from llgrad.ir.graph import toposort
from llgrad.ir.ops import Op
from llgrad.ir.printer import format_graph
from llgrad.ir.uop import UOp
from llgrad.lower.choices import Choice, Choices, Value
from llgrad.lower.fusion.overwrite import Step
from llgrad.lower.fusion.queries import owner
from llgrad.lower.kernel import kernel_name
from llgrad.lower.pipeline import GRAPH_PASSES, KERNEL_PASSES, GraphJob, KernelJob, Pass
from llgrad.lower.work import Work, count_work
from llgrad.workbench.capture import Capture
from llgrad.workbench.lines import Line, kernel_lines

T = TypeVar("T")

SAMPLES = 3  # timings of each kernel, of which the least counts


class Stage(NamedTuple):
    """One compiler pass: its name, its time, and the code after it."""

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
    compile_seconds: float  # the time from the source to machine code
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


def report_kernels(captured: Capture, job: GraphJob) -> list[KernelReport]:
    """Compile each kernel afresh, and time it on copies of the inputs."""
    schedule, graph = captured.schedule, captured.graph
    device, steps = schedule.device, [step for step in schedule.steps if isinstance(step, Step)]
    origins = kernel_lines(graph, schedule, captured.lines)
    reasons, programs = _reasons(captured, job), []
    reports: list[KernelReport] = []
    compiled: dict[UOp, tuple[Choices, list[Stage], float, Program]] = {}
    for step, lines, plan in zip(steps, origins, captured.options.known_plans(schedule)):
        ast, writes = step.kernel.ast, step.kernel.writes
        if ast not in compiled:
            compiled[ast] = _compile(ast, device.renderer, plan)
        choices, stages, seconds, program = compiled[ast]
        programs.append(program)
        reads = {*step.kernel.reads, *step.donors.values()}
        reports.append(
            KernelReport(
                program.name,
                step.backward,
                lines,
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


def walk_graph_passes(schedule: Schedule) -> tuple[GraphJob, list[Stage]]:
    """Lower a schedule's graph again, to see it after each pass."""
    job = GraphJob(schedule.roots, schedule.device.renderer, schedule.seen)
    stages = [Stage("graph", 0, format_graph(*job.roots))]
    for step in GRAPH_PASSES:
        seconds = _timed(step, job)
        lines = [kernel_name(kernel.ast) for kernel in job.kernels]
        lines = lines or [f"{group.root!r} {group.reason}" for group in job.groups]
        stages.append(Stage(step.name, seconds, "\n".join(lines) or format_graph(*job.roots)))
    return job, stages


def _reasons(captured: Capture, job: GraphJob) -> dict[UOp, str]:
    """Why each node that ends a kernel is stored."""
    schedule, nodes = captured.schedule, toposort(*job.roots)
    flags = [step.flag for step in schedule.steps if isinstance(step, CheckStep)]
    results = captured.graph.func.results[: len(captured.results)]
    asked = {
        **{owner(x.src[0]): "an update starts from it" for x in nodes if x.op is Op.UPDATE},
        **{owner(x): "realize() or contiguous() stores it" for x in nodes if x.op is Op.CONTIGUOUS},
        **dict.fromkeys(flags, "it checks indices"),
        **dict.fromkeys(schedule.outputs, "it is the new value of a tensor or a gradient"),
        **{schedule.homes[position]: "it is a result" for position in results},
    }
    otherwise = "its readers' indices would nest too deeply"
    return {group.root: group.reason or asked.get(group.root, otherwise) for group in job.groups}


def _compile(
    ast: UOp, renderer: Renderer, plan: Mapping[str, Value]
) -> tuple[Choices, list[Stage], float, Program]:
    job, stages = KernelJob(ast, renderer, Choices(plan)), [Stage("kernel", 0, str(ast))]
    for step in KERNEL_PASSES:
        stages.append(Stage(step.name, _timed(step, job), job.source or str(job.graph)))
    program = make_program(ast, job.graph, job.source, renderer.key, job.binary)
    return job.choices, stages[:-1], stages[-1].seconds, program


def _timed(step: Pass[T], job: T) -> float:
    with graph_lock:
        start = time.perf_counter()
        step.run(job)
        return time.perf_counter() - start
