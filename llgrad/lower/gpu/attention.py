"""The loops of attention in a work-group, without tensor cores.

A group keeps a block of queries in local memory, and iterates over the blocks of keys that they can
see. Its work-items form a grid. Each has a few of the queries, a share of the keys in the first
product, and a share of the columns in the second. The weights pass between the two products through
local memory.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from llgrad.ir.index import (
    Index,
    ceil_div,
    high,
    least,
    new_coordinate,
    nonnegative,
    product,
    unravel,
)
from llgrad.ir.ops import Op, Size
from llgrad.ir.uop import TRUE, UOp, both, const
from llgrad.lower.attention import Attention, finite_max, weight
from llgrad.lower.loops.access import Position
from llgrad.lower.loops.builder import Builder
from llgrad.lower.loops.tile import Plan, Tile
from llgrad.lower.loops.vectors import combine_all, first_lanes, lane, splat, stack
from llgrad.lower.machine import at_least

LANES = 4  # of every access to local memory


class Blocking(NamedTuple):
    """The plan of attention. A group is `down` work-items along the queries, by `across`."""

    down: int
    across: int
    vectors: int  # of queries, for each work-item
    keys: int  # of a block, for each work-item
    unroll: int  # steps of a product in one iteration: a multiple of LANES that divides a block

    @property
    def items(self) -> int:
        return self.down * self.across

    @property
    def block_rows(self) -> int:
        return self.down * self.vectors * LANES

    @property
    def block_keys(self) -> int:
        return self.across * self.keys

    def areas(self, depth: int, width: int) -> tuple[int, int, int, int]:
        """Elements of local memory: for queries, keys or values, weights, and row totals."""
        rows, keys = self.block_rows, self.block_keys
        operand = keys * _pitch(max(depth, width))
        return _vectors(depth) * LANES * rows, operand, keys * rows, self.across * rows


def _vectors(features: int) -> int:
    return -(-features // LANES)


def _pitch(features: int) -> int:
    """A row's length in local memory: an odd number of vectors, to avoid bank conflicts."""
    return (_vectors(features) | 1) * LANES


def tiled_attention(parts: Attention, plan: Blocking) -> UOp:
    return _AttentionGroup(parts, plan).phase()


class _AttentionGroup:
    def __init__(self, parts: Attention, plan: Blocking) -> None:
        self.parts, self.plan = parts, plan
        self.builder = Builder([statement.src[0] for statement in parts.stores + parts.row_stores])
        self.depth, self.width = high(parts.depth.extent), high(parts.column.extent)
        self.queries, self.operand, self.weights, self.shares = (
            self.builder.scratch(parts.result.dtype, length, shared=True)
            for length in plan.areas(self.depth, self.width)
        )
        self.zero = splat(const(0, parts.result.dtype), LANES)

        blocks = ceil_div(parts.row.extent, plan.block_rows)
        shape = (blocks, *[axis.extent for axis in parts.batch])
        self.tasks = product(shape)
        block, *batch = unravel(new_coordinate("task", high(self.tasks)), shape)
        self.tile = Tile(self.builder, Plan()).fix(dict(zip(parts.batch, batch)))
        self.first = (blocks - 1 - block) * plan.block_rows  # under a causal mask, longest first

        # Where this work-item's rows, keys and columns are in a block. Rows come in vectors.
        self.item = new_coordinate("item", plan.items)
        # Pairs of items read the same vectors in both products, as in `RegisterTiles`.
        pair, down, odd = unravel(self.item, (plan.across // 2, plan.down, 2))
        self.share = 2 * pair + odd
        self.rows = [(down + at * plan.down) * LANES for at in range(plan.vectors)]
        self.keys = [self.share + at * plan.across for at in range(plan.keys)]
        starts = range(0, _vectors(self.width), plan.across)
        self.columns = [(self.share + at) * LANES for at in starts]

    def phase(self) -> UOp:
        parts, plan = self.parts, self.plan
        self._stage_queries()
        last = least(self.first + plan.block_rows, parts.row.extent) - 1
        start, stop = map(self.tile.size, parts.visible_keys(self.first, last))
        maxima = [splat(self.zero.like(-math.inf), LANES)] * plan.vectors
        state = [*maxima, *[self.zero] * (plan.vectors * (1 + len(self.columns) * LANES))]
        state = self.builder.loop(start, stop, plan.block_keys, self._block, state)
        maxima, totals, sums = self._unpack(state)
        totals = [combine_all(Op.ADD, shares) for shares in self._exchange(totals)]
        self._write([parts.mean(x, totals[at % plan.vectors]) for at, x in enumerate(sums)])
        if parts.row_stores:
            self._write_statistics(maxima, totals)
        return self.builder.phase(self.tasks, plan.items)

    def _unpack(self, state: list[UOp]) -> list[list[UOp]]:
        """The maxima, this work-item's share of the totals, and its sums."""
        count = self.plan.vectors
        return [state[:count], state[count : 2 * count], state[2 * count :]]

    def _block(self, first: Size, state: list[UOp]) -> list[UOp]:
        parts, plan, builder, count = self.parts, self.plan, self.builder, self.plan.vectors
        maxima, totals, sums = self._unpack(state)
        self._stage(parts.right, parts.depth, first)
        builder.barrier()
        scores = self._scores(first)

        highest = list(maxima)
        for at, score in enumerate(scores):
            highest[at % count] = at_least(highest[at % count], score)  # a NaN shows in its weight
        highest = [functools.reduce(at_least, shares) for shares in self._exchange(highest)]
        self._stage(parts.value, parts.column, first)
        shifts = list(map(finite_max, highest))
        scales = list(map(weight, maxima, shifts))
        weights = [weight(score, shifts[at % count]) for at, score in enumerate(scores)]
        kept = weights
        if parts.dropout is not None:
            factors = self._evaluate(self._block_tile(first), parts.dropout)
            kept = [x * factor for x, factor in zip(weights, factors)]
        for (key, row), vector in zip(itertools.product(self.keys, self.rows), kept):
            builder.store(self.weights, key * plan.block_rows + row, vector, LANES)
        totals = [
            total.apply(Op.FMA, scale, combine_all(Op.ADD, weights[at::count]))
            for at, (total, scale) in enumerate(zip(totals, scales))
        ]
        for total in totals:
            builder.require(total)
        builder.barrier()

        sums = self._add_values([x * scales[at % count] for at, x in enumerate(sums)])
        builder.barrier()
        return [*highest, *totals, *sums]

    def _exchange(self, vectors: Sequence[UOp]) -> list[list[UOp]]:
        """For each vector of rows, the values of all the work-items that share those rows."""
        builder, pitch = self.builder, self.plan.block_rows
        for row, vector in zip(self.rows, vectors):
            builder.store(self.shares, self.share * pitch + row, vector, LANES)
        builder.barrier()
        shares = range(0, self.plan.across * pitch, pitch)
        return [[builder.load(self.shares, at + row, LANES) for at in shares] for row in self.rows]

    # The two products. A tile is a list of vectors of rows, for one key or column after another.

    def _accumulate(self, sums: list[UOp], memory: UOp, line: Size, by: Sequence[UOp]) -> list[UOp]:
        start = line * self.plan.block_rows
        vectors = [self.builder.load(memory, start + row, LANES) for row in self.rows]
        pairs = itertools.product(by, vectors)
        return [vector.apply(Op.FMA, x, total) for (x, vector), total in zip(pairs, sums)]

    def _scores(self, first: Size) -> list[UOp]:
        parts, builder, pitch = self.parts, self.builder, _pitch(self.depth)
        step = LANES * math.gcd(self.plan.unroll // LANES, _vectors(self.depth))

        def multiply(start: Size, sums: list[UOp]) -> list[UOp]:
            for depth in (start + at for at in range(0, step, LANES)):
                keys = [builder.load(self.operand, key * pitch + depth, LANES) for key in self.keys]
                for at in range(LANES):
                    factors = [lane(key, at) for key in keys]
                    sums = self._accumulate(sums, self.queries, depth + at, factors)
            return sums

        zeros = [self.zero] * (len(self.keys) * len(self.rows))
        sums = builder.loop(0, self.depth, step, multiply, zeros)
        tile = self._block_tile(first)
        tile.define(parts.product, lambda p: self._element(sums, p[parts.key], p[parts.row]))
        exists = [self._key_exists(first + key) for key in self.keys for _ in self.rows]
        scores = zip(exists, self._evaluate(tile, parts.score))
        return [x if is_real is TRUE else is_real.where(x, -math.inf) for is_real, x in scores]

    def _block_tile(self, first: Size) -> Tile:
        """This work-item's rows and keys. Those past the end are replaced by the last."""
        parts = self.parts
        keys = [least(first + key, parts.key.extent - 1) for key in self.keys]
        rows = [least(row, parts.row.extent - 1) for row in self._each_row()]
        tile = self.tile.at(parts.key, list(map(Position, keys)))
        return tile.at(parts.row, list(map(Position, rows)))

    def _evaluate(self, tile: Tile, node: UOp) -> list[UOp]:
        tile.evaluate(node)
        key, row, origin = self.parts.key, self.parts.row, dict.fromkeys(tile.positions, 0)
        points = itertools.product(range(len(self.keys)), range(len(self.rows) * LANES))
        values = [tile.value(node, origin | {key: k, row: r}) for k, r in points]
        return [stack(values[at : at + LANES]) for at in range(0, len(values), LANES)]

    def _add_values(self, sums: list[UOp]) -> list[UOp]:
        builder, pitch = self.builder, _pitch(self.width)
        step = math.gcd(self.plan.unroll, self.plan.block_keys)
        columns = [least(at // LANES, _vectors(self.width) - 1) * LANES for at in self.columns]

        def multiply(start: Size, sums: list[UOp]) -> list[UOp]:
            for key in (start + at for at in range(step)):
                values = [builder.load(self.operand, key * pitch + at, LANES) for at in columns]
                factors = [lane(value, at) for value in values for at in range(LANES)]
                sums = self._accumulate(sums, self.weights, key, factors)
            return sums

        return builder.loop(0, self.plan.block_keys, step, multiply, sums)

    def _each_row(self) -> list[Size]:
        return [self.first + row + at for row in self.rows for at in range(LANES)]

    def _element(self, tile: Sequence[UOp], line: int, row: int) -> UOp:
        return lane(tile[line * self.plan.vectors + row // LANES], row % LANES)

    def _key_exists(self, key: Size) -> UOp:
        return nonnegative(self.parts.key.extent - 1 - key)

    # Global memory

    def _read(self, node: UOp, line_axis: Index, line: Size, axis: Index, vector: Size) -> UOp:
        """Load a vector of features, with zeros past the last. The line must exist."""
        mask = first_lanes(axis.extent - vector * LANES, LANES)
        tile = self.tile.fix({line_axis: line}).at(axis, [Position(vector * LANES, LANES, mask)])
        tile.evaluate(node)
        value = splat(tile.value(node, dict.fromkeys(tile.positions, 0)), LANES)
        return value if mask is TRUE else mask.where(value, 0)

    def _slots(self, count: int) -> list[tuple[Size, UOp]]:
        """This work-item's share of `count` slots, clamped into range, and whether each exists."""
        slots = [at + self.item for at in range(0, count, self.plan.items)]
        return [(least(slot, count - 1), nonnegative(count - 1 - slot)) for slot in slots]

    def _stage_queries(self) -> None:
        parts, rows = self.parts, self.plan.block_rows
        for slot, is_own in self._slots(rows * _vectors(self.depth)):
            vector, row = slot // rows, slot % rows
            line = least(self.first + row, parts.row.extent - 1)
            value = self._read(parts.left, parts.row, line, parts.depth, vector)
            for at in range(LANES):
                position = (vector * LANES + at) * rows + row
                self.builder.store(self.queries, position, lane(value, at), 1, is_own)

    def _stage(self, node: UOp, axis: Index, first: Size) -> None:
        """Copy a block of keys or values, with zeros past the last key."""
        features, key_axis = high(axis.extent), self.parts.key
        vectors, pitch = _vectors(features), _pitch(features)
        pending = []
        for slot, is_own in self._slots(self.plan.block_keys * vectors):
            key, vector = slot // vectors, slot % vectors
            line, exists = least(first + key, key_axis.extent - 1), self._key_exists(first + key)
            value = self._read(node, key_axis, line, axis, vector)
            self.builder.require(value)  # so that all the loads are under way together
            value = value if exists is TRUE else exists.where(value, 0)
            pending.append((key * pitch + vector * LANES, value, is_own))
        for position, value, is_own in pending:
            self.builder.store(self.operand, position, value, LANES, is_own)

    def _write_statistics(self, maxima: Sequence[UOp], totals: Sequence[UOp]) -> None:
        parts = self.parts
        for at, row in enumerate(self._each_row()):
            tile = self.tile.fix({parts.row: row})
            found = parts.statistics(self._element(maxima, 0, at), self._element(totals, 0, at))
            for node, value in found.items():
                tile.define(node, lambda _, value=value: value)  # type: ignore[misc]
            is_own = both(nonnegative(parts.row.extent - 1 - row), nonnegative(-self.share))
            self.builder.when(is_own, functools.partial(tile.write, parts.row_stores))

    def _write(self, means: Sequence[UOp]) -> None:
        parts = self.parts
        for (at, row), (number, column) in itertools.product(
            enumerate(self._each_row()), enumerate(self.columns)
        ):
            value = stack([self._element(means, number * LANES + k, at) for k in range(LANES)])
            left = parts.column.extent - column
            mask = TRUE if parts.column.extent % LANES == 0 else first_lanes(left, LANES)
            tile = self.tile.fix({parts.row: row}).at(parts.column, [Position(column, LANES, mask)])
            tile.define(parts.result, lambda _, value=value: value)  # type: ignore[misc]
            exists = both(nonnegative(parts.row.extent - 1 - row), nonnegative(left - 1))
            self.builder.when(exists, functools.partial(tile.write, parts.stores))
