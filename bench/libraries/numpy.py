"""NumPy. On float64 inputs, this is also the reference."""

from importlib import import_module

import numpy as np

from bench import loops, programs
from bench.cases import Case
from bench.libraries.base import EPSILON, Array, Formulas, Function


class NumPy(Formulas):
    xp = np
    version = np.__version__

    def workload(self, case: Case) -> Function | None:
        if not case.is_program:
            return super().workload(case)
        if case.arguments:
            return getattr(import_module("bench.field"), case.workload)
        return getattr(programs if hasattr(programs, case.workload) else loops, case.workload)

    def download(self, array: Array) -> np.ndarray:
        """A program's results are checked as one float64 vector."""
        if isinstance(array, tuple):
            return np.concatenate([np.ravel(part) for part in array], dtype=np.float64)
        return np.asarray(array)

    def softmax(self, x: Array) -> Array:
        powers = self.xp.exp(x - x.max(-1, keepdims=True))
        return powers / powers.sum(-1, keepdims=True)

    def layernorm(self, x: Array, weight: Array, bias: Array) -> Array:
        centred = x - x.mean(-1, keepdims=True)
        variance = (centred * centred).mean(-1, keepdims=True)
        return centred * (1 / self.xp.sqrt(variance + EPSILON)) * weight + bias

    def transpose(self, x: Array) -> Array:
        return np.ascontiguousarray(x.T)

    def dense(self, x: Array, weight: Array, bias: Array) -> Array:
        y = x @ weight.T + bias
        return y * self.normal_cdf(y)

    def conv(self, x: Array, weight: Array) -> Array:
        padded = np.pad(x, ((0, 0), (0, 0), (1, 1), (1, 1)))
        windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
        return np.einsum("nchwij,ocij->nohw", windows, weight, optimize=True)

    def attention(self, q: Array, k: Array, v: Array) -> Array:
        scores = q @ k.swapaxes(-1, -2) * q.shape[-1] ** -0.5
        causal = self.xp.tri(q.shape[-2], dtype=bool)
        return self.softmax(self.xp.where(causal, scores, -np.inf)) @ v
