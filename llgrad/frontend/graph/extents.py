"""The extents of a trace's inputs as run-time sizes.

A function's first shapes are traced exactly. Once some input's shape keeps changing, each extent
that has changed is a SIZE, which the guard holds to a class of sizes. Extents that are equal, or
that have changed by the same amount, share one. If a trace turns out to need their values, it is
made again with exact shapes. An int that NumPy code uses is treated alike, from its third value on.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from llgrad.engine.specialization import VARIANTS
from llgrad.frontend.graph.sizes import LONG_AXIS, SizeTape
from llgrad.frontend.report import Finding
from llgrad.frontend.stops import NeedsShapes, Restart
from llgrad.ir.index import Index
from llgrad.ir.ops import Shape, Size

MAX_INPUTS = 10_000  # how many inputs' shapes a function remembers
# Plans are made for the top of a class, which is about this many times its first extent if one,
# two or more axes of an input change. More needs fewer traces; less makes tasks that fit better.
HEADROOM = (8, 4, 2)
TRIES = 2  # tries at making an axis a size. One may fail by chance, as `x[:3]` does on three rows
LONG_CLASS = 16  # the ratio of the ends of a class of long axes


@dataclass(eq=False)
class _Axis:
    """The history of one axis of an input, or of an int, across a function's traces."""

    first: int = 0  # its first extent above 1. Extents of 0 and 1 broadcast, and are never sizes
    largest: int = 0
    has_changed: bool = False
    tries: int = TRIES  # none are left once a trace has needed its value


class _Input(NamedTuple):
    """The history of one input."""

    axes: list[_Axis]
    shapes: set[tuple[int, ...]]  # the first few


@dataclass
class ShapeLog:
    """What a function's traces have learned about the shapes of its inputs."""

    inputs: dict[Hashable, _Input] = field(default_factory=dict)  # by path and rank
    # The breaks that happen with exact sizes too, each with the tier that met it.
    breaks: set[tuple[type, Finding]] = field(default_factory=set)
    calls_repeat: bool = False  # whether any call came between the latest two that were traced
    keeps_changing: bool = False

    def input(self, key: Hashable, rank: int) -> _Input:
        if key not in self.inputs:
            if len(self.inputs) > MAX_INPUTS:
                self.inputs.clear()
            self.inputs[key] = _Input([_Axis() for _ in range(rank)], set())
        return self.inputs[key]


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
    axes: list[_Axis]


class Extents:
    """The run-time extents of one trace's inputs. An input is a cell, or the id of an ndarray."""

    def __init__(self, tape: SizeTape, log: ShapeLog | None, seen: dict[Hashable, Any]) -> None:
        """Without a `log`, every shape is exact. What is learned about masks goes into `seen`."""
        self._tape, self._log, self._seen = tape, log, seen
        self._counts: set[int] = set()  # the places of the sizes that count masks
        self._inputs: dict[Hashable, tuple[str, list[_Axis]]] = {}
        self._exact: set[Hashable] = set()
        self._sized: set[Hashable] = set()
        self._symbols: list[_Symbol] = []
        self._ints: dict[int, _Axis] = {}  # the ints that keep changing, by place
        # The axes that depend on each size, by its place.
        self._followers: dict[int, list[_Axis]] = {}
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
        return bool(self._seen.setdefault((site, _Axis), _Axis()).tries > 0)

    def follow_count(self, place: int, site: Hashable) -> None:
        self._counts.add(place)
        self._followers[place] = [self._seen[site, _Axis]]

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

    def _size(self, name: str, extent: int, axis: _Axis, headroom: int) -> Size:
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
