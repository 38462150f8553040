"""Single calls of a numerical library: FFTs, complex arithmetic, factorizations and selection.

Each workload takes `xp`, the namespace of the library that is timed. A library that spells one in
another way has a method of that name.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from bench.cases import Case, Shape, in_words


def fft(xp, x):
    return xp.fft.fft(x)


def rfft(xp, x):
    return xp.fft.rfft(x)


def fft2(xp, x):
    return xp.fft.fft2(x)


def real_filter(xp, image, response):
    return xp.fft.irfft2(xp.fft.rfft2(image) * response, s=image.shape)


def complex_chain(xp, a, b):
    return xp.exp(1j * xp.abs(a)) * xp.conj(b) + a * b


def complex_multiply(xp, a, b):
    return a * b + a


def complex_power(xp, a):
    return xp.log(a) * xp.sqrt(a) / a


def complex_product(xp, a, b):
    return a @ b


def cholesky(xp, a):
    return xp.linalg.cholesky(a)


def solve(xp, a, b):
    return xp.linalg.solve(a, b)


def inverse(xp, a):
    return xp.linalg.inv(a)


def gram(xp, a):
    return a.T @ a


def sort(xp, x):
    return xp.sort(x)


def median(xp, frames):
    return xp.median(frames, axis=0)


def masked(xp, x, mask):
    return x[mask]


def normal(dtype: str, *shapes: Shape) -> list[np.ndarray]:
    random = np.random.default_rng(0)
    arrays = [random.standard_normal(shape) for shape in shapes]
    if "complex" in dtype:
        arrays = [x + 1j * random.standard_normal(x.shape) for x in arrays]
    return [x.astype(dtype, copy=False) for x in arrays]


def definite(dtype: str, *shapes: Shape) -> list[np.ndarray]:
    """The first input is positive definite."""
    a, *others = normal(dtype, *shapes)
    return [a @ a.mT.conj() / a.shape[-1] + np.eye(a.shape[-1], dtype=dtype), *others]


def regular(dtype: str, *shapes: Shape) -> list[np.ndarray]:
    """The first input is far from singular, but needs pivoting."""
    a, *others = normal(dtype, *shapes)
    size = a.shape[-1]
    return [a + 6 * size**0.5 * np.eye(size, dtype=dtype)[::-1], *others]


def with_mask(dtype: str, shape: Shape, share: float = 0.5) -> list[np.ndarray]:
    return [*normal(dtype, shape), np.random.default_rng(1).random(shape) < share]


def row(label: str, dtype: str, *shapes: Shape, make: Callable = normal) -> Case:
    workload, _, variant = label.partition("/")
    arguments = partial(make, dtype, *shapes)
    return Case(workload, (), in_words(shapes[0]), 0, variant, dtype, arguments=arguments)


YARDSTICK = [
    row("fft/rows", "complex128", (2048, 1024)),
    row("fft/prime", "complex128", (256, 1009)),
    row("fft/long", "complex128", (1 << 20,)),
    row("real_filter", "float64", (1024, 1024), (1024, 513)),
    row("complex_chain", "complex128", (1 << 20,), (1 << 20,)),
    row("complex_product", "complex128", (512, 512), (512, 512)),
    row("cholesky", "float64", (1000, 1000), make=definite),
    row("solve/large", "float64", (1000, 1000), (1000,), make=regular),
    row("solve/5x5", "float64", (100_000, 5, 5), (100_000, 5, 1), make=regular),
    row("inverse/3x3", "float64", (200_000, 3, 3), make=regular),
    row("sort/long", "float64", (2_000_000,)),
    row("median/stack", "float32", (15, 512, 512)),
    row("masked/half", "float64", (4_000_000,), make=with_mask),
]

# Other shapes and dtypes, which have no target of their own.
OTHERS = [
    row("fft/single", "complex64", (2048, 1024)),
    row("fft/short", "complex64", (8192, 64)),
    row("fft/cached", "complex128", (1 << 16,)),
    row("fft/million", "complex128", (1_000_000,)),
    row("fft/long_prime", "complex128", (100_003,)),
    row("rfft/rows", "float32", (2048, 1024)),
    row("rfft/long", "float64", (1 << 20,)),
    row("fft2", "complex128", (1024, 1024)),
    row("complex_chain/single", "complex64", (1 << 20,), (1 << 20,)),
    row("complex_multiply", "complex128", (1 << 20,), (1 << 20,)),
    row("complex_power", "complex128", (1 << 18,)),
    row("complex_product/single", "complex64", (512, 512), (512, 512)),
    row("complex_product/vector", "complex128", (2000, 2000), (2000,)),
    row("cholesky/24x24", "float64", (2000, 24, 24), make=definite),
    row("solve/16x16", "float64", (5000, 16, 16), (5000, 16, 1), make=regular),
    row("solve/complex", "complex128", (200, 200), (200, 400), make=regular),
    row("inverse/large", "float64", (1000, 1000), make=regular),
    row("gram", "float64", (2000, 1000)),
    row("sort/float32", "float32", (2_000_000,)),
    row("sort/rows", "float64", (2000, 1000)),
    row("median/long", "float64", (2_000_001,)),
    row("masked/sparse", "float64", (4_000_000,), make=partial(with_mask, share=0.01)),
]

CASES = YARDSTICK + OTHERS
