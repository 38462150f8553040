"""Nodes are interned by structure, derive their shapes, and die with their last user."""

import math
import pickle
import weakref

import pytest

from llgrad.ir.dtype import BOOL, FLOAT16, FLOAT32, INT8, INT32, UINT8
from llgrad.ir.graph import substitute, toposort
from llgrad.ir.ops import Op, Storage
from llgrad.ir.uop import FALSE, GRAD, TRUE, UOp, both, const


def buffer(*shape):
    return UOp(Op.BUFFER, FLOAT32, (), Storage(shape))


def test_equal_structure_is_identity():
    x = buffer(3)
    assert x * 2 + x is x * 2 + x
    assert buffer(3) is not x


def test_constants_intern_by_their_bits():
    assert const(0.0, FLOAT32) is not const(-0.0, FLOAT32)
    assert const(math.nan, FLOAT32) is const(math.nan, FLOAT32)
    assert const(1, INT32) is not const(1, FLOAT32)


@pytest.mark.parametrize(
    ("value", "dtype", "expected"),
    [
        (130, INT8, -126), (-1, UINT8, 255), (1e9, INT8, 127), (math.nan, INT32, 0),
        (2049, FLOAT16, 2048), (1 + 2**-11 + 2**-40, FLOAT16, 1 + 2**-10), (1e5, FLOAT16, math.inf),
    ],
)  # fmt: skip
def test_a_constant_is_converted_like_a_cast(value, dtype, expected):
    assert const(value, dtype).arg == expected


def test_shapes_broadcast():
    less = buffer(4, 1) < buffer(3)
    assert (less.shape, less.dtype) == ((4, 3), BOOL)
    with pytest.raises(ValueError, match=r"\(4,\) and \(3,\)"):
        buffer(4) + buffer(3)


def test_gradients_stop_at_detach_and_at_integers():
    leaf = UOp(Op.LEAF, FLOAT32, (buffer(),), object())
    assert (leaf * 2).flags & GRAD
    assert not UOp(Op.DETACH, FLOAT32, (leaf,)).flags & GRAD
    assert not leaf.cast(INT32).flags & GRAD


def test_a_settled_node_lets_go_of_its_sources():
    x = buffer(2)
    y, watcher = -x, weakref.ref(x)
    y.settle("memory")
    del x
    assert (y.op, y.shape, watcher()) == (Op.BUFFER, (2,), None)


def test_a_deep_graph_is_walked_and_freed():
    x, y = buffer(), buffer()
    total = x
    for _ in range(20_000):
        total = total + x
    assert toposort(substitute(total, {x: y}))[0] is y
    watcher = weakref.ref(x)
    del x, total
    assert watcher() is None


def test_masks_fold():
    flag = buffer() < 0
    assert both(TRUE, flag) is flag
    assert both(flag, FALSE) is FALSE


def test_misuse_is_refused():
    with pytest.raises(TypeError, match="no value until it runs"):
        bool(buffer() < 0)
    with pytest.raises(TypeError, match="pickled"):
        pickle.dumps(buffer())
