"""What the ufuncs compute for complex operands, where that differs from their real formulas."""

import numpy as np

from llgrad.ir.dtype import DType, is_complex
from llgrad.ir.ops import Op
from llgrad.ir.uop import UOp, complex_of
from llgrad.numpy.complex_order import precedes
from llgrad.numpy.formulas import FORMULAS, Formula
from llgrad.ops.elementwise import is_nan


def _extreme(is_greatest: bool, keeps_nan: bool) -> Formula:
    def build(a: UOp, b: UOp) -> UOp:
        wins = precedes(Op.LE, b, a) if is_greatest else precedes(Op.LE, a, b)
        return (wins | is_nan(a if keeps_nan else b)).where(a, b)

    return build


def _reciprocal(z: UOp) -> UOp:
    """`np.reciprocal`, whose results at zeros and infinities differ from those of `1 / z`."""
    is_wide = abs(z.imag) <= abs(z.real)
    large, small = is_wide.where(z.real, z.imag), is_wide.where(z.imag, z.real)
    ratio = small / large
    below = large + small * ratio
    real = is_wide.where(1, ratio) / below
    with np.errstate(all="ignore"):
        at_zero = float(np.reciprocal(0j).real)  # NaN, or in later versions infinity
    real = real if np.isnan(at_zero) else z.eq(0).where(at_zero, real)
    return complex_of(real, -is_wide.where(ratio, 1) / below)


_COMPLEX: dict[np.ufunc, Formula] = {
    np.less: lambda a, b: precedes(Op.LT, a, b),
    np.less_equal: lambda a, b: precedes(Op.LE, a, b),
    np.greater: lambda a, b: precedes(Op.LT, b, a),
    np.greater_equal: lambda a, b: precedes(Op.LE, b, a),
    np.maximum: _extreme(is_greatest=True, keeps_nan=True),
    np.minimum: _extreme(is_greatest=False, keeps_nan=True),
    np.fmax: _extreme(is_greatest=True, keeps_nan=False),
    np.fmin: _extreme(is_greatest=False, keeps_nan=False),
    np.conjugate: UOp.conj,
    np.reciprocal: _reciprocal,
}
_UNCHANGED = """add subtract multiply divide negative positive square absolute sign power
    sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh
    arccosh arctanh equal not_equal isnan isinf isfinite logical_and logical_or logical_xor
    logical_not float_power rint"""
_COMPLEX |= {ufunc: FORMULAS[ufunc] for ufunc in map(vars(np).__getitem__, _UNCHANGED.split())}


def formula(ufunc: np.ufunc, dtype: DType) -> Formula:
    """The function that builds a ufunc's node, when its first operand has this dtype."""
    if is_complex(dtype) and ufunc not in _COMPLEX:
        raise TypeError("complex numbers")
    return _COMPLEX[ufunc] if is_complex(dtype) else FORMULAS[ufunc]
