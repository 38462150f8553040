"""Views, and copies that rearrange elements."""

import math
import operator
import sys
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import accumulate
from typing import Any, Self, TypeVar

import numpy as np

from llgrad.ir.dtype import Scalar
from llgrad.ir.uop import UOp
from llgrad.ops import movement
from llgrad.ops.axes import (
    AxesLike,
    as_numbers,
    extents,
    integers,
    resolve_axes,
    resolve_axis,
    with_extent,
)
from llgrad.ops.creation import checked
from llgrad.tensor import view as views
from llgrad.tensor.base import TensorBase
from llgrad.tensor.promotion import as_node, promote
from llgrad.tensor.spellings import is_unpacking_pair

M = TypeVar("M", bound="Movement")


class Movement(TensorBase):
    def size(self, dim: int | None = None) -> Any:
        """The shape, or the extent of the axis `dim`.

        >>> Tensor.zeros(2, 3).size(-1)
        3
        """
        return self.shape if dim is None else self.shape[self._real_axis(dim)]

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tensor with no axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Self]:
        if hasattr(self, "_extreme") and is_unpacking_pair(sys._getframe(1)):
            self._refuse_as_pair()
        return (self._pick(0, position) for position in range(len(self)))

    def _real_axis(self, axis: int) -> int:
        if not self.shape:
            raise IndexError(f"axis {axis} is out of range for a tensor with no axes")
        return self._axis(axis)

    def _pick(self, axis: int, position: int) -> Self:
        row = movement.narrow(self._layout(), axis, position, 1)
        return self._alias(movement.squeeze(row, (axis,)))

    # Views. They share their elements with this tensor, for reading and for writing.

    def reshape(self, shape: Any = (), *more: Any) -> Self:
        """A view where strides can express it, and otherwise a copy. One size may be -1.

        >>> Tensor.arange(4).reshape(2, -1).tolist()
        [[0, 1], [2, 3]]
        """
        view = self._layout()
        view = movement.reshape(view, movement.fill_in_shape(extents((shape, *more)), view.shape))
        if self._view is not None and views.layout(view) is None:
            return self._new(movement.reshape(self.uop, view.shape))
        return self._alias(view)

    def view(self, shape: Any = (), *more: Any) -> Self:
        """As `reshape`.

        >>> Tensor.zeros(6).view(2, 3).shape
        (2, 3)
        """
        if isinstance(shape, np.dtype):
            raise TypeError("view takes a shape: reinterpret the bits with bitcast(dtype)")
        return self.reshape(shape, *more)

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Self:
        """Merge the axes from `start_dim` to `end_dim`, both included.

        >>> Tensor.zeros(2, 3, 4).flatten(1).shape
        (2, 12)
        """
        first, last = self._axis(start_dim), self._axis(end_dim)
        if first > last:
            raise ValueError(f"can't flatten axes {start_dim} to {end_dim} of shape {self.shape}")
        merged = math.prod(self.shape[first : last + 1])
        return self.reshape(*self.shape[:first], merged, *self.shape[last + 1 :])

    def unflatten(self, dim: int, sizes: Sequence[int]) -> Self:
        """Split the axis `dim` into axes of these `sizes`. One may be -1.

        >>> Tensor.zeros(2, 12).unflatten(1, (3, -1)).shape
        (2, 3, 4)
        """
        axis = self._real_axis(dim)
        parts = movement.fill_in_shape(extents((sizes,)), self._extents[axis : axis + 1])
        return self.reshape(*self.shape[:axis], *as_numbers(parts), *self.shape[axis + 1 :])

    def squeeze(self, dim: AxesLike = None) -> Self:
        """Drop those of the given axes, or of all, that have extent 1.

        >>> Tensor.zeros(1, 3, 1).squeeze(0).shape
        (3, 1)
        """
        axes = tuple([axis for axis in resolve_axes(dim, self.ndim) if self.shape[axis] == 1])
        return self._alias(movement.squeeze(self._layout(), axes))

    def unsqueeze(self, dim: int) -> Self:
        """A view with a new axis of extent 1, which is the result's axis `dim`.

        >>> Tensor.zeros(3).unsqueeze(0).shape
        (1, 3)
        """
        return self._alias(movement.unsqueeze(self._layout(), resolve_axis(dim, self.ndim + 1)))

    def expand(self, shape: Any = (), *more: Any) -> Self:
        """Broadcast to a shape, in which -1 keeps an axis as it is. Writes are refused.

        >>> Tensor([[1], [2]]).expand(-1, 2).tolist()
        [[1, 1], [2, 2]]
        """
        sizes = list(extents((shape, *more)))
        for axis in range(-min(len(sizes), self.ndim), 0):
            sizes[axis] = self._extents[axis] if sizes[axis] == -1 else sizes[axis]
        view = movement.expand(self._layout(), tuple(sizes))
        checked(view.shape)
        return self._alias(view)

    def permute(self, *order: Any) -> Self:
        """A view with the axes in this `order`.

        >>> Tensor.zeros(2, 3, 4).permute(2, 0, 1).shape
        (4, 2, 3)
        """
        return self._alias(
            movement.permute(self._layout(), tuple(map(self._axis, integers(order))))
        )

    def transpose(self, dim0: int = 1, dim1: int = 0) -> Self:
        """A view with two axes swapped.

        >>> Tensor.zeros(2, 3, 4).transpose(1, 2).shape
        (2, 4, 3)
        """
        swap = {self._axis(dim0): self._axis(dim1), self._axis(dim1): self._axis(dim0)}
        return self.permute([swap.get(axis, axis) for axis in range(self.ndim)])

    @property
    def T(self) -> Self:
        """The axes in reverse order.

        >>> Tensor([[1, 2]]).T.tolist()
        [[1], [2]]
        """
        return self.permute(range(self.ndim)[::-1])

    def shrink(self, ranges: Sequence[tuple[int, int] | None]) -> Self:
        """Keep (start, stop) of each axis. None keeps it all.

        >>> Tensor.zeros(5, 6).shrink([(1, 3), None]).shape
        (2, 6)
        """
        spans = [integers((0, n) if span is None else span) for span, n in zip(ranges, self.shape)]
        inside = all(0 <= start <= stop <= n for (start, stop), n in zip(spans, self.shape))
        if len(ranges) != self.ndim or not inside:
            raise ValueError(f"can't shrink shape {self.shape} to {tuple(ranges)}")
        view = self._layout()
        for axis, (start, stop) in enumerate(spans):
            view = movement.narrow(view, axis, start, stop - start)
        return self._alias(view)

    def unfold(self, dim: int, size: int, step: int) -> Self:
        """Every `step`th window along an axis, with the window as a new last axis.

        >>> Tensor.arange(5).unfold(0, size=3, step=2).tolist()
        [[0, 1, 2], [2, 3, 4]]
        """
        size, step = integers((size, step))
        return self._alias(movement.window(self._layout(), self._real_axis(dim), size, step))

    def diagonal(self, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Self:
        """A diagonal of two axes, as a new last axis. A positive `offset` is above the main one.

        >>> Tensor([[1, 2], [3, 4]]).diagonal().tolist()
        [1, 4]
        """
        pair = self._real_axis(dim1), self._real_axis(dim2)
        if pair[0] == pair[1]:
            raise ValueError(f"a diagonal needs two different axes, not {dim1} and {dim2}")
        order = (*[axis for axis in range(self.ndim) if axis not in pair], *pair)
        corner = self.permute(order)[..., max(-offset, 0) :, max(offset, 0) :]  # type: ignore[index]
        return self._alias(views.diagonal(corner._layout(), self._cell.value, self.dtype))

    def meshgrid(self, *others: Any, indexing: str = "ij") -> tuple[Self, ...]:
        """Each vector along its own axis of a grid. `indexing="xy"` swaps the first two axes.

        >>> rows, columns = Tensor.meshgrid(Tensor([1, 2]), Tensor([7, 8, 9]))
        >>> rows.tolist()
        [[1, 1, 1], [2, 2, 2]]
        """
        if indexing not in ("ij", "xy"):
            raise ValueError(f'indexing must be "ij" or "xy", not {indexing!r}')
        first, rest, _ = _spread(self, others, 0)
        vectors, axes = (first, *rest), list(range(1 + len(rest)))
        if any(x.ndim > 1 for x in vectors):
            raise ValueError(f"meshgrid takes vectors, not shapes {[x.shape for x in vectors]}")
        axes[:2] = axes[:2][::-1] if indexing == "xy" else axes[:2]
        shape = [vectors[axis].numel() for axis in axes]
        lines = [[n if k == axis else 1 for k, n in enumerate(shape)] for axis in axes]
        return tuple([x.reshape(line).expand(shape) for x, line in zip(vectors, lines)])

    def split(self, sizes: int | Sequence[int], dim: int = 0) -> tuple[Self, ...]:
        """Pieces of the given sizes, or of one size with a smaller last piece.

        >>> [x.tolist() for x in Tensor.arange(5).split(2)]
        [[0, 1], [2, 3], [4]]
        """
        axis = self._real_axis(dim)
        extent, lengths = operator.index(self.shape[axis]), integers((sizes,))
        if len(lengths) == 1 and not isinstance(sizes, Sequence) and (size := lengths[0]) > 0:
            lengths = tuple([min(size, extent - start) for start in range(0, extent or 1, size)])
        if sum(lengths) != extent or min(lengths, default=0) < 0:
            raise ValueError(f"can't split axis {dim} of shape {self.shape} into {sizes}")
        view, spans = self._layout(), zip(accumulate(lengths, initial=0), lengths)
        return tuple([self._alias(movement.narrow(view, axis, *span)) for span in spans])

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Self, ...]:
        """At most `chunks` pieces, all of one size but the last.

        >>> [x.tolist() for x in Tensor.arange(5).chunk(2)]
        [[0, 1, 2], [3, 4]]
        """
        if chunks < 1:
            raise ValueError(f"can't split into {chunks} chunks")
        extent = self.size(dim)
        return self.split(-(-extent // chunks) if extent else [0] * chunks, dim)

    # Copies

    def _joined(self, others: tuple[TensorBase, ...]) -> list[UOp]:
        nodes = [self.uop, *map(self._node, others)]
        dtype = reduce(promote, [node.dtype for node in nodes])
        return [as_node(node, dtype) for node in nodes]

    def cat(self, *others: Any, dim: int = 0) -> Self:
        """Join along an axis: `a.cat(b, c)`, `Tensor.cat(a, b, c)` or `Tensor.cat([a, b, c])`.

        >>> Tensor([1, 2]).cat(Tensor([3])).tolist()
        [1, 2, 3]
        """
        first, rest, dim = _spread(self, others, dim)
        nodes = first._joined(rest)
        nodes = [node for node in nodes if node.shape != (0,)] or nodes  # as PyTorch allows
        return first._new(movement.concat(nodes, resolve_axis(dim, len(nodes[0].shape))))

    def stack(self, *others: Any, dim: int = 0) -> Self:
        """Join along a new axis. Takes the same forms as `cat`.

        >>> Tensor([1, 2]).stack(Tensor([3, 4]), dim=1).tolist()
        [[1, 3], [2, 4]]
        """
        first, rest, dim = _spread(self, others, dim)
        return first._new(movement.stack(first._joined(rest), resolve_axis(dim, first.ndim + 1)))

    def pad(self, padding: Sequence[Any], mode: str = "constant", value: Scalar = 0) -> Self:
        """Pad in "constant", "reflect", "replicate" or "circular" mode. Negative widths crop.

        `padding` is (before, after) or None for each axis, or else a flat sequence of such
        numbers that starts from the last axis.

        >>> Tensor([1, 2]).pad((1, 2), value=9).tolist()
        [9, 1, 2, 9, 9]
        """
        if all(pair is None or isinstance(pair, Sequence) for pair in padding) and padding:
            pairs = [(0, 0) if pair is None else integers((pair,)) for pair in padding]
        else:
            flat = integers((padding,))
            pairs = [flat[start : start + 2] for start in range(0, len(flat), 2)][::-1]
            pairs = [(0, 0)] * (self.ndim - len(pairs)) + pairs
        if len(pairs) != self.ndim or any(len(pair) != 2 for pair in pairs):
            raise ValueError(f"can't pad shape {self.shape} by {tuple(padding)}")
        fill = self._operand(value)
        if isinstance(fill, UOp):
            raise TypeError("the value to pad with must be a number")
        return self._new(movement.pad(self.uop, [(a, b) for a, b in pairs], mode, fill))

    def pad2d(self, padding: Sequence[int], value: Scalar = 0, mode: str = "constant") -> Self:
        """Pad by (left, right, top, bottom).

        >>> Tensor.zeros(5, 5).pad2d((1, 1, 0, 3)).shape
        (8, 7)
        """
        return self.pad(padding, mode, value)

    def flip(self, axis: int | Sequence[int], *more: int) -> Self:
        """A copy with the given axes reversed.

        >>> Tensor([1, 2, 3]).flip(0).tolist()
        [3, 2, 1]
        """
        return self._new(movement.flip(self.uop, resolve_axes(integers((axis, *more)), self.ndim)))

    def roll(self, shifts: int | Sequence[int], dims: AxesLike = None) -> Self:
        """Shift elements around the given axes, or around the flattened tensor.

        >>> Tensor([1, 2, 3]).roll(1).tolist()
        [3, 1, 2]
        """
        x = movement.flatten(self.uop) if dims is None or not self.shape else self.uop
        amounts, axes = integers((shifts,)), integers((0 if dims is None else dims,))
        if len(amounts) != len(axes):
            raise ValueError(f"shifts {shifts} and axes {dims} don't pair up")
        for shift, axis in zip(amounts, axes):
            x = movement.roll(x, shift, resolve_axis(axis, len(x.shape)))
        return self._new(movement.reshape(x, self._extents))

    def repeat(self, *repeats: Any) -> Self:
        """Whole copies, side by side. `repeats` has their count for each axis.

        >>> Tensor([1, 2]).repeat(2).tolist()
        [1, 2, 1, 2]
        """
        return self._new(movement.tile(self.uop, integers(repeats)))

    def repeat_interleave(self, repeats: int, dim: int | None = None) -> Self:
        """Each element several times in a row, along an axis or in the flattened tensor.

        >>> Tensor([1, 2]).repeat_interleave(2).tolist()
        [1, 1, 2, 2]
        """
        flat = dim is None or not self.shape
        x, axis = (movement.flatten(self.uop), 0) if flat else (self.uop, self._axis(dim or 0))
        checked(with_extent(x.shape, axis, count := operator.index(repeats)))
        return self._new(movement.repeat_each(x, count, axis))

    def diag(self, diagonal: int = 0) -> Self:
        """A vector as a diagonal of a square matrix of zeros, or a copy of a matrix's diagonal.

        >>> Tensor([1, 2]).diag().tolist()
        [[1, 0], [0, 2]]
        """
        if self.ndim not in (1, 2):
            raise ValueError(f"diag takes a vector or a matrix, not shape {self.shape}")
        offset = operator.index(diagonal)
        if self.ndim == 2:
            return self._new(movement.diagonal(self.uop, offset))
        columns = movement.pad(self.uop, [(max(offset, 0), max(-offset, 0))])
        rows, places = (movement.coordinate(columns.shape * 2, axis) for axis in (0, 1))
        return self._new((rows + offset).eq(places).where(columns, 0))

    def tril(self, diagonal: int = 0) -> Self:
        """Each matrix with zeros above a `diagonal`. A positive one lies above the main one.

        >>> Tensor([[1, 2], [3, 4]]).tril().tolist()
        [[1, 0], [3, 4]]
        """
        return self._new(movement.triangle(self.uop, operator.index(diagonal), upper=False))

    def triu(self, diagonal: int = 0) -> Self:
        """Each matrix with zeros below a `diagonal`. A positive one lies above the main one.

        >>> Tensor([[1, 2], [3, 4]]).triu().tolist()
        [[1, 2], [0, 4]]
        """
        return self._new(movement.triangle(self.uop, operator.index(diagonal), upper=True))


def _spread(first: M, rest: tuple[Any, ...], axis: int) -> tuple[M, tuple[Any, ...], int]:
    """The first tensor, the others and the axis, also from PyTorch's `cat(tensors, dim)`."""
    if isinstance(first, list | tuple) and first and len(rest) < 2:
        first, rest, axis = first[0], tuple(first[1:]), rest[0] if rest else axis
    for piece in (first, *rest):
        if not isinstance(piece, TensorBase):
            raise TypeError(f"expected tensors to join, not {piece!r}")
    return first, rest, axis
