"""Numbers that don't fit an integer array: NumPy's values and errors, on Arrays and under jit."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import llgrad.numpy as xp
from llgrad import Tensor, grad, jit, stats
from support.against_numpy import check

pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in cast")

INTEGERS = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"]
SIZES = [0.5, 1, 1.5, 127.9, 128, 255.5, 300, 4950, 65504, 70000.5, 1e30, np.inf, np.nan]
SIZES += [
    2.0**n * scale + k for n in (31, 32, 63, 64) for scale in (0.7, 1, 1.3) for k in (-0.5, 1)
]
EDGES = np.resize([*SIZES, *np.negative(SIZES)], 128)  # whole vectors, for NumPy's loop
X = np.array([-1.5, 300.0, 4950.0, np.nan, -70000.0, 2.0, np.inf, 129.0])


def every_cast(x):
    return [x.astype(dtype) for dtype in INTEGERS]


@pytest.mark.parametrize("source", ["f2", "f4", "f8"])
def test_every_pair_of_dtypes(source):
    x = EDGES.astype(source)
    assert_array_equal(*[[y.tolist() for y in every_cast(a)] for a in (xp.asarray(x), x)])
    compiled = jit(lambda a: every_cast(a[0]), strict=True)
    for k in range(len(SIZES) * 2):
        assert compiled(x[k : k + 1]) == every_cast(x[k])


def test_the_same_on_opencl(gpu):
    x = EDGES.astype("f4")
    for got, expected in zip(jit(every_cast, device=gpu.name)(x), every_cast(x)):
        assert_array_equal(got, expected)


def assigned(statement):
    def function(x):
        names = {"np": np, "x": x, "a": np.zeros_like(x, "i1"), "u": np.zeros_like(x, "u1")}
        exec(statement, names)
        return names["a"], names["u"]

    return function


@pytest.mark.parametrize(
    "statement",
    [
        "a[:] = x",
        "a[::-1][[0, 1, 2]] = x[:3]",
        "a[x > 0] = x[x > 0]",
        "a[x > 0] = x[2]",
        "a[[1]] = x[3]",
        "a[0] = x[2, ...]",
        "u[0], u[1], u[2] = x[0], x[2], x[3]",
        "u[:2] = [x[0], x[1]]",
        "a = x[x > 0].astype('i1')",
        "a = np.full_like(a, x[2])",
        "a = np.asarray(x, 'i1', like=x)",
        "a = np.array(x[2], 'i1', like=x)",
        "a = np.sum(x, dtype='i1')",
        "a = np.nanprod(x[:4], dtype='i2')",
        "a = np.cumsum(x, dtype='u1')",
        "a = np.trace(x[:4].reshape(2, 2).T[::-1], dtype='i1')",
        "a = np.insert(a, 1, x[2])",
        "a = np.linspace(x[0], x[2], 5, dtype='i1')",
        "np.fill_diagonal(a.reshape(2, 4), x[2])",
    ],
)
def test_every_route_wraps(statement):
    check(assigned(statement), X)


@pytest.mark.parametrize(
    "statement",
    [
        "np.add(x, 1, out=a, casting='unsafe')",
        "np.add(x, 1, out=a)",
        "np.sum(x[:3], out=a[0, ...])",
        "np.copyto(u, x, casting='unsafe')",
        "a = np.full_like(a, 4950.0)",
        "a = np.pad(a, 1, constant_values=x[2])",
        "u = np.pad(u, 1, constant_values=-1.0)",
        "a[0] = 4950",
        "a[:3] = range(126, 129)",
        "a[0] = np.float32('nan')",
        "a[:2] = [1, x[3]]",
        "a = np.array([x[2]], 'i1', like=x)",
        "a.fill(x[6])",
        "a[x[:3].argmax()] = x[2]",
        "a[1:] = x[:3].astype(int).sum()",
        "a[0] = x[1].astype('u8')",
    ],
)
def test_routes_that_numpy_takes_over_or_refuses(statement):
    check(assigned(statement), X, compiled=False)


@pytest.mark.parametrize(
    "dtype, fitting, unfit",
    [
        ("i1", [-128.9, 127.9], [-129.0, 128.0, 4950.0]),
        ("i4", [-(2.0**31) - 0.5, 2.0**31 - 0.5], [-(2.0**31) - 1, 2.0**31]),
        ("i8", [-(2.0**63), 2.0**63 - 1024], [-(2.0**63) - 2048, 2.0**63, -np.inf]),
    ],
)
def test_a_replay_refuses_a_scalar_after_the_earlier_writes(dtype, fitting, unfit):
    @jit
    def store(out, x):
        out[0] += 1
        out[1] = x.mean()
        out[2] += 1

    out = np.zeros(3, dtype)
    for value in fitting * 2:
        store(out, np.array([value]))
        assert out[1] == int(value)
    assert "3 replays" in store.report()
    for value in [*unfit, np.nan]:
        with pytest.raises(ValueError if np.isnan(value) else OverflowError):
            store(out, np.array([value]))
    assert out.tolist() == [5 + len(unfit), int(fitting[1]), 4]


def test_many_stores_share_their_checks():
    @jit
    def store(out, x):
        for i in range(20):
            out[i] = x[i] * 2

    out, x = np.zeros(20, "i1"), np.arange(20.0)
    store(out, x), store(out, x)
    before = stats().kernels_run
    store(out, x)
    assert stats().kernels_run - before < 25 and out.tolist() == list(range(0, 40, 2))
    x[:11], x[11] = 1, 64
    with pytest.raises(OverflowError):
        store(out, x)
    assert out.tolist() == [2] * 11 + list(range(22, 40, 2))


@pytest.mark.parametrize("bad", [0, 7, 11])
def test_any_of_many_checked_indices_is_refused(bad):
    values, places = Tensor([1, 2, 3]), Tensor([3.0 * (k == bad) for k in range(12)])
    with pytest.raises(IndexError):
        sum(values[place.long()] for place in places).item()


def test_a_scalar_is_refused_under_grad_even_if_it_is_not_used():
    @grad
    def slope(x):
        np.zeros(1, "i1")[0] = x.sum()
        return x @ x

    for _ in range(2):
        with pytest.raises(OverflowError):
            slope(np.array([4950.0]))
        assert slope(np.array([3.0])) == 6


def test_a_count_needs_no_check():
    counts = xp.zeros(2, "i4")
    counts[0] = (total := (xp.asarray(X) > 0).sum())
    assert total.uop.buffer is None and counts.tolist() == [5, 0]


@pytest.mark.parametrize("kind", [np.float32, np.float64])
def test_the_gradient_of_a_numpy_scalar_is_one(kind):
    cube = grad(lambda x: x**3)
    for slope, expected in [(cube(kind(2)), 12), (cube(kind(3)), 27), (grad(cube)(kind(3)), 18)]:
        assert type(slope) is kind and slope == expected
