"""Every elementwise operation on every dtype gives NumPy's bits, on each target."""

import math

import numpy as np
import pytest

from llgrad.ir import dtype as dt
from llgrad.ir.ops import Op
from llgrad.ir.uop import const
from llgrad.llvm import loader
from llgrad.llvm.target import CPUTarget, describe_target
from support.loop_programs import CPUS, map_program, mapper, source, target_or_skip

FLOATS = [dt.FLOAT16, dt.bfloat16(), dt.FLOAT32, dt.FLOAT64]
DTYPES = [dt.BOOL, *dt.SIGNED.values(), *dt.UNSIGNED.values(), *FLOATS]

COMMON = {
    Op.ADD: np.add, Op.MUL: np.multiply, Op.MAX: np.maximum, Op.MIN: np.minimum,
    Op.LT: np.less, Op.LE: np.less_equal, Op.EQ: np.equal, Op.NE: np.not_equal, Op.ABS: np.abs,
}  # fmt: skip
NUMERIC = {
    Op.NEG: np.negative, Op.SUB: np.subtract, Op.FLOORDIV: np.floor_divide, Op.MOD: np.mod,
    Op.FMOD: np.fmod,
}  # fmt: skip
BITWISE = {Op.NOT: np.invert, Op.AND: np.bitwise_and, Op.OR: np.bitwise_or, Op.XOR: np.bitwise_xor}
SHIFTS = {Op.SHL: np.left_shift, Op.SHR: np.right_shift}
REAL = {
    Op.DIV: np.divide, Op.SQRT: np.sqrt, Op.FLOOR: np.floor, Op.CEIL: np.ceil,
    Op.TRUNC: np.trunc, Op.ROUND: np.rint,
}  # fmt: skip

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: dtype.name)
# Scalars take other paths through LLVM than vectors do.
every_target = pytest.mark.parametrize(
    ("cpu", "lanes"), [("native", 16), ("haswell", 1), ("x86-64", 4)]
)


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


def operations(dtype):
    if dt.is_float(dtype):
        return COMMON | NUMERIC | REAL
    return COMMON | BITWISE | ({} if dtype == dt.BOOL else NUMERIC | SHIFTS)


def samples(dtype, count=40):
    if dtype == dt.BOOL:
        return np.array([False, True])
    noise = np.frombuffer(np.random.default_rng(0).bytes(count * dtype.itemsize), dtype)
    if dt.is_float(dtype):
        edges = [0.0, 0.3, 0.5, 1, 1.5, 2.5, 3, 11, 127.5, 255.5, 2049, 65519, 65520, 2**23 - 0.5]
        edges += [2.0**k for k in (-1074, -149, -133, -25, -24, -14, 15, 31, 32, 52, 63, 64)]
        edges += [1 + 2**-11 + 2**-40, 1 + 2**-8 + 2**-40, math.inf, math.nan]
    else:
        low, high = dt.limits(dtype)
        edges = [0, 1, 2, 3, 7, 8, 11, 31, 32, 63, 64, low, high, 2**30 + 2**22 + 1]
        edges += [2**60 + 2**52 + 1, 2**60 + 2**36 + 1]
    edges = [dt.convert(sign * edge, dtype) for edge in edges for sign in (1, -1)]
    return np.concatenate([np.array(edges, dtype), noise])


def assert_same(actual, expected, label, zeros_differ=True):
    assert actual.dtype == expected.dtype, label
    if dt.is_float(actual.dtype):
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        if zeros_differ:
            signs = [np.signbit(x[expected == 0]) for x in (actual, expected)]
            np.testing.assert_array_equal(*signs, str(label))
    np.testing.assert_array_equal(actual, expected, str(label))


def reference(function, *arrays):
    dtype = arrays[0].dtype
    if not dt.is_half(dtype):
        return function(*arrays[: function.nin])
    wide = function(*[x.astype(np.float32) for x in arrays[: function.nin]])
    return wide if wide.dtype == dt.BOOL else wide.astype(dtype)


def all_operations(dtype):
    table = operations(dtype)
    return lambda a, b: [a.apply(op, *[b][: f.nin - 1]) for op, f in table.items()]


@every_target
@every_dtype
def test_operations(dtype, cpu, lanes):
    a, b = (grid.ravel() for grid in np.meshgrid(samples(dtype), samples(dtype)))
    results = mapper(all_operations(dtype), [dtype, dtype], target_or_skip(cpu), lanes)(a, b)
    for (op, function), actual in zip(operations(dtype).items(), results):
        assert_same(actual, reference(function, a, b), op, op not in (Op.MAX, Op.MIN))


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint32", "int64", "float16", "float32"])
def test_operations_with_a_constant(dtype):
    dtype = np.dtype(dtype)
    values = [0, 1, -1, 3, -3, 8, 64]
    values += [-0.0, 2.0**-149, 2.0**-15, math.nan] if dt.is_float(dtype) else []
    a = samples(dtype)
    for op, function in operations(dtype).items():
        if function.nin == 1:
            continue
        pairs = [(const(value, dtype), order) for value in values for order in (1, -1)]
        build = lambda x: [x.apply(op, c) if k == 1 else c.apply(op, x) for c, k in pairs]
        results = mapper(build, [dtype], describe_target(), 2)(a)
        for (c, order), actual in zip(pairs, results):
            expected = reference(function, *[a, np.full_like(a, c.arg)][::order])
            assert_same(actual, expected, (op, c, order), op not in (Op.MAX, Op.MIN))


def exact_cast(value, dtype):
    """Rounds once, which ml_dtypes doesn't, and saturates, which NumPy doesn't."""
    if isinstance(value, int) and dt.is_float(dtype) and dtype.itemsize < 8 and abs(value) > 2**53:
        value = (value >> 12 << 12) + (2**11 if value % 2**12 else 0)
    return dt.convert(value, dtype)


@every_target
@every_dtype
def test_casts(dtype, cpu, lanes):
    a = samples(dtype, 200)
    results = mapper(lambda x: [x.cast(to) for to in DTYPES], [dtype], target_or_skip(cpu), lanes)
    values = (a.astype(np.float64) if dt.is_float(dtype) else a).tolist()
    for to, actual in zip(DTYPES, results(a)):
        assert_same(actual, np.array([exact_cast(value, to) for value in values], to), to)


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("half", FLOATS[:2], ids=["float16", "bfloat16"])
def test_every_half_converts(half, cpu):
    target = target_or_skip(cpu)
    halves = np.arange(2**16, dtype=np.uint16).view(half)
    (wide,) = mapper(lambda x: [x.cast(dt.FLOAT32)], [half], target)(halves)
    assert_same(wide, halves.astype(np.float32), "widened")
    ties = wide[:-1] / 2 + wide[1:] / 2
    near = np.concatenate([wide, ties, np.nextafter(ties, 0), np.nextafter(ties, ties * 2)])
    (narrow,) = mapper(lambda x: [x.cast(half)], [dt.FLOAT32], target)(near)
    assert_same(narrow, near.astype(half), "narrowed")


@pytest.mark.parametrize("cpu", CPUS)
def test_only_fma_is_fused(cpu):
    target = target_or_skip(cpu)
    a = np.array([1 + 2**-12], np.float32)
    build = lambda x: [x * x - 1, x.apply(Op.FMA, x, -1)]
    separate, fused = mapper(build, [dt.FLOAT32], target)(a)
    assert separate[0] == 2**-11
    assert fused[0] == 2**-11 + (2**-24 if target.has_fma else 0)


def test_any_nonzero_byte_is_true():
    flags = np.array([0, 1, 2, 128, 255], np.uint8)
    (actual,) = mapper(lambda x: [x.cast(dt.INT32)], [dt.BOOL], describe_target())(flags)
    assert actual.tolist() == [0, 1, 1, 1, 1]


def test_integers_round_to_themselves_and_multiply_add():
    build = lambda x: [x.apply(Op.FLOOR), x.apply(Op.FMA, x, 3), x.bitcast(dt.FLOAT32)]
    a = samples(dt.INT32)
    floor, fused, same_bits = mapper(build, [dt.INT32], describe_target())(a)
    assert_same(floor, a, "floor")
    assert_same(fused, a * a + 3, "fma")
    assert same_bits.tobytes() == a.tobytes()


def test_relu_is_one_instruction():
    target = target_or_skip("haswell")
    root, _ = map_program(lambda x: [x.apply(Op.MAX, 0)], [dt.FLOAT32], 8)
    text = loader.assembly(source(root, target), target)
    assert text.count("vmaxps") == 1
    assert "vcmp" not in text


@every_dtype
def test_avx512_needs_no_helper(dtype):
    triple = target_or_skip("x86-64").triple
    flags = dict.fromkeys(["has_fma", "has_half_conversion", "has_rounding"], True)
    target = CPUTarget(triple, "skylake-avx512", "", 64, 32, has_mask_registers=True, **flags)
    build = lambda a, b: [*all_operations(dtype)(a, b), *[a.cast(to) for to in DTYPES]]
    text = loader.assembly(source(map_program(build, [dtype, dtype], 16)[0], target), target)
    assert "zmm" in text
    assert "__trunc" not in text
    assert "__extend" not in text
