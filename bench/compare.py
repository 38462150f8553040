"""What got faster or slower between two runs, beside how much their own rounds differed."""

from statistics import geometric_mean

from bench.libraries import OURS
from bench.report import milliseconds, table
from bench.runner import Record

LEAST_NOISE = 0.03  # separate processes differ by this much even when their rounds agree


def noise(*entries: Record) -> float | None:
    """How far the slowest round is behind the fastest, in the run where that is most."""
    rounds = [entry.get("rounds", []) for entry in entries]
    if min(map(len, rounds)) < 2:
        return None
    return float(max(LEAST_NOISE, *[max(times) / min(times) - 1 for times in rounds]))


def verdict(speed: float, spread: float | None) -> str:
    if spread is None:
        return "needs 2 rounds"
    return "faster" if speed > 1 + spread else "slower" if 1 / speed > 1 + spread else "same"


def markdown(earlier: Record, results: Record) -> str:
    before = {_case(row): row["times"] for row in earlier["rows"]}
    lines, speeds = [], []
    for row in results["rows"]:
        for name in OURS:
            old, new = before.get(_case(row), {}).get(name, {}), row["times"].get(name, {})
            if "seconds" not in old or not new:
                continue
            cells = [row["label"], name, milliseconds(old["seconds"])]
            if "seconds" not in new:
                lines.append([*cells, "", "", "", "fails now"])
                continue
            speeds.append(speed := old["seconds"] / new["seconds"])
            spread = noise(old, new)
            cells += [milliseconds(new["seconds"]), f"{speed:.2f}x"]
            lines.append([*cells, f"±{spread:.0%}" if spread else "", verdict(speed, spread)])
    if not lines:
        return "The earlier run timed none of these cases."
    parts = [table(["workload", "library", "before", "now", "speed", "noise", "verdict"], lines)]
    if speeds:
        parts.append(f"Against the earlier run, geometric mean: {geometric_mean(speeds):.2f}x.")
    if (machine := earlier.get("machine", {}).get("name")) != results["machine"].get("name"):
        parts.append(f"**The earlier run was on another machine: {machine}.**")
    return "\n\n".join(parts)


def _case(row: Record) -> tuple[str, ...]:
    return row["label"], row["size"], row["dtype"]
