"""Attention's gradient on a GPU as two sweeps, and their loops without tensor cores.

A *sweep* holds a block of one side of the scores while the other side's blocks pass by. One holds
keys, and adds up their gradients and the values'. The other holds queries. Both recompute the
scores and the weights' gradients, which makes seven products and not five. But each result then
belongs to one work-group, so it needs no atomics, and is the same on every run.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, islice
from typing import NamedTuple

from llgrad.ir.index import Index, ceil_div, high, new_coordinate, product, stride, unravel
from llgrad.ir.ops import Size
from llgrad.ir.uop import UOp, both
from llgrad.lower.attention_gradient import AttentionGradient
from llgrad.lower.gpu.copiers import Factor, ItemCopier, PanelSource, Reading, run_all
from llgrad.lower.gpu.flat import at_lanes, write_lanes
from llgrad.lower.gpu.layouts import Panel, PanelShape
from llgrad.lower.gpu.multipliers import RegisterTiles, registers
from llgrad.lower.gpu.strips import Side, StripTile, in_layout
from llgrad.lower.gpu.sweeps import ScoreSweep
from llgrad.lower.loops.access import is_aligned
from llgrad.lower.loops.builder import Builder
from llgrad.lower.loops.vectors import power_of_two_above, stack

Reader = Callable[[UOp, Sequence[Index], Sequence[Index]], Reading]  # of a value at (lines, k)


class Product(NamedTuple):
    """A first product of a sweep: `node` is the sum over `features` of held * passing."""

    node: UOp
    held: UOp
    passing: UOp
    features: Index


class Gradient(NamedTuple):
    """A second product: `total` is the sum, over the passing side, of `factor` * an operand.

    That is the passing operand of first product number `product`.
    """

    factor: UOp  # where the sweep's margins hide nothing
    product: int
    total: UOp
    store: UOp


class GradientSweep(NamedTuple):
    sweep: ScoreSweep
    products: tuple[Product, ...]  # the scores, and the weights' gradients
    gradients: tuple[Gradient, ...]

    def one_by_one(self) -> list["GradientSweep"]:
        """Split into sweeps with one gradient each, which need fewer registers."""
        return [self._replace(gradients=(gradient,)) for gradient in self.gradients]


def gradient_sweeps(parts: AttentionGradient) -> list[GradientSweep]:
    """The sweep that holds the queries, and the one that holds the keys."""
    by_rows = ScoreSweep.of(parts.batch, parts.row, parts.key, parts.margins())
    by_keys = by_rows._replace(held=parts.key, passing=parts.row)
    products = (
        Product(parts.products[0], parts.left, parts.right, parts.depth),
        Product(parts.products[1], parts.incoming, parts.value, parts.column),
    )
    swapped = tuple([x._replace(held=x.passing, passing=x.held) for x in products])
    slope, weight = by_rows.unmasked(parts.slope), by_rows.unmasked(parts.weight)
    query, key, value = map(Gradient, (slope, slope, weight), (0, 0, 1), parts.sums, parts.stores)
    return [
        GradientSweep(by_rows, products, (query,)),
        GradientSweep(by_keys, swapped, (key, value)),
    ]


def regrouped(values: Sequence[UOp], like: Sequence[Sequence[UOp]]) -> list[list[UOp]]:
    """Split a loop's carried values into lists with the lengths of those in `like`."""
    remaining = iter(values)
    return [list(islice(remaining, len(part))) for part in like]


def joined(lists: Sequence[Sequence[UOp]]) -> list[UOp]:
    return [value for values in lists for value in values]


class TiledSweep(NamedTuple):
    """The plan of a sweep in which each work-item adds up outer products.

    Nothing stays in local memory: every product brings its own panels, so any number of features
    fits. The weights and slopes pass through there, on their way into the second products.
    """

    work: GradientSweep
    scores: RegisterTiles
    step: int  # the depth of the second products' panels

    @property
    def sums(self) -> list[RegisterTiles]:
        tiles, found = self.scores, []
        across = tiles.columns // tiles.item_columns
        for gradient in self.work.gradients:
            count = -(-high(self.work.products[gradient.product].features.extent) // across)
            count = power_of_two_above(count) if count < 4 else -(-count // 4) * 4
            found.append(
                replace(tiles, columns=count * across, depth=self.step, item_columns=count)
            )
        return found

    @property
    def shapes(self) -> tuple[list[PanelShape], list[PanelShape]]:
        """The panels that are in local memory together: for the first products, and the second."""
        tiles = self.scores
        first = [tiles.panel_shape(lines, False) for lines in (tiles.rows, tiles.columns)]
        whole = first[0]._replace(depth=tiles.columns)
        second = [x for by in self.sums for x in (whole, by.panel_shape(by.columns, False))]
        return first * len(self.work.products), second

    @property
    def local_length(self) -> int:
        return max(sum(shape.length for shape in shapes) for shapes in self.shapes)

    def phase(self, reader: Reader) -> UOp:
        return _SweepGroup(self, reader).phase()


class _Copy(NamedTuple):
    factor: Factor
    panel: Panel
    window: PanelSource  # for the first step


class _SweepGroup:
    def __init__(self, plan: TiledSweep, reader: Reader) -> None:
        self.plan, self.work, self.reader = plan, plan.work, reader
        self.builder, self.item = Builder(), new_coordinate("item", plan.scores.items)
        area = self.builder.scratch(plan.scores.dtype, plan.local_length, shared=True)
        self.first_panels, self.second_panels = (
            [Panel(x, area, at) for x, at in zip(xs, accumulate([0, *[x.length for x in xs]]))]
            for xs in plan.shapes
        )
        sweep = self.work.sweep
        blocks = ceil_div(sweep.held.extent, plan.scores.rows)
        shape = (blocks, *[axis.extent for axis in sweep.outer])
        self.tasks = product(shape)
        block, *outer = unravel(new_coordinate("task", high(self.tasks)), shape)
        if any(high(stride(margin, sweep.held) or 0) > 0 for margin in sweep.margins):
            block = blocks - 1 - block  # the longest first
        self.task = sweep.task(outer, block, plan.scores, 0)

    def phase(self) -> UOp:
        zeros = [tiles.zeros() for tiles in self.plan.sums]
        sums = self.builder.loop(0, self.task.blocks, 1, self._block, joined(zeros))
        for arguments in zip(self.work.gradients, self.plan.sums, regrouped(sums, zeros)):
            self._write(*arguments)
        return self.builder.phase(self.tasks, self.plan.scores.items)

    def _block(self, block: Size, sums: list[UOp]) -> list[UOp]:
        work, task, tiles, item = self.work, self.task, self.plan.scores, self.item
        columns = Side.of((work.sweep.passing,), task.first + block * tiles.columns, tiles.columns)
        tile = StripTile(task.fixed, task.rows, columns)
        given = dict(zip([x.node for x in work.products], map(registers, self._products(tile))))
        factors = in_layout([x.factor for x in work.gradients], given, tiles, item, tile)
        self.builder.barrier()
        for values, panel in zip(factors, self.second_panels[::2]):
            self._stage(work.sweep.masked(values, 0, tiles, item, tile), panel)
        return self._add_gradients(columns, sums)

    def _products(self, tile: StripTile) -> list[list[UOp]]:
        tiles, products, panels = self.plan.scores, self.work.products, self.first_panels
        length = max([x.features.extent for x in products], key=high)
        if any(x.features.extent != length for x in products):
            length = high(length)
        copies = []
        for (_, held, passing, features), pair in zip(products, zip(panels[::2], panels[1::2])):
            past_k = features.extent != length or not is_aligned(length, tiles.depth, {})
            for value, side, panel in zip((held, passing), (tile.rows, tile.columns), pair):
                window = PanelSource(tile.fixed, side.start, 0, side.overhangs, past_k)
                copies.append(_Copy(self._factor(value, side.axes, (features,)), panel, window))
        zeros = [tiles.zeros()] * len(products)

        def step(k: Size, sums: list[UOp]) -> list[UOp]:
            self._copy(copies, k)
            multiply = partial(tiles.multiply, self.builder, self.item)
            return joined(list(map(multiply, panels[::2], panels[1::2], regrouped(sums, zeros))))

        return regrouped(self.builder.loop(0, length, tiles.depth, step, joined(zeros)), zeros)

    def _stage(self, values: Sequence[UOp], panel: Panel) -> None:
        """Store a tile as a left factor, in vectors of neighbouring rows."""
        layout = self.plan.scores.layout
        (row, column), lanes = layout.corner(self.item), layout.registers[1].radix
        held = dict(zip(layout.offsets(), values))
        for down, across in [offset for offset in held if offset[0] % lanes == 0]:
            vector = stack([held[down + at, across] for at in range(lanes)])
            self.builder.store(panel.memory, panel.at(row + down, column + across), vector, lanes)

    def _add_gradients(self, passing: Side, carried: list[UOp]) -> list[UOp]:
        plan, panels, copies = self.plan, self.second_panels, []
        for gradient, tiles, panel in zip(self.work.gradients, plan.sums, panels[1::2]):
            _, _, value, features = self.work.products[gradient.product]
            past_lines = features.extent != tiles.columns
            window = PanelSource(self.task.fixed, 0, passing.start, past_lines, passing.overhangs)
            copies.append(_Copy(self._factor(value, (features,), passing.axes), panel, window))

        def step(k: Size, sums: list[UOp]) -> list[UOp]:
            self._copy(copies, k)
            lefts = [panel._replace(start=panel.at(0, k)) for panel in panels[::2]]
            totals = regrouped(sums, [tiles.zeros() for tiles in plan.sums])
            operands = zip(plan.sums, lefts, panels[1::2], totals)
            return joined(
                [by.multiply(self.builder, self.item, a, b, x) for by, a, b, x in operands]
            )

        return self.builder.loop(0, plan.scores.columns, plan.step, step, carried)

    def _factor(self, value: UOp, lines: tuple[Index, ...], k: tuple[Index, ...]) -> Factor:
        return Factor(value, lines, k, self.reader(value, lines, k))

    def _copy(self, copies: Sequence[_Copy], k: Size) -> None:
        """Fill some panels, with all their loads in flight together."""
        transfers = [
            ItemCopier(factor, panel.shape, self.plan.scores.items, None).fetch(
                self.builder, self.item, panel, window._replace(k=window.k + k)
            )
            for factor, panel, window in copies
        ]
        self.builder.barrier()
        run_all([action for transfer in transfers for action in transfer.stores])
        self.builder.barrier()

    def _write(self, gradient: Gradient, tiles: RegisterTiles, sums: list[UOp]) -> None:
        features, layout = self.work.products[gradient.product].features, tiles.layout
        columns = Side((features,), 0, features.extent != tiles.columns)
        tile, stores = StripTile(self.task.fixed, self.task.rows, columns), [gradient.store]
        (row, column), lanes = layout.corner(self.item), layout.registers[-1].radix
        lanes, totals = lanes if is_aligned(features.extent, lanes, {}) else 1, registers(sums)
        for at, (down, across) in list(enumerate(layout.offsets()))[::lanes]:
            places = tile.places(row + down, column + across, lanes)
            values = at_lanes(stores, places, {gradient.total: totals[at : at + lanes]})
            exists = both(tile.rows.has(row + down), columns.has(column + across))
            self.builder.when(exists, partial(write_lanes, self.builder, stores, values))
