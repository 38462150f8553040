"""The per-thread hooks by which a tracer learns of host calls, and sets the device of
new Arrays."""

import threading
from collections.abc import Callable
from typing import Any

from llgrad.engine.device import Device
from llgrad.engine.signals import entered_without_signals


class _Hooks(threading.local):
    # Called with the reason, before a host call computes anything.
    on_host_call: Callable[[str], None] | None = None
    device: Device | None = None  # of new arrays


hooks = _Hooks()


class intercepted:
    """A context that sets the hooks.

    It is a class, since Ctrl-C could stop a generator from resetting them.
    """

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
