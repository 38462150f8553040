"""Run random programs against NumPy and plain Python, and print a script for each failure."""

import argparse
import contextlib
import itertools
import math
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from llgrad.testing.fuzzing import Counterexample, Worker

DEFAULT_SECONDS = 60
KINDS = ("arrays", "python", "loops", "transforms", "derivatives", "all")
MAX_JOBS = 256
PROGRESS_SECONDS = 10  # between lines, where there is no terminal for a bar


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--seconds", type=_positive, help=f"stop after this long (default: {DEFAULT_SECONDS})")
    add("--programs", type=_count, help="stop after this many, however long they take")
    add("--seed", type=int, help="of the first program; the rest count up (default: random)")
    add("--kind", choices=KINDS, default="all", help="of programs (default: all, in turn)")
    add("--device", help="such as CPU or OPENCL (default: the default device)")
    add("--jobs", type=_jobs, default=1, help="processes to run at once (default: 1)")
    add("--failures", type=_count, default=10, help="stop after this many (default: 10)")


def _positive(text: str) -> float:
    with contextlib.suppress(ValueError):
        if (number := float(text)) > 0:
            return number
    raise argparse.ArgumentTypeError(f"{text} is not a positive number")


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text} is not a positive whole number")
    return int(text)


def _jobs(text: str) -> int:
    if _count(text) > MAX_JOBS:
        raise argparse.ArgumentTypeError(f"{text} is more than {MAX_JOBS}")
    return int(text)


def run(
    seconds: float | None,
    programs: int | None,
    seed: int | None,
    kind: str,
    device: str | None,
    jobs: int,
    failures: int,
) -> int:
    from tqdm import tqdm

    from llgrad.engine import Device
    from llgrad.testing.fuzzing import Worker

    try:
        name = (Device.default if device is None else Device[device]).name
    except (RuntimeError, ValueError) as error:
        print(f"llgrad fuzz: {error}", file=sys.stderr)
        return 2
    first = random.randrange(10**9) if seed is None else seed
    seconds = seconds or (math.inf if programs else DEFAULT_SECONDS)
    print(f"# Fuzzing {name} from seed {first}", flush=True)
    workers = [Worker(name, kind) for _ in range(jobs)]
    with tqdm(total=programs, unit=" programs", leave=False, disable=None) as bar:
        campaign = _Campaign(first, programs, seconds, failures, bar)
        with ThreadPoolExecutor(jobs) as threads:
            running = [threads.submit(campaign.drive, worker) for worker in workers]
            try:
                while wait(running, PROGRESS_SECONDS).not_done:
                    if bar.disable:
                        progress = f"# {campaign.done} programs so far, {campaign.failed} failed"
                        print(progress, file=sys.stderr, flush=True)
            finally:
                campaign.deadline = 0
                for worker in workers:
                    worker.stop()
                bar.clear()
                print(f"# {campaign.done} programs on {name}, {campaign.failed} failed")
    for thread in running:
        thread.result()
    return int(campaign.failed > 0)


class _Campaign:
    """Hands out seeds, and reports what is found."""

    def __init__(self, first: int, count: int | None, seconds: float, most: int, bar: Any) -> None:
        self.done = self.failed = 0
        self.deadline = time.monotonic() + seconds
        self._seeds = itertools.islice(itertools.count(first), count)
        self._most, self._bar, self._lock = most, bar, threading.Lock()
        self._firsts: dict[str, int] = {}  # the seed that first failed in each way

    def drive(self, worker: "Worker") -> None:
        while (seed := self._next_seed()) is not None:
            finding = worker.try_seed(seed)
            if worker.stopped:
                return
            with self._lock:
                self.done += 1
                self.failed += finding is not None
                self._bar.update()
                if finding is None:
                    continue
                kind, _, is_specific = finding.failure
                if is_specific and (first := self._firsts.setdefault(kind, seed)) != seed:
                    self._bar.write(f"\n# Seed {seed}: {kind}, as for seed {first}")
                    continue
            self._report(worker.shrink(finding))

    def _next_seed(self) -> int | None:
        with self._lock:
            over = time.monotonic() > self.deadline or self.failed >= self._most
            return None if over else next(self._seeds, None)

    def _report(self, finding: "Counterexample") -> None:
        lines = [f"Seed {finding.seed}: {finding.failure.kind}"]
        lines += finding.failure.message.splitlines()
        comments = "".join(f"# {line}\n" for line in lines)
        with self._lock:
            self._bar.write(f"\n{comments}{finding.program or ''}")
            sys.stdout.flush()
