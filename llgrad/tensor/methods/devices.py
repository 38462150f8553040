"""Moving tensors between devices."""

from typing import Self

import numpy as np

from llgrad.engine.cell import Cell
from llgrad.engine.device import Device
from llgrad.tensor.base import DeviceLike, TensorBase, device_of
from llgrad.tensor.leaf import is_leaf, make_leaf
from llgrad.tensor.transfer import transfer


class Devices(TensorBase):
    def to(self, device: DeviceLike) -> Self:
        """This tensor if it is on `device`, or else a copy there that gradients flow through.

        >>> Tensor([1.0]).to("CPU").device
        'CPU'
        """
        if isinstance(device, np.dtype | type | TensorBase):
            raise TypeError("to takes a device: change the dtype with cast(dtype)")
        source, target = self._cell.device, device_of(device)
        if source is target:
            return self
        moved = self._of(Cell(transfer(self.uop, source, target), target))
        moved._frozen = self._is_frozen
        return moved._copy_of_self(moved.uop)

    def to_(self, device: DeviceLike) -> Self:
        """Move this tensor and its gradient to `device`. A leaf stays one, and views stay behind.

        >>> Tensor([1.0]).to_("CPU").device
        'CPU'
        """
        old, target = self._cell, device_of(device)
        if old.device is not target:
            cell = Cell(transfer(self.uop, old.device, target), target)
            if self._view is None and is_leaf(old):
                make_leaf(cell)
            if self._view is None and old.grad is not None:
                cell.grad = Cell(transfer(old.grad.value, old.device, target), target)
            self._cell, self._view = cell, None
        return self

    def cpu(self) -> Self:
        """`to("CPU")`.

        >>> Tensor([1.0]).cpu().device
        'CPU'
        """
        return self.to(Device.CPU)

    def cpu_(self) -> Self:
        """`to_("CPU")`.

        >>> Tensor([1.0]).cpu_().device
        'CPU'
        """
        return self.to_(Device.CPU)

    def gpu(self) -> Self:
        """`to("OPENCL")`.

        >>> Tensor([1.0]).gpu().device
        'OPENCL...'
        """
        return self.to(Device.GPU)

    def gpu_(self) -> Self:
        """`to_("OPENCL")`.

        >>> Tensor([1.0]).gpu_().device
        'OPENCL...'
        """
        return self.to_(Device.GPU)
