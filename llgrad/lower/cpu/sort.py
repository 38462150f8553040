"""The merge sort for a CPU, where a row's length is known: every merge is of two equal runs.

Then the first half of a merge can be taken from the front, and the second from the back, without
reaching the end of either run. So no step tests a bound, and as the runs are in order, only keys
are compared. The first runs have whichever length, up to NETWORK, needs the least padding.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from llgrad.ir.dtype import INT64
from llgrad.ir.index import as_value, ceil_div, high, new_coordinate, product, unravel
from llgrad.ir.ops import Op, Size
from llgrad.ir.uop import UOp
from llgrad.lower.loops.builder import Builder
from llgrad.lower.loops.sort import NETWORK, Cut, Records, Sink, Sorter, Sorting, search
from llgrad.lower.machine import bare
from llgrad.lower.partials import Phases


def add_balanced_sort(ast: UOp, rank: UOp, plan: Sorting, phases: Phases) -> None:
    sorter = Sorter(ast, rank, plan)
    if isinstance(sorter.axis.extent, int):
        sorter = _BalancedSorter(ast, rank, plan)
    sorter.add_to(phases)


class _Chain(NamedTuple):
    """A merge that is under way: where its next record goes, and those that compete for that."""

    target: Size
    direction: int
    left: UOp
    right: UOp


class _BalancedSorter(Sorter):
    def __init__(self, ast: UOp, rank: UOp, plan: Sorting) -> None:
        super().__init__(ast, rank, plan)
        length = high(self.axis.extent)
        doublings = ((length - 1) // NETWORK).bit_length()
        self.run = -(-length >> doublings)
        self.padded = self.run << doublings
        self.sorted = self.run * min(1 << doublings, plan.block // NETWORK)
        self.block = self.sorted * max(min(plan.least_block // self.sorted, high(self.rows)), 1)

    def _sort_blocks(self, builder: Builder, sink: Sink) -> Size:
        block, run, each = self.block, self.run, partial(self._each, builder)
        tasks = ceil_div(self.rows * self.padded, block)
        first = new_coordinate("task", high(tasks)) * block
        source = self._scratch(builder)
        each(block, lambda at: source.store(at, self._read(builder, first + at)))
        each(block // run, lambda number: source.sort(number * run, run))
        for step in range((self.sorted // run).bit_length() - 1):
            target = source._replace(base=block - source.base)
            _merge_runs(source, target, run << step)
            source = target
        each(block, lambda at: sink(first + at, source.load(at)))
        return tasks

    def _merge_rows(self, builder: Builder, memory: list[UOp], step: int, sink: Sink) -> Size:
        """A task gives two parts of a merge, at the same distance from its two ends."""
        width, length = self.sorted << step, self.sorted // 4
        shape = (self.rows * (self.padded // (2 * width)), width // length)
        pair, part = unravel(new_coordinate("task", high(product(shape))), shape)
        source = Records(builder, memory, pair * 2 * width, 2 * width)
        begin, middle, end = (_value(width * runs) for runs in range(3))
        cuts = [Cut(at, begin, middle, end) for at in (part * length, 2 * width - part * length)]
        chains = []
        for cut, left, back in zip(cuts, search(source, cuts, width.bit_length()), (0, 1)):
            offset = _value(source.base - back)
            heads = left + offset, cut.right(0, left) + offset
            chains.append(_Chain(source.base + cut.start - back, 1 - 2 * back, *heads))
        _advance(source, chains, length, sink)
        return product(shape)


def _value(size: Size) -> UOp:
    return as_value(size).cast(INT64)


def _merge_runs(source: Records, target: Records, width: int) -> None:
    def merge(begin: Size, _: list[UOp]) -> None:
        first = source.base + begin
        ends = [_value(first + at) for at in (0, width, width - 1, 2 * width - 1)]
        chains = [_Chain(begin, 1, *ends[:2]), _Chain(begin + 2 * width - 1, -1, *ends[2:])]
        _advance(source, chains, width, target.store)

    source.builder.loop(0, source.size, 2 * width, merge)


def _advance(source: Records, chains: Sequence[_Chain], length: int, sink: Sink) -> None:
    """Take `length` records in each chain, side by side so as to hide their latency."""
    builder, (keys, *others) = source.builder, source.words

    def take(step: Size, heads: list[UOp]) -> list[UOp]:
        following = []
        for chain, left, right in zip(chains, heads[::2], heads[1::2]):
            a, b = builder.load(keys, left), builder.load(keys, right)
            is_left = a <= b if chain.direction > 0 else b < a
            place, move = is_left.where(left, right), Op.ADD if chain.direction > 0 else Op.SUB
            record = [is_left.where(a, b), *[builder.load(words, place) for words in others]]
            sink(chain.target + step * chain.direction, record)
            following.append(bare(move, left, is_left.cast(INT64)))
            following.append(bare(move, right, (~is_left).cast(INT64)))
        return following

    builder.loop(0, length, 1, take, [head for chain in chains for head in chain[2:]])
