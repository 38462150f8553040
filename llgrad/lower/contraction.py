"""Recognises a contraction by its index structure, whatever operation it came from."""

from typing import NamedTuple

from llgrad.ir.dtype import BOOL
from llgrad.ir.graph import toposort
from llgrad.ir.index import Index
from llgrad.ir.ops import Op
from llgrad.ir.uop import UOp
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
