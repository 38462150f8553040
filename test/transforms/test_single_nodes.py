"""The derivatives of one node, whose sources need no gradient."""

import math

import pytest

from llgrad import Tensor
from llgrad.ir.ops import Op
from llgrad.ops import elementwise
from llgrad.transforms.single import node_gradients, node_tangent
from llgrad.transforms.vjp import tap

A, B = (Tensor([x], dtype="float64").uop for x in (2.0, 3.0))
SHARE = 1 / (1 + math.e)


def value(node):
    return None if node is None else Tensor._create(node).item()


@pytest.mark.parametrize(
    ("node", "slopes"),
    [
        (A * A, [2, 2]),
        (A.apply(Op.POW, B), [12, 8 * math.log(2)]),
        (A // B, [None, None]),
        (elementwise.logaddexp(tap(A), B), [None, SHARE, 1 - SHARE]),
    ],
)
def test_both_modes(node, slopes):
    places = range(node.op is Op.CUSTOM, len(slopes))
    assert [*map(value, node_gradients(node, B / B, places))] == pytest.approx(slopes)
    for at in places:
        tangents = [B / B if other == at else None for other in range(len(slopes))]
        assert value(node_tangent(node, tangents)) == pytest.approx(slopes[at])
