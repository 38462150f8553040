"""How far a result may be from that of a reference function, of which nothing else is known."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from llgrad.ir.dtype import FLOAT64, DType, is_complex, is_float
from llgrad.testing.estimates import UNKNOWN, Array, Estimate, float_limits, paired

Reference = Callable[..., Any]

PROBES = 4  # evaluations that estimate how much a result depends on its operands' last bits


def evaluate(reference: Reference, arrays: Sequence[Array]) -> Any:
    """Call the reference on copies of the arrays, since it may write to them."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return reference(*[array.copy() for array in arrays])


def may_overflow(arrays: Sequence[Array], result: Array) -> bool:
    """Whether the order of a reduction can decide if a partial result is finite."""
    return _reduction_length(arrays, result) > 1 and any(map(_is_huge, arrays))


def _reduction_length(arrays: Sequence[Array], result: Array) -> float:
    """At least how many elements of an operand go into each result."""
    return max(1, *[array.size / max(result.size, 1) for array in arrays])


def _is_huge(array: Array) -> bool:
    if is_complex(array.dtype):
        return _is_huge(_pairs(array))
    if not is_float(array.dtype):
        return False
    sizes = abs(array[np.isfinite(array)].astype(FLOAT64))
    return bool(sizes.max(initial=0) > math.sqrt(float_limits(array.dtype)[2]))


def is_close(
    actual: Array, expected: Array, reference: Reference, arrays: list[Array], ulps: float
) -> Array:
    """Which elements are near the reference in their own precision, or near it in float64."""
    if any(split := [is_complex(x.dtype) for x in arrays]):

        def of_pairs(*operands: Array) -> Any:
            return reference(
                *[paired(x[..., 0], x[..., 1]) if z else x for x, z in zip(operands, split)]
            )

        real = [_pairs(x) if z else x for x, z in zip(arrays, split)]
        return is_close(actual, expected, of_pairs, real, ulps)
    if "c" in (actual.dtype.kind, expected.dtype.kind):
        in_pairs: Reference = lambda *operands: _pairs(np.asarray(reference(*operands)))
        parts = is_close(_pairs(actual), _pairs(expected), in_pairs, arrays, ulps)
        return np.asarray(parts.all(-1))
    if not is_float(expected.dtype):  # the first comparison may round a large integer
        return np.asarray((actual == expected) & (actual.astype(expected.dtype) == expected))
    ulps *= 1 + math.log2(_reduction_length(arrays, expected))
    floats: list[DType] = [x.dtype for x in arrays if is_float(x.dtype)]
    floats = floats or [x.dtype for x in (actual, expected) if is_float(x.dtype)]
    epsilon, smallest, largest = max(map(float_limits, floats))
    wide = [x.astype(FLOAT64) if is_float(x.dtype) else x for x in arrays]
    exact = np.asarray(evaluate(reference, wide)).astype(FLOAT64)
    # Probes go much further than one place and are scaled back, so that a jump counts for little.
    random, reach, moved = np.random.default_rng(0), math.sqrt(epsilon), np.zeros(exact.shape)
    for _ in range(PROBES):
        nudged = [
            np.asarray(x * (1 + reach * random.uniform(-1, 1, x.shape))) if is_float(x.dtype) else x
            for x in wide
        ]
        change = abs(np.asarray(evaluate(reference, nudged)) - exact)
        moved = np.maximum(moved, np.where(np.isfinite(change), change, 0))
    slack = ulps * (epsilon * (abs(exact) + moved / reach) + smallest)
    slack = np.where(slack < UNKNOWN, slack, 0) + np.finfo(FLOAT64).smallest_subnormal
    rounded = np.where(abs(exact) > largest, exact * np.inf, exact)
    got = actual.astype(FLOAT64)
    accepted = [Estimate(x.astype(FLOAT64), slack).admits(got) for x in (expected, exact, rounded)]
    return np.asarray(np.any(accepted, axis=0))


def _pairs(array: Array) -> Array:
    return np.stack([array.real, array.imag], -1)
