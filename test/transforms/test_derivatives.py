"""The conventions of jvp, vjp, jacobian and hessian, and how their calls run."""

import pickle
from collections import namedtuple

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import least_squares

import llgrad.numpy as xp
from llgrad import Tensor, explain, grad, hessian, jacobian, jit, jvp, value_and_grad, vjp, vmap
from llgrad.frontend.dispatch import Dispatcher
from llgrad.frontend.transforms import derivatives

X, V = np.array([0.5, 1.0, 2.0]), np.array([1.0, -2.0, 3.0])
Pair = namedtuple("Pair", "first second")
FRONTS = {"ndarray": np.array, "Array": xp.array, "Tensor": Tensor}


@pytest.fixture(params=FRONTS)
def front(request):
    return FRONTS[request.param]


@pytest.fixture
def traces(monkeypatch):
    made, trace = [], Dispatcher._trace
    monkeypatch.setattr(Dispatcher, "_trace", lambda *args: made.append(1) or trace(*args))
    return made


def products(x):
    return x * x[0]


def cubic(x):
    return (x**3).sum() + x[0] * x[1]


JACOBIAN = np.array([[1.0, 0, 0], [1, 0.5, 0], [2, 0, 0.5]])
HESSIAN = np.array([[3.0, 1, 0], [1, 6, 0], [0, 0, 12]])


@pytest.mark.parametrize(
    "outer", [lambda f: f, lambda f: jit(f, strict=True)], ids=["plain", "jit"]
)
def test_each_transform_on_each_front(front, outer):
    def all_of_them(x, v):
        value, pullback = vjp(products, x)
        along = jvp(products, (x,), (v,))[1]
        return value, along, *pullback(v), jacobian(products)(x), hessian(cubic)(x)

    expected = X * 0.5, JACOBIAN @ V, V @ JACOBIAN, JACOBIAN, HESSIAN
    function = outer(all_of_them)
    for _ in range(2):
        for found, wanted in zip(function(front(X), front(V)), expected, strict=True):
            assert type(found) is type(front(X))
            assert_allclose(np.asarray(found), wanted)


def test_they_compose_in_any_order(front):
    x, v = front(X), front(V)
    for found in (
        jvp(grad(jit(cubic)), (x,), (v,))[1],
        grad(lambda x: jvp(cubic, (x,), (v,))[1])(x),
        vjp(grad(cubic), x)[1](v)[0],
        grad(lambda x: (vjp(cubic, x)[1](1.0)[0] * v).sum())(x),
        jit(hessian(cubic))(x) @ v,
        vmap(hessian(cubic))(x[None])[0] @ v,
    ):
        assert_allclose(np.asarray(found), HESSIAN @ V)


def test_backward_goes_through_a_tangent():
    weight, v = Tensor(2.0, dtype="float64", requires_grad=True), Tensor(V, requires_grad=True)
    jvp(lambda x: x * x * weight, (Tensor(X),), (v,))[1].sum().backward()
    assert weight.grad.item() == 2 * X @ V and v.grad.tolist() == (4 * X).tolist()
    assert not jvp(products, (Tensor(X),), (Tensor(V),))[1].requires_grad


def test_trees():
    def function(p, k):
        return {"sum": (p["w"] * k).sum() + p["b"].first, "rest": [None, p["w"] * 2, 7.0]}

    p = {"w": X, "b": Pair(1.0, None)}
    value, tangent = jvp(function, (p, 2.0), [{"b": Pair(10.0, None), "w": V}, 1.0])
    assert value["sum"] == 8 and tangent["sum"] == 4 + 3.5 + 10
    assert tangent["rest"][0] is None and tangent["rest"][2] == 0
    by_p, by_k = vjp(function, p, 2.0)[1]({"rest": [None, V, 1.0], "sum": 1.0})
    assert by_p["w"].tolist() == [4, -2, 8] and by_p["b"] == Pair(1, None) and by_k == 3.5
    blocks = jacobian(function, (0, -1))(p, 2.0)
    assert blocks["sum"][0]["w"].tolist() == [2, 2, 2] and blocks["sum"][1] == 3.5
    assert blocks["rest"][1][0]["w"].tolist() == (2 * np.eye(3)).tolist()
    (_, xk), (kx, kk) = hessian(lambda x, k: (x * k**2).sum(), (0, 1))(X, 3.0)
    assert xk.tolist() == kx.tolist() == [6, 6, 6] and kk == 7


def test_aux(front):
    function, x = lambda x: (cubic(x), {"name": "cubic", "twice": x * 2}), front(X)
    for aux in (
        grad(function, has_aux=True)(x)[1],
        value_and_grad(function, has_aux=True)(x)[0][1],
        jvp(function, (x,), (x,), has_aux=True)[2],
        vjp(function, x, has_aux=True)[2],
        hessian(function, has_aux=True)(x)[1],
    ):
        assert aux["name"] == "cubic" and aux["twice"].tolist() == [1, 2, 4]
        assert not getattr(aux["twice"], "requires_grad", False)


def test_a_float_becomes_what_the_other_arguments_are(front):
    found = grad(lambda k, x: (x * k).sum())(2.0, front(X))
    assert found.item() == 3.5 and type(found) is type(front(X).sum())


def test_python_floats_are_float64():
    for found in (*jvp(lambda x: x * x, (0.1,), (0.05,)), hessian(lambda x: x**3 / 60)(0.1)):
        assert type(found) is np.float64 and found == pytest.approx(0.01, 1e-14)


@pytest.mark.parametrize(
    ("inputs", "outputs"), [((2,), (2, 3)), ((2, 3), (2,)), ((0,), (2,)), ((2,), (0,))]
)
def test_the_mode_follows_the_sizes(inputs, outputs, monkeypatch):
    matrix = np.arange(np.prod(outputs + inputs), dtype=float).reshape(outputs + inputs)
    unused = "pull" if np.prod(inputs) <= np.prod(outputs) else "push"
    monkeypatch.setattr(derivatives, unused, None)
    found = jacobian(lambda x: np.tensordot(matrix, x, x.ndim))(np.ones(inputs, np.float32))
    np.testing.assert_array_equal(found, matrix, strict=True)


def test_least_squares():
    def residuals(p, t, y, weight=1.0):
        return weight * (p[0] * np.exp(-p[1] * t) - y)

    t, slopes = np.linspace(0, 3, 40), jacobian(residuals)
    args = t, 2 * np.exp(-0.7 * t)
    fit = least_squares(residuals, [1, 1], slopes, args=args, kwargs={"weight": 2.0})
    assert_allclose(fit.x, [2, 0.7])
    assert slopes.report().traces == 1 < fit.njev


def test_a_repeated_call_is_a_replay(traces):
    for k in (1.0, 2.0, 3.0):
        x = X * k
        assert_allclose(jvp(lambda x, k: x * k, (x, k), (V, k))[1], V * k + x * k)
        assert_allclose(jvp(grad(cubic), (x,), (V,))[1], hessian(cubic)(x) @ V)
        assert_allclose(vjp(products, x)[1](V)[0], k * V @ JACOBIAN)
    assert len(traces) <= 5


def test_closures_of_one_function_are_told_apart():
    powers = [lambda x, n=n: x**n for n in range(4)]
    assert [jvp(f, (2.0,), (1.0,))[1] for f in powers] == [0, 1, 4, 12]
    assert [grad(f)(2.0) for f in powers] == [0, 1, 4, 12]


@pytest.mark.parametrize("make", [vjp, jit(vjp)], ids=["plain", "jit"])
def test_a_pullback_keeps_its_own_values(make):
    calls, matrix, x = [], np.eye(3), X.copy()
    value, pullback = make(lambda x: calls.append(1) or np.exp(matrix @ x) * x, x)
    expected = np.exp(X) * (1 + X)
    for array in (matrix, x, value):
        array[...] = 0
    assert_allclose(pullback(V)[0], expected * V)
    assert_allclose(vmap(pullback)(np.eye(3))[0], np.diag(expected))
    assert_allclose(jit(pullback, strict=True)(V)[0], expected * V)
    assert_allclose(grad(lambda v: pullback(v)[0].sum())(V), expected)
    assert calls == [1]


def test_a_pullback_of_tensors_leaves_and_enters_jit():
    for pullback in (jit(vjp)(products, Tensor(X))[1], jit(vjp(products, Tensor(X))[1])):
        for k in (1.0, 2.0, 3.0):
            assert_allclose(pullback(Tensor(V * k))[0].numpy(), k * V @ JACOBIAN)


def test_branches_on_values():
    function = lambda x: x * x if x[0] > 0 else -x
    for outer in (jacobian(function), jit(jacobian(function))):
        assert_allclose(outer(X), np.diag(2 * X))
        assert_allclose(outer(-X), -np.eye(3))


def test_explain_and_pickle():
    assert len(explain(hessian(cubic), X).kernels) >= 1
    assert_allclose(pickle.loads(pickle.dumps(hessian(cubic)))(X), HESSIAN)


def test_on_opencl(gpu):
    x, v = (Tensor(a.astype(np.float32), device=gpu.name) for a in (X, V))
    assert_allclose(vmap(jacobian(products))(x[None]).numpy(), [JACOBIAN])
    crossing = lambda x: products(x.to("CPU")).to(gpu.name)[:2]
    assert_allclose(vmap(jacobian(crossing))(x[None]).numpy(), [JACOBIAN[:2]])
    pullback = jit(vjp, device=gpu.name)(products, x.numpy())[1]
    assert_allclose(pullback(v.numpy())[0], V @ JACOBIAN)
    on_device = jit(lambda x, v: jvp(grad(cubic), (x,), (v,))[1], device=gpu.name)
    assert_allclose(on_device(x.numpy(), v.numpy()), HESSIAN @ V)


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        ("jvp(products, X, V)", TypeError, "as tuples"),
        ("jvp(products, (X,), (V, V))", ValueError, "1 primals, but 2 tangents"),
        ("jvp(products, (X,), (V[:2],))", ValueError, r"shape \(2,\) doesn't fit .* \(3,\)"),
        ("jvp(products, (X,), ([1.0, 2.0, 3.0],))", ValueError, "a list of 3"),
        ("jvp(products, ({'a': X},), ({'b': V},))", ValueError, "keys"),
        ("jvp(products, (X,), (V * 1j,))", TypeError, "complex128 doesn't fit"),
        ("jvp(np.sin, (1,), (1,))", TypeError, "only floats"),
        ("jvp(3, (X,), (V,))", TypeError, "takes a function"),
        ("jvp(lambda x: 'text', (X,), (V,))", TypeError, "not on str"),
        ("vjp(products, X)[1](V[:2])", ValueError, "cotangent of shape"),
        ("vjp(products, X)[1]((V,))", ValueError, "a tuple of 1"),
        ("vjp(products, X, has_aux=True)", TypeError, "gives a pair"),
        ("jacobian(products, 1)(X)", TypeError, "1 positional"),
        ("jacobian(products, 'x')", TypeError, "argnums"),
        ("jacobian(np.argmax)(X)", TypeError, "gives floats"),
        ("jacobian(np.exp)(X * 1j)", TypeError, "holomorphic"),
        ("grad(lambda x: (x[0], x[1]))(X)", TypeError, "a tuple of 2"),
    ],
)
def test_errors(call, kind, words):
    with pytest.raises(kind, match=words):
        eval(call)
