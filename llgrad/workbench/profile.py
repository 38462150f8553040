"""`profile`: the time of each kernel, routine, compile and transfer."""

import json
import os
from collections import defaultdict
from pathlib import Path
from typing import Any, Self

from llgrad.engine.events import Event, observers
from llgrad.lower.work import Work
from llgrad.workbench.loops import LOOP_COLUMNS, loop_rows
from llgrad.workbench.roofline import share_of_roofline
from llgrad.workbench.text import billions, html_table, milliseconds, percent, printable, table

_KERNELS = ("forward", "backward")
_HEADER = ["name", "kind", "device", "from", "count", "total ms", "each ms"]
_HEADER += ["GFLOP/s", "GB/s", "roofline"]


def profile() -> "Profile":
    """Time all that llgrad does within a `with` block, on any thread.

    Printing it gives a table, and `save` writes a trace for Perfetto.

    >>> with llgrad.profile() as p:
    ...     y = (Tensor([1.0]) + 1).realize()
    >>> p.save("trace.json")
    """
    return Profile()


class Profile:
    """`events` holds a record for each kernel, routine, compile and transfer, in order."""

    def __init__(self) -> None:
        self.events: list[Event] = []

    def __enter__(self) -> Self:
        if self.events.append in observers:
            raise RuntimeError("this profile is already running")
        observers.append(self.events.append)
        return self

    def __exit__(self, *exception: object) -> None:
        observers.remove(self.events.append)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the events in the Chrome trace format."""
        origin = min((event.start for event in self.events), default=0)
        tracks: dict[tuple[int, str], int] = {}
        records: list[dict[str, Any]] = [
            {
                "ph": "X",
                "name": event.name if event.kind in _KERNELS else f"{event.kind} {event.name}",
                "cat": event.kind,
                "ts": 1e6 * (event.start - origin),
                "dur": 1e6 * event.seconds,
                "pid": 1,
                "tid": tracks.setdefault((event.thread, _track(event)), len(tracks) + 1),
                "args": _details(event),
            }
            for event in self.events
        ]
        names = [("process_name", 0, "llgrad")]
        names += [("thread_name", tid, f"{name}, thread {n}") for (n, name), tid in tracks.items()]
        records += [
            {"ph": "M", "name": kind, "pid": 1, "tid": tid, "args": {"name": name}}
            for kind, tid, name in names
        ]
        Path(path).write_text(json.dumps({"traceEvents": records}), encoding="utf-8")

    def __repr__(self) -> str:
        return "\n\n".join([table(*x) for x in self._tables()])

    def _repr_html_(self) -> str:
        return "".join([html_table(*x) for x in self._tables()])

    def _tables(self) -> list[tuple[list[list[str]], int]]:
        """Each table's rows, and how many of its columns hold words."""
        loops = sorted({loop for event in self.events for loop in event.loops})
        rows = self._rows()
        if not any(event.origin for event in self.events):
            rows = [row[:3] + row[4:] for row in rows]
        words = rows[0].index("count")
        return [(rows, words), *([(loop_rows(loops), LOOP_COLUMNS)] if loops else [])]

    def _rows(self) -> list[list[str]]:
        """Kernels and routines with the slowest first, then a total for each kind of event."""
        kernels, totals = defaultdict(list), defaultdict(list)
        for event in self.events:
            totals[event.kind, event.device].append(event)
            if event.kind in (*_KERNELS, "routine"):
                work = event.operations, event.nbytes, event.loops, event.origin
                kernels[event.name, event.kind, event.device, work].append(event)
        slowest = sorted(kernels.values(), key=_seconds, reverse=True)
        return [
            _HEADER,
            *[_row(x[0].name, x, with_roofline=x[0].kind in _KERNELS) for x in slowest],
            *[_row("total", totals[key], with_roofline=False) for key in sorted(totals)],
        ]


def _details(event: Event) -> dict[str, Any]:
    if event.kind == "routine":
        return {"loops": [str(loop) for loop in event.loops]}
    origin = {"from": event.origin} if event.origin else {}
    return {"operations": event.operations, "bytes": event.nbytes, **origin}


def _track(event: Event) -> str:
    return f"{event.device} {event.kind}".strip()


def _seconds(events: list[Event]) -> float:
    return sum(event.seconds for event in events)


def _row(name: str, events: list[Event], with_roofline: bool) -> list[str]:
    first, seconds = events[0], _seconds(events)
    work = Work(sum(x.operations for x in events), sum(x.nbytes for x in events), first.is_double)
    origin = printable(first.origin) if with_roofline else ""
    return [
        *(printable(name), first.kind, first.device, origin, str(len(events))),
        *(milliseconds(seconds), milliseconds(seconds / len(events))),
        *(billions(work.operations, seconds), billions(work.nbytes, seconds)),
        percent(share_of_roofline(work, seconds, first.device) if with_roofline else None),
    ]
