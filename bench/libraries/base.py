"""What the benchmark needs of a library, and the formulas that most of them spell alike."""

import resource
import sys
from collections.abc import Callable
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np

from bench import library
from bench.cases import Case
from bench.suites import PROMPT

Array = Any  # the library's own array type
Function = Callable[..., Array]

RATE, VOLATILITY = 0.02, 0.3  # of the options
ROOT_TWO_OVER_PI, CUBIC = 0.7978845608028654, 0.044715  # of the tanh form of the normal CDF
EPSILON = 1e-5  # of layer and batch norm
SGD_RATE, ADAM_RATE, GPT_RATE = 0.1, 1e-3, 1e-4
TUNING_RATE = 1e-6  # at much more, a seeded ResNet-50's losses in float32 leave those in float64
DECODED = 64  # positions after the prompt, which decoding goes through again and again


def decoding(model: Function) -> Function:
    """A function that gives a language model each token at the next position."""
    positions = cycle(range(PROMPT, PROMPT + DECODED))
    return lambda token: model(token, next(positions))


class Unsupported(Exception):
    """The library has no ordinary way to write a workload."""


class Library:
    """A workload is the method of that name.

    A training workload takes the weights, and returns a function from a batch and its labels to
    the loss, which updates them. A model takes no arrays, and returns the function to time.
    """

    version = ""
    precision = "float32"  # of the weights that a model makes

    def __init__(self, device: str) -> None:
        self.device = device

    def bind(self, case: Case, inputs: list[np.ndarray]) -> Callable[[], Array]:
        """The call to time."""
        function = self.workload(case)
        if function is None:
            raise Unsupported
        arguments = [self.upload(array) for array in inputs]
        if case.settings:
            function = partial(function, **dict(case.settings))
        if case.is_model:
            return partial(function(), *arguments)
        if case.trains:
            return partial(function(*arguments[2:]), *arguments[:2])
        return partial(self.compile(self.on_views(function, case.transposed)), *arguments)

    def workload(self, case: Case) -> Function | None:
        return getattr(self, case.workload, None)

    def on_views(self, function: Function, transposed: tuple[int, ...]) -> Function:
        """Make `function` take some of its operands as transposed views."""
        if not transposed:
            return function
        return lambda *xs: function(*[x.T if i in transposed else x for i, x in enumerate(xs)])

    def upload(self, array: np.ndarray) -> Array:
        return array

    def download(self, array: Array) -> np.ndarray:
        return np.asarray(array)

    def compile(self, function: Function) -> Function:
        return function

    def synchronize(self) -> None:
        """Wait for the work that calls have queued."""

    def reset(self) -> None:
        """Forget the last case, so that it can't influence how the next is compiled."""

    def kernels_compiled(self) -> int | None:
        return None

    def peak_bytes(self) -> int:
        """The most memory that the process has had, on its device."""
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


class Formulas(Library):
    """Workloads in NumPy's spelling, over the functions of `xp`."""

    xp: Any

    def workload(self, case: Case) -> Function | None:
        own, xp = super().workload(case), self.xp
        if own or not (shared := getattr(library, case.workload, None)):
            return own
        return lambda *arguments: shared(xp, *arguments)

    def chain(self, x: Array, y: Array) -> Array:
        return self.xp.tanh(x * y + 1) * self.xp.exp(-x * x) + y

    def normal_cdf(self, x: Array) -> Array:
        return 0.5 * (1 + self.xp.tanh(ROOT_TWO_OVER_PI * (x + CUBIC * x * x * x)))

    def options(self, spot: Array, strike: Array, years: Array) -> Array:
        spread = VOLATILITY * self.xp.sqrt(years)
        d = (self.xp.log(spot / strike) + (RATE + VOLATILITY**2 / 2) * years) / spread
        discounted = strike * self.xp.exp(-RATE * years)
        return spot * self.normal_cdf(d) - discounted * self.normal_cdf(d - spread)

    def axpy(self, x: Array, y: Array) -> Array:
        return 2.5 * x + y

    def sum(self, x: Array) -> Array:
        return x.sum()

    def colsum(self, x: Array) -> Array:
        return x.sum(0)

    def stencil(self, x: Array) -> Array:
        return 0.2 * (x[1:-1, 1:-1] + x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:])

    def squared_distances(self, queries: Array, points: Array) -> Array:
        difference = queries[:, None, :] - points[None, :, :]
        return (difference * difference).sum(-1)

    def nearest(self, queries: Array, points: Array) -> Array:
        return self.squared_distances(queries, points).min(1)

    def matmul(self, a: Array, b: Array) -> Array:
        return a @ b

    matmul_odd = matmul_half = gemv = matmul

    def tiny(self, x: Array, y: Array) -> Array:
        return x * y + 1
