"""A test mode: a device that verifies every stage, and plans as if for another machine.

A backend takes part through a module `variants` beside its device, with a table `TUNING` and a
function `vary(device, random)`.
"""

import copy
import importlib
import importlib.util
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from random import Random
from types import ModuleType
from typing import Any
from unittest import mock

from llgrad.engine import Device, clear_caches, disk_cache
from llgrad.engine import device as registry
from llgrad.engine.device import Renderer
from llgrad.ir.uop import UOp
from llgrad.ir.verify import verify_kernel, verify_loops
from llgrad.settings import settings

# Other values for tuning constants, with which small programs reach what only large ones would.
TUNING: Mapping[str, Sequence[Any]] = {
    "llgrad.engine.cell.MAX_PENDING_DEPTH": (6, 20),
    "llgrad.engine.schedule.WORTH_KEEPING_DEPTH": (2,),
    "llgrad.lower.fusion.CHEAP": (0, 64),
    "llgrad.lower.fusion.MAX_NODES": (40,),
    "llgrad.lower.fusion.MAX_INPUTS": (8,),
    "llgrad.lower.fusion.MAX_REDUCTIONS": (2,),
    "llgrad.lower.fusion.MAX_INLINE_PIECES": (1, 2),
    "llgrad.lower.fusion.SMALL_KERNEL": (1, 256),
    "llgrad.engine.families.VARIANTS": (1,),
}
RETUNED = 0.6  # the chance that a constant changes


def variants_of(device: Device) -> ModuleType | None:
    name = type(device).__module__.rpartition(".")[0] + ".variants"
    found = not name.startswith(".") and importlib.util.find_spec(name)
    return importlib.import_module(name) if found else None


@contextmanager
def under_test(name: str | None, plan: int) -> Iterator[Device]:
    """Make a checked copy of a device the default. `plan` seeds its tuning, and 0 keeps it."""
    real = Device.default if name is None else Device[name]
    device, random, backend = copy.copy(real), Random(plan), variants_of(real)
    with ExitStack() as stack:
        tuning = {**TUNING, **(backend.TUNING if backend else {})} if plan else {}
        for path, values in tuning.items():
            # Each draws alone, so that a plan's number keeps its meaning when the tables change.
            if (own := Random(f"{plan} {path}")).random() < RETUNED:
                stack.enter_context(mock.patch(path, own.choice(values)))
        if backend:
            backend.vary(device, random if plan else None)
            backend_plans = importlib.import_module(type(device.renderer).__module__)
            checked = _verified(backend_plans.build_program)
            stack.enter_context(mock.patch.object(backend_plans, "build_program", checked))
        device.renderer = _apart(device.renderer)
        # No cache's key covers the tuning constants.
        stack.enter_context(mock.patch.object(disk_cache, "MAX_BYTES", 0))
        names = dict.fromkeys([settings.device, real.name], device)
        stack.enter_context(mock.patch.dict(registry._opened, names))
        stack.callback(clear_caches)
        clear_caches()
        yield device


def _apart(renderer: Renderer) -> Renderer:
    renderer = copy.copy(renderer)
    renderer.key += " under test"
    return renderer


def _verified(build_program: Any) -> Any:
    def build(kernel: UOp, *arguments: Any) -> UOp:
        verify_kernel(kernel)
        program: UOp = build_program(kernel, *arguments)
        verify_loops(program)
        return program

    return build
