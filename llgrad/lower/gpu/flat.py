"""Treats several ranges as one flat range, and evaluates values at consecutive points of it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import TypeAlias

from llgrad.ir.graph import toposort
from llgrad.ir.index import Index, as_index, new_range, product
from llgrad.ir.ops import MemoryAccess, Op, Size
from llgrad.ir.uop import UOp
from llgrad.lower.kernel import address, find
from llgrad.lower.loops.access import is_aligned
from llgrad.lower.loops.builder import Builder
from llgrad.lower.loops.vectors import lane, stack
from llgrad.lower.ranges import conditions

WIDEST_ACCESS = 16  # bytes that one load or store can move

Place: TypeAlias = Mapping[Index, Size]  # an index for each range


def count(axes: Sequence[Index]) -> Size:
    return product(axis.extent for axis in axes)


def place(axes: Sequence[Index], position: Size) -> dict[Index, Size]:
    """The point at a row-major position.

    A remainder is spelled as a difference of quotients, so that it cancels out of any address in
    which neighbouring ranges move as one.
    """
    indices: dict[Index, Size] = {}
    outer: Size = 0
    for at, axis in enumerate(axes):
        whole = position // count(axes[at + 1 :])
        indices[axis], outer = whole - outer * axis.extent, whole
    return indices


def at_lanes(
    roots: Sequence[UOp], places: Sequence[Place], given: Mapping[UOp, list[UOp]] | None = None
) -> dict[UOp, list[UOp]]:
    """Each node's scalar at each place. Neighbouring loads are joined into vectors."""
    values = dict(given or {})
    for node in toposort(
        *roots, sources=lambda x: () if x in values or x.op is Op.RANGE else x.src
    ):
        if node in values:
            continue
        if isinstance(node, Index) and node.op is Op.RANGE:
            values[node] = [as_index(one.get(node, node)) for one in places]
            continue
        sources = [tuple([values[x][at] for x in node.src]) for at in range(len(places))]
        values[node] = [conditions.apply(node.replace(src)) for src in sources]
        if node.op is Op.LOAD and (width := _width(values[node])) > 1:
            vectors = [
                UOp(Op.LOAD, x.dtype, x.src, MemoryAccess(width)) for x in values[node][::width]
            ]
            values[node] = [lane(vector, at) for vector in vectors for at in range(width)]
    return values


def write_lanes(builder: Builder, stores: Sequence[UOp], values: Mapping[UOp, list[UOp]]) -> None:
    """Run stores from `at_lanes`. All loads come first, since an input may be overwritten."""
    for statement in stores:
        for value in values[statement.src[3]]:
            builder.require(value)
    for statement in stores:
        scalars = values[statement]
        width = _width(scalars)
        for at in range(0, len(scalars), width):
            memory, index, mask, _ = scalars[at].src
            vector = stack([scalar.src[3] for scalar in scalars[at : at + width]])
            builder.store(memory, index, vector, width, mask)


def write_runs(
    builder: Builder, stores: Sequence[UOp], runs: Iterable[tuple[UOp, Mapping[UOp, list[UOp]]]]
) -> None:
    """`write_lanes` for several runs of lanes, each after the condition under which it exists.

    Those with the same condition have all their loads in flight together.
    """
    together = defaultdict[UOp, list[Mapping[UOp, list[UOp]]]](list)
    for exists, values in runs:
        together[exists].append(values)

    def write(exists: UOp) -> None:
        for values in together[exists] if len(together[exists]) > 1 else ():
            for load in find(Op.LOAD, values):
                for scalar in values[load]:
                    builder.require(scalar)
        for values in together[exists]:
            write_lanes(builder, stores, values)

    for exists in together:
        builder.when(exists, partial(write, exists))


def whole_vector(scalars: Sequence[UOp]) -> UOp | None:
    """The vector whose lanes are exactly these scalars, in order, or None."""
    if scalars[0].op is not Op.SHUFFLE or scalars[0].src[0].shape != (len(scalars),):
        return None
    vector = scalars[0].src[0]
    return vector if all(x is lane(vector, at) for at, x in enumerate(scalars)) else None


def vector_width(access: UOp, axes: Sequence[Index], most: int) -> int:
    """How many consecutive points of `axes` a LOAD or a STORE can reach as one aligned vector."""
    width = min(most, WIDEST_ACCESS // access.src[0].dtype.itemsize)
    while width > 1:
        if is_aligned(count(axes), width, {}):
            first = new_range(count(axes) // width, -1) * width
            values = at_lanes(access.src[1:3], [place(axes, first + at) for at in range(width)])
            pairs = zip(values[access.src[1]], values[access.src[2]])
            scalars = [access.replace((access.src[0], *x, *access.src[3:])) for x in pairs]
            if _width(scalars) == width:
                break
        width //= 2
    return width


def _width(accesses: Sequence[UOp]) -> int:
    """How many of these scalar accesses at a time make an aligned vector under one mask."""
    if any(access.op not in (Op.LOAD, Op.STORE) for access in accesses):
        return 1

    def join(first: UOp, *rest: UOp) -> bool:
        return is_aligned(address(first), 1 + len(rest), {}) and all(
            address(x) - address(first) == at and x.src[2] is first.src[2]
            for at, x in enumerate(rest, 1)
        )

    width = min(len(accesses), WIDEST_ACCESS // accesses[0].src[0].dtype.itemsize)
    while width > 1 and not all(
        join(*accesses[at : at + width]) for at in range(0, len(accesses), width)
    ):
        width //= 2
    return width
