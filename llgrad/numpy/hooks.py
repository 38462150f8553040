"""How a tracer takes part in what Arrays do on its thread."""

import threading
from collections.abc import Callable
from typing import Any

from llgrad.engine.device import Device
from llgrad.engine.signals import entered_without_signals


class _Hooks(threading.local):
    # Told the reason before anything is computed for the host.
    on_host_call: Callable[[str], None] | None = None
    device: Device | None = None  # of new arrays


hooks = _Hooks()


class intercepted:
    """Set the hooks for a block. A generator won't do: after Ctrl-C, it could leave them set."""

    def __init__(
        self, on_host_call: Callable[[str], None] | None = None, device: Device | None = None
    ) -> None:
        self._new, self._previous = (on_host_call, device), (hooks.on_host_call, hooks.device)

    def __enter__(self) -> None:
        hooks.on_host_call, hooks.device = self._new

    @entered_without_signals
    def __exit__(self, *exception: object) -> None:
        hooks.on_host_call, hooks.device = self._previous


def device_named(name: Any = None) -> Device:
    return (hooks.device or Device.default) if name is None else Device[name]
