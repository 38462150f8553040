"""What can be told about Python code without running it: the names it uses, and whose it is."""

import dis
import os
import re
import sys
import weakref
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any, NamedTuple

from llgrad.engine.signals import guard_removals

_LIBRARIES = {"numpy", "ml_dtypes", "llgrad"}
_STANDARD = os.path.dirname(dis.__file__)
# What may give another answer each time, from state that no guard can see.
_UNPREDICTABLE = {
    *("random", "numpy.random", "secrets", "uuid", "os.urandom", "posix.urandom"),
    *("time", "datetime", "os.environ", "os.getenv", "queue", "contextvars"),
    *("builtins.open", "builtins.input", "builtins.globals", "builtins.eval", "io.open"),
    *("pathlib", "socket", "subprocess", "numpy.load", "numpy.loadtxt", "numpy.fromfile"),
}
_FORMAT_OR_COMPARE = ("__repr__", "__str__", "__format__", "__eq__", "__ne__")
_ENDS_STATEMENT = ("STORE_", "POP_", "RETURN_", "JUMP", "YIELD_")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")


class Names(NamedTuple):
    """What a function uses, together with the functions and comprehensions inside it."""

    attributes: set[str]
    strings: set[str]
    globals: list[str]
    modules: list[str]


_names: weakref.WeakKeyDictionary[CodeType, Names] = guard_removals(weakref.WeakKeyDictionary())


def names_in(code: CodeType) -> Names:
    if (names := _names.get(code)) is None:
        names = Names({*code.co_names}, {*_strings(code.co_consts)}, [], [])
        for text in names.strings:
            names.attributes.update(names_in_format(text))
        for instruction in dis.get_instructions(code):
            if instruction.opname.endswith(("_GLOBAL", "LOAD_NAME")):
                names.globals.append(instruction.argval)
            elif instruction.opname == "IMPORT_NAME":
                names.modules.append(instruction.argval)
        names.attributes.update(_implicit_calls(code))
        for inner in [names_in(x) for x in code.co_consts if isinstance(x, CodeType)]:
            names.attributes.update(inner.attributes)
            names.strings.update(inner.strings)
            names.globals.extend(inner.globals)
            names.modules.extend(inner.modules)
        _names[code] = names
    return names


def _implicit_calls(code: CodeType) -> Iterator[str]:
    """`__format__` and `__eq__`, if syntax may call them on an object in a way that matters."""
    if code.co_name in _FORMAT_OR_COMPARE:  # these run only if other code does the same
        return
    instructions, is_raising = list(dis.get_instructions(code)), False
    for instruction, previous in zip(instructions[:0:-1], instructions[-2::-1]):
        name = instruction.opname
        if name == "RAISE_VARARGS" or name.startswith(_ENDS_STATEMENT):
            is_raising = name == "RAISE_VARARGS"
        elif name.startswith("FORMAT_") and not is_raising:
            yield "__format__"
        elif name == "CONTAINS_OP" or (name == "COMPARE_OP" and instruction.argval in ("==", "!=")):
            with_constant = previous.opname in _CONSTANTS and not instruction.is_jump_target
            yield from () if with_constant else ("__eq__",)


def names_in_format(text: str) -> list[str]:
    """What a string would use as a format: attributes, and `__format__` for a `%s`."""
    fields = re.findall(r"\.(\w+)", text) if "{" in text else []
    return [*fields, "__format__"] if re.search(r"%(\(\w*\))?[-.\d]*[sra]", text) else fields


def _strings(constants: Iterable[Any]) -> Iterator[str]:
    for constant in constants:
        if type(constant) is str:
            yield constant
        elif type(constant) in (tuple, frozenset):
            yield from _strings(constant)


def is_library(module: Any) -> bool:
    """Whether a module's code is trusted to depend on its arguments alone."""
    name = str(module)
    package = name.partition(".")[0]
    if package in sys.stdlib_module_names:  # unless it is the user's own wave.py, say
        file = getattr(sys.modules.get(package), "__file__", None)
        return not isinstance(file, str) or file.startswith(_STANDARD) or not file.endswith(".py")
    return package in _LIBRARIES and not name.startswith("llgrad.nn")


def is_unpredictable(module: Any, name: Any = "") -> bool:
    parts = [*str(module).lstrip("_").split("."), str(name)]
    return any(".".join(parts[:end]) in _UNPREDICTABLE for end in range(1, len(parts) + 1))
