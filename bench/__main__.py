"""Time llgrad beside its peers, and print a Markdown report.

Each library runs in its own process, and is checked against float64 before its time counts.
NPBench's programs are checked against NumPy.
A time is the median within a round, from the best of the interleaved rounds.
"""

import argparse
import json
import signal
import sys
from pathlib import Path

from bench import chart, compare, report, suites
from bench.cases import Case
from bench.libraries import CPU_PEERS, GPU_PEERS, OURS, SUITE_LIBRARIES
from bench.npbench import checkout
from bench.npbench import report as npbench_report
from bench.runner import Options, Record, run
from bench.worker import TIMEOUT_SECONDS, UNSUPPORTED


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add("--device", type=str.upper, choices=["CPU", "OPENCL"], default="CPU")
    add("--suite", choices=[*suites.SUITES, "npbench"], default="kernels", help="default: kernels")
    add("--path", type=Path, metavar="DIR", help="a checkout of NPBench, for --suite npbench")
    add("--size", choices=checkout.SIZES, help="of NPBench's programs (default: S)")
    add("--only", type=_names, metavar="A,B", help="workloads, or rows such as softmax/short")
    add("--shapes", choices=["yardstick", "other", "all"], default="yardstick", help="of kernels")
    add("--libraries", type=_names, metavar="A,B", help=f"of {', '.join(OURS + CPU_PEERS)}")
    add("--rounds", type=int, default=3, help="default: %(default)s")
    add("--round-seconds", type=float, default=0.15, metavar="S", help="default: %(default)s")
    add(
        "--jobs",
        type=int,
        default=1,
        metavar="N",
        help="compile and check N cases at once, which slows first calls; timing is never shared",
    )
    add(
        "--timeout",
        type=float,
        default=TIMEOUT_SECONDS,
        metavar="S",
        help="give up on a library's first calls, or on a round, after this (default: %(default)s)",
    )
    add(
        "--startup",
        action=argparse.BooleanOptionalAction,
        help="check the disk cache (default: on the CPU, for a whole fresh run)",
    )
    add("--baseline", type=Path, metavar="FILE", help="take peers' times from an earlier JSON file")
    add("--against", type=Path, metavar="FILE", help="compare llgrad's times with an earlier run's")
    add(
        "--json",
        type=Path,
        metavar="FILE",
        help="where the results go (default: build/bench-[SUITE-]DEVICE.json)",
    )
    add("--chart", type=Path, metavar="FILE", help="draw the speeds, as SVG for a name in .svg")
    return parser


def _names(text: str) -> list[str]:
    return list(dict.fromkeys(name.strip() for name in text.split(",")))


def _options(arguments: argparse.Namespace) -> Options:
    known = OURS + (CPU_PEERS if arguments.device == "CPU" else GPU_PEERS)
    known = checkout.LIBRARIES if arguments.suite == "npbench" else known
    usual = [name for name in known if name in SUITE_LIBRARIES.get(arguments.suite, known)]
    ours_alone = arguments.baseline or arguments.against
    libraries = arguments.libraries or [x for x in usual if x in OURS or not ours_alone]
    if unknown := [name for name in libraries if name not in known]:
        raise ValueError(f"no library {unknown[0]!r} here; choose from {', '.join(known)}")
    if arguments.rounds < 1 or not 0 < arguments.round_seconds <= 30:
        raise ValueError("--rounds must be positive, and --round-seconds between 0 and 30")
    if not 0 < arguments.timeout <= 86_400:
        raise ValueError("--timeout must be between 0 and 86,400")
    startup = arguments.startup
    if startup is None:
        kernels = arguments.device == "CPU" and arguments.suite == "kernels"
        startup = kernels and not (arguments.only or ours_alone)
    if arguments.jobs < 1 or (startup and arguments.jobs > 1):
        raise ValueError("--jobs must be positive, and 1 unless there is --no-startup")
    return Options(
        arguments.device,
        tuple(libraries),
        arguments.rounds,
        arguments.round_seconds,
        startup,
        arguments.suite,
        arguments.timeout,
        arguments.jobs,
    )


def _select(arguments: argparse.Namespace) -> list[Case] | list[checkout.Program]:
    if arguments.suite != "npbench":
        if arguments.path or arguments.size:
            raise ValueError("--path and --size are for --suite npbench")
        return suites.select(arguments.device, arguments.shapes, arguments.only, arguments.suite)
    if not arguments.path:
        raise ValueError("--suite npbench needs --path, a checkout of github.com/spcl/npbench")
    if arguments.startup:
        raise ValueError("--startup isn't for --suite npbench, whose table has the first calls")
    return checkout.select(arguments.path, arguments.size or "S", arguments.only)


def _read_baseline(path: Path, device: str, output: Path) -> Record:
    try:
        baseline: Record = json.loads(path.read_bytes())
        measured_on = baseline["device"]
        compare.markdown(baseline, baseline)  # reads all that is used after the run
    except (ValueError, KeyError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise ValueError(f"{path} is not a result of this benchmark") from error
    if measured_on != device:
        raise ValueError(f"{path} was measured on {measured_on}, not on {device}")
    if path.resolve() == output.resolve():
        raise ValueError(f"the results would overwrite {path}; give --json another file")
    return baseline


def main(argv: list[str] | None = None) -> int:
    """The exit status is 1 if llgrad failed on any case."""
    parser = _parser()
    arguments = parser.parse_args(argv)
    prefix = "bench" if arguments.suite == "kernels" else f"bench-{arguments.suite}"
    output = arguments.json or Path("build", f"{prefix}-{arguments.device.lower()}.json")
    try:
        options = _options(arguments)
        chosen = _select(arguments)
        baseline = arguments.baseline and _read_baseline(arguments.baseline, options.device, output)
        earlier = arguments.against and _read_baseline(arguments.against, options.device, output)
        for path in filter(None, (output, arguments.chart)):
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.is_dir():
                raise ValueError(f"{path} is a folder, not a file")
    except (ValueError, OSError) as error:
        parser.error(str(error))

    def progress(results: Record) -> None:
        row = results["rows"][-1]
        if baseline:
            report.borrow_peers(row, baseline)
        # Written as it grows, so that a run that is cut short keeps what it measured.
        output.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
        if len(chosen) > 1:
            print(f"[{len(results['rows'])}/{len(chosen)}] {row['label']}", file=sys.stderr)

    results = run(chosen, options, progress)
    print((npbench_report if options.suite == "npbench" else report).markdown(results))
    if earlier:
        print(f"\n{compare.markdown(earlier, results)}")
    if arguments.chart:
        chart.draw(results, arguments.chart)
    ours = [row["times"].get(name, {}) for row in results["rows"] for name in OURS]
    return int(any(entry.get("failure", UNSUPPORTED) != UNSUPPORTED for entry in ours))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # ends the workers too
    sys.exit(main())
