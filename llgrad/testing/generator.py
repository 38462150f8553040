"""The operations that random programs are made of, and how often each is drawn.

A step takes the writer `w` and the name `x` of a tensor, whose value is `w[x]`. In the lines that
it writes, `n` is an int and `k` a float, and both change from one run of the program to the next.
"""

from dataclasses import replace
from random import Random

from llgrad.ir.dtype import is_float
from llgrad.testing import products
from llgrad.testing.differential import nothing_computed
from llgrad.testing.numpy_generator import generate_numpy
from llgrad.testing.programs import FuzzProgram
from llgrad.testing.samples import DTYPES
from llgrad.testing.writer import WORK, Steps, Unsuitable, Writer

SIZES = (60, 600, 600, 600, 5000, 5000, 5000, 40_000)  # elements of a program's largest tensor
NUMPY_SHARE = 0.12  # of programs
COMPLEX_SHARE = 0.12  # of NumPy programs, and of tensor programs
LONGEST_TRANSFORM = 4099  # the interpreter's time is quadratic in it
PLAIN_SHARE, JITTED_SHARE = 0.65, 0.2  # of the others; the rest run with changing extents

_step = Steps(products.steps)


def generate(random: Random, device: str | None = None) -> FuzzProgram:
    if (place := random.random()) < NUMPY_SHARE:
        is_complex = place < NUMPY_SHARE * COMPLEX_SHARE
        return generate_numpy(random, random.choice(SIZES), device, is_complex)
    is_complex = 1 - place < (1 - NUMPY_SHARE) * COMPLEX_SHARE
    style = random.random()
    varies, jitted = PLAIN_SHARE < style < 1 - JITTED_SHARE, style >= 1 - JITTED_SHARE
    with nothing_computed():
        w = Writer(random, random.choice(SIZES), varies, moves=varies or jitted)
        if is_complex:
            w.use_complex_numbers()
        w.write(_complex_step if is_complex else _step)
        _finish(w)
    plan = random.randrange(1, 1_000_000) if w.chance(0.8) else 0
    program = FuzzProgram(tuple(w.inputs), tuple(w.body), (w.n,), jitted, plan, device)
    others = [w.n + more for more in (1, 3, 6, 2, 9) if w.moves and _fits(program, w.n + more)]
    return replace(program, lengths=(w.n, *others))


def _fits(program: FuzzProgram, length: int) -> bool:
    """Whether the shapes still fit together when `n` has another value."""
    try:
        with nothing_computed():
            list(replace(program, jitted=False)._function()(length))
    except (IndexError, RuntimeError, ValueError):
        return False
    return True


def _finish(w: Writer) -> None:
    """End a program: yield the unused tensors and some others, and delete most after their last
    use."""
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
    """An operation with a constant that invites a rewrite, on values for which that could
    be wrong."""
    x = w.fresh([w.pick([37, 100])], w.pick([w[x].dtype.name, w.pick(DTYPES)]), "awkward")
    if is_float(w[x].dtype):
        return f"{x} {w.word('+ - + - * / // %')} {w.word('0.0 -0.0 0.0 -0.0 1 -1 4 3 -3 inf')}"
    return f"{x} {w.word('// % // % // % * << >> & |')} {w.word('0 1 -1 2 8 -4 3 -3 -7 31')}"


@_step(6)
def _diverge(w: Writer, x: str) -> str:
    """Two numbers that stay equal for long enough to be taken for one, and then differ."""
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
        return f"{x}.kthvalue({w.pick([1, 2, 5])}, {w.axis(x)})[0]"
    if w.chance(0.2):
        return f"{x}.topk({w.pick([1, 2, 5])}, {w.axis(x)})[{w.pick([0, 1])}]"
    return f"{x}.sort({w.axis(x)}, descending={w.chance(0.3)})[{w.pick([0, 1])}]"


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
    total = f"({x} * {weights}).sum(){'.imag' * w[x].is_complex()}"
    for leaf in targets:
        w.let(f"{total}.gradient({leaf}, create_graph={w.chance(0.15)})[0]")


# Those that make sense in a function that is transformed as a whole.
transformable_steps = Steps([x for x in _step if x not in (_identity, _diverge, _differentiate)])

# Complex numbers

_complex_step = Steps(_step)


@_complex_step(8)
def _take_apart(w: Writer, x: str) -> str:
    if not w[x].is_complex():
        return w.pick([f"Tensor.complex({x}, {w.partner(w[x].shape, x)})", f"{x} * (1 - 2j)"])
    swapped = "view_as_real().flip(-1).view_as_complex()"
    return f"{x}.{w.word(f'real imag conj() conj() abs() angle() view_as_real() {swapped}')}"


@_complex_step(4)
def _elementary(w: Writer, x: str) -> str:
    return f"{x}.{w.word('exp log sqrt sin cos tanh cosh asin acosh atanh reciprocal square')}()"


@_complex_step(8)
def _fourier(w: Writer, x: str) -> str:
    axis, kind = w.axis(x), w.word("fft fft ifft rfft irfft hfft ihfft")
    if not w[x].ndim or w[x].shape[axis] > LONGEST_TRANSFORM:
        raise Unsuitable
    room = WORK * w.largest * w[x].shape[axis] // max(w[x].numel(), 1)
    length = w.pick([None, None, w.extent(min(room, LONGEST_TRANSFORM))])
    operand = f"{x}.real" if kind in ("rfft", "ihfft") and w[x].is_complex() else x
    return f"{operand}.{kind}({length}, {axis}, {w.pick([None, 'ortho', 'forward'])!r})"
