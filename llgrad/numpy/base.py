"""The state of an Array, and the ways to make one from a node. methods.py adds its methods."""

from enum import Enum
from typing import TYPE_CHECKING, Any

from llgrad.engine.cell import Cell
from llgrad.engine.device import Device
from llgrad.ir.shape import numel
from llgrad.ir.uop import GRAD, UOp
from llgrad.ops.axes import Axes
from llgrad.ops.movement import inverse, permute
from llgrad.ops.wrappers import detach
from llgrad.tensor import view as views
from llgrad.tensor.front import Front
from llgrad.tensor.modes import mode


class Unsupported(Exception):
    """A call isn't compiled, or is invalid. NumPy then makes it, so users never see this error."""


class Role(Enum):
    """What an Array stands for."""

    WRITABLE = "an ndarray"
    READ_ONLY = "a read-only ndarray"
    SCALAR = "a NumPy scalar"


WRITABLE, READ_ONLY, SCALAR = Role


class Array(Front):
    """A lazy array that behaves as NumPy's. Make one with `asarray`, `zeros` and the like.

    >>> x = xp.arange(3)
    >>> np.sum(x * x).item()
    5
    """

    __module__ = "llgrad.numpy"
    __slots__ = ("_origins", "_role", "_selection")

    _role: Role
    # Only a `Masked` array sets these: all its elements and its mask, and the nodes it indexed.
    _selection: "tuple[Array, Array]"
    _origins: frozenset[UOp]

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError("make an Array with llgrad.numpy.asarray, zeros, arange or the like")

    @property
    def size(self) -> int:
        """The number of elements."""
        return numel(self.shape)  # type: ignore[return-value]

    @property
    def itemsize(self) -> int:
        """The bytes of one element."""
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The bytes of all the elements."""
        return self.size * self.itemsize

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __getitem__(self, key: Any) -> "Array": ...
        def __setitem__(self, key: Any, value: Any) -> None: ...
        def __len__(self) -> int: ...
        def __neg__(self) -> "Array": ...
        def __abs__(self) -> "Array": ...
        def __invert__(self) -> "Array": ...
        def _operator(self, other: Any) -> "Array": ...

        __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = _operator
        __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = _operator
        __rpow__ = __matmul__ = __rmatmul__ = __lshift__ = __rshift__ = _operator
        __and__ = __or__ = __xor__ = __lt__ = __le__ = __gt__ = __ge__ = _operator


_new = object.__new__


def over(cell: Cell, view: UOp | None = None, role: Role = WRITABLE) -> Array:
    """An Array that shows a view of a cell."""
    array = _new(Array)
    array._cell, array._role = cell, role
    array._view = view if view is not None and view.src else None
    return array


def fresh(node: UOp, device: Device, order: Axes | None = None) -> Array:
    """A new Array with its own cell.

    With an `order`, the node has the array's axes in that memory order.
    """
    if node.flags & GRAD and not mode.records:
        node = detach(node)
    array = _new(Array)
    array._cell, array._role = Cell(node, device), WRITABLE
    array._view = None if order is None else permute(views.whole(node.shape), inverse(order))
    return array


def result(node: UOp, device: Device, order: Axes | None = None) -> Array:
    """As `fresh`, but a scalar if it has no axes, as the result of a ufunc is."""
    array = fresh(node, device, order)
    if not node.shape:
        array._role = SCALAR
    return array


def arranged(node: UOp, device: Device, order: Axes | None) -> Array:
    """A new Array of the node's own shape, with its axes stored in this order."""
    return fresh(node if order is None else permute(node, order), device, order)


def alias(array: Array, view: UOp, role: Role | None = None) -> Array:
    """Another view of an array's cell. A scalar has no views, and gives a copy."""
    cell = array._cell
    if array._role is SCALAR:
        copy = over(Cell(cell.value, cell.device), view, role or WRITABLE)
        return copy if view.shape or role else result(copy.uop, cell.device)
    if not mode.records and cell.value.flags & GRAD:
        view = views.detached(view)
    return over(cell, view, role or array._role)


def writable(array: object) -> Array:
    """The array, if a compiled call may write to it. Otherwise raises Unsupported."""
    if not isinstance(array, Array):
        raise Unsupported(f"a write to a plain {type(array).__name__}")
    if array._role is not WRITABLE:
        raise Unsupported(f"a write to {array._role.value}")
    return array
