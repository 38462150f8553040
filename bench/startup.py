"""What depending on llgrad costs a library: `python -m bench.startup`.

Each figure is the best of several new processes. They have NumPy imported, and Python's bytecode
cached, as it is after `pip install`.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

DECORATING_SECONDS, FIRST_CALL_SECONDS, SLOWDOWN = 0.02, 0.3, 0.05  # the targets
STEADY_SECONDS, BLOCK_SECONDS = 1.0, 0.01  # for each way: in all, and before the other's turn

Call = tuple[Callable[..., Any], tuple[Any, ...]]


def arrays() -> Call:
    def softmax(x):
        powers = np.exp(x - x.max(-1, keepdims=True))
        return powers / powers.sum(-1, keepdims=True)

    return softmax, (np.ones((500, 500)),)


def loop() -> Call:
    def smooth(x):
        out, level = np.empty_like(x), 0.0
        for i in range(len(x)):
            level = x[i] if x[i] > level else 0.9 * level
            out[i] = level
        return out

    return smooth, (np.sin(np.arange(100_000)),)


def strings() -> Call:
    def commonest(text):
        return Counter(re.findall(r"\w+", text.lower())).most_common(3)

    return commonest, ("The cat sat on the mat. " * 20,)


def dicts() -> Call:
    def grouped(words):
        groups = {}
        for word in words:
            groups.setdefault("".join(sorted(word)), []).append(word)
        return len(groups)

    return grouped, ([str(n * 7919) for n in range(20_000)],)


def scipy_stats() -> Call:
    from scipy import stats

    def compared(a, b):
        return stats.ks_2samp(a, b).pvalue + stats.norm.pdf(a[0])

    return compared, tuple(np.random.default_rng(0).normal(size=(2, 100)))


def objects() -> Call:
    def total(values):
        return (values * values).sum()

    return total, (np.arange(1000).astype(object),)


COMPILED = (arrays, loop)
NOT_HELPED = (strings, dicts, scipy_stats, objects)


def measure(name: str, clock: Callable[[], float]) -> dict[str, float]:
    """In a process that hasn't imported llgrad."""

    def seconds(function: Callable[..., Any], calls: int = 1) -> float:
        start = clock()
        for _ in range(calls):
            function(*args)
        return clock() - start

    plain, args = (case := globals()[name])()
    start = clock()
    import llgrad

    jitted, _, _ = llgrad.jit(plain), llgrad.grad(plain), llgrad.vmap(plain)
    found = {"decorating": clock() - start}
    if case in COMPILED:
        found["first"] = seconds(jitted)
        assert jitted.report().traced == 1, jitted.report()
        return found
    once = min(seconds(plain) for _ in range(3))
    found |= {"plain": once, "first": seconds(jitted) - once}
    calls, totals = max(round(BLOCK_SECONDS / once), 1), [0.0, 0.0]
    while totals[0] < STEADY_SECONDS:
        totals = [total + seconds(f, calls) for total, f in zip(totals, (plain, jitted))]
    return found | {"slowdown": totals[1] / totals[0] - 1}


def best_of(case: Callable[[], Call], rounds: int, clock: str, folder: str) -> dict[str, float]:
    environment = os.environ | {"LLGRAD_CACHE_DIR": folder, "PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, "-m", "bench.startup", "--clock", clock, "--in", case.__name__]
    runs = [
        json.loads(subprocess.check_output(command, env=environment))
        for _ in range(rounds + (case in COMPILED))  # the first fills the caches
    ][-rounds:]
    return {key: min(run[key] for run in runs) for key in runs[0]}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.startup", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--clock", choices=["perf_counter", "process_time"], default="perf_counter")
    parser.add_argument("--in", dest="case", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.case:
        print(json.dumps(measure(options.case, getattr(time, options.clock))))
        return

    def row(what: str, value: float, target: float, scale: float = 1e3, unit: str = " ms") -> None:
        figures = f"{value * scale:.0f}{unit} | {target * scale:.0f}{unit}"
        print(f"| {what} | {figures} | {'met' if value <= target else 'missed'} |", flush=True)

    print("| cost | measured | target | verdict |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for case in (*COMPILED, *NOT_HELPED):
            found, name = best_of(case, options.rounds, options.clock, folder), case.__name__
            if case is COMPILED[0]:
                row("import llgrad, and decorate", found["decorating"], DECORATING_SECONDS)
            if case in COMPILED:
                row(f"{name}: first call, warm disk cache", found["first"], FIRST_CALL_SECONDS)
            else:
                name += f" ({found['plain'] * 1e3:.2g} ms, not helped)"
                row(f"{name}: first call, extra", found["first"], FIRST_CALL_SECONDS)
                row(f"{name}: later calls, extra", found["slowdown"], SLOWDOWN, 100, "%")


if __name__ == "__main__":
    main()
