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


def users_line() -> Line | None:
    """The innermost line that isn't llgrad's, NumPy's or Python's own."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        file = frame.f_code.co_filename
        if not file.startswith(_LIBRARIES) and Path(file).parent != _STANDARD_LIBRARY:
            return Line(file, frame.f_lineno)
        frame = frame.f_back
    return None
