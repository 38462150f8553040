"""Imports that wait until they are needed, so that a program loads only the layers that it uses."""

import gc
import importlib
from collections.abc import Callable, Mapping
from typing import Any

_loaded: dict[str, Any] = {}


def load(name: str) -> Any:
    """Import a module in the middle of a call. Ctrl-C waits, since an import may swallow it."""
    if (module := _loaded.get(name)) is None:
        with importlib.import_module("llgrad.engine.signals").Uninterrupted():
            module = _loaded[name] = _without_collecting(name)
    return module


def _without_collecting(name: str) -> Any:
    """An import makes many objects and little garbage, so a collection would only cost time."""
    if not gc.isenabled():
        return importlib.import_module(name)
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        if not gc.get_freeze_count():
            gc.freeze()  # with the next call, this ages the new objects without scanning them
            gc.unfreeze()
        gc.enable()


class Module:
    """Stands for a module, which is loaded when one of its attributes is read."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("__"):  # which tools look for in any object
            raise AttributeError(attribute)
        return getattr(load(self._name), attribute)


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
