"""The products of attention and of its gradient, without tensor cores.

A work-group holds a block of one side of the scores, while the other side's blocks pass by. A
*first* product makes a tile of scores, as a sum over features. A *second* one multiplies such a
tile by an operand of the passing side. Its left factor goes through local memory on the way.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from llgrad.ir.index import Index, ceil_div, high, new_coordinate, product, stride, unravel
from llgrad.ir.ops import Size
from llgrad.ir.uop import UOp, both
from llgrad.lower.gpu.copiers import Factor, ItemCopier, PanelSource, Reader, run_all
from llgrad.lower.gpu.flat import at_lanes, write_runs
from llgrad.lower.gpu.layouts import Panel, PanelShape
from llgrad.lower.gpu.multipliers import RegisterTiles, registers
from llgrad.lower.gpu.strips import Side, StripTile
from llgrad.lower.gpu.sweeps import ScoreSweep, SweepTask
from llgrad.lower.loops.access import is_aligned
from llgrad.lower.loops.builder import Builder
from llgrad.lower.loops.vectors import power_of_two_above, stack


class Product(NamedTuple):
    """A first product: `node` is the sum over `features` of held * passing."""

    node: UOp
    held: UOp
    passing: UOp
    features: Index


class SweepTiling(NamedTuple):
    """The plan of a sweep. The depth of `scores` is how far each product is unrolled."""

    scores: RegisterTiles
    depth: int  # of the first products' panels, at most
    step: int  # the depth of the second products' panels
    stays: bool = False  # the held operands stay in local memory, and aren't read for each block

    def sums(self, features: Size) -> RegisterTiles:
        """The multiplier of a second product, whose columns are these features."""
        across = self.scores.columns // self.scores.item_columns
        count = -(-high(features) // across)
        count = power_of_two_above(count) if count < 4 else -(-count // 4) * 4
        return replace(self.scores, columns=count * across, item_columns=count)

    def panel(self, lines: int, depth: int) -> PanelShape:
        return self.scores.panel_shape(lines, False)._replace(depth=depth)

    def whole(self, features: Size) -> PanelShape:
        """A panel for all of a held operand."""
        unit = self.scores.depth
        return self.panel(self.scores.rows, -(-high(features) // unit) * unit)

    def first_panels(self, features: Size) -> list[PanelShape]:
        """The panels of a first product that pass through local memory."""
        tiles, depth = self.scores, math.gcd(self.depth, self.whole(features).depth)
        return [self.panel(lines, depth) for lines in (tiles.rows, tiles.columns)[self.stays :]]

    def second_panels(self, features: Size) -> list[PanelShape]:
        weights = self.panel(self.scores.rows, self.scores.columns)
        return [weights, self.panel(self.sums(features).columns, self.step)]

    def areas(self, depths: Sequence[Size], widths: Sequence[Size]) -> list[int]:
        """Lengths of local memory for first products over `depths`, and second ones of `widths`.

        The first area is for the panels that pass, and any others are for those that stay.
        """
        passing = [*map(self.first_panels, depths), *map(self.second_panels, widths)]
        length = max(sum(shape.length for shape in shapes) for shapes in passing)
        return [length, *[self.whole(features).length for features in depths if self.stays]]


class _Copy(NamedTuple):
    factor: Factor
    panel: Panel
    window: PanelSource  # for the first step


class SweepGroup:
    """Emits a work-group's products. Any of them may overwrite the panels of the one before."""

    def __init__(
        self,
        sweep: ScoreSweep,
        plan: SweepTiling,
        products: Sequence[Product],
        widths: Sequence[Index],
        reader: Reader,
    ) -> None:
        self.sweep, self.plan, self.products, self.reader = sweep, plan, products, reader
        self.builder, self.item = Builder(), new_coordinate("item", plan.scores.items)
        lengths = plan.areas([x.features.extent for x in products], [x.extent for x in widths])
        self.area, *areas = (self.builder.scratch(plan.scores.dtype, x, True) for x in lengths)
        self.held = {
            x: Panel(plan.whole(x.features.extent), at, 0) for x, at in zip(products, areas)
        }
        self.blocks = ceil_div(sweep.held.extent, plan.scores.rows)

    def phase(self, body: Callable[[SweepTask], None]) -> UOp:
        """A phase with a work-group for each held block."""
        sweep = self.sweep
        shape = (self.blocks, *[axis.extent for axis in sweep.outer])
        block, *outer = unravel(new_coordinate("task", high(product(shape))), shape)
        if any(high(stride(margin, sweep.held) or 0) > 0 for margin in sweep.margins):
            block = self.blocks - 1 - block  # the longest first
        body(self.start(outer, block))
        return self.builder.phase(product(shape), self.plan.scores.items)

    def start(self, outer: Sequence[Size], block: Size) -> SweepTask:
        """Begin the task for a held block."""
        task = self.sweep.task(outer, block, self.plan.scores, 0)
        for (_, value, _, features), panel in self.held.items():
            past_k = features.extent != panel.shape.depth
            window = PanelSource(task.fixed, task.rows.start, 0, task.rows.overhangs, past_k)
            run_all(self._fetch([self._copy(value, task.rows.axes, (features,), panel, window)], 0))
        return task

    def tile(self, task: SweepTask, block: Size) -> StripTile:
        length = self.plan.scores.columns
        columns = Side.of((self.sweep.passing,), task.first + block * length, length)
        return StripTile(task.fixed, task.rows, columns)

    def first_product(self, product: Product, tile: StripTile) -> list[UOp]:
        """This work-item's registers of a first product."""
        features, held = product.features, self.held.get(product)
        panels, copies = self._panels(self.plan.first_panels(features.extent)), []
        past_k = features.extent != self.plan.whole(features.extent).depth
        operands = [(product.held, tile.rows), (product.passing, tile.columns)][-len(panels) :]
        for (value, side), panel in zip(operands, panels):
            window = PanelSource(tile.fixed, side.start, 0, side.overhangs, past_k)
            copies.append(self._copy(value, side.axes, (features,), panel, window))
        tiles, length = self.plan.scores, high(features.extent)
        return registers(self._multiply(tiles, held, copies, length, tiles.zeros(), []))

    def second_product(
        self,
        values: Sequence[UOp],
        operand: UOp,
        features: Index,
        tile: StripTile,
        sums: list[UOp],
        transposed: bool = False,
    ) -> list[UOp]:
        """Add the product of a tile's registers and an operand at (column, feature) to `sums`.

        A square tile can be `transposed` first. The operand is then at (row, feature).
        """
        tiles, side = self.plan.sums(features.extent), tile.rows if transposed else tile.columns
        weights, panel = self._panels(self.plan.second_panels(features.extent))
        past_lines = features.extent != tiles.columns
        window = PanelSource(tile.fixed, 0, side.start, past_lines, side.overhangs)
        copies = [self._copy(operand, (features,), side.axes, panel, window)]
        stage = partial(self._stage, values, weights, transposed)
        return self._multiply(tiles, weights, copies, weights.shape.depth, sums, [stage])

    def write(
        self, stores: Sequence[UOp], node: UOp, sums: Sequence[UOp], features: Index, at: StripTile
    ) -> None:
        """Run stores along a tile's rows, in which `node` stands for a second product's sums."""
        tiles = self.plan.sums(features.extent)
        tile = at._replace(columns=Side((features,), 0, features.extent != tiles.columns))
        (row, column), lanes = tiles.layout.corner(self.item), tiles.layout.registers[-1].radix
        lanes, totals = lanes if is_aligned(features.extent, lanes, {}) else 1, registers(sums)
        runs = []
        for first, (down, across) in list(enumerate(tiles.layout.offsets()))[::lanes]:
            places = tile.places(row + down, column + across, lanes)
            exists = both(tile.rows.has(row + down), tile.columns.has(column + across))
            runs.append((exists, at_lanes(stores, places, {node: totals[first : first + lanes]})))
        write_runs(self.builder, stores, runs)

    def _panels(self, shapes: Sequence[PanelShape]) -> list[Panel]:
        return [Panel(x, self.area, start) for x, start in zip(shapes, (0, shapes[0].length))]

    def _copy(
        self,
        value: UOp,
        lines: tuple[Index, ...],
        k: tuple[Index, ...],
        panel: Panel,
        window: PanelSource,
    ) -> _Copy:
        return _Copy(Factor(value, lines, k, self.reader(value, lines, k)), panel, window)

    def _fetch(self, copies: Sequence[_Copy], k: Size) -> list[Callable[[], None]]:
        """Start the loads of some panels, and give the actions that store them."""
        stores = []
        for factor, panel, window in copies:
            copier = ItemCopier(factor, panel.shape, self.plan.scores.items, None)
            moved = window._replace(k=window.k + k)
            stores += copier.fetch(self.builder, self.item, panel, moved).stores
        return stores

    def _multiply(
        self,
        tiles: RegisterTiles,
        whole: Panel | None,
        copies: Sequence[_Copy],
        length: int,
        sums: list[UOp],
        first: Sequence[Callable[[], None]],
    ) -> list[UOp]:
        """A product over `length`, whose left factor is `whole` or else the first of `copies`.

        The `first` actions run once the local memory is free.
        """
        builder, right = self.builder, copies[-1].panel
        depth = right.shape.depth
        steps = -(-length // depth)

        def advance(step: Size, sums: list[UOp]) -> list[UOp]:
            stores = self._fetch(copies, step * depth)
            builder.barrier()
            run_all([*first, *stores] if steps == 1 else stores)
            builder.barrier()
            left = _from(whole, step * depth) if whole else copies[0].panel

            def unrolled(k: Size, sums: list[UOp]) -> list[UOp]:
                return tiles.multiply(builder, self.item, _from(left, k), _from(right, k), sums)

            return builder.loop(0, depth, tiles.depth, unrolled, sums)

        if first and steps > 1:
            builder.barrier()
            run_all(first)
        return builder.loop(0, steps, 1, advance, sums)

    def _stage(self, values: Sequence[UOp], panel: Panel, transposed: bool) -> None:
        """Store a tile as a left factor, in vectors of neighbouring lines."""
        layout, order = self.plan.scores.layout, -1 if transposed else 1
        line, k = layout.corner(self.item)[::order]
        lanes = layout.registers[3 if transposed else 1].radix
        held = {offset[::order]: value for offset, value in zip(layout.offsets(), values)}
        for down, across in [offset for offset in held if offset[0] % lanes == 0]:
            vector = stack([held[down + at, across] for at in range(lanes)])
            self.builder.store(panel.memory, panel.at(line + down, k + across), vector, lanes)


def _from(panel: Panel, k: Size) -> Panel:
    return panel._replace(start=panel.at(0, k))
