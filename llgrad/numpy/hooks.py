"""How a tracer takes part in what Arrays do on its thread."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llgrad.engine.device import Device


class _Hooks(threading.local):
    # Told the reason before anything is computed for the host. It may raise, and if that is an
    # Exception, it may then be told again by the operation that needed the value. It gives
    # True if it has turned every Array into something that NumPy can take as it is.
    on_escape: Callable[[str], bool | None] | None = None
    device: Device | None = None  # of new arrays
    # Told how many elements a sort has that needn't be stable, and whether it gives positions.
    on_sort: Callable[[int, bool], None] | None = None


hooks = _Hooks()


@contextmanager
def intercepted(
    on_escape: Callable[[str], bool | None] | None = None,
    device: Device | None = None,
    on_sort: Callable[[int, bool], None] | None = None,
) -> Iterator[None]:
    previous = hooks.on_escape, hooks.device, hooks.on_sort
    try:
        hooks.on_escape, hooks.device, hooks.on_sort = on_escape, device, on_sort
        yield
    finally:
        hooks.on_escape, hooks.device, hooks.on_sort = previous


def device_named(name: Any = None) -> Device:
    return (hooks.device or Device.default) if name is None else Device[name]
