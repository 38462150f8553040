"""The verifiers accept each stage's graphs, and name the rule that a bad one breaks."""

import pytest

from llgrad.ir.dtype import FLOAT32, INT32, INT64, VOID
from llgrad.ir.index import new_range
from llgrad.ir.ops import Carry, Op, Reduction, Storage
from llgrad.ir.uop import TRUE, UOp, const
from llgrad.ir.verify import MalformedGraphError, verify_kernel, verify_loops, verify_tensor
from support.loop_programs import counter, load, loop, param, program, result, store, when

T = UOp(Op.BUFFER, FLOAT32, (), Storage((2, 3)))
X, ONE = param(0, FLOAT32), const(1, FLOAT32)
ROW, COLUMN, STEP = new_range(2, 0), new_range(3, 1), counter(0, 8)
TOTAL = UOp(Op.CARRY, FLOAT32, (), Carry(0, ()))
PINNED = load(X, 0, pin=1)


def node(op, *src, arg=None, dtype=FLOAT32):
    return UOp(op, dtype, src, arg)


def kernel(*src):
    return UOp(Op.KERNEL, VOID, src, ())


def summing(term):
    return loop(STEP, 8, carries=[TOTAL], firsts=[ONE], nexts=[TOTAL + term])


def test_good_graphs_pass():
    shadowing = node(Op.RANGE_REDUCE, load(X, ROW * 3 + COLUMN), COLUMN, arg=Op.ADD)
    assert verify_tensor(T - node(Op.REDUCE, T, arg=Reduction(Op.MAX, (1,)))) is None
    assert verify_kernel(kernel(ROW, COLUMN, store(X, ROW * 3 + COLUMN, shadowing))) is None
    assert verify_loops(program(summing(ONE), store(X, 0, result(summing(ONE))))) is None


def test_nothing_below_a_computed_value_is_checked():
    bad = node(Op.LEAF, T, arg=object()) + const(1, INT32)
    with pytest.raises(MalformedGraphError, match="add <UOp LEAF float32"):
        verify_tensor(-bad)
    bad.settle("memory")
    verify_tensor(-bad)


@pytest.mark.parametrize(
    ("root", "rule"),
    [
        (T + const(1, INT32), "dtypes differ"),
        (node(Op.ADD, T), "takes 2 sources"),
        (node(Op.LT, T, T), "result dtype"),
        (T.cast(INT32).apply(Op.EXP), "for floats"),
        (T.where(T, T), "must be a bool"),
        (T.bitcast(INT64), "size must not change"),
        (T + load(X, 0), "doesn't belong in the tensor stage"),
        (node(Op.RESHAPE, T, arg=(5,)), "number of elements"),
        (node(Op.EXPAND, T, arg=(4, 3)), "must broadcast"),
        (node(Op.PERMUTE, T, arg=(0, 0)), "appear once"),
        (node(Op.REDUCE, T, arg=Reduction(Op.ADD, (2,))), "axes must exist"),
        (node(Op.GATHER, T, const(0, INT64)), "each axis needs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_tensors(root, rule):
    with pytest.raises(MalformedGraphError, match=rule):
        verify_tensor(root)


@pytest.mark.parametrize(
    ("root", "rule"),
    [
        (store(X, 0, ONE), "must be a KERNEL"),
        (kernel(ROW, store(X, ROW, load(X, COLUMN))), "nothing binds r1"),
        (
            kernel(store(X, 0, node(Op.RANGE_SCAN, load(X, ROW), ROW, arg=Op.ADD))),
            "nothing binds r0",
        ),
        (kernel(store(X, ROW, ONE), ROW), "ranges, and then stores"),
        (kernel(store(X, 0, const(1, INT32))), "must be the memory's"),
        (kernel(store(X, 0, X + 1)), "needs a LOAD"),
        (kernel(ROW, store(param(0, INT64), ROW, ROW)), "needs a CAST"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_kernels(root, rule):
    with pytest.raises(MalformedGraphError, match=rule):
        verify_kernel(root)


@pytest.mark.parametrize(
    ("statements", "rule"),
    [
        ([store(X, STEP, ONE)], "outside its scope"),
        ([store(X, 0, result(summing(ONE)))], "outside its scope"),
        ([summing(ONE), store(X, 0, TOTAL)], "outside its scope"),
        ([when(TRUE, PINNED), store(X, 0, PINNED)], "outside its scope"),
        ([summing(ONE), summing(ONE)], "only once"),
        ([loop(STEP, 8, summing(ONE))], "already in use"),
        ([summing(load(X, 0, 4))], "can't take"),
        ([store(X, 0, load(X, 0, 4), 8)], "lanes differ"),
        ([load(X, 0, 3)], "power of two"),
        ([node(Op.SHUFFLE, load(X, 0, 4), arg=4)], "no such lane"),
        ([when(load(X, 0, 4) < 0)], "scalar bool"),
        ([store(X, ROW, ONE)], "doesn't belong in the loop stage"),
    ],
)
def test_bad_loops(statements, rule):
    with pytest.raises(MalformedGraphError, match=rule):
        verify_loops(program(*statements))
