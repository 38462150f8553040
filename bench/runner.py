"""Runs the cases: a process for each library, checked first, then timed in interleaved rounds."""

import math
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

from bench.cases import Case
from bench.npbench.checkout import VERSIONS, Program
from bench.worker import TIMEOUT_SECONDS, Failure, Worker

Record = dict[str, Any]  # as it appears in the JSON

INDUCTOR_CACHE = "TORCHINDUCTOR_CACHE_DIR"
# If a program's first call compiled it whole, `strict` takes no longer. This allows for noise.
STRICT_SECONDS, STRICT_FACTOR = 3, 2

# By default glibc may hand a freed output back to the system, so that every call faults its pages
# in again. Whether it does is luck, and it can triple a peer's time. This pins the lucky case,
# up to the largest size that glibc would keep by itself.
STEADY_MALLOC = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
    "MALLOC_TOP_PAD_": str(64 << 20),
}


class Options(NamedTuple):
    device: str
    libraries: tuple[str, ...]
    rounds: int
    round_seconds: float
    startup: bool  # also measure a new process on a warm disk cache
    suite: str
    timeout: float = TIMEOUT_SECONDS  # for each request to a worker
    jobs: int = 1  # cases that are compiled and checked at once, and then timed one by one


class _Lane:
    """The processes that one case needs: one for the reference, and one for each library."""

    def __init__(self, options: Options, names: list[str], stack: ExitStack) -> None:
        self.options, self._stack = options, stack
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="llgrad-bench-")))
        # Only for models is it worth waiting for torch.compile to start from nothing.
        self.is_cold = (
            options.suite in ("models", "networks", "torch") and INDUCTOR_CACHE not in os.environ
        )
        self.reference, self._is_used = self.start(None), False
        self.workers = {name: self.start(name) for name in names}

    def start(self, library: str | None) -> Worker:
        options = self.options
        # The caches are empty, so that first calls are cold. NVIDIA's driver has one of its own.
        cache = str(self.folder / f"cache-{library}")
        environment = {"LLGRAD_CACHE_DIR": cache, "CUDA_CACHE_PATH": cache}
        environment["LLGRAD_DEVICE"] = options.device
        if library == "tinygrad":  # which would otherwise prefer any OpenCL driver
            environment["DEV"] = options.device
        if self.is_cold:
            environment[INDUCTOR_CACHE] = cache
        opening = (library, options.device, options.suite) if library else None
        module = "bench.npbench.harness" if options.suite == "npbench" else "bench.harness"
        worker = Worker(STEADY_MALLOC | environment, opening, module, options.timeout)
        self._stack.callback(worker.close)
        return worker

    def solve(self, case: Case | Program) -> Record:
        """Store a case's inputs and its answer, and begin its row."""
        if case.is_model and self._is_used:  # each has its own peak memory and cold start
            for name, worker in self.workers.items():
                worker.close()
                shutil.rmtree(self.folder / f"cache-{name}", ignore_errors=True)
        self._is_used = True
        row = {"label": case.label, "size": case.size, "dtype": case.dtype, "flops": case.flops}
        try:
            with _one_model if case.is_model else nullcontext():
                nbytes = self.reference.request("solve", case, self.options.device, self.folder)
        except Failure as failure:
            times = {name: {"failure": f"no reference: {failure}"} for name in self.workers}
            return row | {"times": times}
        return row | {"bytes": nbytes, "times": {}}

    def time(self, times: dict[str, Record]) -> None:
        for _ in range(self.options.rounds):
            for name, worker in self.workers.items():
                if "failure" in times[name]:
                    continue
                try:
                    rounds = times[name].setdefault("rounds", [])
                    rounds.append(worker.request("time_round", self.options.round_seconds))
                    times[name]["seconds"] = min(rounds)
                except Failure as failure:
                    times[name] = {"failure": str(failure)}


_one_model = threading.Lock()  # in float64, two may not fit in memory


def run(
    cases: Iterable[Case | Program], options: Options, progress: Callable[[Record], None]
) -> Record:
    """Time every case. `progress` is given the results so far after each."""
    results: Record = {"device": options.device, "suite": options.suite, "rounds": options.rounds}
    results |= {"versions": {}, "machine": {}, "rows": []}
    is_npbench, batches = options.suite == "npbench", list(_batches(cases, options.jobs))
    # Each version of a program has a process of its own, so that a crash loses only that one.
    versions = {name: [*VERSIONS[name]] if is_npbench else [name] for name in options.libraries}
    names = [name for names in versions.values() for name in names]
    with ExitStack() as stack:
        count = max(map(len, batches), default=1)
        # It is left last, when no thread can still be waiting for a worker.
        threads = stack.enter_context(ThreadPoolExecutor(count * len(names)))
        lanes = [_Lane(options, names, stack) for _ in range(count)]
        warm = lanes[0].start("llgrad") if options.startup and "llgrad" in names else None
        workers = [pair for lane in lanes for pair in lane.workers.items()]
        for name, worker in [*workers, *([("llgrad", warm)] if warm else [])]:
            with suppress(Failure):  # reported in each of the library's cells
                version = worker.wait_until_open()
                results["versions"] |= {name: version} if name in versions else {}
        try:
            results["machine"] = lanes[0].reference.request("roofline", options.device)
        except Failure as failure:
            results["machine"] = {"failure": str(failure)}

        for batch in batches:
            rows = _prepare_all(batch, lanes, threads.map if options.jobs > 1 else map)
            for case, lane, row in zip(batch, lanes, rows):
                lane.time(row["times"])
                row["times"] = {name: _best(row["times"], x) for name, x in versions.items()}
                if is_npbench and "seconds" in (ours := row["times"].get("llgrad", {})):
                    ours["obstacle"] = _obstacle(lane.workers["llgrad"], ours["first_seconds"])
                for name, entry in row["times"].items():
                    if "peak_bytes" in entry:
                        entry["cold"] = lane.is_cold or name != "torch.compile"
                if warm and "seconds" in row["times"]["llgrad"]:
                    row["warm_cache"] = _prepare(warm, case, lane.folder)
                results["rows"].append(row)
                progress(results)
    return results


def _batches(cases: Iterable[Case | Program], size: int) -> Iterator[list[Case | Program]]:
    """Models go with no other cases, which would slow their first calls."""
    for _, group in groupby(cases, lambda case: case.is_model):
        while batch := list(islice(group, size)):
            yield batch


def _prepare_all(
    batch: list[Case | Program], lanes: list[_Lane], each: Callable[..., Iterable[Any]]
) -> list[Record]:
    """Rows whose first calls have been made and checked. `each` is a `map`, perhaps in parallel."""
    rows = list(each(_Lane.solve, lanes, batch))
    tasks = [
        (row["times"], name, partial(_prepare, worker, case, lane.folder))
        for case, lane, row in zip(batch, lanes, rows)
        for name, worker in lane.workers.items()
        if "bytes" in row
    ]
    for (times, name, _), entry in zip(tasks, each(lambda task: task[-1](), tasks)):
        times[name] = entry
    return rows


def _best(times: dict[str, Record], names: list[str]) -> Record:
    """The entry of a library's fastest version, or of its first if all failed."""
    name = min(names, key=lambda name: times[name].get("seconds", math.inf))
    return times[name] | ({"version": name} if len(names) > 1 else {})


def _obstacle(worker: Worker, first_seconds: float) -> str:
    """Asked after the timing, which it so can't disturb."""
    try:
        return worker.request("obstacle", timeout=STRICT_SECONDS + STRICT_FACTOR * first_seconds)
    except Failure as failure:
        return f"under strict: {failure}"


def _prepare(worker: Worker, case: Case | Program, folder: Path) -> Record:
    try:
        return dict(worker.request("prepare", case, folder))
    except Failure as failure:
        return {"failure": str(failure)}
