"""`explain`: the kernels, or the routine, that a function becomes."""

import importlib
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from llgrad.frontend.graph.recorder import Recorder
from llgrad.frontend.loops.replay import RoutineReplay
from llgrad.frontend.replay import WrongGuess
from llgrad.frontend.report import Finding
from llgrad.frontend.stretch import Failure
from llgrad.frontend.tiers import trace_stretch
from llgrad.lower.control.plans import LoopPlan
from llgrad.workbench import page
from llgrad.workbench.calls import call_of, forecast
from llgrad.workbench.capture import capture, name_of
from llgrad.workbench.kernels import KernelReport, Stage, report_kernels, walk_graph_passes
from llgrad.workbench.loops import LOOP_COLUMNS, loop_rows
from llgrad.workbench.routines import RoutineReport, report_routine
from llgrad.workbench.summary import facts, overview, pass_times, routine_facts
from llgrad.workbench.text import printable, table


def explain(function: Callable[..., Any], /, *args: Any, **keywords: Any) -> "Explanation":
    """Show how `function(*args, **keywords)` is compiled. No tensor or array changes.

    The function is traced as `jit` would, and its kernels or its loops are timed on copies of their
    inputs. For each loop, the report says why it is or isn't vectorized and threaded.
    A PyTorch module, or a function of PyTorch's tensors, goes to `llgrad.torch.explain`.

    >>> len(llgrad.explain(lambda x: np.exp(x).sum(), np.ones(100)).kernels)
    1
    """
    if _is_for_pytorch(function, *args, *keywords.values()):
        return importlib.import_module("llgrad.torch").explain(function, *args, **keywords)  # type: ignore[no-any-return]
    call, name = call_of(function, args, keywords), name_of(function)
    needs_routine, pause = forecast(call)
    on_turn = partial(_refuse_long_loops, name, pause) if pause else None
    while needs_routine:
        try:
            replay, found, *_ = trace_stretch(*call)
        except Failure as failure:
            finding, has_raised = failure.args
            if not has_raised:  # otherwise `capture` will raise the function's own error
                raise RuntimeError(f"jit doesn't compile {name}: {finding}") from None
            break
        if not isinstance(replay, RoutineReplay):
            pause = replay.pause
            break
        try:
            routine = report_routine(replay, *found[1:3])
            return Explanation(name, replay.device.name, [], [], routine, replay.pause)
        except WrongGuess:  # as under `jit`, trace again without guessing
            call.options.may_guess = False
    captured = capture(function, args, keywords, on_turn=on_turn)
    job, stages = walk_graph_passes(captured.schedule)
    kernels = report_kernels(captured, job)
    return Explanation(name, captured.schedule.device.name, kernels, stages, None, pause)


def _is_for_pytorch(*given: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and any(isinstance(x, torch.Tensor | torch.nn.Module) for x in given)


def _refuse_long_loops(name: str, pause: Finding, trace: Recorder) -> None:
    """Raise at a long loop after a break.

    Tracing it needs real values, which only running the call gives.
    """
    trace.pace.turn()
    if not trace.has_tensors and trace.pace.is_long(is_plain=True):
        raise RuntimeError(
            f"jit compiles {name} in parts, and a long loop comes after a break: {pause}. Explain "
            "a function that starts at the loop, or profile this one"
        )


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """Print it, show it in a notebook, `save` it, or look into its `kernels` or its `routine`."""

    name: str
    device: str
    kernels: list[KernelReport]
    stages: list[Stage]  # of the whole graph, up to its kernels
    routine: RoutineReport | None  # in place of those two
    pause: Finding | None  # the first break, if `jit` compiles the function in parts

    @property
    def loops(self) -> list[LoopPlan]:
        """How each compiled loop runs. Kernels have none, since their loops are written out."""
        return self.routine.loops if self.routine else []

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one HTML page, which needs no other file."""
        Path(path).write_text(page.document(self.name, self._repr_html_()), encoding="utf-8")

    def _notes(self) -> list[str]:
        shown = "only the first is shown" if self.routine else "they are shown as one"
        note = f"jit compiles it in parts, and {shown}. The first break: {self.pause}"
        return [printable(note)] if self.pause else []

    def __repr__(self) -> str:
        noun, count = ("loop", len(self.loops)) if self.routine else ("kernel", len(self.kernels))
        what = f"{'a routine with ' if self.routine else ''}{count} {noun}{'s' * (count != 1)}"
        parts = [f"{printable(self.name)}: {what} on {self.device}", *self._notes()]
        if self.loops:
            parts.append(table(loop_rows(self.loops), LOOP_COLUMNS))
        if self.routine:
            parts.append(_labelled(routine_facts(self.routine), ""))
        if self.kernels:
            parts.append(table(overview(self.kernels, self.device), words=3))
            parts.append(f"passes  {pass_times(self.stages[1:])}")
        for position, kernel in enumerate(self.kernels):
            parts.append(f"{position} {kernel.name}\n{_labelled(facts(kernel), '  ')}")
        return "\n\n".join(parts)

    def _repr_html_(self) -> str:
        if self.routine:
            parts = page.of_routine(self.routine)
        else:
            parts = page.of_kernels(self.device, self.kernels, self.stages)
        return page.fragment(self.name, self.device, self._notes(), parts)


def _labelled(labelled: dict[str, list[str]], indent: str) -> str:
    return "\n".join(
        f"{indent}{'' if at else label:<8}{text}"
        for label, texts in labelled.items()
        for at, text in enumerate(texts)
    )
