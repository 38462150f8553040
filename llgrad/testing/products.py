"""The steps of random programs that multiply: contractions, solves, and networks' layers."""

import math

from llgrad.testing.samples import FLOATS
from llgrad.testing.writer import Steps, Writer

__all__: list[str] = []

steps = Steps()


@steps(5)
def _multiply(w: Writer, x: str) -> str:
    shape, dtype = w[x].shape, w[x].dtype.name
    extent = w.extent(10 * w.largest // max(w[x].numel(), 1))
    if len(shape) < 2 or w.chance(0.1):
        return f"{x} @ {w.fresh([*shape[-1:], *[extent] * w.chance(0.6)], dtype)}"
    if w.chance(0.15):
        return w.pick([f"{x}.transpose(-1, -2) @ {x}", f"{x} @ {x}.transpose(-1, -2)"])
    batch = [n if w.chance(0.7) else 1 for n in shape[:-2]] if w.chance(0.5) else []
    if w.chance(0.3):
        return f"{w.fresh([*batch, extent, shape[-2]], dtype)} @ {x}"
    return f"{x} @ {w.fresh([*batch, shape[-1], extent], dtype)}"


@steps(2)
def _multiply_matrices(w: Writer, x: str) -> str:
    """A matrix product whose sides are all long enough for packing to pay."""
    side = round((10 * w.largest) ** (1 / 3))
    m, n, k = (w.random.randint(side // 3 + 1, side * 3 // 2) for _ in range(3))
    if w.chance(0.3):  # or with a thin one, and another that is long
        thin, long = w.pick([1, 2, 3, 4, 6, 8, 13]), w.random.randint(side, 3 * side)
        m, n, k = w.random.sample([thin, long, k], 3)
    product = w.let(f"{_factor(w, m, k)} @ {_factor(w, k, n)}")
    return _epilogue(w, product)


def _factor(w: Writer, rows: int, columns: int, kind: str = "") -> str:
    """A matrix that is stored, or is gathered, sliced, padded or computed as it is read."""
    other, dtype = w.extent(rows), w.dtype if not kind or w.dtype in FLOATS else "float32"

    def fresh(*shape: int) -> str:
        return w.fresh(shape, dtype, kind)

    if w.chance(0.25):
        return f"{fresh(other, columns)}[{w.indices([rows], other)}]"
    forms = [
        lambda: f"{fresh(rows, other)}[:, {w.indices([columns], other)}]",
        lambda: f"{fresh(rows, 2 * columns - 1)}[:, ::2]",
        lambda: f"{fresh(rows, columns)}.flip({w.pick([0, 1])})",
        lambda: f"{fresh(rows, columns - 1)}.pad([(0, 0), (1, 0)])",
        lambda: f"({fresh(rows, columns)} * {fresh(columns)})",
    ]
    return w.pick(forms)() if w.chance(0.4) else fresh(rows, columns)


def _epilogue(w: Writer, y: str) -> str:
    """Something to do with a contraction's result, in the same kernel."""
    shape, dtype = w[y].shape, w[y].dtype.name
    if w.chance(0.4):
        y, shape = f"{y}.transpose(-1, -2)", (*shape[:-2], shape[-1], shape[-2])
    if w.chance(0.3):
        table = w.fresh([7, shape[-1]], dtype)
        return f"{y} + {table}[{w.indices(shape[-2:-1], 7)}]"
    return f"{y} + {w.fresh(shape[w.pick([0, 0, -1]) :], dtype)}" if w.chance(0.6) else y


@steps(2)
def _multiply_planes(w: Writer, x: str) -> str:
    """A contraction with several ranges on a side, which lie in memory in any order."""
    sizes = {"m": w.pick([3, 12, 40, 70]), "k": w.pick([4, 5, 8])}
    side = round((2 * w.largest / max(sizes.values())) ** (1 / 2)) - 1
    sizes |= {letter: w.random.randint(side * 2 // 3, side) for letter in "hw"}
    first, second, result = ("".join(w.random.sample(x, len(x))) for x in ("mk", "khw", "mhw"))
    result = w.pick([result, "mhw"])
    a, b = (w.fresh([sizes[letter] for letter in letters]) for letters in (first, second))
    return f'Tensor.einsum("{first},{second}->{result}", {a}, {b})'


@steps(1)
def _einsum(w: Writer, x: str) -> str:
    letters = "abcdefgh"[: w[x].ndim]
    sizes = {**dict(zip(letters, w[x].shape)), "y": w.extent(17), "z": w.extent(5)}
    second = [letter for letter in sizes if w.chance(0.55)]
    result = [letter for letter in dict.fromkeys([*letters, *second]) if w.chance(0.6)]
    w.random.shuffle(second)
    w.random.shuffle(result)
    y = w.fresh([sizes[letter] for letter in second], w[x].dtype.name)
    return f'Tensor.einsum("{letters},{"".join(second)}->{"".join(result)}", {x}, {y})'


@steps(2)
def _solve(w: Writer, x: str) -> str:
    """A solve with matrices that are far from singular, but need pivoting."""
    dtype = "float64" if w.dtype == "float64" else "float32"
    n = w.pick([1, 2, 3, 5, w.extent(math.isqrt(w.largest)) or 1])
    batch = [w.extent(w.largest // n**2) or 1] * w.chance(0.5)
    shift = f"Tensor.eye({n}, dtype={dtype!r}).flip(0) * {4 * n}"
    a = w.let(f"{w.fresh([*batch, n, n], dtype, 'normal')}.tanh() + {shift}")
    b = w.fresh([*batch * w.chance(0.7), n, w.pick([1, 2, 9])], dtype, "normal")
    factor, upper = f"({a} @ {a}.transpose(-1, -2)).cholesky(upper=", w.chance(0.5)
    forms = [f"{a}.solve({b})", f"{a}.inverse()", f"{a}.slogdet()[1]", f"{factor}{upper})"]
    forms += [f"{b}.cholesky_solve({factor}{upper}), {upper})"]
    return w.pick([*forms, f"{a}.flip(-1).solve_triangular({b}, upper={upper})"])


# Networks


def _image(w: Writer, x: str) -> str:
    """`x` if it has a batch, channels and room for a window, or else a new tensor that has."""
    if w[x].ndim in (3, 4) and min(w[x].shape[2:]) > 2 and w[x].shape[1] <= 64:
        return x
    batch, channels, rank = w.pick([1, 2, 3]), w.pick([1, 2, 3, 4, 8, 18]), w.pick([1, 2, 2])
    side = max(int((w.largest / batch / channels / 2) ** (1 / rank)), 4)
    return w.fresh([batch, channels, *[w.random.randint(3, side) for _ in range(rank)]])


@steps(3)
def _convolve(w: Writer, x: str) -> str:
    x = _image(w, x)
    _, channels, *extents = w[x].shape
    groups = w.pick([n for n in (1, 1, 1, 2, channels, channels) if n and channels % n == 0])
    outputs, taps = w.pick([1, 2, 3, 5, 8, 17]), [w.pick([1, 2, 3, 3]) for _ in extents]
    if groups == channels and w.chance(0.6):
        outputs = 1  # depthwise
    options = f"groups={groups}, stride={w.pick([1, 1, 2, 3])}, dilation={w.pick([1, 1, 2])}"
    options += f", padding={w.pick([0, 1, 1, 2])}"
    if w.chance(0.2):
        weight = w.fresh([channels, outputs, *taps], w[x].dtype.name)
        return f"{x}.conv_transpose2d({weight}, {options})"
    weight = w.fresh([outputs * groups, channels // groups, *taps], w[x].dtype.name)
    return f"{x}.conv2d({weight}, {options})"


@steps(2)
def _pool(w: Writer, x: str) -> str:
    x = _image(w, x)
    name = f"{w.word('max max avg')}_pool{w[x].ndim - 2}d"
    options = f"stride={w.pick([None, 1, 2, 3])}, padding={w.pick([0, 0, 1])}"
    return f"{x}.{name}({w.pick([2, 2, 3, 4])}, {options}, ceil_mode={w.chance(0.3)})"


@steps(2)
def _attend(w: Writer, x: str) -> str:
    # A masked position may be skipped, so a NaN there may or may not reach the result.
    dtype, batch = w.dtype if w.dtype in FLOATS else "float32", w.pick([[], [2], [1, 3], [2, 2]])
    side = max(round((10 * w.largest / math.prod(batch)) ** (1 / 3)), 3)
    queries, keys = (w.random.randint(1, 2 * side) for _ in range(2))
    width, depth = (w.extent(side) for _ in range(2))
    shapes = ((queries, width), (keys, width), (keys, w.pick([width, depth])))
    q, k, v = (w.fresh([*batch, *shape], dtype, "normal") for shape in shapes)
    if not batch and w.chance(0.6):
        q, k, v = (_factor(w, *shape, "normal") for shape in shapes)
    if w.chance(0.3):
        return _epilogue(w, w.let(f"({q} @ {k}.transpose(-1, -2) * 0.25).softmax(-1) @ {v}"))
    options = f", is_causal={w.chance(0.4)}"
    if w.chance(0.35):
        mask = w.fresh([w.pick([1, queries]), keys], w.pick(["bool", dtype]), "whole")
        options += f", attn_mask={mask}"
    return f"{q}.scaled_dot_product_attention({k}, {v}{options})"
