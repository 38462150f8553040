"""Copies a panel of a factor from global to local memory.

Work-items can copy any factor, evaluating whatever produces it. If it is a plain load, its vectors
can be copied asynchronously, bypassing the registers. If it is also a box of an aligned array, one
work-item can hand the whole panel to a copy engine, such as Hopper's TMA.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

from llgrad.ir.dtype import UINT32
from llgrad.ir.index import (
    Index,
    free_ranges,
    high,
    low,
    nonnegative,
    stride,
    total,
    unravel,
)
from llgrad.ir.ops import Op, Size
from llgrad.ir.uop import TRUE, UOp, both
from llgrad.lower.gpu.flat import Place, at_lanes, count, place, whole_vector
from llgrad.lower.gpu.instructions import (
    MAP_WORDS,
    TensorMap,
    WarpgroupInstructions,
    WarpInstructions,
)
from llgrad.lower.gpu.layouts import CHUNK, SWIZZLED_ROW, WARP, Panel, PanelShape
from llgrad.lower.kernel import address
from llgrad.lower.loops.access import is_aligned
from llgrad.lower.loops.builder import Builder
from llgrad.lower.loops.vectors import stack
from llgrad.lower.machine import lanes_of

# Work-items side by side along k, where a panel is transposed on its way in. More of them read
# longer runs of global memory, and store to fewer banks.
TRANSPOSED_SCALARS = 8
TRANSPOSED_VECTORS = 4
LEAST_COPY = 4  # the smallest asynchronous copy, in bytes
MOST_DIMENSIONS = 5  # of a tensor map


class Reading(NamedTuple):
    """How a factor is read: in vectors of `lanes`, along k or across the panel's lines."""

    along_k: bool
    lanes: int


Reader = Callable[[UOp, Sequence[Index], Sequence[Index]], Reading]  # of a value at (lines, k)


class Factor(NamedTuple):
    """A kernel-stage value at (lines, k). Its other ranges are fixed for a whole panel."""

    value: UOp
    lines: tuple[Index, ...]
    k: tuple[Index, ...]
    reading: Reading


class PanelSource(NamedTuple):
    """The part of a factor that goes into a panel."""

    fixed: Place
    line: Size
    k: Size
    past_lines: bool  # it may overhang: those lines then hold anything
    past_k: bool  # it may overhang: the panel then has zeros there


class Transfer(NamedTuple):
    """The actions that finish copying a panel, to be run once its local memory is free."""

    copies: list[Callable[[], None]]  # in the background
    stores: list[Callable[[], None]]  # of values that are on their way to registers


class Copier(Protocol):
    @property
    def factor(self) -> Factor: ...
    @property
    def shape(self) -> PanelShape: ...

    def fetch(
        self, builder: Builder, item: Size, panel: Panel, window: PanelSource, signal: UOp
    ) -> Transfer:
        """Start to read a panel. Its copies in the background will be counted by `signal`."""


def run_all(actions: Sequence[Callable[[], None]]) -> None:
    for action in actions:
        action()


@dataclass(frozen=True)
class ItemCopier:
    """Copies a panel with `items` work-items. With `instructions`, copies are asynchronous."""

    factor: Factor
    shape: PanelShape
    items: int
    instructions: WarpInstructions | None

    def fetch(
        self,
        builder: Builder,
        item: Size,
        panel: Panel,
        window: PanelSource,
        signal: UOp | None = None,
    ) -> Transfer:
        transfer = Transfer([], [])
        for line, k, active in self._share(item):
            scalars, exists = self._read(window, line, k)
            vector = whole_vector(scalars) if self._keeps_order else None
            if self.instructions and vector is not None and _is_copyable(vector):
                to = builder.address(panel.memory, panel.at(line, k))
                source = builder.address(vector.src[0], address(vector))
                nbytes, exists = len(scalars) * vector.dtype.itemsize, both(exists, vector.src[2])
                copy = partial(self.instructions.copy, builder, to, source, nbytes, exists)
                transfer.copies.append(partial(builder.when, active, copy))
                continue
            if exists is not TRUE:
                scalars, vector = [exists.where(scalar, 0) for scalar in scalars], None
            for at, value in enumerate(
                [vector or stack(scalars)] if self._keeps_order else scalars
            ):
                index = panel.at(*self._advanced(line, k, at))
                builder.emit(value)
                transfer.stores.append(
                    partial(builder.store, panel.memory, index, value, lanes_of(value), active)
                )
        if self.instructions and transfer.copies and signal is not None:
            transfer.copies.append(partial(self.instructions.expect_copies, builder, signal))
        return transfer

    @property
    def _keeps_order(self) -> bool:
        return self.factor.reading.along_k == self.shape.along_k

    def _advanced(self, line: Size, k: Size, lanes: int) -> tuple[Size, Size]:
        return (line, k + lanes) if self.factor.reading.along_k else (line + lanes, k)

    def _read(self, window: PanelSource, line: Size, k: Size) -> tuple[list[UOp], UOp]:
        """The lanes of one vector, and whether it is within the factor's depth."""
        value, lines, depths, (along_k, lanes) = self.factor
        line, k, exists = window.line + line, window.k + k, TRUE
        if window.past_k:
            exists = nonnegative(count(depths) - 1 - k)
            k = _within(k, count(depths), lanes if along_k else 1)
        if window.past_lines:
            line = _within(line, count(lines), 1 if along_k else lanes)
        points = [self._advanced(line, k, at) for at in range(lanes)]
        places = [{**window.fixed, **place(lines, a), **place(depths, b)} for a, b in points]
        return at_lanes([value], places)[value], exists

    def _share(self, item: Size) -> Iterator[tuple[Size, Size, UOp]]:
        """(line, k, whether it exists) for each vector of a panel that an item copies."""
        (along_k, lanes), (lines, depth, *_), items = self.factor.reading, self.shape, self.items
        length, breadth = (depth, lines) if along_k else (lines, depth)
        wanted = (
            length if self._keeps_order else TRANSPOSED_VECTORS if lanes > 1 else TRANSPOSED_SCALARS
        )
        across = math.gcd(
            min(max(wanted, items // breadth), length // lanes), length // lanes, items
        )
        down = math.gcd(items // across, breadth)
        active = nonnegative(across * down - 1 - item)
        for second in range(0, breadth, down):
            for first in range(0, length // lanes, across):
                pair = (item % across + first) * lanes, item // across % down + second
                yield (pair[1], pair[0], active) if along_k else (*pair, active)


def _is_copyable(vector: UOp) -> bool:
    return vector.op is Op.LOAD and lanes_of(vector) * vector.dtype.itemsize >= LEAST_COPY


def _within(position: Size, extent: Size, lanes: int) -> Size:
    """The start of a vector, wrapped into range. Clamping would make many items read one line."""
    return position // lanes % (extent // lanes) * lanes


class _Dimension(NamedTuple):
    extent: Size
    stride: Size


class Boxes(NamedTuple):
    """A factor as an array for the copy engine: dimensions along a run, across runs, and others."""

    tensor: TensorMap
    along: tuple[Size, ...]  # extents, from the outermost
    across: tuple[Size, ...]
    others: tuple[Index, ...]


def as_boxes(factor: Factor, shape: PanelShape) -> Boxes | None:
    """The factor as an array, if a copy engine can fill a panel of this shape from it."""
    value = factor.value
    if shape.padding or value.op is not Op.LOAD or value.src[2] is not TRUE:
        return None
    index = address(value)
    others = tuple(sorted(free_ranges(index) - {*factor.lines, *factor.k}, key=lambda x: x.order))
    axes = (*factor.lines, *factor.k, *others)
    strides = {axis: step for axis in axes if (step := stride(index, axis)) is not None}
    start = index - total(axis * step for axis, step in strides.items())
    if len(strides) < len(axes) or free_ranges(start) or not is_aligned(start, CHUNK, {}):
        return None
    groups = (factor.k, factor.lines) if shape.along_k else (factor.lines, factor.k)
    along, across = (_merged(group, strides) for group in groups)
    dimensions = [*along[::-1], *across[::-1], *[_Dimension(x.extent, strides[x]) for x in others]]
    extents, steps = zip(*dimensions)
    fits = (
        len(dimensions) <= MOST_DIMENSIONS
        and steps[0] == 1
        and all(low(x) > 0 and is_aligned(x, CHUNK, {}) and not free_ranges(x) for x in steps[1:])
        and max(map(high, extents)) < 1 << 31
        and (len(along) == 1 or is_aligned(along[-1].extent, SWIZZLED_ROW, {}))
        and (len(across) == 1 or is_aligned(across[-1].extent, shape.runs, {}))
    )
    box = [1] * len(dimensions)
    box[0], box[len(along)] = SWIZZLED_ROW, shape.runs
    tensor = TensorMap(value.src[0], start, extents, steps, tuple(box))
    sides = [tuple([x.extent for x in group]) for group in (along, across)]
    return Boxes(tensor, sides[0], sides[1], others) if fits else None


def _merged(axes: Sequence[Index], strides: dict[Index, Size]) -> list[_Dimension]:
    dimensions: list[_Dimension] = []
    for axis in axes:
        extent = axis.extent
        if dimensions and dimensions[-1].stride == strides[axis] * extent:
            extent *= dimensions.pop().extent
        dimensions.append(_Dimension(extent, strides[axis]))
    return dimensions


@dataclass(frozen=True)
class BulkCopier:
    """Copies a panel with the copy engine. Item 0 starts a bulk copy for each of its blocks.

    Every work-group describes the array to the copy engine for itself, in `maps` from `start`.
    So the host needs no address, and extents may be known only at run time.
    """

    factor: Factor
    shape: PanelShape
    boxes: Boxes
    instructions: WarpgroupInstructions
    maps: UOp
    start: Size

    def describe(self, builder: Builder, item: Size) -> None:
        """Write the tensor map. One warp does this, before a barrier."""
        area, instructions = builder.scratch(UINT32, MAP_WORDS, shared=True), self.instructions
        local = builder.address(area, 0)
        builder.store(area, item % WARP, area.like(0))
        instructions.synchronize_warp(builder)
        encode = partial(instructions.encode_map, builder, local, self.boxes.tensor)
        builder.when(nonnegative(-(item % WARP)), encode)
        instructions.synchronize_warp(builder)
        instructions.export_map(builder, builder.address(self.maps, self.start), local)

    def acquire(self, builder: Builder) -> None:
        self.instructions.acquire_map(builder, builder.address(self.maps, self.start))

    def fetch(
        self, builder: Builder, item: Size, panel: Panel, window: PanelSource, signal: UOp
    ) -> Transfer:
        shape, boxes, instructions = self.shape, self.boxes, self.instructions
        along, across = (window.k, window.line) if shape.along_k else (window.line, window.k)
        outer = [*unravel(across, boxes.across)[::-1], *[window.fixed[x] for x in boxes.others]]

        def copy() -> None:
            instructions.expect_bytes(builder, signal, shape.length * panel.memory.dtype.itemsize)
            for first in range(0, shape.run_length, SWIZZLED_ROW):
                to = builder.address(panel.memory, panel.start + first * shape.runs)
                corner = [*unravel(along + first, boxes.along)[::-1], *outer]
                tensor = builder.address(self.maps, self.start)
                instructions.copy_box(builder, to, tensor, corner, signal)

        return Transfer([partial(builder.when, nonnegative(-item), copy)], [])
