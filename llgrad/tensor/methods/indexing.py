"""Subscripts, gather and scatter."""

import operator
from typing import Any, Self

import numpy as np

from llgrad.engine.cell import Cell, this_thread
from llgrad.engine.realize import read
from llgrad.ir.dtype import BOOL, INT64
from llgrad.ir.ops import Op
from llgrad.ir.shape import broadcast, numel
from llgrad.ir.uop import UOp
from llgrad.ops import distinct, indexing, searching
from llgrad.ops.axes import is_int_proxy
from llgrad.ops.creation import full
from llgrad.ops.movement import at_least_1d, expand, flatten, reshape, stack
from llgrad.ops.reductions import reduce_all
from llgrad.ops.wrappers import detach
from llgrad.tensor import view as views
from llgrad.tensor.base import Operand, TensorBase
from llgrad.tensor.subscript import Item, Subscript, subscript

_SCATTER_MODES = {None: None, "add": "sum", "multiply": "prod"}


class Indexing(TensorBase):
    def _item(self, item: Any) -> Item:
        if item is None or item is ... or type(item) in (int, slice) or is_int_proxy(item):
            return item  # type: ignore[no-any-return]
        if isinstance(item, list | tuple | range):
            item = np.asarray(item)
            item = item if item.size else item.astype(INT64)
        if isinstance(item, TensorBase | np.ndarray | bool | np.bool_):
            return self._node(item)
        try:
            return operator.index(item)
        except TypeError:
            raise IndexError(f"can't index with {type(item).__name__}") from None

    def _subscript(self, key: Any) -> Subscript:
        items = key if isinstance(key, tuple) else (key,)
        return subscript(self._layout(), [self._item(item) for item in items])

    def _compute(self, scalar: UOp) -> int:
        return int(read(Cell(scalar, self._cell.device)))

    def _positions(self, mask: UOp) -> UOp:
        """The positions of a mask's true elements. Under `jit`, their count is a run-time size."""
        count = trace.measure(mask, self._cell.device) if (trace := this_thread.trace) else None
        return searching.true_positions(
            mask, self._compute(searching.count_true(mask)) if count is None else count
        )

    def __getitem__(self, key: Any) -> Self:
        """Integers, slices, None and `...` give a view. Integer tensors and masks give a copy."""
        if type(key) is int and hasattr(self, "_extreme") and -2 <= key < 2:
            self._refuse_as_pair()
        found = self._subscript(key)
        if not found.arrays:
            return self._alias(found.view)
        selection = found.select(self._positions)
        return self._new(selection.read(views.read(found.view, self._cell.value)))

    def __setitem__(self, key: Any, value: Any) -> None:
        """Of equal indices, the last one wins."""
        found = self._subscript(key)
        target = self._of(self._cell, found.view)
        same_cell = isinstance(value, TensorBase) and value._cell is self._cell
        if same_cell and not found.arrays and value._layout() is found.view:
            return  # `x[key] += y` has already written through the view
        values = self._node(
            np.asarray(value) if isinstance(value, list | tuple) else value, self.dtype
        )
        if not found.arrays:
            target._write(indexing.fit(values, found.view.shape))
        elif numel(values.shape) == 1 and (mask := found.lone_mask()) is not None:
            target._write(mask.where(reshape(values, ()), target.uop))
        elif views.is_retyped(found.view):
            (copy := self._new(self.uop))[key] = value
            self._write(copy.uop)
        else:
            selection = found.select(self._positions)
            places = views.positions(found.view, self._cell.value.shape)
            places = indexing.gather(places, selection.indices)
            values = indexing.fit(values, places.shape)
            unique = all(array.dtype == BOOL for array in found.arrays.values())
            target._store(
                selection.checked(indexing.update(self._cell.value, places, values, None, unique))
            )

    def gather(self, dim: int, index: TensorBase) -> Self:
        """`result[i, j] = self[index[i, j], j]` for `dim=0`, and likewise along the other axes.

        >>> Tensor([[1, 2], [3, 4]]).gather(1, Tensor([[1], [0]])).tolist()
        [[2], [3]]
        """
        x, positions = at_least_1d(self.uop), self._node(index)
        selection = indexing.select_along(x.shape, at_least_1d(positions), self._axis(dim))
        return self._new(reshape(selection.read(x), positions.shape))

    def _scatter(
        self, dim: int, index: TensorBase, src: Operand, how: str | None, include_self: bool = True
    ) -> Self:
        x, positions = at_least_1d(self.uop), at_least_1d(self._node(index))
        source = self._node(src, self.dtype)
        result = indexing.scatter(x, positions, self._axis(dim), source, how, include_self)
        return self._new(reshape(result, self._extents))

    def scatter(self, dim: int, index: TensorBase, src: Operand, reduce: str | None = None) -> Self:
        """A copy with `src` stored where `gather` would read. `reduce` is "add" or "multiply".

        >>> Tensor.zeros(3).scatter(0, Tensor([2, 0]), Tensor([5.0, 6.0])).tolist()
        [6.0, 0.0, 5.0]
        """
        if reduce not in _SCATTER_MODES:
            raise ValueError(f'reduce must be "add" or "multiply", not {reduce!r}')
        return self._scatter(dim, index, src, _SCATTER_MODES[reduce])

    def scatter_reduce(
        self, dim: int, index: TensorBase, src: Operand, reduce: str, include_self: bool = True
    ) -> Self:
        """As `scatter`, where `reduce` is "sum", "prod", "mean", "amax" or "amin".

        Without `include_self`, an element that is written to doesn't count its old value.

        >>> Tensor.zeros(2).scatter_reduce(0, Tensor([1, 1]), Tensor([5.0, 6.0]), "sum").tolist()
        [0.0, 11.0]
        """
        return self._scatter(dim, index, src, str(reduce), include_self)

    def one_hot(self, num_classes: int = -1) -> Self:
        """int64 zeros and ones along a new last axis. -1 classes means the greatest plus one.

        >>> Tensor([0, 2]).one_hot(3).tolist()
        [[1, 0, 0], [0, 0, 1]]
        """
        x = self.uop
        if num_classes == -1 and self.numel():
            num_classes = max(self._compute(reduce_all(x, Op.MAX)) + 1, 1)
        if num_classes < 1:
            raise ValueError(f"one_hot needs a positive number of classes, not {num_classes}")
        return self._new(indexing.one_hot(x, operator.index(num_classes)).cast(INT64))

    def nonzero(self) -> Self:
        """The indices of each element that isn't zero, one element to a row.

        >>> Tensor([0, 5, 7]).nonzero().tolist()
        [[1], [2]]
        """
        mask = self.uop.cast(BOOL)
        positions = self._positions(mask)
        if not mask.shape:
            return self._new(full((positions.shape[0], 0), 0, INT64))
        return self._new(stack(indexing.unravel(positions, mask.shape), 1))

    def masked_select(self, mask: TensorBase) -> Self:
        """The elements where `mask` is true, as a vector. The two broadcast against each other.

        >>> x = Tensor([1, 5, 7])
        >>> x.masked_select(x > 2).tolist()
        [5, 7]
        """
        if (chosen := self._node(mask)).dtype != BOOL:
            raise TypeError(f"a mask must hold bools, not {chosen.dtype}")
        shape = broadcast(self._extents, chosen.shape)
        positions = self._positions(expand(chosen, shape))
        return self._new(indexing.gather(flatten(expand(self.uop, shape)), [positions]))

    def unique(
        self, sorted_: bool = True, return_inverse: bool = False, return_counts: bool = False
    ) -> Any:
        """The distinct values, in order. NaNs all differ.

        `return_inverse` adds which of them each element is, and `return_counts` how often each
        occurs.

        >>> [x.tolist() for x in Tensor([7, 3, 7]).unique(return_counts=True)]
        [[3, 7], [1, 2]]
        """
        x = self.uop
        found = distinct.distinct(
            flatten(detach(x)), self._positions, return_inverse, equal_nan=False
        )
        others = [reshape(found.inverse, x.shape)] * return_inverse + [found.counts] * return_counts
        results = tuple(map(self._new, (found.values, *others)))
        return results if others else results[0]
