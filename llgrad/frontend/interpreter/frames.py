"""The state of a call that the machine runs."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from llgrad.frontend.interpreter.bytecode import Code
from llgrad.tensor.front import Front

NULL: Any = object()  # an unbound variable, or the `self` of a call that has none


@dataclass(slots=True, eq=False)
class Frame:
    """One call's variables and stack, laid out as CPython's are."""

    code: Code
    scope: dict[str, Any]  # its globals
    slots: list[Any]
    stack: list[Any]
    at: int = 0  # the next instruction
    begun: int = 0  # the instruction that is running

    @property
    def line(self) -> int:
        return self.code.instructions[self.begun].line

    def unload(self) -> None:
        """Rewind by one instruction, if that only loaded the variable that is on top of
        the stack."""
        earlier, load = (self.code.instructions[self.begun - back] for back in (2, 1))
        # Not the second half of a fused pair.
        is_whole = load.op == "load" and load.offset != earlier.offset
        if is_whole and self.stack[-1] is self.slots[load.arg]:
            self.stack.pop()
            self.begun -= 1

    def catch(self, error: BaseException) -> bool:
        """Go to the handler for the latest instruction, if there is one."""
        if (handler := self.code.handler(self.begun)) is None:
            return False
        offset = self.code.instructions[self.begun].offset
        self.stack[handler.depth :] = [offset // 2, error] if handler.lasti else [error]
        self.at = handler.target
        return True


@dataclass(slots=True, eq=False)
class Unread:
    """A value from before a break that the stretch hasn't used yet.

    It gets a guard only when it is.
    """

    read: Callable[[str, Any], Any]
    expression: str  # by which a guard finds it
    value: Any


def drop_dead_arrays(frames: list[Frame]) -> None:
    """Forget the arrays that no instruction will load again, or they might be computed in vain."""
    for frame in frames:
        for slot, value in enumerate(frame.slots):
            if issubclass(type(value), Front) and not frame.code.is_live(slot, frame.at):
                frame.slots[slot] = None


def bind(
    code: Code, args: Sequence[Any], keywords: Mapping[str, Any], part: Callable[[str], Any]
) -> list[Any] | None:
    """The slots at the start of a call, or None if the arguments don't fit.

    `part` gives the function's `__defaults__`, `__kwdefaults__` or `__closure__`.
    """
    source, names = code.source, code.names
    positional, named = source.co_argcount, source.co_argcount + source.co_kwonlyargcount
    slots = [*args[:positional]]
    slots += [NULL] * (len(names) - len(slots))
    extra, others = named, {}
    if source.co_flags & inspect.CO_VARARGS:
        slots[named], extra = tuple(args[positional:]), named + 1
    elif len(args) > positional:
        return None
    for name, value in keywords.items():
        if name not in names[source.co_posonlyargcount : named]:
            others[name] = value
        elif slots[at := names.index(name)] is NULL:
            slots[at] = value
        else:
            return None
    if source.co_flags & inspect.CO_VARKEYWORDS:
        slots[extra] = others
    elif others:
        return None
    for at in range(min(len(args), positional), named):
        if slots[at] is not NULL:
            continue
        if at >= positional:
            slots[at] = (part("__kwdefaults__") or {}).get(names[at], NULL)
        elif positional - at <= len(defaults := part("__defaults__") or ()):
            slots[at] = defaults[at - positional]
        if slots[at] is NULL:
            return None
    if source.co_freevars:
        slots[-len(source.co_freevars) :] = part("__closure__")
    return slots
