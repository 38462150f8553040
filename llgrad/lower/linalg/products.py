"""Products of matrices within a routine, which are most of a blocked factorization's work.

As in a contraction's kernel, the right factor is copied into a panel, and a few rows of the left
one are taken across it, with the sums in registers. A complex product is a real one of twice the
depth and width: each row of the right factor is copied once as it is, and once times i.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from llgrad.ir.dtype import is_complex, real_dtype
from llgrad.ir.index import ceil_div, least
from llgrad.ir.ops import Op, Size
from llgrad.ir.uop import UOp, complex_of, const
from llgrad.lower.loops.vectors import splat

if TYPE_CHECKING:
    from llgrad.lower.control.writer import LoopArray, LoopWriter

TILE_ROWS = 6
# Of a row of the left factor, in one pass. A tile's rows then stay in the L1 cache.
DEPTH_BYTES = 2048
# Of the part of the panel that one task goes across, which stays in the L2 cache.
BLOCK_BYTES = 1 << 18


def fma(a: UOp, b: UOp, total: UOp) -> UOp:
    return UOp(Op.FMA, total.dtype, (a, b, total))


def minus_dot(w: LoopWriter, first: UOp, a: LoopArray, b: LoopArray) -> UOp:
    """`first - a @ b`, for two vectors."""
    step = lambda k, totals: [fma(-a[k], b[k], totals[0])]
    return w.carry(a.shape[0], step, [first], [Op.ADD])[0]


class Multiplier:
    """Emits blocked products of parts of two matrices, and owns the panel that they share."""

    def __init__(self, w: LoopWriter, a: LoopArray, b: LoopArray) -> None:
        dtype = a.dtype
        self._w, self._parts = w, 1 + is_complex(dtype)
        self._lanes = max(w.registers.nbytes // real_dtype(dtype).itemsize, 1)
        self._vectors = w.registers.number // 8  # across a tile
        self._width = self._lanes * self._vectors // self._parts  # of a tile, in elements
        self._depth = DEPTH_BYTES // dtype.itemsize
        # A GPU has no cache to block for, and wants a task for each tile.
        strip_bytes = DEPTH_BYTES * self._width * self._parts
        self._strips = BLOCK_BYTES // strip_bytes if self._lanes > 1 else 1
        self._panel = self._new_panel(b, self._parts, self._width)
        # The left factor is copied too, if each of a tile's columns would take a cache line.
        stays = a.has_contiguous_rows or self._lanes == 1
        self._bands = None if stays else self._new_panel(a.T, 1, TILE_ROWS)

    def add(
        self, c: LoopArray, a: LoopArray, b: LoopArray, negated: bool = False, lower: bool = False
    ) -> None:
        """`c += a @ b`, or `-=`, or only the lower triangle of that. `c` has contiguous rows."""
        w, (height, width), block = self._w, c.shape, self._strips * self._width
        tiles = ceil_div(height, TILE_ROWS)
        for first in w.range(0, b.shape[0], self._depth, unrolled=1):
            terms = slice(first, least(first + self._depth, b.shape[0]))
            self._pack(self._panel, b[terms], negated)
            if self._bands is not None:
                self._pack(self._bands, a.T[terms])
            for task in w.each(ceil_div(width, block) * tiles, unrolled=1):
                top, left = task % tiles * TILE_ROWS, task // tiles * block
                rows = slice(top, least(top + TILE_ROWS, height))
                right = least(left + block, least(width, top + TILE_ROWS) if lower else width)
                band = a[rows, terms]
                if self._bands is not None:
                    band = self._bands[task % tiles, : band.shape[1], 0].T
                for j in w.range(left, right, self._width, unrolled=1):
                    tile = c[rows, j : least(j + self._width, width)]
                    sums = self._multiply(band, self._panel[j // self._width].as_real())
                    self._add_tile(tile, sums, top - j if lower else self._width)

    def _new_panel(self, b: LoopArray, parts: int, width: int) -> LoopArray:
        """Strips of `width` columns. A spare row keeps them out of each other's cache sets."""
        shape = ceil_div(b.shape[1], width), least(b.shape[0], self._depth) + 1, parts, width
        return self._w.empty(b.dtype, shape)

    def _pack(self, panel: LoopArray, b: LoopArray, negated: bool = False) -> None:
        """Copy the right factor into a panel, in its memory order. Zeros pad the last strip."""
        w, (depth, columns), (*_, parts, width) = self._w, b.shape, panel.shape

        def put(strip: Size, k: Size, j: Size, value: UOp) -> None:
            value = panel[strip, k, 0, j] = -value if negated else value
            if parts == 2:
                panel[strip, k, 1, j] = complex_of(-value.imag, value.real)

        whole, by_rows = columns // width, b.has_contiguous_rows
        for outer in w.each(depth if by_rows else whole, unrolled=1):
            for inner in w.range(whole if by_rows else depth, unrolled=1):
                strip, k = (inner, outer) if by_rows else (outer, inner)
                for j in w.each(width, unrolled=1 if by_rows else 8):
                    put(strip, k, j, b[k, strip * width + j])
        for strip in w.range(whole, ceil_div(columns, width), unrolled=1):
            for k in w.range(depth, unrolled=1):
                for j in w.range(width, unrolled=1):
                    is_inside = w.value(strip * width + j) < w.value(columns)
                    put(
                        strip, k, j, is_inside.where(b[k, least(strip * width + j, columns - 1)], 0)
                    )

    def _multiply(self, band: LoopArray, strip: LoopArray) -> list[UOp]:
        """The sums of one register tile, as vectors by rows. Rows past the end repeat the last."""
        rows, lanes = [least(i, band.shape[0] - 1) for i in range(TILE_ROWS)], self._lanes

        def step(k: Size, sums: Sequence[UOp]) -> Sequence[UOp]:
            for part in range(self._parts):
                right = [strip.vector((k, part, v * lanes), lanes) for v in range(self._vectors)]
                left = [band[i, k].imag if part else band[i, k].real for i in rows]
                pairs = [(x, y) for x in left for y in right]
                sums = [fma(x, y, total) for (x, y), total in zip(pairs, sums)]
            return sums

        zeros = [splat(const(0, strip.dtype), lanes)] * (TILE_ROWS * self._vectors)
        return self._w.carry(band.shape[1], step, zeros, unrolled=1)

    def _add_tile(self, tile: LoopArray, sums: list[UOp], diagonal: Size) -> None:
        """Add a tile's sums to the result. Row i takes only the columns up to `diagonal + i`."""
        w, (height, width), reals = self._w, tile.shape, tile.as_real()
        places = [(i, v * self._lanes) for i in range(TILE_ROWS) for v in range(self._vectors)]
        is_whole = w.value(least(height - TILE_ROWS, least(width, diagonal + 1) - self._width)) >= 0
        with w.when(is_whole):
            for place, total in zip(places, sums):
                reals[place] = reals.vector(place, self._lanes) + total
        with w.when(~is_whole):
            stored = w.empty(reals.dtype, (TILE_ROWS, self._width * self._parts))
            for place, total in zip(places, sums):
                stored[place] = total
            for i in w.range(height, unrolled=1):
                for j in w.each(least(width, diagonal + i + 1) * self._parts, unrolled=1):
                    reals[i, j] += stored[i, j]


def gram(w: LoopWriter, a: LoopArray, c: LoopArray) -> None:
    """`c = a @ a.T`. One triangle is computed, and the other is its mirror image."""
    n = a.shape[0]
    for i in w.each(n):
        for j in w.each(i + 1):
            c[i, j] = 0
    Multiplier(w, a, a.T).add(c, a, a.T, lower=True)
    for i in w.each(n):
        for j in w.each(i + 1, n):
            c[i, j] = c[j, i]
