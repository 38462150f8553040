"""The kernel graph and the roofline plot, as SVG. Lengths are in pixels."""

import math
from collections import Counter
from collections.abc import Sequence
from html import escape

from llgrad.engine.device import Roofline
from llgrad.workbench.kernels import KernelReport

BOX_WIDTH, BOX_HEIGHT, GAP = 200, 26, 22
LONGEST_LABEL = 28  # characters that fit in a box
WIDTH, HEIGHT, MARGIN = 560, 360, 52  # of the plot

_FILLS = {False: "#cfe0fb", True: "#fbdcc0"}  # by whether a kernel is backward
_LINE = 'fill="none" stroke="#8793a3"'


def kernel_graph(kernels: Sequence[KernelReport]) -> str:
    """The kernels as boxes and arrows. Each is one row below the last kernel that it reads."""
    rows: list[int] = []
    filled: Counter[int] = Counter()
    places, edges, boxes = [], [], []
    for position, kernel in enumerate(kernels):
        rows.append(row := max([rows[at] + 1 for at in kernel.after], default=0))
        x, y = GAP + filled[row] * (BOX_WIDTH + GAP), 1 + row * (BOX_HEIGHT + GAP)
        filled[row] += 1
        places.append((x, y))
        for at in kernel.after:
            edges.append(_edge(places[at], (x, y), row - rows[at]))
        label = f"{position} {kernel.name}"
        short = label if len(label) <= LONGEST_LABEL else label[: LONGEST_LABEL - 1] + "…"
        shape = (
            f'<rect x="{x}" y="{y}" width="{BOX_WIDTH}" height="{BOX_HEIGHT}" rx="4" '
            f'fill="{_FILLS[kernel.backward]}" stroke="#8793a3"/>'
        )
        boxes.append(_link(position, kernel, shape + _text(x + BOX_WIDTH / 2, y + 17, short)))
    width, height = max(filled.values()) * (BOX_WIDTH + GAP), len(filled) * (BOX_HEIGHT + GAP)
    return _svg(width + GAP, height, [*edges, *boxes])


def _edge(source: tuple[int, int], reader: tuple[int, int], rows: int) -> str:
    """An arrow that keeps to the gaps between boxes."""
    (x1, y1), (x2, y2) = source, reader
    start = f"M{x1 + BOX_WIDTH // 2} {y1 + BOX_HEIGHT}"
    if rows == 1:
        route = f"v{GAP // 2}H{x2 + BOX_WIDTH // 2}V{y2}m-3 -5l3 5l3 -5"
    else:  # down the left of the reader's column, and the longer the further out
        gutter = x2 - min(2 + 3 * rows, GAP - 2)
        route = f"v{GAP // 4}H{gutter}V{y2 + BOX_HEIGHT // 2}H{x2}m-5 -3l5 3l-5 3"
    return f'<path d="{start}{route}" {_LINE}/>'


def roofline_plot(kernels: Sequence[KernelReport], roofline: Roofline) -> str:
    """Speed against operations for each byte, on scales of powers of ten."""
    spots = {
        position: (math.log10(count / nbytes), math.log10(count / kernel.seconds / 1e9))
        for position, kernel in enumerate(kernels)
        for count, nbytes, _ in [kernel.work]
        if count and nbytes and kernel.seconds
    }
    slope = math.log10(roofline.nbytes / 1e9)
    roofs = {"float32": roofline.float32_operations}
    if any(kernel.work.is_double for kernel in kernels):
        roofs["float64"] = roofline.float64_operations
    peaks = {name: math.log10(peak / 1e9) for name, peak in roofs.items()}
    across = _decades([-1, *[x for x, _ in spots.values()], peaks["float32"] - slope + 0.5])
    up = _decades([across[0] + slope, *[y for _, y in spots.values()], peaks["float32"] + 0.2])

    def place(x: float, y: float) -> tuple[float, float]:
        right, down = (x - across[0]) / (len(across) - 1), (up[-1] - y) / (len(up) - 1)
        return MARGIN + right * (WIDTH - 1.5 * MARGIN), 10 + down * (HEIGHT - MARGIN - 10)

    def line(style: str, *corners: tuple[float, float]) -> str:
        points = " ".join("{:.1f},{:.1f}".format(*place(*corner)) for corner in corners)
        return f'<polyline points="{points}" fill="none" {style}/>'

    parts = [_text(WIDTH / 2, HEIGHT - 8, "operations for each byte")]
    parts.append(f'<g transform="rotate(-90)">{_text(-HEIGHT / 2 + 20, 12, "GFLOP/s")}</g>')
    for x in across:
        parts.append(line('stroke="#e1e5ea"', (x, up[0]), (x, up[-1])))
        parts.append(_text(place(x, 0)[0], HEIGHT - MARGIN + 16, f"{10.0**x:g}"))
    for y in up:
        parts.append(line('stroke="#e1e5ea"', (across[0], y), (across[-1], y)))
        parts.append(_text(MARGIN - 6, place(0, y)[1] + 4, f"{10.0**y:g}", "end"))
    right, bottom = place(across[-1], up[0])  # far below the roof, where no dot hides the labels
    for at, (name, peak) in enumerate(peaks.items()):
        corners = (across[0], across[0] + slope), (peak - slope, peak), (across[-1], peak)
        label = f"{name} roof: {10**peak:.0f} GFLOP/s, {10**slope:.0f} GB/s"
        parts.append(line('stroke="#1d2430"', *corners))
        parts.append(_text(right - 4, bottom - 6 - 16 * (len(peaks) - 1 - at), label, "end"))
    for position, spot in spots.items():
        (left, top), kernel = place(*spot), kernels[position]
        circle = f'cx="{left:.1f}" cy="{top:.1f}" r="9" fill="{_FILLS[kernel.backward]}"'
        dot = f'<circle {circle} stroke="#8793a3"/>{_text(left, top + 4, str(position))}'
        parts.append(_link(position, kernel, dot))
    return _svg(WIDTH, HEIGHT, parts)


def _decades(logarithms: list[float]) -> range:
    return range(math.floor(min(logarithms)), math.ceil(max(logarithms)) + 1)


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _link(position: int, kernel: KernelReport, shapes: str) -> str:
    return f'<a href="#kernel{position}"><title>{escape(kernel.name)}</title>{shapes}</a>'


def _svg(width: int, height: int, parts: Sequence[str]) -> str:
    return f'<svg width="{width}" height="{height}">{"".join(parts)}</svg>'
