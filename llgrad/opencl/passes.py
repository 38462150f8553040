"""What happens to the loop stage before it is printed as OpenCL C."""

from llgrad.ir.dtype import FLOAT64, is_half
from llgrad.ir.graph import toposort
from llgrad.ir.ops import Op
from llgrad.ir.rewrite import Pat, Rules
from llgrad.ir.uop import UOp
from llgrad.lower.legalize import legalization
from llgrad.lower.machine import BARE, Abilities
from llgrad.opencl.target import Target

__all__ = ["finish"]

ABILITIES = Abilities(
    has_fma=True,
    has_rounding=True,
    has_cheap_select=True,
    has_vector_division=True,
    narrow_indices=True,
)

missing_built_ins = Rules()


@missing_built_ins.rule(Pat(Op.SIGMOID, Pat.var("x"), dtype=lambda dtype: not is_half(dtype)))
def sigmoid(x: UOp) -> UOp:
    small = (-abs(x)).apply(Op.EXP)  # which can't overflow
    return (x < 0).where(small, 1) / (small + 1)


@missing_built_ins.rule(Pat(Op.TANH, name="node", dtype=lambda dtype: not is_half(dtype)))
def saturate_tanh(node: UOp) -> UOp | None:
    # PoCL's never quite reaches 1, which would leave a gradient where there is none.
    (x,) = node.src
    built_in = UOp(Op.TANH, node.dtype, (x,), BARE)
    return None if node.arg else (x > 20).where(1, (x < -20).where(-1, built_in))


@missing_built_ins.rule(Pat(Op.RARE, name="node"))
def compute_both_branches(node: UOp) -> UOp:
    return UOp(Op.WHERE, node.dtype, node.src)


_RULES = Rules(legalization, missing_built_ins)


def finish(program: UOp, target: Target) -> UOp:
    """A loop-stage program, in the operations that `render` can print for `target`."""
    abilities = ABILITIES._replace(has_half_conversion=target.has_half_conversion)
    program = _RULES.rewrite(program, abilities)
    if not target.has_float64 and any(node.dtype == FLOAT64 for node in toposort(program)):
        raise TypeError(
            f'{target.name} has no float64 arithmetic: use float32, or the "CPU" device'
        )
    return program
