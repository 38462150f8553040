"""Reading and writing at positions that are themselves values."""

from collections.abc import Container, Sequence
from contextlib import suppress
from typing import NamedTuple

from llgrad.ir.dtype import INT64, UINT32, UINT64, is_float, is_integer
from llgrad.ir.index import high, low
from llgrad.ir.ops import Op, Region, Shape, Size, Update
from llgrad.ir.shape import broadcast, numel
from llgrad.ir.uop import TRUE, UOp, both, identity
from llgrad.ops.axes import is_negative
from llgrad.ops.bounds import bounds, exact_bounds
from llgrad.ops.creation import full
from llgrad.ops.elementwise import widen
from llgrad.ops.movement import (
    coordinate,
    expand,
    iota,
    reshape,
    take_region,
    unsqueeze,
)
from llgrad.ops.reductions import combining, reduce_all, size_as
from llgrad.ops.wrappers import check

REDUCERS = {"sum": Op.ADD, "prod": Op.MUL, "mean": Op.ADD, "amax": Op.MAX, "amin": Op.MIN}


def gather(x: UOp, indices: Sequence[UOp]) -> UOp:
    """x[indices], with an int64 index for each axis. They broadcast, and must be valid."""
    return UOp(Op.GATHER, x.dtype, (x, *indices)) if indices else x


def update(
    old: UOp, positions: UOp, values: UOp, combine: Op | None = None, unique: bool = False
) -> UOp:
    """`old` with `values` stored at, or combined into, valid flat positions."""
    if numel(positions.shape) == 0:
        return old
    if combine is None:
        return UOp(Op.UPDATE, old.dtype, (old, positions, values), Update(None, unique))
    wide, combine = widen(old), combining(combine, old.dtype)
    sources = (wide, positions, widen(values))
    return UOp(Op.UPDATE, wide.dtype, sources, Update(combine, unique)).cast(old.dtype)


class Selection(NamedTuple):
    """An index for each axis of a shape, and the condition that all given indices were in range."""

    indices: tuple[UOp, ...]
    valid: UOp
    message: str

    def read(self, x: UOp) -> UOp:
        return self.checked(gather(x, self.indices))

    def checked(self, value: UOp) -> UOp:
        return check(value, self.valid, self.message)


def validate(index: UOp, extent: Size, wrap: bool = True) -> tuple[UOp, UOp]:
    """An integer index as a non-negative int64, and the scalar condition that it is in range.

    Where the values are at hand, a bad one raises at once. `wrap` accepts negative indices.
    """
    if not is_integer(index.dtype):
        raise IndexError(f"an index must hold integers, not {index.dtype}")
    if numel(index.shape) == 0:
        return index.cast(INT64), TRUE
    exact = exact_bounds(index)
    least, greatest = exact or bounds(index)
    first = -low(extent) if wrap else 0
    fits = first <= least and greatest < low(extent)
    if not fits and isinstance(extent, int) and (exact or extent == 0):
        culprit = f"index {least if least < first else greatest}" if exact else "any index"
        raise IndexError(f"{culprit} is out of range for an axis of size {extent}")
    size = size_as(extent, INT64)
    index = index.cast(INT64)
    if wrap and least < 0:
        index = (index < 0).where(index + size, index)
    if fits:
        return index, TRUE
    return index, reduce_all(index.cast(UINT64) < size.cast(UINT64), Op.MIN)


def select(
    shape: Shape, indices: Sequence[UOp | None], in_front: bool = False, known: Container[int] = ()
) -> Selection:
    """NumPy's advanced indexing. None carries an axis along, and `known` axes need no check.

    The indices' own axes replace the first axis that is indexed, or else come `in_front`.
    """
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    common: Shape = ()
    try:
        for index in given.values():
            common = broadcast(common, index.shape)
    except ValueError:
        shapes = ", ".join(str(index.shape) for index in given.values())
        raise IndexError(f"indices of shapes {shapes} don't broadcast") from None
    carried = [axis for axis in range(len(shape)) if axis not in given]
    before = 0 if in_front else min(given)
    extents = [shape[axis] for axis in carried]
    result = (*extents[:before], *common, *extents[before:])
    nodes, valid = [], TRUE
    for axis, extent in enumerate(shape):
        if axis in given:
            index = given[axis]
            index, in_range = (index, TRUE) if axis in known else validate(index, extent)
            nodes.append(reshape(index, index.shape + (1,) * (len(carried) - before)))
            valid = both(valid, in_range)
        else:
            place = carried.index(axis)
            nodes.append(coordinate(result, place if place < before else place + len(common)))
    return Selection(tuple(nodes), valid, f"an index is out of range for shape {shape}")


def along_axis(index: UOp, axis: int) -> tuple[UOp, ...]:
    """Indices that follow a valid `index` along one axis, and stay in place along the others."""
    others = range(len(index.shape))
    return tuple([index if other == axis else coordinate(index.shape, other) for other in others])


def take_last(x: UOp, index: UOp) -> UOp:
    """An element of each row. The valid `index` broadcasts against the axes before the last."""
    return gather(x, (*[coordinate(x.shape[:-1], axis) for axis in range(len(x.shape) - 1)], index))


def take_rows(x: UOp, index: UOp) -> UOp:
    """`x[index]`, for a valid index."""
    return select(x.shape, [index, *[None] * (len(x.shape) - 1)], known=[0]).read(x)


def select_along(shape: Shape, index: UOp, axis: int) -> Selection:
    """The elements that PyTorch's gather and scatter reach. Negative indices are errors."""
    if len(index.shape) != len(shape) or any(
        other != axis and is_negative(shape[other] - n) for other, n in enumerate(index.shape)
    ):
        raise ValueError(f"an index of shape {index.shape} doesn't fit shape {shape}")
    index, valid = validate(index, shape[axis], wrap=False)
    message = f"an index is out of range for axis {axis} of shape {shape}"
    return Selection(along_axis(index, axis), valid, message)


def scatter(
    x: UOp, index: UOp, axis: int, source: UOp, how: str | None = None, include_self: bool = True
) -> UOp:
    """`x` with `source` stored along an axis, or combined by one of REDUCERS."""
    if how is not None and how not in REDUCERS:
        raise ValueError(f"unknown reduction {how!r}: choose from {', '.join(REDUCERS)}")
    selection = select_along(x.shape, index, axis)
    if source.shape:
        rank = len(index.shape)
        too_small = any(is_negative(have - need) for have, need in zip(source.shape, index.shape))
        if len(source.shape) != rank or too_small:
            raise ValueError(f"an index of shape {index.shape} doesn't fit source {source.shape}")
        source = take_region(source, Region((0,) * rank, (1,) * rank, index.shape))
    positions = gather(iota(x.shape), selection.indices)
    if how is None:
        return selection.checked(update(x, positions, source))
    combine = REDUCERS[how]
    start = widen(x if include_self else update(x, positions, identity(combine, x.dtype)))
    result = update(start, positions, widen(source), combine)
    if how == "mean":
        counts = update(full(x.shape, include_self, INT64), positions, positions.like(1), Op.ADD)
        counts = counts.apply(Op.MAX, 1)
        if is_float(x.dtype):
            result = result / counts.cast(result.dtype)
        else:
            result = result.cast(INT64) // counts
    return selection.checked(result.cast(x.dtype))


def one_hot(index: UOp, classes: int) -> UOp:
    """A bool for each class, along a new last axis."""
    index, valid = validate(index, classes, wrap=False)
    hot = unsqueeze(index, len(index.shape)).eq(iota((classes,)))
    return check(hot, valid, f"a class is out of range for {classes} classes")


def unravel(positions: UOp, shape: Shape) -> list[UOp]:
    """The index along each axis for valid flat positions."""
    is_narrow = len(shape) > 1 and high(numel(shape)) < 1 << 32  # so that vectors divide
    positions, indices = positions.cast(UINT32) if is_narrow else positions, []
    for extent in reversed(shape[1:]):
        size = size_as(extent, positions.dtype)
        indices.append(positions % size)
        positions = positions // size
    return [index.cast(INT64) for index in (positions, *reversed(indices))]


def fit(value: UOp, shape: Shape) -> UOp:
    """A value that is being assigned, broadcast to `shape`. Extra leading 1s are dropped."""
    extra = max(len(value.shape) - len(shape), 0)
    if set(value.shape[:extra]) <= {1}:
        with suppress(ValueError):
            return expand(reshape(value, value.shape[extra:]), shape)
    raise ValueError(f"can't assign shape {value.shape} to shape {shape}")
