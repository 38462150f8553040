"""Attention's gradient on a GPU as sweeps, and their loops without tensor cores.

A *sweep* holds a block of one side of the scores while the other side's blocks pass by. One holds
keys, and adds up their gradients and the values'. The other holds queries. Both recompute the
scores and the weights' gradients, which makes seven products and not five. But each result then
belongs to one work-group, so it needs no atomics, and is the same on every run.

Where a few work-groups for each head fill the GPU, the sweep that holds keys can do all five.
"""

from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

from llgrad.ir.graph import substitute
from llgrad.ir.index import as_index, high, least, new_coordinate, new_range, product, unravel
from llgrad.ir.ops import Op, Size
from llgrad.ir.uop import UOp
from llgrad.lower.attention import placeholder
from llgrad.lower.attention_gradient import AttentionGradient
from llgrad.lower.gpu.copiers import Reader
from llgrad.lower.gpu.strips import Side, StripTile, in_layout
from llgrad.lower.gpu.sweeps import ScoreSweep, SweepTask, from_both_ends
from llgrad.lower.gpu.tiled_sweep import Product, SweepGroup, SweepTiling
from llgrad.lower.kernel import fold, kernel, load, padded_index, points, store
from llgrad.lower.partials import Phases
from llgrad.lower.ranges import Replacement, replace_ranges, unused_numbers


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


def tiled_gradient(work: GradientSweep, plan: SweepTiling, reader: Reader) -> UOp:
    """The phase of one sweep, with a work-group for each held block."""
    gradient = _GradientGroup(work, plan, reader)
    return gradient.group.phase(gradient.run)


def add_single_sweep(
    parts: AttentionGradient, plan: SweepTiling, reader: Reader, shares: int, phases: Phases
) -> UOp:
    """Add a phase with all five products, and give the kernel that is left to run.

    Each work-group takes one of the `shares` of a head's keys, and adds up its own part of the
    queries' gradient in global memory. The kernel that is left sums those parts.
    """
    by_rows, by_keys = gradient_sweeps(parts)
    share = as_index(new_range(shares, next(unused_numbers(parts.column))))
    axes = [*parts.batch, parts.row, parts.depth]
    memory = phases.workspace(plan.scores.dtype, shares * points(axes))
    index = share * points(axes) + padded_index(axes)
    total = placeholder(parts.slope, parts.row, parts.depth, slot=-3)
    addition = store(memory, index, load(memory, index) + total)
    passing = by_rows.gradients[0]._replace(total=total, store=addition)
    gradient = _GradientGroup(by_keys, plan, reader, passing)
    group, builder = gradient.group, gradient.group.builder

    shape = (*[axis.extent for axis in parts.batch], shares)
    *outer, own = unravel(new_coordinate("task", high(product(shape))), shape)
    fixed, length = dict(zip([*parts.batch, share], [*outer, own])), plan.scores.rows
    each = -(-high(group.blocks) // shares)

    def clear(first: Size, _: list[UOp]) -> None:
        rows, zeros = Side.of((parts.row,), first, length), plan.sums(parts.depth.extent).zeros()
        tile = StripTile(fixed, rows, rows)
        group.write([store(memory, index, total)], total, zeros, parts.depth, tile)

    def visit(number: Size, _: list[UOp]) -> None:
        task = group.start(outer, from_both_ends(own * each + number, group.blocks))
        gradient.run(task._replace(fixed=fixed))

    builder.loop(0, parts.row.extent, length, clear)
    builder.loop(0, least(each, group.blocks - own * each), 1, visit)
    phases.phases.append(builder.phase(product(shape), plan.scores.items))
    summed = fold(Op.ADD, load(memory, index), [share] * (shares > 1))
    ast = kernel(axes, [substitute(parts.stores[0], {parts.sums[0]: summed})])
    return replace_ranges(ast, {x: Replacement(0, ()) for x in axes if x.extent == 1})


class _GradientGroup:
    def __init__(
        self,
        work: GradientSweep,
        plan: SweepTiling,
        reader: Reader,
        passing: Gradient | None = None,
    ) -> None:
        """`passing` is a gradient of the passing side, which is stored for each block."""
        self.work, self.plan, self.passing = work, plan, passing
        self.widths = [work.products[x.product].features for x in work.gradients]
        self.group = SweepGroup(work.sweep, plan, work.products, self.widths, reader)
        self.zeros = [plan.sums(features.extent).zeros() for features in self.widths]

    def run(self, task: SweepTask) -> None:
        group, body = self.group, partial(self._block, task)
        sums = regrouped(
            group.builder.loop(0, task.blocks, 1, body, joined(self.zeros)), self.zeros
        )
        for gradient, total, features in zip(self.work.gradients, sums, self.widths):
            group.write([gradient.store], gradient.total, total, features, group.tile(task, 0))

    def _block(self, task: SweepTask, block: Size, carried: list[UOp]) -> list[UOp]:
        work, group, tiles = self.work, self.group, self.plan.scores
        tile, sums = group.tile(task, block), regrouped(carried, self.zeros)
        given = {x.node: group.first_product(x, tile) for x in work.products}
        factors = in_layout([x.factor for x in work.gradients], given, tiles, group.item, tile)
        factors = [work.sweep.masked(values, 0, tiles, group.item, tile) for values in factors]
        for at, gradient in reversed(list(enumerate(work.gradients))):
            _, _, operand, features = work.products[gradient.product]
            sums[at] = group.second_product(factors[at], operand, features, tile, sums[at])
        if self.passing:
            _, operand, _, features = work.products[0]
            slopes = factors[0]
            if tile.rows.overhangs:  # those rows hold anything
                row, _ = tiles.layout.corner(group.item)
                exist = [tile.rows.has(row + down) for down, _ in tiles.layout.offsets()]
                slopes = [exists.where(x, 0) for exists, x in zip(exist, slopes)]
            total = group.second_product(slopes, operand, features, tile, self.zeros[0], True)
            transposed = StripTile(tile.fixed, tile.columns, tile.rows)
            group.write([self.passing.store], self.passing.total, total, features, transposed)
        return joined(sums)
