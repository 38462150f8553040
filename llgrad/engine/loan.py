"""Lends a cell's memory to another library, such as NumPy, without a copy."""

import weakref
from typing import Any

from numpy.typing import NDArray

from llgrad.cpython import getrefcount
from llgrad.engine.buffer import Buffer, Loan, upload
from llgrad.engine.cell import Cell, require_value, this_thread
from llgrad.engine.locks import graph_lock
from llgrad.engine.realize import peek, realize
from llgrad.engine.shared import SharedCell
from llgrad.ir.ops import Op
from llgrad.ir.uop import GRAD, UOp


class LentCell(SharedCell):
    """A cell that is shared while a loan of its memory lives.

    The first read after the loan has ended turns it back into an ordinary cell.
    """

    __slots__ = ()

    _loan: tuple[weakref.ref[Loan], UOp]

    def _is_still_lent(self) -> bool:
        with graph_lock:
            if type(self) is LentCell and self._loan[0]() is None and not this_thread.trace:
                node, leaf = self._loan[1], self._leaf
                del self._array, self._buffer, self._leaf, self._loan
                self.__class__ = Cell  # type: ignore[assignment]
                self.rebind(node if leaf is None else UOp(Op.LEAF, node.dtype, (node,), leaf))
            return type(self) is LentCell

    shared = property(_is_still_lent)

    @property
    def value(self) -> UOp:  # type: ignore[override]
        with graph_lock:
            return super().value if self._is_still_lent() else self.value

    def storable(self) -> UOp:
        with graph_lock:
            return super().storable() if self._is_still_lent() else self.storable()


def look(cell: Cell) -> NDArray[Any] | None:
    """A flat, read-only view of a cell's current value. None if it isn't in host memory."""
    require_value(cell.value)
    if trace := this_thread.trace:
        return trace.show(cell, False)  # type: ignore[no-any-return]
    realize(cell)
    node = cell.storable()
    return None if peek(node) is None else Loan(node, False).elements()


def lend(cell: Cell, in_place: bool = False) -> NDArray[Any] | None:
    """A flat, writable view of a cell's memory. The cell is shared while anything holds the view.

    Returns None if it isn't in host memory, or if autograd must know of every write to it. With
    `in_place`, the caller guarantees that no other value uses that memory.
    """
    require_value(cell.value)
    if cell.value.flags & GRAD:
        return None
    if trace := this_thread.trace:
        return trace.show(cell, True)  # type: ignore[no-any-return]
    realize(cell)
    with graph_lock:
        if type(cell) is SharedCell:
            return cell._array.reshape(-1)
        if isinstance(cell, LentCell):
            loan, node = cell._loan[0](), cell._loan[1]
        elif peek(cell.storable()) is None:
            return None
        else:
            loan, node = None, _begin_sharing(cell, in_place)
        loan = loan or Loan(node, True)
        cell._loan = weakref.ref(loan), node  # type: ignore[attr-defined]
        return loan.elements()


def _begin_sharing(cell: Any, in_place: bool) -> UOp:
    # Whatever else holds the value must not see the borrower's writes.
    alone = getrefcount(cell.value) == 2 and getrefcount(cell.value.buffer) == 2
    node: UOp = cell.value
    shape: Any = node.shape
    if not in_place and (not alone or type(node.buffer) is not Buffer or node.buffer.borrowed):
        node = cell.value = upload(Loan(node, False).elements().reshape(shape), cell.device)
    cell._array = Loan(node, True).elements().reshape(shape)
    cell._buffer = Buffer(
        cell.device, node.dtype, node.buffer.size, cell.device.borrow(cell._array)
    )
    cell._leaf, cell._loan = None, (lambda: None, node)
    cell.__class__ = LentCell
    return node
