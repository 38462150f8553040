"""What `jit` did with a function's calls, and why."""

import sys
from collections import Counter
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from llgrad.settings import settings

MAX_FINDINGS = 20  # of each kind

Way = Literal["traced", "replayed", "parts", "plain"]


class Finding(NamedTuple):
    """A reason, and the line of the user's code that gave it."""

    reason: str
    file: str | None = None
    line: int = 0

    def __str__(self) -> str:
        return self.reason if self.file is None else f"{self.reason} ({self.file}:{self.line})"


class Report(str):
    """What `f.report()` gives: text to print, which also has its facts as attributes."""

    traced: int  # calls that were compiled as a whole, after a new trace
    replayed: int  # calls that were compiled as a whole, and ran none of their Python
    parts: int  # calls that were compiled in stretches
    plain: int  # calls that ran as the plain function
    latest: Way | None  # the name of the count that the latest call is in
    traces: int  # of whole calls and of stretches
    kernels: int  # that the latest traced call ran
    loops: tuple[Any, ...]  # how each of that call's compiled loops runs
    breaks: tuple[Finding, ...]  # what divided calls into stretches
    fallbacks: tuple[Finding, ...]  # why calls, or their ends, ran as plain Python
    faults: tuple[Finding, ...]  # errors of llgrad's own, which the calls have gone on without


class Tally:
    """Counts a function's calls and collects their reasons, for `report()`."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.replayed = self.plain = 0  # the fast paths add to these directly
        self.traces = self.kernels = 0
        self.loops: tuple[Any, ...] = ()
        self.written_out: Finding | None = None
        self.faults: dict[Finding, None] = {}
        self._calls = Counter[Way]()
        self._latest: tuple[Way | None, int] = None, 0  # and `replayed` at the time
        self._breaks: dict[Finding, None] = {}
        self._fallbacks: dict[Finding, None] = {}

    @property
    def calls(self) -> int:
        return self._calls.total() + self.replayed + self.plain

    def note(
        self, way: Way, breaks: Iterable[Finding] = (), fallback: Finding | None = None
    ) -> None:
        self._calls[way] += 1
        self._latest = way, self.replayed
        for finding in breaks:
            if way == "parts":
                self._add(self._breaks, finding, "a break in")
            else:
                self.note_fallback(finding)
        if fallback is not None:
            self.note_fallback(fallback)

    def note_whole(self, is_traced: bool) -> None:
        if is_traced:
            self.note("traced")
        self.replayed += not is_traced

    def note_fallback(self, finding: Finding) -> None:
        self._add(self._fallbacks, finding, "Python runs")

    def _add(self, findings: dict[Finding, None], finding: Finding, heading: str) -> None:
        if finding not in findings and len(findings) < MAX_FINDINGS:
            findings[finding] = None
            if settings.debug:
                print(f"llgrad: {heading} {self.name}: {finding}", file=sys.stderr)

    def report(self) -> Report:
        calls, lines = self._calls + Counter(plain=self.plain), [f"{self.name}:"]
        if calls["traced"] or self.replayed:
            traces, replays = _count(calls["traced"], "trace"), _count(self.replayed, "replay")
            lines.append(f"  compiled as a whole: {traces}, {replays}")
        if calls["parts"]:
            lines.append(
                f"  compiled in parts, with its Python run: {_count(calls['parts'], 'call')}"
            )
            lines += [f"    {finding}" for finding in self._breaks]
        if calls["plain"] or self._fallbacks:
            which = _count(calls["plain"], "call") if calls["plain"] else "the ends of some calls"
            lines.append(f"  run by NumPy: {which}")
            lines += [f"    {finding}" for finding in self._fallbacks]
        if self.kernels:
            lines.append(f"  the latest trace ran {_count(self.kernels, 'kernel')}")
        lines += [f"    a loop, {loop}" for loop in self.loops]
        if self.written_out is not None:
            lines.append(f"    a loop is written out: {self.written_out}")
        told = [x.reason for x in self._fallbacks]
        untold = [x for x in self.faults if not any(y.endswith(x.reason) for y in told)]
        lines += [f"  worked around: {fault}" for fault in untold]
        report = Report("\n".join(lines) if len(lines) > 1 else f"{self.name}: not called yet")
        report.traced, report.parts, report.plain = calls["traced"], calls["parts"], calls["plain"]
        report.replayed, report.traces, report.kernels = self.replayed, self.traces, self.kernels
        report.latest = self._latest[0] if self._latest[1] == self.replayed else "replayed"
        report.breaks, report.fallbacks = tuple(self._breaks), tuple(self._fallbacks)
        report.loops, report.faults = self.loops, tuple(self.faults)
        return report


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
