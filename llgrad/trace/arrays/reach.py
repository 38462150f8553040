"""What a NumPy function can read. Its ndarrays are inputs, and foreign code isn't followed."""

import dis
import enum
import os
import site
import sys
import sysconfig
from collections.abc import Callable
from functools import cache
from operator import methodcaller
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from llgrad.numpy.escape import leaves
from llgrad.numpy.operands import DTYPES, PLAIN
from llgrad.tensor import Function, Tensor
from llgrad.trace.arrays.numbers import FLOATS
from llgrad.trace.code import is_library
from llgrad.trace.reach import Reach

# What these compute depends on their arguments alone, and they take any object that fits.
_PURE = """abc builtins cmath collections copy dataclasses decimal enum fractions functools
    __future__ itertools llgrad math numbers numpy operator string types typing"""
PURE_PACKAGES = frozenset(_PURE.split())
_IMPURE_MODULES = ("numpy.random", "numpy.testing", "numpy.ctypeslib", "numpy.lib.format")


def package_of(module: Any) -> str:
    return str(module).partition(".")[0].lstrip("_")


def is_pure(module: Any) -> bool:
    return package_of(module) in PURE_PACKAGES and not str(module).startswith(_IMPURE_MODULES)


def module_of(value: Any) -> str:
    """The name of the module whose code a function, a class or an object runs."""
    kind = type(value)
    if kind is FunctionType:
        return str(value.__globals__.get("__name__"))
    if kind is MethodType:
        return module_of(value.__func__)
    if str(kind.__module__).startswith("_cython"):
        return str(value.__module__)
    if kind is BuiltinFunctionType:
        owner = value.__self__
        is_method = owner is not None and not isinstance(owner, ModuleType)
        return module_of(owner) if is_method else value.__module__ or "builtins"
    if issubclass(kind, ModuleType):
        return value.__name__  # type: ignore[no-any-return]
    return str((value if issubclass(kind, type) else kind).__module__)


@cache
def _installed_folders() -> tuple[str, ...]:
    folders = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("platlib")]
    return tuple([folder + os.sep for folder in folders])


def _is_installed(module: str) -> bool:
    file = vars(sys.modules[module]).get("__file__") if module in sys.modules else None
    return isinstance(file, str) and (
        file.startswith(_installed_folders()) or not file.endswith((".py", ".pyc", ".pyw"))
    )


def unwrapped(function: Callable[..., Any]) -> Any:
    """The user's own function, under llgrad's transformations, `partial` and method binding."""
    while type(function) is MethodType or is_library(module_of(function)):
        inner = [getattr(function, name, None) for name in ("__func__", "__wrapped__", "func")]
        if not any(map(callable, inner)):
            break
        function = next(filter(callable, inner))
    return function


def _hides_state(value: Any) -> bool:
    """Whether a value of a kind that passes for a constant can change, or holds an ndarray."""
    kind = type(value)
    if kind is np.ufunc:  # made by `np.frompyfunc`
        return bool(value.ntypes == 1 and value.types[0].endswith("O"))
    if issubclass(kind, enum.Enum):
        return any(isinstance(x, np.ndarray) for x in leaves([*vars(value).values()]))
    return issubclass(kind, np.void | methodcaller)  # a record is a view


class ArrayReach(Reach):
    def __init__(self, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self.arrays: list[Any] = []
        self.unfit: str | None = None  # why the call must run in NumPy
        self._home = package_of(module_of(unwrapped(function)))
        self._foreign: dict[str, bool] = {}
        given = list(enumerate((*args, *keywords.values())))
        self._makes_tensors = False
        self._names_numpy = any(isinstance(x, np.generic) for _, x in given)
        super().__init__(function, args, keywords, [at for at, x in given if type(x) in FLOATS])
        if self.is_incomplete:
            self.unfit = self.obstacle
        if self.names & {"errstate", "seterr"} and self._strings & {"raise", "call", "log"}:
            self.unfit = "it asks NumPy to raise floating-point errors"
        if "tofile" in self.names:
            self.unfit = "it writes an array to a file"

    @property
    def has_tensors(self) -> bool:
        return bool(self.cells or self._makes_tensors or "Tensor" in self.names)

    @property
    def is_numpy_code(self) -> bool:
        return not self.has_tensors and bool(self.arrays or self._names_numpy)

    @property
    def size(self) -> int:
        return len(self.values)

    def has_walked(self, module: ModuleType) -> bool:
        return module in self._done

    def is_own(self, module: str) -> bool:
        """Whether a module is the user's. Of installed packages, only the function's own is."""
        return not is_library(module) and not self.is_foreign(module)

    def is_foreign(self, module: str) -> bool:
        """Whether a module's code may have effects and state, and needs real ndarrays."""
        if (known := self._foreign.get(module)) is None:
            if is_library(module) or package_of(module) == "llgrad":
                known = not is_pure(module)
            else:
                known = package_of(module) != self._home and _is_installed(module)
            self._foreign[module] = known
        return known

    def _visit(self, name: str, value: Any) -> None:
        kind, module = type(value), module_of(value)
        self._names_numpy |= package_of(module) == "numpy"
        if issubclass(kind, type) and issubclass(value, Tensor | Function):
            self._makes_tensors = True
        if _hides_state(value):
            self.unfit = f"it uses a {kind.__name__}, whose state can't be followed"
        if issubclass(kind, list | dict) and not self.holds(value):
            self._instances.append(name)  # a write to one mustn't be a write to another
        if self.holds(value) or not (issubclass(kind, np.ndarray) or self.is_foreign(module)):
            super()._visit(name, value)
            return
        self._seen[id(value)] = name
        if issubclass(kind, np.ndarray):
            self._visit_array(name, value)
        elif issubclass(kind, FunctionType | ModuleType | type):
            self.source.require_is(name, value)
        else:  # any use of it rules out a replay
            self.source.require_is(f"type({name})", kind)

    def _visit_function(self, name: str, function: FunctionType) -> None:
        super()._visit_function(name, function)
        code = function.__code__
        if "ndarray" in code.co_names and dis.opmap["MATCH_CLASS"] in code.co_code[::2]:
            self.unfit = "it matches on an array's class"

    def _visit_array(self, name: str, array: Any) -> None:
        self.arrays.append(array)
        self.source.require_is(f"type({name})", type(array))
        self._instances.append(name)
        if type(array) not in PLAIN:
            self.unfit = f"it uses a {type(array).__name__}"
        elif array.dtype not in DTYPES or array.dtype.metadata:
            self.unfit = f"it uses an array of {array.dtype}"

    def _visit_module(self, module: ModuleType) -> None:
        self._names_numpy |= package_of(module.__name__) == "numpy"
        if not self.is_foreign(module.__name__):
            super()._visit_module(module)

    def _visit_class(self, kind: type) -> None:
        super()._visit_class(kind)
        if self.is_own(kind.__module__) and self._is_new((kind, "constructors")):
            self._visit_constructors(kind)
