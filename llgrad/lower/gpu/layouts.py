"""Layouts of a tile's elements, in a group's registers and in its local memory."""

import itertools
from typing import NamedTuple

from llgrad.ir.index import total, unravel
from llgrad.ir.ops import Size
from llgrad.ir.uop import UOp

WARP = 32  # work-items that run in step
SWIZZLED_ROW = 64  # halves, which cover every bank once
CHUNK = 8  # halves that a swizzle moves together, and rows after which it repeats


class Digit(NamedTuple):
    """One digit of a number in mixed radix, and how far each of its steps moves in a tile."""

    radix: int
    rows: int = 0
    columns: int = 0


class RegisterLayout(NamedTuple):
    """Which element of a tile each register of each work-item holds.

    The element is at the item's corner plus the register's offset. The digits of both numbers are
    listed from the most significant.
    """

    items: tuple[Digit, ...]
    registers: tuple[Digit, ...]

    def corner(self, item: Size) -> tuple[Size, Size]:
        steps = list(zip(unravel(item, tuple([x.radix for x in self.items])), self.items))
        return total(n * x.rows for n, x in steps), total(n * x.columns for n, x in steps)

    def offsets(self) -> list[tuple[int, int]]:
        moves = [[(n * x.rows, n * x.columns) for n in range(x.radix)] for x in self.registers]
        return [
            (sum(row for row, _ in steps), sum(column for _, column in steps))
            for steps in itertools.product(*moves)
        ]

    def row_distances(self) -> list[int]:
        """The bits of an item's number in which the items that share its rows differ."""
        distances, weight = [], 1
        for digit in reversed(self.items):
            if not digit.rows:
                distances += [weight << bit for bit in range(digit.radix.bit_length() - 1)]
            weight *= digit.radix
        return distances


class PanelShape(NamedTuple):
    """How some lines of a factor lie in local memory: rows of the left, or columns of the right.

    Memory runs along k or across the lines. Neighbouring runs are kept in different banks by
    `padding`. With none, the panel is swizzled: it is cut into blocks of SWIZZLED_ROW along the
    runs, and in each run of a block, the number of a chunk is XORed with that of the run.
    """

    lines: int
    depth: int
    along_k: bool
    padding: int

    @property
    def runs(self) -> int:
        return self.lines if self.along_k else self.depth

    @property
    def run_length(self) -> int:
        return self.depth if self.along_k else self.lines

    @property
    def length(self) -> int:
        if self.padding:
            return self.runs * (self.run_length + self.padding)
        return self.runs * -(-self.run_length // SWIZZLED_ROW) * SWIZZLED_ROW

    def offset(self, line: Size, k: Size) -> Size:
        run, along = (line, k) if self.along_k else (k, line)
        if self.padding:
            return run * (self.run_length + self.padding) + along
        chunk = total((along // (CHUNK * bit) + run // bit) % 2 * bit for bit in (1, 2, 4))
        start = (along // SWIZZLED_ROW * self.runs + run) * SWIZZLED_ROW
        return start + chunk * CHUNK + along % CHUNK


class Panel(NamedTuple):
    shape: PanelShape
    memory: UOp
    start: Size

    def at(self, line: Size, k: Size) -> Size:
        return self.start + self.shape.offset(line, k)
