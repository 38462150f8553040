"""Reports each kernel, compilation and transfer to observers, such as the profiler.

Callers test `observers` first, so that there is no other cost while it is empty.
"""

import atexit
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from llgrad.engine.device import Call, Device, Require
from llgrad.ir.ops import Op
from llgrad.lower.kernel import arguments
from llgrad.lower.work import Work, count_work
from llgrad.settings import settings


class Event(NamedTuple):
    kind: str  # "forward" or "backward" for a kernel, "routine", "compile", "upload", "download"
    name: str
    device: str  # empty for a compile
    thread: int
    start: float  # by `time.perf_counter`
    seconds: float
    operations: int
    nbytes: int
    is_double: bool
    loops: tuple[Any, ...] = ()  # the plan of each loop, for a routine
    origin: str = ""  # the lines that a kernel comes from, where a front knows them


observers: list[Callable[[Event], None]] = []


def report(
    kind: str,
    name: str,
    device: str,
    start: float,
    seconds: float,
    work: Work,
    *loops: Any,
    origin: str = "",
) -> None:
    thread = threading.get_native_id()
    event = Event(kind, name, device, thread, start, seconds, *work, loops, origin)
    for observer in observers.copy():
        observer(event)


@contextmanager
def transfer(kind: str, device: Device, nbytes: int) -> Iterator[None]:
    """Report a copy to or from a device, without the work that it had to wait for."""
    device.synchronize()
    start = time.perf_counter()
    yield
    seconds = time.perf_counter() - start
    report(kind, f"{nbytes:,} bytes", device.name, start, seconds, Work(nbytes=nbytes))


class ObservedSteps:
    """Runs steps one at a time, and reports each kernel."""

    def __init__(
        self,
        device: Device,
        steps: Sequence[Call | Require],
        blocks: int,
        origins: Sequence[str] = (),
    ) -> None:
        """`origins` is empty, or has the source lines of each `Call`."""
        remaining = iter(origins)
        self._steps = [
            _ObservedCall(device, step, blocks, next(remaining, "")).run
            if isinstance(step, Call)
            else device.link([step], blocks)
            for step in steps
        ]

    def run(self, blocks: list[Any], scalars: Sequence[int]) -> int:
        """Run the steps, as a `Runner` does."""
        return next((at for at, run in enumerate(self._steps) if run(blocks, scalars) >= 0), -1)


class _ObservedCall:
    def __init__(self, device: Device, call: Call, blocks: int, origin: str) -> None:
        self._device, self._ast, self._name = device.name, call.program.ast, call.program.name
        self._kind, self._origin = "backward" if call.backward else "forward", origin
        self._timer, self._work = device.link_timed([call], blocks), count_work(self._ast)
        sizes = [slot for slot, node in arguments(self._ast).items() if node.op is Op.SIZE]
        self._sizes = {slot: call.slots[slot] - blocks for slot in sizes}

    def run(self, blocks: list[Any], scalars: Sequence[int]) -> int:
        seconds = self._timer(blocks, scalars)
        start, work = time.perf_counter() - seconds, self._work
        if self._sizes:
            work = count_work(self._ast, {slot: scalars[at] for slot, at in self._sizes.items()})
        report(self._kind, self._name, self._device, start, seconds, work, origin=self._origin)
        return -1


class _Log:
    """Prints a line for each event, and totals."""

    def __init__(self) -> None:
        self._totals: dict[str, tuple[int, float]] = defaultdict(lambda: (0, 0.0))

    def __call__(self, event: Event) -> None:
        count, seconds = self._totals[event.kind]
        self._totals[event.kind] = count + 1, seconds + event.seconds
        line = f"{event.kind:<8} {event.device:<6} {event.name:<36} {1e3 * event.seconds:9.3f} ms"
        for amount, unit in ((event.nbytes, "GB/s"), (event.operations, "GFLOP/s")):
            if amount and event.seconds:
                line += f" {amount / event.seconds / 1e9:8.1f} {unit}"
        print(f"llgrad: {line}", file=sys.stderr)

    def print_totals(self) -> None:
        for kind, (count, seconds) in self._totals.items():
            print(f"llgrad: total {kind}: {count} in {1e3 * seconds:.3f} ms", file=sys.stderr)


if settings.debug:
    observers.append(_log := _Log())
    atexit.register(_log.print_totals)
