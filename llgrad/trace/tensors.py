"""Calls of a function of tensors: traced once, and then run as one native call."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from llgrad.engine.cell import Cell, traced_by
from llgrad.engine.device import Device
from llgrad.engine.families import VARIANTS
from llgrad.engine.recipe import Recipe
from llgrad.engine.shared import SharedCell
from llgrad.ir.uop import UOp
from llgrad.tensor import Tensor
from llgrad.tensor.generator import state_cell
from llgrad.tensor.modes import mode
from llgrad.trace.compile import compile_trace
from llgrad.trace.reach import Reach
from llgrad.trace.recorder import NeedsPlainInts, Recorder, Unreplayable
from llgrad.trace.replay import Replay
from llgrad.trace.report import Finding, Report
from llgrad.trace.results import take_apart, with_plain_floats
from llgrad.trace.sizes import SizeTape

# How many traces one function keeps. A call that fits none has tried the guards of them all.
MAX_TRACES = 32


class TensorTraces:
    """The traces of one function."""

    def __init__(self, function: Callable[..., Any], report: Report, recipe: Recipe) -> None:
        self.function, self._report, self._recipe = function, report, recipe
        self.latest: Replay | None = None
        self.is_strict = False
        self._replays: list[Replay] = []  # the most recently used first
        # For each positional argument, the views that it has been while it was only read.
        self._views: defaultdict[int, set[UOp]] = defaultdict(set)
        self._copies_views = True
        self._keeps_floats = False  # if so, it gets real ones
        self._first_ints: dict[int, int] = {}  # by position, from a call that can be replayed
        self._moving: set[int] = set()  # the positions of the ints that have changed since
        self._takes_sizes = True

    def call(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        given, args, apart = args, *self._copy_moving_views(args)
        for replay in self._replays:
            if found := replay.guard(self.function, args, keywords):
                self._report.replayed += 1
                break
        else:
            if _overlap([*args, *keywords.values()]):
                return _realized(self.function(*given, **keywords))
            traced = self._trace_with_sizes(args, keywords, apart)
            if not isinstance(traced, _Compiled):
                return traced
            replay, found = traced
            if replay.kernels and self._recipe != Recipe():
                replay.kernels.follow(self._recipe, *found)
            self._note_views(args, replay, found[0])
            self._report.note_trace(
                len(replay.kernels.schedule.kernels) if replay.kernels else 0, []
            )
        others = [other for other in self._replays if other is not replay]
        self._replays, self.latest = [replay, *others[: MAX_TRACES - 1]], replay
        if apart and any(found[0][place] in apart for place in replay.exposed):
            self._copies_views = False
            return self.call(given, keywords)
        return replay.run(*found)

    def _note_views(self, args: tuple[Any, ...], replay: Replay, cells: list[Any]) -> None:
        exposed = {cells[place] for place in replay.exposed}
        for place, value in enumerate(args):
            if isinstance(value, Tensor) and value._view is not None:
                views = self._views[place]
                if value._cell not in exposed and len(views) < VARIANTS:
                    views.add(value._view)

    def _copy_moving_views(self, args: tuple[Any, ...]) -> tuple[tuple[Any, ...], set[Cell]]:
        """Copy a view such as `data[i : i + 64]`, which would need a trace for each `i`.

        Also gives the cells that the call must then neither change nor return.
        """
        copied, apart = list(args), set()
        for place, views in list(self._views.items()) if self._copies_views else ():
            value = args[place] if place < len(args) else None
            view = value._view if isinstance(value, Tensor) else None
            if view is not None and len(views) >= VARIANTS and view not in views:
                copied[place] = copy = args[place].clone()
                apart |= {args[place]._cell, copy._cell}
        return tuple(copied), apart

    def _trace_with_sizes(
        self, args: tuple[Any, ...], keywords: dict[str, Any], apart: set[Cell]
    ) -> Any:
        """As `_trace`. The ints that have changed are run-time values, where that works."""
        ints = {at: x for at, x in enumerate((*args, *keywords.values())) if type(x) is int}
        self._moving |= {at for at, x in ints.items() if self._first_ints.get(at, x) != x}
        sizes = self._moving & set(ints) if self._takes_sizes else set()
        if sizes:
            with suppress(NeedsPlainInts):
                traced = self._trace(args, keywords, apart, sizes)
                self._takes_sizes = isinstance(traced, _Compiled)
                return traced
        traced = self._trace(args, keywords, apart, set())
        self._takes_sizes &= not sizes  # only now, since a bad index is the caller's mistake
        if isinstance(traced, _Compiled):
            self._first_ints = ints | self._first_ints
        return traced

    def _trace(
        self, args: tuple[Any, ...], keywords: dict[str, Any], apart: set[Cell], sizes: set[int]
    ) -> Any:
        """A `_Compiled`, or else the result of a call that can't be replayed."""
        function = self.function
        _refuse_arrays([*args, *keywords.values()])
        state_cell(Device.default)  # or the first draw would make it, and it would outlive the call
        reach, modes = Reach(function, args, keywords, sizes), (Tensor.training, mode.records)
        given = enumerate((*args, *keywords.values()))
        numbers = {at: x for at, x in given if type(x) is float or at in sizes}
        trace = Recorder(SizeTape(list(numbers.values())))
        found: dict[int, Tensor] = {}
        obstacle, build = reach.obstacle, None
        try:
            with traced_by(trace):
                result = self._call_with_stand_ins(args, keywords, trace.tape, numbers)
                try:
                    build = take_apart(result, found, reach)
                except Unreplayable as reason:
                    obstacle = str(reason)
                tensors = _prepared(found, trace)
        except (Exception, NeedsPlainInts) as error:
            if not sizes:
                raise
            if reach.matches(Reach(function, args, keywords, sizes)):
                raise NeedsPlainInts from None
            self._takes_sizes, stopped = False, not isinstance(error, Exception)
            if stopped:
                raise RuntimeError(
                    "a jitted function changed a Python object, and then read a tensor that "
                    "depends on an int argument. No tensor has changed, and the next call will work"
                ) from None
            raise
        finally:
            trace.tape.close()
        result = with_plain_floats(result)
        if trace.tape.recall():
            obstacle = "it keeps a number that it was given"
            self._keeps_floats |= not sizes
        elif modes != (Tensor.training, mode.records) or not reach.matches(
            Reach(function, args, keywords, sizes)
        ):
            obstacle = "it changes Python objects"
        if obstacle is None and build is not None:
            del result
            try:
                replay = compile_trace(trace, reach, tensors, build)
                if fetched := replay.guard(function, args, keywords):
                    return _Compiled(replay, fetched)
                obstacle = "another thread has changed what it uses"
            except Unreplayable as reason:
                obstacle = str(reason)
            result = build(tensors, trace.tape.values)
        self._report.note_trace(0, [Finding(str(obstacle))])
        if self.is_strict:
            raise RuntimeError(f"{self._report.name} can't be compiled as a whole: {obstacle}")
        if apart:
            self._copies_views = False
            if not apart.isdisjoint(trace.values):
                raise RuntimeError(
                    "a jitted function wrote to an argument that is a view, which it had only "
                    "read in earlier calls. No tensor has changed, and the next call will work"
                )
        if sizes:
            trace.fix_sizes(reach.cells)
        trace.finish()
        return result

    def _call_with_stand_ins(
        self, args: tuple[Any, ...], keywords: dict[str, Any], tape: SizeTape, at: Iterable[int]
    ) -> Any:
        given = [*args, *keywords.values()]
        for place, position in enumerate(at):
            real = self._keeps_floats and type(given[position]) is float
            given[position] = float(tape.stand_in(place)) if real else tape.stand_in(place)
        return self.function(*given[: len(args)], **dict(zip(keywords, given[len(args) :])))


class _Compiled(NamedTuple):
    replay: Replay
    found: tuple[list[Any], list[Any]]  # what its guard gives for this call


def _prepared(found: dict[int, Tensor], trace: Recorder) -> list[Tensor]:
    """The result's tensors, with each cell known to the trace and no larger than it must be."""
    tensors = list(found.values())
    found.clear()
    for tensor in tensors:
        if trace.owns(tensor._cell):
            tensor._collapse()
        else:
            trace.load(tensor._cell, "value")
    return tensors


def leaves(value: Any, depth: int = 8) -> list[Any]:
    if isinstance(value, dict | list | tuple) and depth:
        items = value.values() if isinstance(value, dict) else value
        return [leaf for item in items for leaf in leaves(item, depth - 1)]
    return [value]


def _refuse_arrays(arguments: list[Any]) -> None:
    if any(isinstance(leaf, np.ndarray) for leaf in leaves(arguments)):
        raise TypeError(
            "a jitted function that uses Tensors takes Tensors, not NumPy arrays: "
            "pass Tensor(array) or Tensor.from_numpy(array)"
        )


def _overlap(arguments: list[Any]) -> bool:
    """Whether two arguments share an array's memory without being views of one tensor."""
    cells = {leaf._cell for leaf in leaves(arguments) if isinstance(leaf, Tensor)}
    shared = [cell for cell in cells if isinstance(cell, SharedCell)]
    return any(a.overlaps(b) for at, a in enumerate(shared) for b in shared[:at])


def _realized(result: Any) -> Any:
    if tensors := [leaf for leaf in leaves(result) if isinstance(leaf, Tensor)]:
        Tensor.realize(*tensors)
    return result
