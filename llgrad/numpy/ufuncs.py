"""Calling a ufunc. NumPy's own tables choose the dtypes."""

from functools import cache, partial
from typing import Any

import numpy as np

from llgrad.ir.dtype import DType
from llgrad.numpy.base import Array, Unsupported, writable
from llgrad.numpy.casts import convert
from llgrad.numpy.complex_formulas import formula
from llgrad.numpy.dispatch import IMPLEMENTATIONS, implements
from llgrad.numpy.formulas import FORMULAS
from llgrad.numpy.masked import Masked, common_mask, map_elements
from llgrad.numpy.operands import arrays, device_of, operands, promotes_as, supported
from llgrad.ops.movement import expand


@cache
def loop_dtypes(ufunc: np.ufunc, dtype: DType | None, *kinds: Any) -> tuple[DType, ...]:
    """The dtypes that the operands are cast to, and then the result's."""
    fixed: Any = {} if dtype is None else {"signature": (None,) * len(kinds) + (dtype,)}
    return tuple(map(supported, ufunc.resolve_dtypes((*kinds, None), **fixed)))


def apply(ufunc: np.ufunc, *inputs: Any, out: Any = None, dtype: Any = None) -> Array:
    if len(inputs) != ufunc.nin:
        if len(inputs) != ufunc.nin + 1 or out is not None:
            raise Unsupported("the wrong number of operands")
        inputs, out = inputs[:-1], inputs[-1]
    values, device = operands(inputs)
    dtypes = loop_dtypes(
        ufunc, None if dtype is None else np.dtype(dtype), *map(promotes_as, values)
    )
    value = map_elements(formula(ufunc, dtypes[0]), values, dtypes, device)
    return value if out is None else store(value, out)


def store(value: Array, out: Any) -> Array:
    """Put a ufunc's result in `out`."""
    (target,) = out if type(out) is tuple else (out,)
    device_of((value, target))
    dtype = writable(target).dtype
    if value.dtype != dtype:
        if not np.can_cast(value.dtype, dtype, "same_kind"):
            raise Unsupported(f"a {value.dtype} result in {dtype}")
        value = cast(value, dtype)
    both_masked = type(target) is Masked and type(value) is Masked
    if both_masked and common_mask((target, value)) is not None:
        if target._selection[0].shape != value._selection[0].shape:
            raise Unsupported("out= of another shape")
        target._selection, target._origins = value._selection, value._origins
    else:
        target._write(expand(value.uop, target._extents))
    return target  # type: ignore[no-any-return]


def cast(array: Array, dtype: DType) -> Array:
    build = partial(convert, dtype=dtype)
    return map_elements(build, (array,), (array.dtype,), device_of((array,)))


def outer(ufunc: np.ufunc, a: Any, b: Any, /, **options: Any) -> Array:
    a, b = arrays(a, b)
    return apply(ufunc, a[(..., *[None] * b.ndim)], b, **options)


@implements(np.divmod)
def _divmod(a: Any, b: Any, /) -> tuple[Array, Array]:
    return apply(np.floor_divide, a, b), apply(np.remainder, a, b)


IMPLEMENTATIONS.update({ufunc: partial(apply, ufunc) for ufunc in FORMULAS})
