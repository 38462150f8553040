"""A named operation with several results: its expansion, its gradient, and its own kernel."""

from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose

from llgrad import Tensor, stats
from llgrad.engine.cell import Cell
from llgrad.ir.graph import substitute
from llgrad.ir.ops import Op
from llgrad.ir.verify import verify_tensor
from llgrad.lower.composite import Composite, Labels
from llgrad.lower.kernel import fold
from llgrad.ops.movement import squeeze
from llgrad.ops.reductions import total
from llgrad.testing import interpret

X, Y = np.random.default_rng(0).standard_normal((2, 5, 7)).astype(np.float32)


@dataclass(frozen=True)
class Moments(Composite):
    """The sums of x * y and of x * x, along the last axis."""

    fused: bool
    labels = Labels(("n", "n"), ("", ""))

    def expand(self, operands, result):
        product = operands[0] * operands[1 - result]
        last = (len(product.shape) - 1,)
        return squeeze(total(product, last), last)

    def has_kernel(self, operands, used, backend):
        return self.fused

    def kernel(self, operands, axes):
        return [fold(Op.ADD, operands[0] * other, [axes["n"]]) for other in operands[::-1]]


@dataclass(frozen=True)
class Slope(Composite):
    """Of the line through 0 that fits best. Its rule gives y alone a gradient, of 1."""

    labels = Labels(("n", "n"), ("",))

    def expand(self, operands, result):
        products, squares = Moments(True)(*operands)
        return products / squares

    def gradient(self, node, gradient):
        return None, node.src[1].eq(node.src[1]).cast(node.dtype)


def applied(composite, *tensors):
    nodes = composite(*[x.uop for x in tensors])
    return [Tensor._of(Cell(node, tensors[0]._cell.device)) for node in nodes]


@pytest.mark.parametrize(("fused", "kernels"), [(False, 2), (True, 1)])
def test_results_broadcast_over_a_batch(fused, kernels):
    results = applied(Moments(fused), Tensor(X[0]), Tensor(Y))
    verify_tensor(results[0].uop)
    assert len(Tensor.schedule(*results)) == kernels
    for result, expected in zip(results, (Y @ X[0], np.full(5, X[0] @ X[0]))):
        assert_allclose(interpret(result), expected, rtol=1e-5, strict=True)
        assert_allclose(result.numpy(), expected, rtol=1e-5, strict=True)


def test_one_kernel_leaves_every_result_that_is_held():
    products, squares = applied(Moments(True), Tensor(X), Tensor(Y))
    squares.realize()
    before = stats().kernels_run
    assert_allclose(products.numpy(), (X * Y).sum(1), rtol=1e-5)
    assert stats().kernels_run == before


def test_without_a_rule_the_expansion_is_differentiated():
    x = Tensor(X, requires_grad=True)
    products, squares = applied(Moments(True), x, x)
    (slope,) = (products * 3 + squares).sum().gradient(x, create_graph=True)
    assert_allclose(slope.numpy(), 8 * X, rtol=1e-5)
    assert_allclose(slope.sum().gradient(x)[0].numpy(), 8)


def test_an_own_rule_and_an_expansion_that_has_a_composite():
    x, y = Tensor(X, requires_grad=True), Tensor(Y, requires_grad=True)
    (slope,) = applied(Slope(), x, y)
    assert [found.numpy().sum() for found in slope.sum().gradient(x, y)] == [0, Y.size]
    assert_allclose(slope.numpy(), (X * Y).sum(1) / (X * X).sum(1), rtol=1e-5)


def test_a_substitution_needs_no_special_case():
    x, y, longer = Tensor(X[0]), Tensor(Y[0]), Tensor(Y)
    node = substitute(Moments(True)(x.uop, y.uop)[0], {y.uop: longer.uop})
    assert_allclose(Tensor._of(Cell(node, x._cell.device)).numpy(), Y @ X[0], rtol=1e-5)
