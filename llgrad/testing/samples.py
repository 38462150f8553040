"""Seeded arrays of the values that compilers get wrong."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from llgrad.ir.dtype import DType, as_dtype, is_complex, is_float, real_dtype
from llgrad.ops.axes import integers
from llgrad.testing.estimates import Array, float_limits, paired

FLOATS = ("float32", "float64", "float16", "bfloat16")
INTEGERS = ("int32", "int64", "int8", "int16", "uint8", "uint16", "uint32", "uint64")
DTYPES = (*FLOATS, *INTEGERS, "bool")  # the real ones
COMPLEXES = ("complex64", "complex128")
KINDS = ("whole", "normal", "spiked", "awkward")

SPIKES = 3  # few, so that they leave most results of a reduction alone


def sample_array(
    shape: int | Sequence[int], dtype: Any, kind: str = "whole", seed: int = 0
) -> Array:
    """An array that depends only on the arguments.

    `kind` is "whole" for small whole numbers, whose sums are exact in any order; "normal" for
    a bell curve; "spiked" for whole numbers with a few extremes, such as NaN; or "awkward" for
    a mixture of extremes, small numbers and random bits.

    >>> sample_array([2, 3], "float32", "spiked").shape
    (2, 3)
    """
    if kind not in KINDS:
        raise ValueError(f"unknown kind {kind!r}: choose from {', '.join(KINDS)}")
    dtype, shape, random = as_dtype(dtype), integers((shape,)), np.random.default_rng(seed)
    if is_complex(dtype):
        seeds = random.integers(0, 2**32, 2).tolist()
        return paired(*[sample_array(shape, real_dtype(dtype), kind, each) for each in seeds])
    if dtype.kind == "b":
        return np.asarray(random.random(shape) < 0.5)
    if kind == "normal":
        values = np.asarray(random.standard_normal(shape))
        return (values if is_float(dtype) else np.asarray(40 * values, np.int64)).astype(dtype)
    low = 0 if dtype.kind == "u" else -3
    array = np.asarray(random.integers(low, low + 7, shape)).astype(dtype)
    flat, edges = array.reshape(-1), awkward_values(dtype)
    if kind == "spiked" and flat.size:
        extremes = edges[~np.isfinite(edges)] if is_float(dtype) else edges
        flat[random.integers(0, flat.size, SPIKES)] = random.choice(extremes, SPIKES)
    elif kind == "awkward":
        with np.errstate(invalid="ignore"):
            bits = np.frombuffer(random.bytes(flat.nbytes), dtype)
            bits = np.where(bits == bits, bits, flat)  # a signalling NaN's payload is unspecified
        choice = random.integers(0, 3, flat.size)
        flat[choice == 1] = bits[choice == 1]
        flat[choice == 2] = random.choice(edges, int((choice == 2).sum()))
    return array


def awkward_values(dtype: DType) -> Array:
    """A dtype's extremes, and the values at which operations have special cases."""
    if dtype.kind == "b":
        return np.array([False, True])
    if is_complex(dtype):
        parts = awkward_values(real_dtype(dtype))
        return paired(parts[:, None], parts).reshape(-1)
    if not is_float(dtype):
        info = np.iinfo(dtype)
        values = [0, 1, 2, info.bits - 1, info.bits, info.max // 2 + 1, info.max - 1, info.max]
        return np.array(values + ([-1, info.min + 1, info.min] if info.min else []), dtype)
    epsilon, smallest, largest = float_limits(dtype)
    sizes = [0, 1, 0.5, 1.5, 2.5, 1 + epsilon, 1 - epsilon / 2, 0.5 - epsilon / 4, 1 / epsilon + 1]
    sizes += [smallest, smallest / epsilon, largest, np.inf, 128, 256]
    sizes += [2.0**power for power in (31, 32, 63, 64) if 2.0**power < largest]
    return np.array([*sizes, *[-float(size) for size in sizes], np.nan]).astype(dtype)
