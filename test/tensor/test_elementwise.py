"""Elementwise operations and casts against NumPy."""

import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.extra import numpy as arrays
from numpy.testing import assert_allclose, assert_array_equal

from llgrad import Tensor, dtypes, jit
from support.any_values import any_values

LENGTH = 77  # whole vectors and a tail, on every target
NAMES = "add sub mul floordiv mod lt le gt ge eq ne"
ARITHMETIC = [getattr(operator, name) for name in NAMES.split()]
BITWISE = [operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift]


def assert_identical(tensor, expected):
    actual = tensor.numpy()
    assert_array_equal(actual, expected, strict=True)
    numbers = expected == expected
    assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]))


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int64", "float16", "float32", "float64"])
def test_operators_are_bit_identical(dtype):
    operations = ARITHMETIC + ([operator.truediv] if "float" in dtype else BITWISE)

    @settings(max_examples=10)
    @given(any_values(dtype, LENGTH), any_values(dtype, LENGTH))
    def check(a, b):
        x, y = Tensor(a), Tensor(b)
        results = [operation(x, y) for operation in operations]
        Tensor.realize(*results)
        with np.errstate(all="ignore"):
            for operation, result in zip(operations, results):
                assert_identical(result, operation(a, b))

    check()


@given(arrays.mutually_broadcastable_shapes(num_shapes=2, min_side=0, max_dims=4, max_side=3))
def test_broadcasting(shapes):
    a, b = (np.arange(np.prod(shape, dtype=int)).reshape(shape) for shape in shapes.input_shapes)
    assert_array_equal((Tensor(a) * 100 - Tensor(b)).numpy(), a * 100 - b, strict=True)


def test_functions():
    names = "exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh"
    names = [*names.split(), "acosh", "atanh", "sqrt", "reciprocal", "square", "abs", "sign"]
    names += ["floor", "ceil", "trunc", "round", "isnan", "isinf", "isfinite"]
    a = np.append(np.linspace(-4.5, 4.5, 73), [np.inf, -np.inf, 1e-30, 50]).astype(np.float32)
    x = Tensor(a)
    results = [getattr(x, name)() for name in names]
    Tensor.realize(*results)
    with np.errstate(all="ignore"):
        for name, result in zip(names, results):
            assert_allclose(result.numpy(), getattr(np, name)(a), rtol=1e-6, err_msg=name)


def test_activations():
    a = np.linspace(-9, 9, LENGTH)
    x, sigmoid, softplus = Tensor(a), 1 / (1 + np.exp(-a)), np.logaddexp(0, a)
    inner = np.sqrt(2 / np.pi) * (a + 0.044715 * a**3)
    pairs = [
        (x.relu(), a.clip(0)),
        (x.relu6(), a.clip(0, 6)),
        (x.leakyrelu(0.2), np.maximum(a, 0.2 * a)),
        (x.elu(), np.where(a > 0, a, np.expm1(a))),
        (x.sigmoid(), sigmoid),
        (x.swish(), a * sigmoid),
        (x.hardswish(), a * (a + 3).clip(0, 6) / 6),
        (x.softplus(), softplus),
        (x.mish(), a * np.tanh(softplus)),
        (x.gelu(approximate="tanh"), a * (1 + np.tanh(inner)) / 2),
        (x.clamp(-1, 2), a.clip(-1, 2)),
        (x.lerp(2, 0.75), a + 0.75 * (2 - a)),
        (x.logaddexp(-x), np.logaddexp(a, -a)),
    ]
    Tensor.realize(*[result for result, _ in pairs])
    for result, expected in pairs:
        assert_allclose(result.numpy(), expected, rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize(
    ("build", "dtype"),
    [
        (lambda of: of("int8") + 1, "int8"),
        (lambda of: of("int8") * 0.5, "float32"),
        (lambda of: of("int8") + of("uint8"), "int16"),
        (lambda of: of("int64") + of("float16"), "float16"),
        (lambda of: of("float16") + of("bfloat16"), "float32"),
        (lambda of: of("float32") * of("float64")[0], "float32"),
        (lambda of: of("int32") * of("float64")[0], "float64"),
        (lambda of: of("float32") * np.float64(2), "float32"),
        (lambda of: of("int64") / 2, "float32"),
        (lambda of: of("bool") + 1, "int64"),
        (lambda of: of("uint8").sum(), "int64"),
        (lambda of: of("int32").exp(), "float32"),
        (lambda of: of("bool").where(1, 0.0), "float32"),
        (lambda of: np.ones(2) * of("float32"), "float64"),
    ],
)
def test_promotion(build, dtype):
    assert build(lambda name: Tensor.ones(2, dtype=name)).dtype == getattr(dtypes, dtype)


def test_a_comparison_does_not_wrap_its_number():
    x = Tensor(np.uint8([0, 44, 255]))
    assert (x < 300).tolist() == [True] * 3
    assert (x == -1).tolist() == [False] * 3


def test_integer_powers():
    base, exponent = np.int16([3, -2, 7, 0, -1]), np.int16([4, 5, 300, 0, 3])
    assert_identical(Tensor(base) ** Tensor(exponent), base**exponent)
    assert_identical(Tensor(base) ** 11, base**11)


def test_casts_saturate():
    x = Tensor([1e30, -1e30, np.nan, -2.9, 2.9])
    assert x.int().tolist() == [2**31 - 1, -(2**31), 0, -2, 2]
    assert x.bool().tolist() == [True] * 5
    assert Tensor([1.0]).bitcast(dtypes.uint32).tolist() == [0x3F800000]


@pytest.mark.parametrize("scalar", [0.1, 1e-8, 70000.0, 65536])
@pytest.mark.parametrize("op", [operator.mul, operator.truediv, operator.imul, operator.itruediv])
def test_a_scalar_that_scales_halves_counts_as_float32(op, scalar):
    values = np.array([0, 1e-4, 0.3, -7, 60000], np.float16)
    with np.errstate(over="ignore"):
        expected = op(values.astype(np.float32), scalar).astype(np.float16)
    assert_identical(op(Tensor(values), scalar), expected)
    assert_identical(op(Tensor(values), Tensor(scalar)), expected)


def test_short_dtype_names_agree_with_the_casts():
    for name in ("half", "float", "double", "int", "long"):
        assert getattr(Tensor([1]), name)().dtype == getattr(dtypes, name)


def test_a_bound_beyond_an_integer_dtype_does_not_wrap_around():
    x = Tensor([0, 7, 255], dtype="uint8")
    for same in (x.clamp(-1, 300), x.maximum(-1), x.minimum(np.int64(256)), x.hardtanh(-1, 999)):
        assert (same.tolist(), same.dtype) == ([0, 7, 255], np.uint8)
    clamp = jit(lambda x, top: x.clamp(max=top))
    assert [clamp(x, top).max().item() for top in (3, 4, 5, 6, 300, 9)] == [3, 4, 5, 6, 255, 9]
