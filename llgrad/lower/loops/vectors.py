"""Helpers that build loop-stage vectors: masks, shuffles, horizontal sums and transposes."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from llgrad.ir.dtype import BOOL, INT32, DType, real_dtype
from llgrad.ir.index import as_value, low
from llgrad.ir.ops import Op, Size
from llgrad.ir.uop import FALSE, TRUE, UOp, const
from llgrad.lower.machine import lanes_of

T = TypeVar("T")


def power_of_two_above(count: int) -> int:
    """The least power of two that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()


def ramp(lanes: int, step: int, dtype: DType) -> UOp:
    return UOp(Op.LANES, dtype, (), tuple(range(0, lanes * step, step)))


def constant_mask(active: Sequence[bool]) -> UOp:
    if all(active) or not any(active):
        return TRUE if active[0] else FALSE
    return UOp(Op.LANES, BOOL, (), tuple(active))


def active_lanes(mask: UOp, lanes: int) -> tuple[bool, ...] | None:
    """Which lanes a mask keeps, or None unless it is constant."""
    if mask.op is Op.CONST:
        return (mask is TRUE,) * lanes
    return tuple(mask.arg) if mask.op is Op.LANES else None


def first_lanes(count: Size, lanes: int) -> UOp:
    """The mask of the first `count` lanes. A run-time count must fit in 32 bits."""
    if isinstance(count, int) or low(count) >= lanes:
        return constant_mask([lane < low(count) for lane in range(lanes)])
    return ramp(lanes, 1, INT32) < as_value(count).cast(INT32)


def splat(value: UOp, lanes: int) -> UOp:
    return value if value.shape or lanes == 1 else UOp(Op.STACK, value.dtype, (value,) * lanes)


def stack(values: Sequence[UOp]) -> UOp:
    return UOp(Op.STACK, values[0].dtype, tuple(values)) if len(values) > 1 else values[0]


def lane(value: UOp, number: int) -> UOp:
    if value.op is Op.LANES:
        return const(value.arg[number], value.dtype)
    if value.op is Op.LT and value.src[0].op is Op.LANES and not value.src[1].shape:
        return lane(value.src[0], number) < value.src[1]  # of `first_lanes`
    return UOp(Op.SHUFFLE, value.dtype, (value,), number) if value.shape else value


def shuffle(vectors: Sequence[UOp], picks: Sequence[int]) -> UOp:
    """The given lanes of one or two vectors, numbered as if they were joined."""
    if not vectors[0].shape:
        return vectors[0]
    chosen = tuple(picks) if len(picks) > 1 else picks[0]
    return UOp(Op.SHUFFLE, vectors[0].dtype, tuple(vectors), chosen)


def pairwise(combine: Callable[[T, T], T], values: Sequence[T]) -> T:
    while len(values) > 1:
        pairs = list(map(combine, values[::2], values[1::2]))
        values = [*pairs, *values[2 * len(pairs) :]]
    return values[0]


def combine_all(combine: Op, values: Sequence[UOp]) -> UOp:
    return pairwise(lambda a, b: a.apply(combine, b), values)


def halves(value: UOp) -> tuple[UOp, UOp]:
    half = lanes_of(value) // 2
    return shuffle([value], range(half)), shuffle([value], range(half, 2 * half))


def combine_lanes(combine: Op, value: UOp) -> UOp:
    while lanes_of(value) > 1:
        value = combine_all(combine, halves(value))
    return value


def transpose(rows: Sequence[UOp]) -> list[UOp]:
    """The columns of a square of vectors.

    Within each 16 bytes, lanes are interleaved; then whole groups of 16 bytes are. Processors
    have one instruction for each of these steps.
    """
    lanes = len(rows)
    group = min(lanes, max(16 // real_dtype(rows[0].dtype).itemsize, 1))
    # Where each element of the square is now: its (row, column) at each lane of each vector.
    vectors = list(rows)
    contents = [[(row, column) for column in range(lanes)] for row in range(lanes)]
    distance = 1
    while distance < lanes:
        for first in (at for at in range(lanes) if not at & distance):
            pair = (first, first + distance)
            sources, held = [vectors[at] for at in pair], contents[first] + contents[pair[1]]
            for half, at in enumerate(pair):
                picks = _interleaving(lanes, group, distance, half)
                vectors[at], contents[at] = shuffle(sources, picks), [held[pick] for pick in picks]
        distance *= 2
    columns = {held[0][1]: (vector, held) for vector, held in zip(vectors, contents)}
    assert all(held == [(row, c) for row in range(lanes)] for c, (_, held) in columns.items())
    return [columns[column][0] for column in range(lanes)]


def _interleaving(lanes: int, group: int, run: int, half: int) -> list[int]:
    """Lanes that take every other part of two vectors, in runs of `run` lanes."""
    if run < group:
        return [
            side * lanes + base + half * group // 2 + start + offset
            for base in range(0, lanes, group)
            for start in range(0, group // 2, run)
            for side in (0, 1)
            for offset in range(run)
        ]
    return [
        side * lanes + start + offset
        for side in (0, 1)
        for start in range(half * group, lanes, 2 * group)
        for offset in range(group)
    ]
