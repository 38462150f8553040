"""The two ends of a checkpointed call, as operations that a trace can run."""

from collections.abc import Sequence

from llgrad.ir.ops import Op
from llgrad.ir.uop import TRUE, UOp, made_after
from llgrad.tensor.tensor import Tensor
from llgrad.transforms.recompute import recomputed


def mark_start() -> Tensor:
    """A tensor whose node is new, and so divides the nodes into earlier and later ones."""
    return Tensor._create(UOp(Op.DETACH, TRUE.dtype, (TRUE,), object()))


def drop_activations(start: Tensor, results: Sequence[Tensor]) -> None:
    """Have the results' gradients compute again whatever was built after `start`."""
    cells = [result._cell for result in results]
    new = recomputed([cell.value for cell in cells], made_after(start.uop))
    for cell in cells:
        if cell.value in new:
            cell.rebind(new[cell.value])
