"""Random NumPy programs, whose oracle is NumPy itself. Every step is exact in any order."""

import math
import warnings
from dataclasses import dataclass
from random import Random
from typing import Any

import numpy as np

from llgrad.testing.complexes import SMALL_WHOLE
from llgrad.testing.conditions import under_test
from llgrad.testing.differential import InvalidProgramError
from llgrad.testing.programs import FuzzProgram, indent
from llgrad.testing.samples import DTYPES
from llgrad.testing.writer import WORK, Steps, Unsuitable, Writer

_SCRIPT = """\
from math import inf, nan

import numpy as np

import llgrad.numpy as xp
from llgrad import jit
from llgrad.testing import sample_array


def inputs():
{inputs}


def program({names}):
{body}


@np.errstate(all="ignore")
def outcome(function, convert=np.asarray):
    arrays = [convert(array) for array in inputs()]
    return [*function(*arrays), *arrays]

"""
_COMPARISON = """
for actual, expected in zip(outcome({subject}), outcome(program), strict=True):
    np.testing.assert_array_equal(np.asarray(actual), expected, strict=True)
"""

_step = Steps()


@dataclass(frozen=True, repr=False)
class NumpyProgram(FuzzProgram):
    """A NumPy program, which runs on llgrad's Arrays, or under `jit` on ndarrays.

    It has no `n` and no plan.
    """

    def __repr__(self) -> str:
        subject = "jit(program)" if self.jitted else "program, xp.array"
        where = f"# Run with LLGRAD_DEVICE={self.device}\n" * (self.device not in (None, "CPU"))
        return where + self._definition() + _COMPARISON.format(subject=subject)

    def _run(self) -> None:
        scope: dict[str, Any] = {}
        try:
            exec(self._definition() + "outcome(program)", scope)
        except Exception as error:
            raise InvalidProgramError(f"NumPy refuses the program: {error!r}") from error
        with under_test(self.device, 0):
            super()._run()

    def _definition(self) -> str:
        names = ", ".join([line.partition(" ")[0] for line in self.inputs])
        steps = [line for line in self.body if not line.startswith("yield ")]
        results = ", ".join([line[6:] for line in self.body if line.startswith("yield ")])
        inputs, body = [*self.inputs, f"return [{names}]"], [*steps, f"return [{results}]"]
        return _SCRIPT.format(names=names, inputs=indent(inputs), body=indent(body))


class _NumpyWriter(Writer):
    turn = ".swapaxes(-1, -2)"
    dtypes = tuple([name for name in DTYPES if name != "bfloat16"])

    def wrap(self, arguments: str) -> str:
        return arguments

    def scalar(self, x: str) -> str:
        if self[x].dtype.kind == "c" and self.chance(0.5):
            return self.word("1j (-1j) (2-3j) np.complex64(1+2j) np.complex128(-2j)")
        return self.word("0 1 2 3 7 (-1) (-3) 0.5 2.0 True np.float32(3) np.int8(2) np.int64(5)")

    def is_telling(self, array: Any) -> bool:
        if array.dtype.kind == "c" and not _is_small_and_whole(array):
            return False
        return bool(array.size <= 2 * self.largest and array.dtype.name in self.dtypes)


def generate_numpy(
    random: Random, largest: int, device: str | None, is_complex: bool = False
) -> FuzzProgram:
    w = _NumpyWriter(random, largest, varies=False, moves=False)
    if is_complex:
        w.use_complex_numbers()
        w.kind = "whole"
    w.differentiates = False
    discarding = warnings.catch_warnings(action="error", category=np.exceptions.ComplexWarning)
    with np.errstate(all="ignore"), discarding:
        w.write(_complex_step if is_complex else _step)
    made = [line.partition(" ")[0] for line in w.body if line.partition(" ")[0] in w.names]
    results = [f"yield {x}" for x in made if len(w.mentions(x)) == 1 or w.chance(0.3)]
    return NumpyProgram(tuple(w.inputs), (*w.body, *results), (0,), w.chance(0.6), 0, device)


def _is_small_and_whole(z: np.ndarray[Any, Any]) -> bool:
    """Whether complex numbers are small and whole, so that their products are exact with or without
    FMA."""
    return bool(((np.rint(z) == z) & (abs(z) <= SMALL_WHOLE)).all())


def _require_exact_sums(x: np.ndarray[Any, Any], scale: float = 1) -> None:
    """Skip floats unless they are whole numbers that can't add up to an inexact one."""
    if x.dtype.kind == "c":
        _require_exact_sums(abs(x.real) + abs(x.imag), scale)
    elif x.dtype.kind == "f":
        finite = abs(x[np.isfinite(x)].astype(np.float64))
        if (finite % 1).any() or finite.sum() * scale * np.finfo(x.dtype).eps > 1:
            raise Unsuitable


@_step(6)
def _arithmetic(w: Writer, x: str) -> str:
    y = w.scalar(x) if w.chance(0.35) else w.partner(w[x].shape, x)
    first, second = (y, x) if w.chance(0.3) else (x, y)
    return f"{first} {w.word('+ + - - * * % & | ^ << >> < <= == !=')} {second}"


@_step(3)
def _function(w: Writer, x: str) -> str:
    y = w.partner(w[x].shape, x)
    unary = "abs negative sign square floor ceil rint isnan isfinite logical_not invert"
    if w[x].dtype.kind == "c":
        unary = "negative square rint isnan isinf isfinite logical_not"
    options = [
        f"np.{w.word(unary)}({x})",
        f"np.{w.word('maximum minimum fmax fmod logical_and')}({x}, {y})",
        f"np.where({x} > {w.scalar(x)}, {y}, {w.pick([x, w.scalar(x)])})",
        f"np.clip({x}, 0, 2)",
        f"{x} {w.word('/ //')} {w.scalar(x)}",
        f"np.sqrt({x})",
    ]
    return w.pick(options)


@_step(2)
def _cast(w: Writer, x: str) -> str:
    dtype = w.pick(w.dtypes)
    if w[x].dtype.kind == "f" and dtype == "uint32" and not (abs(w[x]) < np.float64(2**31)).all():
        raise Unsuitable  # NumPy's result depends on the element's position
    return f'{x}.astype("{dtype}")'


@_step(7)
def _view(w: Writer, x: str) -> str:
    axis, order = w.axis(x), w.random.sample(range(w[x].ndim), w[x].ndim)
    factor = w.pick([n for n in range(1, 20) if w[x].size % n == 0])
    options = [
        *[f"{x}[{w.slices(x)}]"] * 4,
        f"{x}.T",
        f"{x}.transpose({order})",
        f"{x}.reshape({factor}, -1)",
        f"{x}.{w.word('ravel flatten copy squeeze diagonal')}()",
        f"np.{w.word('flip expand_dims')}({x}, {axis})",
        f"np.moveaxis({x}, {axis}, -1)",
        f"np.broadcast_to({x}, {(2, *w[x].shape)})",
    ]
    return w.pick(options)


@_step(3)
def _rearrange(w: Writer, x: str) -> str:
    axis, count = w.axis(x), w.pick([1, 2, 3])
    options = [
        f"np.{w.word('roll repeat diff')}({x}, {count}, {axis})",
        f"np.{w.word('concatenate stack')}([{x}, {x} * 2, {w.pick(w.names)}], {axis})",
        f"np.tile({x}, {count})",
        f'np.pad({x}, ({count}, 1), "{w.word("constant edge reflect wrap")}")',
        f"np.{w.word('tril triu')}({x}, {count - 2})",
        f'np.{w.word("sort argsort")}({x}, {axis}, kind="stable")',
    ]
    return w.pick(options)


@_step(3)
def _select(w: Writer, x: str) -> str:
    """A step that sorts or selects.

    It adds 0 to the result, since 0.0 and -0.0 may come in any order.
    """
    axis, rank = w.axis(x), w.pick([0, 1, 2, -1])
    shares, method = w.pick([0.25, [0, 0.5]]), w.word("lower higher nearest inverted_cdf")
    options = [
        f"np.sort({x}, {axis}) + 0",
        f"np.take(np.partition({x}, {rank}, {axis}), [{rank}], {axis}) + 0",
        f"np.{w.word('median nanmedian')}({x}, {w.pick([axis, w.axes(x), None])}) + 0",
        f"np.{w.word('quantile nanquantile')}({x}, {shares}, {axis}, method={method!r}) + 0",
        f"np.{w.word('flatnonzero argwhere unique')}({x}) + 0",
        f"np.unique({x}, True, True, True)[{w.pick([1, 2, 3])}]",
        f"np.searchsorted(np.sort({x}, None), {w.pick(w.names)})",
    ]
    return w.pick(options)


@_step(5)
def _reduce(w: Writer, x: str) -> str:
    name = w.word("sum sum sum cumsum max min argmax argmin any all count_nonzero")
    if "sum" in name:
        _require_exact_sums(w[x])
    axes = w.pick([w.axis(x), None] if name[:3] in ("arg", "cum") else [w.axes(x), w.axis(x), None])
    return f"np.{name}({x}, {axes}{', keepdims=True' * (name != 'cumsum' and w.chance(0.4))})"


@_step(3)
def _multiply(w: Writer, x: str) -> str:
    extent = w.extent(WORK * w.largest // max(w[x].size, 1))
    y = w.fresh([*w[x].shape[-1:], *[extent] * w.chance(0.8)], w[x].dtype.name, "whole")
    _require_exact_sums(w[x], scale=6)
    if 1 in (w[x].size, w[y].size):  # BLAS would scale by it, and take 0 times NaN for 0
        return f"{x} @ {y}"
    return w.pick([f"{x} @ {y}", f"np.dot({x}, {y})", f"np.tensordot({x}, {y}, 1)"])


def _subscript(w: Writer, x: str) -> str:
    if w.chance(0.6):
        return w.slices(x)
    axis = w.axis(x)
    return ":, " * axis + w.indices([w.extent(40)], w[x].shape[axis])


@_step(2)
def _gather(w: Writer, x: str) -> str:
    return f"{x}[{_subscript(w, x)}]"


@_step(7)
def _write(w: Writer, x: str) -> None:
    if not isinstance(w[x], np.ndarray) or not math.prod(w[x].shape):
        raise Unsuitable
    subscript, before = _subscript(w, x), ":, " * w.axis(x)
    y = w.partner(w[w.let(f"{x}[{subscript}]")].shape, x)
    if w[y].dtype.kind == "f" and w[x].dtype.kind in "iu":
        raise Unsuitable
    if "v" in subscript and np.may_share_memory(w[x], w[y]):
        raise Unsuitable  # NumPy's result then depends on its version
    options = [
        *[f"{x}[{subscript}] {w.word('= = += -= *=')} {w.pick([y, y, '2'])}"] * 4,
        f"{x}[{before}1:] -= {x}[{before}:-1]",
        f"{x}[{x} > 1] = 0",
        f"{x} += {x}[::-1]",
        f"np.multiply({x}, 2, out={x})",
    ]
    w.do(w.pick(options))


_complex_step = Steps(_step)


@_complex_step(10)
def _take_apart(w: Writer, x: str) -> str:
    if w[x].dtype.kind != "c":
        return f"{x} * {w.word('1j (1-2j) np.complex64(1j)')}"
    pairs = f'copy().view("{w[x].real.dtype}")'
    return f"{x}.{w.pick(['real', 'imag', 'conj()', 'conj()', pairs])}"


@_complex_step(4)
def _write_part(w: Writer, x: str) -> None:
    if not isinstance(w[x], np.ndarray) or w[x].dtype.kind != "c":
        raise Unsuitable
    value = w.pick(["2", f"{w.partner(w[x].shape, x)}.{w.word('real imag')}"])
    w.do(f"{x}.{w.word('real imag')}{w.pick(['', '[...]'])} {w.word('= += -=')} {value}")


@_complex_step(4)
def _convolve(w: Writer, x: str) -> str:
    """A convolution with a shifted impulse, so that the result rounds to whole numbers."""
    axis, kind = w.axis(x), "fft" if w[x].dtype.kind == "c" else w.word("fft rfft")
    if not (w[x].ndim and w[x].size and _is_small_and_whole(w[x])) or w[x].dtype == np.float16:
        raise Unsuitable
    n, before = (
        w[x].shape[axis] + w.pick([0, 0, 1, 5]),
        ", None" * (w[x].ndim - 1 - axis % w[x].ndim),
    )
    impulse = f'np.fft.{kind}(np.array([0, 1], "float32"), {n})[:{before}]'
    back = f"np.fft.i{kind}(np.fft.{kind}({x}, {n}, {axis}) * {impulse}, {n}, {axis})"
    return f"np.rint({back}.real) + 0"  # which has no negative zero
