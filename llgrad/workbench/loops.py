"""The table of a routine's loops, which `explain` and `profile` both show."""

from collections.abc import Iterable
from pathlib import Path

from llgrad.lower.control.plans import LoopPlan
from llgrad.workbench.lines import Line
from llgrad.workbench.text import printable

_HEADER = ["loop", "", "vectorized", "threaded", "because"]
LOOP_COLUMNS = len(_HEADER)


def loop_rows(loops: Iterable[LoopPlan]) -> list[list[str]]:
    """The table's rows. They hold the user's source, so an HTML page must escape them."""
    rows = [_HEADER]
    for loop in loops:
        place, text = f"{Path(loop.file).name}:{loop.line}", Line(loop.file, loop.line).text
        lanes = f"{loop.lanes} lanes" if loop.lanes > 1 else "no"
        reason = loop.reason or "its iterations are independent"
        threaded = "yes" if loop.is_threaded else "no"
        rows.append([printable(place), printable(text), lanes, threaded, reason])
    return rows
