"""The shapes that a function's inputs have had, from which a trace picks its run-time sizes."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from llgrad.frontend.report import Finding

MAX_INPUTS = 10_000  # how many inputs' shapes a function remembers
TRIES = 2  # tries at making an axis a size. One may fail by chance, as `x[:3]` does on three rows


@dataclass(eq=False)
class AxisHistory:
    """The history of one axis of an input, or of an int, across a function's traces."""

    first: int = 0  # its first extent above 1. Extents of 0 and 1 broadcast, and are never sizes
    largest: int = 0
    has_changed: bool = False
    tries: int = TRIES  # none are left once a trace has needed its value


class InputHistory(NamedTuple):
    """The history of one input."""

    axes: list[AxisHistory]
    shapes: set[tuple[int, ...]]  # the first few


@dataclass
class ShapeLog:
    """What a function's traces have learned about the shapes of its inputs."""

    inputs: dict[Hashable, InputHistory] = field(default_factory=dict)  # by path and rank
    # The breaks that happen with exact sizes too, each with the tier that met it.
    breaks: set[tuple[type, Finding]] = field(default_factory=set)
    calls_repeat: bool = False  # whether any call came between the latest two that were traced
    keeps_changing: bool = False

    def input(self, key: Hashable, rank: int) -> InputHistory:
        if key not in self.inputs:
            if len(self.inputs) > MAX_INPUTS:
                self.inputs.clear()
            self.inputs[key] = InputHistory([AxisHistory() for _ in range(rank)], set())
        return self.inputs[key]
