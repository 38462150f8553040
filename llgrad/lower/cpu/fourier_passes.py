"""Fourier transforms of lines in scratch memory, with a line in each lane of a vector.

A point is a vector of real parts and one of imaginary parts, so butterflies need no shuffles. The
passes work in place and depth first, by decimation in frequency. A table undoes the digit reversal
as the results are read. A real line is a complex one of half the length, or if that is odd,
one with no imaginary parts.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from llgrad.ir.dtype import INT32, INT64, DType
from llgrad.ir.index import Index, as_value
from llgrad.ir.ops import Op, Size, Transform
from llgrad.ir.uop import UOp, const
from llgrad.lower.fourier import (
    Pair,
    butterfly,
    chirp,
    chirp_spectrum,
    complex_length,
    roots,
    unfolded,
)
from llgrad.lower.loops.builder import Builder
from llgrad.lower.machine import bare

PADDED_SPANS = 16  # points that are a multiple of this apart would crowd a few sets of a cache

# A point's position: an index that counts vectors, or a value that counts elements.
Place: TypeAlias = "Size | UOp"
Constants: TypeAlias = Callable[[Size], Pair]
# Called in each butterfly of the last pass, with its number and the count of them.
Meanwhile: TypeAlias = Callable[[Size, int], None]


def repeat(builder: Builder, count: Size, body: Callable[[Size], object]) -> None:
    def step(at: Size, _: object) -> None:
        body(at)

    builder.loop(0, count, 1, step)


def _table(values: Any, dtype: DType) -> UOp:
    return UOp(Op.TABLE, dtype, (), tuple(np.asarray(values, dtype).ravel().tolist()))


class ScratchLines:
    """Scratch memory for some `vectors` of lines, and the passes that transform them.

    If the radices' product exceeds the complex length, the transform is Bluestein's convolution of
    that length.
    """

    def __init__(
        self,
        builder: Builder,
        transform: Transform,
        radices: Sequence[int],
        dtype: DType,
        lanes: int,
        vectors: int,
    ) -> None:
        self.builder, self._transform, self._radices = builder, transform, radices
        self._dtype, self._lanes = dtype, lanes
        self._length, self._padded = complex_length(transform), math.prod(radices)
        self._is_convolved = self._padded != self._length
        self._is_halved = self._length != transform.length
        self._span = self._padded // radices[0]  # of each block that the first pass makes
        self._gap = int(self._span % PADDED_SPANS == 0)  # points between those blocks
        self._size = 2 * (self._padded + radices[0] * self._gap + 1)
        self._memory = builder.scratch(dtype, vectors * self._size * lanes)
        # Where the passes leave each point. A real line's transform has one more.
        self._order = np.arange(self._padded).reshape(radices).T.ravel()
        points = np.arange(self._length + 1)
        points[:-1] = points[:-1] if self._is_convolved else self._order
        self._results = _table(self.place(2 * points, 0) * lanes, INT32)

    def place(self, number: Any, vector: Size) -> Any:
        """The index of a line's nth real number, before the transform."""
        return number + number // (2 * self._span) * (2 * self._gap) + vector * self._size

    def put(self, place: Size, value: UOp) -> None:
        self.builder.store(self._memory, place * self._lanes, value, self._lanes)

    def get(self, point: Size, vector: Size) -> Pair:
        """A point of the result, or two neighbours if it is real."""
        _, _, scale, real = self._transform
        if real == "output" and not self._is_halved:
            both = [self._load(self._result(2 * point + at, vector)).re for at in (0, 1)]
            return Pair(*both).scaled(scale)
        is_doubled = real == "input" and self._is_halved
        return self._load(self._result(point, vector)).scaled(scale / 2 if is_doubled else scale)

    def transform(self, vector: Size, meanwhile: Meanwhile) -> None:
        real, last, zero = self._transform.real, self._length, const(0, self._dtype)
        if real and not self._is_halved:
            self._complete(vector)
        elif real == "output":
            for end in (0, last):
                self.put(self.place(2 * end, vector) + 1, zero)
            self._unfold(lambda point: self.place(2 * point, vector))
        if self._is_convolved:
            repeat(
                self.builder,
                -last % self._span,
                lambda j: self._store([self.place(2 * (last + j), vector)], [Pair(zero, zero)]),
            )
        self._descend(0, vector * self._size, 0, meanwhile)
        if real == "input" and not self._is_halved:
            self.put(self.place(1, vector), zero)  # the sum, which stays in its place, is real
        elif real == "input":
            self._store([self._result(last, vector)], [self._load(self._result(0, vector))])
            self._unfold(lambda point: self._result(point, vector))

    def _complete(self, vector: Size) -> None:
        """Fill out a whole complex line, from a real line or from half of its spectrum."""
        length, zero = self._length, const(0, self._dtype)

        def spread(step: Size) -> None:
            j = length - 1 - step
            x = self.builder.load(self._memory, self.place(j, vector) * self._lanes, self._lanes)
            self._store([self.place(2 * j, vector)], [Pair(x, zero)])

        def mirror(step: Size) -> None:
            z = self._load(self.place(2 * (step + 1), vector))
            self._store([self.place(2 * (length - 1 - step), vector)], [z.conj()])

        if self._transform.real == "input":
            repeat(self.builder, length, spread)
        else:
            self.put(self.place(1, vector), zero)
            repeat(self.builder, length // 2, mirror)

    def _result(self, point: Size, vector: Size) -> UOp:
        found = self.builder.load(self._results, point).cast(INT64)
        return bare(Op.ADD, found, as_value(vector * self._size * self._lanes))

    def _indices(self, at: Place) -> list[Place]:
        if isinstance(at, int | Index):
            return [at * self._lanes, (at + 1) * self._lanes]
        return [at, bare(Op.ADD, at, self._lanes)]

    def _load(self, at: Place) -> Pair:
        return Pair(*[self.builder.load(self._memory, x, self._lanes) for x in self._indices(at)])

    def _store(self, places: Sequence[Place], values: Sequence[Pair]) -> None:
        for at, z in zip(places, values):
            for index, part in zip(self._indices(at), (z.re, z.im)):
                self.builder.store(self._memory, index, part, self._lanes)

    def _constants(self, values: Any) -> Constants:
        table = _table(np.stack([values.real, values.imag], -1), self._dtype)
        return lambda at: Pair(*[self.builder.load(table, 2 * at + part) for part in (0, 1)])

    def _unfold(self, place: Callable[[Size], Place]) -> None:
        (length, sign, _, real), count = self._transform, self._length // 2 + 1
        root = self._constants(roots(sign * np.arange(count), length))

        def step(k: Size) -> None:
            a, b = place(k), place(self._length - k)
            self._store([a, b], unfolded(self._load(a), self._load(b), root(k), real))

        repeat(self.builder, count, step)

    def _descend(self, depth: int, base: Size, block: Size, meanwhile: Meanwhile) -> None:
        """The passes from `depth` on, over one block, which is at `base`.

        A convolution multiplies at the leaves, and undoes each pass on the way back. Its first pass
        skips the padding, and applies the chirp.
        """
        radix, span = self._radices[depth], math.prod(self._radices[depth + 1 :])
        sign, step = self._transform.sign, 2 * (span + (0 if depth else self._gap))
        starts = [base + q * step for q in range(radix)]
        if span == 1:
            meanwhile(block, self._padded // radix)
            y = butterfly([*map(self._load, starts)], sign)
            if self._is_convolved:
                ordered = chirp_spectrum(self._length, sign, self._padded)[np.argsort(self._order)]
                spectrum = self._constants(ordered)
                y = butterfly([z * spectrum(block * radix + q) for q, z in enumerate(y)], -sign)
            return self._store(starts, y)
        turns = np.outer(np.arange(span), np.arange(1, radix))
        root = self._constants(roots(sign * turns, radix * span))
        used, factor = radix, None
        if self._is_convolved and not depth:
            used = -(-self._length // span)
            factor = self._constants(np.pad(chirp(self._length, sign), (0, -self._length % span)))

        def chirped(j: Size, x: Sequence[Pair]) -> list[Pair]:
            return [z * factor(q * span + j) if factor else z for q, z in enumerate(x[:used])]

        def twiddled(j: Size, x: Sequence[Pair], is_forward: bool) -> list[Pair]:
            factors = [root(j * (radix - 1) + q) for q in range(radix - 1)]
            return [x[0], *[z * (w if is_forward else w.conj()) for z, w in zip(x[1:], factors)]]

        def forward(j: Size) -> None:
            places, zero = [start + 2 * j for start in starts], const(0, self._dtype)
            x = chirped(j, [*map(self._load, places[:used])]) + [Pair(zero, zero)] * (radix - used)
            self._store(places, twiddled(j, butterfly(x, sign), True))

        def backward(j: Size) -> None:
            places = [start + 2 * j for start in starts]
            x = twiddled(j, [*map(self._load, places)], False)
            self._store(places, chirped(j, butterfly(x, -sign)))

        def deeper(q: Size) -> None:
            self._descend(depth + 1, base + q * step, block * radix + q, meanwhile)

        repeat(self.builder, span, forward)
        repeat(self.builder, radix, deeper)
        if self._is_convolved:
            repeat(self.builder, span, backward)
