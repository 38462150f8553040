"""Parallel scans: a long range cut into blocks, and a row shared by a work-group."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

from llgrad.ir.dtype import DType
from llgrad.ir.graph import substitute
from llgrad.ir.index import Index, as_index, high, least, new_coordinate, nonnegative, plain, ravel
from llgrad.ir.ops import Op, Size
from llgrad.ir.uop import UOp, identity
from llgrad.lower.kernel import axes_of, find, fold, kernel, level, load, points, store, stores_of
from llgrad.lower.loops.nest import start_phase
from llgrad.lower.loops.tile import Plan, Tile
from llgrad.lower.partials import Phases
from llgrad.lower.ranges import replace_ranges, split, unused_numbers


class Scanning(NamedTuple):
    """The plan of a work-group, which takes `items * run` points of its row at a time."""

    items: int  # a power of two
    run: int  # neighbours that one work-item combines; odd, to spread them over the banks


def find_prefix(ast: UOp) -> UOp | None:
    return next(iter(find(Op.RANGE_SCAN, level(ast))), None)


def scanned_axis(prefix: UOp) -> Index:
    return as_index(plain(prefix.src[1]))


def accumulate_in(ast: UOp, prefix: UOp, dtype: DType) -> UOp:
    """The kernel, with its running values in a wider type."""
    return substitute(ast, {prefix: _prefix(prefix, prefix.src[0].cast(dtype)).cast(prefix.dtype)})


def _prefix(model: UOp, value: UOp, axis: Index | None = None) -> UOp:
    return UOp(Op.RANGE_SCAN, value.dtype, (value, axis or model.src[1]), model.arg)


def split_scan(ast: UOp, prefix: UOp, size: int, phases: Phases) -> tuple[UOp, UOp, UOp]:
    """Split a scan in three: each block's total, a scan of those, and a scan within each block."""
    axis, combine = scanned_axis(prefix), prefix.arg
    (block,), inner, changes = split(axis, size, unused_numbers(ast))
    axes = [block if other is axis else other for other in axes_of(ast)]
    shape = tuple([high(other.extent) for other in axes])
    totals, index = phases.workspace(prefix.dtype, points(axes)), ravel(axes, shape)
    value = replace_ranges(prefix.src[0], changes)
    first = kernel(axes, [store(totals, index, fold(combine, value, inner))])
    second = kernel(axes, [store(totals, index, _prefix(prefix, load(totals, index), block))])
    later = nonnegative(block - 1)
    previous = ravel([other - 1 if other is block else other for other in axes], shape)
    before = later.where(load(totals, previous, later), identity(combine, prefix.dtype))
    result = before.apply(combine, _prefix(prefix, value, inner[0]))
    return first, second, replace_ranges(substitute(ast, {prefix: result}), changes)


def group_scan(ast: UOp, prefix: UOp, plan: Scanning) -> UOp:
    """A phase with a work-group for each row."""
    axis, combine, (items, run) = scanned_axis(prefix), prefix.arg, plan
    tile, tasks = start_phase(ast, [other for other in axes_of(ast) if other is not axis], Plan())
    builder, extent, item = tile.builder, tile.size(axis.extent), new_coordinate("item", items)
    values = builder.scratch(prefix.dtype, items * run, shared=True)
    totals = builder.scratch(prefix.dtype, 2 * items, shared=True)
    nothing = identity(combine, prefix.dtype)

    def read(position: Size) -> UOp:
        # What is read past the end reaches only results that are past the end.
        inner = tile.fix({axis: least(position, extent - 1)})
        inner.evaluate(prefix.src[0])
        return inner.value(prefix.src[0], dict.fromkeys(inner.positions, 0))

    def writer(position: Size, value: UOp) -> Callable[[], None]:
        inner: Tile = tile.fix({axis: position})
        inner.define(prefix, lambda _: value)
        return lambda: inner.write(stores_of(ast))

    def earlier(half: int, distance: int) -> UOp:
        exists = nonnegative(item - distance)
        return exists.where(builder.load(totals, half + item - distance, 1, exists), nothing)

    def scan_part(first: Size, carried: list[UOp]) -> list[UOp]:
        places = [at + item for at in range(0, items * run, items)]
        for place, value in zip(places, [read(first + place) for place in places]):
            builder.store(values, place, value)
        builder.barrier()
        own = [builder.load(values, item * run + at) for at in range(run)]
        own = list(itertools.accumulate(own, lambda a, b: a.apply(combine, b)))
        total, half = own[-1], 0
        for distance in (1 << bit for bit in range(items.bit_length())):
            half = items - half
            builder.store(totals, half + item, total)
            builder.barrier()
            if distance < items:
                total = earlier(half, distance).apply(combine, total)
        before = carried[0].apply(combine, earlier(half, 1))
        everything = carried[0].apply(combine, builder.load(totals, half + items - 1))
        for at, value in enumerate(own):
            builder.store(values, item * run + at, before.apply(combine, value))
        builder.barrier()
        for place in places:
            exists = nonnegative(extent - 1 - first - place)
            builder.when(exists, writer(first + place, builder.load(values, place)))
        return [everything]

    builder.loop(0, extent, items * run, scan_part, [nothing])
    return builder.phase(tasks, items)
