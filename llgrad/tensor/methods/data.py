"""Computing tensors, and reading them: as numbers, as other libraries' arrays, or as a pickle."""

import importlib
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from llgrad.engine.buffer import upload
from llgrad.engine.cell import Cell
from llgrad.engine.device import Device
from llgrad.engine.realize import peek, read, realize, schedule
from llgrad.ir.dtype import FLOAT32, is_half
from llgrad.ir.ops import Op
from llgrad.ir.uop import GRAD
from llgrad.ops.movement import look_through
from llgrad.ops.wrappers import contiguous, detach
from llgrad.tensor import dlpack, exchange
from llgrad.tensor import view as views
from llgrad.tensor.base import TensorBase
from llgrad.tensor.leaf import is_leaf, make_leaf

if TYPE_CHECKING:
    from llgrad.engine import ScheduleItem


def _cells(tensors: tuple[TensorBase, ...]) -> list[Cell]:
    for tensor in tensors:
        if not isinstance(tensor, TensorBase):
            raise TypeError(f"expected a Tensor, not {type(tensor).__name__}")
        if tensor._view is not None:
            tensor._collapse()
    return [tensor._cell for tensor in tensors]


class Data(TensorBase):
    def realize(self, *others: TensorBase) -> Self:
        """Compute this tensor, and any `others` in the same schedule. Gives this one.

        >>> (Tensor([1.0]) + 1).realize().schedule()
        []
        """
        realize(*_cells((self, *others)))
        return self

    def schedule(self, *others: TensorBase) -> "list[ScheduleItem]":
        """The kernels that `realize` would run, in order. Nothing is computed.

        >>> len((Tensor([1.0]) * 2 + 1).schedule())
        1
        """
        return schedule(*_cells((self, *others)))

    def contiguous(self) -> Self:
        """The same values, stored row-major and not fused into what reads them. Copies a view.

        >>> Tensor([[1, 2], [3, 4]]).T.contiguous().tolist()
        [[1, 3], [2, 4]]
        """
        if self._view is not None:
            return self._new(contiguous(self.uop))
        value = self._cell.value
        if not is_leaf(self._cell):
            self._cell.rebind(contiguous(value))
        elif leaf := look_through(value, Op.LEAF):
            self._cell.rebind(value.replace((contiguous(leaf[1]),)))
        return self

    def clone(self) -> Self:
        """A copy. Gradients flow through it.

        >>> x = Tensor([1, 2])
        >>> x.clone()[0] = 9
        >>> x.tolist()
        [1, 2]
        """
        return self._copy_of_self(self.uop)

    def numpy(self) -> NDArray[Any]:
        """A copy of the values, as an ndarray.

        >>> Tensor([1, 2]).numpy()
        array([1, 2])
        """
        self._collapse()
        if self._view is None:
            return read(self._cell)
        realize(self._cell)
        base = peek(self._cell.value)
        if base is None or views.layout(self._view) is None:
            return read(Cell(detach(self.uop), self._cell.device))
        return exchange.window_on(base.reshape(-1), self).copy()

    def torch(self) -> Any:
        """A copy of the values, as a PyTorch tensor on the CPU with no history.

        >>> Tensor([1, 2]).torch()
        tensor([1, 2])
        """
        capsule = dlpack.export(self.numpy(), False, True, None, None)
        return importlib.import_module("torch").from_dlpack(capsule)

    def tolist(self) -> Any:
        """The values, as nested lists of Python numbers.

        >>> Tensor([[1], [2]]).tolist()
        [[1], [2]]
        """
        array = self.numpy()
        return (array.astype(FLOAT32) if is_half(array.dtype) else array).tolist()

    def item(self) -> Any:
        """The only element, as a Python number.

        >>> Tensor([1, 2]).sum().item()
        3
        """
        if self.numel() != 1:
            raise ValueError(f"a tensor of shape {self.shape} is not one number")
        return self.numpy().item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if self.dtype.kind not in "biu" or self.numel() != 1:
            raise TypeError(f"a {self.dtype} tensor of shape {self.shape} is not one integer")
        return int(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        """On the CPU, this tensor's own memory: it is shared for as long as NumPy holds that."""
        casts = dtype is not None and np.dtype(dtype) != self.dtype
        if not (copy or casts) and (array := exchange.lent(self)) is not None:
            return array
        if copy is False:
            raise ValueError("a cast needs a copy" if casts else exchange.CANT_SHARE)
        return self.numpy().astype(self.dtype if dtype is None else dtype, copy=False)

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        dlpack.check_device(self, dl_device)
        own = None if copy else exchange.lent(self)
        array = self.numpy() if own is None else own
        return dlpack.export(array, own is not None, copy, stream, max_version)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.device_of(self)

    # NumPy's operators defer to ours.
    __array_ufunc__ = None
    __array_priority__ = 1000

    def __repr__(self) -> str:
        grad = " requires_grad" if self.uop.flags & GRAD else ""
        return f"<Tensor {self.dtype.name}{list(self.shape)} on {self.device}{grad}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the values, and a leaf's gradient. It has no history and shares nothing."""
        leaf = self._view is None and is_leaf(self._cell)
        grad = self._cell.grad if self._view is None else None
        arguments = (self.numpy(), self.device, leaf, None if grad is None else read(grad))
        return _restore, (type(self), *arguments), (vars(self), {"_frozen": self._is_frozen})


def _restore(
    kind: type[TensorBase], values: NDArray[Any], name: str, leaf: bool, grad: NDArray[Any] | None
) -> TensorBase:
    """Pickles hold this function's name, so it can't move."""
    device, tensor = Device[name], object.__new__(kind)
    tensor._cell, tensor._view = Cell(upload(values, device), device), None
    if leaf:
        make_leaf(tensor._cell)
    if grad is not None:
        tensor._cell.grad = Cell(upload(grad, device), device)
    return tensor
