"""A Fourier transform as a routine's loops, which are few so that they compile quickly.

All lines go through Stockham's passes together, between two buffers in which neighbours belong to
different lines. One loop makes all the passes of each radix.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from llgrad.ir.dtype import real_dtype
from llgrad.ir.index import unravel
from llgrad.ir.ops import Size, Transform
from llgrad.ir.uop import const
from llgrad.lower.control.memory import Layout, View, row_major, whole
from llgrad.lower.control.writer import LoopArray, LoopWriter
from llgrad.lower.fourier import (
    Pair,
    butterfly,
    chirp,
    chirp_spectrum,
    convolution_length,
    is_smooth,
    prime_factors,
    roots,
    unfolded,
)

Points = Callable[[Size, Size], Pair]  # by the position in a line, and the line


@lru_cache(4)  # a loop's body is traced several times, and a long table is slow to make
def _circle(length: int, sign: int) -> Any:
    return roots(sign * np.arange(length), length).astype(complex)


@dataclass(frozen=True)
class _Planes:
    real: LoopArray
    imag: LoopArray

    def __getitem__(self, key: Any) -> Pair:
        return Pair(self.real[key], self.imag[key])

    def __setitem__(self, key: Any, z: Pair) -> None:
        self.real[key], self.imag[key] = z.re, z.im


class FourierLoops:
    def __init__(self, w: LoopWriter, table: Callable[[Any], View], x: View, y: View) -> None:
        """`x` has the axes (outer, inner, point), and `y` (outer, point, inner)."""
        self._w, self._table, self._dtype = w, table, real_dtype(x.dtype)
        self._x, self._y, self._lines = LoopArray(w, x), LoopArray(w, y), x.shape[0] * x.shape[1]
        self._zero = const(0, self._dtype)

    def write(self, transform: Transform) -> None:
        length, sign, scale, real = transform
        half, is_halved = length // 2, bool(real) and length % 2 == 0
        root = self._constants(_circle(length, sign)[: half + 1]) if is_halved else None

        def given(j: Size, line: Size) -> Pair:
            z = Pair.of(self._x[(*unravel(line, self._x.shape[:2]), j)])
            if real != "output":
                return z
            return Pair(z.re, self._w.value(2 * j % length).eq(0).where(0, z.im))

        def source(j: Size, line: Size) -> Pair:
            if root and real == "input":
                return Pair(given(2 * j, line).re, given(2 * j + 1, line).re)
            if root:
                return unfolded(given(j, line), given(half - j, line), root(j), real)[0]
            if real != "output":
                return given(j, line)
            z = given(self._w.builder.least(j, length - j), line)
            return Pair(z.re, (self._w.value(j) > half).where(-z.im, z.im))

        found = self._any_length(source, half if is_halved else length, sign)
        each = 2 if root and real == "output" else 1
        for k, line in self._points(transform.extents[1] // each):
            outer, inner = unravel(line, self._x.shape[:2])
            if root and real == "input":
                a, b = found(k % half, line), found((half - k) % half, line)
                z = unfolded(a, b, root(k), real)[0].scaled(scale / 2)
            else:
                z = found(k, line).scaled(scale)
            for at, value in enumerate([z.re, z.im][:each] if real == "output" else [z.node]):
                self._y[outer, k * each + at, inner] = value

    def _each(self, count: Size) -> Iterator[Size]:
        return self._w.each(count, unrolled=1)

    def _points(self, count: int) -> Iterator[tuple[Size, Size]]:
        outers, inners = self._x.shape[:2]
        for j in self._each(count):
            for outer in self._each(outers):
                for inner in self._each(inners):
                    yield j, outer * inners + inner

    def _constants(self, values: Any) -> Callable[[Size], Pair]:
        table = LoopArray(self._w, self._table(np.array([values.real, values.imag], self._dtype)))
        return lambda at: Pair(table[0, at], table[1, at])

    def _any_length(self, source: Points, length: int, sign: int) -> Points:
        if is_smooth(length):
            return self._passes(source, length, length, sign)
        padded, factor = convolution_length(length), self._constants(chirp(length, sign))
        spectrum = self._constants(chirp_spectrum(length, sign, padded))
        forward = self._passes(lambda j, line: source(j, line) * factor(j), length, padded, -1)
        back = self._passes(lambda k, line: forward(k, line) * spectrum(k), padded, padded, 1)
        return lambda k, line: back(k, line) * factor(k)

    def _passes(self, source: Points, count: int, length: int, sign: int) -> Points:
        """The transform of `count` points, and then zeros."""
        w, lines = self._w, self._lines
        blocks = [w.empty(self._dtype, (2, length, lines)).view.block for _ in range(2)]

        def buffer(passes: Size, *shape: Size) -> _Planes:
            """The buffer that holds the lines after some passes, in a shape that eases proofs."""
            start, strides = passes % 2 * length * lines, row_major(shape)
            layouts = [Layout(block, self._dtype, start, strides) for block in blocks]
            return _Planes(*[LoopArray(w, whole(layout, shape)) for layout in layouts])

        x = buffer(0, length, lines)
        for j, line in self._points(count):
            x[j, line] = source(j, line)
        for j, line in self._points(length - count):
            x[count + j, line] = Pair(self._zero, self._zero)
        radices, done, passes = Counter(prime_factors(length)), 1, 0
        radices[4], radices[2] = divmod(radices[2], 2)
        root = self._constants(_circle(length, sign))
        for radix, repeats in sorted((+radices).items()):
            steps = [done * radix**turn for turn in range(repeats)]
            for turn in w.range(repeats, unrolled=1):
                step = self._chosen(steps, turn)
                span = self._chosen([length // radix // n for n in steps], turn)
                x = buffer(passes + turn, radix, span, step * lines)
                y = buffer(passes + turn + 1, span, radix, step * lines)
                for j in self._each(span):
                    factors = [root(j * k * step) for k in range(1, radix)]
                    for at in self._each(step * lines):
                        found = butterfly([x[q, j, at] for q in range(radix)], sign)
                        for k, z in enumerate(found):
                            y[j, k, at] = z * factors[k - 1] if k else z
            done, passes = done * radix**repeats, passes + repeats
        return lambda k, line: buffer(passes, length, lines)[k, line]

    def _chosen(self, sizes: list[int], turn: Size) -> Size:
        if isinstance(turn, int):
            return sizes[turn]
        found = self._w.builder.load(self._table(np.array(sizes)).element((turn,)))
        return self._w.builder.atom(found, min(sizes), max(sizes), sizes[len(sizes) // 2])
