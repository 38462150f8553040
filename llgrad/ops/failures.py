"""The errors of linear algebra, as checks in a graph.

They are raised by the call that fails, as NumPy's and PyTorch's are, so outside a trace its results
are computed at once. A failed check abandons a replay, and the plain function then raises.
"""

from collections.abc import Sequence

import numpy as np

from llgrad.engine.cell import Cell, this_thread
from llgrad.engine.device import Device
from llgrad.engine.realize import realize
from llgrad.ir.ops import Op
from llgrad.ir.uop import MAPPED, UOp
from llgrad.ops.reductions import reduce_all
from llgrad.ops.wrappers import check

SINGULAR = "Singular matrix"
INDEFINITE = "Matrix is not positive definite"
DIVERGED = "The decomposition did not converge"
NOT_FINITE = "array must not contain infs or NaNs"
REFUSED = "SciPy has refused the arguments of a filter"
BAD_SPARSE = "a sparse matrix has indices or an indptr that are out of range"

# What each message stands for, in place of the IndexError of a failed check.
ERRORS: dict[str, type[Exception]] = {
    **dict.fromkeys((SINGULAR, INDEFINITE, DIVERGED), np.linalg.LinAlgError),
    **dict.fromkeys((NOT_FINITE, REFUSED, BAD_SPARSE), ValueError),
}

Condition = tuple[UOp, str]  # bools that must all hold, and the message if they don't


def _everywhere(holds: UOp) -> UOp:
    """Whether all hold. Outside a trace, that is for every example of each open `vmap`."""
    batch = None if this_thread.trace else this_thread.batch
    while batch is not None and holds.flags & MAPPED:
        (holds,), batch = batch.of([holds]), batch.outer
    return reduce_all(holds, Op.MIN)


def checked(values: Sequence[UOp], conditions: Sequence[Condition], device: Device) -> list[UOp]:
    """The same values, with checks of the conditions. The first that fails decides the error."""
    flags = [(_everywhere(holds), message) for holds, message in conditions]
    chains = [list(values)]
    for flag, message in flags:
        chains.append([check(value, flag, message) for value in chains[-1]])
    try:
        if trace := this_thread.trace:
            trace.require_checks([node for chain in chains[1:] for node in chain])
            return chains[-1]
        if any(value.flags & MAPPED for value in values):  # those are computed after `vmap`
            realize(*[Cell(check(flag, flag, message), device) for flag, message in flags])
        realize(*(cells := [Cell(value, device) for value in chains[-1]]))
    except IndexError as error:
        if error.args[0] not in ERRORS:
            raise
        raise ERRORS[error.args[0]](error.args[0]) from None
    return [cell.value for cell in cells]
