"""Hands the machine's frames back to CPython.

A frame becomes a copy of its function with a prologue, which fills the variables and the stack and
then jumps to the right instruction. This is all that writes bytecode.
"""

import dis
import inspect
import opcode
from collections.abc import Callable, Iterator
from functools import partial
from operator import call
from types import CellType, CodeType, FunctionType
from typing import Any

from llgrad.engine.unseen import unseen
from llgrad.frontend.interpreter.bytecode import VERSION
from llgrad.frontend.interpreter.frames import NULL, Frame
from llgrad.frontend.interpreter.native import with_traceback

_NO_LOCATION = 0b1_1111_000  # an entry of the line table, whose low bits are its length less one
_WITHOUT_SIGNALS = 2  # a RESUME as after a `yield from`
_NEED_BOOL = ("POP_JUMP_IF_TRUE", "POP_JUMP_IF_FALSE", "UNARY_NOT") if VERSION >= 13 else ()


@unseen
def hand_back(
    frames: list[Frame], error: BaseException | None = None, allow: Callable[[Any], Any] = call
) -> Any:
    """Finish a call. With `error`, the innermost frame's latest instruction has raised that.

    `allow` makes each call in which a signal's handler may raise.
    """
    result, innermost = NULL, len(frames) - 1
    while frames:
        frame = frames[-1]
        if error is not None and len(frames) <= innermost:
            with_traceback(error, [frame])
        if error is not None and not frame.catch(error):
            del frames[-1]
            continue
        if result is not NULL:
            frame.stack.append(result)
        result, error = NULL, None
        try:
            result = allow(partial(_enter, frames, _resumed(frame)))
        except BaseException as raised:
            error = raised
    try:
        if error is not None:
            raise error
        return result
    finally:
        del error  # its traceback holds this frame


def real_generator(frame: Frame, is_started: bool) -> Any:
    """A generator that goes on from where the machine's has stopped."""
    frame.at = frame.begun  # it makes itself, or yields, once more
    if is_started:
        frame.stack.append(None)
    generator = _enter([frame], _resumed(frame, is_started))
    if is_started:
        next(generator)
    return generator


@unseen
def _enter(frames: list[Frame], function: FunctionType) -> Any:
    """The function takes the innermost frame's place. Its prologue replaces every argument."""
    code = function.__code__
    keywords = dict.fromkeys(code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount])
    # From here until the prologue has jumped, CPython doesn't look for signals.
    frames[-1].slots, frames[-1].stack = [], []
    del frames[-1]
    return function(*[None] * code.co_argcount, **keywords)


def _resumed(frame: Frame, is_generator: bool = False) -> FunctionType:
    code, constants = frame.code.source, list(frame.code.source.co_consts)
    offset = frame.code.instructions[frame.at].offset

    def push(value: Any) -> bytes:
        if value is NULL:
            return _encode("PUSH_NULL")
        constants.append(iter([value]))  # which holds the value no longer than the frame does
        return _encode("LOAD_CONST", len(constants) - 1) + _encode("UNPACK_SEQUENCE", 1)

    parts = [_encode("RETURN_GENERATOR"), _encode("POP_TOP")] if is_generator else []
    parts += [push(value) + _encode("STORE_FAST", at) for at, value in enumerate(frame.slots)]
    parts += map(push, frame.stack)
    if is_generator or not code.co_flags & inspect.CO_GENERATOR:
        parts.append(_encode("RESUME", 0 if is_generator else _WITHOUT_SIGNALS))
    if _opcode_at(code, offset) in _NEED_BOOL:
        parts.append(_encode("TO_BOOL"))
    prologue = b"".join([*parts, _encode("JUMP_FORWARD", offset // 2)])
    units = len(prologue) // 2
    code = code.replace(
        co_code=prologue + code.co_code,
        co_consts=tuple(constants),
        co_stacksize=code.co_stacksize + 2,
        co_linetable=bytes([_NO_LOCATION] * units) + code.co_linetable,
        co_exceptiontable=bytes(_exception_table(code, units)),
    )
    return FunctionType(code, frame.scope, closure=tuple([CellType() for _ in code.co_freevars]))


def _opcode_at(code: CodeType, offset: int) -> str:
    names = (dis.opname[byte] for byte in code.co_code[offset::2])
    return next(name for name in names if name != "EXTENDED_ARG")


def _encode(name: str, arg: int = 0) -> bytes:
    prefix = _encode("EXTENDED_ARG", arg >> 8) if arg >> 8 else b""
    entries = opcode._inline_cache_entries  # type: ignore[attr-defined]
    caches = entries.get(name, 0) if VERSION >= 13 else entries[dis.opmap[name]]
    return prefix + bytes([dis.opmap[name], arg & 255]) + bytes(2 * caches)


def _exception_table(code: CodeType, shift: int) -> Iterator[int]:
    """A byte has six bits of a number. Bit 6 says that more follow, and bit 7 starts an entry."""
    for start, end, target, depth, lasti in dis.Bytecode(code).exception_entries:  # type: ignore[attr-defined]
        numbers = (start // 2 + shift, (end - start) // 2, target // 2 + shift, 2 * depth + lasti)
        mark = 128
        for number in numbers:
            for place in reversed(range(0, number.bit_length() or 1, 6)):
                yield mark | (64 if place else 0) | (number >> place & 63)
                mark = 0
