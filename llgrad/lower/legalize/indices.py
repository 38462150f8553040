"""Expands indices into ordinary integer arithmetic.

Terms are added from the outermost loop inwards, and the constant last. So the invariant part of
an address hoists, and the accesses of an unrolled body share everything but a displacement.
"""

from functools import partial, reduce
from typing import NamedTuple

from llgrad.ir.dtype import INT32, INT64, UNSIGNED, DType
from llgrad.ir.graph import toposort
from llgrad.ir.index import Index, is_nonnegative, plain, terms
from llgrad.ir.ops import Op
from llgrad.ir.rewrite import Pat, Rules
from llgrad.ir.uop import UOp, const
from llgrad.lower.machine import BARE, TargetFeatures, bare

indices = Rules()

_LEAVES = frozenset({Op.SIZE, Op.COUNTER, Op.COORDINATE})


class Trips(NamedTuple):
    """The `arg` of a FOR once its start and stop are ordinary values, which have no bounds."""

    step: int
    may_be_empty: bool


def split_address(index: UOp) -> tuple[UOp, int]:
    """An expanded index, as a value and a constant to add to it."""
    if index.op is Op.ADD and index.arg == BARE and index.src[1].op is Op.CONST:
        return index.src[0], index.src[1].arg
    return index, 0


@indices.rule(Pat((Op.LOAD, Op.STORE, Op.PREFETCH, Op.ADDRESS), name="access"))
def expand_address(access: UOp, context: TargetFeatures) -> UOp | None:
    memory, index, *rest = access.src
    if not isinstance(index, Index):
        return None
    return access.replace((memory, _expand(index, _dtype(context, index)), *rest))


@indices.rule(Pat(Op.FOR, name="loop"))
def expand_bounds(loop: UOp, context: TargetFeatures) -> UOp | None:
    counter, start, stop, *rest = loop.src
    if not (isinstance(start, Index) and isinstance(stop, Index)):
        return None
    dtype = _dtype(context, start, stop, margin=loop.arg)
    trips = Trips(loop.arg, not is_nonnegative(plain(stop) - plain(start) - 1))
    src = (counter, _expand(start, dtype), _expand(stop, dtype), *rest)
    return UOp(Op.FOR, loop.dtype, src, trips)


@indices.rule(Pat(Op.NONNEGATIVE, Pat.var("index")))
def expand_condition(index: Index, context: TargetFeatures) -> UOp:
    value, constant = split_address(_expand(index, _dtype(context, index)))
    return value >= -constant


@indices.rule(Pat(Op.CAST, Pat.var("index"), name="cast"))
def expand_value(cast: UOp, index: UOp, context: TargetFeatures) -> UOp | None:
    if not isinstance(index, Index) or (index.op in _LEAVES and cast.dtype in (INT32, INT64)):
        return None
    return _expand(index, _dtype(context, index)).cast(cast.dtype)


def _dtype(features: TargetFeatures, *roots: Index, margin: int = 0) -> DType:
    narrow = features.narrow_indices and max(map(_reach, roots)) + margin < 2**31
    return INT32 if narrow else INT64


def _reach(index: Index) -> int:
    """A bound on the magnitude of every intermediate value in computing `index`."""
    reach = max(-index.low, index.high)
    if index.op is Op.POLYNOMIAL:
        reach = 0
        for atoms, coefficient in terms(index).items():
            for atom in atoms:
                coefficient *= max(-atom.low, atom.high, 1)
            reach += abs(coefficient)
    return max([reach, *[_reach(source) for source in index.src if isinstance(source, Index)]])


def _expand(index: UOp, dtype: DType) -> UOp:
    assert isinstance(index, Index)
    if index.op is Op.POLYNOMIAL:
        return _polynomial(index, dtype)
    if index.op in _LEAVES:
        return UOp(Op.CAST, dtype, (index,))
    if index.op is Op.BOUNDED:
        return index.src[0].cast(dtype)
    first, second = index.src
    if index.op is Op.CLAMP:
        last = _expand(second, INT64) - 1
        return first.apply(Op.MIN, last).apply(Op.MAX, 0).cast(dtype)
    assert isinstance(first, Index) and isinstance(second, Index)
    a, b = _expand(first, dtype), _expand(second, dtype)
    if index.op is Op.LEAST:
        return a.apply(Op.MIN, b)
    if second.low < 1 or not is_nonnegative(plain(first)):
        return a // b if index.op is Op.QUOTIENT else a % b
    unsigned = UNSIGNED[dtype.itemsize]  # for which dividing by a constant takes fewer steps
    op = Op.DIV if index.op is Op.QUOTIENT else Op.FMOD
    return bare(op, a.cast(unsigned), b.cast(unsigned)).cast(dtype)


def _polynomial(index: Index, dtype: DType) -> UOp:
    parts = terms(index)
    levels: dict[int, list[UOp]] = {}  # the terms that change with each loop
    for atoms in filter(None, parts):
        first, *others = sorted(atoms, key=_nesting) if len(atoms) > 1 else atoms
        term = _expand(first, dtype)
        if parts[atoms] != 1:
            term = bare(Op.MUL, term, parts[atoms])
        for atom in others:
            term = bare(Op.MUL, term, _expand(atom, dtype))
        levels.setdefault(max(map(_nesting, atoms)), []).append(term)
    if not levels:
        return const(index.low, dtype)
    add = partial(bare, Op.ADD)
    total = reduce(add, [reduce(add, levels[level]) for level in sorted(levels)])
    return add(total, parts[()]) if () in parts else total


def _nesting(atom: UOp) -> int:
    """The number of the innermost counter that `atom` depends on, or a negative one if none."""
    if atom.op is Op.COUNTER:
        return int(atom.arg.slot)
    if not atom.src:
        return -1 if atom.op is Op.COORDINATE else -2
    below = toposort(atom, sources=lambda node: () if node.op is Op.FOR else node.src)
    return max([_nesting(node) for node in below if node.op in _LEAVES], default=-2)
