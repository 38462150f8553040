"""Cells: the one mutable thing. Values never change, so a write rebinds a cell."""

from llgrad.engine.device import Device
from llgrad.ir.uop import UOp


class Cell:
    """Holds the current value of a tensor and of all its views."""

    def __init__(self, value: UOp, device: Device) -> None:
        self.value = value
        self.device = device
        self.grad: Cell | None = None

    def write(self, value: UOp) -> None:
        """Take a new value of the same shape and dtype."""
        self.value = value

    def rebind(self, value: UOp) -> None:
        """Take another node for the same value: only what autograd sees has changed."""
        self.value = value
