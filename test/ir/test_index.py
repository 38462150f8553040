"""Index arithmetic agrees with Python's integers at every point, and its bounds hold."""

import itertools
import math
import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llgrad.ir.graph import substitute
from llgrad.ir.index import (
    as_index,
    ceil_div,
    evaluate,
    greatest,
    high,
    is_nonnegative,
    least,
    low,
    new_range,
    new_size,
    nonnegative,
    plain,
    ravel,
    stride,
    terms,
    unravel,
)  # fmt: skip
from llgrad.ir.ops import Op
from llgrad.ir.uop import FALSE

N, M = new_size(0, 2, 4), new_size(1, 1, 3)
A, B, C = new_range(6, 0), new_range(N, 1), new_range(M + 1, 2)
NAMES = {"n": N, "m": M, "a": A, "b": B, "c": C}
POINTS = [
    dict(zip(NAMES, (n, m, a, b, c)))
    for n, m, a in itertools.product(range(2, 5), range(1, 4), range(6))
    for b, c in itertools.product(range(n), range(m + 1))
]

# Each operation on indices, and on integers.
OPERATIONS = {
    "+": (operator.add, operator.add),
    "-": (operator.sub, operator.sub),
    "*": (operator.mul, operator.mul),
    "//": (operator.floordiv, operator.floordiv),
    "%": (operator.mod, operator.mod),
    "min": (least, min),
    "max": (greatest, max),
}

names = st.sampled_from(sorted(NAMES))
factors = st.sampled_from([2, 3, 4, 6, 12, "n", "m", ("*", "n", "m"), ("*", "n", 2), ("+", "n", 1)])
expressions = st.recursive(
    names | st.integers(-7, 13) | st.tuples(st.just("*"), names, factors),
    lambda inner: (
        st.tuples(st.sampled_from(["+", "+", "-", "*", "min", "max"]), inner, inner)
        | st.tuples(st.sampled_from(["//", "%", "*"]), inner, factors)
    ),
    max_leaves=6,
)
fuzz = pytest.mark.parametrize("examples", [80, pytest.param(1000, marks=pytest.mark.stress)])


def compute(expression, variables, symbolic=False):
    if not isinstance(expression, tuple):
        return variables.get(expression, expression)
    name, *operands = expression
    return OPERATIONS[name][not symbolic](*[compute(x, variables, symbolic) for x in operands])


def build(expression):
    return compute(expression, NAMES, symbolic=True)


def value(size, point):
    if isinstance(size, int):
        return size
    if size.op is Op.POLYNOMIAL:
        parts = terms(size).items()
        return sum(k * math.prod(value(atom, point) for atom in atoms) for atoms, k in parts)
    if size.op is Op.SIZE:
        return point["nm"[size.arg.slot]]
    if size.op is Op.RANGE:
        return point["abc"[size.arg]]
    name = {Op.QUOTIENT: "//", Op.REMAINDER: "%", Op.LEAST: "min"}[size.op]
    return OPERATIONS[name][1](*[value(source, point) for source in size.src])


@fuzz
def test_values_bounds_and_strides(examples):
    @settings(max_examples=examples)
    @given(expressions)
    def check(expression):
        size = build(expression)
        expected = [compute(expression, point) for point in POINTS]
        assert [value(size, point) for point in POINTS] == expected
        assert low(size) <= min(expected) and max(expected) <= high(size)
        assert not is_nonnegative(size - min(expected) - 1)
        assert not is_nonnegative(max(expected) - 1 - size)
        assert nonnegative(size - max(expected)) is not FALSE
        if (step := stride(size, A)) is not None:
            for point, here in zip(POINTS, expected):
                start = compute(expression, point | {"a": 0})
                assert here == start + point["a"] * value(step, point)

    check()


@fuzz
def test_substitution(examples):
    @settings(max_examples=examples)
    @given(expressions, expressions)
    def check(outer, inner):
        size = plain(substitute(as_index(build(outer)), {A: as_index(build(inner) % 6)}))
        for point in POINTS:
            assert value(size, point) == compute(outer, point | {"a": compute(inner, point) % 6})

    check()


@fuzz
def test_ravel_undoes_unravel(examples):
    @settings(max_examples=examples)
    @given(expressions, st.lists(factors | st.just(1), min_size=1, max_size=3), st.randoms())
    def check(expression, extents, random):
        shape = tuple(map(build, extents))
        position = build(expression) % math.prod(shape)
        indices = unravel(position, shape)
        order = random.sample(range(len(shape)), len(shape))
        same = ravel(indices, shape)
        moved = ravel([indices[k] for k in order], tuple(shape[k] for k in order))
        for point in POINTS[::7]:
            assert value(same, point) == value(position, point)
            expected = 0
            for k in order:
                assert 0 <= value(indices[k], point) < value(shape[k], point)
                expected = expected * value(shape[k], point) + value(indices[k], point)
            assert value(moved, point) == expected

    check()


def test_equal_polynomials_are_one_node():
    assert (A + B) * N - B * N is N * A
    assert A + 3 - A == 3


def test_a_reshape_and_its_inverse_leave_no_division():
    assert unravel(ravel((A, B), (6, N)), (6, N)) == (A, B)
    assert ravel(unravel(A, (2, 3)), (2, 3)) is A


def test_a_range_stays_below_its_run_time_extent():
    assert is_nonnegative(N - 1 - B)
    assert not is_nonnegative(N - 2 - B)


def test_evaluate():
    assert evaluate(ceil_div(N * M + 1, 4) + least(N, M * 2) + N % M, [4, 3]) == 4 + 4 + 1
