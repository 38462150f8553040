"""A scatter in parallel, with no atomics: sort its destinations, and combine each run of equals.

A work-item takes a chunk of the sorted entries. It updates the output for each run that ends
there, and hands what is left to the next phase, which so has one entry for each chunk.
"""

from collections.abc import Sequence
from typing import NamedTuple

from llgrad.ir.dtype import INT64, UINT16, UINT32, UINT64, DType, is_complex, is_inexact
from llgrad.ir.index import (
    Index,
    as_index,
    as_value,
    ceil_div,
    clamp,
    free_ranges,
    from_terms,
    high,
    least,
    low,
    new_coordinate,
    new_range,
    nonnegative,
    product,
    terms,
    unravel,
)
from llgrad.ir.ops import COMBINERS, Op, Size
from llgrad.ir.uop import UOp, const, identity
from llgrad.lower.kernel import (
    address,
    axes_of,
    kernel,
    padded_index,
    points,
    serial_axes,
    store,
    stores_of,
)
from llgrad.lower.loops.builder import Builder
from llgrad.lower.loops.tile import Plan, Tile
from llgrad.lower.partials import Phases
from llgrad.lower.ranges import Replacement, replace_ranges, unused_numbers


class Scattering(NamedTuple):
    chunk: int  # entries for each work-item
    items: int


class _Entries(NamedTuple):
    """Sorted destinations in each row, and what goes to them."""

    length: Size
    keys: UOp
    values: UOp | None  # None for the kernel's own


class Scatter:
    """Builds the phases of a scatter. Plan its `sorting` kernel, and then call `add_updates`."""

    def __init__(self, ast: UOp, phases: Phases) -> None:
        (statement,), serial = stores_of(ast), serial_axes(ast)
        self.phases, self.output, self.value = phases, statement.src[0], statement.src[3]
        self.combine: Op | None = None
        if self.value.op in COMBINERS and self.value.src[0].src[:1] == (self.output,):
            self.combine, self.value = self.value.op, self.value.src[1]

        # The key is the part of an address that moves along the serial ranges. Each row has keys
        # of its own, and columns share them.
        index = address(statement)
        key = from_terms({p: k for p, k in terms(index).items() if _moves(p, serial)})
        self.base, self.span = index - key + low(key), high(key) - low(key) + 1
        parallel = [axis for axis in axes_of(ast) if axis not in serial]
        self.rows = [axis for axis in parallel if axis in free_ranges(key)]
        self.columns = [axis for axis in parallel if axis not in self.rows]
        self.serial, count = serial, product([axis.extent for axis in serial])

        dtype = next(t for t in (UINT16, UINT32, UINT64) if self.span <= 1 << 8 * t.itemsize)
        size = points(self.rows) * high(count)
        self.order = phases.workspace(UINT32 if high(count) <= 1 << 32 else INT64, size)
        self.entries = _Entries(count, phases.workspace(dtype, size), None)
        entry = as_index(new_range(count, next(unused_numbers(ast))))
        unsigned = as_value(key - low(key)).cast(dtype)
        rank = UOp(Op.RANGE_ARGSORT, INT64, (self._at(unsigned, entry), entry))
        place = padded_index(self.rows) * high(count) + entry
        stores = [
            store(self.order, place, rank.cast(self.order.dtype)),
            store(self.entries.keys, place, self._at(unsigned, clamp(rank, count))),
        ]
        self.sorting = kernel([*self.rows, entry], stores)

    def add_updates(self, plan: Scattering) -> None:
        entries: _Entries | None = self.entries
        while entries is not None:
            entries = self._update(entries, plan if self.combine else plan._replace(chunk=1))

    def _at(self, node: UOp, entry: Size) -> UOp:
        indices = unravel(entry, tuple([axis.extent for axis in self.serial]))
        return replace_ranges(node, {a: Replacement(i, ()) for a, i in zip(self.serial, indices)})

    def _update(self, entries: _Entries, plan: Scattering) -> _Entries | None:
        """Add one phase. Returns the entries that it leaves for the next, if any."""
        combine, count, output = self.combine, entries.length, self.output
        chunks, width = ceil_div(count, plan.chunk), points(self.columns)
        shape = (*[a.extent for a in self.rows], chunks, *[a.extent for a in self.columns])
        tasks = ceil_div(product(shape), plan.items)
        number = new_coordinate("task", high(tasks)) * plan.items
        number += new_coordinate("item", plan.items)
        point = list(unravel(number, shape))
        chunk = point.pop(len(self.rows))
        builder = Builder([output])
        tile = Tile(builder, Plan()).fix(dict(zip(self.rows + self.columns, point)))
        row, base = tile.size(padded_index(self.rows)), tile.size(self.base)
        column = tile.size(padded_index(self.columns))
        rest = None
        if combine and high(chunks) > 1:
            size = points(self.rows) * high(chunks)
            keys = self.phases.workspace(entries.keys.dtype, size)
            rest = _Entries(chunks, keys, self.phases.workspace(output.dtype, size * width))

        def key_at(entry: Size) -> UOp:
            return builder.load(entries.keys, row * high(count) + least(entry, count - 1))

        def value_at(entry: Size) -> UOp:
            place = row * high(count) + least(entry, count - 1)
            if entries.values is not None:
                return builder.load(entries.values, place * width + column)
            source = clamp(builder.load(self.order, place).cast(INT64), count)
            indices = unravel(source, tuple([axis.extent for axis in self.serial]))
            inner = tile.fix(dict(zip(self.serial, indices)))
            inner.evaluate(self.value)
            return inner.value(self.value, dict.fromkeys(inner.positions, 0))

        def take(entry: Size, carried: list[UOp]) -> list[UOp]:
            key, value = key_at(entry), value_at(entry)
            ends = key.ne(key_at(entry + 1)) | nonnegative(entry + 1 - count)
            place = base + clamp(key.cast(INT64), self.span)
            if combine is None:
                builder.store(output, place, value, 1, ends)
                return []
            total = carried[0].apply(combine, value)
            new = builder.load(output, place, 1, ends).apply(combine, total)
            builder.store(output, place, new, 1, ends)
            return [ends.where(_neutral(combine, total.dtype), total)]

        def walk() -> None:
            first = chunk * plan.chunk
            start = [_neutral(combine, output.dtype)] if combine else []
            length = least(plan.chunk, count - first) if combine else 1
            left = builder.loop(0, length, 1, lambda at, x: take(first + at, x), start)
            if rest is not None and rest.values is not None:
                place = row * high(chunks) + chunk
                builder.store(rest.values, place * width + column, left[0])
                builder.store(rest.keys, place, key_at(first + length - 1), 1, nonnegative(-column))

        builder.when(nonnegative(product(shape) - 1 - number), walk)
        self.phases.phases.append(builder.phase(tasks, plan.items))
        return rest


def _neutral(combine: Op, dtype: DType) -> UOp:
    """An identity that keeps even the sign of a zero."""
    if combine is Op.ADD and is_inexact(dtype):
        return const(complex(-0.0, -0.0) if is_complex(dtype) else -0.0, dtype)
    return identity(combine, dtype)


def _moves(atoms: Sequence[Index], axes: Sequence[Index]) -> bool:
    return any(not free_ranges(atom).isdisjoint(axes) for atom in atoms)
