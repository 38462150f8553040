"""Patterns match what they describe, and rules apply until none does."""

from llgrad.ir.dtype import FLOAT32, INT32, is_float
from llgrad.ir.ops import Op, Variable
from llgrad.ir.rewrite import Pat, Rules
from llgrad.ir.uop import UOp

X, Y = (UOp(Op.VAR, FLOAT32, (), Variable(slot)) for slot in range(2))
ANY = Pat.var("x")

rules = Rules()


@rules.rule(Pat(Op.NEG, Pat(Op.NEG, ANY)))
def negate_twice(x):
    return x


@rules.rule(Pat(Op.SUB, ANY, Pat.var("y")))
def subtract(x, y):
    return x + -y


def test_a_repeated_name_matches_one_node():
    assert Pat(Op.ADD, ANY, ANY).match(X + X, {})
    assert not Pat(Op.ADD, ANY, ANY).match(X + Y, {})


def test_a_scalar_matches_by_its_bits():
    assert Pat(Op.ADD, ANY, -0.0).match(X + -0.0, {})
    assert not Pat(Op.ADD, ANY, -0.0).match(X + 0.0, {})


def test_dtypes_and_names():
    pattern, bound = Pat(Op.ADD, ANY, Pat(), dtype=is_float).named("sum"), {}
    assert pattern.match(X + Y, bound)
    assert bound == {"sum": X + Y, "x": X}
    assert not pattern.match(X.cast(INT32) + 1, {})


def test_results_are_rewritten_too():
    assert rules.rewrite(abs(X - -Y)) is abs(X + Y)


def test_the_first_rule_that_accepts_wins():
    first = Rules()

    @first.rule(Pat(Op.SUB, ANY, Pat()))
    def keep_left(x, context):
        return x if context else None

    assert Rules(first, rules).rewrite(X - Y, context=True) is X
    assert Rules(first, rules).rewrite(X - Y, context=False) is X + -Y


def test_deep_and_shared_graphs_take_linear_time():
    value, expected = X - Y, X + -Y
    for _ in range(5000):
        value, expected = value * value, expected * expected
    assert rules.rewrite(value) is expected
