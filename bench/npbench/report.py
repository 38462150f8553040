"""NPBench's results in Markdown: a row for each program, and the geometric means."""

from statistics import geometric_mean

from bench import report
from bench.npbench.checkout import LIBRARIES
from bench.runner import Record

PEERS = {"numpy": "NumPy", "numba": "Numba"}


def markdown(results: Record) -> str:
    sections = (_heading, _times, _means, report.first_calls, report.blanks)
    return "\n\n".join(filter(None, (section(results) for section in sections)))


def _heading(results: Record) -> str:
    size = results["rows"][0]["size"]
    return report.heading(results, f"NPBench at size {size}. Speed is a peer's time over llgrad's.")


def _times(results: Record) -> str:
    rows = results["rows"]
    libraries = [name for name in LIBRARIES if any(name in row["times"] for row in rows)]
    peers = [name for name in PEERS if name in libraries and "llgrad" in libraries]

    def line(row: Record) -> list[str]:
        speeds = [report.speed(row, [peer]) for peer in peers]
        cells = [row["label"], *(f"{speed:.3g}x" if speed else "" for speed in speeds)]
        cells += [report.time_cell(row["times"].get(name, {})) for name in libraries]
        if "seconds" in (ours := row["times"].get("llgrad", {})):
            cells += [f"{ours['first_seconds']:.2f}", "no" if ours["obstacle"] else "yes"]
        return cells + [""] * (len(header) - len(cells))

    header = ["program", *(f"against {PEERS[peer]}" for peer in peers), *libraries]
    header += ["first call, s", "compiled whole"] if "llgrad" in libraries else []
    return report.table(header, [line(row) for row in rows])


def _means(results: Record) -> str:
    rows, lines = results["rows"], []
    for peer, name in PEERS.items():
        if speeds := {row["label"]: x for row in rows if (x := report.speed(row, [peer]))}:
            slowest = min(speeds, key=speeds.__getitem__)
            lines.append(
                f"Against {name}: {geometric_mean(speeds.values()):.2f}x, the geometric mean of "
                f"{len(speeds)} of {len(rows)} programs. The least is {speeds[slowest]:.3g}x "
                f"({slowest})."
            )
    if ours := [row["times"]["llgrad"] for row in rows if "llgrad" in row["times"]]:
        whole = sum(entry.get("obstacle") == "" for entry in ours)
        lines.append(f"Compiled whole: {whole} of {len(rows)}.")
    return "\n".join(f"- {line}" for line in lines)
