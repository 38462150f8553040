"""Keeps the frames between a jitted function and its caller from counting in a `stacklevel`.

`warnings` and `logging` pass over the frames of the import system, which they know by two words in
the file's name. A traceback still finds its lines, through the module's loader.
"""

from types import FunctionType
from typing import TypeVar

T = TypeVar("T")
_MARK = " (hidden from warnings, like importlib._bootstrap)"


def unseen(definition: T) -> T:
    """Hide a function, or all the methods of a class, from `stacklevel`."""
    members = vars(definition).values() if isinstance(definition, type) else [definition]
    for function in [x for x in members if type(x) is FunctionType]:
        code = function.__code__
        function.__code__ = code.replace(co_filename=code.co_filename + _MARK)
    return definition
