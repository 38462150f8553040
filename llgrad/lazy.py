"""Imports that wait until they are needed, so that a program loads only the layers that it uses."""

import gc
import importlib
from collections.abc import Callable, Mapping
from typing import Any

_loaded: dict[str, Any] = {}


def load(name: str) -> Any:
    """Import a module that brings many others. Collecting garbage meanwhile would find none."""
    if (module := _loaded.get(name)) is None:
        collects = gc.isenabled()
        try:
            if collects:
                gc.disable()
            module = _loaded[name] = importlib.import_module(name)
            if collects and not gc.get_freeze_count():
                gc.freeze()  # with the next call, this ages the new objects without scanning them
                gc.unfreeze()
        finally:
            if collects:
                gc.enable()
    return module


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
