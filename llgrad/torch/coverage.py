"""What the backend has compiled, and what it has left to PyTorch."""

import re
import sys
from collections import Counter
from pathlib import Path

import torch
from torch.fx import Node

from llgrad.frontend.report import Finding
from llgrad.settings import settings

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_TORCH = str(Path(torch.__file__).parent / "_")[:-1]


def place_of(node: Node) -> tuple[str, int] | None:
    """The file and the line of the model's own code that an operation comes from."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not frame[0].startswith(_TORCH)] or frames
    return (own[-1][0], int(own[-1][1])) if own else None


class Coverage(str):
    """The result of `report()`: text to print, with its facts also as attributes."""

    graphs: int  # forward and backward, that PyTorch has handed over
    segments: int  # parts of those that were compiled, each for some class of sizes
    kernels: int  # in all of the segments
    fallbacks: tuple[Finding, ...]  # what runs in PyTorch, why, and the line that it comes from


class Ledger:
    """The counts behind the report."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.graphs = self.segments = self.kernels = 0
        self.fallbacks = Counter[Finding]()

    def note(self, reason: str, node: Node | None = None) -> None:
        """Record that something runs in PyTorch."""
        place = None if node is None else place_of(node)
        finding = Finding(reason, *place) if place else Finding(reason)
        if settings.debug and finding not in self.fallbacks:
            print(f"llgrad: PyTorch runs {finding}", file=sys.stderr)
        self.fallbacks[finding] += 1


ledger = Ledger()


def report() -> Coverage:
    """What the backend has done since the process began, or since `torch.compiler.reset()`.

    It names each operation that runs in PyTorch, with the reason and the model's line.

    >>> y = torch.compile(torch.nn.ReLU(), backend=backend)(torch.ones(3))
    >>> report().kernels
    1
    """
    counts = {"graphs": ledger.graphs, "segments": ledger.segments, "kernels": ledger.kernels}
    lines = [", ".join(f"{name}: {count:,}" for name, count in counts.items())]
    lines.append("run by PyTorch:" if ledger.fallbacks else "nothing is run by PyTorch")
    lines += [f"  {count} x {finding}" for finding, count in ledger.fallbacks.items()]
    coverage = Coverage("\n".join(lines))
    vars(coverage).update(counts, fallbacks=tuple(ledger.fallbacks))
    return coverage
