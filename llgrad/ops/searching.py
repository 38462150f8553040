"""Searches: the positions of values among sorted edges, and those of a mask's true elements."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from llgrad.ir.dtype import INT32, INT64, DType, is_float
from llgrad.ir.index import Index, as_value, high, low
from llgrad.ir.ops import Op, Size
from llgrad.ir.shape import numel
from llgrad.ir.uop import UOp
from llgrad.lower.backend import Backend
from llgrad.lower.composite import Composite, Labels
from llgrad.lower.kernel import fold
from llgrad.ops.creation import full
from llgrad.ops.elementwise import is_nan
from llgrad.ops.indexing import take_last
from llgrad.ops.movement import flatten, iota, reshape, unsqueeze
from llgrad.ops.reductions import reduce_all, scan, size_as
from llgrad.ops.wrappers import contiguous


def less(a: UOp, b: UOp) -> UOp:
    """The order of a sort, in which NaN is greatest."""
    return ~((b <= a) | is_nan(a)) if is_float(a.dtype) else a < b


def bisect(edges: UOp, x: UOp, right: bool) -> UOp:
    """How many of a row of edges come before each value. Every value takes the same steps."""

    def precedes(place: UOp) -> UOp:
        edge = take_last(edges, place)
        return ~less(x, edge) if right else less(edge, x)

    count, place = edges.shape[-1], full(x.shape, 0, INT64)
    if count == 0:
        return place
    left, most = size_as(count, INT64), high(count)
    while most > 1:
        half = left.like(most // 2) if isinstance(count, int) else left >> 1
        place = precedes(place + half).where(place + half, place)
        left, most = left - half, most - most // 2
    place += precedes(place).cast(INT64)
    return place if low(count) else place.apply(Op.MIN, size_as(count, INT64))


@dataclass(frozen=True)
class Bisection(Composite):
    """`bisect` of integers. Its kernel takes fewer steps for values that are near each other."""

    right: bool
    labels = Labels(("n", ""), ("",))
    looks_up = is_search = True

    def dtype(self, operands: Sequence[UOp], result: int) -> DType:
        return INT64

    def greatest(self, operands: Sequence[UOp]) -> int:
        return high(operands[0].shape[-1])

    def expand(self, operands: Sequence[UOp], result: int) -> UOp:
        return bisect(operands[0], operands[1], self.right)

    def kernel(self, operands: Sequence[UOp], axes: Mapping[str, Index]) -> Sequence[UOp]:
        term = UOp(Op.BISECT, INT64, tuple(operands), Op.LE if self.right else Op.LT)
        return [fold(Op.BISECT, term, [axes["n"]])]


@dataclass(frozen=True)
class TruePositions(Composite):
    """The positions of the true elements in a row of bools.

    The second operand's length gives their number. Its values aren't used.
    """

    labels = Labels(("n", "k"), ("k",))
    looks_up = True

    def dtype(self, operands: Sequence[UOp], result: int) -> DType:
        return INT64

    def greatest(self, operands: Sequence[UOp]) -> int:
        return high(operands[0].shape[-1]) - 1

    def expand(self, operands: Sequence[UOp], result: int) -> UOp:
        mask, last = operands[0], len(operands[0].shape) - 1
        dtype = INT32 if high(mask.shape[-1]) < 1 << 31 else INT64
        counts = unsqueeze(scan(mask.cast(dtype), Op.ADD, last), last)
        return bisect(counts, iota(operands[1].shape[-1:]).cast(dtype), right=True)

    def has_kernel(self, operands: Sequence[UOp], used: Collection[int], backend: Backend) -> bool:
        return backend.looks_up and len(operands[0].shape) == 1

    def kernel(self, operands: Sequence[UOp], axes: Mapping[str, Index]) -> Sequence[UOp]:
        return [fold(Op.NTH, UOp(Op.NTH, INT64, (operands[0], as_value(axes["k"]))), [axes["n"]])]


def count_true(mask: UOp) -> UOp:
    return reduce_all(mask.cast(INT64), Op.ADD)


def true_positions(mask: UOp, count: Size) -> UOp:
    """The flat positions of a mask's true elements, of which there are `count`."""
    if count == 0 or count == numel(mask.shape):
        return iota((count,))
    if count == 1:
        return reshape(reduce_all(mask.where(iota(mask.shape), 0), Op.MAX), (1,))
    return TruePositions().result(
        (contiguous(flatten(mask)) if mask.shape[1:] else mask, iota((count,))), 0
    )
