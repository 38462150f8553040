"""Legalizes the loop stage for OpenCL, before it is printed."""

from llgrad.ir.dtype import FLOAT16, FLOAT32, FLOAT64, UINT16, UINT32, DType, is_half
from llgrad.ir.graph import toposort
from llgrad.ir.ops import Assembly, Op
from llgrad.ir.rewrite import Pat, Rules
from llgrad.ir.uop import UOp
from llgrad.lower.gpu.multipliers import registers
from llgrad.lower.legalize import legalization
from llgrad.lower.loops.vectors import stack
from llgrad.lower.machine import BARE, TargetFeatures
from llgrad.opencl.target import Target
from llgrad.opencl.tensor_cores import has_tensor_cores

__all__ = ["finish", "finish_values"]

FEATURES = TargetFeatures(
    has_fma=True,
    has_rounding=True,
    has_cheap_select=True,
    has_vector_division=True,
    has_remainder=True,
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
def compute_both_branches(node: UOp) -> UOp | None:
    is_branch = node.shape and not node.src[0].shape  # one condition spares a whole vector
    return None if is_branch else UOp(Op.WHERE, node.dtype, node.src)


ptx = Rules()


def _in_each_lane(text: str, x: UOp, dtype: DType) -> UOp:
    details = Assembly(text, 1, pin=0)
    return stack([UOp(Op.INSTRUCTION, dtype, (scalar,), details) for scalar in registers([x])])


@ptx.rule(Pat(Op.CAST, Pat.var("x", FLOAT32.__eq__), name="cast", dtype=is_half))
def round_in_one_instruction(cast: UOp, x: UOp) -> UOp | None:
    if cast.dtype == FLOAT16 or x.op is Op.CONST:
        return None  # OpenCL has a function for float16, and a constant is folded
    word = _in_each_lane("cvt.rn.bf16x2.f32 %0, %1, %1;", x, UINT32)
    return word.cast(UINT16).bitcast(cast.dtype)


@ptx.rule(Pat(Op.SIGMOID, Pat.var("x"), dtype=FLOAT32.__eq__))
def sigmoid_without_division(x: UOp) -> UOp:
    # A rounded division has a branch, which keeps neighbouring ones from overlapping.
    small = (-abs(x)).apply(Op.EXP)
    return (x < 0).where(small, 1) * _in_each_lane("rcp.approx.ftz.f32 %0, %1;", small + 1, FLOAT32)


_RULES = Rules(legalization, missing_built_ins)
_PTX_RULES = Rules(ptx, _RULES)


def finish_values(values: list[UOp], target: Target) -> dict[UOp, UOp]:
    """As `finish`, for scalars that are in no program."""
    features = FEATURES._replace(has_half_conversion=target.has_half_conversion)
    return _RULES.rewrite_all(values, features)


def finish(program: UOp, target: Target) -> UOp:
    """A loop-stage program, in the operations that `render` can print for `target`."""
    features = FEATURES._replace(has_half_conversion=target.has_half_conversion)
    program = (_PTX_RULES if has_tensor_cores(target) else _RULES).rewrite(program, features)
    if not target.has_float64 and any(node.dtype == FLOAT64 for node in toposort(program)):
        raise TypeError(
            f'{target.name} has no float64 arithmetic: use float32, or the "CPU" device'
        )
    return program
