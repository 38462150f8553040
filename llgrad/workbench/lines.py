"""Finds the line of the user's code that made each node."""

import linecache
import sys
import sysconfig
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import numpy as np

from llgrad.ir.uop import UOp

_LIBRARIES = tuple(str(x / "_")[:-1] for x in (Path(__file__).parents[1], Path(np.__file__).parent))
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
_recording = threading.RLock()


class Line(NamedTuple):
    file: str
    number: int

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.number).strip()


@contextmanager
def recording_lines() -> Iterator[dict[UOp, Line]]:
    """The line for each node that this thread makes. The hook exists only within the block."""
    lines: dict[UOp, Line] = {}
    thread = threading.get_ident()
    with _recording:
        derive = UOp._derive

        def recording(node: UOp) -> None:
            derive(node)
            if threading.get_ident() == thread and (line := _users_line(sys._getframe(1))):
                lines[node] = line

        UOp._derive = recording  # type: ignore[method-assign, assignment]
        try:
            yield lines
        finally:
            UOp._derive = derive  # type: ignore[method-assign]


def _users_line(frame: FrameType | None) -> Line | None:
    while frame is not None:
        file = frame.f_code.co_filename
        if not file.startswith(_LIBRARIES) and Path(file).parent != _STANDARD_LIBRARY:
            return Line(file, frame.f_lineno)
        if frame.f_globals.get("__package__") == __package__:
            break  # whoever called the workbench didn't make this node
        frame = frame.f_back
    return None
