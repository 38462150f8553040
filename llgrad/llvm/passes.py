"""What happens to the loop stage before it is printed as LLVM IR."""

from llgrad.ir.rewrite import Rules
from llgrad.ir.uop import UOp
from llgrad.llvm.target import CPUTarget
from llgrad.lower.legalize import legalization
from llgrad.lower.machine import TargetFeatures
from llgrad.lower.math import transcendentals

__all__ = ["features_of", "finish"]

# These share one walk over the graph, in which an earlier pass has the first say on each node.
PASSES = (legalization, transcendentals)

_RULES = Rules(*PASSES)


def finish(program: UOp, target: CPUTarget) -> UOp:
    """A loop-stage program, in the operations that `render` can print for `target`."""
    return _RULES.rewrite(program, features_of(target))


def features_of(target: CPUTarget) -> TargetFeatures:
    return TargetFeatures(
        has_fma=target.has_fma,
        has_rounding=target.has_rounding,
        has_half_conversion=target.has_half_conversion,
        has_cheap_select=target.has_mask_registers,
    )
