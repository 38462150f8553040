"""Reductions of long rows of bools on a CPU: how many are true, and whether or where one is.

All count a block at a time, in lanes as narrow as the loads. A search stops at the first block
that has a true element. Tasks that share a row tell each other where they have found one.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from llgrad.ir.dtype import BOOL, INT64, UINT16, UNSIGNED
from llgrad.ir.graph import toposort
from llgrad.ir.index import Index, as_value, ceil_div, greatest, high, least, stride
from llgrad.ir.ops import TRANSCENDENTAL, Op, Size
from llgrad.ir.uop import UOp, both, const
from llgrad.lower.cpu.lines import (
    ZERO,
    RowTarget,
    along,
    at_point,
    bit_length,
    count_points,
    give,
    lane_bits,
    share_out,
    sweep,
    trusted,
    value_at,
)
from llgrad.lower.kernel import address, axes_of, find, level, stores_of
from llgrad.lower.loops.access import Position
from llgrad.lower.loops.builder import Builder
from llgrad.lower.loops.tile import Plan, Tile
from llgrad.lower.loops.vectors import combine_all, combine_lanes, splat
from llgrad.lower.partials import Phases

LONG_ROW = 128  # elements. Shorter rows are better reduced side by side
STEPS = 128  # vectors in a block, so that the count in a lane fits a byte
RUN = 32  # blocks that are skipped at once, after a search has succeeded
TASK_BYTES = 1 << 17  # of the widest operand, at least
TASKS_PER_THREAD = 4
SIMPLE = 32  # the most nodes in a condition; more would fill the registers

Word = tuple[UOp, Size]  # memory, and an index into it


class Mask(NamedTuple):
    """A condition along a range."""

    condition: UOp
    axis: Index
    itemsize: int  # of its widest operand
    lanes: int

    @classmethod
    def of(cls, condition: UOp, axis: Index, processor: RowTarget) -> "Mask":
        sizes = [x.dtype.itemsize for x in toposort(condition) if x.op is Op.LOAD and x.ranges]
        itemsize = min(max(sizes, default=1), 8)
        return cls(condition, axis, itemsize, min(4 * processor.vector_bytes // itemsize, 64))

    @property
    def block(self) -> int:
        return STEPS * self.lanes

    def at(self, tile: Tile, start: Size, position: Position) -> UOp:
        found = value_at(along(tile, self.axis, position, start), self.condition, self.lanes)
        return both(found, position.mask)

    def in_block(self, tile: Tile, start: Size, length: Size) -> UOp:
        """The number of true elements in at most one block."""
        dtype = UNSIGNED[self.itemsize]
        add = lambda at, sums: [sums[0] + self.at(tile, start, at).cast(dtype)]
        (sums,) = sweep(tile.builder, length, self.lanes, add, [splat(const(0, dtype), self.lanes)])
        return combine_lanes(Op.ADD, sums.cast(UINT16) if self.itemsize == 1 else sums).cast(INT64)

    def total(self, tile: Tile, start: Size, length: Size) -> UOp:
        def add(at: Size, sums: list[UOp]) -> list[UOp]:
            return [sums[0] + self.in_block(tile, start + at, least(self.block, length - at))]

        return tile.builder.loop(0, length, self.block, add, [ZERO])[0]

    def first(self, tile: Tile, start: Size, length: Size, shared: Word | None) -> UOp:
        """The position of the first true element, or else the range's extent.

        Tasks of one row exchange positions through the `shared` word. A task stores what it finds
        there, and skips any block that starts after the position which it reads.
        """
        builder, end = tile.builder, as_value(self.axis.extent)

        def look(first: Size, size: Size, found: list[UOp]) -> list[UOp]:
            def step(at: Position, best: list[UOp]) -> list[UOp]:
                bits = lane_bits(self.at(tile, first, at))
                place = as_value(first + at.start - 1) + bit_length(bits & -bits)
                return [bits.eq(0).where(end, place).apply(Op.MIN, best[0])]

            return sweep(builder, size, self.lanes, step, found)

        def search(offset: Size, found: list[UOp]) -> list[UOp]:
            first, size = start + offset, as_value(least(self.block, length - offset))
            known = end if shared is None else builder.load(*shared)
            size = ((found[0] < end) | (known < as_value(first))).where(0, size)
            size = self.in_block(tile, first, trusted(size, self.block + 1)).eq(0).where(0, size)
            (place,) = look(first, trusted(size, self.block + 1), found)
            if shared is not None:
                builder.when(place < known, lambda: builder.store(*shared, place))
            return [place]

        def search_run(offset: Size, found: list[UOp]) -> list[UOp]:
            size = (found[0] < end).where(0, as_value(least(run, length - offset)))
            each = lambda at, best: search(offset + at, best)
            return builder.loop(0, trusted(size, run + 1), self.block, each, found)

        run = RUN * self.block
        at_once = look(start, least(self.lanes, length), [end])  # where many are true
        return builder.loop(0, length, run, search_run, at_once)[0]


def find_mask(ast: UOp, nodes: Sequence[UOp]) -> tuple[UOp, UOp] | None:
    """A kernel's one reduction and its condition, if it counts or searches a long row of bools."""
    folds = find(Op.RANGE_REDUCE, nodes)
    if len(folds) != 1 or len(axes_of(fold := folds[0])) != 1 or ast.arg:
        return None
    (axis,), term, combine = axes_of(fold), fold.src[0], fold.arg
    if combine is Op.ARGEXTREME:
        term, combine = term.src[1], term.arg
    condition = term.src[0] if term.op is Op.CAST and term.dtype.kind in "iu" else term
    is_count = combine is Op.ADD and term is not condition
    if condition.dtype != BOOL or not (is_count or combine in (Op.MAX, Op.MIN)):
        return None
    parts, others = toposort(condition), level(*stores_of(ast))
    is_simple = len(parts) <= SIMPLE and TRANSCENDENTAL.isdisjoint(x.op for x in parts)
    is_alone = fold.ranges == frozenset(axes_of(ast)) and not find(Op.RANGE_SCAN, others)
    is_dense = all(stride(address(x), axis) in (0, 1) for x in find(Op.LOAD, parts))
    if is_simple and is_alone and is_dense and high(axis.extent) >= LONG_ROW:
        return fold, ~condition if combine is Op.MIN else condition
    return None


def add_mask_reduction(
    ast: UOp, fold: UOp, condition: UOp, processor: RowTarget, phases: Phases
) -> None:
    mask, rows = Mask.of(condition, axes_of(fold)[0], processor), count_points(axes_of(ast))
    length, is_count = mask.axis.extent, fold.arg is Op.ADD
    nbytes = high(length) * mask.itemsize
    parts = min(TASKS_PER_THREAD * processor.threads // high(rows), nbytes // TASK_BYTES)

    def finish(tile: Tile, found: UOp) -> None:
        is_found = found < as_value(length)
        if fold.arg is Op.ARGEXTREME:
            found = is_found.where(found, 0)
        elif not is_count:
            found = is_found if fold.arg is Op.MAX else ~is_found
        give(tile, fold, found.cast(fold.dtype), stores_of(ast))

    def add_phase(
        body: Callable[[Tile, Size, Size], None],
        each: int,
        parts: int = 1,
        written: Sequence[UOp] = (),
    ) -> None:
        builder = Builder(written)

        def run(number: Size) -> None:
            row = number // parts
            body(at_point(Tile(builder, Plan()), axes_of(ast), row), row, number % parts)

        phases.phases.append(share_out(builder, rows * parts, each, run))

    def reduce(tile: Tile, start: Size, count: Size, shared: Word | None = None) -> UOp:
        return (
            mask.total(tile, start, count) if is_count else mask.first(tile, start, count, shared)
        )

    if parts < 2 or processor.threads == 1:
        return add_phase(
            lambda tile, *_: finish(tile, reduce(tile, 0, length)), TASK_BYTES // nbytes
        )
    hits, results = phases.workspace(INT64, rows), phases.workspace(INT64, rows * parts)
    size = ceil_div(length, parts * mask.block) * mask.block

    def reduce_part(tile: Tile, row: Size, part: Size) -> None:
        count = greatest(least(size, length - part * size), 0)
        found = reduce(tile, part * size, count, (hits, row))
        tile.builder.store(results, row * parts + part, found)

    def combine(tile: Tile, row: Size, _: Size) -> None:
        found = [tile.builder.load(results, row * parts + at) for at in range(parts)]
        finish(tile, combine_all(Op.ADD if is_count else Op.MIN, found))

    if not is_count:
        add_phase(lambda tile, row, _: tile.builder.store(hits, row, as_value(length)), high(rows))
    add_phase(reduce_part, 1, parts, [hits])
    add_phase(combine, high(rows))
