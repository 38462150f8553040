"""Rough costs of operations, for choosing between storing a value and computing it again."""

from llgrad.ir.dtype import is_complex
from llgrad.ir.ops import MOVEMENT, TRANSCENDENTAL, Op
from llgrad.ir.uop import UOp

# Costs are in simple operations for each element.
LOAD_COST = 2
COSTS = {
    **dict.fromkeys(TRANSCENDENTAL, 16),
    **dict.fromkeys((Op.SIN, Op.COS, Op.TAN), 32),
    Op.POW: 64,
    **dict.fromkeys((Op.DIV, Op.SQRT, Op.FLOORDIV, Op.MOD, Op.FMOD, Op.GATHER), 4),
    **dict.fromkeys(MOVEMENT, 0),
    Op.PAD: 2,
    Op.ARGEXTREME: 4,
    Op.REDUCE: 100,
}
_COMPLEX_COSTS = {
    **dict.fromkeys(TRANSCENDENTAL, 128),
    **dict.fromkeys((Op.DIV, Op.SQRT, Op.ABS), 24),
    **dict.fromkeys((Op.ADD, Op.SUB, Op.NEG, Op.WHERE), 2),
    **dict.fromkeys((Op.REAL, Op.IMAG), 0),
    Op.MUL: 4,
}


def cost_of(node: UOp) -> int:
    """The cost of one element of a node, without its sources, in simple operations."""
    usual = 0 if node.op is Op.COMPLEX else COSTS.get(node.op, 1)
    has_parts = node.src and is_complex(node.src[-1].dtype)
    return _COMPLEX_COSTS.get(node.op, usual) if has_parts else usual
