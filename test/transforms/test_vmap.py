"""`vmap`: its axes, its kernels, and functions that write, draw, or need their values."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.constants import lambda2nu

import llgrad.numpy as xp
from llgrad import Tensor, explain, grad, jit, nn, vmap

A = np.arange(24.0).reshape(2, 3, 4) - 7
FRONTS = pytest.mark.parametrize(
    "front", [np.array, xp.array, Tensor], ids=["np", "Array", "Tensor"]
)


def looped(function, *batched):
    return np.stack([function(*example) for example in zip(*batched)])


def whole(function):
    """Under `strict`, a function that would be called for each example raises."""
    return jit(function, strict=True)


@FRONTS
def test_axes(front):
    def function(p, k, *, scale):
        return {"both": p["a"] * p["b"][0] * scale, "same": (p["b"][0] + k, None)}

    mapped = vmap(function, ({"a": -2, "b": None}, None), {"both": -1, "same": None})
    given = {"b": [front(A[0, 0])], "a": front(A)}
    for call in (mapped, whole(mapped), vmap(jit(function), *mapped._options[1])):
        found = call(given, 1.0, scale=front(A[0, :, 0]))
        assert type(found["both"]) is type(front(A)) and found["same"][1] is None
        assert_array_equal(found["both"], (A * A[0, 0] * A[0, :, :1]).transpose(0, 2, 1))
        assert_array_equal(found["same"][0], A[0, 0] + 1)


@FRONTS
def test_nested(front):
    rows, columns = front(A[0]), front(A[1, :2])
    pairs = vmap(lambda a: vmap(lambda b: ((a - b) ** 2).sum())(columns))
    assert_array_equal(whole(pairs)(rows), ((A[0, :, None] - A[1, :2]) ** 2).sum(-1))


@pytest.mark.parametrize("size", [0, 1])
def test_small_batches_and_constant_results(size):
    found = vmap(lambda x: (np.cumsum(x)[::-1], 2, np.ones(2)))(A[0, :size])
    assert [x.shape for x in found] == [(size, 4), (size,), (size, 2)]


def test_items_of_a_vector_are_scalars():
    assert whole(vmap(lambda x: x * isinstance(x, np.float64)))(A[0, 0]).tolist() == [
        -7,
        -6,
        -5,
        -4,
    ]


def test_changing_sizes_are_replayed():
    mapped, outer = vmap(lambda x: np.sort(x)[1:] @ A[0]), jit(vmap(grad(lambda x: x @ x[::-1])))
    for size in range(20, 28):
        x = np.random.default_rng(size).random((size, 4))
        assert_allclose(mapped(x), np.sort(x)[:, 1:] @ A[0])
        assert_allclose(outer(x), 2 * x[:, ::-1])
    assert mapped.report().latest == outer.report().latest == "replayed"


@FRONTS
def test_a_write_to_an_example_reaches_the_argument(front):
    def centre(x):
        x[1:] -= x[0]
        return x.sum()

    expected = A.copy()
    sums = looped(centre, expected.swapaxes(0, 1))
    for mapped in (vmap(centre, 1), whole(vmap(centre, 1))):
        assert_array_equal(mapped(x := front(A.copy())), sums)
        assert_array_equal(x, expected)


def test_a_bad_index_in_one_example_raises():
    for front in (np.array, Tensor):
        with pytest.raises(IndexError):
            np.asarray(vmap(lambda x, at: x[at])(front(A[0]), front([0, 4, 1])))


def test_a_bad_index_raises_even_if_nothing_uses_its_element():
    mapped = vmap(vmap(lambda x, at: (x[at], x)[1]))
    assert_array_equal(whole(mapped)(A, np.zeros((2, 3), int)), A)
    with pytest.raises(IndexError):
        mapped(A, np.arange(6).reshape(2, 3))


def accumulating():
    total = np.zeros(4)
    return lambda x: np.add(total, x, out=total) * 1


def counting():
    seen = []
    return lambda x: seen.append(1) or x * len(seen)


def drawing():
    random = np.random.default_rng(0)
    return lambda x: x * random.random()


def catching():
    def function(x):
        try:
            return x * bool(x[0] > 0)
        except RuntimeError:
            return -x

    return function


@pytest.mark.parametrize(
    "make",
    [accumulating, counting, drawing, catching, lambda: lambda x: x * x if x[0] > 0 else -x],
    ids=["shared array", "Python state", "draws", "try", "branch"],
)
def test_numpy_code_that_one_trace_cannot_serve_is_a_loop(make):
    for outer in (lambda f: f, jit):
        plain, mapped = make(), outer(vmap(make()))
        for _ in range(3):
            assert_allclose(mapped(A[0]), looped(plain, A[0]))
    plain, mapped = make(), vmap(make())
    expected = grad(lambda x: sum(plain(row).sum() for row in x))(A[0])
    assert_allclose(grad(lambda x: mapped(x).sum())(A[0]), expected)


def test_a_library_function_in_python_is_entered():
    assert_allclose(whole(vmap(lambda x: lambda2nu(x)))(A[1]), lambda2nu(A[1]))


def test_the_report_names_the_cause_of_a_loop():
    mapped = vmap(lambda x: len(str(x[0])))
    assert mapped(A[0]).tolist() == [4, 4, 3]
    assert "formatting" in str(mapped.report())


def test_an_argument_that_is_written_and_also_passed_whole():
    def function(x, every):
        x += every[0]
        return x[0]

    ours, theirs = A[0].copy(), A[0].copy()
    assert_array_equal(vmap(function, (0, None))(ours, ours), [function(x, theirs) for x in theirs])


def test_tensors_refuse_what_needs_a_loop():
    x, total, kept = Tensor(A[0]), Tensor(np.zeros(4)), []
    with pytest.raises(RuntimeError, match="needs a value"):
        vmap(lambda x: x if x[0] > 0 else -x)(x)
    with pytest.raises(RuntimeError, match="they all share"):
        vmap(lambda x: total.assign(total + x))(x)
    assert total.tolist() == [0, 0, 0, 0]
    vmap(lambda x: kept.append(x.exp().realize()))(x)
    with pytest.raises(RuntimeError, match="no value outside"):
        kept[0].numpy()


def test_each_example_has_its_own_draws():
    function, x = lambda x: x + Tensor.rand(4, dtype="float64"), Tensor(A)
    Tensor.manual_seed(0)
    expected = [[[function(row).numpy() for row in rows] for rows in x] for _ in range(3)]
    for mapped in (vmap(vmap(function)), whole(vmap(vmap(function)))):
        Tensor.manual_seed(0)
        assert_array_equal([mapped(x).numpy() for _ in range(3)], expected)


def test_dropout_in_attention_differs_between_examples():
    function = grad(lambda q: q.scaled_dot_product_attention(q, q, dropout_p=0.5).square().sum())
    q = Tensor(np.random.default_rng(0).random((3, 2, 40, 8), np.float32))
    with Tensor.train():
        Tensor.manual_seed(0)
        expected = [function(x).numpy() for x in q]
        Tensor.manual_seed(0)
        assert_allclose(vmap(function)(q).numpy(), expected, rtol=1e-4, atol=1e-5)


def test_backward_reaches_shared_weights():
    layer, x = nn.Linear(4, 2), Tensor(A[0].astype(np.float32))
    layer.weight.requires_grad = True
    function = lambda x: layer(x).relu().softmax()[..., 0]
    (expected,) = function(x).sum().gradient(layer.weight)
    for mapped in (vmap(function), whole(vmap(function))):
        assert_allclose(mapped(x).sum().gradient(layer.weight)[0].numpy(), expected.numpy(), 1e-5)


def kinds(function, *operands):
    return sorted(kernel.name.partition("_")[0] for kernel in explain(function, *operands).kernels)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, w: (x @ w).relu(), [(64, 96), (96, 80)]),
        (lambda x, w: x.conv2d(w, padding=1), [(4, 8, 16, 16), (16, 8, 3, 3)]),
        (lambda q, k: q.scaled_dot_product_attention(k, k), [(4, 2, 128, 32), (2, 128, 32)]),
    ],
    ids=["contraction", "convolution", "attention"],
)
def test_the_kernels_are_those_of_a_batch_written_by_hand(function, shapes):
    operands, mapped = [Tensor.ones(*x).contiguous() for x in shapes], vmap(function, (0, None))
    assert kinds(mapped, *operands) == kinds(function, *operands)
    slopes = [grad(lambda x, w, f=f: f(x, w).square().sum(), (0, 1)) for f in (mapped, function)]
    assert kinds(slopes[0], *operands) == kinds(slopes[1], *operands)


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        ("vmap(np.add)(A, A[0])", ValueError, r"one size, not \[2, 3\]"),
        ("vmap(np.add, (0,))(A, A)", ValueError, "a tuple of 1 doesn't match a tuple of 2"),
        ("vmap(np.add)(A, 1.0)", ValueError, "float, which is no array"),
        ("vmap(np.sin, 3)(A)", ValueError, "axis 3 of an array of shape"),
        ("vmap(np.sin, None)(A)", ValueError, "picks none"),
        ("vmap(np.sin, 'rows')", TypeError, "only ints and None"),
        ("vmap(np.sum, 0, 1)(A)", ValueError, "out_axes is 1"),
        ("vmap(np.sin, 0, None)(A)", ValueError, "differs between"),
        ("vmap(Tensor.sin, 0, None)(Tensor(A))", ValueError, "differs between"),
        ("vmap(np.sin, 0, (0, 0))(A)", ValueError, "structure of the result"),
        ("vmap(lambda x: 'text')(A)", TypeError, "not on str"),
        (
            "vmap(lambda x: dict.fromkeys(str(x), x))(np.array([12, 21]))",
            ValueError,
            "one structure",
        ),
        ("vmap(lambda x: x[x > 0])(A)", ValueError, "same shape"),
    ],
)
def test_errors(call, kind, words):
    with pytest.raises(kind, match=words):
        eval(call)
