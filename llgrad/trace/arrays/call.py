"""Calls of a NumPy function: replayed, traced, or left to NumPy."""

import sys
import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from llgrad.engine.cache import LRUCache
from llgrad.engine.device import Device
from llgrad.engine.recipe import Recipe
from llgrad.numpy.casts import numpy_error
from llgrad.trace.arrays.reach import ArrayReach
from llgrad.trace.arrays.recorder import Abandoned
from llgrad.trace.arrays.replay import ArrayReplay, BadIndex, WrongGuess
from llgrad.trace.arrays.run import Options, Run, raises_on_float_errors
from llgrad.trace.report import Finding, Report

# How many shapes of arguments one function keeps traces for, and how many traces for each.
MAX_SHAPES, TRACES_PER_SHAPE = 256, 16
# After this many traces in a row that replays didn't repay, calls on small arrays run in NumPy. A
# shape is traced once its calls there have cost as much as a trace, and so is one call in
# `RETRY_PERIOD`, in case the function has settled.
PATIENCE, RETRY_PERIOD = 5, 256
# A call that can't be replayed, and works on so many elements that its time shows, gets fewer.
LONG_CALL_ELEMENTS, LONG_CALL_PATIENCE = 5_000_000, 2


@dataclass
class _Experience:
    """How tracing has gone for arguments of about one size."""

    misses: int = 0
    patience: int = PATIENCE
    pays: bool = True  # whether a trace beats NumPy even if it is never replayed
    is_defeated: bool = False
    price: int | None = None  # of a trace, in calls that NumPy runs; None if it can't be replayed
    latest: ArrayReplay | None = None
    replays_before: int = 0  # of the whole function, when `latest` was traced

    def advises_numpy(self, sightings: int, replays: int) -> bool:
        """`sightings` counts the earlier calls of these shapes that NumPy has run."""
        if (
            self.latest
            and self.latest.is_used
            and replays - self.replays_before >= (self.price or 0)
        ):
            self.misses, self.latest = 0, None
        self.misses += 1
        if self.is_defeated or self.pays or (self.price is not None and sightings > self.price):
            return self.is_defeated
        return self.misses >= self.patience and self.misses % RETRY_PERIOD != 0


@dataclass
class ArrayTraces:
    """The traces of one function."""

    function: Callable[..., Any]
    report: Report
    device: str | None = None
    is_strict: bool = False
    needs_graph: bool = False
    recipe: Recipe | None = None
    _replays: LRUCache[Hashable, list[ArrayReplay]] = field(
        default_factory=lambda: LRUCache(MAX_SHAPES)
    )
    _sightings: LRUCache[Hashable, int] = field(default_factory=lambda: LRUCache(MAX_SHAPES))
    _wrong_guesses: list[bool] = field(default_factory=list)
    _experience: LRUCache[Hashable, _Experience] = field(
        default_factory=lambda: LRUCache(MAX_SHAPES)
    )

    def find(
        self, args: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[ArrayReplay, Any] | None:
        for replay in self._replays.get(_shapes(args, keywords)) or ():
            if found := replay.guard(self.function, args, keywords):
                replay.is_used = True
                return replay, found
        return None

    def after_bad_index(self, error: BadIndex, args: Any, keywords: Any) -> Any:
        """NumPy raises its own error, once it has made the writes that come before."""
        if isinstance(error, WrongGuess):
            self._wrong_guesses.append(True)
            self.report.replayed -= 1
            return self.trace(ArrayReach(self.function, args, keywords), args, keywords)
        if self.needs_graph:
            raise numpy_error(error.__cause__ or error)
        return self.function(*args, **keywords)

    def prefers_numpy(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
        experience = self._experience.get(_magnitudes(args, keywords))
        if experience is None or self.is_strict or self.needs_graph:
            return False
        shapes = _shapes(args, keywords)
        sightings = 0 if shapes in self._replays else self._sightings.get(shapes) or 0
        if numpy := experience.advises_numpy(sightings, self.report.replayed):
            self._sightings[shapes] = sightings + 1
            self.report.note_numpy(None if experience.is_defeated else _TOO_SMALL)
        return numpy

    def trace(self, reach: ArrayReach, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        size = _magnitudes(args, keywords)
        if (experience := self._experience.get(size)) is None:
            experience = self._experience[size] = _Experience()
        options = (self.device, self.is_strict, self.needs_graph, self.recipe, self._wrong_guesses)
        run = Run(reach, Options(*options))
        try:
            return run.call(self.function, args, keywords)
        except Abandoned:
            pass
        finally:
            self._learn(run, experience, _shapes(args, keywords))
        if self.is_strict and (findings := run.findings):
            raise self._refusal(findings[0])
        self.report.note_numpy(None)
        result = self.function(*args, **keywords)
        if run.failure is not None:  # NumPy had no such trouble
            if self.is_strict:
                raise self._refusal(run.failure)
            experience.is_defeated = True
            self.report.note_numpy(run.failure, calls=0)
        return result

    @property
    def _has_choice(self) -> bool:
        """Whether the user has left it open how the function runs."""
        return not (self.is_strict or self.needs_graph or self.device or self.recipe)

    def _refusal(self, finding: Finding) -> RuntimeError:
        return RuntimeError(f"{self.report.name} can't be compiled as a whole: {finding}")

    def _learn(self, run: Run, experience: _Experience, shapes: Hashable) -> None:
        trace, defeat = run.trace, run.defeat
        if defeat is not None:
            experience.is_defeated = not raises_on_float_errors()
            if defeat.is_hopeless and not self.report.has(defeat.reason) and not self.is_strict:
                message = f"llgrad runs {self.report.name} in NumPy, because {defeat.reason}"
                warnings.warn_explicit(message, RuntimeWarning, defeat.file or "?", defeat.line)
            self.report.note_numpy(defeat, calls=0)
        if trace is None or trace.is_abandoned:
            return
        costs = trace.program.runs + 1, run.reach.size, trace.program.planned
        experience.pays = trace.pace.pays_without_replay(*costs)
        experience.price = None if run.replay is None else trace.pace.calls_to_repay(*costs)
        experience.latest, experience.replays_before = run.replay, self.report.replayed
        is_long = bool(trace.obstacles) and trace.pace.elements > LONG_CALL_ELEMENTS
        experience.patience = LONG_CALL_PATIENCE if is_long else PATIENCE
        self.report.note_trace(trace.program.kernels, list(trace.obstacles))
        if self._has_choice and trace.pace.loses_by_sorting(_threads(trace.device)):
            experience.is_defeated = True
            self.report.note_numpy(_SORTS, calls=0)
        elif run.replay is not None:
            others = self._replays.get(shapes) or []
            self._replays[shapes] = [run.replay, *others[: TRACES_PER_SHAPE - 1]]


_TOO_SMALL = Finding("each call would need a trace, and its arrays are too small to repay that")
_SORTS = Finding("most of its work is sorting, which NumPy does faster on so few cores")


def _threads(device: Any) -> int:
    return device.target.threads if device.name == Device.CPU else sys.maxsize


def _shapes(args: tuple[Any, ...], keywords: dict[str, Any]) -> Hashable:
    return tuple(
        [
            x.shape if isinstance(x, np.ndarray) else x if type(x) is int else None
            for x in (*args, *keywords.values())
        ]
    )


def _magnitudes(args: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, ...]:
    return tuple(
        [
            (x.size.bit_length() // 2, x.dtype)
            if isinstance(x, np.ndarray)
            else x.bit_length() // 4
            if type(x) is int
            else x
            if type(x) in (bool, str)
            else type(x)
            for x in (*args, *keywords.values())
        ]
    )
