"""A test mode: a device that verifies every stage, and plans as if for another machine.

A backend takes part through a module `variants` beside its device, with a table `TUNING` and a
function `vary(device, random)`.
"""

import copy
import importlib
import importlib.util
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from random import Random
from types import ModuleType
from typing import Any
from unittest import mock

from llgrad.engine import Device, clear_caches, disk_cache
from llgrad.engine import device as registry
from llgrad.engine.device import Renderer
from llgrad.frontend import faults
from llgrad.ir.uop import UOp
from llgrad.ir.verify import verify_kernel, verify_loops
from llgrad.lower.choices import Choices, T
from llgrad.settings import settings
from llgrad.tensor import generator

# Other values for tuning constants, with which small programs reach what only large ones would.
TUNING: Mapping[str, Sequence[Any]] = {
    "llgrad.engine.cell.MAX_PENDING_DEPTH": (6, 20),
    "llgrad.engine.schedule.WORTH_KEEPING_DEPTH": (2,),
    "llgrad.lower.fusion.fuse.CHEAP": (0, 64),
    "llgrad.lower.fusion.fuse.MAX_NODES": (40,),
    "llgrad.lower.fusion.fuse.MAX_INPUTS": (8,),
    "llgrad.lower.fusion.fuse.MAX_REDUCTIONS": (2,),
    "llgrad.lower.fusion.fuse.MAX_INLINE_PIECES": (1, 2),
    "llgrad.lower.fusion.fuse.SMALL_KERNEL": (1, 256),
    "llgrad.engine.specialization.VARIANTS": (1,),
    "llgrad.lower.control.arrays.UNROLLED_ELEMENTS": (1,),
    "llgrad.lower.control.plans.CLEAR_GAIN": (0.001,),
    "llgrad.lower.control.plans.THREADED_CYCLES": (0,),
    "llgrad.lower.control.reductions.CACHED_BYTES": (0,),
    "llgrad.lower.control.reductions.LONG_REDUCTION": (8,),
    "llgrad.lower.control.reductions.PART": (5,),
    "llgrad.lower.control.reductions.ROWS": (1, 2),
    "llgrad.lower.control.splitting.SHORTEST": (0,),
    "llgrad.lower.control.routine.STACK_BYTES": (0,),
    "llgrad.frontend.loops.control.repetition.FEW_TURNS": (1,),
}
RETUNED = 0.6  # the chance that a constant changes
OVERRULED = 0.3  # the chance that a planner's decision is made at random


def variants_of(device: Device) -> ModuleType | None:
    package = sys.modules.get(type(device).__module__.rpartition(".")[0])
    if package is None or not importlib.util.find_spec(f"{package.__name__}.variants"):
        return None
    return importlib.import_module(f"{package.__name__}.variants")


@contextmanager
def under_test(name: str | None, plan: int) -> Iterator[Device]:
    """Make a checked copy of a device the default. `plan` seeds its tuning, and 0 keeps it."""
    real = Device.default if name is None else Device[name]
    device, random, backend = copy.copy(real), Random(plan), variants_of(real)
    with ExitStack() as stack:
        tuning = {**TUNING, **(backend.TUNING if backend else {})} if plan else {}
        for path, values in tuning.items():
            # Each has its own generator, so that a plan's number keeps its meaning when the tables
            # change.
            if (own := Random(f"{plan} {path}")).random() < RETUNED:
                stack.enter_context(mock.patch(path, own.choice(values)))
        if backend:
            backend.vary(device, random if plan else None)
        device.renderer = _checked(device.renderer, plan)
        # No cache's key covers the tuning constants.
        stack.enter_context(mock.patch.object(disk_cache, "MAX_BYTES", 0))
        stack.enter_context(mock.patch.object(faults, "are_raised", True))
        stack.enter_context(mock.patch.dict(vars(settings), device=real.name))
        stack.enter_context(mock.patch.dict(registry._opened, {real.name: device}))
        stack.callback(clear_caches)
        stack.callback(generator.forget, device)
        clear_caches()
        yield device


def _checked(original: Renderer, plan: int) -> Renderer:
    def verified_plan(kernel: UOp, choices: Choices) -> UOp:
        verify_kernel(kernel)
        program = original.plan(kernel, _RandomChoices(plan) if plan else choices)
        verify_loops(program)
        return program

    renderer = copy.copy(original)
    renderer.key += " under test"
    renderer.plan = verified_plan  # type: ignore[method-assign]
    return renderer


class _RandomChoices(Choices):
    def __init__(self, plan: int) -> None:
        super().__init__()
        self._plan = plan

    def choose(self, name: str, default: T, others: Iterable[T]) -> T:
        random = Random(f"{self._plan} {name}")
        options = sorted({default, *others})
        return random.choice(options) if random.random() < OVERRULED else default
