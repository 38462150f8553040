"""The tensor stage, evaluated with NumPy. It shares no code with the compiler that it checks."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from llgrad.ir.dtype import FLOAT64, is_complex, is_float
from llgrad.ir.graph import toposort
from llgrad.ir.ops import ELEMENTWISE, MOVEMENT, TRANSPARENT, WINOGRAD, Op, Region
from llgrad.ir.uop import UOp
from llgrad.lower.composite import expansion, operands_of
from llgrad.lower.fourier import transform_of
from llgrad.tensor import Tensor
from llgrad.testing.complexes import combined
from llgrad.testing.estimates import EITHER_ZERO, UNKNOWN, Array, Estimate, float_limits
from llgrad.testing.fourier import transformed
from llgrad.testing.pointwise import function_of, pointwise
from llgrad.testing.procedures import has_reference, reference

# Combines an array's elements in some groups, with a ufunc.
Fold = Callable[[Any, Array], Array]

WINOGRAD_GROWTH = 9  # a result is the sum of this many transformed products
_GRAINS = (1, 16, 256)  # sums of multiples of their reciprocals can be exact in any order


def interpret(value: Tensor | UOp) -> Array:
    """A tensor's value, worked out from its pending graph with NumPy. Nothing is compiled.

    >>> interpret(Tensor([1, 2]) * 2)
    array([2, 4])
    """
    node = value.uop if isinstance(value, Tensor) else value
    if not isinstance(node, UOp):
        raise TypeError(f"interpret takes a Tensor or a UOp, not {type(value).__name__}")
    return np.array(Interpreter().estimate(node).value, order="C")


class Interpreter:
    """Evaluates nodes to estimates, and remembers each."""

    def __init__(self) -> None:
        self._known: dict[UOp, Estimate] = {}

    def pending(self, root: UOp) -> list[UOp]:
        """The nodes that `estimate` would evaluate, sources first."""
        order = toposort(root, sources=lambda node: () if node in self._known else _sources(node))
        return [node for node in order if node not in self._known]

    def estimate(self, root: UOp) -> Estimate:
        with np.errstate(all="ignore"):
            for node in self.pending(root):
                self._known[node] = self._evaluate(node, [self._known[x] for x in _sources(node)])
        return self._known[root]

    def _evaluate(self, node: UOp, src: list[Estimate]) -> Estimate:
        op, shape = node.op, _extents(node.shape)
        if node.buffer is not None:
            return Estimate(node.buffer.numpy().reshape(shape))
        if op is Op.CONST:
            return Estimate(np.array(node.arg, node.dtype))
        if op is Op.IOTA:
            return Estimate(np.arange(math.prod(shape)).astype(node.dtype).reshape(shape))
        if op is Op.NE and node.src[0] is node.src[1]:  # a test for NaN, which rounding can't sway
            unknown = np.where(src[0].radius == UNKNOWN, UNKNOWN, 0)
            return Estimate.within(np.asarray(src[0].value != src[0].value), unknown)
        if op is Op.CAST and node.dtype.itemsize == 2 and is_float(node.dtype):
            src = [self._with_rounded_weights(node, src[0])]
        if op in ELEMENTWISE:
            return pointwise(op, node.dtype, src)
        if op is Op.CHECK and not src[1].value:
            raise IndexError(node.arg)
        if transform_of(node):
            return transformed(node, src[0])
        if has_reference(node):
            return reference(node, src)
        if op in TRANSPARENT or op in (Op.CHECK, Op.CONTIGUOUS, Op.COMPOSITE):
            return src[0]
        if op in MOVEMENT or op is Op.CONCAT:
            return _moved(lambda *arrays: _move(node, arrays), src)
        if op is Op.GATHER:
            return _gather(src[0], src[1:])
        if op is Op.UPDATE:
            return _update(node.arg.combine, *src)
        if op is Op.ARGSORT:
            unknown = np.where(src[0].radius.any(-1, keepdims=True), UNKNOWN, 0)
            return Estimate.within(np.argsort(src[0].value, kind="stable"), unknown)
        if op in (Op.REDUCE, Op.SCAN):
            return self._reduce(node, src[0])
        raise ValueError(f"{op} is not an operation of the tensor stage")

    def _with_rounded_weights(self, cast: UOp, x: Estimate) -> Estimate:
        """If attention's result is rounded to halves, tensor cores round its weights too."""
        total = cast.src[0]
        while total.op in (Op.RESHAPE, Op.COMPOSITE) and len(_sources(total)) == 1:
            (total,) = _sources(total)
        if total.op is not Op.REDUCE or not _sources(total) or total.src[0].op is not Op.MUL:
            return x
        if all(part.op is not Op.EXP for part in toposort(total, sources=_sources)):
            return x
        sizes = abs(self._known[total.src[0]].value.astype(FLOAT64)).sum(total.arg.axes)
        error = float_limits(cast.dtype)[0] * np.where(np.isfinite(sizes), sizes, 0)
        return Estimate.within(x.value, x.radius + error.reshape(x.value.shape))

    def _reduce(self, node: UOp, x: Estimate) -> Estimate:
        """An FMA neither rounds a product nor lets it overflow, so the factors matter."""
        terms = node.src[0]
        while _sources(terms) and terms.op in (MOVEMENT | TRANSPARENT) - {Op.PAD}:
            terms = terms.src[0]
        if terms.op is not Op.MUL or not _sources(terms) or not is_float(node.dtype):
            return _combine(node.arg.combine, x, _folding(node), _grain_of(x.value))
        first, second = (self._known[factor].value for factor in terms.src)
        sizes = [abs(factor[np.isfinite(factor)]).max(initial=0) for factor in (first, second)]
        if np.isinf(sizes[0] * sizes[1]):
            x = Estimate.within(x.value, np.where(np.isinf(x.value), UNKNOWN, x.radius))
        grain = _grain_of(first) * _grain_of(second)
        total = _combine(node.arg.combine, x, _folding(node), grain)
        if node.src[0].arg != WINOGRAD:
            return total
        slack = _winograd_slack([self._known[x] for x in terms.src], node.arg.axes, grain)
        return Estimate.within(total.value, total.radius + np.where(slack > 0, slack, 0))


def _sources(node: UOp) -> tuple[UOp, ...]:
    if node.buffer is not None:
        return ()
    if has_reference(node) or transform_of(node):
        return operands_of(node)
    if node.op is Op.COMPOSITE:
        return (expansion(node, operands_of(node)),)
    return node.src[:1] if node.op in TRANSPARENT else node.src


def _extents(shape: Sequence[Any]) -> tuple[int, ...]:
    if not all(isinstance(extent, int) for extent in shape):
        raise ValueError(f"shape {shape} has no value until it runs")
    return tuple(shape)


def _moved(move: Callable[..., Array], src: Sequence[Estimate]) -> Estimate:
    """Elements that only change places take their slack with them."""
    value = np.asarray(move(*[x.value for x in src]))
    if all(x.slack is None for x in src):
        return Estimate(value)
    return Estimate.within(value, np.asarray(move(*[x.radius for x in src])))


def _move(node: UOp, arrays: Sequence[Array]) -> Array:
    op, arg, x = node.op, node.arg, arrays[0]
    if op is Op.RESHAPE:
        return x.reshape(arg)
    if op is Op.EXPAND:
        return np.broadcast_to(x, arg)
    if op is Op.PERMUTE:
        return x.transpose(arg)
    if op is Op.CONCAT:
        return np.concatenate(arrays, arg)
    if op is Op.SLICE:
        return np.asarray(x[np.ix_(*_places(arg, arg.shape))])
    if op is Op.PAD:
        places = _places(arg, x.shape)
        inside = [(at >= 0) & (at < extent) for at, extent in zip(places, arg.shape)]
        padded = np.full(arg.shape, arrays[1], x.dtype)
        padded[np.ix_(*[at[keep] for at, keep in zip(places, inside)])] = x[np.ix_(*inside)]
        return padded
    if not math.prod(_extents(node.shape)):
        return np.empty(_extents(node.shape), x.dtype)
    windows = sliding_window_view(x, (arg.size - 1) * arg.dilation + 1, arg.axis)
    starts = (slice(None),) * arg.axis + (slice(None, None, arg.stride),)
    return np.asarray(windows[starts][..., :: arg.dilation])


def _places(region: Region, counts: Sequence[int]) -> list[Array]:
    starts = _extents(region.starts)
    return [start + step * np.arange(n) for start, step, n in zip(starts, region.steps, counts)]


def _gather(x: Estimate, indices: Sequence[Estimate]) -> Estimate:
    if not x.value.size:
        return Estimate(np.zeros(np.broadcast(*[i.value for i in indices]).shape, x.value.dtype))
    where = tuple([np.clip(i.value, 0, n - 1) for i, n in zip(indices, x.value.shape)])
    result = _moved(lambda array: array[where], [x])
    return Estimate.within(
        result.value, np.asarray(sum([i.radius for i in indices], result.radius))
    )


def _update(combine: Op | None, old: Estimate, positions: Estimate, new: Estimate) -> Estimate:
    shape, size, at = old.value.shape, old.value.size, positions.value.reshape(-1)
    if positions.slack is not None:
        return Estimate.within(old.value, np.array(UNKNOWN))

    def join(first: Array, second: Array) -> Array:
        return np.append(first, np.broadcast_to(second, positions.value.shape))

    def fold(ufunc: Any, array: Array) -> Array:
        result = array[:size].copy()
        ufunc.at(result, at, array[size:])
        return result.reshape(shape)

    every = _moved(join, [old, new])
    if combine is not None:
        return _combine(combine, every, fold, _grain_of(every.value))
    latest = fold(np.maximum, np.arange(every.value.size))
    return _moved(lambda array: array[latest], [every])


def _folding(node: UOp) -> Fold:
    axes = node.arg.axes

    def fold(ufunc: Any, x: Array) -> Array:
        if node.op is Op.SCAN:
            return np.asarray(ufunc.accumulate(x, axes[0], x.dtype))
        if x.size or ufunc.identity is not None:
            return np.asarray(ufunc.reduce(x, axes, x.dtype, keepdims=True))
        if x.dtype.kind in "iu":
            ends: Any = (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
        else:
            ends = (False, True) if x.dtype.kind == "b" else (-np.inf, np.inf)
        return np.full(_extents(node.shape), ends[ufunc is np.minimum], x.dtype)

    return fold


def _grain_of(x: Array) -> float:
    """A number that makes every finite element whole when it multiplies it, or infinity."""
    if not is_float(x.dtype):
        return 1
    finite = x[np.isfinite(x)].astype(FLOAT64)
    return next((g for g in _GRAINS if (np.rint(finite * g) == finite * g).all()), math.inf)


def _combine(combine: Op, x: Estimate, fold: Fold, grain: float) -> Estimate:
    """A reduction, a scan or a scatter, with the slack of combining in any order."""
    ufunc, dtype = function_of(combine), x.value.dtype
    if is_complex(dtype):
        return combined(combine, x, fold, lambda y: _combine(combine, y, fold, _grain_of(y.value)))
    widest = np.zeros(()) if x.slack is None else np.maximum(fold(np.maximum, x.slack), 0)
    if not is_float(dtype):
        return Estimate.within(fold(ufunc, x.value), widest)
    wide = x.value.astype(FLOAT64)
    value = fold(ufunc, wide)
    if combine in (Op.MAX, Op.MIN):
        slack = widest
    else:
        rounding = _sum_slack if combine is Op.ADD else _product_slack
        slack = rounding(x, wide, fold, np.where(widest > EITHER_ZERO, math.inf, grain))
        slack = np.where(np.isnan(slack) | (widest == UNKNOWN), UNKNOWN, slack)
    if (zeros := value == 0).any():
        negative = (wide == 0) & np.signbit(wide)
        # A sum is -0 only if all its terms are, and then it depends on what it starts from.
        unsigned = fold(np.minimum if combine is Op.ADD else np.maximum, negative) | (widest > 0)
        slack = np.maximum(slack, np.where(zeros & unsigned, EITHER_ZERO, 0))
    return Estimate.within(value.astype(dtype), slack)


def _sum_slack(x: Estimate, wide: Array, fold: Fold, grain: Array) -> Array:
    epsilon, smallest, largest = float_limits(x.value.dtype)
    inherited = np.zeros(()) if x.slack is None else fold(np.add, x.slack)
    size = fold(np.add, np.where(np.isfinite(wide), abs(wide), 0)) + inherited
    if (exact := size * grain * epsilon <= 1).all():
        return np.zeros(())
    count = fold(np.add, np.broadcast_to(1.0, wide.shape))
    slack = inherited + (count + 1) * (epsilon * size + 2 * smallest)
    return np.where(exact, 0, np.where(size + slack > largest, UNKNOWN, slack))


def _winograd_slack(factors: Sequence[Estimate], axes: tuple[int, ...], grain: float) -> Array:
    """The error of Winograd's method, which multiplies each pixel of a window by each weight of its
    channel."""
    epsilon = float_limits(factors[0].value.dtype)[0]
    pixels, taps = (
        (abs(x.value.astype(FLOAT64)) + x.radius).sum((-2, -1), keepdims=True) for x in factors
    )
    terms = np.nan_to_num(pixels * taps, posinf=0)
    size = WINOGRAD_GROWTH * terms.sum(axes, keepdims=True)
    is_exact = all(x.slack is None for x in factors) & (size * grain * epsilon <= 1)
    return np.where(is_exact, 0, (terms.shape[axes[0]] + WINOGRAD_GROWTH) * epsilon * size)


def _product_slack(x: Estimate, wide: Array, fold: Fold, grain: Array) -> Array:
    epsilon, smallest, largest = float_limits(x.value.dtype)
    size = np.where(np.isfinite(wide), abs(wide), 1)
    # Whatever the order, each partial product is zero or lies between these.
    most = fold(np.multiply, np.maximum(size + x.radius, 1))
    least = fold(np.multiply, np.where(size == 0, 1, np.minimum(size, 1)))
    count = fold(np.add, np.broadcast_to(1.0, wide.shape))
    above = fold(np.multiply, size + x.radius)
    slack = above - fold(np.multiply, size) + (count + 1) * (epsilon * above + 2 * smallest)
    unsafe = (2 * most > largest) | (least * epsilon < 2 * smallest)
    if x.slack is not None:
        unsafe |= ~np.isfinite(fold(np.multiply, wide))
    return np.where((grain == 1) & (most * epsilon <= 1), 0, np.where(unsafe, UNKNOWN, slack))
