"""Recognises a contraction by its index structure, whatever operation it came from."""

from typing import NamedTuple

from llgrad.ir.dtype import BOOL, FLOAT32, is_half
from llgrad.ir.graph import toposort
from llgrad.ir.index import Index
from llgrad.ir.ops import Op
from llgrad.ir.uop import UOp, const
from llgrad.lower.kernel import axes_of, find


class Contraction(NamedTuple):
    """A sum over `k` of left[batch, m, k] * right[batch, k, n]. Each is a group of ranges."""

    fold: UOp
    left: UOp
    right: UOp
    batch: tuple[Index, ...]
    m: tuple[Index, ...]
    n: tuple[Index, ...]

    @property
    def k(self) -> tuple[Index, ...]:
        return axes_of(self.fold)

    def swapped(self) -> "Contraction":
        return self._replace(left=self.right, right=self.left, m=self.n, n=self.m)


class Stored(NamedTuple):
    """A factor that is computed before its contraction, and the order of its ranges in memory."""

    value: UOp
    axes: tuple[Index, ...]


def find_contraction(ast: UOp) -> Contraction | None:
    """The kernel's one reduction, if it is a contraction. What follows it is the epilogue."""
    folds = find(Op.RANGE_REDUCE, toposort(ast))
    if len(folds) != 1 or folds[0].arg is not Op.ADD or folds[0].dtype == BOOL:
        return None
    product = folds[0].src[0]
    if product.op is not Op.MUL or ast.arg or set(axes_of(folds[0])) & set(axes_of(ast)):
        return None
    left, right = product.src
    # A range on which a summed range's extent depends can't vary within a tile.
    fixed = frozenset[Index]().union(*[axis.ranges for axis in axes_of(folds[0])])
    m = tuple([axis for axis in axes_of(ast) if axis in left.ranges - right.ranges - fixed])
    n = tuple([axis for axis in axes_of(ast) if axis in right.ranges - left.ranges - fixed])
    batch = tuple([axis for axis in axes_of(ast) if axis not in m + n])
    return Contraction(folds[0], left, right, batch, m, n) if m and n else None


def in_halves(*factors: UOp) -> list[UOp] | None:
    """Some factors as halves of one kind, if they were only widened from those."""
    halves = [half for factor in factors if (half := _narrowed(factor)) is not None]
    return halves if len(halves) == len(factors) and len({x.dtype for x in halves}) == 1 else None


def _narrowed(value: UOp) -> UOp | None:
    mask = None
    if value.op is Op.WHERE and value.src[2] is const(0, value.dtype):
        mask, value, _ = value.src
    if value.op is not Op.CAST or value.dtype != FLOAT32 or not is_half(value.src[0].dtype):
        return None
    return value.src[0] if mask is None else mask.where(value.src[0], 0)
