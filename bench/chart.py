"""Draw each row's speed as a bar: `python -m bench.chart CHART.svg RESULTS.json...`"""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

from bench.report import fastest_peer, speed
from bench.runner import Record

WIDTH, ROW_HEIGHT = 8, 0.22  # inches
FASTER, SLOWER = "#2a78b5", "#d1662a"


def draw(runs: Sequence[Record], path: Path) -> None:
    """A panel for each run. Bars start at 1, on a scale where twice and half are equally long."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    timed = [[row for row in run["rows"] if speed(row)] for run in runs]
    heights = [len(rows) + 3 for rows in timed]
    figure = Figure((WIDTH, ROW_HEIGHT * sum(heights) + 0.5), layout="constrained")
    panels = figure.subplots(len(runs), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    every = [1, *(speed(row) for rows in timed for row in rows)]
    for axes, run, rows in zip(panels, runs, timed):
        speeds = [speed(row) for row in rows]
        colors = [FASTER if ratio >= 1 else SLOWER for ratio in speeds]
        bars = axes.barh(range(len(rows)), [ratio - 1 for ratio in speeds], left=1, color=colors)
        notes = [f"{speed(row):.2f}x {fastest_peer(row)}" for row in rows]
        axes.bar_label(bars, notes, padding=3, fontsize=8)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_yticks(range(len(rows)), [row["label"] for row in rows], fontsize=9)
        axes.set_xscale("log", base=2)
        axes.set(xlim=(min(every) / 2, max(every) * 2), ylim=(len(rows), -1))
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.set_title(f"{run.get('suite', 'kernels').capitalize()}, {run['device']}", loc="left")
        axes.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel("the fastest peer's time over llgrad's")
    # The same results then give the same file, and its text can be searched.
    with rc_context({"svg.hashsalt": "llgrad", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    draw([json.loads(Path(name).read_bytes()) for name in sys.argv[2:]], Path(sys.argv[1]))
