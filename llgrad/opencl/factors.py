"""How the factors of a product are best read on a GPU."""

from collections.abc import Sequence

from llgrad.ir.dtype import FLOAT32, DType, is_half
from llgrad.ir.index import Index, high, stride
from llgrad.ir.ops import Op
from llgrad.ir.uop import UOp, const
from llgrad.lower.gpu.copiers import Reading
from llgrad.lower.gpu.flat import WIDEST_ACCESS, vector_width
from llgrad.lower.kernel import address, find, level

SECTOR_BYTES = 32  # that global memory delivers at a time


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


def reading(factor: UOp, lines: Sequence[Index], k: Sequence[Index]) -> Reading:
    loads = find(Op.LOAD, level(factor))
    along_k = sectors(loads, k[-1]) < sectors(loads, lines[-1])
    axes, most = k if along_k else lines, most_lanes(factor.dtype)
    return Reading(along_k, max([vector_width(x, axes, most) for x in loads], default=1))


def most_lanes(dtype: DType) -> int:
    return WIDEST_ACCESS // max(dtype.itemsize, 2)  # no panel is narrower than this


def sectors(accesses: Sequence[UOp], axis: Index) -> float:
    """The memory sectors touched for each point, when adjacent work-items run along `axis`."""
    touched = 0.0
    for access in accesses:
        step = stride(address(access), axis)
        gap = abs(step) * access.src[0].dtype.itemsize if isinstance(step, int) else SECTOR_BYTES
        touched += min(max(gap / SECTOR_BYTES, 1 / high(axis.extent)), 1) if gap else 0
    return touched
