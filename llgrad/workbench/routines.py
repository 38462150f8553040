"""What `explain` finds out about a routine."""

import copy
import ctypes
import math
import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from llgrad.engine.cell import Cell
from llgrad.engine.memory import address_of
from llgrad.frontend.loops.replay import RoutineReplay
from llgrad.frontend.replay import BadIndex
from llgrad.frontend.report import Finding
from llgrad.lower.control.plans import LoopPlan
from llgrad.workbench.kernels import SAMPLES, Stage

LONG_SECONDS = 0.1  # a routine that takes this long is timed only once
CACHE_LINE = 64  # a copy has the same offset within a cache line as its array


@dataclass(eq=False, repr=False)
class RoutineReport:
    """A function with loops or branches, from the user's lines to machine code."""

    name: str
    loops: list[LoopPlan]
    stages: list[Stage]  # the last is the source
    compile_seconds: float  # the time from the source to machine code
    assembly: str
    seconds: float = 0  # of one run; 0 if it fails
    failure: Finding | None = None  # the check that it fails on these arguments

    @property
    def source(self) -> str:
        """LLVM IR, before LLVM's optimizer."""
        return self.stages[-1].text

    def __repr__(self) -> str:
        return f"<RoutineReport {self.name}>"


def report_routine(replay: RoutineReplay, arrays: list[Any], words: list[Any]) -> RoutineReport:
    """Time a routine on copies of the arrays and the generators that its guard gives."""
    routine = replay.routine
    *stages, last = map(Stage._make, routine.stages())
    report = RoutineReport(routine.name, list(replay.loops), stages, last.seconds, last.text)
    replay, least = replace(replay, saved=[]), math.inf
    for _ in range(SAMPLES):
        generators = [x if isinstance(x, np.ndarray) else copy.deepcopy(x) for x in arrays]
        _memory, moved = _copied(arrays, words, routine.addresses)
        start = time.perf_counter()
        try:
            replay.begin(generators, moved)
        except BadIndex as error:
            report.failure = error.args[0]
            break
        report.seconds = least = min(least, time.perf_counter() - start)
        if least > LONG_SECONDS:
            break
    return report


def _copied(
    arrays: list[Any], words: list[Any], addresses: list[int]
) -> tuple[list[Any], list[Any]]:
    """New memory, in which the arrays overlap as they do now, and words that point into it."""
    spans: list[list[int]] = []
    for low, high in sorted(byte_bounds(x) for x in arrays if isinstance(x, np.ndarray) and x.size):
        if spans and low < spans[-1][1]:
            spans[-1][1] = max(spans[-1][1], high)
        else:
            spans.append([low, high])
    memory = []
    moved: list[Any] = [Cell(x.value, x.device) if isinstance(x, Cell) else x for x in words]
    for low, high in spans:
        memory.append(block := np.empty(high - low + CACHE_LINE, np.uint8))
        first = address_of(block) + (low - address_of(block)) % CACHE_LINE
        ctypes.memmove(first, low, high - low)
        for at in addresses:
            if low <= words[at] < high:
                moved[at] += first - low
        for at, x in enumerate(words):  # another device than the CPU takes the arrays themselves
            if isinstance(x, np.ndarray) and x.size and low <= address_of(x) < high:
                offset = address_of(x) - low + first - address_of(block)
                moved[at] = np.ndarray(x.shape, x.dtype, block, offset, x.strides)
    return memory, moved
