"""Numba: `prange` loops with fast-math. Its matrix products would only call NumPy's BLAS."""

import numba
import numpy as np
from numba import prange

from bench import loops
from bench.cases import Case
from bench.libraries.base import (
    CUBIC,
    EPSILON,
    RATE,
    ROOT_TWO_OVER_PI,
    VOLATILITY,
    Array,
    Function,
    Library,
)

parallel = numba.njit(parallel=True, fastmath=True, cache=True, error_model="numpy")
serial = numba.njit(fastmath=True, cache=True, error_model="numpy")

TILE = 32  # rows transposed together: their cache lines stay in the first level

# A bare constant would widen float32 to float64, so each is cast to `real`, the inputs' type.


@serial
def _normal_cdf(x: Array, real: Array) -> Array:
    return real(0.5) * (real(1) + np.tanh(real(ROOT_TWO_OVER_PI) * (x + real(CUBIC) * x * x * x)))


@parallel
def _colsum(x: Array, threads: int) -> Array:
    rows, columns = x.shape
    partial = np.empty((threads, columns), x.dtype)
    for thread in prange(threads):
        total = np.zeros(columns, x.dtype)
        for i in range(rows * thread // threads, rows * (thread + 1) // threads):
            for j in range(columns):
                total[j] += x[i, j]
        partial[thread] = total
    return partial.sum(0)


class Numba(Library):
    version = numba.__version__

    def workload(self, case: Case) -> Function | None:
        """A scalar loop gets a plain `njit`, as its author would give it."""
        if case.is_program and hasattr(loops, case.workload):
            return numba.njit(getattr(loops, case.workload))
        return super().workload(case)

    @staticmethod
    @parallel
    def chain(x: Array, y: Array) -> Array:
        return np.tanh(x * y + x.dtype.type(1)) * np.exp(-x * x) + y

    @staticmethod
    @parallel
    def options(spot: Array, strike: Array, years: Array) -> Array:
        real, out = spot.dtype.type, np.empty_like(spot)
        for i in prange(len(out)):
            spread = real(VOLATILITY) * np.sqrt(years[i])
            d = (np.log(spot[i] / strike[i]) + real(RATE + VOLATILITY**2 / 2) * years[i]) / spread
            discounted = strike[i] * np.exp(real(-RATE) * years[i])
            out[i] = spot[i] * _normal_cdf(d, real) - discounted * _normal_cdf(d - spread, real)
        return out

    @staticmethod
    @parallel
    def axpy(x: Array, y: Array) -> Array:
        return x.dtype.type(2.5) * x + y

    @staticmethod
    @parallel
    def sum(x: Array) -> Array:
        total = x.dtype.type(0)
        for i in prange(len(x)):
            total += x[i]
        return np.full((), total, x.dtype)

    def colsum(self, x: Array) -> Array:
        return _colsum(x, numba.get_num_threads())

    @staticmethod
    @parallel
    def softmax(x: Array) -> Array:
        real, out = x.dtype.type, np.empty_like(x)
        for i in prange(len(x)):
            largest, total = x[i, 0], real(0)
            for j in range(x.shape[1]):
                largest = max(largest, x[i, j])
            for j in range(x.shape[1]):
                out[i, j] = np.exp(x[i, j] - largest)
                total += out[i, j]
            for j in range(x.shape[1]):
                out[i, j] /= total
        return out

    @staticmethod
    @parallel
    def layernorm(x: Array, weight: Array, bias: Array) -> Array:
        real, out, columns = x.dtype.type, np.empty_like(x), x.shape[1]
        for i in prange(len(x)):
            total, squares = real(0), real(0)
            for j in range(columns):
                total += x[i, j]
            mean = total / real(columns)
            for j in range(columns):
                squares += (x[i, j] - mean) * (x[i, j] - mean)
            scale = real(1) / np.sqrt(squares / real(columns) + real(EPSILON))
            for j in range(columns):
                out[i, j] = (x[i, j] - mean) * scale * weight[j] + bias[j]
        return out

    @staticmethod
    @parallel
    def transpose(x: Array) -> Array:
        rows, columns = x.shape
        out = np.empty((columns, rows), x.dtype)
        for block in prange(-(-rows // TILE)):
            for j in range(columns):
                for i in range(block * TILE, min(block * TILE + TILE, rows)):
                    out[j, i] = x[i, j]
        return out

    @staticmethod
    @parallel
    def stencil(x: Array) -> Array:
        fifth, out = x.dtype.type(0.2), np.empty((x.shape[0] - 2, x.shape[1] - 2), x.dtype)
        for i in prange(len(out)):
            above, row, below = x[i], x[i + 1], x[i + 2]
            for j in range(out.shape[1]):
                out[i, j] = fifth * (row[j + 1] + above[j + 1] + below[j + 1] + row[j] + row[j + 2])
        return out

    @staticmethod
    @parallel
    def nearest(queries: Array, points: Array) -> Array:
        real, out = points.dtype.type, np.empty(len(queries), points.dtype)
        for i in prange(len(queries)):
            least = real(np.finfo(points.dtype).max)
            for j in range(len(points)):
                distance = real(0)
                for axis in range(points.shape[1]):
                    difference = queries[i, axis] - points[j, axis]
                    distance += difference * difference
                least = min(least, distance)
            out[i] = least
        return out

    @staticmethod
    @parallel
    def gemv(a: Array, x: Array) -> Array:
        out = np.empty(len(a), a.dtype)
        for i in prange(len(a)):
            total = a.dtype.type(0)
            for j in range(len(x)):
                total += a[i, j] * x[j]
            out[i] = total
        return out

    @staticmethod
    @serial
    def tiny(x: Array, y: Array) -> Array:
        return x * y + x.dtype.type(1)
