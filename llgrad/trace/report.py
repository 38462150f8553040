"""What `jit` did with a function's calls, and why."""

import sys
import traceback
from types import FrameType
from typing import NamedTuple

from llgrad.settings import settings
from llgrad.trace.code import is_library

MAX_FINDINGS = 20  # of each kind


class Finding(NamedTuple):
    """A reason, and the line of the user's code that gave it."""

    reason: str
    file: str | None = None
    line: int = 0
    is_hopeless: bool = False  # whether it is that compiling would be slower

    @classmethod
    def here(cls, reason: str, is_hopeless: bool = False) -> "Finding":
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and is_library(frame.f_globals.get("__name__")):
            if frame.f_globals.get("__name__") == "llgrad.trace.dispatch":
                return cls(reason, None, 0, is_hopeless)  # the function isn't running
            frame = frame.f_back
        if frame is None:
            return cls(reason, None, 0, is_hopeless)
        return cls(reason, frame.f_code.co_filename, frame.f_lineno, is_hopeless)

    @classmethod
    def of(cls, error: BaseException) -> "Finding":
        reason = f"tracing raised {type(error).__name__}: {error}"
        for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
            if not is_library(frame.f_globals.get("__name__")):
                return cls(reason, frame.f_code.co_filename, line)
        return cls(reason)

    def __str__(self) -> str:
        return self.reason if self.file is None else f"{self.reason} ({self.file}:{self.line})"


class Report:
    """Counts of a function's calls, by how they ran."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.replayed = 0
        self._compiled = self._rerun = self._in_numpy = self._kernels = 0
        self._obstacles: dict[Finding, None] = {}
        self._defeats: dict[Finding, None] = {}

    def has(self, reason: str) -> bool:
        return any(finding.reason == reason for finding in self._defeats)

    def note_trace(self, kernels: int, obstacles: list[Finding]) -> None:
        self._rerun += bool(obstacles)
        self._compiled += not obstacles
        self._kernels = kernels
        for finding in obstacles:
            self._add(self._obstacles, finding, "can't replay this call of")

    def note_numpy(self, finding: Finding | None, calls: int = 1) -> None:
        self._in_numpy += calls
        if finding is not None:
            self._add(self._defeats, finding, "NumPy runs")

    def _add(self, findings: dict[Finding, None], finding: Finding, heading: str) -> None:
        if finding not in findings and len(findings) < MAX_FINDINGS:
            findings[finding] = None
            if settings.debug:
                print(f"llgrad: {heading} {self.name}: {finding}", file=sys.stderr)

    def __str__(self) -> str:
        lines = [f"{self.name}:"]
        if self._compiled:
            traces, replays = _count(self._compiled, "trace"), _count(self.replayed, "replay")
            lines.append(f"  compiled as a whole: {traces}, {replays}")
        if self._rerun:
            lines.append(f"  compiled in parts, with its Python run: {_count(self._rerun, 'call')}")
            lines += [f"    {finding}" for finding in self._obstacles]
        if self._in_numpy or self._defeats:
            lines.append(f"  run by NumPy: {_count(self._in_numpy, 'call')}")
            lines += [f"    {finding}" for finding in self._defeats]
        if self._kernels:
            lines.append(f"  the latest trace ran {_count(self._kernels, 'kernel')}")
        return "\n".join(lines) if len(lines) > 1 else f"{self.name}: not called yet"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
