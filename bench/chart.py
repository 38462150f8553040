"""Draw a run's speeds: `python -m bench.chart CHART.svg RESULTS.json`"""

import json
import sys
from pathlib import Path

from bench.report import speed
from bench.runner import Record

SIZE = 9, 3.8  # inches
OURS, NUMBA = "#2a78b5", "#d1662a"


def draw(run: Record, path: Path) -> None:
    """A bar for each row, fastest first. NPBench's are against NumPy, with a dot for Numba."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    is_npbench = run["suite"] == "npbench"
    timed = [(speed(row, ["numpy"]) if is_npbench else speed(row), row) for row in run["rows"]]
    speeds, rows = zip(*sorted([pair for pair in timed if pair[0]], key=lambda pair: -pair[0]))
    figure = Figure(SIZE, layout="constrained")
    axes = figure.subplots()
    axes.bar(range(len(rows)), [x - 1 for x in speeds], bottom=1, color=OURS, label="llgrad")
    dots = {at: speed(row, ["numpy"], "numba") for at, row in enumerate(rows) if is_npbench}
    if dots := {at: x for at, x in dots.items() if x}:
        axes.scatter(dots.keys(), dots.values(), s=12, color=NUMBA, label="Numba", zorder=2)
        axes.legend(frameon=False)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(rows)), [row["label"] for row in rows], fontsize=7, rotation=90)
    axes.set(xlim=(-1, len(rows)), yscale="log")
    axes.set_ylabel(f"speed, against {'NumPy' if is_npbench else 'the fastest peer'}")
    axes.yaxis.set_major_formatter("{x:g}x")
    axes.spines[["top", "right"]].set_visible(False)
    # The same results then give the same file, and its text can be searched.
    with rc_context({"svg.hashsalt": "llgrad", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    draw(json.loads(Path(sys.argv[2]).read_bytes()), Path(sys.argv[1]))
