"""The CPU as a device. It holds memory without LLVM, which is loaded for the first kernel."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from llgrad.engine.cache import on_clear
from llgrad.engine.device import (
    Call,
    CompiledRoutine,
    Device,
    DirectCall,
    Require,
    Roofline,
    Runner,
    Signature,
)
from llgrad.engine.locks import graph_lock
from llgrad.engine.memory import MemoryPool
from llgrad.engine.signals import Uninterrupted
from llgrad.llvm import linking, owners, renderer, roofline
from llgrad.llvm import target as targets
from llgrad.llvm.memory import HostBlock, allocate
from llgrad.llvm.routines import native
from llgrad.settings import settings
from llgrad.system import system

if TYPE_CHECKING:
    from llgrad.lower.control.routine import Routine

POOLED_PART = 8  # the pool keeps at most one part in this many of the usable memory


class _Late:
    """An attribute that `load_compiler` sets, which then hides this."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, cpu: "Cpu | None", owner: type) -> Any:
        if cpu is None:
            return self
        with graph_lock, Uninterrupted():  # neither a fork nor Ctrl-C may find LLVM half loaded
            cpu.load_compiler()
        return vars(cpu)[self._name]


class Cpu(Device):
    name = Device.CPU
    has_routines = True

    if TYPE_CHECKING:
        target: targets.CPUTarget
    else:
        target, renderer, description = _Late(), _Late(), _Late()

    def __init__(self) -> None:
        memory = system.memory
        self.pool = MemoryPool(allocate, memory // POOLED_PART, memory, memory)
        on_clear(self.pool.clear)
        if settings.cpu:  # so that a wrong name is refused at once
            self.load_compiler()

    def load_compiler(self) -> None:
        """Set the attributes that need LLVM, unless they are set already."""
        own = vars(self)
        target = own.setdefault("target", targets.describe_target(settings.cpu))
        own.setdefault("renderer", renderer.LlvmRenderer(target))
        own.setdefault("description", f"{target.cpu}, {target.threads} threads")

    def copy_in(self, block: HostBlock, array: NDArray[Any]) -> None:
        block.bytes[: array.nbytes].view(array.dtype).reshape(array.shape)[...] = array

    def copy_out(self, block: HostBlock, array: NDArray[Any]) -> None:
        array.reshape(-1).view(np.uint8)[:] = block.bytes[: array.nbytes]

    def host_view(self, block: HostBlock) -> NDArray[Any]:
        return block.bytes

    def as_owner(self, array: NDArray[Any]) -> NDArray[Any]:
        return self._make_owner(array, array.nbytes)  # type: ignore[no-any-return]

    @cached_property
    def _make_owner(self) -> Any:
        return owners.owner_maker(self.target)

    def borrow(self, array: NDArray[Any]) -> HostBlock:
        return HostBlock(array.reshape(-1).view(np.uint8), array.nbytes, 1)

    def link_direct(
        self, steps: Sequence[Call | Require], blocks: int, scalars: list[int], signature: Signature
    ) -> DirectCall | None:
        return linking.link_direct(self.target, steps, blocks, scalars, signature)

    def link(self, steps: Sequence[Call | Require], blocks: int) -> Runner:
        return linking.link(self, self.target, steps, blocks)

    def link_routine(self, routine: "Routine") -> CompiledRoutine:
        return native.NativeRoutine(routine, self, self.target)

    def measure_roofline(self) -> Roofline:
        return roofline.measure(self.target)


def open_device(name: str) -> Device:
    if name != Cpu.name:
        raise ValueError(f'unknown device {name!r}: there is one "CPU"')
    return Cpu()
