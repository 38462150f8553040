"""Runs the cases: a process for each library, checked first, then timed in interleaved rounds."""

import math
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

from bench.cases import Case
from bench.npbench.checkout import VERSIONS, Program
from bench.worker import ROOT, TIMEOUT_SECONDS, Failure, Worker

Record = dict[str, Any]  # as it appears in the JSON

INDUCTOR_CACHE = "TORCHINDUCTOR_CACHE_DIR"
IMPORT_RUNS = 7  # the best is kept, and the first may have to write bytecode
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
    startup: bool  # also measure imports, and a new process on a warm disk cache
    suite: str
    timeout: float = TIMEOUT_SECONDS  # for each request to a worker


def run(
    cases: Iterable[Case | Program], options: Options, progress: Callable[[Record], None]
) -> Record:
    """Time every case. `progress` is given the results so far after each."""
    results: Record = {"device": options.device, "suite": options.suite, "rounds": options.rounds}
    results |= {"versions": {}, "machine": {}, "rows": []}
    # Only for models is it worth waiting for torch.compile to start from nothing.
    cold_inductor = options.suite == "models" and INDUCTOR_CACHE not in os.environ
    is_npbench = options.suite == "npbench"
    module = "bench.npbench.harness" if is_npbench else "bench.harness"
    # Each version of a program has a process of its own, so that a crash loses only that one.
    versions = {name: [*VERSIONS[name]] if is_npbench else [name] for name in options.libraries}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="llgrad-bench-")))

        def start(library: str | None) -> Worker:
            # The cache is empty, so that first calls are cold.
            cache = str(folder / f"cache-{library}")
            environment = {"LLGRAD_CACHE_DIR": cache, "LLGRAD_DEVICE": options.device}
            if library == "tinygrad":  # which would otherwise prefer any OpenCL driver
                environment["DEV"] = options.device
            if cold_inductor:
                environment[INDUCTOR_CACHE] = cache
            opening = (library, options.device) if library else None
            worker = Worker(STEADY_MALLOC | environment, opening, module, options.timeout)
            stack.callback(worker.close)
            return worker

        reference = start(None)
        workers = {name: start(name) for names in versions.values() for name in names}
        warm = start("llgrad") if options.startup and "llgrad" in workers else None
        for name, worker in [*workers.items(), *([("llgrad", warm)] if warm else [])]:
            with suppress(Failure):  # reported in each of the library's cells
                version = worker.wait_until_open()
                results["versions"] |= {name: version} if name in versions else {}
        try:
            results["machine"] = reference.request("roofline", options.device)
        except Failure as failure:
            results["machine"] = {"failure": str(failure)}
        if warm:
            results["import_seconds"] = {
                name: _import_seconds(name) for name in ("llgrad", "numpy")
            }

        for case in cases:
            if case.is_model and results["rows"]:  # each has its own peak memory and cold start
                for name, worker in workers.items():
                    worker.close()
                    shutil.rmtree(folder / f"cache-{name}", ignore_errors=True)
            row = _run_case(case, options, folder, reference, workers)
            row["times"] = {name: _best(row["times"], names) for name, names in versions.items()}
            if is_npbench and "seconds" in (ours := row["times"].get("llgrad", {})):
                ours["obstacle"] = _obstacle(workers["llgrad"], ours["first_seconds"])
            for name, entry in row["times"].items():
                if "peak_bytes" in entry:
                    entry["cold"] = cold_inductor or name != "torch.compile"
            if warm and "seconds" in row["times"]["llgrad"]:
                row["warm_cache"] = _prepare(warm, case, folder)
            results["rows"].append(row)
            progress(results)
    return results


def _run_case(
    case: Case | Program,
    options: Options,
    folder: Path,
    reference: Worker,
    workers: dict[str, Worker],
) -> Record:
    row: Record = {"label": case.label, "size": case.size, "dtype": case.dtype, "flops": case.flops}
    try:
        row["bytes"] = reference.request("solve", case, options.device, folder)
    except Failure as failure:
        return row | {"times": {name: {"failure": f"no reference: {failure}"} for name in workers}}
    times = {name: _prepare(worker, case, folder) for name, worker in workers.items()}
    for _ in range(options.rounds):
        for name, worker in workers.items():
            if "failure" in times[name]:
                continue
            try:
                rounds = times[name].setdefault("rounds", [])
                rounds.append(worker.request("time_round", options.round_seconds))
                times[name]["seconds"] = min(rounds)
            except Failure as failure:
                times[name] = {"failure": str(failure)}
    return row | {"times": times}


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


def _import_seconds(module: str) -> float | None:
    code = f"from time import perf_counter as now; t = now(); import {module}; print(now() - t)"
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, "-c", code]
    try:
        return min(
            float(subprocess.check_output(command, cwd=ROOT, env=environment))
            for _ in range(IMPORT_RUNS)
        )
    except subprocess.CalledProcessError:
        return None
