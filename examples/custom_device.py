"""A device from outside llgrad: the CPU's compiler, with memory that starts as NaN.

A kernel that reads what nothing has written then shows it. A backend for other hardware would
also bring its own `Renderer`. A package registers this module in its pyproject.toml:

    [project.entry-points."llgrad.backends"]
    POISONED = "custom_device"
"""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from llgrad import Device, Tensor
from llgrad.engine.device import Call, Require, Runner
from llgrad.engine.memory import MemoryPool
from llgrad.llvm.memory import allocate


class Poisoned(Device):
    name = "POISONED"
    description = "the CPU, with new memory full of NaN"

    def __init__(self) -> None:
        self.cpu = Device["CPU"]
        self.renderer = self.cpu.renderer
        self.pool = MemoryPool(self.allocate, 0)  # it keeps nothing for reuse

    def allocate(self, nbytes: int) -> Any:
        block = allocate(nbytes)
        block.bytes[:] = 0xFF
        return block

    def copy_in(self, block: Any, array: NDArray[Any]) -> None:
        self.cpu.copy_in(block, array)

    def copy_out(self, block: Any, array: NDArray[Any]) -> None:
        self.cpu.copy_out(block, array)

    def link(self, steps: Sequence[Call | Require], blocks: int) -> Runner:
        return self.cpu.link(steps, blocks)


def open_device(name: str) -> Device:
    """llgrad calls this the first time that it meets the name."""
    return Poisoned()


if __name__ == "__main__":
    x = Tensor([1.0, 2.0, 3.0], device=Poisoned())  # once it is registered, device="POISONED"
    print((x * x).sum().item(), "on", x.device)
