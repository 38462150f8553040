"""The transcendental functions are within 4 ULP, and have NumPy's special values.

`python test/lower/test_math.py` prints the table in docs/accuracy.md.
"""

import math
from functools import cache

import numpy as np
import pytest

from llgrad.ir.ops import TRANSCENDENTAL, Op
from support.loop_programs import mapper, target_or_skip

LIMIT = 4
CPUS = ("native", "x86-64")  # with and without FMA
FLOATS = (np.dtype(np.float32), np.dtype(np.float64))
WIDER = {4: np.float64, 8: np.longdouble}


def erf(x):
    """From the series exp(-x*x) * sum(2**k * x**(2k+1) / (2k+1)!!), which never cancels."""
    if x.dtype == np.float64:
        return np.frompyfunc(math.erf, 1, 1)(x).astype(x.dtype)
    x = np.clip(x, -7, 7)
    total = np.ones_like(x)
    for k in range(180, 0, -1):
        total = 1 + total * (2 * x * x / (2 * k + 1))
    return x * total * np.exp(-x * x) / np.sqrt(np.arctan(x.dtype.type(1)))


REFERENCES = {
    Op.EXP: np.exp, Op.EXP2: np.exp2, Op.EXPM1: np.expm1, Op.LOG: np.log, Op.LOG2: np.log2,
    Op.LOG10: np.log10, Op.LOG1P: np.log1p, Op.SIN: np.sin, Op.COS: np.cos, Op.TAN: np.tan,
    Op.ASIN: np.arcsin, Op.ACOS: np.arccos, Op.ATAN: np.arctan, Op.ATAN2: np.arctan2,
    Op.SINH: np.sinh, Op.COSH: np.cosh, Op.TANH: np.tanh, Op.ASINH: np.arcsinh,
    Op.ACOSH: np.arccosh, Op.ATANH: np.arctanh, Op.SIGMOID: lambda x: 1 / (1 + np.exp(-x)),
    Op.ERF: erf, Op.POW: np.power,
}  # fmt: skip
BINARY = (Op.ATAN2, Op.POW)
OPS = sorted(TRANSCENDENTAL)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
every_op = pytest.mark.parametrize("op", OPS, ids=str)
every_float = pytest.mark.parametrize("dtype", FLOATS, ids=str)
every_cpu = pytest.mark.parametrize("cpu", CPUS)


@cache
def function(op, dtype, cpu, lanes=8):
    dtypes = [dtype] * (2 if op in BINARY else 1)
    apply = mapper(lambda x, *rest: [x.apply(op, *rest)], dtypes, target_or_skip(cpu), lanes)
    return lambda *arrays: apply(*arrays)[0]


def exact(op, arrays):
    wider = WIDER[arrays[0].itemsize]
    if np.finfo(wider).nmant <= np.finfo(arrays[0].dtype).nmant:
        pytest.skip("long double is no wider than float64")
    return REFERENCES[op](*[x.astype(wider) for x in arrays])


def ulps(actual, expected):
    """The error, in units of the last place of the exact result. Infinity is the next float."""
    info = np.finfo(actual.dtype)
    top = expected.dtype.type(2) ** info.maxexp
    got, want = np.clip(actual.astype(expected.dtype), -top, top), np.clip(expected, -top, top)
    exponent = np.frexp(np.clip(np.abs(want), info.tiny, info.max))[1]
    error = np.ldexp(np.abs(got - want), info.nmant + 1 - exponent)
    return np.where(np.isnan(got) & np.isnan(want), 0, np.nan_to_num(error, nan=np.inf))


def worst(op, arrays, cpus):
    """For each processor, the greatest error and its arguments."""
    expected = exact(op, arrays)
    errors = [ulps(function(op, arrays[0].dtype, cpu)(*arrays), expected) for cpu in cpus]
    return [(float(e.max()), [float(x[e.argmax()]) for x in arrays]) for e in errors]


def samples(op, dtype, count, seed=0):
    """Random bits, even spreads at several scales, and the neighbourhoods of hard points."""
    random, info = np.random.default_rng(seed), np.finfo(dtype)
    spread = lambda scale: random.uniform(-scale, scale, count)
    small = spread(1) * 2 ** -random.uniform(0, info.nmant, count)
    reach = (info.maxexp + info.nmant) * 1.02
    quarters = np.rint(2 ** random.uniform(0, 24, count)) * (np.pi / 2)
    parts = [np.frombuffer(random.bytes(count * dtype.itemsize), dtype), small, 1 + small, quarters]
    parts += [1 + spread(0.5), *map(spread, (1, 2, 8, 40, reach))]
    x = np.concatenate([part.astype(dtype) for part in parts])
    if op is Op.POW:
        y = random.uniform(-reach, reach, len(x)) / np.log2(np.abs(x))
        return [x, np.where(x < 0, np.rint(y), y).astype(dtype)]
    return [x, random.permutation(x)] if op is Op.ATAN2 else [x]


def edges(op, dtype):
    info = np.finfo(dtype)
    x = [0, info.smallest_subnormal, info.tiny, 0.5, 1, 1.5, 2, 3, 2**24 - 1, 2**30, 2.0**100]
    x += [np.log(info.max), np.log(info.max) + 0.69, info.max, np.inf, np.nan]
    x += [16367173 * 2.0**72, 6381956970095103 * 2.0**797]  # the closest to multiples of pi/2
    x = np.array(x, dtype)
    x = np.concatenate([x, -x, np.full(dtype.itemsize, 255, np.uint8).view(dtype)])
    return [grid.ravel() for grid in np.meshgrid(x, x)] if op in BINARY else [x]


@every_cpu
@every_float
@every_op
def test_accuracy(op, dtype, cpu):
    ((error, where),) = worst(op, samples(op, dtype, 1000), [cpu])
    assert error <= LIMIT, where


@pytest.mark.parametrize(("cpu", "lanes"), [("native", 8), ("x86-64", 8), ("haswell", 1)])
@every_float
@every_op
def test_special_values(op, dtype, cpu, lanes):
    arrays = edges(op, dtype)
    actual, expected = function(op, dtype, cpu, lanes)(*arrays), exact(op, arrays)
    assert ulps(actual, expected).max() <= LIMIT
    extreme = ~np.isfinite(arrays[0]) | (arrays[0] == 0)
    special = np.isin(expected, [0, np.inf, -np.inf]) | (extreme & (np.abs(expected) == 1))
    assert actual[special].tobytes() == expected[special].astype(dtype).tobytes()


@every_cpu
@every_float
def test_exact_results(dtype, cpu):
    base, power = (grid.ravel() for grid in np.meshgrid(np.arange(-60, 61), np.arange(10)))
    fits = np.abs(base**power) < 2 ** np.finfo(dtype).nmant
    actual = function(Op.POW, dtype, cpu)(base.astype(dtype), power.astype(dtype))
    np.testing.assert_array_equal(actual[fits], (base**power)[fits])
    k = np.arange(-140, 128).astype(dtype)
    np.testing.assert_array_equal(function(Op.EXP2, dtype, cpu)(k), np.ldexp(1.0, k.astype(int)))
    np.testing.assert_array_equal(function(Op.LOG2, dtype, cpu)(np.exp2(k)), k)
    tens = (10 ** np.arange(11)).astype(dtype)
    np.testing.assert_array_equal(function(Op.LOG10, dtype, cpu)(tens), np.arange(11))
    assert function(Op.SIGMOID, dtype, cpu)(np.zeros(1, dtype))[0] == 0.5


@every_cpu
@every_float
@pytest.mark.parametrize("op", [Op.SIN, Op.COS, Op.TANH, Op.SIGMOID, Op.ERF], ids=str)
def test_bounded_functions_never_pass_one(op, dtype, cpu):
    (x,) = samples(op, dtype, 20_000)
    assert np.nanmax(np.abs(function(op, dtype, cpu)(x))) == 1


def test_halves_round_the_float32_result():
    x = np.linspace(-12, 12, 999).astype(np.float16)
    expected = function(Op.EXP, FLOATS[0], "native")(x.astype(np.float32)).astype(np.float16)
    np.testing.assert_array_equal(function(Op.EXP, x.dtype, "native")(x), expected)


def sweep(op, dtype):
    """The worst errors over 2 million samples, and for float32 every 251st value too."""
    batches = [samples(op, dtype, 20_000, seed) for seed in range(10)]
    if dtype.itemsize == 4 and op not in BINARY:
        words = np.arange(0, 2**32, 251, dtype=np.int64).astype(np.uint32)
        batches += [[part.view(dtype)] for part in np.array_split(words, 200)]
    return [max(errors) for errors in zip(*[worst(op, arrays, CPUS) for arrays in batches])]


@pytest.mark.stress
@every_float
@every_op
def test_dense_sweep(op, dtype):
    error, where = max(sweep(op, dtype))
    assert error <= LIMIT, where


if __name__ == "__main__":
    with np.errstate(all="ignore"):
        for op in OPS:
            cells = [f"{error:.2f}" for dtype in FLOATS for error, _ in sweep(op, dtype)]
            print(f"| `{op.name.lower()}` | {' | '.join(cells)} |", flush=True)
