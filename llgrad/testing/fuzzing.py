"""Runs random programs in other processes, so that a crash or a hang is a finding too."""

import contextlib
import gc
import multiprocessing
import os
import signal
import time
import traceback
from multiprocessing.connection import Connection
from random import Random
from typing import Any, NamedTuple

from llgrad.frontend import faults
from llgrad.testing.derivative_generator import generate_derivatives
from llgrad.testing.differential import InvalidProgramError
from llgrad.testing.generator import generate
from llgrad.testing.loop_generator import generate_loops
from llgrad.testing.programs import FuzzProgram, shrink
from llgrad.testing.python_generator import generate_python
from llgrad.testing.transform_generator import generate_transforms

HANG_SECONDS = 120  # for one program: a driver can take seconds to build each kernel
SHRINK_SECONDS = 30  # for one failure: longer gives shorter scripts
COLLECTED_OBJECTS = 20_000  # between collections of garbage: more take memory, and fewer time
GENERATORS = {
    "arrays": generate,
    "python": generate_python,
    "loops": generate_loops,
    "derivatives": generate_derivatives,
    "transforms": generate_transforms,
}


class Discrepancy(NamedTuple):
    """How a program failed."""

    kind: str  # shrinking keeps this the same
    message: str
    is_specific: bool = False  # failures of this kind probably have one cause


class Counterexample(NamedTuple):
    """A failing program, after shrinking."""

    seed: int
    program: FuzzProgram | None  # None if even writing it failed
    failure: Discrepancy


def failure_of(program: FuzzProgram) -> Discrepancy | None:
    """Run a program in this process."""
    try:
        program._run()
    except InvalidProgramError:
        return None
    except Exception as error:
        return _describe(error)
    return None


def _describe(error: Exception) -> Discrepancy:
    """A mismatch is a wrong value. Any other error's kind is its type and where it arose."""
    frames = traceback.extract_tb(error.__traceback__)
    if frames[-1].name in ("_compare", "assert_array_compare", "_require_same"):
        return Discrepancy("wrong value", str(error))
    message = "".join(traceback.format_exception(error, limit=-3)[1:]).rstrip()
    # The verifier raises every error from these two functions.
    place = next(frame for frame in reversed(frames) if frame.name not in ("_fail", "_require"))
    return Discrepancy(f"{type(error).__name__} in {place.name}", message[:2000], is_specific=True)


class Worker:
    """A child process that runs programs, and is replaced when it dies."""

    def __init__(self, device: str | None, kind: str = "all") -> None:
        self._options = device, kind
        self._process: Any = None
        self.stopped = False

    def try_seed(self, seed: int) -> Counterexample | None:
        program = self._ask(seed)
        if isinstance(program, Discrepancy):
            return Counterexample(seed, None, program)
        failure = self._ask(program)
        return None if failure is None else Counterexample(seed, program, failure)

    def shrink(self, finding: Counterexample, seconds: float = SHRINK_SECONDS) -> Counterexample:
        deadline, latest = time.monotonic() + seconds, [finding.failure]

        def fails(program: FuzzProgram) -> bool:
            failure = self._ask(program) if time.monotonic() < deadline else None
            if alike := failure is not None and failure.kind == finding.failure.kind:
                latest.append(failure)
            return alike

        if finding.program is None:
            return finding
        return Counterexample(finding.seed, shrink(finding.program, fails), latest[-1])

    def stop(self) -> None:
        """End the process for good. Another thread may be waiting for its answer."""
        self.stopped = True
        if (process := self._process) is not None:
            process.kill()

    def _ask(self, request: int | FuzzProgram) -> Any:
        if self.stopped:
            return None
        if self._process is None:
            context = multiprocessing.get_context("spawn")  # OpenCL doesn't survive a fork
            self._connection, theirs = context.Pipe()
            started = context.Process(target=_serve, args=(theirs, *self._options), daemon=True)
            started.start()
            theirs.close()
            self._process = started
        process = self._process
        try:
            self._connection.send(request)
            if self._connection.poll(HANG_SECONDS):
                return self._connection.recv()
            failure = Discrepancy("hang", f"no result after {HANG_SECONDS} seconds")
        except (EOFError, OSError):
            process.join()
            code = process.exitcode
            cause = signal.Signals(-code).name if code < 0 else f"status {code}"
            failure = Discrepancy("crash", f"the process ended with {cause}")
        process.kill()
        process.join()
        self._connection.close()
        self._process = None
        return None if self.stopped else failure


def _serve(connection: Connection, device: str | None, kind: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides
    os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")  # or it builds each kernel twice
    faults.are_raised = True
    gc.freeze()
    gc.set_threshold(COLLECTED_OBJECTS)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            request = connection.recv()
            try:
                answer: FuzzProgram | Discrepancy | None
                if isinstance(request, int):
                    name = [*GENERATORS][request % len(GENERATORS)] if kind == "all" else kind
                    answer = GENERATORS[name](Random(request), device)
                else:
                    answer = failure_of(request)
            except Exception as error:
                answer = _describe(error)
            connection.send(answer)
