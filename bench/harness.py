"""The inside of a worker process: one library, and the case that it is timing."""

import gc
import signal
import statistics
import sys
import traceback
from collections.abc import Callable
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from bench import data
from bench.cases import Case
from bench.libraries import open_library
from bench.libraries.base import Array, Library, Unsupported
from bench.worker import UNSUPPORTED

# Calls before the check. Tracing compilers replay from the third, and three losses show whether
# the weights were updated rightly.
CHECKED_CALLS = 3
# Short calls are timed in batches that last this long, to hide the clock and a GPU's latency.
BATCH_SECONDS = 1e-3
# A round has at least this many samples, unless they would take SLOW_ROUND times its length.
MIN_SAMPLES, SLOW_ROUND = 5, 3
# A GPU's outputs are large, so only some elements are checked. Prime, to reach every column.
GPU_STRIDE = 61


class Harness:
    """Each public method is a request that the parent can make."""

    library: Library
    call: Callable[[], Array] | None = None

    def open(self, name: str, device: str, suite: str = "") -> str:
        self.library = open_library(name, device, suite)
        return self.library.version

    def solve(self, case: Case, device: str, folder: Path) -> int:
        """Store a case's inputs and its float64 answer. Returns the bytes that it must move."""
        self.library = _reference(case, device)
        inputs = data.make_inputs(case)
        widen = lambda x: x.astype(np.float64) if x.dtype.kind in "fV" else x
        wide = inputs if case.arguments else [widen(x) for x in inputs]
        self.library.precision = "float64"
        call = self.library.bind(case, wide)
        answers = [
            self.library.download(call()) for _ in range(CHECKED_CALLS if case.has_state else 1)
        ]
        del call
        self.library.reset()  # a GPU's memory is needed for the libraries that are timed
        answer = np.stack(answers) if case.has_state else answers[0]
        sampled = device != "CPU" and not case.has_state
        return data.save(folder, case, inputs, answer, GPU_STRIDE if sampled else 1)

    def prepare(self, case: Case, folder: Path) -> dict[str, Any]:
        """Make the first calls, and check what the first and the last of them return."""
        library, self.call = self.library, None
        library.reset()
        call = library.bind(case, data.load_inputs(folder, case))
        library.synchronize()
        compiled = library.kernels_compiled()
        start = perf_counter()
        first = call()
        library.synchronize()
        facts: dict[str, Any] = {"first_seconds": perf_counter() - start}
        results = [library.download(first)]
        for index in range(1, CHECKED_CALLS):
            result = call()
            if case.has_state or index == CHECKED_CALLS - 1:
                results.append(library.download(result))
        checked = [np.stack(results)] if case.has_state else results
        facts["error"] = max(data.check(folder, case, result) for result in checked)
        if compiled is not None:
            facts["kernels_compiled"] = (library.kernels_compiled() or 0) - compiled
        if case.is_model:  # the process has run nothing else
            facts["peak_bytes"] = library.peak_bytes()
        gc.collect()
        self.call = call
        return facts

    def time_round(self, seconds: float) -> float:
        """The median time of a call."""
        start, count = perf_counter(), 1
        first = self._time_batch(1)  # wakes the library's threads and fills the caches
        if first >= seconds * SLOW_ROUND:
            return first
        while (elapsed := self._time_batch(count)) < BATCH_SECONDS:
            count *= 2
        samples = [elapsed / count]
        while perf_counter() - start < seconds * (SLOW_ROUND if len(samples) < MIN_SAMPLES else 1):
            samples.append(self._time_batch(count) / count)
        return statistics.median(samples)

    def roofline(self, device: str) -> dict[str, Any]:
        measured = import_module("llgrad").Device[device]
        single, double, nbytes = measured.measure_roofline()
        flops = {"float32": single, "float64": double}
        facts = {"name": measured.description, "flops": flops, "bytes_per_second": nbytes}
        return facts | ({"cores": measured.target.threads} if device == "CPU" else {})

    def _time_batch(self, count: int) -> float:
        call = self.call
        assert call is not None
        start = perf_counter()
        for _ in range(count):
            call()
        self.library.synchronize()
        return perf_counter() - start


def _reference(case: Case, device: str) -> Library:
    """NumPy, unless the case is part of a network, or is large enough to want a GPU."""
    if device != "CPU" and not case.arguments:
        try:
            return open_library("torch", device)
        except (ImportError, RuntimeError):
            pass
    numpy = open_library("numpy", "CPU")
    is_plain = numpy.workload(case) and not (case.trains or case.settings or case.is_model)
    return numpy if is_plain else open_library("torch", "CPU")


def serve(harness: Harness) -> None:
    """Answer each (method, arguments) with (succeeded, value or reason), until the parent goes."""
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # sent to a stopped worker whose parent has died
    connection = Connection(int(sys.argv[1]))
    while True:
        try:
            method, arguments = connection.recv()
        except EOFError:
            return
        try:
            connection.send((True, getattr(harness, method)(*arguments)))
        except Unsupported:
            connection.send((False, UNSUPPORTED))
        except ModuleNotFoundError as error:
            connection.send((False, f"{error.name} is not installed"))
        except Exception as error:
            if not isinstance(error, ArithmeticError):
                traceback.print_exc()
            reason = f"{type(error).__name__}: {error}".strip().splitlines()[0]
            connection.send((False, reason))


if __name__ == "__main__":
    serve(Harness())
