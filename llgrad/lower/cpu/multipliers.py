"""How a core multiplies two panels of bfloat16, with float32 sums in registers."""

from collections.abc import Callable, Sequence
from typing import Protocol

from llgrad.ir.dtype import FLOAT32
from llgrad.ir.ops import Op, Size
from llgrad.ir.uop import UOp, const
from llgrad.lower.cpu.panels import SIDE, STRIP, VECTOR, Squares, words_of
from llgrad.lower.loops.builder import Builder
from llgrad.lower.loops.vectors import shuffle, splat
from llgrad.lower.multiplier import Multiplier


class PairMultiplier(Multiplier, Protocol):
    """Computes some rows of a strip's columns, from one step of squares at a time."""

    @property
    def exact(self) -> "PairMultiplier":
        """One that adds in the same order, and keeps subnormal numbers."""

    def run(self, builder: Builder, task: Callable[[], object]) -> None:
        """Emit a task that multiplies, between whatever prepares and restores the core."""

    def multiply(
        self, builder: Builder, left: Squares, right: Squares, sums: Sequence[UOp]
    ) -> list[UOp]: ...

    def store(
        self, builder: Builder, memory: UOp, start: Size, pitch: int, sums: Sequence[UOp]
    ) -> None:
        """Store the sums in rows that are `pitch` apart. The next tile starts from zeros."""


class MatrixInstructions(Protocol):
    """Instructions on eight numbered registers, each of which holds a square of 16 vectors."""

    def configured(self, builder: Builder, task: Callable[[], object]) -> None:
        """Emit a task that may use the registers. They start as zeros."""

    def clear(self, builder: Builder, register: int) -> None: ...

    def load(self, builder: Builder, register: int, square: Squares, is_kept: bool) -> None:
        """Load a square. Unless it `is_kept`, it should push nothing out of the L1 cache."""

    def store(self, builder: Builder, register: int, memory: UOp, start: Size, pitch: int) -> None:
        """Store a square of sums."""

    def multiply(self, builder: Builder, sums: int, left: int, right: int) -> None:
        """Add the product of two squares to a third, as `SplitTiles` does but for subnormals."""


class FusedTiles:
    """Widens each pair to float32 for two fused multiply-adds, of which the odd one is first."""

    rows, columns, depth = 8, STRIP, VECTOR

    @property
    def exact(self) -> PairMultiplier:
        return FusedTiles()

    def run(self, builder: Builder, task: Callable[[], object]) -> None:
        task()

    def zeros(self) -> list[UOp]:
        return [splat(const(0, FLOAT32), SIDE)] * (2 * self.rows)

    def multiply(
        self, builder: Builder, left: Squares, right: Squares, sums: Sequence[UOp]
    ) -> list[UOp]:
        def add_pair(pair: Size, sums: list[UOp]) -> list[UOp]:
            places = [(right.at(line).start + pair * VECTOR) // 2 for line in (0, SIDE)]
            words = [builder.load(words_of(right.memory), place, SIDE) for place in places]
            totals, each = [], len(sums) // self.rows
            for row in range(self.rows):
                place, old = left.start + row * left.to_vector + 2 * pair, sums[row * each :][:each]
                totals += self.add_row(builder, left.memory, place, words, old)
            return totals

        return builder.loop(0, SIDE, 1, add_pair, sums)

    def add_row(
        self, builder: Builder, memory: UOp, place: Size, words: list[UOp], sums: list[UOp]
    ) -> list[UOp]:
        """Add the products of one pair in memory, and some vectors of pairs."""
        odd = _add_half(builder, memory, place, words, sums, 1)
        return _add_half(builder, memory, place, words, odd, 0)

    def store(
        self, builder: Builder, memory: UOp, start: Size, pitch: int, sums: Sequence[UOp]
    ) -> None:
        for at, total in enumerate(sums):
            builder.store(memory, start + at // 2 * pitch + at % 2 * SIDE, total, SIDE)


class SplitTiles(FusedTiles):
    """Sums each step's even products and its odd ones separately, and then adds both."""

    rows = 4

    @property
    def exact(self) -> PairMultiplier:
        return self

    def multiply(
        self, builder: Builder, left: Squares, right: Squares, sums: Sequence[UOp]
    ) -> list[UOp]:
        parts = super().multiply(builder, left, right, 2 * self.zeros())
        both = [parts[at] + parts[at + 2] for at in range(len(parts)) if at % 4 < 2]
        return [total + part for total, part in zip(sums, both)]

    def add_row(
        self, builder: Builder, memory: UOp, place: Size, words: list[UOp], sums: list[UOp]
    ) -> list[UOp]:
        even = _add_half(builder, memory, place, words, sums[:2], 0)
        return even + _add_half(builder, memory, place, words, sums[2:], 1)


def _add_half(
    builder: Builder, memory: UOp, place: Size, words: list[UOp], sums: list[UOp], half: int
) -> list[UOp]:
    value = builder.load(memory, place + half).cast(FLOAT32)
    widened = [(x & 0xFFFF0000 if half else x << 16).bitcast(FLOAT32) for x in words]
    return [builder.emit(value.apply(Op.FMA, x, total)) for x, total in zip(widened, sums)]


class DotTiles(FusedTiles):
    """Takes whole pairs, with an instruction that adds a dot product to each lane."""

    def __init__(self, dot: Callable[[Builder, UOp, UOp, UOp], UOp]) -> None:
        self.dot = dot  # takes the sums, and two vectors of pairs

    def add_row(
        self, builder: Builder, memory: UOp, place: Size, words: list[UOp], sums: list[UOp]
    ) -> list[UOp]:
        pairs = shuffle([builder.load(memory, place, 2)], (0, 1) * SIDE)
        return [self.dot(builder, total, pairs, x) for x, total in zip(words, sums)]


class SquareTiles:
    """Multiplies two squares by two, with matrix instructions.

    The sums stay in registers 0 to 3, and are no values that a loop could carry.
    """

    rows, columns, depth = STRIP, STRIP, VECTOR
    exact = SplitTiles()

    def __init__(self, instructions: MatrixInstructions, keeps_left: bool) -> None:
        self.instructions = instructions
        self.keeps_left = keeps_left  # in the L1 cache, while the right factor passes

    def run(self, builder: Builder, task: Callable[[], object]) -> None:
        self.instructions.configured(builder, task)

    def zeros(self) -> list[UOp]:
        return []

    def multiply(
        self, builder: Builder, left: Squares, right: Squares, sums: Sequence[UOp]
    ) -> list[UOp]:
        # These registers aren't renamed, so each is loaded as late as possible.
        for i in (0, 1):
            self.instructions.load(builder, 4 + i, left.at(i * SIDE), self.keeps_left)
            for j in (0, 1):
                if i == 0:
                    self.instructions.load(builder, 6 + j, right.at(j * SIDE), is_kept=False)
                self.instructions.multiply(builder, 2 * i + j, 4 + i, 6 + j)
        return []

    def store(
        self, builder: Builder, memory: UOp, start: Size, pitch: int, sums: Sequence[UOp]
    ) -> None:
        for at in range(4):
            corner = start + (at // 2 * pitch + at % 2) * SIDE
            self.instructions.store(builder, at, memory, corner, pitch)
            self.instructions.clear(builder, at)
