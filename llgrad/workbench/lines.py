"""Finds the line of the user's code that is running."""

import linecache
import sys
import sysconfig
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import numpy as np

_LIBRARIES = tuple(str(x / "_")[:-1] for x in (Path(__file__).parents[1], Path(np.__file__).parent))
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))


class Line(NamedTuple):
    file: str
    number: int

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.number).strip()


def is_users(file: str) -> bool:
    """Whether a file of code isn't llgrad's, NumPy's or Python's own."""
    return not file.startswith((*_LIBRARIES, "<frozen ")) and Path(file).parent != _STANDARD_LIBRARY


def users_line() -> Line | None:
    """The innermost of the user's lines on the stack."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if is_users(file := frame.f_code.co_filename):
            return Line(file, frame.f_lineno)
        frame = frame.f_back
    return None
