"""Matrix products, einsum and norms."""

import math
import string
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from llgrad.engine.device import Device
from llgrad.ir.dtype import FLOAT64, is_inexact, real_dtype
from llgrad.ir.uop import TRUE, UOp
from llgrad.numpy.base import Array, Unsupported, fresh, result
from llgrad.numpy.dispatch import deliver, implements
from llgrad.numpy.formulas import FORMULAS
from llgrad.numpy.masked import map_elements
from llgrad.numpy.operands import (
    arrays,
    as_array,
    common_dtype,
    device_of,
    integers,
    one_axis,
    some_axes,
)
from llgrad.numpy.reductions import reduced
from llgrad.numpy.shapes import diagonal, ravel
from llgrad.numpy.ufuncs import apply, store
from llgrad.ops import contraction, linalg, reductions
from llgrad.ops.axes import Axes
from llgrad.ops.elementwise import safe_root, squared_size, widen
from llgrad.ops.movement import (
    expand,
    flatten,
    flip,
    move_axis,
    pad,
    window,
)
from llgrad.ops.wrappers import with_gradient
from llgrad.transforms.mode import mode


def _promoted(*values: Any) -> tuple[list[UOp], Device]:
    given = arrays(*values)
    dtype = common_dtype(given)
    return [a.uop.cast(dtype) for a in given], given[0]._cell.device


@implements(np.matmul, np.linalg.matmul)
def matmul(a: Any, b: Any, /, out: Any = None) -> Array:
    (x, y), device = _promoted(a, b)
    product = result(linalg.product(x, y), device)
    (out,) = out if type(out) is tuple else (out,)
    if out is not None and out.shape != product.shape:
        raise Unsupported("out= of another shape")
    return product if out is None else store(product, out)


@implements(np.tensordot, np.linalg.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Array:
    (x, y), device = _promoted(a, b)
    if not isinstance(axes, tuple | list):
        (count,) = integers(axes)
        axes = range(-count, 0), range(count)
    left, right = (
        normalize_axis_tuple(integers(k), len(n.shape)) for k, n in zip(axes, (x, y), strict=True)
    )
    if [x.shape[k] for k in left] != [y.shape[k] for k in right]:
        raise Unsupported("extents that differ")
    letters = iter(string.ascii_letters)
    first = [next(letters) for _ in x.shape]
    second = [
        first[left[right.index(k)]] if k in right else next(letters) for k in range(len(y.shape))
    ]
    kept = [label for label in first + second if (label in first) != (label in second)]
    formula = f"{''.join(first)},{''.join(second)}->{''.join(kept)}"
    return fresh(contraction.einsum(formula, (x, y)), device)


@implements(np.dot)
def dot(a: Any, b: Any, out: Any = None) -> Array:
    a, b = arrays(a, b)
    if out is not None and not (isinstance(out, Array) and out._view is None and out.ndim):
        raise Unsupported("out= that is a view")
    if not a.ndim or not b.ndim:
        return deliver(apply(np.multiply, a, b), out)
    return deliver(matmul(a, b) if b.ndim <= 2 else tensordot(a, b, (-1, -2)), out)


@implements(np.inner)
def _inner(a: Any, b: Any, /) -> Array:
    a, b = arrays(a, b)
    return tensordot(a, b, (-1, -1))[()] if a.ndim and b.ndim else apply(np.multiply, a, b)


@implements(np.vdot)
def _vdot(a: Any, b: Any, /) -> Array:
    (x, y), device = _promoted(a, b)
    return result(contraction.matmul(flatten(x.conj()), flatten(y)), device)


@implements(np.vecdot, np.linalg.vecdot)
def _vecdot(a: Any, b: Any, /, *, axis: Any = -1) -> Array:
    nodes, device = _promoted(a, b)
    x, y = (move_axis(n, one_axis(axis, len(n.shape)), len(n.shape) - 1) for n in nodes)
    if x.shape[-1] != y.shape[-1]:
        raise Unsupported("extents that differ")
    last = max(len(x.shape), len(y.shape)) - 1
    return result(contraction.contract(x.conj(), y, (last,)).cast(x.dtype), device)


@implements(np.outer)
def _outer(a: Any, b: Any, out: Any = None) -> Array:
    a, b = map(ravel, arrays(a, b))
    return apply(np.multiply, a[:, None], b, out=out)


@implements(np.einsum)
def _einsum(formula: Any, /, *operands: Any, out: Any = None, optimize: Any = False) -> Array:
    """`np.einsum`. It ignores `optimize`, since it always orders the products by their cost."""
    if not isinstance(formula, str):
        raise Unsupported("lists of axes")
    nodes, device = _promoted(*operands)
    inputs, arrow, output = formula.partition("->")
    if arrow and "..." in inputs and "..." not in output:
        raise Unsupported("an ellipsis that is summed")
    node = contraction.einsum(formula, nodes)
    labels = [set(filter(str.isalpha, text)) for text in (inputs, output)]
    repeats = sum(map(str.isalpha, inputs)) > len(labels[0])
    if (
        len(nodes) == 1
        and out is None
        and node.shape
        and (labels[0] == labels[1] if arrow else not repeats)
    ):
        raise Unsupported("a result that is a view")
    return deliver(result(node, device), out)


@implements(np.trace)
def trace(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1, dtype: Any = None) -> Array:
    return diagonal(a, offset, axis1, axis2).sum(-1, dtype)  # type: ignore[no-any-return]


@implements(np.cross)
def _cross(a: Any, b: Any) -> Array:
    a, b = arrays(a, b)
    if a.shape[-1] != 3 or b.shape[-1] != 3:
        raise Unsupported("vectors that don't have 3 elements")
    parts = [a[..., j] * b[..., k] - a[..., k] * b[..., j] for j, k in ((1, 2), (2, 0), (0, 1))]
    return np.stack(parts, -1)  # type: ignore[return-value]


def _slide(x: UOp, taps: UOp, mode: Any, device: Device) -> Array:
    """The correlation of two vectors, of which `taps` is no longer than `x`."""
    (size,) = integers(taps.shape)
    halves = (size // 2, (size - 1) // 2)
    widths = {"valid": (0, 0), "same": halves, "full": (size - 1, size - 1)}[mode]
    windows = window(pad(x, [widths]), 0, size)
    if any(widths):  # the padding must add nothing, even against an infinite tap
        inside = window(pad(expand(TRUE, x.shape), [widths], fill=False), 0, size)
        taps = inside.where(taps, 0)
    return fresh(contraction.contract(windows, taps, (1,)).cast(x.dtype), device)


@implements(np.convolve)
def _convolve(a: Any, v: Any, mode: Any = "full") -> Array:
    nodes, device = _promoted(a, v)
    x, taps = sorted(nodes, key=lambda node: -integers(node.shape)[0])
    (_,) = x.shape
    return _slide(x, flip(taps, (0,)), mode, device)


@implements(np.correlate)
def _correlate(a: Any, v: Any, mode: Any = "valid") -> Array:
    (x, taps), device = _promoted(a, v)
    if len(x.shape) != 1 or x.shape < taps.shape:
        raise Unsupported("a second operand that is longer")
    return _slide(x, taps.conj(), mode, device)


def _length(x: UOp, axes: Axes, counted: UOp | None) -> UOp:
    wide = widen(x if counted is None else counted.where(x, 0))
    return safe_root(reductions.total(squared_size(wide), axes)).cast(real_dtype(x.dtype))


def _raised(sizes: Array, exponent: float) -> Array:
    """A power within a norm. As in PyTorch, no gradient passes through 0 or infinity."""

    def build(x: UOp) -> UOp:
        value = FORMULAS[np.power](x, x.like(exponent))
        return value if exponent == 1 else with_gradient(value, (x,), _raised_gradient, exponent)

    return map_elements(build, (sizes,), (sizes.dtype,), device_of((sizes,)))


def _raised_gradient(node: UOp, gradient: UOp, exponent: float) -> tuple[UOp]:
    x = node.src[1]
    is_end = x.eq(0) | x.eq(math.inf)
    inside = is_end.where(1, x) if mode.records else x  # or a second derivative would be NaN
    slope = FORMULAS[np.power](inside, x.like(exponent - 1))
    return (is_end.where(0, gradient * exponent * slope),)


@implements(np.linalg.vector_norm)
def vector_norm(x: Any, /, *, axis: Any = None, keepdims: Any = False, ord: Any = 2) -> Array:
    x = as_array(x)
    x = x if is_inexact(x.dtype) else x.astype(FLOAT64)
    if ord == 2:
        return reduced(_length, x, axis, keepdims)
    if ord in (math.inf, -math.inf):
        return (abs(x).max if ord > 0 else abs(x).min)(axis, keepdims=keepdims)  # type: ignore[no-any-return]
    terms = (
        np.not_equal(x, 0).astype(real_dtype(x.dtype)) if ord == 0 else _raised(abs(x), float(ord))
    )
    total: Array = terms.sum(axis, keepdims=keepdims)
    return total if ord in (0, 1) else _raised(total, 1 / float(ord))


@implements(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Array:
    count = len(some_axes(axis, (x := as_array(x)).ndim))
    if x.ndim == 2 and axis is None and not keepdims and ord in (2, -2, "nuc"):
        values = np.linalg.svdvals(x)
        return values.sum() if ord == "nuc" else values[0 if ord == 2 else -1]  # type: ignore[no-any-return]
    if (ord is None and (axis is None or count in (1, 2))) or (count == 2 and ord == "fro"):
        ord = 2
    elif count != 1 or isinstance(ord, str):
        raise Unsupported(f"ord={ord!r} of a matrix")
    return vector_norm(x, axis=axis, keepdims=keepdims, ord=ord)
