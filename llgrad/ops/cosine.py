"""Discrete cosine and sine transforms, each computed from one Fourier transform."""

import math

from llgrad.ir.ops import Transform
from llgrad.ir.uop import UOp
from llgrad.lower.fourier import (
    Pair,
)
from llgrad.ops.axes import static, with_extent
from llgrad.ops.fourier import along, fitted, root_table
from llgrad.ops.movement import (
    concat,
    coordinate,
    flip,
    narrow,
    pad,
    reshape,
    unsqueeze,
)
from llgrad.ops.wrappers import contiguous


def trigonometric(
    x: UOp, axis: int, is_sine: bool, kind: int, power: float, is_orthogonal: bool
) -> UOp:
    """SciPy's DCT or DST of a type from 1 to 4, from a Fourier transform.

    It is scaled by 1/its period, which is about twice its length, to some `power`.
    """
    n, k = static(x.shape[axis]), coordinate(x.shape, axis)
    if is_sine and kind > 1:  # a cosine transform, with one side reversed and one alternating
        is_even = (k & 1).eq(0)
        x = is_even.where(x, -x) if kind == 2 else flip(x, (axis,))
        y = trigonometric(x, axis, False, kind, power, is_orthogonal)
        return flip(y, (axis,)) if kind == 2 else is_even.where(y, -y)
    length = 2 * n if kind > 1 else 2 * n + 2 if is_sine else 2 * n - 2
    transform = Transform(length, -1, length**-power)
    is_end = k.eq(0) | k.eq(n - 1) if kind == 1 else k.eq(0)
    if is_orthogonal and kind % 2 and not is_sine:
        x = is_end.where(x * math.sqrt(2), x)
    if kind == 1 and is_sine:
        x = pad(x, [(int(at == axis), 0) for at in range(len(x.shape))])
        return narrow(along(x, axis, transform._replace(real="input")), axis, 1, n).imag * -2
    if kind == 1:
        y = narrow(along(x, axis, transform._replace(real="output")), axis, 0, n)
    else:
        y = {2: _cosine_2, 3: _cosine_3, 4: _cosine_4}[kind](x, axis, n, transform.scale)
    return is_end.where(y * math.sqrt(0.5), y) if is_orthogonal and kind < 3 else y


def _evens_and_odds(x: UOp, axis: int, n: int) -> tuple[UOp, UOp]:
    """The even elements, and the odd ones backwards."""
    return narrow(x, axis, 0, (n + 1) // 2, 2), flip(narrow(x, axis, 1, n // 2, 2), (axis,))


def _interleaved(evens: UOp, odds: UOp, axis: int) -> UOp:
    both = concat([unsqueeze(x, axis + 1) for x in (evens, odds)], axis + 1)
    return reshape(both, with_extent(evens.shape, axis, 2 * evens.shape[axis]))


def _cosine_2(x: UOp, axis: int, n: int, scale: float) -> UOp:
    """The DCT of type 2, by Makhoul's method: transform the evens, and then the odds reversed."""
    shuffled = contiguous(concat(_evens_and_odds(x, axis, n), axis))
    z = along(shuffled, axis, Transform(n, -1, 2 * scale, "input"))
    y = Pair.of(z) * root_table(coordinate(z.shape, axis), 4 * n, -1, x.dtype)
    return contiguous(concat([y.re, -flip(narrow(y.im, axis, 1, (n - 1) // 2), (axis,))], axis))


def _cosine_3(x: UOp, axis: int, n: int, scale: float) -> UOp:
    """The DCT of type 3: the steps of type 2, backwards."""
    half = n // 2
    mirrored = flip(fitted(narrow(x, axis, n - half, half), axis, half + 1), (axis,))
    z = Pair(narrow(x, axis, 0, half + 1), -mirrored)
    z = z * root_table(coordinate(mirrored.shape, axis), 4 * n, 1, x.dtype)
    y = along(z.node, axis, Transform(n, 1, scale, "output"))
    evens, odds = (narrow(v, axis, 0, n - half) for v in (y, flip(y, (axis,))))
    return narrow(_interleaved(evens, odds, axis), axis, 0, n)


def _cosine_4(x: UOp, axis: int, n: int, scale: float) -> UOp:
    """The DCT of type 4.

    The two halves of Makhoul's order are the parts of a complex line. If the length is odd, they
    make a real line with alternating signs instead.
    """
    evens, odds = _evens_and_odds(x, axis, n)
    k = coordinate(evens.shape, axis)
    if n % 2:
        line = concat([evens, -odds], axis)
        line = contiguous((coordinate(x.shape, axis) & 1).eq(0).where(line, -line))
        z = along(line, axis, Transform(n, -1, 2 * scale, "input"))
        y = Pair.of(z) * root_table(k * 2 + n, 8 * n, -1, x.dtype)
        return contiguous(concat([-flip(narrow(y.im, axis, 1, n // 2), (axis,)), y.re], axis))
    line = (Pair(evens, odds) * root_table(k, 2 * n, -1, x.dtype)).node
    z = along(contiguous(line), axis, Transform(n // 2, -1, 2 * scale))
    y = Pair.of(z) * root_table(k * 4 + 1, 8 * n, -1, x.dtype)
    return _interleaved(y.re, -flip(y.im, (axis,)), axis)
