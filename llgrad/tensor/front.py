"""What Tensor and Array have in common: a cell, and a view of it."""

from llgrad.engine.cell import Cell
from llgrad.ir.dtype import VOID, DType
from llgrad.ir.ops import Shape
from llgrad.ir.uop import UOp
from llgrad.ops.axes import as_numbers
from llgrad.tensor import view as views
from llgrad.tensor.leaf import store
from llgrad.tensor.modes import mode


class Front:
    """The base of Tensor and Array, the two *fronts*.

    All mutable state is in the cell, which views share.
    """

    __slots__ = ("__weakref__", "_cell", "_view")

    _cell: Cell
    _view: UOp | None  # None shows the whole cell

    def _layout(self) -> UOp:
        """This object's view, to build another on."""
        return views.whole(self._cell.value.shape) if self._view is None else self._view

    # Writing

    def _write(self, values: UOp) -> None:
        """Replace every element. `values` has this object's shape and dtype."""
        if self._view is not None:
            values = views.write(self._view, self._cell.value, values)
        self._store(values)

    def _store(self, value: UOp) -> None:
        """Replace the whole cell's value."""
        hidden = self._view is not None and views.is_detached(self._view)
        store(self._cell, value, mode.records and not hidden)

    # Properties

    @property
    def uop(self) -> UOp:
        """The node for the current value.

        >>> (Tensor([1.0]) + 1).uop.op.name
        'ADD'
        """
        value = self._cell.value
        return value if self._view is None else views.read(self._view, value)

    @property
    def _extents(self) -> Shape:
        """The shape as a graph has it."""
        return (self._cell.value if self._view is None else self._view).shape

    @property
    def shape(self) -> tuple[int, ...]:
        """The extent of each axis.

        >>> Tensor.zeros(2, 3).shape
        (2, 3)
        """
        return as_numbers((self._cell.value if self._view is None else self._view).shape)

    @property
    def dtype(self) -> DType:
        """The type of the elements, as a NumPy dtype.

        >>> Tensor([1.0]).dtype
        dtype('float32')
        """
        view = self._view
        return self._cell.value.dtype if view is None or view.dtype is VOID else view.dtype

    @property
    def device(self) -> str:
        """The name of the device that holds the elements.

        >>> Tensor([1.0], device="CPU").device
        'CPU'
        """
        return self._cell.device.name

    @property
    def ndim(self) -> int:
        """The number of axes.

        >>> Tensor.zeros(2, 3).ndim
        2
        """
        return len((self._cell.value if self._view is None else self._view).shape)
