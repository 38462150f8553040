"""The epilogue of a tile on tensor cores, which each warp runs by itself.

Matrix instructions leave an item only pairs of neighbouring sums. So a warp passes its rows
through local memory, a strip at a time, and the epilogue is one short loop over whole vectors.
Sums that are about to be rounded to halves are rounded first, and so take half the room.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from llgrad.ir.dtype import FLOAT32, UINT32, is_half
from llgrad.ir.graph import toposort
from llgrad.ir.index import Index, inside, least, nonnegative
from llgrad.ir.ops import Op, Size
from llgrad.ir.uop import TRUE, UOp, both
from llgrad.lower.gpu.flat import (
    WIDEST_ACCESS,
    Place,
    at_lanes,
    count,
    place,
    vector_width,
    write_lanes,
)
from llgrad.lower.gpu.layouts import WARP
from llgrad.lower.gpu.multipliers import FRAGMENT, MatrixTiles, PanelMultiplier, registers
from llgrad.lower.kernel import find
from llgrad.lower.loops.access import is_aligned
from llgrad.lower.loops.builder import Builder
from llgrad.lower.loops.vectors import lane, stack
from llgrad.lower.machine import lanes_of

STRIP_BYTES = 128  # of a row: one cache line
STRIP_PADDING = 8  # elements, which put neighbouring rows in different banks
WARP_BYTES = FRAGMENT * (STRIP_BYTES + STRIP_PADDING * FLOAT32.itemsize)  # of local memory, at most
MOST_UNROLLED = 3  # operations before the rounding: they are compiled once for each register


def rounding(stores: Sequence[UOp], node: UOp) -> UOp | None:
    """The cast to a half through which all of a value's uses go, if there is one."""
    after = _users(stores, node)
    for cast in (x for x in after if x.op is Op.CAST and is_half(x.dtype)):
        if node not in toposort(*stores, sources=lambda x, cast=cast: () if x is cast else x.src):  # type: ignore[misc]
            return cast
    return None


def staged_value(stores: Sequence[UOp], node: UOp) -> UOp:
    """The value that passes through local memory: `node`, or its rounding if that is cheap."""
    cast = rounding(stores, node)
    is_near = cast is not None and len(_users(cast.src, node)) <= MOST_UNROLLED
    return cast if cast is not None and is_near and cast.src[0].dtype == FLOAT32 else node


def _users(roots: Sequence[UOp], node: UOp) -> list[UOp]:
    """The nodes below `roots` that depend on `node`, in order."""
    found = {node: None}
    for user in toposort(*roots, sources=lambda x: () if x is node else x.src):
        if any(source in found for source in user.src):
            found[user] = None
    return list(found)[1:]


class Side(NamedTuple):
    """The rows or the columns of a tile: points of some ranges, from `start`."""

    axes: tuple[Index, ...]
    start: Size
    overhangs: bool  # the tile may reach past their end

    @staticmethod
    def of(axes: tuple[Index, ...], start: Size, length: int) -> "Side":
        return Side(axes, start, not is_aligned(count(axes), length, {}))

    def has(self, line: Size) -> UOp:
        return nonnegative(count(self.axes) - 1 - self.start - line) if self.overhangs else TRUE

    def places(self, line: Size, lanes: int = 1) -> list[dict[Index, Size]]:
        """Some consecutive points. Those past the end are clamped to points that exist."""
        first, extent = self.start + line, count(self.axes)
        if not self.overhangs:
            return [place(self.axes, first + at) for at in range(lanes)]
        if is_aligned(extent, lanes, {}):
            first = least(first // lanes, extent // lanes - 1) * lanes
            return [place(self.axes, first + at) for at in range(lanes)]
        return [place(self.axes, least(first + at, extent - 1)) for at in range(lanes)]


def in_layout(
    roots: Sequence[UOp],
    given: Mapping[UOp, Sequence[UOp]],
    tiles: PanelMultiplier,
    item: Size,
    tile: "StripTile",
) -> list[list[UOp]]:
    """Kernel-stage values in each register of a tile, where some nodes have the `given` ones."""
    if all(root in given for root in roots):
        return [list(given[root]) for root in roots]
    (row, column), pairs = tiles.layout.corner(item), []
    for at, (down, across) in list(enumerate(tiles.layout.offsets()))[::2]:
        known = {node: list(values[at : at + 2]) for node, values in given.items()}
        pairs.append(at_lanes(roots, tile.places(row + down, column + across, 2), known))
    return [[value for pair in pairs for value in pair[root]] for root in roots]


class StripTile(NamedTuple):
    fixed: Place
    rows: Side
    columns: Side

    def places(self, row: Size, column: Size, lanes: int) -> list[Place]:
        (point,) = self.rows.places(row)
        return [{**self.fixed, **point, **x} for x in self.columns.places(column, lanes)]


class Strips:
    """Runs a tile's epilogue: the `stores`, in which `node` stands for the sum.

    Each warp of `tiles` must have whole rows.

    It may share the `area` of another `Strips` that stages the same dtype.
    """

    def __init__(
        self,
        builder: Builder,
        tiles: MatrixTiles,
        consumers: int,
        stores: Sequence[UOp],
        node: UOp,
        area: UOp | None = None,
    ) -> None:
        self.builder, self.tiles, self.stores, self.node = builder, tiles, stores, node
        self.staged = staged_value(stores, node)
        dtype, self.warps = self.staged.dtype, consumers // WARP
        self.width = STRIP_BYTES // dtype.itemsize
        self.pitch = self.width + STRIP_PADDING
        length = self.warps * FRAGMENT * self.pitch
        self.area = builder.scratch(dtype, length, shared=True) if area is None else area

    def write(self, item: Size, sums: Sequence[UOp], tile: StripTile) -> None:
        builder, tiles, width = self.builder, self.tiles, self.width
        start = item // WARP % self.warps * FRAGMENT * self.pitch
        item %= tiles.items
        row, column = tiles.layout.corner(item)
        top, across = row // FRAGMENT * FRAGMENT, -(-tiles.columns // width)
        strips: list[list[tuple[Size, UOp]]] = [
            [] for _ in range(across * tiles.warp_rows // FRAGMENT)
        ]
        for (down, right), pair in zip(tiles.layout.offsets()[::2], self._pairs(item, sums, tile)):
            index = (row - top + down % tiles.slab_rows) * self.pitch + column + right % width
            strips[down // tiles.slab_rows * across + right // width].append((start + index, pair))

        def visit(strip: Size, _: list[UOp]) -> None:
            for number, pairs in enumerate(strips):
                builder.when(inside(strip - number, 1), partial(self._stage, pairs))
            tiles.instructions.synchronize_warp(builder)
            corner = top + strip // across * tiles.slab_rows, strip % across * width
            self._finish(item % WARP, start, tile, *corner)
            tiles.instructions.synchronize_warp(builder)

        builder.loop(0, len(strips), 1, visit)

    def _pairs(self, item: Size, sums: Sequence[UOp], tile: StripTile) -> list[UOp]:
        """Each two neighbouring values, as a word if they are halves."""
        staged, values = self.staged, registers(sums)
        if staged is self.node:
            return [stack(pair) for pair in zip(values[::2], values[1::2])]
        (values,) = in_layout(staged.src, {self.node: values}, self.tiles, item, tile)
        pack = partial(self.tiles.instructions.pack, self.builder, staged.dtype)
        return list(map(pack, values[::2], values[1::2]))

    def _stage(self, pairs: Sequence[tuple[Size, UOp]]) -> None:
        area = self.area
        words = UOp(Op.SCRATCH, UINT32, (), area.arg._replace(length=area.arg.length // 2))
        for index, pair in pairs:
            memory, at = (area, index) if pair.shape else (words, index // 2)
            self.builder.store(memory, at, pair, lanes_of(pair))

    def _finish(self, item: Size, start: Size, tile: StripTile, top: Size, left: Size) -> None:
        """Run the stores on the strip in local memory, with all their loads in flight together."""
        builder, stores, most = self.builder, self.stores, WIDEST_ACCESS // self.area.dtype.itemsize
        lanes = max(vector_width(statement, tile.columns.axes, most) for statement in stores)
        across = min(self.width // lanes, WARP)
        pending = []
        for first in range(0, FRAGMENT * self.width // lanes, WARP):
            row = first // (self.width // lanes) + item // across
            column = (first % (self.width // lanes) + item % across) * lanes
            vector = builder.load(self.area, start + row * self.pitch + column, lanes)
            given = {self.staged: [lane(vector, at) for at in range(lanes)]}
            values = at_lanes(stores, tile.places(top + row, left + column, lanes), given)
            for load in find(Op.LOAD, values):
                for scalar in values[load]:
                    builder.require(scalar)
            exists = both(tile.rows.has(top + row), tile.columns.has(left + column))
            exists = both(exists, nonnegative(self.tiles.columns - 1 - left - column))
            pending.append((exists, partial(write_lanes, builder, stores, values)))
        for exists, write in pending:
            builder.when(exists, write)
