"""Sending each call of a jitted function to a replay, or to the tracer for its kind of code."""

import weakref
from collections.abc import Callable
from typing import Any

from llgrad.engine.cache import on_clear
from llgrad.engine.recipe import Recipe
from llgrad.engine.signals import guard_removals
from llgrad.numpy.base import Array
from llgrad.tensor import Tensor
from llgrad.trace.arrays.call import ArrayTraces
from llgrad.trace.arrays.direct import array_shortcut
from llgrad.trace.arrays.reach import ArrayReach
from llgrad.trace.arrays.replay import ArrayReplay, BadIndex
from llgrad.trace.guard import Shortcut
from llgrad.trace.replay import Replay
from llgrad.trace.report import Report
from llgrad.trace.shortcut import tensor_shortcut
from llgrad.trace.tensors import TensorTraces, leaves


class Dispatcher:
    def __init__(
        self,
        function: Callable[..., Any],
        recipe: Recipe,
        is_strict: bool = False,
        device: str | None = None,
        otherwise: Callable[..., Any] | None = None,
    ) -> None:
        """With `otherwise`, NumPy code is always traced, and that gets the other calls."""
        self.function, self._otherwise = function, otherwise
        self._recipe, self._is_strict, self._device = recipe, is_strict, device
        self.report = Report(str(getattr(function, "__qualname__", type(function).__name__)))
        self.clear()
        _dispatchers.add(self)

    def clear(self) -> None:
        function, report, recipe = self.function, self.report, self._recipe
        self._latest: Replay | ArrayReplay | None = None
        self._shortcut: Shortcut | None = None
        self._is_of_tensors = False
        self._tensors = TensorTraces(function, report, recipe)
        self._tensors.is_strict = self._is_strict
        self._arrays = ArrayTraces(
            function,
            report,
            self._device,
            self._is_strict,
            needs_graph=self._otherwise is not None,
            recipe=None if recipe == Recipe() else recipe,
        )

    def call(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if quick := self._shortcut:
            if (result := quick(self.function, args, keywords)) is not None:
                self.report.replayed += 1
                return result
            self._shortcut = None
        replay = self._latest
        if not (replay and (found := replay.guard(self.function, args, keywords))):
            if not (known := self._arrays.find(args, keywords)):
                return self._miss(args, keywords)
            replay, found = known
            self._latest = replay
        else:  # for the second time in a row
            if replay.shortcut is ...:
                replay.shortcut = _shortcut(replay)
            self._shortcut = replay.shortcut
        self.report.replayed += 1
        try:
            return replay.run(found[0], found[1])
        except BadIndex as error:
            bad_index = error
        try:
            return self._arrays.after_bad_index(bad_index, args, keywords)
        finally:
            del bad_index  # its traceback holds this frame, and so the arguments

    def _miss(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if args and type(args[0]) is Tensor:
            return self._call_on_tensors(args, keywords)
        if self._arrays.prefers_numpy(args, keywords):
            return self.function(*args, **keywords)
        kinds = set(map(type, leaves([args, keywords], depth=3)))
        if any(issubclass(kind, Array) for kind in kinds):  # these are lazy and compiled already
            return (self._otherwise or self.function)(*args, **keywords)
        of_tensors = self._is_of_tensors and not any(hasattr(x, "strides") for x in kinds)
        if not (of_tensors or any(issubclass(kind, Tensor) for kind in kinds)):
            reach = ArrayReach(self.function, args, keywords)
            if reach.is_numpy_code:
                return self._arrays.trace(reach, args, keywords)
            self._is_of_tensors = reach.has_tensors
            del reach
        return self._call_on_tensors(args, keywords)

    def _call_on_tensors(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if self._otherwise is not None:
            return self._otherwise(*args, **keywords)
        try:
            return self._tensors.call(args, keywords)
        finally:
            self._latest = self._tensors.latest


def _shortcut(replay: Replay | ArrayReplay) -> Shortcut | None:
    return tensor_shortcut(replay) if isinstance(replay, Replay) else array_shortcut(replay)


def _clear() -> None:
    for dispatcher in list(_dispatchers):
        dispatcher.clear()


_dispatchers: weakref.WeakSet[Dispatcher] = guard_removals(weakref.WeakSet())
on_clear(_clear)
