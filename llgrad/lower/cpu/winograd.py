"""The loops of a 3x3 convolution by Winograd's F(2x2, 3x3), on a processor with caches.

Each 2x2 tile of results depends on 4x4 pixels. Sums and differences turn those, and each filter,
into 16 numbers whose products give the tile: 16 products for each channel, in place of 36. Over
many tiles and filters, that is 16 matrix products, one for each plane of those numbers.

A task takes a block of tiles and a strip of filters. A first phase may transform either factor for
all tasks. Otherwise each thread transforms what it needs. Vectors lie along channels.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from llgrad.ir.dtype import FLOAT32
from llgrad.ir.graph import substitute
from llgrad.ir.index import Index, as_index, least, new_range, nonnegative, ravel, stride, total
from llgrad.ir.ops import WINOGRAD, Op, Size
from llgrad.ir.uop import UOp, const
from llgrad.lower.contraction import Contraction
from llgrad.lower.cpu.packed import Planner
from llgrad.lower.indexing import only_ranges
from llgrad.lower.kernel import address, find, fold, kernel, level, load, points, store, stores_of
from llgrad.lower.loops.access import CACHE_LINE
from llgrad.lower.loops.nest import run_nest, start_phase, starts_group
from llgrad.lower.loops.tile import Plan, Stepping, Tile
from llgrad.lower.partials import Phases
from llgrad.lower.ranges import (
    Replacement,
    at_indices,
    merge_ranges,
    replace_ranges,
    split,
    unused_numbers,
)

PLANES = 16
LINE = CACHE_LINE // FLOAT32.itemsize  # channels that are transformed at a time


class Convolution(NamedTuple):
    """The sum of `image[.., channel, y + i, x + j] * filters[output, channel, i, j]`."""

    parts: Contraction  # the image is on the left
    images: tuple[Index, ...]
    pixels: tuple[Index, ...]  # y and x
    output: Index
    channel: Index
    taps: tuple[Index, ...]  # i and j

    @property
    def has_channels_last(self) -> bool:
        loads = find(Op.LOAD, level(self.parts.left))
        return all(stride(address(node), self.channel) in (0, 1) for node in loads)


class WinogradPlan(NamedTuple):
    """The plan of a convolution."""

    lanes: int
    rows: int  # of the register tile
    vectors: int  # across it
    block: tuple[int, int, int]  # images, and tiles down and across
    depth: int  # channels in a block
    shares_filters: bool  # a first phase transforms the filters, for all tasks
    keeps_filters: bool  # and later calls may skip that phase
    shares_images: bool  # a first phase transforms the images


def find_convolution(parts: Contraction) -> Convolution | None:
    """A contraction as a convolution, if it may use the method and still has that form."""
    if parts.fold.src[0].arg != WINOGRAD or len(parts.n) != 1 or len(parts.k) != 3:
        return None
    channel, *taps = parts.k
    pixels = [axis for tap in taps for axis in parts.m if _slides(parts.left, axis, tap)]
    if len(pixels) != 2 or len(set(pixels)) != 2 or any(tap.extent != 3 for tap in taps):
        return None
    if not all(isinstance(axis.extent, int) for axis in (*pixels, *parts.n, channel)):
        return None
    images = tuple([axis for axis in parts.m if axis not in pixels])
    return Convolution(parts, images, tuple(pixels), parts.n[0], channel, tuple(taps))


def _slides(image: UOp, axis: Index, tap: Index) -> bool:
    """Whether a value depends on two ranges only through their sum."""
    return tap in image.ranges and at_indices(image, {axis: axis + tap, tap: 0}) is image


# The transforms along one axis. The factors of 1/2 are all in the last, so small integers stay
# exact.


def _of_pixels(a: UOp, b: UOp, c: UOp, d: UOp) -> list[UOp]:
    return [a - c, b + c, c - b, b - d]


def _of_taps(a: UOp, b: UOp, c: UOp) -> list[UOp]:
    return [a, a + c + b, a + c - b, c]


def _of_products(a: UOp, b: UOp, c: UOp, d: UOp) -> list[UOp]:
    return [(b + c) * 0.5 + a, (b - c) * 0.5 - d]


def _both_ways(
    transform: Callable[..., list[UOp]], side: int, element: Callable[[int, int], UOp]
) -> list[UOp]:
    """A square's transform along both axes, row by row."""
    columns = [transform(*[element(i, j) for i in range(side)]) for j in range(side)]
    return [value for row in zip(*columns) for value in transform(*row)]


class _Cut(NamedTuple):
    """A range in blocks of one size. Scratch has room for a whole one, also for the last."""

    outer: tuple[Index, ...]
    inner: tuple[Index, ...]
    size: int

    @property
    def start(self) -> Size:
        return total(self.outer) * self.size

    @property
    def within(self) -> Size:
        return total(self.inner)

    @property
    def extent(self) -> Size:
        return self.inner[0].extent if self.inner else 1


class _Area(NamedTuple):
    """The planes of a transformed block of channels."""

    memory: UOp
    start: Size

    def load(self, index: Size) -> UOp:
        return load(self.memory, self.start + index)

    def stores(self, first: Size, plane: int, values: Sequence[UOp]) -> list[UOp]:
        start = self.start + first
        return [store(self.memory, start + at * plane, x) for at, x in enumerate(values)]


def add_winograd(
    ast: UOp, convolution: Convolution, tiling: WinogradPlan, planner: Planner, phases: Phases
) -> None:
    _Winograd(ast, convolution, tiling, planner).add_to(phases)


class _Winograd:
    def __init__(
        self, ast: UOp, given: Convolution, tiling: WinogradPlan, planner: Planner
    ) -> None:
        self.given, self.tiling, self.planner = given, tiling, planner
        self.numbers, self.changes = unused_numbers(ast), dict[Index, Replacement]()
        images, down, across = tiling.block
        self.width, self.tiles = tiling.lanes * tiling.vectors, math.prod(tiling.block)
        self.image = self._cut(given.images[-1], images) if given.images else _Cut((), (), 1)
        self.y, self.x = map(self._cut, given.pixels, (2 * down, 2 * across))
        self.strip = self._cut(given.output, self.width)
        self.depth = self._cut(given.channel, tiling.depth)
        self.ast = replace_ranges(ast, self.changes)
        self.block = (self.image, self.y, self.x)
        self.blocks = [*given.images[:-1], *[axis for cut in self.block for axis in cut.outer]]
        # An odd number of cache lines spreads a tile's planes over the cache's sets.
        self.image_plane, self.filter_plane, self.product_plane = (
            (-(-size // LINE) | 1) * LINE
            for size in (
                self.tiles * tiling.depth,
                tiling.depth * self.width,
                self.tiles * self.width,
            )
        )

    def _cut(self, axis: Index, size: int) -> _Cut:
        outer, inner, changes = split(axis, size, self.numbers)
        self.changes |= changes
        return _Cut(outer, inner, size)

    def _ranges(self, *extents: Size) -> list[Size]:
        return [new_range(extent, next(self.numbers)) for extent in extents]

    def add_to(self, phases: Phases) -> None:
        tiling, tasks = self.tiling, [*self.given.parts.batch, *self.blocks, *self.strip.outer]
        tile, count = start_phase(self.ast, tasks, Plan())
        size = PLANES * self.filter_plane
        if tiling.shares_filters:
            filters = self._shared(phases, self.strip.outer, size, self._transform_filters)
        else:
            filters = _Area(tile.builder.scratch(FLOAT32, size), 0)
        size = PLANES * self.image_plane
        if tiling.shares_images:
            images = self._shared(phases, self.blocks, size, self._transform_images)
        else:
            memory = tile.builder.scratch(FLOAT32, points(self.depth.outer) * size)
            images = _Area(memory, total(self.depth.outer) * size)
            tile.builder.when(
                starts_group(count, points(self.strip.outer)),
                lambda: _each(tile, self.depth.outer, lambda x: self._transform_images(x, images)),
            )
        self._strip(tile, images, filters)
        phases.phases.append(tile.builder.phase(count))

    def _shared(
        self, phases: Phases, axes: Sequence[Index], size: int, fill: Callable[[Tile, _Area], None]
    ) -> _Area:
        """Add a first phase, which fills an area for each point of `axes` and block of depth."""
        shared = [*self.given.parts.batch, *axes, *self.depth.outer]
        extents = tuple([axis.extent for axis in shared])
        memory = phases.workspace(FLOAT32, math.prod(extents, start=size))
        tile, tasks = start_phase(self.ast, shared, Plan())
        fill(tile, area := _Area(memory, ravel(shared, extents) * size))
        phases.add_filling(tile.builder.phase(tasks), memory, self.tiling.keeps_filters)
        return area

    def _strip(self, tile: Tile, images: _Area, filters: _Area) -> None:
        products = tile.builder.scratch(FLOAT32, PLANES * self.product_plane)
        (plane,) = only_ranges(self._ranges(PLANES))

        def add_channels(inner: Tile) -> None:
            if not self.tiling.shares_filters:
                self._transform_filters(inner, filters)
            _each(inner, [plane], lambda x: self._multiply(x, plane, images, filters, products))

        _each(tile, self.depth.outer, add_channels)
        self._finish(tile, products)

    def _transform_images(self, tile: Tile, area: _Area) -> None:
        """Transform a block's pixels into planes."""
        if not self.given.has_channels_last:
            return self._transpose_images(tile, area)
        given, (channel,) = self.given, self.depth.inner
        place = image, row, column = self._ranges(*self.tiling.block)
        # A tile that is past the end reads the last pixels again, and its results are unused.
        at: dict[Index, Size] = dict.fromkeys(given.taps, 0)
        at[given.channel] = self.depth.start + channel
        at |= {axis: least(self.image.start + image, axis.extent - 1) for axis in given.images[-1:]}

        def pixel(i: int, j: int) -> UOp:
            wanted = self.y.start + 2 * row + i, self.x.start + 2 * column + j
            within = {axis: least(x, axis.extent + 1) for axis, x in zip(given.pixels, wanted)}
            return at_indices(given.parts.left, at | within)

        first = ravel(place, self.tiling.block) * self.depth.size + channel
        values = _both_ways(_of_pixels, 4, pixel)
        self._map(tile, [*place, channel], area.stores(first, self.image_plane, values))

    def _transpose_images(self, tile: Tile, area: _Area) -> None:
        """The same, through a copy in scratch that has its channels last."""
        given, (images, down, across) = self.given, self.tiling.block
        lines, (channel,), changes = split(self.depth.inner[0], LINE, self.numbers)
        # Where a row ends within a tile, the next one's start only adds to results that are unused.
        pitch = min(2 * across, points(given.pixels[1:])) + 2
        shape = (images, 2 * down + 2, pitch, LINE)
        patch = self._cleared(tile, math.prod(shape) + LINE, self.block)
        y, x = self._ranges(self.y.extent + 2, self.x.extent + 2)
        at = dict(zip((*given.pixels, *given.taps), (self.y.start + y, self.x.start + x, 0, 0)))
        at = {axis: change.value for axis, change in self.changes.items()} | at
        pixel = replace_ranges(at_indices(given.parts.left, at), changes)
        copy = store(patch, ravel((self.image.within, y, x, channel), shape), pixel)

        place = image, row, column = self._ranges(*self.tiling.block)
        corner = ravel((image, 2 * row, 2 * column, channel), shape)
        values = _both_ways(
            _of_pixels, 4, lambda i, j: load(patch, corner + (i * pitch + j) * LINE)
        )
        first = ravel(place, self.tiling.block) * self.depth.size + total(lines) * LINE + channel

        def transform(inner: Tile) -> None:
            self._copy(inner, only_ranges([*self.image.inner, y, x, channel]), [copy])
            self._map(inner, [*place, channel], area.stores(first, self.image_plane, values))

        _each(tile, lines, transform)

    def _transform_filters(self, tile: Tile, area: _Area) -> None:
        """Copy a strip's filters to scratch, outputs last, and transform them into planes."""
        taps, width = self.given.taps, self.width
        lines, (channel,), changes = split(self.depth.inner[0], 2 * LINE, self.numbers)
        shape = (2 * LINE, 3, 3, width)
        transposed = self._cleared(tile, math.prod(shape), [self.strip])
        weight = replace_ranges(replace_ranges(self.given.parts.right, self.changes), changes)
        copy = store(transposed, ravel((channel, *taps, self.strip.within), shape), weight)
        (column,) = self._ranges(width)
        values = _both_ways(
            _of_taps, 3, lambda i, j: load(transposed, ravel((channel, i, j, column), shape))
        )
        first = (total(lines) * 2 * LINE + channel) * width + column

        def transform(inner: Tile) -> None:
            self._copy(inner, [channel, *taps, *self.strip.inner], [copy])
            self._map(inner, [channel, column], area.stores(first, self.filter_plane, values))

        _each(tile, lines, transform)

    def _multiply(
        self, tile: Tile, plane: Index, images: _Area, filters: _Area, products: UOp
    ) -> None:
        """One plane's product, over a block of channels."""
        tiling, (channel,), depth = self.tiling, self.depth.inner, self.depth.size

        def multiply(first: Size, count: int) -> None:
            row, column = self._ranges(count, self.width)
            top = plane * self.image_plane + first * depth
            left = images.load(top + row * depth + channel)
            right = filters.load(plane * self.filter_plane + channel * self.width + column)
            node = fold(Op.ADD, left * right, [channel])
            plan = Plan({axis: Stepping(1, count) for axis in only_ranges([row])}, in_order=True)
            plan.steps[as_index(column)] = Stepping(tiling.lanes, tiling.vectors)
            plan.fold_steps[node] = {channel: Stepping(1, 2 if channel.extent % 2 == 0 else 1)}
            plan.prefetches[node] = [(images.load(top + channel * count), count * depth, 1)]
            if tiling.shares_filters:
                # Each register tile fetches its share of the next plane, so memory never idles.
                share = -(-self.width // -(-self.tiles // tiling.rows))
                step = (first // tiling.rows * depth + channel) * share
                coming = filters.load((plane + 1) * self.filter_plane + step)
                plan.prefetches[node] += [(coming, at, 2) for at in range(0, share, LINE)]
            else:
                plan.prefetches[node] += [(x, 0, 2) for x in self._next_weights(plane)]
            place = plane * self.product_plane + (first + row) * self.width + column
            if self.depth.outer:
                node += load(products, place, nonnegative(total(self.depth.outer) - 1))
            run_nest(tile.planned(plan), only_ranges([row, column]), [store(products, place, node)])

        rest = self.tiles % tiling.rows
        whole = self.tiles - rest
        tile.builder.loop(0, whole, tiling.rows, lambda first, _: multiply(first, tiling.rows))
        if rest:
            multiply(whole, rest)

    def _next_weights(self, plane: Index) -> list[UOp]:
        """The loads that prefetch a plane's share of the weights that are transformed next."""
        given, count = self.given, points(self.depth.outer)
        following, share = total(self.depth.outer) + 1, -(-self.width // PLANES)
        at: dict[Index, Size] = dict.fromkeys(given.taps, 0)
        at[given.channel] = following % count * self.depth.size + self.depth.within
        first = self.strip.start + following // count * self.width + plane * share
        # These addresses may be past the end, so computing one must not read memory.
        loads = [x for x in find(Op.LOAD, level(given.parts.right)) if given.taps[0] in x.ranges]
        loads = [load(x.src[0], address(x)) for x in loads if not find(Op.LOAD, level(x.src[1]))]
        return [
            at_indices(x, at | {given.output: first + n}) for x in loads[:1] for n in range(share)
        ]

    def _finish(self, tile: Tile, products: UOp) -> None:
        """Transform the planes of products into a block's results, and run the epilogue."""
        shape = (*[cut.size for cut in self.block], self.width)
        results = tile.builder.scratch(FLOAT32, math.prod(shape))
        *place, column = self._ranges(*self.tiling.block, self.width)
        first = ravel(place, self.tiling.block) * self.width + column
        values = _both_ways(
            _of_products, 4, lambda i, j: load(products, first + (4 * i + j) * self.product_plane)
        )
        corners = [(place[0], 2 * place[1] + i, 2 * place[2] + j) for i in (0, 1) for j in (0, 1)]
        stores = [store(results, ravel((*at, column), shape), x) for at, x in zip(corners, values)]
        self._map(tile, [*place, column], stores)

        cuts = (*self.block, self.strip)
        axes = [axis for cut in cuts for axis in cut.inner]
        index = ravel([cut.within for cut in cuts], shape)
        (direct,) = find(Op.RANGE_REDUCE, level(self.ast))
        result = load(results, index)
        # A difference of infinities is NaN, so a result that isn't finite is computed directly.
        repair = [store(results, index, _is_finite(result).where(result, direct))]
        order = axes if self.given.has_channels_last else [*axes[-1:], *axes[:-1]]
        needs_repair = ~_is_finite(self._sum(tile, results))
        tile.builder.when(needs_repair, lambda: self._map(tile, order, repair), is_rare=True)
        self._copy(tile, axes, stores_of(substitute(self.ast, {direct: result})))

    def _sum(self, tile: Tile, memory: UOp) -> UOp:
        (axis,) = only_ranges(self._ranges(memory.arg.length))
        node = fold(Op.ADD, load(memory, axis), [axis])
        tile = tile.planned(Plan(fold_steps={node: {axis: Stepping(self.tiling.lanes, 4)}}))
        tile.evaluate(node)
        return tile.value(node, {})

    def _cleared(self, tile: Tile, length: int, cuts: Sequence[_Cut]) -> UOp:
        """Scratch, which holds zeros if a block may leave some of it unfilled."""
        memory = tile.builder.scratch(FLOAT32, length)
        if any(cut.extent != cut.size for cut in cuts):
            (axis,) = self._ranges(length)
            self._map(tile, [axis], [store(memory, axis, const(0, FLOAT32))])
        return memory

    def _map(self, tile: Tile, axes: Sequence[Size], stores: Sequence[UOp]) -> None:
        """Run stores with a vector along the last range."""
        order = only_ranges(axes)
        run_nest(tile.planned(Plan({order[-1]: Stepping(self.tiling.lanes)})), order, stores)

    def _copy(self, tile: Tile, axes: Sequence[Index], stores: Sequence[UOp]) -> None:
        ast = merge_ranges(kernel(axes, stores))
        order, plan = self.planner(ast)
        run_nest(tile.planned(plan), order, stores_of(ast))


def _each(tile: Tile, axes: Sequence[Index], body: Callable[[Tile], None]) -> None:
    tile.nest(axes, {}, (), lambda inner, _: body(inner))


def _is_finite(x: UOp) -> UOp:
    return abs(x) < math.inf
