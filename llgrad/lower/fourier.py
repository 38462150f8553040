"""What all Fourier transforms share: roots of unity, butterflies, and a kernel's parts."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llgrad.ir.graph import substitute
from llgrad.ir.index import Index, as_index
from llgrad.ir.ops import Op, Transform
from llgrad.ir.uop import UOp, complex_of
from llgrad.lower.kernel import axes_of, kernel, stores_of
from llgrad.lower.math.parts import fma

# The butterfly of a prime p takes p*p operations, so beyond this Bluestein's method is faster.
LONGEST_BUTTERFLY = 32


class FourierParts(NamedTuple):
    """The parts of a kernel that stores a RANGE_FOURIER."""

    transform: Transform
    value: UOp
    j: Index
    k: Index
    lines: tuple[Index, ...]  # the other ranges
    store: UOp


def transform_of(node: UOp) -> Transform | None:
    """The `Transform` of a tensor-stage node, or None if it is no Fourier transform."""
    return getattr(node.arg.composite, "transform", None) if node.op is Op.COMPOSITE else None


def find_fourier(ast: UOp) -> FourierParts | None:
    stores = stores_of(ast)
    if not stores or (node := stores[0].src[3]).op is not Op.RANGE_FOURIER:
        return None
    value, j, k = node.src
    assert isinstance(j, Index) and isinstance(k, Index)
    lines = tuple([axis for axis in axes_of(ast) if axis is not k])
    return FourierParts(node.arg, value, j, k, lines, stores[0])


def as_butterflies(parts: FourierParts) -> UOp:
    """A plain kernel, in which each point transforms a whole line of complex numbers."""
    (length, sign, scale, _), (memory, index, mask, _) = parts.transform, parts.store.src
    line = [Pair.of(substitute(parts.value, {parts.j: as_index(j)})) for j in range(length)]
    stores = [
        parts.store.replace((memory, substitute(index, {parts.k: as_index(k)}), mask, y.node))
        for k, y in enumerate([y.scaled(scale) for y in butterfly(line, sign)])
    ]
    return kernel(parts.lines, stores)


# Lengths


def complex_length(transform: Transform) -> int:
    """The length of the complex transform that is run: half, for real lines of even length."""
    return transform.length // (2 if transform.real and transform.length % 2 == 0 else 1)


def prime_factors(n: int) -> list[int]:
    """The prime factors of `n` in ascending order, with repeats."""
    factors, p = list[int](), 2
    while p * p <= n:
        if n % p:
            p += 1
        else:
            factors, n = [*factors, p], n // p
    return [*factors, n] if n > 1 else factors


def is_smooth(n: int) -> bool:
    """Whether butterflies alone can transform this length."""
    return max(prime_factors(n), default=1) <= LONGEST_BUTTERFLY


def convolution_length(n: int) -> int:
    """The padded length for Bluestein's method: a fast one of at least 2*n - 1."""
    return min(odd << (-(-(2 * n - 1) // odd) - 1).bit_length() for odd in (1, 3, 5, 7, 9, 15, 25))


def roots(numerators: Any, denominator: int) -> NDArray[Any]:
    """exp(2j*pi * numerators/denominator) in long doubles. Quarter turns are exact."""
    quarters = (8 * np.asarray(numerators) + denominator) // (2 * denominator)
    rest = (4 * np.asarray(numerators) - quarters * denominator).astype(np.longdouble)
    angle = rest / denominator * np.arccos(np.longdouble(0))
    return np.asarray(
        (np.cos(angle) + 1j * np.sin(angle)) * np.array([1, 1j, -1, -1j])[quarters % 4]
    )


def chirp(length: int, sign: int) -> NDArray[Any]:
    """The factors exp(sign * 1j*pi * j*j/length) of Bluestein's method.

    The identity j*k = (j*j + k*k - (k - j)**2) / 2 turns the transform into a convolution.
    """
    return roots(sign * np.arange(length, dtype=np.int64) ** 2, 2 * length)


def chirp_spectrum(length: int, sign: int, padded: int) -> NDArray[Any]:
    """The transform of the filter in Bluestein's convolution, divided by `padded`.

    The filter is symmetric, so its transform is the same for either sign.
    """
    factors, gap = chirp(length, -sign), np.zeros(padded - 2 * length + 1)
    return np.fft.fft(np.concatenate([factors, gap, factors[:0:-1]]), norm="forward")


@cache
def _root(numerator: int, denominator: int) -> complex:
    return complex(roots(numerator, denominator))


# Butterflies


@dataclass(frozen=True, slots=True)
class Pair:
    """A complex value as two real nodes, so that a real factor takes only two products."""

    re: UOp
    im: UOp

    @classmethod
    def of(cls, z: UOp) -> "Pair":
        return cls(z.real, z.imag)

    @property
    def node(self) -> UOp:
        return complex_of(self.re, self.im)

    def __add__(self, other: "Pair") -> "Pair":
        return Pair(self.re + other.re, self.im + other.im)

    def __sub__(self, other: "Pair") -> "Pair":
        return Pair(self.re - other.re, self.im - other.im)

    def __mul__(self, other: "Pair") -> "Pair":
        a, b, c, d = self.re, self.im, other.re, other.im
        return Pair(fma(a, c, -(b * d)), fma(a, d, b * c))

    def conj(self) -> "Pair":
        return Pair(self.re, -self.im)

    def scaled(self, factor: float) -> "Pair":
        return self if factor == 1 else Pair(self.re * factor, self.im * factor)

    def plus(self, other: "Pair", factor: float) -> "Pair":
        return Pair(fma(other.re, factor, self.re), fma(other.im, factor, self.im))

    def rotated(self, root: complex) -> "Pair":
        """This value times a constant root of unity."""
        if root.imag == 0:
            return self if root.real > 0 else Pair(-self.re, -self.im)
        if root.real == 0:
            return Pair(-self.im, self.re) if root.imag > 0 else Pair(self.im, -self.re)
        return self * Pair(self.re.like(root.real), self.re.like(root.imag))


def butterfly(x: Sequence[Pair], sign: int) -> list[Pair]:
    """The Fourier transform of a few values, as straight-line code."""
    n = len(x)
    if n <= 2:
        return [x[0] + x[1], x[0] - x[1]] if n == 2 else list(x)
    radix = 4 if n % 4 == 0 and n > 4 else prime_factors(n)[0]
    if radix == n:
        return _prime_butterfly(x, sign)
    span = n // radix
    columns = [butterfly(x[j::span], sign) for j in range(span)]
    rows = [
        butterfly(
            [column[k].rotated(_root(sign * j * k, n)) for j, column in enumerate(columns)], sign
        )
        for k in range(radix)
    ]
    return [rows[k % radix][k // radix] for k in range(n)]


def _prime_butterfly(x: Sequence[Pair], sign: int) -> list[Pair]:
    """Results k and -k share their cosine terms, and their sine terms but for the sign."""
    n, half = len(x), range(1, len(x) // 2 + 1)
    sums, differences = {j: x[j] + x[-j] for j in half}, {j: x[j] - x[-j] for j in half}
    y = [sum(sums.values(), x[0])] * n
    for k in half:
        even, odd = x[0], differences[1].scaled(_root(sign * k, n).imag)
        for j in half:
            root = _root(sign * j * k % n, n)
            even = even.plus(sums[j], root.real)
            odd = odd.plus(differences[j], root.imag) if j > 1 else odd
        y[k], y[-k] = even + odd.rotated(1j), even - odd.rotated(1j)
    return y


def unfolded(a: Pair, b: Pair, root: Pair, real: str) -> tuple[Pair, Pair]:
    """Convert between the transform of a real line and that of its half-length complex form.

    The complex form takes each two neighbours as one number. From elements k and length/2 - k of
    either transform, this gives the same elements of the other, doubled if that is the real line's.
    `root` is exp(sign * 2j*pi * k/length).
    """
    even, odd = a + b.conj(), ((a - b.conj()) * root).rotated(-1j if real == "input" else 1j)
    return even + odd, (even - odd).conj()
