"""Runs a machine's operations as CPython would, on real objects."""

import operator
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from types import CodeType, FunctionType
from typing import Any

from llgrad.engine.signals import entered_without_signals
from llgrad.frontend.interpreter.bytecode import Code
from llgrad.frontend.interpreter.frames import NULL, Frame, Unread
from llgrad.frontend.interpreter.primitives import MISSING, load_cell

# Each would see the variable that `prepare_call` adds, or must change the frame itself.
NEED_THE_FRAME = {id(x) for x in (locals, vars, dir, eval, exec, breakpoint)}


def prepare_call(
    frame: Frame,
    function: Callable[..., Any],
    args: Sequence[Any],
    keywords: Mapping[str, Any],
    shows_variables: bool = True,
) -> Callable[[], Any]:
    """Wrap a call so that it is made from a real frame with this one's file, line and variables.

    Tracebacks, warnings, loggers and libraries such as NumExpr look at their caller.
    """
    source, variables = frame.code.source, {}
    for name, value in zip(frame.code.names, frame.slots if shows_variables else ()):
        value = value.value if type(value) is Unread else value
        if value is not NULL and (name in source.co_cellvars or name in source.co_freevars):
            value = load_cell(value) if hasattr(type(value), "cell_contents") else value
        if value is not NULL and value is not MISSING and name.isidentifier():
            variables[name] = value
    caller = FunctionType(_caller(frame.code, frame.line, tuple(variables)), frame.scope)
    return partial(caller, partial(operator.call, function, *args, **keywords), *variables.values())


def warn_from(
    frames: Sequence[Frame],
    /,
    message: Any,
    category: Any = None,
    stacklevel: int = 1,
    *rest: Any,
    **options: Any,
) -> None:
    """`warnings.warn`, whose levels count these frames, and then the callers outside llgrad."""
    if stacklevel <= len(frames):
        frame = frames[-max(stacklevel, 1)]
        prepare_call(frame, warnings.warn, (message, category, 1, *rest), options)()
        return
    own = 2  # this frame, and the one that stands for the innermost
    warnings.warn(message, category, own + stacklevel - len(frames), *rest, **options)


def with_traceback(error: BaseException, frames: Iterable[Frame]) -> BaseException:
    """An exception, with a line for each of the machine's frames that it has left, in order."""
    for frame in frames:
        try:
            prepare_call(frame, _throw, (error,), {}, shows_variables=False)()
        except BaseException as caught:
            lines: Any = caught.__traceback__.tb_next  # type: ignore[union-attr]
            lines.tb_next = lines.tb_next.tb_next  # past `_throw`
            error.with_traceback(lines)
    return error


def _throw(error: BaseException) -> None:
    raise error


@lru_cache(1024)
def _caller(code: Code, line: int, names: tuple[str, ...]) -> CodeType:
    unused = [f"x{at}" for at in range(len(names))]
    template = entered_without_signals(eval(f"lambda call, {', '.join(unused)}: call()")).__code__
    return template.replace(  # type: ignore[no-any-return]
        co_varnames=(".call", *names),
        co_filename=code.source.co_filename,
        co_name=code.source.co_name,
        co_qualname=code.source.co_qualname,
        co_firstlineno=line,
        co_linetable=_one_line(len(template.co_code) // 2),
    )


def _one_line(units: int) -> bytes:
    """A line table that puts every instruction on the first line, with no columns."""
    return bytes([0b1_1101_000, 0]) * units
