"""`explain`: the kernels that a function becomes."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llgrad.workbench import page
from llgrad.workbench.capture import capture, name_of
from llgrad.workbench.kernels import KernelReport, Stage, report_kernels, walk_graph_passes
from llgrad.workbench.summary import facts, overview, pass_times
from llgrad.workbench.text import printable, table


def explain(function: Callable[..., Any], /, *args: Any, **keywords: Any) -> "Explanation":
    """Show how `function(*args, **keywords)` is compiled. No tensor changes.

    The function is traced as `jit` would, and its kernels are timed on copies of their inputs.
    """
    captured = capture(function, args, keywords)
    job, stages = walk_graph_passes(captured.schedule)
    kernels = report_kernels(captured, job)
    return Explanation(name_of(function), captured.schedule.device.name, kernels, stages)


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """Print it, show it in a notebook, `save` it, or look into its `kernels`."""

    name: str
    device: str
    kernels: list[KernelReport]
    stages: list[Stage]  # of the whole graph, up to its kernels

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one HTML page, which needs no other file."""
        Path(path).write_text(page.document(self.name, self._repr_html_()), encoding="utf-8")

    def __repr__(self) -> str:
        count = len(self.kernels)
        parts = [f"{printable(self.name)}: {count} kernel{'s' * (count != 1)} on {self.device}"]
        if self.kernels:
            parts.append(table(overview(self.kernels, self.device), words=3))
            parts.append(f"passes  {pass_times(self.stages[1:])}")
        for position, kernel in enumerate(self.kernels):
            lines = [
                f"  {'' if at else label:<8}{text}"
                for label, texts in facts(kernel).items()
                for at, text in enumerate(texts)
            ]
            parts.append("\n".join([f"{position} {kernel.name}", *lines]))
        return "\n\n".join(parts)

    def _repr_html_(self) -> str:
        return page.fragment(self.name, self.device, self.kernels, self.stages)
