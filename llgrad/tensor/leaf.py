"""Leaves: the tensors that require a gradient and have no history, such as parameters."""

import weakref

from llgrad.engine.cell import Cell
from llgrad.ir.dtype import is_inexact
from llgrad.ir.ops import Op
from llgrad.ir.uop import TRACKED, UOp
from llgrad.ops.wrappers import detach, pass_through, with_gradient


class Marker:
    """The `arg` of a LEAF node, which identifies its cell.

    The reference is weak, since the cell holds the node.
    """

    __slots__ = ("cell", "is_reported", "lacks_mode")

    def __init__(self, cell: Cell) -> None:
        self.cell = weakref.ref(cell)
        self.lacks_mode = False  # whether its gradient came through `needing_mode`
        self.is_reported = False  # whether an optimizer has refused that gradient


def note_mode(node: UOp, lacks: bool, is_added: bool = False) -> None:
    """Record whether a leaf's new gradient came through dropout or batch norm with no
    mode chosen."""
    marker = node.arg
    if node.op is Op.LEAF and (lacks or marker.lacks_mode):
        cell = marker.cell()
        if cell is not None and (is_added or cell.grad is None):
            marker.lacks_mode, marker.is_reported = lacks, False


def is_leaf(cell: Cell) -> bool:
    """Whether a cell is a leaf.

    A copy of one isn't: it has the same node, but the marker names the original.
    """
    value = cell.value
    return value.op is Op.LEAF and value.arg.cell() is cell


def make_leaf(cell: Cell) -> None:
    value = cell.value
    if not is_inexact(value.dtype):
        raise TypeError(
            f"only floats and complex numbers can require a gradient, not {value.dtype}"
        )
    cell.rebind(UOp(Op.LEAF, value.dtype, (detach(value),), Marker(cell)))


def store(cell: Cell, new: UOp, recorded: bool) -> None:
    """Write to a cell. A leaf stays a leaf, and a write that isn't `recorded` keeps the history."""
    old = cell.value
    if is_leaf(cell):
        new = UOp(Op.LEAF, new.dtype, (detach(new),), old.arg)
    elif not recorded:
        new = detach(new)
        if old.flags & TRACKED:
            new = with_gradient(new, (old,), pass_through)
    del old  # the engine counts references to tell whether the old memory is free
    cell.write(new)
