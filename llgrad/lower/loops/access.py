"""Indices, loads and stores across the lanes of a vector.

A tile evaluates an index at each position's first lane. The other lanes follow from the index's
stride along the vectorized range, or else are computed as a vector.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol, TypeAlias

from llgrad.ir.dtype import INT32, INT64, DType, is_complex
from llgrad.ir.graph import substitute, toposort
from llgrad.ir.index import (
    Index,
    as_index,
    as_value,
    free_ranges,
    high,
    low,
    nonnegative,
    plain,
    stride,
    terms,
)
from llgrad.ir.ops import Op, Size
from llgrad.ir.uop import TRUE, UOp, both, const
from llgrad.lower.kernel import address, find
from llgrad.lower.loops.builder import Builder
from llgrad.lower.loops.vectors import (
    active_lanes,
    constant_mask,
    first_lanes,
    lane,
    ramp,
    shuffle,
    splat,
    stack,
    transpose,
)

Point: TypeAlias = dict[Index, int]  # which of its positions each range has

WIDEST_SHUFFLED_STRIDE = 4  # up to here, loading the gaps too beats loading lane by lane
FEWEST_TRANSPOSED = 4  # from this many columns, transposing a square beats loading by lanes
CACHE_LINE = 64  # bytes, at least


class Position(NamedTuple):
    """`lanes` consecutive points of a range, from `start`. Those outside `mask` don't exist."""

    start: Size
    lanes: int = 1
    mask: UOp = TRUE


class StorePlan(Protocol):
    streaming: bool
    overrun: bool


class Evaluator(Protocol):
    """The part of `Tile` that this module uses."""

    builder: Builder
    positions: dict[Index, tuple[Position, ...]]

    @property
    def plan(self) -> StorePlan: ...

    def points(self, axes: Sequence[Index]) -> Iterator[Point]: ...

    def value(self, node: UOp, point: Point) -> UOp: ...

    def condition(self, node: UOp, point: Point) -> UOp: ...

    def vector_axis(self, node: UOp) -> Index | None: ...


def first_lane(tile: Evaluator, index: Index, point: Point) -> UOp:
    """The value of an index at the first lane of a point."""
    if index.op is Op.RANGE:
        return as_index(tile.positions[index][point[index]].start)
    sources = [tile.value(source, point) for source in index.src]
    if index.op is Op.CLAMP:
        sources[0] = lane(sources[0], 0)
    return index.replace(tuple(sources))


def use_index(tile: Evaluator, node: UOp, point: Point) -> UOp:
    """Evaluate a CAST or a NONNEGATIVE of an index that varies across the lanes."""
    index, axis = node.src[0], tile.vector_axis(node)
    assert isinstance(index, Index) and axis is not None
    if node.op is Op.CAST:
        return _every_lane(tile, index, axis, point).cast(node.dtype)
    if (step := stride(index, axis)) is not None:
        first, lanes = plain(tile.value(index, point)), tile.positions[axis][0].lanes
        ends = {nonnegative(first), nonnegative(first + step * (lanes - 1))}
        if len(ends) == 1 and (known := ends.pop()).op is Op.CONST:
            return known
        if isinstance(first, int) and isinstance(step, int):
            return constant_mask([first + step * at >= 0 for at in range(lanes)])
    return _every_lane(tile, index, axis, point) >= 0


def _narrowest(index: Index) -> DType:
    # Half the range is left for the lanes beyond a tail.
    return INT32 if max(-index.low, index.high) < 2**30 else INT64


def _every_lane(tile: Evaluator, index: Index, axis: Index, point: Point) -> UOp:
    """An index as an ordinary integer vector, or a scalar if all lanes agree."""
    dtype, step = _narrowest(index), stride(index, axis)
    if isinstance(step, int):
        first = as_value(plain(tile.value(index, point))).cast(dtype)
        lanes = tile.positions[axis][0].lanes
        return first + ramp(lanes, step, INT64).cast(dtype) if step else first
    if index.op is Op.CLAMP:
        last = as_value(plain(tile.value(index.src[1], point)) - 1)
        return tile.value(index.src[0], point).apply(Op.MIN, last).apply(Op.MAX, 0).cast(dtype)
    wide = INT64 if any(_narrowest(x) == INT64 for x in (index, *index.src)) else INT32  # type: ignore[arg-type]
    operands: dict[UOp, UOp] = {
        x: const(x.low, wide) if x.low == x.high else _every_lane(tile, x, axis, point).cast(wide)
        for x in index.src
        if isinstance(x, Index)
    }
    if index.op is not Op.POLYNOMIAL:
        op = {Op.QUOTIENT: Op.FLOORDIV, Op.REMAINDER: Op.MOD, Op.LEAST: Op.MIN}[index.op]
        return operands[index.src[0]].apply(op, operands[index.src[1]]).cast(dtype)
    result = const(0, wide)
    for atoms, coefficient in terms(index).items():
        term = const(coefficient, wide)
        for atom in atoms:
            term = operands[atom] * term
        result = result + term
    return result.cast(dtype)


def loader(tile: Evaluator, node: UOp) -> Callable[[Point], UOp]:
    """A function that evaluates a LOAD at a point of a tile, in the cheapest way for its stride."""
    builder, (memory, index, _) = tile.builder, node.src
    axis = tile.vector_axis(node)
    if axis is None:
        return lambda p: builder.load(memory, tile.value(index, p), 1, tile.condition(node, p))
    lanes, step = tile.positions[axis][0].lanes, stride(address(node), axis)
    if step not in (0, 1, -1) and (columns := _transposer(tile, node, axis)):
        return columns

    def at(point: Point) -> UOp:
        first = plain(tile.value(index, point))
        mask = _conjunction(tile.condition(node, point), tile.positions[axis][point[axis]].mask)
        if step == 1:
            return builder.load(memory, first, lanes, mask)
        if step == -1:
            backwards = range(lanes - 1, -1, -1)
            values = builder.load(
                memory, first - (lanes - 1), lanes, permuted_mask(mask, backwards)
            )
            return shuffle([values], backwards)
        if step is not None:
            return _strided(tile.builder, memory, first, step, lanes, mask)
        position = tile.positions[axis][point[axis]]
        if mask is TRUE and (picks := _nearby(as_index(address(node)), axis, position)):
            used = constant_mask([at <= max(picks) for at in range(lanes)])
            return shuffle([builder.load(memory, first - picks[0], lanes, used)], picks)
        offsets = splat(_every_lane(tile, as_index(address(node)), axis, point), lanes)
        return builder.load(memory, offsets, lanes, mask)

    return at


def _nearby(index: Index, axis: Index, position: Position) -> list[int] | None:
    """Each lane's offset from the lowest address, if all are constant and within one vector."""
    if not isinstance(position.start, int) or find(Op.CLAMP, toposort(index)):
        return None
    places = [
        plain(substitute(index, {axis: as_index(position.start + at)}))
        for at in range(position.lanes)
    ]
    offsets = [offset for place in places if isinstance(offset := place - places[0], int)]
    if len(offsets) < position.lanes or max(offsets) - min(offsets) >= position.lanes:
        return None
    return [offset - min(offsets) for offset in offsets]


def _conjunction(first: UOp, second: UOp) -> UOp:
    if first.op is Op.LANES and second.op is Op.LANES:
        return constant_mask([a and b for a, b in zip(first.arg, second.arg)])
    return both(first, second)


def _permuted(mask: UOp, order: Sequence[int]) -> UOp:
    if mask.op is Op.LANES:
        return constant_mask([mask.arg[at] for at in order])
    return shuffle([mask], order)


def permuted_mask(mask: UOp, order: Sequence[int]) -> UOp:
    whole, along = _split_mask(mask)  # LLVM needs that: see `scalar_conditions_outermost`
    return both(whole, _permuted(along, order))


def _is_shuffled(step: Size) -> bool:
    return isinstance(step, int) and 1 < step <= WIDEST_SHUFFLED_STRIDE


def _split_mask(mask: UOp) -> tuple[UOp, UOp]:
    """Split a mask into a scalar condition and a per-lane one, with constants folded."""
    if not mask.shape:
        return mask, TRUE
    if mask.op is not Op.AND:
        return TRUE, mask
    (whole, along), (whole_too, along_too) = map(_split_mask, mask.src)
    return both(whole, whole_too), _conjunction(along, along_too)


def _strided(builder: Builder, memory: UOp, first: Size, step: Size, lanes: int, mask: UOp) -> UOp:
    """Load every `step`-th element, by shuffling whole vectors or else lane by lane."""
    whole, along = _split_mask(mask)
    # Two parts and a gap would get a mask that LLVM misreads: see `scalar_conditions_outermost`.
    is_misread = is_complex(memory.dtype) and along is not TRUE and along.op is not Op.LANES
    is_narrow = lanes <= WIDEST_SHUFFLED_STRIDE
    if not (isinstance(step, int) and _is_shuffled(step)) or is_narrow or is_misread:
        elements = [builder.load(memory, first + step * x, 1, lane(mask, x)) for x in range(lanes)]
        return stack(elements)

    def vector(start: int) -> UOp:
        places = range(start, start + lanes)
        wanted = along
        if along is not TRUE:
            no_gap = constant_mask([place % step == 0 for place in places])
            wanted = _conjunction(_permuted(along, [place // step for place in places]), no_gap)
        return splat(builder.load(memory, first + start, lanes, both(whole, wanted)), lanes)

    result, picks = vector(0), [min(at * step, lanes - 1) for at in range(lanes)]
    # The last vector is moved back, so that it ends at the last element that is wanted.
    for start in (*range(lanes, (step - 1) * lanes, lanes), (step - 1) * (lanes - 1)):
        for at in range(lanes):
            if start <= at * step < start + lanes:
                picks[at] = lanes + at * step - start
        result, picks = shuffle([result, vector(start)], picks), list(range(lanes))
    return result


def _transposer(tile: Evaluator, node: UOp, axis: Index) -> Callable[[Point], UOp] | None:
    """A loader that reads squares and transposes them, if another range is contiguous."""
    memory, index, condition = node.src
    lanes, step = tile.positions[axis][0].lanes, stride(address(node), axis)
    if step is None or condition is not TRUE:
        return None
    fewest = lanes if _is_shuffled(step) else min(lanes, FEWEST_TRANSPOSED)
    for other in sorted(free_ranges(index), key=lambda x: x.order):
        offsets = [p.start - tile.positions[other][0].start for p in tile.positions[other]]
        is_run = len(offsets) >= fewest and offsets == list(range(len(offsets)))
        if is_run and stride(address(node), other) == 1:
            break
    else:
        return None
    squares: dict[UOp, list[UOp]] = {}

    def at(point: Point) -> UOp:
        first = point[other] // lanes * lanes
        corner = tile.value(index, {**point, other: first})
        if corner not in squares:
            mask, columns = tile.positions[axis][point[axis]].mask, len(offsets) - first
            masks = [both(lane(mask, row), first_lanes(columns, lanes)) for row in range(lanes)]
            rows = [
                tile.builder.load(memory, plain(corner) + step * row, lanes, masks[row])
                for row in range(lanes)
            ]
            squares[corner] = transpose([splat(row, lanes) for row in rows])
        return squares[corner][point[other] % lanes]

    return at


def write(tile: Evaluator, node: UOp, point: Point) -> None:
    """Run a STORE at one point."""
    builder, memory = tile.builder, node.src[0]
    first, value = (tile.value(source, point) for source in node.src[1::2])
    mask, axis = tile.condition(node, point), tile.vector_axis(node)
    if axis is None:
        return builder.store(memory, first, value, 1, mask)
    _, lanes, exists = tile.positions[axis][point[axis]]
    mask, step = _conjunction(mask, exists), stride(address(node), axis)
    if step == 1:
        if tile.plan.overrun and memory.op is Op.SCRATCH and _spares_other_lines(tile, node, axis):
            mask = TRUE
        streaming = tile.plan.streaming and mask is TRUE and _fills_lines(tile, node, axis, point)
        builder.store(memory, first, value, lanes, mask, streaming)
    elif step is not None and (active := active_lanes(mask, lanes)) is not None:
        for at in (at for at, on in enumerate(active) if on):
            builder.store(memory, plain(first) + step * at, lane(value, at))
    else:
        offsets = splat(_every_lane(tile, as_index(address(node)), axis, point), lanes)
        builder.store(memory, offsets, value, lanes, mask)


def _spares_other_lines(tile: Evaluator, node: UOp, axis: Index) -> bool:
    """Whether a STORE may ignore its tail mask, since it then hits only unused memory.

    That is padding, or elements that are written later.
    """
    lanes, nesting = tile.positions[axis][0].lanes, list(tile.positions)
    padded = -(-high(axis.extent) // lanes) * lanes
    return all(
        low(stride(address(node), other) or 0) >= padded
        for other in node.ranges - {axis}
        if len(tile.positions[other]) > 1 or nesting.index(other) > nesting.index(axis)
    )


def _fills_lines(tile: Evaluator, node: UOp, axis: Index, point: Point) -> bool:
    """Whether a tile stores whole cache lines. Mixing two kinds of store in one is very slow."""
    memory, positions = node.src[0], tile.positions[axis]
    line, first = CACHE_LINE // memory.dtype.itemsize, tile.value(node.src[1], {**point, axis: 0})
    return (
        memory.op is Op.PARAM
        and all(position.mask is TRUE for position in positions)
        and sum(position.lanes for position in positions) % line == 0
        and is_aligned(plain(first), line, tile.builder.multiples)
    )


def is_aligned(index: Size, lanes: int, multiples: dict[Index, int]) -> bool:
    """Whether an index is a multiple of `lanes`, given what some atoms are multiples of."""
    for atoms, coefficient in terms(index).items():
        for atom in atoms:
            coefficient *= multiples.get(atom, 1)
        if coefficient % lanes:
            return False
    return True


def prefetch(tile: Evaluator, node: UOp, distance: Size, cache_level: int) -> None:
    """Prefetch what a LOAD will read `distance` elements on, once for each cache line.

    An address that a range moves unevenly is taken to change slowly, so its first point will do.
    """
    memory, index = node.src[:2]
    done: list[Size] = []
    axes = sorted(free_ranges(index), key=lambda x: x.order)
    slow = {x: 0 for x in axes if stride(plain(index), x) is None}
    for point in tile.points([axis for axis in axes if axis not in slow]):
        first = plain(tile.value(index, point | slow))
        gaps = [gap for earlier in done if isinstance(gap := first - earlier, int)]
        if all(abs(gap) * node.dtype.itemsize >= CACHE_LINE for gap in gaps):
            done.append(first)
            tile.builder.prefetch(memory, first + distance, cache_level)
