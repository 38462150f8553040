"""Variables that hold a tuple or an array on some paths, and None or no value on others.

Where such paths meet, each value becomes a `Maybe`, whose absent part is a blank. A blank makes an
array's shape a run-time value, so a trace does this only once it has failed without.
"""

import operator
from collections.abc import Sequence
from types import FunctionType, MethodType
from typing import Any

from llgrad.frontend.interpreter.frames import NULL, Unread
from llgrad.frontend.loops.core import forms
from llgrad.frontend.loops.core.context import LoopContext
from llgrad.frontend.loops.core.forms import Mismatch, Structure
from llgrad.frontend.loops.core.front_values import FrontArray
from llgrad.frontend.loops.core.values import PRESENT, Maybe, options_of
from llgrad.frontend.tracer.library import is_numpys

_IDENTITIES = (operator.is_, operator.is_not)
_TRUTHS = (bool, operator.truth, operator.not_)


class Absence(Mismatch):
    """Values that meet would agree as `Maybe`s."""


def model_of(t: LoopContext, values: Sequence[Any]) -> Any:
    """What some values are where they are present, if any may be absent. Otherwise None."""
    values = [*map(_read, values)]
    given = [x.value if type(x) is Maybe else x for x in values if not is_absent(x)]
    if not given or not any(type(x) is Maybe or is_absent(x) for x in values):
        return None
    kinds = [x.kind for x in forms.leaves_of(t, given[0]).values() if type(x) is Structure]
    if not kinds or list in kinds or FrontArray in kinds or not t.launches:
        return None
    if not t.lessons.has_absences:
        raise Absence(forms.UNLIKE)
    return forms.blank(t, given[0])


def as_maybe(t: LoopContext, value: Any, model: Any) -> Maybe:
    if type(value := _read(value)) is Maybe:
        return value
    return Maybe(value, forms.blank(t, model)) if is_absent(value) else Maybe(PRESENT, value)


def _read(value: Any) -> Any:
    return value.read(value.expression, value.value) if type(value) is Unread else value


def is_absent(value: Any) -> bool:
    return all(x is None or x is NULL for x in options_of(value))


def operands(t: LoopContext, function: Any, args: Sequence[Any]) -> Sequence[Any]:
    """A call's arguments, without `Maybe`s unless it only passes them on."""
    is_entered = type(function) in (FunctionType, MethodType) and not is_numpys(function)
    if is_entered or function is setattr:
        return args
    first, *others = args
    is_none_test = any(function is x for x in _IDENTITIES) and others[0] is None
    is_truth_test = any(function is x for x in _TRUTHS) and type(first.value) is tuple
    if is_none_test or (is_truth_test and first.value):
        return first.state, *others
    return [present(t, x) if type(x) is Maybe else x for x in args]


def present(t: LoopContext, maybe: Maybe) -> Any:
    """Its value. If that is absent, the routine is abandoned."""
    is_present = forms.lift(t, t.call(bool, (maybe.state,))).node
    t.builder.check(is_present, "it uses a value that may be None")
    return maybe.value
