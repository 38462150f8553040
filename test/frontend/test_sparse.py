"""Products with SciPy's compressed matrices."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from llgrad import grad, jit, vmap
from test.frontend.both_ways import agrees, assert_same, data, replays

sparse = pytest.importorskip("scipy.sparse")


def matrix(rows, columns, kind="csr_array", dtype=float):
    dense = data(rows, columns, seed=rows).astype(dtype)
    return getattr(sparse, kind)(np.where(abs(dense) > 4, dense, 0))


@pytest.mark.parametrize(
    ("function", "a"),
    [
        (lambda a, x: (a @ x[:30, 0] + a.diagonal().sum(), a.dot(x[:30])), matrix(40, 30)),
        (lambda a, x: (a.T @ x[:, 0], x.T @ a), matrix(40, 30)),
        (lambda a, x: a * x[: a.shape[1], :2], matrix(20, 30, "csc_matrix", np.float32)),
    ],
)
def test_products_are_compiled(function, a):
    replays(lambda x: function(a, x), data(40, 12), strict=True, calls=2)


def test_the_rest_is_scipys():
    a, x = matrix(5, 5), data(5)
    others = [a * 0, matrix(5, 5, dtype=int), matrix(5, 4), matrix(5, 5, "coo_array")]
    for function in (lambda x: (a * x).toarray(), *[lambda x, b=b: b @ x for b in others]):
        agrees(function, x, calls=2)


def test_a_changed_matrix_is_seen():
    function, a, x = jit(lambda a, x: a @ x, strict=True), matrix(40, 30), data(30)
    changes = [
        lambda: None,
        lambda: a.data.__imul__(2),
        lambda: a.indices.__ifloordiv__(2),
        lambda: setattr(a, "data", a.data + 1),
        lambda: a.resize(35, 30),
    ]
    for change in changes:
        change()
        assert_same(function(a, x), a @ x)
    for rows in (41, 42, 43):
        assert_same(function(b := matrix(rows, 30), x), b @ x)


def conjugate_gradients(a, b):
    x, r, p = np.zeros_like(b), b.copy(), b.copy()
    while (size := r @ r) > 1e-24:
        step = a @ p
        x, r = x + size / (p @ step) * p, r - size / (p @ step) * step
        p = r + r @ r / size * p
    return x


def test_a_loop_is_one_routine():
    a = sparse.csr_array(sparse.diags([-1.0, 2.5, -1.0], [-1, 0, 1], shape=(200, 200)))
    function = jit(conjugate_gradients, strict=True)
    assert_allclose(a @ function(a, data(200)), data(200), atol=1e-10)
    assert function.report().loops


def test_derivatives_and_batches_of_the_dense_side():
    a, x = matrix(40, 30), data(2, 30)
    assert_allclose(grad(lambda x: np.sum((a @ x) ** 2))(x[0]), 2 * a.T @ (a @ x[0]))
    assert_allclose(vmap(lambda x: a @ x)(x), x @ a.T)


@pytest.mark.parametrize(
    ("field", "value"), [("indices", 1 << 30), ("indices", -5), ("indptr", 1 << 30)]
)
def test_a_bad_index_raises(field, value):
    def twice(a, x):
        for _ in range(20):
            x = a @ x / 9
        return x

    for function in (jit(lambda a, x: a @ x), jit(lambda a, x: x @ a), jit(twice)):
        a, x = matrix(30, 30), data(30)
        function(a, x)
        getattr(a, field)[7] = value
        with pytest.raises(ValueError, match="out of range"):
            function(a, x)


def test_a_differentiated_loop_holds_products():
    a, x = matrix(9, 9) / 50, data(9)

    def last(x):
        for _ in range(40):
            x = x + a @ x - a.T @ x
        return x[0]

    gradient, step = grad(last), np.eye(9) + (a - a.T).toarray()
    assert_allclose(gradient(x), np.linalg.matrix_power(step, 40)[0])
    assert gradient.report().loops


def test_the_values_have_no_gradient():
    a = matrix(9, 9)

    def total(values):
        a.data = values
        return np.sum(a @ np.ones(9))

    with pytest.raises(RuntimeError, match="values of a sparse matrix"):
        grad(total)(a.data)
