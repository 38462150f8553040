"""A Hypothesis strategy for arrays that are dense in awkward values."""

import numpy as np
from hypothesis import strategies as st


def any_values(dtype, shape):
    """Random bit patterns, mixed with small numbers and the dtype's extremes."""
    dtype = np.dtype(dtype)

    def build(seed):
        rng = np.random.default_rng(seed)
        if dtype.kind == "b":
            return rng.random(shape) < 0.5
        if dtype.kind == "f":
            limits = np.finfo(dtype)
            edges = [0.0, -0.0, np.inf, -np.inf, np.nan, limits.max, limits.smallest_subnormal]
        else:
            edges = [0, 1, np.iinfo(dtype).min, np.iinfo(dtype).max]
        bits = np.frombuffer(rng.bytes(np.prod(shape) * dtype.itemsize), dtype).reshape(shape)
        small = rng.integers(-9, 10, shape).astype(dtype)
        return rng.integers(0, 3, shape).choose(
            [bits, small, rng.choice(np.array(edges, dtype), shape)]
        )

    return st.integers(0, 2**32).map(build)
