"""Finds the line of the user's code that is running, and the lines that each kernel comes from."""

import linecache
import sysconfig
from collections.abc import Container, Mapping, Sequence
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
    """One line of the user's source."""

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
    """The user's lines for each kernel, given the line of each node."""
    origins: dict[UOp, set[Line]] = {}
    for node, home in zip(graph.nodes, schedule.homes):
        moves_nothing = node.op in (Op.RESHAPE, Op.CONTIGUOUS, Op.CHECK, *TRANSPARENT)
        if (line := lines.get(node)) and node.buffer is None and not moves_nothing:
            origins.setdefault(home, set()).add(line)
    kernels = [step.kernel for step in schedule.steps if isinstance(step, Step)]
    stored = {node for kernel in kernels for node in kernel.writes}
    found: list[list[Line]] = []
    readers: dict[UOp, list[Line]] = {}
    for _, writes, reads, _ in reversed(kernels):
        own = sorted({line for x in _members(writes, stored) for line in origins.get(x, ())})
        found.append(own or readers.get(writes[0], []))  # an early part of a composite has none
        readers |= dict.fromkeys(reads, found[-1])
    return found[::-1]


def _members(writes: Sequence[UOp], stored: Container[UOp]) -> list[UOp]:
    """The nodes that a kernel computes."""
    return toposort(*writes, sources=lambda node: [x for x in node.src if x not in stored])


def short_form(lines: Sequence[Line]) -> str:
    """Such as "model.py:12,14 layers.py:7"."""
    numbers: dict[str, list[str]] = {}
    for line in lines:
        numbers.setdefault(Path(line.file).name, []).append(str(line.number))
    return " ".join(f"{name}:{','.join(found)}" for name, found in numbers.items())
