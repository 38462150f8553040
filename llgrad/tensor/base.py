"""The base class of Tensor's mixins: its state, and helpers for operands and results."""

from types import FunctionType
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from llgrad.cpython import getrefcount
from llgrad.engine.buffer import upload
from llgrad.engine.cell import Cell
from llgrad.engine.device import Device
from llgrad.ir.dtype import (
    COMPLEX64,
    FLOAT32,
    INT32,
    INT64,
    DType,
    Scalar,
    as_dtype,
    is_float,
    is_inexact,
    is_integer,
    limits,
)
from llgrad.ir.index import high
from llgrad.ir.shape import numel
from llgrad.ir.uop import TRACKED, UOp
from llgrad.ops.axes import as_number, resolve_axis
from llgrad.ops.wrappers import detach
from llgrad.tensor import view as views
from llgrad.tensor.detached import note_view
from llgrad.tensor.front import Front
from llgrad.tensor.leaf import make_leaf
from llgrad.tensor.modes import mode
from llgrad.tensor.promotion import DEFAULTS, as_node, floating, result_type
from llgrad.tensor.spellings import has_options, spelled

Operand: TypeAlias = "TensorBase | Scalar | np.generic | NDArray[Any]"
DTypeLike: TypeAlias = DType | type | str
DeviceLike: TypeAlias = Device | str | None

# The names that `dtypes` has for other types than NumPy's of that name.
_NAMED = {"float": FLOAT32, "int": INT32, "long": INT64, "cfloat": COMPLEX64}


def dtype_of(spelling: DTypeLike) -> DType:
    """As `as_dtype`, but Python's `float` means float32, and a name is as in `dtypes`."""
    if type(spelling) is str and spelling in _NAMED:
        return _NAMED[spelling]
    return FLOAT32 if spelling is float else as_dtype(spelling)


def device_of(spelling: DeviceLike) -> Device:
    return Device.default if spelling is None else Device[spelling]


class _NotAPair(TypeError, AttributeError):
    """`x.max(1)` was used as PyTorch's pair.

    It is an AttributeError so that `hasattr` gives False.
    """


class TensorBase(Front):
    __slots__ = ("__dict__", "_extreme", "_frozen")

    training: ClassVar[bool] = False  # whether dropout drops, and batch norm uses the batch
    _front: ClassVar[type[Any]]  # the class of results, which is never a user's subclass
    _extreme: str  # "max" or "min", if PyTorch would have given a pair in place of this tensor
    _frozen: bool  # whether requires_grad was last given as False; unset if it never was given

    def __init_subclass__(cls) -> None:
        """Give each mixin's methods their own names, and the other spellings of their arguments."""
        if cls.__module__.startswith("llgrad."):
            for name, member in list(vars(cls).items()):
                function = member.__func__ if isinstance(member, classmethod) else member
                if not isinstance(function, FunctionType):
                    continue
                if "<locals>" in member.__qualname__:  # made by a factory
                    member.__name__, member.__qualname__ = name, f"{cls.__name__}.{name}"
                if not name.startswith("_") and has_options(function):
                    wrapper = spelled()(function)
                    setattr(cls, name, wrapper if function is member else classmethod(wrapper))

    # Making tensors

    @classmethod
    def _of(cls, cell: Cell, view: UOp | None = None) -> Self:
        tensor: Self = object.__new__(cls._front)
        tensor._cell, tensor._view = cell, view
        return tensor

    @classmethod
    def _create(
        cls, node: UOp, device: DeviceLike = None, requires_grad: bool | None = None
    ) -> Self:
        """A tensor with no history."""
        cell = Cell(node, device_of(device))
        if requires_grad:
            make_leaf(cell)
        tensor = cls._of(cell)
        if requires_grad is False:
            tensor._frozen = True
        return tensor

    def _new(self, node: UOp) -> Self:
        """The result of an operation, on this tensor's device."""
        if node.flags & TRACKED and not mode.records:
            node = detach(node)
        tensor: Self = object.__new__(self._front)
        tensor._cell, tensor._view = Cell(node, self._cell.device), None
        return tensor

    def _alias(self, view: UOp) -> Self:
        """Another view of this tensor's cell."""
        if not mode.records and self._cell.value.flags & TRACKED:
            view = views.detached(view)
        tensor = self._of(self._cell, None if views.is_whole(view) else view)
        if self._cell.value.flags & TRACKED:
            note_view(tensor)
        return tensor

    def _collapse(self) -> None:
        """If nothing else refers to the cell, replace it with one that holds only the view's
        elements."""
        alone = self._view is not None and getrefcount(self._cell) == 2  # ours and the call's
        if alone and not self._cell.shared:
            base = self._cell.value
            if base.buffer is None and high(numel(self._extents)) <= high(numel(base.shape)):
                self._cell, self._view = Cell(self.uop, self._cell.device), None

    # Operands

    def _operand(self, other: Any) -> UOp | Scalar:
        """Another operand's node, which is on this device, or a Python scalar."""
        if isinstance(other, TensorBase):
            if other._cell.device is not self._cell.device:
                raise ValueError(f"tensors are on different devices: {self.device}, {other.device}")
            return other.uop
        if type(other) in DEFAULTS:
            return other  # type: ignore[no-any-return]
        if isinstance(other, np.ndarray):
            return upload(other, self._cell.device)
        if isinstance(other, np.generic):
            as_dtype(other.dtype)
            other = other.item()
        for kind in (bool, int, float, complex):
            if isinstance(other, kind):
                return kind(other)  # type: ignore[arg-type, return-value]
        raise TypeError(f"expected a Tensor or a number, not {type(other).__name__}")

    def _node(self, other: Any, dtype: DType | None = None) -> UOp:
        """Another operand's node, cast to `dtype` if that is given."""
        operand = self._operand(other)
        return as_node(operand, result_type([operand]) if dtype is None else dtype)

    def _promoted(self, *others: Any, to_float: bool = False) -> list[UOp]:
        """This tensor's node and the others', all cast to the dtype of their result."""
        operands = [self.uop, *map(self._operand, others)]
        dtype = floating(result_type(operands)) if to_float else result_type(operands)
        return [as_node(operand, dtype) for operand in operands]

    def _autocast(self, x: UOp, dtype: DType | None = None) -> UOp:
        """Inside `autocast`, a float of up to 32 bits is cast to its half, or to `dtype`."""
        half = mode.halves and mode.halves[self._cell.device.name != Device.CPU]
        if not (half and is_float(x.dtype) and x.dtype.itemsize <= 4):
            return x
        return x.cast(as_dtype(half) if dtype is None else dtype)

    def _factors(self, *others: Any, to_float: bool = False) -> list[UOp]:
        """As `_promoted`, for the operands of a product."""
        if not mode.halves:
            return self._promoted(*others, to_float=to_float)
        # Cast before promoting, or a half would be widened to another operand's float32.
        given = [self.uop, *map(self._operand, others)]
        operands = [self._autocast(x) if isinstance(x, UOp) else x for x in given]
        dtype = floating(result_type(operands)) if to_float else result_type(operands)
        return [as_node(operand, dtype) for operand in operands]

    def _bound(self, other: Any) -> Any:
        """An operand that is a limit, as in `clamp`.

        An int is clipped to the dtype, and doesn't wrap around.
        """
        number = other.item() if isinstance(other, np.integer) else other
        if not (is_integer(self.dtype) and isinstance(number, int)):
            return other
        least, greatest = limits(self.dtype)
        return least if number < least else greatest if number > greatest else number

    def _floats(self) -> UOp:
        """The node, as float32 unless it is already a float or complex."""
        node = self.uop
        return node if is_inexact(node.dtype) else node.cast(FLOAT32)

    def _axis(self, axis: int) -> int:
        return resolve_axis(axis, self.ndim)

    # Properties

    @property
    def _is_frozen(self) -> bool:
        """Whether an optimizer must leave `requires_grad` off."""
        return getattr(self, "_frozen", False)

    def _copy_of_self(self, node: UOp) -> Self:
        """As `_new`, for the same values in other memory. They stay frozen."""
        copy = self._new(node)
        copy._frozen = self._is_frozen
        return copy

    def _refuse_as_pair(self) -> None:
        if name := getattr(self, "_extreme", None):
            raise _NotAPair(
                f"{name}(dim) gives only the values, not PyTorch's (values, indices). Use it as it "
                f"is, and arg{name}(dim) for the indices. To index the values: {name}(axis=dim)[i]"
            )

    def numel(self) -> int:
        """The number of elements.

        >>> Tensor.zeros(2, 3).numel()
        6
        """
        return as_number(numel(self._extents))
