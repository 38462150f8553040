"""What `jit` and `grad` return: a callable that binds and pickles as a function does."""

import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from functools import WRAPPER_UPDATES, partial, reduce, update_wrapper
from types import FunctionType, MethodType, WrapperDescriptorType
from typing import Any


class Transformed:
    """Its own state is in slots, since its `__dict__` holds the function's attributes."""

    __slots__ = ("__dict__", "__weakref__", "_options", "_renamed")

    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any], *options: Any) -> None:
        self._options = options
        updated = WRAPPER_UPDATES if isinstance(function, FunctionType) else ()
        update_wrapper(self, function, updated=updated)  # type: ignore[arg-type]

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)  # type: ignore[arg-type]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.__wrapped__!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Traces stay behind."""
        function = self.__wrapped__
        if _find(getattr(self, "__module__", ""), getattr(self, "__qualname__", "")) is self:
            if self.__module__ != "__main__" and not _is_pickled_by_value(self.__module__):
                return _imported, (self.__module__, self.__qualname__)
            function = self._by_name
        return type(self), (function, *self._options)

    @property
    def _by_name(self) -> Any:
        """A copy of the function that pickle can find, since the decorator has taken its name.

        Only cloudpickle can send a script's function by value, and it must be given a function.
        """
        function = self.__wrapped__
        if not hasattr(self, "_renamed"):
            self._renamed: Any = _renamed(function, f"{self.__qualname__}._by_name")  # type: ignore[attr-defined]
        return self._renamed


def unwrapped(function: Any) -> Any:
    """The user's own callable, under decorators, `partial` and method binding."""
    while True:
        if type(function) in (MethodType, partial):
            function = function.func if type(function) is partial else function.__func__
        elif (inner := inspect.unwrap(function)) is function:
            return function
        else:
            function = inner


def is_model(function: Any) -> bool:
    """Whether something is, or wraps, an instance of a Python class that has a `__call__`."""
    inner = inspect.unwrap(function)
    return callable(inner) and not isinstance(type(inner).__call__, WrapperDescriptorType)


class Forwarding(Transformed):
    """Stands in for a model: its attributes and items are the model's, to get, set and delete."""

    __slots__ = ()

    def _is_own(self, name: str) -> bool:
        return name.startswith("__") or hasattr(type(self), name)

    def __getattr__(self, name: str) -> Any:
        if self._is_own(name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_own(name):
            super().__setattr__(name, value)
        else:
            setattr(self.__wrapped__, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)

    def __dir__(self) -> list[str]:
        return [*{*super().__dir__(), *dir(self.__wrapped__)}]

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        binds = hasattr(type(inspect.unwrap(self.__wrapped__)), "__get__")
        return super().__get__(instance, owner) if binds else self

    def __getitem__(self, key: Any) -> Any:
        return self.__wrapped__[key]  # type: ignore[index]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.__wrapped__[key] = value  # type: ignore[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.__wrapped__)  # type: ignore[call-overload, no-any-return]

    def __len__(self) -> int:
        return len(self.__wrapped__)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return bool(self.__wrapped__)


def _renamed(function: Any, name: str) -> Any:
    if isinstance(function, Transformed):
        return type(function)(
            _renamed(function.__wrapped__, f"{name}.__wrapped__"), *function._options
        )
    if type(function) is not FunctionType:
        return function
    parts = (function.__name__, function.__defaults__, function.__closure__)
    copy = update_wrapper(FunctionType(function.__code__, function.__globals__, *parts), function)
    del copy.__wrapped__
    copy.__qualname__, copy.__kwdefaults__ = name, function.__kwdefaults__  # type: ignore[attr-defined]
    return copy


def _is_pickled_by_value(module: str) -> bool:
    cloudpickle = sys.modules.get("cloudpickle")
    listed = cloudpickle.list_registry_pickle_by_value() if cloudpickle else ()
    return any(f"{module}.".startswith(f"{name}.") for name in listed)


def _find(module: str, name: str) -> Any:
    return reduce(lambda x, part: getattr(x, part, None), name.split("."), sys.modules.get(module))


def _imported(module: str, name: str) -> Any:
    return reduce(getattr, name.split("."), importlib.import_module(module))
