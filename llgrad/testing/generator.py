"""The operations that random programs are made of, and how often each is drawn.

A step takes the writer `w` and the name `x` of a tensor, whose value is `w[x]`. In the lines that
it writes, `n` is an int and `k` a float, and both change from one run of the program to the next.
"""

import math
from dataclasses import replace
from random import Random

from llgrad.ir.dtype import is_float
from llgrad.testing.differential import nothing_computed
from llgrad.testing.numpy_generator import generate_numpy
from llgrad.testing.programs import Program
from llgrad.testing.samples import DTYPES, FLOATS
from llgrad.testing.writer import Steps, Unsuitable, Writer

SIZES = (60, 600, 600, 600, 5000, 5000, 5000, 40_000)  # elements of a program's largest tensor
NUMPY_SHARE = 0.12  # of programs
PLAIN_SHARE, JITTED_SHARE = 0.65, 0.2  # of the others; the rest run with changing extents

_step = Steps()


def generate(random: Random, device: str | None = None) -> Program:
    if random.random() < NUMPY_SHARE:
        return generate_numpy(random, random.choice(SIZES), device)
    style = random.random()
    varies, jitted = PLAIN_SHARE < style < 1 - JITTED_SHARE, style >= 1 - JITTED_SHARE
    with nothing_computed():
        w = Writer(random, random.choice(SIZES), varies, moves=varies or jitted)
        w.write(_step)
        _finish(w)
    plan = random.randrange(1, 1_000_000) if w.chance(0.8) else 0
    program = Program(tuple(w.inputs), tuple(w.body), (w.n,), jitted, plan, device)
    others = [w.n + more for more in (1, 3, 6, 2, 9) if w.moves and _fits(program, w.n + more)]
    return replace(program, lengths=(w.n, *others))


def _fits(program: Program, length: int) -> bool:
    """Whether the shapes still fit together when `n` has another value."""
    try:
        with nothing_computed():
            list(replace(program, jitted=False)._function()(length))
    except (IndexError, RuntimeError, ValueError):
        return False
    return True


def _finish(w: Writer) -> None:
    """Yield what no line has used and some of the rest, and let go of most after their last use."""
    made = {line.partition(" ")[0] for line in w.body}
    unused = [name for name in w.names if name in made and len(w.mentions(name)) == 1]
    together = dict.fromkeys([*unused, w.names[-1], *[x for x in w.names if w.chance(0.1)]])
    if w.chance(0.6):
        w.body.append(f"yield {', '.join(together)}")
    else:
        w.body += [f"yield {name}" for name in together]
    written = [name for name in w.names if any(x.startswith(name + "[") for x in w.body)]
    w.body += [f"yield {name}" for name in w.names if name in written or w.chance(0.15)]
    for name in w.names:
        if (lines := w.mentions(name)) and lines[-1] < len(w.body) - 1 and w.chance(0.8):
            w.body.insert(lines[-1] + 1, f"del {name}")


def _floats(w: Writer, x: str) -> str:
    return x if is_float(w[x].dtype) else w.let(f"{x}.float()")


# Elementwise


@_step(6)
def _arithmetic(w: Writer, x: str) -> str:
    y = w.scalar(x) if w.chance(0.3) else w.partner(w[x].shape, x)
    first, second = (y, x) if w.chance(0.3) else (x, y)
    return f"{first} {w.word('+ + + - - * * * /')} {second}"


@_step(2)
def _identity(w: Writer, x: str) -> str:
    """A constant that invites a rewrite, on the values for which that could be wrong."""
    x = w.fresh([w.pick([37, 100])], w.pick([w[x].dtype.name, w.pick(DTYPES)]), "awkward")
    if is_float(w[x].dtype):
        return f"{x} {w.word('+ - + - * / // %')} {w.word('0.0 -0.0 0.0 -0.0 1 -1 4 3 -3 inf')}"
    return f"{x} {w.word('// % // % // % * << >> & |')} {w.word('0 1 -1 2 8 -4 3 -3 -7 31')}"


@_step(6)
def _diverge(w: Writer, x: str) -> str:
    """Two numbers that change together for long enough to be taken for one, and then part."""
    if not w.moves:
        raise Unsuitable
    first, second = "(n % 7)", f"(n % 7 + (n > {w.n + 5}))"
    widths = ", ".join(["(0, 0)"] * (w[x].ndim - 1) + [f"({first}, 9 - {first})"])
    padded = f"{x}.pad([{widths}])[..., {second} :][..., :{sum(w[x].shape[-1:])}]"
    return w.pick([f"{x} * {first} + {second}", padded])


@_step(3)
def _rarer_arithmetic(w: Writer, x: str) -> str:
    y = w.scalar(x) if w.chance(0.5) else w.partner(w[x].shape, x)
    if w.chance(0.35):
        return f"{x}.{w.word('maximum minimum maximum minimum fmod')}({y})"
    return f"{x} {w.word('// % // % ** & | ^ << >> < <= == != >')} {y}"


@_step(3)
def _unary(w: Writer, x: str) -> str:
    exact = "neg abs relu relu sign square floor ceil trunc round sqrt reciprocal isnan bitwise_not"
    inexact = "exp exp2 expm1 log log2 log1p sin cos tan tanh sigmoid erf atan asinh gelu silu"
    return f"{x}.{w.word(inexact if w.chance(0.35) else exact)}()"


@_step(2)
def _select(w: Writer, x: str) -> str:
    y, z = w.partner(w[x].shape, x), w.pick([w.scalar(x), f"-{x}", f"{x} + 1"])
    return f"({x} {w.word('< <= == >')} {w.pick([y, w.scalar(x)])}).where({y}, {z})"


@_step(2)
def _cast(w: Writer, x: str) -> str:
    return f'{x}.{w.word("cast cast cast bitcast")}("{w.pick([*DTYPES, *[w.dtype] * 4])}")'


@_step(1)
def _generated(w: Writer, x: str) -> str:
    extent = w.spell(w[x].shape[-1:] or [1])[1:-1]
    ramp = f'Tensor.arange({extent}).cast("{w.pick([w[x].dtype.name, "int8", "int64"])}")'
    return w.pick([f"{x} + {ramp}", f"{x} * ({ramp} % 3)", f"({ramp} * 3 < 100).where({x}, 0)"])


# Movement


@_step(3)
def _permute(w: Writer, x: str) -> str:
    return f"{x}.permute({w.random.sample(range(w[x].ndim), w[x].ndim)})"


@_step(2)
def _reshape(w: Writer, x: str) -> str:
    if w.chance(0.4):
        return f"{x}.flatten({w.axis(x)})"
    left, extents = w[x].numel(), []
    for _ in range(w.pick([1, 1, 2, 3])):
        extents.append(w.pick([n for n in range(1, 70) if left % n == 0]))
        left //= extents[-1]
    extents.insert(w.pick(range(len(extents) + 1)), -1)
    return f"{x}.reshape({w.spell(extents)})"


@_step(3)
def _slice(w: Writer, x: str) -> str:
    return f"{x}[{w.slices(x)}]"


@_step(2)
def _rearrange(w: Writer, x: str) -> str:
    axis, count = w.axis(x), w.pick([1, 2, 3, 5])
    grown = [-1] * axis + [w.pick([2, 3, 8, 17])] + [-1] * (w[x].ndim - axis)
    options = [
        f"flip({w.axes(x)})",
        f"roll({w.pick([count, -count, 'n % 5'])}, {axis})",
        f"unsqueeze({axis}).expand({grown})",
        f"repeat_interleave({count}, {axis})",
        f"repeat({[count if a == axis else 1 for a in range(w[x].ndim)]})",
        f"unfold({axis}, {w.pick([2, 3, 4, 9])}, {count})",
        f"{w.word('tril triu')}({w.pick([0, 0, 1, -2])})",
    ]
    return f"{x}.{w.pick(options)}"


@_step(2)
def _pad(w: Writer, x: str) -> str:
    widths = [(w.pick([0, 0, 1, 2, 9]), w.pick([0, 0, 1, 3])) for _ in w[x].shape]
    if w.chance(0.2):
        return f'{x}.pad({widths}, mode="{w.word("reflect replicate circular")}")'
    return f"{x}.pad({widths}, value={w.pick([0, 0, 3, 'n % 5'])})"


@_step(2)
def _concatenate(w: Writer, x: str) -> str:
    axis, shape = w.axis(x), list(w[x].shape)
    pieces = [f"{x} * {number}" for number in range(w.pick([0, 1, 2, 5]))]
    if not pieces or w.chance(0.4):
        shape[axis] = w.extent(20)
        pieces.append(w.fresh(shape, w[x].dtype.name))
    return f"{x}.{w.word('cat cat stack')}({', '.join(pieces)}, dim={axis})"


# Reductions


@_step(6)
def _reduce(w: Writer, x: str) -> str:
    name = w.word("sum sum sum sum sum max max min prod mean var any all argmax argmin")
    axes = w.axis(x) if name.startswith("arg") else w.axes(x)
    if w.chance(0.35):
        return f"{x} {w.word('- * +')} {x}.{name}({axes}, keepdim=True)"
    return f"{x}.{name}({'' if w.chance(0.15) else axes})"


@_step(2)
def _normalize(w: Writer, x: str) -> str:
    name = w.word("softmax softmax log_softmax layernorm logsumexp")
    return f"{_floats(w, x)}.{name}({w.pick([-1, w.axes(x)])})"


@_step(2)
def _scan(w: Writer, x: str) -> str:
    return f"{x}.{w.word('cumsum cumsum cumsum cumprod')}({w.axis(x)})"


@_step(2)
def _sort(w: Writer, x: str) -> str:
    if w.chance(0.4):  # the width of the keys decides how they are held
        x = w.let(f'{x}.cast("{w.word("float64 int64 int8")}")')
    if w.chance(0.2):
        return f"{x}.topk({w.pick([1, 2, 5])}, {w.axis(x)})[{w.pick([0, 1])}]"
    return f"{x}.sort({w.axis(x)}, descending={w.chance(0.3)})[{w.pick([0, 1])}]"


@_step(5)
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


@_step(2)
def _multiply_matrices(w: Writer, x: str) -> str:
    """Factors with no short side, which is where packing pays."""
    side = round((10 * w.largest) ** (1 / 3))
    m, n, k = (w.random.randint(side // 3 + 1, side * 3 // 2) for _ in range(3))
    return f"{w.fresh([m, k])} @ {w.fresh([k, n])}"


@_step(1)
def _einsum(w: Writer, x: str) -> str:
    letters = "abcdefgh"[: w[x].ndim]
    sizes = {**dict(zip(letters, w[x].shape)), "y": w.extent(17), "z": w.extent(5)}
    second = [letter for letter in sizes if w.chance(0.55)]
    result = [letter for letter in dict.fromkeys([*letters, *second]) if w.chance(0.6)]
    w.random.shuffle(second)
    w.random.shuffle(result)
    y = w.fresh([sizes[letter] for letter in second], w[x].dtype.name)
    return f'Tensor.einsum("{letters},{"".join(second)}->{"".join(result)}", {x}, {y})'


# Networks


def _image(w: Writer, x: str) -> str:
    """`x` if it has a batch, channels and room for a window, or else a new tensor that has."""
    if w[x].ndim in (3, 4) and min(w[x].shape[2:]) > 2 and w[x].shape[1] <= 64:
        return x
    batch, channels, rank = w.pick([1, 2, 3]), w.pick([1, 2, 3, 4, 8, 18]), w.pick([1, 2, 2])
    side = max(int((w.largest / batch / channels / 2) ** (1 / rank)), 4)
    return w.fresh([batch, channels, *[w.random.randint(3, side) for _ in range(rank)]])


@_step(3)
def _convolve(w: Writer, x: str) -> str:
    x = _image(w, x)
    _, channels, *extents = w[x].shape
    groups = w.pick([n for n in (1, 1, 1, 2, channels) if n and channels % n == 0])
    outputs, taps = w.pick([1, 2, 3, 5, 8, 17]), [w.pick([1, 2, 3, 3]) for _ in extents]
    options = f"groups={groups}, stride={w.pick([1, 1, 2, 3])}, dilation={w.pick([1, 1, 2])}"
    options += f", padding={w.pick([0, 1, 1, 2])}"
    if w.chance(0.2):
        weight = w.fresh([channels, outputs, *taps], w[x].dtype.name)
        return f"{x}.conv_transpose2d({weight}, {options})"
    weight = w.fresh([outputs * groups, channels // groups, *taps], w[x].dtype.name)
    return f"{x}.conv2d({weight}, {options})"


@_step(2)
def _pool(w: Writer, x: str) -> str:
    x = _image(w, x)
    name = f"{w.word('max max avg')}_pool{w[x].ndim - 2}d"
    options = f"stride={w.pick([None, 1, 2, 3])}, padding={w.pick([0, 0, 1])}"
    return f"{x}.{name}({w.pick([2, 2, 3, 4])}, {options}, ceil_mode={w.chance(0.3)})"


@_step(2)
def _attend(w: Writer, x: str) -> str:
    # A masked position may be skipped, so a NaN there may or may not reach the result.
    dtype, batch = w.dtype if w.dtype in FLOATS else "float32", w.pick([[], [2], [1, 3], [2, 2]])
    side = max(round((10 * w.largest / math.prod(batch)) ** (1 / 3)), 3)
    queries, keys = (w.random.randint(1, 2 * side) for _ in range(2))
    width, depth = (w.extent(side) for _ in range(2))
    shapes = ([queries, width], [keys, width], [keys, w.pick([width, depth])])
    q, k, v = (w.fresh([*batch, *shape], dtype, "normal") for shape in shapes)
    if w.chance(0.2):
        return f"({q} @ {k}.transpose(-1, -2) * 0.25).softmax(-1) @ {v}"
    options = f", is_causal={w.chance(0.4)}"
    if w.chance(0.35):
        mask = w.fresh([w.pick([1, queries]), keys], w.pick(["bool", dtype]), "whole")
        options += f", attn_mask={mask}"
    return f"{q}.scaled_dot_product_attention({k}, {v}{options})"


# Gathers and writes


def _indexed(w: Writer, x: str) -> tuple[str, list[int]]:
    """A subscript with a tensor in it, and the shape that it selects."""
    axis, shape = w.axis(x), list(w[x].shape)
    counts = [w.extent(2 * w.largest * shape[axis] // max(w[x].numel(), 1))]
    counts += [w.pick([2, 3])] * w.chance(0.2)
    index = w.indices(counts, shape[axis])
    return ":, " * axis + index, [*shape[:axis], *counts, *shape[axis + 1 :]]


@_step(3)
def _gather(w: Writer, x: str) -> str:
    if w.chance(0.6):
        return f"{x}[{_indexed(w, x)[0]}]"
    axis, shape = w.axis(x), list(w[x].shape)
    extent, shape[axis] = shape[axis], w.extent(40)
    return f"{x}.gather({axis}, {w.indices(shape, extent)})"


@_step(2)
def _scatter(w: Writer, x: str) -> str:
    axis, shape = w.axis(x), list(w[x].shape)
    extent, shape[axis] = shape[axis], w.extent(300)
    operands = f"{axis}, {w.indices(shape, extent)}, {w.fresh(shape, w[x].dtype.name)}"
    if w.chance(0.3):
        return f"{x}.scatter({operands})"
    return f'{x}.scatter_reduce({operands}, "{w.word("sum sum sum prod amax amin")}")'


@_step(4)
def _write(w: Writer, x: str) -> None:
    if w.chance(0.3):
        subscript, shape = _indexed(w, x)
    else:
        subscript = w.slices(x)
        shape = list(w[w.let(f"{x}[{subscript}]")].shape)
    value = w.scalar(x) if w.chance(0.2) else w.partner(shape, x)
    w.do(f"{x}[{subscript}] {w.word('= = += -= *=')} {value}")


@_step(3)
def _overwrite(w: Writer, x: str) -> None:
    """A write whose value reads the same tensor somewhere else."""
    axis, by = w.axis(x), w.pick([1, 1, 2, 9])
    before = ":, " * axis
    options = [
        f"[{before}{by}:] = {x}[{before}:-{by}] + 1",
        f"[{before}:-{by}] -= {x}[{before}{by}:]",
        f"[{before}0] = {x}[{before}-1] * 2",
        f"[{before}::2] += {x}[{before}:1]",
        f"[...] = {x}.flip({axis}) - 1",
        f"[...] -= {x}.transpose(-1, -2)",
        f"[...] = {x}.roll({by}, {axis}) + {x}",
        f"[...] -= {x}.{w.word('max sum')}({axis}, keepdim=True)",
        f"[...] = {x}.cumsum({axis})",
        f"[...] += {w.partner(w[x].shape, x)}",
    ]
    w.do(x + w.pick(options))


@_step(2)
def _compute(w: Writer, x: str) -> str | None:
    if w.chance(0.3):
        return f"{x}.{w.word('contiguous clone detach')}()"
    w.body.append(w.pick([f"{x}.realize()", f"yield {x}"]))
    return None


@_step(8)
def _differentiate(w: Writer, x: str) -> None:
    if not w[x].requires_grad:
        raise Unsuitable
    leaves = [line.partition(" ")[0] for line in w.inputs if "requires_grad" in line]
    leaves = [leaf for leaf in leaves if w.mentions(leaf)]
    weights = w.input(f"Tensor({w.sample(w[x].shape, w[x].dtype.name, 'whole')})")
    targets = dict.fromkeys([w.pick(leaves), w.pick(leaves)])
    for leaf in targets:
        w.let(f"({x} * {weights}).sum().gradient({leaf}, create_graph={w.chance(0.15)})[0]")
