"""Imports that wait until they are needed, so that a program loads only the layers that it uses."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any

from llgrad import collector

_loaded: dict[str, Any] = {}


def load(name: str) -> Any:
    """Import a module in the middle of a call.

    Ctrl-C waits, since an import may swallow it. So does the collector, which would find little.
    """
    if (module := _loaded.get(name)) is None:
        signals = importlib.import_module("llgrad.engine.signals")
        with signals.Uninterrupted(), collector.paused(ages=True):
            module = _loaded[name] = importlib.import_module(name)
    return module


def defer(scope: dict[str, Any], modules: str) -> None:
    """In a package's `__init__`: `from package import module` won't load these until they are used.

    `from package.module import name` loads one at once, as always. Code that `jit` traces into,
    such as a layer's, must import that way.
    """
    scope.update({name: _Deferred(f"{scope['__name__']}.{name}") for name in modules.split()})


class _Deferred:
    """Stands for a module, which is loaded when one of its attributes is used."""

    __slots__ = ("_module",)
    _module: str

    def __init__(self, name: str) -> None:
        object.__setattr__(self, "_module", name)

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("__"):  # which tools look for in any object
            raise AttributeError(attribute)
        return getattr(load(self._module), attribute)

    def __setattr__(self, attribute: str, value: Any) -> None:
        setattr(load(self._module), attribute, value)

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        """Whatever patches an attribute looks here for the value to restore."""
        module: object = load(self._module)
        return vars(module)


def exports(
    scope: dict[str, Any], homes: Mapping[str, str]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`. `homes` has the names that each module gives it."""
    home_of = {name: home for home, names in homes.items() for name in names.split()}

    def find(name: str) -> Any:
        if name not in home_of:
            raise AttributeError(f"module {scope['__name__']!r} has no attribute {name!r}")
        module = load(f"{scope['__name__']}.{home_of[name]}")
        return scope.setdefault(name, module if name == home_of[name] else getattr(module, name))

    return find, lambda: sorted({*scope, *home_of})
