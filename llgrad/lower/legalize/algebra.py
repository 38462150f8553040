"""Identities that keep every bit of a value. The backend's compiler folds other constants."""

import math
from functools import reduce

from llgrad.ir.dtype import BOOL, convert, is_float
from llgrad.ir.ops import Op
from llgrad.ir.rewrite import Pat, Rules
from llgrad.ir.uop import FALSE, TRUE, UOp, const
from llgrad.lower.machine import spread

algebra = Rules()

_X, _CONSTANT = Pat.var("x"), Pat(Op.CONST, name="c")
_COMMUTATIVE = (Op.ADD, Op.MUL, Op.MAX, Op.MIN, Op.AND, Op.OR, Op.XOR)
_EXACT_INTEGERS = 2**53  # a Python float holds every integer up to here


@algebra.rule(Pat(_COMMUTATIVE, _CONSTANT, _X, name="node"))
def constant_to_the_right(node: UOp, c: UOp, x: UOp) -> UOp | None:
    return None if x.op is Op.CONST else node.replace((x, c))


@algebra.rule(Pat((Op.MUL, Op.DIV), _X, _CONSTANT))
def times_one(x: UOp, c: UOp) -> UOp | None:
    return x if c.arg == 1 else None


@algebra.rule(Pat((Op.ADD, Op.SUB, Op.OR, Op.XOR, Op.SHL, Op.SHR), _X, _CONSTANT, name="node"))
def plus_zero(node: UOp, x: UOp, c: UOp) -> UOp | None:
    if c.arg != 0:
        return None
    # -0.0 + 0.0 is 0.0, so only one of the two zeros leaves a float alone.
    neutral = not is_float(x.dtype) or (math.copysign(1, c.arg) < 0) == (node.op is Op.ADD)
    return x if neutral else None


@algebra.rule(Pat(Op.DIV, _X, _CONSTANT, dtype=is_float))
def divide_by_power_of_two(x: UOp, c: UOp) -> UOp | None:
    if abs(math.frexp(c.arg)[0]) != 0.5:
        return None
    inverse = 1 / c.arg
    return x * inverse if math.isfinite(inverse) and convert(inverse, x.dtype) == inverse else None


@algebra.rule(Pat(Op.AND, _X, _CONSTANT))
def and_constant(x: UOp, c: UOp) -> UOp | None:
    return x if c is TRUE else spread(c, x) if c.arg == 0 else None


@algebra.rule(Pat(Op.AND, name="node", dtype=lambda dtype: dtype == BOOL))
def scalar_conditions_outermost(node: UOp) -> UOp | None:
    # There a renderer can test them apart from the lanes. LLVM 22 aborts, or loads every lane,
    # if it splits a mask that is a repeated scalar in one half and false in the other.
    def is_mixed(x: UOp) -> bool:
        return x.op is Op.AND and x.src[0].shape != x.src[1].shape

    if not any(map(is_mixed, node.src)):
        return None
    parts = [part for x in node.src for part in (x.src if is_mixed(x) else (x,))]
    scalars, vectors = [x for x in parts if not x.shape], [x for x in parts if x.shape]
    return reduce(UOp.__and__, scalars) & reduce(UOp.__and__, vectors)


@algebra.rule(Pat(Op.AND, Pat(Op.LANES, name="x"), Pat(Op.LANES, name="y")))
def and_known_lanes(x: UOp, y: UOp) -> UOp:
    return UOp(Op.LANES, x.dtype, (), tuple([a & b for a, b in zip(x.arg, y.arg)]))


@algebra.rule(Pat(Op.WHERE, _CONSTANT, _X, Pat.var("y"), name="node"))
def known_condition(node: UOp, c: UOp, x: UOp, y: UOp) -> UOp:
    return spread(x if c.arg else y, node)


@algebra.rule(Pat(Op.NEG, _CONSTANT))
def negate_constant(c: UOp) -> UOp:
    return const(-c.arg, c.dtype)


@algebra.rule(Pat(Op.CAST, _CONSTANT, name="cast"))
def cast_constant(cast: UOp, c: UOp) -> UOp | None:
    rounds_twice = isinstance(c.arg, int) and abs(c.arg) > _EXACT_INTEGERS and is_float(cast.dtype)
    return None if rounds_twice else const(c.arg, cast.dtype)


@algebra.rule(Pat(Op.BITCAST, Pat(Op.BITCAST, _X, name="inner"), name="outer"))
def bitcast_twice(outer: UOp, inner: UOp, x: UOp) -> UOp | None:
    return None if inner.dtype == BOOL else x.bitcast(outer.dtype)


@algebra.rule(Pat((Op.LOAD, Op.STORE), name="access"))
def constant_mask(access: UOp) -> UOp | None:
    memory, index, mask, *value = access.src
    if mask is FALSE or (mask.op is Op.LANES and not any(mask.arg)):
        if value:
            return UOp(Op.BLOCK, access.dtype)
        return spread(const(0, access.dtype), access)
    if mask.op is Op.LANES and all(mask.arg):
        return access.replace((memory, index, TRUE, *value))
    return None
