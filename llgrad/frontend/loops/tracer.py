"""The tracer of a routine: its own rules first, and then the usual ones."""

import operator
import random
from collections import deque
from collections.abc import Mapping, Sequence
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np

from llgrad.frontend.interpreter.frames import Frame
from llgrad.frontend.interpreter.machine import NO_KEYWORDS
from llgrad.frontend.interpreter.primitives import load_cell, load_global
from llgrad.frontend.loops import front_calls
from llgrad.frontend.loops.containers import lists, tables
from llgrad.frontend.loops.control.repetition import LoopMachine
from llgrad.frontend.loops.control.state import LoopHeap, States
from llgrad.frontend.loops.core import absences
from llgrad.frontend.loops.core.context import DECLINED, Lessons, LoopContext, takes
from llgrad.frontend.loops.core.values import Limit, Maybe, Scalar, Value, is_ndarray
from llgrad.frontend.loops.numpy import arrays, calls
from llgrad.frontend.loops.numpy.calls import count_of
from llgrad.frontend.loops.numpy.operands import LoopRecorder, as_weak
from llgrad.frontend.loops.rules import rules_for
from llgrad.frontend.stops import GiveUp
from llgrad.frontend.tracer.kinds import BUILTIN_METHODS, name_of
from llgrad.frontend.tracer.library import is_numpys
from llgrad.numpy.base import Array
from llgrad.numpy.host_calls import map_leaves

MAX_STEPS = 150_000  # over all passes, which take a second or two
FEWER_STEPS = 15_000  # once those were in vain, since each stretch of the function may try again
_MAKERS = (list, deque, sorted, operator.mul, operator.add)  # of new lists
_READERS = (len, operator.getitem, iter, bool, sum, max, min)  # of lists, which they only read
_READS = (getattr, load_global, load_cell)


class _Machine(LoopMachine):
    def loop(self, frame: Frame, unused: None) -> None:
        if not self.t.is_over_leaves:
            super().loop(frame, unused)

    def build(self, frame: Frame, how: Any) -> None:
        super().build(frame, how)
        if how[0] is list:
            frame.stack[-1] = lists.note_new(self.t, frame.stack[-1])


class LoopTracer(LoopContext):
    machine: LoopMachine

    def __init__(self, recorder: LoopRecorder, home: str, lessons: Lessons) -> None:
        super().__init__(recorder, home, lessons, heap := LoopHeap(recorder, self))
        self.machine = _Machine(self, States(self, heap))
        recorder.extent = lambda size: as_weak(self, self.integer(size))
        recorder.count = partial(count_of, self)

    def enters(self, function: FunctionType, args: Sequence[Any]) -> bool:
        return function.__globals__ is vars(random) or super().enters(function, args)

    def repeat(self) -> None:
        options = self.recorder.options
        steps = self.machine.steps + self.machine.spent + self.effort
        if self.will_exceed(FEWER_STEPS if options.was_too_long else MAX_STEPS, steps):
            options.was_too_long |= steps > MAX_STEPS and not options.needs_routine
            raise GiveUp("it is a long loop over Python's objects")

    def call(
        self,
        function: Any,
        args: Sequence[Any],
        keywords: Mapping[str, Any] = NO_KEYWORDS,
        tail: bool = False,
    ) -> Any:
        if self.lessons.has_absences and any(type(x) is Maybe for x in args):
            args = absences.operands(self, function, args)
        result = self._own(function, args, keywords)
        if result is DECLINED:
            result = super().call(function, args, keywords, tail)
        kind = type(result)
        if self.recorder.has_tensors:
            raise GiveUp("it uses tensors")
        if kind is bool and any(function is x for x in _READS):
            self.flag_read_at = self.machine.steps
        is_table = kind is function and kind in tables.KINDS
        is_made = is_table or (kind in (list, deque) and any(function is x for x in _MAKERS))
        if is_made and not self.heap.is_outside(result) and id(result) not in self.list_sites:
            return (tables if is_table else lists).note_new(self, result)
        if kind is Array or (kind is tuple and result and type(result[0]) is Array):
            return map_leaves(lambda x: calls.adopt(self, x) if type(x) is Array else x, result)
        return result if function is next else self.bound(result)

    def _own(self, function: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        if self.additions and (is_numpys(function) or any(function is x for x in _READERS)):
            args = [lists.as_read(self, x) for x in args]
        if (result := front_calls.call(self, function, args, keywords)) is not DECLINED:
            return result
        for known in rules_for(function):
            result = known(self, *args, **keywords) if takes(known, args, keywords) else DECLINED
            if result is not DECLINED:
                return result
        if is_numpys(function):
            return arrays.call_numpy(self, function, args, keywords)
        if type(function) not in BUILTIN_METHODS or not args:
            return DECLINED
        if is_ndarray(args[0]) and function.__objclass__ is np.ndarray:
            return arrays.call_method(self, function.__name__, args, keywords)
        if function.__name__.startswith("__") and len(args) == 2 and _is_foreign(*args):
            return NotImplemented
        if isinstance(args[0], Value):
            raise Limit(f"{name_of(function)} of a value that a loop computes", reads=True)
        return DECLINED


def _is_foreign(number: Any, other: Any) -> bool:
    """Whether a Python number leaves an operator to its other operand."""
    is_python = type(number) is Scalar and number.kind in (int, float)
    is_known = type(other).__module__ in ("builtins", "numpy")
    return is_python and not (is_known or isinstance(other, Value | int | float))
