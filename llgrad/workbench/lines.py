"""Finds the line of the user's code that is running, and the lines that each kernel comes from."""

import linecache
import sysconfig
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from llgrad.engine.schedule import Schedule
from llgrad.frontend.interpreter.frames import Frame
from llgrad.ir.func import Closure
from llgrad.ir.graph import toposort
from llgrad.ir.ops import TRANSPARENT, Op
from llgrad.ir.uop import UOp
from llgrad.lower.fusion.overwrite import Step

_LIBRARIES = tuple(str(x / "_")[:-1] for x in (Path(__file__).parents[1], Path(np.__file__).parent))
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))


class Line(NamedTuple):
    file: str
    number: int

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.number).strip()


@cache
def is_users(file: str) -> bool:
    """Whether a file of code isn't llgrad's, NumPy's or Python's own."""
    return not file.startswith((*_LIBRARIES, "<frozen ")) and Path(file).parent != _STANDARD_LIBRARY


def users_line(frames: list[Frame]) -> Line | None:
    """The innermost of the user's lines."""
    lines = (Line(frame.code.source.co_filename, frame.line) for frame in reversed(frames))
    return next((line for line in lines if is_users(line.file)), None)


def kernel_lines(
    graph: Closure, schedule: Schedule, lines: Mapping[UOp, Line | None]
) -> list[list[Line]]:
    """Those of each kernel, from those of the graph's nodes."""
    origins: dict[UOp, set[Line]] = {}
    for node, home in zip(graph.nodes, schedule.homes):
        moves_nothing = node.op in (Op.RESHAPE, Op.CONTIGUOUS, Op.CHECK, *TRANSPARENT)
        if (line := lines.get(node)) and node.buffer is None and not moves_nothing:
            origins.setdefault(home, set()).add(line)
    members = [_members(step) for step in schedule.steps if isinstance(step, Step)]
    return [sorted({line for x in nodes for line in origins.get(x, ())}) for nodes in members]


def _members(step: Step) -> list[UOp]:
    reads = {*step.kernel.reads, *step.donors.values()}
    nodes = toposort(*step.kernel.writes, sources=lambda node: () if node in reads else node.src)
    return [node for node in nodes if node not in reads]


def short_form(lines: Sequence[Line]) -> str:
    """Such as "model.py:12,14 layers.py:7"."""
    numbers: dict[str, list[str]] = {}
    for line in lines:
        numbers.setdefault(Path(line.file).name, []).append(str(line.number))
    return " ".join(f"{name}:{','.join(found)}" for name, found in numbers.items())
