"""From results to Markdown: the times, the speeds beside their targets, and the start-up costs."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import geometric_mean, median

from bench.libraries import CPU_PEERS, OURS
from bench.runner import Record
from bench.targets import MIN_BACKEND_RATIO, MIN_COLD_RATIOS, targets_for

_NUMPY = "llgrad-numpy"


def borrow_peers(row: Record, baseline: Record) -> None:
    """Fill in the peers that weren't run from the same case in an earlier run."""
    for earlier in baseline["rows"]:
        if all(earlier[key] == row[key] for key in ("label", "size", "dtype")):
            for name, entry in earlier["times"].items():
                if name not in OURS and "seconds" in entry:
                    row["times"].setdefault(name, entry | {"borrowed": True})


def fastest_peer(row: Record, peers: Iterable[str] = CPU_PEERS) -> str | None:
    timed = [name for name in peers if _seconds(row, name)]
    return min(timed, key=lambda name: row["times"][name]["seconds"], default=None)


def speed(row: Record, peers: Iterable[str] = CPU_PEERS, library: str = "llgrad") -> float | None:
    """The fastest peer's time divided by llgrad's."""
    ours, theirs = _seconds(row, library), _seconds(row, fastest_peer(row, peers))
    return theirs / ours if ours and theirs else None


def roofline_share(row: Record, machine: Record) -> float | None:
    """The time that arithmetic or memory traffic alone would take, divided by llgrad's."""
    ours, peak = _seconds(row, "llgrad"), machine.get("flops", {}).get(row["dtype"])
    if not (ours and peak):
        return None
    return float(max(row["flops"] / peak, row["bytes"] / machine["bytes_per_second"]) / ours)


def markdown(results: Record) -> str:
    note = "Speed is the fastest peer's time over llgrad's. "
    note += "Data that fit in cache can pass the roofline."
    sections = (_times, _targets, first_calls, _footprints, _startup, blanks)
    parts = [heading(results, note), *(section(results) for section in sections)]
    return "\n\n".join(filter(None, parts))


def _seconds(row: Record, library: str | None) -> float | None:
    seconds: float | None = row["times"].get(library, {}).get("seconds")
    return seconds


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3g}" if seconds < 0.1 else f"{seconds * 1e3:.0f}"


def time_cell(entry: Record) -> str:
    mark = "*" if "borrowed" in entry else ""
    return milliseconds(entry["seconds"]) + mark if "seconds" in entry else ""


def table(header: list[str], rows: list[list[str]]) -> str:
    widths = [max(3, *map(len, column)) for column in zip(header, *rows)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def heading(results: Record, note: str) -> str:
    machine = results["machine"]
    if "failure" in machine:
        lines = [f"No roofline: {machine['failure']}."]
    else:
        lines = [
            f"{machine['name']}: float32 FMA peak {machine['flops']['float32'] / 1e9:.0f} GFLOP/s, "
            f"copy {machine['bytes_per_second'] / 1e9:.0f} GB/s."
        ]
    if versions := [f"{name} {number}" for name, number in results["versions"].items() if number]:
        lines.append(", ".join(versions) + ".")
    lines.append(f"Times in ms, best of {results['rounds']} rounds. {note}")
    if any("borrowed" in entry for row in results["rows"] for entry in row["times"].values()):
        lines.append("**Times marked \\* come from an earlier run, so speeds are only a guide.**")
    return "\n".join(lines)


def _times(results: Record) -> str:
    rows = results["rows"]
    libraries = [name for name in OURS + CPU_PEERS if any(name in row["times"] for row in rows)]

    def line(row: Record) -> list[str]:
        ratio = speed(row, library="llgrad" if "llgrad" in libraries else _NUMPY)
        share = roofline_share(row, results["machine"])
        return [
            row["label"],
            row["size"],
            f"{ratio:.2f}x" if ratio else "",
            f"{share:.0%}" if share else "",
            *(time_cell(row["times"].get(name, {})) for name in libraries),
            fastest_peer(row) or "",
        ]

    header = ["workload", "size", "speed", "roofline", *libraries, "fastest peer"]
    return table(header, [line(row) for row in rows])


def _targets(results: Record) -> str:
    lines = []
    for target in targets_for(results["device"], results["machine"].get("cores", 1)):
        rows = [row for row in results["rows"] if row["label"] in target.labels]
        speeds = {row["label"]: x for row in rows if (x := speed(row, target.peers, target.ours))}
        if not speeds or target.suite != results.get("suite", "kernels"):
            continue
        mean, slowest = geometric_mean(speeds.values()), min(speeds, key=speeds.__getitem__)
        met = speeds[slowest] >= target.minimum and mean >= (target.mean or 0)
        lines.append(
            [
                target.name,
                f"{len(speeds)} of {len(target.labels)}",
                f"{mean:.2f}x",
                f"{target.mean}x" if target.mean else "",
                f"{speeds[slowest]:.2f}x ({slowest})",
                f"{target.minimum:.3g}x" if target.minimum else "",
                _verdict(met) if len(speeds) == len(target.labels) else "incomplete",
            ]
        )
    header = ["group", "rows", "geometric mean", "target", "minimum", "target", "verdict"]
    return table(header, lines) if lines else ""


def first_calls(results: Record) -> str:
    """Against Numba's, in the suites where it has no cache either."""
    ours = {"loops": _NUMPY, "npbench": "llgrad"}.get(results.get("suite", ""))
    seconds = [
        [row["times"].get(name, {}).get("first_seconds") for name in (ours, "numba")]
        for row in results["rows"]
    ]
    if not (shares := [mine / theirs for mine, theirs in seconds if mine and theirs]):
        return ""
    longest = max(mine for mine, _ in seconds if mine)
    usual = f"{median(shares):.2f} of Numba's in the median"
    return f"A first call takes {usual}, and {longest:.1f} s at most."


def _footprints(results: Record) -> str:
    """Each model's peak memory and first call, in a process that has run nothing else."""
    libraries = [x for x in OURS + CPU_PEERS if any(_peak(row, x) for row in results["rows"])]

    is_backend = results.get("suite") == "torch"
    wanted = MIN_BACKEND_RATIO if is_backend else MIN_COLD_RATIOS[results["device"]]

    def line(row: Record) -> list[str]:
        peaks = {name: _peak(row, name) for name in libraries}
        ours, theirs = (row["times"].get(name, {}) for name in ("llgrad", "torch.compile"))
        least = min([x for name, x in peaks.items() if x and name not in OURS], default=None)
        is_cold = ours.get("cold") and theirs.get("cold")
        sooner = theirs["first_seconds"] / ours["first_seconds"] if is_cold else None
        return [
            row["label"],
            *(f"{peak / 1e6:.0f}" if peak else "" for peak in peaks.values()),
            _verdict(peaks["llgrad"] <= least) if least and peaks.get("llgrad") else "",
            *(f"{x['first_seconds']:.2f}" if x.get("cold") else "" for x in (ours, theirs)),
            f"{sooner:.1f}x, {_verdict(sooner >= wanted)}" if sooner else "",
        ]

    header = ["model", *(f"{name}, MB" for name in libraries), "no more memory"]
    header += ["llgrad, cold s", "torch.compile, cold s", f"{wanted}x sooner"]
    models = [row for row in results["rows"] if any(_peak(row, name) for name in libraries)]
    return table(header, list(map(line, models))) if models else ""


def _peak(row: Record, library: str) -> int | None:
    peak: int | None = row["times"].get(library, {}).get("peak_bytes")
    return peak


def _verdict(met: bool) -> str:
    return "met" if met else "missed"


def _startup(results: Record) -> str:
    rows, lines = [row for row in results["rows"] if not _peak(row, "llgrad")], []
    # Only these two start with empty caches. Both medians are over the same rows.
    cold = [name for name in ("llgrad", "jax") if any(_seconds(row, name) for row in rows)]
    shared = [row["times"] for row in rows if all(_seconds(row, name) for name in cold)]
    if cold and shared:
        medians = []
        for name in cold:
            extra = median(
                times[name]["first_seconds"] - times[name]["seconds"] for times in shared
            )
            mark = "\\*" if "borrowed" in shared[0][name] else ""
            medians.append(f"{name} {milliseconds(extra)}{mark} ms")
        lines.append(f"Cold first call less a steady call, median: {', '.join(medians)}.")
    if warm := [
        row["warm_cache"] for row in rows if "kernels_compiled" in row.get("warm_cache", {})
    ]:
        compiled = sum(entry["kernels_compiled"] for entry in warm)
        lines.append(
            f"A new process with a warm disk cache compiled {compiled} kernels "
            f"over {len(warm)} rows (target: 0)."
        )
    return "\n".join(f"- {line}" for line in lines)


def blanks(results: Record) -> str:
    labels = defaultdict(list)
    for row in results["rows"]:
        entries = row["times"] | {"llgrad, warm cache": row.get("warm_cache", {})}
        for name, entry in entries.items():
            if "failure" in entry:
                labels[name, entry["failure"]].append(row["label"])
    lines = [
        f"- {name}, on {'every row' if len(rows) == len(results['rows']) else ', '.join(rows)}: "
        f"{reason}"
        for (name, reason), rows in labels.items()
    ]
    return "\n".join(["Blanks:", *lines]) if lines else ""
