"""How a tracer takes part in what Arrays do on its thread."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llgrad.engine.device import Device


class _Hooks(threading.local):
    # Told the reason before anything is computed for the host.
    on_host_call: Callable[[str], None] | None = None
    device: Device | None = None  # of new arrays


hooks = _Hooks()


@contextmanager
def intercepted(
    on_host_call: Callable[[str], None] | None = None, device: Device | None = None
) -> Iterator[None]:
    previous = hooks.on_host_call, hooks.device
    try:
        hooks.on_host_call, hooks.device = on_host_call, device
        yield
    finally:
        hooks.on_host_call, hooks.device = previous


def device_named(name: Any = None) -> Device:
    return (hooks.device or Device.default) if name is None else Device[name]
