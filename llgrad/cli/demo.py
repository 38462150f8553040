"""Compile a loop and a few kernels, check them against the plain code, and time both."""

# The first example is printed, and needs no annotation.
# mypy: allow-untyped-defs

import inspect
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llgrad import Device, Tensor, jit, stats

__all__ = ["run"]

Array = NDArray[Any]

# Each library repeats a kernel for this long. Longer steadies the times; shorter ends sooner.
TIMING_SECONDS = 0.2
# Idle threads spin for a while after a call, and would slow the other library.
SETTLING_SECONDS = 0.15
# Against float64, both absolute and relative: the outputs are of order one.
TOLERANCE = 1e-4


class Example(NamedTuple):
    name: str
    shapes: tuple[tuple[int, ...], ...]
    with_llgrad: Callable[..., Tensor] | None  # None puts `jit` on the NumPy function itself
    with_numpy: Callable[..., Array]
    spans: tuple[tuple[float, float], ...] = ()  # for even steps, in place of random float32


def escape_times(xs, ys):
    counts = np.zeros((len(ys), len(xs)), np.int32)
    for i in range(len(ys)):
        for j in range(len(xs)):
            c, z, n = complex(xs[j], ys[i]), 0j, 0
            while n < 200 and z.real**2 + z.imag**2 <= 4:
                z, n = z * z + c, n + 1
            counts[i, j] = n
    return counts


def _softmax(x: Array) -> Any:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def _layernorm(x: Array, weight: Array, bias: Array) -> Any:
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5) * weight + bias


def _gelu(x: Array) -> Any:
    return 0.5 * x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x)))


def _heat(u: Array, steps: int = 20) -> Any:
    for _ in range(steps):
        new = np.zeros_like(u)
        new[1:-1, 1:-1] = (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) / 4
        u = new
    return u


_PLANE = ((-2, 0.6), (-1.2, 1.2))  # around the Mandelbrot set

EXAMPLES = (
    Example("@jit loops: escape_times", ((200,), (200,)), None, escape_times, _PLANE),
    Example("@jit NumPy: 20 heat steps", ((1024, 1024),), None, _heat),
    Example(
        "tanh(x*y+1) * exp(-x*x) + y",
        ((1 << 22,), (1 << 22,)),
        lambda x, y: (x * y + 1).tanh() * (-x * x).exp() + y,
        lambda x, y: np.tanh(x * y + 1) * np.exp(-x * x) + y,
    ),
    Example("softmax(x)", ((4096, 1024),), lambda x: x.softmax(-1), _softmax),
    Example(
        "layernorm(x) * w + b",
        ((4096, 1024), (1024,), (1024,)),
        lambda x, w, b: x.layernorm() * w + b,
        _layernorm,
    ),
    Example("x @ y", ((1024, 1024), (1024, 1024)), lambda x, y: x @ y, lambda x, y: x @ y),
    Example(
        "gelu(x @ w.T + b)",
        ((512, 768), (3072, 768), (3072,)),
        lambda x, w, b: (x @ w.T + b).gelu(approximate="tanh"),
        lambda x, w, b: _gelu(x @ w.T + b),
    ),
)

_ROW = "{:<28} {:>9} {:>10} {:>10} {:>8} {:>17}  {}"


def run() -> int:
    """Print a row for each example. Returns 1 if any result differs from the plain one."""
    Device.default.synchronize()  # so that a device which can't be used is refused first
    print(f"@llgrad.jit\n{inspect.getsource(escape_times)}")
    print(_ROW.format("example", "size", "plain", "llgrad", "speed-up", "compile", "result"))
    wrong = [example.name for example in EXAMPLES if not _show(example)]
    if wrong:
        print(f"llgrad: wrong result for {', '.join(wrong)}", file=sys.stderr)
    return 1 if wrong else 0


def _show(example: Example) -> bool:
    random = np.random.default_rng(0)
    arrays: list[Array] = [random.random(shape, np.float32) * 2 - 1 for shape in example.shapes]
    if example.spans:
        arrays = [np.linspace(a, b, n) for (a, b), (n,) in zip(example.spans, example.shapes)]
    inputs = arrays if example.with_llgrad is None else [Tensor(x).realize() for x in arrays]
    function = jit(example.with_llgrad or example.with_numpy)

    def call() -> Any:
        result = function(*inputs)
        Device.default.synchronize()
        return result

    time.sleep(SETTLING_SECONDS)
    compiled_before = stats().kernels_compiled
    first_seconds = _seconds(call)
    cached = stats().kernels_compiled == compiled_before
    llgrad_seconds = _median_seconds(call)
    time.sleep(SETTLING_SECONDS)
    numpy_seconds = _median_seconds(lambda: example.with_numpy(*arrays))

    result = np.asarray(call())
    expected = example.with_numpy(*(array.astype(np.float64) for array in arrays))
    matches = result.shape == expected.shape and np.allclose(result, expected, TOLERANCE, TOLERANCE)
    row = _ROW.format(
        example.name,
        "x".join(map(str, result.shape if example.spans else example.shapes[0])),
        f"{numpy_seconds * 1e3:.2f} ms",
        f"{llgrad_seconds * 1e3:.2f} ms",
        f"{numpy_seconds / llgrad_seconds:.1f}x",
        f"{'(cached) ' if cached else ''}{max(first_seconds - llgrad_seconds, 0) * 1e3:.0f} ms",
        "matches" if matches else "MISMATCH",
    )
    print(row, flush=True)
    return matches


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _median_seconds(call: Callable[[], object]) -> float:
    deadline = time.perf_counter() + TIMING_SECONDS
    times = [_seconds(call)]
    while time.perf_counter() < deadline:
        times.append(_seconds(call))
    return statistics.median(times)
