"""Splitting and merging the ranges of a kernel. Neither changes what it computes."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from llgrad.ir.graph import toposort
from llgrad.ir.index import (
    Index,
    as_index,
    ceil_div,
    high,
    least,
    low,
    new_range,
    nonnegative,
    plain,
    terms,
)
from llgrad.ir.ops import Op, Size
from llgrad.ir.rewrite import Pat, Rules
from llgrad.ir.uop import FALSE, TRUE, UOp, both, const
from llgrad.lower.indexing import only_ranges
from llgrad.lower.kernel import axes_of, fold, kernel, serial_axes, stores_of

conditions = Rules()


@conditions.rule(Pat(Op.NONNEGATIVE, Pat.var("index")))
def decide_by_bounds(index: UOp) -> UOp:
    return nonnegative(plain(index))


@conditions.rule(Pat(Op.AND, Pat.var("first"), Pat.var("second")))
def drop_known_operand(first: UOp, second: UOp) -> UOp:
    return both(first, second)


@conditions.rule(Pat(Op.WHERE, Pat(Op.CONST, name="known"), Pat.var("yes"), Pat.var("no")))
def take_known_branch(known: UOp, yes: UOp, no: UOp) -> UOp:
    return yes if known is TRUE else no


@conditions.rule(Pat(Op.LOAD, name="node"))
def skip_masked_load(node: UOp) -> UOp | None:
    return const(0, node.dtype) if node.src[2] is FALSE else None


class Replacement(NamedTuple):
    """What replaces a range: an index, and the ranges that a KERNEL or reduction binds instead."""

    value: Size
    axes: tuple[Index, ...]


def replace_ranges(root: UOp, changes: Mapping[Index, Replacement]) -> UOp:
    """Replace ranges wherever they are used or bound."""
    new: dict[UOp, UOp] = {axis: as_index(change.value) for axis, change in changes.items()}

    def rebound(axes: Sequence[Index]) -> list[Index]:
        parts = [changes[a].axes if a in changes else only_ranges([plain(new[a])]) for a in axes]
        return [axis for part in parts for axis in part]

    for node in toposort(root):
        if node.op is Op.RANGE_REDUCE:
            new[node] = fold(node.arg, new[node.src[0]], rebound(axes_of(node)))
        elif node.op is Op.KERNEL:
            stores = [new[store] for store in stores_of(node)]
            new[node] = kernel(rebound(axes_of(node)), stores, rebound(serial_axes(node)))
        elif node not in new:
            new[node] = conditions.apply(node.replace(tuple([new[x] for x in node.src])))
    return new[root]


def at_indices(value: UOp, indices: Mapping[Index, Size]) -> UOp:
    """A value with indices in place of some of its free ranges."""
    return replace_ranges(value, {axis: Replacement(at, ()) for axis, at in indices.items()})


def replaced_axes(axis: Index, changes: Mapping[Index, Replacement]) -> tuple[Index, ...]:
    """The ranges that replace `axis`, with the changes applied to their extents too."""
    return axes_of(replace_ranges(kernel([axis], []), changes))


def unused_numbers(root: UOp) -> Iterator[int]:
    """Numbers for new ranges."""
    used = [node.arg for node in toposort(root) if node.op is Op.RANGE]
    return itertools.count(max(used, default=-1) + 1)


class Blocks(NamedTuple):
    """Ranges regrouped as `outer` ones, which choose a block, and `inner` ones within it."""

    outer: tuple[Index, ...]
    inner: tuple[Index, ...]
    changes: dict[Index, Replacement]


def split(axis: Index, size: int, numbers: Iterator[int]) -> Blocks:
    """Cut a range into blocks of `size`. The last is shorter: its extent depends on the outer."""
    extent = axis.extent
    if size >= high(extent):
        return Blocks((), (axis,), {})
    if size == 1:
        return Blocks((axis,), (), {})
    outer = new_range(ceil_div(extent, size), next(numbers))
    # With the common factor outside the minimum, a loop can see that it needs no tail.
    unit = math.gcd(size, *terms(extent).values())
    inner = new_range(least(size // unit, (extent - outer * size) // unit) * unit, next(numbers))
    change = Replacement(outer * size + inner, only_ranges([outer, inner]))
    return Blocks(only_ranges([outer]), only_ranges([inner]), {axis: change})


def block(axes: Sequence[Index], size: int, numbers: Iterator[int], multiple: int = 1) -> Blocks:
    """Cut several ranges into even blocks of at most about `size` points.

    Inner ranges stay whole while they fit. Where a range is cut, a block's points are a
    multiple of `multiple` if that fits too.
    """
    at, length = find_cut([high(axis.extent) for axis in axes], size, multiple)
    if at < 0:
        return Blocks((), tuple(axes), {})
    outer, inner, changes = split(axes[at], length, numbers)
    return Blocks((*axes[:at], *outer), (*inner, *axes[at + 1 :]), changes)


def find_cut(extents: Sequence[int], size: int, multiple: int) -> tuple[int, int]:
    """Which range `block` cuts, or -1 if none, and into what length."""
    whole = 1
    for at in reversed(range(len(extents))):
        if whole * extents[at] > size:
            unit = multiple // math.gcd(multiple, whole)
            unit = unit if unit * whole <= max(size, multiple) else 1
            units = -(-extents[at] // unit)
            count = -(-units // max(size // whole // unit, 1))
            return at, min(-(-units // count) * unit, extents[at])
        whole *= extents[at]
    return -1, 0


def simplify_ranges(ast: UOp) -> UOp:
    """Split ranges to be rid of divisions, and merge those that only ever move together."""
    while changes := _find_split(ast):
        ast = replace_ranges(ast, changes)
    return merge_ranges(ast)


def merge_ranges(root: UOp) -> UOp:
    while changes := _find_merge(root):
        root = replace_ranges(root, changes)
    return root


def _unsplittable(nodes: Sequence[UOp]) -> set[UOp]:
    """The ranges that a scan or a sort runs along, which must not be split."""
    return {node.src[1] for node in nodes if node.op in (Op.RANGE_SCAN, Op.RANGE_ARGSORT)}


def _find_split(ast: UOp) -> dict[Index, Replacement]:
    nodes = toposort(ast)
    for node in nodes:
        if node.op in (Op.QUOTIENT, Op.REMAINDER) and not node.src[1].ranges:
            by = plain(node.src[1])
            for atoms, coefficient in terms(plain(node.src[0])).items():
                if (
                    len(atoms) != 1
                    or atoms[0].op is not Op.RANGE
                    or atoms[0] in _unsplittable(nodes)
                ):
                    continue
                extent, size = atoms[0].extent, by // math.gcd(coefficient, *terms(by).values())
                count = extent // size
                if 1 not in (size, count) and low(count) > 0 and count * size == extent:
                    outer, inner = map(new_range, (count, size), unused_numbers(ast))
                    return {
                        atoms[0]: Replacement(outer * size + inner, only_ranges([outer, inner]))
                    }
    return {}


def _find_merge(root: UOp) -> dict[Index, Replacement]:
    nodes = toposort(root)
    binders = [axes_of(node) for node in nodes if node.op in (Op.RANGE_REDUCE, Op.KERNEL)]
    if root.op is Op.KERNEL:
        binders.append(serial_axes(root))
    fixed: set[UOp] = set()
    for node in nodes:
        if node.op is Op.RANGE_REDUCE:
            fixed.add(node.src[0])
        elif node.op is Op.RANGE:
            fixed.update(node.ranges)  # another range's extent depends on these
        elif node.op not in (Op.POLYNOMIAL, Op.KERNEL):
            fixed.update(node.src)
    sums = [plain(node) for node in nodes if node.op is Op.POLYNOMIAL and node.ranges]
    for outer, inner in dict.fromkeys(p for axes in binders for p in itertools.pairwise(axes)):
        if outer in fixed or inner in fixed or inner.ranges:
            continue
        adjacent = all(
            (outer, inner) in itertools.pairwise(axes)
            for axes in binders
            if outer in axes or inner in axes
        )
        if adjacent and all(_moves_as_one(size, outer, inner) for size in sums):
            merged = as_index(new_range(outer.extent * inner.extent, next(unused_numbers(root))))
            return {outer: Replacement(0, ()), inner: Replacement(merged, (merged,))}
    return {}


def _moves_as_one(size: Size, outer: Index, inner: Index) -> bool:
    """Whether two ranges occur in a polynomial only as `outer*extent + inner`."""
    steps: dict[Index, Size] = {outer: 0, inner: 0}
    for atoms, coefficient in terms(size).items():
        found = [atom for atom in atoms if atom in steps]
        if len(found) > 1:
            return False
        if found:
            others = [atom for atom in atoms if atom not in steps]
            steps[found[0]] += math.prod(others, start=coefficient)
    return steps[outer] == steps[inner] * inner.extent
