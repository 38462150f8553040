"""Reverse mode's rule for each operation.

A rule takes a node and the gradient of its result. It gives a gradient or None for each source,
still in the broadcast shape if the operation broadcasts. Rules build ordinary nodes, so they can
be differentiated in turn. At kinks and ties they follow PyTorch.
"""

from collections.abc import Callable
from functools import reduce as fold
from operator import add

from llgrad.ir.dtype import INT64, is_complex
from llgrad.ir.index import high
from llgrad.ir.ops import Op, Region
from llgrad.ir.uop import TRUE, UOp, complex_of
from llgrad.ops import movement
from llgrad.ops.axes import Axes, static, with_extent
from llgrad.ops.creation import zeros_like
from llgrad.ops.elementwise import is_infinite, is_nan, widen
from llgrad.ops.indexing import along_axis, gather, update
from llgrad.ops.movement import expand, flatten, flip, iota, narrow, reshape
from llgrad.ops.reductions import reduce, scan, total
from llgrad.ops.wrappers import check, pass_through, with_gradient
from llgrad.transforms.mode import mode
from llgrad.transforms.partials import PARTIALS, Gradients, Rule

# A window's gradient is a sum of this many shifted copies at most, in one parallel kernel whose
# code grows with the count. A wider window scatters instead.
MAX_SHIFTED_COPIES = 16


def _concat(node: UOp, g: UOp) -> Gradients:
    pieces, start = [], node.shape[node.arg] * 0
    for source in node.src:
        pieces.append(narrow(g, node.arg, start, source.shape[node.arg]))
        start = start + source.shape[node.arg]
    return pieces


def _window(node: UOp, g: UOp) -> Gradients:
    """The gradient of sliding windows, by overlap-add."""
    x, (axis, size, stride, dilation) = node.src[0], node.arg
    rank, count = len(x.shape), node.shape[axis]

    def place(piece: UOp, start: int, step: int) -> UOp:
        steps = tuple([step if other == axis else 1 for other in range(rank)])
        region = Region(with_extent((0,) * rank, axis, start), steps, x.shape)
        return movement.place_region(piece, region)

    span = (size - 1) * dilation + 1
    if count == 1 or span <= stride:
        # The windows are apart: spread each over its stride, and lay them end to end.
        length = span if count == 1 else stride
        region = Region((0,) * (rank + 1), (1,) * rank + (dilation,), (*g.shape[:-1], length))
        spread = movement.move_axis(movement.place_region(g, region), rank, axis + 1)
        joined = reshape(spread, with_extent(x.shape, axis, count * length))
        used = min(static(count * length), static(x.shape[axis]))
        return (place(narrow(joined, axis, 0, used), 0, 1),)
    if size <= MAX_SHIFTED_COPIES:
        taps = [reshape(narrow(widen(g), rank, k, 1), g.shape[:-1]) for k in range(size)]
        copies = [place(tap, k * dilation, stride) for k, tap in enumerate(taps)]
        return (fold(add, copies).cast(g.dtype),)
    return (update(zeros_like(x), movement.window(iota(x.shape), *node.arg), g, Op.ADD),)


def _gather(node: UOp, g: UOp) -> Gradients:
    x, *indices = node.src
    return (update(zeros_like(x), gather(iota(x.shape), indices), g, Op.ADD),)


def _product_of_others(x: UOp, product: UOp, zeros: UOp, zero_sum: UOp) -> UOp:
    """For each factor, the product of the rest, with no division by zero.

    `product` leaves out the factors that are zero, `zeros` counts them, and `zero_sum` adds them
    up. That sum is 0, but it carries the second derivative.
    """
    is_zero = x.eq(0)
    others = zeros - is_zero.cast(INT64)
    other_zeros = others.eq(0).where(1, others.eq(1).where(zero_sum - is_zero.where(x, 0), 0))
    return product / is_zero.where(1, x) * other_zeros


def _factors(x: UOp) -> tuple[tuple[UOp, Op], ...]:
    """What to combine, and how, for the arguments of `_product_of_others`."""
    is_zero = x.eq(0)
    return (
        (is_zero.where(1, x), Op.MUL),
        (is_zero.cast(INT64), Op.ADD),
        (is_zero.where(x, 0), Op.ADD),
    )


def _divisors(x: UOp) -> tuple[UOp, UOp]:
    """Which factors are 0 or infinite, and the factors with 1 or -1 in place of those."""
    is_end = x.eq(0) | is_infinite(x)
    return is_end, is_end.where((x.real < 0).where(-1, x.like(1)), x)


def _differentiated_as(value: UOp, formula: Callable[[], UOp]) -> UOp:
    """A gradient `value`, whose own derivatives come from `formula`.

    `value` divides by each factor, so its derivatives would be wrong near 0. The formula gives the
    same value more slowly, and is computed only if those derivatives are needed.
    """
    return with_gradient(value, (formula(),), pass_through) if mode.records else value


def _shifted(x: UOp, axis: int, by: int, fill: float) -> UOp:
    """`x[i + by]` along an axis, and `fill` past its ends."""
    widths = [(max(-by, 0), max(by, 0)) if k == axis else (0, 0) for k in range(len(x.shape))]
    return narrow(movement.pad(x, widths, fill=fill), axis, max(by, 0), x.shape[axis])


def _product_before(x: UOp, axis: int) -> UOp:
    return scan(_shifted(x, axis, -1, 1), Op.MUL, axis)


def _others_by_scans(x: UOp, axes: Axes) -> UOp:
    """For each factor, the product of those before it and those after it, axis by axis."""
    others = x.like(1)
    for axis in axes:
        after = flip(_product_before(flip(x, (axis,)), axis), (axis,))
        others, x = others * _product_before(x, axis) * after, reduce(x, Op.MUL, (axis,))
    return others


def _cumprod_by_doubling(x: UOp, g: UOp, axis: int) -> UOp:
    """The gradient is `prod(x[:i]) * r[i]`, where `r[i] = g[i] + x[i + 1] * r[i + 1]`."""
    factors = _shifted(x, axis, 1, 0)
    for step in range((high(x.shape[axis]) - 1).bit_length()):
        g = g + factors * _shifted(g, axis, 1 << step, 0)
        inside = _shifted(expand(TRUE, x.shape), axis, 2 << step, False)  # or inf * 0 is NaN
        factors = inside.where(factors * _shifted(factors, axis, 1 << step, 0), 0)
    return _product_before(x, axis) * g


def _reduce(node: UOp, g: UOp) -> Gradients:
    x, (combine, axes) = node.src[0], node.arg
    if combine is Op.ADD:
        return (expand(g, x.shape),)
    if combine is Op.MUL:
        is_end, divisor = _divisors(x)
        ends = is_end.where(1, x.real.like(0))
        # The scale is 0 or infinite if another factor is.
        scale = (total(ends, axes) > ends).where(abs(node).cast(x.dtype), 1)
        others = reduce(divisor, Op.MUL, axes) / divisor * scale
        return (g * _differentiated_as(others, lambda: _others_by_scans(x, axes)),)
    chosen = x.eq(node) | is_nan(x)
    return (chosen.where(g / total(chosen.cast(g.dtype), axes), 0),)


def _scan(node: UOp, g: UOp) -> Gradients:
    x, (combine, axes) = node.src[0], node.arg
    (axis,) = axes

    def from_here_on(values: UOp) -> UOp:
        return flip(scan(flip(values, axes), Op.ADD, axis), axes)

    if combine is Op.ADD:
        return (from_here_on(g),)
    if combine is Op.MUL:
        # Divide each product by the factor. At the first zero or infinity, leave the factor out.
        is_end, divisor = _divisors(x)
        first = is_end & scan(is_end.cast(INT64), Op.ADD, axis).eq(1)
        without_first = scan(first.where(1, x), Op.MUL, axis)
        divided = from_here_on(g * node) / divisor
        value = first.where(from_here_on(g * without_first), divided)
        return (_differentiated_as(value, lambda: _cumprod_by_doubling(x, g, axis)),)
    chosen = (x.eq(node) | is_nan(x)).where(movement.coordinate(x.shape, axis), 0)
    positions = gather(iota(x.shape), along_axis(scan(chosen, Op.MAX, axis), axis))
    return (update(zeros_like(x), positions, g, Op.ADD),)


def _update(node: UOp, g: UOp) -> Gradients:
    (old, positions, values), (combine, unique) = node.src, node.arg

    def picked(x: UOp) -> UOp:
        return gather(flatten(x), [positions])

    if combine is None:
        by_values = picked(g)
        if not unique:  # only the last value for a position reaches the result
            order = iota(positions.shape)
            last = update(zeros_like(iota(old.shape)), positions, order)
            by_values = picked(last).eq(order).where(by_values, 0)
        return update(g, positions, g.like(0), None, unique), None, by_values
    if combine is Op.ADD:
        return g, None, picked(g)
    if combine is Op.MUL:
        pairs = zip(_factors(old), _factors(values))
        totals = [update(a, positions, b, op, unique) for (a, op), (b, _) in pairs]
        by_values = picked(g) * _product_of_others(values, *map(picked, totals))
        return g * _product_of_others(old, *totals), None, by_values
    old_chosen, chosen = old.eq(node), values.eq(picked(node))
    share = g / update(old_chosen.cast(g.dtype), positions, chosen.cast(g.dtype), Op.ADD, unique)
    return old_chosen.where(share, 0), None, chosen.where(picked(share), 0)


def _cast(node: UOp, g: UOp) -> Gradients:
    dtype = node.src[0].dtype
    return ((g if is_complex(dtype) else g.real).cast(dtype),)


def _slice(node: UOp, g: UOp) -> Gradients:
    return (movement.place_region(g, node.arg._replace(shape=node.src[0].shape)),)


def _pad(node: UOp, g: UOp) -> Gradients:
    return (movement.take_region(g, node.arg._replace(shape=node.src[0].shape)),)


VJP_RULES: dict[Op, Rule] = {
    **PARTIALS,
    Op.WHERE: lambda node, g: (None, node.src[0].where(g, 0), node.src[0].where(0, g)),
    Op.CAST: _cast,
    # As in JAX, a gradient g changes a real result by real(g * dz), with no conjugate.
    Op.COMPLEX: lambda node, g: (g.real, -g.imag),
    Op.REAL: lambda node, g: (complex_of(g, g.like(0)),),
    Op.IMAG: lambda node, g: (complex_of(g.like(0), -g),),
    Op.RESHAPE: lambda node, g: (reshape(g, node.src[0].shape),),
    Op.EXPAND: lambda node, g: (g,),
    Op.PERMUTE: lambda node, g: (movement.permute(g, movement.inverse(node.arg)),),
    Op.SLICE: _slice,
    Op.PAD: _pad,
    Op.WINDOW: _window,
    Op.CONCAT: _concat,
    Op.GATHER: _gather,
    Op.UPDATE: _update,
    Op.REDUCE: _reduce,
    Op.SCAN: _scan,
    # The gradient may not read the checked value, so it needs the check as well.
    Op.CHECK: lambda node, g: (check(g, node.src[1], node.arg),),
    Op.CONTIGUOUS: lambda node, g: (g,),
    Op.CUSTOM: lambda node, g: (None, *node.arg.rule(node, g, *node.arg.settings)),
}
