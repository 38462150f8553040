"""What the terminal's report and the page both say about kernels and routines."""

from collections.abc import Sequence
from pathlib import Path

from llgrad.workbench.kernels import KernelReport, Stage
from llgrad.workbench.roofline import share_of_roofline
from llgrad.workbench.routines import RoutineReport
from llgrad.workbench.text import billions, milliseconds, percent, printable

_HEADER = ["", "kernel", "kind", "operations", "bytes", "ms", "GFLOP/s", "GB/s", "roofline"]


def overview(kernels: Sequence[KernelReport], device: str) -> list[list[str]]:
    rows = [_HEADER]
    for position, kernel in enumerate(kernels):
        (operations, nbytes, _), seconds = kernel.work, kernel.seconds
        rows.append(
            [
                *(str(position), kernel.name, "backward" if kernel.backward else "forward"),
                *(f"{operations:,}", f"{nbytes:,}", milliseconds(seconds) if seconds else ""),
                *(billions(operations, seconds), billions(nbytes, seconds)),
                percent(share_of_roofline(kernel.work, seconds, device)),
            ]
        )
    return rows


def facts(kernel: KernelReport) -> dict[str, list[str]]:
    """Lines of text under each label. Some are the user's own, so a page must escape them."""
    return {
        "from": [printable(f"{Path(x.file).name}:{x.number}  {x.text}") for x in kernel.lines],
        "reads": [", ".join(f"kernel {at}" for at in kernel.after)] if kernel.after else [],
        "stored": [f"because {kernel.reason}"],
        "plan": [
            f"{name} = {choice.value}  (of {', '.join(map(str, choice.options))})"
            for name, choice in kernel.plan.items()
            if len(choice.options) > 1
        ],
        "passes": [pass_times([*kernel.stages[1:], Stage("compile", kernel.compile_seconds, "")])],
    }


def routine_facts(routine: RoutineReport) -> dict[str, list[str]]:
    failure = printable(f"on these arguments, so jit runs them in Python: {routine.failure}")
    return {
        "time": [] if routine.failure else [f"{milliseconds(routine.seconds)} ms"],
        "fails": [failure] if routine.failure else [],
        "passes": [
            pass_times([*routine.stages[1:], Stage("compile", routine.compile_seconds, "")])
        ],
    }


def pass_times(stages: Sequence[Stage]) -> str:
    return ", ".join(f"{stage.name} {1e3 * stage.seconds:.1f} ms" for stage in stages)
