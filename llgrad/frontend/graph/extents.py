"""The extents of a trace's inputs as run-time sizes.

A function's first shapes are traced exactly. Once some input's shape keeps changing, each extent
that has changed is a SIZE, which the guard holds to a class of sizes. Extents that are equal, or
that have changed by the same amount, share one. If a trace turns out to need their values, it is
made again with exact shapes. An int that NumPy code uses is treated alike, from its third value on.
"""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

from llgrad.engine.specialization import VARIANTS
from llgrad.frontend.graph.sizes import LONG_AXIS, SizeTape
from llgrad.frontend.shapes import AxisHistory, ShapeLog
from llgrad.frontend.stops import NeedsShapes, Restart
from llgrad.ir.index import Index
from llgrad.ir.ops import Shape, Size

# Plans are made for the top of a class, which is about this many times its first extent if one,
# two or more axes of an input change. More needs fewer traces; less makes tasks that fit better.
HEADROOM = (8, 4, 2)
LONG_CLASS = 16  # the ratio of the ends of a class of long axes


def _are_close(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    """Whether two shapes are within a factor of 2 in size.

    Lengths of real data are, and should share a trace. Layers and benchmarks double theirs.
    """
    fewer, more = sorted(map(math.prod, (first, second)))
    return more < 2 * fewer or not fewer


class _Symbol(NamedTuple):
    """A run-time size, and the axes whose extents are expressed in it."""

    size: Index
    place: int  # on the tape
    axes: list[AxisHistory]


class Extents:
    """The run-time extents of one trace's inputs. An input is a cell, or the id of an ndarray."""

    def __init__(self, tape: SizeTape, log: ShapeLog | None, seen: dict[Hashable, Any]) -> None:
        """Without a `log`, every shape is exact. What is learned about masks goes into `seen`."""
        self._tape, self._log, self._seen = tape, log, seen
        self._counts: set[int] = set()  # the places of the sizes that count masks
        self._inputs: dict[Hashable, tuple[str, list[AxisHistory]]] = {}
        self._exact: set[Hashable] = set()
        self._sized: set[Hashable] = set()
        self._symbols: list[_Symbol] = []
        self._ints: dict[int, AxisHistory] = {}  # the ints that keep changing, by place
        # The axes that depend on each size, by its place.
        self._followers: dict[int, list[AxisHistory]] = {}
        self._is_unusual = False  # whether this call's failure says nothing about other calls

    @property
    def places(self) -> list[int]:
        """The places on the tape of the run-time extents and ints, without the masks' counts."""
        return [place for place in self._followers if place not in self._counts]

    @property
    def are_counts(self) -> bool:
        """Whether the trace has run-time sizes, and all of them are counts of masks."""
        return 0 < len(self._counts) == len(self._followers)

    def may_count(self, site: Hashable) -> bool:
        return bool(self._seen.setdefault((site, AxisHistory), AxisHistory()).tries > 0)

    def follow_count(self, place: int, site: Hashable) -> None:
        self._counts.add(place)
        self._followers[place] = [self._seen[site, AxisHistory]]

    def __bool__(self) -> bool:
        return bool(self._followers)

    def __contains__(self, given: Hashable) -> bool:
        """Whether an input has a run-time extent. Its shape is then guarded already."""
        return given in self._sized

    def note(self, given: Hashable, key: Hashable, expression: str, shape: tuple[int, ...]) -> None:
        """Record an input's shape.

        `key` is its path, and `expression` gives its shape in the guard.
        """
        if (log := self._log) is None:
            return
        known = log.input((key, len(shape)), len(shape))
        for axis, extent in zip(known.axes, shape):
            if extent > 1:
                axis.first, axis.largest = axis.first or extent, max(axis.largest, extent)
                axis.has_changed |= extent != axis.first
        self._inputs.setdefault(given, (expression, known.axes))
        if not log.keeps_changing and shape not in known.shapes:
            is_apart = log.calls_repeat and not any(_are_close(shape, x) for x in known.shapes)
            if len(known.shapes) >= VARIANTS and not is_apart:
                log.keeps_changing = True
                raise Restart
            known.shapes.add(shape)

    def note_int(self, key: Hashable, value: int, place: int | None) -> None:
        """Record an int's value. `key` is its path. It has a `place` once it has changed."""
        if self._log is not None:
            (axis,), values = self._log.input((key, int), 1)
            if len(values) <= VARIANTS:
                values.add((value,))
            if place is not None and len(values) > VARIANTS and axis.tries > 0:
                self._ints[place] = axis

    def admits(self, number: Any) -> bool:
        """Whether NumPy's operations get an int's proxy. If not, they get its value."""
        places = self._tape.origins([number._place])
        self._followers |= {at: [self._ints[at]] for at in places if at in self._ints}
        return not places.isdisjoint(self._followers)

    def keep_exact(self, given: Hashable) -> None:
        """Rule out run-time extents for an input, since it has gaps or is seen through a view."""
        self._exact.add(given)
        self._is_unusual |= any(x.has_changed for x in self._inputs.get(given, ("", []))[1])
        if given in self._sized:
            raise NeedsShapes

    def shape(self, given: Hashable, shape: tuple[int, ...]) -> Shape:
        """An input's shape in the graph, with a size for each extent that keeps changing."""
        log, source = self._log, self._tape.source
        if not (log and log.keeps_changing) or given in self._exact or given not in self._inputs:
            return shape
        expression, axes = self._inputs[given]
        varying = [x.has_changed and x.tries > 0 and n > 1 for x, n in zip(axes, shape)]
        if not any(varying) or 0 in shape:
            return shape
        self._sized.add(given)
        headroom, found = HEADROOM[min(sum(varying), len(HEADROOM)) - 1], list[Size](shape)
        for at, name in enumerate(source.unpack(expression, len(shape))):
            if varying[at]:
                found[at] = self._size(name, shape[at], axes[at], headroom)
            else:
                source.refuse_if(f"{name} != {source.constant(shape[at])}")
        return tuple(found)

    def _size(self, name: str, extent: int, axis: AxisHistory, headroom: int) -> Size:
        tape = self._tape
        for size, place, axes in sorted(
            self._symbols, key=lambda x: tape.values[x.place] != extent
        ):
            gap: int = extent - tape.values[place]
            if not gap or (gap == axis.first - axes[0].first and extent != axis.first):
                tape.source.refuse_if(f"{name} != {tape.names[place]} + {gap} or {name} < 2")
                axes.append(axis)
                return size + gap
        place = tape.input(name, extent)._place
        largest = axis.largest if axis.largest <= headroom * extent else extent
        top = 1 << (largest - 1).bit_length()
        top = max(min(top * headroom, LONG_AXIS), 2 * top)
        least = 2 if top <= LONG_AXIS else min(top // LONG_CLASS, extent)
        self._symbols.append(_Symbol(size := tape.input_extent(place, least, top), place, [axis]))
        self._followers[place] = self._symbols[-1].axes
        return size

    def require_several(self, shape: Shape) -> None:
        """Fall back to exact shapes if a run-time extent is 0 or 1 in this call, as after
        a crop."""
        for extent in shape:
            if isinstance(extent, Index) and extent.low < 2 and self._tape.number(extent) < 2:
                self._is_unusual = True
                raise NeedsShapes

    def drop_specialized(self) -> bool:
        """Make exact from now on the extents whose values Python needed.

        Returns whether any were.
        """
        specialized = self._tape.origins(self._tape.specialized) if self._followers else set()
        needed = [axis for place in specialized for axis in self._followers.get(place, ())]
        for axis in needed:
            axis.tries = 0
        return bool(needed)

    def drop_all(self) -> None:
        """Use up one try of each run-time extent, or else of each count: exact ones got further."""
        for place in () if self._is_unusual else self.places or self._counts:
            for axis in self._followers[place]:
                axis.tries -= 1
