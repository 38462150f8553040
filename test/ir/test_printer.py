"""The printed form is readable, and tells apart graphs that differ."""

import itertools

from llgrad.ir.dtype import FLOAT32, FLOAT64
from llgrad.ir.index import least, new_range, new_size, nonnegative
from llgrad.ir.ops import MemoryAccess, Op, Param, Storage
from llgrad.ir.uop import TRUE, UOp

N = new_size(0, 2, 100)
ROW, COLUMN = new_range(9, 0), new_range(N, 1)


def load(index=ROW, mask=TRUE, slot=0, dtype=FLOAT32, lanes=1):
    return UOp(
        Op.LOAD, dtype, (UOp(Op.PARAM, dtype, (), Param(slot)), index, mask), MemoryAccess(lanes)
    )


def test_a_shared_node_is_printed_once():
    x = UOp(Op.BUFFER, FLOAT32, (), Storage((2, 3)))
    assert str(x * x + 1).splitlines() == [
        "%0 = buffer : float32[2, 3]",
        "%1 = mul %0, %0 : float32[2, 3]",
        "%2 = add %1, 1.0:float32 : float32[2, 3]",
    ]


def test_indices_read_like_arithmetic():
    assert str(ROW * 4 + COLUMN - 3) == "r0*4 + r1 - 3"
    assert str((ROW + COLUMN) // 4) == "((r0 + r1) // 4)"
    assert str(least(ROW, N)) == "min(r0, n0)"


def test_different_graphs_print_differently():
    graphs = [load(), load(slot=1), load(dtype=FLOAT64), load(lanes=4), load(new_range(8, 0))]
    graphs += [load(mask=nonnegative(ROW - 1)), load(N), load(new_size(0, 2, 99))]
    graphs += [load() * 0.0, load() * -0.0, load() * (1 + 2**-23), load() * 1.0]
    graphs += [load(ROW * 2 // 3), load(ROW // 3 * 2), load(ROW * 2 % 3), load(ROW % 3 * 2)]
    graphs += [load(ROW // (N * 2)), load(ROW // N * 2), load(ROW * N // 2), load(ROW // 2 * N)]
    for first, second in itertools.combinations(graphs, 2):
        assert str(first) != str(second)
