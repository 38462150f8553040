"""A process that runs only while it answers a request, so that its idle threads slow nobody."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
# Past this, a request counts as hung. It must outlast the slowest peer's compilation.
TIMEOUT_SECONDS = 600
UNSUPPORTED = "no ordinary form"  # the reason when a library has no version of a case


class Failure(Exception):
    """A request that failed; the message goes in the report."""


class Worker:
    """Runs a `Harness`. If the process dies, the next request starts another."""

    def __init__(
        self,
        environment: Mapping[str, str],
        opening: tuple[str, ...] | None,
        module: str = "bench.harness",
        timeout: float = TIMEOUT_SECONDS,
    ) -> None:
        """`opening` has the arguments of the harness's `open`, which runs in the background."""
        self._environment = {**os.environ, **environment}
        self._opening, self._module, self._timeout = opening, module, timeout
        self._start()

    def wait_until_open(self) -> str:
        """The library's version. Raises Failure if it can't be used."""
        if self._opened is None:
            self._opened = self._receive(TIMEOUT_SECONDS)
        return str(_unwrap(self._opened))

    def request(self, method: str, *arguments: object, timeout: float | None = None) -> Any:
        if self.process.returncode is not None and self._opened and self._opened[0]:
            self._start()
        self.wait_until_open()
        with contextlib.suppress(OSError):  # receiving reports a dead process
            self._connection.send((method, arguments))
        return _unwrap(self._receive(timeout or self._timeout))

    def close(self) -> None:
        self._signal(signal.SIGKILL)
        self.process.wait()
        self._connection.close()

    def _start(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-m", self._module, str(theirs.fileno())],
                cwd=ROOT,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=2,  # standard output is the report's
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        self._opened: tuple[bool, Any] | None = None if self._opening else (True, "")
        if self._opening:
            self._connection.send(("open", self._opening))

    def _receive(self, timeout: float) -> tuple[bool, Any]:
        self._signal(signal.SIGCONT)
        try:
            if self._connection.poll(timeout):
                reply: tuple[bool, Any] = self._connection.recv()
                self._signal(signal.SIGSTOP)
                return reply
        except (EOFError, OSError):
            self.close()
            return False, f"its process ended with status {self.process.returncode}"
        self.close()
        return False, f"no answer in {timeout:.0f} s"

    def _signal(self, number: int) -> None:
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, number)


def _unwrap(reply: tuple[bool, Any]) -> Any:
    succeeded, value = reply
    if not succeeded:
        raise Failure(value)
    return value
