"""Helper processes that compile kernels in parallel, for a driver that compiles one at a time.

NVIDIA's does, however many threads ask. But it keeps what any process has built in a cache on disk.
So a helper builds a source first, and this process then finds it there. Nothing else comes back
from a helper, so one that fails costs only time.
"""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from subprocess import DEVNULL, PIPE

from llgrad.engine.device import Device

BACKLOG = 250_000  # characters of source that take longer to build than a helper does to start
MOST_HELPERS = 4  # each takes some hundreds of MB of the device's memory, while it lasts


class Helpers:
    """A pool of helper processes, which start when sources pile up and end with the last one."""

    def __init__(self, device: str, most: int) -> None:
        self._device, self._most = device, most
        self._lock, self._backlog = threading.Lock(), 0
        self._all: list[subprocess.Popen[bytes]] = []
        self._idle: list[subprocess.Popen[bytes]] = []

    @contextmanager
    def ahead_of(self, source: str) -> Iterator[None]:
        """A block in which to build a source. If a helper is available, it builds it first."""
        with self._lock:
            is_due = self._backlog >= BACKLOG and len(self._all) < self._most
            self._backlog += len(source)
            helper = self._idle.pop() if self._idle else self._start() if is_due else None
        try:
            if helper is not None and _ask(helper, source):
                self._idle.append(helper)
            yield
        finally:
            with self._lock:
                self._backlog -= len(source)
                if not self._backlog:
                    self._end()

    def _start(self) -> "subprocess.Popen[bytes] | None":
        if not sys.executable or getattr(sys, "frozen", False):  # that would be the application
            return None
        command = [
            sys.executable,
            "-P",
            "-c",
            f"import {__name__} as it; it.serve({self._device!r})",
        ]
        paths = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        with suppress(OSError):
            helper = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, env=paths)
            self._all.append(helper)
            return helper
        return None

    def _end(self) -> None:
        for helper in self._all:
            helper.kill()
        for helper in self._all:
            with suppress(OSError), helper:  # which closes its pipes, and waits
                pass
        self._all, self._idle = [], []


def _ask(helper: "subprocess.Popen[bytes]", source: str) -> bool:
    """Have a helper build a source, and wait. Returns whether it answered."""
    assert helper.stdin and helper.stdout
    with suppress(OSError):
        helper.stdin.write(f"{json.dumps(source)}\n".encode())
        helper.stdin.flush()
        return bool(helper.stdout.readline())
    return False


def serve(device: str) -> None:
    """The main loop of a helper process: build each source that arrives on stdin."""
    renderer = Device[device].renderer
    for line in sys.stdin:
        renderer.compile(json.loads(line))
        print(flush=True)
