"""A lazy `a[mask]`, on which elementwise operations work without knowing its length.

A Masked array holds all of the elements, and the mask over their leading axes. Anything that asks
for its cell *compacts* it: gathers the selected elements into an ordinary Array.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from llgrad.engine.cell import this_thread
from llgrad.engine.device import Device
from llgrad.ir.dtype import DType
from llgrad.ir.graph import toposort
from llgrad.ir.ops import ELEMENTWISE, TRANSCENDENTAL
from llgrad.ir.shape import numel
from llgrad.ir.uop import GRAD, MAPPED, UOp
from llgrad.numpy.base import WRITABLE, Array, fresh, over, result
from llgrad.numpy.host_calls import host_call, read_integer
from llgrad.numpy.layout import common_order
from llgrad.numpy.operands import constant
from llgrad.ops import searching
from llgrad.ops.indexing import take_rows
from llgrad.ops.movement import expand, permute, reshape
from llgrad.ops.wrappers import detach

DEPENDS_ON_DATA = "indexing by a mask, whose result's shape depends on data"


def positions_of(mask: UOp, device: Device) -> UOp:
    """The flat positions of a mask's true elements. Under `jit`, their count is a run-time size."""
    if (trace := this_thread.trace) is None:
        return searching.true_positions(
            mask, read_integer(DEPENDS_ON_DATA, searching.count_true(mask), device)
        )
    if (count := trace.measure(mask, device)) is None:
        return host_call(DEPENDS_ON_DATA, np.flatnonzero, (fresh(mask, device),)).uop  # type: ignore[no-any-return]
    return searching.true_positions(mask, count)


def compact(array: Any) -> None:
    """If this is a Masked array, make it an ordinary one."""
    if type(array) is not Masked:
        return
    values, mask = array._selection
    device = values._cell.device
    node = _selected(values.uop, array._origins, mask.ndim, positions_of(mask.uop, device))
    array.__class__ = Array  # type: ignore[assignment]
    array._cell, array._view = fresh(node, device)._cell, None
    del array._selection, array._origins


def compact_if_sparse(array: Any) -> None:
    """Compact a Masked array if that saves expensive work on most of the elements."""
    if type(array) is not Masked or (trace := this_thread.trace) is None:
        return
    values, mask = array._selection
    sources = partial(_masked_sources, root := values.uop, array._origins)
    is_expensive = any(
        x.op in TRANSCENDENTAL and sources(x) for x in toposort(root, sources=sources)
    )
    if (
        is_expensive
        and not root.flags & (GRAD | MAPPED)
        and trace.is_sparse(mask.uop, values._cell.device)
    ):
        compact(array)


def _masked_sources(root: UOp, origins: frozenset[UOp], node: UOp) -> tuple[UOp, ...]:
    """A node's sources, if it is an elementwise operation that was applied after the mask."""
    is_open = node.op in ELEMENTWISE and node.buffer is None and node not in origins
    return node.src if is_open and node.shape == root.shape else ()


def _selected(root: UOp, origins: frozenset[UOp], rank: int, positions: UOp) -> UOp:
    """The selected elements of `root`.

    Elementwise work after the `origins` is done on those alone.
    """
    sources, new = partial(_masked_sources, root, origins), dict[UOp, UOp]()
    for node in toposort(root, sources=sources):
        if sources(node):
            new[node] = node.replace(tuple([new[source] for source in node.src]))
        elif len(node.shape) <= len(root.shape) - rank:
            new[node] = node
        else:
            rows = (numel(root.shape[:rank]), *root.shape[rank:])
            new[node] = take_rows(reshape(expand(node, root.shape), rows), positions)
    return new[root]


def _compacting(name: str) -> Any:
    def get(self: Array) -> Any:
        compact(self)
        return getattr(self, name)

    return property(get)


class Masked(Array):
    """The result of `a[mask]`, until something needs its length."""

    __slots__ = ()

    _cell, _view = _compacting("_cell"), _compacting("_view")

    @property
    def dtype(self) -> DType:
        return self._selection[0].dtype

    @property
    def ndim(self) -> int:
        values, mask = self._selection
        return values.ndim - mask.ndim + 1


def masked(values: Array, mask: Array, origins: frozenset[UOp] | None = None) -> Array:
    """A Masked array.

    Nothing may write to `values` or `mask` afterwards. `origins` are the nodes that were indexed.
    """
    array = object.__new__(Masked)
    array._selection, array._role = (values, mask), WRITABLE
    array._origins = origins or frozenset([values.uop])
    return array


def snapshot(array: Array) -> Array:
    """A lazy copy of an array, in the same layout, which later writes don't affect."""
    cell = array._cell
    return over(fresh(cell.value, cell.device)._cell, array._view)


def spread(mask: Array, rank: int) -> UOp:
    """A mask over leading axes, in a form that broadcasts to this many."""
    return reshape(mask.uop, mask._extents + (1,) * (rank - mask.ndim))


def common_mask(operands: Sequence[Any]) -> Array | None:
    """The mask of the Masked operands, if they have one, and no other spans the masked axis."""
    first = next(operand for operand in operands if type(operand) is Masked)
    mask = first._selection[1]
    for operand in operands:
        if type(operand) is Masked:
            if operand._selection[1].uop is not mask.uop or operand.ndim != first.ndim:
                return None
        elif type(operand) is Array and operand.ndim >= first.ndim:
            return None
    return mask


def map_elements(
    build: Callable[..., UOp], operands: Sequence[Any], dtypes: Sequence[DType], device: Device
) -> Array:
    """An elementwise function of Arrays and numbers, each cast to its dtype.

    It is computed in the operands' memory order, and under their mask.
    """
    nodes, arrays = [], []
    for operand, dtype in zip(operands, dtypes):
        if type(operand) is Array:
            arrays.append(operand)
            nodes.append(operand.uop)
        elif type(operand) is Masked:
            return _map_masked(build, operands, dtypes, device)
        else:
            nodes.append(constant(operand, dtype))
    if (order := common_order(arrays)) is not None:
        aligned = [
            reshape(x, x.shape and (1,) * (len(order) - len(x.shape)) + x.shape) for x in nodes
        ]
        nodes = [permute(x, order) if x.shape else x for x in aligned]
    return result(build(*map(UOp.cast, nodes, dtypes)), device, order)


def _map_masked(
    build: Callable[..., UOp], operands: Sequence[Any], dtypes: Sequence[DType], device: Device
) -> Array:
    if (mask := common_mask(operands)) is None:
        for operand in operands:
            compact(operand)
        return map_elements(build, operands, dtypes, device)
    whole = [x._selection[0] if type(x) is Masked else x for x in operands]
    rank = max(x.ndim for x in whole if type(x) is Array)
    for place, operand in enumerate(whole):
        if type(operand) is Array and (node := operand.uop).flags & GRAD:
            # An element that is left out may have an infinite slope, which 0 would turn to NaN.
            whole[place] = fresh(spread(mask, rank).where(node, detach(node)), device)
    origins = frozenset[UOp]().union(*[x._origins for x in operands if type(x) is Masked])
    return masked(map_elements(build, whole, dtypes, device), mask, origins)
