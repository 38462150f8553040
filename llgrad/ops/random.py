"""Random values, as pure functions of a generator's state and each element's position.

The state is two uint64s: the seed, and the number of draws so far. Bits come from Threefry-2x32
with 20 rounds (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3", 2011). Saved states
depend on this mapping, so it must never change.
"""

import math
from typing import NamedTuple

from llgrad.ir.dtype import (
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    UINT32,
    UINT64,
    DType,
    is_complex,
    is_float,
    is_integer,
    limits,
    real_dtype,
)
from llgrad.ir.index import high
from llgrad.ir.ops import Op, Shape
from llgrad.ir.shape import numel
from llgrad.ir.uop import UOp, const
from llgrad.ops import sorting
from llgrad.ops.axes import static
from llgrad.ops.creation import checked, full
from llgrad.ops.elementwise import widen
from llgrad.ops.indexing import along_axis, gather
from llgrad.ops.movement import from_pairs, iota, narrow, reshape
from llgrad.ops.reductions import reduce, reduce_all, scan
from llgrad.ops.wrappers import check, contiguous, detach

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = 0x1BD11BDA
_GOLDEN = 0x9E3779B9  # odd, so that different streams get different keys
_SECOND_STREAM = 1 << 31  # streams below this are for each further 2**32 elements of a draw
_LARGEST_FLOAT32 = 2.0**128 - 2.0**104

Words = tuple[UOp, UOp]


def advance(state: UOp, draws: UOp | None = None) -> UOp:
    """The state after one draw, or more. It is stored, so that all draws' kernels are alike."""
    step = iota((2,)) if draws is None else iota((2,)) * draws
    return contiguous(state + step.cast(UINT64))


def _threefry(key: Words, counter: Words) -> Words:
    keys = (*key, key[0] ^ key[1] ^ _KEY_PARITY)
    a, b = counter[0] + keys[0], counter[1] + keys[1]
    for group in range(1, 6):
        for distance in _ROTATIONS[(group - 1) % 2]:
            a = a + b
            b = ((b << distance) | (b >> (32 - distance))) ^ a
        a, b = a + keys[group % 3], b + (keys[(group + 1) % 3] + group)
    return a, b


def _halves(x: UOp) -> Words:
    return x.cast(UINT32), (x >> 32).cast(UINT32)


def _words(state: UOp, shape: Shape, stream: int = 0) -> Words:
    """Two uint32s for each element."""
    return _words_at(iota(checked(shape)), *_parts(state), is_huge(shape), stream)


def _words_at(positions: UOp, seed: UOp, draws: UOp, huge: bool, stream: int = 0) -> Words:
    (position, beyond), key, count = map(_halves, (positions, seed, draws))
    streams = beyond + stream if huge else const(stream, UINT32)
    return _threefry((key[0] ^ streams * _GOLDEN, key[1] ^ count[1]), (position, count[0]))


def _parts(state: UOp) -> Words:
    return reshape(narrow(state, 0, 0, 1), ()), reshape(narrow(state, 0, 1, 1), ())


def is_huge(shape: Shape) -> bool:
    return high(numel(shape)) > 2**32


def _bits(state: UOp, shape: Shape, stream: int = 0) -> UOp:
    upper, lower = _words(state, shape, stream)
    return (upper.cast(UINT64) << 32) | lower.cast(UINT64)


def _high_product(a: UOp, b: UOp) -> UOp:
    """The upper half of the product of two uint64s."""
    (a0, a1), (b0, b1) = ([half.cast(UINT64) for half in _halves(x)] for x in (a, b))
    middle = a1 * b0 + (a0 * b0 >> 32)
    return a1 * b1 + (middle >> 32) + ((a0 * b1 + (middle & 0xFFFFFFFF)) >> 32)


def _fraction(bits: UOp) -> UOp:
    """A uniform value in [0, 1): a float32 from 32 bits, or a float64 from 64."""
    if bits.dtype == UINT32:
        return (bits >> 8).cast(INT32).cast(FLOAT32) * 2.0**-24
    return (bits >> 11).cast(INT64).cast(FLOAT64) * 2.0**-53


def _require_float(dtype: DType) -> None:
    if not is_float(dtype):
        raise TypeError(f"this distribution gives floats, not {dtype}")


def uniform(state: UOp, shape: Shape, dtype: DType, start: float, stop: float) -> UOp:
    """Uniform values in [start, stop). Each part of a complex number is drawn that way."""
    if is_complex(dtype):
        return from_pairs(uniform(state, (*shape, 2), real_dtype(dtype), start, stop))
    _require_float(dtype)
    if not 0 <= stop - start < (math.inf if dtype == FLOAT64 else _LARGEST_FLOAT32):
        raise ValueError(f"can't draw {dtype} values uniformly from {start} to {stop}")
    unit = _fraction(_bits(state, shape) if dtype == FLOAT64 else _words(state, shape)[0])
    values = (unit * (stop - start) + start).cast(dtype)
    return contiguous((values >= stop).where(start, values))  # rounding can reach the end


def normal(state: UOp, shape: Shape, dtype: DType, mean: float, deviation: float) -> UOp:
    """Normal values, by the Box-Muller transform. A complex number's parts share its variance."""
    if is_complex(dtype):
        parts = normal(state, (*shape, 2), real_dtype(dtype), 0, deviation * math.sqrt(0.5))
        return from_pairs(parts) + mean
    _require_float(dtype)
    if not deviation >= 0:
        raise ValueError(f"a standard deviation can't be {deviation}")
    if dtype == FLOAT64:
        first, second = _bits(state, shape), _bits(state, shape, _SECOND_STREAM)
    else:
        first, second = _words(state, shape)
    radius = ((1 - _fraction(first)).apply(Op.LOG) * -2).apply(Op.SQRT)
    values = radius * (_fraction(second) * math.tau).apply(Op.COS)
    return contiguous((values * deviation + mean).cast(dtype))


def integers(state: UOp, shape: Shape, dtype: DType, start: int, stop: int) -> UOp:
    """Uniform integers in [start, stop). Random bits scale the range, with a bias below 2**-32."""
    if not is_integer(dtype):
        raise TypeError(f"randint gives integers, not {dtype}")
    least, greatest = limits(dtype)
    if not least <= start < stop <= greatest + 1:
        raise ValueError(f"can't draw {dtype} values from {start} up to {stop}")
    count = stop - start
    if count < 2**32:
        upper, lower = (word.cast(UINT64) * count for word in _words(state, shape))
        offsets = (upper + (lower >> 32)) >> 32
    elif count < 2**64:
        bits, size = _bits(state, shape), const(count, UINT64)
        fine = _high_product(_bits(state, shape, _SECOND_STREAM), size)
        offsets = _high_product(bits, size) + (bits * size + fine < fine).cast(UINT64)
    else:
        offsets = _bits(state, shape)
    return contiguous((offsets.cast(INT64) + start).cast(dtype))


def permutation(state: UOp, count: int, dtype: DType) -> UOp:
    if not is_integer(dtype) or count - 1 > limits(dtype)[1]:
        raise TypeError(f"{dtype} can't hold the integers below {count}")
    return sorting.argsort(contiguous(_bits(state, (count,))), 0).cast(dtype)


class Dropout(NamedTuple):
    """The operands that decide which elements dropout keeps. All but the positions are scalars."""

    positions: UOp
    seed: UOp
    draws: UOp
    probability: UOp
    scale: UOp  # of an element that is kept

    @classmethod
    def of(cls, state: UOp, probability: float, shape: Shape, dtype: DType) -> "Dropout":
        scale = 1 / (1 - probability) if probability < 1 else 0
        numbers = const(probability, FLOAT32), const(scale, dtype)
        return cls(iota(checked(shape)), *_parts(state), *numbers)

    def is_kept(self, huge: bool) -> UOp:
        return _fraction(_words_at(*self[:3], huge)[0]) >= self.probability


def dropout(state: UOp, x: UOp, probability: float) -> UOp:
    """Zero each element with a probability, and scale the rest to keep the mean."""
    drawn = Dropout.of(state, probability, x.shape, widen(x).dtype)
    kept = contiguous(drawn.is_kept(is_huge(x.shape)))
    return (widen(x) * kept.where(drawn.scale, 0)).cast(x.dtype)


def multinomial(state: UOp, weights: UOp, count: int, replacement: bool) -> UOp:
    """Positions along the last axis, each as likely as its weight."""
    if not weights.shape or weights.shape[-1] == 0 or count < 1:
        raise ValueError(f"can't draw {count} samples from weights of shape {weights.shape}")
    axis, choices = len(weights.shape) - 1, static(weights.shape[-1])
    if count > choices and not replacement:
        raise ValueError(f"can't draw {count} of {choices} choices without replacement")
    weights = widen(detach(weights))
    largest = reduce(weights, Op.MAX, (axis,))
    valid = reduce_all((weights >= 0) & (largest > 0) & (largest < math.inf), Op.MIN)
    if replacement or count == 1:
        picks = _invert_distribution(state, weights / largest, count)
    else:
        # Each choice arrives after an exponential wait, at its own rate. The first ones win.
        unit = _fraction(_words(state, weights.shape)[0] | 1 << 8).cast(weights.dtype)
        arrivals = (-unit.apply(Op.LOG)).apply(Op.LOG) - weights.apply(Op.LOG)
        picks = narrow(sorting.argsort(contiguous(arrivals), axis), axis, 0, count)
    return check(picks, valid, "multinomial needs finite weights, none negative and not all zero")


def _invert_distribution(state: UOp, weights: UOp, count: int) -> UOp:
    """A binary search in the running sums of weights that are at most 1."""
    axis, choices = len(weights.shape) - 1, static(weights.shape[-1])
    shape = (*weights.shape[:-1], count)
    # Integer sums are exact in any order, so a weight of zero is never drawn.
    sums = contiguous(
        scan((weights * 2.0 ** (62 - choices.bit_length())).cast(INT64), Op.ADD, axis)
    )
    whole = narrow(sums, axis, choices - 1, 1)
    targets = contiguous(_high_product(_bits(state, shape), whole.cast(UINT64)).cast(INT64))
    passed = full(shape, 0, INT64)
    for bit in reversed(range((choices - 1).bit_length())):
        further = (passed + (1 << bit)).apply(Op.MIN, choices - 1)
        passed = (gather(sums, along_axis(further - 1, axis)) <= targets).where(further, passed)
    return contiguous(passed)
