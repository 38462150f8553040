"""A bad call raises at once, and names what didn't fit."""

import re

import numpy as np
import pytest

from llgrad import Tensor, grad, stats

CASES = [
    ("x + x.T", ValueError, "(2, 3) and (3, 2)"),
    ("x @ x", ValueError, "(2, 3) and (2, 3)"),
    ("x.reshape(4, -1)", ValueError, "(2, 3) to (4, -1)"),
    ("x.reshape(-1, -1)", ValueError, "(2, 3) to (-1, -1)"),
    ("x.reshape(-2, -3)", ValueError, "(2, 3) to (-2, -3)"),
    ("x.reshape(2.0, 3)", TypeError, "float"),
    ("x.expand(4, 3)", ValueError, "(2, 3) to (4, 3)"),
    ("x.permute(0, 0)", ValueError, "(0, 0) is not an order"),
    ("x.cat(x.T)", ValueError, "(2, 3) and (3, 2)"),
    ("x.stack(x.T)", ValueError, "(2, 3) and (3, 2)"),
    ("Tensor.cat([])", TypeError, "expected tensors"),
    ("x.split([1, 1], 1)", ValueError, "(2, 3) into [1, 1]"),
    ("x.split(0)", ValueError, "(2, 3) into 0"),
    ("x.pad((1, 1, 1))", ValueError, "(2, 3) by (1, 1, 1)"),
    ("x.pad((-2, -2))", ValueError, "can't pad"),
    ("x.pad((3, 0), 'reflect')", ValueError, "too wide"),
    ("x.pad((1, 0), 'mirror')", ValueError, "'mirror'"),
    ("x.unfold(1, 4, 1)", ValueError, "spans 4"),
    ("x.sum(2)", IndexError, "axis 2 is out of range for 2"),
    ("x.sum((0, -2))", ValueError, "twice"),
    ("x.sum(axis=0, dim=1)", TypeError, "twice"),
    ("x[:0].max()", ValueError, "empty axis"),
    ("x[:0].argmin(0)", ValueError, "empty axis"),
    ("x.topk(4)", ValueError, "4 elements"),
    ("x[2]", IndexError, "index 2 is out of range for axis 0"),
    ("x[0, 0, 0]", IndexError, "too many"),
    ("x[..., ...]", IndexError, "one ellipsis"),
    ("x[0.5]", IndexError, "float"),
    ("x[x]", IndexError, "float32"),
    ("x[x.T > 0]", IndexError, "(3, 2) doesn't fit shape (2, 3)"),
    ("x[[0, 1], [0, 1, 2]]", IndexError, "(2,), (3,)"),
    ("x[:0][n * 0]", IndexError, "size 0"),
    ("x.gather(0, n)", ValueError, "(3,) doesn't fit shape (2, 3)"),
    ("Tensor.ones(3, device='CPU').gather(0, Tensor([-1], device='CPU'))", IndexError, "index -1"),
    ("x[0].scatter(0, n, x[0, :2])", ValueError, "(3,) doesn't fit source (2,)"),
    ("x[0].scatter_reduce(0, n, x[0], 'max')", ValueError, "amax"),
    ("x[0] = x", ValueError, "(2, 3) to shape (3,)"),
    ("x[0] += x", ValueError, "(2, 3) in shape (3,)"),
    ("n /= 2", TypeError, "float32 result in a int64"),
    ("x & x", TypeError, "float32"),
    ("(x > 0) - (x > 1)", TypeError, "bool"),
    ("n ** -1", ValueError, "negative power"),
    ("n + 2**70", OverflowError, "int64"),
    ("n + n.cast('uint64')", TypeError, "int64 and uint64"),
    ("x + 'text'", TypeError, "str"),
    ("x.bitcast('int8')", TypeError, "float32 to int8"),
    ("x.masked_fill(x, 0)", TypeError, "bool, not float32"),
    ("x.gelu('fast')", ValueError, "'fast'"),
    ("x.item()", ValueError, "(2, 3)"),
    ("bool(x)", ValueError, "(2, 3)"),
    ("Tensor.einsum('ij,jk', x, x)", ValueError, "(2, 3), (2, 3)"),
    ("Tensor.einsum('ij,j', x)", ValueError, "1 operands"),
    ("Tensor.einsum('ijk', x)", ValueError, "'ijk' doesn't fit shape (2, 3)"),
    ("Tensor.einsum('ij->k', x)", ValueError, "in no operand"),
    ("Tensor.zeros(2, -1)", ValueError, "negative"),
    ("Tensor.zeros(2**40, 2**40)", ValueError, "too many"),
    ("Tensor.arange(0, 1, 0)", ValueError, "steps of 0"),
    ("Tensor([1j]).relu()", TypeError, "complex"),
    ("Tensor(None)", TypeError, "object"),
    ("Tensor([[1], [2, 3]])", ValueError, "inhomogeneous"),
    ("Tensor([300], dtype='uint8')", OverflowError, "300"),
    ("Tensor([1], device='abacus')", ValueError, "ABACUS"),
    ("Tensor([1], requires_grad=True)", TypeError, "int64"),
    ("Tensor.from_numpy(np.ones(2, '>f4'))", ValueError, "byte-swapped"),
    ("Tensor.uniform(3, low=-3e38, high=3e38)", ValueError, "float32 values uniformly"),
    ("Tensor.randint(0, 9, (3,))", TypeError, "bounds by name"),
    ("x.backward()", RuntimeError, "doesn't require a gradient"),
    ("x.requires_grad_().backward()", RuntimeError, "(2, 3)"),
    ("x.requires_grad_().backward(x.T)", ValueError, "(3, 2) doesn't fit shape (2, 3)"),
    ("(x.requires_grad_() * 2).requires_grad = False", RuntimeError, "detach"),
    ("grad(lambda y: y)(x)", TypeError, "one float"),
    ("grad(lambda y: y.sum())(n)", TypeError, "int64"),
]


@pytest.mark.parametrize(("code", "error", "message"), CASES, ids=[case[0] for case in CASES])
def test_error(code, error, message):
    names = {
        "x": Tensor.ones(2, 3),
        "n": Tensor.arange(3),
        "Tensor": Tensor,
        "grad": grad,
        "np": np,
    }
    before = stats().kernels_run
    with pytest.raises(error, match=re.escape(message)):
        exec(code, names)
    assert stats().kernels_run == before
