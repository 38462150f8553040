"""How the factors of a product are best read on a GPU."""

from collections.abc import Sequence

from llgrad.ir.dtype import DType
from llgrad.ir.index import Index, high, stride
from llgrad.ir.ops import Op
from llgrad.ir.uop import UOp
from llgrad.lower.gpu.copiers import Reading
from llgrad.lower.gpu.flat import WIDEST_ACCESS, vector_width
from llgrad.lower.kernel import address, find, level

SECTOR_BYTES = 32  # that global memory delivers at a time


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
