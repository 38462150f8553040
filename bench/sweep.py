"""Time every compiled function of NumPy and SciPy under `jit`, beside the function itself.

It prints the calls that are slower than a bar, and exits with 1 if there are any.
"""

import argparse
import importlib
import math
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np

import llgrad
from llgrad.numpy.dispatch import all_implementations, name_of

# The shape of most operands, and that of the positive definite ones.
SHAPES = {
    "small": ((12, 16), (4, 4)),
    "large": ((512, 512), (200, 200)),
    "tall": ((65536, 4), (10000, 3, 3)),
    "wide": ((4, 65536), (100, 24, 24)),
}
ROUNDS = 3  # the two sides take turns, so that a change in the machine's speed affects both
SECONDS = 0.004  # that each side of a call is repeated for, in each round
WARM_UP = 10  # calls, after which `jit` has chosen between its kernels and NumPy

# For each list of arguments, the functions that are called with it. Any other ufunc takes `a, b`.
CALLS = {
    "a": """copy asfortranarray array zeros_like ones_like sum max
        argmax mean std count_nonzero median nanmedian round around nan_to_num sinc angle iscomplex
        isreal triu tril gradient trace linalg.norm linalg.vector_norm cumsum fft.fft2 fft.ifft2
        fft.rfft2 fft.irfft2 fft.fftn fft.ifftn fft.rfftn fft.irfftn fft.fftshift fft.ifftshift""",
    "a, axis=0": """sum nansum prod nanprod amax nanmax min nanmin argmin mean var nanmean nanvar
        ptp cumsum cumulative_sum nancumprod sort diff median average trapezoid""",
    "a, axis=1": """sum max amin argmax std nanstd nancumsum cumprod cumulative_prod sort argsort
        diff median linalg.norm fft.fft fft.ifft fft.rfft fft.irfft fft.hfft fft.ihfft""",
    "a.T": "ascontiguousarray",
    "m": "any all flatnonzero nonzero argwhere count_nonzero logical_not",
    "m, axis=1": "any all",
    "i": "unique unique_all unique_inverse unique_counts invert",
    "i, i + 1": "bitwise_and bitwise_or bitwise_xor floor_divide remainder",
    "i, 3": "left_shift right_shift",
    "a + 1": "arccosh",
    "a, 2": "partition argpartition tile full_like",
    "a, 0.3": "percentile quantile nanpercentile nanquantile",
    "a, 2, 0": "repeat roll",
    "a, 2, 1": "repeat roll",
    "a, 1": "pad",
    "a, 0.2, 0.8": "clip",
    "a, np.float32": "astype",
    "a, b": "isclose allclose vdot linalg.vecdot vecdot append",
    "a.copy(), b": "copyto",
    "a.copy(), 0": "fill_diagonal",
    "[a, b]": "concatenate stack vstack hstack dstack column_stack",
    "m, a, b": "where",
    "[m, ~m], [a, b]": "select",
    "m, a": "extract",
    "m[:, 0], a, 0": "compress",
    "a, i": "take",
    "a, i % 4, 1": "take_along_axis",
    "v[:, None], v[:4]": "outer",
    "v[:1000], v[:300]": "meshgrid",
    "v[:500]": "diag",
    "v, v[:9]": "convolve correlate",
    "v[:5], a": "polyval",
    "v, 3, 0.0": "insert",
    "edges, v": "searchsorted",
    "v, edges": "digitize",
    "v, edges, edges": "interp",
    "v": "histogram",
    "i.ravel()": "bincount",
    "[v, i.ravel()]": "lexsort",
    "a[:, :3], b[:, :3]": "cross",
    "t": "cov corrcoef",
    "t, t.T": "dot matmul linalg.matmul",
    "t, t": "inner",
    "t, t.T, 1": "tensordot",
    "t, t.T, axes=1": "linalg.tensordot",
    "'ij,kj->ik', t, t": "einsum",
    "[t, t.T, t]": "linalg.multi_dot",
    "s": "linalg.cholesky linalg.inv linalg.det linalg.slogdet",
    "s, s": "linalg.solve",
    "s, 5": "linalg.matrix_power",
    "a.shape": "zeros ones",
    "a.shape, 2.0": "full",
    "min(a.shape)": "eye identity tri",
    "a.size": "arange fft.fftfreq fft.rfftfreq",
    "0, 1, a.size": "linspace",
}
SCIPY_CALLS = {
    "a": """fft.fft fft.fft2 fft.fftn fft.rfft fft.rfft2 fft.rfftn fft.hfft fft.hfft2 fft.hfftn
        fft.ifft fft.ifft2 fft.ifftn fft.ihfft fft.ihfft2 fft.ihfftn fft.irfft fft.irfft2 fft.irfftn
        fft.dct fft.dctn fft.idct fft.idctn fft.dst fft.dstn fft.idst fft.idstn fft.fftshift
        fft.ifftshift ndimage.laplace ndimage.prewitt ndimage.sobel special.entr special.erf
        special.erfc special.erfcinv special.erfcx special.erfinv special.expit special.gamma
        special.gammaln special.log_expit special.log_ndtr special.logit special.ndtr special.ndtri
        special.psi""",
    "a, axis=1": "special.softmax special.log_softmax special.logsumexp",
    "a, b": "special.xlog1py special.xlogy",
    "a, 1": "fft.dct fft.dst",
    "a, 4": "fft.dct fft.dst",
    "1, a": "special.polygamma",
    "a.size": "fft.fftfreq fft.rfftfreq",
    "a, 3": """ndimage.grey_closing ndimage.grey_dilation ndimage.grey_erosion ndimage.grey_opening
        ndimage.maximum_filter ndimage.maximum_filter1d ndimage.median_filter ndimage.minimum_filter
        ndimage.minimum_filter1d ndimage.uniform_filter ndimage.uniform_filter1d""",
    "a, 0.7": """ndimage.gaussian_filter ndimage.gaussian_filter1d ndimage.gaussian_laplace
        ndimage.gaussian_gradient_magnitude""",
    "a, 2, 3": "ndimage.percentile_filter ndimage.rank_filter",
    "a, 1, order=1": "ndimage.shift",
    "a, b[:3, :3]": "ndimage.convolve ndimage.correlate",
    "a, v[:3]": "ndimage.convolve1d ndimage.correlate1d",
    "m": """ndimage.binary_closing ndimage.binary_dilation ndimage.binary_erosion
        ndimage.binary_fill_holes ndimage.binary_opening""",
    "q": "linalg.cholesky linalg.cho_factor linalg.lu_factor linalg.inv linalg.det",
    "q, q": "linalg.solve linalg.solve_triangular",
    "(q, False), q": "linalg.cho_solve",
    "(q, np.arange(len(q))), q": "linalg.lu_solve",
}
# Calls that take NumPy little time only because of their values, or of how it goes about them.
IDIOMS = [
    "(np.tan(a[sparse]) ** 1.3).sum()",
    "a * 1e6 % 6.283",
    "a * 1e6 // 6.283",
    "np.interp(rising, rising[::10], v[::10])",
    "np.searchsorted(rising[::10], rising)",
    "np.einsum('pi,qj,ijkl,rk,sl->pqrs', g[0, 0], g[0, 1], g, g[1, 0], g[1, 1], optimize=True)",
    "np.sort(np.partition(v, -10)[-10:])",
    "np.argmax(m)",
]
# These compute nothing, or are left to LAPACK.
UNTIMED = """asarray asanyarray reshape ravel transpose swapaxes matrix_transpose squeeze real imag
    linalg.matrix_transpose expand_dims atleast_1d atleast_2d atleast_3d broadcast_to diagonal flip
    broadcast_arrays lib.stride_tricks.sliding_window_view moveaxis rollaxis split array_split size
    hsplit vsplit dsplit unstack fliplr flipud rot90 shape ndim iscomplexobj isrealobj result_type
    can_cast finfo iinfo linalg.eigh linalg.eigvalsh linalg.eig linalg.eigvals linalg.svd linalg.qr
    linalg.svdvals linalg.pinv linalg.lstsq empty empty_like"""


def _registered() -> dict[str, Any]:
    names = {x if isinstance(x, str) else name_of(x): x for x in all_implementations()}
    return {name: x for name, x in names.items() if name.startswith(("np.", "scipy."))}


def calls() -> list[str]:
    found = [
        f"{module}.{name}({arguments})"
        for module, table in (("np", CALLS), ("scipy", SCIPY_CALLS))
        for arguments, names in table.items()
        for name in names.split()
    ]
    listed = set(map(_name, found))
    for name, function in _registered().items():
        if isinstance(function, np.ufunc) and name not in listed:
            found.append(f"{name}({', '.join('ab'[: function.nin])})")
    return found + IDIOMS


def _name(call: str) -> str:
    return call.partition("(")[0]


def missing() -> set[str]:
    """The compiled functions that have no call here."""
    known = {*map(_name, calls()), *[f"np.{name}" for name in UNTIMED.split()]}
    return _registered().keys() - known


@cache
def operands(kind: str) -> dict[str, Any]:
    (shape, square), random = SHAPES[kind], np.random.default_rng(0)
    a, b = random.uniform(0.1, 0.9, (2, *shape))
    root = random.normal(size=square)
    s = root @ root.mT + square[-1] * np.eye(square[-1])
    return {
        "a": a,
        "b": b,
        "t": a.T if kind == "tall" else a,  # has few rows
        "v": a.ravel(),
        "m": b < 0.5,
        "sparse": b < 0.101,
        "rising": np.linspace(0, 1, a.size),
        "g": random.random([min(square[-1], 24)] * 4),
        "i": random.integers(0, 100, shape),
        "edges": np.linspace(0, 1, 100),
        "s": s,
        "q": s.reshape(-1, *square[-2:])[0],
    }


class Timing(NamedTuple):
    call: str
    kind: str
    ours: float
    theirs: float

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours

    def __str__(self) -> str:
        times = f"{self.ours * 1e6:9.1f} µs, against {self.theirs * 1e6:9.1f}"
        return f"{self.ratio:6.2f}x {times}  {self.kind:5} {self.call}"


def _seconds(function: Callable[..., Any], arguments: list[Any]) -> float:
    times: list[float] = []
    while len(times) < 2 or (sum(times) < SECONDS and len(times) < 200):
        start = time.perf_counter()
        function(*arguments)
        times.append(time.perf_counter() - start)
    return min(times)


def measure(call: str, kind: str, device: str | None) -> Timing:
    scope = {"np": np}
    if call.startswith("scipy."):
        importlib.import_module(_name(call).rpartition(".")[0])
        scope["scipy"] = sys.modules["scipy"]
    given = {x: y for x, y in operands(kind).items() if x in compile(call, "", "eval").co_names}
    function = eval(f"lambda {', '.join(given)}: {call}", scope)
    jitted, values = llgrad.jit(function, device=device), [*given.values()]
    for _ in range(WARM_UP):
        jitted(*values)
    rounds = [(_seconds(jitted, values), _seconds(function, values)) for _ in range(ROUNDS)]
    return Timing(call, kind, *map(min, zip(*rounds)))


def sweep(words: list[str], kinds: list[str], device: str | None = None) -> Iterator[Timing]:
    chosen = [call for call in calls() if any(word in call for word in words)]
    return (measure(call, kind, device) for call in chosen for kind in kinds)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.sweep", description=__doc__)
    parser.add_argument("words", nargs="*", default=[""], help="parts of the calls")
    parser.add_argument("--shapes", nargs="+", choices=[*SHAPES], default=[*SHAPES])
    parser.add_argument("--device", help="always run kernels, on this")
    parser.add_argument("--bar", type=float, default=0.8, help="default: %(default)s")
    options, ratios = parser.parse_args(), []
    warnings.simplefilter("ignore")
    for timing in sweep(options.words, options.shapes, options.device):
        ratios.append(timing.ratio)
        if timing.ratio < options.bar:
            print(timing, flush=True)
    mean = math.exp(sum(map(math.log, ratios)) / max(len(ratios), 1))
    slow = sum(ratio < options.bar for ratio in ratios)
    print(f"{len(ratios)} calls, {slow} below {options.bar}x, geometric mean {mean:.2f}x")
    return int(slow > 0)


if __name__ == "__main__":
    sys.exit(main())
