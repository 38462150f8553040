"""Describes the values of an FX graph, and turns tensors of any strides into nodes."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from llgrad.ir.dtype import DType, as_dtype
from llgrad.ir.ops import Region, Shape, Size
from llgrad.ir.shape import numel
from llgrad.ir.uop import UOp
from llgrad.ops.indexing import gather
from llgrad.ops.movement import expand, inverse, iota, permute, reshape, take_region
from llgrad.tensor import view as views
from llgrad.torch.sizes import Expression, Symbol, compute, symbols_of

_DTYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64"
_NAMES = {getattr(torch, name): name for name in _DTYPES.split()}
_UNDECLARED_VIEWS = (
    torch.ops.aten._unsafe_view.default,
    torch.ops.aten.unsafe_split.Tensor,
    torch.ops.aten.unsafe_split_with_sizes.default,
)


class TensorLayout(NamedTuple):
    """A traced tensor's dtype and layout. Its extents, strides and offset may be symbolic."""

    torch_dtype: Any
    shape: tuple[Expression, ...]
    strides: tuple[Expression, ...]
    offset: Expression
    obstacle: str  # why no kernel can use it, or nothing

    @property
    def dtype(self) -> DType:
        return as_dtype(_NAMES[self.torch_dtype])

    @property
    def symbols(self) -> set[Symbol]:
        return symbols_of((*self.shape, *self.strides))

    def order(self, values: Mapping[Symbol, int]) -> tuple[int, ...]:
        """The axes from the outermost in memory. Those of extent 1 keep their places."""
        long = [axis for axis, extent in enumerate(self.shape) if extent != 1]
        ranked = iter(sorted(long, key=lambda axis: -compute(self.strides[axis], values)))
        return tuple([next(ranked) if axis in long else axis for axis in range(len(self.shape))])

    def is_dense(self, values: Mapping[Symbol, int]) -> bool:
        """Whether the elements fill their memory, with no gap and no overlap."""
        axes = [axis for axis in self.order(values) if self.shape[axis] != 1]
        extents, strides = (
            tuple([compute(numbers[axis], values) for axis in axes])
            for numbers in (self.shape, self.strides)
        )
        return 0 in extents or strides == _row_major(extents)

    def without_gaps(self, values: Mapping[Symbol, int]) -> "TensorLayout":
        if self.is_dense(values):
            return self
        order = self.order(values)
        strides = _row_major(tuple([self.shape[axis] for axis in order]))
        return self._replace(strides=tuple([strides[at] for at in inverse(order)]))


class Count(NamedTuple):
    """An int that may depend on symbols."""

    expression: Expression

    @property
    def symbols(self) -> set[Symbol]:
        return symbols_of([self.expression])


def described(node: Node) -> Any:
    """A node's traced value: a `TensorLayout`, a `Count`, `float`, `bool`, a list, or None."""
    if "llgrad" not in node.meta:
        value = node.meta.get("val")
        if value is None and node.op == "get_attr":
            value = getattr(node.graph.owning_module, node.target, None)
        node.meta["llgrad"] = _describe(value)
    return node.meta["llgrad"]


def _describe(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided or value.is_nested:
            return TensorLayout(value.dtype, (), (), 0, "a tensor has no strides")
        shape, strides = (tuple(map(_expression, x)) for x in (value.shape, value.stride()))
        offset = _expression(value.storage_offset())
        return TensorLayout(value.dtype, shape, strides, offset, _obstacle(value))
    if isinstance(value, list | tuple):
        return [*map(_describe, value)]
    if isinstance(value, bool | torch.SymBool):
        return bool
    if isinstance(value, int | torch.SymInt):
        return Count(_expression(value))
    return float if isinstance(value, float | torch.SymFloat) else None


def _expression(size: Any) -> Expression:
    if isinstance(size, int):
        return size
    return int(size.node.expr) if size.node.expr.is_Integer else size.node.expr


def _obstacle(tensor: Any) -> str:
    if tensor.device.type != "cpu":
        return f"a tensor is on {tensor.device.type}"
    if tensor.dtype not in _NAMES:
        return f"a tensor holds {tensor.dtype}"
    return "a tensor is a negated view" if tensor.is_neg() else ""


def is_view(node: Node) -> bool:
    """Whether a value shares the memory of its operation's first argument."""
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return getattr(node.target, "is_view", False) or node.target in _UNDECLARED_VIEWS


def parts(description: Any) -> Iterator[TensorLayout | Count]:
    """The tensors and ints in what `described` gives."""
    if isinstance(description, TensorLayout | Count):
        yield description
    elif isinstance(description, list):
        for item in description:
            yield from parts(item)


def _row_major(extents: Shape) -> Shape:
    return tuple([numel(extents[axis + 1 :]) for axis in range(len(extents))])


def strided(
    memory: Callable[[Size], UOp], shape: Shape, strides: Shape, order: Sequence[int]
) -> UOp:
    """A node for a strided tensor. `memory(length)` gives a flat node of its storage."""
    axes = [axis for axis in order if shape[axis] != 1 and strides[axis] != 0]
    extents, steps = (tuple([numbers[axis] for axis in axes]) for numbers in (shape, strides))
    flat = memory(1 + sum((extent - 1) * step for extent, step in zip(extents, steps)))
    if steps == _row_major(extents):
        x = reshape(flat, extents)
    elif all(type(n) is int for n in (*extents, *steps)):
        x = views.read(views.from_strides(extents, steps), flat)  # type: ignore[arg-type]
    else:
        # A corner of a larger array, whose end may not exist: so only its positions are sliced.
        larger = (extents[0], *[outer // inner for outer, inner in zip(steps, (*steps[1:], 1))])
        if _row_major(larger)[:-1] != steps:
            raise ValueError(f"strides {strides} don't divide each other")
        corner = Region((0,) * len(larger), (1,) * len(larger), (*extents, 1))
        x = gather(flat, [reshape(take_region(iota(larger), corner), extents)])
    x = permute(x, inverse(axes))
    return expand(reshape(x, tuple([n if k in axes else 1 for k, n in enumerate(shape)])), shape)


def conform(tensor: Any, strides: tuple[int, ...]) -> Any:
    """The tensor if it has these strides, and otherwise a copy that has."""
    own = tensor.stride()
    if own == strides or all(n < 2 or a == b for n, a, b in zip(tensor.shape, own, strides)):
        return tensor
    copy = tensor.new_empty_strided(tensor.shape, strides)
    once = tuple([slice(None if stride else 1) for stride in strides])
    copy[once] = tensor[once]
    return copy
