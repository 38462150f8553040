"""Rules for operations that create, view, copy or rearrange tensors."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

from llgrad.ir.dtype import FLOAT64, INT64, is_float
from llgrad.ir.index import evaluate
from llgrad.ir.ops import Region, Shape, Size
from llgrad.ir.shape import numel
from llgrad.ir.uop import UOp, const
from llgrad.ops import movement
from llgrad.ops.axes import resolve_axes, resolve_axis, static, with_extent
from llgrad.ops.elementwise import bitcast, widen
from llgrad.ops.indexing import update
from llgrad.ops.movement import expand, iota, narrow, reshape
from llgrad.torch.layouts import described, is_view, strided
from llgrad.torch.rules.pointwise import convert
from llgrad.torch.rules.table import Operation, operand, pull_back, rule

# Creation. Memory that PyTorch would leave undefined holds zeros.

_ZEROS = """
    empty.memory_format empty_like empty_permuted empty_strided new_empty new_empty_strided
    new_zeros zero zeros zeros_like _efficientzerotensor
"""
rule(_ZEROS)(lambda op, *_: const(0, op.dtype))
rule("ones ones_like new_ones")(lambda op, *_: const(1, op.dtype))
rule("scalar_tensor")(lambda op, value, *_: operand(value, op.dtype))
rule("full full_like fill")(lambda op, model, value, *_: operand(value, op.dtype))
rule("new_full")(lambda op, model, shape, value, *_: operand(value, op.dtype))


@rule("arange.start_step")
def _arange(op: Operation, start: Any, end: Any, step: Any = 1, *_: Any) -> UOp:
    is_whole = not is_float(op.dtype) or (type(start) is int and type(step) is int)
    values = iota(op.shape).cast(INT64 if is_whole else FLOAT64)
    values = values if step == 1 else values * operand(step, values.dtype)
    return values if start == 0 else values + operand(start, values.dtype)


rule("arange.start")(lambda op, start, end, *_: _arange(op, start, end))
rule("arange")(lambda op, end, *_: _arange(op, 0, end))

# Copies and views

rule("alias clone detach lift_fresh lift_fresh_copy")(lambda op, x, *_: x)
rule("copy copy_")(lambda op, old, new, *_: expand(convert(op, new), op.shape))
rule("expand")(lambda op, x, *_: expand(x, op.shape))
rule("view view_copy _unsafe_view squeeze squeeze.dim squeeze.dims unsqueeze")(
    lambda op, x, *_: reshape(x, op.shape)
)
rule("view.dtype")(lambda op, x, dtype: bitcast(x, op.dtype))
rule("flip")(lambda op, x, dims: movement.flip(x, resolve_axes(dims, len(x.shape))))
rule("triu")(lambda op, x, diagonal: movement.triangle(x, static(diagonal), True))
rule("tril")(lambda op, x, diagonal: movement.triangle(x, static(diagonal), False))


def axis_of(x: UOp, dim: int) -> int:
    return resolve_axis(dim, len(x.shape))


@rule("permute")
def _permute(op: Operation, x: UOp, dims: Sequence[int]) -> UOp:
    return movement.permute(x, tuple([axis_of(x, dim) for dim in dims]))


@rule("transpose")
def _transpose(op: Operation, x: UOp, first: int, second: int) -> UOp:
    swap = {axis_of(x, first): second, axis_of(x, second): first}
    return _permute(op, x, [swap.get(axis, axis) for axis in range(len(x.shape))])


rule("t")(lambda op, x: _transpose(op, x, 0, -1))


def _region(op: Operation, whole: Shape, dim: int, start: Any, length: Size, step: int) -> Region:
    """The region of a slice of a known length. Its start may be negative, or out of range."""
    axis, is_negative = resolve_axis(dim, len(whole)), op.sizes.is_negative
    start = 0 if start is None else start + whole[axis] if is_negative(start) else start
    start = 0 if is_negative(start) or length == 0 else start
    if type(step) is not int or is_negative(whole[axis] - 1 - start - (length - 1) * step):
        raise ValueError(f"a slice from {start} in steps of {step} doesn't fit shape {whole}")
    steps = tuple([step if other == axis else 1 for other in range(len(whole))])
    return Region(
        with_extent((0,) * len(whole), axis, start), steps, with_extent(whole, axis, length)
    )


def _row(op: Operation, whole: Shape, dim: int, index: Size) -> Region:
    if op.sizes.is_negative(index + whole[dim]):
        raise IndexError(f"index {index} is out of range for shape {whole}")
    return _region(op, whole, dim, index, 1, 1)


@rule("slice")
def _slice(op: Operation, x: UOp, dim: int, start: Any, end: Any, step: int) -> UOp:
    return movement.take_region(x, _region(op, x.shape, dim, start, op.shape[dim], step))


@rule("select")
def _select(op: Operation, x: UOp, dim: int, index: Size) -> UOp:
    return reshape(movement.take_region(x, _row(op, x.shape, dim, index)), op.shape)


@rule("slice_backward")
def _slice_gradient(op: Operation, g: UOp, shape: Any, dim: int, start: Any, *rest: Any) -> UOp:
    region = _region(op, op.shape, dim, start, g.shape[dim], rest[1])
    return movement.place_region(g, region._replace(shape=op.shape))


@rule("select_backward")
def _select_gradient(op: Operation, g: UOp, shape: Any, dim: int, index: Size) -> UOp:
    region = _row(op, op.shape, dim, index)
    return movement.place_region(reshape(g, region.shape), region._replace(shape=op.shape))


@rule("split split_with_sizes unsafe_split unsafe_split_with_sizes")
def _split(op: Operation, x: UOp, sizes: Any, dim: int) -> list[UOp]:
    lengths = [op.sizes.of(piece.shape[dim]) for piece in described(op.node)]
    starts: Any = accumulate(lengths, initial=0)
    return [narrow(x, axis_of(x, dim), *span) for span in zip(starts, lengths)]


@rule("unbind")
def _unbind(op: Operation, x: UOp, dim: int) -> list[UOp]:
    return [_select(op, x, dim, index) for index in range(len(described(op.node)))]


@rule("diagonal")
def _diagonal(op: Operation, x: UOp, offset: int, *dims: int) -> UOp:
    pair = [axis_of(x, dim) for dim in dims]
    rest = [axis for axis in range(len(x.shape)) if axis not in pair]
    return movement.diagonal(movement.permute(x, (*rest, *pair)), offset)


@rule("unfold")
def _unfold(op: Operation, x: UOp, dim: int, size: int, step: int) -> UOp:
    return movement.window(reshape(x, x.shape or (1,)), axis_of(x, dim), size, step)


@rule("as_strided")
def _as_strided(op: Operation, x: UOp, shape: Any, strides: Any, offset: Any) -> UOp:
    """A strided view, if its operand is dense and the view stays within it."""
    source, values = op.node.args[0], op.sizes.given
    layout = described(source)
    starts_memory = layout.offset == 0 and source.op != "placeholder" and not is_view(source)
    if not layout.is_dense(values) or not (offset is None or starts_memory):
        raise ValueError("it may reach memory outside its operand")
    flat, offset = movement.flatten(movement.permute(x, layout.order(values))), offset or 0

    def memory(length: Size) -> UOp:
        if op.sizes.is_negative(numel(x.shape) - offset - length):
            raise ValueError("it reaches memory outside its operand")
        return narrow(flat, 0, offset, length)

    order = sorted(range(len(shape)), key=lambda axis: -evaluate(strides[axis], op.sizes.values))
    return strided(memory, tuple(shape), tuple(strides), order)


def _through_view(view: Callable[..., UOp], op: Operation, x: UOp, new: UOp, *args: Any) -> UOp:
    """`x` with new values for the elements that a view shows."""
    if 0 in new.shape:
        return x
    positions = view(op._replace(shape=new.shape), iota(x.shape), *args)
    return update(x, positions, new.cast(x.dtype), unique=view is not _as_strided)


for _view in (_slice, _select, _diagonal, _as_strided):
    rule(f"{_view.__name__[1:]}_scatter")(partial(_through_view, _view))

# Joining and padding


@rule("cat")
def _cat(op: Operation, pieces: Sequence[UOp], dim: int) -> UOp:
    kept = [x.cast(op.dtype) for x in pieces if 0 not in x.shape]
    return movement.concat(kept, axis_of(kept[0], dim))


@rule("repeat")
def _repeat(op: Operation, x: UOp, counts: Sequence[Size]) -> UOp:
    shape = (1,) * (len(counts) - len(x.shape)) + x.shape
    spaced = reshape(x, tuple([n for extent in shape for n in (1, extent)]))
    return reshape(
        expand(spaced, tuple([n for pair in zip(counts, shape) for n in pair])), op.shape
    )


def _pad(mode: str, op: Operation, x: UOp, widths: Sequence[int], fill: Any = 0) -> UOp:
    pairs = [*zip(widths[::2], widths[1::2])]
    return movement.pad(x, [(0, 0)] * (len(x.shape) - len(pairs)) + pairs[::-1], mode, fill)


def _pad_gradient(mode: str, op: Operation, g: UOp, x: UOp, widths: Sequence[int]) -> UOp | None:
    return pull_back(lambda x: _pad(mode, op, widen(x), widths), [x], g)[0]


rule("constant_pad_nd")(partial(_pad, "constant"))
for _name, _mode in ("reflection", "reflect"), ("replication", "replicate"):
    for _rank in (1, 2, 3):
        rule(f"{_name}_pad{_rank}d")(partial(_pad, _mode))
        rule(f"{_name}_pad{_rank}d_backward")(partial(_pad_gradient, _mode))
