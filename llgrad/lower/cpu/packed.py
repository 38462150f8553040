"""The loops of a contraction on a processor with caches.

A task copies a panel of the right factor into scratch, evaluating whatever produces it. It then
takes a few rows of the left factor, read in place, across that panel, with the sums in registers.
A band of finished rows goes through the epilogue while it is still in a near cache.

Tasks that share a panel are consecutive, and a thread copies it only for the first that it runs.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, Protocol

from llgrad.ir.dtype import real_dtype
from llgrad.ir.graph import substitute
from llgrad.ir.index import (
    Index,
    as_index,
    ceil_div,
    high,
    inside,
    least,
    low,
    new_range,
    nonnegative,
    plain,
    product,
    stride,
    total,
    unravel,
)
from llgrad.ir.ops import Op, Size
from llgrad.ir.uop import UOp
from llgrad.lower.contraction import Contraction
from llgrad.lower.cpu.lines import count_points
from llgrad.lower.indexing import only_ranges
from llgrad.lower.kernel import (
    address,
    axes_of,
    find,
    flat_index,
    fold,
    kernel,
    level,
    load,
    padded_index,
    points,
    store,
    stores_of,
)
from llgrad.lower.loops.access import CACHE_LINE
from llgrad.lower.loops.nest import run_nest, start_phase, starts_group
from llgrad.lower.loops.tile import Plan, Stepping, Tile
from llgrad.lower.loops.vectors import power_of_two_above
from llgrad.lower.partials import Phases
from llgrad.lower.ranges import (
    Replacement,
    at_indices,
    block,
    merge_ranges,
    replace_ranges,
    split,
    unused_numbers,
)

SHORT_WINDOW = 9  # points
MOST_STREAMS = 6  # that one loop prefetches from a factor


class Packing(NamedTuple):
    """The plan of a contraction. The blocks are in points of m, n and k."""

    lanes: int
    rows: int  # of the register tile
    vectors: int  # across it
    band: int  # rows that go through the epilogue together
    block_m: int
    block_n: int
    block_k: int
    unroll_k: int
    in_place: bool  # the right factor is read where it is, with no panel
    prefetch: int  # how far ahead to fetch: along n in place, else in steps of k
    rows_ahead: int  # how many rows of the left factor to prefetch ahead, or 0
    streaming: bool  # the epilogue's stores bypass the caches
    fetches_right: bool  # the products prefetch what the next panel is packed from
    fetches_epilogue: bool  # what it reads and writes along n is prefetched
    keeps_panels: bool  # a first phase packs them all, and later calls may skip it


# Plans a kernel that only copies or maps: the order of its loops, and their steps.
Planner = Callable[[UOp], tuple[Sequence[Index], Plan]]


def add_packed(
    ast: UOp, contraction: Contraction, packing: Packing, planner: Planner, phases: Phases
) -> None:
    phases.phases.append(_Packed(ast, contraction, packing, planner, phases).phase())


def _unrolled(axes: Sequence[Index], unroll: int) -> dict[Index, Stepping]:
    """How the summed ranges step. Short inner ones, such as a window's, are unrolled whole."""
    # A second loop, for what is left at run time, makes LLVM keep the sums in memory.
    leaves_rest = isinstance(axes[-1].extent % unroll, Index)
    steps, copies = {axes[-1]: Stepping(1, 1 if leaves_rest else unroll)}, 1
    for axis in reversed(axes):
        copies *= high(axis.extent)
        if copies <= SHORT_WINDOW and isinstance(axis.extent, int):
            steps[axis] = Stepping(1, axis.extent)
    return steps


class _TileRows(NamedTuple):
    """The rows of one register tile, relative to the start of its band."""

    first: Size
    axis: Size  # a range, or 0 for a single row
    last: Size  # of the band


class _TileColumns(NamedTuple):
    """Some columns of a block, which register tiles take `vectors` at a time."""

    first: Size
    axis: Index
    vectors: int
    right: UOp  # the right factor at these columns


class Blocking(Protocol):
    """What every plan of a contraction has, as `Packing` describes it."""

    @property
    def lanes(self) -> int: ...
    @property
    def band(self) -> int: ...
    @property
    def block_m(self) -> int: ...
    @property
    def block_n(self) -> int: ...
    @property
    def block_k(self) -> int: ...
    @property
    def streaming(self) -> bool: ...


class BlockedProduct:
    """A contraction cut into tasks, blocks of k, and bands of rows."""

    def __init__(
        self, ast: UOp, parts: Contraction, plan: Blocking, tile: Sequence[int], planner: Planner
    ) -> None:
        """Where they can be, the blocks of m, n and k are multiples of those of `tile`."""
        self.blocking, self.planner = plan, planner
        self.numbers = unused_numbers(ast)
        self.m = block(parts.m, plan.block_m, self.numbers, tile[0])
        self.n = block(parts.n, plan.block_n, self.numbers, tile[1])
        self.k = block(parts.k, plan.block_k, self.numbers, tile[2])
        self.band = block(self.m.inner, plan.band, self.numbers, tile[0])
        changes = self.m.changes | self.n.changes | self.k.changes
        self.ast, self.left, self.right = (
            replace_ranges(replace_ranges(node, changes), self.band.changes)
            for node in (ast, parts.left, parts.right)
        )
        (self.result,) = find(Op.RANGE_REDUCE, level(self.ast))
        task_axes = [*parts.batch, *self.n.outer, *self.m.outer]
        self.tile, self.tasks = start_phase(self.ast, task_axes, Plan())
        self.builder = self.tile.builder

    def needs_panel(self) -> UOp:
        """Whether the thread's scratch lacks this block of the right factor."""
        sharing = 1 if self.k.outer else product([axis.extent for axis in self.m.outer])
        return starts_group(self.tasks, sharing)

    def copy(
        self, tile: Tile, axes: Sequence[Index], stores: Sequence[UOp], may_overrun: bool = True
    ) -> None:
        ast = merge_ranges(kernel(axes, stores))
        order, plan = self.planner(ast)
        fits = all(step.lanes <= self.blocking.lanes for step in plan.steps.values())
        plan.overrun, plan.streaming = may_overrun and fits, self.blocking.streaming
        run_nest(tile.planned(plan), order, stores_of(ast))


class _Packed(BlockedProduct):
    def __init__(
        self, ast: UOp, parts: Contraction, packing: Packing, planner: Planner, phases: Phases
    ) -> None:
        multiples = packing.rows, packing.lanes * packing.vectors, packing.lanes
        super().__init__(ast, parts, packing, multiples, planner)
        self.packing = packing
        batch = [axis for axis in parts.batch if axis in self.right.ranges]
        self.panels = [*batch, *self.n.outer, *self.k.outer]
        self.has_fixed_width = all(isinstance(axis.extent, int) for axis in parts.n)
        dtype, lanes = self.result.dtype, packing.lanes
        self.width, self.line = lanes * packing.vectors, CACHE_LINE // real_dtype(dtype).itemsize
        # Where short lines lie side by side, the last one's tail needs room to overrun.
        slack = lanes if len(self.n.inner) > 1 else 0
        self.pitch = -(-(points(self.n.inner) + slack) // lanes) * lanes
        if self.pitch > self.width:
            # An odd number of cache lines spreads a column over the cache's sets.
            self.pitch = (-(-self.pitch // self.line) | 1) * self.line
        depth, strips = points(self.k.inner), -(-points(self.n.inner) // self.width)
        # Each tile's columns lie together in the panel, unless lines of n would straddle them.
        self.in_strips = len(self.n.inner) == 1 and self.pitch > self.width
        # How far it is in the panel to the next point of k, and to the next tile's columns.
        self.down, self.across = self.pitch, self.width
        if self.in_strips:
            self.down, self.across = self.width, depth * self.width + self.line
        length = strips * self.across if self.in_strips else depth * self.pitch
        self.length = -(-(length + lanes) // self.line) * self.line
        self.origin: Size = 0  # of the panel in its memory
        if packing.keeps_panels:
            self.panel = phases.workspace(dtype, points(self.panels) * self.length)
            self.origin = padded_index(self.panels) * self.length
            first, tasks = start_phase(self.ast, self.panels, Plan())
            self._pack(first)
            phases.add_filling(first.builder.phase(tasks), self.panel, is_kept=True)
        else:
            self.panel = self.builder.scratch(dtype, self.length)
        # One band's sums, or every band's if they must wait for the next block of k.
        held = self.band.outer if self.k.outer else ()
        band_size = -(-points(self.band.inner) // packing.rows) * packing.rows * self.pitch
        self.sums = self.builder.scratch(dtype, points(held) * band_size)
        self.first_sum = padded_index(held) * band_size

    def phase(self) -> UOp:
        self.tile.nest(self.k.outer, {}, (), lambda tile, _: self._depth_block(tile))
        return self.builder.phase(self.tasks)

    def _depth_block(self, tile: Tile) -> None:
        if not (self.packing.in_place or self.packing.keeps_panels):
            self.builder.when(self.needs_panel(), partial(self._pack, tile))
        tile.nest(self.band.outer, {}, (), lambda inner, _: self._band(inner))

    def _pack(self, tile: Tile) -> None:
        strips: Sequence[Index] = ()
        columns, right = self.n.inner, self.right
        if self.in_strips:
            strips, columns, changes = split(columns[0], self.width, self.numbers)
            right = replace_ranges(right, changes)
        row = self.origin + total(strips) * self.across + flat_index(self.k.inner) * self.down
        statement = store(self.panel, row + flat_index(columns), right)
        self.copy(tile, [*self.k.inner, *strips, *columns], [statement])

    def _band(self, tile: Tile) -> None:
        rows = tile.size(count_points(self.band.inner))
        self.builder.loop(0, rows, self.packing.rows, lambda row, _: self._rows(tile, row, rows))
        position = (
            self.first_sum + flat_index(self.band.inner) * self.pitch + flat_index(self.n.inner)
        )
        epilogue = stores_of(substitute(self.ast, {self.result: load(self.sums, position)}))
        remaining = tile.size(total(axis.extent - 1 - axis for axis in self.k.outer))
        axes = [*self.band.inner, *self.n.inner]
        self.builder.when(nonnegative(-remaining), lambda: self.copy(tile, axes, epilogue))

    def _rows(self, tile: Tile, first: Size, count: Size) -> None:
        """Multiply one register tile's rows by every column of the block."""
        lanes, vectors = self.packing.lanes, self.packing.vectors
        # A tile is evaluated in the order of its ranges' numbers: by rows, it fits the registers.
        rows = _TileRows(first, new_range(self.packing.rows, next(self.numbers)), count - 1)
        if self.packing.in_place:
            (axis,) = self.n.inner
            column = as_index(new_range(axis.extent, next(self.numbers)))
            right = replace_ranges(self.right, {axis: Replacement(column, (column,))})
            return self._multiply(tile, rows, _TileColumns(0, column, vectors, right))

        def multiply(strip: Size, skipped: Size, wide: int) -> None:
            column = as_index(new_range(wide * lanes, next(self.numbers)))
            top = self.origin + strip * self.across + skipped + column
            right = load(self.panel, top + flat_index(self.k.inner) * self.down)
            self._multiply(
                tile, rows, _TileColumns(strip * self.width + skipped, column, wide, right)
            )

        every = ceil_div(count_points(self.n.inner), lanes)
        whole, rest = tile.size(every // vectors), tile.size(every % vectors)
        self.builder.loop(0, whole, 1, lambda strip, _: multiply(strip, 0, vectors))
        if self.has_fixed_width:
            # A block is whole or the last, so there are at most two narrower tiles to make.
            for wide in sorted({low(every) % vectors, high(every) % vectors} - {0}):
                self.builder.when(inside(rest - wide, 1), partial(multiply, whole, 0, wide))
        else:
            self.builder.loop(0, rest, 1, lambda at, _: multiply(whole, at * lanes, 1))

    def at_row(self, node: UOp, row: Size) -> UOp:
        axes = self.band.inner
        indices = unravel(row, tuple([axis.extent for axis in axes]))
        return at_indices(node, dict(zip(axes, indices)))

    def _multiply(self, tile: Tile, rows: _TileRows, columns: _TileColumns) -> None:
        packing, row, column = self.packing, rows.first + rows.axis, columns.first + columns.axis
        # Rows past the end repeat the last one, and are left out of the epilogue.
        left = self.at_row(self.left, least(row, rows.last))
        ahead = _Prefetches(self, rows, columns)
        coming = [*ahead.left_rows(), *ahead.next_panel()]
        # The ranges of k may be merged only where they move as one in every address.
        merged = merge_ranges(fold(Op.ADD, sum(coming, left * columns.right), self.k.inner))
        pair, wanted = merged.src[0] if merged.op is Op.RANGE_REDUCE else merged, []
        for _ in coming:
            pair, last = pair.src
            wanted.append(last)
        node = fold(Op.ADD, pair, axes_of(merged) if merged.op is Op.RANGE_REDUCE else ())
        order = [*only_ranges([rows.axis]), columns.axis]
        plan = Plan({axis: Stepping(1, packing.rows) for axis in order}, in_order=True)
        plan.steps[columns.axis], plan.overrun = Stepping(packing.lanes, columns.vectors), True
        if node.op is Op.RANGE_REDUCE:
            steps = plan.fold_steps[node] = _unrolled(axes_of(node), packing.unroll_k)
            looped = [x for x in axes_of(node) if x not in steps or steps[x].unroll != x.extent]
            wanted += ahead.epilogue_columns(looped)
            distance = packing.prefetch * (1 if packing.in_place else self.down)
            plan.prefetches[node] = [(pair.src[1], distance, 1)] if distance else []
            plan.prefetches[node] += [(x, 0, 2) for x in dict.fromkeys(wanted)]
        if packing.fetches_epilogue:
            plan.prefetches[None] = [(x, 0, 2) for x in ahead.epilogue_rows()]
        position = self.first_sum + row * self.pitch + column
        if self.k.outer:
            node += load(self.sums, position, nonnegative(total(self.k.outer) - 1))
        run_nest(tile.planned(plan), order, [store(self.sums, position, node)])


class _Prefetches:
    """The loads that one register tile's loop over k prefetches.

    Arithmetic on their addresses competes with the products, so it has no division but by a power
    of two. The addresses may be past the end, so none is read from memory.
    """

    def __init__(self, packed: _Packed, rows: _TileRows, columns: _TileColumns) -> None:
        self.packed, self.packing, self.rows, self.columns = packed, packed.packing, rows, columns
        self.strip = columns.first // packed.width
        self.strips = -(-points(packed.n.inner) // packed.width) if packed.has_fixed_width else 1
        # Each tile that meets a panel takes a turn at fetching the next one.
        tiles = -(-points(packed.band.inner) // self.packing.rows)
        bands = [*(() if packed.k.outer else packed.m.outer), *packed.band.outer]
        tile = padded_index(bands) * tiles + rows.first // self.packing.rows
        self.turn, self.turns = tile * self.strips + self.strip, points(bands) * tiles * self.strips

    def left_rows(self) -> list[UOp]:
        """A share of a later tile's rows."""
        packed, count = self.packed, -(-self.packing.rows // self.strips)
        first = self.rows.first + self.packing.rows_ahead + self.strip * count
        loads = _plain_loads(packed.left)[:1] if self.packing.rows_ahead else []
        return [y for x in loads for y in self._along_k(partial(packed.at_row, x), first, count)]

    def next_panel(self) -> list[UOp]:
        """A share of the next panel if that is kept, or else of what it will be packed from."""
        packed, k, n = self.packed, self.packed.k.inner, self.packed.n.inner
        if self.packing.keeps_panels:
            share = -(-packed.length // (self.turns * points(k)))
            first = packed.origin + packed.length + self.turn * (packed.length // self.turns)
            first += flat_index(k) * share
            return [load(packed.panel, first + at) for at in range(0, share, packed.line)]
        loads = _plain_loads(packed.right)
        if not (self.packing.fetches_right and packed.panels and loads and k and len(n) == 1):
            return []
        memory, index = loads[0].src[0], address(loads[0])
        corner = at_indices(as_index(index), dict.fromkeys((*k, *n), 0))
        extents = tuple([high(axis.extent) for axis in packed.panels])
        following = unravel(padded_index(packed.panels) + 1, extents)
        shift = plain(at_indices(corner, dict(zip(packed.panels, following)))) - plain(corner)
        right, depth, width = load(memory, index + shift), points(k), points(n)
        if stride(index, n[0]) != 1:
            first, count = self.turn * width // self.turns, -(-width // self.turns)
            return self._along_k(lambda column: at_indices(right, {n[0]: column}), first, count)
        lines = power_of_two_above(-(-width // packed.line))
        row = self.turn * depth // self.turns + k[0] // max(_power_below(self.turns), 2 * lines)
        place = {k[0]: row, n[0]: k[0] // 2 % lines * packed.line}
        return [at_indices(right, place)] if len(k) == 1 else []

    def _along_k(self, line: Callable[[Size], UOp], first: Size, count: int) -> list[UOp]:
        """Some lines of a factor, each of which k runs along. Those end to end are one stream."""
        k, start = self.packed.k.inner, line(first)
        origin = plain(at_indices(start.src[1], dict.fromkeys(k, 0)))
        is_dense = address(start) == origin + flat_index(k)
        if is_dense and address(line(first + 1)) - address(start) == points(k):
            return [load(start.src[0], origin + flat_index(k) * count)]
        return [line(first + at) for at in range(min(count, MOST_STREAMS))]

    def epilogue_rows(self) -> Iterator[UOp]:
        """The tile's own part of the epilogue's memory, where that is contiguous along n."""
        packed, rows, columns = self.packed, self.rows, self.columns
        for node in self._epilogue(with_stores=not self.packing.streaming):
            if stride(address(node), packed.n.inner[0]) == 1:
                line = at_indices(node, {packed.n.inner[0]: columns.first + columns.axis})
                yield from (packed.at_row(line, rows.first + x) for x in range(self.packing.rows))

    def epilogue_columns(self, k: Sequence[Index]) -> Iterator[UOp]:
        """The same where it is contiguous along m, spread over the points of the ranges `k`.

        Each column is then a stream, and those are too many for the hardware.
        """
        packed, packing, top = self.packed, self.packing, self.rows.first
        turns = max(packed.line // packing.rows, 1)  # tiles whose rows share a cache line
        share = -(-self.columns.vectors * packing.lanes // turns)
        first = self.columns.first + top // packing.rows % turns * share
        each = -(-share // points(k))
        if (steps := _power_below(points(k) // share)) > 1:
            first += padded_index(k) // steps % power_of_two_above(share)
        else:
            first += padded_index(k) * each
        for node in self._epilogue(with_stores=True):
            if stride(address(node), packed.band.inner[-1]) == 1:
                line = packed.at_row(node, top)
                yield from (at_indices(line, {packed.n.inner[0]: first + x}) for x in range(each))

    def _epilogue(self, with_stores: bool) -> list[UOp]:
        """What the epilogue accesses at each result. A sum in several blocks dwarfs all that."""
        n, m = self.packed.n.inner, self.packed.band.inner
        if len(n) != 1 or self.packed.k.outer:
            return []
        stores = stores_of(self.packed.ast)
        written = [load(x.src[0], address(x)) for x in stores if with_stores]
        accesses = _plain_loads(*stores, *written)
        return [x for x in accesses if n[0] in x.ranges and not x.ranges.isdisjoint(m)]


def _plain_loads(*values: UOp) -> list[UOp]:
    """The loads under some values whose addresses read no memory, without their masks."""
    loads = [x for x in find(Op.LOAD, level(*values)) if not find(Op.LOAD, level(x.src[1]))]
    return [load(x.src[0], address(x)) for x in loads]


def _power_below(count: int) -> int:
    return power_of_two_above(count + 1) // 2
