"""Discrete Fourier transforms of any length.

A transform along one axis is a composite. A backend's kernel takes the lengths that suit it. Any
other expands into shorter ones: by halving a real line, by Cooley and Tukey's split in Stockham's
self-sorting order, or by Bluestein's convolution if it has a large prime factor.
"""

import math
import string
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from llgrad.engine.buffer import upload
from llgrad.engine.cache import LRUCache
from llgrad.engine.device import Device
from llgrad.ir.dtype import INT32, DType, complex_dtype, is_complex, real_dtype
from llgrad.ir.index import Index, high, low
from llgrad.ir.ops import Op, Shape, Size, Transform
from llgrad.ir.shape import numel
from llgrad.ir.uop import UOp, complex_of
from llgrad.lower.backend import Backend
from llgrad.lower.composite import Composite, Labels
from llgrad.lower.fourier import (
    LONGEST_BUTTERFLY,
    Pair,
    butterfly,
    chirp,
    chirp_spectrum,
    complex_length,
    convolution_length,
    is_smooth,
    unfolded,
)
from llgrad.lower.machine import at_least, at_most
from llgrad.lower.math.parts import format_of
from llgrad.ops.axes import Axes, static, with_extent
from llgrad.ops.creation import full
from llgrad.ops.movement import (
    concat,
    coordinate,
    flip,
    move_axis,
    narrow,
    pad,
    reshape,
    squeeze,
    unsqueeze,
)
from llgrad.ops.special import sin_pi
from llgrad.ops.wrappers import contiguous

# For each transform's name: the sign of its exponent, and which side is real.
KINDS = {
    "fft": (-1, ""), "rfft": (-1, "input"), "hfft": (-1, "output"),
    "ifft": (1, ""), "ihfft": (1, "input"), "irfft": (1, "output"),
}  # fmt: skip
_NORMS = {None: 0.0, "backward": 0.0, "ortho": 0.5, "forward": 1.0}

# Twiddle factors are products of two small tables, if one can be this wide, which is whole vectors.
_TABLE_WIDTHS = (32, 16, 40, 24, 8)
TABULATED = 4096  # no kernel holds the convolution for a longer line
FEWEST_INNER = 8  # with fewer lines side by side, each long one is transformed by itself
_chirps: LRUCache[Hashable, list[UOp]] = LRUCache(4)  # each is three times the size of its line
_INNER = string.ascii_letters.replace("jk", "")


def fourier(
    x: UOp, kind: str, lengths: Sequence[int] | None, axes: Axes, norm: str | None, device: Device
) -> UOp:
    """One of KINDS along each axis, from the last to the first. The last has the real side.

    `x` is real or complex, of 32 or 64 bits a part. It is cropped or padded to fit the lengths.
    """
    sign, real = KINDS[kind]
    if real == "input" and is_complex(x.dtype):
        raise TypeError(f"{kind} takes real numbers, not {x.dtype}")
    power = scaling(norm, is_inverse=sign > 0)
    steps = [Transform(n, sign, n**-power) for n in lengths_of(x, lengths, axes, kind)]
    steps[-1] = steps[-1]._replace(real=real)
    pairs = list(zip(steps, axes))
    for transform, axis in pairs if real == "output" else reversed(pairs):
        x = along(x, axis, transform, device)
    return x


def lengths_of(x: UOp, given: Sequence[int] | None, axes: Axes, kind: str = "fft") -> list[int]:
    """The lengths of a transform. A given -1 is the axis's extent."""
    own = [static(x.shape[axis]) for axis in axes]
    if given is None:
        given = [*own[:-1], 2 * own[-1] - 2] if own and KINDS[kind][1] == "output" else own
    if len(given) != len(own) or not own:
        raise ValueError(f"{kind} needs axes, and a length for each, not {axes} and {tuple(given)}")
    lengths = [extent if n == -1 else n for n, extent in zip(given, own)]
    if min(*lengths, *own) < 1:
        raise ValueError(f"{kind} can't transform shape {x.shape} with lengths {tuple(lengths)}")
    return lengths


def scaling(norm: str | None, is_inverse: bool) -> float:
    """The power of 1/length by which a transform is multiplied."""
    if norm not in _NORMS:
        raise ValueError(f'norm must be "backward", "ortho" or "forward", not {norm!r}')
    return 1.0 - _NORMS[norm] if is_inverse else _NORMS[norm]


def along(x: UOp, axis: int, transform: Transform, device: Device | None = None) -> UOp:
    """A transform along one axis.

    With a `device`, a long Bluestein convolution is expanded at once, with its tables as constants
    there.
    """
    count, results = transform.extents
    shape = with_extent(x.shape, axis, results)
    x = fitted(x if transform.real == "input" else x.cast(complex_dtype(x.dtype)), axis, count)
    if 0 in shape:
        return full(shape, 0, Fourier(transform).dtype([x], 0))
    if device and (length := complex_length(transform)) > TABULATED and not is_smooth(length):
        return _EXPANSIONS[transform.real](x, axis, transform, device)
    ones = tuple([at for at, extent in enumerate(shape) if extent == 1 and at != axis])
    x, axis = squeeze(x, ones), axis - sum(at < axis for at in ones)
    last = len(x.shape) - 1
    if any(low(extent) < 1 for extent in x.shape[axis + 1 :]):  # a kernel's labels can't be empty
        return reshape(
            move_axis(along(move_axis(x, axis, last), last, transform), last, axis), shape
        )
    return reshape(Fourier(transform, last - axis).result([move_axis(x, axis, last)], 0), shape)


def fitted(x: UOp, axis: int, count: int) -> UOp:
    """`x` cropped or zero-padded to `count` along an axis.

    A run-time extent becomes a fixed one.
    """
    x = narrow(x, axis, 0, kept := min(count, static(x.shape[axis])))
    return pad(x, [(0, count - kept if at == axis else 0) for at in range(len(x.shape))])


@dataclass(frozen=True)
class Fourier(Composite):
    """A transform of the operand's last axis. In the result, `inner` axes come after that one."""

    transform: Transform
    inner: int = 0

    @cached_property
    def labels(self) -> Labels:
        return Labels((_INNER[: self.inner] + "j",), ("k" + _INNER[: self.inner],))

    def domain(self, operands: Sequence[UOp]) -> tuple[Shape, dict[str, Size]]:
        batch, extents = super().domain(operands)
        return batch, {**extents, "k": self.transform.extents[1]}

    def dtype(self, operands: Sequence[UOp], result: int) -> DType:
        return (real_dtype if self.transform.real == "output" else complex_dtype)(operands[0].dtype)

    def has_kernel(self, operands: Sequence[UOp], used: Collection[int], backend: Backend) -> bool:
        (x,) = operands
        return backend.fuses_fourier(self.transform, x.dtype, high(numel(x.shape[:-1])))

    def kernel(self, operands: Sequence[UOp], axes: Mapping[str, Index]) -> Sequence[UOp]:
        sources = (operands[0], axes["j"], axes["k"])
        return [UOp(Op.RANGE_FOURIER, self.dtype(operands, 0), sources, self.transform)]

    def tangent(self, node: UOp, tangents: Sequence[UOp | None]) -> UOp | None:
        return tangents[0] and self.result([tangents[0]], 0)

    def gradient(self, node: UOp, gradient: UOp) -> Sequence[UOp | None]:
        """The same transform of the gradient, since the matrix is symmetric.

        In a half spectrum, each element but the ends stands for two, and is weighted for that.
        """
        (length, _, _, real), last = self.transform, len(node.shape) - 1
        axis, other = last - self.inner, {"": "", "input": "output", "output": "input"}[real]
        if real == "input":
            gradient = _weighted(gradient, axis, length, 0.5)
        gradient = along(gradient, axis, self.transform._replace(real=other))
        gradient = _weighted(gradient, axis, length, 2) if real == "output" else gradient
        return [move_axis(gradient, axis, last)]

    def expand(self, operands: Sequence[UOp], result: int) -> UOp:
        (x,), transform = operands, self.transform
        length, last = transform.length, len(x.shape) - 1
        axis = last - self.inner
        if length > TABULATED and 1 < high(numel(x.shape[axis:last])) < FEWEST_INNER:
            return move_axis(along(x, last, transform), last, axis)
        x = move_axis(x, last, axis)
        if transform.real:
            return _EXPANSIONS[transform.real](x, axis, transform)
        if length <= LONGEST_BUTTERFLY:
            line = butterfly(
                [Pair.of(narrow(x, axis, j, 1)) for j in range(length)], transform.sign
            )
            return concat([y.scaled(transform.scale).node for y in line], axis)
        rows = next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)
        return _split(x, axis, transform, rows) if rows > 1 else _convolved(x, axis, transform)


def _is_end(x: UOp, axis: int, length: int) -> UOp:
    """Which elements of a half spectrum are their own conjugates."""
    k = coordinate(x.shape, axis)
    return k.eq(0) if length % 2 else k.eq(0) | k.eq(length // 2)


def _weighted(x: UOp, axis: int, length: int, weight: float) -> UOp:
    return _is_end(x, axis, length).where(x, complex_of(x.real * weight, x.imag * weight))


def _sine(numerator: UOp, denominator: int, dtype: DType) -> UOp:
    """sin(2*pi * numerator/denominator), within one and a half turns. Its reduction is exact."""
    n, dtype = denominator, real_dtype(dtype)
    k = numerator.cast(INT32) if 4 * n < 2**31 else numerator
    k = k.cast(dtype) if n <= 2 ** format_of(k.cast(dtype)).fraction else k
    twice = (k * 2 > n).where(k - n, k) * 2
    return sin_pi(at_least(at_most(twice, n - twice), -n - twice).cast(dtype) / n)


def _root(numerator: UOp, denominator: int, sign: int, dtype: DType) -> Pair:
    """exp(sign * 2j*pi * numerator/denominator), for less than a turn."""
    cosine = _sine(numerator * 4 + denominator, 4 * denominator, dtype)
    return Pair(cosine, _sine(numerator, denominator, dtype) * sign)


def root_table(numerator: UOp, denominator: int, sign: int, dtype: DType) -> Pair:
    """exp(sign * 2j*pi * numerator/denominator), stored by one kernel as a plane for each part."""
    quarters = coordinate((2, *numerator.shape), 0) * denominator
    planes = contiguous(_sine(numerator * 4 + quarters, 4 * denominator, dtype))
    sine, cosine = (squeeze(narrow(planes, 0, part, 1), (0,)) for part in (0, 1))
    return Pair(cosine, sine if sign > 0 else -sine)


def _cut(x: UOp, axis: int, rows: int, columns: int) -> UOp:
    return reshape(x, (*x.shape[:axis], rows, columns, *x.shape[axis + 1 :]))


def _split(x: UOp, axis: int, transform: Transform, rows: int) -> UOp:
    """Cooley and Tukey's step. View the line as a matrix, and transform columns and then rows."""
    length, sign = transform[:2]
    columns = move_axis(_cut(x, axis, rows, length // rows), axis + 1, axis)
    y = along(columns, axis + 1, Transform(rows, sign))
    width = next((n for n in _TABLE_WIDTHS if rows % n == 0 and 4 * n <= rows), 0)
    if width:
        y = _cut(y, axis + 1, rows // width, width)
        j, upper, lower = (coordinate(y.shape, axis + at) for at in range(3))
        tables = [root_table(j * k, length, sign, x.dtype) for k in (upper * width, lower)]
        twiddles = tables[0] * tables[1]
    else:
        turns = coordinate(y.shape, axis) * coordinate(y.shape, axis + 1)
        is_shared = turns.shape != y.shape
        twiddles = (root_table if is_shared else _root)(turns, length, sign, x.dtype)
    y = (Pair.of(y) * twiddles).node
    return reshape(along(y, axis, transform._replace(length=length // rows)), x.shape)


def _convolved(x: UOp, axis: int, transform: Transform, device: Device | None = None) -> UOp:
    """Bluestein's method. With no device to store them, its two tables are part of the graph."""
    length, sign, scale, _ = transform
    padded, j = convolution_length(length), coordinate(x.shape, axis)
    if device is None:
        factors = contiguous(_root(j * j % (2 * length), 2 * length, sign, x.dtype).node)
        tail = flip(narrow(factors, axis, 1, length - 1), (axis,))
        wrapped = concat([fitted(factors, axis, padded - length + 1), tail], axis).conj()
        spectrum = along(wrapped, axis, Transform(padded, -1, 1 / padded))
    else:
        if (tables := _chirps.get(key := (length, sign, x.dtype, device))) is None:
            values = chirp(length, sign), chirp_spectrum(length, sign, padded)
            tables = _chirps[key] = [upload(table.astype(x.dtype), device) for table in values]
        factors, spectrum = (reshape(y, with_extent(j.shape, axis, y.shape[0])) for y in tables)
    y = along(x * factors, axis, Transform(padded)) * spectrum
    return narrow(along(y, axis, Transform(padded, 1, scale)), axis, 0, length) * factors


def _unfolded(z: UOp, axis: int, transform: Transform, first: int) -> UOp:
    """Apply `unfolded` along an axis, whose elements are numbers `first` to length/2 - `first`."""
    length, sign, _, real = transform
    is_shared = (k := coordinate(z.shape, axis) + first).shape != z.shape
    root = (root_table if is_shared else _root)(k, length, sign, z.dtype)
    return unfolded(Pair.of(z), Pair.of(flip(z, (axis,))), root, real)[0].node


def _with_real_ends(x: UOp, axis: int, length: int) -> UOp:
    return complex_of(x.real, _is_end(x, axis, length).where(0, x.imag))


def _from_real(x: UOp, axis: int, transform: Transform, device: Device | None = None) -> UOp:
    length, sign, scale, _ = transform
    half = length // 2
    if length % 2:
        y = narrow(along(x, axis, transform._replace(real=""), device), axis, 0, half + 1)
        return _with_real_ends(y, axis, length)
    pairs = complex_of(*[narrow(x, axis, start, half, 2) for start in (0, 1)])
    z = along(pairs, axis, Transform(half, sign, scale / 2), device)
    total, rest = narrow(z, axis, 0, 1), _unfolded(narrow(z, axis, 1, half - 1), axis, transform, 1)
    first, last = (
        (x * 2).cast(z.dtype) for x in (total.real + total.imag, total.real - total.imag)
    )
    return concat([first, rest, last], axis)


def _to_real(x: UOp, axis: int, transform: Transform, device: Device | None = None) -> UOp:
    length, sign, scale, _ = transform
    half, x = length // 2, _with_real_ends(x, axis, length)
    if length % 2:
        whole = concat([x, flip(narrow(x, axis, 1, half), (axis,)).conj()], axis)
        return along(whole, axis, transform._replace(real=""), device).real
    z = along(_unfolded(x, axis, transform, 0), axis, Transform(half, sign, scale), device)
    z = unsqueeze(z, axis + 1)
    is_even = coordinate(with_extent(z.shape, axis + 1, 2), axis + 1).eq(0)
    return reshape(is_even.where(z.real, z.imag), with_extent(x.shape, axis, length))


_EXPANSIONS = {"": _convolved, "input": _from_real, "output": _to_real}
