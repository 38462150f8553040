"""The CPU's kernel for Fourier transforms of lines that fit in a cache.

A task copies a few vectors of lines to scratch memory, transforms them there, and copies them out.
A copy along rows transposes squares, and one down columns needs no shuffles.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from llgrad.ir.dtype import is_complex, real_dtype
from llgrad.ir.graph import substitute
from llgrad.ir.index import (
    Index,
    as_index,
    as_value,
    ceil_div,
    high,
    inside,
    least,
    low,
    new_coordinate,
    new_range,
    nonnegative,
    product,
    stride,
    unravel,
)
from llgrad.ir.ops import Op, Size
from llgrad.ir.uop import TRUE, UOp, both
from llgrad.lower.cpu.fourier_passes import ScratchLines, repeat
from llgrad.lower.fourier import FourierParts
from llgrad.lower.kernel import address, find, level, load, param
from llgrad.lower.loops.access import CACHE_LINE, Position
from llgrad.lower.loops.builder import Builder
from llgrad.lower.loops.tile import Plan, Stepping, Tile
from llgrad.lower.loops.vectors import first_lanes, splat, transpose

ROWS_AHEAD = 8  # how far a walk down columns prefetches


class FourierPlan(NamedTuple):
    across: Index | None  # the range whose lines share a vector
    lanes: int
    vectors: int  # copied side by side, so as to use more of each row of memory
    bundles: int  # of that many vectors, for each task
    radices: tuple[int, ...]  # their product is the complex length, or that of its convolution
    reads_rows: bool  # whether the input is read along its lines, and transposed
    prefetches: bool


class _PaddingBuilder(Builder):
    """Redirects masked loads that are wholly out of bounds to the start of their buffer.

    Lines are often half padding, and a masked load from an unmapped page is very slow.
    """

    def load(self, memory: UOp, index: "Size | UOp", lanes: int = 1, mask: UOp = TRUE) -> UOp:
        if mask.shape and isinstance(index, Index) and memory.op is Op.PARAM:
            is_near = inside(index + (lanes - 1), memory.arg.size + lanes - 1)
            index = index if is_near is TRUE else is_near.where(as_value(index), 0)
        return super().load(memory, index, lanes, mask)


def fourier_phase(parts: FourierParts, plan: FourierPlan) -> UOp:
    builder, across = _PaddingBuilder(), plan.across
    width = plan.lanes * plan.vectors
    shape = tuple([ceil_div(x.extent, width) if x is across else x.extent for x in parts.lines])
    count = product(shape)
    tasks = ceil_div(count, plan.bundles)
    first = new_coordinate("task", high(tasks)) * plan.bundles
    dtype = real_dtype(parts.value.dtype)
    lines = ScratchLines(builder, parts.transform, plan.radices, dtype, plan.lanes, plan.vectors)

    def run(step: Size) -> None:
        here = _Bundle(lines, parts, plan, unravel(first + step, shape))
        following = _Bundle(lines, parts, plan, unravel(first + step + 1, shape))

        def prefetch(vector: Size, turn: Size, turns: int) -> None:
            for access in find(Op.LOAD, level(parts.value)) if plan.reads_rows else ():
                following.prefetch_rows(access, parts.j, vector, turn, turns)
            here.prefetch_rows(parts.store, parts.k, vector, turn, turns)

        here.read()
        repeat(builder, plan.vectors, lambda at: lines.transform(at, partial(prefetch, at)))
        here.write()

    is_even = count % plan.bundles == 0
    repeat(builder, plan.bundles if is_even else least(plan.bundles, count - first), run)
    return builder.phase(tasks)


class _Bundle:
    """The lines that are in scratch at one time, and their copies in and out.

    The last bundle overlaps the one before it, and gives the same bits there. If there are too few
    lines for that, its spare lanes are never stored.
    """

    def __init__(
        self, lines: ScratchLines, parts: FourierParts, plan: FourierPlan, position: Sequence[Size]
    ) -> None:
        self._lines, self._parts, self._plan = lines, parts, plan
        self._builder, indices = lines.builder, dict(zip(parts.lines, position))
        self._start: Size = 0
        self._count: Size = plan.lanes * plan.vectors
        if plan.across is not None:
            self._start, extent = indices.pop(plan.across) * self._count, plan.across.extent
            if low(extent) < self._count:
                self._count = extent - self._start
            elif extent % self._count != 0:
                self._start = least(self._start, extent - self._count)
        self._tile = Tile(self._builder, Plan()).fix(indices)
        self._writes_rows = plan.lanes > 1 and stride(address(parts.store), parts.k) == 1

    def _rows(self, vector: Size) -> Tile:
        """A tile with a position for each lane."""
        assert self._plan.across is not None
        rows = [vector * self._plan.lanes + lane for lane in range(self._plan.lanes)]
        rows = [self._start + least(row, self._count - 1) for row in rows]
        return self._tile.at(self._plan.across, [*map(Position, rows)])

    def _columns(self) -> Tile:
        """A tile with a position for each vector."""
        across, lanes, vectors = self._plan[:3]
        if across is None:
            return self._tile
        masks = [first_lanes(self._count - at * lanes, lanes) for at in range(vectors)]
        starts = [self._start + at * lanes for at in range(vectors)]
        return self._tile.at(across, [Position(x, lanes, mask) for x, mask in zip(starts, masks)])

    def _parts_at(self, tile: Tile, value: UOp, axis: Index, line: int) -> list[UOp]:
        point = dict.fromkeys(tile.positions, 0) | {self._plan.across or axis: line}
        found = tile.value(value, point)
        return [found.real, found.imag] if is_complex(value.dtype) else [found]

    def read(self) -> None:
        if self._plan.reads_rows:
            return repeat(self._builder, self._plan.vectors, self._read_rows)
        value, j, lines = self._parts.value, self._parts.j, self._lines
        columns = self._columns()

        def copy(at: Size) -> None:
            self._prefetch_columns(find(Op.LOAD, level(value)), j, at)
            (tile := columns.fix({j: at})).evaluate(value)
            for vector in range(self._plan.vectors):
                parts = self._parts_at(tile, value, j, vector)
                for part, x in enumerate(parts):
                    lines.put(lines.place(at * len(parts), vector) + part, x)

        repeat(self._builder, j.extent, copy)

    def _read_rows(self, vector: Size) -> None:
        (value, j), lanes = _as_reals(self._parts.value, self._parts.j), self._plan.lanes

        def copy(tile: Tile, _: object) -> None:
            tile.evaluate(value)
            start = tile.positions[j][0].start
            rows = [self._parts_at(tile, value, j, line) for line in range(lanes)]
            first = self._lines.place(start * (width := len(rows[0])), vector)
            for part, square in enumerate(zip(*rows)):
                columns = transpose([splat(row, lanes) for row in square])
                for at, column in enumerate(columns[: high(j.extent) - low(start)]):
                    self._lines.put(first + at * width + part, column)

        self._rows(vector).sweep(j, Stepping(lanes), copy)

    def write(self) -> None:
        if self._writes_rows:
            return repeat(self._builder, self._plan.vectors, self._write_rows)
        statement, k, across = self._parts.store, self._parts.k, self._plan.across
        each, columns = 1 if is_complex(statement.src[0].dtype) else 2, self._columns()

        def copy(at: Size, used: int = each) -> None:
            points = [self._lines.get(at, vector) for vector in range(self._plan.vectors)]
            for part in range(used):
                self._prefetch_columns([statement], k, at * each + part)
                values = [z.node if each == 1 else (z.re, z.im)[part] for z in points]
                tile = columns.fix({k: at * each + part})
                tile.define(statement.src[3], lambda p, x=values: x[p.get(across, 0)])  # type: ignore[misc]
                tile.write([statement])

        repeat(self._builder, high(k.extent) // each, copy)
        if high(k.extent) % each:
            copy(high(k.extent) // each, 1)

    def _write_rows(self, vector: Size) -> None:
        memory, index = self._parts.store.src[:2]
        lanes, rows = self._plan.lanes, self._rows(vector).fix({self._parts.k: 0})
        width = 1 + is_complex(memory.dtype)
        count, memory = high(self._parts.k.extent) * width, _real_memory(memory)
        lines = [nonnegative(self._count - 1 - vector * lanes - lane) for lane in range(lanes)]
        rows.evaluate(index)
        origins = [rows.value(index, point) for point in rows.points([*rows.positions])]

        def copy(start: Size, used: int) -> None:
            points = [self._lines.get(start // 2 + at, vector) for at in range(-(-used // 2))]
            columns = [part for z in points for part in (z.re, z.im)]
            for origin, exists, row in zip(origins, lines, transpose((columns * lanes)[:lanes])):
                at = as_index(origin * width + start)  # type: ignore[arg-type]
                self._builder.store(memory, at, row, lanes, both(exists, first_lanes(used, lanes)))

        repeat(self._builder, count // lanes, lambda at: copy(at * lanes, lanes))
        if count % lanes:
            copy(count - count % lanes, count % lanes)

    # Prefetching. Rows are fetched during the passes, and columns a little ahead of their copies.

    def _prefetch_columns(self, accesses: Sequence[UOp], axis: Index, at: Size) -> None:
        across, lanes, vectors = self._plan[:3]
        for access in accesses if self._plan.prefetches and across else ():
            if across and axis in access.ranges and stride(address(access), across) == 1:
                for line in range(0, lanes * vectors, CACHE_LINE // access.src[0].dtype.itemsize):
                    self._prefetch(access, {across: self._start + line, axis: at + ROWS_AHEAD})

    def prefetch_rows(self, access: UOp, axis: Index, vector: Size, turn: Size, turns: int) -> None:
        """Prefetch part `turn` of a vector's rows, out of `turns` equal parts."""
        across, lanes = self._plan[:2]
        is_row = across in access.ranges and stride(address(access), axis) == 1
        if self._plan.prefetches and across and is_row:
            per_line, each = CACHE_LINE // access.src[0].dtype.itemsize, max(turns // lanes, 1)
            count = -(-high(axis.extent) // (each * per_line))
            row, first = self._start + vector * lanes + turn // each, turn % each * count
            for line in range(count):
                self._prefetch(access, {across: row, axis: (first + line) * per_line})

    def _prefetch(self, access: UOp, indices: dict[Index, Size]) -> None:
        if not find(Op.CLAMP, level(access.src[1])):
            self._builder.prefetch(access.src[0], self._tile.fix(indices).size(address(access)), 2)


def _real_memory(memory: UOp) -> UOp:
    size = memory.arg.size * (1 + is_complex(memory.dtype))
    return param(memory.arg.slot, real_dtype(memory.dtype), size)


def _as_reals(value: UOp, axis: Index) -> tuple[UOp, Index]:
    """View a contiguous row of complex numbers as a real row of twice the length.

    The transpose separates the parts anyway. Any other value is returned unchanged.
    """
    is_plain = value.op is Op.LOAD and value.src[2] is TRUE and stride(address(value), axis) == 1
    if not (is_plain and is_complex(value.dtype)):
        return value, axis
    parts = as_index(new_range(2 * axis.extent, axis.arg))
    first = substitute(value, {axis: as_index(0)})
    return load(_real_memory(value.src[0]), 2 * address(first) + parts), parts
