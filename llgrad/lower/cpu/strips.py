"""What attention and its gradient share on a processor with caches.

A task takes a strip of queries, one in each lane of a few vectors, past all the keys that they can
see. So a softmax needs no operation across lanes, and products with the keys and the values
broadcast single elements of those, which they read in place.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from llgrad.ir.dtype import DType
from llgrad.ir.graph import toposort
from llgrad.ir.index import Index, as_index, high, least, new_range
from llgrad.ir.ops import Op, Size
from llgrad.ir.uop import TRUE, UOp, const
from llgrad.lower.cpu.packed import Planner
from llgrad.lower.indexing import only_ranges
from llgrad.lower.kernel import axes_of, find, fold, kernel, load, store, stores_of
from llgrad.lower.loops.nest import run_nest
from llgrad.lower.loops.tile import Plan, Stepping, Tile
from llgrad.lower.ranges import at_indices


class StripPlan(NamedTuple):
    """The plan of attention. A register tile is `rows` keys or features by `vectors` of queries."""

    lanes: int
    vectors: int
    rows: int
    block: int  # keys whose scores are held at once
    unroll: int  # of the products' loops
    tiles: int = 1  # side by side in a strip

    @property
    def pitch(self) -> int:
        """The number of queries in a strip."""
        return self.lanes * self.vectors * self.tiles


class Strip:
    """One task's queries, from `first` on, and the operations on its tables.

    A *table* is scratch memory with a row of `pitch` lanes for each key or feature.
    """

    def __init__(
        self,
        tile: Tile,
        strips: StripPlan,
        planner: Planner,
        numbers: Iterator[int],
        dtype: DType,
        row: Index,
        first: Size,
    ) -> None:
        self.tile, self.builder, self.strips, self.planner = tile, tile.builder, strips, planner
        self.dtype, self.pitch, self.row, self.first = dtype, strips.pitch, row, first
        self.count = least(self.pitch, row.extent - first)
        self.real = new_range(self.count, next(numbers))  # the lanes that hold a query
        self._numbers = {name: next(numbers) for name in ("depth", "column", "key")}
        # Numbered last, so that a tile holds its few vectors in registers while its rows go by.
        self.lane = as_index(new_range(self.pitch, next(numbers)))
        self.across = next(numbers)

    def range(self, name: str, extent: Size) -> Size:
        return new_range(extent, self._numbers[name])

    def table(self, rows: Size) -> UOp:
        return self.builder.scratch(self.dtype, high(rows) * self.pitch)

    def at(self, table: UOp, row: Size = 0) -> UOp:
        return load(table, row * self.pitch + self.lane)

    def put(self, table: UOp, row: Size, value: UOp) -> UOp:
        return store(table, row * self.pitch + self.lane, value)

    def zero(self, table: UOp, rows: Size) -> None:
        self.run([rows], [self.put(table, rows, const(0, self.dtype))])

    def transposed(self, node: UOp, axis: Index, feature: Size) -> UOp:
        """A table of a value at (row, `axis`), with zeros in the lanes that hold no query."""
        table = self.table(axis.extent)
        if self.count != self.pitch:
            self.zero(table, feature)
        value = at_indices(node, {axis: feature, self.row: self.first + self.real})
        self.copy([feature, self.real], [store(table, feature * self.pitch + self.real, value)])
        return table

    def operand(self, node: UOp, key: Size, feature: Size, features: Size) -> UOp:
        """A block's keys or values: in place, or in scratch if they must be computed."""
        if node.op is Op.LOAD and node.src[2] is TRUE:
            return node
        memory = self.builder.scratch(self.dtype, self.strips.block * high(features))
        position = key * high(features) + feature
        self.copy([key, feature], [store(memory, position, node)])
        return load(memory, position)

    def product(self, factor: UOp, table: UOp, along: Size) -> UOp:
        """The sum of a table's rows, each times a factor."""
        return fold(Op.ADD, factor * self.at(table, along), only_ranges([along]))

    def multiply(self, row: Size, statement: UOp, across: Index | None = None) -> None:
        """Store sums of products, a register tile at a time. Vectors lie `across`, or on lanes."""
        plan = Plan(dict.fromkeys(only_ranges([row]), Stepping(1, self.strips.rows)))
        for node in find(Op.RANGE_REDUCE, toposort(statement)):
            plan.fold_steps[node] = {axes_of(node)[0]: Stepping(1, self.strips.unroll)}
        across = across or self.lane
        plan.steps[across] = Stepping(self.strips.lanes, self.strips.vectors)
        run_nest(self.tile.planned(plan), [across, *only_ranges([row])], [statement])

    def run(self, rows: Sequence[Size], stores: Sequence[UOp]) -> None:
        """Run stores for all lanes, at each point of `rows`."""
        plan = Plan({self.lane: Stepping(self.strips.lanes, self.strips.vectors)})
        run_nest(self.tile.planned(plan), [self.lane, *only_ranges(rows)], stores)

    def copy(self, axes: Sequence[Size], stores: Sequence[UOp]) -> None:
        """Run stores with whatever plan suits their memory."""
        ast = kernel(only_ranges(axes), stores)
        order, plan = self.planner(ast)
        run_nest(self.tile.planned(plan), order, stores_of(ast))
