"""Finds the line of the user's code that is running."""

import linecache
import sysconfig
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from llgrad.frontend.interpreter.frames import Frame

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
